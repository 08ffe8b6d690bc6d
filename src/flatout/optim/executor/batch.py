"""Parameters that one program steps together: one launch for each pass, however many they are."""

from __future__ import annotations

import contextlib
import math
import operator
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Buffer, Program, Round
from flatout.optim.compiler.table import NO_GRADIENT
from flatout.optim.compiler.tracing import Call, Settings
from flatout.optim.executor import native
from flatout.optim.executor.formats import PARAM, StateDict, Strides, has_strides, with_strides
from flatout.optim.executor.reference import ReferenceRunner
from flatout.optim.executor.runner import Gradients, Operands, Runner, Scalar
from flatout.optim.executor.shards import (
    add_over_shards,
    first_element,
    is_sharded,
    local,
    local_like,
    sharding_of,
)
from flatout.optim.executor.stages import Outer, Stack
from flatout.optim.executor.watch import watch_tensor
from flatout.runtime.backend import use_kernel
from flatout.runtime.compiling import rehearsing
from flatout.runtime.dispatch import is_dense
from flatout.runtime.layouts import LayoutGuard, increment_versions, packed
from flatout.runtime.precision import wide_dtype
from flatout.runtime.private import local_shard

GradOf = Callable[[Tensor], Tensor | None]
# A run yields the name of a total with its own terms, and is sent the sum of everyone's.
Run = Generator[tuple[tuple[str, str], Tensor], Tensor, None]

own_grad: GradOf = operator.attrgetter("grad")
_address = Tensor.data_ptr
_NO_GRADIENTS = Gradients()


@dataclass(frozen=True)
class Member:
    """One of a batch's parameters."""

    param: Tensor
    tensor: Tensor  # What is stepped: the parameter, or a stand-in for it.
    state: StateDict
    strides: Strides
    seed: int


class Batch:
    """Members share a program, a device, dtypes and a sharding; with stages, also a shape."""

    def __init__(
        self,
        program: Program,
        members: Sequence[Member],
        group: dict[str, Any],
        grad_dtype: torch.dtype,
    ) -> None:
        self.program = program
        self.stand_ins = [x.tensor for x in members if x.tensor is not x.param]
        self._has_kernels = use_kernel(local(members[0].tensor), "optim")
        self._gatherer = _Gatherer(members, program, grad_dtype, self._has_kernels)
        self._sharding = sharding_of(members[0].tensor)
        self._hypers: dict[Node, Scalar] = {}

        # A parameter with gaps, or in another order than its state, is stepped in a copy.
        shards = [local(member.tensor).detach() for member in members]
        walked = [with_strides(x, each.strides) for x, each in zip(shards, members, strict=True)]
        self._copies = [
            (shard, copy)
            for shard, copy, member in zip(shards, walked, members, strict=True)
            if not has_strides(shard, member.strides)
        ]
        operands = _operands(program, members, walked, grad_dtype)
        self._device = operands.device
        self._runner = _runner_type(program, walked[0])(program, operands)

        self.stack: Stack | None = None
        if program.stages:
            tensors, states = [x.tensor for x in members], [x.state for x in members]
            self.stack = Stack(tensors, states, group, operands.seeds, together=program.together)

    def prepare(self, settings: Settings, grad_of: GradOf, *, takes_sparse: bool) -> bool:
        """Gather a step's inputs, changing nothing. Returns False if the batch is out of date."""
        if not (
            self.program.trace.fits_settings(settings)
            and self._gatherer.gather(grad_of, takes_sparse=takes_sparse)
        ):
            return False
        for node in self.program.hypers:
            name, index = node.payload
            value = settings[name] if index is None else settings[name][index]
            self._hypers[node] = value if type(value) is float else self._as_scalar(value)
        return True

    def run(self, extras: object) -> Run:
        """Take the step that `prepare` gathered."""
        grads = self._gatherer.take()
        if not grads.stepped:
            return
        try:
            for shard, copy in self._copies:
                copy.copy_(shard)
            if not self._runner.begin(grads, self._hypers):
                return
            if self.stack is not None:
                self.stack.count += 1
                self.stack.extras = extras
                self.stack.grads = grads.tensors  # type: ignore[assignment]
                self.stack.grad_addresses = getattr(self._runner, "grad_table", None)
            yield from self._run_rounds()
            for shard, copy in self._copies:
                shard.copy_(copy)
            increment_versions(grads.stepped)
        finally:
            self._runner.end()
            if self.stack is not None:
                self.stack.grads, self.stack.extras = (), None

    def rehearse(self) -> None:
        """Go through the launches of the step that `prepare` gathered, in a rehearsal."""
        grads = self._gatherer.gathered
        if not (
            self._has_kernels and grads.stepped and all(x.is_pure for x in self.program.stages)
        ):
            return
        self._runner.begin(grads, self._hypers)
        rounds, total = self._run_rounds(), None
        with contextlib.suppress(StopIteration):
            while True:
                total = rounds.send(total)[1].sum()  # type: ignore[arg-type]
        self._runner.end()

    def _run_rounds(self) -> Run:
        runner = self._runner
        totals: dict[Node, Scalar] = {}
        buffers: dict[Buffer, Any] = {}  # Tensors, and for kernels also `Outer`s.
        for index, current in enumerate(self.program.rounds):
            if index and current.scalars:
                runner.compute_scalars(index, totals)
            if current.totals:  # Other stacks run meanwhile, and may share scratch memory.
                buffers = {key: _cloned(buffer) for key, buffer in buffers.items()}
            for node in current.totals:
                total = yield node.payload, runner.scalar(node.args[0])
                totals[node] = total.to(self._device, wide_dtype(self._device))
            for call in current.calls:
                self._call_stage(call, buffers)
            if current.nodes:
                self._allocate(current, buffers)
                runner.make_pass(index, buffers)
            if current.sums and self._sharding is not None:
                sums = runner.local_sums(index)
                if not rehearsing():  # Other ranks may have nothing to rehearse.
                    add_over_shards(self._sharding, sums)
            for node in current.spent:
                del buffers[node]

    def _as_scalar(self, value: Any) -> Scalar:
        if isinstance(value, Tensor) and not value.is_cpu:
            return local(value).to(self._device)
        return float(value)

    def _allocate(self, current: Round, buffers: dict[Buffer, Tensor]) -> None:
        for call, position in current.fills:
            assert self.stack is not None
            dtype = call.dtype or self.stack.dtype
            buffers[call, position] = call.stage.allocate(self.stack, position, dtype)

    def _call_stage(self, call: Call, buffers: dict[Buffer, Any]) -> None:
        assert self.stack is not None
        inputs = [
            buffers.pop((call, position)) if node.elementwise else self._runner.scalar(node)
            for position, node in enumerate(call.inputs)
        ]
        results = call.stage(self.stack, *inputs)
        results = (results,) if isinstance(results, Tensor | Outer) else results or ()
        for node, result in zip(call.outputs, results, strict=True):
            if isinstance(result, Outer):
                # Kernels divide an element's index by the width, which is quick only in 32 bits.
                if self._has_kernels and math.prod(self.stack.shape) < 2**31:
                    buffers[node] = Outer(*map(Tensor.contiguous, result))
                    continue
                result = result.left * result.right
            if result.numel() != math.prod(self.stack.shape) or result.device != self._device:
                raise ValueError(
                    f"a stage returned shape {tuple(result.shape)} on {result.device}; "
                    f"it must have the size of {self.stack.shape}, on {self._device}"
                )
            buffers[node] = result.contiguous()


def _cloned(buffer: Tensor | Outer) -> Tensor | Outer:
    return Outer(*map(torch.clone, buffer)) if isinstance(buffer, Outer) else buffer.clone()


def _operands(
    program: Program, members: Sequence[Member], walked: list[Tensor], grad_dtype: torch.dtype
) -> Operands:
    keys = [*(slot.name for slot in program.scalar_slots), *program.keys]
    reals = 2 if walked[0].is_complex() else 1
    return Operands(
        device=walked[0].device,
        dtype=walked[0].dtype,
        grad_dtype=grad_dtype,
        lengths=[tensor.numel() * reals for tensor in walked],
        whole_lengths=[member.tensor.numel() * reals for member in members],
        first_elements=[first_element(member.tensor) * reals for member in members],
        seeds=[member.seed for member in members],
        # Aliases keep the memory alive whatever happens to the tensors in the dicts.
        stored={
            key: walked if key == PARAM else [local(x.state[key]).detach() for x in members]
            for key in keys
        },
        measures={
            node: [float(node.payload(member.tensor)) for member in members]
            for node in program.measures
        },
    )


def _runner_type(program: Program, param: Tensor) -> type[Runner]:
    if use_kernel(param, "optim"):
        from flatout.optim.executor.fused import FusedRunner

        return FusedRunner
    if native.can_run(program, param.device):
        return native.NativeRunner
    return ReferenceRunner


class _Gatherer:
    """Finds a batch's gradients, and checks that its tensors are still as they were."""

    def __init__(
        self,
        members: Sequence[Member],
        program: Program,
        grad_dtype: torch.dtype,
        has_kernels: bool,
    ) -> None:
        self._members = members
        self._params = [member.param for member in members]
        self._tensors = [member.tensor for member in members]
        self._is_sharded = is_sharded(self._tensors[0])
        self._needs_all = bool(program.stages)
        self._grad_dtype = grad_dtype
        self._needs_only_addresses = (
            has_kernels and not program.stages and all(map(is_dense, self._params))
        )
        self._guard = LayoutGuard(self._shards())
        self._addresses = packed(map(_address, self._shards()))
        keys = [key for key in program.keys if key != PARAM]
        keys += (slot.name for slot in program.scalar_slots)
        # Code that offloads state by freeing its storage frees all of it, so one member's will do.
        # On the CPU any tensor's may move, to be shared with another process.
        self._sentinels = [
            local(member.state[key])
            for member in members
            for key in keys
            if not watch_tensor(local(member.state[key]))
            or member is members[0]
            or member.tensor.is_cpu
        ]
        self._sentinel_addresses = list(map(_address, self._sentinels))
        self._grad_guard: LayoutGuard | None = None  # Of the last that needed no copies.
        self.gathered = _NO_GRADIENTS

    def gather(self, grad_of: GradOf, *, takes_sparse: bool) -> bool:
        """Find this step's gradients. Returns False if a member has changed."""
        if self._guard.addresses(self._shards()) != self._addresses:
            return False
        if list(map(_address, self._sentinels)) != self._sentinel_addresses:
            return False
        guard = self._grad_guard
        may_skip_fetching = self._needs_only_addresses and grad_of is own_grad
        if guard and may_skip_fetching and (addresses := guard.addresses_of_grads(self._params)):
            self.gathered = Gradients((), addresses, self._tensors)
            return True
        grads: list[Any] = list(map(grad_of, self._params))
        if self._is_sharded:
            grads = list(map(local_like, self._tensors, grads))
        addresses = guard.addresses(grads) if guard else None
        if not addresses:
            return self._inspect(grads, takes_sparse)
        self.gathered = Gradients(grads, addresses, self._tensors)
        return True

    def take(self) -> Gradients:
        """Hand over the gradients, keeping none alive."""
        gathered, self.gathered = self.gathered, _NO_GRADIENTS
        return gathered

    def _shards(self) -> list[Tensor]:
        return list(map(local_shard, self._tensors)) if self._is_sharded else self._tensors

    def _inspect(self, grads: list[Any], takes_sparse: bool) -> bool:
        """Check the gradients one by one, and copy those that are laid out otherwise."""
        arranged = list(grads)
        for row, (shard, grad) in enumerate(zip(self._shards(), grads, strict=True)):
            if grad is None:
                if self._needs_all:
                    return False
                continue
            if grad.dtype is not self._grad_dtype:
                return False
            check_grad(shard, grad, takes_sparse=takes_sparse)
            arranged[row] = with_strides(grad, self._members[row].strides)

        addresses = packed(NO_GRADIENT if grad is None else grad.data_ptr() for grad in arranged)
        stepped = [x for x, grad in zip(self._tensors, grads, strict=True) if grad is not None]
        if len(stepped) == len(grads) and all(map(operator.is_, grads, arranged)):
            self._grad_guard = LayoutGuard(grads)
        self.gathered = Gradients(arranged, addresses, stepped)
        return True


def check_grad(param: Tensor, grad: Tensor, *, takes_sparse: bool) -> None:
    if grad.layout is not torch.strided and not takes_sparse:
        raise TypeError(
            f"a gradient has layout {grad.layout}; it must be dense for this optimizer "
            "(SparseAdam, SGD and Adagrad take sparse ones)"
        )
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"a gradient has shape {tuple(grad.shape)} on {grad.device}; "
            f"it must be {tuple(param.shape)} on {param.device}, as its parameter is"
        )
    for tensor in (param, grad):
        if type(local(tensor)).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"a parameter or its gradient is a {type(local(tensor)).__name__}; "
                "it must be a plain tensor or a DTensor"
            )
