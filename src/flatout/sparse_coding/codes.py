"""Steps on codes that may be dense or sparse. Sparse ones come back as coalesced COO."""

import torch
from torch import Tensor


def reshaped(codes: Tensor, *shape: int) -> Tensor:
    if codes.layout == torch.strided:
        return codes.reshape(shape)
    codes = codes.to_sparse_coo().coalesce()
    if codes.shape == shape:
        return codes
    places = torch.zeros_like(codes.indices()[0])
    for size, index in zip(codes.shape, codes.indices(), strict=True):
        places = places * size + index
    indices = torch.stack(torch.unravel_index(places, shape))
    return _coalesced(indices, codes.values(), shape)


def rows_of(codes: Tensor, rows: slice) -> Tensor:
    """`codes[rows]`, of a matrix that `reshaped` has made."""
    if not codes.is_sparse:
        return codes[rows]
    indices = codes.indices()
    first, last = torch.searchsorted(indices[0], indices.new_tensor([rows.start, rows.stop]))
    within = indices[:, first:last] - indices.new_tensor([[rows.start], [0]])
    return _coalesced(within, codes.values()[first:last], (rows.stop - rows.start, codes.shape[1]))


def scaled(codes: Tensor, factors: Tensor) -> Tensor:
    """Each row times its one of `factors`, which are `[..., 1]`."""
    if codes.layout == torch.strided:
        return codes * factors
    codes = codes.to_sparse_coo().coalesce()
    values = codes.values() * factors[..., 0][tuple(codes.indices()[:-1])]
    return _coalesced(codes.indices(), values, codes.shape)


def _coalesced(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=False
    )
