"""Adafactor's averages of each row's and each column's squares, taken from the gradients."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["matrices", "height", "runs", "turns"])
def sum_squares_kernel(
    addresses_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    row_parts_ptr: tl.tensor,
    column_parts_ptr: tl.tensor,
    matrices: tl.tensor,
    height: tl.tensor,
    runs: tl.tensor,
    turns: tl.tensor,
    DTYPE: tl.constexpr,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each tile's sums along both axes, as `[matrix, tile, row or column]`.

    A gradient is `matrices` matrices, whose rows are `runs` aligned runs of `RUN` elements. A tile
    is `turns` times `ROWS` high.
    """
    width = runs * RUN
    across, down = tl.cdiv(width, COLUMNS), tl.cdiv(height, ROWS * turns)
    tile = tl.program_id(0)
    matrix, tile_row, tile_column = tile // (across * down), tile // across % down, tile % across
    matrix = matrix.to(tl.int64)
    scale = tl.load(scales_ptr + matrix // matrices).to(tl.float32)
    grad_ptr = tl.load(addresses_ptr + matrix // matrices).to(tl.pointer_type(DTYPE))
    grad_ptr = tl.multiple_of(grad_ptr, RUN * DTYPE.primitive_bitwidth // 8)
    columns = tile_column * COLUMNS + tl.arange(0, COLUMNS)

    by_column = tl.zeros((ROWS, COLUMNS), tl.float32)
    for turn in range(turns):
        rows = (tile_row * turns + turn) * ROWS + tl.arange(0, ROWS)
        at = (matrix % matrices * height + rows)[:, None] * width + columns[None, :]
        inside = (rows < height)[:, None] & (columns < width)[None, :]
        values = tl.load(grad_ptr + at, mask=inside, other=0).to(tl.float32) * scale
        squares = values * values
        by_column += squares
        row_part_ptr = row_parts_ptr + (matrix * across + tile_column) * height
        tl.store(row_part_ptr + rows, tl.sum(squares, 1), mask=rows < height)
    column_part_ptr = column_parts_ptr + (matrix * down + tile_row) * width
    tl.store(column_part_ptr + columns, tl.sum(by_column, 0), mask=columns < width)


@triton.jit(do_not_specialize=["matrices", "parts", "length", "terms"])
def average_kernel(
    parts_ptr: tl.tensor,
    averages_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    matrices: tl.tensor,
    parts: tl.tensor,
    length: tl.tensor,
    terms: tl.tensor,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Move `[matrix, length]` averages towards the means of `terms` squares, given in parts."""
    blocks = tl.cdiv(length, BLOCK)
    matrix = (tl.program_id(0) // blocks).to(tl.int64)
    at = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    old = tl.load(averages_ptr + matrix * length + at, mask=at < length)
    sums = tl.zeros((PARTS, BLOCK), tl.float32)
    for first in range(0, parts, PARTS):
        part = first + tl.arange(0, PARTS)[:, None]
        inside = (part < parts) & (at < length)[None, :]
        sums += tl.load(parts_ptr + (matrix * parts + part) * length + at, mask=inside, other=0)
    weight = tl.load(weights_ptr + matrix // matrices).to(tl.float32)
    new = old * (1 - weight) + tl.sum(sums, 0) / terms * weight
    tl.debug_barrier()
    tl.store(averages_ptr + matrix * length + at, new, mask=at < length)
