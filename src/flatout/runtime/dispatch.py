"""Whether a kernel may read and write a tensor's memory behind torch's back."""

from contextvars import ContextVar
from typing import Any

import torch

from flatout.runtime.private import DispatchMode, is_intercepted

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
RECORDER: ContextVar[Any] = ContextVar("flatout_recorder", default=None)  # A `tapes.Recorder`.
recording = RECORDER.get


class EagerMode(DispatchMode):
    """A dispatch mode that is never entered while compiling."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first call would spend seconds importing it.


def is_dense(value: Any) -> bool:
    """Whether `value` is a strided tensor, and no subclass. `torch.compile` can trace this."""
    return type(value) in PLAIN_TYPES and value.layout is torch.strided and not value.is_nested


def is_ordinary(value: Any) -> bool:
    """Whether `value` is a tensor in plain memory, with nothing tracing or transforming its ops."""
    own_modes = 0 if recording() is None else 1
    return is_dense(value) and not (value.is_neg() or is_intercepted(value, own_modes))
