"""Reading a chunk's operands into tiles. `SIDE` is a `tiles.Side`.

A middle slice is M[a, j1, b], where a runs over the near rank and b over the far one. Row
(look-up, j) of a tile belongs to column j of the near operand, and k is a column of the far one.
"""

import triton
import triton.language as tl

from flatout.embedding.kernels.grouping import (
    CHUNK_COUNT,
    FIRST,
    LAST,
    SCALE,
    TARGET,
    chunk_entry,
    field,
)
from flatout.runtime import coalescing

# The far operand's columns are taken four at a time: in the last core they are one 16-byte load.
QUAD = tl.constexpr(4)


@triton.jit
def read_chunk(plan_ptr: tl.tensor, lookups: tl.tensor, index: tl.tensor) -> tl.tuple:
    """The chunk's group; and where its fields begin, how far apart they are, and its length."""
    entry_ptr = chunk_entry(plan_ptr, lookups, index)
    fields_ptr = field(plan_ptr, lookups, 0) + tl.load(entry_ptr + 1)
    length = tl.where(index < tl.load(plan_ptr + CHUNK_COUNT), tl.load(entry_ptr + 2), 0)
    chunk = fields_ptr, tl.cast(lookups, tl.int64), length
    return tl.load(entry_ptr).to(tl.int64), chunk


@triton.jit
def read(chunk: tl.tuple, FIELD: tl.constexpr, row: tl.tensor, SIDE: tl.constexpr) -> tl.tensor:
    """A field for each row. Rows past the end repeat the last look-up, so loads need no mask."""
    fields_ptr, lookups, length = chunk
    bits = tl.load(fields_ptr + FIELD * lookups + tl.minimum(row // SIDE.near_q, length - 1))
    return bits.to(tl.float32, bitcast=True) if FIELD == SCALE else bits.to(tl.int64)


@triton.jit
def locate_block(block: tl.tensor, SIDE: tl.constexpr) -> tl.tuple:
    """The first a, j1 and b of one block of the middle slice."""
    return (
        block % SIDE.near_blocks * SIDE.block_near,
        block // (SIDE.near_blocks * SIDE.far_blocks) * SIDE.block_q1,
        block // SIDE.near_blocks % SIDE.far_blocks * SIDE.block_far,
    )


@triton.jit
def middle_offsets(corner: tl.tuple, SIDE: tl.constexpr) -> tl.tuple:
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
def load_across(middle_ptr: tl.tensor, offsets: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """The transpose of a block whose first axis is contiguous, as a product's right operand.

    Tensor cores need it the other way round in shared memory. Left to load four neighbours each,
    threads would store them there with 16-way bank conflicts.
    """
    pointers = tl.max_contiguous(middle_ptr + offsets, (1, 1))
    return tl.trans(coalescing.load(pointers, mask, 0, 0.0).to(tl.float32))


@triton.jit
def load_first(
    first_ptr: tl.tensor, chunk: tl.tuple, row: tl.tensor, corner: tl.tuple, SIDE: tl.constexpr
) -> tl.tensor:
    """[rows, a]."""
    first_row = read(chunk, FIRST, row, SIDE) * SIDE.near_q + row % SIDE.near_q
    a = corner[0] + tl.arange(0, SIDE.block_near)[None, :]
    return load(first_ptr + first_row[:, None] * SIDE.near_rank + a, a < SIDE.near_rank)


@triton.jit
def load_far(
    far_ptr: tl.tensor,
    chunk: tl.tuple,
    row_start: tl.tensor,
    corner: tl.tuple,
    k_start: tl.tensor,
    SIDE: tl.constexpr,
) -> tl.tuple:
    """Four columns of the far operand, each [rows, b], read once for each run of rows."""
    row = row_start + tl.arange(0, SIDE.rows // SIDE.run) * SIDE.run
    far_row = read(chunk, FIRST if SIDE.mirrored else LAST, row, SIDE)
    far_ptr += far_row[:, None] * (SIDE.far_q * SIDE.far_rank)
    if SIDE.mirrored:
        b = corner[2] + tl.arange(0, SIDE.block_far)[None, :]
        columns = [
            load(far_ptr + k * SIDE.far_rank + b, (b < SIDE.far_rank) & (k < SIDE.far_q))
            for k in (k_start, k_start + 1, k_start + 2, k_start + 3)
        ]
    else:
        pair = tl.arange(0, SIDE.block_far * QUAD)[None, :]
        b, k = corner[2] + pair // QUAD, k_start + pair % QUAD
        inside = (b < SIDE.far_rank) & (k < SIDE.far_q)
        columns = _unzip(load(far_ptr + b * SIDE.far_q + k, inside))
    return [_repeat_rows(column, SIDE.run) for column in columns]


@triton.jit
def pull_back(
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
            far = load_far(far_ptr, chunk, row_start, corner, k_start, SIDE)
            gradient = _unzip(
                _load_gradient(gradient_ptr, chunk, row_start, corner, k_start, QUAD, SIDE)
            )
            for step in tl.static_range(min(QUAD, SIDE.far_q)):
                total += gradient[step][:, :, None] * far[step][:, None, :]
        pulled = tl.reshape(total, (SIDE.rows, SIDE.block_q1 * SIDE.block_far))
    return pulled


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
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
    gradient_ptr += read(chunk, TARGET, row, SIDE) * (SIDE.near_q * SIDE.q1 * SIDE.far_q)
    inside = (row < chunk[2] * SIDE.near_q) & (j1 < SIDE.q1) & (k < SIDE.far_q)
    gradient = load(gradient_ptr + offsets, inside) * read(chunk, SCALE, row, SIDE)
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
