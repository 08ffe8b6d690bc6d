"""The report folder: one self-contained page, with its Markdown, CSV and images beside it."""

import base64
import html
import math
from importlib import resources
from pathlib import Path

from flatout.bench.figures import Row, all_rows, summarize
from flatout.bench.report import plots, tables
from flatout.bench.results import Results
from flatout.runtime.files import BadFileError, check_outputs, read_bytes, write_atomically
from flatout.runtime.optional import require

# Every report has these words, in its page and in its Markdown.
_TITLE, _LEGEND_START = b"Benchmark report", b"Call: wall time of back-to-back calls."
# No window is wide enough for all columns, so the page shows these or the others.
_MAIN_COLUMNS = ("Call", "Speed-up", "Verdict", "Device, warm", "Ceiling", "Peak memory")
_WRAPPED_COLUMNS = ("Rate", "Per unit")


def write_report(source: Path, folder: Path, *, force: bool) -> list[Path]:
    """Unless `force`, only the files of an earlier report are replaced."""
    files = _render(Results.load(source))

    def recognise(path: Path) -> None:
        content = read_bytes(path, size_limit=tables.SIZE_LIMIT)
        if content != files[path.name] and not _is_part_of_report(path, content):
            raise BadFileError(path, "is not part of an earlier report")

    check_outputs([(folder / name, recognise) for name in files], inputs=[source], force=force)
    for name, content in files.items():
        write_atomically(folder / name, content)
    return [folder / name for name in files]


def _is_part_of_report(path: Path, content: bytes) -> bool:
    if path.suffix == ".html":
        return b"<title>%b</title>" % _TITLE in content and _LEGEND_START in content
    if path.suffix == ".md":
        last_line = content.rstrip().rpartition(b"\n")[2]
        return content.startswith(b"# " + _TITLE) and last_line.startswith(_LEGEND_START)
    # The page was checked first. It holds its report's images, and the names of its cases.
    index = path.with_name("index.html")
    page = read_bytes(index, size_limit=tables.SIZE_LIMIT) if index.is_file() else b""
    if path.suffix == ".png":
        return base64.b64encode(content) in page
    text = html.unescape(page.decode(errors="replace"))
    names = [tables.printable(case.removeprefix("'")) for case, _ in tables.read_cases(path)]
    return all(name in text for name in names)


def _render(results: Results) -> dict[str, bytes]:
    rows = all_rows(results)
    sweeps = plots.find_sweeps(rows)
    figures = {
        "speedups": plots.speedup_bars(rows, results.environment.card),
        "sweeps": plots.sweep_curves(sweeps),
        "roofline": plots.roofline(rows, results),
    }
    images = {name: plots.render(figure) for name, figure in figures.items() if figure}

    heading = [*tables.heading(results), f"Measured {results.environment.date}."]
    if not results.complete:
        heading.append("The run was cut short, so cases are missing.")
    if len(sweeps) > plots.MOST_SWEEPS:
        heading.append(f"The {plots.MOST_SWEEPS} longest of {len(sweeps)} sweeps are drawn.")
    summary = [tables.summary_cells(each) for each in summarize(rows)]

    return {
        "index.html": _html(heading, summary, rows, images).encode(),
        "report.md": _markdown(heading, summary, rows, images).encode(),
        "results.csv": tables.to_csv(results).encode(),
        **{f"{name}.png": image for name, image in images.items()},
    }


def _markdown(
    heading: list[str], summary: list[list[str]], rows: list[Row], images: dict[str, bytes]
) -> str:
    parts = [
        "# Benchmark report",
        *map(tables.markdown_text, heading),
        tables.markdown_table(tables.SUMMARY_TITLES, summary),
        *(f"![{name}]({name}.png)" for name in images),
        tables.markdown_rows(rows),
        tables.LEGEND,
    ]
    return "\n\n".join(parts) + "\n"


def _html(
    heading: list[str], summary: list[list[str]], rows: list[Row], images: dict[str, bytes]
) -> str:
    jinja2 = require("jinja2", extra="report")
    source = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    ratios = [abs(math.log(row.speedups["call"].value)) for row in rows if row.verdict]
    reach = 1.05 * max([*ratios, math.log(2)])

    def position(ratio: float) -> float:
        """Percent across a bar's cell, with 1× in the middle, on a log scale."""
        return round(min(max(50 + 50 * math.log(max(ratio, 1e-30)) / reach, 0), 100), 1)

    page: str = environment.from_string(source).render(
        heading=heading,
        legend=tables.LEGEND,
        summary_titles=tables.SUMMARY_TITLES,
        summary=summary,
        rows=rows,
        columns=tables.columns(rows),
        css_classes=_css_classes,
        notes=tables.notes,
        printable=tables.printable,
        position=position,
        images={name: base64.b64encode(image).decode() for name, image in images.items()},
    )
    return page


def _css_classes(column: tables.Column) -> str:
    view = "main" if column.title in _MAIN_COLUMNS else "detail"
    return f"{view} {'text' if column.title in _WRAPPED_COLUMNS else 'figure'}"
