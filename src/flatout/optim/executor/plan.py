"""Sorts parameters into batches, which serve for as long as nothing about them changes."""

from __future__ import annotations

import operator
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.optim.compiler.program import Program
from flatout.optim.compiler.tracing import STEP, Rule, Settings, trace
from flatout.optim.executor.batch import Batch, GradOf, Member, check_grad
from flatout.optim.executor.formats import PARAM
from flatout.optim.executor.noise import parameter_seed
from flatout.optim.executor.shards import is_fsdp1_piece, is_sharded, local, sharding_of
from flatout.optim.executor.state import complete_state, strides_for
from flatout.optim.executor.watch import States, StateTensor
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.checks import FLOATS, check_tensor
from flatout.runtime.integers import ceil_div

_PROGRAMS_KEPT = 64


class Programs:
    """The programs that one rule has been traced into."""

    def __init__(self) -> None:
        self._known: deque[Program] = deque(maxlen=_PROGRAMS_KEPT)

    def find(self, rule: Rule, settings: Settings, params: Sequence[Tensor]) -> list[Program]:
        """The program for each parameter."""
        fitting = [known for known in self._known if known.trace.fits_settings(settings)]
        found = []
        for param in params:
            program = next((each for each in fitting if each.trace.fits_param(param)), None)
            if program is None:
                program = Program(trace(rule, settings, param))
                fitting.append(program)
                self._known.append(program)
            found.append(program)
        return found

    @property
    def have_stateful_stages(self) -> bool:
        return any(stage.stateful for program in self._known for stage in program.stages)


class Entry(NamedTuple):
    """A parameter to plan for."""

    param: Tensor
    tensor: Tensor | None  # What this rank steps for it: itself, a stand-in, or nothing.
    program: Program
    position: int  # In the optimizer. Its noise depends on this.


class Plan:
    """The batches for some parameters of one group.

    Attributes:
        delegated: The programs of parameters that one rank steps for all, each with a device.
    """

    def __init__(
        self, entries: Sequence[Entry], group: dict[str, Any], states: States, grad_of: GradOf
    ) -> None:
        self.delegated = {x.program: x.param.device for x in entries if x.tensor is not x.param}
        self._group = group
        self._params = [entry.param for entry in entries]
        self._backend = current_backend()
        self._seed = group["seed"]
        self._edits = StateTensor.edits
        self._idle: list[Tensor] = []

        alike: dict[tuple[Program, torch.dtype, Hashable], list[Member]] = defaultdict(list)
        for param, tensor, program, position in entries:
            if tensor is None or (program.stages and not tensor.numel()):
                continue
            grad = grad_of(param)
            # Kernels pass over a missing gradient, so a parameter that has had one stays in.
            if grad is None and (program.stages or not _has_stepped(program, states.get(param))):
                self._idle.append(param)
                continue
            state, strides = states.watched(param), strides_for(program, tensor)
            complete_state(program, tensor, state)
            member = Member(param, tensor, state, strides, parameter_seed(self._seed, position))
            grad_dtype = tensor.dtype if grad is None else grad.dtype
            alike[program, grad_dtype, _kind(member, program)].append(member)

        self.batches = [
            batch
            for (program, grad_dtype, _), members in alike.items()
            for batch in _cut(program, members, group, grad_dtype)
        ]

    def prepare(
        self,
        params: Sequence[Tensor],
        group: dict[str, Any],
        settings: Settings,
        grad_of: GradOf,
        *,
        takes_sparse: bool,
    ) -> bool:
        """Gather a step's inputs, changing nothing. Returns False if the plan is out of date."""
        return (
            group is self._group
            and self._edits == StateTensor.edits
            and len(params) == len(self._params)
            # `==` on the lists is faster, but would broadcast a replaced tensor against the old.
            and all(map(operator.is_, params, self._params))
            and self._backend == current_backend()
            and self._seed == settings["seed"]
            and all(grad_of(param) is None for param in self._idle)
            and all(b.prepare(settings, grad_of, takes_sparse=takes_sparse) for b in self.batches)
        )


def check_steppable(entry: Entry, grad: Tensor | None, *, takes_sparse: bool) -> None:
    param, program = entry.tensor, entry.program
    needs_whole = program.stages or any(current.sums for current in program.rounds)
    if needs_whole and is_fsdp1_piece(entry.param):
        raise ValueError(
            "FSDP1 shows the optimizer only flat pieces of each tensor, and this one needs whole "
            "tensors for a norm, a count or a product; use FSDP2 (fully_shard)"
        )
    if param is None or grad is None:
        return
    if program.stages and is_sharded(param):
        raise TypeError("a parameter is a DTensor; this optimizer needs whole tensors")
    check_tensor("a parameter", param, dtypes=(*FLOATS, torch.complex64, torch.complex128))
    if param.layout is not torch.strided:
        raise TypeError(f"a parameter has layout {param.layout}; it must be dense")
    shard = local(param)
    if shard.numel() and any(
        size > 1 and not shard.stride(d) for d, size in enumerate(shard.shape)
    ):
        raise ValueError(
            f"a parameter has strides {shard.stride()}; its elements must not share memory"
        )
    check_grad(param, grad, takes_sparse=takes_sparse)
    use_kernel(shard)


def check_alone(programs: Iterable[Program]) -> None:
    if any(each.totals or each.together for each in programs):
        raise ValueError(
            "this optimizer needs all gradients at once, as max_grad_norm and global clipping "
            "do, so it cannot step inside backward"
        )


def _has_stepped(program: Program, state: Mapping[str, Any] | None) -> bool:
    names = (slot.name for slot in (*program.scalar_slots, *program.slots) if slot.name != PARAM)
    return state is not None and all(name in state for name in names)


def _kind(member: Member, program: Program) -> Hashable:
    """What the members of a batch must have in common, besides a program and a gradient dtype."""
    tensor = member.tensor
    shape = tensor.shape if program.stages and not program.together else None
    return tensor.device, is_sharded(tensor), sharding_of(tensor), tensor is member.param, shape


def _cut(
    program: Program, members: list[Member], group: dict[str, Any], grad_dtype: torch.dtype
) -> list[Batch]:
    """One batch, or for stages, even stacks of parameters that are at the same step."""
    if not program.stages:
        return [Batch(program, members, group, grad_dtype)]
    counts = [0] * len(members)
    if any(stage.stateful for stage in program.stages):
        counts = torch.stack([member.state[STEP] for member in members]).long().tolist()
    by_count = defaultdict(list)
    for member, count in zip(members, counts, strict=True):
        by_count[max(counts) if program.together else count].append(member)

    batches = []
    for count, peers in by_count.items():
        capacity = min(stage.capacity(peers[0].tensor, group) for stage in program.stages)
        stacks = 1 if program.together else ceil_div(len(peers), max(capacity, 1))
        size = ceil_div(len(peers), stacks)
        for start in range(0, len(peers), size):
            batch = Batch(program, peers[start : start + size], group, grad_dtype)
            assert batch.stack is not None
            batch.stack.count = count
            batches.append(batch)
    return batches
