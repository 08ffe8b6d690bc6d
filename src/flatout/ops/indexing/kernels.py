"""The kernels behind `x[indices]`: a copy of rows whose starts are looked up."""

import triton
import triton.language as tl

from flatout.ops.tiles import Axis, inside, offsets, widened
from flatout.runtime.coalescing import load, store
from flatout.runtime.kernel_helpers import report_bad_index


@triton.jit(do_not_specialize=["inline", "bits", "first_site", "column_blocks"])
def gather_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    log_ptr: tl.tensor,
    indices: tl.tuple,
    inline: tl.int64,
    bits: tl.int32,
    first_site: tl.int32,
    indexed: tl.tuple,
    rows: Axis,
    columns: Axis,
    column_blocks: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ASSERTS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Gather along each `Axis` of `indexed`. No index varies along the columns.

    `indices` has a pointer for each, or is the only one. If it is None, the host has checked the
    only one's values and packed them into `inline`, with `bits` for each.

    A bad index is reported and gives NaN, or with `ASSERTS` stops the device as torch's would.
    """
    program = widened(tl.program_id(0), WIDE)
    row = program // column_blocks * ROWS + tl.arange(0, ROWS)[:, None]
    column = program % column_blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    in_rows = inside(rows, row)

    start, found = offsets(rows, row, 0), in_rows
    for which in tl.static_range(len(indexed)):
        at = offsets(rows, row, 2 + which)
        if indices is None:
            shift = tl.where(in_rows, at, 0) * bits
            index = (tl.cast(inline, tl.int64) >> shift) & ((1 << tl.cast(bits, tl.int64)) - 1)
        else:
            index_ptr = indices if isinstance(indices, tl.tensor) else indices[which]
            index = tl.load(index_ptr + at, in_rows, other=0)
            size = indexed[which].length
            is_bad = (index < -size) | (index >= size)
            report_bad_index(log_ptr, first_site + which, index, size, is_bad & in_rows)
            if ASSERTS:
                tl.device_assert(~(is_bad & in_rows), "ops.index: index out of bounds")
            index = tl.where(index < 0, index + size, index)
            found &= ~is_bad
        start += offsets(indexed[which], widened(index, WIDE), 0)

    in_columns = inside(columns, column)
    pointers = source_ptr + start + offsets(columns, column, 0)
    # Other floats are copied as integers, in which they are NaN if every bit is set.
    NAN: tl.constexpr = float("nan") if source_ptr.dtype.element_ty.is_floating() else -1
    values = load(pointers, found & in_columns, FASTEST=1, OTHER=NAN)
    at = offsets(rows, row, 1) + offsets(columns, column, 1)
    store(target_ptr + at, values, in_rows & in_columns, FASTEST=1)


@triton.jit(do_not_specialize=["count", "size"])
def wrap_kernel(
    indices_ptr: tl.tensor,
    target_ptr: tl.tensor,
    count: tl.int64,
    size: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """As `reference.wrap`."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    index = tl.load(indices_ptr + place, place < count, other=0).to(tl.int64)
    index = tl.where(index < 0, index + size, index)
    tl.store(
        target_ptr + place, tl.where((index < 0) | (index >= size), size, index), place < count
    )
