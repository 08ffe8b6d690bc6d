"""Putting kernels in the place of torch's own, in its dispatcher.

A replacement is in Python, and entering it costs as much as a small op. So a gate in C++ stands
before it. The gate gives torch the calls that are small or that the replacement has declined
before, and plays the [tape](tapes.py) of those that it has taken. Where a program keeps bringing
new shapes, so that planning for them would not pay, it gives those to torch too.
"""

import ctypes
import enum
import functools
import threading
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from flatout.runtime import private, tapes
from flatout.runtime.backend import backend, current_backend, interpreting, triton_installed
from flatout.runtime.dispatch import is_ordinary

# The name of an ATen overload, and a function of its arguments that returns None to decline.
Replacements = Mapping[str, Callable[..., Any]]
# Takes an overload, the replacement, torch's kernel, and a call's arguments and keywords.
Watcher = Callable[[str, Callable[..., Any], Callable[..., Any], Any, dict[str, Any]], None]


class Rule(enum.IntEnum):
    """Which large calls a gate admits."""

    ALWAYS = 0
    UNLESS_UNIFORM = 1  # Not if all tensors are one dense run of the same shape and dtype.
    UNLESS_NARROWING = 2  # The same, where no other's elements are smaller than the first one's.
    UNLESS_ALIGNED = 3  # Not if the sides of all matrices are multiples of 8, or 1.


class Gate(NamedTuple):
    """Admits a call if one of its tensors has `fewest` elements, and the rule does not object."""

    fewest: int
    rule: Rule = Rule.ALWAYS


class Tally(NamedTuple):
    """Counts of calls. The gate has `filtered` some, and others were `declined` behind it."""

    replaced: int
    filtered: int
    declined: int


_REPLACED, _FILTERED, _DECLINED = range(3)
_counts: dict[tuple[str, str], Any] = defaultdict(ctypes.c_int64 * 3)
_watchers: list[Watcher] = []
_is_suspended = ContextVar("flatout_suspended", default=False)
_lock = threading.Lock()
_open_blocks: Counter[str] = Counter()
_registrations: dict[str, ExitStack] = {}


class Family(NamedTuple):
    """Replacements that come and go together.

    Attributes:
        name: It keys their tallies.
        replacements: By overload.
        gate_for: Gives an overload's gate.
        is_above_autograd: They take whole ops that torch would cut up, and bring their gradients.
        is_frequent: Programs make so many small calls of these that they need a gate to gain.
        hand_back: Takes an overload, torch's kernel and a call's arguments, where the kernel
            cannot take those as they are.
    """

    name: str
    replacements: Replacements
    gate_for: Callable[[str], Gate]
    is_above_autograd: bool = False
    is_frequent: bool = False
    hand_back: Callable[..., Any] | None = None


@contextmanager
def replaced(family: Family) -> Iterator[None]:
    """On every thread. Blocks may nest, and the last one to end restores torch's kernels."""
    with _lock:
        if not _open_blocks[family.name]:
            _registrations[family.name] = _register(family)
        _open_blocks[family.name] += 1
    try:
        yield
    finally:
        with _lock:
            _open_blocks[family.name] -= 1
            if not _open_blocks[family.name]:
                _registrations.pop(family.name).close()


def tallies() -> dict[tuple[str, str], Tally]:
    """By family and overload, since the process began."""
    return {key: Tally(*counts) for key, counts in _counts.items()}


def has_gates() -> bool:
    """Whether the C++ can be built. The first call on a machine waits for that."""
    return tapes.library() is not None


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Have `watcher` see at least the first two calls of each kind that a gate admits."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@contextmanager
def suspended() -> Iterator[None]:
    """Calls on this thread that reach a replacement go to torch."""
    token = _is_suspended.set(True)
    try:
        yield
    finally:
        _is_suspended.reset(token)


def _register(family: Family) -> ExitStack:
    """Closing the result restores torch's kernels."""
    is_forced = current_backend() == "triton"
    has_kernels = triton_installed() and (interpreting() or torch.cuda.device_count())
    if not has_kernels or (family.is_frequent and not (is_forced or has_gates())):
        return ExitStack()
    device = "CPU" if interpreting() else "CUDA"
    all_keys = [device, f"Autograd{device}"] if family.is_above_autograd else [device]
    library = torch.library.Library("aten", "IMPL")
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for overload in family.replacements:
            undo.callback(private.forget_dispatch, overload)
        undo.callback(private.unregister, library)
        for overload in family.replacements:
            keys = [key for key in all_keys if private.has_aten_kernel(f"aten::{overload}", key)]
            gate = Gate(0) if is_forced else family.gate_for(overload)
            # Take torch's kernels first, since a replacement hides them for both keys.
            kernels = {key: _kernel(family, overload, key) for key in keys}
            sites = [undo.enter_context(_site(overload, key)) for key in keys]
            for key, kernel in kernels.items():
                library.impl(overload, kernel, key, with_keyset=True)
            for add_gate in sites:
                add_gate(gate, _counts[family.name, overload])
        return undo.pop_all()


def _kernel(family: Family, overload: str, key: str) -> Callable[..., Any]:
    original = torch.library.get_kernel(f"aten::{overload}", key)
    replacement, counts = family.replacements[overload], _counts[family.name, overload]

    def attempt(*args: Any, **kwargs: Any) -> Any:
        return replacement(*args, **kwargs) if is_ordinary(args[0]) else None

    @private.hidden_from_dynamo
    def kernel(keys: torch.DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        request = tapes.loaded and tapes.loaded.take_request()
        theirs: Callable[..., Any] = functools.partial(original.call_boxed, keys)
        if family.hand_back:
            theirs = functools.partial(family.hand_back, overload, theirs)
        if _is_suspended.get():
            return theirs(*args, **kwargs)
        for watcher in _watchers:
            ours = backend(current_backend())(attempt)
            with suspended(), backend("reference"):
                watcher(overload, ours, theirs, args, kwargs)
        if request:
            result = tapes.record(request, functools.partial(attempt, **kwargs), args)
        else:
            result = attempt(*args, **kwargs)
        counts[_DECLINED if result is None else _REPLACED] += 1
        return theirs(*args, **kwargs) if result is None else result

    return kernel


@contextmanager
def _site(overload: str, key: str) -> Iterator[Callable[[Gate, Any], object]]:
    """Note torch's kernel, and yield a function that adds a gate once the replacement is there."""
    library = tapes.library()
    if library is None:
        yield lambda gate, counts: None
        return
    library.find_site.restype = ctypes.c_void_p
    name, _, variant = f"aten::{overload}".partition(".")
    site = ctypes.c_void_p(library.find_site(name.encode(), variant.encode(), key.encode()))
    try:
        yield (
            lambda gate, counts: (
                site
                and library.add_gate(site, ctypes.c_int64(gate.fewest), gate.rule.value, counts)
            )
        )
    finally:
        library.free_site(site)
