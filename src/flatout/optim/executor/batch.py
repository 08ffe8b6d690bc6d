"""Parameters that one program steps together: one launch for each pass, however many they are."""

from __future__ import annotations

import math
from collections.abc import Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Buffer, Program, Round
from flatout.optim.compiler.tracing import Call, Settings
from flatout.optim.executor.formats import PARAM
from flatout.optim.executor.layout import has_strides, with_strides
from flatout.optim.executor.members import GradOf, Member, Roster
from flatout.optim.executor.reference import ReferenceRunner
from flatout.optim.executor.runner import Operands, Runner, Scalar
from flatout.optim.executor.shards import add_over_shards, first_element, local, sharding_of
from flatout.optim.executor.stages import Stack
from flatout.runtime.backend import use_kernel
from flatout.runtime.precision import wide_dtype

# A run yields the name of a total with its own terms, and is sent the sum of everyone's.
Run = Generator[tuple[tuple[str, str], Tensor], Tensor, None]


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
        self.has_stand_ins = members[0].tensor is not members[0].param
        self._roster = Roster(members, program, grad_dtype)
        self._sharding = sharding_of(members[0].tensor)
        self._hypers: dict[Node, Scalar] = {}

        # A parameter with gaps, or in another order than its state, is stepped in a copy.
        shards = [local(member.tensor).detach() for member in members]
        walked = [with_strides(x, each.strides) for x, each in zip(shards, members, strict=True)]
        self._mirrors = [
            (shard, copy)
            for shard, copy, member in zip(shards, walked, members, strict=True)
            if not has_strides(shard, member.strides)
        ]
        operands = _operands(program, members, walked, grad_dtype)
        self._device = operands.device
        self._runner = _runner_type(walked[0])(program, operands)

        self.stack: Stack | None = None
        if program.stages:
            tensors, states = [x.tensor for x in members], [x.state for x in members]
            self.stack = Stack(tensors, states, group, operands.seeds, together=program.together)

    def prepare(self, settings: Settings, grad_of: GradOf, *, takes_sparse: bool) -> bool:
        """Gather a step's inputs, changing nothing. Returns False if the batch is out of date."""
        if not (
            self.program.trace.fits_settings(settings)
            and self._roster.gather(grad_of, takes_sparse=takes_sparse)
        ):
            return False
        for node in self.program.hypers:
            name, index = node.payload
            value = settings[name] if index is None else settings[name][index]
            self._hypers[node] = value if type(value) is float else self._as_scalar(value)
        return True

    def run(self) -> Run:
        """Take the step that `prepare` gathered."""
        grads = self._roster.take()
        if not grads.stepped:
            return
        try:
            for shard, mirror in self._mirrors:
                mirror.copy_(shard)
            if not self._runner.begin(grads, self._hypers):
                return
            if self.stack is not None:
                self.stack.count += 1
                self.stack.grads = grads.tensors  # type: ignore[assignment]
            yield from self._run_rounds()
            for shard, mirror in self._mirrors:
                shard.copy_(mirror)
            torch._C._increment_version(grads.stepped)
        finally:
            self._runner.end()
            if self.stack is not None:
                self.stack.grads = ()

    def _run_rounds(self) -> Run:
        runner = self._runner
        totals: dict[Node, Scalar] = {}
        buffers: dict[Buffer, Tensor] = {}
        for index, current in enumerate(self.program.rounds):
            if index and current.scalars:
                runner.compute_scalars(index, totals)
            if current.totals:  # Other stacks run meanwhile, and may share scratch memory.
                buffers = {key: buffer.clone() for key, buffer in buffers.items()}
            for node in current.totals:
                total = yield node.payload, runner.scalar(node.args[0])
                totals[node] = total.to(self._device, wide_dtype(self._device))
            for call in current.calls:
                self._call_stage(call, buffers)
            if current.nodes:
                self._allocate(current, buffers)
                runner.make_pass(index, buffers)
            if current.sums and self._sharding is not None:
                add_over_shards(self._sharding, runner.local_sums(index))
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

    def _call_stage(self, call: Call, buffers: dict[Buffer, Tensor]) -> None:
        assert self.stack is not None
        inputs = [
            buffers.pop((call, position)) if node.elementwise else self._runner.scalar(node)
            for position, node in enumerate(call.inputs)
        ]
        results = call.stage(self.stack, *inputs)
        results = (results,) if isinstance(results, Tensor) else results or ()
        for node, result in zip(call.outputs, results, strict=True):
            if result.numel() != math.prod(self.stack.shape) or result.device != self._device:
                raise ValueError(
                    f"a stage returned shape {tuple(result.shape)} on {result.device}; "
                    f"it must have the size of {self.stack.shape}, on {self._device}"
                )
            buffers[node] = result.contiguous()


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


def _runner_type(param: Tensor) -> type[Runner]:
    if not use_kernel(param):
        return ReferenceRunner
    from flatout.optim.executor.fused import FusedRunner

    return FusedRunner
