"""Reading and training the rows of a `cache.RowCache`."""

import triton
import triton.language as tl

from flatout.embedding.kernels.grouping import FAULTY, last_at_most
from flatout.embedding.kernels.update import adagrad_direction, learning_rate, store_rounded

MISS = tl.constexpr(-1)  # The slot of a look-up that has none.


@triton.jit(do_not_specialize=["lookups", "size"])
def override_kernel(
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    bags_ptr: tl.tensor,
    cached_ids_ptr: tl.tensor,
    cached_slots_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    hits_ptr: tl.tensor,
    lookups: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Overwrite the cached ids' rows. `hits` gets each look-up's slot."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    ids = tl.load(ids_ptr + row, mask=row < lookups, other=0).to(tl.int64)
    index = last_at_most(cached_ids_ptr, ids, size)
    slot = tl.load(cached_slots_ptr + index)
    hit = (tl.load(cached_ids_ptr + index) == ids) & (slot >= 0) & (slot < size)
    hit &= tl.load(bags_ptr + row, mask=row < lookups, other=-1) >= 0
    tl.store(hits_ptr + row, tl.where(hit, slot, MISS), mask=row < lookups)
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        inside = hit & (column < WIDTH)
        values = tl.load(weight_ptr + slot * WIDTH + column, mask=inside).to(tl.float32)
        tl.store(rows_ptr + row * WIDTH + column, values, mask=inside)


@triton.jit(do_not_specialize=["lookups"])
def divert_kernel(
    gradient_ptr: tl.tensor,
    hits_ptr: tl.tensor,
    remainder_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lookups: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Split the rows' gradient into the cache's `totals` and the `remainder`, for the cores."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    target = tl.load(hits_ptr + row, mask=row < lookups, other=MISS)
    hit = target >= 0
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        inside = (row < lookups) & (column < WIDTH)
        gradient = tl.load(gradient_ptr + row * WIDTH + column, mask=inside)
        tl.store(remainder_ptr + row * WIDTH + column, tl.where(hit, 0.0, gradient), mask=inside)
        pointers = totals_ptr + target * WIDTH + column
        tl.atomic_add(pointers, gradient, mask=inside & hit, sem="relaxed")


@triton.jit(do_not_specialize=["size"])
def step_rows_kernel(
    header_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    state_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    size: tl.tensor,
    lr: tl.tensor,
    eps: tl.tensor,
    ROW_WISE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Step by Adagrad if there is a state, else by SGD. What has no gradient is not touched."""
    if tl.load(header_ptr + FAULTY) != 0:
        return
    slot = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    present = slot < size
    if ROW_WISE:
        row_squares = tl.load(state_ptr + slot, mask=present, other=0.0)
        for column_start in range(0, WIDTH, BLOCK_WIDTH):
            column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
            total = tl.load(totals_ptr + slot * WIDTH + column, present & (column < WIDTH), 0.0)
            row_squares += tl.sum(total * total, 1, keep_dims=True) / WIDTH

    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        index = slot * WIDTH + column
        total = tl.load(totals_ptr + index, mask=present & (column < WIDTH), other=0.0)
        moves = total != 0
        if ROW_WISE:
            total = adagrad_direction(total, row_squares, eps)
        elif state_ptr is not None:
            squares = tl.load(state_ptr + index, mask=moves, other=0.0) + total * total
            tl.store(state_ptr + index, squares, mask=moves)
            total = adagrad_direction(total, squares, eps)
        value = tl.load(weight_ptr + index, mask=moves).to(tl.float32)
        value -= learning_rate(lr_ptr, lr) * total
        store_rounded(weight_ptr, index, value, moves, seed_ptr)
    if ROW_WISE:
        tl.debug_barrier()  # Several threads read each row's old state.
        tl.store(state_ptr + slot, row_squares, mask=present)
