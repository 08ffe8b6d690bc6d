"""Batched matrix products on tensor cores, and the passes that prepare their operands."""

import triton
import triton.language as tl

from flatout.runtime.kernel_helpers import dot, narrow

# Which part of an operand is not zero, along the axis that is summed over.
DENSE = tl.constexpr(0)
FROM_DIAGONAL = tl.constexpr(1)
TO_DIAGONAL = tl.constexpr(2)


@triton.jit
def _lower_triangle_tile(index: tl.tensor) -> tl.tuple:
    row = ((tl.sqrt(8.0 * index + 1.0) - 1.0) * 0.5).to(tl.int32)
    # The square root is approximate, and may land on either side of a whole number.
    row += ((row + 1) * (row + 2) // 2 <= index).to(tl.int32)
    row -= (row * (row + 1) // 2 > index).to(tl.int32)
    return row, index - row * (row + 1) // 2


@triton.jit
def _banded_tile(index: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tl.tuple:
    """Walks down bands of eight rows, so that programs which run together share operands in L2."""
    first_row = index // (8 * column_tiles) * 8
    height = tl.minimum(row_tiles - first_row, 8)
    within = index % (8 * column_tiles)
    return first_row + within % height, within // height


@triton.jit
def _longest_first(
    index: tl.tensor,
    row_tiles: tl.tensor,
    column_tiles: tl.tensor,
    left_part: tl.tensor,
    right_part: tl.tensor,
) -> tl.tuple:
    """A triangle makes some tiles' sums short. Those go last, so that all programs end together."""
    row = tl.where(left_part == DENSE, index % row_tiles, index // column_tiles)
    column = tl.where(left_part == DENSE, index // row_tiles, index % column_tiles)
    row = tl.where(left_part == TO_DIAGONAL, row_tiles - 1 - row, row)
    return row, tl.where(right_part == TO_DIAGONAL, column_tiles - 1 - column, column)


@triton.jit
def _store_split(
    high_ptrs: tl.tensor, to_low: tl.tensor, value: tl.tensor, inside: tl.tensor
) -> None:
    high = narrow(value, tl.bfloat16)
    tl.store(high_ptrs, high, inside)
    tl.store(high_ptrs + to_low, narrow(value - high.to(tl.float32), tl.bfloat16), inside)


@triton.jit
def _load_tile(
    operand: tl.tensor_descriptor,
    matrix: tl.tensor,
    outer: tl.tensor,
    inner: tl.tensor,
    INNER_FIRST: tl.constexpr,
) -> tl.tensor:
    """A tile as [outer, inner], whichever way round it is stored."""
    if INNER_FIRST:
        tile = operand.load([matrix, inner, outer])
        tile = tile.reshape(tile.shape[1], tile.shape[2]).T
    else:
        tile = operand.load([matrix, outer, inner])
        tile = tile.reshape(tile.shape[1], tile.shape[2])
    return tile


@triton.jit(
    do_not_specialize=[
        "tiles",
        "depth",
        "left_part",
        "right_part",
        "symmetric",
        "has_weights",
        "keep_finite",
    ],
    do_not_specialize_on_alignment=["weights_ptr"],
)
def product_kernel(
    out_ptr: tl.tensor,
    left: tl.tensor_descriptor,
    right: tl.tensor_descriptor,
    addend_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    alpha: float,
    beta: float,
    diagonal: float,
    out_strides: tl.tuple,
    addend_strides: tl.tuple,
    rows: int,
    columns: int,
    depth: int,
    tiles: int,
    left_part: int,
    right_part: int,
    symmetric: int,
    has_weights: int,
    keep_finite: int,
    SPLIT: tl.constexpr,
    SPLITS_RESULT: tl.constexpr,
    LEFT_INNER_FIRST: tl.constexpr,
    RIGHT_INNER_FIRST: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCK_DEPTH: tl.constexpr,
) -> None:
    """out = alpha·weight·left·right + beta·addend + diagonal·I, a tile to a program.

    With `SPLIT`, each operand is two bf16 matrices, a value and its remainder, and with
    `SPLITS_RESULT` each matrix of `out` is room for two such. A matrix whose weight is zero is left
    as it is. What varies from call to call is a run-time flag, since each further compilation would
    add seconds to the first step.
    """
    program, count = tl.program_id(0), tl.num_programs(0) // tiles
    is_dense = (left_part == DENSE) & (right_part == DENSE)
    matrix = tl.where(is_dense, program // tiles, program % count)
    index = tl.where(is_dense, program % tiles, program // count)
    weight = tl.load(weights_ptr + matrix, mask=has_weights != 0, other=1.0)
    if weight == 0:
        return
    down, across = tl.cdiv(rows, BLOCK), tl.cdiv(columns, BLOCK)
    if symmetric:
        tile_row, tile_column = _lower_triangle_tile(tl.where(is_dense, index, tiles - 1 - index))
    elif is_dense:
        tile_row, tile_column = _banded_tile(index, down, across)
    else:
        tile_row, tile_column = _longest_first(index, down, across, left_part, right_part)
    top, side = tile_row * BLOCK, tile_column * BLOCK

    start = tl.maximum(
        tl.where(left_part == FROM_DIAGONAL, top, 0), tl.where(right_part == FROM_DIAGONAL, side, 0)
    )
    stop = tl.minimum(
        tl.where(left_part == TO_DIAGONAL, top + BLOCK, depth),
        tl.where(right_part == TO_DIAGONAL, side + BLOCK, depth),
    )
    steps = tl.cdiv(tl.minimum(stop, depth) - start, BLOCK_DEPTH)
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for step in range(3 * steps if SPLIT else steps):
        left_matrix, right_matrix, inner = matrix, matrix, step
        if SPLIT:
            # The two terms with a remainder go first: tensor cores truncate as they add.
            term = (step >= steps).to(tl.int32) + (step >= 2 * steps).to(tl.int32)
            left_matrix = 2 * matrix + (term == 0).to(tl.int32)
            right_matrix = 2 * matrix + (term == 1).to(tl.int32)
            inner = step - term * steps
        inner = start + inner * BLOCK_DEPTH
        left_tile = _load_tile(left, left_matrix, top, inner, LEFT_INNER_FIRST)
        right_tile = _load_tile(right, right_matrix, side, inner, RIGHT_INNER_FIRST)
        total = dot(left_tile, right_tile.T, total)

    # Two halves, one after the other, keep the addend and the mirror image within the registers.
    halves = (total * (alpha * weight)).reshape(BLOCK, 2, BLOCK // 2).permute(0, 2, 1).split()
    out_ptr += matrix.to(tl.int64) * out_strides[0]
    addend_ptr += matrix.to(tl.int64) * addend_strides[0]
    row = top + tl.arange(0, BLOCK)[:, None]
    if SPLITS_RESULT:  # With both endings in one kernel, its registers would spill.
        high_ptr = out_ptr.to(tl.pointer_type(tl.bfloat16), bitcast=True)
        for half in tl.static_range(2):
            column = side + half * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
            high_ptrs = high_ptr + row.to(tl.int64) * out_strides[1] + column
            inside = (row < rows) & (column < columns)
            _store_split(high_ptrs, out_strides[0], halves[half], inside)
        return
    for half in tl.static_range(2):
        column = side + half * (BLOCK // 2) + tl.arange(0, BLOCK // 2)[None, :]
        inside = (row < rows) & (column < columns)
        value = halves[half] + tl.where(row == column, diagonal, 0.0)
        if beta != 0:
            addend = tl.load(addend_ptr + row.to(tl.int64) * addend_strides[1] + column, inside)
            value += beta * addend.to(tl.float32)
            if SPLIT:
                value = tl.where((keep_finite == 0) | (tl.abs(value) < float("inf")), value, addend)
        result = narrow(value, out_ptr.dtype.element_ty)
        tl.store(out_ptr + row.to(tl.int64) * out_strides[1] + column, result, inside)
        if (symmetric != 0) & (top != side):
            tl.store(out_ptr + column.to(tl.int64) * out_strides[1] + row, result, inside)


@triton.jit
def _tile_of_stack(
    rows: tl.tensor, columns: tl.tensor, BLOCK_ROWS: tl.constexpr, BLOCK_COLUMNS: tl.constexpr
) -> tl.tuple:
    """This program's matrix, and its first row and column there."""
    across = tl.cdiv(columns, BLOCK_COLUMNS)
    tiles = tl.cdiv(rows, BLOCK_ROWS) * across
    index = tl.program_id(0) % tiles
    matrix = (tl.program_id(0) // tiles).to(tl.int64)
    return matrix, index // across * BLOCK_ROWS, index % across * BLOCK_COLUMNS


@triton.jit(
    do_not_specialize=["part", "has_weights"], do_not_specialize_on_alignment=["weights_ptr"]
)
def split_kernel(
    source_ptr: tl.tensor,
    out_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    strides: tl.tuple,
    rows: int,
    columns: int,
    pitch: int,
    part: int,
    has_weights: int,
    BLOCK: tl.constexpr,
    PRODUCT_BLOCK: tl.constexpr,
) -> None:
    """Writes each matrix as two of bf16, whose sum keeps 16 bits of it, in rows of `pitch`."""
    matrix, top, side = _tile_of_stack(rows, columns, BLOCK, BLOCK)
    unread = (part == FROM_DIAGONAL) & (side // PRODUCT_BLOCK < top // PRODUCT_BLOCK)
    unread |= (part == TO_DIAGONAL) & (side // PRODUCT_BLOCK > top // PRODUCT_BLOCK)
    if unread | (tl.load(weights_ptr + matrix, mask=has_weights != 0, other=1.0) == 0):
        return
    row = (top + tl.arange(0, BLOCK)[:, None]).to(tl.int64)
    column = (side + tl.arange(0, BLOCK)[None, :]).to(tl.int64)
    source_ptr += matrix * strides[0] + row * strides[1] + column * strides[2]
    value = tl.load(source_ptr, (row < rows) & (column < columns), other=0.0)
    is_zero = ((part == FROM_DIAGONAL) & (column < row)) | ((part == TO_DIAGONAL) & (column > row))
    value = tl.where(is_zero, 0.0, value)
    high_ptrs = out_ptr + (2 * matrix * rows + row) * pitch + column
    _store_split(high_ptrs, tl.cast(rows, tl.int64) * pitch, value, (row < rows) & (column < pitch))


@triton.jit
def _safe_norm(values: tl.tensor) -> tl.tensor:
    """The Euclidean norm in float64, also where fp32 squares would overflow or vanish."""
    largest = tl.maximum(tl.max(tl.abs(values)), 1e-37)
    scaled = values * (0.25 / (0.25 * largest))
    return largest.to(tl.float64) * tl.sqrt(tl.sum(scaled * scaled)).to(tl.float64)


@triton.jit
def tile_norms_kernel(
    source_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    strides: tl.tuple,
    rows: int,
    columns: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    matrix, top, side = _tile_of_stack(rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    row = (top + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
    column = (side + tl.arange(0, BLOCK_COLUMNS)[None, :]).to(tl.int64)
    source_ptr += matrix * strides[0] + row * strides[1] + column * strides[2]
    value = tl.load(source_ptr, (row < rows) & (column < columns), other=0.0)
    tl.store(norms_ptr + tl.program_id(0), _safe_norm(value.to(tl.float32)))


@triton.jit
def normalize_kernel(
    source_ptr: tl.tensor,
    out_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    eps: float,
    strides: tl.tuple,
    rows: int,
    columns: int,
    pitch: int,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
) -> None:
    """Divides each matrix by its norm, or by `eps` if that is more, into rows of `pitch`."""
    matrix, top, side = _tile_of_stack(rows, columns, BLOCK_ROWS, BLOCK_COLUMNS)
    row = (top + tl.arange(0, BLOCK_ROWS)[:, None]).to(tl.int64)
    column = (side + tl.arange(0, BLOCK_COLUMNS)[None, :]).to(tl.int64)
    source_ptr += matrix * strides[0] + row * strides[1] + column * strides[2]
    value = tl.load(source_ptr, (row < rows) & (column < columns), other=0.0)
    norm = tl.maximum(tl.load(norms_ptr + matrix), eps)
    # The norm or its inverse may lie outside fp32's range. A power of two brings them in, exactly.
    shift = tl.where(norm < 1, 2.0**40, 2.0**-40)
    inverse = 1.0 / tl.maximum((norm * shift).to(tl.float32), 1e-37)
    result = narrow(value.to(tl.float32) * shift * inverse, out_ptr.dtype.element_ty)
    inside = (row < rows) & (column < pitch)
    tl.store(out_ptr + (matrix * rows + row) * pitch + column, result, inside)
