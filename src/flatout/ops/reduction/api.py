"""The public reductions. Their gradients are torch's own.

A launch costs the host a little more than an eager op, so under the `auto` backend a kernel runs
only where eager would keep the card busy for longer. `flatout bench ops` measures both sides.
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from flatout.ops.elementwise.api import maximum, minimum
from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    KERNEL_DTYPES,
    KernelMode,
    fall_back,
    is_for_the_cpu,
    needs_grad,
    plain_dim,
    recall,
    remember,
    takes_aliases,
)
from flatout.runtime import tapes
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.dispatch import PLAIN_TYPES, is_dense, is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements
from flatout.runtime.private import is_autocasting

if TYPE_CHECKING:
    from flatout.ops.reduction.plan import ReductionPlan

Dims = int | list[int] | tuple[int, ...] | None
_FINDERS = ("max", "min")
FEWEST_ELEMENTS = 2**18  # Below this, eager is done before a launch returns, whatever the layout.
_FEWEST_WITH_GRADIENTS = 2**23  # Those take a detour through Python, of some 50 µs.
_FEWEST_SUMMED_IN_TWO_LAUNCHES = 2**21 if tapes.are_expected() else 2**23
_LONGEST_SUMMED_IN_ONE_LAUNCH = 2048


@takes_aliases
def sum(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The sum over some dimensions, as `torch.sum`. Half precision accumulates in fp32.

    Args:
        input: A tensor of any shape and layout.
        dim: One dimension or several, and by default all.
        keepdim: Whether those stay in the result, with size 1.
        dtype: What `input` is cast to first, and the result's. By default that of `input`, or
            int64 for integers and bool.
        out: Where to write the result.
    """
    raise_pending_fault()
    if dtype is None and out is None and _suits_eager("sum", input, dim):
        return torch.sum(input, dim, keepdim)
    return _reduce("sum", input, dim, keepdim, dtype, out)


@takes_aliases
def mean(
    input: Tensor,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: torch.dtype | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean over some dimensions, as `torch.mean`.

    The arguments are those of `sum`. `dtype`, or without one `input`, must be floating-point.
    """
    raise_pending_fault()
    if dtype is None and out is None and _suits_eager("mean", input, dim):
        return torch.mean(input, dim, keepdim)
    return _reduce("mean", input, dim, keepdim, dtype, out)


@takes_aliases
def max(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, out: Any = None
) -> Any:
    """Maxima along a dimension and their indices, as `torch.max`. The first tie or NaN wins.

    Args:
        input: A tensor of any shape and layout.
        dim: The dimension to reduce. As in torch, None gives the largest value alone, and a tensor
            makes this `maximum`.
        keepdim: Whether `dim` stays in the results, with size 1.
        out: Where to write the result: with an integer `dim`, a pair of tensors.

    Returns:
        With an integer `dim`, the named pair of `values`, in the dtype of `input`, and int64
            `indices`. Otherwise one tensor.
    """
    return _find("max", input, dim, keepdim, out)


@takes_aliases
def min(
    input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False, *, out: Any = None
) -> Any:
    """Minima along a dimension and their indices, as `torch.min`. The first tie or NaN wins.

    The arguments and results are those of `max`, and a tensor for `dim` makes this `minimum`.
    """
    return _find("min", input, dim, keepdim, out)


def _find(name: str, input: Tensor, dim: Any, keepdim: bool, out: Any) -> Any:
    raise_pending_fault()
    if type(dim) is int:
        if out is None and not is_dynamo_compiling() and is_for_the_cpu(input):
            return getattr(torch, name)(input, dim, keepdim)
    elif dim is None or isinstance(dim, Tensor):
        if keepdim:
            raise TypeError(f"keepdim is {keepdim!r}; it must be False unless dim is an integer")
        if dim is not None:
            return (maximum if name == "max" else minimum)(input, dim, out=out)
    return _reduce(name, input, dim, keepdim, None, out)


def _suits_eager(name: str, input: Tensor, dim: Dims, dtype: torch.dtype | None = None) -> bool:
    return is_dynamo_compiling() or (
        type(input) in PLAIN_TYPES
        and (
            input.numel() < FEWEST_ELEMENTS
            or input.is_cpu
            or (
                input.numel() < _FEWEST_WITH_GRADIENTS and input.requires_grad and is_grad_enabled()
            )
            or (name not in _FINDERS and _eager_sums_well(input, dim, dtype))
        )
        and current_backend() != "triton"
    )


def _eager_sums_well(input: Tensor, dim: object, dtype: torch.dtype | None) -> bool:
    """Eager is at the limit on one dense run of floats, and quick on any middling sum.

    One launch is as quick, unless autograd or autocast adds a detour through Python, and it spares
    eager's scratch of up to twice the input.
    """
    if input.numel() < _FEWEST_SUMMED_IN_TWO_LAUNCHES:
        return not (
            type(dim) is int
            and input.is_cuda
            and not input.is_nested
            and input.size(dim) <= _LONGEST_SUMMED_IN_ONE_LAUNCH
            and input.dtype in KERNEL_FLOATS
            and not (input.requires_grad or is_autocasting())
        )
    return (
        (dim is None or input.ndim == 1)
        and dtype is None
        and is_dense(input)
        and input.is_contiguous()
        and input.is_floating_point()
    )


def _reduce(
    name: str, input: Tensor, dim: Dims, keepdim: bool, dtype: torch.dtype | None, out: Any
) -> Any:
    if out is None and not is_dynamo_compiling():
        call: Any = (name, dim if type(dim) is int else repr(dim), repr(keepdim), dtype)
        result = recall(call, input)
        if result is not None:
            return result

    function, gives_pair = getattr(torch, name), name in _FINDERS and dim is not None
    args = (input,) if name in _FINDERS and dim is None else (input, dim, keepdim)
    options = {} if dtype is None else {"dtype": dtype}
    falls_back = is_compiling() or _suits_eager(name, input, dim, dtype)
    if falls_back or not (is_ordinary(input) and use_kernel(input, "reduction")):
        return fall_back(function, *args, out=out, **options)
    if needs_grad(input) or is_autocasting():
        if out is not None:
            return fall_back(function, *args, out=out, **options)
        with KernelMode(REPLACEMENTS):
            return function(*args, **options)

    plan = _planned(name, input, dim, keepdim, dtype)
    if plan and out is None:
        return remember(call, plan.as_function(_packager(name, dim)), input)
    if plan:
        drops_indices = name in _FINDERS and not gives_pair
        outs = (out, input.new_empty((), dtype=torch.int64)) if drops_indices else out
        if results := plan.execute((input,), outs):
            return getattr(torch.return_types, name)(results) if gives_pair else results[0]
    return fall_back(function, *args, out=out, **options)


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


@cached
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
    if _suits_eager(name, input, dim or None, dtype) or not use_kernel(input, "reduction"):
        return None
    plan = _planned(name, input, dim, keepdim, dtype)
    return plan and plan.as_function(_packager(name, dim))(input)


REPLACEMENTS: Replacements = {
    overload: functools.partial(_replacement, overload.partition(".")[0])
    for overload in ("sum.dim_IntList", "mean.dim", "max.dim", "min.dim", "max", "min")
}
