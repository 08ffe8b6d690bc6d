"""FISTA and its step size in plain PyTorch: the path for CPUs and float64, and the definition."""

import itertools

import numpy
import torch
from torch import Tensor

from flatout.runtime.precision import wide_dtype, without_autocast
from flatout.sparse_coding.problem import CHECK_EVERY, Problem, Solution, momenta

BOUND_ROUNDS = 4  # Of two squarings each.
BOUND_MARGIN = 1.002  # Covers rounding, even where the user has allowed TF32 products.


def solve(
    dictionary: Tensor, problem: Problem, x: Tensor, init: Tensor | None, solution: Solution
) -> None:
    x = x.to(dictionary.dtype)
    codes = torch.zeros_like(solution.codes) if init is None else init.to(dictionary.dtype)
    if problem.tol is not None:
        _solve_to_gap(dictionary, problem, x, codes, solution)
        return
    previous = codes
    for momentum in itertools.islice(momenta(), problem.iterations):
        point = torch.lerp(codes, previous, -momentum)
        previous, codes = codes, _proximal_step(dictionary, problem, x, point)
    solution.codes.copy_(codes)


def relative_gap(dictionary: Tensor, problem: Problem, x: Tensor, codes: Tensor) -> Tensor:
    """Each row's duality gap over its objective."""
    residual = torch.addmm(x, codes, dictionary.T, alpha=-1)
    return gap_of(problem, codes, residual @ dictionary, residual.square().sum(1))


def gap_of(problem: Problem, codes: Tensor, correlation: Tensor, misfit: Tensor) -> Tensor:
    """The relative gap, from the residual's `correlation` with the atoms and its squared norm.

    The dual point is the residual, shrunk until it is feasible. The elastic net is a lasso on data
    with √l2 · I appended; it also has a dual with no constraint, and the smaller gap counts. Both
    are arranged so that no terms of the size of ‖x‖² cancel.
    """
    lam, l2 = problem.lam, problem.l2
    penalty = (lam * codes.abs()).sum(1)
    ridge = l2 * codes.square().sum(1)
    explained = (codes * correlation).sum(1)

    slope, pull = correlation - l2 * codes, correlation
    if not problem.positive:
        slope, pull = slope.abs(), pull.abs()
    feasible = torch.where(slope > lam, lam / slope, 1).amin(1)
    gap = 0.5 * (1 - feasible) ** 2 * (misfit + ridge) + penalty - feasible * (explained - ridge)
    if l2:
        excess = (pull - lam).clamp_min(0).square().sum(1)
        gap = torch.minimum(gap, penalty + 0.5 * ridge - explained + 0.5 * excess / l2)
    objective = 0.5 * (misfit + ridge) + penalty
    return torch.where(objective == 0, 0, gap.clamp_min(0) / objective)


def _proximal_step(dictionary: Tensor, problem: Problem, x: Tensor, point: Tensor) -> Tensor:
    residual = torch.addmm(x, point, dictionary.T, alpha=-1).mul_(problem.step)
    return shrink_(problem, (residual @ dictionary).add_(point))


def shrink_(problem: Problem, moved: Tensor) -> Tensor:
    """The proximal map of both penalties, in place."""
    threshold = problem.step * problem.lam
    if problem.positive:
        moved.sub_(threshold).clamp_min_(0)
    else:
        moved.sub_(moved.clamp(-threshold, threshold))  # type: ignore[arg-type]
    return moved.div_(1 + problem.step * problem.l2) if problem.l2 else moved


def _solve_to_gap(
    dictionary: Tensor, problem: Problem, x: Tensor, codes: Tensor, solution: Solution
) -> None:
    """Greedy FISTA (Liang, Luo and Schönlieb): full momentum, dropped after an uphill move."""
    assert problem.tol is not None
    assert solution.gap is not None
    assert solution.iterations is not None
    origin = torch.arange(len(x), device=x.device)
    point = codes
    done = 0
    while True:
        gap = relative_gap(dictionary, problem, x, codes)
        solution.codes[origin] = torch.where(gap.isnan()[:, None], torch.nan, codes)
        solution.gap[origin] = gap
        solution.iterations[origin] = done
        (running,) = (gap > problem.tol).nonzero(as_tuple=True)
        if not len(running) or done == problem.iterations:
            return
        origin, x, codes, point = origin[running], x[running], codes[running], point[running]
        for _ in range(min(CHECK_EVERY, problem.iterations - done)):
            moved = _proximal_step(dictionary, problem, x, point)
            velocity = moved - codes
            downhill = torch.linalg.vecdot(point - moved, velocity) <= 0
            codes, point = moved, torch.addcmul(moved, velocity, downhill[:, None].to(moved.dtype))
            done += 1


def safe_step(dictionary: Tensor) -> Tensor:
    """Just under 1 / ‖dictionary‖₂², as a 0-d tensor, so that the host need not wait for it."""
    largest = torch.linalg.vector_norm(dictionary, torch.inf)
    with without_autocast(dictionary.device):
        bound = eigenvalue_bound(_smaller_gram(dictionary / largest))
    return torch.where(largest == 0, 1, 1 / (bound * largest * largest))


def eigenvalue_bound(matrix: Tensor) -> Tensor:
    """An upper bound on the largest eigenvalue of a positive semidefinite `matrix` of side m.

    It is ‖matrix²⁵⁶‖_F^(1/256), which is at most m^(1/512) times too large: 1.3% for m = 768.
    Power iteration would approach from below, where FISTA can diverge.
    """
    tiny = torch.finfo(matrix.dtype).tiny
    bound = matrix.new_full((), BOUND_MARGIN)
    for index in range(BOUND_ROUNDS + 1):
        norm = torch.linalg.matrix_norm(matrix).clamp_min(tiny)
        bound = bound * norm ** (0.25**index)
        if index < BOUND_ROUNDS:
            matrix = torch.linalg.matrix_power(matrix / norm, 4)
    return bound


def exact_step(dictionary: Tensor) -> float:
    """1 / ‖dictionary‖₂², for results that must match other libraries' iterate for iterate."""
    wide = dictionary.detach().to(wide_dtype(dictionary.device))
    if wide.dtype == torch.float64:
        largest = torch.linalg.eigvalsh(_smaller_gram(wide))[-1].item()
    else:
        largest = float(numpy.linalg.norm(wide.cpu().numpy().astype(numpy.float64), 2)) ** 2
    return 1 / largest if largest > 0 else 1.0


def _smaller_gram(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return matrix @ matrix.T if rows <= columns else matrix.T @ matrix


def unit_atoms(atoms: Tensor) -> tuple[Tensor, Tensor]:
    """Rows at unit norm, and what they were divided by, which is 1 for a row of zeros."""
    largest = atoms.abs().amax(1)
    lengths = (atoms / largest[:, None]).norm(dim=1) * largest  # Squares may overflow or vanish.
    lengths = lengths.where(largest != 0, 1)
    return (atoms / lengths[:, None]).contiguous(), lengths
