"""Digests of the code and data behind a run, which tell whether its verdicts still stand."""

import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterable, Mapping
from pathlib import Path

import flatout

_FLATOUT = "<flatout>"  # In the place of a path: all of the package's code.
_PACKAGE = Path(flatout.__file__).resolve().parent
# These packages write modules into caches and temporary folders, and import them from there.
_GENERATED = ("flatout.", "torch.", "triton.", "_remote_module")


class Digests:
    """Those of Flatout, of `inputs`, and of the user's modules that are imported from now on."""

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
    paths = sorted(_PACKAGE.rglob("*.py")) if name == _FLATOUT else [Path(name)]
    total = hashlib.sha256()
    try:
        for path in filter(Path.is_file, paths):  # Reading a pipe or a device might never end.
            with path.open("rb") as file:
                total.update(hashlib.file_digest(file, "sha256").digest())
    except OSError:
        return ""
    return total.hexdigest()[:16]
