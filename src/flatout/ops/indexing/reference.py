"""`x[indices]` and its gradient in plain PyTorch, and checks on the host of the indices' range."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flatout.runtime.device import is_capturing

_embedding_backward = torch.ops.aten.embedding_dense_backward.default


def gather(source: Tensor, dims: list[int], indices: list[Tensor]) -> Tensor:
    if not is_capturing(source.device):
        for dim, each in zip(dims, indices, strict=True):
            check_extremes(each, dim, source.shape[dim])
    return torch.ops.aten.index(source, spread(dims, indices))


def wrap(indices: Tensor, size: int) -> Tensor:
    """Indices counted from the front, with `size` in place of a bad one."""
    clamped = indices.clamp(-size, size - 1)
    return torch.where(clamped == indices, clamped % max(size, 1), size)


def gather_backward(
    grad: Tensor, shape: Sequence[int], dims: list[int], wrapped: list[Tensor]
) -> Tensor:
    """torch's scatter would kill the context on a bad index, so those go to an extra slot."""
    if dims == [0] and len(shape) > 1 and grad.is_floating_point() and grad.numel():
        # For a few thousand indices this is one launch, where `index_put_` makes a dozen.
        rows = grad if len(shape) == 2 else grad.flatten(wrapped[0].ndim)
        ids = wrapped[0] if wrapped[0].device == grad.device else wrapped[0].to(grad.device)
        sums = _embedding_backward(rows, ids, shape[0] + 1, -1, False)[:-1]
        return sums if len(shape) == 2 else sums.view(shape)
    padded = [size + (dim in dims) for dim, size in enumerate(shape)]
    sums = torch.ops.aten.index_put_(grad.new_zeros(padded), spread(dims, wrapped), grad, True)
    return sums[tuple(slice(size) for size in shape)]


def spread(dims: list[int], indices: list[Tensor]) -> list[Tensor | None]:
    """Indices as ATen takes them, with None for the dimensions that are kept whole."""
    return [indices[dims.index(dim)] if dim in dims else None for dim in range(dims[-1] + 1)]


def check_values(values: list[int], dim: int, size: int) -> None:
    for value in values:
        if not -size <= value < size:
            raise IndexError(
                f"indices holds {value} for dimension {dim}; it must be in [{-size}, {size - 1}]"
            )


def check_extremes(indices: Tensor, dim: int, size: int) -> None:
    if indices.numel():
        check_values([int(end) for end in indices.aminmax()], dim, size)
