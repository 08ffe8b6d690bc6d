"""A stable radix sort of ids, a byte at a time. Importing this imports Triton.

torch's sort takes the host a dozen launches, and looks at bytes that no id uses. Each pass here
counts the digits in each block, sums the counts, and moves every key to its place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div
from flatout.runtime.launch import Launch

_BLOCK = tl.constexpr(512)
_DIGITS = tl.constexpr(256)
_SUMMED_DIGITS = tl.constexpr(4)


class Keys(NamedTuple):
    """How ids become keys. An id outside [0, `size`), or equal to `skipped`, becomes `size`."""

    size: int
    wraps: bool = False  # Whether negative ids count from the end.
    skipped: int = -1
    asserts: bool = False  # Whether an id outside stops the device, as in torch.


def sort(ids: Tensor, keys: Keys) -> tuple[Tensor, Tensor]:
    """The keys of a vector of ids in order, and the place that each came from. Both are int32."""
    count, blocks = len(ids), ceil_div(len(ids), _BLOCK.value)
    make_keys, count_digits, sum_counts, move = _launches(
        ids.dtype, ids.device, keys.wraps, keys.asserts
    )
    current = ids.new_empty(count, dtype=torch.int32)
    counts, totals = current.new_empty(_DIGITS.value, blocks), current.new_empty(_DIGITS.value)
    numbers = (count, ids.stride(0), keys.size, keys.skipped)
    make_keys.run((ids, current), *numbers, programs=blocks)
    order = None
    for shift in range(0, keys.size.bit_length(), 8):
        moved, moved_order = current.new_empty(count), current.new_empty(count)
        count_digits.run((current, counts), count, shift, programs=blocks)
        sum_counts.run((counts, totals), blocks)
        tensors = (current, order, counts, totals, moved, moved_order)
        move[order is None].run(tensors, count, shift, programs=blocks)
        current, order = moved, moved_order
    assert order is not None
    return current, order


@cached
def _launches(
    _dtype: torch.dtype, _device: torch.device, wraps: bool, asserts: bool
) -> tuple[Launch, Launch, Launch, list[Launch]]:
    # Without `debug` Triton drops assertions, and with it adds its own.
    options = {"debug": asserts, "sanitize_overflow": False}
    return (
        Launch(keys_kernel, WRAPS=wraps, ASSERTS=asserts, **options),
        Launch(count_digits_kernel),
        Launch(sum_counts_kernel, (_DIGITS.value // _SUMMED_DIGITS.value,)),
        [Launch(move_kernel) for _ in range(2)],  # With an order, and without.
    )


@triton.jit(do_not_specialize=["count", "stride", "size", "skipped"])
def keys_kernel(
    ids_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    count: tl.int32,
    stride: tl.int64,
    size: tl.int32,
    skipped: tl.int64,
    WRAPS: tl.constexpr,
    ASSERTS: tl.constexpr,
) -> None:
    place = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    ids = tl.load(ids_ptr + place.to(tl.int64) * stride, place < count, 0).to(tl.int64)
    if WRAPS:
        ids = tl.where(ids < 0, ids + size, ids)
    if ASSERTS:
        tl.device_assert((ids >= 0) & (ids < size), "index out of bounds")
    keys = tl.where((ids < 0) | (ids >= size) | (ids == skipped), size, ids)
    tl.store(keys_ptr + place, keys.to(tl.int32), place < count)


@triton.jit(do_not_specialize=["count", "shift"])
def count_digits_kernel(
    keys_ptr: tl.tensor, counts_ptr: tl.tensor, count: tl.int32, shift: tl.int32
) -> None:
    """`counts_ptr` is [digits, blocks]."""
    place = tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK)
    counts = tl.histogram(_digits(keys_ptr, place, count, shift), _DIGITS)
    tl.store(counts_ptr + tl.arange(0, _DIGITS) * tl.num_programs(0) + tl.program_id(0), counts)


@triton.jit(do_not_specialize=["blocks"])
def sum_counts_kernel(counts_ptr: tl.tensor, totals_ptr: tl.tensor, blocks: tl.int32) -> None:
    """Each count of a digit becomes the sum of those up to its block."""
    digit = tl.program_id(0) * _SUMMED_DIGITS + tl.arange(0, _SUMMED_DIGITS)[:, None]
    totals = tl.zeros(digit.shape, tl.int32)
    for start in range(0, blocks, 512):
        block = start + tl.arange(0, 512)[None, :]
        pointers = counts_ptr + digit * blocks + block
        counts = tl.load(pointers, block < blocks, 0)
        tl.store(pointers, totals + tl.cumsum(counts, 1), block < blocks)
        totals += tl.sum(counts, 1, keep_dims=True)
    tl.store(totals_ptr + digit, totals)


@triton.jit(do_not_specialize=["count", "shift"])
def move_kernel(
    keys_ptr: tl.tensor,
    order_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    moved_ptr: tl.tensor,
    moved_order_ptr: tl.tensor,
    count: tl.int32,
    shift: tl.int32,
) -> None:
    """A key goes after all lower digits, and after its own in earlier blocks and in this one."""
    block, within = tl.program_id(0), tl.arange(0, _BLOCK)
    digit = tl.arange(0, _DIGITS)
    counts_ptr += digit * tl.num_programs(0) + block
    # Triton 3.9's interpreter takes no scalar for a block's mask.
    earlier = tl.load(counts_ptr - 1, tl.full(digit.shape, block, tl.int32) > 0, 0)
    elsewhere = tl.load(totals_ptr + digit) - (tl.load(counts_ptr) - earlier)
    ahead = tl.cumsum(elsewhere, 0) - elsewhere + earlier  # Of other blocks' keys.

    first = block * _BLOCK
    marks = tl.sort(_digits(keys_ptr, first + within, count, shift) * _BLOCK + within)
    place, to = first + marks % _BLOCK, within + tl.gather(ahead, marks // _BLOCK, 0)
    mask = place < count
    tl.store(moved_ptr + to, tl.load(keys_ptr + place, mask), mask)
    tl.store(
        moved_order_ptr + to, place if order_ptr is None else tl.load(order_ptr + place, mask), mask
    )


@triton.jit
def _digits(keys_ptr: tl.tensor, place: tl.tensor, count: tl.tensor, shift: tl.tensor) -> tl.tensor:
    """Past the end they are the highest, which moves no key that exists."""
    return tl.load(keys_ptr + place, place < count, -1) >> shift & (_DIGITS - 1)
