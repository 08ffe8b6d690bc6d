"""Eigenbases, QR and triangular inverses of stacks of matrices, without raising or NaN.

A `basis` holds its vectors in rows, which makes reordering them a copy of whole rows.
"""

import itertools

import torch
from torch import Tensor

from flatout.optim.linalg.products import largest_entry, product
from flatout.optim.linalg.rows import Term, row_dots, weighted_sum
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.launch import Launch
from flatout.runtime.precision import wide_dtype

_BLOCK = 64
_LEAST_SPAN = 4
# Cholesky QR: the diagonal of the Gram matrix is raised by about its rounding error, and by much
# more after a failure. A pass then divides the condition number by some hundreds.
_SHIFT = 2e-6
_SHIFT_AFTER_FAILURE = 5e-4
_PASSES = 4
_ORTHOGONALITY = 5e-5


def eigenbasis(stack: Tensor) -> Tensor:
    """The eigenvectors of symmetric matrices, as columns, largest eigenvalue first.

    A matrix that defeats the solver is tried again in float64, and then gets the identity.
    This waits for the device.
    """
    bases = torch.empty_like(stack)
    for matrix, basis in zip(stack, bases, strict=True):
        basis.copy_(_eigenvectors(matrix))
    return bases


def _eigenvectors(matrix: Tensor) -> Tensor:
    largest = matrix.abs().max()
    if 0 < largest.item() < float("inf"):
        for dtype in dict.fromkeys((matrix.dtype, wide_dtype(matrix.device))):
            try:
                vectors = torch.linalg.eigh(matrix.to(dtype) / largest).eigenvectors
            except torch.linalg.LinAlgError:
                continue
            if vectors.isfinite().all():
                return vectors.flip(1)
    return torch.eye(len(matrix), device=matrix.device)


def eigenvalues(factor: Tensor, basis: Tensor) -> Tensor:
    """The factor's Rayleigh quotient at each basis vector."""
    return row_dots(product(basis, factor.mT), basis)


def shifted_power_step(factor: Tensor, basis: Tensor, least_shift: float) -> Tensor:
    """SOAP's next basis, or the old one where that cannot be found.

    The shift keeps the vectors of a null space from being decided by rounding errors. Vectors are
    orthogonalised by falling eigenvalue and then return to their places, where their moments are.
    """
    side = basis.shape[1]
    shift = max(least_shift, min(64 * side * torch.finfo(basis.dtype).eps, 0.125))
    images = product(basis, factor.mT)
    values = row_dots(images, basis)
    order = values.argsort(dim=1, descending=True, stable=True)
    scales = largest_entry(values).reciprocal()
    images = weighted_sum(
        Term(images, scales, order), Term(basis, torch.full_like(scales, shift), order)
    )
    columns, found = orthonormalize(images.mT)
    places = torch.arange(side, device=order.device).expand_as(order)
    undoing = torch.empty_like(order).scatter_(1, order, places)
    return _where_found(found & (scales > 0), columns.mT, undoing, basis)


def sorted_power_step(factor: Tensor, basis: Tensor) -> Tensor:
    """LATHER's next basis: sorted by falling eigenvalue, each vector facing as its forerunner."""
    images = product(basis, factor)
    images.div_(images.abs().amax(2, keepdim=True))
    columns, found = orthonormalize(images.mT)
    order = eigenvalues(factor, columns.mT).argsort(dim=1, descending=True, stable=True)
    stepped = _where_found(found, columns.mT, order, basis)
    return stepped.mul_(torch.where(row_dots(stepped, basis) < 0, -1, 1)[:, :, None])


def _where_found(found: Tensor, rows: Tensor, order: Tensor, basis: Tensor) -> Tensor:
    weights = found.to(basis.dtype)
    return weighted_sum(Term(rows, weights, order), Term(basis, 1 - weights))


def orthonormalize(stack: Tensor) -> tuple[Tensor, Tensor]:
    """The Q of each tall or square matrix's QR with a positive diagonal, and whether it was found.

    `stack` is overwritten, and its entries must be of a size that can be squared. The kernel path
    repeats shifted Cholesky QR until each matrix is orthogonal. The device decides that: a later
    pass's kernels return at once for a matrix that is done.
    """
    if not use_kernel(stack, "matrix"):
        basis, triangle = torch.linalg.qr(stack)
        basis *= torch.where(triangle.diagonal(dim1=1, dim2=2) < 0, -1, 1)[:, None]
        return basis, basis.isfinite().all(dim=(1, 2))

    count, _, side = stack.shape
    padded = _padded(stack)
    gram = padded[:, :side, :side]
    diagonal = gram.diagonal(dim1=1, dim2=2)
    active, row_squares = stack.new_ones(count), stack.new_empty(padded.shape[:2])
    shift = stack.new_full((count, 1), _SHIFT)
    launch, blocks = _launch("inverse_cholesky_kernel", stack.device), padded.shape[1] // _BLOCK
    for attempt in range(_PASSES):
        if attempt:
            _reset_padding(padded, side)
        product(stack.mT, stack, out=gram, weights=active, symmetric=True)
        # With the floor, a column of zeros stays one and does not spoil the others.
        raised_by = (diagonal * shift).clamp_min_(1e-30)
        diagonal += raised_by
        for column in range(-1, blocks):
            rows = 1 if column < 0 else blocks
            launch(padded, active, row_squares, padded.shape[1], column, grid=(count, rows))
        # The trace of I − Q'Q, less what the shift alone explains. NaN after a failure.
        defect = (raised_by * row_squares[:, :side]).sum(1) - _SHIFT * side
        factored = defect.isfinite()
        product(stack, gram, out=stack, weights=active * factored, triangles=(None, "upper"))
        active = active * ~(defect < _ORTHOGONALITY * side**0.5)
        shift = torch.where(factored, _SHIFT, _SHIFT_AFTER_FAILURE)[:, None]
    return stack, active == 0


def invert_upper(stack: Tensor) -> Tensor:
    """The inverses of upper triangular matrices. Read only the result's upper triangle."""
    count, side, _ = stack.shape
    if not use_kernel(stack, "matrix"):
        identity = torch.eye(side, dtype=stack.dtype, device=stack.device)
        return torch.linalg.solve_triangular(stack, identity, upper=True)
    padded = _padded(stack)
    inverse, blocks = padded[:, :side, :side], padded.shape[1] // _BLOCK
    # Substitution is sequential: over a whole side of 2048 it takes 1.5 ms on an H200. So it does
    # up to four squares on the diagonal, which products then join.
    span = max(ceil_div(blocks, 4), _LEAST_SPAN)
    edges = [*range(0, side, span * _BLOCK), side]
    for square in itertools.starmap(slice, itertools.pairwise(edges)):
        inverse[:, square, square] = stack[:, square, square].mT
    grid = (count, blocks)
    _launch("invert_diagonal_blocks_kernel", stack.device)(padded, padded.shape[1], grid=grid)
    _launch("invert_rows_kernel", stack.device)(padded, padded.shape[1], span, grid=grid)
    _join_inverses(stack, inverse, edges)
    return inverse


def _join_inverses(upper: Tensor, inverse: Tensor, edges: list[int]) -> None:
    middle = len(edges) // 2
    if len(edges) <= 2:
        return
    _join_inverses(upper, inverse, edges[: middle + 1])
    _join_inverses(upper, inverse, edges[middle:])
    top, bottom = slice(edges[0], edges[middle]), slice(edges[middle], edges[-1])
    corner = inverse[:, top, bottom]
    product(inverse[:, top, top], upper[:, top, bottom], out=corner, triangles=("upper", None))
    product(corner, inverse[:, bottom, bottom], out=corner, alpha=-1, triangles=(None, "upper"))


def _padded(stack: Tensor) -> Tensor:
    """Room for a square on each matrix's columns in whole blocks, the rest being the identity's."""
    count, _, side = stack.shape
    padded = stack.new_empty((count, round_up(side, _BLOCK), round_up(side, _BLOCK)))
    _reset_padding(padded, side)
    return padded


def _reset_padding(padded: Tensor, side: int) -> None:
    if side < padded.shape[1]:
        padded[:, side:].zero_()
        padded[:, :, side:].zero_()
        padded.diagonal(dim1=1, dim2=2)[:, side:].fill_(1)


@cached
def _launch(name: str, device: torch.device) -> Launch:
    from flatout.optim.linalg import triangular_kernels

    kernel = getattr(triangular_kernels, name)
    card = device_facts(device)
    precision = "tf32x3" if card.is_nvidia else "ieee"
    stages = 3 if card.shared_memory_bytes > 64 << 10 else 1
    return Launch(kernel, BLOCK=_BLOCK, PRECISION=precision, num_warps=4, num_stages=stages)
