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
from flatout.ops.resizing.kernels import Side
from flatout.ops.tiles import axis
from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

_CHANNELS_LAST = (0, 2, 3, 1)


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
        launch, layout = self._gradient(describe(grad))
        target = layout.allocator()()
        launch.run((grad, target))
        return [target]

    def backward_in_torch(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        sizes, factors = (grad.shape[2:], self._image.shape), self._factors or (None, None)
        if self._method == "nearest":
            result = torch.ops.aten.upsample_nearest2d_backward(grad, *sizes, *factors)
        else:
            corners = self._method == "corners"
            result = torch.ops.aten.upsample_bilinear2d_backward(grad, *sizes, corners, *factors)
        return [result.to(self._image.dtype)]

    @cached
    def _gradient(self, description: Description) -> tuple[Launch, Layout]:
        grad = Layout(*description)
        order = _CHANNELS_LAST if _has_channels_last(grad) else None
        target = dense(self._image.shape, self._image.dtype, grad.device, order)
        return self._launch_of(kernels.resize_backward_kernel, grad, target), target

    def _launch_of(self, kernel: object, read: Layout, written: Layout) -> Launch:
        planes = merged(dims_of(read.shape[:2], read.strides, written.strides))
        pixels = written.shape[2] * written.shape[3]
        if _has_channels_last(written):
            tile_planes = min(next_power_of_2(written.shape[1]), 256)
            tile_pixels, fastest = 2048 // tile_planes, kernels.PLANE
        else:  # Planes share the work of finding the neighbours.
            tile_pixels, fastest = min(next_power_of_2(pixels), 256), kernels.PIXEL
            tile_planes = min(2048 // tile_pixels, next_power_of_2(count(planes)))

        def side(dim: int) -> Side:
            scale = self._scales[dim - 2]
            along_read, along_written = (
                axis([Dim(each.shape[dim], (each.strides[dim],))], 1) for each in (read, written)
            )
            reach = (1 if self._method == "nearest" else 2) / scale if scale else math.inf
            spare = 2 if self._method == "nearest" else 1
            taps = math.ceil(min(reach + spare, read.shape[dim]))
            return Side(along_read, along_written, scale, taps, tl.constexpr(self._method))

        pixel_blocks = ceil_div(pixels, tile_pixels)
        return Launch(
            kernel,
            (ceil_div(count(planes), tile_planes) * pixel_blocks,),
            planes=axis(planes, 2),
            rows=side(2),
            columns=side(3),
            PLANES=tile_planes,
            PIXELS=tile_pixels,
            FASTEST=fastest.value,
            WIDE=any(needs_wide_offsets(dims_of(x.shape, x.strides)) for x in (read, written)),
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
