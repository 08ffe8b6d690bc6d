"""Where a run's cases come from: the built-in suites, or a user's file.

Digests of that code and data are stored with the results, to tell whether they still stand.
"""

from __future__ import annotations

import fnmatch
import hashlib
import importlib
import json
import os
import runpy
import site
import sys
import sysconfig
import traceback
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import flatout
from flatout.runtime.files import BadFileError

if TYPE_CHECKING:  # The process that supervises a run never loads torch.
    import torch

    from flatout.bench.case import Case

SUITES = ("optimizer", "fista", "embedding", "ops", "padding", "programs")
TUNING = "tuning"  # The suite of `flatout tune`.
_FILE_FLAGS = ("shapes", "model")

_FLATOUT = "<flatout>"  # In the place of a path: all of the package's code.
_PACKAGE = Path(flatout.__file__).resolve().parent
_CODE = (".py", ".c", ".h", ".cpp", ".json")
# These packages write modules into caches and temporary folders, and import them from there.
_GENERATED = (
    *("flatout.", "flatout_helper", "torch.", "_remote_module"),
    *("triton.", "__triton_launcher", "cuda_utils", "hip_utils"),
)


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
        file = None if self.target in (*SUITES, TUNING) else self.target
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
        if self.target in (*SUITES, TUNING):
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


class Digests:
    """Hashes of Flatout, of `inputs`, and of the user's modules that are imported from now on."""

    def __init__(self, inputs: Iterable[str]) -> None:
        self._digests = {name: _digest(name) for name in (_FLATOUT, *inputs)}
        self._modules = set(sys.modules)
        # What is installed there has a version, and is not edited.
        folders = [
            sysconfig.get_path("stdlib"),
            site.getusersitepackages(),
            *site.getsitepackages(),
        ]
        self._libraries = [_PACKAGE, *(Path(folder).resolve() for folder in folders)]

    def so_far(self) -> dict[str, str]:
        """A candidate may import its kernel when it is first called, so ask after each case."""
        for name in set(sys.modules) - self._modules:
            self._modules.add(name)
            file = _file_of(name)
            if file and not any(map(file.resolve().is_relative_to, self._libraries)):
                self._digests.setdefault(os.path.relpath(file), _digest(str(file)))
        return dict(self._digests)


def _file_of(name: str) -> Path | None:
    if name.startswith(_GENERATED):
        return None
    # Not the attribute, which a lazy module would answer by importing.
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    return Path(file) if isinstance(file, str) else None


def changed_files(digests: Mapping[str, str], inputs: Iterable[str]) -> list[str]:
    """Those that are not as `digests` has them, and the `inputs` that it does not have."""
    names = dict.fromkeys([*inputs, *digests])
    return [name for name in names if digests.get(name) != _digest(name)]


def _digest(name: str) -> str:
    """Empty for a file that cannot be read."""
    paths = (
        sorted(path for path in _PACKAGE.rglob("*") if path.suffix in _CODE)
        if name == _FLATOUT
        else [Path(name)]
    )
    total = hashlib.sha256()
    try:
        for path in filter(Path.is_file, paths):  # Reading a pipe or a device might never end.
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return ""
    return total.hexdigest()[:16]
