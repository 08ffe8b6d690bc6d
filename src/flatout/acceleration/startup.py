"""`flatout run`: Python itself runs the program, and loads this first through `sitecustomize`.

So the program's arguments, `__main__`, signals, status and tracebacks are Python's own, and the
Python processes that it starts are accelerated too. Nothing happens until it has imported torch,
before which it may set variables that torch reads.
"""

import atexit
import dataclasses
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

from flatout.acceleration.account import is_first_rank
from flatout.acceleration.imports import ImportWatcher
from flatout.acceleration.settings import Settings

_VARIABLE = "FLATOUT_RUN"


def run_python(settings: Settings, arguments: Sequence[str]) -> NoReturn:
    """Become `python ARGUMENTS`."""
    request = {"prefix": sys.prefix, "is_first": True, "settings": dataclasses.asdict(settings)}
    paths = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH", "")]
    environment = os.environ | {
        _VARIABLE: json.dumps(request),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
    }
    command = [sys.executable, *_interpreter_options(), *arguments]
    if os.name == "nt":  # There `exec` returns to the shell at once.
        sys.exit(subprocess.call(command, env=environment))
    os.execve(sys.executable, command, environment)


def _interpreter_options() -> list[str]:
    """Those that this Python was given, as in torchrun's `python -u -m flatout`."""
    if sys.flags.ignore_environment or sys.flags.no_site:
        raise ValueError("Python was started with -E, -I or -S; `run` needs PYTHONPATH and `site`")
    options = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv)]
    if options and options[-1].startswith("-") and options[-1][-1] in "mc":
        options[-1:] = [options[-1][:-1]] if len(options[-1]) > 2 else []
    return options


def install() -> None:
    request = json.loads(os.environ[_VARIABLE])
    if request["is_first"]:
        os.environ[_VARIABLE] = json.dumps(request | {"is_first": False})
    given = request["settings"].items()
    settings = Settings(**{name: tuple(x) if isinstance(x, list) else x for name, x in given})  # type: ignore[arg-type]
    atexit.register(_Run(settings, is_first=request["is_first"]).finish)


class _Run:
    """Starts the session once torch, and any importer of ours, has loaded."""

    def __init__(self, settings: Settings, *, is_first: bool) -> None:
        self._settings, self._is_first = settings, is_first
        self._process = os.getpid()
        self._session: Any = None
        self._loading = 0
        self._watcher = ImportWatcher(
            lambda name: name == "torch" or name.startswith("flatout."), self._importing
        )
        self._watcher.start()

    @contextmanager
    def _importing(self) -> Iterator[None]:
        self._loading += 1
        try:
            yield
        finally:
            self._loading -= 1
        if not self._loading and "torch" in sys.modules and self._watcher in sys.meta_path:
            self._start()

    def finish(self) -> None:
        atexit.unregister(self.finish)
        if os.getpid() != self._process:  # A fork of it.
            return
        if self._session is None:
            if self._is_first and is_first_rank():
                _say("flatout: replaced nothing: this process never imported torch")
            return
        self._session.finish()
        account = self._session.account
        # Helpers, such as a data loader's workers, have nothing to tell.
        has_news = self._is_first or account.replaced or account.left or account.differences
        if has_news and account.is_worth_printing():
            _say(str(account))
        if account.differences:
            from flatout.runtime.faults import make_exit_fail

            make_exit_fail()

    def _start(self) -> None:
        self._watcher.stop()
        from flatout.acceleration.session import Session

        self._session = Session(self._settings)
        self._session.start()
        atexit.unregister(self.finish)
        atexit.register(self.finish)  # Now it comes before torch's own exit handlers.


def _say(text: str) -> None:
    """The program may have closed or replaced `sys.stderr`."""
    try:
        for stream in filter(None, (sys.stdout, sys.stderr)):
            if not stream.closed:
                stream.flush()
        os.write(2, f"{text}\n".encode())
    except OSError:
        return
