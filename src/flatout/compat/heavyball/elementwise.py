"""HeavyBall's first-order and schedule-free optimizers.

Arguments and defaults are HeavyBall's, and `**flags` are its common flags. The classes of the same
names in `flatout.optim` give the maths, and docs/migration.md how these depart from them.
"""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.compat.heavyball.base import HeavyBall
from flatout.compat.heavyball.chains import Chained
from flatout.optim import modern, rules
from flatout.optim.modern import ScheduleFreeModes, SwappingModes
from flatout.optim.options import Betas, check_hyper
from flatout.optim.rules import Step, Value
from flatout.optim.rules.descent import decay_unless_decoupled

# HeavyBall does not pass its `eps` on to these rules.
FIXED_EPS = 1e-8
fixed_laprop = rules.using(rules.laprop, eps=FIXED_EPS)


class _Unclipped(HeavyBall):
    """HeavyBall ignores `update_clipping` in the classes that have these conventions."""

    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        group["update_clipping"] = None


_UNCLIPPED = _Unclipped()


class _AdamLike(Chained, conventions=HeavyBall(), betas=2):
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


class AdamW(_AdamLike, rule=rules.adam):
    """m̂ / max(√v̂, eps), with decoupled decay."""


class LaProp(_AdamLike, rule=fixed_laprop):
    """Momentum of the normalised gradient."""


class SignLaProp(_AdamLike, rule=rules.chain(fixed_laprop, rules.grafted_sign)):
    """The signs of LaProp's update, at that update's norm."""


class OrthoLaProp(_AdamLike, rule=rules.chain(rules.orthogonal_to_param, fixed_laprop)):
    """LaProp on the part of the gradient that is orthogonal to the parameter."""


class LaPropOrtho(_AdamLike, rule=rules.chain(fixed_laprop, rules.orthogonal_to_param)):
    """The part of LaProp's update that is orthogonal to the parameter."""


class UnscaledAdamW(_AdamLike, rule=rules.using(rules.unscaled_adam, eps=FIXED_EPS)):
    """LaProp's update, scaled back to the size of the gradient."""


class ADOPT(_AdamLike, rule=rules.adopt):
    """LaProp with the v of the step before, clipped as in the paper. The first step only sets v."""


class HyperBallAdamW(
    _AdamLike,
    rule=modern.hyperball_direction,
    apply=modern.hyperball_descent,
    conventions=_UNCLIPPED,
):
    """Steps by g / √v̂, and keeps each matrix at the norm it had at first."""


class AdamC(_AdamLike, rule=modern.adam_c, conventions=_UNCLIPPED):
    """AdamW whose decay is scaled by lr / `max_lr`, by default the constructor's lr."""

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


class RMSprop(_AdamLike, rule=rules.normalize_by_rms):
    """g / max(√v̂, eps). As in HeavyBall, `r` and `weight_lr_power` are unused."""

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


class AdEMAMix(_AdamLike, rule=rules.ademamix, betas=3, lacks=("palm", "beta2_scale")):
    """Adam plus `alpha` times a slow average."""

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


class NAdam(_AdamLike, rule=rules.chain(decay_unless_decoupled, rules.nadam)):
    """Adam with Nesterov momentum. Coupled decay is torch's: it shrinks the weights."""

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


class SUDSAdamW(_AdamLike, rule=rules.using(rules.suds, eps=FIXED_EPS)):
    """AdamW in a basis that tracks the gradients' top direction."""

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


class SFAdamW(
    ScheduleFreeModes,
    _AdamLike,
    rule=modern.schedule_free_direction,
    apply=rules.schedule_free,
    conventions=_UNCLIPPED,
    fixed={"train_mode": True},
):
    """Schedule-free AdamW. Call `eval()` to get the averaged weights."""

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


class MSAMLaProp(
    SwappingModes,
    _AdamLike,
    rule=rules.laprop,
    apply=rules.momentum_sam,
    conventions=_UNCLIPPED,
    fixed={"train_mode": True},
):
    """LaProp with gradients taken along its momentum. Call `eval()` to remove that offset."""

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
        own = {"r": r, "weight_lr_power": weight_lr_power, "sam_step_size": sam_step_size}
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


def _heavy_ball(update: Value, step: Step) -> Value:
    velocity = step.state("momentum_buffer")
    velocity.value = velocity.value * step.hyper("beta") + update
    return velocity.value


class SGD(Chained, rule=_heavy_ball, conventions=HeavyBall(), lacks=("palm", "beta2_scale")):
    """m ← βm + g, with decoupled decay."""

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
        self._build(params, flags, lr=lr, beta=beta, weight_decay=weight_decay)

    def _check_group(self, group: dict[str, Any]) -> None:
        check_hyper("beta", group["beta"], at_least=0, below=1)
        super()._check_group(group)
