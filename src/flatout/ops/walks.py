"""Walking each lane of a tensor from end to end, a tile at a time. Importing this imports Triton.

Softmax, the norms and selection all total something along a lane and then use it. A program takes a
block of lanes through a span of steps. If a lane fits in one tile, it is read only once.
"""

import math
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
from flatout.runtime.tuning import Setting

_TILE = 4096
_ELEMENTS_PER_WARP = 1024
_MOST_HELD_IN_A_COLUMN = 64


class RowTile(NamedTuple):
    elements: int
    warps: int


class ColumnTile(NamedTuple):
    bytes_across: int
    elements_per_thread: int
    warps: int


# For lanes that take several tiles.
ROW_TILE = Setting("layers.row_tile", [RowTile(2048, 4), RowTile(4096, 8), RowTile(1024, 2)])
COLUMN_TILE = Setting(
    "layers.column_tile", [ColumnTile(128, 32, 2), ColumnTile(128, 32, 4), ColumnTile(256, 32, 4)]
)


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
    warp_count: Any

    @property
    def programs(self) -> int:
        return self.spans * self.lane_blocks

    @property
    def warps(self) -> int:
        return self.warp_count.value


def plan_walk(
    steps: Sequence[Dim],
    lanes: Sequence[Dim],
    source: Layout,
    *,
    most_held: int,
    tile: int | None = None,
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
        tile: The elements in a tile, if the kernel has its own idea of that.
        items: The steps in a group, if the kernel depends on that.
        shifts: Whether the kernel allows long rows at odd offsets to start early.
        splits: Whether it allows a lane to be cut into spans.
    """
    tensors = len((steps or lanes)[0].strides)
    steps = merged(steps) or [Dim(1, (1,) * tensors)]
    lanes = merged(sorted(lanes, key=stride_key, reverse=True))
    length, lane_count = next_power_of_2(count(steps)), next_power_of_2(count(lanes))
    itemsize = min(max(source.dtype.itemsize, 2), 4)
    vector = 16 // itemsize

    # A tensor that is the same for all lanes, or all steps, has no say.
    pairs = zip(steps[-1].strides, lanes[-1].strides, strict=True) if lanes else ()
    along_rows = all(step <= lane for step, lane in pairs if step and lane)
    shifted = _shifted(steps, lanes) if shifts and along_rows and length > _TILE else 0
    run = vector if shifted else _run(vector, *((steps, lanes) if along_rows else (lanes, steps)))
    if along_rows or not splits:
        holds = length <= most_held and not shifted
    else:  # Threads would trade a total for each of their lanes, which only a long walk repays.
        holds = length <= _MOST_HELD_IN_A_COLUMN and most_held > 0

    if holds:
        wanted = tile or _TILE
        wanted = wanted if along_rows else min(max(wanted, length * 4 * vector), most_held)
        depth, width = length, min(max(wanted // length, 1), lane_count)
        warps = depth * width // _ELEMENTS_PER_WARP
    elif along_rows:
        elements, warps = (tile, 8) if tile else ROW_TILE.on(source.device)
        if shifted and length < 16 * elements:  # The two tiles at the ends are slow.
            elements, warps = elements // 2, warps // 2
        depth, width = min(elements, length), 1
    else:
        across, per_thread, warps = COLUMN_TILE.on(source.device)
        width = min(across // itemsize, lane_count)
        depth = min(max(32 * warps * per_thread // width, items or 1), length)
    warps = min(max(min(warps, depth * width // (32 * run)), 1), 16)
    # A group is what one thread holds, so that only the groups' totals cross between threads.
    thread_rows = max(32 * warps * run // width, 1)
    items = min(items or (run if along_rows else max(depth // thread_rows, 1)), depth)

    tiles = ceil_div(count(steps) + (VECTOR.value - 1 if shifted else 0), depth)
    lane_blocks, multiprocessors = (
        ceil_div(count(lanes), width),
        device_facts(source.device).multiprocessors,
    )
    spans = 1
    if splits and lane_blocks < 2 * multiprocessors:
        spans = max(min(8 * multiprocessors // lane_blocks, tiles // 4), 1)
    span_tiles = ceil_div(tiles, spans)
    wide = needs_wide_offsets([*lanes, *steps])
    settings = (depth // items, items, width, holds, shifted, wide, warps)
    return Walk(
        axis(steps, tensors, lanes),
        axis(lanes, tensors),
        *(span_tiles, ceil_div(tiles, span_tiles), lane_blocks),
        *map(tl.constexpr, settings),
    )


def _run(vector: int, fast: list[Dim], slow: list[Dim]) -> int:
    """How many elements of the first tensor one aligned access can take, along `fast`."""
    *outer, inner = fast
    strides = (dim.strides[0] for dim in (*outer, *slow))
    return math.gcd(vector, inner.size, *strides) if inner.strides[0] == 1 else 1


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
    if walk.shifted:  # A mask that varies within a group would narrow all the accesses.
        whole = _whole_groups(walk, lane, tile)
        values = load(pointers, whole, FASTEST, OTHER)
        if not _is_whole(walk, tile):
            edges = load(pointers, present(walk, lane, tile) & ~whole, FASTEST, OTHER)
            values = tl.where(whole, values, edges)
    else:
        values = load(pointers, present(walk, lane, tile), FASTEST, OTHER)
    return values


@triton.jit
def read_shared(pointer: tl.tensor, TENSOR: tl.constexpr, walk: Walk) -> tl.tensor:
    """A tensor that is the same for all lanes, which are held. It is read once for all of them."""
    step = _slots(walk, 0)
    return load(pointer + offsets(walk.steps, step, TENSOR), inside(walk.steps, step), GROUP, 0)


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
    if walk.shifted:
        whole = _whole_groups(walk, lane, tile)
        store(pointers, values, whole, FASTEST)
        if not _is_whole(walk, tile):
            store(pointers, values, present(walk, lane, tile) & ~whole, FASTEST)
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
def _whole_groups(walk: Walk, lane: tl.tensor, tile: tl.tensor) -> tl.tensor:
    group = widened(arange_along(walk.groups, GROUP), walk.wide) + tile * walk.groups
    first = group * walk.items - offsets(walk.lanes, lane, 0) % VECTOR
    return (first >= 0) & (first + walk.items <= walk.steps.length) & inside(walk.lanes, lane)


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
