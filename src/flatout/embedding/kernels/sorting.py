"""A counting sort of the look-ups by their middle digit, which also checks ids and offsets.

Look-ups with one middle digit form a group. Groups are cut into chunks, so that a hot one is shared
among many programs. The sort works in two int32 tensors:

- The workspace holds a header; `FIELDS` arrays with an entry for each look-up; the chunks; the
  groups; and, for mean pooling, the size of each bag. It serves as the batch's status too.
- The histogram holds a header and each group's running count. It must start as zeros, and is left
  as zeros, so that calls on one stream can share it.

For `prefixes.py`, a group is a middle digit and a first digit. Each chunk is then itself a look-up
in the first two cores, and a second workspace, that of the heads, lists those by middle digit.
"""

import triton
import triton.language as tl

from flatout.embedding import inputs
from flatout.runtime.kernel_helpers import report_bad_index

SITE = tl.constexpr(inputs.SITE)
DIGITS = tl.constexpr(inputs.DIGITS)

HEADER = tl.constexpr(8)
FAULTY = tl.constexpr(inputs.FAULTY)  # In both headers.
FINISHED = tl.constexpr(3)  # In the histogram's: the programs that have finished.
CHUNK_COUNT = tl.constexpr(3)  # In the workspace's: the chunks in use.
SLOT_COUNT = tl.constexpr(4)  # In the workspace's, with prefixes: the slots given out so far.

# Sorted: rows of the first and last cores, row of the output, and the bits of a float32 weight.
FIRST, LAST, TARGET, SCALE = map(tl.constexpr, range(4))
# In the caller's order: the first three of those again, the group, and the rank within it.
UNSORTED, GROUP, RANK = map(tl.constexpr, (4, 7, 8))
FIELDS = tl.constexpr(9)

CHUNK_WORDS = tl.constexpr(3)  # Its group, its first slot and its length.
GROUP_WORDS = tl.constexpr(3)  # Its size, its first slot and its first chunk.
COUNT_WORDS = tl.constexpr(8)  # Counts are spaced out, so that their atomics do not contend.


@triton.jit
def field(workspace_ptr: tl.tensor, lookups: tl.tensor, index: tl.constexpr) -> tl.tensor:
    """The start of one of the workspace's arrays with an entry for each look-up."""
    return workspace_ptr + HEADER + index * tl.cast(lookups, tl.int64)


@triton.jit
def chunk_entry(workspace_ptr: tl.tensor, lookups: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Where a chunk's group, first slot and length are kept."""
    return field(workspace_ptr, lookups, FIELDS) + tl.cast(chunk, tl.int64) * CHUNK_WORDS


@triton.jit
def nan_if_faulty(status_ptr: tl.tensor, values: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(status_ptr + FAULTY) == 0, values, float("nan"))


@triton.jit
def note_pending_fault(status_ptr: tl.tensor, log_ptr: tl.tensor) -> None:
    """Mark the batch as faulty if any kernel has found a bad index that is yet to be raised.

    That kernel's NaN reaches this table as a gradient. The log is in host memory, so only one
    program reads it.
    """
    if tl.program_id(0) == 0:  # noqa: SIM102
        if tl.load(log_ptr, volatile=True) != 0:
            tl.store(status_ptr + FAULTY, 1)


@triton.jit
def bounded(offset: tl.tensor, lookups: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(offset, 0), lookups).to(tl.int32)


@triton.jit
def last_at_most(sorted_ptr: tl.tensor, values: tl.tensor, length: tl.tensor) -> tl.tensor:
    """For each value, the last entry not above it, or else 0. In range, sorted or not."""
    index = tl.zeros(values.shape, tl.int32)
    span = length
    while span > 1:
        half = span // 2
        index = tl.where(tl.load(sorted_ptr + index + half) <= values, index + half, index)
        span -= half
    return index


@triton.jit(
    do_not_specialize=[
        "lookups",
        "batch",
        "bag_length",
        "table_count",
        "chunks",
        "chunk_size",
        "groups",
        "first_rows",
    ]
)
def count_kernel(
    workspace_ptr: tl.tensor,
    histogram_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    log_ptr: tl.tensor,
    heads_ptr: tl.tensor,
    lookups: tl.tensor,
    batch: tl.tensor,
    bag_length: tl.tensor,
    table_count: tl.tensor,
    chunks: tl.tensor,
    chunk_size: tl.tensor,
    groups: tl.tensor,
    first_rows: tl.tensor,
    own_tables: tl.tensor,
    CORES: tl.constexpr,
    MIDDLE_CORE: tl.constexpr,
    CLOSING: tl.constexpr,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Find each look-up's bag, digits and rank in its group; then lay the groups end to end."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = position < lookups
    bags = batch * table_count
    site = tl.load(tables_ptr + SITE)
    if offsets_ptr is None:
        bag, live = position // bag_length, present
    else:
        _check_offsets(histogram_ptr, offsets_ptr, log_ptr, site, position, lookups, bags, CLOSING)
        bag = last_at_most(offsets_ptr, position, bags)
        live = present & (bag < bags)
        if CLOSING != "absent":
            live &= position < tl.load(offsets_ptr + bags)

    table = bag // tl.maximum(batch, 1)
    table_ptr = tables_ptr + table * (DIGITS + 3 * CORES)
    column = tl.load(table_ptr, mask=live, other=-1).to(tl.int32)
    live &= column >= 0
    ids = tl.load(ids_ptr + position, mask=live, other=0).to(tl.int64)
    rows = tl.load(table_ptr + 1, mask=live, other=0)
    is_bad = live & ((ids < 0) | (ids >= rows))
    _report_fault(histogram_ptr, log_ptr, site + 1 + table, ids, rows, is_bad)
    live &= ~is_bad & (ids != tl.load(table_ptr + 2, mask=live, other=0))

    target = (bag - table * batch) * own_tables + column
    tl.store(field(workspace_ptr, lookups, UNSORTED + TARGET) + position, target, mask=live)
    # With four cores, the product of the first two stands in as a core with a row per look-up.
    first = _core_row(table_ptr, ids, live, 0) if MIDDLE_CORE == 1 else position
    tl.store(field(workspace_ptr, lookups, UNSORTED + FIRST) + position, first, mask=live)
    if MIDDLE_CORE + 2 == CORES:
        last = _core_row(table_ptr, ids, live, CORES - 1)
        tl.store(field(workspace_ptr, lookups, UNSORTED + LAST) + position, last, mask=live)

    groups_ptr = chunk_entry(workspace_ptr, lookups, chunks)
    group = _core_row(table_ptr, ids, live, MIDDLE_CORE)
    if heads_ptr is not None:
        group = group * first_rows + first
    group = tl.where(live, group, groups)
    rank = _take_ranks(histogram_ptr, group, live, BLOCK)
    tl.store(field(workspace_ptr, lookups, GROUP) + position, group, mask=present)
    tl.store(field(workspace_ptr, lookups, RANK) + position, rank, mask=live)
    if MEAN:
        tl.atomic_add(groups_ptr + groups * GROUP_WORDS + target, 1, mask=live, sem="relaxed")

    tl.debug_barrier()
    if tl.atomic_add(histogram_ptr + FINISHED, 1) == tl.num_programs(0) - 1:
        faulty = tl.load(histogram_ptr + FAULTY, volatile=True)
        if heads_ptr is None:
            used = _scan_histogram(
                histogram_ptr, groups_ptr, 0, groups, 0, 0, chunk_size, 4 * BLOCK
            )
        else:  # Too many groups for one program, so `lay_out_kernel` counts up from zero.
            used = 0
            tl.store(workspace_ptr + SLOT_COUNT, 0)
            tl.store(heads_ptr + CHUNK_COUNT, 0)
        tl.store(workspace_ptr + FAULTY, faulty)
        tl.store(workspace_ptr + CHUNK_COUNT, tl.where(faulty == 0, used, 0))
        tl.debug_barrier()
        tl.store(histogram_ptr + tl.arange(0, HEADER), 0)


@triton.jit(do_not_specialize=["lookups", "chunks", "first_rows"])
def lay_out_kernel(
    workspace_ptr: tl.tensor,
    histogram_ptr: tl.tensor,
    heads_ptr: tl.tensor,
    lookups: tl.tensor,
    chunks: tl.tensor,
    first_rows: tl.tensor,
    CHUNK: tl.constexpr,
    HEADS_CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Give slots and chunks to the groups of one middle digit, and list its chunks of heads."""
    begin, end = tl.program_id(0) * first_rows, (tl.program_id(0) + 1) * first_rows
    slots = 0
    heads = 0
    for start in range(begin, end, BLOCK):
        group = start + tl.arange(0, BLOCK)
        size = tl.load(histogram_ptr + HEADER + group * COUNT_WORDS, mask=group < end, other=0)
        slots += tl.sum(size)
        heads += tl.sum(tl.cdiv(size, CHUNK))
    heads = tl.where(tl.load(workspace_ptr + FAULTY) == 0, heads, 0)
    pieces = tl.cdiv(heads, HEADS_CHUNK)
    first_slot = tl.atomic_add(workspace_ptr + SLOT_COUNT, slots, sem="relaxed")
    first_head = tl.atomic_add(workspace_ptr + CHUNK_COUNT, heads, sem="relaxed")
    first_piece = tl.atomic_add(heads_ptr + CHUNK_COUNT, pieces, sem="relaxed")
    groups_ptr = chunk_entry(workspace_ptr, lookups, chunks)
    _scan_histogram(histogram_ptr, groups_ptr, begin, end, first_slot, first_head, CHUNK, BLOCK)
    for start in range(0, pieces, BLOCK):
        piece = start + tl.arange(0, BLOCK)
        entry_ptr = chunk_entry(heads_ptr, chunks, first_piece + piece)
        length = tl.minimum(HEADS_CHUNK, heads - piece * HEADS_CHUNK)
        tl.store(entry_ptr, tl.program_id(0), mask=piece < pieces)
        tl.store(entry_ptr + 1, first_head + piece * HEADS_CHUNK, mask=piece < pieces)
        tl.store(entry_ptr + 2, length, mask=piece < pieces)


@triton.jit(do_not_specialize=["lookups", "chunks", "chunk_size", "output_rows", "groups"])
def place_kernel(
    workspace_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    bags_ptr: tl.tensor,
    output_ptr: tl.tensor,
    heads_ptr: tl.tensor,
    lookups: tl.tensor,
    chunks: tl.tensor,
    chunk_size: tl.tensor,
    output_rows: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    POOL: tl.constexpr,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Move each look-up to its sorted slot, and list the chunks. Clear the output on the way.

    A faulty batch has no chunks, and its output is filled with NaN.
    `slots_ptr` gives the slots of a stable sort, in place of the order in which atomics landed.
    `bags_ptr` receives each look-up's row of the pooled output, or -1 if it counts for nothing.
    """
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = position < lookups
    group = tl.load(field(workspace_ptr, lookups, GROUP) + position, mask=present, other=groups)
    live = group < tl.where(tl.load(workspace_ptr + FAULTY) == 0, groups, 0)
    target = tl.load(field(workspace_ptr, lookups, UNSORTED + TARGET) + position, mask=present)
    first = tl.load(field(workspace_ptr, lookups, UNSORTED + FIRST) + position, mask=present)
    last = tl.load(field(workspace_ptr, lookups, UNSORTED + LAST) + position, mask=present)

    groups_ptr = chunk_entry(workspace_ptr, lookups, chunks)
    group_ptr = groups_ptr + group * GROUP_WORDS
    size = tl.load(group_ptr, mask=live, other=0)
    start = tl.load(group_ptr + 1, mask=live, other=0)
    first_chunk = tl.load(group_ptr + 2, mask=live, other=0)
    if slots_ptr is None:
        rank = tl.load(field(workspace_ptr, lookups, RANK) + position, mask=present, other=0)
    else:
        rank = tl.load(slots_ptr + position, mask=present, other=0).to(tl.int32) - start

    scale = tl.full((BLOCK,), 1.0, tl.float32)
    if weights_ptr is not None:
        scale = tl.load(weights_ptr + position, mask=present).to(tl.float32)
    if MEAN:
        scale /= tl.load(groups_ptr + groups * GROUP_WORDS + target, mask=live, other=1)
    if bags_ptr is not None:
        tl.store(bags_ptr + position, tl.where(live, target, -1), mask=present)

    slot = start + rank
    tl.store(field(workspace_ptr, lookups, FIRST) + slot, first, mask=live)
    tl.store(field(workspace_ptr, lookups, LAST) + slot, last, mask=live)
    tl.store(field(workspace_ptr, lookups, TARGET) + slot, target if POOL else position, mask=live)
    tl.store(
        field(workspace_ptr, lookups, SCALE) + slot, scale.to(tl.int32, bitcast=True), mask=live
    )

    opens_chunk = live & (rank % chunk_size == 0)
    chunk = first_chunk + rank // chunk_size
    entry_ptr = chunk_entry(workspace_ptr, lookups, chunk)
    tl.store(entry_ptr, group, mask=opens_chunk)
    tl.store(entry_ptr + 1, slot, mask=opens_chunk)
    tl.store(entry_ptr + 2, tl.minimum(chunk_size, size - rank), mask=opens_chunk)
    if heads_ptr is not None:
        one = tl.full((BLOCK,), 1.0, tl.float32).to(tl.int32, bitcast=True)
        tl.store(field(heads_ptr, chunks, FIRST) + chunk, first, mask=opens_chunk)
        tl.store(field(heads_ptr, chunks, TARGET) + chunk, chunk, mask=opens_chunk)
        tl.store(field(heads_ptr, chunks, SCALE) + chunk, one, mask=opens_chunk)

    if output_ptr is not None:
        elements = tl.cast(output_rows, tl.int64) * width
        blank = nan_if_faulty(workspace_ptr, tl.zeros((8 * BLOCK,), tl.float32))
        for piece in range(tl.program_id(0), tl.cdiv(elements, 8 * BLOCK), tl.num_programs(0)):
            element = tl.cast(piece, tl.int64) * (8 * BLOCK) + tl.arange(0, 8 * BLOCK)
            tl.store(output_ptr + element, blank, mask=element < elements)


@triton.jit
def _report_fault(
    histogram_ptr: tl.tensor,
    log_ptr: tl.tensor,
    site: tl.tensor,
    values: tl.tensor,
    bound: tl.tensor,
    is_bad: tl.tensor,
) -> None:
    """Tell both the host and this call's later kernels of a fault."""
    if log_ptr is not None:
        report_bad_index(log_ptr, site, values, bound, is_bad)
    tl.store(histogram_ptr + FAULTY + tl.zeros_like(values), 1, mask=is_bad)


@triton.jit
def _check_offsets(
    histogram_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    log_ptr: tl.tensor,
    site: tl.tensor,
    index: tl.tensor,
    lookups: tl.tensor,
    bags: tl.tensor,
    CLOSING: tl.constexpr,
) -> None:
    present = index < bags if CLOSING == "absent" else index <= bags
    offset = tl.load(offsets_ptr + index, mask=present, other=0).to(tl.int64)
    previous = tl.load(offsets_ptr + index - 1, mask=present & (index > 0), other=0)
    is_bad = (offset < previous) | (offset > lookups) | ((index == 0) & (offset != 0))
    if CLOSING == "exact":
        is_bad |= (index == bags) & (offset != lookups)
    _report_fault(histogram_ptr, log_ptr, site, offset, lookups, present & is_bad)


@triton.jit
def _core_row(
    table_ptr: tl.tensor, ids: tl.tensor, live: tl.tensor, core: tl.constexpr
) -> tl.tensor:
    place_value = tl.load(table_ptr + DIGITS + 3 * core, mask=live, other=1)
    radix = tl.load(table_ptr + DIGITS + 3 * core + 1, mask=live, other=1)
    base = tl.load(table_ptr + DIGITS + 3 * core + 2, mask=live, other=0)
    return (base + ids // place_value % radix).to(tl.int32)


@triton.jit
def _take_ranks(
    histogram_ptr: tl.tensor, group: tl.tensor, live: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    """Number the look-ups of each group, with one atomic for all of this block's that share one."""
    lane = tl.arange(0, BLOCK)
    same = group[:, None] == group[None, :]
    earlier = tl.sum((same & (lane[:, None] < lane[None, :])).to(tl.int32), 0)
    closer = tl.max(tl.where(same, lane[:, None], 0), 0)
    closes = live & (closer == lane)
    count_ptr = histogram_ptr + HEADER + group * COUNT_WORDS
    base = tl.atomic_add(count_ptr, earlier + 1, mask=closes, sem="relaxed")
    return tl.gather(base, closer, 0) + earlier


@triton.jit
def _scan_histogram(
    histogram_ptr: tl.tensor,
    groups_ptr: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    first_slot: tl.tensor,
    first_chunk: tl.tensor,
    chunk_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """Give the groups their first slots and chunks, clear their counts, and count the chunks."""
    slots_used, chunks_used = tl.cast(first_slot, tl.int32), tl.cast(first_chunk, tl.int32)
    for start in range(begin, end, BLOCK):
        group = start + tl.arange(0, BLOCK)
        count_ptr = histogram_ptr + HEADER + group * COUNT_WORDS
        size = tl.load(count_ptr, mask=group < end, other=0, volatile=True)
        pieces = tl.cdiv(size, chunk_size)
        group_ptr = groups_ptr + group * GROUP_WORDS
        tl.store(count_ptr, 0, mask=size > 0)
        tl.store(group_ptr, size, mask=size > 0)
        tl.store(group_ptr + 1, slots_used + tl.cumsum(size, 0) - size, mask=size > 0)
        tl.store(group_ptr + 2, chunks_used + tl.cumsum(pieces, 0) - pieces, mask=size > 0)
        slots_used += tl.sum(size)
        chunks_used += tl.sum(pieces)
    return chunks_used
