"""Orthogonal matching pursuit for many rows at once. `solvers/matching.py` has its kernels."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor

from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.checks import check_choice, check_integer, check_number
from flatout.runtime.device import is_capturing
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.precision import without_autocast
from flatout.sparse_coding.chunks import solve_in_chunks, solve_to_sparse
from flatout.sparse_coding.codes import reshaped
from flatout.sparse_coding.problem import Solution, check_dictionary, check_rows, empty_solution
from flatout.sparse_coding.reference import unit_atoms

# Of scratch for one chunk of rows.
_CPU_ELEMENTS = 1 << 22
_GPU_ELEMENTS = 1 << 28
_MOST_ROWS = 1 << 20
_FIRST_CAPACITY = 64
_GROWTH = 4


@dataclass(frozen=True, eq=False)
class OmpResult:
    """What `omp` returns, on the device of `x`.

    Attributes:
        codes: `[..., K]`. float64 if `x` or the dictionary is, and otherwise float32. With
            `sparse`, a coalesced COO tensor.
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
    sparse: bool = False,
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
        chunk_rows: How many rows to solve at a time. On a GPU, the default takes about 1 GB.
        progress: On a terminal, show a bar if there is more than one chunk.
        sparse: Return sparse codes, and hold only a chunk of them dense. It waits for the GPU, and
            does not go with `torch.compile`.
    """
    is_compiling = torch.compiler.is_compiling()
    if sparse and is_compiling:
        raise ValueError("sparse is True; it does not go with torch.compile")
    solve = _omp_op if is_compiling else _omp
    with torch.no_grad():
        return OmpResult(*solve(x, dictionary, nonzeros, tol, chunk_rows, progress, sparse))


def _omp(
    x: Tensor,
    dictionary: Tensor,
    nonzeros: int | None,
    tol: float | None,
    chunk_rows: int | None,
    progress: bool,
    sparse: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if nonzeros is None and tol is None:
        raise ValueError("nonzeros and tol are both None; give at least one")
    if tol is not None:
        check_number("tol", tol, at_least=0)
    return pursue(x, dictionary, nonzeros, tol, chunk_rows, progress, by_angle=True, sparse=sparse)


_omp_op = torch.library.custom_op("flatout::omp", _omp, mutates_args=())


@_omp_op.register_fake
def _empty_results(x: Tensor, dictionary: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    """A solution's gap holds the residual's norm here, and its iterations the count of atoms."""
    return cast(
        tuple[Tensor, Tensor, Tensor], tuple(empty_solution(x, dictionary, codes_only=False))
    )


class Support:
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
        self.residual = (x / self.scales[:, None]).contiguous()
        self.basis = x.new_empty(len(x), capacity, x.shape[1])
        self.triangle = torch.diag_embed(x.new_ones(len(x), capacity))
        self.fit = x.new_zeros(len(x), capacity)
        self.indices = x.new_zeros(len(x), capacity, dtype=torch.int64)
        self.counts = x.new_zeros(len(x), dtype=torch.int32)
        self.is_running = self.scales.isfinite()
        self.size = 0
        self._eps = torch.finfo(x.dtype).eps
        self.noise = 4 * self._eps * self.residual.norm(dim=1)

    def add(self, indices: Tensor) -> None:
        """Give each running row an atom, and take its part out of the residual."""
        size, vectors = self.size, self.atoms.index_select(0, indices)
        self.is_running &= torch.linalg.vecdot(vectors, self.residual).abs() > self.noise
        basis, column = self.basis[:, :size], self.triangle[:, :, size]
        for _ in range(2 if size else 0):  # One round of Gram-Schmidt leaves the rounding in.
            overlaps = (basis @ vectors[:, :, None]).mT
            vectors -= (overlaps @ basis)[:, 0]
            column[:, :size] += overlaps[:, 0]
        length = vectors.norm(dim=1)
        self.is_running &= length > self._eps**0.5
        column[:, size] = length.where(self.is_running, 1)
        vectors = (vectors / length[:, None]).where(self.is_running[:, None], 0)
        self.basis[:, size] = vectors
        self.fit[:, size] = torch.linalg.vecdot(vectors, self.residual)
        self.residual.addcmul_(vectors, self.fit[:, size, None], value=-1)
        self.indices[:, size] = indices
        self.counts += self.is_running
        self.size += 1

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


# Given some rows' support, returns the function that adds an atom to each.
Matcher = Callable[[Support], Callable[[], None]]


def _choose_matcher(atoms: Tensor, weights: Tensor | None) -> Matcher:
    """A step takes the atom whose cosine with the residual, times its weight, is largest."""
    if use_kernel(atoms, "sparse_coding"):
        from flatout.sparse_coding.solvers import matching, screening

        if atoms.shape[1] <= screening.MOST_FEATURES:
            return matching.KernelMatcher(atoms, weights)
        if current_backend() == "triton":
            raise ValueError(
                f"dictionary has {atoms.shape[1]} features; omp's kernels take at most "
                f"{screening.MOST_FEATURES}, so use backend 'auto'"
            )
    scorers = atoms if weights is None else atoms * weights[:, None]
    return lambda support: lambda: support.add((support.residual @ scorers.T).abs_().argmax(1))


def _match(support: Support, matcher: Matcher, tol: float | None) -> None:
    residual, step = support.residual, matcher(support)
    may_wait = residual.is_cpu or (tol is not None and not is_capturing(residual.device))
    while True:
        if tol is not None:
            support.is_running &= residual.norm(dim=1) * support.scales > tol
        if support.size == support.capacity or (may_wait and not support.is_running.any()):
            return
        step()


def pursue(
    x: Tensor,
    dictionary: Tensor,
    nonzeros: int | None,
    tol: float | None,
    chunk_rows: int | None,
    progress: bool,
    *,
    by_angle: bool,
    sparse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of an `OmpResult`. Unless `by_angle`, long atoms are favoured."""
    raise_pending_fault()
    check_choice("sparse", sparse, (False, True))
    check_dictionary(dictionary)
    check_rows(x, dictionary, None)
    features, count = dictionary.shape
    if nonzeros is not None:
        check_integer("nonzeros", nonzeros, at_least=1, at_most=count)
    if chunk_rows is not None:
        check_integer("chunk_rows", chunk_rows, at_least=1)

    codes, residual, counts = empty_solution(x, dictionary, codes_only=False, sparse=sparse)
    assert residual is not None
    assert counts is not None
    atoms, lengths = unit_atoms(dictionary.detach().T.to(codes.dtype))
    matcher = _choose_matcher(atoms, None if by_angle else lengths)
    if not residual.numel():
        return codes.to_sparse() if sparse else codes, residual, counts
    most = min(int(nonzeros or count), features)
    budget = _CPU_ELEMENTS if dictionary.is_cpu else _GPU_ELEMENTS

    def rows_that_fit(capacity: int) -> int:
        return int(chunk_rows or max(budget // (capacity * (features + capacity) + 2 * count), 1))

    def solve(capacity: int, rows: Tensor, _init: Tensor | None, solution: Solution) -> None:
        support = Support(rows.to(codes.dtype), atoms, lengths, capacity)
        _match(support, matcher, tol)
        support.write(solution)
        if capacity == most or not len(left := support.is_running.nonzero()[:, 0]):
            return
        del support
        capacity = min(_GROWTH * capacity, most)
        for part in left.split(rows_that_fit(capacity)):
            again = Solution(*(field[part] for field in solution))  # type: ignore[index]
            solve(capacity, rows[part], None, again)
            for field, found in zip(solution, again, strict=True):
                field[part] = found  # type: ignore[index, assignment]

    # Room for all that `tol` might take would leave few rows in a chunk. Those that need more than
    # they were given start again.
    first = most if tol is None or is_capturing(atoms.device) else min(most, _FIRST_CAPACITY)
    with without_autocast(dictionary.device):
        found = (solve_to_sparse if sparse else solve_in_chunks)(
            functools.partial(solve, first),
            x.detach().reshape(-1, features),
            None,
            Solution(codes.view(-1, count), residual.view(-1), counts.view(-1)),
            device=dictionary.device,
            chunk_rows=min(rows_that_fit(first), _MOST_ROWS),
            show_progress=progress,
        )
    return codes if found is None else reshaped(found, *codes.shape), residual, counts
