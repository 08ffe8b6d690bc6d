"""A look-up on the Triton path, for trains of two, three or four cores."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.embedding import tiles
from flatout.embedding.kernels.update import pending_fault_kernel, update_kernel
from flatout.embedding.request import Batch, Spare, Spec, Step
from flatout.embedding.stage import Operands, Region, Sorted, Stage
from flatout.runtime.device import device_facts, is_capturing
from flatout.runtime.faults import fault_log
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.launch import Launch

_KIND = operator.attrgetter("dtype", "device")
_ABSENT = (None,) * 4  # The update kernel has places for four cores.


class Prepared(NamedTuple):
    """What forward and backward share. Four cores add the product of the first two."""

    order: Sorted
    bags: Tensor | None
    head_order: Sorted | None
    head: Tensor | None


class Update:
    """Launches of `update_kernel` for sums in one layout.

    Core k's are `copies[k]` runs of `sizes[k]`, from `starts[k]`. `last_row` is the rank and q of a
    last core whose sums are transposed.
    """

    def __init__(
        self,
        sizes: tuple[int, ...],
        starts: tuple[int, ...],
        copies: tuple[int, ...],
        last_row: tuple[int, int] = (1, 1),
    ) -> None:
        self._new_launch = functools.partial(
            Launch,
            update_kernel,
            (sum(ceil_div(size, tiles.UPDATE_BLOCK) for size in sizes),),
            sizes=sizes,
            starts=starts,
            COPIES=copies,
            LAST_RANK=last_row[0],
            LAST_Q=last_row[1],
            BLOCK=tiles.UPDATE_BLOCK,
            num_warps=8,
        )
        self._launches: dict[tuple[Any, ...], Launch] = {}

    def write(self, header: Tensor, sums: Tensor, gradients: Sequence[Tensor]) -> None:
        self.step(sums, gradients, (), Step("", 0.0, 0.0, header, None))

    def step(
        self, sums: Tensor, cores: Sequence[Tensor | None], state: Sequence[Tensor], step: Step
    ) -> None:
        """Update the cores that are not `None`."""
        rule, _, eps, header, seed = step
        lr_in_memory, lr = step.rate()
        targets = (*cores, *_ABSENT[len(cores) :], *state, *_ABSENT[len(state) :])
        key = (rule, *[t if t is None else t.dtype for t in (*cores, *state, seed, lr_in_memory)])
        launch = self._launches.get(key)
        if launch is None:
            launch = self._launches[key] = self._new_launch(RULE=rule or None)
        launch.run((header, sums, *targets, seed, lr_in_memory), lr, eps)


class Sums:
    """The cores' gradients, as the kernels of one stream add them up.

    Its `update` leaves zeros behind, which `release` keeps for the next backward pass.
    """

    __slots__ = ("_spare", "_use", "update", "values")

    def __init__(self, launcher: "Launcher", stream: int, spare: Spare | None) -> None:
        device = launcher.device
        if spare is None or is_capturing(device):  # A graph must own its memory.
            spare = Spare()
        self.update, self._spare = launcher.update, spare
        self._use = (device, stream, launcher.sums_size)
        values = spare.pop(self._use, None)
        if values is None:
            spare.clear()
            values = torch.zeros(launcher.sums_size, dtype=torch.float32, device=device)
        self.values = values

    def take(self, header: Tensor, cores: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The gradients, shaped as the cores."""
        gradients = [core.new_empty(core.shape, dtype=dtype) for core in cores]
        self.update.write(header, self.values, gradients)
        self.release()
        return gradients

    def release(self) -> None:
        self._spare[self._use] = self.values


class Launcher:
    """Three cores are one `Stage`, and so are two. Four are a stage of two that feeds one of three.

    Every tensor given must be contiguous, and of the kind that `launcher_for` was shown.
    """

    def __init__(
        self,
        spec: Spec,
        sizes: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        *,
        deterministic: bool,
        traced: bool,
    ) -> None:
        q, r = spec.q_shapes, spec.ranks
        count = len(q)
        outer = () if deterministic else (0,) if count == 2 else (0, count - 1)
        regions, self.sums_size = [], 0
        for k, (size, row) in enumerate(zip(sizes, spec.row_shapes(), strict=True)):
            copies = tiles.gradient_copies(size) if k in outer else 1
            regions.append(Region(self.sums_size, size // math.prod(row), math.prod(row), copies))
            self.sums_size += round_up(size * copies, 16)

        # One TF32 product is as exact as 16-bit cores are; float32 ones need three.
        precision = "tf32x3" if dtype == torch.float32 else "tf32"
        stage = functools.partial(
            Stage,
            spec,
            device=device,
            precision=precision if device_facts(device).is_nvidia else "ieee",
            deterministic=deterministic,
            traced=traced,
        )
        self._spec, self.device = spec, device
        self._head = None
        if count == 2:
            shape = (q[0], r[0], q[1], 1, 1)
        else:
            shape = (math.prod(q[:-2]), r[-2], q[-2], r[-1], q[-1])
        if count == 4:
            head_shape = (q[0], r[0], q[1] * r[1], 1, 1)
            self._head = stage(head_shape, regions, middle_core=1, pooling="none")
        self._main = stage(shape, regions, middle_core=max(count - 2, 1), pooling=spec.pooling)

        self.update = Update(
            sizes,
            starts=tuple(region.start for region in regions),
            copies=tuple(region.copies for region in regions),
            last_row=(r[-1], q[-1]),
        )

    def prepare(
        self, cores: Sequence[Tensor], batch: Batch, log: Tensor | None, output: Tensor | None
    ) -> Prepared:
        """Sort the batch, leave any fault in `log`, and fill `output` if there is one."""
        bags = head = head_order = None
        if self._spec.pooling == "none":
            bags = batch.tables.new_empty(batch.ids.numel())
        if self._head is not None:
            head = cores[0].new_empty((batch.ids.numel(), self._head.width), dtype=torch.float32)
            head_order = self._head.sort(batch, None, None, None, head)
            self._head.forward(head_order, (cores[0], cores[1], None), head)
        order = self._main.sort(batch, batch.weights, log, bags, output)
        if output is not None:
            self._main.forward(order, _operands(cores, head), output)
        return Prepared(order, bags, head_order, head)

    def backward(
        self, cores: Sequence[Tensor], prepared: Prepared, gradient: Tensor, sums: Tensor
    ) -> None:
        """Add the cores' gradients to `sums`."""
        order, _, head_order, head = prepared
        first_sums = sums if head is None else torch.zeros_like(head)
        self._main.backward(order, _operands(cores, head), gradient, sums, first_sums)
        if self._head is not None and head_order is not None:
            self._head.backward(head_order, (cores[0], cores[1], None), first_sums, sums, sums)


@functools.lru_cache(maxsize=1024)
def update_from_gradients(sizes: tuple[int, ...], _device: torch.device) -> Update:
    """For the cores' gradients, flat and end to end."""
    return Update(sizes, starts=(0, *itertools.accumulate(sizes[:-1])), copies=(1,) * len(sizes))


def pending_fault(device: torch.device) -> Tensor:
    """A header that is faulty if the fault log, by then, is not empty."""
    header = torch.zeros(1, dtype=torch.int32, device=device)
    _pending_fault_launch(device).run((header, fault_log(device)))
    return header


@functools.cache
def _pending_fault_launch(_device: torch.device) -> Launch:
    return Launch(pending_fault_kernel, num_warps=1)


def launcher_for(
    spec: Spec, cores: Sequence[Tensor], batch: Batch, deterministic: bool, phase: str
) -> Launcher:
    """One for each combination of dtypes and absent tensors, which launches take on trust."""
    _, ids, offsets, weights = batch
    return _launcher(
        spec,
        tuple(map(Tensor.numel, cores)),
        tuple(map(_KIND, cores)),
        deterministic,
        phase,
        ids.dtype,
        None if offsets is None else offsets.dtype,
        None if weights is None else weights.dtype,
    )


@functools.lru_cache(maxsize=1024)
def _launcher(
    spec: Spec,
    sizes: tuple[int, ...],
    kinds: tuple[tuple[torch.dtype, torch.device], ...],
    deterministic: bool,
    phase: str,
    *_: object,
) -> Launcher:
    dtypes, devices = zip(*kinds, strict=True)
    if len({*dtypes}) > 1 or len({*devices}) > 1:
        raise ValueError(f"the cores are {dtypes} on {devices}; they must share dtype and device")
    traced = phase != "eager"
    return Launcher(spec, sizes, dtypes[0], devices[0], deterministic=deterministic, traced=traced)


def _operands(cores: Sequence[Tensor], head: Tensor | None) -> Operands:
    if head is not None:
        return head, cores[2], cores[3]
    return cores[0], cores[1], cores[2] if len(cores) == 3 else None
