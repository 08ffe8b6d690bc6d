"""Rewrite the tables of docs/performance.md, and the README's table and chart, from results/.

A page asks for a table with `<!-- KIND FILE [PATTERN] -->`, closed by `<!-- end -->`. KIND is
`table`, `summary`, `shares` or `programs`, and PATTERN is a regular expression that picks cases.
"""

import functools
import re
from collections import defaultdict
from pathlib import Path

from flatout.bench import Results
from flatout.bench.figures import all_rows, summarize
from flatout.bench.report import plots, tables
from flatout.bench.report.programs import table as programs_table

RESULTS = Path(__file__).parent / "results"
DOCS = Path(__file__).parents[1] / "docs"
PAGES = (DOCS / "performance.md", DOCS.parent / "README.md")
SHOWN = ("Call", "Speed-up", "Device, warm", "Ceiling", "Peak memory", "Error")
MARKER = re.compile(
    r"(<!-- (table|summary|shares|programs) (\S+)( [^\n]+?)? -->).*?<!-- end -->", re.DOTALL
)


@functools.cache
def load(name):
    return Results.load(RESULTS / name)


def picked(name, pattern):
    return [row for row in all_rows(load(name)) if re.search(pattern, row.case.name)]


def table(name, pattern):
    rows = picked(name, pattern)
    if name != "headline.json":  # Each figure stands once.
        headline = {case.name for case in load("headline.json").cases}
        rows = [row for row in rows if row.case.name not in headline]
    ours = [row for row in rows if row.outcome.ours]
    columns = [column for column in tables.columns(ours) if column.title in SHOWN]
    lines = [
        [
            label(row),
            *(column.text(row) for column in columns),
            "; ".join(filter(None, [*tables.notes(row), *peers(row, rows)])),
        ]
        for row in ours
    ]
    return tables.markdown_table(
        ["Case", *(column.title for column in columns), "Peers' call time"], lines
    )


def label(row):
    variant = row.outcome.name.removeprefix("flatout").strip()
    return f"{row.case.name}, {variant}" if variant else row.case.name


def peers(row, rows):
    for peer in rows:
        if peer.case is row.case and not peer.outcome.ours and peer.outcome.status != "skipped":
            time = tables.seconds(peer.times.get("call")) or peer.outcome.status
            yield f"{peer.outcome.name} {time}"


def summary(name, pattern):
    summaries = summarize(picked(name, pattern))
    return tables.markdown_table(tables.SUMMARY_TITLES, map(tables.summary_cells, summaries))


def shares(name, pattern):
    """Shares of the ceiling. The pattern's group names the column, and the rest the row."""
    grid = defaultdict(dict)
    for row in picked(name, pattern):
        if row.outcome.ours:
            column = re.search(pattern, row.case.name)[1]
            title = row.case.name.partition("/")[2].replace(column, "", 1)
            grid[" ".join(title.strip(", ").split())][column] = f"{row.share:.0%}"
    columns = list(dict.fromkeys(column for cells in grid.values() for column in cells))
    lines = [[title, *(cells.get(each, "") for each in columns)] for title, cells in grid.items()]
    return tables.markdown_table(["Share of the memory ceiling", *columns], lines)


def programs(name, form):
    """The form `brief` leaves out first steps and losses."""
    titles, lines = programs_table(load(name))
    if form == "brief":
        titles, lines = titles[:-1], [[x.partition(" (")[0] for x in line[:-1]] for line in lines]
    return tables.markdown_table(titles, lines)


def filled(text):
    def fill(marker):
        kind, name, pattern = marker.group(2, 3, 4)
        make = {"table": table, "summary": summary, "shares": shares, "programs": programs}[kind]
        return f"{marker[1]}\n{make(name, (pattern or '').strip())}\n<!-- end -->"

    return MARKER.sub(fill, text)


if __name__ == "__main__":
    for page in PAGES:
        page.write_text(filled(page.read_text(encoding="utf-8")), encoding="utf-8")
    headline = load("headline.json")
    chart = plots.speedup_bars(all_rows(headline), headline.environment.card)
    (DOCS / "headline.png").write_bytes(plots.render(chart))
