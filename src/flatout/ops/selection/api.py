"""The public `topk`, `kthvalue` and `median`. Their gradients are torch's own."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    KERNEL_DTYPES,
    KernelMode,
    Plan,
    attempted,
    fall_back,
    has_at_least,
    needs_grad,
    plain_dim,
    takes_aliases,
)
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements

Pair = tuple[Tensor, Tensor]

_DTYPES = KERNEL_DTYPES - {torch.int64, torch.bool}  # A key has 32 bits.
FEWEST_ELEMENTS = 2**18
_FEWEST_LANES_FOR_EAGER = 16  # With more long lanes than this, its blocks beat a sort.


@takes_aliases
def topk(
    input: Tensor,
    k: int,
    dim: int = -1,
    largest: bool = True,
    sorted: bool = True,
    *,
    out: Pair | None = None,
) -> torch.return_types.topk:
    """The k largest elements along a dimension, as `torch.topk`. NaN counts as the largest.

    As in torch, which of several equal elements are taken is not promised.

    Args:
        input: A tensor of any shape and layout.
        k: How many. More than 128 go to torch.
        dim: The dimension to choose along.
        largest: If not, the smallest are taken.
        sorted: Whether the best must come first.
        out: A pair of tensors to write the results to.

    Returns:
        The named pair of `values` and int64 `indices`, with size `k` along `dim`.
    """
    return _select("topk", input, (k, dim, largest, sorted), out)


@takes_aliases
def kthvalue(
    input: Tensor, k: int, dim: int = -1, keepdim: bool = False, *, out: Pair | None = None
) -> torch.return_types.kthvalue:
    """The k-th smallest element along a dimension, from 1, as `torch.kthvalue`.

    Returns:
        The named pair of `values` and int64 `indices`. With `keepdim`, `dim` stays, with size 1.
    """
    return _select("kthvalue", input, (k, dim, keepdim), out)


@takes_aliases
def median(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, out: Pair | None = None
) -> Any:
    """The lower median along a dimension, as `torch.median`. It is NaN if any element is.

    Returns:
        What `kthvalue` does; or without a `dim`, torch's median of all the elements.
    """
    if dim is None and not keepdim and out is None:
        raise_pending_fault()
        return fall_back(torch.median, input)
    return _select("median", input, (dim, keepdim), out)


def _select(name: str, input: Tensor, arguments: tuple[Any, ...], out: Any) -> Any:
    raise_pending_fault()
    function = getattr(torch, name)
    if out is None and not needs_grad(input):
        result = attempted(_chosen, input, name, *arguments)
        if result is not None:
            return result
    elif not is_compiling() and is_ordinary(input) and has_at_least(FEWEST_ELEMENTS, input):
        if out is None:
            with KernelMode(REPLACEMENTS):
                return function(input, *arguments)
        plan = not needs_grad(input) and _planned(name, input, *arguments)
        if plan and (results := plan.execute((input,), out)):
            return getattr(torch.return_types, name)(results)
    return fall_back(function, input, *arguments, out=out)


def _chosen(input: Tensor, name: str, *arguments: Any) -> Any:
    if not (is_ordinary(input) and has_at_least(FEWEST_ELEMENTS, input)):
        return None
    plan = _planned(name, input, *arguments)
    return plan and plan.as_function(getattr(torch.return_types, name))(input)


def _planned(name: str, input: Tensor, *arguments: Any) -> Plan | None:
    """It takes ATen's arguments, which leave out those at the end that have their defaults."""
    if not (input.ndim and input.numel() and use_kernel(input) and input.dtype in _DTYPES):
        return None
    k, *others = (1, *arguments) if name == "median" else arguments
    dim, flag = [*others, *(-1, name == "topk")[len(others) :]][:2]
    if type(k) is not int or not all(type(each) is bool for each in (flag, *others[2:])):
        return None
    dim = plain_dim(dim, input)
    k = (input.shape[dim] + 1) // 2 if name == "median" else k
    return _plan(name, describe(input), k, dim, flag, current_backend() == "auto")


@cached
def _plan(
    name: str, description: Description, k: int, dim: int, flag: bool, may_fall_back: bool
) -> Plan | None:
    """`flag` is `largest` for `topk`, and otherwise `keepdim`."""
    from flatout.ops.selection import plan

    source = Layout(*description)
    length = source.shape[dim]
    if not 1 <= k <= length:
        return None
    if name == "topk":
        size = plan.group_size(length, k) if k <= plan.MOST_WINNERS else None
        return plan.TopPlan(source, k, dim, flag, size) if size else None
    has_many_lanes = source.numel // length >= _FEWEST_LANES_FOR_EAGER
    if may_fall_back and length > plan.LONGEST_HELD and has_many_lanes:
        return None
    return plan.KthPlan(source, k, dim, flag, name == "median")


def _replacement(name: str, input: Tensor, *arguments: Any) -> Any:
    return _chosen(input, name, *arguments)


REPLACEMENTS: Replacements = {
    overload: functools.partial(_replacement, overload.partition(".")[0])
    for overload in ("topk", "kthvalue", "median.dim")
}
