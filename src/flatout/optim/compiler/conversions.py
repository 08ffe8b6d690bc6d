"""Conversions between fp32 and what is stored.

With compressed state, a pass has few bytes to move and many instructions to issue. Triton converts
one element at a time, so on NVIDIA's cards these work on whole registers, in PTX.
"""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from flatout.runtime.kernel_helpers import INTERPRETING, narrow

_WIDEN_BF16 = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;")
_NARROW_BF16 = tl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")


@triton.constexpr_function
def _has_ptx() -> bool:
    return not INTERPRETING.value and cuda_capability_geq(8, 0)


@triton.constexpr_function
def _gather_third_bytes(flip: int) -> str:
    return f"""{{ .reg .b32 a, b; prmt.b32 a, $1, $2, 0x62; prmt.b32 b, $3, $4, 0x62;
    prmt.b32 a, a, b, 0x5410; xor.b32 $0, a, {flip * 0x01010101}; }}"""


@triton.jit
def widen(stored: tl.tensor) -> tl.tensor:
    if _has_ptx() and stored.dtype == tl.bfloat16:
        result = tl.inline_asm_elementwise(_WIDEN_BF16, "=f,=f,r", [stored], tl.float32, True, 2)
    else:
        result = stored.to(tl.float32)
    return result


@triton.jit
def narrow_in_pairs(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if _has_ptx() and tl.bfloat16 == DTYPE:
        result = tl.inline_asm_elementwise(_NARROW_BF16, "=r,f,f", [values], tl.bfloat16, True, 2)
    else:
        result = narrow(values, DTYPE)
    return result


@triton.jit
def saturate(x: tl.tensor) -> tl.tensor:
    """`x` within 0 and 1, and 0 for a NaN. NVIDIA's multiplication does that for nothing."""
    if _has_ptx():
        result = tl.inline_asm_elementwise("cvt.sat.f32.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    else:
        result = tl.where(x > 0, tl.minimum(x, 1.0), 0.0)
    return result


# Below 2^-125, a float's bits count up in even steps. So there, one multiply-add scales a value,
# adds its rounding noise, and leaves a 24-bit fixed-point number whose top bytes are the integer.


@triton.jit
def fixed_point_factor(FACTOR: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.full((), FACTOR * 2.0 ** (24 - DTYPE.primitive_bitwidth - 149), tl.float32)


@triton.jit
def to_fixed_point(
    x: tl.tensor, factor: tl.tensor, draws: tl.tensor, DTYPE: tl.constexpr
) -> tl.tensor:
    """`x` times a `fixed_point_factor`, plus what rounds it. A signed zero is mid-range."""
    FRACTION_BITS: tl.constexpr = 24 - DTYPE.primitive_bitwidth
    ZERO: tl.constexpr = 1 << 23 if DTYPE.is_int_signed() else 0
    if draws is None:
        addend = tl.full((), ZERO + (1 << (FRACTION_BITS - 1)), tl.uint32)
    else:
        addend = ZERO + (draws >> (32 - FRACTION_BITS))
    return (x * factor + addend.to(tl.float32, bitcast=True)).to(tl.int32, bitcast=True)


@triton.jit
def integer_part(fixed: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    ZERO: tl.constexpr = 1 << (BITS - 1) if DTYPE.is_int_signed() else 0
    if _has_ptx() and BITS == 8:
        result = tl.inline_asm_elementwise(
            _gather_third_bytes(ZERO), "=r,r,r,r,r", [fixed], tl.int8, True, 4
        )
    else:
        result = (fixed >> (24 - BITS)) - ZERO
    return result.to(DTYPE)
