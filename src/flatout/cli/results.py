"""`flatout compare` and `flatout report`, which read results files."""

import enum
import math
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from flatout.bench.figures import FEWEST_SAMPLES, MARGIN, find_changes
from flatout.bench.results import Results
from flatout.cli.options import Force
from flatout.runtime.files import BadFileError

app = typer.Typer()


class ClockChoice(enum.StrEnum):
    device = "device"
    cold = "cold"
    call = "call"


@app.command()
def compare(
    old: Annotated[Path, typer.Argument(metavar="OLD.json")],
    new: Annotated[Path, typer.Argument(metavar="NEW.json")],
    clock: Annotated[
        ClockChoice,
        typer.Option(help="The time to judge. Call time stands in where it is missing."),
    ] = ClockChoice.device,
    margin: Annotated[
        float, typer.Option(min=0, max=10, help="The smallest relative change that matters.")
    ] = MARGIN,
    allow_different_cards: Annotated[
        bool, typer.Option("--allow-different-cards", help="Compare them all the same.")
    ] = False,
) -> None:
    """Say which cases got faster or slower.

    Exits with 1 on a regression or a wrong candidate, and with 2 if the new run is unfinished or
    no candidate of ours has 6 rounds on the same workload in both. Peers are not judged.
    """
    from flatout.bench.report import tables, terminal

    if math.isnan(margin):
        raise ValueError("--margin is nan; it must be from 0 to 10")
    before, after = Results.load(old), Results.load(new)
    cards = [f"{run.environment.card} ({run.environment.device})" for run in (before, after)]
    if cards[0] != cards[1] and not allow_different_cards:
        raise ValueError(
            f"{old} is from {cards[0]!r} and {new} is from {cards[1]!r}; "
            "pass --allow-different-cards to compare them"
        )
    changes = find_changes(before, after, clock=clock.value, margin=margin)

    terminal.print_table(
        ["Case", "Verdict", "New speed / old", "Clock", "Candidate", "Note"],
        [
            [
                change.case,
                change.verdict,
                tables.ratio(change.speedup) if change.speedup else "",
                change.clock or "",
                change.candidate,
                change.note,
            ]
            for change in changes.cases
        ],
    )
    for path, names in ((new, changes.only_old), (old, changes.only_new)):
        for name in names:
            terminal.print_line(f"Missing from {path}: {name}", "yellow")
    was, now = (
        {**run.environment.versions, "path": run.environment.path, "seed": run.seed}
        for run in (before, after)
    )
    for name in was | now:
        if was.get(name) != now.get(name):
            terminal.print_line(f"The runs differ in {name}: {was.get(name)}, then {now.get(name)}")
    counts = Counter(change.verdict for change in changes.cases)
    totals = ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common())
    terminal.print_line(totals, "bold")
    if changes.regressed:
        raise typer.Exit(1)
    if not after.complete:
        raise BadFileError(new, "is an unfinished run; finish it with `flatout bench --resume`")
    if not changes.cases:
        raise ValueError(f"nothing was compared: {old} and {new} have no case in common")
    if not changes.compared_times:
        raise ValueError(
            "nothing was compared: no candidate of ours was timed on the same workload in both "
            f"runs, for {FEWEST_SAMPLES} rounds or more"
        )


@app.command()
def report(
    results: Annotated[Path, typer.Argument(metavar="RESULTS.json")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write into.")],
    force: Force = False,
) -> None:
    """Write results as one HTML page, and as Markdown, CSV and images.

    The page stands alone, and has a sortable table of every case. The images show the 20 worst and
    20 best speed-ups, the 12 longest sweeps, and a roofline of the cases with bytes and FLOPs.
    """
    from flatout.bench.report.page import write_report

    for path in write_report(results, output, force=force):
        print(path)
