"""The public `interpolate`."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import functional

from flatout.ops.differentiable import (
    TwoPasses,
    autocast_dtype,
    beats_eager,
    result_like_torch,
    suits_kernels,
)
from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import attempted, fall_back
from flatout.runtime.cache import cached
from flatout.runtime.dispatch import PLAIN_TYPES
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements

_LONGEST_SIDE = 2**16  # fp32 must tell places apart by much less than a pixel.


def interpolate(
    input: Tensor,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize images, as `torch.nn.functional.interpolate`.

    The gradient is summed in fp32 and in a fixed order, so it repeats bit for bit.

    Args:
        input: Floating-point images [N, C, H, W], in any layout. Other ranks go to torch.
        size: The new height and width.
        scale_factor: In place of `size`, what those are multiplied by, and then rounded down.
        mode: `"nearest"` or `"bilinear"`. The others go to torch.
        align_corners: For `"bilinear"`: whether the centres of the corner pixels stay in place.
        recompute_scale_factor: Whether to go by the rounded size, and not by `scale_factor`.
        antialias: With it, the call is torch's.
    """
    raise_pending_fault()
    result = None
    has_method = mode == "bilinear" or (mode == "nearest" and align_corners is None)
    if has_method and not antialias and not (recompute_scale_factor and size is not None):
        sizes, factors = (
            each if each is None or isinstance(each, list | tuple) else (each, each)
            for each in (size, scale_factor)
        )
        method = "corners" if align_corners else mode
        result = attempted(_resize, input, sizes, factors, method, bool(recompute_scale_factor))
    if result is not None:
        return result
    options = (mode, align_corners, recompute_scale_factor, antialias)
    return fall_back(functional.interpolate, input, size, scale_factor, *options)


def _resize(
    image: Tensor, sizes: Any, factors: Any, method: str = "nearest", recomputes: bool = False
) -> Tensor | None:
    if type(image) not in PLAIN_TYPES or image.ndim != 4 or (sizes is None) == (factors is None):
        return None
    given, kinds = (factors, (int, float)) if sizes is None else (sizes, (int,))
    if len(given) != 2 or not all(
        type(each) in kinds and 0 < each < _LONGEST_SIDE for each in given
    ):
        return None
    old = image.shape[2:]
    new = tuple(
        sizes or (math.floor(side * factor) for side, factor in zip(old, factors, strict=True))
    )
    growth = max(math.prod(new) / max(math.prod(old), 1), 1)
    if not (suits_kernels(image, growth=growth) and beats_eager(4 * growth, image)):
        return None
    factors = None if factors is None or recomputes else tuple(map(float, factors))
    plan = _plan(method, describe(image), new, factors, autocast_dtype(image.device))
    return plan(image) if plan else None


@cached
def _plan(
    method: str,
    description: Description,
    sizes: tuple[int, int],
    factors: tuple[float, float] | None,
    _autocast: object,
) -> TwoPasses | None:
    from flatout.ops.resizing.plan import ResizePlan

    image = Layout(*description)
    if min(sizes) < 1 or max(*sizes, *image.shape[2:]) >= _LONGEST_SIDE or sizes == image.shape[2:]:
        return None
    for old, new, factor in zip(image.shape[2:], sizes, factors or (), strict=False):
        if new in (old, 2 * old) and factor != new / old:  # torch's devices disagree on these.
            return None
    mode = "nearest" if method == "nearest" else "bilinear"
    in_torch = functools.partial(functional.interpolate, size=3, mode=mode)
    target = result_like_torch((*image.shape[:2], *sizes), in_torch, description)
    return target and ResizePlan(image, target, method, factors)


def _bilinear(image: Tensor, sizes: Any, align_corners: bool, factors: Any) -> Tensor | None:
    return _resize(image, sizes, factors, "corners" if align_corners else "bilinear")


COMPOSITES: Replacements = {
    "upsample_bilinear2d.vec": _bilinear,
    "upsample_nearest2d.vec": _resize,
}
