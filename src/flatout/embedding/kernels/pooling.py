"""Pooling rows that are in memory, in a fixed order. `bags` is as in `pooling.py`."""

import triton
import triton.language as tl

from flatout.embedding.kernels.grouping import nan_if_faulty
from flatout.runtime.kernel_helpers import narrow


@triton.jit(do_not_specialize=["lookups", "batch", "bag_length", "offset_count"])
def pool_kernel(
    rows_ptr: tl.tensor,
    header_ptr: tl.tensor,
    bags_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    output_ptr: tl.tensor,
    memo_ptr: tl.tensor,
    lookups: tl.tensor,
    batch: tl.tensor,
    bag_length: tl.tensor,
    offset_count: tl.tensor,
    own_tables: tl.tensor,
    TABLE_WORDS: tl.constexpr,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """One bag a program. For backward, `memo` gets its size, or each column's winning row."""
    bag = tl.program_id(0)
    place = tl.load(tables_ptr + bag // batch * TABLE_WORDS)
    if place < 0:
        return
    target = bag % batch * own_tables + place
    if offsets_ptr is None:
        start, end = bag * bag_length, (bag + 1) * bag_length
    else:
        start = _bounded(tl.load(offsets_ptr + bag), lookups)
        end = _bounded(tl.load(offsets_ptr + bag + 1, bag + 1 < offset_count, lookups), lookups)

    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)
        result = tl.full((BLOCK_WIDTH,), -float("inf") if MODE == "max" else 0.0, tl.float32)
        winner = tl.full((BLOCK_WIDTH,), lookups, tl.int32)
        size = 0
        for row_start in range(start, end, BLOCK_ROWS):
            row = row_start + tl.arange(0, BLOCK_ROWS)[:, None]
            live = tl.load(bags_ptr + row, mask=row < end, other=-1) == target
            pointers = rows_ptr + row.to(tl.int64) * WIDTH + column[None, :]
            values = tl.load(pointers, mask=live & (column < WIDTH)[None, :], other=0.0)
            if MODE == "max":
                keys = tl.where(values != values, float("inf"), values)  # NaN wins, as in torch.
                best = tl.max(tl.where(live, keys, -float("inf")), 0)
                first = tl.min(tl.where(live & (keys == best[None, :]), row, lookups), 0)
                winner = tl.where((best > result) | (winner == lookups), first, winner)
                result = tl.maximum(result, best)
            else:
                if weights_ptr is not None:
                    values *= tl.load(weights_ptr + row, mask=live, other=0.0).to(tl.float32)
                result += tl.sum(values, 0)
                size += tl.sum(live.to(tl.int32))

        if MODE == "max":
            tl.store(memo_ptr + target * WIDTH + column, winner, mask=column < WIDTH)
            found = (winner < lookups) & (column < WIDTH)
            result = tl.load(rows_ptr + winner.to(tl.int64) * WIDTH + column, mask=found, other=0.0)
        elif MODE == "mean":
            tl.store(memo_ptr + target, size)
            result /= tl.maximum(size, 1)
        result = nan_if_faulty(header_ptr, result)
        tl.store(output_ptr + target * WIDTH + column, result, mask=column < WIDTH)


@triton.jit(do_not_specialize=["lookups"])
def unpool_kernel(
    gradient_ptr: tl.tensor,
    header_ptr: tl.tensor,
    bags_ptr: tl.tensor,
    memo_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    rows_gradient_ptr: tl.tensor,
    weights_gradient_ptr: tl.tensor,
    lookups: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """The gradients of the rows and, if there are any, of the weights."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    target = tl.load(bags_ptr + row, mask=row < lookups, other=-1)
    products = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        live = (target >= 0) & (column < WIDTH)
        gradient = tl.load(gradient_ptr + target * WIDTH + column, mask=live, other=0.0)
        if MODE == "max":
            winner = tl.load(memo_ptr + target * WIDTH + column, mask=live, other=-1)
            gradient = tl.where(winner == row, gradient, 0.0)
        elif MODE == "mean":
            gradient /= tl.load(memo_ptr + target, mask=target >= 0, other=1)
        elif weights_ptr is not None:
            values = tl.load(rows_ptr + row * WIDTH + column, mask=live, other=0.0)
            products += tl.sum(gradient * values, 1, keep_dims=True)
            gradient *= tl.load(weights_ptr + row, mask=target >= 0, other=0.0).to(tl.float32)
        inside = (row < lookups) & (column < WIDTH)
        tl.store(rows_gradient_ptr + row * WIDTH + column, gradient, mask=inside)
    if weights_ptr is not None:
        result = narrow(nan_if_faulty(header_ptr, products), weights_gradient_ptr.dtype.element_ty)
        tl.store(weights_gradient_ptr + row, result, mask=row < lookups)


@triton.jit
def _bounded(offset: tl.tensor, lookups: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, 0), lookups).to(tl.int32)
