"""What a call keeps for the next one: launch plans, the call itself, and scratch memory.

All of it is bounded, and what was used least recently goes first.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, is_grad_enabled

from flatout.runtime.backend import current_backend
from flatout.runtime.device import is_capturing, stream_id
from flatout.runtime.private import forward_ad_level, tensor_guard

T = TypeVar("T")

CAPACITY = 1024
_VARIANTS = 4  # Of calls that differ only in what their guards check.
_caches: weakref.WeakSet[Any] = weakref.WeakSet()


def cached_up_to(capacity: int) -> Callable[[Callable[..., T]], "functools._lru_cache_wrapper[T]"]:
    """For functions that build plans from shapes, dtypes and devices, never from contents."""

    def decorate(function: Callable[..., T]) -> Any:
        _caches.add(wrapper := functools.lru_cache(capacity)(function))
        return wrapper

    return decorate


def cached(function: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    return cached_up_to(CAPACITY)(function)


def forget_plans() -> None:
    """Empty every cache, for when the settings that plans are made from have changed."""
    for cache in list(_caches):
        cache.cache_clear()


class CallMemo:
    """Repeats a call for as little host time as an eager op takes.

    On small tensors, checking, planning and launching in Python would cost twice the op. So a call
    that has run once is kept behind one of the C++ guards that `torch.compile` uses, which compares
    types, layouts, devices and dispatch state in a single step.
    """

    def __init__(self, capacity: int = CAPACITY) -> None:
        # For each kind of call: a guard, the function to run, the backend and the grad mode.
        self._variants: Any = cached_up_to(capacity)(lambda *_: [])

    def recall(self, call: Hashable, first: Any, second: Any = None) -> Any:
        """The result of a call like one that was remembered, or None.

        `call` names the op and its arguments other than the one or two tensors.
        """
        try:
            variants = self._variants(
                call, first.shape, first.dtype, second is None or second.shape
            )
        except (AttributeError, RuntimeError, TypeError):
            return None  # Not valid; or nested, on which a guard would abort the process.
        for fits, run, backend, grad_mode in variants:
            if (
                (fits(first) if second is None else fits(first, second))
                and backend == current_backend()
                and grad_mode is is_grad_enabled()
                and forward_ad_level() < 0
            ):
                return run(first) if second is None else run(first, second)
        return None

    def remember(self, call: Hashable, run: Callable[..., T], *tensors: Tensor) -> T:
        """Return `run(*tensors)`, and let `recall` do so for tensors like these."""
        first, *second = tensors
        variants = self._variants(call, first.shape, first.dtype, not second or second[0].shape)
        newest = (tensor_guard(tensors), run, current_backend(), is_grad_enabled())
        variants[:] = [newest, *variants][:_VARIANTS]
        return run(*tensors)

    def clear(self) -> None:
        self._variants.cache_clear()


class Scratch(Generic[T]):
    """Memory from `allocate(device, *key)`, which calls on one stream and thread use in turn.

        counters = Scratch(lambda device, size: torch.zeros(size, device=device), capacity=16)
        launch(source, counters(source.device, 4096))

    The `capacity` latest allocations are kept, and any other for as long as a caller holds it.
    Copies and pickles start empty.
    """

    def __init__(self, allocate: Callable[..., T], capacity: int) -> None:
        self._allocate, self._capacity = allocate, capacity
        alive: weakref.WeakValueDictionary[Hashable, T] = weakref.WeakValueDictionary()

        def find(*key: Any) -> T:  # It must not hold `self`, or freeing would wait for `gc`.
            memory = alive.get(key)
            if memory is None:
                with torch.inference_mode(False):  # Later calls write to it in any mode.
                    memory = alive[key] = allocate(*key[2:])
            return memory

        self._find = cached_up_to(capacity)(find)

    def __call__(
        self, device: torch.device, *key: Hashable, captured: Callable[[], T] | None = None
    ) -> T:
        """A graph may be replayed on any stream, so it gets memory of its own, or `captured()`."""
        if is_capturing(device):
            return self._allocate(device, *key) if captured is None else captured()
        return self._find(stream_id(device), threading.get_ident(), device, *key)

    def clear(self) -> None:
        self._find.cache_clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scratch, (self._allocate, self._capacity)
