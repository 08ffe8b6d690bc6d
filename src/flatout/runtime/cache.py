"""What a call keeps for the next one: launch plans and scratch memory.

All of it is bounded, and what was used least recently goes first.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import torch

from flatout.runtime.device import is_capturing, stream_id

T = TypeVar("T")

CAPACITY = 1024
_caches: weakref.WeakSet[Any] = weakref.WeakSet()


def cached_up_to(capacity: int) -> Callable[[Callable[..., T]], "functools._lru_cache_wrapper[T]"]:
    """For functions that build plans from shapes, dtypes and devices, never from contents."""

    def decorate(function: Callable[..., T]) -> Any:
        forget_with_plans(wrapper := functools.lru_cache(capacity)(function))
        return wrapper

    return decorate


def cached(function: Callable[..., T]) -> "functools._lru_cache_wrapper[T]":
    return cached_up_to(CAPACITY)(function)


def forget_with_plans(cache: Any) -> None:
    """Have `forget_plans` call `cache.cache_clear()`, for as long as it lives."""
    _caches.add(cache)


def forget_plans() -> None:
    """Empty every cache, for when the settings that plans are made from have changed."""
    for cache in list(_caches):
        cache.cache_clear()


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
