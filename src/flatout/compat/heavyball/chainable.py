"""HeavyBall's transforms, from which optimizers of your own are chained.

Each is a [rule](../optimizers.md#writing-a-rule), so neighbours in a chain fuse into one kernel,
and a rule of your own may stand among them. They read the group's `betas`, or `beta`, and `eps`.

| Transform | Gives |
|---|---|
| `identity` | The update, g |
| `exp_avg` | Its unbiased average |
| `nesterov_ema` | g plus its raw average |
| `heavyball_momentum` | m ← βm + g |
| `scale_by_adam`, `scale_by_laprop`, `scale_by_adopt` | Those optimizers' updates |
| `scale_by_ademamix` | AdEMAMix's, with three `betas` and `alpha` |
| `sign` | The signs, at g's norm unless `graft=False` |
| `mars`, `palm_beta2` | What the flags `mars` and `palm` do, from this place in the chain |
| `orthogonalize_update` | Muon's update. `scale_mode` is `"scale"` or `"graft"` |
| `scale_by_soap`, `scale_by_psgd` | g, preconditioned with the settings of `SOAP` and `PSGDKron` |

Keywords are given by `functools.partial`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from flatout import optim
from flatout.compat.heavyball import matrix
from flatout.compat.heavyball.chains import (
    Chained,
    Parallel,
    Transform,
    checked,
    settings_of,
    transforms_in,
)
from flatout.compat.heavyball.elementwise import FIXED_EPS, fixed_laprop
from flatout.optim import rules
from flatout.optim.executor.batch import GradOf, own_grad
from flatout.optim.matrix.muon.rules import check_orthogonal_group, is_matrix, orthogonalized
from flatout.optim.matrix.preconditioner import Group, Probability
from flatout.optim.matrix.psgd.optimizers import KRON_SETTINGS
from flatout.optim.matrix.psgd.rules import FitExtras, Kronecker, PsgdRule, fit_probability
from flatout.optim.matrix.soap.rules import RotationBack, ShampooRotation, in_eigenbasis
from flatout.optim.rules import Rule, Step, Value
from flatout.optim.rules.moments import first_moment, is_first_step
from flatout.runtime.checks import check_choice, check_number

__all__ = [
    "BaseOpt",
    "Parallel",
    "exp_avg",
    "heavyball_momentum",
    "identity",
    "mars",
    "nesterov_ema",
    "orthogonalize_update",
    "palm_beta2",
    "scale_by_adam",
    "scale_by_ademamix",
    "scale_by_adopt",
    "scale_by_laprop",
    "scale_by_psgd",
    "scale_by_soap",
    "sign",
]

_SCHEDULE = "preconditioner_update_probability"
_SOAP_SETTINGS = {
    "shampoo_beta": 0.95,
    "max_precond_dim": 2048,
    "precondition_1d": False,
    **{name: KRON_SETTINGS[name] for name in ("merge_dims", "split", "cuda_graphs")},
}
_PSGD_SETTINGS = KRON_SETTINGS | {"q_dtype": "float32"}


def _nesterov_ema(update: Value, step: Step) -> Value:
    return update + step.average("momentum", update, step.hyper("betas")[0])


def _heavy_ball(update: Value, step: Step) -> Value:
    velocity = step.state("momentum")
    velocity.value = velocity.value * step.hyper("betas")[0] + update
    return velocity.value


def _mars(update: Value, step: Step) -> Value:
    gamma, previous = step.hyper("mars_gamma"), step.state("previous_grad")
    step.grad = update + (update - previous.value) * (step.hyper("betas")[0] * gamma / (1 - gamma))
    previous.value = update
    return step.grad


def _palm_beta2(update: Value, step: Step) -> Value:
    beta1, _, *others = step.hyper("betas")
    step.override("betas", (beta1, 1 - step.count ** -step.hyper("beta2_scale"), *others))
    return update


def _ademamix(update: Value, step: Step) -> Value:
    if (count := len(step.hyper("betas"))) != 3:
        raise ValueError(f"betas has {count} numbers; scale_by_ademamix needs 3")
    return rules.ademamix(update, step)


def _sign(update: Value, step: Step, graft: bool = True) -> Value:
    return rules.grafted_sign(update, step) if graft else rules.sign(update)


def _orthogonalize(update: Value, step: Step, scale_mode: str = "scale") -> Value:
    check_choice("scale_mode", scale_mode, ("scale", "graft"))
    result = orthogonalized(update, step)
    return rules.graft(update, result) if scale_mode == "graft" and step.fact(is_matrix) else result


def _after_a_first_step(rule: Rule, update: Value, step: Step) -> Value:
    """`rule` sits out its first step, on which the transforms after it see the update as it was."""
    return rules.where(is_first_step(step), update, rule(update, step))


@dataclass(frozen=True)
class _ScheduledRotation(ShampooRotation):
    def probability(self, group: Group) -> Probability:
        return fit_probability(group)


def _soap(update: Value, step: Step) -> Value:
    back = RotationBack(_ScheduledRotation(), ("scale_by_soap_exp_avg",))
    return in_eigenbasis(rules.adam, back, step, update)


def _psgd(update: Value, step: Step, cached: bool = False) -> Value:
    """`cached` has become the group's default."""
    step.override("exp_avg_input", False)
    return PsgdRule(Kronecker())(update, step)


def _check_like(cls: type[optim.Optimizer], names: Iterable[str], group: dict[str, Any]) -> None:
    """Have `cls` check its settings, and put them in the form that its stages read."""
    twin = cls([torch.empty(0)], **{name: group[name] for name in names})
    group.update({name: twin.param_groups[0][name] for name in names})
    if group.get("hessian_approx"):
        raise ValueError("hessian_approx is True; in a chain it must be False")


identity = Transform("identity", rules.identity)
exp_avg = Transform("exp_avg", first_moment)
nesterov_ema = Transform("nesterov_ema", _nesterov_ema)
heavyball_momentum = Transform("heavyball_momentum", _heavy_ball)
scale_by_adam = Transform("scale_by_adam", rules.adam)
scale_by_laprop = Transform("scale_by_laprop", fixed_laprop)
scale_by_adopt = Transform("scale_by_adopt", partial(_after_a_first_step, rules.adopt))
scale_by_ademamix = Transform("scale_by_ademamix", _ademamix)
sign = Transform("sign", _sign)
mars = Transform("mars", _mars)
palm_beta2 = Transform("palm_beta2", _palm_beta2)
orthogonalize_update = Transform(
    "orthogonalize_update",
    _orthogonalize,
    matrix.ITERATION,
    partial(check_orthogonal_group, params=[]),
)
scale_by_soap = Transform(
    "scale_by_soap",
    partial(_after_a_first_step, _soap),
    _SOAP_SETTINGS,
    partial(_check_like, optim.SOAP, _SOAP_SETTINGS),
    preconditions=True,
)
scale_by_psgd = Transform(
    "scale_by_psgd",
    _psgd,
    _PSGD_SETTINGS,
    partial(_check_like, optim.PSGDKron, _PSGD_SETTINGS),
    preconditions=True,
)


class BaseOpt(Chained, matrix.PooledStart, conventions=matrix.MATRIX):
    """The base of an optimizer that is a chain of transforms, with HeavyBall's flags around it.

    Args:
        params: Real floating-point tensors, or groups of them.
        defaults: The groups' settings: `lr` (1), `eps` (1e-8), `weight_decay` (0), HeavyBall's
            flags, and whatever the transforms read.
        gradient_clipping: A name or a function, as for every class.
        update_clipping: The same.
        palm: Schedule β2. By default, the class's attribute of this name.
        fns: The chain. It may have one of `scale_by_soap` and `scale_by_psgd`.
        compile_step: Ignored, as is `promote`.

    Attributes:
        precond_schedule: The share of steps on which those two refresh their preconditioner, or a
            function of the step that gives it. As in HeavyBall, `None` means never.
    """

    palm: bool = False
    consume_grad: bool = True
    precond_schedule: float | Callable[[int], float] | None = None

    def __init_subclass__(cls, **declared: Any) -> None:
        super().__init_subclass__(**declared)
        cls._watched = (*cls._watched, *(_SOAP_SETTINGS | _PSGD_SETTINGS))

    def __init__(
        self,
        params: ParamsT,
        defaults: Mapping[str, Any],
        gradient_clipping: str | Callable[..., Any] | None = None,
        update_clipping: str | Callable[..., Any] | None = None,
        palm: bool | None = None,
        fns: Iterable[Rule] = (),
        compile_step: bool = False,
        promote: bool = False,
    ) -> None:
        self._fns = fns = tuple(checked(fns))
        self._check_chain(fns)
        settings: dict[str, Any] = {"lr": 1, "eps": FIXED_EPS, "consume_grad": self.consume_grad}
        settings |= {**settings_of(fns), **defaults}
        settings |= {"gradient_clipping": gradient_clipping, "update_clipping": update_clipping}
        settings["palm"] = self.palm if palm is None else palm
        options = {"process_group": settings.pop("process_group", None)}
        self._recipe = replace(self._recipe, rule=self._chained(fns))  # type: ignore[misc]
        self._build(params, options, **settings)
        del self._recipe

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"precond_schedule": self.precond_schedule}

    def _count_matrix_transforms(self, fns: Sequence[Rule]) -> int:
        return super()._count_matrix_transforms(fns) - 1  # It has no rule of its own.

    def _check_chain(self, fns: Sequence[Rule]) -> None:
        if not fns:
            raise ValueError("fns is empty; for plain descent it must be (identity,)")
        if sum(each.preconditions for each, _ in transforms_in(fns)) > 1:
            raise ValueError(f"fns is {fns}; it must have at most one preconditioner")

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        self._check_transforms(group)

    def _step(self, grad_of: GradOf = own_grad, extras: Any = None) -> None:
        used = {each.name for each, _ in transforms_in(self.fns) if each.preconditions}
        if used:
            schedule = self.precond_schedule or 0.0
            if not callable(schedule):
                check_number("precond_schedule", schedule, at_least=0, at_most=1)
            for group in self.param_groups:
                group[_SCHEDULE] = schedule
        if scale_by_psgd.name in used:
            extras = FitExtras({}, self._pooled_moments(grad_of, {}))
        super()._step(grad_of, extras)
