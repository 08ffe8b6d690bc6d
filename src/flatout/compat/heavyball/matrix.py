"""HeavyBall's matrix optimizers. The classes of the same names in `flatout.optim` describe each."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout import optim
from flatout.compat.heavyball.base import Preset
from flatout.compat.heavyball.elementwise import AdamW, fixed_laprop
from flatout.optim import rules, wrappers
from flatout.optim.executor.members import GradOf, own_grad
from flatout.optim.executor.shards import add_over_shards, local_like, sharding_of
from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.matrix.distributed import Owners
from flatout.optim.matrix.muon.rules import (
    check_orthogonal_group,
    is_matrix,
    orthogonalized,
    scion_direction,
    scion_weights,
)
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.matrix.psgd.low_rank import LowRankStage
from flatout.optim.matrix.psgd.optimizers import (
    KRON_SETTINGS,
    LATHER_SETTINGS,
    LOW_RANK_SETTINGS,
    PRO_SETTINGS,
    Fitting,
)
from flatout.optim.matrix.psgd.rules import (
    DenseRule,
    Kronecker,
    KroneckerRotation,
    LatherRule,
    PsgdRule,
    fourth_powers,
    pooled_moments,
)
from flatout.optim.matrix.soap.rules import SoapRule
from flatout.optim.rules import Rule, Step, Value
from flatout.optim.rules.moments import first_moment
from flatout.runtime.checks import check_number


class _StackwiseListFunction(Stage):
    """A user's clipping, which here is given one stack of same-shape tensors at a time."""

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor] | None]) -> None:
        self._function = function

    def __call__(self, stack: Stack, updates: Tensor) -> Tensor:
        results = self._function(list(updates))
        return updates if results is None else torch.stack(list(results))


class MatrixPreset(MatrixOptimizer, Preset):
    """Takes HeavyBall's common flags where a `MatrixOptimizer` takes Flatout's options."""

    def __init__(
        self, params: ParamsT, rule: rules.Rule, flags: dict[str, Any], **named: Any
    ) -> None:
        own = {name: flags.pop(name, default) for name, default in self._settings.items()}
        self._owners = Owners(flags.pop("process_group", None))
        Preset.__init__(self, params, rule, flags, **named, **own)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group.get("split") and not group["merge_dims"]:  # HeavyBall splits only as it merges.
            group["split"] = False

    def _clipping(self, choice: Any) -> rules.Rule:
        # HeavyBall's own functions run as Flatout's, so that the global ones see the whole group.
        if getattr(choice, "__module__", None) == "heavyball.utils":
            choice = choice.__name__ if choice.__name__ in self._clippings else choice
        if not callable(choice):
            return super()._clipping(choice)
        return lambda update, step: step._whole(_StackwiseListFunction(choice), update)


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


# HeavyBall accepts these and never reads them.
_UNUSED = {"precond_grad_accum": False}
_UNUSED_BY_NADAM = _UNUSED | {"decoupled_weight_decay": False}


class SOAP(optim.SOAP, MatrixPreset):
    _settings = optim.SOAP._settings | _UNUSED


class SOLP(SOAP):
    _update = SoapRule(fixed_laprop)


class SOAPNAdam(optim.SOAPNAdam, MatrixPreset):
    _settings = optim.SOAPNAdam._settings | _UNUSED_BY_NADAM


class SOAPAdEMAMix(optim.SOAPAdEMAMix, MatrixPreset):
    _settings = optim.SOAPAdEMAMix._settings | _UNUSED


class KLSOAP(SOAP):
    _update = optim.KLSOAP._update


class KLShampoo(optim.KLShampoo, MatrixPreset):
    _settings = optim.KLShampoo._settings | _UNUSED


class HeavySOAP(SOAP):
    _update = optim.HeavySOAP._update


class HeavySOLP(SOLP):
    _update = SoapRule(fixed_laprop, heavy=True)


class HeavySOAPNAdam(SOAPNAdam):
    _update = optim.HeavySOAPNAdam._update


class HeavySOAPAdEMAMix(SOAPAdEMAMix):
    _update = optim.HeavySOAPAdEMAMix._update


class HeavyKLSOAP(KLSOAP):
    _update = optim.HeavyKLSOAP._update


class HeavyKLShampoo(KLShampoo):
    _update = optim.HeavyKLShampoo._update


_UNCLIPPED = {"q_dtype": "float32"}
_CLIPPED = _UNCLIPPED | {"update_clipping": "trust_region_clip_"}


class _PSGD(Fitting, MatrixPreset):
    _lacks = ("palm", "beta2_scale")
    _update: Rule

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
        rule = type(self)._update
        super().__init__(params, rule, flags, lr=lr, betas=betas, weight_decay=weight_decay)

    def _is_hessian_step(self, step: int, interval: int) -> bool:
        """HeavyBall has this the wrong way round, so its default interval of 1 means never."""
        return not super()._is_hessian_step(step, interval)


class _Pooling(_PSGD):
    """All of a group's parameters of one shape start at one scale, whichever ranks own them."""

    def _step(self, grad_of: GradOf = own_grad) -> None:
        token = pooled_moments.set(self._pooled_moments(grad_of))
        try:
            super()._step(grad_of)
        finally:
            pooled_moments.reset(token)

    def _pooled_moments(self, grad_of: GradOf) -> dict[Tensor, Tensor]:
        moments: dict[Tensor, Tensor] = {}
        for group in self.param_groups:
            if all(map(self._has_preconditioner, group["params"])):
                continue
            alike = defaultdict(list)
            for param in group["params"]:
                if grad_of(param) is not None and param.numel():
                    alike[param.shape, param.device].append(param)
            for params in alike.values():
                if not all(map(self._has_preconditioner, params)):
                    sums = torch.stack([self._fourth_powers(x, grad_of(x)) for x in params])
                    mean = sums.mean() / params[0].numel()
                    moments |= dict.fromkeys(map(self._present_tensor, params), mean)
        return moments

    def _fourth_powers(self, param: Tensor, grad: Any) -> Tensor:
        pairs, sharding = self._pairs or {}, sharding_of(param)
        sample = pairs[param][1] if param in pairs else local_like(param, grad).to_dense()
        total = fourth_powers(sample.detach())
        if sharding is not None:
            add_over_shards(sharding, total)
        return total


class PSGDKron(_Pooling):
    _settings = KRON_SETTINGS | _CLIPPED
    _update = PsgdRule(Kronecker())


class PSGDPRO(_Pooling):
    _settings = PRO_SETTINGS | _UNCLIPPED
    _update: Rule = DenseRule()


class QSGD(PSGDPRO):
    _update = DenseRule(root=True)


class LATHER(_Pooling):
    _settings = LATHER_SETTINGS | _CLIPPED | {"eps": 1e-8}
    _update = LatherRule(KroneckerRotation())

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


class PSGDLRA(_PSGD):
    _settings = LOW_RANK_SETTINGS | _CLIPPED | {"eps": 1e-8}
    _update = staticmethod(_low_rank)
    _clipping = Preset._clipping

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
    """Steps with the gradient at p + ball·p²·g."""

    def __init__(
        self,
        params: ParamsT,
        wrapped_optimizer: torch.optim.Optimizer | wrappers.Factory = AdamW,
        ball: float = 0.1,
    ) -> None:
        super().__init__(params, wrapped_optimizer, ball, adaptive=True, normalize=False)
