"""The mathematics of PSGD's Kronecker preconditioners, on stacks of blocks.

Each axis has a factor Q, dense or diagonal, and the preconditioner is the product of the Q'Q.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.optim.linalg.factorizations import invert_upper
from flatout.optim.linalg.products import (
    gram,
    gram_diagonal,
    largest_entry,
    multiply_along,
    multiply_axes,
    product,
)
from flatout.optim.linalg.rows import Term, select_rows, weighted_sum

MEMORY_SAVE_MODES = (None, "one_diag", "smart_one_diag", "one_triu", "all_diag")


class FitSettings(NamedTuple):
    rate: float
    bound_beta: float
    power_iterations: int


def diagonal_axes(
    shape: Sequence[int], max_size: int, min_ndim: int, memory_save_mode: str | None
) -> set[int]:
    """The axes whose factor is diagonal."""
    *smaller, largest = ranking = sorted(range(len(shape)), key=lambda axis: shape[axis])
    is_strictly_largest = bool(smaller) and shape[largest] > shape[smaller[-1]]
    saved = {
        None: [],
        "one_diag": [largest],
        "smart_one_diag": [largest] if is_strictly_largest else [],
        "one_triu": ranking[1:],
        "all_diag": ranking,
    }[memory_save_mode]
    too_few = len(shape) < min_ndim
    return {axis for axis in ranking if axis in saved or too_few or not 1 < shape[axis] <= max_size}


def squared(factor: Tensor, *, triangular: bool) -> Tensor:
    """Q'Q."""
    if factor.ndim == 2:
        return factor.square()
    if triangular:
        return product(factor.mT, factor, symmetric=True, triangles=("lower", "upper"))
    return product(factor.mT, factor, symmetric=True)


def precondition(
    update: Tensor, factors: Sequence[Tensor], cached: Mapping[int, Tensor], *, triangular: bool
) -> None:
    """Multiply along each axis by Q'Q, which `cached` may hold."""
    if triangular and not cached and [factor.ndim for factor in factors] == [3, 3]:
        # Two triangles cost as much as one square, and Q'Q need not be formed. Where one axis is
        # long and has no triangle, the further passes over `update` would cost more than that.
        multiply_axes(update, dict(enumerate(factors)), "upper")
        multiply_axes(update, {axis: x.mT for axis, x in enumerate(factors)}, "lower")
        return
    for axis, factor in enumerate(factors):
        square = cached[axis] if axis in cached else squared(factor, triangular=triangular)
        multiply_along(update, axis, square)


def fit_triangular(
    factors: Sequence[Tensor], bounds: Tensor, probe: Tensor, image: Tensor, settings: FitSettings
) -> None:
    """One step towards ‖Q·image‖ = ‖Q'⁻¹·probe‖ in every direction. Both are overwritten."""
    multiply_axes(image, dict(enumerate(factors)), "upper")
    for axis, factor in enumerate(factors):
        inverse = factor.reciprocal() if factor.ndim == 2 else invert_upper(factor).mT
        multiply_along(probe, axis, inverse, "lower")
        del inverse

    for axis, (factor, bound) in enumerate(zip(factors, bounds.unbind(1), strict=True)):
        if factor.ndim == 2:
            too_large, too_small = gram_diagonal(image, axis), gram_diagonal(probe, axis)
            rate = _bounded_rate((too_large + too_small).amax(1), bound, settings)
            _scale_diagonal(factor, too_small - too_large, rate)
            continue
        too_large = gram(image, axis)
        change = gram(probe, axis, addend=too_large, beta=-1)
        diagonals = (x.diagonal(dim1=1, dim2=2) for x in (change, too_large))
        largest = largest_entry(torch.add(*diagonals, alpha=2))
        both = weighted_sum(Term(change, 1 / largest), Term(too_large, 2 / largest))
        del too_large
        curvature = largest * _top(both, settings.power_iterations)
        del both
        rate = _bounded_rate(curvature, bound, settings)
        _add_product(factor, change, weights=rate, triangles=("upper", "upper"))
        del change


def fit_dense(
    factors: Sequence[Tensor], bounds: Tensor, image: Tensor, settings: FitSettings
) -> None:
    """One step towards a preconditioned `image` of unit variance, with no inverse (PSGD PRO)."""
    for axis, factor in enumerate(factors):
        multiply_along(image, axis, squared(factor, triangular=False))

    for axis, (factor, bound) in enumerate(zip(factors, bounds.unbind(1), strict=True)):
        target = image[0].numel() / factor.shape[1]
        if factor.ndim == 2:
            energy = gram_diagonal(image, axis)
            rate = _bounded_rate(energy.amax(1) + target, bound, settings)
            _scale_diagonal(factor, target - energy, rate)
            continue
        energy = gram(image, axis)
        largest = largest_entry(energy.diagonal(dim1=1, dim2=2))
        curvature = largest * _top(energy / largest[:, None, None], settings.power_iterations)
        rate = _bounded_rate(curvature + target, bound, settings)
        energy.diagonal(dim1=1, dim2=2).sub_(target)
        _add_product(factor, energy, weights=-rate)
        del energy
        _rotate_towards_symmetry(factor, settings.power_iterations)


def _rotate_towards_symmetry(factor: Tensor, power_iterations: int) -> None:
    """Raise the trace by a near-rotation, which leaves Q'Q as it is."""
    tiny = torch.finfo(factor.dtype).tiny
    skew = factor.mT - factor
    skew /= largest_entry(skew)[:, None, None]
    skew /= _top(skew, power_iterations).clamp_min(tiny)[:, None, None]
    once = product(skew, factor)
    twice = product(skew, once)
    slope, bend = (term.diagonal(dim1=1, dim2=2).sum(1)[:, None, None] for term in (once, twice))
    angle = torch.where(bend < 0, (-slope / bend).clamp(0, 0.5), 0.5)
    factor.addcmul_(once, angle).addcmul_(twice, angle.square() / 2)


def _top(matrices: Tensor, power_iterations: int) -> Tensor:
    """A lower estimate of the spectral norm of symmetric or skew matrices with entries up to 1."""
    tiny = torch.finfo(matrices.dtype).tiny
    longest = torch.linalg.vector_norm(matrices, dim=2).argmax(1, keepdim=True)
    vector = select_rows(matrices, longest)
    for _ in range(power_iterations):
        vector = vector / torch.linalg.vector_norm(vector, dim=2, keepdim=True).clamp_min(tiny)
        vector = vector @ matrices.mT @ matrices.mT
    length = torch.linalg.vector_norm(vector, dim=(1, 2)).clamp_min(tiny)
    return torch.linalg.vector_norm(vector @ matrices.mT, dim=(1, 2)) / length


def _bounded_rate(curvature: Tensor, bound: Tensor, settings: FitSettings) -> Tensor:
    """The step size under a slowly falling bound on the curvature; zero after an overflow."""
    # The lower limit stops Q growing on zero gradients while its square is still finite.
    usable = curvature.isfinite() & (curvature > torch.finfo(curvature.dtype).tiny ** 0.5)
    latest = curvature.to(bound.dtype)
    raised = latest.maximum(latest.lerp(bound, settings.bound_beta))
    torch.where(usable, raised, bound, out=bound)
    return torch.where(usable, settings.rate / bound, 0).to(curvature.dtype)


def _scale_diagonal(factor: Tensor, change: Tensor, rate: Tensor) -> None:
    factor.addcmul_(factor, (change * rate[:, None]).nan_to_num_(0))


def _add_product(factor: Tensor, change: Tensor, **terms: Any) -> None:
    product(change, factor, out=factor, addend=factor, keep_finite=True, **terms)
