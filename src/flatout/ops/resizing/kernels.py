"""The kernels behind `interpolate`. Both gather, so the gradient needs no atomics.

A tile is [planes, columns] of one row, where a plane is one channel of one image. A program walks
down a band of rows.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.tiles import Axis, inside, offsets, widened
from flatout.runtime.coalescing import load, store
from flatout.runtime.kernel_helpers import narrow

READ, WRITTEN = map(tl.constexpr, range(2))  # The tensors of an axis.
PLANE, COLUMN = map(tl.constexpr, range(2))  # The axes of a tile.


class Side(NamedTuple):
    """The height or the width. `scale` is how far a step in the result goes in the image."""

    read: Axis
    written: Axis
    scale: Any
    taps: Any  # The most places of the result that one of the image can reach.
    # A constexpr, which is "same" for a side that a pass leaves alone. Unless one comes last,
    # Triton 3.6 loses those of the axes inside a loop.
    method: Any


class Tile(NamedTuple):
    """Every field is a constexpr."""

    planes: Any
    columns: Any
    fastest: Any
    narrow: Any  # Whether a thread keeps to one column, so that a warp's gathers lie close.
    wide: Any


@triton.jit(do_not_specialize=["band"])
def resize_kernel(
    image_ptr: tl.tensor,
    target_ptr: tl.tensor,
    band: tl.tensor,
    planes: Axis,
    rows: Side,
    columns: Side,
    tile: Tile,
) -> None:
    """The two lines of the image around a row stay in registers for the rows that share them."""
    plane, begin, column, mask = _locate(planes, rows, columns, band, tile)
    image_ptr += offsets(planes, plane, READ)
    upper = tl.zeros((tile.planes, tile.columns), tl.float32)
    lower, held = upper, begin * 0 - 2
    for step in range(tl.minimum(band, rows.written.length - begin)):
        top, bottom, down = _neighbours(rows, begin + step, rows.read.length)
        if top != held:
            if rows.method != "nearest" and top == held + 1:
                upper = lower
            else:
                upper = _line(image_ptr, rows, columns, top, column, mask, tile)
            if rows.method != "nearest":
                lower = _line(image_ptr, rows, columns, bottom, column, mask, tile)
            held = top
        result = upper if rows.method == "nearest" else (1 - down) * upper + down * lower
        _write(target_ptr, planes, rows, columns, (plane, begin + step, column), result, mask, tile)


@triton.jit(do_not_specialize=["band"])
def resize_backward_kernel(
    grad_ptr: tl.tensor,
    target_ptr: tl.tensor,
    band: tl.tensor,
    planes: Axis,
    rows: Side,
    columns: Side,
    tile: Tile,
) -> None:
    """Each pixel of the image looks at the part of the result that it can have reached."""
    plane, begin, column, mask = _locate(planes, rows, columns, band, tile)
    grad_ptr += offsets(planes, plane, READ)
    for step in range(tl.minimum(band, rows.written.length - begin)):
        row = begin + step
        if rows.method == "same":
            total = _line_gradient(grad_ptr, rows, columns, row, column, mask, tile)
        else:
            first = _first_reached(rows, row)
            total = tl.zeros((tile.planes, tile.columns), tl.float32)
            for tap in range(rows.taps):
                counts, share = _share(rows, row, first + tap)
                if counts:
                    line = _line_gradient(grad_ptr, rows, columns, first + tap, column, mask, tile)
                    total += share * line
        _write(target_ptr, planes, rows, columns, (plane, row, column), total, mask, tile)


@triton.jit
def _locate(planes: Axis, rows: Side, columns: Side, band: tl.tensor, tile: Tile) -> tl.tuple:
    """A program's planes, first row and columns, and which of a row's elements exist."""
    program = widened(tl.program_id(0), tile.wide)
    blocks = tl.cdiv(columns.written.length, tile.columns)
    bands = tl.cdiv(rows.written.length, band)
    plane = program // blocks // bands * tile.planes + tl.arange(0, tile.planes)[:, None]
    column = program % blocks * tile.columns + tl.arange(0, tile.columns)[None, :]
    mask = inside(planes, plane) & inside(columns.written, column)
    return plane, program // blocks % bands * band, column, mask


@triton.jit
def _line(
    planes_ptr: tl.tensor,
    rows: Side,
    columns: Side,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    """A row of the image, resized across."""
    left, right, across = _neighbours(columns, column, columns.read.length)
    result = _pixel(planes_ptr, rows, columns, row, left, mask, tile)
    if columns.method != "nearest":
        second = _pixel(planes_ptr, rows, columns, row, right, mask, tile)
        result = (1 - across) * result + across * second
    return result


@triton.jit
def _line_gradient(
    planes_ptr: tl.tensor,
    rows: Side,
    columns: Side,
    row: tl.tensor,
    column: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
) -> tl.tensor:
    if columns.method == "same":
        total = _pixel(planes_ptr, rows, columns, row, column, mask, tile)
    else:
        first = _first_reached(columns, column)
        total = tl.zeros((tile.planes, tile.columns), tl.float32)
        for tap in range(columns.taps):
            counts, share = _share(columns, column, first + tap)
            grad = _pixel(planes_ptr, rows, columns, row, first + tap, mask & counts, tile)
            total += share * grad
    return total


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
    if side.method == "nearest":  # One early, since rounding decides who gets a border.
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
    tile: Tile,
) -> tl.tensor:
    at = offsets(rows.read, row, 0) + offsets(columns.read, column, 0)
    return load(planes_ptr + at, mask, tile.fastest, 0.0).to(tl.float32)


@triton.jit
def _write(
    target_ptr: tl.tensor,
    planes: Axis,
    rows: Side,
    columns: Side,
    place: tl.tuple,
    values: tl.tensor,
    mask: tl.tensor,
    tile: Tile,
) -> None:
    plane, row, column = place
    at = offsets(planes, plane, WRITTEN) + offsets(rows.written, row, 0)
    at += offsets(columns.written, column, 0)
    if tile.narrow:
        at = tl.multiple_of(at, [1, 1])
    store(target_ptr + at, narrow(values, target_ptr.dtype.element_ty), mask, tile.fastest)
