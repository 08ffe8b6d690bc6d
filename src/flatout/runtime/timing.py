"""Clocks for work on a device. All times are seconds per call."""

import functools
import time
from collections.abc import Callable

import torch

from flatout.runtime.device import device_facts, synchronize
from flatout.runtime.graphs import capture
from flatout.runtime.private import spin_for_cycles

# No card's clock is faster, so a hold lasts at least as long as was asked.
_CYCLES_PER_SECOND = 3e9


def call_time(work: Callable[[], object], device: torch.device, calls: int = 1) -> float:
    """Wall time over back-to-back calls ending in a sync: what an eager program pays."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (time.perf_counter() - start) / calls


def hold_stream(device: torch.device, seconds: float) -> None:
    """Keep the current CUDA stream busy, so that what is queued next has to wait."""
    if device.type == "cuda":
        with torch.cuda.device(device):
            spin_for_cycles(int(seconds * _CYCLES_PER_SECOND))


def queued_time(work: Callable[[], object], device: torch.device, *, hold: float = 1e-4) -> float:
    """Time between two CUDA events around `work`, which is queued while the stream is held.

    The host's cost stays out of it as long as queueing takes less than `hold` seconds.
    """
    return _between_events(work, device, hold)[0]


def unstalled_time(work: Callable[[], object], device: torch.device, hold: float) -> float | None:
    """`queued_time`, or None if the GPU had to wait for the host, as it does when `work` syncs."""
    seconds, stalled = _between_events(work, device, hold)
    return None if stalled else seconds


def _between_events(
    work: Callable[[], object], device: torch.device, hold: float
) -> tuple[float, bool]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.device(device):
        hold_stream(device, hold)
        start.record()
        work()
        end.record()
    stalled = start.query()
    end.synchronize()
    return start.elapsed_time(end) / 1e3, stalled


class DeviceTimer:
    """Times `calls` calls of `work`, which has run before, as one CUDA graph: no host cost."""

    def __init__(self, work: Callable[[], object], device: torch.device, calls: int = 1) -> None:
        def repeat() -> None:
            for _ in range(calls):
                work()

        self._device = device
        self._calls = calls
        self._graph = capture(repeat, device)
        self._graph.replay()  # The first replay uploads the graph.

    def __call__(self, *, cold: bool = False) -> float:
        """One sample. `cold` empties the L2 cache first, which helps only the first call."""
        if cold:
            evict_cache(self._device)
        return queued_time(self._graph.replay, self._device) / self._calls


def evict_cache(device: torch.device) -> None:
    """Fill L2 by reading. A write would leave dirty lines for the timed kernel to pay for."""
    _eviction_buffer(device).sum()


@functools.lru_cache(maxsize=1)
def _eviction_buffer(device: torch.device) -> torch.Tensor:
    return torch.zeros(device_facts(device).l2_bytes, dtype=torch.float32, device=device)
