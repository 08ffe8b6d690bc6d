"""HeavyBall's Muon family and Scion."""

import functools
from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.compat.heavyball.elementwise import fixed_laprop
from flatout.compat.heavyball.matrix_base import MatrixPreset
from flatout.optim import rules
from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.matrix.orthogonal_rules import (
    check_orthogonal_group,
    is_matrix,
    orthogonalized,
    scion_direction,
    scion_weights,
)
from flatout.optim.rules import Step, Value
from flatout.optim.rules.moments import first_moment
from flatout.runtime.checks import check_number

_ITERATION: dict[str, Any] = {
    "ns_coefficients": "heavyball",
    "ns_steps": 5,
    "matrix_view": "flatten",
    "cuda_graphs": True,
}


class _Orthogonal(MatrixPreset):
    _settings = _ITERATION
    _update: rules.Rule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, ...] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **flags: Any,
    ) -> None:
        rule = type(self)._update
        super().__init__(
            params, rule, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay
        )

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        check_orthogonal_group(group, group["params"])


def _muon(update: Value, step: Step) -> Value:
    beta, nesterov = step.hyper("betas")[0], step.option("nesterov")
    if step.option("heavyball_momentum"):
        velocity = step.state("momentum")
        velocity.value = velocity.value * beta + update
        mixed = update + velocity.value * beta if nesterov else velocity.value
    elif nesterov:
        mixed = update + step.average("momentum", update, beta)
    else:
        mixed = first_moment(update, step)
    return orthogonalized(mixed, step)


def _muon_or_adam(update: Value, step: Step) -> Value:
    return (_muon if step.fact(is_matrix) else rules.adam)(update, step)


class Muon(_Orthogonal):
    """Orthogonalised momentum. Vectors get the momentum itself."""

    _settings = _ITERATION | {"nesterov": True, "heavyball_momentum": False}
    _update = staticmethod(_muon)


class MuonAdamW(_Orthogonal):
    """Muon for all that has two dimensions or more, embeddings too, and AdamW for the rest."""

    _settings = _ITERATION | {"nesterov": True}
    _update = staticmethod(_muon_or_adam)


class MuonLaProp(_Orthogonal):
    """LaProp's update, orthogonalised."""

    _update = staticmethod(rules.chain(fixed_laprop, orthogonalized))


class _UnitColumns(Stage):
    def __call__(self, stack: Stack, x: Tensor) -> Tensor:
        return x.div_(x.square().mean(1, keepdim=True).sqrt_().clamp_min_(1e-8))


def _has_many_axes(param: Tensor) -> bool:
    return param.ndim > 4


def _scion(update: Value, step: Step) -> Value:
    momentum = first_moment(update, step)
    if step.fact(_has_many_axes):
        return step._whole(_UnitColumns(), momentum) * step.hyper("scale")
    return scion_direction(momentum, step)


class Scion(_Orthogonal):
    """Steps in the spectral or the RMS norm. The weights are kept until `initialize_weights`."""

    _settings = _ITERATION | {"scale": 1.0}
    _lacks = ("palm", "beta2_scale")
    _update = staticmethod(_scion)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_number("scale", group["scale"], above=0)

    def initialize_weights(self) -> None:
        """Overwrite the weights as HeavyBall's first step does: orthogonal matrices, zero vectors.

        Frozen parameters are kept.
        """
        self._overwrite(
            {
                param: functools.partial(scion_weights, param, group, index)
                for group in self.param_groups
                for index, param in enumerate(group["params"])
                if param.requires_grad
            }
        )
