"""The gradient of `cumprod` or `logcumsumexp` in one launch, for lanes that fit in a tile.

The formulas are those of `reference.py`, where each takes some twenty ops.
"""

import triton
import triton.language as tl
from torch import Tensor

from flatout.ops.layout import Dim, Layout, count, dense, dims_of, merged, needs_wide_offsets
from flatout.ops.tiles import (
    GROUP,
    LANE,
    Axis,
    arange_along,
    axis,
    inclusive_scan,
    indices_along,
    inside,
    offsets,
    rounded_to,
    triton_dtype,
    widened,
)
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.kernel_helpers import narrow
from flatout.runtime.launch import Launch

_TILE = 1024
_NOTHING = tl.constexpr(float("-inf"))


class GradientPlan:
    def __init__(self, name: str, grad: Layout, source: Layout, dim: int) -> None:
        target = dense(source.shape, source.dtype, source.device)
        dims = dims_of(source.shape, grad.strides, source.strides, target.strides)
        step = dims.pop(dim) if dims else Dim(1, (1, 1, 1))
        lanes = merged(dims)
        tile_steps = max(next_power_of_2(step.size), 32)
        tile_lanes = max(_TILE // tile_steps, 1)
        self._allocate = target.allocator()
        self._launch = Launch(
            gradient_kernel,
            (ceil_div(count(lanes), tile_lanes),),
            steps=axis([step], 3, hints=False),
            lanes=axis(lanes, 3, hints=False),
            NAME=name,
            READ_AS=triton_dtype(grad.dtype),
            STEPS=tile_steps,
            LANES=tile_lanes,
            WIDE=needs_wide_offsets([*lanes, step]),
            num_warps=4 if tile_steps <= _TILE else 8,  # With four, Triton 3.9 spills.
        )

    def __call__(self, grad: Tensor, source: Tensor) -> Tensor:
        target = self._allocate()
        self._launch.run((grad, source, target))
        return target


@triton.jit
def gradient_kernel(
    grad_ptr: tl.tensor,
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    steps: Axis,
    lanes: Axis,
    NAME: tl.constexpr,
    READ_AS: tl.constexpr,
    STEPS: tl.constexpr,
    LANES: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    step = widened(arange_along(STEPS, GROUP), WIDE)
    lane = widened(tl.program_id(0), WIDE) * LANES + arange_along(LANES, LANE)
    mask = inside(steps, step) & inside(lanes, lane)
    grad = tl.load(grad_ptr + offsets(steps, step, 0) + offsets(lanes, lane, 0), mask, 0.0)
    source = tl.load(source_ptr + offsets(steps, step, 1) + offsets(lanes, lane, 1), mask, 1.0)
    if NAME == "cumprod":
        result = _cumprod_gradient(grad.to(tl.float32), rounded_to(source, READ_AS))
    else:
        result = _logcumsumexp_gradient(grad.to(tl.float32), rounded_to(source, READ_AS))
    target_ptr += offsets(steps, step, 2) + offsets(lanes, lane, 2)
    tl.store(target_ptr, narrow(result, target_ptr.dtype.element_ty), mask)


@triton.jit
def _cumprod_gradient(grad: tl.tensor, source: tl.tensor) -> tl.tensor:
    zeros_so_far = inclusive_scan((source == 0).to(tl.int32), GROUP, "add")
    is_first_zero = (source == 0) & (zeros_so_far == 1)
    products = inclusive_scan(source, GROUP, "multiply")
    skipping = inclusive_scan(tl.where(is_first_zero, 1.0, source), GROUP, "multiply")
    terms = _scan_backwards(tl.where(grad == 0, 0.0, grad * products), "add")
    at_zero = _scan_backwards(tl.where(grad == 0, 0.0, grad * skipping), "add")
    before_zero = tl.where(terms == 0, 0.0, tl.div_rn(terms, source))
    return tl.where(zeros_so_far == 0, before_zero, tl.where(is_first_zero, at_zero, 0.0))


@triton.jit
def _logcumsumexp_gradient(grad: tl.tensor, source: tl.tensor) -> tl.tensor:
    terms = tl.log(tl.abs(grad)) - inclusive_scan(source, GROUP, "log_add_exp")
    return _share(terms, ~(grad <= 0), source) - _share(terms, grad < 0, source)


@triton.jit
def _share(terms: tl.tensor, chosen: tl.tensor, source: tl.tensor) -> tl.tensor:
    totals = _scan_backwards(tl.where(chosen, terms, _NOTHING), "log_add_exp")
    return tl.where((source == _NOTHING) | (totals == _NOTHING), 0.0, tl.exp(totals + source))


@triton.jit
def _scan_backwards(states: tl.tensor, OPERATOR: tl.constexpr) -> tl.tensor:
    mirror = states.shape[GROUP] - 1 - indices_along(states, GROUP)
    totals = inclusive_scan(tl.gather(states, mirror, GROUP), GROUP, OPERATOR)
    return tl.gather(totals, mirror, GROUP)
