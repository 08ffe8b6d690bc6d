"""Gates in torch's dispatcher, which keep calls from a kernel in Python that would hand them back.

A gate is in C++, and costs a small part of what entering Python does. Where it cannot be built,
every call reaches the kernel.
"""

import ctypes
import enum
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import resources
from typing import NamedTuple

from flatout.runtime.native import build_against_torch


class Dense(enum.IntEnum):
    """When a call is admitted whose tensors are all one dense run of the same shape."""

    ALWAYS = 0
    IF_MIXED = 1  # Their dtypes differ.
    IF_WIDENING = 2  # The first one's elements are larger than another's.


class Gate(NamedTuple):
    """Admits a call if one of its tensors has `fewest` elements, and `dense` does not object."""

    fewest: int
    dense: Dense = Dense.ALWAYS


@contextmanager
def gate_site(overload: str, key: str) -> Iterator[Callable[[Gate], object]]:
    """Note torch's kernel for an ATen overload, and yield a function that adds a gate.

    Call that once the replacement is registered. The gate gives torch's kernel what it does not
    admit, and goes when the block ends.
    """
    library = _library()
    name, _, variant = f"aten::{overload}".partition(".")
    address = library and library.find_site(name.encode(), variant.encode(), key.encode())
    if library is None or not address:
        yield lambda gate: False
        return
    site = ctypes.c_void_p(address)
    try:
        yield lambda gate: library.add_gate(site, ctypes.c_int64(gate.fewest), gate.dense.value)
    finally:
        library.free_site(site)


@functools.cache
def _library() -> ctypes.PyDLL | None:
    """Not built in the background, since the dispatcher may only change while it is idle."""
    source = resources.files(__package__).joinpath("gates.cpp").read_text("utf-8")
    try:
        library = build_against_torch(source, "torch_cpu")
    except (OSError, RuntimeError):  # There is no C++ compiler, say, or nowhere to keep its work.
        return None
    library.find_site.restype = ctypes.c_void_p
    library.add_gate.restype = ctypes.c_bool
    return library
