"""The two passes of `clip_grad_norm_`, over a table of gradients of one dtype.

The gradients are cut into blocks, which a fixed number of programs take in turn. So there are few
enough partial norms for each program of the second pass to total them, with no launch in between.
"""

import triton
import triton.language as tl

from flatout.runtime.kernel_helpers import narrow


@triton.jit
def _locate(
    addresses_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    block: tl.tensor,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A block's address, its length, and whether it is both whole and aligned."""
    entry_ptr = blocks_ptr + 3 * block.to(tl.int64)
    row, position, length = tl.load(entry_ptr), tl.load(entry_ptr + 1), tl.load(entry_ptr + 2)
    skipped = position.to(tl.int64) * (BLOCK * DTYPE.primitive_bitwidth // 8)
    address = tl.load(addresses_ptr + row) + skipped
    return address, length, (length == BLOCK) & (address % 16 == 0)


@triton.jit
def _aligned(address: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The mask keeps the compiler from sharing this pointer, and so its hint, with other blocks."""
    return tl.multiple_of((address & -16).to(tl.pointer_type(DTYPE)), 16)


@triton.jit
def _joined(total: tl.tensor, term: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    return tl.maximum(total, term, tl.PropagateNan.ALL) if LARGEST else total + term


@triton.jit
def _total(terms: tl.tensor, LARGEST: tl.constexpr) -> tl.tensor:
    if LARGEST:  # `tl.max` passes over NaN, whose bits are greater than those of any magnitude.
        total = tl.max(tl.abs(terms).to(tl.int32, bitcast=True)).to(tl.float32, bitcast=True)
    else:
        total = tl.sum(terms)
    return total


@triton.jit(do_not_specialize=["blocks", "first_partial"])
def partial_norms_kernel(
    addresses_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    blocks: tl.tensor,
    first_partial: tl.tensor,
    DTYPE: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each program's sum of squares, or with `LARGEST` its largest magnitude."""
    at = tl.arange(0, BLOCK)
    terms = tl.zeros((BLOCK,), tl.float32)
    for block in range(tl.program_id(0), blocks, tl.num_programs(0)):
        address, length, is_whole = _locate(
            addresses_ptr, blocks_ptr, tl.cast(block, tl.int32), DTYPE, BLOCK
        )
        if is_whole:
            x = tl.load(_aligned(address, DTYPE) + at).to(tl.float32)
        else:
            start_ptr = address.to(tl.pointer_type(DTYPE))
            x = tl.load(start_ptr + at, mask=at < length, other=0).to(tl.float32)
        terms = _joined(terms, tl.abs(x) if LARGEST else x * x, LARGEST)
    tl.store(partials_ptr + first_partial + tl.program_id(0), _total(terms, LARGEST))


@triton.jit(do_not_specialize=["blocks", "partials"])
def scale_kernel(
    addresses_ptr: tl.tensor,
    blocks_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    max_norm: tl.tensor,
    blocks: tl.tensor,
    partials: tl.tensor,
    DTYPE: tl.constexpr,
    LARGEST: tl.constexpr,
    BLOCK: tl.constexpr,
    PARTIALS: tl.constexpr,
) -> None:
    """Store the norm, and scale the gradients unless it is within `max_norm`."""
    each = tl.arange(0, PARTIALS)
    total = _total(tl.load(partials_ptr + each, mask=each < partials, other=0), LARGEST)
    # torch computes the factor in the norm's dtype, and rounds after each operation.
    dtype: tl.constexpr = norm_ptr.dtype.element_ty
    norm = narrow(total if LARGEST else tl.sqrt_rn(total), dtype)
    if tl.program_id(0) == 0:
        tl.store(norm_ptr, norm)
    divisor = narrow(norm.to(tl.float32) + 1e-6, dtype).to(tl.float32)
    inverse = narrow(tl.div_rn(1.0, divisor), dtype).to(tl.float32)
    factor = narrow(inverse * tl.cast(max_norm, tl.float32), dtype).to(tl.float32)

    if (factor < 1) | (factor != factor):
        at = tl.arange(0, BLOCK)
        for done in range(tl.program_id(0), blocks, tl.num_programs(0)):
            block = blocks - 1 - tl.cast(done, tl.int32)  # The last read are still in the cache.
            address, length, is_whole = _locate(addresses_ptr, blocks_ptr, block, DTYPE, BLOCK)
            if is_whole:
                whole_ptr = _aligned(address, DTYPE) + at
                tl.store(whole_ptr, narrow(tl.load(whole_ptr).to(tl.float32) * factor, DTYPE))
            else:
                start_ptr = address.to(tl.pointer_type(DTYPE))
                x = tl.load(start_ptr + at, mask=at < length).to(tl.float32)
                tl.store(start_ptr + at, narrow(x * factor, DTYPE), mask=at < length)
