"""A pass's arithmetic as a list of PyTorch calls, with few temporaries."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.optim.compiler import graph
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Round

# The key under which a pass's values hold how many elements it is working on.
LENGTH = graph.node("length")


def sign(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.sign` alone would turn a NaN into 0."""
    return torch.add(x.sign(), x.clamp(0, 0), out=out)


def _rounded(dtype: torch.dtype, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    return (torch.empty_like(x) if out is None else out).copy_(x.to(dtype))


_RENAMED: dict[str, Callable[..., Tensor]] = {
    "sign": sign,
    "to_half": partial(_rounded, torch.float16),
    "to_bfloat16": partial(_rounded, torch.bfloat16),
    "equal": torch.eq,
    "and": torch.logical_and,
    "or": torch.logical_or,
    "not": torch.logical_not,
    "power": torch.pow,
    "copy": Tensor.repeat,
}
_FUSED = {"multiply": torch.addcmul, "divide": torch.addcdiv}


class Instruction(NamedTuple):
    result: Node
    function: Callable[..., Tensor]
    args: tuple[Node, ...]
    factor: tuple[str, Node] | None = None  # A keyword, and the scalar that it takes as a float.
    into: Node | None = None  # Whose memory the result may take.


def instructions_for(current: Round, *, on_host: bool) -> list[Instruction]:
    """The pass's arithmetic, in place where that is safe."""
    computed = [x for x in current.nodes if x.elementwise and x.args and x not in current.loads]
    uses = Counter([*(arg for node in computed for arg in node.args), *current.results])
    instructions = {node: _plain(node) for node in computed}
    if on_host:  # Elsewhere, reading a scalar as a float would be a sync.
        for node in computed:
            if node.op == "add":
                _absorb_product(node, instructions, uses)

    _reuse_memory(current, instructions, uses)
    return list(instructions.values())


def _reuse_memory(
    current: Round, instructions: dict[Node, Instruction], uses: Counter[Node]
) -> None:
    """Put results where a temporary, or the state that they replace, is no longer needed."""
    position = {node: index for index, node in enumerate(instructions)}
    last_use = {arg: node for node, each in instructions.items() for arg in each.args}
    kept = set(current.results)
    homes = {}
    for slot in current.stores:
        if slot.format.is_exact and slot.old in last_use and slot.old not in kept:
            homes[slot.new] = slot.old
            # As in m·β + x: a first term that serves nothing else is worked out in place too.
            first = last_use[slot.old]
            if uses[first] == 1 and last_use.get(first) is slot.new and first not in kept:
                homes.setdefault(first, slot.old)

    in_state = set()
    for node, each in instructions.items():
        if node.is_condition or node.op == "copy":
            continue
        if node in homes and position[last_use[homes[node]]] <= position[node]:
            instructions[node] = each._replace(into=homes[node])
            in_state.add(node)
            continue
        for arg in each.args:
            is_spent = arg in position and last_use[arg] is node and arg not in kept
            if is_spent and not (arg.is_condition or arg in in_state):
                instructions[node] = each._replace(into=arg)


def _plain(node: Node) -> Instruction:
    function = _RENAMED.get(node.op) or getattr(torch, node.op)
    return Instruction(node, function, (*node.args, LENGTH) if node.op == "copy" else node.args)


def _absorb_product(node: Node, instructions: dict[Node, Instruction], uses: Counter[Node]) -> None:
    """Turn a + b·s, a + b·c·s and a + b/c·s into one call each."""
    for base, term in (node.args, node.args[::-1]):
        if base.elementwise and term in instructions and uses[term] == 1 and graph.is_scaled(term):
            inner, factor = instructions.pop(term).args
            if inner in instructions and uses[inner] == 1 and inner.op in _FUSED:
                args = (base, *instructions.pop(inner).args)
                instructions[node] = Instruction(node, _FUSED[inner.op], args, ("value", factor))
            else:
                instructions[node] = Instruction(node, torch.add, (base, inner), ("alpha", factor))
            return


def execute(instructions: list[Instruction], values: dict[Any, Any]) -> None:
    """Add each result to `values`, which holds tensors by node and floats by factor."""
    look_up = values.__getitem__
    for result, function, args, factor, into in instructions:
        keywords = {} if factor is None else {factor[0]: values[factor]}
        if into is not None:
            keywords["out"] = values[into]
        values[result] = function(*map(look_up, args), **keywords)
