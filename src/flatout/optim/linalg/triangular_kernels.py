"""Inverses of triangular factors, a block column at a time; and their packing.

The inverses work in place on matrices whose side is a multiple of `BLOCK`. The blocks below the
diagonal hold those of a lower triangular L; the diagonal and the blocks above it become L'⁻¹.
"""

import triton
import triton.language as tl

from flatout.runtime.kernel_helpers import narrow


@triton.jit
def _block(
    matrix_ptr: tl.tensor, side: tl.tensor, row: tl.tensor, column: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    span = tl.arange(0, BLOCK)
    return matrix_ptr + (row * BLOCK + span[:, None]).to(tl.int64) * side + column * BLOCK + span


@triton.jit
def _substitute(
    matrix_ptr: tl.tensor,
    side: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tl.tensor:
    """Solve for one block of X in X·L' = B, given those to its left, and store it.

    Below the diagonal, B is what the block holds and X is L itself. Above it, B is the identity.
    """
    target = _block(matrix_ptr, side, row, column, BLOCK)
    known = tl.zeros((BLOCK, BLOCK), tl.float32)
    for inner in range(tl.where(row > column, 0, row), column):
        solved = tl.load(_block(matrix_ptr, side, row, inner, BLOCK))
        factor = tl.load(_block(matrix_ptr, side, column, inner, BLOCK))
        known = tl.dot(solved, factor.T, known, input_precision=PRECISION)
    # Triton 3.9's interpreter refuses a mask that is made by comparing two scalars.
    is_below = tl.full((BLOCK, BLOCK), row, tl.int32) > column
    remainder = tl.load(target, mask=is_below, other=0.0) - known
    inverse = tl.load(_block(matrix_ptr, side, column, column, BLOCK))
    result = tl.dot(remainder, inverse, input_precision=PRECISION)
    tl.store(target, result)
    return result


@triton.jit
def _inverse_cholesky_block(gram: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """L'⁻¹ for gram = L·L', by column operations. A pivot that is not positive gives NaN.

    The inverse grows above the diagonal as the elimination frees that part of the block.
    """
    span = tl.arange(0, BLOCK)
    row, column = span[:, None], span[None, :]
    work = tl.where(row >= column, gram, 0.0)
    for index in range(BLOCK):
        pivot_column = tl.sum(tl.where(column == index, work, 0.0), axis=1)
        pivot = tl.sum(tl.where(span == index, pivot_column, 0.0))
        scale = tl.rsqrt(pivot)
        scaled = tl.where(span == index, 1.0, pivot_column) * scale
        reduced = (column > index) & ((row <= index) | (row >= column))
        work -= tl.where(reduced, scaled[:, None] * scaled[None, :], 0.0)
        work = tl.where(column == index, scaled[:, None], work)
    return tl.where(row <= column, work, 0.0)


@triton.jit(do_not_specialize=["column"], do_not_specialize_on_alignment=["active_ptr"])
def inverse_cholesky_kernel(
    stack_ptr: tl.tensor,
    active_ptr: tl.tensor,
    row_squares_ptr: tl.tensor,
    side: int,
    column: int,
    BLOCK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Finishes block column `column` of Gram matrices, and factors the next diagonal block.

    Launch it for each column from -1 up, with a program for each matrix and block row. The
    inverse's squared row norms, which tell how well conditioned the matrix is, are summed as well.
    """
    matrix = tl.program_id(0)
    # The row that goes on to factor its diagonal block takes longest, so it starts first.
    row = (tl.program_id(1) + column + 1) % tl.num_programs(1)
    if (row == column) | (tl.load(active_ptr + matrix) == 0):
        return
    matrix_ptr = stack_ptr + matrix.to(tl.int64) * side * side
    solved = tl.zeros((BLOCK, BLOCK), tl.float32)
    if column >= 0:
        solved = _substitute(matrix_ptr, side, row, column, BLOCK, PRECISION)
    row_squares_ptr += matrix * side + row * BLOCK + tl.arange(0, BLOCK)
    if row < column:
        tl.store(row_squares_ptr, tl.load(row_squares_ptr) + tl.sum(solved * solved, axis=1))
    else:
        corner = _block(matrix_ptr, side, row, row, BLOCK)
        gram = tl.load(corner) - tl.dot(solved, solved.T, input_precision=PRECISION)
        if row == column + 1:
            # Reloading trades the product's register layout for one that reduces cheaply.
            tl.store(corner, gram)
            tl.debug_barrier()
            inverse = _inverse_cholesky_block(tl.load(corner), BLOCK)
            tl.store(corner, inverse)
            tl.store(row_squares_ptr, tl.sum(inverse * inverse, axis=1))
        else:
            tl.store(corner, gram)


@triton.jit
def invert_diagonal_blocks_kernel(
    stack_ptr: tl.tensor, side: int, BLOCK: tl.constexpr, PRECISION: tl.constexpr
) -> None:
    """Replaces each diagonal block of L by the inverse of its transpose, by doubling."""
    matrix_ptr = stack_ptr + tl.program_id(0).to(tl.int64) * side * side
    corner = _block(matrix_ptr, side, tl.program_id(1), tl.program_id(1), BLOCK)
    span = tl.arange(0, BLOCK)
    row, column = span[:, None], span[None, :]
    upper = tl.load(corner).T
    inverse = tl.where(row == column, 1.0 / upper, 0.0)
    size = 1
    while size < BLOCK:
        joins_two_inverted = (row < column) & ((row ^ column) >= size) & ((row ^ column) < 2 * size)
        partial = tl.dot(
            inverse, tl.where(joins_two_inverted, upper, 0.0), input_precision=PRECISION
        )
        inverse -= tl.dot(partial, inverse, input_precision=PRECISION)
        size *= 2
    tl.store(corner, inverse)


@triton.jit(do_not_specialize=["span"])
def invert_rows_kernel(
    stack_ptr: tl.tensor, side: int, span: int, BLOCK: tl.constexpr, PRECISION: tl.constexpr
) -> None:
    """Given the diagonal blocks' inverses, fills in those of squares of `span` blocks a side."""
    matrix_ptr = stack_ptr + tl.program_id(0).to(tl.int64) * side * side
    row = tl.program_id(1)
    for column in range(row + 1, tl.minimum((row // span + 1) * span, tl.num_programs(1))):
        _substitute(matrix_ptr, side, row, column, BLOCK, PRECISION)
        tl.debug_barrier()  # Other threads read that block next.


@triton.jit
def fold_kernel(
    upper_ptr: tl.tensor, packed_ptr: tl.tensor, side: int, PACKS: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """`packing.pack` or `packing.unpack`, with a program for each block of each matrix."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(side, BLOCK)
    matrix, half = program // (blocks * blocks), (side + 1) // 2
    row = program // blocks % blocks * BLOCK + tl.arange(0, BLOCK)[:, None]
    column = program % blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    upper_ptr += (matrix * side + row) * side + column
    packed_ptr += matrix * half * (side + 1)
    top_ptr = packed_ptr + row * (side + 1) + 1 + column
    corner_ptr = packed_ptr + (column - half) * (side + 1) + row - half
    exists = (row <= column) & (column < side)
    in_top, in_corner = exists & (row < half), exists & (row >= half)
    if PACKS:
        values = narrow(tl.load(upper_ptr, exists, 0.0).to(tl.float32), packed_ptr.dtype.element_ty)
        tl.store(top_ptr, values, in_top)
        # An odd side leaves a gap, which the next column would fill. It gets zeros.
        tl.store(corner_ptr, values, (row >= half) & (row <= column) & (column < 2 * half))
    else:
        values = tl.where(in_top, tl.load(top_ptr, in_top), tl.load(corner_ptr, in_corner, 0.0))
        tl.store(upper_ptr, values, (row < side) & (column < side))
