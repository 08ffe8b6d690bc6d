"""One candidate on one case: its first calls, checks, memory and timers."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from flatout.bench.case import Candidate, Case, Work
from flatout.bench.results import Clock, Outcome, Status
from flatout.bench.runner.checking import (
    Checker,
    Inputs,
    WrongResultError,
    copy_inputs,
    refill,
    same_values,
    snapshot,
    tensors_in,
)
from flatout.bench.runner.poison import poison_blocks, poisoned_memory
from flatout.runtime import helper, tapes
from flatout.runtime.checks import check_integer, check_number
from flatout.runtime.device import synchronize
from flatout.runtime.timing import DeviceTimer, call_time, evict_cache, hold_stream, unstalled_time

Timer = Callable[[], float | None]


@dataclass(frozen=True)
class Sampling:
    """How long to sample a case. Counts that are left out are chosen from the times seen."""

    seconds: float = 1.0
    calls: int | None = None
    warmup: int | None = None
    rounds: int | None = None

    def __post_init__(self) -> None:
        check_number("seconds", self.seconds, at_least=0)
        for name, least in (("calls", 1), ("warmup", 0), ("rounds", 1)):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), at_least=least)


class Trial:
    """A candidate with its own copy of the inputs. Its checks raise `WrongResultError`."""

    _work: Work

    def __init__(
        self, case: Case, candidate: Candidate, outcome: Outcome, device: torch.device
    ) -> None:
        self.candidate = candidate
        self.outcome = outcome
        self._case = case
        self._device = device
        self._result_sizes: list[tuple[int, torch.device]] = []
        # Answers to the last check are kept, or a later candidate could be handed their memory.
        self._results: list[Any] = []

    @property
    def is_running(self) -> bool:
        return self.outcome.status == "ok"

    def drop(self, status: Status, reason: str) -> None:
        self.outcome.status, self.outcome.reason = status, reason
        self.outcome.samples, self.outcome.error = {}, None

    def start(self, inputs: Inputs, checker: Checker) -> None:
        """Set up, time the first call, and check it."""
        self._inputs = copy_inputs(inputs)
        allocated, graph_segments = self._allocated(), self._graph_scratch().keys()
        with poisoned_memory(self._device):
            self._work = _bind(self.candidate, self._inputs)
            synchronize(self._device)
            began = time.perf_counter()
            result = self._work()
            synchronize(self._device)
            self.outcome.first_call = time.perf_counter() - began
            for _ in range(self._case.checked_calls - 1):
                result = self._work()

        self._result_sizes = [
            (tensor.numel() * tensor.element_size(), tensor.device) for tensor in tensors_in(result)
        ]
        with_result = self._allocated()
        copied = snapshot(result)
        copy_size = self._allocated() - with_result
        del result
        self._measure_memory(allocated + copy_size, graph_segments)
        self._poison_likely_blocks()

        self._results.append(copied)
        self.outcome.error = checker.error_of(self.candidate, copied)
        if not self._case.stateful:
            self._check_inputs_kept(inputs)

    def make_timers(self, sampling: Sampling) -> dict[Clock, Timer]:
        """Warm up, and make a timer for each clock that can be read. They may hold CUDA graphs."""
        work, device = self._work, self._device
        helper.wait()
        if self.candidate.ours and sampling.warmup != 0 and tapes.is_wanted():
            tapes.library()
            for _ in range(3):  # A call is planned, recorded, and then played, as is its backward.
                work()
        rough = call_time(work, device)
        warmup = _calls_in(0.01, rough) - 1 if sampling.warmup is None else sampling.warmup
        if warmup:
            rough = call_time(work, device, warmup)
        if self._case.whole_steps:
            return {
                "call": partial(self._time_steps, sampling.calls or _calls_in(0.12, rough), rough)
            }
        # Many calls spread the first one's latency and the final sync; slow work needs fewer.
        calls = sampling.calls or max(_calls_in(0.003, rough), min(20, _calls_in(0.04, rough)))

        timers: dict[Clock, Timer] = {"call": partial(call_time, work, device, calls)}
        if device.type == "cuda":
            timers |= self._device_timers(rough)
        return timers

    def take_samples(self, timers: dict[Clock, Timer]) -> None:
        samples = self.outcome.samples
        for clock, timer in list(timers.items()):
            seconds = timer()
            if seconds is None:  # The host fell behind, so this clock cannot be trusted here.
                del timers[clock]
                samples.pop(clock, None)
            else:
                samples.setdefault(clock, []).append(float(f"{max(seconds, 1e-9):.5g}"))

    def check_again(self, inputs: Inputs, checker: Checker) -> None:
        """Check a stateless candidate on new values, in the tensors that it was timed on."""
        call_seconds = statistics.median(self.outcome.samples["call"])
        self._poison_likely_blocks()
        with poisoned_memory(self._device):
            # The values arrive late and the result is read at once, both on the current stream.
            # Work on any other stream then starts too early or ends too late.
            hold_stream(self._device, min(3 * call_seconds + 2e-3, 0.05))
            refill(self._inputs, inputs)
            result = self._work()
            copied = snapshot(result)
        synchronize(self._device)
        self._results += (result, copied)
        try:
            error = checker.error_of(self.candidate, copied)
        except WrongResultError as wrong:
            raise WrongResultError(self._diagnose(copied, checker) or f"then {wrong}") from None
        self.outcome.error = max(error, self.outcome.error or 0.0)
        self._check_inputs_kept(inputs)

    def _time_steps(self, calls: int, rough: float) -> float:
        # What a context puts in place starts anew: it plans and records each pass, in four steps.
        if self.candidate.context:
            call_time(self._work, self._device, min(_calls_in(0.6, rough), 4))
        return call_time(self._work, self._device, calls)

    def _device_timers(self, rough: float) -> dict[Clock, Timer]:
        """Work waits behind a delay, or the GPU would idle after the start event.

        Events cost as much as a small kernel, so the warm clock times a batch, of bounded length.
        """
        work, device = self._work, self._device
        queued = partial(unstalled_time, work, device, min(3 * rough + 1e-3, 0.2))
        device_seconds = queued() or queued()  # One stall may be the host's bad luck.
        if device_seconds is None:  # It syncs, so it has no device time apart from its call time.
            return {}
        if self.candidate.capturable:
            try:
                batch = DeviceTimer(work, device, min(_calls_in(1e-3, device_seconds), 50))
                single = DeviceTimer(work, device)
            except RuntimeError:
                work()  # If the context is dead, fail here.
            else:
                return {"device": batch, "cold": partial(single, cold=True)}

        def queued_cold() -> float | None:
            evict_cache(device)
            return queued()

        return {
            "device": lambda: queued() or queued(),
            "cold": lambda: queued_cold() or queued_cold(),
        }

    def _diagnose(self, copied: Any, checker: Checker) -> str | None:
        with contextlib.suppress(WrongResultError):
            with poisoned_memory(self._device):
                result = self._work()
            synchronize(self._device)
            time.sleep(0.05)  # Lets another thread finish.
            checker.error_of(self.candidate, result)
            return "is right only after a wait: it works on another stream or thread"
        if same_values(copied, self._results[0]):
            return "returns a cached result"
        return None

    def _check_inputs_kept(self, inputs: Inputs) -> None:
        if not same_values(self._inputs, inputs):
            raise WrongResultError("changes its input")

    def _poison_likely_blocks(self) -> None:
        """For what no allocator lists: memory that is yet to be reserved, and other devices'."""
        poison_blocks(self._result_sizes * 2)

    def _measure_memory(self, baseline: int, earlier_segments: Container[int]) -> None:
        if self._device.type != "cuda":
            return
        self._work()  # Work that replays a graph captures it on call two.
        torch.cuda.reset_peak_memory_stats(self._device)
        self._work()
        scratch = sum(
            size for start, size in self._graph_scratch().items() if start not in earlier_segments
        )
        held, peak = self._allocated(), torch.cuda.max_memory_allocated(self._device)
        self.outcome.held_memory = max(held + scratch - baseline, 0)
        self.outcome.peak_memory = max(peak + scratch - baseline, 0)

    def _graph_scratch(self) -> dict[int, int]:
        """By the address of each segment that CUDA graphs own, the bytes that count as free."""
        if self._device.type != "cuda":
            return {}
        return {
            segment["address"]: segment["total_size"] - segment["allocated_size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == self._device.index and any(segment["segment_pool_id"])
        }

    def _allocated(self) -> int:
        return torch.cuda.memory_allocated(self._device) if self._device.type == "cuda" else 0


def _bind(candidate: Candidate, inputs: Inputs) -> Work:
    function = candidate.function
    if candidate.setup:
        work: Work = function(*inputs)
        return work
    if candidate.compiled:
        function = torch.compile(function, fullgraph=True, dynamic=False)
    return partial(function, *inputs)


def _calls_in(budget: float, seconds: float) -> int:
    return min(math.ceil(budget / max(seconds, 1e-9)), 2000)
