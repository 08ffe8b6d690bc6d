"""The optimizers that `torch.optim` has too, with its arguments, trajectories and checkpoints.

`foreach`, `fused` and `capturable` are accepted and change nothing: every step is fused, and can be
captured. The keyword-only extras are those of `Options`.
"""

import math
from collections.abc import Mapping
from typing import Any, Unpack

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.compiler.tracing import STEP, Rule
from flatout.optim.executor.state import complete_state
from flatout.optim.optimizer import Optimizer
from flatout.optim.options import Betas, Options, check_hyper
from flatout.optim.rules.descent import decay_unless_decoupled
from flatout.runtime.checks import check_choice, check_number


def _after_decay(*parts: Rule) -> Rule:
    return rules.chain(decay_unless_decoupled, *parts)


class _Classic(Optimizer, betas=2, like_torch=True):
    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_choice("differentiable", group["differentiable"], (False,))
        for name in ("momentum_decay", "lr_decay"):
            if name in group:
                check_hyper(name, group[name], at_least=0)


class SGD(_Classic, rule=_after_decay(rules.momentum), takes_sparse=True):
    """Gradient descent with momentum: b ← μb + (1 − τ)g, and p ← p − lr·b.

    It takes sparse gradients, and visits only their rows unless momentum, decay or an option
    reaches the rest. Arguments are `torch.optim.SGD`'s, and the common ones are as in `Adam`.

    Args:
        momentum: μ. At 0 no state is kept.
        dampening: τ. The first step is not dampened.
        weight_decay: λ. λp is added to the gradient.
        nesterov: Step by g + μb. It needs momentum, and no dampening.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            capturable=capturable,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_hyper("dampening", group["dampening"])
        if group["nesterov"] and (group["momentum"] <= 0 or group["dampening"] != 0):
            raise ValueError("nesterov is True; it needs a momentum above 0 and no dampening")

    def _upgrade(self, group: dict[str, Any], entries: list[Any]) -> list[Any]:
        # torch keeps no count here: having a buffer is its sign that a step was taken.
        return [
            {STEP: int(entry.get("momentum_buffer") is not None), **entry}
            if isinstance(entry, Mapping)
            else entry
            for entry in entries
        ]


class Adam(_Classic, rule=_after_decay(rules.adam)):
    """p ← p − lr·m̂ / (√v̂ + eps), as `torch.optim.Adam` (Kingma and Ba, arXiv 1412.6980).

    m̂ and v̂ are the unbiased moving averages of g and g².

    Args:
        params: Floating-point or complex tensors of any shape, or dicts that define groups.
        lr: The learning rate: a number, or a tensor with one element.
        betas: The decay rates of the two averages, each in [0, 1).
        eps: Added to the root.
        weight_decay: λ. λp is added to the gradient.
        amsgrad: Divide by the largest v so far.
        foreach: Ignored, as are `fused` and `capturable`: every step is fused, and can be captured.
        differentiable: Must be `False`.
        decoupled_weight_decay: Decay as `AdamW` does.
        **options: Those of [`Options`][flatout.optim.options.Options].
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
            decoupled_weight_decay=decoupled_weight_decay,
        )


class AdamW(Adam, state_kind="Adam", fixed={"decoupled_weight_decay": True}):
    """p ← p(1 − lr·λ) − lr·m̂ / (√v̂ + eps) (Loshchilov and Hutter, arXiv 1711.05101).

    Arguments are `torch.optim.AdamW`'s, and as in `Adam`; λ is `weight_decay`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )

    def _upgrade(self, group: dict[str, Any], entries: list[Any]) -> list[Any]:
        group["decoupled_weight_decay"] = True  # As in torch, also after Adam's checkpoint.
        return entries


class NAdam(_Classic, rule=_after_decay(rules.nadam)):
    """Adam with Nesterov momentum, as `torch.optim.NAdam` (Dozat, 2016).

    The other arguments are as in `Adam`.

    Args:
        momentum_decay: ψ. The momentum of step t is β1·(1 − 0.96^(tψ) / 2).
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum_decay: float = 4e-3,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum_decay=momentum_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )


class RAdam(_Classic, rule=_after_decay(rules.radam), state_kind="Adam"):
    """Adam that trusts v only once its variance is small (Liu et al., arXiv 1908.03265).

    Until then it steps by m̂ alone. Arguments are `torch.optim.RAdam`'s, and as in `Adam`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        decoupled_weight_decay: bool = False,
        *,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            decoupled_weight_decay=decoupled_weight_decay,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )


class RMSprop(_Classic, rule=_after_decay(rules.rmsprop, rules.momentum)):
    """p ← p − lr·g / (√v + eps), with v ← αv + (1 − α)g², as `torch.optim.RMSprop`.

    The other arguments are as in `Adam`.

    Args:
        alpha: α, in [0, 1].
        momentum: Step by the quotient's heavy-ball momentum.
        centered: Take the square of the gradient's average from v.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        *,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            alpha=alpha,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            centered=centered,
            capturable=capturable,
            foreach=foreach,
            maximize=maximize,
            differentiable=differentiable,
            fused=fused,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_hyper("alpha", group["alpha"], at_least=0, at_most=1)


class Adagrad(_Classic, rule=_after_decay(rules.adagrad), takes_sparse=True):
    """p ← p − lr·g / (√s + eps), with s ← s + g² (Duchi, Hazan and Singer, 2011).

    It takes sparse gradients, as `SGD` does. Arguments are `torch.optim.Adagrad`'s, and the common
    ones are as in `Adam`.

    Args:
        lr_decay: Step t divides lr by 1 + (t − 1)·`lr_decay`.
        initial_accumulator_value: Where s starts.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        differentiable: bool = False,
        fused: bool | None = None,
        capturable: bool = False,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            foreach=foreach,
            differentiable=differentiable,
            fused=fused,
            capturable=capturable,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_number("initial_accumulator_value", group["initial_accumulator_value"], at_least=0)

    def _start_group(self, group: dict[str, Any]) -> None:
        # torch's Adagrad makes its state at once, and expects to find it in a checkpoint.
        super()._start_group(group)
        for param, program in zip(group["params"], self._programs(group), strict=True):
            complete_state(program, param, self.state[param])


class Adadelta(_Classic, rule=_after_decay(rules.adadelta)):
    """p ← p − lr·Δ, with Δ = g·√(u + eps) / √(v + eps) (Zeiler, arXiv 1212.5701).

    v and u are moving averages of g² and of Δ². Arguments are `torch.optim.Adadelta`'s, and the
    common ones are as in `Adam`.

    Args:
        rho: The decay rate of both averages, in [0, 1].
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            rho=rho,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_hyper("rho", group["rho"], at_least=0, at_most=1)


class Adamax(_Classic, rule=_after_decay(rules.adamax)):
    """p ← p − lr·m̂ / u, with u ← max(β2·u, |g| + eps) (Kingma and Ba, arXiv 1412.6980).

    Arguments are `torch.optim.Adamax`'s, and as in `Adam`.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2e-3,
        betas: Betas = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )


class ASGD(_Classic, rule=_after_decay(), apply=rules.averaged_descent):
    """p ← p(1 − `lambd`·η) − η·g, with a mean of the weights (Polyak and Juditsky, 1992).

    The mean is `state[param]["ax"]`. Arguments are `torch.optim.ASGD`'s, and the common ones are as
    in `Adam`.

    Args:
        lambd: After step t, η = lr / (1 + `lambd`·lr·t)^`alpha`. So a new lr acts one step late.
        alpha: The power with which η falls.
        t0: The step at which averaging starts. Until then the mean is a copy of the weights.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        lambd: float = 1e-4,
        alpha: float = 0.75,
        t0: float = 1e6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
        capturable: bool = False,
        *,
        fused: bool | None = None,
        **options: Any,
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            lambd=lambd,
            alpha=alpha,
            t0=t0,
            weight_decay=weight_decay,
            maximize=maximize,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_hyper("lambd", group["lambd"], at_least=0)
        check_hyper("alpha", group["alpha"], at_least=0)
        check_hyper("t0", group["t0"])
        check_choice("palm", group["palm"], (False,))  # It would take `alpha` for a decay rate.


class Rprop(_Classic, rule=_after_decay(rules.rprop)):
    """p ← p − s·sign(g), with a step size s for each element (Riedmiller and Braun, 1993).

    Arguments are `torch.optim.Rprop`'s, and the common ones are as in `Adam`.

    Args:
        lr: Where s starts. Later values of lr, and so schedulers, have no effect.
        etas: The factors of s when g changes its sign, in (0, 1), and when it keeps it, above 1.
        step_sizes: The least and the greatest s.
        weight_decay: λ, which torch's class lacks. λp is added to the gradient.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        etas: tuple[float, float] = (0.5, 1.2),
        step_sizes: tuple[float, float] = (1e-6, 50),
        *,
        weight_decay: float = 0,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        **options: Unpack[Options],
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            etas=etas,
            step_sizes=step_sizes,
            weight_decay=weight_decay,
            foreach=foreach,
            capturable=capturable,
            differentiable=differentiable,
            fused=fused,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for name in ("etas", "step_sizes"):
            if not isinstance(group[name], tuple | list) or len(group[name]) != 2:
                raise ValueError(f"{name} is {group[name]!r}; it must be a tuple of 2 numbers")
        check_hyper("etas[0]", group["etas"][0], above=0, below=1)
        check_hyper("etas[1]", group["etas"][1], above=1)
        least, greatest = group["step_sizes"]
        check_hyper("step_sizes[0]", least, at_least=0)
        if greatest != math.inf:
            check_hyper("step_sizes[1]", greatest, at_least=float(least))
