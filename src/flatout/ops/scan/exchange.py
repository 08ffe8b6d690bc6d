"""How the programs that share a row learn the total of what comes before them.

A row is cut into spans, one a program. Each posts its total on a board in device memory and reads
those of the earlier spans in its window; the last span of a window posts the window's total one
level up, and so on. Nothing is chained from span to span, and the order in which totals combine
depends on the shape alone, so results repeat bit for bit.

Programs take their spans in the order in which they start, and wait only for earlier spans. What
one waits for is thus already running, however the card schedules them, and cannot deadlock.

Word 0 of the board holds the launch's number above the count of programs that have started. Every
other word holds a launch's number above 32 bits of a total, so that a board needs no clearing
between launches, and reading it needs no fence. Numbers recur only after 2³² launches.

A `board` is its pointer, the launch's stamp, the numbers of spans and lanes, and a range over a
window. Window and lanes together must have an element for every thread: if two warps read the same
word, they could disagree on whether to go on waiting.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

from flatout.ops.operators import combine
from flatout.ops.scan.states import Operation
from flatout.ops.tiles import GROUP, fold

HEADER_WORDS = tl.constexpr(16)  # The contended counter gets a cache line to itself.
# At the narrower scope, Triton 3.6 exchanges words by an instruction that AMD's cards lack.
_SCOPE = tl.constexpr("sys" if is_hip() else "gpu")


@triton.jit
def take_turn(board_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's place in the starting order, and the stamp of this launch's posts."""
    ticket = tl.atomic_add(board_ptr, 1, sem="relaxed")
    place, stamp = ticket.to(tl.int32), ((ticket >> 32) + 1) << 32
    if place == tl.num_programs(0) - 1:
        tl.atomic_xchg(board_ptr, stamp, sem="relaxed")
    return place, stamp


@triton.jit
def post_total(
    board: tl.tuple,
    span: tl.tensor,
    lane: tl.tensor,
    total: tl.tensor,
    operation: Operation,
) -> None:
    """Post a span's total, and those of the windows that it closes."""
    WINDOW: tl.constexpr = board[4].shape[GROUP]
    level, spans = span * 0, board[2]
    _post(_words(board, level + span, lane, total.dtype), total, board[1])
    while (span % WINDOW == WINDOW - 1) & (spans > WINDOW):
        earlier = _earlier_in_window(board, level, span, lane, operation)
        total = combine(earlier, total, operation.operator)
        level, span, spans = level + spans, span // WINDOW, (spans + WINDOW - 1) // WINDOW
        _post(_words(board, level + span, lane, total.dtype), total, board[1])


@triton.jit
def total_before(
    board: tl.tuple,
    span: tl.tensor,
    lane: tl.tensor,
    total: tl.tensor,
    operation: Operation,
) -> tl.tensor:
    """The totals of all the spans before this one, combined with `total`."""
    WINDOW: tl.constexpr = board[4].shape[GROUP]
    level, spans = span * 0, board[2]
    while span > 0:
        earlier = _earlier_in_window(board, level, span, lane, operation)
        total = combine(earlier, total, operation.operator)
        level, span, spans = level + spans, span // WINDOW, (spans + WINDOW - 1) // WINDOW
    return total


@triton.jit
def _earlier_in_window(
    board: tl.tuple,
    level: tl.tensor,
    span: tl.tensor,
    lane: tl.tensor,
    operation: Operation,
) -> tl.tensor:
    window, nothing = board[4], tl.full((1, 1, 1), operation.identity, operation.state_dtype)
    place = span % window.shape[GROUP]
    words_ptr = _words(board, level + span - place + window, lane, nothing.dtype)
    totals = _await(words_ptr, window < place, board[1], nothing.dtype)
    totals = tl.where(window < place, totals, nothing)
    return fold(totals, GROUP, operation.operator)


@triton.jit
def _words(board: tl.tuple, post: tl.tensor, lane: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return board[0] + HEADER_WORDS + (post * board[3] + lane) * (dtype.primitive_bitwidth // 32)


@triton.jit
def _post(words_ptr: tl.tensor, total: tl.tensor, stamp: tl.tensor) -> None:
    if total.dtype == tl.int64:
        high = (total >> 32).to(tl.uint32)
        tl.atomic_xchg(words_ptr + 1, stamp | high.to(tl.int64), sem="relaxed", scope=_SCOPE)
        low = total.to(tl.uint32)
    else:
        low = total.to(tl.uint32, bitcast=True)
    tl.atomic_xchg(words_ptr, stamp | low.to(tl.int64), sem="relaxed", scope=_SCOPE)


@triton.jit
def _await(
    words_ptr: tl.tensor, wanted: tl.tensor, stamp: tl.tensor, dtype: tl.constexpr
) -> tl.tensor:
    low = tl.full(words_ptr.shape, -1, tl.int64)
    high = low
    missing = 1
    while missing != 0:
        # Removing the right stamp leaves the upper half of a word zero.
        low = tl.load(words_ptr, wanted, other=stamp, volatile=True) ^ stamp
        high = low
        if dtype == tl.int64:
            high = tl.load(words_ptr + 1, wanted, other=stamp, volatile=True) ^ stamp
        missing = tl.max((((low | high) >> 32) != 0).to(tl.int32))
    return (high << 32) | low if dtype == tl.int64 else low.to(tl.int32).to(dtype, bitcast=True)
