"""`flatout tune`: times every choice of every launch setting, and keeps the fastest that is right.

The trials are a benchmark suite, so each is checked against float64, runs in a process that may
crash or hang, and is saved as soon as it is done.
"""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from flatout.bench.report import tables, terminal
from flatout.bench.results import CaseResult, Clock, Outcome, Results
from flatout.bench.runner.sources import TUNING, Source
from flatout.bench.runner.supervisor import Job, supervise
from flatout.bench.suites.tuning import Sweep, case_name, label, start_afresh, sweeps
from flatout.padding.decide import SHIPPED_MODEL, TUNED_MODEL
from flatout.padding.model import Model, card_of, software
from flatout.padding.training import shapes
from flatout.padding.training.collect import collect, limits_for
from flatout.padding.training.evaluate import evaluate
from flatout.padding.training.logs import is_held_out
from flatout.padding.training.train import train
from flatout.runtime.device import DeviceFacts, device_facts
from flatout.runtime.optional import MissingExtraError, require
from flatout.runtime.tuning import Table, pin, stored, users_path

_SAMPLING = {"seconds": 0.1}
_HUNG_SECONDS = 90.0
_LEAST_GAIN = 1.01  # Less would be noise, for which the safe choice is not given up.
_LEAST_GAIN_OF_REFERENCE = 1.1


def tune(device: torch.device, families: Sequence[str], padding_samples: int) -> bool:
    """Write the card's table, in which other families stay as they were, and its padding model.

    Returns False if a choice was wrong, or if none of some setting ran.
    """
    card = device_facts(device)
    path = users_path(card)
    earlier = Table.load(path) if path.exists() else Table.blank(card)
    start_afresh(device)
    chosen = sweeps(device, families)
    if not chosen:
        raise ValueError(f"there is nothing to tune: these kernels do not run on {device}")

    trials = users_path(card, f"{'-'.join(sorted({*families})) or 'all'}.trials.json")
    job = Job(
        Source(TUNING, {"families": sorted({*families})}), str(device), 0, _SAMPLING, _HUNG_SECONDS
    )
    results = supervise(
        job, trials, resume=True, force=True, make_view=lambda x: _Progress(x, chosen, card)
    )
    table = _table(earlier, chosen, results, card)
    table.save(path)
    terminal.print_line(f"Wrote {path}")
    pin(None)

    if padding_samples and (not families or "padding" in families):
        _train_padding(device, padding_samples)
    trials.unlink()  # Only now, or a run that is stopped in its last part would start anew.
    return all(_best(x, results, card) is not None and not _is_wrong(x, results) for x in chosen)


def _table(earlier: Table, chosen: list[Sweep], results: Results, card: DeviceFacts) -> Table:
    settings, reference = dict(earlier.settings), set(earlier.reference)
    reference -= {sweep.family for sweep in chosen}
    best = [(sweep, _best(sweep, results, card)) for sweep in chosen]
    settings |= {sweep.setting.name: stored(choice) for sweep, choice in best if choice is not None}
    for family in filter(None, {sweep.switch for sweep in chosen}):
        own = [(sweep, choice) for sweep, choice in best if sweep.family == family]
        is_broken = any(choice is None and _is_wrong(sweep, results) for sweep, choice in own)
        if is_broken or all(_reference_wins(*each, results) for each in own):
            reference.add(family)
    return replace(
        Table.blank(card, software()), settings=settings, reference=tuple(sorted(reference))
    )


def _best(sweep: Sweep, results: Results, card: DeviceFacts) -> Any:
    """The fastest choice that was right, or None."""
    times, safe = _times(sweep, results), sweep.setting.safe_on(card)
    return min(times, key=lambda x: times[x] * (1 if x == safe else _LEAST_GAIN), default=None)


def _times(sweep: Sweep, results: Results) -> dict[Any, float]:
    """Those of the choices that were right, by the card's clock if all of them could be."""
    outcomes = {x: _outcome(results, case_name(sweep.setting, x)) for x in sweep.setting.choices}
    samples = {choice: each.samples for choice, each in outcomes.items() if each.status == "ok"}
    clock: Clock = "device" if all("device" in each for each in samples.values()) else "call"
    return {choice: statistics.median(each[clock]) for choice, each in samples.items()}


def _is_wrong(sweep: Sweep, results: Results) -> bool:
    names = (case_name(sweep.setting, choice) for choice in sweep.setting.choices)
    return any(_outcome(results, name).status == "wrong" for name in names)


def _reference_wins(sweep: Sweep, choice: Any, results: Results) -> bool:
    """By the time of a whole call, since the reference's many launches cost the host too."""
    kernel, reference = (_outcome(results, case_name(sweep.setting, x)) for x in (choice, None))
    if choice is None or reference.status != "ok":
        return False
    ours, theirs = (statistics.median(each.samples["call"]) for each in (kernel, reference))
    return ours > _LEAST_GAIN_OF_REFERENCE * theirs


def _outcome(results: Results, name: str) -> Outcome:
    return next(case for case in results.cases if case.name == name).outcomes[0]


class _Progress:
    """Prints a line for each setting, once its last choice has been tried."""

    def __init__(self, results: Results, chosen: list[Sweep], card: DeviceFacts) -> None:
        self._results, self._card = results, card
        self._ends = {case_name(x.setting, x.setting.choices[-1]): x for x in chosen}
        self._width = max(len(sweep.setting.name) for sweep in chosen)

    def print_heading(self) -> None:
        terminal.print_line(f"Tuning {self._card.name}. Gains are over the safe setting.")
        terminal.print_line("")

    def print_case(self, case: CaseResult) -> None:
        (outcome,) = case.outcomes
        if outcome.status != "ok":
            style = "bold red" if outcome.status == "wrong" else "dim"
            terminal.print_line(
                f"  {case.name} is left out, as {outcome.status}: {outcome.reason}", style
            )
        sweep = self._ends.get(case.name)
        if sweep is None or (best := _best(sweep, self._results, self._card)) is None:
            return
        times = _times(sweep, self._results)
        safe = times.get(sweep.setting.safe_on(self._card))
        gain = "" if safe is None else tables.times(safe / times[best])
        terminal.print_line(f"{sweep.setting.name:{self._width}}  {gain:>6}  {label(best)}")

    def print_summary(self) -> None:
        terminal.print_line("")


def _train_padding(device: torch.device, count: int) -> None:
    try:
        require("sklearn.tree", extra="learn")
    except MissingExtraError as error:
        terminal.print_line(f"No padding model is trained: {error}", "yellow")
        return
    card = device_facts(device)
    limits = limits_for(device)
    streams = (shapes.generated(0, limits), shapes.model_like(0, limits))
    gemms = itertools.chain.from_iterable(zip(*streams, strict=True))
    samples = collect(gemms, count, device, users_path(card, "padding.csv")).samples
    model, path = train(samples), users_path(card, TUNED_MODEL)

    shipped, unseen = Model.load(SHIPPED_MODEL), [x for x in samples if is_held_out(x.gemm)]
    if unseen and shipped.covers(card_of(device)):
        new, old = (evaluate(each, unseen).regret_without_timing for each in (model, shipped))
        if old <= new:
            terminal.print_line("The shipped padding model holds for this card, and stays.")
            return
    model.save(path)
    terminal.print_line(f"Wrote {path}")
