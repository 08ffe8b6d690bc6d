"""The one kernel behind every scan.

A tensor is seen as lanes, which are independent, and steps along the scanned dimension. A program
walks a block of lanes through a span of steps, a tile at a time, carrying a running total.

If the lanes are too few to fill the card, each is cut into many spans. A program then first totals
its span, looks back for the totals of earlier spans, and reads it again, from the L2 cache.
With `HOLD`, a span is one tile, which waits in registers instead.

An operator works on one tensor of states. `cummin` and `cummax` fit that mould by packing a value
and its position into an integer that sorts as the pair does.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.scan.lookback import look_back, publish_aggregate, take_ticket
from flatout.ops.tiles import (
    GROUP,
    ITEM,
    LANE,
    VECTOR,
    Axis,
    arange_along,
    combine,
    exclusive_scan,
    fold,
    inclusive_scan,
    inside,
    last_slice,
    offsets,
    ranks,
    rounded_to,
    to_arithmetic,
    widened,
)
from flatout.runtime.coalescing import load, store
from flatout.runtime.kernel_helpers import narrow


class Operation(NamedTuple):
    """What a scan computes. Every field is a constexpr."""

    operator: Any
    identity: Any
    state_dtype: Any
    coding: Any  # See `_encode`.
    lowest_wins: Any
    reverse: Any


@triton.jit(do_not_specialize=["span_steps", "spans", "lane_blocks"])
def scan_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    workspace_ptr: tl.tensor,
    steps: Axis,
    lanes: Axis,
    span_steps: tl.tensor,
    spans: tl.tensor,
    lane_blocks: tl.tensor,
    operation: Operation,
    GROUPS: tl.constexpr,
    ITEMS: tl.constexpr,
    LANES: tl.constexpr,
    THREAD_LANES: tl.constexpr,
    WINDOW: tl.constexpr,
    HOLD: tl.constexpr,
    STAGES: tl.constexpr,
    PREFETCH: tl.constexpr,
    EVICTION: tl.constexpr,
    UNALIGNED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """`workspace_ptr` is None if a lane has one span.

    `UNALIGNED` is for contiguous rows at odd offsets. Loads run ahead through `STAGES` buffers in
    shared memory, or with `PREFETCH` in registers.
    """
    STEPS: tl.constexpr = GROUPS * ITEMS
    tile = widened(arange_along(GROUPS, GROUP) * ITEMS + arange_along(ITEMS, ITEM), WIDE)
    span_steps = span_steps // STEPS * STEPS
    place = tl.program_id(0)
    if workspace_ptr is not None:
        place, epoch = take_ticket(workspace_ptr)
    place = widened(place, WIDE)
    span, lane = place // lane_blocks, place % lane_blocks * LANES + arange_along(LANES, LANE)
    if THREAD_LANES is not None:  # Admitting to shorter runs narrows each thread's accesses.
        lane = tl.multiple_of(tl.max_contiguous(lane, [1, 1, THREAD_LANES]), [1, 1, THREAD_LANES])
    rows = _rows(source_ptr, target_ptr, indices_ptr, lanes, lane, UNALIGNED)
    begin = span * span_steps

    carry = tl.full(lane.shape, operation.identity, operation.state_dtype)
    if workspace_ptr is not None:
        workspace = (workspace_ptr, epoch, spans, lane_blocks * LANES, arange_along(WINDOW, GROUP))
        if HOLD:
            held = _load(rows, steps, begin + tile, operation, False, True, "")
        if span < spans - 1:  # Nothing needs the total of the last span.
            if HOLD:
                states = _states(held, rows, steps, begin + tile, operation, False, True)
                total = fold(fold(states, ITEM, operation.operator), GROUP, operation.operator)
            else:
                total = _span_total(rows, steps, begin, span_steps, tile, operation, UNALIGNED)
            publish_aggregate(workspace, span, lane, total, operation.operator, operation.identity)
        carry = look_back(workspace, span, lane, carry, operation.operator, operation.identity)
        if HOLD:
            _scan_tile(held, carry, rows, steps, begin + tile, operation, False, True, "")
            return

    if PREFETCH:
        upcoming = _load(rows, steps, begin + tile, operation, False, True, EVICTION)
    for start in tl.range(begin, begin + span_steps, STEPS, num_stages=STAGES):
        slots = start + tile
        if UNALIGNED and start > 0 and start + STEPS <= steps.length:
            values = _load(rows, steps, slots, operation, False, False, EVICTION)
            carry = _scan_tile(values, carry, rows, steps, slots, operation, False, False, EVICTION)
        else:
            if PREFETCH:
                values = upcoming
                upcoming = _load(rows, steps, slots + STEPS, operation, False, True, EVICTION)
            else:
                values = _load(rows, steps, slots, operation, UNALIGNED, True, EVICTION)
            carry = _scan_tile(
                values, carry, rows, steps, slots, operation, UNALIGNED, True, EVICTION
            )


@triton.jit
def _rows(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    lanes: Axis,
    lane: tl.tensor,
    UNALIGNED: tl.constexpr,
) -> tl.tuple:
    """Where lanes start in the three tensors, how many slots early, and which lanes exist."""
    source_at, target_at, lead = offsets(lanes, lane, 0), offsets(lanes, lane, 1), 0
    if UNALIGNED:  # Each row starts early, at an aligned address, so that accesses can be wide.
        lead = source_at % VECTOR
        source_at, target_at = source_at // VECTOR * VECTOR, target_at // VECTOR * VECTOR
    target_rows = target_ptr + target_at
    index_rows = target_rows if indices_ptr is None else indices_ptr + target_at
    return source_ptr + source_at, target_rows, index_rows, lead, inside(lanes, lane)


@triton.jit
def _span_total(
    rows: tl.tuple,
    steps: Axis,
    begin: tl.tensor,
    span_steps: tl.tensor,
    tile: tl.tensor,
    operation: Operation,
    UNALIGNED: tl.constexpr,
) -> tl.tensor:
    STEPS: tl.constexpr = tile.numel
    totals = tl.full(
        (tile.shape[GROUP], 1, rows[0].shape[LANE]), operation.identity, operation.state_dtype
    )
    for start in range(begin, begin + span_steps, STEPS):
        slots = start + tile
        if UNALIGNED and (start == 0 or start + STEPS > steps.length):
            values = _load(rows, steps, slots, operation, True, True, "evict_last")
            states = _states(values, rows, steps, slots, operation, True, True)
        else:
            values = _load(rows, steps, slots, operation, False, False, "evict_last")
            states = _states(values, rows, steps, slots, operation, False, False)
        totals = combine(totals, fold(states, ITEM, operation.operator), operation.operator)
    return fold(totals, GROUP, operation.operator)


@triton.jit
def _scan_tile(
    values: tl.tensor,
    carry: tl.tensor,
    rows: tl.tuple,
    steps: Axis,
    slots: tl.tensor,
    operation: Operation,
    UNALIGNED: tl.constexpr,
    AT_EDGE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    """Store the running totals of a tile that follows `carry`, and return the next carry."""
    OPERATOR: tl.constexpr = operation.operator
    states = _states(values, rows, steps, slots, operation, UNALIGNED, AT_EDGE)
    if states.shape[ITEM] == 1:
        before, states = carry, inclusive_scan(states, GROUP, OPERATOR)
    else:
        states = inclusive_scan(states, ITEM, OPERATOR)
        before = exclusive_scan(last_slice(states, ITEM), OPERATOR, operation.identity)
        before = combine(carry, before, OPERATOR)
    states = combine(before, states, OPERATOR)

    _, at, mask = _locate(rows, steps, slots, operation, UNALIGNED, AT_EDGE)
    dtype: tl.constexpr = rows[1].dtype.element_ty
    results, positions = _decode(states, dtype, operation.coding, operation.lowest_wins)
    FASTEST: tl.constexpr = GROUP if steps.leads[1] else LANE
    if operation.coding != "match":
        store(rows[1] + at, narrow(results, dtype), mask, FASTEST, EVICTION)
    if operation.coding == "match" or operation.coding == "pair":
        store(rows[2] + at, positions, mask, FASTEST, EVICTION)
    return last_slice(last_slice(states, ITEM), GROUP)


@triton.jit
def _locate(
    rows: tl.tuple,
    steps: Axis,
    slots: tl.tensor,
    operation: Operation,
    UNALIGNED: tl.constexpr,
    AT_EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The offsets of a tile within the source's rows and the target's, and its mask."""
    lead, mask = rows[3], rows[4]
    if UNALIGNED:
        mask = mask & (slots >= lead) & (slots - lead < steps.length)
    elif AT_EDGE:
        mask = mask & inside(steps, slots)
    if operation.reverse:
        slots = steps.length - 1 - slots
    return offsets(steps, slots, 0), offsets(steps, slots, 1), mask


@triton.jit
def _load(
    rows: tl.tuple,
    steps: Axis,
    slots: tl.tensor,
    operation: Operation,
    UNALIGNED: tl.constexpr,
    AT_EDGE: tl.constexpr,
    EVICTION: tl.constexpr,
) -> tl.tensor:
    at, _, mask = _locate(rows, steps, slots, operation, UNALIGNED, AT_EDGE)
    return load(rows[0] + at, mask, GROUP if steps.leads[0] else LANE, EVICTION=EVICTION)


@triton.jit
def _states(
    values: tl.tensor,
    rows: tl.tuple,
    steps: Axis,
    slots: tl.tensor,
    operation: Operation,
    UNALIGNED: tl.constexpr,
    AT_EDGE: tl.constexpr,
) -> tl.tensor:
    _, at, mask = _locate(rows, steps, slots, operation, UNALIGNED, AT_EDGE)
    positions, target_ptrs = slots - rows[3], rows[1] + at
    FASTEST: tl.constexpr = GROUP if steps.leads[1] else LANE
    states = _encode(values, positions, target_ptrs, mask, operation, FASTEST)
    states = states.to(operation.state_dtype)
    # What lies past the end needs no masking, since it reaches no total that is used.
    if UNALIGNED:
        states = tl.where(mask, states, tl.full((1, 1, 1), operation.identity, states.dtype))
    return states


@triton.jit
def _encode(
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
def _decode(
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
