"""Reporting bad indices that live on the GPU, without a sync.

Kernels write them to one log in pinned host memory, which costs the host no copy and no wait to
read. Every Flatout call looks at it first. A fault that is still there at exit fails the process.

    site = register_sites("table 'items' has no row {index}; it must be below {bound}")
    launch(..., fault_log(device), site)  # The kernel calls `kernel_helpers.report_bad_index`.
"""

import atexit
import contextlib
import ctypes
import functools
import multiprocessing.util
import os
import sys
import threading

import torch
from torch.compiler import is_dynamo_compiling

from flatout.runtime.device import is_capturing, synchronize

# The log's first word is the site of a pending fault, or 0. Each site has two words of its own, for
# the index and the bound, so that threads which report different sites cannot mix their words up.
RECORDS = 4096

_lock = threading.RLock()
_messages = [""]
_first_sites: dict[tuple[str, ...], int] = {}
_devices: set[torch.device] = set()
_log: torch.Tensor | None = None
_words = memoryview(bytes(1))


def register_sites(*messages: str) -> int:
    """The number of the first of some consecutive sites at which a kernel may find a bad index.

    Each message names the op or table, and has `{index}` and `{bound}` for what the kernel reports.
    Messages are kept for good, so they must hold nothing that changes from call to call.
    """
    with _lock:
        if messages not in _first_sites:
            _first_sites[messages] = len(_messages)
            _messages.extend(messages)
        return _first_sites[messages]


@functools.cache
def fault_log(device: torch.device) -> torch.Tensor:
    """The log, for a kernel on `device` to take as an argument."""
    global _log, _words
    with _lock:
        if _log is None:
            _log = torch.zeros(
                1 + 2 * RECORDS, dtype=torch.int64, device="cpu", pin_memory=device.type == "cuda"
            )
            _words = memoryview(_log.numpy())  # type: ignore[arg-type]
            if multiprocessing.parent_process() is None:
                atexit.register(_fail_at_exit)
            else:  # A forked child skips `atexit`.
                multiprocessing.util.Finalize(None, _fail_child, exitpriority=-100)
        _devices.add(device)
        return _log


def is_fault_log(tensor: torch.Tensor) -> bool:
    return tensor is _log


def raise_pending_fault() -> None:
    """Raise `IndexError`, once, for a bad index that a kernel has found by now."""
    if not is_dynamo_compiling() and _words[0] and (message := _take_fault()):
        raise IndexError(message)


def _take_fault() -> str | None:
    # Let the faulty kernel end, or it would report again for an innocent call. If it ends in an
    # assert, CUDA's error says less than ours.
    with contextlib.suppress(RuntimeError):
        if not any(map(is_capturing, _devices)):
            for device in tuple(_devices):
                synchronize(device)
    with _lock:
        site, _words[0] = _words[0], 0
    if not site:
        return None
    index, bound = _words[1 + site % RECORDS * 2 :][:2]
    return _messages[site].replace("{index}", str(index)).replace("{bound}", str(bound))


def _print_last_fault() -> bool:
    message = _log is not None and _take_fault()
    if message:
        print(f"IndexError: {message}", file=sys.stderr, flush=True)
    return bool(message)


def make_exit_fail() -> None:
    """For exit handlers, which cannot set the process's status."""
    # `os._exit` would lose what the program has yet to flush. So the C library calls `_exit(1)`,
    # after Python has shut down.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _fail_at_exit() -> None:
    if _print_last_fault():
        make_exit_fail()


def _fail_child() -> None:
    if _print_last_fault():
        sys.stdout.flush()
        os._exit(1)


def _forget_log() -> None:
    """A forked child has neither its parent's pinned memory nor its faults."""
    global _log, _words
    _log, _words = None, memoryview(bytes(1))
    _devices.clear()
    fault_log.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_log)
