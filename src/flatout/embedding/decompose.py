"""TT-SVD: compressing a dense table into cores (Oseledets, "Tensor-train decomposition", 2011)."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from flatout.embedding.reference import full_table
from flatout.embedding.shapes import Shape
from flatout.runtime.precision import wide_dtype, without_autocast, working_dtype
from flatout.runtime.progress import progress

_PIECE_ELEMENTS = 1 << 24  # Large matrices are widened a piece at a time.
_MOST_SWEEPS = 40


@torch.no_grad()
def tt_svd(weight: Tensor, shape: Shape, max_error: float | None) -> list[Tensor]:
    """Cores in the widest dtype, of at most `shape.ranks`, and no more than `max_error` needs.

    The train has prod(p) rows, which may be more than the table. The surplus ones are free, so they
    start at zero and are then refilled from the fit, for as long as that clearly improves it.
    """
    surplus = math.prod(shape.p_shapes) - len(weight)
    table = torch.cat([weight, weight.new_zeros(surplus, weight.shape[1])]) if surplus else weight
    table = table.to(working_dtype(weight.dtype))
    cores = _sweep(table, shape, max_error)
    if surplus:
        shape = shape._replace(ranks=tuple(core.shape[3] for core in cores[:-1]))
        error = relative_error(cores, weight)
        for _ in range(_MOST_SWEEPS):
            first = len(weight) // math.prod(shape.p_shapes[1:])
            table[len(weight) :] = full_table([cores[0][first:], *cores[1:]])[-surplus:]
            cores = _sweep(table, shape, None)
            before, error = error, relative_error(cores, weight)
            if error >= 0.95 * before:
                break
    return _balance(cores)


@torch.no_grad()
def relative_error(
    cores: Sequence[Tensor], weight: Tensor, padding_idx: int | None = None
) -> float:
    """‖train − weight‖ / ‖weight‖ over the rows of `weight`."""
    first, *others = map(_widen, cores)
    rows_per_digit = math.prod(len(core) for core in others)
    digits = max(_PIECE_ELEMENTS // (rows_per_digit * weight.shape[1]), 1)
    rows, missed = digits * rows_per_digit, 0.0
    for index, piece in enumerate(weight.split(rows)):
        padding = (
            padding_idx % rows if padding_idx is not None and padding_idx // rows == index else None
        )
        rebuilt = full_table([first[index * digits :][:digits], *others], len(piece), padding)
        missed += float((rebuilt - piece).square().sum())
    total = energy(weight)
    return math.sqrt(missed / total) if total else 0.0


def error_left_by_padding(
    max_error: float | None, weight: Tensor, padding_idx: int | None
) -> float | None:
    """The error that the cores may have, once the padding row has been lost."""
    if max_error is None or padding_idx is None:
        return max_error
    total = energy(weight)
    lost = math.sqrt(energy(weight[padding_idx][None]) / total) if total else 0.0
    if lost >= max_error:
        raise ValueError(
            f"max_error is {max_error}, but padding_idx makes row {padding_idx} zeros, which alone "
            f"is an error of {lost:.3g}; allow more error, or zero that row of weight first"
        )
    return math.sqrt(max_error**2 - lost**2)


def error_without_row(error: float, weight: Tensor, row: int) -> float:
    """What is left of a relative error once `row`, which was taken as zeros, is exact."""
    total = energy(weight)
    return math.sqrt(max(error**2 - energy(weight[row][None]) / total, 0.0)) if total else 0.0


def energy(matrix: Tensor) -> float:
    return sum(float(piece.square().sum()) for piece in _column_pieces(matrix.T))


def _sweep(table: Tensor, shape: Shape, max_error: float | None) -> list[Tensor]:
    p, q, ranks = shape
    interleaved = [axis for k in range(len(p)) for axis in (k, len(p) + k)]
    remainder = table.reshape(*p, *q).permute(interleaved)
    cores, left, allowance = [], 1, None
    is_large = table.numel() > _PIECE_ELEMENTS
    with (
        without_autocast(table.device),
        progress("Compressing", len(ranks), show=is_large) as advance,
    ):
        for k, most in enumerate(ranks):
            matrix = remainder.reshape(left * p[k] * q[k], -1)
            energies, vectors = _spectrum(matrix)
            rank = min(most, len(energies))
            if max_error is not None:
                # Squared errors add over the cuts. What one leaves unspent, the next may use.
                allowance = max_error**2 * float(energies.sum()) if allowance is None else allowance
                tails = energies.flip(0).cumsum(0).flip(0)
                rank = min(rank, max(int((tails > allowance / (len(ranks) - k)).sum()), 1))
                allowance = max(allowance - float(energies[rank:].sum()), 0.0)
            basis = _left_basis(matrix, vectors[:, :rank])
            cores.append(basis.reshape(left, p[k], q[k], rank).transpose(0, 1))
            remainder = torch.cat([basis.T @ piece for piece in _column_pieces(matrix)], dim=1)
            left = rank
            advance(1)
    return [*cores, remainder.reshape(left, p[-1], q[-1], 1).transpose(0, 1)]


def _spectrum(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Squared singular values, largest first, and the singular vectors of the shorter side."""
    wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
    gram = wide.new_zeros(len(wide), len(wide), dtype=wide_dtype(wide.device))
    for piece in _column_pieces(wide):
        gram.addmm_(piece, piece.T)
    energies, vectors = torch.linalg.eigh(gram)
    return energies.flip(0).clamp_min(0), vectors.flip(1)


def _left_basis(matrix: Tensor, vectors: Tensor) -> Tensor:
    if len(matrix) <= matrix.shape[1]:
        return vectors
    return torch.linalg.qr(torch.cat([piece.T @ vectors for piece in _column_pieces(matrix.T)])).Q


def _column_pieces(matrix: Tensor) -> Iterator[Tensor]:
    for piece in matrix.split(max(_PIECE_ELEMENTS // len(matrix), 1), dim=1):
        yield _widen(piece)


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.device))


def _balance(cores: list[Tensor]) -> list[Tensor]:
    """Give all cores one magnitude. The last holds the whole norm, which float16 may not."""
    sizes = torch.stack([core.square().mean().sqrt() for core in cores])
    if not sizes.all():
        return cores
    common = sizes.log().mean().exp()
    return [core * (common / size) for core, size in zip(cores, sizes, strict=True)]
