"""Buffers at fixed addresses, and the CUDA graphs that replay a stage's launches on them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack, Stage
from flatout.runtime import private
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import Scratch
from flatout.runtime.compiling import rehearsing
from flatout.runtime.device import is_capturing
from flatout.runtime.graphs import Replay, capture
from flatout.runtime.precision import without_autocast

SCRATCH_BYTES = 896 << 20


class _Workspace:
    """Scratch memory for all stacks on one stream, which never run at the same time."""

    def __init__(self, device: torch.device) -> None:
        self.slots: dict[int, Tensor] = {}
        # A pool dies with its last graph and cannot be used again, so this one holds it open.
        self._anchor = capture(functools.partial(private.spin_for_cycles, 1), device)
        self.pool = self._anchor.pool()


_workspaces = Scratch(_Workspace, capacity=0)  # Each lives while a stack holds it.


class MatrixStage(Stage):
    """A stage whose stacks fit a bounded scratch space, and whose work is replayed."""

    def scratch_bytes(self, param: Tensor, group: dict[str, Any]) -> int:
        """The most temporary memory that one parameter needs."""
        raise NotImplementedError

    def capacity(self, param: Tensor, group: dict[str, Any]) -> int:
        return max(SCRATCH_BYTES // max(self.scratch_bytes(param, group), 1), 1)

    def allocate(self, stack: Stack, index: int, dtype: torch.dtype) -> Tensor:
        return buffer(stack, index, dtype)


def matrix_shape(shape: Sequence[int], view: str | None) -> tuple[int, int]:
    """The shape of the matrices that a parameter holds, under a `matrix_view`."""
    return (shape[-2], shape[-1]) if view == "batch" else (shape[0], math.prod(shape[1:]))


def buffer(stack: Stack, slot: int, dtype: torch.dtype) -> Tensor:
    """Room for `stack`, at the address that this slot had in the last step."""
    workspace = _workspace(stack)
    if workspace is None:
        return torch.empty(stack.shape, dtype=dtype, device=stack.device)
    size = math.prod(stack.shape) * dtype.itemsize
    if slot not in workspace.slots or len(workspace.slots[slot]) < size:
        workspace.slots[slot] = torch.empty(size, dtype=torch.uint8, device=stack.device)
    return workspace.slots[slot][:size].view(dtype).view(stack.shape)


def replay(stack: Stack, function: Callable[..., object], *arguments: Any) -> None:
    """Call `function`; from a graph, once it has had the same arguments twice running.

    Tensors, also in tuples, count as the same if their addresses are. Each pattern of arguments
    that are `None` has a graph of its own.
    """
    device = stack.device

    def work() -> None:
        with without_autocast(device):
            function(*arguments)

    workspace = _workspace(stack)
    if workspace is None or rehearsing():
        work()
        return
    key = (workspace, _identity(arguments))
    variant = (function, *(argument is None for argument in arguments))
    last_key, last = stack.graphs.get(variant, (None, None))
    if key != last_key:
        last = Replay(work, device, pool=workspace.pool)
        stack.graphs[variant] = (key, last)
    last()


def _identity(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.data_ptr()
    return tuple(map(_identity, value)) if isinstance(value, tuple) else value


def _workspace(stack: Stack) -> _Workspace | None:
    device = stack.device
    if device.type != "cuda" or not stack.group.get("cuda_graphs") or is_capturing(device):
        return None
    if not use_kernel(stack.params[0], "matrix"):
        return None  # The reference's factorisations cannot be captured.
    stack.workspace = workspace = _workspaces(device)
    return workspace
