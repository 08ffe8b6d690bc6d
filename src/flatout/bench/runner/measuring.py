"""Running one case: check every candidate, time those that pass, and check them again."""

import gc
import importlib.util
import random
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch

from flatout.bench.case import Case, candidates_of
from flatout.bench.figures import FEWEST_SAMPLES, median_estimate, paired_speedup
from flatout.bench.machine import Monitor, describe, measure_ceilings
from flatout.bench.results import CaseResult, Clock, Outcome, Results
from flatout.bench.runner.checking import (
    BrokenReferenceError,
    Checker,
    Inputs,
    WrongResultError,
    fingerprint,
    make_inputs,
    new_values,
)
from flatout.bench.runner.trial import Sampling, Timer, Trial
from flatout.runtime.device import synchronize
from flatout.runtime.private import compiled_graph_count

_TIDY_ABOVE_BYTES = 4 << 30
_TIGHT_WIDTH = 0.02
_FEWEST_ROUNDS_TO_BE_TIGHT = 12
_MOST_ROUNDS = 200


@dataclass(frozen=True)
class Runner:
    """Measures cases on one device."""

    device: torch.device
    seed: int
    sampling: Sampling
    monitor: Monitor
    # Told which candidate is about to run, or None, so that a crash or a hang can be pinned on it.
    announce: Callable[[str | None], None] = field(default=lambda name: None)

    def blank_results(self, source: str) -> Results:
        """The machine and its ceilings, with no cases yet."""
        environment, ceilings = describe(self.device, self.monitor), measure_ceilings(self.device)
        self.monitor.cool_down()
        return Results(source=source, seed=self.seed, environment=environment, ceilings=ceilings)

    def measure(self, case: Case, failures: Mapping[str | None, str]) -> CaseResult:
        """`failures` names candidates that must not be run again; `None` names the whole case."""
        # Earlier cases' optimizers and graphs are held by cycles. A new optimizer would share their
        # scratch memory, and not be charged for it.
        if self.device.type == "cuda" and (
            case.stateful or torch.cuda.memory_reserved() > _TIDY_ABOVE_BYTES
        ):
            gc.collect()
            torch.cuda.empty_cache()
        trials = list(self._trials(case, failures))
        unit, units = case.per or (None, None)
        result = CaseResult(
            name=case.name,
            fingerprint="",
            flops=_as_float(case.flops),
            parameters={
                str(name): value if type(value) in (int, float) else str(value)
                for name, value in case.parameters.items()
            },
            unit=unit,
            units=_as_float(units),
            warnings=[],
            outcomes=[trial.outcome for trial in trials],
        )
        try:
            if _running(trials):
                self._check_and_time(case, trials, result)
        except Exception as error:
            synchronize(self.device)  # A dead context is the worker's to deal with.
            for trial in _running(trials):
                trial.drop("failed", one_line(error))
        return result

    def _trials(self, case: Case, failures: Mapping[str | None, str]) -> Iterator[Trial]:
        for name, candidate in candidates_of(case).items():
            moved = case.bytes if candidate.bytes is None else candidate.bytes
            flops = case.flops if candidate.flops is None else candidate.flops
            outcome = Outcome.blank(
                name, ours=candidate.ours, bytes=_as_float(moved), flops=_as_float(flops)
            )
            trial = Trial(case, candidate, outcome, self.device)
            if candidate.requires and not _is_installed(candidate.requires):
                trial.drop("skipped", f"{candidate.requires} is not installed")
            elif reason := failures.get(name, failures.get(None)):
                trial.drop("failed", reason)
            yield trial

    def _check_and_time(self, case: Case, trials: list[Trial], result: CaseResult) -> None:
        self.announce(None)
        inputs = make_inputs(case, self.seed, self.device)
        result.fingerprint = fingerprint(case, inputs)
        checker = _checker_for(case, inputs, trials)
        compiling = any(trial.candidate.compiled for trial in trials)
        if compiling:  # Or earlier cases would count towards the recompile limit.
            torch.compiler.reset()
        graphs = compiled_graph_count() if compiling else 0
        for trial in _running(trials):
            with self._guard(trial):
                trial.start(inputs, checker)
                if trial.candidate.compiled and compiled_graph_count() == graphs:
                    raise RuntimeError("torch.compile compiled nothing, and ran it eagerly")
        if checker.expects_only_zeros:
            result.warnings.append("the right answer is all zeros, so the check shows little")
        del checker

        with self.monitor.watching(result.warnings) as read_card:
            self._sample(_running(trials), read_card)

        if case.stateful or not _running(trials):
            return
        self.announce(None)
        inputs = new_values(case, inputs, self.seed + 1, self.device)
        checker = _checker_for(case, inputs, trials)
        for trial in _running(trials):
            with self._guard(trial):
                trial.check_again(inputs, checker)

    def _sample(self, trials: list[Trial], after_round: Callable[[], None]) -> None:
        """Time the trials in shuffled rounds, until their ratios are known well enough."""
        timers: dict[Trial, dict[Clock, Timer]] = {}
        for trial in trials:
            with self._guard(trial):
                timers[trial] = trial.make_timers(self.sampling)

        deadline = time.perf_counter() + self.sampling.seconds
        shuffler = random.Random()
        for rounds in range(1, (self.sampling.rounds or _MOST_ROUNDS) + 1):
            running = _running(trials)
            for trial in shuffler.sample(running, len(running)):
                with self._guard(trial):
                    trial.take_samples(timers[trial])
            after_round()
            if self.sampling.rounds is not None or rounds < FEWEST_SAMPLES:
                continue
            outcomes = [trial.outcome for trial in running if trial.outcome.samples]
            if time.perf_counter() > deadline or (
                rounds >= _FEWEST_ROUNDS_TO_BE_TIGHT and _is_tight(outcomes)
            ):
                break

    @contextmanager
    def _guard(self, trial: Trial) -> Iterator[None]:
        """A failure inside it drops this trial, and no other."""
        self.announce(trial.outcome.name)
        try:
            with (trial.candidate.context or nullcontext)():
                yield
        except WrongResultError as error:
            trial.drop("wrong", str(error))
        except BrokenReferenceError:
            raise
        except Exception as error:
            trial.drop("failed", one_line(error))
        synchronize(self.device)


def one_line(error: BaseException) -> str:
    message = next(iter(str(error).strip().splitlines()), "")[:300]
    return (
        message if isinstance(error, BrokenReferenceError) else f"{type(error).__name__}: {message}"
    )


def _checker_for(case: Case, inputs: Inputs, trials: list[Trial]) -> Checker:
    checker = Checker(case, inputs)
    for trial in _running(trials):
        if trial.candidate.context:  # Or the reference would run inside it.
            checker.answer_for(trial.candidate)
    return checker


def _running(trials: list[Trial]) -> list[Trial]:
    return [trial for trial in trials if trial.is_running]


def _is_tight(outcomes: list[Outcome]) -> bool:
    """Whether every time is known to about ±1% of the first candidate's, or alone if it is."""
    if not outcomes:
        return True
    first, *others = outcomes
    clocks: tuple[Clock, ...] = ("call", "device")
    estimates = [
        paired_speedup(other.samples[clock], first.samples[clock])
        for other in others
        for clock in clocks
        if clock in first.samples and clock in other.samples
    ] or [median_estimate(first.samples["call"])]
    return all(high - low <= _TIGHT_WIDTH * value for value, low, high in estimates)


def _as_float(amount: float | None) -> float | None:
    return None if amount is None else float(amount)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False
