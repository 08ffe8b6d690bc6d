"""Functions for use inside kernels. Importing this module imports Triton."""

import triton
import triton.language as tl

from flatout.runtime.backend import interpreting
from flatout.runtime.faults import RECORDS

INTERPRETING = tl.constexpr(interpreting())
_RECORDS = tl.constexpr(RECORDS)


@triton.jit
def narrow(value: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`value` as `dtype`, rounded to nearest even. The interpreter's own cast to bf16 truncates."""
    if INTERPRETING and dtype == tl.bfloat16:
        wide = value.to(tl.float32)
        bits = wide.to(tl.uint32, bitcast=True)
        rounded = tl.where(wide != wide, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@triton.jit
def dot(left: tl.tensor, right: tl.tensor, accumulator: tl.tensor) -> tl.tensor:
    """`accumulator + left @ right` for 16-bit operands. The interpreter cannot multiply bf16."""
    if INTERPRETING:
        result = tl.dot(left.to(tl.float32), right.to(tl.float32), accumulator)
    else:
        result = tl.dot(left, right, accumulator)
    return result


@triton.jit
def report_bad_index(
    log_ptr: tl.tensor, site: tl.tensor, index: tl.tensor, bound: tl.tensor, is_bad: tl.tensor
) -> None:
    """Leave one bad `index` in the log of `runtime.faults`. `site` and `bound` may be scalars."""
    zero = (index * 0).to(tl.int64)
    record_ptr = log_ptr + 1 + (site + zero) % _RECORDS * 2
    tl.store(record_ptr, index + zero, mask=is_bad)
    tl.store(record_ptr + 1, bound + zero, mask=is_bad)
    tl.store(log_ptr + zero, site + zero, mask=is_bad)
