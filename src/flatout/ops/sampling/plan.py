"""Launch settings for `grid_sample` and its gradients, worked out once for each set of layouts."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from flatout.ops.layout import (
    Dim,
    Layout,
    dense,
    dims_of,
    merged,
    needs_wide_offsets,
)
from flatout.ops.sampling import kernels
from flatout.ops.sampling.geometry import IMAGE, PACKED, Geometry, Method
from flatout.ops.sampling.reference import Options
from flatout.ops.tiles import axis
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch
from flatout.runtime.tuning import Setting

_CHANNELS_LAST = (0, 2, 3, 1)
_READ_COSTS = {"nearest": 2, "bilinear": 4, "bicubic": 12}
_CACHED_PLANE_BYTES = 128 << 10
POINTS = Setting("grid_sample.points", [64, 32, 128])


class Tiling(NamedTuple):
    repacks: bool
    points: int
    channels: int
    parts: int = 1
    by_plane: bool = False
    pairs: bool = False


def pays_to_repack(image: Layout, points: int, mode: str, fewest_reads: float = 6e6) -> bool:
    """By default, a second launch pays once scattered reads would take about 20 µs."""
    batch, channels = image.shape[:2]
    reads = batch * channels * points * _READ_COSTS[mode]
    return channels > 2 and image.strides[1] > 1 and reads > max(fewest_reads, image.numel)


def choose_tiling(image: Layout, points: int, mode: str) -> Tiling:
    _, channels, height, width = image.shape
    few = kernels.FEW_CHANNELS.value
    if channels > few:
        repacks = pays_to_repack(image, points, mode)
    else:  # The copy gains less, so even a smooth grid must outlast the host's two launches.
        repacks = mode != "nearest" and pays_to_repack(image, points, mode, fewest_reads=2.4e7)
    is_planar = image.strides[1] > 1 or channels == 1
    if not is_planar or (repacks and channels > few):
        tile_points = POINTS.on(image.device) // (2 if mode == "bicubic" else 1)
        return Tiling(repacks, tile_points, min(next_power_of_2(channels), 16))
    is_cached = not repacks and height * width * image.dtype.itemsize <= _CACHED_PLANE_BYTES
    if is_cached and points >= 512 and mode != "bicubic":
        return Tiling(False, 512, 1)  # Keeping to one plane lets the L1 cache hold it.
    # With one channel, asking whether the grid is smooth costs more than pairs can save.
    pairs = mode == "bilinear" and channels > 1 and not (repacks or is_cached)
    return Tiling(repacks, 128, min(next_power_of_2(channels), few), 2, by_plane=True, pairs=pairs)


class _Operands:
    """The sizes and axes of an image, a grid and its samples, for both plans."""

    def __init__(self, image: Layout, grid: Layout, samples: Layout, options: Options) -> None:
        self.packed = dense(image.shape, image.dtype, image.device, _CHANNELS_LAST)
        self.batch, self.channels, height, width = image.shape
        self.pixels, self.points = height * width, grid.shape[1] * grid.shape[2]
        # Seven dimensions: batch, channel, the image's two, the grid's two, and x or y.
        dims = dims_of(
            (*image.shape, *grid.shape[1:]),
            (*image.strides, 0, 0, 0),
            (*self.packed.strides, 0, 0, 0),
            (grid.strides[0], 0, 0, 0, *grid.strides[1:]),
            (*samples.strides[:2], 0, 0, *samples.strides[2:], 0),
        )
        sides: list[list[Dim]] = [*([dim] for dim in dims[:4]), merged(dims[4:6]), dims[6:]]
        self.geometry = Geometry(*(axis(side, 4) for side in sides))
        self.method = Method(*map(tl.constexpr, options))
        self.wide = any(
            needs_wide_offsets(dims_of(each.shape, each.strides)) for each in (image, grid, samples)
        )
        self._pixel_axis = axis(merged(dims[2:4]), 2)

    def repack(self, source: tl.constexpr, target: tl.constexpr) -> Launch:
        tile_channels = min(next_power_of_2(self.channels), 32)
        tile_pixels = 4096 // tile_channels
        pixel_blocks = ceil_div(self.pixels, tile_pixels)
        channel_blocks = ceil_div(self.channels, tile_channels)
        return Launch(
            kernels.repack_kernel,
            (self.batch * pixel_blocks * channel_blocks,),
            geometry=self.geometry,
            pixels=self._pixel_axis,
            pixel_blocks=pixel_blocks,
            channel_blocks=channel_blocks,
            SOURCE=source.value,
            TARGET=target.value,
            PIXELS=tile_pixels,
            CHANNELS=tile_channels,
            WIDE=self.wide,
        )


class SamplePlan:
    def __init__(self, image: Layout, grid: Layout, options: Options) -> None:
        samples = dense((*image.shape[:2], *grid.shape[1:3]), image.dtype, image.device)
        operands = _Operands(image, grid, samples, options)
        tiling = choose_tiling(image, operands.points, options[0])
        point_blocks = ceil_div(operands.points, tiling.points)
        channel_blocks = ceil_div(operands.channels, tiling.channels)
        self._repacks = tiling.repacks
        self._allocate, self._allocate_packed = samples.allocator(), operands.packed.allocator()
        self._repack = operands.repack(IMAGE, PACKED)
        self._sample = Launch(
            kernels.sample_kernel,
            (operands.batch * point_blocks * channel_blocks,),
            geometry=operands.geometry,
            method=operands.method,
            point_blocks=point_blocks,
            channel_blocks=channel_blocks,
            POINTS=tiling.points,
            CHANNELS=tiling.channels,
            PARTS=tiling.parts,
            BY_PLANE=tiling.by_plane,
            PAIRS=tiling.pairs,
            WIDE=operands.wide,
        )

    def __call__(self, image: Tensor, grid: Tensor) -> Tensor:
        packed = None
        if self._repacks:
            packed = self._allocate_packed()
            self._repack.run((image, packed, grid))
        samples = self._allocate()
        self._sample.run((image, grid, samples, packed))
        return samples


class SampleBackwardPlan:
    def __init__(
        self,
        grad: Layout,
        image: Layout,
        grid: Layout,
        options: Options,
        for_image: bool,
        for_grid: bool,
    ) -> None:
        self._wanted = for_image, for_grid
        operands = _Operands(image, grid, grad, options)
        self._repacks = pays_to_repack(image, operands.points, options[0])
        self._repack = operands.repack(IMAGE, PACKED)
        result = dense(image.shape, image.dtype, image.device)
        self._unpack = _Operands(result, grid, grad, options).repack(PACKED, IMAGE)
        self._allocate = result.allocator()
        self._allocate_sums = operands.packed._replace(dtype=torch.float32).allocator()
        tile_channels = min(next_power_of_2(operands.channels), 16)
        # As in `sample_kernel`, fewer points than threads let each work out its own taps.
        tile_points = min(512 // tile_channels, 128 if tile_channels == 1 else 64)
        point_blocks = ceil_div(operands.points, tile_points)
        self._scatter = Launch(
            kernels.sample_backward_kernel,
            (operands.batch * point_blocks,),
            geometry=operands.geometry,
            method=operands.method,
            point_blocks=point_blocks,
            POINTS=tile_points,
            CHANNELS=tile_channels,
            READ_AS=(PACKED if self._repacks else IMAGE).value,
            WIDE=operands.wide,
        )

    def __call__(
        self, grad: Tensor, image: Tensor, grid: Tensor
    ) -> tuple[Tensor | None, Tensor | None]:
        for_image, for_grid = self._wanted
        image_grad = self._allocate() if for_image else None
        sums = self._allocate_sums().zero_() if for_image else None
        grid_grad = grid.new_empty(grid.shape) if for_grid else None
        if for_grid and self._repacks:
            # The image's gradient is written last, so until then its memory can hold the copy.
            packed = self._allocate() if image_grad is None else image_grad
            self._repack.run((image, packed, None))
            image = packed
        self._scatter.run((grid, image, grad, sums, grid_grad))
        if for_image:
            self._unpack.run((sums, image_grad, None))
        return image_grad, grid_grad
