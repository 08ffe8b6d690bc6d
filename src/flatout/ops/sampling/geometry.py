"""Where the points, taps and planes of a `grid_sample` lie, for its kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.addressing import Axis, inside, offsets, widened
from flatout.ops.sampling.taps import taps

# The tensors that the axes hold strides for.
IMAGE, PACKED, GRID, SAMPLES = map(tl.constexpr, range(4))
SPOT, CHANNEL = map(tl.constexpr, range(2))  # The axes of a tile: pixels or points, and channels.


class Geometry(NamedTuple):
    batch: Axis
    channels: Axis
    height: Axis
    width: Axis
    points: Axis
    coordinates: Axis


class Method(NamedTuple):
    """torch's three options, as constexprs."""

    mode: Any
    padding: Any
    align_corners: Any


@triton.jit
def tile_of(
    program: tl.tensor,
    spot_blocks: tl.tensor,
    channel_blocks: tl.tensor,
    SPOTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's image, its pixels or points down a tile, and its channels across it."""
    program = widened(program, WIDE)
    strip = program // channel_blocks
    spot = strip % spot_blocks * SPOTS + tl.arange(0, SPOTS)[:, None]
    channel = program % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return strip // spot_blocks, spot, channel


@triton.jit
def plane_offsets(
    geometry: Geometry, batch: tl.tensor, channel: tl.tensor, TENSOR: tl.constexpr
) -> tl.tensor:
    return offsets(geometry.batch, batch, TENSOR) + offsets(geometry.channels, channel, TENSOR)


@triton.jit
def read_grid(
    grid_ptr: tl.tensor, geometry: Geometry, batch: tl.tensor, point: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    x_ptr = grid_ptr + offsets(geometry.batch, batch, GRID) + offsets(geometry.points, point, GRID)
    y_ptr = x_ptr + geometry.coordinates.strides[GRID][0]
    mask = inside(geometry.points, point)
    x, y = tl.load(x_ptr, mask, other=0), tl.load(y_ptr, mask, other=0)
    return x.to(tl.float32), y.to(tl.float32)


@triton.jit
def taps_at(
    grid_ptr: tl.tensor, geometry: Geometry, method: Method, batch: tl.tensor, point: tl.tensor
) -> tuple[tl.tuple, tl.tuple]:
    x, y = read_grid(grid_ptr, geometry, batch, point)
    rows = taps(y, geometry.height.length, method.mode, method.padding, method.align_corners)
    columns = taps(x, geometry.width.length, method.mode, method.padding, method.align_corners)
    return rows, columns


@triton.jit
def locate(
    geometry: Geometry,
    batch: tl.tensor,
    channel: tl.tensor,
    y: tl.tensor,
    x: tl.tensor,
    mask: tl.tensor,
    TENSOR: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The offsets of a tap, and where it lies within the image."""
    hit = (y >= 0) & (y < geometry.height.length) & (x >= 0) & (x < geometry.width.length)
    pixel = offsets(geometry.height, y.to(batch.dtype), TENSOR)
    pixel += offsets(geometry.width, x.to(batch.dtype), TENSOR)
    return plane_offsets(geometry, batch, channel, TENSOR) + pixel, mask & hit
