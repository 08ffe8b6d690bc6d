"""The public `index_add`, and the sums behind the gradients of `x[ids]` and `embedding`."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    KernelMode,
    attempted,
    fall_back,
    has_at_least,
    needs_grad,
    plain_dim,
    share_memory,
    takes_aliases,
)
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.dispatch import PLAIN_TYPES, is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements

if TYPE_CHECKING:
    from flatout.ops.scatter.plan import ScatterPlan

# With less, sorting costs more than torch's atomics do.
FEWEST_ELEMENTS, _NARROWEST_SLICE = 2**24, 32
_MOST = 2**31 - 2**10  # Of ids, and of places for them. The sort counts in 32 bits.


@takes_aliases
def index_add(
    input: Tensor,
    dim: int,
    index: Tensor,
    source: Tensor,
    *,
    alpha: float = 1,
    out: Tensor | None = None,
) -> Tensor:
    """`input`, with `alpha` times each slice of `source` added where `index` says.

    This is `torch.index_add`. A large call takes as long however often an index repeats, sums in
    fp32, and repeats bit for bit. As in torch, a bad index on the GPU is a fatal assert.

    Args:
        input: A floating-point tensor of any shape and layout.
        dim: The dimension that is indexed.
        index: An int64 or int32 vector, with a place in `input` for each slice of `source`.
        source: Shaped as `input`, but for `dim`.
        alpha: The factor of `source`.
        out: Where to write the result. With it, the call is torch's.
    """
    raise_pending_fault()
    is_plain = type(source) in PLAIN_TYPES and out is None and not is_compiling()
    if is_plain and has_at_least(FEWEST_ELEMENTS, source) and is_ordinary(input):
        if needs_grad(input, source):
            with KernelMode(REPLACEMENTS):
                return torch.index_add(input, dim, index, source, alpha=alpha)
        if (result := attempted(_index_add, input, dim, index, source, alpha)) is not None:
            return result
    return fall_back(torch.index_add, input, dim, index, source, alpha=alpha, out=out)


def sum_rows(rows: Tensor, ids: Tensor, size: int, wraps: bool = False) -> Tensor | None:
    """`size` sums of the slices of `rows`, whose leading shape is that of `ids`; or None.

    An id that is out of range is passed over. If it `wraps`, it may be negative.
    """
    return attempted(_sum_rows, rows, ids, size, wraps)


def _sum_rows(
    rows: Tensor, ids: Tensor, size: int, wraps: bool, skipped: int = -1
) -> Tensor | None:
    if not (_suit_kernels(rows, ids) and rows.shape[: ids.ndim] == ids.shape and 0 < size < _MOST):
        return None
    from flatout.ops.scatter.plan import Keys, started

    source = rows.reshape(ids.numel(), *rows.shape[ids.ndim :])
    sums = started((size, *source.shape[1:]), source, copies=False)
    _plan_for(sums, source)(sums, ids.flatten(), source, Keys(size, wraps, skipped))
    return sums


def _suit_kernels(source: Tensor, ids: Any) -> bool:
    return (
        has_at_least(FEWEST_ELEMENTS, source)
        and is_ordinary(source)
        and is_ordinary(ids)
        and source.dtype in KERNEL_FLOATS
        and use_kernel(source)
        and ids.dtype in (torch.int64, torch.int32)
        and ids.device == source.device
        and source.numel() > 0
        and ids.numel() < _MOST
        and (source.numel() >= _NARROWEST_SLICE * ids.numel() or current_backend() == "triton")
    )


def _can_add(target: Tensor, dim: int, ids: Tensor, source: Tensor) -> bool:
    return (
        _suit_kernels(source, ids)
        and (target.dtype, target.device, ids.ndim) == (source.dtype, source.device, 1)
        and target.numel() > 0
        and max(target.shape, default=0) < _MOST
        and source.shape == (*target.shape[:dim], len(ids), *target.shape[dim + 1 :])
    )


def _can_overwrite(target: Tensor, *others: Tensor) -> bool:
    return all(target.stride()) and not any(share_memory(target, other) for other in others)


def _index_add(
    input: Tensor,
    dim: int,
    ids: Tensor,
    source: Tensor,
    alpha: Any = 1,
    in_place: bool = False,
    wraps: bool = False,
) -> Tensor | None:
    dim = plain_dim(dim, input)
    if not (_can_add(input, dim, ids, source) and type(alpha) in (int, float)):
        return None
    if in_place and not _can_overwrite(input, ids, source):
        return None
    from flatout.ops.scatter.plan import Keys, started

    result = input if in_place else started(input.shape, input, copies=True)
    target, source = result.movedim(dim, 0), source.movedim(dim, 0)
    keys = Keys(len(target), wraps, asserts=True)
    _plan_for(target, source)(target, ids, source, keys, float(alpha))
    return result


def _plan_for(target: Tensor, source: Tensor) -> "ScatterPlan":
    return _plan(describe(target), source.stride())


@cached
def _plan(description: Description, source_strides: tuple[int, ...]) -> "ScatterPlan":
    from flatout.ops.scatter.plan import ScatterPlan

    target = Layout(*description)
    return ScatterPlan(target, target._replace(strides=source_strides))


def _embedding_backward(
    grad: Tensor, ids: Tensor, size: int, padding_idx: int, by_frequency: bool
) -> Tensor | None:
    if by_frequency or grad.ndim != ids.ndim + 1 or padding_idx >= size:
        return None
    return _sum_rows(grad, ids, size, False, padding_idx)  # The forward pass has checked them.


def _index_put(
    target: Tensor, indices: Sequence[Any], values: Tensor, accumulate: bool = False, *_: bool
) -> Tensor | None:
    """The form that the gradient of `x[ids]` takes."""
    if not (accumulate and len(indices) == 1 and target.ndim and _suit_kernels(values, indices[0])):
        return None
    (ids,) = indices
    if values.shape != (*ids.shape, *target.shape[1:]) or not _can_overwrite(target, ids, values):
        return None
    source = values.reshape(ids.numel(), *target.shape[1:])
    return _index_add(target, 0, ids.flatten(), source, in_place=True, wraps=True)


REPLACEMENTS: Replacements = {
    "index_add": _index_add,
    "index_add_": functools.partial(_index_add, in_place=True),
    "embedding_dense_backward": _embedding_backward,
    "_index_put_impl_": _index_put,
}
