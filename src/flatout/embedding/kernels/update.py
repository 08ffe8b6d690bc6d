"""Turns the backward pass's sums into gradients, or straight into a step, for all cores at once."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.embedding import rules
from flatout.embedding.kernels.sorting import FAULTY, nan_if_faulty, note_pending_fault
from flatout.embedding.kernels.tiles import UPDATE_BLOCK
from flatout.runtime.cache import cached
from flatout.runtime.faults import fault_log
from flatout.runtime.integers import ceil_div
from flatout.runtime.kernel_helpers import narrow
from flatout.runtime.launch import Launch

NOISE_STRIDE = tl.constexpr(rules.NOISE_STRIDE)
SMALLEST_HALF = tl.constexpr(rules.SMALLEST_HALF)
_ABSENT = (None,) * 4  # The kernel has places for four cores.


@triton.jit
def update_kernel(
    status_ptr: tl.tensor,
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
    is_sound = tl.load(status_ptr + FAULTY) == 0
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
                nan_if_faulty(status_ptr, gradient) if RULE is None else gradient,
                learning_rate(lr_ptr, lr),
                eps,
                RULE,
            )
        block -= blocks


@triton.jit
def pending_fault_kernel(status_ptr: tl.tensor, log_ptr: tl.tensor) -> None:
    """For a step whose gradients did not come from `backward_kernel`, which does the same."""
    note_pending_fault(status_ptr, log_ptr)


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


class UpdatePlan:
    """Launches of `update_kernel` for sums in one layout, on one device.

    Core k's are `copies[k]` runs of `sizes[k]`, from `starts[k]`. `last_row` is the rank and q of a
    last core whose sums are transposed.
    """

    def __init__(
        self,
        sizes: tuple[int, ...],
        starts: tuple[int, ...],
        copies: tuple[int, ...],
        last_row: tuple[int, int] = (1, 1),
    ) -> None:
        self.sizes, self.starts, self.copies, self.last_row = sizes, starts, copies, last_row

    def step(
        self,
        sums: Tensor,
        cores: Sequence[Tensor | None],
        state: Sequence[Tensor],
        step: rules.Step,
    ) -> None:
        """Update the cores that are not `None`."""
        rule, _, eps, status, seed = step
        lr_in_memory, lr = step.rate()
        targets = (*cores, *_ABSENT[len(cores) :], *state, *_ABSENT[len(state) :])
        dtypes = [t if t is None else t.dtype for t in (*cores, *state, seed, lr_in_memory)]
        launch = _update_launch(self, rule, *dtypes)
        launch.run((status, sums, *targets, seed, lr_in_memory), lr, eps)

    def gradients(
        self, sums: Tensor, status: Tensor, cores: Sequence[Tensor], dtype: torch.dtype
    ) -> list[Tensor]:
        """The sums, shaped as the cores."""
        gradients = [core.new_empty(core.shape, dtype=dtype) for core in cores]
        self.step(sums, gradients, (), rules.Step("", 0.0, 0.0, status, None))
        return gradients


@cached
def _update_launch(plan: UpdatePlan, rule: str, *_dtypes: torch.dtype | None) -> Launch:
    return Launch(
        update_kernel,
        (sum(ceil_div(size, UPDATE_BLOCK) for size in plan.sizes),),
        sizes=plan.sizes,
        starts=plan.starts,
        COPIES=plan.copies,
        LAST_RANK=plan.last_row[0],
        LAST_Q=plan.last_row[1],
        RULE=rule or None,
        BLOCK=UPDATE_BLOCK,
        num_warps=8,
    )


@cached
def plan_for_gradients(sizes: tuple[int, ...], _device: torch.device) -> UpdatePlan:
    """For the cores' gradients, flat and end to end."""
    return UpdatePlan(sizes, (0, *itertools.accumulate(sizes[:-1])), copies=(1,) * len(sizes))


def pending_fault(device: torch.device) -> Tensor:
    """A status that is faulty if the fault log, by then, is not empty."""
    status = torch.zeros(1, dtype=torch.int32, device=device)
    _pending_fault_launch(device).run((status, fault_log(device)))
    return status


@cached
def _pending_fault_launch(_device: torch.device) -> Launch:
    return Launch(pending_fault_kernel, num_warps=1)
