"""When the `auto` backend hands a call to eager PyTorch, because no kernel would be faster.

A kernel launch costs the host a little more than an eager op, so a kernel pays only once eager
keeps the card busy for longer than that. `flatout bench ops` measures both sides of each rule.
Scans, `index` and `grid_sample` always run their kernels, as all ops do under the `triton` backend.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from flatout.ops.layout import Dim, Layout
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.dispatch import is_dense

# No operand this long: eager is done before a launch returns, whatever the layout.
FEWEST_MAPPED = 2**22
FEWEST_REDUCED = 2**18
_FEWEST_SUMMED_IN_TWO_LAUNCHES = 2**23
_LONGEST_SUMMED_IN_ONE_LAUNCH = 2048
_FEWEST_IN_A_TILE = 256


def eager_sums_well(input: Tensor, dim: object, dtype: torch.dtype | None) -> bool:
    """Eager is at the limit on one dense run of floats, and quick on any middling sum.

    One launch is as quick, unless autograd or autocast adds a detour through Python, and it spares
    eager's scratch of up to twice the input.
    """
    if input.numel() < _FEWEST_SUMMED_IN_TWO_LAUNCHES:
        return not (
            type(dim) is int
            and input.is_cuda
            and not input.is_nested
            and input.size(dim) <= _LONGEST_SUMMED_IN_ONE_LAUNCH
            and input.dtype in KERNEL_FLOATS
            and not (input.requires_grad or _is_any_autocast_enabled())
        )
    return (
        (dim is None or input.ndim == 1)
        and dtype is None
        and is_dense(input)
        and input.is_contiguous()
        and input.is_floating_point()
    )


def eager_maps_well(
    name: str, dims: Sequence[Dim], layouts: Sequence[Layout], tile_elements: float
) -> bool:
    """Eager is at the limit on one dense run of one dtype, except for 16-bit sines and cosines.

    A kernel also loses if the dimensions are so short that its tiles are nearly empty.
    """
    is_one_run = len(dims) == 1 and set(dims[0].strides[: len(layouts)]) == {1}
    is_uniform = len({layout.dtype for layout in layouts}) == 1
    is_costly = name in ("sin", "cos") and layouts[0].dtype.itemsize == 2
    return (is_one_run and is_uniform and not is_costly) or tile_elements < _FEWEST_IN_A_TILE
