"""Replaying launch-bound sequences from CUDA graphs."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from flatout.runtime import private
from flatout.runtime.device import is_capturing

# cuBLAS keeps a workspace for each stream that it sees, and a graph uses that of its capture.
# So every calling stream has one side stream of its own, and no workspace is raced for.
_capture_lock = threading.Lock()
_capture_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def capture(
    work: Callable[[], object], device: torch.device, *, pool: Any = None
) -> torch.cuda.CUDAGraph:
    """Record `work`, which must have run once before, without running it.

    Unlike `torch.cuda.graph`, this syncs only when memory is short, and it lets other threads go on
    using the device. Graphs that never overlap can share their scratch memory through one `pool`,
    from `torch.cuda.graph_pool_handle`.
    """
    with _capture_lock, _collector_paused(), torch.cuda.device(device):
        _make_room()
        caller = (torch.cuda.current_device(), torch.cuda.current_stream().cuda_stream)
        if caller not in _capture_streams:
            _capture_streams[caller] = torch.cuda.Stream()
        with torch.cuda.stream(_capture_streams[caller]):
            # Destroying a graph frees its stream's workspace, even under other graphs that use it.
            # Doing that first makes this graph take a new one, from the pool that it keeps alive.
            _capture_and_destroy_a_blank()
            graph, pool = torch.cuda.CUDAGraph(), pool or torch.cuda.graph_pool_handle()
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                work()
            finally:
                _end_capture(graph, pool)
    return graph


def _make_room() -> None:
    """A capture cannot reclaim the allocator's idle blocks, nor the pools of dead graphs."""
    idle = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    if idle > torch.cuda.mem_get_info()[0]:
        torch.cuda.empty_cache()


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Collecting a dead graph in the middle of a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # torch leaves its allocator and its random generator in capture mode when a capture fails.
        with contextlib.suppress(RuntimeError):
            private.end_allocating_to_pool(torch.cuda.current_device(), pool)
        _capture_and_destroy_a_blank()
        raise


def _capture_and_destroy_a_blank() -> None:
    blank = torch.cuda.CUDAGraph()
    blank.capture_begin(capture_error_mode="thread_local")
    private.spin_for_cycles(1)
    blank.capture_end()


class Replay:
    """Runs `work` directly the first time, and from a CUDA graph after that.

    `work` must read and write the same tensors on every call, with anything that changes held in
    them. Off CUDA, and inside the user's own capture, it always runs directly. Two streams or
    threads must not share one: keep it with the `Scratch` memory that it works on.
    """

    def __init__(
        self, work: Callable[[], object], device: torch.device, *, pool: Any = None
    ) -> None:
        self._work = work
        self._pool = pool
        self._device = device
        self._has_run = False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        if not self._has_run or self._device.type != "cuda" or is_capturing(self._device):
            self._work()
            self._has_run = True
            return
        if self._graph is None:
            self._graph = capture(self._work, self._device, pool=self._pool)
        self._graph.replay()
