"""Where the points and planes of a `grid_sample` lie, and the pixels that a point touches.

Those pixels are its taps. They are worked out for each axis of the image apart, all in fp32.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.sampling import reference
from flatout.ops.tiles import Axis, inside, offsets, widened

# The tensors that the axes hold strides for.
IMAGE, PACKED, GRID, SAMPLES = map(tl.constexpr, range(4))
SPATIAL, CHANNEL = map(
    tl.constexpr, range(2)
)  # The axes of a tile: pixels or points, and channels.

_FAR, _OUTSIDE = tl.constexpr(reference.FAR), tl.constexpr(reference.OUTSIDE)
_LIMIT = tl.constexpr(2.0**30)  # Outside any image, and still an int32 with the taps around it.
_SHARPNESS = tl.constexpr(-0.75)  # The parameter of Keys' cubic kernel that torch uses.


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
    position_blocks: tl.tensor,
    channel_blocks: tl.tensor,
    POSITIONS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A program's image, its pixels or points down a tile, and its channels across it."""
    program = widened(program, WIDE)
    strip = program // channel_blocks
    position = strip % position_blocks * POSITIONS + tl.arange(0, POSITIONS)[:, None]
    channel = program % channel_blocks * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    return strip // position_blocks, position, channel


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


@triton.jit
def taps(
    coordinate: tl.tensor,
    size: tl.tensor,
    MODE: tl.constexpr,
    PADDING: tl.constexpr,
    ALIGN_CORNERS: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:
    """Pixels, their weights, and the weights' derivatives by `coordinate`.

    A pixel may lie outside the image, where it counts as zero.
    """
    extent = tl.cast(size - 1 if ALIGN_CORNERS else size, tl.float32)
    is_near = tl.abs(coordinate) < _FAR
    stand_in = -1.0 if PADDING == "reflection" else tl.where(coordinate > 0, _OUTSIDE, -_OUTSIDE)
    coordinate = tl.where(is_near, coordinate, stand_in)
    position = (coordinate + 1.0) * (0.5 * extent) - (0.0 if ALIGN_CORNERS else 0.5)
    position = tl.minimum(tl.maximum(position, -_LIMIT), _LIMIT)
    slope = tl.where(is_near, 0.5 * extent, 0.0)

    if MODE == "bicubic":
        left = tl.floor(position)
        pixels: tl.tuple = ()
        weights: tl.tuple = ()
        slopes: tl.tuple = ()
        for tap in tl.static_range(-1, 3):
            weight, derivative = _cubic(position - left - tap, tap == -1 or tap == 2, tap > 0)
            pixels += (_pad_pixel(left.to(tl.int32) + tap, size, PADDING, ALIGN_CORNERS),)
            weights += (weight,)
            slopes += (derivative * slope,)
    else:
        if PADDING == "reflection":
            position, direction = _reflect(position, extent, 0.0 if ALIGN_CORNERS else -0.5)
            slope *= direction
        if PADDING != "zeros":
            edge = tl.cast(size - 1, tl.float32)
            slope = tl.where((position > 0) & (position < edge), slope, 0.0)
            position = tl.minimum(tl.maximum(position, 0.0), edge)
        left = tl.floor(position)
        pixel, fraction = left.to(tl.int32), position - left
        if MODE == "bilinear":
            pixels, weights = (pixel, pixel + 1), (1.0 - fraction, fraction)
            slopes = (-slope, slope)
        else:
            rounds_up = (fraction > 0.5) | ((fraction == 0.5) & (pixel & 1 == 1))
            pixels, weights, slopes = (pixel + rounds_up.to(tl.int32),), (1.0,), (0.0,)
    return pixels, weights, slopes


@triton.jit
def _cubic(
    offset: tl.tensor, IS_OUTER: tl.constexpr, IS_NEGATIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Keys' kernel and its derivative."""
    distance = -offset if IS_NEGATIVE else offset
    if IS_OUTER:
        weight = (((distance - 5.0) * distance + 8.0) * distance - 4.0) * _SHARPNESS
        derivative = ((3.0 * distance - 10.0) * distance + 8.0) * _SHARPNESS
    else:
        weight = (distance * (_SHARPNESS + 2.0) - (_SHARPNESS + 3.0)) * distance * distance + 1.0
        derivative = (distance * (_SHARPNESS + 2.0) * 3.0 - (_SHARPNESS + 3.0) * 2.0) * distance
    return weight, -derivative if IS_NEGATIVE else derivative


@triton.jit
def _reflect(
    position: tl.tensor, extent: tl.tensor, LOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """`position` mirrored into [LOW, LOW + extent], and 1 or -1 for its direction there."""
    distance, period = tl.abs(position - LOW), tl.maximum(extent, 1.0)
    flips = tl.floor(tl.div_rn(distance, period))
    rest = distance - flips * period
    is_even = flips.to(tl.int32) & 1 == 0
    direction = tl.where(is_even == (position >= LOW), 1.0, -1.0)
    return tl.where(is_even, rest, period - rest) + LOW, direction


@triton.jit
def _pad_pixel(
    pixel: tl.tensor, size: tl.tensor, PADDING: tl.constexpr, ALIGN_CORNERS: tl.constexpr
) -> tl.tensor:
    if PADDING == "reflection":
        GAP: tl.constexpr = 0 if ALIGN_CORNERS else 1  # Whether the edge pixel is repeated.
        period = tl.maximum(2 * (size - 1 + GAP), 1)
        pixel = tl.where(pixel < 0, -pixel - GAP, pixel) % period
        pixel = tl.where(pixel < size, pixel, period - GAP - pixel)
    elif PADDING == "border":
        pixel = tl.minimum(tl.maximum(pixel, 0), size - 1)
    return pixel
