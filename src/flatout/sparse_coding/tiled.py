"""Solving with a dictionary that does not fit on chip: two to four launches an iteration."""

import functools
import itertools
import threading
from collections.abc import Hashable

import torch
from torch import Tensor

from flatout.runtime.device import is_capturing, stream_id
from flatout.runtime.graphs import Replay
from flatout.runtime.integers import next_power_of_2, round_up
from flatout.sparse_coding.iteration import Mode, allocate, build_stages, iterate
from flatout.sparse_coding.kernels.certificate import certify_kernel
from flatout.sparse_coding.operands import (
    ROW_BLOCK,
    TILE,
    Layout,
    Operands,
    accurate_product,
    shared_launch,
)
from flatout.sparse_coding.problem import CHECK_EVERY, Precision, Problem, Solution, momenta

_GRAPH_ITERATIONS = 120  # Even, as `CHECK_EVERY` is.
_MOST_GRAPHS = 64
# Small problems are bound by launches, so their buffers and graphs outlive the call.
_KEPT_WORKSPACE_BYTES = 128 << 20
_KEPT_WORKSPACES = 4
# Up to this many multiply-adds a product, a needless batch of iterations costs less than leaving
# the GPU idle while the host reads each check.
_BRIEF_WORK = 1 << 32


class Workspace:
    """Buffers for up to `rows` rows, and the CUDA graphs that iterate on them."""

    def __init__(self, operands: Operands, mode: Mode, rows: int) -> None:
        self._operands = operands
        self._mode = mode
        self._state = allocate(operands.layout, mode, rows, operands.largest.device)
        self._graphs: dict[Hashable, Replay] = {}

    def copy_dictionary(self, operands: Operands) -> None:
        """Take another dictionary of the same shape, at the addresses that the graphs read."""
        for own, other in zip(self._operands[1:], operands[1:], strict=True):
            if isinstance(own, Tensor) and isinstance(other, Tensor):
                own.copy_(other)

    def solve(self, problem: Problem, x: Tensor, init: Tensor | None, solution: Solution) -> None:
        state, layout = self._state, self._operands.layout
        rows = round_up(len(x), TILE)
        state.rows.load(self._operands, problem, x, init)
        state.velocity.zero_()
        if problem.tol is not None:
            self._solve_to_gap(problem, rows, solution)
            return

        if init is not None:
            self._refresh_residual(rows)
        if layout.form == "gram":
            self._refresh_correlation(rows)
        weights = itertools.islice(momenta(), problem.iterations)
        while batch := tuple(itertools.islice(weights, _GRAPH_ITERATIONS)):
            self._iterate(rows, batch)
        state.rows.store(solution.codes)

    def _solve_to_gap(self, problem: Problem, rows: int, solution: Solution) -> None:
        state, layout = self._state, self._operands.layout
        assert state.origin is not None
        assert state.momentum is not None
        torch.arange(len(state.origin), out=state.origin)
        state.origin[len(solution.codes) :] = -1
        state.momentum.zero_()
        certify = shared_launch(certify_kernel, POSITIVE=problem.positive, BLOCK=ROW_BLOCK)
        done = 0
        while rows:
            self._refresh_residual(rows)
            self._refresh_correlation(rows)
            certify(
                *solution, state.origin, state.rows.codes, state.correlation, state.residual,
                state.rows.scale, state.rows.lam, state.rows.constants,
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
            self._iterate(rows, weights)
            return rows
        if origin.is_cuda and rows * layout.padded_features * layout.padded_atoms <= _BRIEF_WORK:
            origins = origin[:rows].to("cpu", non_blocking=True)
            copied = torch.cuda.current_stream(origin.device).record_event()
            self._iterate(rows, weights)
            copied.synchronize()
            return self._drop_finished_rows(origins)
        if rows := self._drop_finished_rows(origin[:rows].cpu()):
            self._iterate(rows, weights)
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
        carried = (state.origin, state.momentum, state.rows.scale, state.rows.x, state.rows.codes)
        for buffer in (*carried, state.correlation, state.velocity[0, 0]):
            assert buffer is not None
            buffer.index_copy_(0, place, buffer.index_select(0, source))
        return needed

    def _refresh_residual(self, rows: int) -> None:
        x, codes, *_ = self._state.rows
        accurate_product(self._state.residual[:rows], codes, self._operands.dictionary, x)

    def _refresh_correlation(self, rows: int) -> None:
        state = self._state
        assert state.correlation is not None
        accurate_product(state.correlation[:rows], state.residual, self._operands.dictionary)

    def _iterate(self, rows: int, weights: tuple[float, ...]) -> None:
        key = rows, weights[0], len(weights)
        if key not in self._graphs:
            if len(self._graphs) == _MOST_GRAPHS:
                self._graphs.popitem()  # The newest: a long solve cycles through them in order.
            stages = build_stages(self._operands, self._mode, self._state, rows)
            work = functools.partial(iterate, stages, weights, self._mode.anchored)
            self._graphs[key] = Replay(work, self._state.residual.device)
        self._graphs[key]()


def workspace(operands: Operands, precision: Precision, problem: Problem, rows: int) -> Workspace:
    """A workspace for chunks of up to `rows` rows, for this thread and stream alone."""
    anchored = problem.tol is not None
    mode = Mode(problem.positive, precision == "highest" and not anchored, anchored)
    layout, device, rows = operands.layout, operands.largest.device, round_up(rows, TILE)
    features, atoms = layout.padded_features, layout.padded_atoms
    most_bytes = 14 * rows * (features + atoms) + 8 * features * atoms
    if device.type != "cuda" or most_bytes > _KEPT_WORKSPACE_BYTES or is_capturing(device):
        return Workspace(operands, mode, rows)
    kept = _kept_workspace(layout, mode, rows, device, stream_id(device), threading.get_ident())
    kept.copy_dictionary(operands)
    return kept


@functools.lru_cache(maxsize=_KEPT_WORKSPACES)
def _kept_workspace(
    layout: Layout, mode: Mode, rows: int, device: torch.device, *owner: int
) -> Workspace:
    def halves(*shape: int) -> Tensor:
        return torch.empty((2, *shape), dtype=torch.float16, device=device)

    features, atoms = layout.padded_features, layout.padded_atoms
    with torch.inference_mode(False):  # Later calls write to the buffers in any mode.
        largest = torch.empty((), dtype=torch.float32, device=device)
        gram = halves(atoms, atoms) if layout.form == "gram" else None
        return Workspace(Operands(layout, largest, halves(features, atoms), gram), mode, rows)
