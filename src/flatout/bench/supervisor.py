"""Long runs: a worker that is replaced when it is lost, and results saved as they arrive."""

from contextlib import closing, suppress
from pathlib import Path

from flatout.bench import terminal
from flatout.bench.digests import changed_files
from flatout.bench.report import plots, tables
from flatout.bench.results import CaseResult, Results
from flatout.bench.sources import Source
from flatout.bench.worker import Job, Worker, WorkerLostError
from flatout.runtime.files import (
    BadFileError,
    check_outputs,
    has_content,
    spreadsheet_text,
    unless_forced,
    write_atomically,
)
from flatout.runtime.progress import progress


def list_cases(job: Job) -> list[str]:
    with closing(Worker(job)) as worker:
        return worker.case_names


def supervise(
    job: Job,
    output: Path | None,
    *,
    resume: bool,
    csv: Path | None = None,
    plot: Path | None = None,
    force: bool = False,
) -> Results:
    """Run the job, printing each case and rewriting `output` as soon as the case is done.

    Unless `force`, a file is replaced only if it is from a run that this one repeats.
    """
    source = job.source
    subject = f"bench {source} {sorted(set(source.filters))}"
    outputs = [
        (output, Results.load),
        (csv, tables.read_cases),
        (plot, plots.recogniser(subject)),
    ]
    check_outputs(outputs, inputs=source.inputs, force=force)

    with closing(_Crew(job)) as crew:
        names = crew.worker.case_names
        results = crew.worker.blank_results()
        if output is not None and has_content(output):
            with suppress(BadFileError) if force else unless_forced():
                results = _starting_point(output, results, source, resume=resume)
        done = [case.name for case in results.cases]
        if csv is not None and has_content(csv) and not force:
            with unless_forced():
                _check_table(csv, results.environment.card, {*done, *names})

        remaining = [name for name in names if name not in done]
        results.pending = list(dict.fromkeys([*results.pending, *remaining]))
        terminal.print_heading(results)
        for case in results.cases:
            terminal.print_case(case, results)
        with progress("Measuring", len(remaining)) as advance:
            for name in remaining:
                results.cases.append(crew.measure(name))
                results.pending.remove(name)
                results.complete = not results.pending
                # A file that is edited during the run keeps the digest that it had first.
                results.digests = crew.worker.digests | results.digests
                if output is not None:
                    results.save(output)
                terminal.print_case(results.cases[-1], results)
                advance(1)
    terminal.print_summary(results)

    if csv is not None:
        write_atomically(csv, tables.to_csv(results))
    if plot is not None:
        try:
            plots.save_overview(results, plot, subject)
        except ValueError as error:
            if results.ok:
                raise
            terminal.print_line(str(error), "yellow")  # It must not hide the greater failure.
    return results


class _Crew:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.worker = Worker(job)

    def measure(self, name: str) -> CaseResult:
        """After a loss, the case is run again without the candidate that caused it."""
        failures: dict[str | None, str] = {}
        while True:
            try:
                return self.worker.measure(name, failures)
            except WorkerLostError as lost:
                if None in failures:  # Nothing of the case was run, so the fault lies elsewhere.
                    raise
                failures[lost.candidate] = str(lost)
                self.worker.close()
                self.worker = Worker(self._job)

    def close(self) -> None:
        self.worker.close()


def _starting_point(path: Path, blank: Results, source: Source, *, resume: bool) -> Results:
    """The run at `path` if it is to be continued, or else `blank` if that may replace it."""
    earlier = Results.load(path)
    facts: list[tuple[str, object, object]] = [
        ("cases", earlier.source, blank.source),
        ("seed", earlier.seed, blank.seed),
        ("card", earlier.environment.card, blank.environment.card),
        ("path", earlier.environment.path, blank.environment.path),
    ]
    if resume:
        facts.append(("versions", earlier.environment.versions, blank.environment.versions))
    for what, old, new in facts:
        if old != new:
            refusal = "cannot be resumed" if resume else "is from another run"
            raise BadFileError(path, f"{refusal}: it has {what} {old!r}, not {new!r}")

    changed = changed_files(earlier.digests, source.inputs) if resume else []
    if resume and not changed:
        return earlier
    why = f"{changed[0]} has changed since {path} was written" if changed else ""
    if lost := [case.name for case in earlier.cases if not source.matches(case.name)]:
        cause = f"has {lost[0]!r}, which the filter leaves out"
        raise BadFileError(path, f"{cause}, and {why}" if why else cause)
    if why:
        terminal.print_line(f"{why}: measuring every case again.", "yellow")
    return blank


def _check_table(path: Path, card: str, names: set[str]) -> None:
    cells = set(map(spreadsheet_text, names))
    for case, its_card in tables.read_cases(path):
        if case not in cells or its_card != spreadsheet_text(card):
            raise BadFileError(path, f"has {case!r} on {its_card!r}, which this run does not time")
