"""Three cores, for a batch in which many ids share their first two digits: their prefix.

Nearly all the work of a look-up is the product of its first two slices. Here look-ups are grouped
by prefix, and `products.py` computes that product, the head, once for each chunk. What is left for
each look-up is head[j, b] · last[b, k], which one warp does for a few of them at a time. Backward
sums the head's gradient over the chunk, and hands it back to `products.py`.

`TAIL` is a `tiles.Tail`. The idea is EL-Rec's (Wang et al., SC 2022).
"""

import triton
import triton.language as tl

from flatout.embedding.kernels.products import read_chunk
from flatout.embedding.kernels.sorting import LAST, SCALE, TARGET, note_pending_fault


@triton.jit(do_not_specialize=["lookups"])
def tail_forward_kernel(
    workspace_ptr: tl.tensor,
    heads_ptr: tl.tensor,
    last_ptr: tl.tensor,
    output_ptr: tl.tensor,
    lookups: tl.tensor,
    TAIL: tl.constexpr,
    POOL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """output[target, j, k] += scale · Σ head[j, b] · last[b, k]."""
    _, chunk = read_chunk(workspace_ptr, lookups, tl.program_id(0))
    if chunk[2] == 0:
        return
    offsets, inside = _head_offsets(TAIL)
    head = tl.load(heads_ptr + offsets, mask=inside, other=0.0)
    for start in range(0, chunk[2], TAIL.lookups):
        lookup = start + tl.arange(0, TAIL.lookups)[:, None]
        last = _load_columns(last_ptr, chunk, LAST, lookup, TAIL.rank, TAIL.block_rank, TAIL)
        values = tl.dot(last, tl.trans(head), input_precision=PRECISION)
        values = tl.reshape(values, (TAIL.lookups, TAIL.block_q, TAIL.block_head))
        values = tl.reshape(
            tl.permute(values, 0, 2, 1), (TAIL.lookups, TAIL.block_head * TAIL.block_q)
        )
        pointers, mask = _matrices(
            output_ptr, chunk, TARGET, lookup, TAIL.head_q, TAIL.block_head, TAIL
        )
        values *= _read(chunk, SCALE, lookup)
        if POOL:
            tl.atomic_add(pointers, values, mask=mask, sem="relaxed")
        else:
            tl.store(pointers, values, mask=mask)


@triton.jit(do_not_specialize=["lookups", "last_rows", "last_copies"])
def tail_backward_kernel(
    workspace_ptr: tl.tensor,
    heads_ptr: tl.tensor,
    last_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    heads_gradient_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    log_ptr: tl.tensor,
    lookups: tl.tensor,
    last_start: tl.tensor,
    last_rows: tl.tensor,
    last_copies: tl.tensor,
    TAIL: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Add to the last core's sums in `products.py`'s layout. A head's gradient may replace it."""
    note_pending_fault(workspace_ptr, log_ptr)
    _, chunk = read_chunk(workspace_ptr, lookups, tl.program_id(0))
    if chunk[2] == 0:
        return
    SLICE: tl.constexpr = TAIL.q * TAIL.rank
    sums_ptr += last_start + (tl.program_id(0) % last_copies * last_rows).to(tl.int64) * SLICE
    offsets, inside = _head_offsets(TAIL)
    head = tl.load(heads_ptr + offsets, mask=inside, other=0.0)
    total = tl.full((TAIL.block_head, TAIL.block_rank), 0.0, tl.float32)
    for start in range(0, chunk[2], TAIL.lookups):
        lookup = start + tl.arange(0, TAIL.lookups)[:, None]
        last = _load_columns(last_ptr, chunk, LAST, lookup, TAIL.rank, TAIL.block_rank, TAIL)
        gradient = _load_columns(
            gradient_ptr, chunk, TARGET, lookup, TAIL.head_q, TAIL.block_head, TAIL
        )
        total += tl.dot(tl.trans(gradient), last, input_precision=PRECISION)

        pair = tl.arange(0, TAIL.lookups * TAIL.block_q)[:, None]
        owner, k = start + pair // TAIL.block_q, pair % TAIL.block_q
        b = tl.arange(0, TAIL.block_rank)[None, :]
        tl.atomic_add(
            sums_ptr + _read(chunk, LAST, owner) * SLICE + k * TAIL.rank + b,
            tl.dot(gradient, head, input_precision=PRECISION),
            mask=(owner < chunk[2]) & (k < TAIL.q) & (b < TAIL.rank),
            sem="relaxed",
        )
    tl.debug_barrier()
    tl.store(heads_gradient_ptr + offsets, total, mask=inside)


@triton.jit
def _head_offsets(TAIL: tl.constexpr) -> tl.tuple:
    """Those of this program's head [j, b], and their mask."""
    j, b = tl.arange(0, TAIL.block_head)[:, None], tl.arange(0, TAIL.block_rank)[None, :]
    first = tl.program_id(0).to(tl.int64) * (TAIL.head_q * TAIL.rank)
    return first + j * TAIL.rank + b, (j < TAIL.head_q) & (b < TAIL.rank)


@triton.jit
def _read(chunk: tl.tuple, FIELD: tl.constexpr, lookup: tl.tensor) -> tl.tensor:
    fields_ptr, lookups, length = chunk
    bits = tl.load(fields_ptr + FIELD * lookups + tl.minimum(lookup, length - 1))
    return bits.to(tl.float32, bitcast=True) if FIELD == SCALE else bits.to(tl.int64)


@triton.jit
def _matrices(
    base_ptr: tl.tensor,
    chunk: tl.tuple,
    FIELD: tl.constexpr,
    lookup: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tuple:
    """Pointers [look-ups, (row, k)] to the matrices [ROWS, q] that a field names; and a mask."""
    cell = tl.arange(0, BLOCK_ROWS * TAIL.block_q)[None, :]
    row, k = cell // TAIL.block_q, cell % TAIL.block_q
    pointers = base_ptr + _read(chunk, FIELD, lookup) * (ROWS * TAIL.q) + row * TAIL.q + k
    return pointers, (lookup < chunk[2]) & (row < ROWS) & (k < TAIL.q)


@triton.jit
def _load_columns(
    base_ptr: tl.tensor,
    chunk: tl.tuple,
    FIELD: tl.constexpr,
    lookup: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    TAIL: tl.constexpr,
) -> tl.tensor:
    """Those matrices as [(look-up, k), row], with zeros past the end. A gradient is scaled."""
    pointers, mask = _matrices(base_ptr, chunk, FIELD, lookup, ROWS, BLOCK_ROWS, TAIL)
    values = tl.load(pointers, mask=mask, other=0.0).to(tl.float32)
    if FIELD == TARGET:
        values *= _read(chunk, SCALE, lookup)
    values = tl.permute(tl.reshape(values, (TAIL.lookups, BLOCK_ROWS, TAIL.block_q)), 0, 2, 1)
    return tl.reshape(values, (TAIL.lookups * TAIL.block_q, BLOCK_ROWS))
