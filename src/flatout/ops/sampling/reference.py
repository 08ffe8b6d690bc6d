"""`grid_sample` in plain PyTorch: torch's own, in at least fp32, with coordinates made finite."""

import torch
from torch import Tensor

from flatout.runtime.precision import working_dtype

MODES = ("bilinear", "nearest", "bicubic")  # In the order in which ATen numbers them.
PADDINGS = ("zeros", "border", "reflection")
FAR = 2.0**20  # From here on a coordinate is too coarse to mean a place, and counts as infinite.
OUTSIDE = 8.0  # A coordinate with no tap inside the image.

Options = tuple[str, str, bool]  # mode, padding_mode and align_corners


def sample(image: Tensor, grid: Tensor, options: Options) -> Tensor:
    samples = torch.grid_sampler_2d(_widened(image), _finite(grid, options), *numbered(options))
    return samples if samples.dtype is image.dtype else samples.to(image.dtype)


def sample_backward(
    grad: Tensor, image: Tensor, grid: Tensor, options: Options
) -> tuple[Tensor, Tensor]:
    image_grad, grid_grad = torch.ops.aten.grid_sampler_2d_backward(
        _widened(grad), _widened(image), _finite(grid, options), *numbered(options), [True, True]
    )
    grid_grad = torch.where(_widened(grid).abs() < FAR, grid_grad, 0)
    return image_grad.to(image.dtype).contiguous(), grid_grad.to(grid.dtype).contiguous()


def _widened(tensor: Tensor) -> Tensor:
    dtype = working_dtype(tensor.dtype)
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


def _finite(grid: Tensor, options: Options) -> Tensor:
    grid = _widened(grid)
    if grid.is_cpu:  # Where looking needs no sync, one read spares five passes.
        least, most = grid.detach().aminmax()
        if least.item() > -FAR and most.item() < FAR:
            return grid
    stand_in = -1.0 if options[1] == "reflection" else torch.where(grid > 0, OUTSIDE, -OUTSIDE)
    return torch.where(grid.abs() < FAR, grid, stand_in)


def numbered(options: Options) -> tuple[int, int, bool]:
    return MODES.index(options[0]), PADDINGS.index(options[1]), options[2]
