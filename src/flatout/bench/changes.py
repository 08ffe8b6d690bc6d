"""What changed between two runs, case by case."""

import math
from dataclasses import dataclass

from flatout.bench.results import FAULTS, CaseResult, Clock, Outcome, Results, Status
from flatout.bench.statistics import Estimate, Verdict, unpaired_speedup, verdict

_WORST_FIRST = ("wrong", "failed", "slower", "inconclusive", "faster", "same")


@dataclass(frozen=True)
class Change:
    case: str
    verdict: Verdict | Status
    candidate: str = ""
    clock: Clock | None = None
    speedup: Estimate | None = None
    note: str = ""


@dataclass(frozen=True)
class Changes:
    cases: list[Change]
    only_old: list[str]
    only_new: list[str]
    compared_times: bool  # Whether any candidate had enough samples in both runs to be judged.

    @property
    def regressed(self) -> bool:
        return any(change.verdict in ("slower", *FAULTS) for change in self.cases)


def find_changes(old: Results, new: Results, *, clock: Clock, margin: float) -> Changes:
    """Judge each case by its worst candidate of ours. Call time stands in for a missing clock."""
    before, after = ({case.name: case for case in run.cases} for run in (old, new))
    by_case = [_case_changes(before.get(case.name), case, clock, margin) for case in new.cases]
    speedups = [change.speedup for changes in by_case for change in changes if change.speedup]
    return Changes(
        cases=[
            min(changes, key=lambda change: _WORST_FIRST.index(change.verdict))
            for changes in by_case
            if changes
        ],
        only_old=[name for name in before if name not in after],
        only_new=[name for name in after if name not in before],
        compared_times=any(math.isfinite(speedup.high) for speedup in speedups),
    )


def _case_changes(
    old: CaseResult | None, new: CaseResult, clock: Clock, margin: float
) -> list[Change]:
    earlier = {outcome.name: outcome for outcome in (old.outcomes if old else ())}
    changes = []
    for outcome in (outcome for outcome in new.outcomes if outcome.ours):
        was = earlier.get(outcome.name)
        if old and was and (was.status == "ok" or outcome.status not in FAULTS):
            changes.append(_candidate_change(old, new, was, outcome, clock, margin))
        elif outcome.status in FAULTS:
            changes.append(Change(new.name, outcome.status, outcome.name, note=outcome.reason))
    if old and not changes:
        return [Change(new.name, "inconclusive", note="no candidate of ours is in both runs")]
    return changes


def _candidate_change(
    old_case: CaseResult, case: CaseResult, old: Outcome, new: Outcome, clock: Clock, margin: float
) -> Change:
    if old.status == "ok" and new.status in FAULTS:
        return Change(case.name, "slower", new.name, note=f"now {new.status}: {new.reason}")
    if old.status != "ok" or new.status != "ok":
        note = f"was {old.status}, is {new.status}"
        return Change(case.name, "inconclusive", new.name, note=note)
    if old_case.fingerprint != case.fingerprint:
        return Change(case.name, "inconclusive", new.name, note="the workload has changed")
    if clock not in old.samples or clock not in new.samples:
        clock = "call"
    speedup = unpaired_speedup(old.samples[clock], new.samples[clock])
    note = "; ".join(dict.fromkeys(old_case.warnings + case.warnings))
    return Change(case.name, verdict(speedup, margin), new.name, clock, speedup, note)
