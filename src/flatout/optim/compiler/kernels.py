"""The hand-written parts of the kernels. `source` writes the rest, which calls these.

A block is `offsets` from `start`. `inside` masks its ragged end, or is `None` for a whole block at
aligned addresses, where each thread moves `LANES` neighbours at once.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from flatout.optim.compiler import table
from flatout.optim.compiler.conversions import (
    fixed_point_factor,
    integer_part,
    narrow_in_pairs,
    saturate,
    to_fixed_point,
    widen,
)
from flatout.optim.executor import formats, noise
from flatout.runtime.kernel_helpers import INTERPRETING, narrow

LIVE_LENGTH = tl.constexpr(table.Column.LIVE_LENGTH.value)
IS_ALIGNED = tl.constexpr(table.Column.IS_ALIGNED.value)
GRAD = tl.constexpr(table.Column.GRAD.value)
NOISE_KEY = tl.constexpr(table.Column.NOISE_KEY.value)
FIRST_BLOCK = tl.constexpr(table.Column.FIRST_BLOCK.value)
STACK_OFFSET = tl.constexpr(table.Column.STACK_OFFSET.value)
LENGTH = tl.constexpr(table.Column.LENGTH.value)
ADDRESS_BITS = tl.constexpr(table.Column.ADDRESS_BITS.value)
SEED = tl.constexpr(table.Column.SEED.value)
WHOLE_LENGTH = tl.constexpr(table.Column.WHOLE_LENGTH.value)
FIRST_ELEMENT = tl.constexpr(table.Column.FIRST_ELEMENT.value)
NO_GRADIENT = tl.constexpr(table.NO_GRADIENT)
SCALE_SPAN = tl.constexpr(formats.SCALE_SPAN)
STEP_STRIDE = tl.constexpr(noise.STEP_STRIDE)
ELEMENT_STRIDE = tl.constexpr(noise.ELEMENT_STRIDE)
FIRST_MIXER, SECOND_MIXER = map(tl.constexpr, noise.MIXERS)


@triton.jit
def open_row(row: tl.tensor, grad: tl.tensor, is_live: tl.tensor, count: tl.tensor) -> None:
    """Write the words of a row that change from step to step."""
    tl.store(row + LIVE_LENGTH, tl.where(is_live, tl.load(row + LENGTH), -1))
    tl.store(row + GRAD, grad)
    tl.store(row + IS_ALIGNED, (((tl.load(row + ADDRESS_BITS) | grad) & 15) == 0).to(tl.int64))
    key = tl.load(row + SEED).to(tl.uint32) + count.to(tl.uint32) * STEP_STRIDE
    key = mix(mix(key, FIRST_MIXER), SECOND_MIXER)
    key += tl.load(row + FIRST_ELEMENT).to(tl.uint32) * ELEMENT_STRIDE
    tl.store(row + NOISE_KEY, key.to(tl.int64))


@triton.jit
def add_partial_sums(
    row: tl.tensor, partials_ptr: tl.tensor, STRIDE: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The sum of what a tensor's blocks left. Its order is fixed, so it is the same every time."""
    blocks = (tl.load(row + LIVE_LENGTH) + BLOCK - 1) // BLOCK
    first_ptr = partials_ptr + tl.load(row + FIRST_BLOCK) * STRIDE
    sums = tl.zeros((4096,), tl.float64)
    for start in range(0, blocks.to(tl.int32), 4096):
        block = start + tl.arange(0, 4096)
        sums += tl.load(first_ptr + block * STRIDE, mask=block < blocks, other=0.0).to(tl.float64)
    return tl.sum(sums)


@triton.jit
def collect_sums_kernel(
    table_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    SUMS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    tensor, position = tl.program_id(0), tl.program_id(1)
    total = add_partial_sums(table_ptr + tensor * WIDTH, partials_ptr + position, SUMS, BLOCK)
    tl.store(sums_ptr + tensor * SUMS + position, total)


@triton.jit
def mix(bits: tl.tensor, MIXER: tl.constexpr) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * MIXER
    return bits ^ (bits >> 13)


@triton.jit
def element_noise(row: tl.tensor, start: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    first = start.to(tl.uint32) * ELEMENT_STRIDE + tl.load(row + NOISE_KEY).to(tl.uint32)
    return mix(offsets.to(tl.uint32) * ELEMENT_STRIDE + first, FIRST_MIXER)


@triton.jit
def locate(
    word: tl.tensor, start: tl.tensor, DTYPE: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """A pointer to element `start` of the tensor whose address is in `word`."""
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    pointer = (tl.load(word) + start * SIZE).to(tl.pointer_type(DTYPE))
    # Promising no more than LANES gives every dtype one layout, with no shuffling between them.
    return tl.multiple_of(pointer, LANES * SIZE)


@triton.jit
def locate_in_stack(
    stack_ptr: tl.tensor, row: tl.tensor, start: tl.tensor, LANES: tl.constexpr
) -> tl.tensor:
    DTYPE: tl.constexpr = stack_ptr.dtype.element_ty
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    address = stack_ptr.to(tl.int64) + (tl.load(row + STACK_OFFSET) + start) * SIZE
    return tl.multiple_of(address.to(tl.pointer_type(DTYPE)), LANES * SIZE)


@triton.jit
def load_plain(pointer: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if inside is None:
        values = tl.load(pointer + offsets)
    else:
        values = tl.load(pointer + offsets, mask=inside, other=0)
    return widen(values)


@triton.jit
def load_outer(
    left_ptr: tl.tensor,
    right_ptr: tl.tensor,
    height: tl.tensor,
    runs: tl.tensor,
    RUN: tl.constexpr,
    row: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    """A block of a stack of outer products, whose rows are `runs` times `RUN` long."""
    RUNS: tl.constexpr = offsets.shape[0] // RUN
    first = ((tl.load(row + STACK_OFFSET) + start) // RUN).to(tl.uint32)
    run = first + tl.arange(0, RUNS).to(tl.uint32)
    line = run // runs.to(tl.uint32)
    in_right = (run - (line - line // height.to(tl.uint32)) * runs.to(tl.uint32)).to(tl.int32)
    at = in_right[:, None] * RUN + tl.arange(0, RUN)[None, :]
    if inside is None:
        right = tl.load(right_ptr + at)
    else:
        right = tl.load(right_ptr + at, mask=tl.reshape(inside, at.shape), other=0)
    left = load_plain(left_ptr, line.to(tl.int32), any_inside(inside, RUN))
    return tl.reshape(right * left[:, None], offsets.shape)


@triton.jit
def store_plain(
    pointer: tl.tensor, offsets: tl.tensor, inside: tl.tensor, values: tl.tensor, draws: tl.tensor
) -> None:
    if draws is None:
        rounded = narrow(values, pointer.dtype.element_ty)
    else:
        # A NaN with a full mantissa would carry into the sign bit, and come out as zero.
        bits = tl.minimum(values.to(tl.int32, bitcast=True), 0x7FC00000).to(tl.uint32)
        rounded = ((bits + (draws >> 16)) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    tl.store(pointer + offsets, rounded, mask=inside)


@triton.jit
def binade_bits(rounded: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    LEAST_NORMAL: tl.constexpr = (128 - DTYPE.exponent_bias) << 23
    return tl.maximum(rounded.to(tl.int32, bitcast=True) & 0x7F800000, LEAST_NORMAL)


@triton.constexpr_function
def largest_code(dtype: tl.dtype, bits: int) -> int:
    return int(dtype.get_int_max_value()) >> (8 - bits)


@triton.constexpr_function
def steps_per_binade(dtype: tl.dtype, correction: tl.dtype) -> float:
    return float(correction.get_int_max_value() << (dtype.fp_mantissa_width + 1))


@triton.jit
def load_corrected(
    pointer: tl.tensor, correction_ptr: tl.tensor, offsets: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    STEP: tl.constexpr = 1 / steps_per_binade(DTYPE, correction_ptr.dtype.element_ty)
    rounded = load_plain(pointer, offsets, inside)
    binade = binade_bits(rounded, DTYPE).to(tl.float32, bitcast=True)
    return rounded + load_plain(correction_ptr, offsets, inside) * STEP * binade


@triton.jit
def store_corrected(
    pointer: tl.tensor,
    correction_ptr: tl.tensor,
    offsets: tl.tensor,
    inside: tl.tensor,
    values: tl.tensor,
    draws: tl.tensor,
) -> None:
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    CORRECTION: tl.constexpr = correction_ptr.dtype.element_ty
    rounded = narrow_in_pairs(values, DTYPE)
    wide = widen(rounded)
    # The reciprocal of a power of two is its exponent, negated.
    per_binade = (0x7F000000 - binade_bits(wide, DTYPE)).to(tl.float32, bitcast=True)
    factor = fixed_point_factor(steps_per_binade(DTYPE, CORRECTION), CORRECTION)
    steps = to_fixed_point((values - wide) * per_binade, factor, draws, CORRECTION)
    tl.store(pointer + offsets, rounded, mask=inside)
    tl.store(correction_ptr + offsets, integer_part(steps, CORRECTION), mask=inside)


@triton.jit
def load_block_scaled(
    pointer: tl.tensor,
    scale_ptr: tl.tensor,
    BITS: tl.constexpr,
    LANES: tl.constexpr,
    offsets: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    LIMIT: tl.constexpr = largest_code(DTYPE, BITS)
    LENGTH: tl.constexpr = offsets.shape[0]
    if BITS == 8:
        codes = load_plain(pointer, offsets, inside)
    else:
        pairs = tl.load(pointer + tl.arange(0, LENGTH // 2), mask=any_inside(inside, 2))
        codes = tl.interleave(nibble(pairs, 0), nibble(pairs, 4))
    spans = tl.arange(0, LENGTH // SCALE_SPAN)
    scales = load_plain(scale_ptr, spans, any_inside(inside, SCALE_SPAN))
    return codes * tl.abs(codes) * repeat(scales * (1 / (LIMIT * LIMIT)), SCALE_SPAN)


@triton.jit
def nibble(pairs: tl.tensor, SHIFT: tl.constexpr) -> tl.tensor:
    """A 4-bit code. It is set into a float's mantissa, which is faster than a conversion."""
    SIGN: tl.constexpr = 8 if pairs.dtype.is_int_signed() else 0
    EXPONENT: tl.constexpr = (150 - SHIFT) << 23
    bits = (pairs.to(tl.int32) & (15 << SHIFT)) ^ (EXPONENT | (SIGN << SHIFT))
    return bits.to(tl.float32, bitcast=True) - ((1 << (23 - SHIFT)) + SIGN)


@triton.jit
def store_block_scaled(
    pointer: tl.tensor,
    scale_ptr: tl.tensor,
    BITS: tl.constexpr,
    LANES: tl.constexpr,
    offsets: tl.tensor,
    inside: tl.tensor,
    values: tl.tensor,
    draws: tl.tensor,
) -> None:
    DTYPE: tl.constexpr = pointer.dtype.element_ty
    LIMIT: tl.constexpr = largest_code(DTYPE, BITS)
    LENGTH: tl.constexpr = offsets.shape[0]
    values = zero_outside(values, inside)
    # Rounded up to bf16, and kept among the normal numbers so that its root has a reciprocal.
    largest = tl.max(tl.reshape(tl.abs(values), (LENGTH // SCALE_SPAN, SCALE_SPAN)), 1)
    largest = largest.to(tl.int32, bitcast=True)
    largest = (tl.minimum(tl.maximum(largest, 0x00800000), 0x7F7F0000) + 0xFFFF) & -0x10000
    per_root = repeat(tl.rsqrt(largest.to(tl.float32, bitcast=True)), SCALE_SPAN)
    limit, bits = fixed_point_factor(LIMIT, DTYPE), values.to(tl.int32, bitcast=True)
    if DTYPE.is_int_signed():
        limit = (limit.to(tl.int32, bitcast=True) | bits & -0x80000000).to(tl.float32, bitcast=True)
        steps = to_fixed_point(saturate(tl.sqrt(tl.abs(values)) * per_root), limit, draws, DTYPE)
    else:  # The rule has usually taken this root already.
        steps = to_fixed_point(saturate(tl.sqrt(values) * per_root), limit, draws, DTYPE)
        steps = tl.maximum(steps, tl.minimum(bits, 1 << 16))  # Code 1, if it is positive.
    codes = integer_part(steps, DTYPE)
    if BITS == 8:
        tl.store(pointer + offsets, codes, mask=inside)
    else:
        low, high = tl.split(tl.reshape(codes, (LENGTH // 2, 2)))
        pairs = (low & 15) | (high << 4)
        tl.store(pointer + tl.arange(0, LENGTH // 2), pairs, mask=any_inside(inside, 2))

    # All who share a scale store it. Handing it to one would take shared memory and barriers.
    SHARERS: tl.constexpr = SCALE_SPAN // LANES
    scales = repeat((largest >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), SHARERS)
    spans = tl.arange(0, LENGTH // LANES) // SHARERS
    tl.store(scale_ptr + spans, scales, mask=any_inside(inside, LANES))


@triton.jit
def repeat(values: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    LENGTH: tl.constexpr = values.shape[0]
    return tl.reshape(tl.broadcast_to(values[:, None], (LENGTH, TIMES)), (LENGTH * TIMES,))


@triton.jit
def any_inside(inside: tl.tensor, SPAN: tl.constexpr) -> tl.tensor:
    """The mask for a tensor that has one element for every `SPAN` of the block's."""
    if inside is None:
        result = tl.full((), True, tl.int1)
    else:
        result = tl.max(tl.reshape(inside.to(tl.int32), (inside.shape[0] // SPAN, SPAN)), 1) > 0
    return result


@triton.jit
def zero_outside(values: tl.tensor, inside: tl.tensor) -> tl.tensor:
    if inside is not None:
        values = tl.where(inside, values, 0.0)
    return values


@triton.jit
def divide_by_root(x: tl.tensor, root: tl.tensor) -> tl.tensor:
    """A root is never extreme enough to need the scaling that is five of `/`'s seven steps."""
    return x / root if INTERPRETING else libdevice.fast_dividef(x, root)


@triton.jit
def power(base: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.exp(tl.where(exponent == 0, 0.0, exponent * tl.log(base)))


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, tl.abs(x))).to(x.dtype)


@triton.jit
def signbit(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float32).to(tl.int32, bitcast=True) < 0


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    if INTERPRETING:  # It has no libdevice.
        wide = x.to(tl.float64)
        result = tl.where(tl.abs(wide) < 1e-8, wide, tl.log(1 + wide)).to(x.dtype)
    else:
        result = libdevice.log1p(x)
    return result


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETING:
        wide = x.to(tl.float64)
        result = tl.where(tl.abs(wide) < 1e-6, wide, 1 - 2 / (tl.exp(2 * wide) + 1)).to(x.dtype)
    else:
        result = libdevice.tanh(x)
    return result
