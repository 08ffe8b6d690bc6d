"""Whether a kernel may read and write a tensor's memory behind torch's back."""

from typing import Any

import torch

from flatout.runtime.private import is_intercepted

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


def is_dense(value: Any) -> bool:
    """Whether `value` is a strided tensor, and no subclass. `torch.compile` can trace this."""
    return type(value) in PLAIN_TYPES and value.layout is torch.strided and not value.is_nested


def is_ordinary(value: Any) -> bool:
    """Whether `value` is a tensor in plain memory, with nothing tracing or transforming its ops."""
    return is_dense(value) and not (value.is_neg() or is_intercepted(value))
