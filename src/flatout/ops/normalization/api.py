"""The public norms. Statistics are in fp32, whatever the dtypes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flatout.ops.differentiable import (
    TwoPasses,
    autocast_dtype,
    beats_eager,
    described,
    result_like_torch,
    suits_kernels,
)
from flatout.ops.layout import Layout, describe
from flatout.ops.routing import attempted, fall_back
from flatout.runtime.cache import cached
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements

_NARROWEST_FOR_EAGER = 512  # It gives a whole block of threads to each row.
_SMALLEST_PLANE = 256


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """(x − mean) / √(variance + eps) · weight + bias, as `torch.nn.functional.layer_norm`.

    Args:
        input: A floating-point tensor of any layout.
        normalized_shape: Its last sizes, over which the moments are taken. Rows of more than 8,192
            elements go to torch.
        weight: A factor, of that shape.
        bias: A term, of that shape.
        eps: Added to the variance.
    """
    raise_pending_fault()
    arguments: Any = (input, normalized_shape, weight, bias, eps)
    result = attempted(_layer_norm, *arguments)
    return fall_back(functional.layer_norm, *arguments) if result is None else result


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """x / √(mean x² + eps) · weight, as `torch.nn.functional.rms_norm`.

    The arguments are those of `layer_norm`. By default `eps` is that of float32.
    """
    raise_pending_fault()
    arguments: Any = (input, normalized_shape, weight, eps)
    result = attempted(_rms_norm, *arguments)
    return fall_back(functional.rms_norm, *arguments) if result is None else result


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each sample's groups of channels, as `torch.nn.functional.group_norm`.

    Args:
        input: A floating-point tensor [N, C, ...] of any layout.
        num_groups: A divisor of C.
        weight: A factor [C].
        bias: A term [C].
        eps: Added to the variance.
    """
    raise_pending_fault()
    arguments: Any = (input, num_groups, weight, bias, eps)
    result = attempted(_group_norm, *arguments)
    return fall_back(functional.group_norm, *arguments) if result is None else result


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel over the batch, as `torch.nn.functional.batch_norm`.

    Args:
        input: A floating-point tensor [N, C, ...] of any layout.
        running_mean: [C]. In training it is updated in place, and may be None.
        running_var: The same for the unbiased variance.
        weight: A factor [C].
        bias: A term [C].
        training: Whether to use the batch's moments, and not the running ones.
        momentum: The batch's share of the updated moments.
        eps: Added to the variance.
    """
    raise_pending_fault()
    tensors = (input, weight, bias, running_mean, running_var)
    result = attempted(_batch_norm, *tensors, training, momentum, eps)
    if result is not None:
        return result
    others = (running_mean, running_var, weight, bias, training, momentum, eps)
    return fall_back(functional.batch_norm, input, *others)


def _layer_norm(
    input: Tensor,
    shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor | None:
    return _row_norm(True, input, shape, weight, bias, eps)


def _rms_norm(
    input: Tensor, shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    return _row_norm(False, input, shape, weight, None, eps)


def _row_norm(
    centres: bool, input: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor | None:
    if not (suits_kernels(input, weight, bias) and isinstance(shape, list | tuple) and shape):
        return None
    if input.shape[-len(shape) :] != tuple(shape) or not _fit(tuple(shape), eps, weight, bias):
        return None
    width = math.prod(shape)
    slowness = max(_NARROWEST_FOR_EAGER / width, 4 if width % 4 else 1)
    if not beats_eager(slowness, input, weight, bias):
        return None
    descriptions = describe(input), described(weight), described(bias)
    plan = _row_plan(centres, len(shape), float(eps), autocast_dtype(input.device), *descriptions)
    return plan(input, *_contiguous(weight, bias)) if plan else None


@cached
def _row_plan(
    centres: bool, rank: int, eps: float, _autocast: object, *descriptions: Any
) -> TwoPasses | None:
    from flatout.ops.normalization.plan import WIDEST_ROW, RowNormPlan

    def in_torch(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        shape = list(x.shape[-rank:])
        if centres:
            return functional.layer_norm(x, shape, weight, bias)
        return functional.rms_norm(x, shape, weight)

    source = Layout(*descriptions[0])
    if math.prod(source.shape[-rank:]) > WIDEST_ROW:
        return None
    target = result_like_torch(source.shape, in_torch, *descriptions)
    return target and RowNormPlan(source, target, rank, centres, eps)


def _group_norm(
    input: Tensor,
    groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Tensor | None:
    if not (suits_kernels(input, weight, bias) and input.ndim >= 2 and type(groups) is int):
        return None
    if groups < 1 or input.shape[1] % groups or input.numel() == groups:
        return None
    return _channel_norm(groups, False, 0.0, eps, input, weight, bias, None, None)


def _batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    means: Tensor | None,
    variances: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool = True,
) -> Tensor | None:
    if not (suits_kernels(input, weight, bias, means, variances) and input.ndim >= 2):
        return None
    running = [each for each in (means, variances) if each is not None]
    is_covered = (
        type(training) is bool
        and type(momentum) in (int, float)
        and len(running) in ((0, 2) if training else (2,))
        and all(each.is_contiguous() and not each.requires_grad for each in running)
        and not (training and input.numel() == input.shape[1])
    )
    if not is_covered:
        return None
    return _channel_norm(
        None, not training, float(momentum), eps, input, weight, bias, means, variances
    )


def _channel_norm(
    groups: int | None, frozen: bool, momentum: float, eps: float, input: Tensor, *others: Any
) -> Tensor | None:
    if not _fit((input.shape[1],), eps, *others):
        return None
    slowness = 2 if input.stride(1) == 1 and groups is None else 3
    if groups is not None and input.stride(1) > 1 and math.prod(input.shape[2:]) < _SMALLEST_PLANE:
        slowness = 0
    if not beats_eager(slowness, input, *others):
        return None
    descriptions = describe(input), *map(described, others)
    plan = _channel_plan(groups, frozen, float(eps), autocast_dtype(input.device), *descriptions)
    return plan(input, *_contiguous(*others), momentum) if plan else None


@cached
def _channel_plan(
    groups: int | None, frozen: bool, eps: float, _autocast: object, *descriptions: Any
) -> TwoPasses | None:
    from flatout.ops.normalization.plan import MOST_MEMBERS, ChannelNormPlan

    def in_torch(x: Tensor, weight: Any, bias: Any, means: Any, variances: Any) -> Tensor:
        if groups is not None:
            return torch.group_norm(x, 1, weight, bias)
        return functional.batch_norm(x, means, variances, weight, bias, not frozen)

    source = Layout(*descriptions[0])
    if groups is not None and source.shape[1] // groups > MOST_MEMBERS:
        return None
    target = result_like_torch(source.shape, in_torch, *descriptions)
    return target and ChannelNormPlan(source, target, groups, frozen, eps)


def _fit(shape: tuple[int, ...], eps: object, *tensors: Tensor | None) -> bool:
    is_positive = isinstance(eps, int | float) and eps > 0
    present = (each for each in tensors if each is not None)
    return is_positive and all(x.shape == shape and x.dtype in KERNEL_FLOATS for x in present)


def _contiguous(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if each is None else each.contiguous() for each in tensors]


COMPOSITES: Replacements = {
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    "group_norm": _group_norm,
    "batch_norm": _batch_norm,
}
