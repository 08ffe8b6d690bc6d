"""Walking each lane of a tensor from end to end, a tile at a time. Importing this imports Triton.

Softmax, the norms and selection all total something along a lane and then use it. A program takes a
block of lanes through a span of steps. If a lane fits in one tile, it is read only once.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.layout import Dim, Layout, count, merged, needs_wide_offsets, stride_key
from flatout.ops.tiles import (
    GROUP,
    ITEM,
    LANE,
    VECTOR,
    Axis,
    arange_along,
    axis,
    inside,
    offsets,
    widened,
)
from flatout.runtime.coalescing import load, store
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.kernel_helpers import narrow

_TILE = 4096
_ELEMENTS_PER_WARP = 1024


class Walk(NamedTuple):
    """A kernel's argument. Like an `Axis`, it must be passed on and never assigned."""

    steps: Axis
    lanes: Axis
    span_tiles: Any
    spans: Any
    lane_blocks: Any
    groups: Any  # This and the rest are constexprs.
    items: Any
    width: Any
    holds: Any  # Whether a lane is one tile.
    shifted: Any  # A bit for each tensor whose rows start early, at an aligned address.
    wide: Any

    @property
    def programs(self) -> int:
        return self.spans * self.lane_blocks

    @property
    def warps(self) -> int:
        tile = self.groups.value * self.items.value * self.width.value
        per_warp = _ELEMENTS_PER_WARP // (1 if self.holds.value else 2)
        return min(max(tile // per_warp, 1), 16)


def plan_walk(
    steps: Sequence[Dim],
    lanes: Sequence[Dim],
    source: Layout,
    *,
    most_held: int,
    tile: int = _TILE,
    items: int | None = None,
    shifts: bool = False,
    splits: bool = True,
) -> Walk:
    """Tiles that keep accesses contiguous, and enough programs to fill the card.

    Args:
        steps: Dimensions with a stride for each tensor. The first tensor is `source`.
        lanes: The other dimensions, which are walked in the order in which `source` has them.
        source: It gives the dtype and the device.
        most_held: The largest tile that the kernel has registers for.
        tile: The elements in a tile otherwise.
        items: The steps in a group, if the kernel depends on that.
        shifts: Whether the kernel allows long rows at odd offsets to start early.
        splits: Whether it allows a lane to be cut into spans.
    """
    tensors = len((steps or lanes)[0].strides)
    steps = merged(steps) or [Dim(1, (1,) * tensors)]
    lanes = merged(sorted(lanes, key=stride_key, reverse=True))
    length, lane_count = next_power_of_2(count(steps)), next_power_of_2(count(lanes))
    vector = 16 // min(max(source.dtype.itemsize, 2), 4)

    # A tensor that is the same for all lanes, or all steps, has no say.
    pairs = zip(steps[-1].strides, lanes[-1].strides, strict=True) if lanes else ()
    along_rows = all(step <= lane for step, lane in pairs if step and lane)
    narrowest = 1 if along_rows else min(2 * vector, lane_count)
    if not splits:
        narrowest = min(narrowest, max(most_held // length, 1))
    shifted = _shifted(steps, lanes) if shifts and along_rows and length > tile else 0
    holds = length * narrowest <= most_held and not shifted
    if holds:
        wanted = tile if along_rows else min(max(tile, length * 4 * vector), most_held)
        depth, width = length, min(max(wanted // length, narrowest), lane_count)
    else:
        width = 1 if along_rows else min(8 * vector, lane_count)
        depth = min(tile // width, length)
    items = min(items or vector, depth)

    tiles = ceil_div(count(steps) + (VECTOR.value - 1 if shifted else 0), depth)
    lane_blocks, multiprocessors = (
        ceil_div(count(lanes), width),
        device_facts(source.device).multiprocessors,
    )
    spans = 1
    if splits and lane_blocks < 2 * multiprocessors:
        spans = max(min(8 * multiprocessors // lane_blocks, tiles // 4), 1)
    span_tiles = ceil_div(tiles, spans)
    settings = (depth // items, items, width, holds, shifted, needs_wide_offsets([*lanes, *steps]))
    return Walk(
        axis(steps, tensors, lanes),
        axis(lanes, tensors),
        *(span_tiles, ceil_div(tiles, span_tiles), lane_blocks),
        *map(tl.constexpr, settings),
    )


def _shifted(steps: list[Dim], lanes: list[Dim]) -> int:
    """The contiguous tensors whose rows are off alignment by as much as the first one's."""
    (step, *others), width = steps, VECTOR.value
    sizes = (step.size, *(dim.strides[0] for dim in lanes))
    if others or step.strides[0] != 1 or not any(size % width for size in sizes):
        return 0
    return sum(
        1 << tensor
        for tensor, stride in enumerate(step.strides)
        if stride == 1 and not any((dim.strides[tensor] - dim.strides[0]) % width for dim in lanes)
    )


@triton.jit
def locate(walk: Walk, program: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A program's span, and its lanes."""
    program = widened(program, walk.wide)
    first_lane = program % walk.lane_blocks * walk.width
    return program // walk.lane_blocks, first_lane + arange_along(walk.width, LANE)


@triton.jit
def positions(walk: Walk, lane: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """The step of each element of tile number `tile`. It is negative before a row's start."""
    result = _slots(walk, tile)
    if walk.shifted:
        result -= offsets(walk.lanes, lane, 0) % VECTOR
    return result


@triton.jit
def present(walk: Walk, lane: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Which elements of a tile exist."""
    step = positions(walk, lane, tile)
    mask = (step >= 0) & (step < walk.steps.length) if walk.shifted else inside(walk.steps, step)
    return mask & inside(walk.lanes, lane)


@triton.jit
def read(
    pointer: tl.tensor,
    TENSOR: tl.constexpr,
    walk: Walk,
    lane: tl.tensor,
    tile: tl.tensor,
    OTHER: tl.constexpr = 0,
) -> tl.tensor:
    """A tile of one of the walk's tensors, with `OTHER` where it has no element."""
    FASTEST: tl.constexpr = GROUP if walk.steps.leads[TENSOR] else LANE
    pointers = pointer + _offsets(TENSOR, walk, lane, tile)
    if walk.shifted and _is_whole(walk, tile):  # A mask that varies would narrow the accesses.
        values = load(pointers, inside(walk.lanes, lane), FASTEST, OTHER)
    else:
        values = load(pointers, present(walk, lane, tile), FASTEST, OTHER)
    return values


@triton.jit
def write(
    pointer: tl.tensor,
    TENSOR: tl.constexpr,
    walk: Walk,
    lane: tl.tensor,
    tile: tl.tensor,
    values: tl.tensor,
) -> None:
    FASTEST: tl.constexpr = GROUP if walk.steps.leads[TENSOR] else LANE
    pointers, values = (
        pointer + _offsets(TENSOR, walk, lane, tile),
        narrow(values, pointer.dtype.element_ty),
    )
    if walk.shifted and _is_whole(walk, tile):
        store(pointers, values, inside(walk.lanes, lane), FASTEST)
    else:
        store(pointers, values, present(walk, lane, tile), FASTEST)


@triton.jit
def lane_sums(values: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(values, ITEM, keep_dims=True), GROUP, keep_dims=True)


@triton.jit
def _slots(walk: Walk, tile: tl.tensor) -> tl.tensor:
    within = arange_along(walk.groups, GROUP) * walk.items + arange_along(walk.items, ITEM)
    return widened(within, walk.wide) + tile * (walk.groups * walk.items)


@triton.jit
def _is_whole(walk: Walk, tile: tl.tensor) -> tl.tensor:
    tile = tl.cast(tile, tl.int64 if walk.wide else tl.int32)
    return (tile > 0) & ((tile + 1) * (walk.groups * walk.items) <= walk.steps.length)


@triton.jit
def _offsets(TENSOR: tl.constexpr, walk: Walk, lane: tl.tensor, tile: tl.tensor) -> tl.tensor:
    row = offsets(walk.lanes, lane, TENSOR)
    if walk.shifted >> TENSOR & 1:
        result = row // VECTOR * VECTOR + _slots(walk, tile)
    else:
        result = row + offsets(walk.steps, positions(walk, lane, tile), TENSOR)
    return result
