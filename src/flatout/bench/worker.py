"""The child process in which `flatout bench` runs cases, so that it can outlive them."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from flatout.bench.digests import Digests
from flatout.bench.results import CaseResult, Results
from flatout.bench.sources import Source


@dataclass(frozen=True)
class Job:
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


class Worker:
    """The parent's end. Requests block until they are answered, or raise `WorkerLostError`."""

    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._job = job
        self.digests: dict[str, str] = {}
        self._pipe, child_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(job, child_end))
        self._process.start()
        child_end.close()
        try:
            # Loading torch from a cold disk can outlast a short timeout that suits the cases.
            self.case_names: list[str] = self._receive(max(job.timeout, 600.0))
        except BaseException:
            self.close()
            raise

    def blank_results(self) -> Results:
        self._pipe.send(None)
        results: Results = self._receive(max(self._job.timeout, 600.0))
        return results

    def measure(self, name: str, failures: dict[str | None, str]) -> CaseResult:
        self._pipe.send((name, failures))
        result: CaseResult = self._receive(self._job.timeout)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def _receive(self, timeout: float) -> Any:
        candidate = None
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
                return content

    def _cause_of_death(self) -> str:
        self._process.join(5)
        code = self._process.exitcode or 0
        return str(signal.strsignal(-code)) if code < 0 else f"exit status {code}"


def _serve(job: Job, pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle.
    threading.Thread(target=_exit_with_parent, daemon=True).start()

    import torch

    from flatout.bench.machine import resolve_device
    from flatout.bench.measuring import Bench, one_line
    from flatout.bench.monitor import Monitor
    from flatout.bench.sampling import Sampling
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
    bench = Bench(device, job.seed, sampling, monitor, lambda name: pipe.send(("running", name)))
    while True:
        request = pipe.recv()
        try:
            answer: Results | CaseResult
            if request is None:
                answer = bench.blank_results(str(job.source))
            else:
                name, failures = request
                answer = bench.measure(cases[name], failures)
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
