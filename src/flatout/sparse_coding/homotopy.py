"""Least angle regression (Efron, Hastie, Johnstone and Tibshirani, 2004) for many rows at once.

Codes move so that the residual's correlations with the active atoms fall together, and an atom
joins when its own is as large. If atoms also leave when their codes reach zero, each level on the
way solves the lasso with that `lam`. So nearly parallel atoms, on which FISTA crawls, cost no more
steps than any others.
"""

import math
from dataclasses import dataclass, fields

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

from flatout.runtime.precision import without_autocast
from flatout.sparse_coding.chunks import solve_in_chunks
from flatout.sparse_coding.problem import Solution

_CPU_ELEMENTS = 1 << 18  # In a chunk's correlations, which every step passes over several times.
_GPU_ELEMENTS = 1 << 24
_MOST_ACTIVE = 128  # A step factors each row's Gram matrix, so beyond this FISTA is cheaper.


def least_angle(x: Tensor, atoms: Tensor, steps: int, *, progress: bool) -> Tensor:
    """Codes for rows `x` and atoms `[K, d]`, on the way to the atom that joins after `steps`."""
    return _solve(x, atoms, _Goal(0.0, steps, steps, is_lasso=False, positive=False), progress)


def lasso(
    x: Tensor, atoms: Tensor, lam: float, steps: int, *, positive: bool, progress: bool
) -> Tensor:
    """The lasso's codes. A row that needs too many steps or atoms gets those of a larger `lam`."""
    most_active = _MOST_ACTIVE if lam else steps  # At 0, FISTA cannot tell when it has finished.
    return _solve(x, atoms, _Goal(lam, steps, most_active, True, positive), progress)


@dataclass(frozen=True)
class _Goal:
    lam: float
    steps: int
    most_active: int
    is_lasso: bool
    positive: bool


@dataclass
class _Paths:
    """The rows that are under way. Each has as many slots for active atoms as any of them needs."""

    rows: Tensor  # Their places in the chunk.
    correlations: Tensor  # [rows, K], with the residual.
    is_active: Tensor  # [rows, K]
    level: Tensor  # [rows, 1]: the size of the active atoms' correlations.
    indices: Tensor  # [rows, slots], as are the next two.
    signs: Tensor  # Of the correlations. 0 in an empty slot.
    codes: Tensor
    gram: Tensor  # [rows, slots, slots]. An empty slot has its row and column of the identity.

    def select(self, rows: Tensor) -> "_Paths":
        return _Paths(*(getattr(self, each.name).index_select(0, rows) for each in fields(self)))

    def join(self, rows: Tensor, indices: Tensor, atoms: Tensor) -> None:
        if self.signs[rows].all(1).any():
            self.indices, self.signs, self.codes = (
                pad(each, (0, 1)) for each in (self.indices, self.signs, self.codes)
            )
            self.gram = pad(self.gram, (0, 1, 0, 1))
            self.gram[:, -1, -1] = 1
        slots = self.signs[rows].abs().argmin(1)
        self.indices[rows, slots] = indices
        self.signs[rows, slots] = self.correlations[rows, indices].sign()
        self.is_active[rows, indices] = True
        overlaps = (atoms[indices] @ atoms.T).gather(1, self.indices[rows]) * self.signs[rows].abs()
        self.gram[rows, slots] = self.gram[rows, :, slots] = overlaps

    def leave(self, rows: Tensor, slots: Tensor) -> None:
        self.is_active[rows, self.indices[rows, slots]] = False
        self.signs[rows, slots] = self.codes[rows, slots] = 0
        self.gram[rows, slots] = self.gram[rows, :, slots] = 0
        self.gram[rows, slots, slots] = 1

    def write(self, codes: Tensor) -> None:
        codes.index_put_((self.rows[:, None], self.indices), self.codes, accumulate=True)


def _solve(x: Tensor, atoms: Tensor, goal: _Goal, progress: bool) -> Tensor:
    codes = x.new_empty(len(x), len(atoms), dtype=atoms.dtype)
    elements = _CPU_ELEMENTS if atoms.is_cpu else _GPU_ELEMENTS
    # A Gram matrix is seldom at its largest, so it is counted at a sixteenth of that.
    row_elements = max(len(atoms), min(goal.most_active, *atoms.shape) ** 2 // 16)
    with without_autocast(atoms.device):
        solve_in_chunks(
            lambda rows, _, part: _follow(rows.to(atoms.dtype), atoms, goal, part.codes.zero_()),
            x,
            None,
            Solution(codes, None, None),
            device=atoms.device,
            chunk_rows=max(elements // row_elements, 1),
            show_progress=progress,
        )
    return codes


def _follow(x: Tensor, atoms: Tensor, goal: _Goal, codes: Tensor) -> None:
    correlations = x @ atoms.T
    level, first = (correlations if goal.positive else correlations.abs()).max(1, keepdim=True)
    rows, empty = torch.arange(len(x), device=x.device), x.new_zeros(len(x), 0)
    is_active = torch.zeros_like(correlations, dtype=torch.bool)
    paths = _Paths(
        rows, correlations, is_active, level, empty.long(), empty, empty, x.new_zeros(len(x), 0, 0)
    )
    (running,) = (level[:, 0] > goal.lam).nonzero(as_tuple=True)
    if not len(running):
        return
    paths = paths.select(running)
    paths.join(rows[: len(running)], first[running, 0], atoms)
    for _ in range(goal.steps):
        if not len(paths.rows):
            return
        is_done = _step(paths, atoms, goal)
        if is_done.any():
            paths.select(is_done.nonzero()[:, 0]).write(codes)
            paths = paths.select((~is_done).nonzero()[:, 0])
    paths.write(codes)


def _step(paths: _Paths, atoms: Tensor, goal: _Goal) -> Tensor:
    """Lower each row's level until an atom joins or leaves. Returns which rows end there."""
    rounding = 1e3 * torch.finfo(atoms.dtype).eps
    factor, failures = torch.linalg.cholesky_ex(paths.gram)
    pivots = factor.diagonal(dim1=1, dim2=2).square() / paths.gram.diagonal(dim1=1, dim2=2)
    is_regular = ((failures == 0) & (pivots.amin(1) > rounding))[:, None]
    slopes = torch.cholesky_solve(paths.signs[:, :, None], factor)[:, :, 0].where(is_regular, 0)
    rates = embedding_bag(paths.indices, atoms, per_sample_weights=slopes, mode="sum") @ atoms.T

    # How fast each atom closes in on the level, over the distance left. Counting that as at least
    # a rounding error keeps out a copy of an active atom, which moves with the level.
    floor = rounding * paths.level
    approach = (1 - rates).div_((paths.level - paths.correlations).clamp_min_(floor))
    if not goal.positive:
        below = (1 + rates).div_((paths.level + paths.correlations).clamp_min_(floor))
        approach = approach.maximum(below)
    fastest, joining = approach.masked_fill_(paths.is_active, 0).max(1, keepdim=True)
    to_join = torch.where(fastest > 0, 1 / fastest, math.inf)
    is_shrinking = (slopes * paths.signs < 0) & goal.is_lasso
    to_leave, leaving = (paths.codes / slopes).abs().where(is_shrinking, math.inf).min(1, True)
    to_end = paths.level - goal.lam

    distance = to_join.minimum(to_leave).minimum(to_end)
    paths.codes.addcmul_(slopes, distance)
    paths.correlations.addcmul_(rates, distance, value=-1)
    paths.level -= distance
    leaves = to_leave <= to_join
    is_full = paths.signs.count_nonzero(1)[:, None] >= min(goal.most_active, atoms.shape[1])
    is_done = (distance >= to_end) | ~is_regular | (is_full & ~leaves)
    (rows,) = (leaves & ~is_done)[:, 0].nonzero(as_tuple=True)
    if len(rows):
        paths.leave(rows, leaving[rows, 0])
    (rows,) = (~leaves & ~is_done)[:, 0].nonzero(as_tuple=True)
    paths.join(rows, joining[rows, 0], atoms)
    return is_done[:, 0]
