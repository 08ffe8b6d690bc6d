"""Where a run's cases come from: the built-in suites, or a user's file."""

from __future__ import annotations

import fnmatch
import importlib
import json
import runpy
import sys
import traceback
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flatout.runtime.files import BadFileError

if TYPE_CHECKING:  # The process that supervises a run never loads torch.
    import torch

    from flatout.bench.case import Case

SUITES = ("optimizer", "fista", "embedding", "ops", "padding")
_FILE_FLAGS = ("shapes", "model")


@dataclass(frozen=True)
class Source:
    """A recipe for a list of cases, small enough to hand to a worker process."""

    target: str | None = None  # A suite, a file, or None for every suite's headline cases.
    flags: dict[str, Any] = field(default_factory=dict)
    quick: bool = False
    filters: tuple[str, ...] = ()

    def __str__(self) -> str:
        """What a resumed run must have in common with the one that it continues."""
        flags = [json.dumps(self.flags, sort_keys=True)] if self.flags else []
        return " ".join([self.target or "headline", *flags, *["--quick"] * self.quick])

    @property
    def inputs(self) -> list[str]:
        """The files that the cases are made from."""
        file = None if self.target in SUITES else self.target
        return [path for path in (file, *map(self.flags.get, _FILE_FLAGS)) if path]

    def cases(self, device: torch.device) -> list[Case]:
        cases = checked_cases(self._unfiltered(device))
        chosen = [case for case in cases if self.matches(case.name)]
        if not chosen:
            raise ValueError(f"no case matches {' or '.join(self.filters)}; --list shows the names")
        return chosen

    def matches(self, name: str) -> bool:
        return not self.filters or any(
            pattern in name or fnmatch.fnmatchcase(name, pattern) for pattern in self.filters
        )

    def _unfiltered(self, device: torch.device) -> Iterable[Case]:
        size = {"small": device.type != "cuda", "quick": self.quick}
        if self.target is None:
            return [case for name in SUITES for case in _suite(name).headline(device, **size)]
        if self.target in SUITES:
            return list(_suite(self.target).cases(device, **size, **self.flags))
        return _file_cases(Path(self.target), device)


def checked_cases(cases: Iterable[Case]) -> list[Case]:
    from flatout.bench.case import Case

    cases = list(cases)
    if not cases:
        raise ValueError("cases is empty; it needs at least one Case")
    for case in cases:
        if not isinstance(case, Case):
            raise TypeError(f"cases holds a {type(case).__name__}; each must be a Case")
    name, count = Counter(case.name for case in cases).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{count} cases are called {name!r}; each needs its own name")
    return cases


def _suite(name: str) -> Any:
    return importlib.import_module(f"flatout.bench.suites.{name}")


def _file_cases(path: Path, device: torch.device) -> list[Case]:
    if not path.is_file():
        raise BadFileError(path, f"is neither a file of cases nor one of {', '.join(SUITES)}")
    sys.path.insert(0, str(path.resolve().parent))  # As `python FILE` would.
    try:
        cases = runpy.run_path(str(path)).get("cases")
        if cases is None:
            raise NameError("it defines no `cases`: a list of Case, or a function of the device")
        return checked_cases(cases(device) if callable(cases) else cases)
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f"line {frame.lineno}: " for frame in frames if frame.filename == str(path)]
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise BadFileError(path, "".join(lines[-1:]) + cause) from error
