"""The choice between a Triton kernel and the PyTorch reference."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Literal, cast, get_args

if TYPE_CHECKING:  # `flatout --help` imports this module, and must not wait for torch.
    import torch

Backend = Literal["auto", "triton", "reference"]
# The kernels that a card gets, or does not get, together.
Family = Literal[
    "optim",
    "matrix",
    "sparse_coding",
    "embedding",
    "scan",
    "reduction",
    "elementwise",
    "grid_sample",
]
FAMILIES: tuple[Family, ...] = get_args(Family)
_ON_TENSOR_CORES = ("matrix", "sparse_coding", "embedding")

_override: ContextVar[Backend | None] = ContextVar("flatout_backend", default=None)
# How many `backend` blocks are open on any thread. C++ reads it, and plays tapes only if none is.
OVERRIDES = ctypes.c_int(0)
_counting = threading.Lock()


@contextmanager
def backend(name: Backend) -> Iterator[None]:
    """Choose the path that Flatout calls take inside the block, on this thread.

    Args:
        name: `"auto"` runs kernels on CUDA tensors, loops in C for some work on the CPU, and the
            PyTorch reference otherwise. `"triton"` runs a kernel or raises. `"reference"` runs only
            PyTorch. Outside any block, the environment variable `FLATOUT_BACKEND` decides; it is
            read at the first call.
    """
    import torch

    token = _override.set(_checked("backend", name))
    _count_overrides(1)
    try:
        if name == "reference":
            # On autograd's own threads, activation checkpointing would recompute with kernels.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        else:
            yield
    finally:
        _count_overrides(-1)
        _override.reset(token)


def _count_overrides(change: int) -> None:
    with _counting:
        OVERRIDES.value += change


def current_backend() -> Backend:
    """The backend in force. Autograd's threads do not inherit it: save it in `forward`."""
    return _override.get() or _environment_backend()


def use_kernel(tensor: torch.Tensor, family: Family | None = None) -> bool:
    """Whether work on `tensor` goes to a kernel. Raises where `triton` cannot be honoured."""
    choice = _override.get() or _environment_backend()
    if choice == "auto":
        return (
            tensor.is_cuda
            and not _beyond_kernels(tensor.dtype)
            and not why_no_kernels(tensor.get_device(), family)
        )
    if choice == "reference":
        return False
    if not triton_installed():
        raise ValueError("backend 'triton' needs Triton, which is not installed")
    if _beyond_kernels(tensor.dtype):
        raise TypeError(f"backend 'triton' has no kernels for {tensor.dtype}; use 'auto'")
    if not (tensor.is_cuda or (tensor.is_cpu and interpreting())):
        raise ValueError(
            f"backend 'triton' got a tensor on {tensor.device}; "
            "it takes CUDA tensors, or CPU tensors with TRITON_INTERPRET=1"
        )
    return True


@functools.cache
def why_no_kernels(card_index: int, family: Family | None) -> str | None:
    """What keeps `auto` from running kernels on a GPU, if anything does."""
    import torch

    from flatout.runtime.device import device_facts
    from flatout.runtime.tuning import prefers_reference

    card = device_facts(torch.device("cuda", card_index))
    if not triton_installed():
        return "Triton is not installed"
    if not card.is_nvidia:
        return "the kernels are tested only on NVIDIA's cards"
    if card.capability < (7, 5):
        return "the kernels need compute capability 7.5"
    if family in _ON_TENSOR_CORES and card.capability < (8, 0):
        return "Triton uses tensor cores only from compute capability 8.0"
    if family and prefers_reference(card, family):
        return "`flatout tune` found that faster on this card"
    return None


@functools.cache
def triton_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


@functools.cache
def _beyond_kernels(dtype: torch.dtype) -> bool:
    return dtype.is_complex or (dtype.is_floating_point and dtype.itemsize == 8)


@functools.cache
def _environment_backend() -> Backend:
    return _checked("FLATOUT_BACKEND", os.environ.get("FLATOUT_BACKEND") or "auto")


def _checked(source: str, name: str) -> Backend:
    if name not in get_args(Backend):
        raise ValueError(f"{source} is {name!r}; it must be 'auto', 'triton' or 'reference'")
    return cast(Backend, name)
