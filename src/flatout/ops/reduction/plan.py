"""Launch settings for a reduction, worked out once for each layout."""

import math
from typing import NamedTuple

import torch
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
from flatout.ops.reduction.kernels import reduce_kernel
from flatout.ops.routing import Plan
from flatout.ops.tiles import VECTOR, axis, triton_dtype
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2, round_up
from flatout.runtime.launch import Launch
from flatout.runtime.tuning import Setting


class ColumnTile(NamedTuple):
    bytes: int
    warps: int


COLUMN_TILE = Setting(
    "reduction.column_tile",
    [ColumnTile(32768, 8), ColumnTile(16384, 8), ColumnTile(16384, 4), ColumnTile(8192, 4)],
)
ROW_BYTES_PER_WARP = Setting("reduction.row_bytes_per_warp", [2048, 1024, 4096])


class Tiling(NamedTuple):
    groups: int
    items: int
    lanes: int
    warps: int
    stages: int = 1
    spans: int = 1


def choose_tiling(steps: list[Dim], lanes: list[Dim], source: Layout) -> Tiling:
    """Tiles that keep loads contiguous, and enough programs to fill the card."""
    card = device_facts(source.device)
    multiprocessors = card.multiprocessors
    length, lane_count = next_power_of_2(count(steps)), count(lanes)
    itemsize = min(max(source.dtype.itemsize, 2), 4)
    stages = 1
    if not lanes or (steps and stride_key(steps[-1]) < stride_key(lanes[-1])):
        warps = 2 if lane_count >= 16 * multiprocessors else 4
        tile = warps * ROW_BYTES_PER_WARP.on(source.device) // itemsize
        depth = min(length, tile)
        width = min(tile // depth, next_power_of_2(lane_count))
        items = min(16 // itemsize, depth) if steps and stride_key(steps[-1]) == 1 else 1
        wanted = 8 * multiprocessors
    else:
        strides = (stride for dim in (*lanes[:-1], *steps) for stride in dim.strides[:1])
        is_aligned = (
            stride_key(lanes[-1]) == 1 and math.gcd(lanes[-1].size, *strides) * itemsize % 16 == 0
        )
        tile_bytes, warps = COLUMN_TILE.on(source.device)
        tile, warps = (
            (tile_bytes // max(source.dtype.itemsize, 2), warps) if is_aligned else (8192, 16)
        )
        width = min(max(128 // itemsize, tile // length), next_power_of_2(lane_count), 1024)
        while width > 8 and length <= 2048 and lane_count < width * multiprocessors // 2:
            width //= 2
        depth = min(tile // width, length)
        items = min(8 if is_aligned else 16, depth) if width >= 8 else 1
        if is_aligned and length > 2 * depth:  # Narrow copies to shared memory are very slow.
            stages = stages_that_fit(3, tile * source.dtype.itemsize, card)
        wanted = 2 * multiprocessors
    programs, tiles = ceil_div(lane_count, width), ceil_div(count(steps), depth)
    spans = 1 if programs * 3 >= wanted or tiles <= 8 else min(wanted * 2 // programs, tiles // 2)
    return Tiling(depth // items, items, width, warps, stages, spans)


class ReductionPlan(Plan):
    """A "sum", "mean", "max" or "min" over some dimensions of one layout."""

    def __init__(
        self, name: str, source: Layout, dims: tuple[int, ...], keepdim: bool, dtype: torch.dtype
    ) -> None:
        kept = [1 if dim in dims else size for dim, size in enumerate(source.shape)]
        target_strides = dense(kept, dtype, source.device).strides
        all_dims = dims_of(source.shape, source.strides, target_strides)
        reduced = (
            Dim(each.size, (each.strides[0], 0)) for d, each in enumerate(all_dims) if d in dims
        )
        others = (each for d, each in enumerate(all_dims) if d not in dims)
        steps = merged(sorted(reduced, key=stride_key, reverse=True))
        lanes = merged(sorted(others, key=stride_key, reverse=True))

        find = "sum" if name == "mean" else name
        shape = kept if keepdim else [size for d, size in enumerate(kept) if d not in dims]
        dtypes = [dtype] if find == "sum" else [dtype, torch.int64]
        super().__init__(*(dense(shape, each, source.device) for each in dtypes))

        divisor = float(count(steps)) if name == "mean" else None
        tiling = choose_tiling(steps, lanes, source)
        self._launch, spans = _launch_over_spans(find, steps, lanes, tiling, dtype, divisor)
        self._finish: Launch | None = None
        if spans > 1:
            if find == "sum":
                dtypes = [torch.float32 if dtype.is_floating_point else torch.int64]
            lane_count = count(lanes)
            partials = [dense((spans, lane_count), each, source.device) for each in dtypes]
            self._partial_allocators = [partial.allocator() for partial in partials]
            steps, lanes = [Dim(spans, (lane_count, 0))], merged([Dim(lane_count, (1, 1))])
            tiling = choose_tiling(steps, lanes, partials[0])._replace(spans=1)
            self._finish, _ = _launch_over_spans(find, steps, lanes, tiling, dtypes[0], divisor)

    def run(self, source: Tensor, target: Tensor, indices: Tensor | None = None) -> None:
        if self._finish is None:
            self._launch.run((source, target, indices, None))
            return
        partials = self._partial_allocators[0]()
        partial_indices = None if indices is None else self._partial_allocators[1]()
        self._launch.run((source, partials, partial_indices, None))
        self._finish.run((partials, target, indices, partial_indices))


def _launch_over_spans(
    find: str,
    steps: list[Dim],
    lanes: list[Dim],
    tiling: Tiling,
    dtype: torch.dtype,
    divisor: float | None,
) -> tuple[Launch, int]:
    """A launch, and the number of spans whose results it leaves."""
    stride = tiling.groups * tiling.items
    unaligned = (
        len(steps) == 1
        and steps[0].strides[0] == 1
        and steps[0].size >= 2 * stride
        and any(each % 4 for each in (steps[0].size, *(dim.strides[0] for dim in lanes)))
        and stride >= VECTOR.value
    )
    slots = count(steps) + (VECTOR.value - 1 if unaligned and lanes else 0)
    span_steps = round_up(ceil_div(slots, tiling.spans), stride)
    spans, lane_blocks = ceil_div(slots, span_steps), ceil_div(count(lanes), tiling.lanes)
    launch = Launch(
        reduce_kernel,
        (spans * lane_blocks,),
        steps=axis(steps, 2, lanes),
        lanes=axis(lanes, 2),
        span_steps=span_steps,
        lane_blocks=lane_blocks,
        divisor=divisor if spans == 1 else None,
        FIND=find,
        READ_AS=triton_dtype(dtype),
        GROUPS=tiling.groups,
        ITEMS=tiling.items,
        LANES=tiling.lanes,
        STAGES=tiling.stages,
        UNALIGNED=unaligned,
        WIDE=needs_wide_offsets([*lanes, *steps]),
        num_warps=tiling.warps,
    )
    return launch, spans
