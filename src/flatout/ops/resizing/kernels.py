"""The kernels behind `interpolate`. Both gather, so the gradient needs no atomics.

A tile is [planes, pixels], where a plane is one channel of one image.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.tiles import Axis, inside, offsets, widened
from flatout.runtime.coalescing import load, store
from flatout.runtime.kernel_helpers import narrow

READ, WRITTEN = map(tl.constexpr, range(2))  # The tensors of an axis.
PLANE, PIXEL = map(tl.constexpr, range(2))  # The axes of a tile.


class Side(NamedTuple):
    """The height or the width. `scale` is how far a step in the result goes in the image."""

    read: Axis
    written: Axis
    scale: Any
    taps: Any  # The most places of the result that one of the image can reach.
    # A constexpr. Unless one comes last, Triton 3.6 loses those of the axes inside a loop.
    method: Any


@triton.jit
def resize_kernel(
    image_ptr: tl.tensor,
    target_ptr: tl.tensor,
    planes: Axis,
    rows: Side,
    columns: Side,
    PLANES: tl.constexpr,
    PIXELS: tl.constexpr,
    FASTEST: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    plane, row, column, mask = _locate(planes, rows, columns, PLANES, PIXELS, WIDE)
    image_ptr += offsets(planes, plane, READ)
    top, bottom, down = _neighbours(rows, row, rows.read.length)
    left, right, across = _neighbours(columns, column, columns.read.length)
    result = _pixel(image_ptr, rows, columns, top, left, mask, FASTEST)
    if rows.method != "nearest":
        upper = (1 - across) * result + across * _pixel(
            image_ptr, rows, columns, top, right, mask, FASTEST
        )
        lower = (1 - across) * _pixel(image_ptr, rows, columns, bottom, left, mask, FASTEST)
        lower += across * _pixel(image_ptr, rows, columns, bottom, right, mask, FASTEST)
        result = (1 - down) * upper + down * lower
    _write(target_ptr, planes, columns, plane, row, column, result, mask, FASTEST)


@triton.jit
def resize_backward_kernel(
    grad_ptr: tl.tensor,
    target_ptr: tl.tensor,
    planes: Axis,
    rows: Side,
    columns: Side,
    PLANES: tl.constexpr,
    PIXELS: tl.constexpr,
    FASTEST: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Each pixel of the image looks at the part of the result that it can have reached."""
    plane, row, column, mask = _locate(planes, rows, columns, PLANES, PIXELS, WIDE)
    grad_ptr += offsets(planes, plane, READ)
    first_row = _first_reached(rows, row)
    first_column = _first_reached(columns, column)
    total = tl.zeros((PLANES, PIXELS), tl.float32)
    for down in range(rows.taps):
        in_row, row_weight = _share(rows, row, first_row + down)
        for across in range(columns.taps):
            in_column, weight = _share(columns, column, first_column + across)
            counts = mask & (in_row & in_column)
            grad = _pixel(
                grad_ptr, rows, columns, first_row + down, first_column + across, counts, FASTEST
            )
            total += row_weight * weight * grad
    _write(target_ptr, planes, columns, plane, row, column, total, mask, FASTEST)


@triton.jit
def _locate(
    planes: Axis,
    rows: Side,
    columns: Side,
    PLANES: tl.constexpr,
    PIXELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> tl.tuple:
    """The planes and the pixels that a program writes, and which of them exist."""
    program = widened(tl.program_id(0), WIDE)
    pixel_blocks = tl.cdiv(
        widened(tl.cast(rows.written.length, tl.int32), WIDE) * columns.written.length, PIXELS
    )
    plane = program // pixel_blocks * PLANES + tl.arange(0, PLANES)[:, None]
    pixel = program % pixel_blocks * PIXELS + tl.arange(0, PIXELS)[None, :]
    row, column = pixel // columns.written.length, pixel % columns.written.length
    return plane, row, column, inside(planes, plane) & (row < rows.written.length)


@triton.jit
def _neighbours(side: Side, place: tl.tensor, size: tl.tensor) -> tl.tuple:
    """The two places of the image, of `size`, around one of the result; and the second's weight."""
    at = place.to(tl.float32)
    if side.method == "bilinear":
        at = tl.maximum(side.scale * (at + 0.5) - 0.5, 0.0)
    else:
        at *= side.scale
    before = tl.minimum(at.to(place.dtype), size - 1)
    return before, tl.minimum(before + 1, size - 1), at - before.to(tl.float32)


@triton.jit
def _first_reached(side: Side, place: tl.tensor) -> tl.tensor:
    at = place.to(tl.float32)
    if (
        side.method == "nearest"
    ):  # One early, since rounding decides who gets a place on the border.
        at = tl.ceil(at / side.scale) - 1
    elif side.method == "bilinear":
        at = tl.floor((at - 0.5) / side.scale - 0.5) + 1
    else:
        at = tl.floor((at - 1) / tl.maximum(side.scale, 1e-9)) + 1
    return tl.maximum(at, 0.0).to(place.dtype)


@triton.jit
def _share(side: Side, place: tl.tensor, reached: tl.tensor) -> tl.tuple:
    """Whether the result took anything from the image's `place` at `reached`, and how much."""
    before, after, weight = _neighbours(side, reached, side.written.length)
    if side.method == "nearest":
        counts, share = before == place, 1.0
    else:
        counts = (before == place) | (after == place)
        share = tl.where(before == place, 1 - weight, 0.0) + tl.where(after == place, weight, 0.0)
    return counts & (reached < side.read.length), share


@triton.jit
def _pixel(
    planes_ptr: tl.tensor,
    rows: Side,
    columns: Side,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    FASTEST: tl.constexpr,
) -> tl.tensor:
    at = offsets(rows.read, row, 0) + offsets(columns.read, column, 0)
    return load(planes_ptr + at, mask, FASTEST, 0.0).to(tl.float32)


@triton.jit
def _write(
    target_ptr: tl.tensor,
    planes: Axis,
    columns: Side,
    plane: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    FASTEST: tl.constexpr,
) -> None:
    """The target is dense, so its rows follow each other."""
    pixel = row * columns.written.length + column
    target_ptr += offsets(planes, plane, WRITTEN) + offsets(columns.written, pixel, 0)
    store(target_ptr, narrow(values, target_ptr.dtype.element_ty), mask, FASTEST)
