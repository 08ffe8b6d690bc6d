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
    squares0_ptr: tl.tensor,
    squares1_ptr: tl.tensor,
    squares2_ptr: tl.tensor,
    squares3_ptr: tl.tensor,
    mean0_ptr: tl.tensor,
    mean1_ptr: tl.tensor,
    mean2_ptr: tl.tensor,
    mean3_ptr: tl.tensor,
    totals0_ptr: tl.tensor,
    totals1_ptr: tl.tensor,
    totals2_ptr: tl.tensor,
    totals3_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    lr: tl.tensor,
    eps: tl.tensor,
    first_share: tl.tensor,
    second_share: tl.tensor,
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
                (squares0_ptr, squares1_ptr, squares2_ptr, squares3_ptr)[core],
                (mean0_ptr, mean1_ptr, mean2_ptr, mean3_ptr)[core],
                (totals0_ptr, totals1_ptr, totals2_ptr, totals3_ptr)[core],
                seed_ptr,
                index,
                inside if RULE is None else tl.where(is_sound, inside, False),
                nan_if_faulty(status_ptr, gradient) if RULE is None else gradient,
                learning_rate(lr_ptr, lr),
                (eps, first_share, second_share),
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
    squares_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    index: tl.tensor,
    inside: tl.tensor,
    gradient: tl.tensor,
    lr: tl.tensor,
    settings: tl.tuple,
    RULE: tl.constexpr,
) -> None:
    if target_ptr is not None:
        result = gradient
        if RULE == "adagrad":
            squares = tl.load(squares_ptr + index, mask=inside) + gradient * gradient
            tl.store(squares_ptr + index, squares, mask=inside)
            result = over_root(gradient, squares, settings[0])
        elif RULE == "adam":
            result = adam_direction(
                squares_ptr + index, mean_ptr + index, totals_ptr, inside, gradient, settings
            )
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
def over_root(values: tl.tensor, squares: tl.tensor, eps: tl.tensor) -> tl.tensor:
    divisor = tl.sqrt_rn(squares) + tl.cast(eps, tl.float32)
    return values / tl.where(divisor == 0, 1.0, divisor)


@triton.jit
def adam_direction(
    squares_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    inside: tl.tensor,
    gradient: tl.tensor,
    settings: tl.tuple,
) -> tl.tensor:
    """Update the averages. `advance_totals` has run. `settings` are `eps` and the two shares."""
    mean = tl.load(mean_ptr, mask=inside, other=0.0)
    squares = tl.load(squares_ptr, mask=inside, other=0.0)
    mean += tl.cast(settings[1], tl.float32) * (gradient - mean)
    squares += tl.cast(settings[2], tl.float32) * (gradient * gradient - squares)
    tl.debug_barrier()  # In a narrow tile, several threads hold each element.
    tl.store(mean_ptr, mean, mask=inside)
    tl.store(squares_ptr, squares, mask=inside)
    return over_root(mean / tl.load(totals_ptr), squares / tl.load(totals_ptr + 1), settings[0])


@triton.jit
def advance_totals_kernel(
    status_ptr: tl.tensor, totals_ptr: tl.tensor, first_share: tl.tensor, second_share: tl.tensor
) -> None:
    """Take Adam's 1 − β^t to the next step. Every program of the step reads them, so none can."""
    index = tl.arange(0, 2)
    share = tl.where(
        index == 0, tl.cast(first_share, tl.float32), tl.cast(second_share, tl.float32)
    )
    totals = tl.load(totals_ptr + index)
    tl.debug_barrier()
    if tl.load(status_ptr + FAULTY) == 0:
        tl.store(totals_ptr + index, totals + share * (1 - totals))


def advance_totals(totals: Tensor, step: rules.Step) -> None:
    _advance_totals_launch(totals.device).run((step.status, totals), *step.shares())


@cached
def _advance_totals_launch(_device: torch.device) -> Launch:
    return Launch(advance_totals_kernel, num_warps=1)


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
        rule, _, eps, status, seed, _ = step
        lr_in_memory, lr = step.rate()
        rest = _ABSENT[len(cores) :]
        if rule == "adam":
            for core, totals in zip(cores, state[2::3], strict=True):
                if core is not None:
                    advance_totals(totals, step)
            targets = (*cores, *rest, *state[1::3], *rest, *state[::3], *rest, *state[2::3], *rest)
        else:
            targets = (*cores, *rest, *state, *_ABSENT[len(state) :], *_ABSENT, *_ABSENT)
        dtypes = [t if t is None else t.dtype for t in (*cores, *state, seed, lr_in_memory)]
        launch = _update_launch(self, rule, *dtypes)
        launch.run((status, sums, *targets, seed, lr_in_memory), lr, eps, *step.shares())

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
