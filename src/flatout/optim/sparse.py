"""Adam for sparse gradients, which leaves alone all that a gradient does not name."""

from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor.batch import GradOf, own_grad
from flatout.optim.executor.formats import CODE_BITS
from flatout.optim.executor.step import REACH_ALL_ROWS
from flatout.optim.optimizer import Optimizer
from flatout.optim.options import Betas, check_hyper
from flatout.optim.rules import Step, Value, sqrt
from flatout.optim.rules.moments import first_moment


def _sparse_adam(update: Value, step: Step) -> Value:
    """Unlike in `Adam`, eps is added before v is corrected for its bias."""
    beta, mean = step.hyper("betas")[1], first_moment(update, step)
    square = step.average("exp_avg_sq", update * update, beta, kind="square")
    return mean * sqrt(1 - beta**step.count) / (sqrt(square) + step.hyper("eps"))


class SparseAdam(Optimizer, rule=_sparse_adam, betas=2, takes_sparse=True, like_torch=True):
    """Adam on only the weights and moments that a sparse gradient names.

    Arguments are `torch.optim.SparseAdam`'s, and as in `Adam`. A dense gradient raises `TypeError`.
    Of the options, it refuses `mars`, `caution`, `palm`, `ema_decay`, `offload_state`, the two
    clippings and 8-bit or 4-bit state, and it has no weight decay.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        maximize: bool = False,
        **options: Any,
    ) -> None:
        self._build(params, options, lr=lr, betas=betas, eps=eps, maximize=maximize)

    def state_dict(self) -> dict[str, Any]:
        """As `Optimizer.state_dict`. Counts are integers, with which torch computes in float64."""
        saved = super().state_dict()
        for entry in saved["state"].values():
            if STEP in entry:
                entry[STEP] = int(entry[STEP])
        return saved

    def step_in_backward(self) -> NoReturn:
        """Raises: a step inside backward visits every row."""
        raise RuntimeError("step_in_backward() cannot be used with SparseAdam")

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_hyper("eps", group["eps"], above=0)
        _check_options(group)
        for param in group["params"]:
            if not param.ndim or param.is_complex() or param.layout is not torch.strided:
                raise ValueError(
                    f"a parameter has shape {tuple(param.shape)}, {param.dtype} and "
                    f"{param.layout}; it must be real and dense, and have an axis"
                )

    def _step(self, grad_of: GradOf = own_grad, extras: Any = None) -> None:
        for group in self.param_groups:
            _check_options(group)  # They may have been edited.
            for grad in map(grad_of, group["params"]):
                if grad is not None and not grad.is_sparse:
                    raise TypeError(
                        f"a gradient has layout {grad.layout}; it must be torch.sparse_coo "
                        "(Adam takes dense ones)"
                    )
        super()._step(grad_of, extras)


def _check_options(group: dict[str, Any]) -> None:
    """With most of these the executor would step every row, which is another algorithm."""
    for name in (*REACH_ALL_ROWS, "palm", "offload_state"):
        if isinstance(group.get(name), Tensor) or group.get(name):
            raise ValueError(f"{name} is {group[name]!r}; SparseAdam needs it to be off")
    if (dtype := group["state_dtype"]) in CODE_BITS:
        raise ValueError(f"state_dtype is {dtype}; SparseAdam needs a floating-point dtype")
