"""Operations along one axis of a stack of tensors `[count, *shape]`.

Axes are numbered within `shape`. A factor is a matrix `[count, side, side]`, or the diagonal
`[count, side]` of one.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from flatout.optim.matrix.products import Triangle, product
from flatout.runtime.precision import wide_dtype, working_dtype

# A Gram matrix of one tile gets a single program, so a long sum is cut into this many elements.
_SUM_LENGTH = 4096
_ONE_TILE = 128


def unfold(stack: Tensor, axis: int) -> Tensor:
    """`[count, side, the rest]`: a view for the first and the last axis, else a copy."""
    return stack.movedim(axis + 1, 1).reshape(len(stack), stack.shape[axis + 1], -1)


def multiply(stack: Tensor, axis: int, factor: Tensor, triangle: Triangle = None) -> None:
    """Multiply every vector of `stack` that runs along `axis` by `factor`, in place."""
    if factor.ndim == 2:
        stack.movedim(axis + 1, 1).mul_(factor[(..., *[None] * (stack.ndim - 2))])
        return
    vectors = unfold(stack, axis)
    product(factor, vectors, out=vectors, triangles=(triangle, None))
    if vectors.data_ptr() != stack.data_ptr():
        moved = stack.movedim(axis + 1, 1)
        moved.copy_(vectors.view(moved.shape))


def gram(stack: Tensor, axis: int, **terms: Any) -> Tensor:
    """The contraction of each tensor with itself over all other axes. `terms` go to `product`."""
    vectors = unfold(stack, axis)
    count, side, length = vectors.shape
    pieces = 1
    while side <= _ONE_TILE and length % (2 * pieces) == 0 and length > pieces * _SUM_LENGTH:
        pieces *= 2
    if pieces == 1:
        return product(vectors, vectors.mT, symmetric=True, **terms)
    vectors = vectors.unflatten(2, (pieces, -1)).transpose(1, 2).flatten(0, 1)
    total = product(vectors, vectors.mT, symmetric=True).unflatten(0, (count, pieces)).sum(1)
    identity = torch.eye(side, dtype=stack.dtype, device=stack.device)
    return product(total, identity.expand_as(total), symmetric=True, **terms)


def gram_diagonal(stack: Tensor, axis: int) -> Tensor:
    others = [dim for dim in range(1, stack.ndim) if dim != axis + 1]
    return (torch.linalg.vector_norm(stack, dim=others) if others else stack).square()


def largest_entry(stack: Tensor) -> Tensor:
    """The largest magnitude in each tensor, raised where need be so that it can divide."""
    largest = torch.linalg.vector_norm(stack.flatten(1), ord=torch.inf, dim=1)
    return largest.clamp_min(torch.finfo(stack.dtype).tiny)


def balance(factors: Iterable[Tensor]) -> None:
    """Give the factors equal largest entries, keeping their Kronecker product."""
    factors = list(factors)
    if len(factors) < 2:
        return
    wide = wide_dtype(factors[0].device)
    logarithms = torch.stack([largest_entry(factor).to(wide) for factor in factors]).log()
    for factor, scale in zip(factors, (logarithms.mean(0) - logarithms).exp(), strict=True):
        factor.flatten(1).mul_(scale.to(working_dtype(factor.dtype))[:, None])


def select_rows(stack: Tensor, order: Tensor) -> Tensor:
    """Each matrix's rows in its own `order`, copied whole."""
    count, rows, _ = stack.shape
    first_rows = torch.arange(0, count * rows, rows, device=stack.device)[:, None]
    return stack.flatten(0, 1)[order + first_rows]
