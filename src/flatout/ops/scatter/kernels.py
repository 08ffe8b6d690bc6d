"""The kernels that add rows which are sorted by their ids.

Each chunk of rows is summed in order. A run of one id that lies inside a chunk goes to the target.
The runs at a chunk's two ends may go on next door, so they are carried to a next, shorter launch.
So each id is written once, however often it occurs, and its sum is in fp32 and in a fixed order.
"""

import triton
import triton.language as tl

from flatout.ops.tiles import Axis, inside, offsets
from flatout.runtime.coalescing import load, store
from flatout.runtime.kernel_helpers import narrow

SOURCE, TARGET = map(tl.constexpr, range(2))  # The tensors of an axis.
_COLUMN = tl.constexpr(1)


@triton.jit
def start_kernel(
    target_ptr: tl.tensor, source_ptr: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr
) -> None:
    """Copy a contiguous tensor, or with None write zeros. Unlike torch's ops, it can be taped."""
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.zeros((BLOCK,), target_ptr.dtype.element_ty)
    if source_ptr is not None:
        values = tl.load(source_ptr + place, place < count)
    tl.store(target_ptr + place, values, place < count)


@triton.jit(do_not_specialize=["count"])
def add_runs_kernel(
    target_ptr: tl.tensor,
    source_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    carried_ptr: tl.tensor,
    carried_ids_ptr: tl.tensor,
    alpha: tl.float32,
    count: tl.int64,
    rows: Axis,
    columns: Axis,
    CHUNK: tl.constexpr,
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ASSERTS: tl.constexpr,
) -> None:
    """Row `order[i]` of the source belongs to `ids[i]`. `rows` has the length of the target's.

    An id outside the target is passed over, or with `ASSERTS` stops the device as torch's would.
    """
    blocks = tl.cdiv(columns.length, COLUMNS)
    program = tl.program_id(0).to(tl.int64)
    chunk = program // blocks * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    column = program % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    begin = chunk * CHUNK
    mask = (begin < count) & inside(columns, column)
    source_ptr += offsets(columns, column, SOURCE)
    target_ptr += offsets(columns, column, TARGET)
    if carried_ptr is not None:
        carried_ptr += (
            2 * chunk * (columns.length // columns.size_unit * columns.size_unit) + column
        )

    first, total = _fetch(source_ptr, ids_ptr, order_ptr, begin, count, rows, mask, ASSERTS)
    current = first
    upcoming_id, upcoming = _fetch(
        source_ptr, ids_ptr, order_ptr, begin + 1, count, rows, mask, ASSERTS
    )
    for step in range(2, CHUNK + 1):  # The next row is on its way while this one is added.
        row_id, row = upcoming_id, upcoming
        fetches = mask & (step < CHUNK)
        upcoming_id, upcoming = _fetch(
            source_ptr, ids_ptr, order_ptr, begin + step, count, rows, fetches, ASSERTS
        )
        ends = row_id != current
        if carried_ptr is None:
            _add(target_ptr, current, alpha * total, rows, mask & ends)
        else:
            store(carried_ptr, total, mask & (ends & (current == first)), _COLUMN)
            _add(target_ptr, current, alpha * total, rows, mask & (ends & (current != first)))
        current, total = row_id, tl.where(ends, row, total + row)

    if carried_ptr is None:
        _add(target_ptr, current, alpha * total, rows, mask)
    else:
        store(carried_ptr, tl.zeros_like(total), mask & (current == first), _COLUMN)
        store(
            carried_ptr + columns.length // columns.size_unit * columns.size_unit,
            total,
            mask,
            _COLUMN,
        )
        tl.store(carried_ids_ptr + 2 * chunk, first, begin < count)
        tl.store(
            carried_ids_ptr + 2 * chunk + 1,
            current,
            begin < count,
        )


@triton.jit
def _fetch(
    source_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    place: tl.tensor,
    count: tl.tensor,
    rows: Axis,
    mask: tl.tensor,
    ASSERTS: tl.constexpr,
) -> tl.tuple:
    """An id and its row. Past the end, the last id goes on, with zeros."""
    last = tl.minimum(place, count - 1)
    row_id = tl.load(ids_ptr + last)
    if ASSERTS:
        tl.device_assert((row_id >= 0) & (row_id < rows.length), "index out of bounds")
    row = last if order_ptr is None else tl.load(order_ptr + last).to(tl.int64)
    values = load(source_ptr + offsets(rows, row, SOURCE), mask & (place < count), _COLUMN, 0.0)
    return row_id, values.to(tl.float32)


@triton.jit
def _add(
    target_ptr: tl.tensor, row_id: tl.tensor, values: tl.tensor, rows: Axis, mask: tl.tensor
) -> None:
    pointers = target_ptr + offsets(rows, row_id.to(tl.int64), TARGET)
    mask &= (row_id >= 0) & (row_id < rows.length)
    sums = load(pointers, mask, _COLUMN).to(tl.float32) + values
    store(pointers, narrow(sums, pointers.dtype.element_ty), mask, _COLUMN)
