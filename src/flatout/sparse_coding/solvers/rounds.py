"""A round of `working_sets.py` as kernels: the residual, its cosines, the next set, and its solve.

They see atoms of unit norm, with the penalties divided to match. The set is *complete* if no atom
outside it can be beyond its bound, whatever the cosines' rounding. Only then is a row certified,
from float32 correlations with the set's atoms. The Gram matrix has fp16's error, but it multiplies
only the move since the round began, so that error shrinks from round to round.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div
from flatout.sparse_coding import working_sets
from flatout.sparse_coding.problem import Problem
from flatout.sparse_coding.reference import unit_atoms
from flatout.sparse_coding.solvers.arithmetic import (
    SAME_IN_ALL_THREADS,
    damp,
    floor_power_of_2,
    gap_terms,
    relative_gap,
    shrink,
)
from flatout.sparse_coding.solvers.operands import shared_launch
from flatout.sparse_coding.solvers.screening import (
    UNIT_GAIN,
    Screen,
    cosine_error,
    narrowed,
    row_options,
    store_direction,
)

_SET = tl.constexpr(working_sets.SET_SIZE)
_SHARE_OF_TOL = tl.constexpr(working_sets.SHARE_OF_TOL)
_SHARE_OF_GAP = tl.constexpr(working_sets.SHARE_OF_GAP)
_CHECK_EVERY = tl.constexpr(working_sets.INNER_CHECK_EVERY)
_POWER_ITERATIONS = tl.constexpr(working_sets.POWER_ITERATIONS)
_ROUNDING_OF_OBJECTIVE = tl.constexpr(working_sets.ROUNDING_OF_OBJECTIVE)
_LANES = tl.constexpr(1024)
_LOWEST = tl.constexpr(-(2**31))
_SEARCHED_BITS = tl.constexpr(20)  # A float's sign, its exponent, and 11 more.
_TWO_TO_A_MULTIPROCESSOR = {"maxnreg": 128}  # They hide each other's waits.


class KernelRound:
    def __init__(self, dictionary: Tensor, problem: Problem) -> None:
        self._problem = problem
        self._atoms, self._lengths = unit_atoms(dictionary.T.float())
        self._narrow_atoms = narrowed(self._atoms)
        self._lam = working_sets.penalties(problem, self._lengths) / self._lengths

    def __call__(self, x: Tensor, sets: working_sets.Sets, rows: Tensor, may_move: bool) -> Tensor:
        problem, grid = self._problem, (len(rows),)
        count, features = self._atoms.shape
        screen = Screen.allocate(self._narrow_atoms, len(rows))
        residual, norms, gaps = x.new_empty(*grid, features), x.new_empty(grid), x.new_empty(grid)
        shared_launch(set_residual_kernel, **row_options(features))(
            x, rows, *sets, self._atoms, self._lengths, residual, norms, screen.directions,
            grid=grid,
        )  # fmt: skip
        screen.measure(self._narrow_atoms)
        shared_launch(
            choose_set_kernel,
            atoms=count,
            stride=screen.cosines.shape[1],
            error=cosine_error(features),
            BLOCK_BITS=ceil_div(count, _LANES.value).bit_length(),
            POSITIVE=problem.positive,
        )(
            rows, *sets, screen.cosines, norms, self._lam,
            x.new_empty(*grid, _SET.value, dtype=torch.int32), gaps, grid=grid,
        )  # fmt: skip
        options = _TWO_TO_A_MULTIPROCESSOR if device_facts(x.device).is_nvidia else {}
        shared_launch(
            solve_set_kernel, FEATURES=features, DEPTH=32, POSITIVE=problem.positive, num_warps=8,
            **options, **SAME_IN_ALL_THREADS,
        )(
            rows, *sets, self._atoms, self._lengths, self._lam, residual, norms, gaps,
            problem.l2, problem.tol, working_sets.MOST_INNER_CHECKS * may_move, grid=grid,
        )  # fmt: skip
        return gaps


@triton.jit(do_not_specialize_on_alignment=["x_ptr"])
def set_residual_kernel(
    x_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    atoms_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    FEATURES: tl.constexpr,
    WIDTH: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64)
    row = tl.load(rows_ptr + place)
    feature = tl.arange(0, WIDTH)
    exists = feature < FEATURES
    fit = tl.zeros((GROUP, WIDTH), tl.float32)
    for first in range(0, _SET, GROUP):
        members = row * _SET + first + tl.arange(0, GROUP)[:, None]
        codes, atom = tl.load(codes_ptr + members), tl.load(indices_ptr + members)
        is_used = codes != 0
        vectors = tl.load(atoms_ptr + atom * FEATURES + feature[None, :], is_used & exists, 0)
        fit += codes * tl.load(lengths_ptr + atom, is_used, 0) * vectors
    residual = tl.load(x_ptr + row * FEATURES + feature, exists, 0) - tl.sum(fit, 0)
    tl.store(residual_ptr + place * FEATURES + feature, residual, exists)
    tl.store(norms_ptr + place, store_direction(directions_ptr, place, residual, FEATURES))


@triton.jit
def _count_from(best: tl.tensor, second: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    return tl.sum((best >= threshold).to(tl.int32) + (second >= threshold).to(tl.int32))


@triton.jit
def choose_set_kernel(
    rows_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    cosines_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    gaps_ptr: tl.tensor,
    atoms: tl.tensor,
    stride: tl.tensor,
    error: tl.tensor,
    BLOCK_BITS: tl.constexpr,
    POSITIVE: tl.constexpr,
) -> None:
    """Fills the set's free places, or gives them −1. The gap gets 0 if it is complete, else ∞.

    Each lane keeps the two best of the atoms that pass through it. A key sorts as the atom's excess
    over its bound does, and has the number of its block in the low bits.
    """
    place = tl.program_id(0).to(tl.int64)
    members = tl.load(rows_ptr + place) * _SET + tl.arange(0, _SET)
    is_free = tl.load(codes_ptr + members) == 0
    kept = tl.load(indices_ptr + members)
    cosines_ptr += place * stride
    tl.store(cosines_ptr + kept, float("-inf"), ~is_free)
    tl.debug_barrier()

    length, lane = tl.load(norms_ptr + place), tl.arange(0, _LANES)
    best = tl.full((_LANES,), _LOWEST, tl.int32)
    second, third = best, best
    for block in tl.range(0, tl.cdiv(atoms, _LANES), loop_unroll_factor=2):
        atom = block * _LANES + lane
        cosine = tl.load(cosines_ptr + atom, atom < atoms, float("-inf")).to(tl.float32)
        pull = cosine if POSITIVE else tl.abs(cosine)
        excess = (pull + error) * length - tl.load(lam_ptr + atom, atom < atoms, 0)
        bits = excess.to(tl.int32, bitcast=True)
        key = (bits ^ ((bits >> 31) & 0x7FFFFFFF)) >> BLOCK_BITS << BLOCK_BITS | block
        key = tl.where(cosine == float("-inf"), _LOWEST, key)
        third = tl.maximum(third, tl.minimum(second, key))
        second = tl.maximum(second, tl.minimum(best, key))
        best = tl.maximum(best, key)

    # Bisect for the highest key that too many reach. The first step tries 0.
    room = tl.sum(is_free.to(tl.int32))
    all_fit = _count_from(best, second, 0) <= room
    crowded = tl.where(all_fit, _LOWEST, 0)
    stride_of_keys = 1 << 30
    for _ in range(1, _SEARCHED_BITS):
        trial = crowded + stride_of_keys
        crowded = tl.where(_count_from(best, second, trial) > room, trial, crowded)
        stride_of_keys >>= 1
    highest_left = crowded + (2 * stride_of_keys - 1)

    chosen_ptr += place * _SET
    takes_best, takes_second = best > highest_left, second > highest_left
    taken = takes_best.to(tl.int32) + takes_second.to(tl.int32)
    position = tl.cumsum(taken, 0) - taken
    block_mask: tl.constexpr = (1 << BLOCK_BITS) - 1
    tl.store(chosen_ptr + position, (best & block_mask) * _LANES + lane, takes_best)
    tl.store(chosen_ptr + position + 1, (second & block_mask) * _LANES + lane, takes_second)
    tl.debug_barrier()
    rank = tl.cumsum(is_free.to(tl.int32), 0) - 1
    fresh = tl.load(chosen_ptr + rank, is_free & (rank < tl.sum(taken)), -1)
    tl.store(indices_ptr + members, fresh, is_free)
    tl.store(gaps_ptr + place, tl.where(all_fit & (tl.max(third) < 0), 0.0, float("inf")))


@triton.jit
def _times(gram: tl.tensor, vector: tl.tensor) -> tl.tensor:
    return tl.sum(gram * vector[None, :], 1)


@triton.jit
def _objective(codes: tl.tensor, misfit: tl.tensor, lam: tl.tensor, l2: tl.tensor) -> tl.tensor:
    return 0.5 * misfit + tl.sum(lam * tl.abs(codes) + 0.5 * l2 * codes * codes)


@triton.jit
def _gap(
    codes: tl.tensor,
    correlation: tl.tensor,
    misfit: tl.tensor,
    lam: tl.tensor,
    l2: tl.tensor,
    POSITIVE: tl.constexpr,
) -> tl.tensor:
    """At unit norm, each atom has an `l2` of its own."""
    penalty, ridge, explained, _, feasible = gap_terms(codes, correlation, lam, l2, POSITIVE)
    excess = tl.maximum((correlation if POSITIVE else tl.abs(correlation)) - lam, 0.0)
    weighted = tl.sum(excess * excess / l2)
    return relative_gap(misfit, penalty, ridge, explained, weighted, feasible, 1.0)


@triton.jit(do_not_specialize=["most_checks"])
def solve_set_kernel(
    rows_ptr: tl.tensor,
    indices_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    atoms_ptr: tl.tensor,
    lengths_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    norms_ptr: tl.tensor,
    gaps_ptr: tl.tensor,
    l2: tl.tensor,
    tol: tl.tensor,
    most_checks: tl.tensor,
    FEATURES: tl.constexpr,
    DEPTH: tl.constexpr,
    POSITIVE: tl.constexpr,
) -> None:
    """Adds the set's gap to the row's. If that is above `tol`, runs greedy FISTA on the set."""
    place = tl.program_id(0).to(tl.int64)
    members = tl.load(rows_ptr + place) * _SET + tl.arange(0, _SET)
    atom = tl.load(indices_ptr + members)
    is_member = atom >= 0
    length = tl.load(norms_ptr + place)
    scale = floor_power_of_2(length)

    gram = tl.zeros((_SET, _SET), tl.float32)
    products = tl.zeros((_SET, DEPTH), tl.float32)
    for first in range(0, FEATURES, DEPTH):
        feature = first + tl.arange(0, DEPTH)[None, :]
        entries = atoms_ptr + atom[:, None] * FEATURES + feature
        vectors = tl.load(entries, is_member[:, None] & (feature < FEATURES), 0)
        residual = tl.load(residual_ptr + place * FEATURES + feature, feature < FEATURES, 0)
        products += vectors * residual
        narrow = (vectors * UNIT_GAIN).to(tl.float16)
        gram = tl.dot(narrow, narrow.T, gram)
    gram *= 1 / (UNIT_GAIN * UNIT_GAIN)

    atom_length = tl.load(lengths_ptr + atom, is_member, 1)
    anchor = tl.sum(products, 1) / scale
    start = tl.load(codes_ptr + members) * atom_length / scale
    lam = tl.load(lam_ptr + atom, is_member, 0) / scale
    ridge = l2 / atom_length / atom_length
    misfit = (length / scale) * (length / scale)
    gap = _gap(start, anchor, misfit, lam, ridge, POSITIVE) + 0 * tl.load(lam_ptr)
    goal = tl.maximum(_SHARE_OF_GAP * gap, _SHARE_OF_TOL * tol)
    gap += tl.load(gaps_ptr + place)
    tl.debug_barrier()
    tl.store(gaps_ptr + place, gap)

    if (gap > tol) & (most_checks > 0):
        probe, largest = anchor, 1.0
        for _ in range(_POWER_ITERATIONS):
            probe = _times(gram, probe)
            largest = tl.sqrt(tl.sum(probe * probe))
            probe *= 1 / tl.maximum(largest, 1e-20)
        step = 1 / tl.maximum(largest, 1.0)

        codes, point, checks = start, start, most_checks
        checked, lowest = start, _objective(start, misfit, lam, ridge)
        slack = _ROUNDING_OF_OBJECTIVE * lowest
        while checks > 0:
            for _ in range(_CHECK_EVERY):
                descent = anchor - _times(gram, point - start)
                moved = damp(shrink(point + step * descent, step * lam, POSITIVE), step, ridge)
                velocity = moved - codes
                momentum = tl.where(tl.sum((point - moved) * velocity) > 0, 0.0, 1.0)
                codes, point = moved, moved + momentum * velocity
            correlation = anchor - _times(gram, codes - start)
            remaining = misfit - tl.sum((codes - start) * (anchor + correlation))
            is_short = _gap(codes, correlation, remaining, lam, ridge, POSITIVE) > goal
            objective = _objective(codes, remaining, lam, ridge)
            fell = tl.abs(objective) <= lowest + slack
            codes = tl.where(fell, codes, checked)
            checked, point = codes, tl.where(fell, point, codes)
            step, lowest = tl.where(fell, step, step / 2), tl.where(fell, objective, lowest)
            checks = tl.where(fell, tl.where(is_short, checks - 1, 0), checks - 1)
        tl.store(codes_ptr + members, codes * scale / atom_length)
