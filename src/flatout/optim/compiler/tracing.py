"""What a rule sees of the step, and the record of what it did."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import torch
from numpy import ndarray
from torch import Tensor

from flatout.optim.compiler import graph
from flatout.optim.compiler.graph import (
    NUMEL,
    Node,
    Operand,
    Value,
    as_condition,
    as_number,
    sum_of,
    where,
)
from flatout.optim.executor.formats import PARAM, Format, Kind, Plain, choose_format
from flatout.optim.executor.stages import Stage
from flatout.runtime.checks import check_choice

Settings = Mapping[str, Any]
Initial = float | Callable[[Tensor], Tensor]

STEP = "step"
STATE_PREFIX = "state prefix"  # An override, with which the names of new state then begin.


@dataclass
class ScalarSlot:
    """A piece of state that is one number. `new` is what the rule leaves in it."""

    name: str
    old: Node
    new: Node
    init: Initial
    optional: bool


@dataclass
class Slot(ScalarSlot):
    """The parameter, or a piece of state with a number for each of its elements."""

    format: Format
    is_offloaded: bool = False  # It lies in host memory.

    @property
    def keys(self) -> list[str]:
        return [self.name + part.suffix for part in self.format.parts]


@dataclass(frozen=True, eq=False)
class Call:
    """One use of a whole-tensor stage. Its buffers are known by their nodes."""

    stage: Stage
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    dtype: torch.dtype | None


@dataclass
class Trace:
    """A rule's effects, and the options and facts on which it chose its way."""

    slots: dict[str, Slot] = field(default_factory=dict)
    scalar_slots: dict[str, ScalarSlot] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    overflow: Node | None = None
    options: dict[str, Any] = field(default_factory=dict)
    switches: dict[str, bool] = field(default_factory=dict)
    facts: dict[Callable[[Tensor], Any], Any] = field(default_factory=dict)

    def fits_settings(self, settings: Settings) -> bool:
        if list(map(settings.get, self.options)) != list(self.options.values()):
            return False
        switches = map(settings.get, self.switches)
        return list(map(_is_enabled, switches)) == list(self.switches.values())

    def fits_param(self, param: Tensor) -> bool:
        return all(fact(param) == value for fact, value in self.facts.items())


class State:
    """A piece of state. `value` is what it holds; what is assigned to it is stored."""

    def __init__(self, slot: ScalarSlot, step: Step) -> None:
        self._slot = slot
        self._step = step

    @property
    def value(self) -> Value:
        """What it held before the step, or what was last assigned to it."""
        return Value(self._slot.new)

    @value.setter
    def value(self, value: Operand) -> None:
        for condition in self._step._frozen:
            value = where(condition, self.value, value)
        new = as_number(value)
        if isinstance(self._slot, Slot):
            new = graph.spread(new)
        elif new.elementwise:
            raise ValueError(
                f"state {self._slot.name!r} is a scalar, and was given a value for each element"
            )
        self._slot.new = new


class Step:
    """One step of one parameter, as a rule sees it.

    Attributes:
        param: The parameter. The last rule of a chain moves it, by assigning to this.
        grad: The gradient after unscaling, `maximize`, `max_grad_norm` and MARS.
        lr: The learning rate, with warm-up.
        count: The number of this step, from 1.
        numel: The number of elements.
        is_first_element: The condition that holds for the tensor's first element only.
    """

    def __init__(self, settings: Settings, param: Tensor) -> None:
        self._settings = settings
        self._param = param
        self._trace = Trace()
        self._frozen: list[Operand] = []
        self._skipped: list[Operand] = []
        self._totals: set[str] = set()
        self._overrides: dict[str, Any] = {}

        old = graph.stored(PARAM)
        self._trace.slots[PARAM] = Slot(PARAM, old, old, 0.0, True, self._format("param"))
        counter = self.state(STEP, kind="scalar")
        counter.value += 1
        if self.enabled("found_inf"):
            self._trace.overflow = as_condition(self.hyper("found_inf"))

        self.param = Value(old)
        self.grad = Value(graph.GRAD)
        self.lr: Value = self.hyper("lr")
        self.count = counter.value
        self.numel = NUMEL
        self.is_first_element = Value(graph.node("is_first_element", elementwise=True))

    def hyper(self, name: str) -> Any:
        """The group's number `name` as a `Value`, or its tuple of numbers as a tuple of them.

        It is read on every step, so schedulers may change it, and it may be a tensor.
        """
        if name in self._overrides:
            value = self._overrides[name]
            return tuple(map(_as_value, value)) if _is_sequence(value) else _as_value(value)
        if self._settings.get(name) is None:
            raise ValueError(f"a rule needs the hyperparameter {name!r}; pass it to the optimizer")
        setting = self._settings[name]
        if _is_sequence(setting):
            return tuple(Value(graph.node("hyper", payload=(name, i))) for i in range(len(setting)))
        return Value(graph.node("hyper", payload=(name, None)))

    def override(self, name: str, value: Operand | tuple[Operand, ...]) -> None:
        """Put `value` in the place of the group's setting, for the rest of the chain."""
        self._overrides[name] = value

    def option(self, name: str) -> Any:
        """The group's setting `name` itself, or `None`. If it changes, the rule is traced again."""
        if name in self._overrides:
            return self._overrides[name]
        return self._trace.options.setdefault(name, self._settings.get(name))

    def enabled(self, name: str) -> bool:
        """Whether the group has a setting `name` other than `None`, `False` or 0."""
        if name in self._overrides:
            return isinstance(self._overrides[name], Value) or bool(self._overrides[name])
        return self._trace.switches.setdefault(name, _is_enabled(self._settings.get(name)))

    def fact(self, function: Callable[[Tensor], Any]) -> Any:
        """`function(param)`, to branch on. Each answer gets a kernel of its own."""
        return self._trace.facts.setdefault(function, function(self._param))

    def measure(self, function: Callable[[Tensor], float]) -> Value:
        """`function(param)` as a `Value`, for factors that depend on the shape."""
        return Value(graph.node("measure", payload=function))

    def state(
        self, name: str, *, kind: Kind = "mean", init: Initial = 0.0, optional: bool = False
    ) -> State:
        """Declare a piece of state, which is kept as `optimizer.state[param][name]`.

        Args:
            name: If a chain declares it again, the second is `name_2`, and so on.
            kind: A `"mean"` has the parameter's shape, and is stored as `state_dtype` or `ecc`
                says. So is a `"square"`, which is never negative. `"weights"` are stored as finely
                as the parameter is. A `"scalar"` is one number.
            init: The first value, or a function that makes it from the parameter.
            optional: A checkpoint that lacks it may still be loaded.
        """
        check_choice("kind", kind, get_args(Kind))
        slots, scalar_slots = self._trace.slots, self._trace.scalar_slots
        name = self._overrides.get(STATE_PREFIX, "") + name
        name = _unused(name, slots.keys() | scalar_slots.keys())
        if kind == "scalar":
            old = graph.node("scalar_state", payload=name)
            scalar_slots[name] = ScalarSlot(name, old, old, init, optional)
            return State(scalar_slots[name], self)
        old = graph.stored(name)
        storage, is_offloaded = self._format(kind), self.enabled("offload_state")
        slots[name] = Slot(name, old, old, init, optional, storage, is_offloaded)
        return State(slots[name], self)

    def average(self, name: str, x: Operand, beta: Operand, *, kind: Kind = "mean") -> Value:
        """Declare the moving average m ← βm + (1 − β)x, and return its new value."""
        average = self.state(name, kind=kind)
        average.value = new = average.value * beta + x * (1 - beta)
        return new

    def total(
        self, x: Value, *, over: Literal["group", "optimizer"] = "group", name: str = "total"
    ) -> Value:
        """The sum of `x` over all parameters with a gradient whose rules ask for `name`."""
        check_choice("over", over, ("group", "optimizer"))
        name = _unused(name, self._totals)
        self._totals.add(name)
        share = sum_of(x) if x._node.elementwise else x
        return Value(graph.node("total", as_number(share), payload=(over, name)))

    def skip(self, condition: Operand) -> None:
        """Leave the parameter as it was where `condition` holds. State is still stored."""
        self._skipped.append(condition)

    @contextmanager
    def frozen(self, condition: Operand) -> Iterator[None]:
        """State assigned inside the block keeps its value where `condition` holds."""
        self._frozen.append(condition)
        try:
            yield
        finally:
            self._frozen.pop()

    def _whole(
        self, stage: Stage, *inputs: Operand, dtype: torch.dtype | None = None, outputs: int = 1
    ) -> Any:
        """Pass stacked tensors through `stage`, between two fused passes. Not yet public."""
        position = len(self._trace.calls)
        results = tuple(
            graph.node("output", payload=(position, index), elementwise=True)
            for index in range(outputs)
        )
        self._trace.calls.append(Call(stage, tuple(map(as_number, inputs)), results, dtype))
        return Value(results[0]) if outputs == 1 else tuple(map(Value, results))

    def _format(self, kind: Kind | Literal["param"]) -> Format:
        return choose_format(kind, self.fact(_dtype_of), self.option)


Rule = Callable[[Value, Step], Value]
"""A function `(update, step) -> update`. It is called once, on symbolic values."""


def trace(rule: Rule, settings: Settings, param: Tensor) -> Trace:
    step = Step(settings, param)
    rule(step.grad, step)
    step._trace.slots[PARAM].new = graph.spread(as_number(final_param(step)))
    return step._trace


def final_param(step: Step) -> Value:
    """The parameter as it will be stored, if no later rule moves it."""
    param = step.param
    for condition in step._skipped:
        param = where(condition, Value(graph.stored(PARAM)), param)
    return param


def rounded_to_nearest(param: Value, step: Step) -> Value:
    """`param` as plain 16-bit weights will hold it. Where rounding is unbiased, `param` itself."""
    storage = step._trace.slots[PARAM].format
    if not isinstance(storage, Plain) or storage.is_exact or storage.stochastic:
        return param
    op = "to_half" if storage.dtype is torch.float16 else "to_bfloat16"
    return Value(graph.node(op, as_number(param)))


def overrides_of(step: Step) -> dict[str, Any]:
    """The live overrides, for the rules that limit how far one reaches."""
    return step._overrides


def _as_value(operand: Operand) -> Value:
    return Value(as_number(operand))


def _is_sequence(setting: Any) -> bool:
    return isinstance(setting, Sequence) or (isinstance(setting, ndarray) and setting.ndim > 0)


def _dtype_of(param: Tensor) -> torch.dtype:
    return param.dtype


def _is_enabled(setting: Any) -> bool:
    # Asking a tensor for its truth would be a sync. `None` comes first because it is quick.
    return setting is not None and (isinstance(setting, Tensor) or bool(setting))


def _unused(name: str, taken: Container[str]) -> str:
    candidate, count = name, 1
    while candidate in taken:
        count += 1
        candidate = f"{name}_{count}"
    return candidate
