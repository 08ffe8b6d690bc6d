"""HeavyBall's PSGD family. The classes of the same names in `flatout.optim` describe each."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.compat.heavyball.base import Preset
from flatout.compat.heavyball.matrix_base import MatrixPreset
from flatout.optim.executor.members import GradOf, own_grad
from flatout.optim.executor.shards import add_over_shards, local_like, sharding_of
from flatout.optim.matrix.fitting import Fitting
from flatout.optim.matrix.low_rank_stage import LowRankStage
from flatout.optim.matrix.psgd_rules import (
    KRON_SETTINGS,
    LATHER_SETTINGS,
    LOW_RANK_SETTINGS,
    PRO_SETTINGS,
    DenseRule,
    LatherRule,
    PsgdRule,
)
from flatout.optim.matrix.psgd_stages import (
    Kronecker,
    KroneckerRotation,
    fourth_powers,
    pooled_moments,
)
from flatout.optim.rules import Rule, Step, Value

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
