"""Elementwise optimizers that `torch.optim` lacks.

They store their averages already corrected for bias, and eps is a floor under √v̂. Weight decay is
decoupled. The keyword-only extras are those of `Options`.
"""

from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.modes import ScheduleFreeModes, SwappingModes
from flatout.optim.optimizer import Optimizer
from flatout.optim.options import Betas, Options, check_hyper

_NON_NEGATIVE = ("alpha", "precond_lr", "sam_step_size", "weight_lr_power")
_WARMUPS = ("alpha_warmup", "beta3_warmup")


def _has_rows_and_columns(param: Tensor) -> bool:
    return param.ndim >= 2


adam_c = rules.chain(rules.adam, rules.corrected_weight_decay)
schedule_free_direction = rules.chain(rules.normalize_by_rms, rules.coupled_weight_decay)
hyperball_direction = rules.chain(
    rules.normalize_by_rms, rules.route((_has_rows_and_columns, rules.coupled_weight_decay))
)
hyperball_descent = rules.route((_has_rows_and_columns, rules.hyperball), default=rules.descend)


def check_family_settings(group: dict[str, Any]) -> None:
    """Check whichever of these optimizers' own hyperparameters the group has."""
    for name in (*_NON_NEGATIVE, *_WARMUPS):
        if name in group and not (name in _WARMUPS and group[name] is None):
            check_hyper(name, group[name], at_least=0)
    if "r" in group:
        check_hyper("r", group["r"])
    if "max_lr" in group:
        check_hyper("max_lr", group["max_lr"], above=0)


class _Modern(Optimizer, betas=2, fixed={"debiased": True}):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_family_settings(group)


class LaProp(_Modern, rule=rules.laprop):
    """Momentum of the normalised gradient, g / √v̂ (arXiv 2002.04839)."""


class SignLaProp(_Modern, rule=rules.chain(rules.laprop, rules.grafted_sign)):
    """The signs of LaProp's update, at that update's norm."""


class OrthoLaProp(_Modern, rule=rules.chain(rules.orthogonal_to_param, rules.laprop)):
    """LaProp on the part of the gradient that is orthogonal to the parameter (arXiv 2501.04697)."""


class LaPropOrtho(_Modern, rule=rules.chain(rules.laprop, rules.orthogonal_to_param)):
    """The part of LaProp's update that is orthogonal to the parameter."""


class UnscaledAdamW(_Modern, rule=rules.unscaled_adam):
    """LaProp's update, scaled back by √v̂ to the size of the gradient."""


class ADOPT(_Modern, rule=rules.adopt):
    """LaProp with the v of the step before, clipped (arXiv 2411.02853). Step 1 only sets v."""


class HyperBallAdamW(_Modern, rule=hyperball_direction, apply=hyperball_descent):
    """Steps by g / √v̂, and keeps each matrix at the norm it had at first.

    For matrices `lr` is the step's length relative to that norm. Vectors, and matrices that start
    at zero, take the plain step. There is no momentum.
    """


class Lion(_Modern, rule=rules.lion):
    """The sign of a blend of momentum and gradient (arXiv 2302.06675)."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-4,
        betas: Betas = (0.9, 0.99),
        weight_decay: float = 0,
        **options: Unpack[Options],
    ) -> None:
        self._build(params, options, lr=lr, betas=betas, weight_decay=weight_decay)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group["palm"]:
            raise ValueError("palm is True; it needs an optimizer with a second moving average")


class AdEMAMix(_Modern, rule=rules.ademamix, betas=3):
    """Adam plus `alpha` times a slow average, with β3 (arXiv 2409.03137).

    `alpha_warmup` and `beta3_warmup` are the numbers of steps over which those two grow.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        **options: Unpack[Options],
    ) -> None:
        own = {"alpha": alpha, "beta3_warmup": beta3_warmup, "alpha_warmup": alpha_warmup}
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class AdamC(_Modern, rule=adam_c):
    """AdamW whose decay is scaled by lr / `max_lr` (arXiv 2506.02285).

    By default `max_lr` is each group's first lr.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        max_lr: float | None = None,
        **options: Unpack[Options],
    ) -> None:
        own = {"max_lr": max_lr}
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)

    def _check_group(self, group: dict[str, Any]) -> None:
        if group["max_lr"] is None:
            check_hyper("lr", group["lr"], above=0)
            group["max_lr"] = float(group["lr"])
        super()._check_group(group)


class SUDSAdamW(_Modern, rule=rules.suds):
    """AdamW in a basis that tracks the gradients' top direction, at the rate `precond_lr`.

    The first step only sets that direction.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        *,
        precond_lr: float = 0.01,
        **options: Unpack[Options],
    ) -> None:
        own = {"precond_lr": precond_lr}
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class SFAdamW(ScheduleFreeModes, _Modern, rule=schedule_free_direction, apply=rules.schedule_free):
    """Schedule-free AdamW (arXiv 2405.15682). Call `eval()` to get the averaged weights.

    Step t enters the average with the weight lr^`weight_lr_power` · t^`r`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **options: Unpack[Options],
    ) -> None:
        own = {"r": r, "weight_lr_power": weight_lr_power, "train_mode": True}
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class MSAMLaProp(SwappingModes, _Modern, rule=rules.laprop, apply=rules.momentum_sam):
    """LaProp with gradients taken `sam_step_size` along its momentum (arXiv 2401.12033).

    Call `eval()` to get the weights without that offset.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0,
        *,
        sam_step_size: float = 0.1,
        **options: Unpack[Options],
    ) -> None:
        own = {"sam_step_size": sam_step_size, "train_mode": True}
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)
