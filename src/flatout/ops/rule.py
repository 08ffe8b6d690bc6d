"""When the `auto` backend hands a call to eager PyTorch, because no kernel would be faster.

A kernel launch costs the host a little more than an eager op, so a kernel pays only once eager
keeps the card busy for longer than that. `flatout bench ops` measures both sides of each rule.
Scans, `index` and `grid_sample` always run their kernels, as all ops do under the `triton` backend.
"""

from collections.abc import Sequence

from torch import Tensor
from torch._C import _is_any_autocast_enabled

from flatout.ops.layout import Dim, Layout
from flatout.runtime.checks import KERNEL_FLOATS

# No operand this long: eager is done before a launch returns, whatever the layout.
FEWEST_MAPPED = 2**22
FEWEST_REDUCED = {"sum": 2**23, "mean": 2**23, "max": 2**18, "min": 2**18}
FEWEST_SUMMED_AT_ONCE = 2**18
_LONGEST_SUMMED_AT_ONCE = 2048
_FEWEST_IN_A_TILE = 256


def sums_at_once(input: Tensor, dim: object) -> bool:
    """Whether a sum is one launch, with no detour through Python for autograd or autocast.

    It then costs the host what eager's does, and spares eager's scratch of up to twice the input.
    """
    return (
        type(dim) is int
        and input.is_cuda
        and not input.is_nested
        and input.size(dim) <= _LONGEST_SUMMED_AT_ONCE
        and input.dtype in KERNEL_FLOATS
        and not (input.requires_grad or _is_any_autocast_enabled())
    )


def eager_maps_well(
    name: str, dims: Sequence[Dim], layouts: Sequence[Layout], tile_elements: float
) -> bool:
    """Eager is at the limit on one dense run of one dtype, except for 16-bit sines and cosines.

    A kernel also loses if the dimensions are so short that its tiles are nearly empty.
    """
    is_dense = len(dims) == 1 and set(dims[0].strides[: len(layouts)]) == {1}
    is_uniform = len({layout.dtype for layout in layouts}) == 1
    is_costly = name in ("sin", "cos") and layouts[0].dtype.itemsize == 2
    return (is_dense and is_uniform and not is_costly) or tile_elements < _FEWEST_IN_A_TILE
