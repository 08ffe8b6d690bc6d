"""One candidate's way through a case: first calls, checks, memory and the final check."""

import contextlib
import time
from collections.abc import Container
from typing import Any

import torch

from flatout.bench.case import Candidate, Case, Work
from flatout.bench.checking import Judge, WrongResultError, snapshot
from flatout.bench.inputs import Inputs, copy_inputs, refill, same_values, tensors_in
from flatout.bench.results import Outcome
from flatout.runtime.device import synchronize
from flatout.runtime.timing import hold_stream


class Entrant:
    """A candidate with its own copy of the inputs. Its checks raise `WrongResultError`."""

    work: Work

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

    def start(self, inputs: Inputs, judge: Judge) -> None:
        """Set up, time the first call, and check it."""
        self._inputs = copy_inputs(inputs)
        allocated, graph_segments = self._allocated(), self._graph_scratch().keys()
        self.work = self.candidate._bind(self._inputs)
        synchronize(self._device)
        began = time.perf_counter()
        result = self.work()
        synchronize(self._device)
        self.outcome.first_call = time.perf_counter() - began
        for _ in range(self._case.checked_calls - 1):
            result = self.work()

        self._result_sizes = [
            (tensor.numel() * tensor.element_size(), tensor.device) for tensor in tensors_in(result)
        ]
        with_result = self._allocated()
        copied = snapshot(result)
        copy_size = self._allocated() - with_result
        del result
        self._measure_memory(allocated + copy_size, graph_segments)
        self._poison_free_memory()

        self._results.append(copied)
        self.outcome.error = judge.error_of(self.candidate, copied)
        if not self._case.stateful:
            self._check_inputs_kept(inputs)

    def check_again(self, inputs: Inputs, judge: Judge, call_seconds: float) -> None:
        """Check a stateless candidate on new values, in the tensors that it was timed on."""
        self._poison_free_memory()
        # The values arrive late and the result is read at once, both on the current stream. Work
        # on any other stream then starts too early or ends too late.
        hold_stream(self._device, min(3 * call_seconds + 2e-3, 0.05))
        refill(self._inputs, inputs)
        result = self.work()
        copied = snapshot(result)
        synchronize(self._device)
        self._results += (result, copied)
        try:
            error = judge.error_of(self.candidate, copied)
        except WrongResultError as wrong:
            raise WrongResultError(self._diagnose(copied, judge) or f"then {wrong}") from None
        self.outcome.error = max(error, self.outcome.error or 0.0)
        self._check_inputs_kept(inputs)

    def _diagnose(self, copied: Any, judge: Judge) -> str | None:
        with contextlib.suppress(WrongResultError):
            result = self.work()
            synchronize(self._device)
            time.sleep(0.05)  # Lets another thread finish.
            judge.error_of(self.candidate, result)
            return "is right only after a wait: it works on another stream or thread"
        if same_values(copied, self._results[0]):
            return "returns a cached result"
        return None

    def _check_inputs_kept(self, inputs: Inputs) -> None:
        if not same_values(self._inputs, inputs):
            raise WrongResultError("changes its input")

    def _poison_free_memory(self) -> None:
        """Leave NaNs and -1s in the blocks that the next results are likely to be given."""
        blocks = [
            torch.full((size,), 255, dtype=torch.uint8, device=device)
            for size, device in self._result_sizes * 2
        ]
        del blocks

    def _measure_memory(self, baseline: int, earlier_segments: Container[int]) -> None:
        if self._device.type != "cuda":
            return
        self.work()  # Work that replays a graph captures it on call two.
        torch.cuda.reset_peak_memory_stats(self._device)
        self.work()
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
