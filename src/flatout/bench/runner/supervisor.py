"""Long runs, which outlive a candidate that crashes or hangs, and are saved as they go.

Cases run in a child process. The parent, which never loads torch, prints and writes the results.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from flatout.bench.report import plots, tables, terminal
from flatout.bench.results import CaseResult, Results
from flatout.bench.runner.sources import Digests, Source, changed_files
from flatout.runtime.files import (
    BadFileError,
    check_outputs,
    has_content,
    spreadsheet_text,
    unless_forced,
    write_atomically,
)
from flatout.runtime.progress import progress

_EXIT_SECONDS = 10.0


@dataclass(frozen=True)
class Job:
    """All that a worker process needs. `sampling` holds the arguments of `Sampling`."""

    source: Source
    device: str | None = None
    seed: int = 0
    sampling: dict[str, Any] = field(default_factory=dict)
    timeout: float = 600.0


class WorkerLostError(Exception):
    """The worker crashed or hung while it ran `candidate`, or between candidates if None."""

    def __init__(self, candidate: str | None, reason: str) -> None:
        super().__init__(reason)
        self.candidate = candidate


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
    make_view: Callable[[Results], terminal.View] = terminal.Overview,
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

    with closing(Worker(job)) as worker:
        names = worker.case_names
        results = worker.blank_results()
        if output is not None and has_content(output):
            with suppress(BadFileError) if force else unless_forced():
                results = _starting_point(output, results, source, resume=resume)
        done = [case.name for case in results.cases]
        if csv is not None and has_content(csv) and not force:
            with unless_forced():
                _check_table(csv, results.environment.card, {*done, *names})

        remaining = [name for name in names if name not in done]
        results.pending = list(dict.fromkeys([*results.pending, *remaining]))
        view = make_view(results)
        view.print_heading()
        for case in results.cases:
            view.print_case(case)
        with progress("Measuring", len(remaining)) as advance:
            for name in remaining:
                results.cases.append(worker.measure(name))
                results.pending.remove(name)
                results.complete = not results.pending
                # A file that is edited during the run keeps the digest that it had first.
                results.digests = worker.digests | results.digests
                if output is not None:
                    results.save(output)
                view.print_case(results.cases[-1])
                advance(1)
    view.print_summary()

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


class Worker:
    """The parent's end of the process that runs cases. Requests block until they are answered."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._is_idle = False
        self.digests: dict[str, str] = {}
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, child_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(self._job, child_end))
        self._process.start()
        child_end.close()
        try:
            # Loading torch from a cold disk can outlast a short timeout that suits the cases.
            self.case_names: list[str] = self._receive(max(self._job.timeout, 600.0))
        except BaseException:
            self.close()
            raise

    def blank_results(self) -> Results:
        self._pipe.send(None)
        results: Results = self._receive(max(self._job.timeout, 600.0))
        return results

    def measure(self, name: str) -> CaseResult:
        """After a crash or a hang, a new process runs the case without the candidate at fault."""
        failures: dict[str | None, str] = {}
        while True:
            try:
                self._pipe.send((name, failures))
                result: CaseResult = self._receive(self._job.timeout)
                return result
            except WorkerLostError as lost:
                if None in failures:  # Nothing of the case was run, so the fault lies elsewhere.
                    raise
                failures[lost.candidate] = str(lost)
                self.close()
                self._start()

    def close(self) -> None:
        """An idle worker is let exit by itself, so that it frees what the system would not."""
        self._pipe.close()
        if self._is_idle:
            self._process.join(_EXIT_SECONDS)
        self._process.kill()
        self._process.join()

    def _receive(self, timeout: float) -> Any:
        candidate, self._is_idle = None, False
        while True:
            if not self._pipe.poll(timeout):
                raise WorkerLostError(candidate, f"hung: no progress in {timeout:g} s")
            try:
                kind, content = self._pipe.recv()
            except (EOFError, ConnectionError):
                raise WorkerLostError(candidate, f"crashed: {self._cause_of_death()}") from None
            if kind == "running":
                candidate = content
            elif kind == "digests":
                self.digests = content
            elif kind == "refused":
                raise ValueError(content)
            elif kind == "dying":
                raise WorkerLostError(candidate, content)
            else:
                self._is_idle = True
                return content

    def _cause_of_death(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        return str(signal.strsignal(-code)) if code < 0 else f"exit status {code}"


def _serve(job: Job, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    # Cases get the platform's default, as under `python`. Locks that are made for spawning, such
    # as a progress bar's, would also be reported as leaked if this process had to be killed.
    multiprocessing.set_start_method(None, force=True)

    import torch

    from flatout.bench.machine import Monitor, resolve_device
    from flatout.bench.runner.measuring import Runner, one_line
    from flatout.bench.runner.trial import Sampling
    from flatout.runtime.backend import use_kernel

    digests = Digests(job.source.inputs)
    try:
        device = resolve_device(job.device)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        use_kernel(torch.empty(0, device=device))  # Refuses a backend that cannot be honoured.
        sampling = Sampling(**job.sampling)
        cases = {case.name: case for case in job.source.cases(device)}
    except (ValueError, TypeError) as error:
        pipe.send(("refused", str(error)))
        return
    pipe.send(("answer", list(cases)))

    monitor = Monitor.of(device)
    runner = Runner(device, job.seed, sampling, monitor, lambda name: pipe.send(("running", name)))
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            answer: Results | CaseResult
            if request is None:
                answer = runner.blank_results(str(job.source))
            else:
                name, failures = request
                answer = runner.measure(cases[name], failures)
        except Exception as error:  # Only a dead CUDA context, or the like, gets this far.
            pipe.send(("dying", one_line(error)))
            return
        pipe.send(("digests", digests.so_far()))
        pipe.send(("answer", answer))


def _exit_with_parent() -> None:
    """A killed parent must not leave a hung candidate holding the card."""
    parent = multiprocessing.parent_process()
    if parent is not None:
        parent.join()
        os._exit(1)
