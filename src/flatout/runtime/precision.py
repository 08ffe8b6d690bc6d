"""The precision in which arithmetic is done, whatever is stored and whatever autocast says."""

import contextlib
from typing import Any

import torch

_WITHOUT_FLOAT64 = {"mps"}


def working_dtype(stored: torch.dtype) -> torch.dtype:
    """The real dtype to compute in: float32, unless what is stored is wider."""
    return torch.float64 if stored in (torch.float64, torch.complex128) else torch.float32


def wide_dtype(device: torch.device) -> torch.dtype:
    """The widest real dtype that `device` has."""
    return torch.float32 if device.type in _WITHOUT_FLOAT64 else torch.float64


def without_autocast(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    if torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return contextlib.nullcontext()
