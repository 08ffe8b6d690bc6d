"""The public `grid_sample`, with its autograd and `torch.compile` support."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    backend_to_save,
    fall_back,
    is_traceable,
    recall,
    remember,
    saved_backend,
)
from flatout.ops.sampling import reference
from flatout.ops.sampling.reference import MODES, PADDINGS, Options
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import FLOATS, check_choice
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements
from flatout.runtime.private import apply_without_functorch, is_autocasting

if TYPE_CHECKING:
    from flatout.ops.sampling.plan import SampleBackwardPlan, SamplePlan

_MOST_FOR_EAGER = 2**19


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample images at the points of a grid, as `torch.nn.functional.grid_sample`.

    Coordinates and weights are computed in fp32, whatever the dtype. A coordinate that is NaN
    counts as −∞, and one past ±2²⁰ as infinite. Such a point gives 0 with `"zeros"` padding, the
    edge on its side with `"border"` and the first edge with `"reflection"`, and the coordinate gets
    no gradient.

    The gradient of `input` is summed with atomics, so in torch's deterministic mode that backward
    pass raises, as torch's does.

    Args:
        input: Floating-point images [N, C, H, W], in any layout. 5-D volumes go to torch.
        grid: Points [N, H', W', 2] of the same dtype. Each is (x, y), from −1 at the left or top of
            the image to 1 at its right or bottom.
        mode: `"bilinear"`, `"nearest"` or `"bicubic"`.
        padding_mode: What lies outside the image: `"zeros"`, `"border"` or `"reflection"`.
        align_corners: Whether ±1 are the centres of the outer pixels, and not their outer edges.
            None means False, without torch's warning.

    Returns:
        Contiguous samples [N, C, H', W'], in the dtype of `input`.
    """
    raise_pending_fault()
    options = (mode, padding_mode, bool(align_corners))
    if grid is not None and not is_dynamo_compiling():
        result = recall(options, input, grid)
        if result is not None:
            return result

    check_choice("mode", mode, MODES)
    check_choice("padding_mode", padding_mode, PADDINGS)
    if is_compiling():
        if is_traceable(input) and is_traceable(grid):
            input, grid = _autocast(input, grid)
            if _is_covered(describe(input), describe(grid)):
                return _Sample.apply(input, grid, *options)
    elif is_ordinary(input) and is_ordinary(grid):
        if is_autocasting():
            input, grid = _autocast(input, grid)
        plan = use_kernel(input, "grid_sample") and _plan(describe(input), describe(grid), options)
        if not plan:
            if _is_covered(describe(input), describe(grid)):
                return reference.sample(input, grid, options)
        elif (input.requires_grad or grid.requires_grad) and torch.is_grad_enabled():
            return remember(options, _differentiable(input, grid, options), input, grid)
        else:
            return remember(options, plan, input, grid)
    return fall_back(torch.nn.functional.grid_sample, input, grid, *options)


def _differentiable(image: Tensor, grid: Tensor, options: Options) -> Callable[..., Tensor]:
    """A backward pass in Python costs more than small images do, so torch gets those that it can.

    On CUDA and with zeros around the image, it treats wild coordinates as the kernels do.
    """
    samples = image.shape[1] * grid.numel() // 2
    suits_eager = (
        max(image.numel(), samples) <= _MOST_FOR_EAGER
        and (image.dtype, options[1], current_backend()) == (torch.float32, "zeros", "auto")
        and options[0] != "bicubic"
    )
    numbers = reference.numbered(options)

    def sample(image: Tensor, grid: Tensor) -> Tensor:
        # In deterministic mode torch refuses even the grid's gradient.
        if suits_eager and not torch.are_deterministic_algorithms_enabled():
            return torch.grid_sampler_2d(image, grid, *numbers)
        return _apply_sample(image, grid, *options)

    return sample


def _autocast(image: Tensor, grid: Tensor) -> tuple[Tensor, Tensor]:
    """The operands as torch's autocast passes them on."""
    kind = image.device.type
    if kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind):
        dtypes = {image.dtype, grid.dtype}
        if dtypes < set(FLOATS) - {torch.float64} and (kind == "cpu" or len(dtypes) > 1):
            return image.float(), grid.float()
    return image, grid


def _is_covered(image: Description, grid: Description) -> bool:
    """Whether this is a valid 2-D call with something in it."""
    (image_shape, _, dtype, device), (grid_shape, _, grid_dtype, grid_device) = image, grid
    return (
        len(image_shape) == len(grid_shape) == 4
        and (grid_shape[0], grid_shape[3]) == (image_shape[0], 2)
        and (grid_dtype, grid_device) == (dtype, device)
        and dtype in FLOATS
        and all(size > 0 for size in (*image_shape, *grid_shape))
    )


@cached
def _plan(image: Description, grid: Description, options: Options) -> "SamplePlan | None":
    if not _is_covered(image, grid):
        return None

    from flatout.ops.sampling.plan import SamplePlan

    return SamplePlan(Layout(*image), Layout(*grid), options)


@cached
def _backward_plan(
    options: Options, for_image: bool, for_grid: bool, *descriptions: Description
) -> "SampleBackwardPlan":
    from flatout.ops.sampling.plan import SampleBackwardPlan

    grad, image, grid = (Layout(*each) for each in descriptions)
    return SampleBackwardPlan(grad, image, grid, options, for_image, for_grid)


def _try_sample(image: Tensor, grid: Tensor, options: Options) -> Tensor | None:
    plan = (
        _plan(describe(image), describe(grid), options)
        if use_kernel(image, "grid_sample")
        else None
    )
    return plan(image, grid) if plan else None


def _try_backward(
    grad: Tensor, image: Tensor, grid: Tensor, options: Options, for_image: bool, for_grid: bool
) -> tuple[Tensor | None, Tensor | None] | None:
    # The image's gradient is summed by atomics, which torch's deterministic mode rules out.
    is_barred = for_image and torch.are_deterministic_algorithms_enabled()
    if is_barred or not (is_ordinary(grad) and use_kernel(image, "grid_sample")):
        return None
    plan = _backward_plan(options, for_image, for_grid, *map(describe, (grad, image, grid)))
    return plan(grad, image, grid)


def _forward(image: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool) -> Tensor:
    raise_pending_fault()
    options = (mode, padding, align_corners)
    samples = _try_sample(image, grid, options)
    return reference.sample(image, grid, options).contiguous() if samples is None else samples


def _backward(
    grad: Tensor,
    image: Tensor,
    grid: Tensor,
    mode: str,
    padding: str,
    align_corners: bool,
    for_image: bool,
    for_grid: bool,
) -> list[Tensor]:
    """The gradients that are asked for."""
    options, wanted = (mode, padding, align_corners), (for_image, for_grid)
    grads = None if torch.is_grad_enabled() else _try_backward(grad, image, grid, options, *wanted)
    grads = grads or reference.sample_backward(grad, image, grid, options)
    return [each for each, keep in zip(grads, wanted, strict=True) if keep and each is not None]


_forward_op = torch.library.custom_op("flatout::grid_sample", _forward, mutates_args=())
_backward_op = torch.library.custom_op("flatout::grid_sample_backward", _backward, mutates_args=())


@_forward_op.register_fake
def _(image: Tensor, grid: Tensor, *options: Any) -> Tensor:
    return image.new_empty((*image.shape[:2], *grid.shape[1:3]))


@_backward_op.register_fake
def _(grad: Tensor, image: Tensor, grid: Tensor, *options: Any) -> list[Tensor]:
    wanted = zip((image, grid), options[-2:], strict=True)
    return [each.new_empty(each.shape) for each, keep in wanted if keep]


class _Sample(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, image: Tensor, grid: Tensor, mode: str, padding: str, align_corners: bool
    ) -> Tensor:
        ctx.options, ctx.backend = (mode, padding, align_corners), backend_to_save()
        ctx.save_for_backward(image, grid)
        return (_forward_op if is_compiling() else _forward)(image, grid, *ctx.options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        for_image, for_grid = ctx.needs_input_grad[:2]
        backward: Any = _backward_op if is_compiling() else _backward
        with saved_backend(ctx.backend):
            grads = backward(grad, *ctx.saved_tensors, *ctx.options, for_image, for_grid)
        return grads[0] if for_image else None, grads[-1] if for_grid else None, None, None, None


_apply_sample = apply_without_functorch(_Sample)


def _named(mode: int, padding: int, align_corners: bool) -> Options:
    return MODES[mode], PADDINGS[padding], align_corners


def _replace_forward(image: Tensor, grid: Tensor, *options: Any) -> Tensor | None:
    return _try_sample(image, grid, _named(*options))


def _replace_cudnn(image: Tensor, grid: Tensor) -> Tensor | None:
    return _try_sample(image, grid, _CUDNN_OPTIONS)


def _replace_backward(grad: Tensor, image: Tensor, grid: Tensor, *options: Any) -> Any:
    if not _is_covered(describe(image), describe(grid)):
        return None
    *numbered, (for_image, _) = options  # ATen gives the grid's gradient even if it is not wanted.
    return _try_backward(grad, image, grid, _named(*numbered), for_image, True)


def _replace_cudnn_backward(image: Tensor, grid: Tensor, grad: Tensor) -> Any:
    return _replace_backward(grad, image, grid, 0, 0, True, (True, True))


_CUDNN_OPTIONS = ("bilinear", "zeros", True)  # torch sends this one combination to cuDNN.

REPLACEMENTS: Replacements = {
    "grid_sampler_2d": _replace_forward,
    "grid_sampler_2d_backward": _replace_backward,
    "cudnn_grid_sampler": _replace_cudnn,
    "cudnn_grid_sampler_backward": _replace_cudnn_backward,
}
