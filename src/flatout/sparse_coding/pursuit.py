"""Orthogonal matching pursuit for many rows at once, in plain PyTorch."""

import math
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from flatout.runtime.backend import current_backend
from flatout.runtime.checks import check_integer, check_number
from flatout.runtime.device import is_capturing
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.precision import without_autocast
from flatout.sparse_coding.chunks import solve_in_chunks
from flatout.sparse_coding.problem import Solution, check_dictionary, check_rows, empty_solution

# Of scratch for one chunk of rows.
_CPU_ELEMENTS = 1 << 22
_GPU_ELEMENTS = 1 << 27


@dataclass(frozen=True, eq=False)
class OmpResult:
    """What `omp` returns, on the device of `x`.

    Attributes:
        codes: `[..., K]`. float64 if `x` or the dictionary is, and otherwise float32.
        residual: `[...]`, ‖x − dictionary·codes‖.
        nonzeros: `[...]`, int32: how many atoms each row took.
    """

    codes: Tensor
    residual: Tensor
    nonzeros: Tensor


def omp(
    x: Tensor,
    dictionary: Tensor,
    nonzeros: int | None = None,
    tol: float | None = None,
    *,
    chunk_rows: int | None = None,
    progress: bool = True,
) -> OmpResult:
    """Orthogonal matching pursuit (Pati, Rezaiifar and Krishnaprasad, 1993) for each row of `x`.

    A step adds the atom at the smallest angle to the row's residual, and fits all the row's atoms
    to it by least squares. A row also stops once no atom can lower its residual. One with NaN or
    infinity gets NaN codes, and changes no other row. The result has no gradient.

    Args:
        x: `[..., d]`, on the dictionary's device or in host memory.
        dictionary: `[d, K]`: atoms are columns, of any norm. The work is done on its device.
        nonzeros: The most atoms that a row may take, from 1 to K.
        tol: Stop a row when its residual's norm is at most this. On a GPU, each step then waits
            for the device. Give this, `nonzeros` or both.
        chunk_rows: How many rows to solve at a time. On a GPU, the default takes about 512 MB.
        progress: On a terminal, show a bar if there is more than one chunk.
    """
    solve = _omp_op if torch.compiler.is_compiling() else _omp
    with torch.no_grad():
        return OmpResult(*solve(x, dictionary, nonzeros, tol, chunk_rows, progress))


def _omp(
    x: Tensor,
    dictionary: Tensor,
    nonzeros: int | None,
    tol: float | None,
    chunk_rows: int | None,
    progress: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if nonzeros is None and tol is None:
        raise ValueError("nonzeros and tol are both None; give at least one")
    if tol is not None:
        check_number("tol", tol, at_least=0)
    return pursue(x, dictionary, nonzeros, tol, chunk_rows, progress, by_angle=True)


_omp_op = torch.library.custom_op("flatout::omp", _omp, mutates_args=())


@_omp_op.register_fake
def _empty_results(x: Tensor, dictionary: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """A solution's gap holds the residual's norm here, and its iterations the count of atoms."""
    return cast(
        tuple[Tensor, Tensor, Tensor], tuple(empty_solution(x, dictionary, codes_only=False))
    )


class _Support:
    """Each row's atoms so far, as an orthonormal basis and a triangle: atoms = triangleᵀ·basis.

    That keeps twice the digits of a Cholesky factor of their Gram matrix. A row that has stopped
    gets basis vectors of zero, so that all rows take the same steps.

    Attributes:
        atoms: `[K, d]`, at unit norm. `lengths` has their true norms.
        residual: `[rows, d]`, of rows that were scaled to a largest entry of 1, by `scales`.
        fit: The coordinates, in the basis, of what has been taken from the residual.
    """

    def __init__(self, x: Tensor, atoms: Tensor, lengths: Tensor, capacity: int) -> None:
        self.atoms, self.lengths, self.capacity = atoms, lengths, capacity
        self.scales = x.abs().amax(1).clamp_min(torch.finfo(x.dtype).tiny)
        self.residual = x / self.scales[:, None]
        self.basis = x.new_empty(len(x), capacity, x.shape[1])
        self.triangle = x.new_zeros(len(x), capacity, capacity)
        self.fit = x.new_zeros(len(x), capacity)
        self.indices = x.new_zeros(len(x), capacity, dtype=torch.int64)
        self.counts = x.new_zeros(len(x), dtype=torch.int32)
        self.is_running = self.scales.isfinite()
        self.size = 0
        self._eps = torch.finfo(x.dtype).eps
        self._noise = 4 * self._eps * self.residual.norm(dim=1)

    def add(self, indices: Tensor) -> Tensor:
        """Give each running row an atom, and return the new basis vectors."""
        size, vectors = self.size, self.atoms.index_select(0, indices)
        self.is_running &= torch.linalg.vecdot(vectors, self.residual).abs() > self._noise
        basis, column = self.basis[:, :size], self.triangle[:, :, size]
        for _ in range(2 if size else 0):  # One round of Gram-Schmidt leaves the rounding in.
            overlaps = (basis @ vectors[:, :, None]).mT
            vectors -= (overlaps @ basis)[:, 0]
            column[:, :size] += overlaps[:, 0]
        length = vectors.norm(dim=1)
        self.is_running &= length > self._eps**0.5
        column[:, size] = length.where(self.is_running, 1)
        self.basis[:, size] = (vectors / length[:, None]).where(self.is_running[:, None], 0)
        self.indices[:, size] = indices
        self.counts += self.is_running
        self.size += 1
        return self.basis[:, size]

    def write(self, solution: Solution) -> None:
        codes, residual, counts = solution
        assert residual is not None
        assert counts is not None
        size, scales = self.size, self.scales[:, None]
        triangle, indices = self.triangle[:, :size, :size], self.indices[:, :size]
        weights = torch.linalg.solve_triangular(triangle, self.fit[:, :size, None], upper=True)
        codes.zero_().scatter_add_(1, indices, weights[:, :, 0] * scales / self.lengths[indices])
        codes.masked_fill_(~scales.isfinite(), math.nan)
        residual.copy_(self.residual.norm(dim=1) * self.scales)
        counts.copy_(self.counts)


def _match(support: _Support, scorers: Tensor, tol: float | None) -> None:
    """Each step takes the atom whose row of `scorers` best correlates with the residual."""
    residual = support.residual
    may_wait = residual.is_cpu or (tol is not None and not is_capturing(residual.device))
    for step in range(support.capacity):
        if tol is not None:
            support.is_running &= residual.norm(dim=1) * support.scales > tol
        if may_wait and not support.is_running.any():
            return
        vectors = support.add((residual @ scorers.T).abs_().argmax(1))
        support.fit[:, step] = torch.linalg.vecdot(vectors, residual)
        residual.addcmul_(vectors, support.fit[:, step, None], value=-1)


def pursue(
    x: Tensor,
    dictionary: Tensor,
    nonzeros: int | None,
    tol: float | None,
    chunk_rows: int | None,
    progress: bool,
    *,
    by_angle: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of an `OmpResult`. Unless `by_angle`, long atoms are favoured."""
    raise_pending_fault()
    check_dictionary(dictionary)
    check_rows(x, dictionary, None)
    features, count = dictionary.shape
    if nonzeros is not None:
        check_integer("nonzeros", nonzeros, at_least=1, at_most=count)
    if chunk_rows is not None:
        check_integer("chunk_rows", chunk_rows, at_least=1)
    if current_backend() == "triton":
        raise ValueError("backend 'triton' has no kernel for omp; use 'auto'")

    capacity = min(int(nonzeros or count), features)
    row_elements = capacity * (features + capacity) + 4 * count
    budget = _CPU_ELEMENTS if dictionary.is_cpu else _GPU_ELEMENTS
    codes, residual, counts = _empty_results(x, dictionary)
    atoms, lengths = unit_atoms(dictionary.detach().T.to(codes.dtype))
    scorers = atoms if by_angle else atoms * lengths[:, None]

    def solve(rows: Tensor, _init: Tensor | None, solution: Solution) -> None:
        support = _Support(rows.to(codes.dtype), atoms, lengths, capacity)
        _match(support, scorers, tol)
        support.write(solution)

    with without_autocast(dictionary.device):
        solve_in_chunks(
            solve,
            x.detach().reshape(-1, features),
            None,
            Solution(codes.view(-1, count), residual.view(-1), counts.view(-1)),
            device=dictionary.device,
            chunk_rows=int(chunk_rows or max(budget // row_elements, 1)),
            show_progress=progress,
        )
    return codes, residual, counts


def unit_atoms(atoms: Tensor) -> tuple[Tensor, Tensor]:
    """Rows at unit norm, and what they were divided by, which is 1 for a row of zeros."""
    largest = atoms.abs().amax(1)
    lengths = (atoms / largest[:, None]).norm(dim=1) * largest  # Squares may overflow or vanish.
    lengths = lengths.where(largest > 0, 1)
    return (atoms / lengths[:, None]).contiguous(), lengths
