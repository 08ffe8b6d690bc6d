"""Elementwise optimizers that `torch.optim` lacks.

They store their averages already corrected for bias, and eps is a floor under √v̂. Weight decay is
decoupled. The keyword-only extras are those of `Options`.
"""

from typing import Any, ClassVar, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.compiler.tracing import Rule
from flatout.optim.modes import ScheduleFreeModes, SwappingModes
from flatout.optim.optimizer import Optimizer
from flatout.optim.options import Betas, Options, check_betas, check_hyper, check_options

_NON_NEGATIVE = ("alpha", "precond_lr", "sam_step_size", "weight_lr_power")
_WARMUPS = ("alpha_warmup", "beta3_warmup")


def check_family_settings(group: dict[str, Any]) -> None:
    """Check whichever of these optimizers' own hyperparameters the group has."""
    for name in (*_NON_NEGATIVE, *_WARMUPS):
        if name in group and not (name in _WARMUPS and group[name] is None):
            check_hyper(name, group[name], at_least=0)
    if "r" in group:
        check_hyper("r", group["r"])
    if "max_lr" in group:
        check_hyper("max_lr", group["max_lr"], above=0)


class _Modern(Optimizer):
    _direction: ClassVar[Rule]
    _movement: ClassVar[Rule] = rules.descend
    _beta_count: ClassVar[int] = 2

    def _build(self, params: ParamsT, options: Options, **settings: Any) -> None:
        check_options(options)
        rule, apply = type(self)._direction, type(self)._movement
        super().__init__(params, rule, apply=apply, debiased=True, **settings, **options)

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
        check_betas(group, self._beta_count)
        check_family_settings(group)


class LaProp(_Modern):
    """Momentum of the normalised gradient, g / √v̂ (arXiv 2002.04839)."""

    _direction = rules.laprop


class SignLaProp(_Modern):
    """The signs of LaProp's update, at that update's norm."""

    _direction = rules.chain(rules.laprop, rules.grafted_sign)


class OrthoLaProp(_Modern):
    """LaProp on the part of the gradient that is orthogonal to the parameter (arXiv 2501.04697)."""

    _direction = rules.chain(rules.orthogonal_to_param, rules.laprop)


class LaPropOrtho(_Modern):
    """The part of LaProp's update that is orthogonal to the parameter."""

    _direction = rules.chain(rules.laprop, rules.orthogonal_to_param)


class UnscaledAdamW(_Modern):
    """LaProp's update, scaled back by √v̂ to the size of the gradient."""

    _direction = rules.unscaled_adam


class ADOPT(_Modern):
    """LaProp with the v of the step before, clipped (arXiv 2411.02853). Step 1 only sets v."""

    _direction = rules.adopt


def _has_rows_and_columns(param: Tensor) -> bool:
    return param.ndim >= 2


class HyperBallAdamW(_Modern):
    """Steps by g / √v̂, and keeps each matrix at the norm it had at first.

    For matrices `lr` is the step's length relative to that norm. Vectors, and matrices that start
    at zero, take the plain step. There is no momentum.
    """

    _direction = rules.chain(
        rules.normalize_by_rms, rules.route((_has_rows_and_columns, rules.coupled_weight_decay))
    )
    _movement = rules.route((_has_rows_and_columns, rules.hyperball), default=rules.descend)


class Lion(_Modern):
    """The sign of a blend of momentum and gradient (arXiv 2302.06675)."""

    _direction = rules.lion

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


class AdEMAMix(_Modern):
    """Adam plus `alpha` times a slow average, with β3 (arXiv 2409.03137).

    `alpha_warmup` and `beta3_warmup` are the numbers of steps over which those two grow.
    """

    _direction = rules.ademamix
    _beta_count = 3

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


class AdamC(_Modern):
    """AdamW whose decay is scaled by lr / `max_lr` (arXiv 2506.02285).

    By default `max_lr` is each group's first lr.
    """

    _direction = rules.chain(rules.adam, rules.corrected_weight_decay)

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


class SUDSAdamW(_Modern):
    """AdamW in a basis that tracks the gradients' top direction, at the rate `precond_lr`.

    The first step only sets that direction.
    """

    _direction = rules.suds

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


class SFAdamW(ScheduleFreeModes, _Modern):
    """Schedule-free AdamW (arXiv 2405.15682). Call `eval()` to get the averaged weights.

    Step t enters the average with the weight lr^`weight_lr_power` · t^`r`.
    """

    _direction = rules.chain(rules.normalize_by_rms, rules.coupled_weight_decay)
    _movement = rules.schedule_free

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


class MSAMLaProp(SwappingModes, _Modern):
    """LaProp with gradients taken `sam_step_size` along its momentum (arXiv 2401.12033).

    Call `eval()` to get the weights without that offset.
    """

    _direction = rules.laprop
    _movement = rules.momentum_sam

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
