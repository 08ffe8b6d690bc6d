"""Adafactor, which keeps a matrix's second moment as one number for each row and each column."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.matrix.muon.rules import is_matrix
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.options import check_hyper
from flatout.optim.rules import Step, Value, maximum, rms, sqrt

_AVERAGED_AXES = {"row_var": -1, "col_var": -2}


def _collapsed(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(1 if index == axis else size for index, size in enumerate(shape, -len(shape)))


@dataclass(frozen=True)
class _FactoredVariance(Stage):
    """Averages the squares along rows and columns, and returns the rank-1 estimate from the two."""

    stateful = True

    def check(self, state: Mapping[str, Any], param: Tensor, group: dict[str, Any]) -> None:
        for name, axis in _AVERAGED_AXES.items() if param.numel() else ():
            saved, shape = state.get(name), _collapsed(param.shape, axis)
            if not isinstance(saved, Tensor) or saved.shape != shape:
                raise ValueError(f"{name!r} must be a tensor of shape {shape}")

    def __call__(self, stack: Stack, x: Tensor, weight: Tensor, floor: Tensor) -> Tensor:
        weight, floor = (each.to(x).reshape(-1, *[1] * (x.ndim - 1)) for each in (weight, floor))
        averages = []
        for name, axis in _AVERAGED_AXES.items():
            squares = torch.linalg.vector_norm(x, dim=axis, keepdim=True).square_()
            average = stack.state(name, squares.shape[1:], stack.dtype)
            averages.append(average.lerp_(squares.div_(x.shape[axis]), weight))
        rows, columns = averages
        return torch.mul(rows / rows.mean(-2, keepdim=True).maximum(floor), columns, out=x)


def _machine_epsilon(param: Tensor) -> float:
    return torch.finfo(param.dtype).eps


def _adafactor(update: Value, step: Step) -> Value:
    floor, least_scale = step.hyper("eps")
    if step.option("eps")[0] is None:
        floor = step.measure(_machine_epsilon)
    weight = step.count ** step.hyper("beta2_decay")
    if step.fact(is_matrix):
        variance = step._whole(_FactoredVariance(), update, weight, floor)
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
