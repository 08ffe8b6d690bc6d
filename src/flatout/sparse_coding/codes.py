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


class SparseRows:
    """Gathers dense chunks of rows into one sparse matrix, with the dtype and device of `like`.

    Its buffers double. A list of small parts would pin the gaps that the dense chunks leave in the
    host's heap, until the process was as large as if they had all been kept.
    """

    def __init__(self, like: Tensor) -> None:
        self._shape = like.shape
        self._indices, self._values = like.new_empty(2, 0, dtype=torch.int64), like.new_empty(0)
        self._count = 0

    def append(self, first_row: int, chunk: Tensor) -> None:
        rows, atoms = chunk.nonzero(as_tuple=True)
        start, stop = self._count, self._count + len(rows)
        if stop > len(self._values):
            indices, values = self._indices[:, :start], self._values[:start]
            self._indices, self._values = indices.new_empty(2, 2 * stop), values.new_empty(2 * stop)
            self._indices[:, :start], self._values[:start] = indices, values
        self._indices[0, start:stop].copy_(rows + first_row)
        self._indices[1, start:stop].copy_(atoms)
        self._values[start:stop].copy_(chunk[rows, atoms])
        self._count = stop

    def finish(self) -> Tensor:
        indices, values = self._indices[:, : self._count], self._values[: self._count]
        return _coalesced(indices.contiguous(), values.clone(), self._shape)


def _coalesced(indices: Tensor, values: Tensor, shape: tuple[int, ...]) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=True, check_invariants=False
    )
