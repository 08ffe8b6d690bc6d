"""The product of three operands, and its gradients, for one chunk of look-ups a program.

A chunk shares one slice M[a, j1, b] of the middle core. Stacking the rows of its look-ups' outer
operands turns all the work with M into matrix products, which run on tensor cores. What remains is
a short sum for each look-up, done in registers.
"""

import triton
import triton.language as tl

from flatout.embedding.kernels.grouping import (
    FIRST,
    LAST,
    SCALE,
    TARGET,
    chunk_entry,
    note_pending_fault,
)
from flatout.embedding.kernels.operands import (
    QUAD,
    load,
    load_across,
    load_far,
    load_first,
    locate_block,
    middle_offsets,
    pull_back,
    read,
    read_chunk,
)


@triton.jit(do_not_specialize=["lookups"])
def forward_kernel(
    plan_ptr: tl.tensor,
    first_ptr: tl.tensor,
    middle_ptr: tl.tensor,
    last_ptr: tl.tensor,
    output_ptr: tl.tensor,
    lookups: tl.tensor,
    SIDE: tl.constexpr,
    POOL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """output[target, j, j1, k] += scale · Σ first[j, a] · M[a, j1, b] · last[b, k]."""
    group, chunk = read_chunk(plan_ptr, lookups, tl.program_id(0))
    row_count = chunk[2] * SIDE.near_q
    if row_count == 0:
        return
    COLUMNS: tl.constexpr = 1 if last_ptr is None else QUAD
    middle_ptr += group * (SIDE.near_rank * SIDE.q1 * SIDE.far_rank)
    for block in range(SIDE.blocks):
        corner = locate_block(block, SIDE)
        offsets, inside = middle_offsets(corner, SIDE)
        middle = load_across(middle_ptr, offsets, inside)
        for row_start in range(0, row_count, SIDE.rows):
            row = row_start + tl.arange(0, SIDE.rows)
            first = load_first(first_ptr, chunk, row, corner, SIDE)
            partial = tl.dot(first, middle, input_precision=PRECISION)
            output_row = read(chunk, TARGET, row, SIDE) * SIDE.near_q + row % SIDE.near_q
            for k_start in range(0, SIDE.far_q, COLUMNS):
                values = partial
                if last_ptr is not None:
                    last = load_far(last_ptr, chunk, row_start, corner, k_start, SIDE)
                    values = _multiply_last(partial, last, SIDE)
                values *= read(chunk, SCALE, row, SIDE)[:, None]
                cell = tl.arange(0, SIDE.block_q1 * COLUMNS)[None, :]
                j1, k = corner[1] + cell // COLUMNS, k_start + cell % COLUMNS
                pointers = output_ptr + (output_row[:, None] * SIDE.q1 + j1) * SIDE.far_q + k
                mask = (row < row_count)[:, None] & (j1 < SIDE.q1) & (k < SIDE.far_q)
                if POOL or SIDE.near_blocks * SIDE.far_blocks > 1:
                    tl.atomic_add(pointers, values, mask=mask, sem="relaxed")
                else:
                    tl.store(pointers, values, mask=mask)


@triton.jit(do_not_specialize=["lookups", "first_rows", "last_rows", "first_copies", "last_copies"])
def backward_kernel(
    plan_ptr: tl.tensor,
    first_ptr: tl.tensor,
    middle_ptr: tl.tensor,
    last_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    first_sums_ptr: tl.tensor,
    middle_sums_ptr: tl.tensor,
    last_sums_ptr: tl.tensor,
    log_ptr: tl.tensor,
    lookups: tl.tensor,
    first_start: tl.tensor,
    middle_start: tl.tensor,
    last_start: tl.tensor,
    first_rows: tl.tensor,
    last_rows: tl.tensor,
    first_copies: tl.tensor,
    last_copies: tl.tensor,
    FIRST_SIDE: tl.constexpr,
    MIDDLE_SIDE: tl.constexpr,
    LAST_SIDE: tl.constexpr,
    PRIVATE_FIRST: tl.constexpr,
    PRIVATE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Add up the operands' gradients, with a program for each operand and chunk.

    An operand's sums begin at its `start`. The outer ones are [row, q, rank], and chunks take turns
    among several copies of them, so that a hot row is not one address. `PRIVATE` sums have instead
    a row for each sorted look-up, or each chunk, which no other program touches.
    """
    note_pending_fault(plan_ptr, log_ptr)
    # Neighbouring programs take the same operand, and so share their code in the cache.
    chunks = tl.num_programs(0) // (2 if last_ptr is None else 3)
    index, operand = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    group, chunk = read_chunk(plan_ptr, lookups, index)
    if chunk[2] == 0:
        return
    SLICE: tl.constexpr = FIRST_SIDE.near_rank * FIRST_SIDE.q1 * FIRST_SIDE.far_rank
    middle_ptr += group * SLICE
    first_slot = tl.load(chunk_entry(plan_ptr, lookups, index) + 1)
    if operand == 0:
        sums_ptr = middle_sums_ptr + middle_start
        sums_ptr += (index.to(tl.int64) if PRIVATE else group) * SLICE
        _add_middle_gradient(
            sums_ptr, gradient_ptr, first_ptr, last_ptr, chunk, MIDDLE_SIDE, PRECISION
        )
    elif operand == 1:
        _add_outer_gradient(
            first_sums_ptr + first_start,
            first_slot if PRIVATE_FIRST else index % first_copies * first_rows,
            gradient_ptr,
            middle_ptr,
            last_ptr,
            chunk,
            FIRST_SIDE,
            PRIVATE_FIRST,
            PRECISION,
        )
    elif last_ptr is not None:
        _add_outer_gradient(
            last_sums_ptr + last_start,
            first_slot if PRIVATE else index % last_copies * last_rows,
            gradient_ptr,
            middle_ptr,
            first_ptr,
            chunk,
            LAST_SIDE,
            PRIVATE,
            PRECISION,
        )


@triton.jit
def _multiply_last(partial: tl.tensor, last: tl.tuple, SIDE: tl.constexpr) -> tl.tensor:
    """[rows, (j1, k)] from `partial` [rows, (j1, b)] and four columns [rows, b]."""
    partial = tl.reshape(partial, (SIDE.rows, SIDE.block_q1, SIDE.block_far))
    values = tl.full((SIDE.rows, SIDE.block_q1, QUAD), 0.0, tl.float32)
    for step in tl.static_range(min(QUAD, SIDE.far_q)):
        column = tl.sum(partial * last[step][:, None, :], 2)
        values = tl.where(tl.arange(0, QUAD)[None, None, :] == step, column[:, :, None], values)
    return tl.reshape(values, (SIDE.rows, SIDE.block_q1 * QUAD))


@triton.jit
def _add_outer_gradient(
    sums_ptr: tl.tensor,
    base_row: tl.tensor,
    gradient_ptr: tl.tensor,
    middle_ptr: tl.tensor,
    far_ptr: tl.tensor,
    chunk: tl.tuple,
    SIDE: tl.constexpr,
    PRIVATE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """sums[near row, j, a] += Σ pulled[j, (j1, b)] · M[a, j1, b]."""
    row_count = chunk[2] * SIDE.near_q
    sums_ptr += base_row.to(tl.int64) * (SIDE.near_q * SIDE.near_rank)
    for block in range(SIDE.blocks):
        corner = locate_block(block, SIDE)
        offsets, inside = middle_offsets(corner, SIDE)
        if SIDE.mirrored:
            middle = load_across(middle_ptr, tl.trans(offsets), tl.trans(inside))
        else:
            middle = load(middle_ptr + offsets, inside)
        a = corner[0] + tl.arange(0, SIDE.block_near)[None, :]
        for row_start in range(0, row_count, SIDE.rows):
            row = row_start + tl.arange(0, SIDE.rows)
            if PRIVATE:
                sums_row = row
            else:
                near_row = read(chunk, LAST if SIDE.mirrored else FIRST, row, SIDE)
                sums_row = near_row * SIDE.near_q + row % SIDE.near_q
            pulled = pull_back(gradient_ptr, far_ptr, chunk, row_start, corner, SIDE)
            tl.atomic_add(
                sums_ptr + sums_row[:, None] * SIDE.near_rank + a,
                tl.dot(pulled, middle, input_precision=PRECISION),
                mask=(row < row_count)[:, None] & (a < SIDE.near_rank),
                sem="relaxed",
            )


@triton.jit
def _add_middle_gradient(
    sums_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    first_ptr: tl.tensor,
    last_ptr: tl.tensor,
    chunk: tl.tuple,
    SIDE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """sums[a, j1, b] += Σ first[row, a] · pulled[row, (j1, b)], over the chunk's rows."""
    for block in range(SIDE.blocks):
        corner = locate_block(block, SIDE)
        total = tl.full((SIDE.block_q1 * SIDE.block_far, SIDE.block_near), 0.0, tl.float32)
        for row_start in range(0, chunk[2] * SIDE.near_q, SIDE.rows):
            pulled = pull_back(gradient_ptr, last_ptr, chunk, row_start, corner, SIDE)
            first = load_first(first_ptr, chunk, row_start + tl.arange(0, SIDE.rows), corner, SIDE)
            total += tl.dot(tl.trans(pulled), first, input_precision=PRECISION)
        offsets, inside = middle_offsets(corner, SIDE)
        tl.atomic_add(sums_ptr + offsets, total, mask=inside, sem="relaxed")
