"""The public reductions. Their gradients are torch's own."""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from flatout.ops.elementwise.api import maximum, minimum
from flatout.ops.execution import execute, fresh_results
from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    KERNEL_DTYPES,
    PLANS_KEPT,
    Beneath,
    Replacements,
    hand_over,
    needs_grad,
    plain_dim,
)
from flatout.ops.rule import FEWEST_REDUCED, eager_sums_well
from flatout.ops.shortcuts import recall, remember
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.dispatch import PLAIN_TYPES, is_ordinary
from flatout.runtime.faults import raise_pending_fault

if TYPE_CHECKING:
    from flatout.ops.reduction.plan import ReductionPlan

Dims = int | list[int] | tuple[int, ...] | None
_FINDERS = ("max", "min")


def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over `dim`, by default all dimensions, as `torch.sum`."""
    raise_pending_fault()
    if dtype is None and out is None and _suits_eager("sum", input, dim):
        return torch.sum(input, dim, keepdim)
    return _reduce("sum", input, dim, keepdim, dtype, out)


def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean over `dim`, by default all dimensions, as `torch.mean`."""
    raise_pending_fault()
    if dtype is None and out is None and _suits_eager("mean", input, dim):
        return torch.mean(input, dim, keepdim)
    return _reduce("mean", input, dim, keepdim, dtype, out)


def max(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, out: Any = None
) -> Any:
    """Maxima along `dim` and their indices, as `torch.max`. The first tie or NaN wins.

    As in torch, with no `dim` this is the largest value alone, and with a tensor it is `maximum`.
    """
    return _find("max", input, dim, keepdim, out)


def min(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, out: Any = None
) -> Any:
    """Minima along `dim` and their indices, as `torch.min`. The first tie or NaN wins.

    As in torch, with no `dim` this is the smallest value alone, and with a tensor it is `minimum`.
    """
    return _find("min", input, dim, keepdim, out)


def _find(name: str, input: Tensor, dim: Any, keepdim: bool, out: Any) -> Any:
    raise_pending_fault()
    if type(dim) is not int and (dim is None or isinstance(dim, Tensor)):
        if keepdim:
            raise TypeError(f"keepdim is {keepdim!r}; it must be False unless dim is an integer")
        if dim is not None:
            return (maximum if name == "max" else minimum)(input, dim, out=out)
    return _reduce(name, input, dim, keepdim, None, out)


def _suits_eager(name: str, input: Tensor, dim: Dims, dtype: torch.dtype | None = None) -> bool:
    return is_dynamo_compiling() or (
        type(input) in PLAIN_TYPES
        and (
            input.numel() < FEWEST_REDUCED
            or (name not in _FINDERS and eager_sums_well(input, dim, dtype))
        )
        and current_backend() != "triton"
    )


def _reduce(
    name: str, input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, out: Any
) -> Any:
    if out is None and not is_dynamo_compiling():
        call = (name, dim if type(dim) is int else repr(dim), keepdim, type(keepdim), dtype)
        result = recall(call, input)
        if result is not None:
            return result

    function, gives_pair = getattr(torch, name), name in _FINDERS and dim is not None
    args = (input,) if name in _FINDERS and dim is None else (input, dim, keepdim)
    options = {} if dtype is None else {"dtype": dtype}
    is_handed_over = is_compiling() or _suits_eager(name, input, dim, dtype)
    if is_handed_over or not (is_ordinary(input) and use_kernel(input)):
        return hand_over(function, *args, out=out, **options)
    if needs_grad(input) or _is_any_autocast_enabled():
        if out is not None:
            return hand_over(function, *args, out=out, **options)
        with Beneath(REPLACEMENTS):
            return function(*args, **options)

    plan = _planned(name, input, dim, keepdim, dtype)
    if plan and out is None:
        return remember(call, fresh_results(plan, _packager(name, dim)), input)
    if plan:
        spare = name in _FINDERS and not gives_pair
        outs = (out, input.new_empty((), dtype=torch.int64)) if spare else out
        if results := execute(plan, (input,), outs):
            return getattr(torch.return_types, name)(results) if gives_pair else results[0]
    return hand_over(function, *args, out=out, **options)


def _packager(name: str, dim: Dims) -> Callable[..., Any] | None:
    if name not in _FINDERS:
        return None
    return operator.itemgetter(0) if dim is None else getattr(torch.return_types, name)


def _planned(
    name: str, input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None
) -> "ReductionPlan | None":
    if type(keepdim) is not bool or (name in _FINDERS and isinstance(dim, list | tuple)):
        return None
    given = dim if isinstance(dim, list | tuple) else () if dim is None else (dim,)
    dims = tuple(plain_dim(each, input) for each in given or range(input.ndim))
    return _plan(name, describe(input), dims, keepdim, dtype)


@functools.lru_cache(maxsize=PLANS_KEPT)
def _plan(
    name: str,
    description: Description,
    dims: tuple[int, ...],
    keepdim: bool,
    dtype: torch.dtype | None,
) -> "ReductionPlan | None":
    source = Layout(*description)
    if dtype is None:
        dtype = (
            torch.int64 if name == "sum" and not source.dtype.is_floating_point else source.dtype
        )
    if not (source.numel and source.dtype in KERNEL_DTYPES and dtype in KERNEL_DTYPES):
        return None
    if len(set(dims)) < len(dims) or (name, dtype) == ("sum", torch.bool):
        return None
    if name == "mean" and not dtype.is_floating_point:
        return None

    from flatout.ops.reduction.plan import ReductionPlan

    return ReductionPlan(name, source, dims, keepdim, dtype)


def _replacement(
    name: str,
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
) -> Any:
    # ATen asks for a total with an empty list of dimensions.
    if _suits_eager(name, input, dim or None, dtype) or not use_kernel(input):
        return None
    plan = _planned(name, input, dim, keepdim, dtype)
    return plan and fresh_results(plan, _packager(name, dim))(input)


REPLACEMENTS: Replacements = {
    overload: functools.partial(_replacement, overload.partition(".")[0])
    for overload in ("sum.dim_IntList", "mean.dim", "max.dim", "min.dim", "max", "min")
}
