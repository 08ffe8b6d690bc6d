"""What the raw samples show: medians, speed-ups with 95% intervals, verdicts and regressions.

None of it is stored, so every table, of a new run or an old file, is worked out here.
"""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from flatout.bench.results import FAULTS, CaseResult, Clock, Outcome, Results, Status

Verdict = Literal["faster", "slower", "same", "inconclusive"]

# Two copies of one kernel differ by up to about 1%, from where their memory lies.
MARGIN = 0.02
# With fewer samples, not even the extremes bound the median with 95% confidence.
FEWEST_SAMPLES = 6
# Reads alone run a little faster than the ceiling's mix of reads and writes.
_IMPOSSIBLE_SHARE = 1.25
_WORST_FIRST = ("wrong", "failed", "slower", "inconclusive", "faster", "same")


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def median_estimate(samples: Sequence[float]) -> Estimate:
    """The median of positive samples, between the order statistics that the sign test gives.

    The interval assumes nothing about the distribution, so outliers need not be dropped.
    """
    ordered = sorted(samples)
    if len(ordered) < FEWEST_SAMPLES:
        return Estimate(statistics.median(ordered), 0.0, math.inf)
    rank = _interval_rank(len(ordered))
    return Estimate(statistics.median(ordered), ordered[rank], ordered[-1 - rank])


def paired_speedup(baseline: Sequence[float], times: Sequence[float]) -> Estimate:
    """For samples taken in the same rounds, so that drift cancels within each pair."""
    return median_estimate([base / time for base, time in zip(baseline, times, strict=False)])


def unpaired_speedup(baseline: Sequence[float], times: Sequence[float]) -> Estimate:
    """For samples from separate runs: the widest ratio that the two intervals allow."""
    old, new = median_estimate(baseline), median_estimate(times)
    high = old.high / new.low if new.low else math.inf
    return Estimate(old.value / new.value, old.low / new.high, high)


def verdict(speedup: Estimate, margin: float = MARGIN) -> Verdict:
    """Faster or slower only if the whole interval clears the margin; same only if it is inside."""
    above, below = 1 + margin, 1 / (1 + margin)
    if speedup.low > above:
        return "faster"
    if speedup.high < below:
        return "slower"
    return "same" if below <= speedup.low and speedup.high <= above else "inconclusive"


def quantile(samples: Sequence[float], share: float) -> float:
    ordered = sorted(samples)
    position = share * (len(ordered) - 1)
    below, above = ordered[math.floor(position)], ordered[math.ceil(position)]
    return below + (above - below) * (position % 1)


def count_outliers(samples: Sequence[float]) -> int:
    """How many samples lie more than 1.5 interquartile ranges outside the quartiles."""
    first, third = quantile(samples, 0.25), quantile(samples, 0.75)
    reach = 1.5 * (third - first)
    return sum(not first - reach <= sample <= third + reach for sample in samples)


def _interval_rank(count: int) -> int:
    """The largest k for which k or fewer heads in `count` tosses has a chance of 2.5% at most."""
    outcomes, ways, rank = 2**count, 1, 0
    tail = ways
    while True:
        ways = ways * (count - rank) // (rank + 1)
        tail += ways
        if 40 * tail > outcomes:
            return rank
        rank += 1


# The figures of one run.


@dataclass(frozen=True)
class Row:
    """One candidate in one case."""

    case: CaseResult
    outcome: Outcome
    times: dict[Clock, float]
    # Ours: over the best peer on that clock. A peer's: that of the first of ours over this peer.
    speedups: dict[Clock, Estimate]
    best_peer: str | None
    share: float | None  # Of whichever ceiling bounds the case.
    bound: str | None
    warnings: list[str]

    @property
    def verdict(self) -> Verdict | None:
        has_verdict = self.outcome.ours and "call" in self.speedups
        return verdict(self.speedups["call"]) if has_verdict else None

    @property
    def busy_time(self) -> float:
        """The time that rates are taken over: the device's, where it is known."""
        return self.times.get("device", self.times["call"])


@dataclass(frozen=True)
class Summary:
    """Our candidates against the best peer's call time, over a group of cases."""

    group: str
    geometric_mean: float | None
    worst: Row | None
    counts: Counter[str]  # Verdicts, and the statuses of every candidate that is not `ok`.


def case_rows(case: CaseResult, results: Results) -> list[Row]:
    return [_row(case, outcome, results) for outcome in case.outcomes]


def all_rows(results: Results) -> list[Row]:
    return [row for case in results.cases for row in case_rows(case, results)]


def summarize(rows: list[Row]) -> list[Summary]:
    """One summary for each group, and one of everything if there are several."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(row.case.group, []).append(row)
    summaries = [_summary(group, members) for group, members in groups.items()]
    return [*summaries, _summary("all", rows)] if len(groups) > 1 else summaries


def _summary(group: str, rows: list[Row]) -> Summary:
    judged = [row for row in rows if row.verdict]
    speedups = [row.speedups["call"].value for row in judged]
    counts = Counter(row.verdict or row.outcome.status for row in rows)
    del counts["ok"]
    return Summary(
        group=group,
        geometric_mean=statistics.geometric_mean(speedups) if speedups else None,
        worst=min(judged, key=lambda row: row.speedups["call"].value, default=None),
        counts=Counter(map(str, counts.elements())),
    )


def _row(case: CaseResult, outcome: Outcome, results: Results) -> Row:
    times = {clock: statistics.median(samples) for clock, samples in outcome.samples.items()}
    speedups: dict[Clock, Estimate] = {}
    for clock in times:
        subject, peer = _pair(case, outcome, clock)
        if subject and peer:
            speedups[clock] = paired_speedup(peer.samples[clock], subject.samples[clock])
    best_peer = _pair(case, outcome, "call")[1] if outcome.ours and times else None
    peer_name = best_peer.name if best_peer else None

    floors = {
        "memory": (outcome.bytes or 0) / results.ceilings.bytes_per_second,
        "matmul": (outcome.flops or 0) / results.ceilings.flops_per_second,
    }
    bound = max(floors, key=floors.__getitem__) if times and any(floors.values()) else None
    share, warnings = None, []
    if bound:
        seconds = times.get("device", times["call"])
        if bound == "memory" and (outcome.bytes or 0) < (results.environment.l2_bytes or 0):
            seconds = times.get("cold", seconds)  # Warm, it would not touch memory at all.
        share = floors[bound] / seconds
    # Writes can sit in L2 past the end of the kernel, so a cache's worth is let off.
    uncached = (outcome.bytes or 0) - (results.environment.l2_bytes or 0)
    if (
        "cold" in times
        and uncached / times["cold"] > _IMPOSSIBLE_SHARE * results.ceilings.bytes_per_second
    ):
        warnings.append("faster than memory allows: it skips work, or `bytes` is too high")
    return Row(case, outcome, times, speedups, peer_name, share, bound, warnings)


def _pair(
    case: CaseResult, outcome: Outcome, clock: Clock
) -> tuple[Outcome | None, Outcome | None]:
    """Which of ours, and which peer, the row of `outcome` compares."""
    timed = [other for other in case.outcomes if clock in other.samples]
    if not outcome.ours:
        first = next((other for other in case.outcomes if other.ours), None)
        return (first if first in timed else None), outcome
    peers = [other for other in timed if not other.ours]
    return outcome, min(
        peers, key=lambda peer: statistics.median(peer.samples[clock]), default=None
    )


# What changed between two runs.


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
