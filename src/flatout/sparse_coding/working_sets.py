"""The lasso on a large dictionary, of which each row needs few atoms.

A row keeps a *working set*: the atoms that it uses, filled up with those that pull hardest on its
residual. A *round* takes one product with the whole dictionary, which gives both the duality gap
over all atoms and the next set, and then solves the lasso on that set through its Gram matrix.
Blitz (Johnson and Guestrin, 2015) and Celer (Massias, Gramfort and Salmon, 2018) work this way on
one row at a time.

Here are the loop over rounds, and a round in plain PyTorch. `solvers/rounds.py` has it as kernels.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.runtime.device import is_capturing
from flatout.runtime.integers import next_power_of_2
from flatout.sparse_coding.problem import Problem, Solution, Solve
from flatout.sparse_coding.reference import gap_of, shrink_

SET_SIZE = 128  # Its Gram matrix fills a quarter of a multiprocessor's registers.
_MOST_ACTIVE = SET_SIZE - 8  # A row with more has no room for the atoms that it lacks.
_MOST_ROUNDS = 24

# On its set, a row runs until its gap is this share of `tol`, or of what it was, if that is more.
SHARE_OF_TOL = 0.3
SHARE_OF_GAP = 0.003
INNER_CHECK_EVERY = 12
MOST_INNER_CHECKS = 25
# They find the Gram matrix's norm from below, so a step may be too long. A row whose objective has
# risen since its last check, by more than this share of the round's first, goes back and halves it.
POWER_ITERATIONS = 8
ROUNDING_OF_OBJECTIVE = 1e-5

_FEWEST_ATOMS = 2048
_CPU_GATHER_ELEMENTS = 1 << 22
_GPU_GATHER_ELEMENTS = 1 << 27


class Sets(NamedTuple):
    """`[rows, SET_SIZE]`: each row's atoms, and their codes. A code of 0 marks a free place."""

    indices: Tensor
    codes: Tensor


# Takes x, the sets, the numbers of the rows to work on, and whether their codes may move. Returns
# their gaps from before the move, or more than that where it is unsure. Rows within `tol` stay.
Round = Callable[[Tensor, Sets, Tensor, bool], Tensor]


def choose(dictionary: Tensor, problem: Problem, *, with_kernels: bool) -> Round | None:
    """A round, where working sets can win. Rows with too many atoms then lose one or two."""
    features, atoms = dictionary.shape
    if (
        problem.tol is None
        or atoms < _FEWEST_ATOMS
        or (not isinstance(problem.lam, Tensor) and problem.lam == 0)
        or is_capturing(dictionary.device)  # The host picks each round's rows.
    ):
        return None
    if not with_kernels:
        return TorchRound(dictionary, problem)
    from flatout.sparse_coding.solvers import rounds, screening

    return rounds.KernelRound(dictionary, problem) if features <= screening.MOST_FEATURES else None


def solve(
    take_round: Round,
    dense_solver: Callable[[Problem, int], Solve],
    problem: Problem,
    x: Tensor,
    init: Tensor | None,
    solution: Solution,
) -> None:
    """A round counts as an iteration. `dense_solver` finishes the rows that are not certified."""
    codes, gaps, counts = solution
    assert gaps is not None
    assert counts is not None
    assert problem.tol is not None
    x = x.to(codes.dtype)
    sets, running = _first_sets(codes, init)
    gaps.fill_(torch.nan)
    counts.zero_()
    rounds, last = 0, min(problem.iterations, _MOST_ROUNDS)
    while len(running):
        gap = take_round(x, sets, running, rounds < last)
        gaps[running] = gap
        if rounds == last:
            break
        moved = gap > problem.tol
        counts[running] += moved
        running = running[moved & (sets.codes[running].count_nonzero(1) <= _MOST_ACTIVE)]
        rounds += 1

    # These never began, or are not finite. They go on from where the call started.
    is_lost = (gaps.isnan() | ~sets.codes.sum(1).isfinite())[:, None]
    codes.zero_().scatter_add_(1, sets.indices.clamp_min(0), sets.codes.masked_fill(is_lost, 0))
    del sets  # The dense solver needs the room.
    (left,) = (~(gaps <= problem.tol)).nonzero(as_tuple=True)
    if not len(left):
        return
    if init is not None:
        torch.where(is_lost, init.to(codes.dtype), codes, out=codes)
    rest = problem._replace(iterations=problem.iterations - int(counts[left].max()))
    _finish(dense_solver, rest, x, left, solution)


def _first_sets(like: Tensor, init: Tensor | None) -> tuple[Sets, Tensor]:
    """The sets, and the rows whose first codes fit in them."""
    if init is None:
        codes = like.new_zeros(len(like), SET_SIZE)
        sets = Sets(torch.zeros_like(codes, dtype=torch.int64), codes)
        return sets, torch.arange(len(like), device=like.device)
    indices = init.abs().topk(SET_SIZE, sorted=False).indices
    sets = Sets(indices, init.gather(1, indices).to(like.dtype))
    return sets, (sets.codes.count_nonzero(1) <= _MOST_ACTIVE).nonzero()[:, 0]


def _finish(
    dense_solver: Callable[[Problem, int], Solve],
    problem: Problem,
    x: Tensor,
    left: Tensor,
    solution: Solution,
) -> None:
    codes, gaps, counts = solution
    assert gaps is not None
    assert counts is not None
    if 2 * len(left) > len(x):  # In place, to save memory. The others leave at the first check.
        more = torch.empty_like(counts)
        dense_solver(problem, len(x))(x, codes, Solution(codes, gaps, more))
        counts += more
        return
    part = Solution(own_codes := codes[left], own_gaps := gaps[left], more := counts[left])
    # Few sizes, because each has a workspace of its own.
    dense_solver(problem, next_power_of_2(len(left)))(x[left], own_codes, part)
    codes[left], gaps[left] = own_codes, own_gaps
    counts[left] += more


def penalties(problem: Problem, lengths: Tensor) -> Tensor:
    """One for each atom. A bad value that the host has not seen, in any atom, makes all NaN."""
    return (0 * lengths).sum().expand_as(lengths) + problem.lam + 0 * problem.step


class TorchRound:
    def __init__(self, dictionary: Tensor, problem: Problem) -> None:
        self._atoms = dictionary.T.contiguous()
        self._problem = problem
        lengths = self._atoms.norm(dim=1)
        self._lam = penalties(problem, lengths)
        self._inverse_lengths = torch.where(lengths > 0, 1 / lengths, 0)

    def __call__(self, x: Tensor, sets: Sets, rows: Tensor, may_move: bool) -> Tensor:
        problem, atoms = self._problem, self._atoms
        assert problem.tol is not None
        indices, codes = sets.indices[rows], sets.codes[rows]
        residual = x[rows] - torch.nn.functional.embedding_bag(
            indices, atoms, per_sample_weights=codes, mode="sum"
        )
        misfit = residual.square().sum(1)
        correlation = residual @ atoms.T

        # How far each atom is beyond its bound, as a distance in the residual's space.
        excess = (correlation.clone() if problem.positive else correlation.abs()).sub_(self._lam)
        excess.mul_(self._inverse_lengths).masked_fill_(self._inverse_lengths == 0, -torch.inf)
        places = (codes != 0).nonzero(as_tuple=True)
        excess[places[0], indices[places]] = torch.inf
        ranked, chosen = excess.topk(SET_SIZE + 1)
        chosen = chosen[:, :SET_SIZE]
        codes = excess.zero_().scatter_add_(1, indices, codes).gather(1, chosen)
        correlation, lam = correlation.gather(1, chosen), self._lam[chosen]

        # With no atom beyond its bound outside the set, the set's gap is that over all atoms.
        gap = gap_of(problem._replace(lam=lam), codes, correlation, misfit) + 0 * lam[:, 0]
        goal = (SHARE_OF_GAP * gap).clamp_min(SHARE_OF_TOL * problem.tol)
        gap = torch.where(ranked[:, -1] > 0, gap + torch.inf, gap)
        if may_move:
            budget = _CPU_GATHER_ELEMENTS if x.is_cpu else _GPU_GATHER_ELEMENTS
            batch = max(budget // (SET_SIZE * max(x.shape[1], SET_SIZE)), 1)
            (moving,) = (gap > problem.tol).nonzero(as_tuple=True)
            for part in moving.split(batch) if len(moving) else ():
                codes[part] = self._descend(
                    chosen[part], codes[part], correlation[part], misfit[part], goal[part]
                )
        sets.indices[rows], sets.codes[rows] = chosen, codes
        return gap

    def _descend(
        self, indices: Tensor, start: Tensor, anchor: Tensor, misfit: Tensor, goal: Tensor
    ) -> Tensor:
        """Greedy FISTA on each row's set, with a step for each atom that makes up for its norm."""
        vectors = torch.nn.functional.embedding(indices, self._atoms)
        gram = vectors @ vectors.mT
        scales = self._inverse_lengths[indices]
        probe = anchor * scales
        for _ in range(POWER_ITERATIONS):
            probe = torch.nn.functional.normalize(probe, dim=1)
            probe = _times(gram, probe * scales) * scales
        step = scales.square() / probe.norm(dim=1, keepdim=True).clamp_min(1)
        problem = self._problem._replace(lam=self._lam[indices], step=step)

        result, origin = start.clone(), torch.arange(len(start), device=start.device)
        codes = point = start
        lowest = _objective(problem, start, misfit)
        slack = ROUNDING_OF_OBJECTIVE * lowest
        for _ in range(MOST_INNER_CHECKS):
            for _ in range(INNER_CHECK_EVERY):
                moved = shrink_(problem, point.addcmul(step, anchor - _times(gram, point - start)))
                velocity = moved - codes
                downhill = torch.linalg.vecdot(point - moved, velocity) <= 0
                codes, point = moved, moved.addcmul(velocity, downhill[:, None].to(moved.dtype))
            correlation = anchor - _times(gram, codes - start)
            remaining = misfit - torch.linalg.vecdot(codes - start, anchor + correlation)
            objective = _objective(problem, codes, remaining)
            fell = objective.abs() <= lowest + slack
            is_short = ~fell | (gap_of(problem, codes, correlation, remaining) > goal)
            result[origin] = codes = codes.where(fell[:, None], result[origin])
            point, step = point.where(fell[:, None], codes), step.where(fell[:, None], step / 2)
            lowest = objective.where(fell, lowest)
            (running,) = is_short.nonzero(as_tuple=True)
            if not len(running):
                break
            if len(running) < len(origin):
                origin, gram, start, anchor, misfit, goal = (
                    each[running] for each in (origin, gram, start, anchor, misfit, goal)
                )
                codes, point, step, lowest, slack = (
                    each[running] for each in (codes, point, step, lowest, slack)
                )
            problem = problem._replace(lam=self._lam[indices[origin]], step=step)
        return result


def _objective(problem: Problem, codes: Tensor, misfit: Tensor) -> Tensor:
    return 0.5 * misfit + (problem.lam * codes.abs() + 0.5 * problem.l2 * codes.square()).sum(1)


def _times(symmetric: Tensor, vectors: Tensor) -> Tensor:
    return torch.bmm(vectors[:, None], symmetric)[:, 0]
