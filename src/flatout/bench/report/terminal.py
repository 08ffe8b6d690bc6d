"""Results as tables in a terminal or a notebook."""

from collections.abc import Sequence
from typing import Protocol

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text

from flatout.bench.figures import Row, all_rows, case_rows, summarize
from flatout.bench.report import tables
from flatout.bench.results import CaseResult, Results

_STYLES = {"faster": "green", "slower": "red", "wrong": "bold red", "failed": "bold red"}

# Rows are printed as their cases end, so the widths cannot wait for the figures.
_WIDTHS = {"Ours": 7, "Best peer": 22, "Speed-up": 8, "Ceiling": 7}
_GAP = 2
_OVERVIEW_LEGEND = (
    "Times are for a whole call. ≈ marks a speed-up that is not surely beyond ±2%. Ceiling: the "
    "share of the hardware's limit. --details shows every candidate and figure."
)


class View(Protocol):
    """Prints a run as it goes."""

    def print_heading(self) -> None: ...

    def print_case(self, case: CaseResult) -> None: ...

    def print_summary(self) -> None: ...


class Details:
    """Prints a run as it goes, with a table of every figure and candidate for each case."""

    def __init__(self, results: Results) -> None:
        self._results = results

    def print_heading(self) -> None:
        for line in tables.heading(self._results):
            print_line(line)

    def print_case(self, case: CaseResult) -> None:
        """Figures run down and candidates across, so that all of them fit in 80 columns."""
        rows = case_rows(case, self._results)
        timed = [row for row in rows if row.times]
        print_line("")
        print_line(case.name, "bold")
        if timed:
            lines = [[column.title, *map(column.text, timed)] for column in tables.columns(timed)]
            print_table(["", *(row.outcome.name for row in timed)], lines)
        _print_notes(case, rows)

    def print_summary(self) -> None:
        _print_groups(self._results)
        print_line(tables.LEGEND, "dim")


class Overview:
    """Prints a run as it goes, with a row for each candidate of ours."""

    def __init__(self, results: Results) -> None:
        self._results = results
        names = [*(case.name for case in results.cases), *results.pending, "Case"]
        longest = max(_text(name).cell_len for name in names)
        room = _console().width - sum(width + _GAP for width in _WIDTHS.values())
        self._name_width = min(longest, max(room, 20))

    def print_heading(self) -> None:
        for line in [*tables.heading(self._results), ""]:
            print_line(line)
        self._print_row([_text(title, "bold") for title in ("Case", *_WIDTHS)])

    def print_case(self, case: CaseResult) -> None:
        rows = case_rows(case, self._results)
        ours = [row for row in rows if row.outcome.ours]
        for row in ours:
            name = case.name if row is ours[0] else f"  {row.outcome.name}"
            self._print_row([_text(name), *_overview_cells(row, rows)])
        _print_notes(case, [row for row in rows if not _is_skipped_peer(row)])

    def print_summary(self) -> None:
        _print_groups(self._results)
        absent = [row.outcome for row in all_rows(self._results) if _is_skipped_peer(row)]
        for line in dict.fromkeys(f"Skipped {each.name}: {each.reason}" for each in absent):
            print_line(line, "dim")
        print_line(_OVERVIEW_LEGEND, "dim")

    def _print_row(self, cells: list[Text]) -> None:
        table = Table.grid(padding=(0, _GAP, 0, 0))
        table.add_column(width=self._name_width, overflow="fold")
        for title, width in _WIDTHS.items():
            justify: JustifyMethod = "left" if title == "Best peer" else "right"
            table.add_column(width=width, justify=justify, overflow="fold")
        table.add_row(*cells)
        _console().print(table)


def print_results(results: Results) -> None:
    view = Details(results)
    view.print_heading()
    for case in results.cases:
        view.print_case(case)
    view.print_summary()


def _overview_cells(row: Row, rows: list[Row]) -> list[Text]:
    if not row.times:
        return [_text(row.outcome.status, _STYLES.get(row.outcome.status, "yellow"))]
    best_peer = speedup = ""
    if row.verdict:
        peer = next(each for each in rows if each.outcome.name == row.best_peer)
        best_peer = f"{tables.seconds(peer.times['call']):>7} {peer.outcome.name}"
        mark = "" if row.verdict in ("faster", "slower") else "≈"
        speedup = mark + tables.times(row.speedups["call"].value)
    return [
        _text(tables.seconds(row.times["call"])),
        _text(best_peer),
        _text(speedup, _STYLES.get(row.verdict or "", "")),
        _text("" if row.share is None else f"{row.share:.0%}"),
    ]


def _is_skipped_peer(row: Row) -> bool:
    return row.outcome.status == "skipped" and not row.outcome.ours


def _print_notes(case: CaseResult, rows: list[Row]) -> None:
    for row in rows:
        for note in tables.notes(row):
            print_line(f"  {row.outcome.name}: {note}", _STYLES.get(row.outcome.status, "yellow"))
    for warning in case.warnings:
        print_line(f"  {warning}", "yellow")


def _print_groups(results: Results) -> None:
    print_line("")
    if len(results.cases) > 1:
        summaries = summarize(all_rows(results))
        print_table(tables.SUMMARY_TITLES, [tables.summary_cells(each) for each in summaries])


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
