"""A table's fused optimizer: its settings, its state, and the ways by which gradients reach it."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from flatout.embedding import proxies
from flatout.embedding.pending import PendingStep
from flatout.embedding.replicas import Replicated
from flatout.embedding.rules import RULES, Rule, State
from flatout.runtime.checks import FLOATS, check_choice, check_number, check_tensor


class Fused(Replicated):
    """A module with `cores`, and perhaps a cache, that backward can update.

    Its parameters are numbered: the cores, and then the cache's rows.
    """

    q_shapes: tuple[int, ...]
    cores: nn.ParameterList
    _rules: ClassVar[Mapping[str, Rule]] = RULES
    _cores_name = "cores"
    _rule: Rule | None = None
    _grad_scaler: torch.amp.GradScaler | None = None
    _proxies: Sequence[Tensor] = ()

    def __init__(self) -> None:
        super().__init__()
        self._pending: list[Any] = [None]  # In a list: setting a module's attribute is slow.

    @property
    def fused_optimizer(self) -> str | None:
        """The rule by which each backward pass updates the table, or `None` to give gradients."""
        return None if self._rule is None else self._rule.name

    @fused_optimizer.setter
    def fused_optimizer(self, name: str | None) -> None:
        check_choice("fused_optimizer", name, (None, *self._rules))
        if name is not None and self._rule is None:
            self.zero_grad()  # Or the first step would take in what another optimizer has applied.
        self._rule = None if name is None else self._rules[name]
        self._provide_for_rule()

    @property
    def lr(self) -> float | Tensor:
        """The fused optimizer's learning rate. A tensor may change under a captured graph."""
        return self._lr

    @lr.setter
    def lr(self, lr: float | Tensor) -> None:
        if isinstance(lr, Tensor):
            check_tensor("lr", lr, dtypes=FLOATS, ndim=0)
        else:
            check_number("lr", lr, at_least=0)
        self._lr: float | Tensor = lr if isinstance(lr, Tensor) else float(lr)

    @property
    def eps(self) -> float:
        """What the fused optimizer adds to its divisor."""
        return self._eps

    @eps.setter
    def eps(self, eps: float) -> None:
        check_number("eps", eps, at_least=0)
        self._eps = float(eps)

    @property
    def grad_scaler(self) -> torch.amp.GradScaler | None:
        """What scales the loss. The fused step unscales, skips an overflow, and tells it of one."""
        return self._grad_scaler

    @grad_scaler.setter
    def grad_scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"grad_scaler is {scaler!r}; it must be a GradScaler or None")
        self._grad_scaler = scaler

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no scaler: a copy of that would not follow the one that scales the loss."""
        return super().__getstate__() | {"_grad_scaler": None, "_proxies": (), "_pending": [None]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_proxies()

    def _own_cores(self) -> list[Tensor]:
        # Iterating a ParameterList costs as much as a launch. A parametrised core needs it.
        plain: dict[str, Any] = self._modules[self._cores_name]._parameters  # type: ignore[union-attr]
        if len(plain) == len(self.q_shapes):
            return [plain[key] for key in "0123"[: len(plain)]]
        if self._rule is not None:
            raise ValueError(
                f"fused_optimizer is {self.fused_optimizer!r}; it must be None when a core is "
                "computed from other parameters, since the step would be lost"
            )
        return list(self.cores)

    def _fused(self) -> "Fused | None":
        """This table, if what is now computed from it will have a fused step."""
        if self._rule is None or not torch.is_grad_enabled():
            return None
        if self._grad_scaler is None and torch._C._is_any_autocast_enabled():
            self._refuse_scaled_loss()
        return self

    def _refuse_scaled_loss(self) -> None:
        device = self.cores[0].device.type
        if (
            torch.is_autocast_enabled(device)
            and torch.get_autocast_dtype(device) == torch.float16
            and any(parameter.requires_grad for parameter in self.parameters())
        ):
            raise ValueError(
                "grad_scaler is None under float16 autocast, so the fused optimizer would step by "
                "the scaled gradient; it must be the loss's GradScaler, or GradScaler("
                "enabled=False) if the loss is not scaled. For inference, use torch.no_grad()"
            )

    def _proxies_of(self, parameters: Sequence[Tensor], first: int) -> tuple[Any, list[Tensor]]:
        """`lr` as a tensor; and the proxies from `first` on, followed by that for reports."""
        if not any(parameter.requires_grad for parameter in parameters):
            return None, []
        chosen = [*self._proxies[first : first + len(parameters)], self._proxies[-1]]
        chosen = [proxy.to(parameters[0].device) for proxy in chosen]
        # As a tensor it can change without a recompile.
        lr = self._lr.to(chosen[0].device) if isinstance(self._lr, Tensor) else self._lr
        return (chosen[0].new_ones(()) * lr).to(chosen[0].dtype), chosen

    def _for_torch_ops(self, parameters: Sequence[Tensor], first: int) -> list[Tensor]:
        """The parameters from `first` on, such that their gradients reach the fused step if any."""
        lr, chosen = (None, []) if self._fused() is None else self._proxies_of(parameters, first)
        if lr is None:
            return list(parameters)
        sound = lr.new_zeros(1, dtype=torch.int32)
        return [
            proxies.divert(parameter, proxy, chosen[-1], lr, sound)
            for parameter, proxy in zip(parameters, chosen[:-1], strict=True)
        ]

    def _provide_for_rule(self) -> None:
        rule, cache = self._rule, self.cache
        if rule is not None and rule.state:
            if rule.name not in self._modules:
                self.add_module(rule.name, State(rule.state, self.cores))
            if cache is not None and rule.name not in cache._modules:
                cache.add_module(rule.name, State(rule.cache_state or rule.state, [cache.weight]))
        self._make_proxies()

    def _make_proxies(self) -> None:
        if self._rule is None:
            self._proxies = ()
            return
        parameters = [*self.cores, *([] if self.cache is None else [self.cache.weight])]
        shapes = [*enumerate(p.shape for p in parameters), (None, proxies.REPORT_SHAPE)]
        table = weakref.ref(self)
        self._proxies = [
            proxies.make_proxy(shape, parameters[0], functools.partial(_receive, table, index))
            for index, shape in shapes
        ]


def _receive(table: "weakref.ref[Fused]", index: int | None, gradient: Tensor) -> None:
    """Take in what has reached a parameter's proxy; or with no `index`, the reports."""
    if (fused := table()) is None:
        return
    device = fused._own_cores()[0].device
    pending = PendingStep.of(fused, device)
    if index is None:
        pending.note(*proxies.read_reports(gradient.to(device)))
    else:
        pending.add(index, gradient.to(device))
