"""The shape of a scan's tiles, and how its lanes are shared out among programs."""

import math
from typing import NamedTuple

from flatout.ops.layout import Dim, Layout, count, pace, stages_that_fit
from flatout.ops.scan.reference import WITH_INDICES
from flatout.runtime.coalescing import IS_TRITON_3_6
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2

_FREE_BOARD_BYTES = 2**18  # Beyond this, the totals that programs trade must be 1% of the input.


class Tiling(NamedTuple):
    groups: int
    items: int
    lanes: int
    warps: int
    stages: int = 1
    prefetch: bool = False
    thread_lanes: int | None = None
    span_tiles: int | None = None  # None if one program walks the whole length.
    window: int = 1
    eviction: str = ""
    most_registers: int | None = None

    @property
    def holds(self) -> bool:
        """Whether a span may wait in registers. Columns trade too many totals to gain by it."""
        return self.span_tiles == 1 and self.lanes == 1

    @property
    def compiler_options(self) -> dict[str, int]:
        if self.most_registers is None:
            return {"num_warps": self.warps}
        return {"num_warps": self.warps, "maxnreg": self.most_registers}


def choose_tiling(name: str, step: Dim, lanes: list[Dim], source: Layout) -> Tiling:
    """Tiles that keep accesses contiguous, and enough programs to fill the card."""
    card = device_facts(source.device)
    itemsize = min(max(source.dtype.itemsize, 2), 4)
    has_wide_state = name in WITH_INDICES or not source.dtype.is_floating_point
    if not lanes or all(pace(step, each) < pace(lanes[-1], each) for each in (0, 1)):
        groups = max(min(next_power_of_2(step.size), 1024 if has_wide_state else 2048), 4)
        tiling, enough = Tiling(groups, 1, max(1, 512 // groups), 4), 4 * card.multiprocessors
        if has_wide_state and card.is_nvidia:  # So that eight programs share a multiprocessor.
            tiling = tiling._replace(most_registers=64)
    else:
        enough = 3 * card.multiprocessors // 4
        tiling = _column_tiling(name, step, lanes, itemsize, has_wide_state, enough)
        tile_bytes = tiling.groups * tiling.items * tiling.lanes * source.dtype.itemsize
        tiling = tiling._replace(stages=stages_that_fit(tiling.stages, tile_bytes, card))

    tiles = ceil_div(step.size, tiling.groups * tiling.items)
    if tiles <= 8 or ceil_div(count(lanes), tiling.lanes) >= enough:
        return tiling
    return _split(tiling, step, source, itemsize, has_wide_state)


def _split(walk: Tiling, step: Dim, source: Layout, itemsize: int, has_wide_state: bool) -> Tiling:
    """Cut lanes into spans, which must be small to stay in the cache between their two reads."""
    tiling = Tiling(walk.groups, min(walk.items, 8), walk.lanes, walk.warps)
    span_bytes = 16384 if walk.lanes == 1 else 32768
    # Large inputs fill the card even with larger tiles, of which fewer totals are traded.
    if walk.lanes == 1 and not has_wide_state and source.numel >= 2**22:
        if itemsize == 2:
            tiling, span_bytes = tiling._replace(groups=4096), 32768
        elif step.size % 4 == 0:  # Ragged rows would lose by being held.
            tiling = tiling._replace(groups=4096)
    elif walk.stages > 1 and not has_wide_state and source.numel >= 2**24:
        tiling, span_bytes = tiling._replace(items=min(walk.items, 16)), 2**18 // itemsize
    tile = tiling.groups * tiling.items * tiling.lanes
    tiles = ceil_div(source.numel, tile)
    wanted_programs = 3 * device_facts(source.device).multiprocessors
    span_tiles = max(1, min(span_bytes // (tile * itemsize), tiles // wanted_programs))

    board_bytes = tiles * tiling.lanes * (16 if has_wide_state else 8)
    allowed_bytes = max(source.numel * source.dtype.itemsize // 100, _FREE_BOARD_BYTES)
    return tiling._replace(
        thread_lanes=walk.thread_lanes,
        span_tiles=max(span_tiles, ceil_div(board_bytes, allowed_bytes)),
        window=max(32 * tiling.warps // tiling.lanes, 32),
        eviction="evict_first",  # Or finished spans would push waiting ones out of the cache.
    )


def _column_tiling(
    name: str, step: Dim, lanes: list[Dim], itemsize: int, has_wide_state: bool, enough: int
) -> Tiling:
    """Each shape here was the best of a sweep at 8192² on an H200."""
    length, lane_count = next_power_of_2(step.size), count(lanes)
    is_aligned = lanes[-1].strides == (1, 1) and (lanes[-1].size | step.strides[0]) % 4 == 0
    is_turned = 1 in step.strides or any(
        pace(step, each) < pace(lanes[-1], each) for each in (0, 1)
    )

    width = 64 if itemsize == 2 or (not is_turned and (has_wide_state or not is_aligned)) else 32
    width = min(max(width, 2048 // length), next_power_of_2(lane_count))
    if step.size > 256:
        width = min(width, next_power_of_2(lanes[-1].size))
        # Narrower strips fill the card without sharing lanes, but DRAM wants 64 bytes at a time.
        narrowest = 8 if step.size <= 2048 else 64 // itemsize
        while width > narrowest and narrowest * enough // 2 <= lane_count < width * enough:
            width //= 2
    if is_turned or width < 8:
        groups = min(length, 4096 // width)
        return Tiling(groups, 1, width, 4, prefetch=step.size > groups)

    # A thread holds one group. The fewer lanes it has, the less it trades with other threads.
    is_costly = has_wide_state or name == "logcumsumexp"
    can_narrow = len(lanes) == 1  # Otherwise Triton would lose sight of the contiguity altogether.
    widest = math.gcd(16 // itemsize, lanes[-1].size, step.strides[0])
    thread_lanes = 1 if not is_aligned else 2 if is_costly and can_narrow else widest
    warps = 8 if thread_lanes <= 2 and width >= 64 else 4
    groups = min(max(32 * warps * thread_lanes // width, 1), length)
    items = 16 if is_aligned or is_costly else 32
    if is_costly and thread_lanes > 2:  # More would not fit in registers.
        items = (16 if name in WITH_INDICES and not IS_TRITON_3_6 else 32) // thread_lanes
    elif thread_lanes == 4 and lane_count >= 2 * enough * width:
        items = 4  # With two programs to a multiprocessor, each hides the other's waits.
    tiling = Tiling(groups, min(items, length // groups), width, warps)
    if thread_lanes == 2:
        tiling = tiling._replace(thread_lanes=2)
    if step.size <= tiling.groups * tiling.items:
        return tiling
    if thread_lanes > 2:  # Narrower copies to shared memory are very slow.
        return tiling._replace(stages=4 if items == 4 and not is_costly else 3)
    return tiling._replace(prefetch=True)
