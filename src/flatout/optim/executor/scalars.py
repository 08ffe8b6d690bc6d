"""The reference path's scalars: computed once a step, for all of a batch's tensors together."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy
import torch
from torch import Tensor

from flatout.optim.compiler import graph
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.instructions import sign
from flatout.optim.compiler.program import Program
from flatout.optim.executor.runner import Operands, Scalar
from flatout.runtime.precision import wide_dtype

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


class DeviceScalars:
    """Each is a tensor: one number if all parameters share it, or else one for each in `rows`."""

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
        torch._foreach_copy_(targets, self.vector(node).unbind())


class HostScalars(DeviceScalars):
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
