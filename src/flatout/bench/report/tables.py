"""Results as Markdown and as CSV."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import get_args

from flatout.bench import wording
from flatout.bench.figures import Row, all_rows
from flatout.bench.results import Clock, Results
from flatout.bench.statistics import count_outliers, quantile
from flatout.runtime.files import BadFileError, read_bytes, spreadsheet_text

SIZE_LIMIT = 256 << 20
_FIRST_TITLES = ["case", "candidate", "ours", "status", "verdict", "best_peer"]


def markdown_text(text: str) -> str:
    """`text` with nothing left in it that Markdown or HTML would act on."""
    escaped = re.sub(
        r"[\\`*|~$]|(?<!\w)_|_(?!\w)|\](?=[(\[:])", r"\\\g<0>", wording.printable(text)
    )
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def markdown_table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = "|" + "---|" * len(titles)
    head, *body = (f"| {' | '.join(map(markdown_text, line))} |" for line in (titles, *lines))
    return "\n".join([head, rule, *body])


def markdown_rows(rows: list[Row], columns: Sequence[wording.Column]) -> str:
    notes = ["; ".join(wording.notes(row) + row.case.warnings) for row in rows]
    titles = ["Case", "Candidate", *(column.title for column in columns), "Notes"]
    lines = [
        [row.case.name, row.outcome.name, *(column.text(row) for column in columns), note]
        for row, note in zip(rows, notes, strict=True)
    ]
    width = len(titles) if any(notes) else -1
    return markdown_table(titles[:width], [line[:width] for line in lines])


def to_csv(results: Results) -> str:
    """A line for each candidate of each case, in seconds and bytes."""
    records = [_record(row, results) for row in all_rows(results)]
    output = io.StringIO()
    writer = csv.writer(output)
    titles = list(dict.fromkeys(title for record in records for title in record))
    lines: list[Sequence[object]] = [[record.get(title) for title in titles] for record in records]
    for line in [titles, *lines]:
        writer.writerow(spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in line)
    return output.getvalue()


def read_cases(path: Path) -> list[tuple[str, str]]:
    """The case and card of each line of a file that is as `to_csv` wrote it."""
    refusal = BadFileError(path, "is not a table as flatout writes them")
    content = read_bytes(path, size_limit=SIZE_LIMIT)
    try:
        titles, *lines = csv.reader(io.StringIO(content.decode(), newline=""))
        if not titles and not lines:
            return []
        card = titles.index("card")
    except (ValueError, csv.Error) as error:
        raise refusal from error
    if (
        titles[: len(_FIRST_TITLES)] != _FIRST_TITLES
        or not all(title.startswith("parameter_") for title in titles[card + 1 :])
        or any(len(line) != len(titles) for line in lines)
    ):
        raise refusal
    return [(line[0], line[card]) for line in lines]


def _record(row: Row, results: Results) -> dict[str, object]:
    outcome = row.outcome
    record: dict[str, object] = {
        "case": row.case.name,
        "candidate": outcome.name,
        "ours": outcome.ours,
        "status": outcome.status,
        "verdict": row.verdict,
        "best_peer": row.best_peer,
    }
    for clock in get_args(Clock):
        samples = outcome.samples.get(clock)
        speedup = row.speedups.get(clock) if outcome.ours else None
        record |= {
            f"{clock}_seconds": row.times.get(clock),
            f"{clock}_seconds_q20": samples and quantile(samples, 0.2),
            f"{clock}_seconds_q80": samples and quantile(samples, 0.8),
            f"{clock}_outliers": samples and count_outliers(samples),
            f"{clock}_speedup": speedup and speedup.value,
            f"{clock}_speedup_low": speedup and speedup.low,
            f"{clock}_speedup_high": speedup and speedup.high,
        }
    return record | {
        "rounds": len(outcome.samples.get("call", ())),
        "share_of_ceiling": row.share,
        "ceiling": row.bound,
        "bytes": outcome.bytes,
        "flops": row.case.flops,
        "held_memory": outcome.held_memory,
        "peak_memory": outcome.peak_memory,
        "error": outcome.error,
        "first_call_seconds": outcome.first_call,
        "notes": "; ".join(wording.notes(row) + row.case.warnings),
        "card": results.environment.card,
        **{f"parameter_{name}": value for name, value in row.case.parameters.items()},
    }
