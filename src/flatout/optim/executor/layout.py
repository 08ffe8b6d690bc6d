"""The order in which a parameter's elements are walked. Its state and gradient must share it."""

import torch
from torch import Tensor

Strides = tuple[int, ...]


def walking_strides(param: Tensor, *, row_major: bool) -> Strides:
    """Gapless strides, with the dimensions in the parameter's own order unless `row_major`."""
    order = list(range(param.ndim))
    if not (row_major or param.is_contiguous()):
        order.sort(key=param.stride, reverse=True)
    strides, covered = [0] * param.ndim, 1
    for dim in reversed(order):
        strides[dim] = covered
        covered *= max(param.shape[dim], 1)
    return tuple(strides)


def has_strides(tensor: Tensor, strides: Strides) -> bool:
    """Whether `tensor` holds its plain values in that order."""
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    actual = tensor.stride()
    return actual == strides or all(
        size == 1 or own == wanted
        for size, own, wanted in zip(tensor.shape, actual, strides, strict=True)
    )


def with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    """`tensor`, or a copy if it is not laid out so."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if has_strides(tensor, strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def flat(tensor: Tensor) -> Tensor:
    """A gapless tensor's real numbers, in memory order."""
    elements = tensor.detach().as_strided((tensor.numel(),), (1,))
    return torch.view_as_real(elements).view(-1) if tensor.is_complex() else elements
