"""Results as tables: cells that the terminal and the page share, then Markdown and CSV."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, get_args

from flatout.bench.figures import Estimate, Row, Summary, all_rows, count_outliers, quantile
from flatout.bench.results import Clock, Results
from flatout.runtime.files import BadFileError, read_bytes, spreadsheet_text

SIZE_LIMIT = 256 << 20
_FIRST_TITLES = ["case", "candidate", "ours", "status", "verdict", "best_peer"]

SUMMARY_TITLES = ["Group", "Geometric mean", "Worst", "Verdicts"]
LEGEND = (
    "Call: wall time of back-to-back calls. Device: with no host cost, and a warm or cold L2 "
    "cache. Speed-up: over the best peer, with its 95% interval; on a peer's row, in brackets, "
    "over that peer. Ceiling: the least time for the declared bytes or FLOPs, over the time taken."
)


class Column(NamedTuple):
    title: str
    text: Callable[[Row], str]
    key: Callable[[Row], float | None]  # What the page sorts by.


def seconds(value: float | None) -> str:
    return _scaled(value, [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")])


def size(value: float | None) -> str:
    return _scaled(value, [(1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"), (1, "B")])


def flop_rate(value: float) -> str:
    return _scaled(value, [(1e12, "TFLOP/s"), (1e9, "GFLOP/s"), (1e6, "MFLOP/s")])


def times(value: float) -> str:
    return f"{_digits(value)}×"


def ratio(estimate: Estimate) -> str:
    value, low, high = map(_digits, estimate)
    return f"{value}× [{low}, {high}]" if math.isfinite(estimate.high) else f"{value}× [?]"


def printable(text: str) -> str:
    """`text` with control characters spelled out, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def heading(results: Results) -> list[str]:
    environment, ceilings = results.environment, results.ceilings
    software = ", ".join(f"{name} {version}" for name, version in environment.versions.items())
    commit = f", commit {environment.commit}" if environment.commit else ""
    floor = f", timer floor {seconds(ceilings.timer_floor)}" if ceilings.timer_floor else ""
    lines = [
        f"{environment.card} ({environment.device}); {software}{commit}",
        f"Measured ceilings: memory {size(ceilings.bytes_per_second)}/s, "
        f"matmul {flop_rate(ceilings.flops_per_second)}{floor}",
    ]
    if environment.path != "triton":
        on_cpu = (environment.device, environment.path) == ("cpu", "reference")
        path = "CPU" if on_cpu else environment.path
        lines.append(
            f"Flatout takes its {path} path here, not its GPU kernels: "
            "these times say nothing of their speed."
        )
    return lines


def notes(row: Row) -> list[str]:
    outcome = row.outcome
    return row.warnings if outcome.status == "ok" else [f"{outcome.status}: {outcome.reason}"]


def summary_cells(summary: Summary) -> list[str]:
    worst = summary.worst
    return [
        summary.group,
        times(summary.geometric_mean) if summary.geometric_mean else "",
        f"{times(worst.speedups['call'].value)} ({worst.case.name})" if worst else "",
        ", ".join(f"{count} {word}" for word, count in summary.counts.most_common()),
    ]


def columns(rows: list[Row]) -> list[Column]:
    """The columns in which some row has something to show."""
    return [column for column in _COLUMNS if any(column.text(row) for row in rows)]


def _digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def _scaled(value: float | None, units: list[tuple[float, str]]) -> str:
    if value is None:
        return ""
    scale, unit = next((pair for pair in units if value >= pair[0]), units[-1])
    return f"{_digits(value / scale) if value else 0} {unit}"


def _number(title: str, key: Callable[[Row], float | None], text: Callable[[float], str]) -> Column:
    return Column(title, lambda row: "" if (value := key(row)) is None else text(value), key)


def _time(title: str, clock: Clock) -> Column:
    return _number(title, lambda row: row.times.get(clock), seconds)


def _speedup(title: str, clock: Clock) -> Column:
    def text(row: Row) -> str:
        if clock not in row.speedups:
            return ""
        speedup = row.speedups[clock]
        return ratio(speedup) if row.outcome.ours else f"({times(speedup.value)})"

    def key(row: Row) -> float | None:
        return row.speedups[clock].value if row.outcome.ours and clock in row.speedups else None

    return Column(title, text, key)


def _spread(row: Row) -> str:
    samples = row.outcome.samples.get("call")
    return "–".join(seconds(quantile(samples, share)) for share in (0.2, 0.8)) if samples else ""


def _rates(row: Row) -> str:
    if not row.times:
        return ""
    rates = [f"{size(row.outcome.bytes / row.busy_time)}/s"] if row.outcome.bytes else []
    if row.outcome.flops:
        rates.append(flop_rate(row.outcome.flops / row.busy_time))
    return ", ".join(rates)


def _per_unit(row: Row) -> str:
    units, peak = row.case.units, row.outcome.peak_memory
    if not units or not row.times:
        return ""
    memory = "" if peak is None else f", {size(peak / units)}"
    return f"{seconds(row.times['call'] / units)}{memory} a {row.case.unit}"


_COLUMNS = [
    _time("Call", "call"),
    _speedup("Speed-up", "call"),
    Column("Verdict", lambda row: row.verdict or "", lambda row: None),
    _time("Device, warm", "device"),
    _speedup("Device speed-up", "device"),
    _time("Device, cold", "cold"),
    _number("Ceiling", lambda row: row.share, lambda share: f"{share:.0%}"),
    _number("Peak memory", lambda row: row.outcome.peak_memory, size),
    _number("Error", lambda row: row.outcome.error, lambda error: f"{error:.1e}"),
    _number("First call", lambda row: row.outcome.first_call, seconds),
    Column("Call, 20%–80%", _spread, lambda row: row.times.get("call")),
    Column("Rate", _rates, lambda row: row.share),
    Column("Per unit", _per_unit, lambda row: None),
]


def markdown_text(text: str) -> str:
    """`text` with nothing left in it that Markdown or HTML would act on."""
    escaped = re.sub(r"[\\`*|~$]|(?<!\w)_|_(?!\w)|\](?=[(\[:])", r"\\\g<0>", printable(text))
    return escaped.replace("&", "&amp;").replace("<", "&lt;")


def markdown_table(titles: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    rule = "|" + "---|" * len(titles)
    head, *body = (f"| {' | '.join(map(markdown_text, line))} |" for line in (titles, *lines))
    return "\n".join([head, rule, *body])


def markdown_rows(rows: list[Row]) -> str:
    shown = columns(rows)
    remarks = ["; ".join(notes(row) + row.case.warnings) for row in rows]
    titles = ["Case", "Candidate", *(column.title for column in shown), "Notes"]
    lines = [
        [row.case.name, row.outcome.name, *(column.text(row) for column in shown), note]
        for row, note in zip(rows, remarks, strict=True)
    ]
    width = len(titles) if any(remarks) else -1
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
        "flops": outcome.flops,
        "held_memory": outcome.held_memory,
        "peak_memory": outcome.peak_memory,
        "error": outcome.error,
        "first_call_seconds": outcome.first_call,
        "notes": "; ".join(notes(row) + row.case.warnings),
        "card": results.environment.card,
        **{f"parameter_{name}": value for name, value in row.case.parameters.items()},
    }
