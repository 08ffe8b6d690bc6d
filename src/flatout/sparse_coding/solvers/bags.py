"""Weighted sums of a table's rows, for the learner's products with sparse codes.

torch's `embedding_bag` waits for each row in turn, and takes ten times as long.
"""

import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.sparse_coding.solvers.operands import shared_launch


def sum_bags(table: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    """Bag i has the entries from `starts[i]` up to `starts[i + 1]`. All are contiguous."""
    bags, width = len(starts) - 1, table.shape[1]
    sums, columns = table.new_empty(bags, width), min(next_power_of_2(width), 256)
    shared_launch(sum_bags_kernel, WIDTH=width, ROWS=8, COLUMNS=columns, num_warps=2)(
        sums, table, indices, starts, weights, grid=(bags, ceil_div(width, columns))
    )
    return sums


@triton.jit
def sum_bags_kernel(
    sums_ptr: tl.tensor,
    table_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    bag, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    first, end = tl.load(starts_ptr + bag), tl.load(starts_ptr + bag + 1)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    while first < end:
        entry = first + tl.arange(0, ROWS)[:, None]
        row_ptr = table_ptr + tl.load(indices_ptr + entry, entry < end, 0) * WIDTH
        rows = tl.load(row_ptr + column[None, :], (entry < end) & (column < WIDTH)[None, :], 0)
        total += tl.load(weights_ptr + entry, entry < end, 0) * rows
        first += ROWS
    tl.store(sums_ptr + bag * WIDTH + column, tl.sum(total, 0), column < WIDTH)
