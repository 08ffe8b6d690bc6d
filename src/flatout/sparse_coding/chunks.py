"""Feeding rows to a solver a chunk at a time, from the device's memory or the host's."""

import operator
import sys
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from flatout.runtime.device import is_capturing, synchronize
from flatout.runtime.progress import progress
from flatout.sparse_coding.codes import SparseRows, rows_of
from flatout.sparse_coding.problem import Solution, Solve

_GPU_CHUNK_ELEMENTS = 1 << 26
_CPU_CHUNK_ELEMENTS = 1 << 18  # A few such buffers stay in a core's cache.
_MOST_ELEMENTS = 1 << 30  # The tiled kernels' offsets are 32-bit.
_MOST_ROWS = 1 << 21  # And their grids have at most 65,535 tiles of rows.


def choose_chunk_rows(requested: int | None, width: int, device: torch.device) -> int:
    if requested is None:
        elements = _CPU_CHUNK_ELEMENTS if device.type == "cpu" else _GPU_CHUNK_ELEMENTS
        requested = max(elements // width // 512, 1) * 512
    return min(requested, max(_MOST_ELEMENTS // width, 1), _MOST_ROWS)


def solve_in_chunks(
    solve: Solve,
    x: Tensor,
    init: Tensor | None,
    solution: Solution,
    *,
    device: torch.device,
    chunk_rows: int,
    show_progress: bool,
) -> None:
    """Fill in `solution`, which is beside `x`, with `solve`, which runs on `device`."""
    if len(x) <= chunk_rows and x.device == device:
        solve(x, None if init is None else init.to_dense(), solution)
        return
    pending: _HostCopy | None = None
    for rows, x_part, init_part in _chunks(x, init, device, chunk_rows, show_progress):
        part = _map(solution, operator.itemgetter(rows))
        if x.device == device:
            solve(x_part, init_part, part)
            continue
        on_device = _empty_on(device, part)
        solve(x_part, init_part, on_device)
        # The host files the previous chunk away while the device works on this one.
        previous, pending = pending, _HostCopy(on_device, part)
        if previous is not None:
            previous.finish()
    if pending is not None:
        pending.finish()


def solve_to_sparse(
    solve: Solve,
    x: Tensor,
    init: Tensor | None,
    solution: Solution,
    *,
    device: torch.device,
    chunk_rows: int,
    show_progress: bool,
) -> Tensor:
    """As `solve_in_chunks`, but it returns the codes. Those of `solution` only give their shape."""
    codes = SparseRows(solution.codes)
    for rows, x_part, init_part in _chunks(x, init, device, chunk_rows, show_progress):
        part = _map(solution, operator.itemgetter(rows))
        on_device = _empty_on(device, part)
        solve(x_part, init_part, on_device)
        codes.append(rows.start, on_device.codes)
        for field, found in zip(part[1:], on_device[1:], strict=True):
            if field is not None and found is not None:
                field.copy_(found)
    return codes.finish()


def _chunks(
    x: Tensor, init: Tensor | None, device: torch.device, chunk_rows: int, show_progress: bool
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Each chunk's rows, and those of `x` and `init`, dense and on `device`."""
    on_terminal = sys.stderr is not None and sys.stderr.isatty()
    show = show_progress and len(x) > chunk_rows and on_terminal and not is_capturing(device)
    with progress("Sparse coding", len(x), show=show) as advance:
        for start in range(0, len(x), chunk_rows):
            rows = slice(start, min(start + chunk_rows, len(x)))
            init_part = None if init is None else rows_of(init, rows).to(device).to_dense()
            yield rows, x[rows].to(device), init_part
            if show and x.device == device:  # Or the bar would count work that is only queued.
                synchronize(device)
            advance(rows.stop - start)


def _empty_on(device: torch.device, like: Solution) -> Solution:
    return _map(like, lambda field: field.new_empty(field.shape, device=device))


class _HostCopy:
    """A chunk's results on their way to the host, through pinned memory where there is such."""

    def __init__(self, source: Solution, destination: Solution) -> None:
        is_cuda = source.codes.is_cuda
        self._staged = _map(source, lambda field: field.to("cpu", non_blocking=is_cuda))
        self._destination = destination
        self._arrived = (
            torch.cuda.current_stream(source.codes.device).record_event() if is_cuda else None
        )

    def finish(self) -> None:
        if self._arrived is not None:
            self._arrived.synchronize()
        for field, staged in zip(self._destination, self._staged, strict=True):
            if field is not None and staged is not None:
                field.copy_(staged)


def _map(solution: Solution, function: Callable[..., Tensor]) -> Solution:
    codes, gap, iterations = solution
    if gap is None:
        return Solution(function(codes), None, None)
    return Solution(function(codes), function(gap), function(iterations))
