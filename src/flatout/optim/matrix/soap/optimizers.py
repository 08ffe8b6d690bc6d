"""The classes of the SOAP family, and the checks on their settings."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.matrix.soap.rules import TWO_MEANS, KLShampooRule, SoapRule
from flatout.optim.modern import hyperball_descent
from flatout.runtime.checks import check_integer, check_number

_SETTINGS: dict[str, Any] = {
    "precondition_frequency": 2,
    "max_precond_dim": 2048,
    "merge_dims": True,
    "precondition_1d": False,
    "split": False,
    "use_precond_schedule": False,
    "precond_scheduler": (1 / 3, 9),
    "cuda_graphs": True,
}


class SOAP(MatrixOptimizer, rule=SoapRule(rules.adam), keywords=_SETTINGS, betas=2):
    """Adam in the eigenbases of the gradients' Gram matrices (arXiv 2409.11321).

    For a matrix, with U and V the eigenvectors of moving averages of g·g' and g'·g:

        p ← p·(1 − lr·weight_decay) − lr·U·adam(U'·g·V)·V'

    A tensor has such a basis for each axis. The first step finds the bases and moves nothing. A
    refresh is one step of power iteration, after which the momentum is rotated into the new bases.
    Gram matrices and bases are fp32, or float64 for such parameters.

    Args:
        params: Floating-point tensors of any shape, or groups of them.
        lr: The learning rate, which may be a tensor.
        betas: Those of the inner optimizer. The default is (0.9, 0.95), unless a variant says.
        shampoo_beta: The decay of the Gram matrices' averages.
        eps: The inner optimizer's, above 0.
        weight_decay: Decoupled from the gradient.
        **options: The keywords below, and the options of every Flatout optimizer.

    Keyword Args:
        precondition_frequency (float): The bases are refreshed once in this many steps (2).
        use_precond_schedule (bool): Instead, a share 1 / (1 + log₁₀(tᵃ)ᵇ) of the steps near step t
            refresh (false).
        precond_scheduler (tuple): That schedule's a and b (1/3, 9).
        max_precond_dim (int): A longer axis is not rotated (2048).
        merge_dims (bool): Keep the first axis, and join the others from the back within that limit,
            so that (128, 64, 3, 3) becomes (128, 576) (true).
        split (bool): Cut longer axes into blocks that have their own bases (false).
        precondition_1d (bool): Rotate vectors too (false).
        cuda_graphs (bool): As in `Muon` (true).
        process_group (ProcessGroup | None): As in `Muon`.
        overlap_exchange (bool): As in `Muon`.
    """

    _default_betas: ClassVar[tuple[float, ...]] = (0.9, 0.95)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 3e-3,
        betas: tuple[float, ...] | None = None,
        shampoo_beta: float = 0.95,
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        **options: Any,
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=self._default_betas if betas is None else betas,
            shampoo_beta=shampoo_beta,
            eps=eps,
            weight_decay=weight_decay,
        )

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        check_number("shampoo_beta", group["shampoo_beta"], at_least=0, below=1)
        check_number("precondition_frequency", group["precondition_frequency"], at_least=1)
        check_integer("max_precond_dim", group["max_precond_dim"], at_least=1)
        scheduler = group["precond_scheduler"]
        if not isinstance(scheduler, tuple | list) or len(scheduler) != 2:
            raise ValueError(f"precond_scheduler is {scheduler!r}; it must be two numbers")
        for number in scheduler:
            check_number("precond_scheduler", number, at_least=0)
        for name in ("momentum_decay", "alpha", "alpha_warmup", "beta3_warmup"):
            if group.get(name) is not None:
                check_number(name, group[name], at_least=0)
        if "init_factor" in group:
            check_number("init_factor", group["init_factor"], above=0)
            check_number("dampening", group["dampening"], at_least=0)


class SOLP(SOAP, rule=SoapRule(rules.laprop)):
    """`SOAP` with LaProp (arXiv 2002.04839) inside."""


class SOAPNAdam(SOAP, rule=SoapRule(rules.nadam), keywords={"momentum_decay": 0.004}):
    """`SOAP` with NAdam inside. `betas` default to (0.9, 0.999), and weight decay is decoupled.

    Keyword Args:
        momentum_decay (float): As in `NAdam` (0.004).
    """

    _default_betas = (0.9, 0.999)


class SOAPAdEMAMix(
    SOAP,
    rule=SoapRule(rules.ademamix, TWO_MEANS),
    keywords={"alpha": 2.0, "beta3_warmup": None, "alpha_warmup": None},
    betas=3,
):
    """`SOAP` with AdEMAMix inside. There are three `betas`, by default (0.9, 0.95, 0.999).

    Keyword Args:
        alpha (float): The weight of the slow momentum (2).
        beta3_warmup (int | None): The steps over which the third beta rises to its value.
        alpha_warmup (int | None): The steps over which `alpha` does.
    """

    _default_betas = (0.9, 0.95, 0.999)


class KLSOAP(SOAP, rule=SoapRule(rules.adam, kl=True)):
    """SOAP whose factors each average the gradient whitened by the other (arXiv 2509.03378)."""


class KLShampoo(SOAP, rule=KLShampooRule(), keywords={"init_factor": 0.1, "dampening": 1e-9}):
    """Momentum times the inverse square roots of `KLSOAP`'s factors, with no second moment.

    Each slice of the result is held to a root mean square of about 1.

    Keyword Args:
        init_factor (float): The factors start as this multiple of the identity (0.1).
        dampening (float): The size of the noise with which they see the gradient (1e-9).
    """


class HyperBallSOAP(SOAP, apply=hyperball_descent):
    """`SOAP` that keeps each matrix at the norm R that it had at first.

        p ← R·normalize(p − lr·R·normalize(u))

    So `lr` is the step's length relative to R. Vectors take SOAP's plain step, and they alone get
    `weight_decay`. A matrix that starts at zero takes that step too.
    """


class HyperBallKLSOAP(KLSOAP, apply=hyperball_descent):
    """`KLSOAP` under the constraint of `HyperBallSOAP`."""


class HeavySOAP(SOAP, rule=SoapRule(rules.adam, heavy=True)):
    """SOAP that carries the second moment into the new bases at a refresh."""


class HeavySOLP(SOLP, rule=SoapRule(rules.laprop, heavy=True)):
    """SOLP with HeavySOAP's refresh."""


class HeavySOAPNAdam(SOAPNAdam, rule=SoapRule(rules.nadam, heavy=True)):
    """SOAPNAdam with HeavySOAP's refresh."""


class HeavySOAPAdEMAMix(SOAPAdEMAMix, rule=SoapRule(rules.ademamix, TWO_MEANS, heavy=True)):
    """SOAPAdEMAMix with HeavySOAP's refresh."""


class HeavyKLSOAP(KLSOAP, rule=SoapRule(rules.adam, kl=True, heavy=True)):
    """KLSOAP with HeavySOAP's refresh. Its whitening drops eigenvalues under `eps`."""


class HeavyKLShampoo(KLShampoo, rule=KLShampooRule(heavy=True)):
    """KLShampoo whose whitening drops eigenvalues under `eps`."""
