"""A step of orthogonal matching pursuit as kernels: the cosines, and then one program a row."""

from typing import TYPE_CHECKING

import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.integers import next_power_of_2
from flatout.sparse_coding.solvers.arithmetic import SAME_IN_ALL_THREADS
from flatout.sparse_coding.solvers.operands import shared_launch
from flatout.sparse_coding.solvers.screening import (
    Screen,
    cosine_error,
    narrowed,
    row_options,
    store_direction,
)

if TYPE_CHECKING:
    from collections.abc import Callable

    from flatout.sparse_coding.pursuit import Support

_SHORTEST = tl.constexpr(2.0**-11.5)  # The root of float32's ε, as in `Support.add`.


class KernelMatcher:
    """`weights`, if any, multiply the cosines of the unit `atoms`."""

    def __init__(self, atoms: Tensor, weights: Tensor | None) -> None:
        self._weights = None if weights is None else weights / weights.max()
        self._scorers = narrowed(atoms if self._weights is None else atoms * self._weights[:, None])

    def __call__(self, support: "Support") -> "Callable[[], None]":
        rows, features = support.residual.shape
        screen = Screen.allocate(self._scorers, rows, with_peaks=True)
        assert screen.peaks is not None
        tiles, options = screen.peaks.shape[1], row_options(features)
        shared_launch(directions_kernel, **options)(
            support.residual, screen.directions, grid=(rows,)
        )
        launch = shared_launch(
            add_atom_kernel,
            atoms=len(support.atoms),
            tiles=tiles,
            error=cosine_error(features),
            TILES=next_power_of_2(tiles),
            COLUMNS=len(self._scorers) // tiles,
            **options,
            **SAME_IN_ALL_THREADS,
        )

        def step() -> None:
            screen.measure(self._scorers)
            launch(
                support.atoms, self._weights, *screen, support.residual, support.basis,
                support.triangle, support.fit, support.indices, support.counts, support.is_running,
                support.noise, support.size, support.capacity, grid=(rows,),
            )  # fmt: skip
            support.size += 1

        return step


@triton.jit
def directions_kernel(
    residual_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    row, feature = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    residual = tl.load(residual_ptr + row * FEATURES + feature, feature < FEATURES, 0)
    store_direction(directions_ptr, row, residual, FEATURES)


@triton.jit
def _best_atom(
    atoms_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    cosines_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    residual: tl.tensor,
    atoms: tl.tensor,
    tiles: tl.tensor,
    error: tl.tensor,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """The best in float32, of the atoms whose rounded cosines are too near the highest to tell."""
    feature = tl.arange(0, residual.shape[0])
    every_tile, every_column = tl.arange(0, TILES), tl.arange(0, COLUMNS)
    peaks = tl.load(peaks_ptr + every_tile, every_tile < tiles, -1).to(tl.float32)
    cutoff = tl.max(peaks) - 2 * error
    near_tiles = tl.where(peaks >= cutoff, every_tile, TILES)
    best, best_score, tile = 0, -1.0, tl.min(near_tiles)
    while tile < tiles:
        candidates = tile * COLUMNS + every_column
        is_near = tl.abs(tl.load(cosines_ptr + candidates).to(tl.float32)) >= cutoff
        candidates = tl.where(is_near, candidates, atoms)
        atom = tl.min(candidates)
        while atom < atoms:
            entries = atoms_ptr + atom.to(tl.int64) * FEATURES + feature
            score = tl.abs(tl.sum(tl.load(entries, feature < FEATURES, 0) * residual))
            if weights_ptr is not None:
                score *= tl.load(weights_ptr + atom)
            best = tl.where(score > best_score, atom, best)
            best_score = tl.maximum(score, best_score)
            atom = tl.min(tl.where(candidates > atom, candidates, atoms))
        tile = tl.min(tl.where(near_tiles > tile, near_tiles, TILES))
    return best


@triton.jit
def _orthogonalize(
    vector: tl.tensor,
    basis_ptr: tl.tensor,
    column_ptr: tl.tensor,
    size: tl.tensor,
    capacity: tl.tensor,
    FEATURES: tl.constexpr,
    GROUP: tl.constexpr,
    AGAIN: tl.constexpr,
) -> tl.tensor:
    """Takes the basis out of `vector`, and enters the overlaps in the triangle's column."""
    feature = tl.arange(0, vector.shape[0])[None, :]
    for first in range(0, size, GROUP):
        member = first + tl.arange(0, GROUP)
        exists = (member < size)[:, None] & (feature < FEATURES)
        basis = tl.load(basis_ptr + member[:, None] * FEATURES + feature, exists, 0)
        overlaps = tl.sum(basis * vector[None, :], 1)
        vector -= tl.sum(basis * overlaps[:, None], 0)
        if AGAIN:
            overlaps += tl.load(column_ptr + member * capacity, member < size, 0)
            tl.debug_barrier()
        tl.store(column_ptr + member * capacity, overlaps, member < size)
    return vector


@triton.jit(do_not_specialize=["size", "capacity"])
def add_atom_kernel(
    atoms_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    cosines_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    basis_ptr: tl.tensor,
    triangle_ptr: tl.tensor,
    fit_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    is_running_ptr: tl.tensor,
    noise_ptr: tl.tensor,
    size: tl.tensor,
    capacity: tl.tensor,
    atoms: tl.tensor,
    tiles: tl.tensor,
    error: tl.tensor,
    TILES: tl.constexpr,
    COLUMNS: tl.constexpr,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    """`Support.add` of the best atom. A row that stops leaves its triangle's diagonal at 1."""
    row, feature = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    if tl.load(is_running_ptr + row) == 0:
        return
    exists = feature < FEATURES
    residual_ptr += row * FEATURES + feature
    residual = tl.load(residual_ptr, exists, 0)
    atom, is_useful = 0, tl.sqrt(tl.sum(residual * residual)) > tl.load(noise_ptr + row)
    if is_useful:  # With nothing left, all atoms would tie.
        atom = _best_atom(
            atoms_ptr, weights_ptr, cosines_ptr + row * tiles * COLUMNS, peaks_ptr + row * tiles,
            residual, atoms, tiles, error, TILES, COLUMNS, FEATURES,
        )  # fmt: skip
    vector = tl.load(atoms_ptr + tl.cast(atom, tl.int64) * FEATURES + feature, exists, 0)
    is_useful &= tl.abs(tl.sum(vector * residual)) > tl.load(noise_ptr + row)

    basis_ptr += row * capacity * FEATURES
    column_ptr = triangle_ptr + row * capacity * capacity + size
    vector = _orthogonalize(vector, basis_ptr, column_ptr, size, capacity, FEATURES, GROUP, False)
    length = tl.sqrt_rn(tl.sum(vector * vector))
    tl.debug_barrier()
    if length < 0.7:  # Only cancellation leaves rounding in, and twice is enough (Kahan, Parlett).
        vector = _orthogonalize(
            vector, basis_ptr, column_ptr, size, capacity, FEATURES, GROUP, True
        )
        length = tl.sqrt_rn(tl.sum(vector * vector))

    if is_useful & (length > _SHORTEST):
        vector /= length
        fit = tl.sum(vector * residual)
        residual -= fit * vector
        tl.store(basis_ptr + size * FEATURES + feature, vector, exists)
        tl.store(column_ptr + size * capacity, length)
        tl.store(fit_ptr + row * capacity + size, fit)
        tl.store(indices_ptr + row * capacity + size, atom)
        tl.store(counts_ptr + row, size + 1)
        tl.store(residual_ptr, residual, exists)
        store_direction(directions_ptr, row, residual, FEATURES)
    else:
        tl.store(is_running_ptr + row, False)
