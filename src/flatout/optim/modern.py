"""Elementwise optimizers that `torch.optim` lacks.

They store their averages already corrected for bias, and eps is a floor under √v̂. Weight decay is
decoupled. The keyword-only extras are those of `Options`.
"""

from typing import Any, Self, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.executor.formats import PARAM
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
    """Steps by the moving average of g / max(√v̂, eps) (Ziyin, Wang and Ueda, arXiv 2002.04839).

    v̂ is the unbiased moving average of g².

    Args:
        params: Floating-point or complex tensors of any shape, or dicts that define groups.
        lr: The learning rate: a number, or a tensor with one element.
        betas: The decay rates of the step's average and of v, each in [0, 1).
        eps: A floor under the root.
        weight_decay: λ. It is decoupled: each step multiplies p by 1 − lr·λ.
        **options: Those of [`Options`][flatout.optim.options.Options].
    """


class SignLaProp(_Modern, rule=rules.chain(rules.laprop, rules.grafted_sign)):
    """The signs of LaProp's update, at that update's norm.

    Arguments are as in `LaProp`.
    """


class OrthoLaProp(_Modern, rule=rules.chain(rules.orthogonal_to_param, rules.laprop)):
    """LaProp on the part of the gradient that is orthogonal to the parameter (arXiv 2501.04697).

    Arguments are as in `LaProp`.
    """


class LaPropOrtho(_Modern, rule=rules.chain(rules.laprop, rules.orthogonal_to_param)):
    """The part of LaProp's update that is orthogonal to the parameter, at the update's norm.

    Arguments are as in `LaProp`.
    """


class UnscaledAdamW(_Modern, rule=rules.unscaled_adam):
    """LaProp's update, scaled back by √v̂ to the size of the gradient.

    Arguments are as in `LaProp`.
    """


class ADOPT(_Modern, rule=rules.adopt):
    """LaProp with the v of the step before (Taniguchi et al., arXiv 2411.02853).

    The first step only sets v, and the t-th after it clips g / √v̂ to ±t^¼. Arguments are as in
    `LaProp`.
    """


class HyperBallAdamW(_Modern, rule=hyperball_direction, apply=hyperball_descent):
    """Steps by g / √v̂, and keeps each matrix at the norm it had at first.

    For matrices `lr` is the step's length relative to that norm. Vectors, and matrices that start
    at zero, take the plain step. There is no momentum. Arguments are as in `LaProp`.
    """


class Lion(_Modern, rule=rules.lion):
    """Steps by sign(β1·m + (1 − β1)·g), with m ← β2·m + (1 − β2)·g (Chen et al., arXiv 2302.06675).

    Arguments are as in `LaProp`. It keeps no second moment, so `palm` is refused.
    """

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
    """Steps by (m̂ + α·s) / √v̂, where s is a slow average of g (arXiv 2409.03137).

    Unlike the paper, it clips s / √v̂ to ±3, which would explode once gradients stop. The other
    arguments are as in `LaProp`.

    Args:
        betas: The decay rates of m, v and s.
        alpha: α.
        beta3_warmup: The number of steps over which the half-life of s grows from that of m.
        alpha_warmup: The number of steps over which α grows from 0.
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
    """AdamW whose decay is scaled by lr / `max_lr` (Defazio, arXiv 2506.02285).

    The other arguments are as in `LaProp`.

    Args:
        max_lr: The schedule's peak. By default, each group's first `lr`.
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
    """AdamW in a basis whose first axis tracks the gradients' top direction, by Oja's rule.

    The first step only sets that direction. The other arguments are as in `LaProp`.

    Args:
        precond_lr: The rate at which the direction moves.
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


class TwoModes(Optimizer):
    """Trains at one point and is evaluated at another, with z as the second.

    Switching to the mode that it is in does nothing, and checkpoints keep the mode.
    """

    def train(self, mode: bool = True) -> Self:
        """Put the parameters where gradients are to be taken. It starts in this mode."""
        for group in self.param_groups:
            if group["train_mode"] != bool(mode):
                self._refuse_inside_ema("the mode was switched", "the trained weights are hidden")
                self._catch_up(self._params_with_ecc())
                self._make_z_relative()
                for param in group["params"]:
                    if "z" in self.state.get(param, ()):
                        self._switch(param, group, training=bool(mode))
                group["train_mode"] = bool(mode)
        return self

    def eval(self) -> Self:
        """Put the parameters where the model is to be evaluated or exported.

        `step()` raises until `train()` is called. With 16-bit weights, each switch rounds once.
        Weights that are loaded or edited, in either mode, are those that training goes on from.
        """
        return self.train(False)

    def _check_ready(self) -> None:
        super()._check_ready()
        if not all(group["train_mode"] for group in self.param_groups):
            raise RuntimeError("step() was called in eval mode; call the optimizer's train() first")

    def _switch(self, param: Tensor, group: dict[str, Any], *, training: bool) -> None:
        raise NotImplementedError

    def _shift(self, param: Tensor, share: float, *, z_stays: bool) -> None:
        """Move `param` by a share of the way to z. If z does not stay, it takes the old place."""
        weights, offset = self._read(param, PARAM), self._read(param, "z")
        self._write(param, PARAM, weights.add(offset, alpha=share))
        back = weights - self._read(param, PARAM)  # As it was rounded.
        self._write(param, "z", back + offset if z_stays else back)


class ScheduleFreeModes(TwoModes):
    def _switch(self, param: Tensor, group: dict[str, Any], *, training: bool) -> None:
        # The last step's β places the parameter, and a scheduler has since set the next step's.
        beta = float(self.state[param].get("interpolation", 0)) or float(group["betas"][0])
        if beta:  # At zero the parameter is z itself, and holds no average.
            self._shift(param, 1 - beta if training else 1 - 1 / beta, z_stays=True)


class SwappingModes(TwoModes):
    def _switch(self, param: Tensor, group: dict[str, Any], *, training: bool) -> None:
        self._shift(param, 1, z_stays=False)


class SFAdamW(
    ScheduleFreeModes,
    _Modern,
    rule=schedule_free_direction,
    apply=rules.schedule_free,
    fixed={"train_mode": True},
):
    """Schedule-free AdamW (Defazio et al., arXiv 2405.15682). `eval()` gives the averaged weights.

    z descends by g / √v̂, x is its running average, and gradients are taken at (1 − β1)·z + β1·x.
    Weight decay is added to the update. The other arguments are as in `LaProp`.

    Args:
        r: Step t enters the average with the weight lr^`weight_lr_power` · t^`r`.
        weight_lr_power: See `r`.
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
        own = {"r": r, "weight_lr_power": weight_lr_power}
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)


class MSAMLaProp(
    SwappingModes, _Modern, rule=rules.laprop, apply=rules.momentum_sam, fixed={"train_mode": True}
):
    """LaProp with gradients taken a little along its momentum (arXiv 2401.12033).

    `eval()` gives the weights without that offset. The other arguments are as in `LaProp`.

    Args:
        sam_step_size: The offset's norm, for each tensor.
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
        own = {"sam_step_size": sam_step_size}
        self._build(params, options, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay, **own)
