"""A look-up on the Triton path, for trains of two, three or four cores.

Forward sorts the batch (`sorting.py`) and multiplies each chunk (`products.py`). Backward adds the
cores' gradients to one flat tensor of sums, which `update.py` turns into gradients or a step.
"""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.embedding.inputs import Batch, Spec
from flatout.embedding.kernels import prefixes, sorting, tiles
from flatout.embedding.kernels.products import backward_kernel, forward_kernel
from flatout.embedding.kernels.update import UpdatePlan
from flatout.runtime.cache import Scratch, cached
from flatout.runtime.device import device_facts
from flatout.runtime.faults import fault_log
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.launch import Launch

Operands = tuple[Tensor, Tensor, Tensor | None]

_HEADER = sorting.HEADER.value
_KIND = operator.attrgetter("dtype", "device")


class Region(NamedTuple):
    """Where a core's gradient is summed in a flat tensor: `copies` of `rows`, from `start`."""

    start: int = 0
    rows: int = 0
    row_size: int = 0
    copies: int = 1

    def of(self, sums: Tensor) -> Tensor:
        return sums.narrow(0, self.start, self.rows * self.row_size).view(self.rows, self.row_size)


class Sorted(NamedTuple):
    """A batch as the kernels of `sorting.py` leave it, and the most chunks that it can have."""

    workspace: Tensor
    lookups: int
    chunks: int
    heads: "Sorted | None" = None

    def field(self, index: int) -> Tensor:
        return self.workspace.narrow(0, _HEADER + index * self.lookups, self.lookups)

    def chunk_groups(self) -> Tensor:
        start, words = _HEADER + sorting.FIELDS.value * self.lookups, sorting.CHUNK_WORDS.value
        return self.workspace[start::words][: self.chunks]


class Contraction:
    """first[q0, r1] · middle[r1, q1, r2] · last[r2, q2], around the core numbered `middle_core`.

    Without a last operand, r2 and q2 are 1. If `middle_core` is 2, the first operand is the output
    of an earlier contraction, with a row for each look-up. `regions` has an entry for each core.
    A `deterministic` one sorts stably and gives every sum a single writer; it must not pool. A
    `traced` one runs in a compiled graph, which must own its memory. With a `tail`, it groups
    look-ups by prefix and does only that part: its first operand is then a head for each chunk.
    """

    def __init__(
        self,
        spec: Spec,
        shape: tuple[int, int, int, int, int],
        regions: Sequence[Region],
        *,
        middle_core: int,
        pooling: str,
        device: torch.device,
        precision: str,
        deterministic: bool,
        traced: bool,
        tail: tiles.Tail | None = None,
    ) -> None:
        self.width = shape[0] * shape[2] * shape[4]
        self._spec = spec
        self._mean = pooling == "mean"
        self._deterministic, self._device = deterministic, device
        self._histogram = _new_histogram if traced else _histograms
        self._counted_tables = spec.own_tables if self._mean else 0
        multiprocessors = device_facts(device).multiprocessors
        self._wanted_chunks = tiles.CHUNKS_PER_MULTIPROCESSOR.on(device) * multiprocessors
        self._sort_block = tiles.SORT_BLOCK.on(device)
        self._tail, self._middle_rows = tail, regions[middle_core].rows
        self._groups = self._middle_rows * (1 if tail is None else regions[0].rows)
        self._regions = (
            regions[0] if middle_core == 1 else None,
            regions[middle_core],
            regions[-1] if middle_core + 2 == len(regions) else None,
        )

        pool = pooling != "none"
        shared = {"groups": self._groups, "MEAN": self._mean, "BLOCK": self._sort_block}
        self._count = Launch(
            sorting.count_kernel,
            first_rows=regions[0].rows,
            own_tables=spec.own_tables,
            CORES=len(regions),
            MIDDLE_CORE=middle_core,
            CLOSING=spec.closing,
            **shared,
        )
        self._place = Launch(sorting.place_kernel, width=self.width, POOL=pool, **shared)
        if tail is not None:
            self._lay_out = Launch(
                sorting.lay_out_kernel,
                (self._middle_rows,),
                first_rows=regions[0].rows,
                CHUNK=tiles.PREFIX_CHUNK,
                HEADS_CHUNK=tiles.HEADS_CHUNK,
                BLOCK=256,
            )
            tails = {
                "TAIL": tail,
                "PRECISION": precision,
                "num_warps": tiles.TAIL_WARPS,
                "num_stages": 1,
            }
            start, last_rows, _, copies = regions[-1]
            self._forward = Launch(prefixes.tail_forward_kernel, POOL=pool, **tails)
            self._backward = Launch(
                prefixes.tail_backward_kernel,
                last_start=start,
                last_rows=last_rows,
                last_copies=copies,
                **tails,
            )
            return
        rows, middle_rows, warps = tiles.PRODUCTS.on(device)
        # More stages gain 4% on uniform ids and lose 25% on equal ones.
        products = {"PRECISION": precision, "num_warps": warps, "num_stages": 1}
        self._forward = Launch(forward_kernel, SIDE=tiles.side(shape, rows), POOL=pool, **products)
        first, middle, last = (
            Region() if deterministic or region is None else region for region in self._regions
        )
        self._backward = Launch(
            backward_kernel,
            first_start=first.start,
            middle_start=middle.start,
            last_start=last.start,
            first_rows=first.rows,
            last_rows=last.rows,
            first_copies=first.copies,
            last_copies=last.copies,
            FIRST_SIDE=tiles.side(shape, rows),
            MIDDLE_SIDE=tiles.side(shape, middle_rows),
            LAST_SIDE=tiles.side(shape, rows, mirrored=True),
            PRIVATE_FIRST=deterministic and middle_core == 1,
            PRIVATE=deterministic,
            **products,
        )

    def sort(
        self,
        batch: Batch,
        weights: Tensor | None,
        log: Tensor | None,
        bags: Tensor | None,
        output: Tensor | None,
    ) -> Sorted:
        """Group the look-ups. Faults go to `log`, and each look-up's pooled row to `bags`."""
        tables, ids, offsets, _ = batch
        lookups, table_count = ids.numel(), tables.shape[0]
        per_table = batch.bags_per_table(self._spec)
        cleared = 0 if output is None else output.numel()
        chunk_size, chunks, words, counting, placing = _sort_sizes(
            lookups,
            per_table * table_count,
            per_table * self._counted_tables,
            cleared,
            self._groups,
            self._wanted_chunks if self._tail is None else None,
            self._sort_block,
        )
        allocate = tables.new_zeros if self._mean or self._deterministic else tables.new_empty
        workspace = allocate(words, dtype=torch.int32)
        order, heads = Sorted(workspace, lookups, chunks), None
        if self._tail is not None:
            pieces = chunks // tiles.HEADS_CHUNK + self._middle_rows
            heads = workspace.new_empty(_words(chunks, pieces))
            order = order._replace(heads=Sorted(heads, chunks, pieces))

        bag_length = ids.shape[1] or 1 if offsets is None else 1
        histogram = self._histogram(self._device, self._groups)
        self._count.run(
            (workspace, histogram, ids, offsets, tables, log, heads),
            *(lookups, per_table, bag_length, table_count, chunks, chunk_size),
            programs=counting,
        )
        if heads is not None:
            self._lay_out.run((workspace, histogram, heads), lookups, chunks)
        slots = None
        if self._deterministic:
            slots = order.field(sorting.GROUP.value).argsort(stable=True).argsort()
        self._place.run(
            (workspace, weights, slots, bags, output, heads),
            *(lookups, chunks, chunk_size, cleared // self.width),
            programs=placing,
        )
        return order

    def forward(self, order: Sorted, operands: Sequence[Tensor | None], output: Tensor) -> None:
        """Fill `output`, which `sort` has cleared."""
        self._forward.run(
            (order.workspace, *operands, output), order.lookups, programs=order.chunks
        )

    def backward_to_heads(
        self,
        order: Sorted,
        operands: Sequence[Tensor],
        gradient: Tensor,
        sums: Tensor,
        result: Tensor,
    ) -> None:
        """Add the last core's gradient to `sums`, and store that of the heads in `result`."""
        tensors = (order.workspace, *operands, gradient, result, sums, fault_log(self._device))
        self._backward.run(tensors, order.lookups, programs=order.chunks)

    def backward(
        self, order: Sorted, operands: Operands, gradient: Tensor, sums: Tensor, first_sums: Tensor
    ) -> None:
        """Add the cores' gradients to `sums`, and the first operand's to `first_sums`."""
        workspace, lookups, chunks, _ = order
        programs = chunks * (2 if operands[2] is None else 3)
        parts = [first_sums, sums, sums, fault_log(self._device)]
        if not self._deterministic:
            self._backward.run((workspace, *operands, gradient, *parts), lookups, programs=programs)
            return

        first, last = order.field(sorting.FIRST.value), order.field(sorting.LAST.value)
        owners = (first, order.chunk_groups(), last)
        cores = [(k, region) for k, region in enumerate(self._regions) if region is not None]
        for k, region in cores:
            parts[k] = sums.new_zeros(len(owners[k]), region.row_size)
        self._backward.run((workspace, *operands, gradient, *parts), lookups, programs=programs)
        for k, region in cores:
            region.of(sums).index_add_(0, owners[k], parts[k])


@cached  # A small batch is bound by the host, where this arithmetic costs as much as a launch.
def _sort_sizes(
    lookups: int,
    bags: int,
    counted_bags: int,
    cleared: int,
    groups: int,
    wanted_chunks: int | None,
    block: int,
) -> tuple[int, int, int, int, int]:
    """A chunk's look-ups, the most chunks, the workspace's words, and both kernels' programs."""
    chunk_size = (
        tiles.PREFIX_CHUNK if wanted_chunks is None else tiles.chunk_size(lookups, wanted_chunks)
    )
    chunks = lookups // chunk_size + min(groups, lookups)
    words = _words(lookups, chunks) + sorting.GROUP_WORDS.value * groups + counted_bags
    counting = ceil_div(max(lookups, bags + 1), block)
    placing = max(ceil_div(lookups, block), ceil_div(cleared, tiles.CLEARED_BLOCK))
    return chunk_size, chunks, words, counting, placing


def _words(lookups: int, chunks: int) -> int:
    return _HEADER + sorting.FIELDS.value * lookups + sorting.CHUNK_WORDS.value * chunks


def _new_histogram(device: torch.device, groups: int) -> Tensor:
    words = _HEADER + sorting.COUNT_WORDS.value * groups
    return torch.zeros(words, dtype=torch.int32, device=device)


# Clearing a new one for each call would cost as much host time as a launch.
_histograms = Scratch(_new_histogram, capacity=256)


class Prepared(NamedTuple):
    """What forward and backward share. Some plans add the product of the first two cores."""

    order: Sorted
    bags: Tensor | None
    head_order: Sorted | None
    head: Tensor | None


class LookUpPlan:
    """Two or three cores are one `Contraction`. Four are one of two that feeds one of three.

    Three cores are also cut after the second, if the batch `is_large` beside their prefixes.
    Every tensor given must be contiguous, and of the kind that `plan_for` was shown.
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
        is_large: bool,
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
        contraction = functools.partial(
            Contraction,
            spec,
            device=device,
            precision=precision if device_facts(device).is_nvidia else "ieee",
            deterministic=deterministic,
            traced=traced,
        )
        self._spec, self.device = spec, device
        self.is_new = True  # Until its kernels have been compiled.
        self._head = None
        if count == 2:
            shape = (q[0], r[0], q[1], 1, 1)
        else:
            shape = (math.prod(q[:-2]), r[-2], q[-2], r[-1], q[-1])
        tail = tiles.tail(shape) if is_large and not deterministic else None
        self._heads_are_summed = tail is not None and tiles.side(shape, 1).near_blocks > 1
        if count == 4 or tail is not None:
            head_shape = (q[0], r[0], q[1] * r[1], 1, 1)
            self._head = contraction(head_shape, regions, middle_core=1, pooling="none")
        self._main = contraction(
            shape, regions, middle_core=max(count - 2, 1), pooling=spec.pooling, tail=tail
        )

        self.update = UpdatePlan(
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
        if self._head is not None and len(cores) == 4:
            head = cores[0].new_empty((batch.ids.numel(), self._head.width), dtype=torch.float32)
            head_order = self._head.sort(batch, None, None, None, head)
            self._head.forward(head_order, (cores[0], cores[1], None), head)
        order = self._main.sort(batch, batch.weights, log, bags, output)
        if self._head is not None and order.heads is not None:
            allocate = cores[0].new_zeros if self._heads_are_summed else cores[0].new_empty
            head_order, head = (
                order.heads,
                allocate((order.chunks, self._head.width), dtype=torch.float32),
            )
            self._head.forward(head_order, (cores[0], cores[1], None), head)
        prepared = Prepared(order, bags, head_order, head)
        if output is not None:
            self.forward(cores, prepared, output)
        return prepared

    def forward(self, cores: Sequence[Tensor], prepared: Prepared, output: Tensor) -> None:
        """Add the pooled rows to `output`; or without pooling, fill one that has been cleared."""
        order, head = prepared.order, prepared.head
        operands = _operands(cores, head) if order.heads is None else (head, cores[2])
        self._main.forward(order, operands, output)

    def backward(
        self,
        cores: Sequence[Tensor],
        prepared: Prepared,
        gradient: Tensor,
        sums: Tensor,
        is_last_use: bool = False,
    ) -> None:
        """Add the cores' gradients to `sums`. The last use of `prepared` may overwrite it."""
        order, _, head_order, head = prepared
        if order.heads is None or head is None:
            first_sums = sums if head is None else torch.zeros_like(head)
            self._main.backward(order, _operands(cores, head), gradient, sums, first_sums)
        else:
            first_sums = head if is_last_use else torch.empty_like(head)
            self._main.backward_to_heads(order, (head, cores[2]), gradient, sums, first_sums)
        if self._head is not None and head_order is not None:
            self._head.backward(head_order, (cores[0], cores[1], None), first_sums, sums, sums)


def plan_for(
    spec: Spec, cores: Sequence[Tensor], batch: Batch, deterministic: bool, phase: str
) -> LookUpPlan:
    """One for each combination of dtypes and absent tensors, which launches take on trust."""
    _, ids, offsets, weights = batch
    sizes = tuple(map(Tensor.numel, cores))
    return _plan(
        spec,
        sizes,
        tuple(map(_KIND, cores)),
        deterministic,
        phase,
        ids.numel() >= _large_batch(spec, sizes),
        ids.dtype,
        None if offsets is None else offsets.dtype,
        None if weights is None else weights.dtype,
    )


@cached
def _large_batch(spec: Spec, sizes: tuple[int, ...]) -> float:
    """The fewest look-ups that are worth grouping by prefix."""
    first, middle, *_ = (
        size // math.prod(row) for size, row in zip(sizes, spec.row_shapes(), strict=True)
    )
    if len(sizes) != 3 or first * middle > tiles.MOST_PREFIXES:
        return math.inf
    return max(tiles.LOOKUPS_PER_PREFIX * first * middle, tiles.FEWEST_FOR_PREFIXES)


@cached
def _plan(
    spec: Spec,
    sizes: tuple[int, ...],
    kinds: tuple[tuple[torch.dtype, torch.device], ...],
    deterministic: bool,
    phase: str,
    is_large: bool,
    *_: object,
) -> LookUpPlan:
    dtypes, devices = zip(*kinds, strict=True)
    if len({*dtypes}) > 1 or len({*devices}) > 1:
        raise ValueError(f"the cores are {dtypes} on {devices}; they must share dtype and device")
    traced = phase != "eager"
    return LookUpPlan(
        spec,
        sizes,
        dtypes[0],
        devices[0],
        deterministic=deterministic,
        traced=traced,
        is_large=is_large,
    )


def _operands(cores: Sequence[Tensor], head: Tensor | None) -> Operands:
    if head is not None:
        return head, cores[2], cores[3]
    return cores[0], cores[1], cores[2] if len(cores) == 3 else None
