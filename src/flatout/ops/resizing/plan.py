"""Launches for `interpolate` and its gradient, worked out once for each layout."""

import math
from collections.abc import Sequence

import numpy
import torch
import triton.language as tl
from torch import Tensor

from flatout.ops.differentiable import Tensors, TwoPasses
from flatout.ops.layout import (
    Description,
    Dim,
    Layout,
    count,
    dense,
    describe,
    dims_of,
    merged,
    needs_wide_offsets,
)
from flatout.ops.resizing import kernels
from flatout.ops.resizing.kernels import Side, Tile
from flatout.ops.tiles import axis
from flatout.runtime.cache import cached
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

_CHANNELS_LAST = (0, 2, 3, 1)
_TILE = 2048
_LONGEST_BAND = 32
_PROGRAMS_PER_MULTIPROCESSOR = 64
# From these enlargements on, the gradient is summed down and then across, through fp32 memory.
_SEPARATE_PLANES, _SEPARATE_CHANNELS_LAST = 1.5, 3


class ResizePlan(TwoPasses):
    """`method` is "nearest", "bilinear", or "corners": bilinear with the corners aligned.

    `factors` are the scale factors that torch would go by, if it would.
    """

    def __init__(
        self, image: Layout, target: Layout, method: str, factors: Sequence[float] | None
    ) -> None:
        self._image, self._method, self._factors = image, method, factors
        sizes = zip(image.shape[2:], target.shape[2:], factors or (None, None), strict=True)
        self._scales = [_scale(method, *each) for each in sizes]
        self._allocate = target.allocator()
        self._launch = self._launch_of(kernels.resize_kernel, image, target)

    def forward(self, image: Tensor) -> tuple[Tensor, Tensors]:
        target = self._allocate()
        self._launch.run((image, target))
        return target, []

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        for launch, layout in self._gradient(describe(grad)):
            target = layout.allocator()()
            launch.run((grad, target))
            grad = target
        return [grad]

    def backward_in_torch(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        sizes, factors = (grad.shape[2:], self._image.shape), self._factors or (None, None)
        if self._method == "nearest":
            result = torch.ops.aten.upsample_nearest2d_backward(grad, *sizes, *factors)
        else:
            corners = self._method == "corners"
            result = torch.ops.aten.upsample_bilinear2d_backward(grad, *sizes, corners, *factors)
        return [result.to(self._image.dtype)]

    @cached
    def _gradient(self, description: Description) -> list[tuple[Launch, Layout]]:
        """The passes, each with its result."""
        grad, kernel = Layout(*description), kernels.resize_backward_kernel
        order = _CHANNELS_LAST if _has_channels_last(grad) else None
        target = dense(self._image.shape, self._image.dtype, grad.device, order)
        enough = _SEPARATE_CHANNELS_LAST if order else _SEPARATE_PLANES
        if self._method == "nearest" or grad.shape[2] < enough * target.shape[2]:
            return [(self._launch_of(kernel, grad, target), target)]
        between = dense((*target.shape[:3], grad.shape[3]), torch.float32, grad.device, order)
        return [
            (self._launch_of(kernel, grad, between, same=3), between),
            (self._launch_of(kernel, between, target, same=2), target),
        ]

    def _launch_of(
        self, kernel: object, read: Layout, written: Layout, same: int | None = None
    ) -> Launch:
        """`same` is a dimension to leave alone."""
        planes = merged(dims_of(read.shape[:2], read.strides, written.strides))
        _, channels, height, width = written.shape
        is_planar, is_forward = not _has_channels_last(written), kernel is kernels.resize_kernel
        if is_planar:  # Planes share the work of finding the neighbours.
            tile_columns = min(next_power_of_2(width), 256)
            tile_planes = min(_TILE // tile_columns, next_power_of_2(count(planes)))
        else:
            tile_planes = min(next_power_of_2(channels), 256)
            tile_columns = min(_TILE // tile_planes, next_power_of_2(width))
        tile = Tile(
            tile_planes,
            tile_columns,
            kernels.COLUMN.value if is_planar else kernels.PLANE.value,
            narrow=is_planar and same != 3 and not is_forward,
            wide=any(needs_wide_offsets(dims_of(x.shape, x.strides)) for x in (read, written)),
        )

        def side(dim: int) -> Side:
            scale, method = self._scales[dim - 2], "same" if dim == same else self._method
            along_read, along_written = (
                axis([Dim(each.shape[dim], (each.strides[dim],))], 1) for each in (read, written)
            )
            reach = (1 if method == "nearest" else 2) / scale if scale else math.inf
            taps = math.ceil(min(reach + (2 if method == "nearest" else 1), read.shape[dim]))
            return Side(along_read, along_written, scale, taps, tl.constexpr(method))

        strips = ceil_div(count(planes), tile_planes) * ceil_div(width, tile_columns)
        wanted = _PROGRAMS_PER_MULTIPROCESSOR * device_facts(read.device).multiprocessors
        band = min(next_power_of_2(ceil_div(strips * height, wanted)), _LONGEST_BAND)
        return Launch(
            kernel,
            (strips * ceil_div(height, band),),
            band=band,
            planes=axis(planes, 2),
            rows=side(2),
            columns=side(3),
            tile=Tile(*map(tl.constexpr, tile)),
            num_warps=min(max(tile_planes * tile_columns // 128, 1), 4),
        )


def _has_channels_last(image: Layout) -> bool:
    return image.shape[1] > 1 and 0 < image.strides[1] < image.strides[3]


def _scale(method: str, size: int, new_size: int, factor: float | None) -> float:
    """Rounded as torch rounds it, since that decides which pixel is the nearest."""
    if method == "corners":
        size, new_size, factor = (size - 1 if new_size > 1 else 0), max(new_size - 1, 1), None
    return float(
        numpy.float32(1 / factor) if factor else numpy.float32(size) / numpy.float32(new_size)
    )
