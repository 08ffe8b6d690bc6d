"""Checks that many tensors are laid out as they were, and reads their addresses.

For small tensors that is most of an optimizer step's cost. So long lists go to a helper in C++,
which is built in the background when first wanted. Until then, or without it, torch's guards serve.
"""

import array
import ctypes
import functools
from collections.abc import Callable, Iterable
from concurrent import futures
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from flatout.runtime.backend import triton_installed
from flatout.runtime.native import build_against_torch
from flatout.runtime.private import tensor_guard, tensor_impl_address

_MANY = 64  # For fewer, the helper saves less than a launch costs.

_Survey = Callable[[list[Any], type], tuple[bytes, bytes] | None]


class LayoutGuard:
    """The types, dtypes, devices, shapes and strides of some dense tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._fits = tensor_guard(tensors)
        self._helper = _helper() if len(tensors) >= _MANY and triton_installed() else None
        self._survey: _Survey | None = None
        self._layouts = b""

    def addresses(self, tensors: list[Any]) -> bytes | None:
        """Those of `tensors`, packed; or None, unless they are like the first ones."""
        if self._survey is not None:
            found = self._survey(tensors, Tensor)
            return found[1] if found and found[0] == self._layouts else None
        if not self._fits(*tensors):
            return None
        if self._helper is not None and self._helper.done():
            survey, self._helper = _survey_in(self._helper), None
            if survey and (found := survey(tensors, Tensor)):
                self._survey, self._layouts = survey, found[0]
        try:
            return packed(map(Tensor.data_ptr, tensors))
        except RuntimeError:  # One has lost its memory.
            return None


def packed(addresses: Iterable[int]) -> bytes:
    """As 64-bit words, which are quick to compare and ready to upload."""
    return array.array("q", addresses).tobytes()


def wait_for_helper() -> None:
    """For benchmarks, which must not time the seconds in which it is being built."""
    if _helper.cache_info().currsize:
        futures.wait([_helper()])


@functools.cache
def _helper() -> futures.Future[ctypes.PyDLL]:
    return build_against_torch(
        resources.files(__package__).joinpath("layouts.cpp").read_text("utf-8")
    )


def _survey_in(helper: futures.Future[ctypes.PyDLL]) -> _Survey | None:
    """None if it could not be built, or if this torch lays out its objects otherwise."""
    if helper.exception() is not None:
        return None
    survey, implementation = helper.result().survey, helper.result().implementation
    survey.argtypes, survey.restype = [ctypes.py_object] * 2, ctypes.py_object
    implementation.argtypes, implementation.restype = [ctypes.py_object], ctypes.c_void_p
    probe = torch.empty(0, device="cpu")
    return survey if implementation(probe) == tensor_impl_address(probe) else None
