"""The symbolic numbers that rules compute with, and the expression graph that they build."""

from __future__ import annotations

import numbers
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

CONDITIONS = frozenset(
    {"less", "less_equal", "equal", "not_equal", "and", "or", "not", "signbit", "is_first_element"}
)


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. Equal expressions are the same object, so nothing is computed twice.

    A node has a value for each element of a parameter, or else is a scalar: one for each tensor.
    """

    op: str
    args: tuple[Node, ...]
    payload: Any
    elementwise: bool

    @property
    def is_condition(self) -> bool:
        return self.op in CONDITIONS


_known: weakref.WeakValueDictionary[Hashable, Node] = weakref.WeakValueDictionary()
_known_lock = threading.Lock()


def node(op: str, *args: Node, payload: Hashable = None, elementwise: bool | None = None) -> Node:
    if elementwise is None:
        elementwise = any(arg.elementwise for arg in args)
    key = (op, tuple(map(id, args)), payload)
    with _known_lock:
        return _known.setdefault(key, Node(op, args, payload, elementwise))


def constant(number: float) -> Node:
    return node("constant", payload=float(number) + 0.0)  # -0.0 would share 0.0's node anyway.


def stored(name: str) -> Node:
    """What the parameter or a piece of its state held before the step."""
    return node("stored", payload=name, elementwise=True)


def spread(source: Node) -> Node:
    """`source` for each element."""
    return source if source.elementwise else node("copy", source, elementwise=True)


GRAD = node("grad", elementwise=True)
ZERO, ONE = constant(0), constant(1)


def arithmetic(op: str, *args: Node) -> Node:
    """A node for `op`, with as much of the work as possible moved from elements to scalars."""
    if op == "divide" and args[0].elementwise and not args[1].elementwise:
        return arithmetic("multiply", args[0], node("divide", ONE, args[1]))
    if op == "divide" and is_scaled(args[1]):
        return arithmetic(op, arithmetic(op, args[0], args[1].args[0]), args[1].args[1])
    if op == "divide" and is_scaled(args[0]):
        return arithmetic("multiply", node(op, args[0].args[0], args[1]), args[0].args[1])
    if op == "subtract" and args[1] is ZERO:
        return args[0]
    if op == "subtract" and is_scaled(args[1]):
        return node("add", args[0], arithmetic("multiply", args[1], constant(-1)))
    if op == "multiply":
        left, right = args if args[0].elementwise else args[::-1]
        if ZERO in args and not left.elementwise:
            return ZERO
        if ONE in args:
            return left if right is ONE else right
        if is_scaled(left) and not right.elementwise:
            return node(op, left.args[0], node(op, left.args[1], right))
        return node(op, left, right)
    return node(op, *args)


def is_scaled(source: Node) -> bool:
    """Whether `source` is elements times a scalar, which `arithmetic` puts in that order."""
    return source.op == "multiply" and source.elementwise and not source.args[1].elementwise


def factor_of_grad(value: Value) -> Value | None:
    """The scalar by which `value` is a multiple of the raw gradient, if it is one."""
    source = value._node
    if is_scaled(source) and source.args[0] is GRAD:
        return Value(source.args[1])
    return Value(ONE) if source is GRAD else None


def in_order(roots: Iterable[Node], is_given: Callable[[Node], bool]) -> list[Node]:
    """The nodes that `roots` need, arguments first, not looking behind those that are given."""
    seen: dict[Node, None] = {}

    def visit(current: Node) -> None:
        if current not in seen:
            for arg in () if is_given(current) else current.args:
                visit(arg)
            seen[current] = None

    for root in roots:
        visit(root)
    return list(seen)


def _operator(op: str, *, swapped: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return _apply(op, other, self) if swapped else _apply(op, self, other)

    return method


class Value:
    """A number for each element of a parameter, or one for the whole tensor.

    It has the arithmetic and comparison operators, `abs`, and `&`, `|` and `~` for conditions. In
    arithmetic a condition counts as 1 or 0. Its contents are not known while a rule is traced, so
    it cannot steer an `if`: use `where`.
    """

    __slots__ = ("_node",)
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, node: Node) -> None:
        self._node = node

    __add__ = __radd__ = _operator("add")
    __mul__ = __rmul__ = _operator("multiply")
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __rpow__ = _operator("power", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)

    def __eq__(self, other: Operand) -> Value:  # type: ignore[override]
        return _apply("equal", self, other)

    def __ne__(self, other: Operand) -> Value:  # type: ignore[override]
        return _apply("not_equal", self, other)

    def __pow__(self, exponent: Operand) -> Value:
        """The base may be negative only if the exponent is a Python integer."""
        if isinstance(exponent, Value) or exponent != int(exponent):
            return _apply("power", self, exponent)
        if exponent < 0:
            return 1 / self**-exponent
        if exponent == 0:
            return Value(ONE)
        half = self ** (exponent // 2)
        return half * half * self if exponent % 2 else half * half

    def __neg__(self) -> Value:
        return self * -1

    def __abs__(self) -> Value:
        return _apply("abs", self)

    def __and__(self, other: Operand) -> Value:
        return Value(node("and", as_condition(self), as_condition(other)))

    def __or__(self, other: Operand) -> Value:
        return Value(node("or", as_condition(self), as_condition(other)))

    def __invert__(self) -> Value:
        return Value(node("not", as_condition(self)))

    def __bool__(self) -> bool:
        raise TypeError(
            "a rule cannot branch on a Value, whose contents are known only during the step; "
            "use where(), or branch on step.option(), step.enabled() or step.fact()"
        )


Operand = Value | float


def as_number(value: Operand) -> Node:
    if isinstance(value, numbers.Real):
        return constant(float(value))
    if not isinstance(value, Value):
        raise TypeError(f"a rule used a {type(value).__name__}; it must be a Value or a number")
    if value._node.is_condition:
        return node("where", value._node, ONE, ZERO)
    return value._node


def as_condition(value: Operand) -> Node:
    if isinstance(value, Value) and value._node.is_condition:
        return value._node
    return node("not_equal", as_number(value), ZERO)


def _apply(op: str, *operands: Operand) -> Value:
    return Value(arithmetic(op, *map(as_number, operands)))


def sqrt(x: Operand) -> Value:
    """The square root."""
    return _apply("sqrt", x)


def exp(x: Operand) -> Value:
    """e to the power `x`."""
    return _apply("exp", x)


def log(x: Operand) -> Value:
    """The natural logarithm."""
    return _apply("log", x)


def log1p(x: Operand) -> Value:
    """ln(1 + x), accurate for small `x`."""
    return _apply("log1p", x)


def tanh(x: Operand) -> Value:
    """The hyperbolic tangent."""
    return _apply("tanh", x)


def sign(x: Operand) -> Value:
    """−1, 0 or 1. A NaN passes through."""
    return _apply("sign", x)


def signbit(x: Operand) -> Value:
    """The condition that `x` is negative, or is −0."""
    return _apply("signbit", x)


def maximum(x: Operand, y: Operand) -> Value:
    """The larger of the two. A NaN passes through."""
    return _apply("maximum", x, y)


def minimum(x: Operand, y: Operand) -> Value:
    """The smaller of the two. A NaN passes through."""
    return _apply("minimum", x, y)


def clamp(x: Operand, low: Operand, high: Operand) -> Value:
    """`x`, held between `low` and `high`."""
    return minimum(maximum(x, low), high)


def where(condition: Operand, x: Operand, y: Operand) -> Value:
    """`x` where the condition holds, and `y` elsewhere."""
    return Value(node("where", as_condition(condition), as_number(x), as_number(y)))


def sum_of(x: Operand) -> Value:
    """The sum over the tensor's elements. Using it costs a pass over memory."""
    return Value(node("sum", spread(as_number(x)), elementwise=False))


def norm(x: Operand) -> Value:
    """The tensor's Frobenius norm."""
    return sqrt(sum_of(x * x))


def rms(x: Operand) -> Value:
    """The root of the mean of the tensor's squares."""
    return sqrt(sum_of(x * x) / maximum(NUMEL, 1))


NUMEL = Value(node("numel"))
