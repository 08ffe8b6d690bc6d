"""The table of the `programs` suite: a row for each program, and a column for each way."""

from flatout.bench.figures import Row, all_rows, paired_speedup
from flatout.bench.report import tables, terminal
from flatout.bench.results import Results

EAGER, COMPILED = "programs", "compiled programs"  # The groups.
PLAIN, RUN = "plain", "flatout run"
COMPILED_ALONE, COMPILED_WHOLE = "torch.compile", "torch.compile(model)"
RUN_COMPILED = "flatout run --compile"
_WAYS = (PLAIN, RUN, COMPILED_ALONE, COMPILED_WHOLE, RUN_COMPILED)
_LEGEND = (
    "A step's time or its speed-up over plain, and in brackets the first step's time, with the "
    "compilers' caches as they were. Losses: the largest relative difference from the plain run's."
)


class Overview(terminal.Overview):
    def print_summary(self) -> None:
        terminal.print_line("")
        terminal.print_table(*table(self._results))
        terminal.print_line(_LEGEND, "dim")
        super().print_summary()


def table(results: Results) -> tuple[list[str], list[list[str]]]:
    """Its titles and its lines."""
    programs: dict[str, dict[str, Row]] = {}
    for row in all_rows(results):
        programs.setdefault(row.case.name.partition("/")[2], {})[row.outcome.name] = row
    ways = [way for way in _WAYS if any(way in rows for rows in programs.values())]
    lines = []
    for name, rows in programs.items():
        errors = [row.outcome.error for row in rows.values() if row.outcome.error is not None]
        cells = [_cell(rows[way], rows.get(PLAIN)) if way in rows else "" for way in ways]
        lines.append([name, *cells, f"{max(errors):.0e}" if errors else ""])
    return ["Program", *ways, "Losses"], lines


def _cell(row: Row, plain: Row | None) -> str:
    if not row.times:
        return row.outcome.status
    figure = tables.seconds(row.times["call"])
    if plain is not None and plain is not row and plain.times:
        samples = plain.outcome.samples["call"], row.outcome.samples["call"]
        if plain.case is row.case:
            figure = tables.times(paired_speedup(*samples).value)
        else:
            figure = tables.times(plain.times["call"] / row.times["call"])
    return f"{figure} ({tables.seconds(row.outcome.first_call)})"
