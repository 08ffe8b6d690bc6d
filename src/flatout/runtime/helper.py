"""A helper in C++ for what costs the host most. It is built in the background when first wanted.

Until then, and wherever it cannot be built, `loaded` is None, and callers do the work in Python.
"""

import atexit
import ctypes
import functools
import threading
from collections.abc import Sequence
from importlib import resources
from typing import Any, Protocol

import torch
from torch import Tensor

from flatout.runtime.backend import triton_installed
from flatout.runtime.native import build_against_torch
from flatout.runtime.private import tensor_impl_address


class Helper(Protocol):
    """The functions of `helper.cpp`. They take it on trust that a list is one."""

    def survey(self, tensors: list[Any], of_grads: bool, /) -> tuple[bytes, bytes] | None:
        """The layouts and addresses of the tensors or their gradients, if all are dense."""

    def increment_versions(self, tensors: list[Tensor], /) -> None: ...

    def are_same(self, first: list[Any], second: list[Any], /) -> bool:
        """Whether the lists hold the very same objects."""

    def launch(
        self, kernel: bytes, tensors: Sequence[Any], values: Any, programs: int, stream: int, /
    ) -> bool:
        """False, with nothing launched, if a tensor is not aligned or anything else is amiss."""


_PATIENCE_SECONDS = 10.0

loaded: Helper | None = None


@functools.cache
def request() -> threading.Thread | None:
    """Start to build or load it. It is kept in Triton's cache."""
    if not triton_installed():
        return None
    import triton  # noqa: F401  Two threads must not race to import it.

    thread = threading.Thread(target=_load, name="flatout-helper", daemon=True)
    thread.start()
    atexit.register(thread.join, _PATIENCE_SECONDS)  # Or short programs would never get it.
    return thread


def wait() -> None:
    """For benchmarks, which must not time the seconds in which it is being built."""
    if request.cache_info().currsize and (thread := request()):
        thread.join()


def _load() -> None:
    global loaded
    source = resources.files(__package__).joinpath("helper.cpp").read_text("utf-8")
    try:
        library = build_against_torch(source)
        probe = torch.empty(0, device="cpu")
        expected = tensor_impl_address(probe)
    except (OSError, RuntimeError):  # There is no C++ compiler, say, or nowhere to keep its work.
        return
    library.implementation.restype = ctypes.c_void_p
    library.create_module.restype = ctypes.py_object
    if library.implementation(ctypes.py_object(probe)) == expected:
        loaded = library.create_module(ctypes.py_object(Tensor))
