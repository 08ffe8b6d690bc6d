"""Tiles and launches for a scan, worked out once for each layout."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from flatout.ops.layout import (
    Dim,
    Layout,
    count,
    dense,
    dims_of,
    merged,
    needs_wide_offsets,
    stages_that_fit,
    stride_key,
)
from flatout.ops.routing import Plan
from flatout.ops.scan.kernels import Operation, scan_kernel
from flatout.ops.scan.lookback import HEADER_WORDS
from flatout.ops.scan.reference import WITH_INDICES
from flatout.ops.tiles import VECTOR, axis
from flatout.runtime.cache import Scratch
from flatout.runtime.coalescing import IS_TRITON_3_6
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2, round_up
from flatout.runtime.launch import Launch
from flatout.runtime.tuning import Setting

_OPERATORS = {
    "cumsum": ("add", 0),
    "cumprod": ("multiply", 1),
    "logcumsumexp": ("log_add_exp", float("-inf")),
    "cummin": ("larger", -(2**63)),
    "cummax": ("larger", -(2**63)),
}
_LONGEST_PACKED = 2**31  # A packed state has 31 bits for its position.
_FREE_WORKSPACE_BYTES = 2**18  # Beyond this, the look-back's workspace must be 1% of the input.
_POOLED_WORDS = 2**16
_TINY = 2**14  # Up to so many elements, the launch takes longer than even a poorly fitted kernel.


class Pipeline(NamedTuple):
    items: int
    stages: int


_PIPELINES = [Pipeline(4, 4), Pipeline(8, 3), Pipeline(8, 4), Pipeline(16, 2), Pipeline(16, 3)]
COLUMNS = Setting("scan.columns", _PIPELINES[::-1])
# With two programs to a multiprocessor, each hides the other's waits.
MANY_COLUMNS = Setting("scan.many_columns", _PIPELINES)
ROW_TILE = Setting("scan.row_tile", [2048, 1024, 4096])


def _zeroed_workspace(device: torch.device, words: int = _POOLED_WORDS) -> Tensor:
    return torch.zeros(words, dtype=torch.int64, device=device)


_workspaces = Scratch(_zeroed_workspace, capacity=32)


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
        """Whether a span may wait in registers. Columns publish too much to gain by it."""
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
    if not lanes or all(stride_key(step, each) < stride_key(lanes[-1], each) for each in (0, 1)):
        longest = ROW_TILE.on(source.device) // (2 if has_wide_state else 1)
        # A lone row takes one kernel whatever its length, and rows share a tile if they are short.
        groups = max(min(next_power_of_2(step.size), longest), 4) if lanes else longest
        tiling, enough = Tiling(groups, 1, max(1, 512 // groups), 4), 4 * card.multiprocessors
        if has_wide_state and card.is_nvidia:  # So that eight programs share a multiprocessor.
            tiling = tiling._replace(most_registers=64)
    else:
        enough = 3 * card.multiprocessors // 4
        tiling = _column_tiling(name, step, lanes, source, has_wide_state, enough)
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
    # Large inputs fill the card even with larger tiles, which publish fewer aggregates.
    if walk.lanes == 1 and not has_wide_state and source.numel >= 2**22:
        if itemsize == 2:
            tiling, span_bytes = tiling._replace(groups=4096), 32768
        elif step.size % 4 == 0:  # Unaligned rows would lose by being held.
            tiling = tiling._replace(groups=4096)
    elif walk.stages > 1 and not has_wide_state and source.numel >= 2**24:
        tiling, span_bytes = tiling._replace(items=min(walk.items, 16)), 2**18 // itemsize
    tile = tiling.groups * tiling.items * tiling.lanes
    tiles = ceil_div(source.numel, tile)
    wanted_programs = 3 * device_facts(source.device).multiprocessors
    span_tiles = max(1, min(span_bytes // (tile * itemsize), tiles // wanted_programs))

    workspace_bytes = tiles * tiling.lanes * (16 if has_wide_state else 8)
    allowed_bytes = max(source.numel * source.dtype.itemsize // 100, _FREE_WORKSPACE_BYTES)
    return tiling._replace(
        thread_lanes=walk.thread_lanes,
        span_tiles=max(span_tiles, ceil_div(workspace_bytes, allowed_bytes)),
        window=max(32 * tiling.warps // tiling.lanes, 32),
        eviction="evict_first",  # Or finished spans would push waiting ones out of the cache.
    )


def _column_tiling(
    name: str, step: Dim, lanes: list[Dim], source: Layout, has_wide_state: bool, enough: int
) -> Tiling:
    """Each shape here was the best of a sweep at 8192² on an H200."""
    itemsize = min(max(source.dtype.itemsize, 2), 4)
    length, lane_count = next_power_of_2(step.size), count(lanes)
    is_aligned = lanes[-1].strides == (1, 1) and (lanes[-1].size | step.strides[0]) % 4 == 0
    is_transposed = 1 in step.strides or any(
        stride_key(step, each) < stride_key(lanes[-1], each) for each in (0, 1)
    )

    width = (
        64 if itemsize == 2 or (not is_transposed and (has_wide_state or not is_aligned)) else 32
    )
    width = min(max(width, 2048 // length), next_power_of_2(lane_count))
    if step.size > 256:
        width = min(width, next_power_of_2(lanes[-1].size))
        # Narrower strips fill the card without sharing lanes, but DRAM wants 64 bytes at a time.
        narrowest = 8 if step.size <= 2048 else 64 // itemsize
        while width > narrowest and narrowest * enough // 2 <= lane_count < width * enough:
            width //= 2
    if is_transposed or width < 8:
        groups = min(length, 4096 // width)
        return Tiling(groups, 1, width, 4, prefetch=step.size > groups)

    # A thread holds one group. The fewer lanes it has, the less it trades with other threads.
    is_costly = has_wide_state or name == "logcumsumexp"
    can_narrow = len(lanes) == 1  # Otherwise Triton would lose sight of the contiguity altogether.
    widest = math.gcd(16 // itemsize, lanes[-1].size, step.strides[0])
    thread_lanes = 1 if not is_aligned else 2 if is_costly and can_narrow else widest
    warps = 8 if thread_lanes <= 2 and width >= 64 else 4
    groups = min(max(32 * warps * thread_lanes // width, 1), length)
    items, stages = 16 if is_aligned or is_costly else 32, 3
    if is_costly and thread_lanes > 2:  # More would not fit in registers.
        items = (16 if name in WITH_INDICES and not IS_TRITON_3_6 else 32) // thread_lanes
    elif thread_lanes == 4:
        setting = MANY_COLUMNS if lane_count >= 2 * enough * width else COLUMNS
        items, stages = setting.on(source.device)
    tiling = Tiling(groups, min(items, length // groups), width, warps)
    if thread_lanes == 2:
        tiling = tiling._replace(thread_lanes=2)
    if step.size <= tiling.groups * tiling.items:
        return tiling
    if thread_lanes > 2:  # Narrower copies to shared memory are very slow.
        return tiling._replace(stages=stages)
    return tiling._replace(prefetch=True)


class ScanPlan(Plan):
    """One kind of scan over one layout.

    With `fresh_workspace`, each call zeroes a workspace of its own and leaves nothing allocated.
    """

    def __init__(
        self,
        name: str,
        source: Layout,
        dim: int,
        dtype: torch.dtype,
        reverse: bool,
        fresh_workspace: bool,
    ) -> None:
        target = dense(source.shape, dtype, source.device)
        indices = [target._replace(dtype=torch.int64)] if name in WITH_INDICES else []
        super().__init__(target, *indices)
        dims = dims_of(source.shape, source.strides, target.strides) or [Dim(1, (1, 1))]
        step = dims.pop(dim)
        lanes = merged(dims)

        codings = ["value"]
        if name in WITH_INDICES:
            fits = dtype.itemsize <= 4 and step.size <= _LONGEST_PACKED
            codings = ["pair"] if fits else ["rank", "match"]
        is_float = codings == ["value"] and dtype.is_floating_point
        state_dtype, state_bytes = (tl.float32, 4) if is_float else (tl.int64, 8)

        tiling = choose_tiling(name, step, lanes, source)
        tile_steps = tiling.items * tiling.groups
        unaligned = not reverse and _is_unaligned(step, lanes, tile_steps)
        slots = step.size + (VECTOR.value - 1 if unaligned and lanes else 0)
        span_steps = tile_steps * (tiling.span_tiles or ceil_div(slots, tile_steps))
        spans, lane_blocks = ceil_div(slots, span_steps), ceil_div(count(lanes), tiling.lanes)
        aggregates = _aggregates(spans, tiling.window) * round_up(count(lanes), tiling.lanes)
        words = aggregates and HEADER_WORDS.value + aggregates * state_bytes // 4
        self._looks_back = words > 0
        self._is_pooled = not fresh_workspace and 0 < words <= _POOLED_WORDS
        self._new_workspace = functools.partial(_zeroed_workspace, source.device, words)

        algebra, lowest_wins = (*_OPERATORS[name], state_dtype), name == "cummin"
        self._launches = [
            Launch(
                scan_kernel,
                (spans * lane_blocks,),
                steps=axis([step], 2, lanes, hints=source.numel > _TINY),
                lanes=axis(lanes, 2, hints=source.numel > _TINY),
                span_steps=span_steps,
                spans=spans,
                lane_blocks=lane_blocks,
                operation=Operation(*map(tl.constexpr, (*algebra, coding, lowest_wins, reverse))),
                ITEMS=tiling.items,
                GROUPS=tiling.groups,
                LANES=tiling.lanes,
                THREAD_LANES=tiling.thread_lanes,
                WINDOW=tiling.window,
                HOLD=tiling.holds and not unaligned,
                STAGES=tiling.stages,
                PREFETCH=tiling.prefetch,
                EVICTION=tiling.eviction,
                UNALIGNED=unaligned,
                WIDE=needs_wide_offsets([*lanes, step]),
                **tiling.compiler_options,
            )
            for coding in codings
        ]

    def run(self, source: Tensor, target: Tensor, indices: Tensor | None = None) -> None:
        workspace: Tensor | None
        if self._is_pooled:  # A graph zeroes its own at each replay, so that one is kept small.
            workspace = _workspaces(source.device, captured=self._new_workspace)
        else:
            workspace = self._new_workspace() if self._looks_back else None
        for launch in self._launches:
            launch.run((source, target, indices, workspace))

    def as_function(self, kind: Callable[..., Any] | None) -> Callable[[Tensor], Any]:
        """With a call fewer for small sums, where eager is hardest to match."""
        if kind is not None or self._looks_back:
            return super().as_function(kind)
        allocate, launch = self.allocators[0], self._launches[0].run

        def scan(source: Tensor) -> Tensor:
            target = allocate()
            launch((source, target, None, None))
            return target

        return scan


def _is_unaligned(step: Dim, lanes: list[Dim], tile_steps: int) -> bool:
    """Whether rows are long and contiguous, and unaligned in the same way in source and target."""
    return (
        step.strides == (1, 1)
        and step.size % 4 != 0
        and step.size > 2 * tile_steps
        and all((dim.strides[0] - dim.strides[1]) % VECTOR.value == 0 for dim in lanes)
    )


def _aggregates(spans: int, window: int) -> int:
    """How many a lane has room for, over all the levels of the look-back."""
    return spans + _aggregates(ceil_div(spans, window), window) if spans > 1 else 0
