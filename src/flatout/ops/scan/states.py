"""Turning elements into the states that a scan combines, and back.

An operator works on one tensor of states. `cummin` and `cummax` fit that mould by packing a value
and its position into an integer that sorts as the pair does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.values import ranks, rounded_to, to_arithmetic
from flatout.runtime.coalescing import load


class Operation(NamedTuple):
    """What a scan computes. Every field is a constexpr."""

    operator: Any
    identity: Any
    state_dtype: Any
    coding: Any  # See `encode`.
    lowest_wins: Any
    reverse: Any


@triton.jit
def encode(
    values: tl.tensor,
    positions: tl.tensor,
    target_ptrs: tl.tensor,
    mask: tl.tensor,
    operation: Operation,
    FASTEST: tl.constexpr,
) -> tl.tensor:
    """The states of single elements.

    Pairs too wide to pack take two scans: "rank" finds the extremes, and "match" then finds the
    latest position at which the input equalled them.
    """
    CODING: tl.constexpr = operation.coding
    LOWEST_WINS: tl.constexpr = operation.lowest_wins
    if CODING == "value":
        state = rounded_to(values, target_ptrs.dtype.element_ty)
    elif CODING == "rank":
        state = ranks(to_arithmetic(values), LOWEST_WINS).to(tl.int64)
    elif CODING == "match":
        wide, extremes = to_arithmetic(values), to_arithmetic(load(target_ptrs, mask, FASTEST))
        state = tl.where((wide == extremes) | (wide != wide), positions, 0).to(tl.int64)
    else:
        wide = to_arithmetic(values)
        sign = wide.to(tl.uint32, bitcast=True) >> 31  # The rank forgets that of a zero.
        low = (positions.to(tl.uint32) << 1) | sign
        state = (ranks(wide, LOWEST_WINS).to(tl.int64) << 32) | low.to(tl.int64)
    return state


@triton.jit
def decode(
    state: tl.tensor, dtype: tl.constexpr, CODING: tl.constexpr, LOWEST_WINS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The values and the positions that states stand for. A coding may hold only one of them."""
    if CODING == "value" or CODING == "match":
        values, positions = state, state
    else:
        rank = (state >> 32).to(tl.int32) if CODING == "pair" else state
        positions = (state.to(tl.uint32) >> 1).to(tl.int64)
        if dtype.is_floating():
            if CODING == "pair":
                sign = state.to(tl.int32) << 31
            else:
                sign = (rank > 0 if LOWEST_WINS else rank < 0).to(tl.int32) << 31
            values = (tl.abs(rank.to(tl.int32)) | sign).to(tl.float32, bitcast=True)
        else:
            values = ~rank if LOWEST_WINS else rank
    return values, positions
