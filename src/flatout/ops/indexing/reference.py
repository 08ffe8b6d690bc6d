"""`x[indices]` and its gradient in plain PyTorch, and checks on the host of the indices' range."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flatout.runtime.device import is_capturing


def gather(source: Tensor, dims: list[int], indices: list[Tensor]) -> Tensor:
    if not is_capturing(source.device):
        for dim, each in zip(dims, indices, strict=True):
            check_extremes(each, dim, source.shape[dim])
    return torch.ops.aten.index(source, spread(dims, indices))


def gather_backward(
    grad: Tensor, shape: Sequence[int], dims: list[int], indices: Sequence[Tensor]
) -> Tensor:
    """torch's scatter would kill the context on a bad index, so those go to an extra slot."""
    padded, targets = list(shape), []
    for dim, each in zip(dims, indices, strict=True):
        size = shape[dim]
        padded[dim] += 1
        clamped = each.clamp(-size, size - 1)
        targets.append(torch.where(clamped == each, clamped % max(size, 1), size))
    if dims == [0] and len(shape) > 1 and grad.is_floating_point() and grad.numel():
        # For a few thousand indices this is one launch, where `index_put_` makes a dozen.
        rows = grad.reshape(targets[0].numel(), -1)
        flat = targets[0].to(grad.device).flatten()
        sums = torch.ops.aten.embedding_dense_backward(rows, flat, padded[0], -1, False)
        return sums[: shape[0]].view(shape)
    sums = torch.ops.aten.index_put_(grad.new_zeros(padded), spread(dims, targets), grad, True)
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
