"""Runs a program as PyTorch calls, on any device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.optim.compiler import graph
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.instructions import LENGTH, Instruction, execute, instructions_for
from flatout.optim.compiler.program import Buffer, Program, Round
from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor import noise
from flatout.optim.executor.layout import flat
from flatout.optim.executor.runner import Gradients, Operands, Scalar
from flatout.optim.executor.scalars import DeviceScalars, HostScalars
from flatout.runtime.integers import ceil_div
from flatout.runtime.precision import wide_dtype, working_dtype

# A CPU works through pieces that stay in each core's cache. Other devices only bound temporaries.
_CPU_PIECE_PER_THREAD = 2**17
_DEVICE_PIECE = 2**24


class _Piece(NamedTuple):
    """A run of one tensor's elements, with views of it in each slot's parts."""

    start: int
    length: int
    start_in_whole: int
    start_in_stack: int
    parts: dict[str, list[Tensor]]

    def of_stack(self, stack: Tensor) -> Tensor:
        return stack.view(-1).narrow(0, self.start_in_stack, self.length)

    def of_grad(self, grad: Tensor) -> Tensor:
        if grad.is_complex():
            return flat(grad).narrow(0, self.start, self.length)
        return grad.as_strided((self.length,), (1,), grad.storage_offset() + self.start)


class ReferenceRunner:
    """Computes scalars for all tensors at once, and then walks each tensor in pieces."""

    def __init__(self, program: Program, operands: Operands) -> None:
        self._program = program
        self._device = device = operands.device
        self._dtype = working_dtype(operands.dtype)
        on_host = device.type == "cpu"
        in_numpy = on_host and wide_dtype(device) is torch.float64
        self._scalars = (HostScalars if in_numpy else DeviceScalars)(program, operands)
        self._instructions = [instructions_for(each, on_host=on_host) for each in program.rounds]
        size = _CPU_PIECE_PER_THREAD * torch.get_num_threads() if on_host else _DEVICE_PIECE
        self._pieces = _cut_into_pieces(program, operands, size)
        self._multipliers = {
            slot.name: noise.draw_multiplier(position)
            for position, slot in enumerate(program.slots)
            if slot.format.stochastic
        }
        self._seeds = torch.tensor(operands.seeds, dtype=torch.int32, device=device)
        self._grads: dict[int, Tensor] = {}
        self._sums = torch.empty(0)

    def begin(self, grads: Gradients, hypers: Mapping[Node, Scalar]) -> bool:
        overflow = self._program.trace.overflow
        if overflow is not None and hypers[overflow.args[0]]:
            return False
        self._grads = {row: grad for row, grad in enumerate(grads.tensors) if grad is not None}
        self._scalars.begin(list(self._grads))
        self._scalars.compute(0, hypers)
        return True

    def compute_scalars(self, index: int, totals: Mapping[Node, Scalar]) -> None:
        self._scalars.compute(index, totals)

    def scalar(self, node: Node) -> Tensor:
        return self._scalars.vector(node)

    def make_pass(self, index: int, buffers: Mapping[Buffer, Tensor]) -> None:
        current, instructions = self._program.rounds[index], self._instructions[index]
        coefficients = self._coefficients(instructions)
        leaves = [
            node for node in current.nodes if node.op in ("grad", "output", "is_first_element")
        ]
        keys = self._noise_keys(current)
        sums = {}
        if current.sums:
            shape = (len(current.sums), len(self._grads))
            self._sums = torch.zeros(shape, dtype=wide_dtype(self._device), device=self._device)
            sums = dict(zip(current.sums, self._sums, strict=True))
        for position, (row, grad) in enumerate(self._grads.items()):
            for piece in self._pieces[row]:
                values = {key: column[position] for key, column in coefficients}
                values[LENGTH] = piece.length
                for node, slot in current.loads.items():
                    values[node] = slot.format.decode(piece.parts[slot.name], self._dtype)
                for node in leaves:
                    values[node] = self._leaf(node, piece, grad, buffers)
                execute(instructions, values)
                for node, total in sums.items():
                    total[position] += values[node.args[0]].sum()
                for buffer, node in current.fills.items():
                    piece.of_stack(buffers[buffer]).copy_(values[node])
                self._store(current, piece, values, keys[position] if keys else None)
        for node, total in sums.items():
            self._scalars.set(node, total)

    def local_sums(self, index: int) -> Tensor:
        return self._sums  # The scalars hold views of it.

    def end(self) -> None:
        self._grads = {}

    def _coefficients(self, instructions: list[Instruction]) -> list[tuple[Any, Sequence[Any]]]:
        columns: dict[Any, Sequence[Any]] = {}
        for each in instructions:
            if each.factor is not None:
                columns[each.factor] = self._scalars.floats(each.factor[1])
            for node in each.args:
                if not (node.elementwise or node is LENGTH or node in columns):
                    columns[node] = self._scalars.tensors(node, self._dtype)
        return list(columns.items())

    def _noise_keys(self, current: Round) -> Sequence[Tensor]:
        if not any(slot.format.stochastic for slot in current.stores):
            return ()
        counts = self._scalars.vector(self._program.trace.scalar_slots[STEP].new)
        rows = list(self._grads)
        seeds = self._seeds if len(rows) == len(self._seeds) else self._seeds[rows]
        return noise.step_keys(seeds, counts).unbind()

    def _leaf(
        self, node: Node, piece: _Piece, grad: Tensor, buffers: Mapping[Buffer, Tensor]
    ) -> Tensor:
        if node.op == "is_first_element":
            return torch.arange(piece.length, device=self._device) == -piece.start_in_whole
        values = piece.of_grad(grad) if node is graph.GRAD else piece.of_stack(buffers[node])
        return values if values.dtype is self._dtype else values.to(self._dtype)

    def _store(
        self, current: Round, piece: _Piece, values: dict[Any, Any], key: Tensor | None
    ) -> None:
        bits = None if key is None else noise.element_noise(key, piece.start_in_whole, piece.length)
        pending = [
            # A value that was only loaded is some slot's own memory, which a store may overwrite.
            (slot, values[slot.new].clone() if slot.new in current.loads else values[slot.new])
            for slot in current.stores
            if values[slot.new] is not piece.parts[slot.name][0]
        ]
        for slot, result in pending:
            multiplier = self._multipliers.get(slot.name)
            draws = None if bits is None or multiplier is None else bits * multiplier
            slot.format.encode(piece.parts[slot.name], result, draws)


def _cut_into_pieces(program: Program, operands: Operands, size: int) -> list[list[_Piece]]:
    pieces: list[list[_Piece]] = []
    before = 0
    for row, length in enumerate(operands.lengths):
        pieces.append([])
        for start in range(0, length, size):
            stop = min(start + size, length)
            parts = {
                slot.name: [
                    flat(operands.stored[slot.name + suffix][row])[
                        start // span : ceil_div(stop, span)
                    ]
                    for suffix, _, span in slot.format.parts
                ]
                for slot in program.slots
            }
            in_whole = operands.first_elements[row] + start
            pieces[row].append(_Piece(start, stop - start, in_whole, before + start, parts))
        before += length
    return pieces
