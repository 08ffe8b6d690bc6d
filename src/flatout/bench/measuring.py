"""Running one case: check every candidate, time those that pass, and check them again."""

import gc
import importlib.util
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch

from flatout.bench.case import Case
from flatout.bench.checking import BrokenReferenceError, Judge, WrongResultError
from flatout.bench.entrant import Entrant
from flatout.bench.inputs import fingerprint, make_inputs, new_values
from flatout.bench.machine import describe, measure_ceilings
from flatout.bench.monitor import Monitor
from flatout.bench.results import CaseResult, Outcome, Results, Status
from flatout.bench.sampling import Sampling, sample
from flatout.runtime.device import synchronize

_TIDY_ABOVE_BYTES = 4 << 30


@dataclass(frozen=True)
class Bench:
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
        entrants = list(self._entrants(case, failures))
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
            outcomes=[entrant.outcome for entrant in entrants],
        )
        try:
            if _running(entrants):
                self._contest(case, entrants, result)
        except Exception as error:
            synchronize(self.device)  # A dead context is the worker's to deal with.
            for entrant in _running(entrants):
                _drop(entrant.outcome, "failed", one_line(error))
        return result

    def _entrants(self, case: Case, failures: Mapping[str | None, str]) -> Iterator[Entrant]:
        for name, candidate in case._contenders().items():
            moved = case.bytes if candidate.bytes is None else candidate.bytes
            outcome = Outcome(name=name, ours=candidate.ours, bytes=_as_float(moved))
            if candidate.requires and not _is_installed(candidate.requires):
                _drop(outcome, "skipped", f"{candidate.requires} is not installed")
            elif reason := failures.get(name, failures.get(None)):
                _drop(outcome, "failed", reason)
            yield Entrant(case, candidate, outcome, self.device)

    def _contest(self, case: Case, entrants: list[Entrant], result: CaseResult) -> None:
        self.announce(None)
        inputs = make_inputs(case, self.seed, self.device)
        result.fingerprint = fingerprint(case, inputs)
        judge = Judge(case, inputs)
        compiling = any(entrant.candidate.compiled for entrant in entrants)
        if compiling:  # Or earlier cases would count towards the recompile limit.
            torch.compiler.reset()
        graphs = _compiled_graphs() if compiling else 0
        for entrant in _running(entrants):
            with self._guard(entrant):
                entrant.start(inputs, judge)
                if entrant.candidate.compiled and _compiled_graphs() == graphs:
                    raise RuntimeError("torch.compile compiled nothing, and ran it eagerly")
        if judge.expects_only_zeros:
            result.warnings.append("the right answer is all zeros, so the check shows little")
        del judge

        with self.monitor.watching(result.warnings) as read_card:
            sample(_running(entrants), self.device, self.sampling, self._guard, read_card)

        if case.stateful or not _running(entrants):
            return
        self.announce(None)
        inputs = new_values(case, inputs, self.seed + 1, self.device)
        judge = Judge(case, inputs)
        for entrant in _running(entrants):
            with self._guard(entrant):
                entrant.check_again(
                    inputs, judge, statistics.median(entrant.outcome.samples["call"])
                )

    @contextmanager
    def _guard(self, entrant: Entrant) -> Iterator[None]:
        self.announce(entrant.outcome.name)
        try:
            yield
        except WrongResultError as error:
            _drop(entrant.outcome, "wrong", str(error))
        except BrokenReferenceError:
            raise
        except Exception as error:
            _drop(entrant.outcome, "failed", one_line(error))
        synchronize(self.device)


def one_line(error: BaseException) -> str:
    message = next(iter(str(error).strip().splitlines()), "")[:300]
    return (
        message if isinstance(error, BrokenReferenceError) else f"{type(error).__name__}: {message}"
    )


def _running(entrants: list[Entrant]) -> list[Entrant]:
    return [entrant for entrant in entrants if entrant.outcome.status == "ok"]


def _drop(outcome: Outcome, status: Status, reason: str) -> None:
    outcome.status, outcome.reason, outcome.samples, outcome.error = status, reason, {}, None


def _as_float(amount: float | None) -> float | None:
    return None if amount is None else float(amount)


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing.
        return False


def _compiled_graphs() -> int:
    from torch._dynamo.utils import counters

    return counters["stats"]["unique_graphs"]
