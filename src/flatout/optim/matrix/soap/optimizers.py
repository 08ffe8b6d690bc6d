"""The twelve classes of the SOAP family, and the checks on their settings."""

from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.matrix.soap.rules import KLShampooRule, SoapRule
from flatout.optim.options import check_betas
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
_TWO_MEANS = ("exp_avg", "exp_avg_slow")


class SOAP(MatrixOptimizer):
    """Adam in the eigenbases of the gradients' Gram matrices (arXiv 2409.11321).

    The first step finds the bases and moves nothing.

    Args:
        betas: Those of the inner optimizer. The default is (0.9, 0.95), unless a variant says.
        shampoo_beta: The decay of the Gram matrices' averages.
        precondition_frequency: The bases are refreshed once in this many steps (2).
        use_precond_schedule: Instead, a share 1 / (1 + log₁₀(tᵃ)ᵇ) of the steps near step t
            refresh, where (a, b) is `precond_scheduler` (1/3, 9).
        max_precond_dim: A longer axis is not rotated (2048).
        merge_dims: Join the axes after the first, as far as that limit allows (true).
        split: Cut longer axes into blocks that are rotated separately.
        precondition_1d: Rotate vectors too.
        cuda_graphs: Replay the products from CUDA graphs, which hold on to their scratch memory.
        options: Those of every Flatout optimizer.
    """

    _settings = _SETTINGS
    _update: rules.Rule = SoapRule(rules.adam)
    _betas: ClassVar[tuple[float, ...]] = (0.9, 0.95)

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
        super().__init__(
            params,
            type(self)._update,
            options,
            lr=lr,
            betas=self._betas if betas is None else betas,
            shampoo_beta=shampoo_beta,
            eps=eps,
            weight_decay=weight_decay,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_betas(group, len(self._betas))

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


class SOLP(SOAP):
    """SOAP with LaProp inside."""

    _update = SoapRule(rules.laprop)


class SOAPNAdam(SOAP):
    """SOAP with NAdam inside: `betas` (0.9, 0.999) and `momentum_decay`. Decay is decoupled."""

    _settings = _SETTINGS | {"momentum_decay": 0.004}
    _update = SoapRule(rules.nadam)
    _betas = (0.9, 0.999)


class SOAPAdEMAMix(SOAP):
    """SOAP with AdEMAMix inside: `betas` (0.9, 0.95, 0.999), `alpha` and their warm-ups."""

    _settings = _SETTINGS | {"alpha": 2.0, "beta3_warmup": None, "alpha_warmup": None}
    _update = SoapRule(rules.ademamix, _TWO_MEANS)
    _betas = (0.9, 0.95, 0.999)


class KLSOAP(SOAP):
    """SOAP whose factors each average the gradient whitened by the other (arXiv 2509.03378)."""

    _update = SoapRule(rules.adam, kl=True)


class KLShampoo(SOAP):
    """Momentum times the inverse square roots of KLSOAP's factors, with no second moment.

    The factors start as `init_factor`·I, and see the gradient with noise of size `dampening`.
    """

    _settings = _SETTINGS | {"init_factor": 0.1, "dampening": 1e-9}
    _update = KLShampooRule()


class HeavySOAP(SOAP):
    """SOAP that carries the second moment into the new bases at a refresh."""

    _update = SoapRule(rules.adam, heavy=True)


class HeavySOLP(SOLP):
    """SOLP with HeavySOAP's refresh."""

    _update = SoapRule(rules.laprop, heavy=True)


class HeavySOAPNAdam(SOAPNAdam):
    """SOAPNAdam with HeavySOAP's refresh."""

    _update = SoapRule(rules.nadam, heavy=True)


class HeavySOAPAdEMAMix(SOAPAdEMAMix):
    """SOAPAdEMAMix with HeavySOAP's refresh."""

    _update = SoapRule(rules.ademamix, _TWO_MEANS, heavy=True)


class HeavyKLSOAP(KLSOAP):
    """KLSOAP with HeavySOAP's refresh. Its whitening drops eigenvalues under `eps`."""

    _update = SoapRule(rules.adam, kl=True, heavy=True)


class HeavyKLShampoo(KLShampoo):
    """KLShampoo whose whitening drops eigenvalues under `eps`."""

    _update = KLShampooRule(heavy=True)
