"""The one kernel behind every elementwise op.

Columns run along the result's fastest dimension. If an operand has another, rows run along that,
so that each tensor is read in its own order and the tile is transposed in shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from flatout.ops.tiles import VECTOR, Axis, inside, offsets, rounded_to, widened
from flatout.runtime.coalescing import load, store
from flatout.runtime.kernel_helpers import narrow

ROW, COLUMN = map(tl.constexpr, range(2))  # The axes of a tile.


class Axes(NamedTuple):
    batch: Axis
    rows: Axis
    columns: Axis


@triton.jit(do_not_specialize=["number", "alpha", "row_blocks", "column_blocks"])
def map_kernel(
    target_ptr: tl.tensor,
    first: tl.tensor,
    second_ptr: tl.tensor,
    number: tl.tensor,
    alpha: tl.tensor,
    axes: Axes,
    row_blocks: tl.tensor,
    column_blocks: tl.tensor,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ALIGNED: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Write `FUNCTION(first, alpha * second)`. What a function does not have is None.

    The second operand is a pointer or a number. They come apart, so that Triton specialises on the
    pointer's alignment and not on the number's value.

    `ALIGNED` is for long rows of odd length, where masks and odd starts would narrow every access.
    Rows then start early, where the target is aligned, and its bits say which tensors are.
    """
    second = second_ptr if number is None else number
    program = widened(tl.program_id(0), WIDE)
    strip, first_column = program // column_blocks, program % column_blocks * COLUMNS
    row = strip % row_blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = first_column + tl.arange(0, COLUMNS)[None, :]
    batch, mask = strip // row_blocks, inside(axes.rows, row)
    if ALIGNED is None:
        place, mask = (batch, row, column, 0), mask & inside(axes.columns, column)
        _map_tile(target_ptr, first, second, alpha, axes, place, mask, FUNCTION, None)
    else:
        lead = (offsets(axes.batch, batch, 0) + offsets(axes.rows, row, 0)) % VECTOR
        end = lead + axes.columns.length
        vector = column // VECTOR * VECTOR
        whole = mask & (vector >= lead) & (vector + VECTOR <= end)
        place = (batch, row, column, lead)
        _map_tile(target_ptr, first, second, alpha, axes, place, whole, FUNCTION, ALIGNED)
        if first_column == 0:  # The vectors at the two ends, if the row fills them only in part.
            slot = tl.arange(0, 2 * VECTOR)[None, :]
            edge = tl.where(slot < VECTOR, slot, end // VECTOR * VECTOR + slot - VECTOR)
            partial = mask & tl.where(slot < VECTOR, (lead > 0) & (edge >= lead), edge < end)
            rest = (batch, row, edge, lead)
            _map_tile(target_ptr, first, second, alpha, axes, rest, partial, FUNCTION, ALIGNED)


@triton.jit
def _map_tile(
    target_ptr: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    alpha: tl.tensor,
    axes: Axes,
    place: tl.tuple,
    mask: tl.tensor,
    FUNCTION: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    dtype: tl.constexpr = target_ptr.dtype.element_ty
    left = _read(first, axes, place, mask, dtype, 1, ALIGNED)
    if second is None:
        result = FUNCTION(left)
    else:
        right = _read(second, axes, place, mask, dtype, 2, ALIGNED)
        if alpha is not None:
            right *= _number(alpha, dtype)
        result = FUNCTION(left, right)
    store(target_ptr + _offsets(axes, place, 0, ALIGNED), narrow(result, dtype), mask, COLUMN)


@triton.jit
def _read(
    operand: tl.tensor,
    axes: Axes,
    place: tl.tuple,
    mask: tl.tensor,
    dtype: tl.constexpr,
    TENSOR: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> tl.tensor:
    if isinstance(operand, tl.tensor) and operand.dtype.is_ptr():
        pointers = operand + _offsets(axes, place, TENSOR, ALIGNED)
        values = rounded_to(load(pointers, mask, ROW if axes.rows.leads[TENSOR] else COLUMN), dtype)
    else:
        values = _number(operand, dtype)
    return values


@triton.jit
def _number(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """A Python number in the type to compute in. As in torch, it is not rounded to `dtype`."""
    return tl.cast(value, rounded_to(tl.zeros((1, 1), dtype), dtype).dtype)


@triton.jit
def _offsets(axes: Axes, place: tl.tuple, TENSOR: tl.constexpr, ALIGNED: tl.constexpr) -> tl.tensor:
    batch, row, column, lead = place
    start = offsets(axes.batch, batch, TENSOR) + offsets(axes.rows, row, TENSOR)
    if ALIGNED is not None and ALIGNED >> TENSOR & 1:
        result = start // VECTOR * VECTOR + column
    else:
        result = start + offsets(axes.columns, column - lead, TENSOR)
    return result
