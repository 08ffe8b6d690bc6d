"""Loads and stores that say along which axis of a tile the threads lie. This imports Triton.

Triton lays threads along the axes in which it can see contiguous runs, and then along the others:
from the first axis on in 3.6, and from the last since 3.7. That order decides whether strided
accesses coalesce, and which values share a thread. So a tile goes to memory with its axes permuted
to give the order that is wanted, `FASTEST` and then the rest from the first on. A permutation moves
no data, and unlike a hint it claims nothing about the addresses.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_hip

IS_TRITON_3_6 = triton.__version__.startswith("3.6.")
_CAN_PERMUTE_POINTERS = not is_hip()  # AMD's compiler cannot, so there tiles go as they are.


@triton.jit
def load(
    pointers: tl.tensor,
    mask: tl.tensor,
    FASTEST: tl.constexpr,
    OTHER: tl.constexpr = None,
    EVICTION: tl.constexpr = None,
) -> tl.tensor:
    """`tl.load`. The mask has as many axes as the pointers."""
    pointers, mask = arranged(pointers, FASTEST), arranged(mask, FASTEST)
    values = tl.load(pointers, mask, OTHER, eviction_policy=EVICTION)
    BACK: tl.constexpr = tl.constexpr(_inverse_permutation(len(values.shape), FASTEST))
    return tl.permute(values, BACK.value)


@triton.jit
def store(
    pointers: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    FASTEST: tl.constexpr,
    EVICTION: tl.constexpr = None,
) -> None:
    pointers, mask = arranged(pointers, FASTEST), arranged(mask, FASTEST)
    tl.store(pointers, arranged(values, FASTEST), mask, eviction_policy=EVICTION)


@triton.jit
def arranged(tile: tl.tensor, FASTEST: tl.constexpr) -> tl.tensor:
    """An operand of a memory access, with its axes permuted."""
    ORDER: tl.constexpr = tl.constexpr(_permutation(len(tile.shape), FASTEST))
    return tl.permute(tile, ORDER.value)


@triton.constexpr_function
def _permutation(rank: int, fastest: int) -> tuple[int, ...]:
    if not _CAN_PERMUTE_POINTERS:
        return tuple(range(rank))
    order = (fastest, *(axis for axis in range(rank) if axis != fastest))
    return order if IS_TRITON_3_6 else order[::-1]


@triton.constexpr_function
def _inverse_permutation(rank: int, fastest: int) -> tuple[int, ...]:
    return tuple(map(list(_permutation(rank, fastest)).index, range(rank)))
