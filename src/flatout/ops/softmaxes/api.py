"""The public `softmax`, `log_softmax`, `logsumexp` and `cross_entropy`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flatout.ops.differentiable import (
    TwoPasses,
    autocast_dtype,
    beats_eager,
    result_like_torch,
    suits_kernels,
)
from flatout.ops.layout import Description, Layout, dense, describe
from flatout.ops.routing import attempted, fall_back, plain_dim, takes_aliases
from flatout.runtime.cache import cached
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements

_REDUCTIONS = ("none", "mean", "sum")  # In the order in which ATen numbers them.


@takes_aliases
def softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """exp x / Σ exp x along a dimension, as `torch.softmax`.

    Args:
        input: A floating-point tensor of any shape and layout.
        dim: The dimension that sums to 1.
        dtype: What `input` is cast to first, and the result's. A wider one costs no copy.

    Returns:
        A contiguous tensor of the shape of `input`.
    """
    raise_pending_fault()
    result = attempted(_softmax, input, dim, dtype)
    return fall_back(torch.softmax, input, dim, dtype) if result is None else result


@takes_aliases
def log_softmax(input: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """x − log Σ exp x along a dimension, as `torch.log_softmax`. The arguments are `softmax`'s."""
    raise_pending_fault()
    result = attempted(_softmax, input, dim, dtype, "log_softmax")
    return fall_back(torch.log_softmax, input, dim, dtype) if result is None else result


@takes_aliases
def logsumexp(
    input: Tensor, dim: int | Sequence[int], keepdim: bool = False, *, out: Tensor | None = None
) -> Tensor:
    """log Σ exp x without overflow, as `torch.logsumexp`.

    Args:
        input: A tensor of any shape and layout.
        dim: One dimension or several.
        keepdim: Whether those stay in the result, with size 1.
        out: Where to write the result. With it, the call is torch's.
    """
    raise_pending_fault()
    result = attempted(_logsumexp, input, dim, keepdim) if out is None else None
    return fall_back(torch.logsumexp, input, dim, keepdim, out=out) if result is None else result


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits, as `torch.nn.functional.cross_entropy`.

    A large call reads the logits once in each pass, sums in fp32, and makes nothing of the logits'
    size but their gradient. As in torch, a bad class on the GPU is a fatal assert.

    Args:
        input: Logits [C], [N, C] or [N, C, ...], in any layout.
        target: int64 classes, shaped as `input` without C. Probabilities go to torch.
        weight: A factor [C] for each class.
        size_average: torch's old form of `reduction`. With it, the call is torch's.
        ignore_index: A target that adds no loss, and does not count towards the mean.
        reduce: As `size_average`.
        reduction: `"mean"`, `"sum"` or `"none"`.
        label_smoothing: The share of each target that is spread over all classes.
    """
    raise_pending_fault()
    loss = None
    if size_average is None and reduce is None and reduction in _REDUCTIONS:
        number = _REDUCTIONS.index(reduction)
        arguments = (input, target, weight, number, ignore_index, label_smoothing)
        loss = attempted(_cross_entropy, *arguments)
    if loss is not None:
        return loss
    options = (size_average, ignore_index, reduce, reduction, label_smoothing)
    return fall_back(functional.cross_entropy, input, target, weight, *options)


def _softmax(
    input: Tensor, dim: int, dtype: torch.dtype | None = None, kind: str = "softmax"
) -> Tensor | None:
    if not (suits_kernels(input) and dtype in (None, *KERNEL_FLOATS)):
        return None
    if not input.ndim:
        result = _softmax(input[None], plain_dim(dim, input), dtype, kind)
        return None if result is None else result[0]
    dim = plain_dim(dim, input)
    if not beats_eager(2 if input.stride(dim) == 1 else 8, input):
        return None
    if dtype not in (None, input.dtype, torch.float32):
        input = input.to(dtype)
    plan = _softmax_plan(kind, describe(input), dim, dtype, autocast_dtype(input.device))
    return plan(input) if plan else None


@cached
def _softmax_plan(
    kind: str, description: Description, dim: int, dtype: torch.dtype | None, _autocast: object
) -> TwoPasses | None:
    from flatout.ops.softmaxes.plan import SoftmaxPlan

    source = Layout(*description)
    in_torch = functools.partial(getattr(torch, kind), dim=dim, dtype=dtype)
    target = result_like_torch(source.shape, in_torch, description)
    return target and SoftmaxPlan(kind, source, dim, target.dtype)


def _logsumexp(input: Tensor, dim: Any, keepdim: bool = False) -> Tensor | None:
    if not (suits_kernels(input) and input.ndim and type(keepdim) is bool):
        return None
    dims = [plain_dim(each, input) for each in (dim if isinstance(dim, list | tuple) else [dim])]
    if not dims or len(set(dims)) < len(dims) or not beats_eager(4, input):
        return None
    plan = _logsumexp_plan(describe(input), tuple(dims), keepdim, autocast_dtype(input.device))
    return plan(input) if plan else None


@cached
def _logsumexp_plan(
    description: Description, dims: tuple[int, ...], keepdim: bool, _autocast: object
) -> TwoPasses | None:
    from flatout.ops.softmaxes.plan import LogSumExpPlan

    source = Layout(*description)
    like = result_like_torch(source.shape, lambda x: x.logsumexp(dims, True), description)
    sizes = enumerate(source.shape)
    shape = [1 if dim in dims else size for dim, size in sizes if keepdim or dim not in dims]
    return like and LogSumExpPlan(source, dims, dense(shape, like.dtype, source.device))


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    reduction: int = 1,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
) -> Tensor | None:
    if target is None or not (suits_kernels(input, target, weight) and input.ndim):
        return None
    shape = list(input.shape)
    classes = shape.pop(min(input.ndim - 1, 1))
    is_covered = (
        (target.dtype, list(target.shape)) == (torch.int64, shape)
        and (weight is None or (weight.shape == (classes,) and not weight.requires_grad))
        and type(ignore_index) is int
        and abs(ignore_index) < 2**63
        and type(label_smoothing) in (int, float)
        and 0 <= label_smoothing <= 1
        and beats_eager(2 if input.ndim <= 2 else 4, input)
    )
    if not is_covered:
        return None
    options = (ignore_index, _REDUCTIONS[reduction], float(label_smoothing))
    weight_dtype = None if weight is None else weight.dtype
    plan = _loss_plan(describe(input), weight_dtype, autocast_dtype(input.device), *options)
    weights = None if weight is None else weight.float().contiguous()
    return plan(input, target.contiguous(), weights) if plan else None


@cached
def _loss_plan(
    description: Description, weight_dtype: torch.dtype | None, _autocast: object, *options: Any
) -> TwoPasses | None:
    from flatout.ops.softmaxes.plan import CrossEntropyPlan

    logits = Layout(*description)
    stand_ins = [((1, 1), logits.dtype), ((1,), torch.int64), ((1,), weight_dtype)]
    described = (
        dense(shape, dtype, logits.device) if dtype else None for shape, dtype in stand_ins
    )
    loss = result_like_torch((), functional.cross_entropy, *described)
    return loss and CrossEntropyPlan(logits, loss.dtype, weight_dtype is not None, *options)


COMPOSITES: Replacements = {
    "softmax.int": _softmax,
    "log_softmax.int": functools.partial(_softmax, kind="log_softmax"),
    "logsumexp": _logsumexp,
    "cross_entropy_loss": _cross_entropy,
}
