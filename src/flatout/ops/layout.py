"""Shapes and strides on the host: ordering and merging dimensions, and allocating results."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.runtime.device import DeviceFacts
from flatout.runtime.dispatch import recording
from flatout.runtime.private import empty_strided_on_current_card

Shape = tuple[int, ...]


class Layout(NamedTuple):
    """All that a plan knows of a tensor. Plans are cached on plain tuples of these fields."""

    shape: Shape
    strides: Shape
    dtype: torch.dtype
    device: torch.device

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def strides_within(self, shape: Shape) -> Shape:
        """The strides of this tensor once it is broadcast to `shape`."""
        added = len(shape) - len(self.shape)
        kept = zip(self.shape, shape[added:], self.strides, strict=True)
        return (0,) * added + tuple(stride if own == size else 0 for own, size, stride in kept)

    def allocator(self) -> Callable[[], Tensor]:
        shape, strides, dtype, device = self
        allocate = functools.partial(
            torch.empty_strided, shape, strides, dtype=dtype, device=device
        )
        if device.type != "cuda" or torch.cuda.device_count() > 1:
            return allocate
        # Inductor's allocator takes half the time, but knows one device, and no recorder sees it.
        return lambda: (
            allocate() if recording() else empty_strided_on_current_card(shape, strides, dtype)
        )


Description = tuple[Shape, Shape, torch.dtype, torch.device]


def describe(tensor: Tensor) -> Description:
    """The fields of a `Layout`, which would cost a microsecond more to build."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def dense(
    shape: Sequence[int],
    dtype: torch.dtype,
    device: torch.device,
    order: Sequence[int] | None = None,
) -> Layout:
    """A layout without gaps. `order` lists its dimensions from the slowest to the fastest."""
    strides, stride = [0] * len(shape), 1
    for dim in reversed(range(len(shape)) if order is None else order):
        strides[dim] = stride
        stride *= max(shape[dim], 1)
    return Layout(tuple(shape), tuple(strides), dtype, device)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    # torch.broadcast_shapes imports SymPy, which takes a second.
    stand_ins = (torch.empty((), device="cpu").expand(shape) for shape in shapes)
    return tuple(torch.broadcast_tensors(*stand_ins)[0].shape)


def memory_order(shape: Shape, operands: Sequence[Shape]) -> list[int]:
    """The order, slowest first, that torch gives to the result of operands with these strides.

    The first operand that is not broadcast along either of two dimensions ranks them. A pair that
    none ranks keeps its place, so this is no total order, and `sorted` would get it wrong.
    """

    def is_slower(dim: int, other: int) -> bool | None:
        for strides in operands:
            if strides[dim] and strides[other]:
                if strides[dim] != strides[other]:
                    return strides[dim] > strides[other]
                if shape[dim] > shape[other]:
                    return True
        return None

    order = list(reversed(range(len(shape))))
    for newcomer in range(1, len(order)):
        place = newcomer
        for earlier in reversed(range(newcomer)):
            verdict = is_slower(order[earlier], order[place])
            if verdict:
                order[earlier], order[place] = order[place], order[earlier]
                place = earlier
            elif verdict is not None:
                break
    return order[::-1]


class Dim(NamedTuple):
    """A dimension that several tensors share, with the stride of each."""

    size: int
    strides: Shape


def dims_of(shape: Shape, *strides: Shape) -> list[Dim]:
    return [Dim(size, tuple(each[dim] for each in strides)) for dim, size in enumerate(shape)]


def merged(dims: Iterable[Dim]) -> list[Dim]:
    """The same walk through memory in the fewest dimensions, which may be none."""
    result: list[Dim] = []
    for dim in dims:
        if dim.size == 1:
            continue
        if result and result[-1].strides == tuple(stride * dim.size for stride in dim.strides):
            result[-1] = Dim(result[-1].size * dim.size, dim.strides)
        else:
            result.append(dim)
    return result


def count(dims: Iterable[Dim]) -> int:
    return math.prod(dim.size for dim in dims)


def stride_key(dim: Dim, tensor: int = 0) -> float:
    """How far a step along `dim` moves in a tensor, to sort by. Standing still ranks slowest."""
    return dim.strides[tensor] or math.inf


def needs_wide_offsets(dims: Sequence[Dim]) -> bool:
    """Whether a position or an offset may pass 32 bits, in a tile that overhangs the end too."""
    reaches = zip(*([dim.size * stride for stride in dim.strides] for dim in dims), strict=True)
    return max([count(dims), *map(sum, reaches)]) >= 2**31 - 2**24


def stages_that_fit(stages: int, tile_bytes: int, card: DeviceFacts) -> int:
    """Each stage but the last holds a tile in shared memory, where folding may need another."""
    return max(1, min(stages, card.shared_memory_bytes // tile_bytes))
