"""Speed-up bars, sweep curves and the roofline. No pyplot, so no global state and no display."""

import hashlib
import io
import math
import textwrap
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from flatout.bench.figures import Row, all_rows, quantile
from flatout.bench.report.tables import printable, times
from flatout.bench.results import Results
from flatout.runtime.files import BadFileError, Recogniser, read_bytes, write_atomically
from flatout.runtime.optional import require

_COLORS = {"faster": "#1a7f4b", "slower": "#c62828", "same": "#757575", "inconclusive": "#b08800"}
_MOST_BARS = 40
_MOST_COLORS = 10
MOST_SWEEPS = 12
_SIZE_LIMIT = 64 << 20


@dataclass(frozen=True)
class Sweep:
    """The rows of cases that belong to one group and differ only in `parameter`."""

    title: str
    parameter: str
    rows: list[Row]


def check_image_path(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"plot is {str(path)!r}; its name must end in .png, .svg or .pdf")
    require("matplotlib", extra="report")


def save(figure: Any, path: Path, subject: str) -> None:
    """The image's metadata gets a digest of `subject`, by which `recogniser` knows it again."""
    write_atomically(path, render(figure, path.suffix[1:].lower(), {"Creator": _mark(subject)}))


def recogniser(subject: str) -> Recogniser:
    def recognise(path: Path) -> None:
        if _mark(subject).encode() not in read_bytes(path, size_limit=_SIZE_LIMIT):
            raise BadFileError(path, "is not a plot that this command drew")

    return recognise


def _mark(subject: str) -> str:
    return f"Flatout {hashlib.sha256(ascii(subject).encode()).hexdigest()[:16]}"


def save_overview(results: Results, path: Path, subject: str) -> None:
    rows = all_rows(results)
    figure = sweep_curves(find_sweeps(rows)) or speedup_bars(rows, results.environment.card)
    if figure is None:
        raise ValueError(f"{path} was not drawn: the run has no sweep and no speed-up")
    save(figure, path, subject)


def render(figure: Any, kind: str = "png", metadata: dict[str, str] | None = None) -> bytes:
    image = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The tables have the full names.
        figure.savefig(image, format=kind, dpi=110, metadata=metadata)
    return image.getvalue()


def speedup_bars(rows: list[Row], card: str) -> Any:
    """Bars from 1× on a log scale, so that a loss is as long as a win of the same ratio."""
    judged = sorted((row for row in rows if row.verdict), key=lambda row: row.speedups["call"])
    if not judged:
        return None
    title = _label(f"Speed-up in call time over the best peer, {card}", 110)
    if len(judged) > _MOST_BARS:
        half = _MOST_BARS // 2
        title += f"\nThe worst {half} and the best {half} of {len(judged)}"
        judged = judged[:half] + judged[-half:]

    several = len({row.outcome.name for row in judged}) > 1
    names = [_label(row.case.name + f", {row.outcome.name}" * several, 60) for row in judged]
    figure = _figure(10, 1.2 + 0.3 * len(judged))
    axes = figure.subplots()
    ends = [1.0]
    for place, row in enumerate(judged):
        value, low, high = row.speedups["call"]
        axes.barh(place, value - 1, left=1, height=0.65, color=_COLORS[str(row.verdict)])
        if math.isfinite(high):
            axes.plot([low, high], [place, place], color="black", linewidth=1, marker="|")
        ends += [value, high] if math.isfinite(high) else [value]
        label = _label(f"{times(value)} {row.best_peer}", 34)
        end = (max(1, ends[-1]), place)
        axes.annotate(label, end, (5, 0), textcoords="offset points", va="center", fontsize=8)
    axes.set_yticks(range(len(judged)), names, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(ends) / 1.2, max(ends) * max(1.5, (max(ends) / min(ends)) ** 0.4))
    axes.set_ylim(-0.6, len(judged) - 0.4)
    axes.xaxis.set_major_formatter("{x:g}×")
    figure.suptitle(title, fontsize=10)
    return figure


def find_sweeps(rows: list[Row]) -> list[Sweep]:
    sweeps: dict[tuple[str, str], list[Row]] = {}
    for row in rows:
        for parameter, value in row.case.parameters.items():
            if row.times and not isinstance(value, str):
                others = (f"{k}={v}" for k, v in row.case.parameters.items() if k != parameter)
                sweeps.setdefault((" ".join([row.case.group, *others]), parameter), []).append(row)
    return [
        Sweep(title, parameter, sorted(members, key=lambda row: row.case.parameters[parameter]))
        for (title, parameter), members in sweeps.items()
        if len({row.case.parameters[parameter] for row in members}) > 1
    ]


def sweep_curves(sweeps: list[Sweep]) -> Any:
    """Median call time, in a band from the 20% to the 80% quantile, for the longest sweeps."""
    sweeps = sorted(sweeps, key=lambda sweep: -len(sweep.rows))[:MOST_SWEEPS]
    if not sweeps:
        return None
    across = min(len(sweeps), 2)
    down = math.ceil(len(sweeps) / across)
    figure = _figure(5.5 * across, 3.8 * down)
    for place, sweep in enumerate(sweeps, 1):
        axes = figure.add_subplot(down, across, place)
        names = list(dict.fromkeys(row.outcome.name for row in sweep.rows))
        lines = []
        for name in names:
            rows = [row for row in sweep.rows if row.outcome.name == name]
            points = [row.case.parameters[sweep.parameter] for row in rows]
            low, middle, high = (
                [1e3 * quantile(row.outcome.samples["call"], share) for row in rows]
                for share in (0.2, 0.5, 0.8)
            )
            lines += axes.plot(points, middle, marker="o", markersize=3)
            axes.fill_between(points, low, high, alpha=0.2, color=lines[-1].get_color())
        first, last = (float(sweep.rows[end].case.parameters[sweep.parameter]) for end in (0, -1))
        axes.set_xscale("log" if first > 0 and last > 30 * first else "linear")
        axes.set(yscale="log", xlabel=_label(sweep.parameter, 40), ylabel="call time, ms")
        axes.set_title(_label(sweep.title, 55), fontsize=10)
        axes.legend(lines, [_label(name, 30) for name in names], fontsize=8)
        axes.grid(alpha=0.3)
    return figure


def roofline(rows: list[Row], results: Results) -> Any:
    """Where each candidate lies under the two measured ceilings. It needs bytes and FLOPs."""
    points = [
        (row, row.outcome.flops / row.outcome.bytes, row.outcome.flops / row.busy_time / 1e12)
        for row in rows
        if row.times and row.outcome.flops and row.outcome.bytes
    ]
    if not points:
        return None
    peak = results.ceilings.flops_per_second / 1e12
    ridge = results.ceilings.flops_per_second / results.ceilings.bytes_per_second
    intensities = [ridge, *(intensity for _, intensity, _ in points)]
    left, right = min(intensities) / 3, max(intensities) * 3

    figure = _figure(10, 5)
    axes = figure.subplots()
    roof = [peak * left / ridge, peak, peak]
    axes.plot([left, ridge, right], roof, color="black", label="measured ceilings")
    # Names go in the legend, since points that lie together would write over each other.
    cases = list(dict.fromkeys(row.case.name for row, _, _ in points if row.outcome.ours))
    series: dict[str, list[tuple[float, float]]] = {}
    for row, x, y in points:
        name = f"ours: {row.case.name}" if len(cases) <= _MOST_COLORS else "ours"
        series.setdefault(name if row.outcome.ours else "peers", []).append((x, y))
    for name, members in sorted(series.items()):
        style = {"color": "#757575", "marker": "x"} if name == "peers" else {}
        axes.scatter(*zip(*members, strict=True), s=22, label=_label(name, 45), **style)
    axes.set(xscale="log", yscale="log", xlabel="FLOPs a byte", ylabel="TFLOP/s")
    axes.set_title(_label(f"Roofline, {results.environment.card}", 65), fontsize=10)
    figure.legend(fontsize=8, loc="outside right upper")
    axes.grid(alpha=0.3)
    return figure


def _figure(width: float, height: float) -> Any:
    module = require("matplotlib.figure", extra="report")
    return module.Figure(figsize=(width, height), layout="constrained")


def _label(text: str, width: int) -> str:
    lines = textwrap.fill(printable(text), width, max_lines=2, placeholder="…")
    return lines.replace("$", r"\$")  # Or matplotlib would parse it as mathematics.
