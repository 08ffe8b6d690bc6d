"""Passes over the rows of stacks of matrices, each in the place of several of torch's."""

import triton
import triton.language as tl


@triton.jit
def _rows_of_stack(rows: tl.tensor, BLOCK_ROWS: tl.constexpr) -> tl.tuple:
    tiles = tl.cdiv(rows, BLOCK_ROWS)
    row = tl.program_id(0) % tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    return (tl.program_id(0) // tiles).to(tl.int64), row[:, None]


@triton.jit(do_not_specialize=["rows"])
def row_dots_kernel(
    out_ptr: tl.tensor,
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    rows: int,
    columns: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    matrix, row = _rows_of_stack(rows, BLOCK_ROWS)
    start = (matrix * rows + row) * columns
    total = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for side in range(0, columns, BLOCK_COLUMNS):
        column = side + tl.arange(0, BLOCK_COLUMNS)[None, :]
        inside = (row < rows) & (column < columns)
        first = tl.load(first_ptr + start + column, inside, other=0.0)
        total += first * tl.load(second_ptr + start + column, inside, other=0.0)
    tl.store(out_ptr + matrix * rows + row, tl.sum(total, axis=1, keep_dims=True), row < rows)


@triton.jit
def _weighted_rows(
    term: tl.tuple,
    matrix: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
) -> tl.tensor:
    weight, source = tl.load(term[1] + matrix), row
    if len(term) == 3:
        source = tl.load(term[2] + matrix * rows + row, row < rows, other=0)
    is_read = (row < tl.where(weight == 0, 0, rows)) & (column < columns)
    return weight * tl.load(term[0] + (matrix * rows + source) * columns + column, is_read, 0.0)


@triton.jit(do_not_specialize=["rows"])
def weighted_sum_kernel(
    out_ptr: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    rows: int,
    columns: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Each term has pointers to a stack, to its weights, and perhaps to an order for its rows."""
    matrix, row = _rows_of_stack(rows, BLOCK_ROWS)
    for side in range(0, columns, BLOCK_COLUMNS):
        column = side + tl.arange(0, BLOCK_COLUMNS)[None, :]
        total = _weighted_rows(first, matrix, row, column, rows, columns)
        total += _weighted_rows(second, matrix, row, column, rows, columns)
        inside = (row < rows) & (column < columns)
        tl.store(out_ptr + (matrix * rows + row) * columns + column, total, inside)
