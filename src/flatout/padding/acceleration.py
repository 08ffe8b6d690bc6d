"""Padding every product of a program, in torch's dispatcher and so in both passes."""

from contextlib import AbstractContextManager

from torch import Tensor

from flatout.padding.decide import plan_for
from flatout.runtime import gates
from flatout.runtime.backend import current_backend
from flatout.runtime.dispatch import is_ordinary

# A plan costs the host some tens of µs, which the products of smaller operands never make up for.
_GATE = gates.Gate(2**20, gates.Rule.UNLESS_ALIGNED)


def accelerate() -> AbstractContextManager[None]:
    """Inside it, torch's `mm`, `addmm` and `bmm` on CUDA are padded where that is faster."""
    return gates.replaced(_FAMILY)


def _product(
    ndim: int, a: Tensor, b: Tensor, bias: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor | None:
    tensors = [a, b] if bias is None else [a, b, bias]
    if current_backend() == "reference" or not all(map(is_ordinary, tensors)):
        return None
    # What is amiss is torch's to name.
    if not (a.ndim == b.ndim == ndim and b.shape[:-1] == (*a.shape[:-2], a.shape[-1])):
        return None
    if len({(each.dtype, each.device) for each in tensors}) > 1:
        return None
    if bias is not None and bias.shape not in ((b.shape[1],), (len(a), b.shape[1])):
        return None
    with gates.suspended():  # A plan's own products, and those that it is timed against.
        plan = plan_for(a, b, bias is None, None)
        return plan(a, b, bias, beta, alpha) if plan else None


_FAMILY = gates.Family(
    "padding",
    {
        "mm": lambda a, b: _product(2, a, b),
        "addmm": lambda bias, a, b, **scales: _product(2, a, b, bias, **scales),
        "bmm": lambda a, b: _product(3, a, b),
    },
    lambda overload: _GATE,
    is_frequent=True,
)
