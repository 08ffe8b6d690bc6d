"""The kernel behind sums, means, maxima and minima.

A tensor is seen as lanes, one for each result, and the steps that are reduced. A program walks a
span of steps, keeping a partial result for each group of its tile, and folds those at the end. For
an extreme it notes only the group in which it was found, and then looks for it among that group's
items, so that tracking indices adds almost nothing to the walk.
"""

import triton
import triton.language as tl

from flatout.ops.tiles import (
    GROUP,
    ITEM,
    LANE,
    VECTOR,
    Axis,
    arange_along,
    fold,
    inside,
    offsets,
    ranks,
    rounded_to,
    to_arithmetic,
    widened,
)
from flatout.runtime.coalescing import load
from flatout.runtime.kernel_helpers import narrow


@triton.jit(do_not_specialize=["span_steps", "lane_blocks"])
def reduce_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    source_indices_ptr: tl.tensor,
    steps: Axis,
    lanes: Axis,
    span_steps: tl.tensor,
    lane_blocks: tl.tensor,
    divisor: tl.tensor,
    FIND: tl.constexpr,
    READ_AS: tl.constexpr,
    GROUPS: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
    STAGES: tl.constexpr,
    UNALIGNED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Write the "sum", "max" or "min" of each span to a row of the target.

    If there are several spans a second launch reduces those rows, and takes the indices that go
    with them from `source_indices_ptr`. `UNALIGNED` is for contiguous rows at odd offsets.
    """
    STEPS: tl.constexpr = GROUPS * ITEMS
    FASTEST: tl.constexpr = GROUP if steps.leads[0] else LANE
    program = widened(tl.program_id(0), WIDE)
    span, lane = program // lane_blocks, program % lane_blocks * LANES + arange_along(LANES, LANE)
    group, item = widened(arange_along(GROUPS, GROUP) * ITEMS, WIDE), arange_along(ITEMS, ITEM)
    rows, lead, in_lanes = offsets(lanes, lane, 0), 0, inside(lanes, lane)
    if UNALIGNED:  # Each row starts early, at an aligned address, so that loads can be wide.
        rows, lead = rows // VECTOR * VECTOR, rows % VECTOR
    begin = span * (span_steps // STEPS) * STEPS

    neutral = _neutral(READ_AS, FIND)
    best = tl.broadcast_to(neutral, (GROUPS, 1, LANES))
    best_start = tl.zeros(best.shape, begin.dtype) + begin
    for start in tl.range(begin, begin + span_steps, STEPS, num_stages=STAGES):
        slots = start + group + item
        pointers = source_ptr + rows + offsets(steps, slots, 0)
        if not UNALIGNED:
            mask = in_lanes & inside(steps, slots)
            values = _fold_items(pointers, mask, neutral, READ_AS, FIND, FASTEST)
        elif start > 0 and start + STEPS <= steps.length:
            values = _fold_items(pointers, in_lanes, neutral, READ_AS, FIND, FASTEST)
        else:
            mask = in_lanes & (slots >= lead) & (slots - lead < steps.length)
            values = _fold_items(pointers, mask, neutral, READ_AS, FIND, FASTEST)
        if FIND == "sum":
            best += values
        else:
            wins = ~(values <= best) & (best == best)  # The first NaN wins, and stays.
            best, best_start = tl.where(wins, values, best), tl.where(wins, start, best_start)

    at = span * lanes.length + offsets(lanes, lane, 1)
    if FIND == "sum":
        result = tl.sum(best, GROUP, keep_dims=True)
        if divisor is not None:
            result = tl.div_rn(result, tl.cast(divisor, tl.float32))
        tl.store(target_ptr + at, narrow(result, target_ptr.dtype.element_ty), in_lanes)
    else:
        # Padding wins only where everything ties, so the nearest real element can stand in for it.
        slots = _first_winner(ranks(best, False), best_start + group, GROUP) + item
        slots = tl.minimum(tl.maximum(slots - lead, 0), steps.length - 1) + lead
        finalists = load(source_ptr + rows + offsets(steps, slots, 0), in_lanes, FASTEST)
        slot = _first_winner(ranks(to_arithmetic(finalists), FIND == "min"), slots, ITEM)
        winner, index = rows + offsets(steps, slot, 0), slot - lead
        tl.store(target_ptr + at, tl.load(source_ptr + winner, in_lanes), in_lanes)
        if source_indices_ptr is not None:
            index = tl.load(source_indices_ptr + winner, in_lanes)
        tl.store(indices_ptr + at, index, in_lanes)


@triton.jit
def _neutral(dtype: tl.constexpr, FIND: tl.constexpr) -> tl.tensor:
    zero = to_arithmetic(tl.zeros((1, 1, 1), dtype))
    if FIND == "sum":
        result = zero
    elif dtype.is_floating():
        result = zero - float("inf")
    else:
        result = tl.full(zero.shape, -(2 ** (zero.dtype.primitive_bitwidth - 1)), zero.dtype)
    return result


@triton.jit
def _fold_items(
    pointers: tl.tensor,
    mask: tl.tensor,
    neutral: tl.tensor,
    READ_AS: tl.constexpr,
    FIND: tl.constexpr,
    FASTEST: tl.constexpr,
) -> tl.tensor:
    """The result of each group of a tile. A minimum is found as the maximum in reverse order."""
    if FIND == "sum":
        values = rounded_to(load(pointers, mask, FASTEST, OTHER=0), READ_AS)
        result = tl.sum(values, ITEM, keep_dims=True)
    else:
        values = to_arithmetic(load(pointers, mask, FASTEST))
        if FIND == "min":
            values = -values if READ_AS.is_floating() else ~values
        result = fold(tl.where(mask, values, neutral), ITEM, "larger")
    return result


@triton.jit
def _first_winner(rank: tl.tensor, slots: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The first slot of the highest rank, which `tl.argmax` does not promise."""
    NOWHERE: tl.constexpr = 2 ** (slots.dtype.primitive_bitwidth - 1) - 1
    is_top = rank == tl.max(rank, AXIS, keep_dims=True)
    return tl.min(tl.where(is_top, slots, NOWHERE), AXIS, keep_dims=True)
