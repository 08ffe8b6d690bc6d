"""Takes an optimizer's steps.

Each group's parameters are sorted into batches, and that plan serves for as long as nothing about
them changes. The batches then run side by side, so that one that needs a total, such as the
gradients' norm, can wait for the others' terms.
"""

from __future__ import annotations

import functools
import operator
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from flatout.optim.compiler.graph import Value
from flatout.optim.compiler.program import Program
from flatout.optim.compiler.tracing import STEP, Rule, Settings, Step, trace
from flatout.optim.executor.batch import Batch, GradOf, Member, Run, check_grad, own_grad
from flatout.optim.executor.formats import CODE_BITS, PARAM, StateDict
from flatout.optim.executor.noise import parameter_seed
from flatout.optim.executor.shards import is_fsdp1_piece, is_sharded, local, sharding_of
from flatout.optim.executor.state import complete_state, strides_for
from flatout.optim.executor.watch import States, StateTensor
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.checks import FLOATS, check_tensor
from flatout.runtime.compiling import rehearsal
from flatout.runtime.integers import ceil_div
from flatout.runtime.layouts import are_same
from flatout.runtime.precision import wide_dtype

_PROGRAMS_KEPT = 64
# With any of these, a row without a gradient still moves, or counts towards the others' update.
REACH_ALL_ROWS = (
    *("weight_decay", "momentum", "mars", "caution", "ema_decay"),
    *("gradient_clipping", "update_clipping"),
)


class OptimizerLike(Protocol):
    """What a step needs of its optimizer."""

    param_groups: list[dict[str, Any]]
    state: Any

    def _whole_rule(self, update: Value, step: Step) -> Value: ...

    def _stepped_tensor(self, param: Tensor) -> Tensor | None: ...

    def _add_over_owners(self, total: Tensor) -> Tensor: ...

    def _receive(self, stand_ins: Sequence[Tensor]) -> None: ...

    def _send(self, stand_ins: Sequence[Tensor]) -> None: ...


class Stepper:
    """It holds no reference to its optimizer, so that deleting one frees its memory at once."""

    def __init__(self, *, takes_sparse: bool) -> None:
        self.programs = Programs()
        self._takes_sparse = takes_sparse
        self.plans: dict[Hashable, Plan] = {}
        self._captured: set[Plan] = set()
        self._states: States | None = None
        self._has_stepped = False

    def watch(self, entries: dict[Any, Any]) -> States:
        """Make `entries` the optimizer's state."""
        self.plans.clear()
        self._states = States(entries, functools.partial(_forget_plans, weakref.ref(self)))
        return self._states

    def step(
        self, optimizer: OptimizerLike, scaling: Settings, grad_of: GradOf, extras: Any
    ) -> None:
        """Step every group. All is checked before the first write."""
        with torch.no_grad():
            plans: list[Plan] = []
            sparse: list[_SparseUpdate] = []
            for index, group in enumerate(optimizer.param_groups):
                params, settings = group["params"], {**group, **scaling} if scaling else group
                dense_grad_of = grad_of
                if self._takes_sparse and (
                    updates := self._sparse_updates(optimizer, group, settings, grad_of)
                ):
                    dense_grad_of = functools.partial(_unless_in, updates, grad_of)
                    sparse += updates.values()
                plans.append(self._plan(optimizer, index, params, group, settings, dense_grad_of))
            plans += [each.plan for each in sparse]
            if not self._has_stepped:
                self._rehearse(plans)
            _run_plans(plans, optimizer, extras)
            for each in sparse:
                each.put_back()

    def step_alone(self, optimizer: OptimizerLike, param: Tensor, group: dict[str, Any]) -> None:
        with torch.no_grad():
            plan = self._plan(optimizer, ("alone", id(param)), [param], group, group, own_grad)
            check_alone(batch.program for batch in plan.batches)  # The group may have been edited.
            _run_plans([plan], optimizer, None)

    def _rehearse(self, plans: Sequence[Plan]) -> None:
        """Compile the first step's kernels side by side. In a capture, torch's ops would stay."""
        self._has_stepped = True
        if not self._captured:
            with rehearsal():
                for batch in (batch for plan in plans for batch in plan.batches):
                    batch.rehearse()

    def _plan(
        self,
        optimizer: OptimizerLike,
        key: Hashable,
        params: Sequence[Tensor],
        group: dict[str, Any],
        settings: Settings,
        grad_of: GradOf,
    ) -> Plan:
        """A prepared plan for `params`: the last one, if it still holds."""
        states = self._watched_states(optimizer)
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        plan = self.plans.get(key)
        sparse = self._takes_sparse
        if not (plan and plan.prepare(params, group, settings, grad_of, takes_sparse=sparse)):
            self.plans.pop(key, None)
            del plan  # Its memory is free for the next.
            entries = self._entries(optimizer, params, settings, grad_of)
            plan = Plan(entries, group, states.watched, grad_of)
            if not plan.prepare(params, group, settings, grad_of, takes_sparse=sparse):
                raise RuntimeError("parameters or gradients changed while a step was planned")
            if not capturing:  # The tables of a captured plan are written only by its graph.
                self.plans[key] = plan
        if capturing:
            self._captured.add(plan)
        return plan

    def _entries(
        self,
        optimizer: OptimizerLike,
        params: Sequence[Tensor],
        settings: Settings,
        grad_of: GradOf,
    ) -> list[_Entry]:
        everyone = (param for group in optimizer.param_groups for param in group["params"])
        positions = {id(param): position for position, param in enumerate(everyone)}
        programs = self.programs.find(optimizer._whole_rule, settings, params)
        entries = [
            _Entry(
                param,
                optimizer._stepped_tensor(param),
                program,
                positions[id(param)],
                _has_state(program, optimizer.state.get(param)),
            )
            for param, program in zip(params, programs, strict=True)
        ]
        for entry in entries:
            _check_steppable(entry, grad_of(entry.param), takes_sparse=self._takes_sparse)
        return entries

    def _sparse_updates(
        self, optimizer: OptimizerLike, group: dict[str, Any], settings: Settings, grad_of: GradOf
    ) -> dict[int, _SparseUpdate]:
        """Steps for the parameters whose sparse gradients need not be made dense, by their `id`."""
        if not _touches_only_given_rows(group):
            return {}
        params = [
            param
            for param, grad in zip(group["params"], map(grad_of, group["params"]), strict=True)
            if grad is not None and grad.is_sparse and param.ndim
        ]
        states = self._watched_states(optimizer)
        return {
            id(entry.param): _SparseUpdate(
                entry, grad_of(entry.param), states[entry.param], group, settings
            )
            for entry in (self._entries(optimizer, params, settings, grad_of) if params else ())
        }

    def _watched_states(self, optimizer: OptimizerLike) -> States:
        if self._states is None or optimizer.state is not self._states:
            optimizer.state = self.watch(optimizer.state)
        assert self._states is not None
        return self._states


def _unless_in(skipped: Container[int], grad_of: GradOf, param: Tensor) -> Tensor | None:
    return None if id(param) in skipped else grad_of(param)


def _forget_plans(reference: weakref.ref[Stepper]) -> None:
    stepper = reference()
    if stepper is not None:
        stepper.plans.clear()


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


class _Entry(NamedTuple):
    """A parameter to plan for."""

    param: Tensor
    tensor: Tensor | None  # What this rank steps for it: itself, a stand-in, or nothing.
    program: Program
    position: int  # In the optimizer. Its noise depends on this.
    has_state: bool


class Plan:
    """The batches for some parameters of one group.

    Attributes:
        delegated: The programs of parameters that one rank steps for all, each with a device.
    """

    def __init__(
        self,
        entries: Sequence[_Entry],
        group: dict[str, Any],
        state_of: Callable[[Tensor], StateDict],
        grad_of: GradOf,
    ) -> None:
        self.delegated = {x.program: x.param.device for x in entries if x.tensor is not x.param}
        self._group = group
        self._params = [entry.param for entry in entries]
        self._backend = current_backend()
        self._seed = group["seed"]
        self._edits = StateTensor.edits
        self._idle: list[Tensor] = []

        alike: dict[tuple[Program, torch.dtype, Hashable], list[Member]] = defaultdict(list)
        for param, tensor, program, position, has_state in entries:
            if tensor is None or (program.stages and not tensor.numel()):
                continue
            grad = grad_of(param)
            # Kernels pass over a missing gradient, so a parameter that has had one stays in.
            if grad is None and (program.stages or not has_state):
                self._idle.append(param)
                continue
            state, strides = state_of(param), strides_for(program, tensor)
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
            and are_same(params, self._params)
            and self._backend == current_backend()
            and self._seed == settings["seed"]
            and all(grad_of(param) is None for param in self._idle)
            and all(b.prepare(settings, grad_of, takes_sparse=takes_sparse) for b in self.batches)
        )


def _check_steppable(entry: _Entry, grad: Tensor | None, *, takes_sparse: bool) -> None:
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


def _has_state(program: Program, state: Mapping[str, Any] | None) -> bool:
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


@dataclass(eq=False)
class _PausedRun:
    run: Run
    program: Program
    group_index: int
    is_delegated: bool  # Other ranks hold the rest of these terms.
    stand_ins: Sequence[Tensor] = ()
    ahead: AbstractSet[Hashable] = frozenset()  # The totals to which it has yet to contribute.
    awaited: Hashable = None
    terms: Tensor | None = None

    def advance(self, total: Tensor | None) -> bool:
        """Run up to the next total. Returns False at the end."""
        try:
            name, self.terms = self.run.send(total)  # type: ignore[arg-type]
        except StopIteration:
            return False
        self.awaited = _scoped(name, self.group_index)
        self.ahead -= {self.awaited}
        return True


def _run_plans(plans: Sequence[Plan], optimizer: OptimizerLike, extras: object) -> None:
    """Run prepared plans.

    Stand-ins come last, and none is sent before the last total. So the sending, which each rank
    begins in its own time, never comes between two other exchanges.
    """
    runs = [
        _PausedRun(batch.run(extras), batch.program, index, bool(batch.stand_ins), batch.stand_ins)
        for index, plan in enumerate(plans)
        for batch in plan.batches
    ]
    for index, plan in enumerate(plans):
        runs += (_PausedRun(_no_terms(*x), x[0], index, True) for x in plan.delegated.items())
    runs.sort(key=operator.attrgetter("is_delegated"))
    has_totals, waiting = any(paused.program.totals for paused in runs), []
    for paused in runs:
        if paused.stand_ins:
            optimizer._receive(paused.stand_ins)
        if not paused.program.totals:
            next(paused.run, None)
        else:
            paused.ahead = {_scoped(x, paused.group_index) for x in paused.program.totals}
            waiting += [paused] if paused.advance(None) else []
        if paused.stand_ins and not has_totals:
            optimizer._send(paused.stand_ins)

    while waiting:
        complete = {x.awaited for x in waiting}.difference(*(x.ahead for x in waiting))
        if not complete:
            raise RuntimeError("the rules ask for their totals in different orders")
        name = min(complete, key=repr)  # Every rank must choose the same.
        ready = [paused for paused in waiting if paused.awaited == name]
        terms = [paused.terms for paused in ready if not paused.is_delegated]
        if delegated := [paused.terms for paused in ready if paused.is_delegated]:
            terms.append(optimizer._add_over_owners(_sum(delegated)).view(1))
        total = _sum(terms)
        if len(ready) < len(waiting) or any(x.ahead for x in ready):
            waiting = [x for x in waiting if x.awaited != name or x.advance(total)]
            continue
        for paused in ready:
            paused.advance(total)
            if paused.stand_ins:
                optimizer._send(paused.stand_ins)
        break


def _no_terms(program: Program, device: torch.device) -> Run:
    """Makes a rank take part in the program's totals even if it steps none of its parameters."""
    for current in program.rounds:
        for node in current.totals:
            yield node.payload, torch.zeros(1, dtype=wide_dtype(device), device=device)


def _sum(terms: Sequence[Tensor | None]) -> Tensor:
    first, *others = (vector for vector in terms if vector is not None)
    return (torch.cat([first, *(vector.to(first) for vector in others)]) if others else first).sum()


def _scoped(name: tuple[str, str], group_index: int) -> Hashable:
    return (group_index, name) if name[0] == "group" else name


def _touches_only_given_rows(group: dict[str, Any]) -> bool:
    return not (group["state_dtype"] in CODE_BITS or group.get("offload_state")) and not any(
        isinstance(setting, Tensor) or setting for setting in map(group.get, REACH_ALL_ROWS)
    )


class _SparseUpdate:
    """A step that visits only the rows of a sparse gradient, and so costs what they cost.

    It holds a gathered copy of those rows of the parameter and its state, and a plan for them.
    """

    def __init__(
        self, entry: _Entry, grad: Any, state: StateDict, group: dict[str, Any], settings: Settings
    ) -> None:
        param, program = entry.param, entry.program
        complete_state(program, param, state)
        grad = grad.coalesce()
        self._index = tuple(grad.indices())
        self._wholes = {key: param if key == PARAM else state[key] for key in program.keys}
        self._rows = {key: whole[self._index].contiguous() for key, whole in self._wholes.items()}

        rows, values = self._rows[PARAM], grad.values()
        row_state = {**state, **self._rows}
        row_entry = entry._replace(param=rows, tensor=rows)
        self.plan = Plan([row_entry], group, lambda _: row_state, lambda _: values)
        self.plan.prepare([rows], group, settings, lambda _: values, takes_sparse=False)

    def put_back(self) -> None:
        for key, whole in self._wholes.items():
            whole[self._index] = self._rows[key]
