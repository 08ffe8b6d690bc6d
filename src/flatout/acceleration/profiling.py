"""Timing a program's own steps with and without each part.

A step ends where an optimizer has stepped. In a program that trains nothing, it is a call of the
model. The ways take turns, so that a drift in the machine's speed falls on them all.
"""

import math
import statistics
import time
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from flatout.acceleration import page
from flatout.acceleration.account import Account, is_first_rank
from flatout.acceleration.advice import Adviser, program_line
from flatout.acceleration.modules import watching_roots
from flatout.acceleration.settings import Settings
from flatout.runtime import private
from flatout.runtime.files import BadFileError

_FIRST_STEPS = 5
_STEPS_AFTER_A_SWITCH = 4  # Each pass of a replaced call is planned in one, and recorded in one.
_ROUNDS = 3
_WINDOW_SECONDS = 0.05
_FEWEST_STEPS, _MOST_STEPS = 3, 20


class Profiler:
    def __init__(
        self, settings: Settings, account: Account, switch: Callable[[Collection[str]], None]
    ) -> None:
        self._settings, self._account, self._switch = settings, account, switch
        self._adviser = Adviser()
        self._clock: Callable[[], Any] = lambda: None  # The optimizer or model that marks steps.
        self._trains = False
        self._root_calls: Counter[int] = Counter()
        self._schedule: Any = None
        self._steps = 0
        self._parts: list[str] = []
        self._seconds: dict[frozenset[str], list[float]] = defaultdict(list)  # By the parts on.
        self._busy_seconds: float | None = None
        self._line = ""

    @contextmanager
    def watching(self) -> Iterator[None]:
        """At the end, the profile goes into the account."""
        try:
            with (
                register_optimizer_step_post_hook(self._after_step),
                watching_roots(self._before_model),
                self._adviser.watching(),
            ):
                yield
        finally:
            if self._schedule is not None:
                self._schedule.close()
            self._report()

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if private.is_under_dynamo():
            return
        self._adviser.see_optimizer(optimizer)
        if not self._trains or (self._clock() is None and not self._seconds):
            self._trains = True
            self._start(optimizer)
        if optimizer is self._clock():
            self._advance()

    def _before_model(self, model: nn.Module) -> None:
        self._adviser.see_model(model)
        if self._schedule is None and not torch.is_grad_enabled():
            self._root_calls[id(model)] += 1
            if self._root_calls[id(model)] > 2:  # One that is called once is no loop's.
                self._start(model)
        if model is self._clock():
            self._advance()

    def _start(self, clock: object) -> None:
        if self._schedule is not None:
            self._schedule.close()
        self._switch(self._settings.parts())
        self._clock, self._line, self._steps = weakref.ref(clock), program_line(), 0
        self._seconds.clear()
        self._busy_seconds = None
        self._schedule = self._measure()

    def _advance(self) -> None:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if not is_capturing and private.running_backward_node() is None:
            self._steps += 1
            next(self._schedule, None)

    def _measure(self) -> Iterator[None]:
        """Each `yield` lets the program take a step."""
        yield from _steps(_FIRST_STEPS - 1)
        start = _synchronized_time()
        yield
        count = math.ceil(_WINDOW_SECONDS / (_synchronized_time() - start))
        count = min(max(count, _FEWEST_STEPS), _MOST_STEPS)

        self._switch(())  # It brings the account up to date.
        busy = {part for part, _ in self._account.replaced}
        self._parts = [part for part in self._settings.parts() if part in busy]
        everything = frozenset(self._parts)
        ways = dict.fromkeys([frozenset(), everything, *(everything - {x} for x in self._parts)])
        for way in [*ways] * _ROUNDS:
            self._switch([part for part in self._parts if part in way])
            yield from _steps(_STEPS_AFTER_A_SWITCH)
            start = _synchronized_time()
            yield from _steps(count)
            self._seconds[way].append((_synchronized_time() - start) / count)

        self._switch(self._settings.parts())
        if torch.cuda.is_initialized():
            yield from _steps(_STEPS_AFTER_A_SWITCH)
            yield from self._measure_the_card()

    def _measure_the_card(self) -> Iterator[None]:
        """It comes last, because launches may stay a little slower once they have been traced."""
        if torch.autograd.profiler._is_profiler_enabled:  # noqa: SLF001
            return
        with torch.profiler.profile(
            activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True
        ) as trace:
            _synchronized_time()
            yield from _steps(_FEWEST_STEPS)
            _synchronized_time()
        spans = sorted(
            (event.time_range.start, event.time_range.end)
            for event in trace.events()
            if event.device_type == torch.autograd.DeviceType.CUDA and not event.is_user_annotation
        )
        microseconds, reached = 0.0, 0.0
        for start, end in spans:  # Those of several streams overlap.
            microseconds += max(end - max(start, reached), 0)
            reached = max(reached, end)
        self._busy_seconds = microseconds / 1e6 / _FEWEST_STEPS or None

    def _report(self) -> None:
        times = {way: statistics.median(samples) for way, samples in self._seconds.items()}
        everything = frozenset(self._parts)
        if frozenset() not in times or everything not in times:
            reason = f"the program took too few steps ({self._steps})"
            self._account.profile = [f"flatout: no profile: {reason}"]
            return
        ours = times[everything]
        profile = page.Profile(
            plain_seconds=times[frozenset()],
            seconds=ours,
            spread=max((max(x) - min(x)) / 2 for x in self._seconds.values()),
            rounds=len(self._seconds[everything]),
            savings={
                part: times[everything - {part}] - ours
                for part in self._parts
                if everything - {part} in times
            },
            edits=self._adviser.edits(ours, self._busy_seconds, self._line),
        )
        lines = page.lines(profile)
        if self._settings.output is not None and is_first_rank():
            try:
                path = page.write(self._settings.output, profile, str(self._account))
                lines.append(f"flatout: the profile is in {path}")
            except BadFileError as error:
                lines.append(f"flatout: {error}")
        self._account.profile = lines


def _steps(count: int) -> Iterator[None]:
    for _ in range(count):
        yield


def _synchronized_time() -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
