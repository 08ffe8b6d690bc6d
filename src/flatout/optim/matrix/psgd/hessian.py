"""Hessian-vector products of a closure's loss, for PSGD to fit in place of the gradient."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Closure = Callable[[], Any]
Pairs = dict[Tensor, tuple[Tensor, Tensor]]  # For each parameter, a probe and the Hessian times it.

_DIFFERENCE_STEP = 2.0**-11.5


class _KeepGraph(TorchFunctionMode):
    """Makes the closure's own call of `backward` leave gradients that can be differentiated."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in (Tensor.backward, torch.autograd.backward):
            return func(*args, **kwargs)
        with warnings.catch_warnings():
            # The gradients are detached afterwards, which breaks the cycle that torch warns of.
            warnings.filterwarnings("ignore", "Using backward.. with create_graph=True")
            return func(*args, **{**kwargs, "retain_graph": True, "create_graph": True})


def by_double_backward(closure: Closure, probes: dict[Tensor, Tensor]) -> tuple[Any, Pairs]:
    """The loss, and exact pairs. Raises `RuntimeError` if an op has no second derivative."""
    try:
        with torch.enable_grad(), _KeepGraph():
            loss = closure()
        params = [param for param in probes if param.grad is not None]
        grads = {p: p.grad for p in params if p.grad is not None and p.grad.requires_grad}
        if not params:
            return loss, {}
        if not grads:
            raise RuntimeError("the closure's gradients cannot be differentiated")
        images = torch.autograd.grad(
            list(grads.values()), params, [probes[p] for p in grads], materialize_grads=True
        )
    finally:
        for param in probes:
            param.grad = None if param.grad is None else param.grad.detach()
    return loss, {p: (probes[p], image) for p, image in zip(params, images, strict=True)}


def by_finite_differences(closure: Closure, probes: dict[Tensor, Tensor]) -> tuple[Any, Pairs]:
    """The loss, and approximate pairs. `closure` runs twice, and must first clear the gradients."""
    # Both evaluations draw the same dropout.
    with torch.random.fork_rng({param.device for param in probes if param.is_cuda}):
        nearby = _gradients_nearby(closure, probes)
    with torch.enable_grad():
        loss = closure()
    return loss, {
        param: (probes[param], (moved - param.grad) / _difference_step(param))
        for param, moved in nearby.items()
        if param.grad is not None
    }


def _gradients_nearby(closure: Closure, probes: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """The gradients a short way along the probes. The parameters are put back exactly."""
    originals = {param: param.detach().clone() for param in probes}
    try:
        for param, probe in probes.items():
            param.detach().add_(probe, alpha=_difference_step(param))
        with torch.enable_grad():
            closure()
    finally:
        for param, original in originals.items():
            param.detach().copy_(original)
    return {param: param.grad for param in probes if param.grad is not None}


def _difference_step(param: Tensor) -> float:
    """A 16-bit parameter would not notice the usual step."""
    return max(_DIFFERENCE_STEP, torch.finfo(param.dtype).eps ** 0.5)
