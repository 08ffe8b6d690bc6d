"""HeavyBall's matrix optimizers. The classes of the same names in `flatout.optim` describe each."""

import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout import optim
from flatout.compat.heavyball.base import HeavyBall
from flatout.compat.heavyball.chains import Chained
from flatout.compat.heavyball.checkpoints import with_balls
from flatout.compat.heavyball.elementwise import AdamW, fixed_laprop
from flatout.optim import rules, wrappers
from flatout.optim.executor.batch import GradOf
from flatout.optim.executor.shards import add_over_shards, local_like, sharding_of
from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.matrix.muon.rules import (
    check_orthogonal_group,
    is_matrix,
    orthogonalized,
    scion_direction,
    scion_weights,
)
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.matrix.psgd.hessian import Pairs
from flatout.optim.matrix.psgd.low_rank import LowRankStage
from flatout.optim.matrix.psgd.optimizers import (
    KRON_SETTINGS,
    LATHER_SETTINGS,
    LOW_RANK_SETTINGS,
    PRO_SETTINGS,
    PSGD,
)
from flatout.optim.matrix.psgd.rules import (
    DenseRule,
    Kronecker,
    KroneckerRotation,
    LatherRule,
    PsgdRule,
    fourth_powers,
)
from flatout.optim.matrix.soap.rules import TWO_MEANS, KLShampooRule, SoapRule
from flatout.optim.rules import Rule, Step, Value
from flatout.optim.rules.moments import first_moment
from flatout.runtime.checks import check_choice, check_number


class _StackwiseListFunction(Stage):
    """A user's clipping, which here is given one stack of same-shape tensors at a time."""

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor] | None]) -> None:
        self._function = function

    def __call__(self, stack: Stack, updates: Tensor) -> Tensor:
        results = self._function(list(updates))
        return updates if results is None else torch.stack(list(results))


class _MatrixConventions(HeavyBall):
    def check_group(self, group: dict[str, Any]) -> None:
        super().check_group(group)
        check_choice("split", group.get("split", False), (False, True))
        if group.get("split") and not group["merge_dims"]:  # HeavyBall splits only as it merges.
            group["split"] = False

    def clipping(self, choice: Any) -> Rule:
        # HeavyBall's own functions run as Flatout's, so that the global ones see the whole group.
        if getattr(choice, "__module__", None) == "heavyball.utils":
            choice = choice.__name__ if choice.__name__ in self.clippings else choice
        if not callable(choice):
            return super().clipping(choice)
        return lambda update, step: step._whole(_StackwiseListFunction(choice), update)


MATRIX = _MatrixConventions()
ITERATION: dict[str, Any] = {
    "ns_coefficients": "heavyball",
    "ns_steps": 5,
    "matrix_view": "flatten",
    "cuda_graphs": True,
}


class _Orthogonal(Chained, MatrixOptimizer, conventions=MATRIX, keywords=ITERATION):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.0025,
        betas: tuple[float, ...] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0,
        **flags: Any,
    ) -> None:
        self._build(params, flags, lr=lr, betas=betas, eps=eps, weight_decay=weight_decay)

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


class Muon(_Orthogonal, rule=_muon, keywords={"nesterov": True, "heavyball_momentum": False}):
    """Orthogonalised momentum. Vectors get the momentum itself."""


class MuonAdamW(_Orthogonal, rule=_muon_or_adam, keywords={"nesterov": True}):
    """Muon for all that has two dimensions or more, embeddings too, and AdamW for the rest."""


class MuonLaProp(_Orthogonal, rule=rules.chain(fixed_laprop, orthogonalized)):
    """LaProp's update, orthogonalised."""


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


class Scion(_Orthogonal, rule=_scion, lacks=("palm", "beta2_scale"), keywords={"scale": 1.0}):
    """Steps in the spectral or the RMS norm. The weights are kept until `initialize_weights`."""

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


# HeavyBall accepts these and never reads them.
_UNUSED = {"precond_grad_accum": False}
_UNUSED_BY_NADAM = _UNUSED | {"decoupled_weight_decay": False}


class SOAP(Chained, optim.SOAP, conventions=MATRIX, keywords=_UNUSED):
    """`flatout.optim.SOAP`, with HeavyBall's flags and conventions."""


class SOLP(SOAP, rule=SoapRule(fixed_laprop)):
    """`flatout.optim.SOLP`, with HeavyBall's flags and conventions."""


class SOAPNAdam(Chained, optim.SOAPNAdam, conventions=MATRIX, keywords=_UNUSED_BY_NADAM):
    """`flatout.optim.SOAPNAdam`, with HeavyBall's flags and conventions."""


class SOAPAdEMAMix(Chained, optim.SOAPAdEMAMix, conventions=MATRIX, keywords=_UNUSED):
    """`flatout.optim.SOAPAdEMAMix`, with HeavyBall's flags and conventions."""


class KLSOAP(SOAP, rule=SoapRule(rules.adam, kl=True)):
    """`flatout.optim.KLSOAP`, with HeavyBall's flags and conventions."""


class KLShampoo(Chained, optim.KLShampoo, conventions=MATRIX, keywords=_UNUSED):
    """`flatout.optim.KLShampoo`, with HeavyBall's flags and conventions."""


class HeavySOAP(SOAP, rule=SoapRule(rules.adam, heavy=True)):
    """`flatout.optim.HeavySOAP`, with HeavyBall's flags and conventions."""


class HeavySOLP(SOLP, rule=SoapRule(fixed_laprop, heavy=True)):
    """`flatout.optim.HeavySOLP`, with HeavyBall's flags and conventions."""


class HeavySOAPNAdam(SOAPNAdam, rule=SoapRule(rules.nadam, heavy=True)):
    """`flatout.optim.HeavySOAPNAdam`, with HeavyBall's flags and conventions."""


class HeavySOAPAdEMAMix(SOAPAdEMAMix, rule=SoapRule(rules.ademamix, TWO_MEANS, heavy=True)):
    """`flatout.optim.HeavySOAPAdEMAMix`, with HeavyBall's flags and conventions."""


class HeavyKLSOAP(KLSOAP, rule=SoapRule(rules.adam, kl=True, heavy=True)):
    """`flatout.optim.HeavyKLSOAP`, with HeavyBall's flags and conventions."""


class HeavyKLShampoo(KLShampoo, rule=KLShampooRule(heavy=True)):
    """`flatout.optim.HeavyKLShampoo`, with HeavyBall's flags and conventions."""


_UNCLIPPED = {"q_dtype": "float32"}
_CLIPPED = _UNCLIPPED | {"update_clipping": "trust_region_clip_"}


class PooledStart(MatrixOptimizer):
    def _pooled_moments(self, grad_of: GradOf, pairs: Pairs) -> dict[Tensor, Tensor]:
        """A group's Kronecker factors of one shape start at one scale, whoever owns them."""
        moments: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            if "rank" in group or all(map(self._has_preconditioner, group["params"])):
                continue
            alike = defaultdict(list)
            for param in group["params"]:
                if grad_of(param) is not None and param.numel():
                    alike[param.shape, param.device].append(param)
            for params in alike.values():
                if not all(map(self._has_preconditioner, params)):
                    sums = torch.stack([_fourth_powers(x, grad_of(x), pairs) for x in params])
                    mean = sums.mean() / params[0].numel()
                    moments |= dict.fromkeys(map(self._present_tensor, params), mean)
        return moments


class _PSGD(Chained, PooledStart, PSGD, conventions=MATRIX, lacks=("palm", "beta2_scale")):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        beta: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        **flags: Any,
    ) -> None:
        betas = betas if beta is None else (beta, *betas[1:])
        self._build(params, flags, lr=lr, betas=betas, weight_decay=weight_decay)

    def _is_hessian_step(self, step: int, interval: int) -> bool:
        """HeavyBall has this the wrong way round, so its default interval of 1 means never."""
        return not super()._is_hessian_step(step, interval)


def _fourth_powers(param: Tensor, grad: Any, pairs: Pairs) -> Tensor:
    sample = pairs[param][1] if param in pairs else local_like(param, grad).to_dense()
    total = fourth_powers(sample.detach())
    if (sharding := sharding_of(param)) is not None:
        add_over_shards(sharding, total)
    return total


class PSGDKron(_PSGD, rule=PsgdRule(Kronecker()), keywords=KRON_SETTINGS | _CLIPPED):
    """`flatout.optim.PSGDKron`, with HeavyBall's flags and conventions.

    `beta`, if given, replaces the first of `betas`. A group's parameters of one shape start at one
    scale. Hessian-vector products are taken on the steps that `hvp_interval` does not name, so the
    default of 1 takes none.
    """


class PSGDPRO(_PSGD, rule=DenseRule(), keywords=PRO_SETTINGS | _UNCLIPPED):
    """`flatout.optim.PSGDPRO`, with HeavyBall's flags and conventions."""


class QSGD(PSGDPRO, rule=DenseRule(root=True)):
    """`flatout.optim.QSGD`, with HeavyBall's flags and conventions."""


class LATHER(
    _PSGD, rule=LatherRule(KroneckerRotation()), keywords=LATHER_SETTINGS | _CLIPPED | {"eps": 1e-8}
):
    """`flatout.optim.LATHER`, with HeavyBall's flags and conventions."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        beta: float | None = None,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        **flags: Any,
    ) -> None:
        super().__init__(params, lr, beta, betas, weight_decay, eps=eps, **flags)


def _low_rank(update: Value, step: Step) -> Value:
    stage = LowRankStage(together=bool(step.option("multi_tensor")), mirrored=True)
    return PsgdRule(stage)(update, step)


class PSGDLRA(
    _PSGD,
    conventions=HeavyBall(),
    rule=_low_rank,
    keywords=LOW_RANK_SETTINGS | _CLIPPED | {"eps": 1e-8},
):
    """`flatout.optim.PSGDLRA`, with HeavyBall's flags and conventions."""

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 0.001,
        beta: float = 0.9,
        weight_decay: float = 0.0,
        **flags: Any,
    ) -> None:
        super().__init__(params, lr, beta, weight_decay=weight_decay, **flags)


class SAMWrapper(wrappers.SAMWrapper):
    """`flatout.optim.SAMWrapper` that steps with the gradient at p + ball·p²·g, not normalised."""

    def __init__(
        self,
        params: ParamsT,
        wrapped_optimizer: torch.optim.Optimizer | wrappers.Factory = AdamW,
        ball: float = 0.1,
    ) -> None:
        super().__init__(params, wrapped_optimizer, ball, adaptive=True, normalize=False)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if isinstance(state_dict, Mapping) and isinstance(state_dict.get("ball"), list):
            state_dict = {"wrapped": with_balls(state_dict.get("wrapped"), state_dict["ball"])}
        super().load_state_dict(state_dict)
