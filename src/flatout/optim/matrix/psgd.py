"""Preconditioned SGD (Li, arXiv 1512.04202 and 2402.11858), which learns its preconditioner."""

from typing import Any

from torch import Tensor
from torch.optim.optimizer import ParamsT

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
from flatout.optim.matrix.psgd_stages import Kronecker, KroneckerRotation
from flatout.optim.rules import Rule

_CLIPPED = {"update_clipping": "trust_region"}


class _PSGD(Fitting):
    _update: Rule

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        **options: Any,
    ) -> None:
        rule = type(self)._update
        super().__init__(params, rule, options, lr=lr, betas=betas, weight_decay=weight_decay)


class PSGDKron(_PSGD):
    """Momentum times Q'Q along each axis, with triangular factors Q fitted to whiten it.

    Only the first of `betas` is used. The update is clipped to a trust region unless
    `update_clipping` is given. docs/matrix-optimizers.md has all the keywords.

    Args:
        preconditioner_update_probability: The share of steps that fit, or a function of the step
            that gives it. By default 1 for a thousand steps, then falling to 0.03.
        precond_lr: The step size of a fit (0.1).
        max_size_triangular: A longer axis gets a diagonal factor (2048).
        memory_save_mode: More diagonal factors: `"one_diag"`, `"smart_one_diag"`, `"one_triu"` or
            `"all_diag"`.
        hessian_approx: Fit to Hessian-vector products, for which `step` needs a closure.
    """

    _settings = KRON_SETTINGS | _CLIPPED
    _update = PsgdRule(Kronecker())


class PSGDPRO(_PSGD):
    """PSGDKron with dense factors, whose fit needs no inverse.

    There is no trust region. The update's entries are held to 10, and its root mean square to 2.
    """

    _settings = PRO_SETTINGS
    _update: Rule = DenseRule()


class QSGD(PSGDPRO):
    """PSGDPRO that multiplies by each Q, not by Q'Q. Its limits are in units of √rms(momentum)."""

    _update = DenseRule(root=True)


class LATHER(_PSGD):
    """Adam in the eigenbases of PSGDKron's Q'Q. The first step finds them and moves nothing."""

    _settings = LATHER_SETTINGS | _CLIPPED | {"eps": 1e-8}
    _update = LatherRule(KroneckerRotation())


class PSGDLRA(_PSGD):
    """PSGD with Q = (I + U·W')·diag(d) over a whole group, seen as one vector.

    U and W have `rank` columns: by default log₂ of the number of the group's elements.
    """

    _settings = LOW_RANK_SETTINGS | _CLIPPED | {"eps": 1e-8}
    _update = PsgdRule(LowRankStage())
