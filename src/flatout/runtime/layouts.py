"""What is done to every tensor of a long list on every step: by the helper, or else in Python.

For small tensors this is most of what an optimizer step costs.
"""

import array
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.runtime import helper
from flatout.runtime.private import tensor_guard

_MANY = 64  # For fewer, the helper saves less than a launch costs, and is not worth building.


class LayoutGuard:
    """The dtypes, devices, shapes and strides of some dense tensors."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self._fits = tensor_guard(tensors)
        self._layouts = b""  # As the helper sees them, once it is there.
        if len(tensors) >= _MANY:
            helper.request()

    def addresses(self, tensors: list[Any]) -> bytes | None:
        """Those of `tensors`, packed; or None, unless they are like the first ones."""
        if self._layouts:
            return self._surveyed(tensors, False)
        if not self._fits(*tensors):
            return None
        if helper.loaded and (found := helper.loaded.survey(tensors, False)):
            self._layouts = found[0]
        try:
            return packed(map(Tensor.data_ptr, tensors))
        except RuntimeError:  # One has lost its memory.
            return None

    def addresses_of_grads(self, params: list[Tensor]) -> bytes | None:
        """`addresses` for their gradients, without fetching those. Only the helper can say."""
        return self._surveyed(params, True) if self._layouts else None

    def _surveyed(self, tensors: list[Any], of_grads: bool) -> bytes | None:
        found = helper.loaded and helper.loaded.survey(tensors, of_grads)
        return found[1] if found and found[0] == self._layouts else None


def packed(addresses: Iterable[int]) -> bytes:
    """As 64-bit words, which are quick to compare and ready to upload."""
    return array.array("q", addresses).tobytes()


def are_same(tensors: Sequence[Tensor], known: list[Tensor]) -> bool:
    """Whether they are the very same objects. `==` would broadcast one against its replacement."""
    if helper.loaded and type(tensors) is list:
        return helper.loaded.are_same(tensors, known)
    return len(tensors) == len(known) and all(map(operator.is_, tensors, known))


def increment_versions(tensors: Sequence[Tensor]) -> None:
    """Tell autograd that kernels have written to them."""
    if helper.loaded and type(tensors) is list:
        helper.loaded.increment_versions(tensors)
    else:
        torch.autograd.graph.increment_version(tensors)
