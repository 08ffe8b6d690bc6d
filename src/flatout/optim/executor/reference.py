"""Runs a program as PyTorch calls, on any device."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy
import torch
from torch import Tensor

from flatout.optim.compiler import graph
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.instructions import LENGTH, Instruction, execute, instructions_for, sign
from flatout.optim.compiler.program import Buffer, Program, Round
from flatout.optim.compiler.tracing import STEP, Slot
from flatout.optim.executor import noise
from flatout.optim.executor.formats import flat
from flatout.optim.executor.runner import Gradients, Operands, Scalar
from flatout.runtime.integers import ceil_div
from flatout.runtime.precision import wide_dtype, working_dtype
from flatout.runtime.private import foreach_copy_

# A CPU works through pieces that stay in each core's cache. Other devices only bound temporaries.
_CPU_PIECE_PER_THREAD = 2**17
_DEVICE_PIECE = 2**24


_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "power": operator.pow,
    "less": operator.lt,
    "less_equal": operator.le,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
}


class _Piece(NamedTuple):
    """A run of one tensor's elements, with views of it in each slot's parts."""

    start: int
    length: int
    start_in_whole: int
    start_in_stack: int
    parts: dict[str, list[Tensor]]

    def decoded(self, slot: Slot, dtype: torch.dtype) -> Tensor:
        values = slot.format.decode(self.parts[slot.name], dtype)
        return values if len(values) == self.length else values[: self.length]

    def on(self, device: torch.device) -> _Piece:
        """The same, with copies of the parts that are elsewhere."""
        parts = {name: [x.to(device) for x in each] for name, each in self.parts.items()}
        return self._replace(parts=parts)

    def take(self, other: _Piece, slots: Sequence[Slot]) -> None:
        for slot in slots:
            for own, new in zip(self.parts[slot.name], other.parts[slot.name], strict=True):
                own.copy_(new)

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
        self._is_offloaded = any(slot.is_offloaded for slot in program.slots)
        in_numpy = on_host and wide_dtype(device) is torch.float64
        self._scalars = (_HostScalars if in_numpy else _DeviceScalars)(program, operands)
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
            for at_home in self._pieces[row]:
                piece = at_home.on(self._device) if self._is_offloaded else at_home
                values = {key: column[position] for key, column in coefficients}
                values[LENGTH] = piece.length
                for node, slot in current.loads.items():
                    values[node] = piece.decoded(slot, self._dtype)
                for node in leaves:
                    values[node] = self._leaf(node, piece, grad, buffers)
                execute(instructions, values)
                for node, total in sums.items():
                    total[position] += values[node.args[0]].sum()
                for buffer, node in current.fills.items():
                    piece.of_stack(buffers[buffer]).copy_(values[node])
                self._store(current, piece, values, keys[position] if keys else None)
                if piece is not at_home:
                    at_home.take(piece, current.stores)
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


class _DeviceScalars:
    """A program's scalars, computed once a step for all of a batch's tensors together.

    Each is a tensor: one number if all parameters share it, or else one for each in `rows`.
    """

    _library: Any = torch
    _operators: ClassVar = _OPERATORS | {"sign": sign}

    def __init__(self, program: Program, operands: Operands) -> None:
        self._program = program
        self._device = operands.device
        self._dtype = wide_dtype(operands.device)
        self._state = {slot.name: operands.stored[slot.name] for slot in program.scalar_slots}
        self._count = len(operands.lengths)
        self._per_tensor = {node: self._vector(each) for node, each in operands.measures.items()}
        self._per_tensor[graph.node("numel")] = self._vector(operands.whole_lengths)
        first_round = program.rounds[0].scalars
        self._constants = {x: self._number(x.payload) for x in first_round if x.op == "constant"}
        self._rows: list[int] = []
        self._values: dict[Node, Any] = {}

    def begin(self, rows: list[int]) -> None:
        """Start a step of the parameters in `rows`."""
        self._rows, self._values = rows, dict(self._constants)
        for node, values in self._per_tensor.items():
            self._values[node] = values if len(rows) == self._count else values[rows]

    def compute(self, index: int, given: Mapping[Node, Scalar]) -> None:
        current, values = self._program.rounds[index], self._values
        for node in current.scalars:
            if node in values:
                continue
            if node in given:
                values[node] = self._number(given[node])
            elif node.op == "scalar_state":
                values[node] = self._load(node.payload)
            else:
                function = self._operators.get(node.op) or getattr(self._library, node.op)
                values[node] = function(*[values[arg] for arg in node.args])
        for slot in current.scalar_stores:
            self._store(slot.name, slot.new)

    def set(self, node: Node, values: Tensor) -> None:
        self._values[node] = values

    def vector(self, node: Node) -> Tensor:
        return torch.as_tensor(self._values[node]).expand(len(self._rows))

    def tensors(self, node: Node, dtype: torch.dtype) -> Sequence[Tensor]:
        """A 0-d tensor for each row."""
        values = self._as_tensor(self._values[node], torch.bool if node.is_condition else dtype)
        return values.unbind() if values.ndim else [values] * len(self._rows)

    def floats(self, node: Node) -> Sequence[float]:
        values = self._values[node].tolist()
        return values if isinstance(values, list) else [values] * len(self._rows)

    def _as_tensor(self, values: Any, dtype: torch.dtype) -> Tensor:
        return values.to(dtype)

    def _number(self, value: Scalar) -> Any:
        if isinstance(value, Tensor):
            return value.reshape(()).to(self._dtype)
        return torch.scalar_tensor(value, dtype=self._dtype, device=self._device)

    def _vector(self, values: Sequence[float]) -> Any:
        return torch.tensor(values, dtype=self._dtype, device=self._device)

    def _load(self, name: str) -> Any:
        return torch.stack([self._state[name][row] for row in self._rows]).to(self._dtype)

    def _store(self, name: str, node: Node) -> None:
        targets = [self._state[name][row] for row in self._rows]
        foreach_copy_(targets, self.vector(node).unbind())


class _HostScalars(_DeviceScalars):
    """On the CPU they are NumPy's, whose arithmetic on one number costs a fiftieth of torch's."""

    _library = numpy
    _operators: ClassVar = _OPERATORS

    def __init__(self, program: Program, operands: Operands) -> None:
        super().__init__(program, operands)
        self._views = {name: [x.numpy() for x in each] for name, each in self._state.items()}

    def compute(self, index: int, given: Mapping[Node, Scalar]) -> None:
        with numpy.errstate(all="ignore"):  # The branch that a `where` drops may divide by zero.
            super().compute(index, given)

    def set(self, node: Node, values: Tensor) -> None:
        self._values[node] = values.numpy()

    def _as_tensor(self, values: Any, dtype: torch.dtype) -> Tensor:
        return torch.from_numpy(numpy.asarray(values)).to(dtype)

    def _number(self, value: Scalar) -> Any:
        return numpy.float64(float(value))

    def _vector(self, values: Sequence[float]) -> Any:
        return numpy.array(values, dtype=numpy.float64)

    def _load(self, name: str) -> Any:
        values = [self._views[name][row].item() for row in self._rows]
        return self._number(values[0]) if len(set(values)) == 1 else self._vector(values)

    def _store(self, name: str, node: Node) -> None:
        for row, value in zip(self._rows, self.floats(node), strict=True):
            self._views[name][row][()] = value
