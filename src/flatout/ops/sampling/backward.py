"""The kernel behind the gradients of 2-D `grid_sample`."""

import triton
import triton.language as tl

from flatout.ops.addressing import inside, offsets
from flatout.ops.sampling.geometry import (
    CHANNEL,
    PACKED,
    SAMPLES,
    Geometry,
    Method,
    locate,
    plane_offsets,
    taps_at,
    tile_of,
)
from flatout.runtime.coalescing import arranged, load
from flatout.runtime.kernel_helpers import narrow


@triton.jit(do_not_specialize=["point_blocks"])
def sample_backward_kernel(
    grid_ptr: tl.tensor,
    image_ptr: tl.tensor,
    samples_grad_ptr: tl.tensor,
    packed_grad_ptr: tl.tensor,
    grid_grad_ptr: tl.tensor,
    geometry: Geometry,
    method: Method,
    point_blocks: tl.tensor,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    READ_AS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Add to a channels-last fp32 gradient of the image, and write the contiguous one of the grid.

    Either may be None. The image has the strides of `READ_AS`, which is `IMAGE` or `PACKED`.
    """
    batch, point, lanes = tile_of(tl.program_id(0), point_blocks, 1, POINTS, CHANNELS, WIDE)
    rows, columns = taps_at(grid_ptr, geometry, method, batch, point)
    in_points = inside(geometry.points, point)
    by_x, by_y = tl.zeros((POINTS, CHANNELS), tl.float32), tl.zeros((POINTS, CHANNELS), tl.float32)
    for first in range(0, geometry.channels.length, CHANNELS):
        channel = first + lanes
        mask = in_points & inside(geometry.channels, channel)
        at = plane_offsets(geometry, batch, channel, SAMPLES)
        at += offsets(geometry.points, point, SAMPLES)
        at = tl.max_contiguous(at, [1, 1])  # So that threads lie across channels, as for the taps.
        grad = load(samples_grad_ptr + at, mask, CHANNEL, OTHER=0).to(tl.float32)
        for row in tl.static_range(len(rows[0])):
            for column in tl.static_range(len(columns[0])):
                y, x = rows[0][row], columns[0][column]
                if packed_grad_ptr is not None:
                    tap, hit = locate(geometry, batch, channel, y, x, mask, PACKED)
                    share = grad * (rows[1][row] * columns[1][column])
                    _add(packed_grad_ptr + tap, share, hit)
                if grid_grad_ptr is not None and method.mode != "nearest":
                    tap, hit = locate(geometry, batch, channel, y, x, mask, READ_AS)
                    pull = grad * load(image_ptr + tap, hit, CHANNEL, OTHER=0).to(tl.float32)
                    by_x += pull * (rows[1][row] * columns[2][column])
                    by_y += pull * (rows[2][row] * columns[1][column])
    if grid_grad_ptr is not None:
        dtype: tl.constexpr = grid_grad_ptr.dtype.element_ty
        pair_ptr = grid_grad_ptr + (batch * geometry.points.length + point) * 2
        tl.store(pair_ptr, narrow(tl.sum(by_x, 1, keep_dims=True), dtype), in_points)
        tl.store(pair_ptr + 1, narrow(tl.sum(by_y, 1, keep_dims=True), dtype), in_points)


@triton.jit
def _add(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    pointers, mask = arranged(pointers, CHANNEL), arranged(mask, CHANNEL)
    tl.atomic_add(pointers, arranged(values, CHANNEL), mask, sem="relaxed")
