"""The kernels behind `topk`, `kthvalue` and `median`.

Each element has an int32 key that is larger if it wins. A program holds a lane's keys in registers,
and finds the k-th largest a bit at a time, by counting. A longer lane is first cut into groups: its
k winners lie in the k groups whose best keys are the largest, so only those are read again.
"""

import triton
import triton.language as tl

from flatout.ops.tiles import (
    GROUP,
    ITEM,
    arange_along,
    inside,
    offsets,
    ranks,
    to_arithmetic,
    widened,
)
from flatout.ops.walks import Walk, locate, positions, present, read

SOURCE, RESULT, PER_LANE = map(tl.constexpr, range(3))  # The tensors of a walk.
_LEAST = tl.constexpr(-(2**31))  # For what does not exist. That comes last, and so loses any tie.
_LAST_STEP = tl.constexpr(2**31 - 1)
_RIVALS = tl.constexpr(8)


@triton.jit
def best_of_groups_kernel(
    source_ptr: tl.tensor, best_ptr: tl.tensor, walk: Walk, LARGEST: tl.constexpr
) -> None:
    """`best_ptr` is [lanes, groups], and a group is the items of a tile."""
    span, lane = locate(walk, tl.program_id(0))
    groups = tl.cdiv(walk.steps.length, walk.items)
    best_ptr += offsets(walk.lanes, lane, PER_LANE) * groups
    for tile in range(span * walk.span_tiles, (span + 1) * walk.span_tiles):
        keys = _keys(read(source_ptr, SOURCE, walk, lane, tile), present(walk, lane, tile), LARGEST)
        group = tile * walk.groups + arange_along(walk.groups, GROUP)
        mask = (group < groups) & inside(walk.lanes, lane)
        tl.store(best_ptr + group, tl.max(keys, ITEM, keep_dims=True), mask)


@triton.jit(do_not_specialize=["k"])
def top_kernel(
    source_ptr: tl.tensor,
    best_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    k: tl.int32,
    walk: Walk,
    LARGEST: tl.constexpr,
    K: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> None:
    """Write the k winners of each lane, in order. Until then `indices_ptr` serves as scratch."""
    _, lane = locate(walk, tl.program_id(0))
    in_lanes, place = inside(walk.lanes, lane), arange_along(K, GROUP)
    source_ptr += offsets(walk.lanes, lane, SOURCE)
    results = offsets(walk.lanes, lane, RESULT)
    if best_ptr is None:
        step = positions(walk, lane, 0)
    else:
        groups, group = tl.cdiv(walk.steps.length, GROUP_SIZE), arange_along(GROUPS, GROUP)
        best_ptr += offsets(walk.lanes, lane, PER_LANE) * groups + group
        best = tl.load(best_ptr, in_lanes & (group < groups), _LEAST)
        _compact(indices_ptr + results, walk, group, _winners(best, k), in_lanes)
        slot = arange_along(K * GROUP_SIZE, GROUP)
        tl.debug_barrier()
        chosen = _fetch(indices_ptr + results, walk, slot // GROUP_SIZE, k, in_lanes)
        chosen = widened(chosen, walk.wide)
        tl.debug_barrier()
        step = tl.where(
            slot // GROUP_SIZE < k, chosen * GROUP_SIZE + slot % GROUP_SIZE, walk.steps.length
        )

    mask = in_lanes & (step < walk.steps.length)
    keys = _keys(tl.load(source_ptr + offsets(walk.steps, step, SOURCE), mask), mask, LARGEST)
    # With its step, no key ties, so a winner's rank is the number of those that are larger.
    marked = keys.to(tl.int64) << 32 | (step ^ _LAST_STEP).to(tl.int64)
    _compact(indices_ptr + results, walk, marked, _winners(keys, k), in_lanes)
    tl.debug_barrier()
    own = _fetch(indices_ptr + results, walk, place, k, in_lanes)
    rank = tl.zeros(own.shape, tl.int32)
    for start in range(0, k, _RIVALS):
        other = start + arange_along(_RIVALS, ITEM)
        is_ahead = _fetch(indices_ptr + results, walk, other, k, in_lanes) > own
        rank += tl.sum((is_ahead & (other < k)).to(tl.int32), ITEM, keep_dims=True)
    tl.debug_barrier()

    winner, is_used = widened(own.to(tl.int32) ^ _LAST_STEP, walk.wide), in_lanes & (place < k)
    values = tl.load(source_ptr + offsets(walk.steps, winner, SOURCE), is_used)
    at = results + offsets(walk.steps, widened(rank, walk.wide), RESULT)
    tl.store(values_ptr + at, values, is_used)
    tl.store(indices_ptr + at, winner, is_used)


@triton.jit(do_not_specialize=["k"])
def kth_kernel(
    source_ptr: tl.tensor,
    values_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    k: tl.int32,
    walk: Walk,
    NAN_WINS: tl.constexpr,
) -> None:
    """Write the k-th smallest of each lane, and the first place that holds it."""
    _, lane = locate(walk, tl.program_id(0))
    values, mask = read(source_ptr, SOURCE, walk, lane, 0), present(walk, lane, 0)
    keys = _keys(values, mask, False)
    reached = keys >= _threshold(keys, k)
    key = tl.min(tl.where(reached, keys, ~_LEAST), GROUP, keep_dims=True)
    if NAN_WINS and values.dtype.is_floating():
        has_nan = tl.max((mask & (keys == _LEAST)).to(tl.int32), GROUP, keep_dims=True)
        key = tl.where(has_nan != 0, _LEAST, key)
    step = positions(walk, lane, 0)
    step = tl.min(tl.where(keys == key, step, walk.steps.length - 1), GROUP, keep_dims=True)

    in_lanes, at = inside(walk.lanes, lane), offsets(walk.lanes, lane, PER_LANE)
    winner_ptr = source_ptr + offsets(walk.lanes, lane, SOURCE) + offsets(walk.steps, step, SOURCE)
    tl.store(values_ptr + at, tl.load(winner_ptr, in_lanes), in_lanes)
    tl.store(indices_ptr + at, step, in_lanes)


@triton.jit
def _keys(values: tl.tensor, mask: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    """As in torch, NaN counts as larger than any number."""
    keys = ranks(to_arithmetic(values), False)
    return tl.where(mask, keys if LARGEST else ~keys, _LEAST)


@triton.jit
def _threshold(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A bound that just k keys reach; or if there is none, the k-th largest key."""
    bound = tl.full((1, 1, keys.shape[2]), _LEAST, tl.int32)
    surplus, bit = tl.full(bound.shape, 1, tl.int32), tl.full((), _LEAST, tl.int32)
    while (bit != 0) & (tl.max(surplus) > 0):
        higher = bound ^ bit
        reached = tl.sum((keys >= higher).to(tl.int32), GROUP, keep_dims=True)
        bound, surplus = (
            tl.where(reached >= k, higher, bound),
            tl.where(reached >= k, reached - k, surplus),
        )
        bit = (bit >> 1) & 0x7FFFFFFF
    return bound


@triton.jit
def _winners(keys: tl.tensor, k: tl.tensor) -> tl.tensor:
    """The place of each of the k largest keys among them, and −1 for others. Earlier ties win."""
    bound = _threshold(keys, k)
    is_above, is_tied = keys > bound, keys == bound
    room = k - tl.sum(is_above.to(tl.int32), GROUP, keep_dims=True)
    # One scan counts both, since a tile has fewer than 2¹⁶ keys.
    counts = tl.cumsum(is_above.to(tl.int32) + (is_tied.to(tl.int32) << 16), GROUP)
    ties = counts >> 16
    wins = is_above | (is_tied & (ties <= room))
    return tl.where(wins, (counts & 0xFFFF) + tl.minimum(ties, room) - 1, -1)


@triton.jit
def _compact(
    scratch_ptr: tl.tensor, walk: Walk, step: tl.tensor, place: tl.tensor, in_lanes: tl.tensor
) -> None:
    at = offsets(walk.steps, widened(place, walk.wide), RESULT)
    tl.store(scratch_ptr + at, step, in_lanes & (place >= 0))


@triton.jit
def _fetch(
    scratch_ptr: tl.tensor, walk: Walk, place: tl.tensor, k: tl.tensor, in_lanes: tl.tensor
) -> tl.tensor:
    """What other threads have compacted. Barriers must keep it apart from their writes."""
    at = offsets(walk.steps, widened(place, walk.wide), RESULT)
    return tl.load(scratch_ptr + at, in_lanes & (place < k), 0)
