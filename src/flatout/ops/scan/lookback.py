"""Decoupled look-back: how programs that share a row learn the prefix of what comes before them.

A row is cut into spans, one a program. Each publishes its span's total, the aggregate, in a
workspace in device memory, and reads those of the earlier spans in its window. The last span of a
window publishes the window's aggregate one level up, and so on. Unlike in the usual scheme,
no prefix is chained from span to span: the order in which aggregates combine depends on the shape
alone, so results repeat bit for bit.

Programs take their spans in the order in which they start, and wait only for earlier spans. What
one waits for is thus already running, however the card schedules them, and cannot deadlock.

Word 0 of the workspace holds the epoch, which is the launch's number, above the count of programs
that have started. The others are descriptors, with an epoch as their status flag above 32 bits of
an aggregate. So a workspace needs no clearing between launches, and reading it needs no fence.
Epochs recur only after 2³² launches.

A `workspace` argument is its pointer, the epoch, the numbers of spans and lanes, and a range over a
window. Window and lanes together must have an element for every thread: if two warps read the same
word, they could disagree on whether to go on waiting.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from flatout.ops.tiles import GROUP, combine, fold

HEADER_WORDS = tl.constexpr(16)  # The contended counter gets a cache line to itself.
# At the narrower scope, Triton 3.6 exchanges words by an instruction that AMD's cards lack.
_SCOPE = tl.constexpr("sys" if is_hip() else "gpu")


@triton.jit
def take_ticket(workspace_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's place in the starting order, and this launch's epoch."""
    ticket = tl.atomic_add(workspace_ptr, 1, sem="relaxed")
    place, epoch = ticket.to(tl.int32), ((ticket >> 32) + 1) << 32
    if place == tl.num_programs(0) - 1:
        tl.atomic_xchg(workspace_ptr, epoch, sem="relaxed")
    return place, epoch


@triton.jit
def publish_aggregate(
    workspace: tl.tuple,
    span: tl.tensor,
    lane: tl.tensor,
    aggregate: tl.tensor,
    OPERATOR: tl.constexpr,
    IDENTITY: tl.constexpr,
) -> None:
    """Publish a span's aggregate, and those of the windows that it closes."""
    WINDOW: tl.constexpr = workspace[4].shape[GROUP]
    level, spans = span * 0, workspace[2]
    _publish(workspace, level + span, lane, aggregate)
    while (span % WINDOW == WINDOW - 1) & (spans > WINDOW):
        earlier = _read_window(workspace, level, span, lane, aggregate.dtype, OPERATOR, IDENTITY)
        aggregate = combine(earlier, aggregate, OPERATOR)
        level, span, spans = level + spans, span // WINDOW, (spans + WINDOW - 1) // WINDOW
        _publish(workspace, level + span, lane, aggregate)


@triton.jit
def look_back(
    workspace: tl.tuple,
    span: tl.tensor,
    lane: tl.tensor,
    prefix: tl.tensor,
    OPERATOR: tl.constexpr,
    IDENTITY: tl.constexpr,
) -> tl.tensor:
    """The aggregates of all the spans before this one, combined with `prefix`."""
    WINDOW: tl.constexpr = workspace[4].shape[GROUP]
    level, spans = span * 0, workspace[2]
    while span > 0:
        earlier = _read_window(workspace, level, span, lane, prefix.dtype, OPERATOR, IDENTITY)
        prefix = combine(earlier, prefix, OPERATOR)
        level, span, spans = level + spans, span // WINDOW, (spans + WINDOW - 1) // WINDOW
    return prefix


@triton.jit
def _read_window(
    workspace: tl.tuple,
    level: tl.tensor,
    span: tl.tensor,
    lane: tl.tensor,
    dtype: tl.constexpr,
    OPERATOR: tl.constexpr,
    IDENTITY: tl.constexpr,
) -> tl.tensor:
    """The aggregates that come before `span` in its window, combined."""
    window, nothing = workspace[4], tl.full((1, 1, 1), IDENTITY, dtype)
    place = span % window.shape[GROUP]
    words_ptr = _descriptors(workspace, level + span - place + window, lane, dtype)
    aggregates = _wait_for(words_ptr, window < place, workspace[1], dtype)
    aggregates = tl.where(window < place, aggregates, nothing)
    return fold(aggregates, GROUP, OPERATOR)


@triton.jit
def _descriptors(
    workspace: tl.tuple, slot: tl.tensor, lane: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    WORDS: tl.constexpr = dtype.primitive_bitwidth // 32
    return workspace[0] + HEADER_WORDS + (slot * workspace[3] + lane) * WORDS


@triton.jit
def _publish(workspace: tl.tuple, slot: tl.tensor, lane: tl.tensor, aggregate: tl.tensor) -> None:
    words_ptr, epoch = _descriptors(workspace, slot, lane, aggregate.dtype), workspace[1]
    if aggregate.dtype == tl.int64:
        high = (aggregate >> 32).to(tl.uint32)
        tl.atomic_xchg(words_ptr + 1, epoch | high.to(tl.int64), sem="relaxed", scope=_SCOPE)
        low = aggregate.to(tl.uint32)
    else:
        low = aggregate.to(tl.uint32, bitcast=True)
    tl.atomic_xchg(words_ptr, epoch | low.to(tl.int64), sem="relaxed", scope=_SCOPE)


@triton.jit
def _wait_for(
    words_ptr: tl.tensor, wanted: tl.tensor, epoch: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    low = tl.full(words_ptr.shape, -1, tl.int64)
    high = low
    missing = 1
    while missing != 0:
        # Removing the right epoch leaves the upper half of a word zero.
        low = tl.load(words_ptr, wanted, other=epoch, volatile=True) ^ epoch
        high = low
        if dtype == tl.int64:
            high = tl.load(words_ptr + 1, wanted, other=epoch, volatile=True) ^ epoch
        missing = tl.max((((low | high) >> 32) != 0).to(tl.int32))
    return (high << 32) | low if dtype == tl.int64 else low.to(tl.int32).to(dtype, bitcast=True)
