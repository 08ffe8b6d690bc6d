"""The public `index`, with its checks, autograd and `torch.compile` support."""

import operator
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy
import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from flatout.ops.indexing import reference
from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    KERNEL_DTYPES,
    fall_back,
    is_for_the_cpu,
    is_traceable,
    recall,
    remember,
)
from flatout.ops.scatter.api import sum_rows
from flatout.runtime.backend import interpreting, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.device import synchronize
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements
from flatout.runtime.private import apply_without_functorch

if TYPE_CHECKING:
    from flatout.ops.indexing.plan import GatherPlan, WrapPlan

_INDEX_DTYPES = (torch.int64, torch.int32)
_WORDS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_WHOLE = slice(None)
_HOST_INDICES = (list, tuple, range, numpy.ndarray, numpy.signedinteger)


def index(input: Tensor, indices: Any, *, validate: bool = False) -> Tensor:
    """`input[indices]`, for integer indices on the host or the device.

    Host indices are copied without blocking. A few, such as three into a million rows, travel
    inside the launch and need no copy at all.

    A bad index on the GPU gives NaN and no gradient, and raises from a later Flatout call. In a
    dtype without NaN it is fatal, as in torch.

    Args:
        input: A tensor of any shape, layout and dtype.
        indices: An int64 or int32 tensor; a list, range or NumPy array of signed integers; or a
            tuple that mixes these with slices, integers, None and `...`. Negative indices count
            from the end. Anything else, such as a mask, goes to torch.
        validate: Wait for the GPU, so that a bad index raises from this call, in any dtype.

    Returns:
        A tensor with the shape, strides and dtype of torch's. Inside `torch.compile` it is
            contiguous.

    Raises:
        IndexError: For an index that is out of range on the host, or anywhere with `validate`.
    """
    raise_pending_fault()
    if not (validate or indices is None or is_dynamo_compiling()):
        if is_for_the_cpu(input):
            return input[indices]
        result = recall("index", input, indices)
        if result is not None:
            return result

    if is_traceable(input) if is_compiling() else _is_ours(input):
        parts = _split(input, indices)
        if parts is not None:
            source, dims, tensors = parts
            if not tensors:
                return source
            if is_compiling():
                return _Gather.apply(source, dims, validate, *tensors)
            if source.requires_grad and torch.is_grad_enabled():
                if tensors[0] is indices and not validate:
                    return remember("index", _gather_rows, input, indices)
                return _apply_gather(source, dims, validate, *tensors)
            if (
                tensors[0] is indices
                and input.dtype in KERNEL_DTYPES
                and use_kernel(input)
                and not validate
            ):
                plan = _plan(describe(input), (0,), not _has_nan(input.dtype), describe(indices))
                return remember("index", plan, input, indices)
            return _gather(source, dims, tensors, validate)
    return fall_back(operator.getitem, input, indices)


def _is_ours(input: Tensor) -> bool:
    """On CUDA even the reference path is, since a bad index would kill the context in torch's."""
    return (
        is_ordinary(input)
        and not input.is_quantized
        and (use_kernel(_as_words(input)) or input.is_cuda)
    )


def _split(input: Tensor, indices: Any) -> tuple[Tensor, list[int], list[Tensor]] | None:
    """A view with slices and the like applied, its indexed dimensions, and their index tensors."""
    if _is_index_tensor(indices):
        return (input, [0], [indices]) if input.ndim else None
    if isinstance(indices, list) and not all(isinstance(each, Integral) for each in indices):
        return None  # torch may read it as a tuple.
    items = indices if isinstance(indices, tuple) else (indices,)
    consumed = len([item for item in items if item is not None and item is not Ellipsis])
    basic, dims, tensors, dim = [], [], [], 0
    for item in map(_as_torch_reads, items):
        if _is_index_tensor(item) and item.ndim:
            dims.append(dim)
            tensors.append(item)
            item = _WHOLE
        elif not (item is None or item is Ellipsis or type(item) in (slice, int)):
            return None
        basic.append(item)
        dim += input.ndim - consumed if item is Ellipsis else int(type(item) is not int)
    return input[tuple(basic)], dims, tensors


def _as_torch_reads(item: Any) -> Any:
    """One item of an index, with a sequence made a tensor, and a lone integer made an `int`."""
    if isinstance(item, list) and all(type(each) is int for each in item):
        return torch.tensor(item, dtype=torch.int64, device="cpu")
    if is_compiling():
        return item
    if isinstance(item, _HOST_INDICES):
        item = torch.tensor(item, device="cpu")
        item = item.long() if item.dtype in (torch.int8, torch.int16) else item
    return int(item) if _is_index_tensor(item) and not item.ndim else item


def _is_index_tensor(item: object) -> bool:
    is_tensor = isinstance(item, Tensor) and (is_compiling() or is_ordinary(item))
    return is_tensor and item.dtype in _INDEX_DTYPES  # type: ignore[attr-defined]


def _as_words(tensor: Tensor) -> Tensor:
    """`tensor` in a dtype that the kernel can copy, since the meaning of the bits is no matter."""
    if tensor.dtype in KERNEL_DTYPES or tensor.is_quantized:
        return tensor
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.view(_WORDS[tensor.itemsize])


@cached
def _has_nan(dtype: torch.dtype) -> bool:
    """Whether a value with every bit set is NaN, as in all floats but a few of 8 bits or fewer."""
    return dtype.is_complex or (
        dtype.is_floating_point and not any(kind in str(dtype) for kind in ("fnuz", "float4"))
    )


def _gather(
    source: Tensor, dims: list[int], indices: list[Tensor], validate: bool, as_torch: bool = False
) -> Tensor:
    words = _as_words(source)
    if not use_kernel(words):
        return reference.gather(source, dims, indices)
    asserts = as_torch or not (validate or _has_nan(source.dtype))
    plan = _plan(describe(words), tuple(dims), asserts, *map(describe, indices))
    result = plan(words, *indices)
    if validate:
        synchronize(source.device)
        raise_pending_fault()
    if source.is_complex():
        return result.view(source.dtype).squeeze(-1).detach()  # Autograd would guard a view.
    return result if words is source else result.view(source.dtype)


@cached
def _plan(
    source: Description, dims: tuple[int, ...], asserts: bool, *indices: Description
) -> "GatherPlan":
    from flatout.ops.indexing.plan import GatherPlan

    return GatherPlan(Layout(*source), dims, [Layout(*each) for each in indices], asserts)


@torch.library.custom_op("flatout::index", mutates_args=())
def _gather_op(source: Tensor, dims: list[int], indices: list[Tensor], validate: bool) -> Tensor:
    raise_pending_fault()
    return _gather(source, dims, indices, validate).contiguous()


@_gather_op.register_fake
def _(source: Tensor, dims: list[int], indices: list[Tensor], validate: bool) -> Tensor:
    return source.new_empty(torch.ops.aten.index(source, reference.spread(dims, indices)).shape)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, source: Tensor, dims: list[int], validate: bool, *indices: Tensor
    ) -> Tensor:
        ctx.shape, ctx.dims = source.shape, dims
        ctx.has_kernels = not is_compiling() and use_kernel(_as_words(source))
        ctx.save_for_backward(*indices)
        return (_gather_op if is_compiling() else _gather)(source, dims, list(indices), validate)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        indices = ctx.saved_tensors
        source_grad = None
        if ctx.has_kernels and ctx.dims == [0] and not torch.is_grad_enabled():
            source_grad = sum_rows(grad, indices[0], ctx.shape[0], wraps=True)
        if source_grad is None:
            wrap = _wrap if ctx.has_kernels else reference.wrap
            wrapped = [wrap(x, ctx.shape[dim]) for dim, x in zip(ctx.dims, indices, strict=True)]
            source_grad = reference.gather_backward(grad, ctx.shape, ctx.dims, wrapped)
        return source_grad, None, None, *[None] * len(indices)


_apply_gather = apply_without_functorch(_Gather)


def _wrap(indices: Tensor, size: int) -> Tensor:
    """`reference.wrap`, in one launch."""
    if not (indices.numel() and is_ordinary(indices) and (indices.is_cuda or interpreting())):
        return reference.wrap(indices, size)
    return _wrap_plan(describe(indices), size)(indices)


@cached
def _wrap_plan(indices: Description, size: int) -> "WrapPlan":
    from flatout.ops.indexing.plan import WrapPlan

    return WrapPlan(Layout(*indices), size)


def _gather_rows(source: Tensor, indices: Tensor) -> Tensor:
    return _apply_gather(source, [0], False, indices)


def _replacement(source: Tensor, indices: list[Tensor | None]) -> Tensor | None:
    dims = [dim for dim, each in enumerate(indices) if each is not None]
    tensors = [each for each in indices if each is not None]
    is_covered = dims and dims[-1] < source.ndim and all(map(_is_index_tensor, tensors))
    if not (is_covered and use_kernel(_as_words(source))):
        return None
    return _gather(source, dims, tensors, validate=False, as_torch=True)


REPLACEMENTS: Replacements = {"index.Tensor": _replacement}
