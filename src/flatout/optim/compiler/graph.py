"""The expression graph that a traced rule becomes."""

from __future__ import annotations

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
