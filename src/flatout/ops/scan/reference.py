"""Scans in plain PyTorch, and their gradients in terms of other scans."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

WITH_INDICES = ("cummin", "cummax")

# Takes a scan's name, a tensor, and whether to run from the far end.
Scanner = Callable[[str, Tensor, bool], Tensor]


def scan(
    name: str, input: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool
) -> list[Tensor]:
    if reverse:
        return [scan(name, input.flip(dim), dim, dtype, False)[0].flip(dim)]
    function = getattr(torch, name)
    if name in WITH_INDICES:
        return list(function(input, dim))
    wanted = dtype or input.dtype
    if accumulates_in_half(input, dtype):
        return [function(input.to(wanted).float(), dim).to(wanted)]
    return [function(input, dim) if dtype is None else function(input, dim, dtype=dtype)]


def accumulates_in_half(input: Tensor, dtype: torch.dtype | None) -> bool:
    """Whether torch's own scan would. On the CPU it uses fp32."""
    return (dtype or input.dtype) in (torch.float16, torch.bfloat16) and not input.is_cpu


def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """For torch's autograd, whose own gradient is NaN if a row starts with masked inputs."""
    is_masked = input == -math.inf
    finite = input.masked_fill(is_masked, torch.finfo(input.dtype).min)
    (result,) = scan("logcumsumexp", finite, dim, None, False)
    return result.masked_fill((~is_masked).cumsum(dim) == 0, -math.inf)


def cumprod_gradient(grad: Tensor, input: Tensor, result: Tensor, scanner: Scanner) -> Tensor:
    """Before a row's first zero, a quotient. At it, the products that skip it. After it, zero."""

    def later_terms(products: Tensor) -> Tensor:
        # A product that was not used adds nothing, even if it is infinite.
        return scanner("cumsum", (grad * products).masked_fill(grad == 0, 0), True)

    is_zero = input == 0
    zeros_so_far = scanner("cumsum", is_zero, False)
    is_first_zero = is_zero & (zeros_so_far == 1)
    skipping = scanner("cumprod", input.masked_fill(is_first_zero, 1), False)
    at_zero = later_terms(skipping).masked_fill(~is_first_zero, 0)
    terms = later_terms(result)
    return torch.where(zeros_so_far == 0, (terms / input).masked_fill(terms == 0, 0), at_zero)


def logcumsumexp_gradient(grad: Tensor, input: Tensor, result: Tensor, scanner: Scanner) -> Tensor:
    """Σ over j ≥ i of grad[j]·exp(input[i] − result[j]), with each sign summed in log space.

    An input of -inf is masked, and gets none. Nor does one that reaches no result that was used.
    """
    terms, is_masked = grad.abs().log() - result, input == -math.inf

    def part(chosen: Tensor) -> Tensor:
        totals = scanner("logcumsumexp", terms.masked_fill(~chosen, -math.inf), True)
        return (totals + input).exp().masked_fill(is_masked | (totals == -math.inf), 0)

    return part(~(grad <= 0)) - part(grad < 0)  # The first takes NaN too, which must show.
