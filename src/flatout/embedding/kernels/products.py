"""The product of three operands, and its gradients, for one chunk of look-ups a program.

A chunk shares one slice M[a, j1, b] of the middle core. Stacking the rows of its look-ups' outer
operands turns all the work with M into matrix products, which run on tensor cores. What remains is
a short sum for each look-up, done in registers; no row of the table is stored. Backward takes the
output's gradient through one outer operand, and multiplies the result with M for the other one's
gradient, or with the first operand for that of M.

`SIDE` is a `tiles.Side`. In M, a runs over the near rank and b over the far one. Row (look-up, j)
of a tile belongs to column j of the near operand, and k is a column of the far one.
"""

import triton
import triton.language as tl

from flatout.embedding.kernels.sorting import (
    CHUNK_COUNT,
    FIRST,
    LAST,
    SCALE,
    TARGET,
    chunk_entry,
    field,
    note_pending_fault,
)
from flatout.runtime import coalescing

# The far operand's columns are taken four at a time: in the last core they are one 16-byte load.
QUAD = tl.constexpr(4)


@triton.jit(do_not_specialize=["lookups"])
def forward_kernel(
    workspace_ptr: tl.tensor,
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
    group, chunk = read_chunk(workspace_ptr, lookups, tl.program_id(0))
    row_count = chunk[2] * SIDE.near_q
    if row_count == 0:
        return
    COLUMNS: tl.constexpr = 1 if last_ptr is None else QUAD
    middle_ptr += group * (SIDE.near_rank * SIDE.q1 * SIDE.far_rank)
    for block in range(SIDE.blocks):
        corner = _locate_block(block, SIDE)
        offsets, inside = _middle_offsets(corner, SIDE)
        middle = _load_across(middle_ptr, offsets, inside)
        for row_start in range(0, row_count, SIDE.rows):
            row = row_start + tl.arange(0, SIDE.rows)
            first = _load_first(first_ptr, chunk, row, corner, SIDE)
            partial = tl.dot(first, middle, input_precision=PRECISION)
            output_row = _read(chunk, TARGET, row, SIDE) * SIDE.near_q + row % SIDE.near_q
            for k_start in range(0, SIDE.far_q, COLUMNS):
                values = partial
                if last_ptr is not None:
                    last = _load_far(last_ptr, chunk, row_start, corner, k_start, SIDE)
                    values = _multiply_last(partial, last, SIDE)
                values *= _read(chunk, SCALE, row, SIDE)[:, None]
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
    workspace_ptr: tl.tensor,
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
    note_pending_fault(workspace_ptr, log_ptr)
    # Neighbouring programs take the same operand, and so share their code in the cache.
    chunks = tl.num_programs(0) // (2 if last_ptr is None else 3)
    index, operand = tl.program_id(0) % chunks, tl.program_id(0) // chunks
    group, chunk = read_chunk(workspace_ptr, lookups, index)
    if chunk[2] == 0:
        return
    SLICE: tl.constexpr = FIRST_SIDE.near_rank * FIRST_SIDE.q1 * FIRST_SIDE.far_rank
    middle_ptr += group * SLICE
    first_slot = tl.load(chunk_entry(workspace_ptr, lookups, index) + 1)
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
        corner = _locate_block(block, SIDE)
        offsets, inside = _middle_offsets(corner, SIDE)
        if SIDE.mirrored:
            middle = _load_across(middle_ptr, tl.trans(offsets), tl.trans(inside))
        else:
            middle = _load(middle_ptr + offsets, inside)
        a = corner[0] + tl.arange(0, SIDE.block_near)[None, :]
        for row_start in range(0, row_count, SIDE.rows):
            row = row_start + tl.arange(0, SIDE.rows)
            if PRIVATE:
                sums_row = row
            else:
                near_row = _read(chunk, LAST if SIDE.mirrored else FIRST, row, SIDE)
                sums_row = near_row * SIDE.near_q + row % SIDE.near_q
            pulled = _pull_back(gradient_ptr, far_ptr, chunk, row_start, corner, SIDE)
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
        corner = _locate_block(block, SIDE)
        total = tl.full((SIDE.block_q1 * SIDE.block_far, SIDE.block_near), 0.0, tl.float32)
        for row_start in range(0, chunk[2] * SIDE.near_q, SIDE.rows):
            pulled = _pull_back(gradient_ptr, last_ptr, chunk, row_start, corner, SIDE)
            first = _load_first(first_ptr, chunk, row_start + tl.arange(0, SIDE.rows), corner, SIDE)
            total += tl.dot(tl.trans(pulled), first, input_precision=PRECISION)
        offsets, inside = _middle_offsets(corner, SIDE)
        tl.atomic_add(sums_ptr + offsets, total, mask=inside, sem="relaxed")


# Reading a chunk's operands into tiles.


@triton.jit
def read_chunk(workspace_ptr: tl.tensor, lookups: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The chunk's group; and where its fields begin, how far apart they are, and its length."""
    entry_ptr = chunk_entry(workspace_ptr, lookups, index)
    fields_ptr = field(workspace_ptr, lookups, 0) + tl.load(entry_ptr + 1)
    length = tl.where(index < tl.load(workspace_ptr + CHUNK_COUNT), tl.load(entry_ptr + 2), 0)
    chunk = fields_ptr, tl.cast(lookups, tl.int64), length
    return tl.load(entry_ptr).to(tl.int64), chunk


@triton.jit
def _read(chunk: tl.tuple, FIELD: tl.constexpr, row: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """A field for each row. Rows past the end repeat the last look-up, so loads need no mask."""
    fields_ptr, lookups, length = chunk
    bits = tl.load(fields_ptr + FIELD * lookups + tl.minimum(row // SIDE.near_q, length - 1))
    return bits.to(tl.float32, bitcast=True) if FIELD == SCALE else bits.to(tl.int64)


@triton.jit
def _locate_block(block: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """The first a, j1 and b of one block of the middle slice."""
    return (
        block % SIDE.near_blocks * SIDE.block_near,
        block // (SIDE.near_blocks * SIDE.far_blocks) * SIDE.block_q1,
        block // SIDE.near_blocks % SIDE.far_blocks * SIDE.block_far,
    )


@triton.jit
def _middle_offsets(corner: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
    """Offsets [(j1, b), a] of a block in its slice, and their mask."""
    pair = tl.arange(0, SIDE.block_q1 * SIDE.block_far)[:, None]
    a = corner[0] + tl.arange(0, SIDE.block_near)[None, :]
    j1, b = corner[1] + pair // SIDE.block_far, corner[2] + pair % SIDE.block_far
    if SIDE.mirrored:
        offsets = (b * SIDE.q1 + j1) * SIDE.near_rank + a
    else:
        offsets = (a * SIDE.q1 + j1) * SIDE.far_rank + b
    return offsets, (a < SIDE.near_rank) & (j1 < SIDE.q1) & (b < SIDE.far_rank)


@triton.jit
def _load_across(middle_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The transpose of a block whose first axis is contiguous, as a product's right operand.

    Tensor cores need it the other way round in shared memory. Left to load four neighbours each,
    threads would store them there with 16-way bank conflicts.
    """
    pointers = tl.max_contiguous(middle_ptr + offsets, (1, 1))
    return tl.trans(coalescing.load(pointers, mask, 0, 0.0).to(tl.float32))


@triton.jit
def _load_first(
    first_ptr: tl.tensor, chunk: tl.tuple, row: tl.tensor, corner: tl.tuple, SIDE: tl.constexpr
) -> tl.tensor:
    """[rows, a]."""
    first_row = _read(chunk, FIRST, row, SIDE) * SIDE.near_q + row % SIDE.near_q
    a = corner[0] + tl.arange(0, SIDE.block_near)[None, :]
    return _load(first_ptr + first_row[:, None] * SIDE.near_rank + a, a < SIDE.near_rank)


@triton.jit
def _load_far(
    far_ptr: tl.tensor,
    chunk: tl.tuple,
    row_start: tl.tensor,
    corner: tl.tuple,
    k_start: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tuple:
    """Four columns of the far operand, each [rows, b], read once for each run of rows."""
    row = row_start + tl.arange(0, SIDE.rows // SIDE.run) * SIDE.run
    far_row = _read(chunk, FIRST if SIDE.mirrored else LAST, row, SIDE)
    far_ptr += far_row[:, None] * (SIDE.far_q * SIDE.far_rank)
    if SIDE.mirrored:
        b = corner[2] + tl.arange(0, SIDE.block_far)[None, :]
        columns = [
            _load(far_ptr + k * SIDE.far_rank + b, (b < SIDE.far_rank) & (k < SIDE.far_q))
            for k in (k_start, k_start + 1, k_start + 2, k_start + 3)
        ]
    else:
        pair = tl.arange(0, SIDE.block_far * QUAD)[None, :]
        b, k = corner[2] + pair // QUAD, k_start + pair % QUAD
        inside = (b < SIDE.far_rank) & (k < SIDE.far_q)
        columns = _unzip(_load(far_ptr + b * SIDE.far_q + k, inside))
    return [_repeat_rows(column, SIDE.run) for column in columns]


@triton.jit
def _pull_back(
    gradient_ptr: tl.tensor,
    far_ptr: tl.tensor,
    chunk: tl.tuple,
    row_start: tl.tensor,
    corner: tl.tuple,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """scale · Σ_k gradient[j, j1, k] · far[b, k] as [rows, (j1, b)], with zeros past the end."""
    if far_ptr is None:
        pulled = _load_gradient(gradient_ptr, chunk, row_start, corner, 0, 1, SIDE)
    else:
        total = tl.full((SIDE.rows, SIDE.block_q1, SIDE.block_far), 0.0, tl.float32)
        for k_start in range(0, SIDE.far_q, QUAD):
            far = _load_far(far_ptr, chunk, row_start, corner, k_start, SIDE)
            gradient = _unzip(
                _load_gradient(gradient_ptr, chunk, row_start, corner, k_start, QUAD, SIDE)
            )
            for step in tl.static_range(min(QUAD, SIDE.far_q)):
                total += gradient[step][:, :, None] * far[step][:, None, :]
        pulled = tl.reshape(total, (SIDE.rows, SIDE.block_q1 * SIDE.block_far))
    return pulled


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask=mask, other=0.0).to(tl.float32)


@triton.jit
def _load_gradient(
    gradient_ptr: tl.tensor,
    chunk: tl.tuple,
    row_start: tl.tensor,
    corner: tl.tuple,
    k_start: tl.tensor,
    COLUMNS: tl.constexpr,
    SIDE: tl.constexpr,
) -> tl.tensor:
    """The scaled gradient [rows, (j1, k)] for `COLUMNS` values of k, read in the order it lies."""
    RUN: tl.constexpr = SIDE.run if SIDE.mirrored else 1
    row = row_start + tl.arange(0, SIDE.rows // RUN)[:, None] * RUN
    cell = tl.arange(0, COLUMNS * SIDE.block_q1 * RUN)[None, :]
    if SIDE.mirrored:
        k, j1 = k_start + cell // (SIDE.block_q1 * RUN), corner[1] + cell // RUN % SIDE.block_q1
        offsets = (
            row // RUN % (SIDE.near_q // RUN) * RUN + (k * SIDE.q1 + j1) * SIDE.near_q + cell % RUN
        )
    else:
        k, j1 = k_start + cell % COLUMNS, corner[1] + cell // COLUMNS
        offsets = (row % SIDE.near_q * SIDE.q1 + j1) * SIDE.far_q + k
    gradient_ptr += _read(chunk, TARGET, row, SIDE) * (SIDE.near_q * SIDE.q1 * SIDE.far_q)
    inside = (row < chunk[2] * SIDE.near_q) & (j1 < SIDE.q1) & (k < SIDE.far_q)
    gradient = _load(gradient_ptr + offsets, inside) * _read(chunk, SCALE, row, SIDE)
    if SIDE.mirrored:
        gradient = tl.reshape(gradient, (SIDE.rows // RUN, COLUMNS, SIDE.block_q1, RUN))
        gradient = tl.reshape(
            tl.permute(gradient, 0, 3, 2, 1), (SIDE.rows, SIDE.block_q1 * COLUMNS)
        )
    return gradient


@triton.jit
def _unzip(tile: tl.tensor) -> tl.tuple:
    """Every fourth column, from each of the first four."""
    even, odd = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // QUAD, 2, 2)))
    zeroth, second = tl.split(even)
    first, third = tl.split(odd)
    return zeroth, first, second, third


@triton.jit
def _repeat_rows(tile: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    repeated = tl.broadcast_to(tile[:, None, :], (tile.shape[0], TIMES, tile.shape[1]))
    return tl.reshape(repeated, (tile.shape[0] * TIMES, tile.shape[1]))
