"""How gradients that come through PyTorch's own ops, or a compiled graph, reach a fused step.

They go to proxies: zeros in the working precision, shaped as the parameters, whose hooks hand them
on. So a compiled graph has no side effect, and may be split, recomputed or replayed. One more
proxy is given `report`s, with what else the step must know.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flatout.embedding import plan
from flatout.runtime.precision import working_dtype


def make_proxy(shape: Sequence[int], like: Tensor, receive: Callable[[Tensor], None]) -> Tensor:
    """A leaf that takes no memory, and passes its gradients to `receive`."""

    def hand_on(proxy: Tensor) -> None:
        gradient, proxy.grad = proxy.grad, None
        if gradient is not None:
            receive(gradient.detach())

    with torch.inference_mode(False):  # A table may be loaded or moved under it, and then trained.
        zero = torch.zeros((), dtype=working_dtype(like.dtype), device=like.device)
        proxy = nn.Parameter(zero.expand(shape))  # The compiler takes its shape as fixed.
    proxy.register_post_accumulate_grad_hook(hand_on)
    return proxy


REPORT_SHAPE = (3,)


def report(lr: Tensor, header: Tensor) -> Tensor:
    """Whether a forward pass was faulty, and its learning rate, in a form that may be summed."""
    return torch.stack([plan.is_faulty(header).to(lr.dtype), lr, torch.ones_like(lr)])


def read_reports(total: Tensor) -> tuple[Tensor, Tensor]:
    """The learning rate and a header, from a sum of reports."""
    return total[1] / total[2], total[:1].int()


def divert(values: Tensor, proxy: Tensor, reports: Tensor, lr: Tensor, header: Tensor) -> Tensor:
    """`values` in the working precision, with their gradient going to `proxy` instead."""
    return _Divert.apply(values, proxy, reports, lr, header)


class _Divert(torch.autograd.Function):
    """`values` stay in the graph, since DDP waits for every parameter."""

    @staticmethod
    def forward(
        ctx: Any, values: Tensor, proxy: Tensor, reports: Tensor, lr: Tensor, header: Tensor
    ) -> Tensor:
        ctx.lr, ctx.header = lr, header
        return values + proxy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient, report(ctx.lr, ctx.header), None, None
