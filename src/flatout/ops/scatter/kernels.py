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


@triton.jit(do_not_specialize=["count", "rounds"])
def add_runs_kernel(
    target_ptr: tl.tensor,
    source_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    order_ptr: tl.tensor,
    carried_ptr: tl.tensor,
    carried_ids_ptr: tl.tensor,
    alpha: tl.float32,
    count: tl.int64,
    rounds: tl.int32,
    rows: Axis,
    columns: Axis,
    STEPS: tl.constexpr,
    CHUNKS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Row `order[i]` of the source belongs to `ids[i]`. `rows` has the length of the target's.

    A chunk is `rounds` times `STEPS` rows. An id outside the target is passed over. With nothing
    to carry to, there is one chunk of one round.
    """
    blocks = tl.cdiv(columns.length, COLUMNS)
    program = tl.program_id(0).to(tl.int64)
    chunk = program // blocks * CHUNKS + tl.arange(0, CHUNKS)[:, None]
    column = program % blocks * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    begin = chunk * rounds * STEPS
    mask = (begin < count) & inside(columns, column)
    source_ptr += offsets(columns, column, SOURCE)
    target_ptr += offsets(columns, column, TARGET)
    last_place = count - 1  # Past the end, the last id goes on, with zeros.
    first = tl.load(ids_ptr + tl.minimum(begin, last_place))
    last = tl.load(ids_ptr + tl.minimum(begin + rounds * STEPS - 1, last_place))
    total = tl.zeros((CHUNKS, COLUMNS), tl.float32)
    head, current = total, first

    for done in range(0, rounds * STEPS, STEPS):
        start = begin + done
        ids: tl.tuple = ()
        for step in tl.static_range(STEPS + 1):
            ids += (tl.load(ids_ptr + tl.minimum(start + step, last_place)),)

        # Every load comes before any store, so that a round waits for memory once.
        terms: tl.tuple = ()
        targets: tl.tuple = ()
        for step in tl.static_range(STEPS):
            row = tl.minimum(start + step, last_place)
            if order_ptr is not None:
                row = tl.load(order_ptr + row).to(tl.int64)
            exists = mask & (start + step < count)
            terms += (load(source_ptr + offsets(rows, row, SOURCE), exists, _COLUMN, 0.0),)
            is_written = (ids[step] >= 0) & (ids[step] < rows.length)
            if carried_ptr is not None:
                is_written &= (ids[step] != first) & (ids[step] != last)
            if carried_ptr is not None or step < STEPS - 1:
                is_written &= ids[step] != ids[step + 1]
            pointers = target_ptr + offsets(rows, ids[step].to(tl.int64), TARGET)
            targets += ((pointers, mask & is_written, load(pointers, mask & is_written, _COLUMN)),)

        for step in tl.static_range(STEPS):
            total = tl.where(ids[step] == current, total, 0.0) + terms[step].to(tl.float32)
            current = ids[step]
            head = tl.where(current == first, total, head)
            pointers, written, old = targets[step]
            sums = old.to(tl.float32) + alpha * total
            store(pointers, narrow(sums, pointers.dtype.element_ty), written, _COLUMN)

    if carried_ptr is not None:
        width = columns.length // columns.size_unit * columns.size_unit
        carried_ptr += 2 * chunk * width + column
        store(carried_ptr, tl.where(first == last, 0.0, head), mask, _COLUMN)
        store(carried_ptr + width, total, mask, _COLUMN)
        tl.store(carried_ids_ptr + 2 * chunk, first, begin < count)
        tl.store(carried_ids_ptr + 2 * chunk + 1, last, begin < count)
