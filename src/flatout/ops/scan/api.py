"""The public scans, with their autograd and `torch.compile` support."""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    KERNEL_DTYPES,
    backend_to_save,
    fall_back,
    is_for_the_cpu,
    is_traceable,
    needs_grad,
    plain_dim,
    recall,
    remember,
    saved_backend,
    takes_aliases,
)
from flatout.ops.scan import reference
from flatout.ops.scan.reference import WITH_INDICES
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import KERNEL_FLOATS, wrap_dim
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements
from flatout.runtime.precision import working_dtype
from flatout.runtime.private import apply_without_functorch

if TYPE_CHECKING:
    from flatout.ops.scan.gradients import GradientPlan
    from flatout.ops.scan.plan import ScanPlan

Pair = tuple[Tensor, Tensor]
_EAGER = {
    name: getattr(torch, name) for name in ("cumsum", "cumprod", "logcumsumexp", *WITH_INDICES)
}
_PAIR_TYPES = {name: getattr(torch.return_types, name) for name in WITH_INDICES}
# Within these, eager takes the card less than 50 µs, and sums a row in one fixed order.
_MOST_FOR_EAGER, _LONGEST_ROW, _LONGEST_COLUMN = 2**18, 2048, 256


@takes_aliases
def cumsum(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """Running sums, y[i] = x[0] + … + x[i], as `torch.cumsum`.

    Half precision accumulates in fp32. Terms are grouped differently from torch's, in a way that
    depends only on the layout and the card, so results repeat bit for bit.

    Args:
        input: A tensor of any shape and layout.
        dim: The dimension to scan.
        dtype: What `input` is cast to first, and the result's. By default that of `input`, or
            int64 for integers and bool.
        out: Where to write the result. It may be `input`.

    Returns:
        A contiguous tensor of the shape of `input`.
    """
    raise_pending_fault()
    # `_scan` starts the same way, but eager's cumsum is too quick to leave time for calling it.
    if out is None and type(dim) is int and not is_dynamo_compiling():
        if dtype is None and is_for_the_cpu(input):
            return torch.cumsum(input, dim)
        result = recall(("cumsum", dim, dtype), input)
        if result is not None:
            return result
    return _scan("cumsum", input, dim, dtype, out)


@takes_aliases
def cumprod(
    input: Tensor, dim: int, *, dtype: torch.dtype | None = None, out: Tensor | None = None
) -> Tensor:
    """Running products, y[i] = x[0] · … · x[i], as `torch.cumprod`.

    The arguments, result and precision are those of `cumsum`. Where a result is NaN, the gradient
    may be NaN in other places than torch's.
    """
    return _scan("cumprod", input, dim, dtype, out)


@takes_aliases
def logcumsumexp(input: Tensor, dim: int, *, out: Tensor | None = None) -> Tensor:
    """y[i] = log(exp x[0] + … + exp x[i]) without overflow, as `torch.logcumsumexp`.

    An input of −∞ is masked, and gets a gradient of 0, where torch's is NaN.

    Args:
        input: A floating-point tensor of any shape and layout. The result has its shape and dtype.
        dim: The dimension to scan.
        out: Where to write the result.
    """
    return _scan("logcumsumexp", input, dim, None, out)


@takes_aliases
def cummin(input: Tensor, dim: int, *, out: Pair | None = None) -> torch.return_types.cummin:
    """Running minima and their indices, as `torch.cummin`. The last tie or NaN wins.

    Args:
        input: A tensor of any shape and layout.
        dim: The dimension to scan.
        out: A pair of tensors to write the results to.

    Returns:
        The named pair of `values`, in the dtype of `input`, and int64 `indices` along `dim`. Both
            have the shape of `input`.
    """
    return _scan("cummin", input, dim, None, out)


@takes_aliases
def cummax(input: Tensor, dim: int, *, out: Pair | None = None) -> torch.return_types.cummax:
    """Running maxima and their indices, as `torch.cummax`. The last tie or NaN wins.

    The arguments and results are those of `cummin`.
    """
    return _scan("cummax", input, dim, None, out)


def _scan(name: str, input: Tensor, dim: int, dtype: torch.dtype | None, out: Any) -> Any:
    raise_pending_fault()
    if out is None and type(dim) is int and not is_dynamo_compiling():
        # The gradient of `logcumsumexp` is not torch's.
        if (
            dtype is None
            and is_for_the_cpu(input)
            and not (name == "logcumsumexp" and input.requires_grad)
        ):
            return _EAGER[name](input, dim)
        result = recall((name, dim, dtype), input)
        if result is not None:
            return result

    if is_compiling():
        if (
            out is None
            and is_traceable(input)
            and {input.dtype, dtype or input.dtype} <= KERNEL_DTYPES
        ):
            dtype = _autocast(name, input, dtype)
            return _packaged(name, _Scan.apply(name, input, dim, dtype, False))
    elif is_ordinary(input) and use_kernel(input, "scan"):
        if type(dim) is not int:
            dim = plain_dim(dim, input)
        wanted = _autocast(name, input, dtype) if out is None else dtype
        plan = _plan(name, describe(input), dim, wanted, False, False)
        if plan and out is None:
            if needs_grad(input):
                run = _differentiable(name, input, dim, wanted)
            else:
                run = plan.as_function(_PAIR_TYPES.get(name))
            return remember((name, dim, dtype), run, input)
        if plan and not needs_grad(input) and (results := plan.execute((input,), out)):
            return _packaged(name, results)
    return _by_torch(name, input, dim, dtype, out)


def _differentiable(
    name: str, like: Tensor, dim: int, dtype: torch.dtype | None
) -> Callable[[Tensor], Any]:
    """A backward pass in Python costs more than a small scan, so torch gets those that it can.

    It must not sum in half precision, and the gradients of its other scans sync or differ.
    """
    longest = _LONGEST_ROW if like.ndim and like.stride(dim) == 1 else _LONGEST_COLUMN
    is_small = like.numel() <= _MOST_FOR_EAGER and (not like.ndim or like.size(dim) <= longest)
    suits_eager = (
        is_small
        and name in ("cumsum", *WITH_INDICES)
        and {like.dtype, dtype or like.dtype} == {torch.float32}
        and current_backend() == "auto"
    )
    if suits_eager:
        return functools.partial(_EAGER[name], dim=dim)
    return lambda input: _packaged(name, _apply_scan(name, input, dim, dtype, False))


def _packaged(name: str, results: Sequence[Tensor]) -> Any:
    return _PAIR_TYPES[name](tuple(results)) if name in WITH_INDICES else results[0]


def _by_torch(name: str, input: Tensor, dim: int, dtype: torch.dtype | None, out: Any) -> Any:
    """torch's scan, but for its sums in half precision and its gradient of `logcumsumexp`."""
    options = {} if dtype is None else {"dtype": dtype}
    by_torch = functools.partial(fall_back, _EAGER[name], input, dim, out=out, **options)
    if name in WITH_INDICES or not isinstance(input, Tensor):
        return by_torch()
    if not is_compiling() and current_backend() == "triton":
        return by_torch()
    if out is None:
        dtype = _autocast(name, input, dtype)
        if name == "logcumsumexp" and needs_grad(input) and input.is_floating_point():
            if is_compiling() or not is_ordinary(input):
                return reference.logcumsumexp(input, dim)
            return _Scan.apply(name, input, dim, dtype, False)[0]
    elif isinstance(out, Tensor):
        dtype = dtype or out.dtype
    if not reference.accumulates_in_half(input, dtype):
        return by_torch()
    (result,) = reference.scan(name, input, dim, dtype, False)
    return result if out is None else by_torch().copy_(result)  # torch checks and resizes `out`.


def _autocast(name: str, input: Tensor, dtype: torch.dtype | None) -> torch.dtype | None:
    """The `dtype` that torch's autocast supplies."""
    widens = name in ("cumsum", "cumprod") and input.is_cuda and input.is_floating_point()
    if dtype is None and widens and torch.is_autocast_enabled("cuda"):
        return torch.promote_types(input.dtype, torch.float32)
    return dtype


@cached
def _plan(
    name: str,
    description: Description,
    dim: int,
    dtype: torch.dtype | None,
    reverse: bool,
    fresh_workspace: bool,
) -> "ScanPlan | None":
    source = Layout(*description)
    dim = wrap_dim("dim", dim, len(source.shape))
    if dtype is None:
        widens = name in ("cumsum", "cumprod") and not source.dtype.is_floating_point
        dtype = torch.int64 if widens else source.dtype
    if not (source.numel and source.dtype in KERNEL_DTYPES and dtype in KERNEL_DTYPES):
        return None
    if name == "logcumsumexp" and not dtype.is_floating_point:
        return None
    if dtype == torch.bool and name not in WITH_INDICES:
        return None

    from flatout.ops.scan.plan import ScanPlan

    return ScanPlan(name, source, dim, dtype, reverse, fresh_workspace)


def _compute(
    name: str,
    input: Tensor,
    dim: int,
    dtype: torch.dtype | None,
    reverse: bool,
    is_compiled: bool,
) -> list[Tensor]:
    raise_pending_fault()
    call = (name, dim, dtype, reverse, is_compiled)
    if results := recall(call, input):
        return results
    # Inductor's CUDA graphs forbid allocations that outlive a call, as the pooled workspace does.
    takes_kernel = is_ordinary(input) and use_kernel(input, "scan")
    plan = takes_kernel and _plan(name, describe(input), dim, dtype, reverse, is_compiled)
    if not plan:
        return _reference(name, input, dim, dtype, reverse)
    return remember(call, lambda source: plan.execute((source,)) or [], input)


def _reference(
    name: str, input: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool, *_: bool
) -> list[Tensor]:
    return [each.contiguous() for each in reference.scan(name, input, dim, dtype, reverse)]


_compute_op = torch.library.custom_op("flatout::scan", _compute, mutates_args=())
_compute_op.register_fake(_reference)


def _run(*arguments: Any) -> list[Tensor]:
    compute: Any = _compute_op if is_compiling() else _compute
    return compute(*arguments, is_compiling())


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, name: str, input: Tensor, dim: int, dtype: torch.dtype | None, reverse: bool
    ) -> tuple[Tensor, ...]:
        results = _run(name, input, dim, dtype, reverse)
        ctx.name, ctx.dim, ctx.reverse, ctx.dtype = name, dim, reverse, input.dtype
        ctx.backend = backend_to_save()
        if name in WITH_INDICES:
            ctx.mark_non_differentiable(results[1])
            ctx.save_for_backward(results[1])
        elif name != "cumsum":
            ctx.save_for_backward(input, results[0])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        with saved_backend(ctx.backend):
            grad = _gradient(ctx, grad)
        return None, grad if grad.dtype is ctx.dtype else grad.to(ctx.dtype), None, None, None


_apply_scan = apply_without_functorch(_Scan)


def _gradient(ctx: Any, grad: Tensor) -> Tensor:
    def scanner(name: str, input: Tensor, reverse: bool) -> Tensor:
        if name == "cumsum" and needs_grad(input):
            return _Scan.apply(name, input, ctx.dim, None, reverse)[0]
        return _run(name, input, ctx.dim, None, reverse)[0]

    if ctx.name == "cumsum":
        return scanner("cumsum", grad, not ctx.reverse)
    wide = working_dtype(grad.dtype)
    if ctx.name in WITH_INDICES:
        (indices,) = ctx.saved_tensors
        return torch.zeros_like(grad, dtype=wide).scatter_add(ctx.dim, indices, grad.to(wide))

    input, result = ctx.saved_tensors
    if torch.is_grad_enabled():  # torch's formulas can be differentiated again, at zeros too.
        return _torch_gradient(ctx.name, grad, input, result, ctx.dim)
    if (
        not is_compiling()
        and is_ordinary(grad)
        and is_ordinary(input)
        and use_kernel(input, "scan")
    ):
        plan = _gradient_plan(ctx.name, describe(grad), describe(input), ctx.dim)
        if plan is not None:
            return plan(grad, input)
    gradient = getattr(reference, f"{ctx.name}_gradient")
    input = input.to(result.dtype).to(wide)
    if result.dtype != wide:  # A rounded result would spoil the quotients and the exponentials.
        result = scanner(ctx.name, input, False)
    return gradient(grad.to(wide), input, result, scanner)


@cached
def _gradient_plan(
    name: str, grad: Description, input: Description, dim: int
) -> "GradientPlan | None":
    grads, source = Layout(*grad), Layout(*input)
    if not (source.numel and {grads.dtype, source.dtype} <= {*KERNEL_FLOATS}):
        return None
    if source.shape and source.shape[dim] > _LONGEST_ROW:
        return None

    from flatout.ops.scan.gradients import GradientPlan

    return GradientPlan(name, grads, source, dim)


def _torch_gradient(name: str, grad: Tensor, input: Tensor, result: Tensor, dim: int) -> Tensor:
    if name == "cumprod":
        return torch.ops.aten.cumprod_backward(grad, input.to(result.dtype), dim, result)
    again = reference.logcumsumexp(input, dim)
    return torch.autograd.grad(again, input, grad, create_graph=True)[0]


def _replacement(name: str, input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Any:
    # The caller may be an Inductor graph, so here too the workspace must be a fresh one.
    plan = use_kernel(input, "scan") and _plan(name, describe(input), dim, dtype, False, True)
    return plan.as_function(tuple if name in WITH_INDICES else None)(input) if plan else None


REPLACEMENTS: Replacements = {name: functools.partial(_replacement, name) for name in _EAGER}
