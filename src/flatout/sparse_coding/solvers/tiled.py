"""Solving with a dictionary that does not fit on chip: one to four launches an iteration.

They are replayed from CUDA graphs. With a tolerance, `certify_kernel` measures each row's gap
between replays, and finished rows leave the batch.
"""

import functools
import itertools

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.cache import Scratch, cached_up_to
from flatout.runtime.device import is_capturing
from flatout.runtime.graphs import Replay
from flatout.runtime.integers import ceil_div, next_power_of_2, round_up
from flatout.sparse_coding.problem import CHECK_EVERY, Precision, Problem, Solution, momenta
from flatout.sparse_coding.solvers.arithmetic import (
    SAME_IN_ALL_THREADS,
    gap_terms,
    load_constants,
    relative_gap,
)
from flatout.sparse_coding.solvers.iteration import Mode, State, allocate, bind_iteration, iterate
from flatout.sparse_coding.solvers.operands import (
    ROW_BLOCK,
    TILE,
    Layout,
    Operands,
    accurate_product,
    copy_row,
    shared_launch,
)

_GRAPH_ITERATIONS = 120  # Even, as `CHECK_EVERY` is.
# Without a tolerance, each batch has its own momenta, and so its own graph. Only this many get one,
# so that no solve outgrows the cache and evicts the graphs that its next round starts with.
_GRAPHED_BATCHES = 64
_KEPT_GRAPHS = 4 * _GRAPHED_BATCHES  # A short last chunk has graphs of its own.
# Small problems are bound by launches, so their buffers and graphs outlive the call.
_KEPT_WORKSPACE_BYTES = 128 << 20
# Up to this many multiply-adds a product, a needless batch of iterations costs less than leaving
# the GPU idle while the host reads each check.
_BRIEF_WORK = 1 << 32


class Workspace:
    """Buffers for up to `rows` rows, and the CUDA graphs that iterate on them."""

    def __init__(self, operands: Operands, mode: Mode, rows: int) -> None:
        self._operands = operands
        self._mode = mode
        self._state = allocate(operands.layout, mode, rows, operands.largest.device)
        # It must not hold `self`, or freeing the buffers would wait for `gc`.
        new_replay = functools.partial(_new_replay, operands, mode, self._state)
        self._replay = cached_up_to(_KEPT_GRAPHS)(new_replay)

    def copy_dictionary(self, operands: Operands) -> None:
        """Take another dictionary of the same shape, at the addresses that the graphs read."""
        for own, other in zip(self._operands[1:], operands[1:], strict=True):
            if isinstance(own, Tensor) and isinstance(other, Tensor):
                own.copy_(other)

    def solve(self, problem: Problem, x: Tensor, init: Tensor | None, solution: Solution) -> None:
        state, layout = self._state, self._operands.layout
        rows = round_up(len(x), TILE)
        state.chunk.load(self._operands, problem, x, init)
        state.velocity.zero_()
        if problem.tol is not None:
            self._solve_to_gap(problem, rows, solution)
            return

        if init is not None:
            self._refresh_residual(rows)
        if layout.form == "gram":
            self._refresh_correlation(rows)
        weights = itertools.islice(momenta(), problem.iterations)
        for index in range(ceil_div(problem.iterations, _GRAPH_ITERATIONS)):
            batch = tuple(itertools.islice(weights, _GRAPH_ITERATIONS))
            if index < _GRAPHED_BATCHES:
                self._replay(rows, batch)()
            else:
                iterate(bind_iteration(self._operands, self._mode, state, rows), batch, False)
        state.chunk.store(solution.codes)

    def _solve_to_gap(self, problem: Problem, rows: int, solution: Solution) -> None:
        state, layout = self._state, self._operands.layout
        assert state.origin is not None
        assert state.momentum is not None
        torch.arange(len(state.origin), out=state.origin)
        state.origin[len(solution.codes) :] = -1
        state.momentum.zero_()
        certify = shared_launch(
            certify_kernel, POSITIVE=problem.positive, BLOCK=ROW_BLOCK, **SAME_IN_ALL_THREADS
        )
        done = 0
        while rows:
            self._refresh_residual(rows)
            self._refresh_correlation(rows)
            certify(
                *solution, state.origin, state.chunk.codes, state.correlation, state.residual,
                state.chunk.scale, state.chunk.lam, state.chunk.constants,
                problem.tol, done, problem.iterations, *layout[2:], grid=(rows,),
            )  # fmt: skip
            if done == problem.iterations:
                return
            count = min(CHECK_EVERY, problem.iterations - done)
            rows = self._iterate_unfinished(rows, (0.0,) * count)
            done += count

    def _iterate_unfinished(self, rows: int, weights: tuple[float, ...]) -> int:
        """Iterate on the rows that the last check left running, and return how many are in use."""
        origin, layout = self._state.origin, self._operands.layout
        assert origin is not None
        if is_capturing(origin.device):  # A graph cannot stop early.
            self._replay(rows, weights)()
            return rows
        if origin.is_cuda and rows * layout.padded_features * layout.padded_atoms <= _BRIEF_WORK:
            origins = origin[:rows].to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(origin.device).record_event()
            self._replay(rows, weights)()
            copied.synchronize()
            return self._drop_finished_rows(origins)
        if rows := self._drop_finished_rows(origin[:rows].cpu()):
            self._replay(rows, weights)()
        return rows

    def _drop_finished_rows(self, origins: Tensor) -> int:
        """Move the last running rows into the first free places. Return the rows still needed."""
        state = self._state
        rows, running = len(origins), origins.numpy() >= 0
        count = int(running.sum())
        # Coarse steps, because each row count needs a graph of its own.
        needed = round_up(count, max(TILE, next_power_of_2(count) // 8))
        if needed >= rows or not needed:
            return min(needed, rows)
        sources = needed + running[needed:].nonzero()[0]
        places = (~running).nonzero()[0][: len(sources)]
        source, place = (
            torch.from_numpy(index).to(state.residual.device) for index in (sources, places)
        )
        chunk = state.chunk
        carried = (state.origin, state.momentum, chunk.scale, chunk.x, chunk.codes)
        for buffer in (*carried, state.correlation, state.velocity[0, 0]):
            assert buffer is not None
            buffer.index_copy_(0, place, buffer.index_select(0, source))
        return needed

    def _refresh_residual(self, rows: int) -> None:
        x, codes, *_ = self._state.chunk
        accurate_product(self._state.residual[:rows], codes, self._operands.dictionary, x)

    def _refresh_correlation(self, rows: int) -> None:
        state = self._state
        assert state.correlation is not None
        accurate_product(state.correlation[:rows], state.residual, self._operands.dictionary)


def _new_replay(
    operands: Operands, mode: Mode, state: State, rows: int, weights: tuple[float, ...]
) -> Replay:
    """One iteration on the first `rows` rows for each momentum in `weights`."""
    launches = bind_iteration(operands, mode, state, rows)
    work = functools.partial(iterate, launches, weights, mode.anchored)
    return Replay(work, state.residual.device)


def workspace(operands: Operands, precision: Precision, problem: Problem, rows: int) -> Workspace:
    """A workspace for chunks of up to `rows` rows, for this thread and stream alone."""
    anchored = problem.tol is not None
    mode = Mode(problem.positive, precision == "highest" and not anchored, anchored)
    layout, device, rows = operands.layout, operands.largest.device, round_up(rows, TILE)
    features, atoms = layout.padded_features, layout.padded_atoms
    most_bytes = 14 * rows * (features + atoms) + 8 * features * atoms
    if device.type != "cuda" or most_bytes > _KEPT_WORKSPACE_BYTES or is_capturing(device):
        return Workspace(operands, mode, rows)
    kept = _kept_workspaces(device, layout, mode, rows)
    kept.copy_dictionary(operands)
    return kept


def _blank_workspace(device: torch.device, layout: Layout, mode: Mode, rows: int) -> Workspace:
    def halves(*shape: int) -> Tensor:
        return torch.empty((2, *shape), dtype=torch.float16, device=device)

    features, atoms = layout.padded_features, layout.padded_atoms
    largest = torch.empty((), dtype=torch.float32, device=device)
    gram = halves(atoms, atoms) if layout.form == "gram" else None
    return Workspace(Operands(layout, largest, halves(features, atoms), gram), mode, rows)


_kept_workspaces = Scratch(_blank_workspace, capacity=4)


@triton.jit(do_not_specialize=["result_ptr", "gap_ptr", "count_ptr", "done", "iterations"])
def certify_kernel(
    result_ptr: tl.tensor,
    gap_ptr: tl.tensor,
    count_ptr: tl.tensor,
    origin_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    correlation_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    tol: tl.tensor,
    done: tl.tensor,
    iterations: tl.tensor,
    atoms: tl.tensor,
    padded_features: tl.tensor,
    padded_atoms: tl.tensor,
    POSITIVE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row. A row that is finished writes its results, and −1 for its origin."""
    row = tl.program_id(0).to(tl.int64)
    origin = tl.load(origin_ptr + row)
    if origin < 0:
        return
    dictionary_scale, _, l2 = load_constants(constants_ptr)
    row_scale = tl.load(row_scale_ptr + row)
    codes_ptr += row * padded_atoms

    misfit, penalty, ridge, explained, excess, feasible = 0.0, 0.0, 0.0, 0.0, 0.0, 1.0
    for start in range(0, padded_features, BLOCK):
        feature = start + tl.arange(0, BLOCK)
        residual = tl.load(
            residual_ptr + row * padded_features + feature, feature < padded_features, 0
        )
        misfit += tl.sum(residual * residual)
    for start in range(0, atoms, BLOCK):
        atom = start + tl.arange(0, BLOCK)
        codes = tl.load(codes_ptr + atom, atom < atoms, 0)
        correlation = tl.load(correlation_ptr + row * padded_atoms + atom, atom < atoms, 0)
        lam = tl.load(lam_ptr + atom, atom < atoms, 0) * (1 / row_scale)
        terms = gap_terms(codes, correlation, lam, l2, POSITIVE)
        penalty += terms[0]
        ridge += terms[1]
        explained += terms[2]
        excess += terms[3]
        feasible = tl.minimum(feasible, terms[4])
    gap = relative_gap(misfit, penalty, ridge, explained, excess, feasible, l2)

    if (gap <= tol) | (gap != gap) | (done >= iterations):
        factor = tl.where(gap != gap, float("nan"), row_scale / dictionary_scale)
        copy_row(codes_ptr, atoms, factor, result_ptr + origin * atoms, atoms, BLOCK)
        tl.store(gap_ptr + origin, gap)
        tl.store(count_ptr + origin, done)
        tl.store(origin_ptr + row, -1)
