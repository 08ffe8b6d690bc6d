"""Checked benchmarks: candidates are verified, interleaved and timed, with intervals."""

import importlib
from typing import TYPE_CHECKING, Any

from flatout.bench.results import Results

if TYPE_CHECKING:
    from flatout.bench.case import Candidate, Case
    from flatout.bench.runner.api import compare, run

__all__ = ["Candidate", "Case", "Results", "compare", "run"]

# These need torch, which reading and reporting results do not.
_HOMES = {"Candidate": "case", "Case": "case", "compare": "runner.api", "run": "runner.api"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
