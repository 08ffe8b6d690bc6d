"""`reference.safe_step` as kernels, which the device can skip without asking the host.

Matrices are pairs of fp16 halves, padded to whole tiles, as in `Operands`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.integers import next_power_of_2
from flatout.sparse_coding.reference import BOUND_MARGIN, BOUND_ROUNDS
from flatout.sparse_coding.solvers.arithmetic import DICTIONARY_GAIN, floor_power_of_2, halves
from flatout.sparse_coding.solvers.operands import SMALLEST_SIDE, Operands, shared_launch

# Each square is scaled so that its norm is at most this, which fp16 holds.
LARGEST_NORM = tl.constexpr(2.0**15)
_BLOCK = tl.constexpr(256)
_SQUARINGS = 2 * BOUND_ROUNDS


def safe_step(operands: Operands, needed: Tensor | None) -> Tensor:
    """If the flag `needed` is off, the kernels return at once, and the result is junk."""
    dictionary, largest = operands.dictionary, operands.largest
    _, features, atoms = dictionary.shape
    side, depth = sorted((features, atoms))
    strides = (atoms, 1) if features <= atoms else (1, atoms)
    tiles = (side // SMALLEST_SIDE) ** 2
    powers = dictionary.new_empty(2, 2, side, side).unbind()
    squares = largest.new_empty(_SQUARINGS + 1, tiles)
    multiply = shared_launch(gram_kernel, TILE=SMALLEST_SIDE, DEPTH=64, num_stages=2)
    most = LARGEST_NORM.value
    gain = most / (2 * DICTIONARY_GAIN.value) ** 2 / next_power_of_2(depth)
    multiply(dictionary, powers[0], squares, needed, 0, gain, side, depth, *strides, grid=(tiles,))
    for count in range(1, _SQUARINGS + 1):
        source, target = powers[1 - count % 2], powers[count % 2]
        multiply(source, target, squares, needed, count, most, side, side, side, 1, grid=(tiles,))
    step = torch.empty_like(largest)
    finish = shared_launch(step_size_kernel, SQUARINGS=_SQUARINGS, num_warps=1)
    finish(step, largest, squares, tiles, gain / BOUND_MARGIN)
    return step


@triton.jit
def _total(parts_ptr: tl.tensor, count: tl.tensor) -> tl.tensor:
    total = tl.full((_BLOCK,), 0, tl.float32)
    for start in range(0, count, _BLOCK):
        part = start + tl.arange(0, _BLOCK)
        total += tl.load(parts_ptr + part, part < count, 0)
    return tl.sum(total)


@triton.jit(do_not_specialize=["squarings"])
def gram_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    needed_ptr: tl.tensor,
    squarings: tl.tensor,
    gain: tl.tensor,
    side: tl.tensor,
    depth: tl.tensor,
    row_stride: tl.tensor,
    depth_stride: tl.tensor,
    TILE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`target = gain · source @ source.T`, and each tile's sum of squares in a row of `squares`.

    After the first product, `gain` is divided by the source's squared norm, from the row before.
    """
    if needed_ptr is not None and tl.load(needed_ptr) == 0:
        return
    tile, tiles = tl.program_id(0), tl.num_programs(0)
    row = (tile // (side // TILE)).to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column = (tile % (side // TILE)).to(tl.int64) * TILE + tl.arange(0, TILE)[None, :]
    inner = tl.arange(0, DEPTH)
    left_ptr = source_ptr + row * row_stride + inner[None, :] * depth_stride
    right_ptr = source_ptr + column * row_stride + inner[:, None] * depth_stride
    plane = tl.cast(side, tl.int64) * depth

    total = tl.full((TILE, TILE), 0, tl.float32)
    for _ in range(0, depth, DEPTH):
        left, right = tl.load(left_ptr), tl.load(right_ptr)
        small = tl.dot(tl.load(left_ptr + plane), right, tl.dot(left, tl.load(right_ptr + plane)))
        # Scaled and summed outside the tensor cores, whose truncation would bias a long sum.
        total += gain * tl.dot(left, right, small)
        left_ptr += DEPTH * depth_stride
        right_ptr += DEPTH * depth_stride
    squares_ptr += squarings * tiles
    if squarings > 0:
        total *= 1 / _total(squares_ptr - tiles, tiles)
    tl.store(squares_ptr + tile, tl.sum(total * total))
    high, low = halves(total)
    tl.store(target_ptr + row * side + column, high)
    tl.store(target_ptr + (side + row) * side + column, low)


@triton.jit
def step_size_kernel(
    step_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    squares_ptr: tl.tensor,
    tiles: tl.tensor,
    factor: tl.tensor,
    SQUARINGS: tl.constexpr,
) -> None:
    """Take a root of the last square's norm for each squaring, and undo the scaling."""
    bound = tl.sqrt_rn(_total(squares_ptr + SQUARINGS * tiles, tiles))
    for undone in range(1, SQUARINGS + 1):
        squares = _total(squares_ptr + (SQUARINGS - undone) * tiles, tiles)
        bound = tl.sqrt_rn(bound * squares * (1 / LARGEST_NORM))
    largest = tl.load(largest_ptr)
    scale = DICTIONARY_GAIN / floor_power_of_2(largest)
    tl.store(step_ptr, tl.where(largest == 0, 1.0, factor / bound * scale * scale))
