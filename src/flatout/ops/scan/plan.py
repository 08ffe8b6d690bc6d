"""Launch settings for a scan, worked out once for each layout."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from flatout.ops.addressing import VECTOR, axis
from flatout.ops.execution import fresh_results
from flatout.ops.layout import (
    Dim,
    Layout,
    count,
    dense,
    dims_of,
    merged,
    needs_wide_offsets,
)
from flatout.ops.scan.exchange import HEADER_WORDS
from flatout.ops.scan.kernels import scan_kernel
from flatout.ops.scan.reference import WITH_INDICES
from flatout.ops.scan.states import Operation
from flatout.ops.scan.tiling import choose_tiling
from flatout.runtime.device import is_capturing, stream_id
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.launch import Launch

_OPERATORS = {
    "cumsum": ("add", 0),
    "cumprod": ("multiply", 1),
    "logcumsumexp": ("log_add_exp", float("-inf")),
    "cummin": ("larger", -(2**63)),
    "cummax": ("larger", -(2**63)),
}
_LONGEST_PACKED = 2**31  # A packed state has 31 bits for its position.
_SHARED_BOARD_WORDS = 2**16


class ScanPlan:
    """One kind of scan over one layout."""

    def __init__(
        self,
        name: str,
        source: Layout,
        dim: int,
        dtype: torch.dtype,
        reverse: bool,
        owns_board: bool,
    ) -> None:
        self._owns_board = owns_board
        self.results = [dense(source.shape, dtype, source.device)]
        dims = dims_of(source.shape, source.strides, self.results[0].strides) or [Dim(1, (1, 1))]
        step = dims.pop(dim)
        lanes = merged(dims)

        codings = ["value"]
        if name in WITH_INDICES:
            self.results.append(dense(source.shape, torch.int64, source.device))
            fits = dtype.itemsize <= 4 and step.size <= _LONGEST_PACKED
            codings = ["pair"] if fits else ["rank", "match"]
        is_float = codings == ["value"] and dtype.is_floating_point
        state_dtype, state_bytes = (tl.float32, 4) if is_float else (tl.int64, 8)
        self.allocators = [result.allocator() for result in self.results]

        tiling = choose_tiling(name, step, lanes, source)
        tile_steps = tiling.items * tiling.groups
        ragged = not reverse and _is_ragged(step, lanes, tile_steps)
        slots = step.size + (VECTOR.value - 1 if ragged and lanes else 0)
        span_steps = tile_steps * (tiling.span_tiles or ceil_div(slots, tile_steps))
        spans, lane_blocks = ceil_div(slots, span_steps), ceil_div(count(lanes), tiling.lanes)
        posts = _posts(spans, tiling.window) * round_up(count(lanes), tiling.lanes)
        self._board_words = posts and HEADER_WORDS.value + posts * state_bytes // 4

        algebra, lowest_wins = (*_OPERATORS[name], state_dtype), name == "cummin"
        self._launches = [
            Launch(
                scan_kernel,
                (spans * lane_blocks,),
                steps=axis([step], 2, lanes),
                lanes=axis(lanes, 2),
                span_steps=span_steps,
                spans=spans,
                lane_blocks=lane_blocks,
                operation=Operation(*map(tl.constexpr, (*algebra, coding, lowest_wins, reverse))),
                ITEMS=tiling.items,
                GROUPS=tiling.groups,
                LANES=tiling.lanes,
                THREAD_LANES=tiling.thread_lanes,
                WINDOW=tiling.window,
                HOLD=tiling.holds and not ragged,
                STAGES=tiling.stages,
                PREFETCH=tiling.prefetch,
                EVICTION=tiling.eviction,
                RAGGED=ragged,
                WIDE=needs_wide_offsets([*lanes, step]),
                **tiling.compiler_options,
            )
            for coding in codings
        ]

    def run(self, source: Tensor, target: Tensor, indices: Tensor | None = None) -> None:
        board = self._board(source.device) if self._board_words else None
        for launch in self._launches:
            launch.run((source, target, indices, board))

    def as_function(self, kind: Callable[..., Any] | None) -> Callable[[Tensor], Any]:
        """`fresh_results`, with a call fewer for small sums, where eager is hardest to match."""
        if kind is not None or self._board_words:
            return fresh_results(self, kind)
        allocate, launch = self.allocators[0], self._launches[0].run

        def scan(source: Tensor) -> Tensor:
            target = allocate()
            launch((source, target, None, None))
            return target

        return scan

    def _board(self, device: torch.device) -> Tensor:
        # A graph may be replayed on any stream, so it gets a board of its own.
        if self._owns_board or self._board_words > _SHARED_BOARD_WORDS or is_capturing(device):
            return torch.zeros(self._board_words, dtype=torch.int64, device=device)
        return _shared_board(device, stream_id(device))


def _is_ragged(step: Dim, lanes: list[Dim], tile_steps: int) -> bool:
    """Whether rows are long and contiguous, and unaligned in the same way in source and target."""
    return (
        step.strides == (1, 1)
        and step.size % 4 != 0
        and step.size > 2 * tile_steps
        and all((dim.strides[0] - dim.strides[1]) % VECTOR.value == 0 for dim in lanes)
    )


def _posts(spans: int, window: int) -> int:
    """How many totals a lane has room for, over all the levels of the exchange."""
    return spans + _posts(ceil_div(spans, window), window) if spans > 1 else 0


@functools.lru_cache(maxsize=16)
def _shared_board(device: torch.device, stream: int) -> Tensor:
    return torch.zeros(_SHARED_BOARD_WORDS, dtype=torch.int64, device=device)
