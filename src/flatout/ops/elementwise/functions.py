"""The functions that the elementwise kernel applies, named as in torch.

They get fp32, int32 or int64 values. To add an op, write its function here and in `api.py`.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from flatout.runtime.kernel_helpers import INTERPRETING


@triton.jit
def copy(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def neg(x: tl.tensor) -> tl.tensor:
    return x * -1  # Triton's own minus subtracts from zero, which loses the sign of a zero.


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, x)


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    # A negative number would send its whole warp down the instruction's slow path.
    return tl.where(x < 0, float("nan"), tl.sqrt_rn(tl.where(x < 0, 1.0, x)))


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return tl.rsqrt(x) if INTERPRETING else libdevice.rsqrt(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x) if INTERPRETING else libdevice.exp(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return tl.sin(x) if INTERPRETING or _has_huge(x) else _sine(x, 0.0)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return tl.cos(x) if INTERPRETING or _has_huge(x) else _sine(x, 0.5)


@triton.jit
def _has_huge(x: tl.tensor) -> tl.tensor:
    return tl.max(tl.abs(x)) > 1e5


@triton.jit
def _sine(x: tl.tensor, PHASE: tl.constexpr) -> tl.tensor:
    """sin(x + PHASE·π) in half the instructions of libdevice's, which 16-bit data cannot afford."""
    ROUNDER: tl.constexpr = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits.
    rounded = tl.fma(x, 0.3183098861837907, PHASE) + ROUNDER
    half_turns = rounded - ROUNDER - PHASE
    # π in three parts, whose products the fused multiply-add takes exactly.
    rest = tl.fma(half_turns, -3.1415927410125732, x)
    rest = tl.fma(half_turns, 8.742277657347586e-08, rest)
    rest = tl.fma(half_turns, 3.4302490200117637e-15, rest)
    square = rest * rest
    # A least-squares fit over a quarter turn each way.
    series = (2.60332115e-06 * square - 0.000198086408) * square + 0.00833305575
    series = series * square - 0.166666593
    sine = tl.where(square == 0, x if PHASE == 0 else rest, tl.fma(series * square, rest, rest))
    sign = rounded.to(tl.int32, bitcast=True) << 31
    return (sine.to(tl.int32, bitcast=True) ^ sign).to(tl.float32, bitcast=True)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return reciprocal(1.0 + exp(neg(x)))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    if INTERPRETING:
        result = (1.0 - 2.0 / (tl.exp(2.0 * x.to(tl.float64)) + 1.0)).to(tl.float32)
        result = tl.where(tl.abs(x) < 1e-5, x, result)
    else:
        result = libdevice.tanh(x)
    return result


@triton.jit
def add(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x + y


@triton.jit
def sub(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x - y


@triton.jit
def mul(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x * y


@triton.jit
def div(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.div_rn(x, y)


@triton.jit
def maximum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, tl.PropagateNan.ALL)


@triton.jit
def minimum(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.minimum(x, y, tl.PropagateNan.ALL)


@triton.jit
def fmax(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((x > y) | (y != y), x, y) if INTERPRETING else tl.maximum(x, y)


@triton.jit
def fmin(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where((x < y) | (y != y), x, y) if INTERPRETING else tl.minimum(x, y)
