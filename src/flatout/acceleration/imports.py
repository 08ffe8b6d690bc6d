"""Acting when a program imports a module. Reading this must not load torch."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from typing import Any


class ImportWatcher:
    """A finder that asks the others, and has the modules that it `watches` run `inside` a block."""

    def __init__(
        self, watches: Callable[[str], bool], inside: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self._watches, self._inside = watches, inside

    def start(self) -> None:
        # A new list, since the import system may be going through the old one on other threads.
        sys.meta_path = [self, *sys.meta_path]

    def stop(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, *place: Any, **options: Any) -> ModuleSpec | None:
        if not self._watches(name):
            return None
        others = (x for x in sys.meta_path if x is not self and hasattr(x, "find_spec"))
        spec = next(filter(None, (x.find_spec(name, *place, **options) for x in others)), None)
        if spec is None or spec.loader is None:
            return spec
        loader: Any = spec.loader

        def exec_module(module: Any) -> None:
            del loader.exec_module
            with self._inside():
                loader.exec_module(module)

        loader.exec_module = exec_module
        return spec
