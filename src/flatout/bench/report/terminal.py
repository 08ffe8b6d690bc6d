"""Results as tables in a terminal or a notebook."""

from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from flatout.bench.figures import all_rows, case_rows, summarize
from flatout.bench.report import tables
from flatout.bench.results import CaseResult, Results

_STYLES = {"faster": "green", "slower": "red", "wrong": "bold red", "failed": "bold red"}


def print_results(results: Results) -> None:
    print_heading(results)
    for case in results.cases:
        print_case(case, results)
    print_summary(results)


def print_heading(results: Results) -> None:
    for line in tables.heading(results):
        print_line(line)


def print_case(case: CaseResult, results: Results) -> None:
    """Figures run down and candidates across, so that all of them fit in 80 columns."""
    rows = case_rows(case, results)
    timed = [row for row in rows if row.times]
    print_line("")
    print_line(case.name, "bold")
    if timed:
        lines = [[column.title, *map(column.text, timed)] for column in tables.columns(timed)]
        print_table(["", *(row.outcome.name for row in timed)], lines)
    for row in rows:
        for note in tables.notes(row):
            print_line(f"  {row.outcome.name}: {note}", _STYLES.get(row.outcome.status, "yellow"))
    for warning in case.warnings:
        print_line(f"  {warning}", "yellow")


def print_summary(results: Results) -> None:
    print_line("")
    if len(results.cases) > 1:
        summaries = summarize(all_rows(results))
        print_table(tables.SUMMARY_TITLES, [tables.summary_cells(each) for each in summaries])
    print_line(tables.LEGEND, "dim")


def print_table(titles: Sequence[str], lines: Sequence[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    for title in titles:
        table.add_column(_text(title), overflow="fold")
    for line in lines:
        table.add_row(*(_text(cell, _STYLES.get(cell, "")) for cell in line))
    _console().print(table)


def print_line(line: str, style: str = "") -> None:
    _console().print(_text(line, style), soft_wrap=True)


def _text(text: str, style: str = "") -> Text:
    return Text(tables.printable(text), style)  # Text, unlike str, is never read as markup.


def _console() -> Console:
    console = Console()
    # A file or a pipe has no edge to fold at.
    return console if console.is_terminal or console.is_jupyter else Console(width=400)
