"""Turns the backward pass's sums into gradients, or straight into a step, for all cores at once."""

import triton
import triton.language as tl

from flatout.embedding import rules
from flatout.embedding.kernels.grouping import FAULTY, nan_if_faulty, note_pending_fault
from flatout.runtime.kernel_helpers import narrow

NOISE_STRIDE = tl.constexpr(rules.NOISE_STRIDE)
SMALLEST_HALF = tl.constexpr(rules.SMALLEST_HALF)


@triton.jit
def update_kernel(
    plan_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    target0_ptr: tl.tensor,
    target1_ptr: tl.tensor,
    target2_ptr: tl.tensor,
    target3_ptr: tl.tensor,
    state0_ptr: tl.tensor,
    state1_ptr: tl.tensor,
    state2_ptr: tl.tensor,
    state3_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    lr: tl.tensor,
    eps: tl.tensor,
    sizes: tl.tuple,
    starts: tl.tuple,
    COPIES: tl.constexpr,
    LAST_Q: tl.constexpr,
    LAST_RANK: tl.constexpr,
    RULE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Step each target, or with no `RULE` store its gradient there. Leave the sums as zeros.

    A frozen core has no target. A faulty batch takes no step, and its gradients are NaN.
    """
    is_sound = tl.load(plan_ptr + FAULTY) == 0
    block = tl.program_id(0).to(tl.int64)
    for core in tl.static_range(len(sizes)):
        blocks = tl.cdiv(sizes[core], BLOCK)
        if (block >= 0) & (block < blocks):
            index = block * BLOCK + tl.arange(0, BLOCK)
            inside = index < sizes[core]
            gradient = tl.zeros((BLOCK,), tl.float32)
            for copy in tl.static_range(tl.constexpr(COPIES[core])):
                pointers = sums_ptr + starts[core] + copy * sizes[core] + index
                gradient += tl.load(pointers, mask=inside, other=0.0)
            tl.debug_barrier()  # The thread that clears a sum need not be the one that reads it.
            for copy in tl.static_range(tl.constexpr(COPIES[core])):
                tl.store(sums_ptr + starts[core] + copy * sizes[core] + index, 0.0, mask=inside)
            if core >= 2 and core == len(sizes) - 1:  # Its sums are [row, q, rank].
                within = (index % (LAST_RANK * LAST_Q)).to(tl.int32)
                index += within % LAST_RANK * LAST_Q + within // LAST_RANK - within
            _write(
                (target0_ptr, target1_ptr, target2_ptr, target3_ptr)[core],
                (state0_ptr, state1_ptr, state2_ptr, state3_ptr)[core],
                seed_ptr,
                index,
                inside if RULE is None else tl.where(is_sound, inside, False),
                nan_if_faulty(plan_ptr, gradient) if RULE is None else gradient,
                learning_rate(lr_ptr, lr),
                eps,
                RULE,
            )
        block -= blocks


@triton.jit
def pending_fault_kernel(header_ptr: tl.tensor, log_ptr: tl.tensor) -> None:
    """For a step whose gradients did not come from `backward_kernel`, which does the same."""
    note_pending_fault(header_ptr, log_ptr)


@triton.jit
def _write(
    target_ptr: tl.tensor,
    state_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    gradient: tl.tensor,
    lr: tl.tensor,
    eps: tl.tensor,
    RULE: tl.constexpr,
) -> None:
    if target_ptr is not None:
        result = gradient
        if RULE == "adagrad":
            squares = tl.load(state_ptr + index, mask=inside) + gradient * gradient
            tl.store(state_ptr + index, squares, mask=inside)
            result = adagrad_direction(gradient, squares, eps)
        if RULE is not None:
            result = tl.load(target_ptr + index, mask=inside).to(tl.float32) - lr * result
        store_rounded(target_ptr, index, result, inside, seed_ptr)


@triton.jit
def store_rounded(
    target_ptr: tl.tensor,
    index: tl.tensor,
    values: tl.tensor,
    inside: tl.tensor,
    seed_ptr: tl.tensor,
) -> None:
    """Round as `rules.round_stochastically` does; or with no seed, to nearest."""
    if seed_ptr is not None:
        noise = (tl.load(seed_ptr) + index.to(tl.int32) * NOISE_STRIDE) & 0xFFFF
        if target_ptr.dtype.element_ty == tl.bfloat16:
            bits = (values.to(tl.int32, bitcast=True) + noise) & -0x10000
            rounded = bits.to(tl.float32, bitcast=True)
        else:
            lift = tl.where(values < 0, -SMALLEST_HALF, SMALLEST_HALF)
            lift = tl.where(tl.abs(values) < SMALLEST_HALF, lift, 0.0)
            bits = ((values + lift).to(tl.int32, bitcast=True) + (noise >> 3)) & -0x2000
            rounded = bits.to(tl.float32, bitcast=True) - lift
        values = tl.where(values != values, values, rounded)
    tl.store(target_ptr + index, narrow(values, target_ptr.dtype.element_ty), mask=inside)


@triton.jit
def learning_rate(lr_ptr: tl.tensor, lr: tl.tensor) -> tl.tensor:
    return tl.cast(lr if lr_ptr is None else tl.load(lr_ptr), tl.float32)


@triton.jit
def adagrad_direction(gradient: tl.tensor, squares: tl.tensor, eps: tl.tensor) -> tl.tensor:
    divisor = tl.sqrt_rn(squares) + tl.cast(eps, tl.float32)
    return gradient / tl.where(divisor == 0, 1.0, divisor)
