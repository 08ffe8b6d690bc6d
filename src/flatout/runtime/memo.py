"""Repeating a small call without checking and planning it again."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor, is_grad_enabled

from flatout.runtime import tapes
from flatout.runtime.backend import current_backend
from flatout.runtime.cache import CAPACITY, cached_up_to
from flatout.runtime.private import forward_ad_level, tensor_guard

T = TypeVar("T")

_VARIANTS = 4  # Of calls that differ only in what their guards check.


class CallMemo:
    """Repeats a call for as little host time as an eager op takes.

    On small tensors, checking, planning and launching in Python would cost twice the op. So a call
    that has run once is kept behind one of the C++ guards that `torch.compile` uses, which compares
    types, layouts, devices and dispatch state in a single step. From there it goes onto a tape.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        # For each kind of call: a guard, the function to run, the backend, the grad mode, and
        # whether it can go onto a tape.
        self._variants: Any = cached_up_to(capacity)(lambda *_: [])

    def recall(self, call: Hashable, first: Any, second: Any = None) -> Any:
        """The result of a call like one that was remembered, or None.

        `call` names the op and its arguments other than the one or two tensors.
        """
        if tapes.loaded and (result := tapes.loaded.call(call, None, first, second)) is not None:
            return result
        try:
            variants = self._variants(
                call, first.shape, first.dtype, second is None or second.shape
            )
        except (AttributeError, RuntimeError, TypeError):
            return None  # Not valid; or nested, on which a guard would abort the process.
        for fits, run, backend, grad_mode, may_tape in variants:
            if (
                (fits(first) if second is None else fits(first, second))
                and backend == current_backend()
                and grad_mode is is_grad_enabled()
                and forward_ad_level() < 0
            ):
                return tapes.taped(call, run, first, second) if may_tape else run(first, second)
        return None

    def remember(self, call: Hashable, run: Callable[..., T], *tensors: Tensor) -> T:
        """Return `run(*tensors)`, and let `recall` do so for tensors like these."""
        first, *second = tensors
        variants = self._variants(call, first.shape, first.dtype, not second or second[0].shape)
        of_two = run if second else lambda first, _: run(first)
        may_tape = first.device == tensors[-1].device  # A tape cannot read the host's values.
        newest = (tensor_guard(tensors), of_two, current_backend(), is_grad_enabled(), may_tape)
        variants[:] = [newest, *variants][:_VARIANTS]
        return run(*tensors)

    def clear(self) -> None:
        self._variants.cache_clear()
        if tapes.loaded:
            tapes.loaded.cache_clear()
