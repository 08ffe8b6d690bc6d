"""HeavyBall's first-order and schedule-free optimizers. `**flags` are its common flags."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.compat.heavyball.base import Preset
from flatout.optim import modern, rules
from flatout.optim.modes import ScheduleFreeModes, SwappingModes
from flatout.optim.options import Betas, check_betas, check_hyper
from flatout.optim.rules import Rule, Step, Value
from flatout.optim.rules.descent import decay_unless_decoupled

# HeavyBall does not pass its `eps` on to these rules.
FIXED_EPS = 1e-8
fixed_laprop = rules.using(rules.laprop, eps=FIXED_EPS)


class _AdamLike(Preset):
    _direction: ClassVar[Rule]
    _movement: ClassVar[Rule] = rules.descend
    _beta_count: ClassVar[int] = 2
    _ignores_update_clipping: ClassVar[bool] = False

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        warmup_steps: int = 0,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

    def _build(self, params: ParamsT, flags: dict[str, Any], **settings: Any) -> None:
        cls = type(self)
        super().__init__(params, cls._direction, flags, apply=cls._movement, **settings)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_betas(group, self._beta_count)
        if self._ignores_update_clipping:
            group["update_clipping"] = None


class AdamW(_AdamLike):
    """m̂ / max(√v̂, eps), with decoupled decay."""

    _direction = rules.adam


class LaProp(_AdamLike):
    """Momentum of the normalised gradient."""

    _direction = fixed_laprop


class SignLaProp(_AdamLike):
    """The signs of LaProp's update, at that update's norm."""

    _direction = rules.chain(fixed_laprop, rules.grafted_sign)


class OrthoLaProp(_AdamLike):
    """LaProp on the part of the gradient that is orthogonal to the parameter."""

    _direction = rules.chain(rules.orthogonal_to_param, fixed_laprop)


class LaPropOrtho(_AdamLike):
    """The part of LaProp's update that is orthogonal to the parameter."""

    _direction = rules.chain(fixed_laprop, rules.orthogonal_to_param)


class UnscaledAdamW(_AdamLike):
    """LaProp's update, scaled back to the size of the gradient."""

    _direction = rules.using(rules.unscaled_adam, eps=FIXED_EPS)


class ADOPT(_AdamLike):
    """LaProp with the v of the step before, clipped as in the paper. The first step only sets v."""

    _direction = rules.adopt


class HyperBallAdamW(_AdamLike):
    """Steps by g / √v̂, and keeps each matrix at the norm it had at first."""

    _direction = modern.HyperBallAdamW._direction
    _movement = modern.HyperBallAdamW._movement
    _ignores_update_clipping = True


class AdamC(_AdamLike):
    """AdamW whose decay is scaled by lr / `max_lr`, by default the constructor's lr."""

    _direction = modern.AdamC._direction
    _ignores_update_clipping = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        max_lr: float | None = None,
        warmup_steps: int = 0,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        check_hyper("lr", lr, at_least=0)
        own = {"max_lr": float(lr) if max_lr is None else max_lr}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class RMSprop(_AdamLike):
    """g / max(√v̂, eps). As in HeavyBall, `r` and `weight_lr_power` are unused."""

    _direction = rules.normalize_by_rms

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        own = {"r": r, "weight_lr_power": weight_lr_power}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class AdEMAMix(_AdamLike):
    """Adam plus `alpha` times a slow average."""

    _direction = rules.ademamix
    _beta_count = 3
    _lacks = ("palm", "beta2_scale")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        alpha: float = 2.0,
        beta3_warmup: int | None = None,
        alpha_warmup: int | None = None,
        warmup_steps: int = 0,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        own = {"alpha": alpha, "beta3_warmup": beta3_warmup, "alpha_warmup": alpha_warmup}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class NAdam(_AdamLike):
    """Adam with Nesterov momentum. Coupled decay is torch's: it shrinks the weights."""

    _direction = rules.chain(decay_unless_decoupled, rules.nadam)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.002,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        momentum_decay: float = 0.004,
        decoupled_weight_decay: bool = False,
        warmup_steps: int = 0,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        own = {"momentum_decay": momentum_decay, "decoupled_weight_decay": decoupled_weight_decay}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class SUDSAdamW(_AdamLike):
    """AdamW in a basis that tracks the gradients' top direction."""

    _direction = rules.using(rules.suds, eps=FIXED_EPS)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        warmup_steps: int = 0,
        *,
        precond_lr: float = 0.01,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        own = {"precond_lr": precond_lr}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class SFAdamW(ScheduleFreeModes, _AdamLike):
    """Schedule-free AdamW. Call `eval()` to get the averaged weights."""

    _direction = modern.SFAdamW._direction
    _movement = rules.schedule_free
    _ignores_update_clipping = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        own = {"r": r, "weight_lr_power": weight_lr_power, "train_mode": True}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class MSAMLaProp(SwappingModes, _AdamLike):
    """LaProp with gradients taken along its momentum. Call `eval()` to remove that offset."""

    _direction = rules.laprop
    _movement = rules.momentum_sam
    _ignores_update_clipping = True

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: Betas = (0.9, 0.99),
        eps: float = 1e-6,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        warmup_steps: int = 0,
        r: float = 0.0,
        weight_lr_power: float = 2.0,
        *,
        sam_step_size: float = 0.1,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        own = {
            "r": r,
            "weight_lr_power": weight_lr_power,
            "sam_step_size": sam_step_size,
            "train_mode": True,
        }
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


def _heavy_ball(update: Value, step: Step) -> Value:
    velocity = step.state("momentum_buffer")
    velocity.value = velocity.value * step.hyper("beta") + update
    return velocity.value


class SGD(Preset):
    """m ← βm + g, with decoupled decay."""

    _lacks = ("palm", "beta2_scale")

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        beta: float = 0.9,
        weight_decay: float = 0,
        cautious_weight_decay: bool = False,
        warmup_steps: int = 0,
        **flags: Any,
    ) -> None:
        flags |= {"cautious_weight_decay": cautious_weight_decay, "warmup_steps": warmup_steps}
        super().__init__(params, _heavy_ball, flags, lr=lr, beta=beta, weight_decay=weight_decay)

    def _check_group(self, group: dict[str, Any]) -> None:
        check_hyper("beta", group["beta"], at_least=0, below=1)
        super()._check_group(group)
