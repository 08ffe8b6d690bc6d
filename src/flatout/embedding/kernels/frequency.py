"""Counting ids in the sketch that `cache.FrequentIds` describes."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["count", "width", "limit", "ignored"])
def count_ids_kernel(
    cells_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    limit: tl.tensor,
    ignored: tl.tensor,
    MULTIPLIERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(ids_ptr + position, mask=position < count, other=-1).to(tl.int64)
    live = (ids >= 0) & (ids < limit) & (ids != ignored)
    layer = tl.cast(width, tl.int64) * len(MULTIPLIERS)

    estimate = tl.full((BLOCK,), 2**62, tl.int64)
    for row in tl.static_range(len(MULTIPLIERS)):
        cell_ptr = _cell(cells_ptr, ids, width, row, MULTIPLIERS[row])
        estimate = tl.minimum(estimate, tl.atomic_add(cell_ptr, 1, mask=live, sem="relaxed") + 1)
    for row in tl.static_range(len(MULTIPLIERS)):
        cell_ptr = _cell(cells_ptr, ids, width, row, MULTIPLIERS[row])
        best = tl.atomic_max(cell_ptr + layer, estimate, mask=live, sem="relaxed")
        # Two records may be stored out of order. The better id takes the cell when next seen.
        tl.store(cell_ptr + 2 * layer, ids, mask=live & (estimate > best))


@triton.jit
def _cell(
    cells_ptr: tl.tensor,
    ids: tl.tensor,
    width: tl.tensor,
    row: tl.constexpr,
    MULTIPLIER: tl.constexpr,
) -> tl.tensor:
    return cells_ptr + row * tl.cast(width, tl.int64) + ((ids * MULTIPLIER >> 32) & (width - 1))
