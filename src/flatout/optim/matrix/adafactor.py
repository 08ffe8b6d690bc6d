"""Adafactor, which keeps a matrix's second moment as one number for each row and each column."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim.compiler.graph import factor_of_grad
from flatout.optim.executor.stages import Outer, Stack, Stage
from flatout.optim.matrix.muon.rules import is_matrix
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.options import check_hyper
from flatout.optim.rules import Step, Value, maximum, rms, sqrt
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

_AVERAGED_AXES = {"row_var": -1, "col_var": -2}
_LEAST_TILED = 1024  # Smaller matrices, such as a convolution's, would leave a tile nearly empty.
_TILE, _WIDEST_TILE, _MOST_TURNS = 4096, 256, 8
_AVERAGED_AT_ONCE = 128
_LARGEST_UNCOPIED_STACK = 2**29  # Its tiles' sums take about a hundredth of that.


def _collapsed(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(1 if index == axis else size for index, size in enumerate(shape, -len(shape)))


@dataclass(frozen=True)
class _FactoredVariance(Stage):
    """Averages the squares along rows and columns, and returns the rank-1 estimate from the two.

    Attributes:
        is_scaled_grad: Its first input is not the update, but the update's ratio to the gradient.
    """

    is_scaled_grad: bool
    stateful = True

    def capacity(self, param: Tensor, group: dict[str, Any]) -> int:
        if self._reads_in_place(param):
            return _LARGEST_UNCOPIED_STACK // param.numel()
        return super().capacity(param, group)

    def check(self, state: Mapping[str, Any], param: Tensor, group: dict[str, Any]) -> None:
        for name, axis in _AVERAGED_AXES.items() if param.numel() else ():
            saved, shape = state.get(name), _collapsed(param.shape, axis)
            if not isinstance(saved, Tensor) or saved.shape != shape:
                raise ValueError(f"{name!r} must be a tensor of shape {shape}")

    def __call__(self, stack: Stack, x: Tensor, weight: Tensor, floor: Tensor) -> Outer:
        def per_tensor(scalars: Tensor) -> Tensor:
            return scalars.to(stack.dtype).reshape(-1, *[1] * (len(stack.shape) - 1))

        rows, columns = (
            stack.state(name, _collapsed(stack.shape[1:], axis), stack.dtype)
            for name, axis in _AVERAGED_AXES.items()
        )
        if self._reads_in_place(stack.params[0]):
            _average_by_kernels(stack, per_tensor(x), per_tensor(weight), rows, columns)
        else:
            if self.is_scaled_grad:
                x = torch.stack(list(stack.grads)).to(stack.dtype).mul_(per_tensor(x))
            for average, axis in zip((rows, columns), _AVERAGED_AXES.values(), strict=True):
                squares = torch.linalg.vector_norm(x, dim=axis, keepdim=True).square_()
                average.lerp_(squares.div_(x.shape[axis]), per_tensor(weight))
        return Outer(rows / rows.mean(-2, keepdim=True).maximum(per_tensor(floor)), columns)

    def _reads_in_place(self, param: Tensor) -> bool:
        is_large = math.prod(param.shape[-2:]) >= _LEAST_TILED
        return self.is_scaled_grad and is_large and use_kernel(param, "optim")


def _average_by_kernels(
    stack: Stack, scales: Tensor, weights: Tensor, rows: Tensor, columns: Tensor
) -> None:
    count, *leading, height, width = stack.shape
    matrices, dtype = math.prod(leading), stack.grads[0].dtype
    is_aligned = not any(grad.data_ptr() % 16 for grad in stack.grads)
    run = math.gcd(width, 16 // dtype.itemsize) if is_aligned else 1
    tile_width = min(max(next_power_of_2(width), 16), _WIDEST_TILE)
    turns = min(ceil_div(height, _TILE // tile_width), _MOST_TURNS)
    across, down = ceil_div(width, tile_width), ceil_div(height, _TILE // tile_width * turns)

    by_row = rows.new_empty(count * matrices, across, height)
    by_column = rows.new_empty(count * matrices, down, width)
    _sum_squares(dtype, run, tile_width, stack.device).run(
        (stack.grad_addresses, scales, by_row, by_column),
        *(matrices, height, width // run, turns),
        programs=count * matrices * across * down,
    )
    for parts, averages, terms in ((by_row, rows, width), (by_column, columns, height)):
        _, part_count, length = parts.shape
        _average(stack.device).run(
            (parts, averages, weights),
            *(matrices, part_count, length, terms),
            programs=count * matrices * ceil_div(length, _AVERAGED_AT_ONCE),
        )


@cached
def _sum_squares(dtype: torch.dtype, run: int, tile_width: int, device: torch.device) -> Launch:
    import triton.language as tl

    from flatout.optim.matrix.adafactor_kernels import sum_squares_kernel

    element = getattr(tl, str(dtype).removeprefix("torch."))
    return Launch(
        sum_squares_kernel, DTYPE=element, RUN=run, ROWS=_TILE // tile_width, COLUMNS=tile_width
    )


@cached
def _average(device: torch.device) -> Launch:
    from flatout.optim.matrix.adafactor_kernels import average_kernel

    return Launch(average_kernel, PARTS=16, BLOCK=_AVERAGED_AT_ONCE)


def _machine_epsilon(param: Tensor) -> float:
    return torch.finfo(param.dtype).eps


def _adafactor(update: Value, step: Step) -> Value:
    floor, least_scale = step.hyper("eps")
    if step.option("eps")[0] is None:
        floor = step.measure(_machine_epsilon)
    weight = step.count ** step.hyper("beta2_decay")
    if step.fact(is_matrix):
        ratio = factor_of_grad(update)
        stage = _FactoredVariance(is_scaled_grad=ratio is not None)
        variance = step._whole(stage, update if ratio is None else ratio, weight, floor)
    else:
        variance = step.average("variance", update * update, 1 - weight, kind="square")
    update /= sqrt(maximum(variance, floor * floor))
    update /= maximum(rms(update) / step.hyper("d"), 1)
    # The step's rate is min(lr, 1/√t), while the decay's stays lr.
    return update * (maximum(rms(step.param), least_scale) / maximum(step.lr * sqrt(step.count), 1))


class Adafactor(MatrixOptimizer, rule=_adafactor, like_torch=True):
    """Steps by g / √v, relative to the weights' size (Shazeer and Stern, arXiv 1804.04235).

        p ← p·(1 − lr·λ) − min(lr, 1/√t)·max(eps₂, rms(p))·u / max(1, rms(u)/d), with u = g / √v

    Over a tensor's last two axes, v is estimated from the moving averages of g² in each row and
    each column, which are kept in at least fp32. Arguments are `torch.optim.Adafactor`'s.

    Args:
        params: Floating-point tensors of any shape, or groups of them.
        lr: The largest relative step, which may be a tensor.
        beta2_decay: Step t enters the averages with the weight t^`beta2_decay`. At most 0.
        eps: A floor under √v, by default the machine epsilon of the parameter's dtype, and eps₂.
        d: The largest root mean square of u, at least 1.
        weight_decay: λ.
        foreach: Ignored.
        **options: The options of every Flatout optimizer, and `process_group` as in `Muon`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        beta2_decay: float = -0.8,
        eps: tuple[float | None, float] = (None, 1e-3),
        d: float = 1.0,
        weight_decay: float = 0.0,
        *,
        foreach: bool | None = None,
        **options: Any,
    ) -> None:
        own = {"beta2_decay": beta2_decay, "eps": eps, "d": d, "foreach": foreach}
        self._build(params, options, lr=lr, weight_decay=weight_decay, **own)

    def _check_group(self, group: dict[str, Any]) -> None:
        # In every other class, eps is one number.
        super()._check_group({name: x for name, x in group.items() if name != "eps"})
        eps = group["eps"]
        if not isinstance(eps, tuple | list) or len(eps) != 2:
            raise ValueError(f"eps is {eps!r}; it must be a tuple of 2 numbers")
        if eps[0] is not None:
            check_hyper("eps[0]", eps[0], at_least=0)
        check_hyper("eps[1]", eps[1], at_least=0)
        check_hyper("beta2_decay", group["beta2_decay"], at_most=0)
        check_hyper("d", group["d"], at_least=1)
