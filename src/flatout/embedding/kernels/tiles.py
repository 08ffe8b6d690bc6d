"""Launch settings, as pure functions of the shapes and the card. Timings are from an H200."""

from dataclasses import dataclass
from typing import NamedTuple

from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.tuning import Setting

CLEARED_BLOCK = 16_384
UPDATE_BLOCK = 1024

PREFIX_CHUNK = 64  # Look-ups that share a head.
HEADS_CHUNK = 64  # Heads that share a load of the middle slice.
LOOKUPS_PER_PREFIX = 4  # From here on, heads are shared. Chosen by instruction counts, not timed.
# A smaller batch is bound by the host, and would pay for 3 more launches.
FEWEST_FOR_PREFIXES = 65_536
MOST_PREFIXES = 1 << 20
TAIL_COLUMNS = 16
TAIL_WARPS = 1

_SMALLEST_DOT = 16
_LARGEST_RANK_BLOCK = 32
_WIDEST_TILE = 128
_MOST_COPIES = 16  # With all ids equal, a gradient takes 1540 µs in 1 copy, 400 in 4 and 230 in 16.
_COPIES_ELEMENTS = 1 << 20


class Products(NamedTuple):
    rows: int
    middle_rows: int  # For the middle core's gradient, which keeps its sums in registers.
    warps: int


PRODUCTS = Setting(
    "embedding.products",
    [Products(64, 32, 4), Products(64, 64, 4), Products(32, 32, 4), Products(64, 32, 8)],
)
SORT_BLOCK = Setting("embedding.sort_block", [128, 256])
CHUNKS_PER_MULTIPROCESSOR = Setting("embedding.chunks_per_multiprocessor", [16, 8, 32])


@dataclass(frozen=True)
class Side:
    """A product of three operands as seen from one end, and how a program tiles it.

    The near operand is the first and the far one the last; if `mirrored`, the other way round. A
    tile has `rows` pairs of a look-up and a near column, of which each `run` share their look-up.
    The middle slice is taken in `blocks` of `block_near` × (`block_q1` · `block_far`).
    """

    near_q: int
    near_rank: int
    q1: int
    far_rank: int
    far_q: int
    mirrored: bool
    rows: int
    run: int
    block_near: int
    block_q1: int
    block_far: int
    near_blocks: int
    far_blocks: int
    blocks: int


def side(shape: tuple[int, int, int, int, int], rows: int, *, mirrored: bool = False) -> Side:
    """`shape` is (q0, r1, q1, r2, q2)."""
    near_q, near_rank, q1, far_rank, far_q = shape[::-1] if mirrored else shape
    block_near = min(max(next_power_of_2(near_rank), _SMALLEST_DOT), _LARGEST_RANK_BLOCK)
    run = min(near_q & -near_q, 8)
    # Short runs read more of the far operand for each row, and a full tile would spill.
    narrowing = 2 if run < 4 else 1
    block_far = min(next_power_of_2(far_rank), _LARGEST_RANK_BLOCK // narrowing)
    # A far operand multiplies the registers that each middle column needs.
    widest = (
        _WIDEST_TILE if far_rank == far_q == 1 else min(_WIDEST_TILE // narrowing // block_far, 8)
    )
    block_q1 = max(min(next_power_of_2(q1), widest), _SMALLEST_DOT // block_far)
    near_blocks, far_blocks = ceil_div(near_rank, block_near), ceil_div(far_rank, block_far)
    return Side(
        *(near_q, near_rank, q1, far_rank, far_q, mirrored),
        rows=rows,
        run=run,
        block_near=block_near,
        block_q1=block_q1,
        block_far=block_far,
        near_blocks=near_blocks,
        far_blocks=far_blocks,
        blocks=near_blocks * far_blocks * ceil_div(q1, block_q1),
    )


@dataclass(frozen=True)
class Tail:
    """head[head_q, rank] · last[rank, q], padded to blocks, for `lookups` at a time."""

    head_q: int
    rank: int
    q: int
    block_head: int
    block_rank: int
    block_q: int
    lookups: int


def tail(shape: tuple[int, int, int, int, int]) -> Tail | None:
    """`None` if a head is too large for one warp, or too cheap to be worth sharing."""
    q0, r1, q1, r2, q2 = shape
    block_head, block_rank = (max(next_power_of_2(size), _SMALLEST_DOT) for size in (q0 * q1, r2))
    block_q = next_power_of_2(q2)
    if block_head * block_rank > 1024 or block_q > TAIL_COLUMNS or min(r1, r2) < _SMALLEST_DOT:
        return None
    return Tail(q0 * q1, r2, q2, block_head, block_rank, block_q, TAIL_COLUMNS // block_q)


def chunk_size(lookups: int, wanted_chunks: int) -> int:
    """Look-ups a program: few enough to fill the card, many enough to pay for the middle slice."""
    return min(max(next_power_of_2(lookups // wanted_chunks), 32), 256)


def gradient_copies(core_elements: int) -> int:
    """Over how many copies the atomic sums of an outer core are spread."""
    return min(next_power_of_2(_COPIES_ELEMENTS // core_elements + 1) // 2 or 1, _MOST_COPIES)
