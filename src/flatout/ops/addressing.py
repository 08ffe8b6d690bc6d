"""How a kernel finds its elements in tensors of any layout. Importing this imports Triton."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from flatout.ops.layout import Dim, count, pace

# Elements in a 16-byte access at half precision.
VECTOR = tl.constexpr(8)


class Axis(NamedTuple):
    """One side of a tile: several dimensions counted through as one, the last the fastest.

    Triton widens accesses only where it knows that sizes and strides are multiples of the width,
    and by itself it notices only multiples of 16. The two units tell it of 2, 4 and 8 as well.

    A kernel must pass an axis on and never assign it, which would turn its constexprs into tensors.
    """

    length: Any
    sizes: Any
    strides: Any  # For each tensor, one for each dimension.
    size_unit: Any
    stride_unit: Any
    leads: Any  # For each tensor, whether it runs faster along this axis than across it.


def axis(dims: Sequence[Dim], tensors: int, across: Sequence[Dim] = ()) -> Axis:
    """`dims` as a kernel's argument. `across` is the other side of the tile."""
    dims = dims or [Dim(1, (0,) * tensors)]
    strides = [[dim.strides[tensor] for dim in dims] for tensor in range(tensors)]
    long_strides = (stride for each in strides for stride in each if stride > 1)
    leads = (
        not across or pace(dims[-1], tensor) < pace(across[-1], tensor) for tensor in range(tensors)
    )
    return Axis(
        length=count(dims),
        sizes=tuple(dim.size for dim in dims),
        strides=tuple(
            tuple(stride if stride > 1 else tl.constexpr(stride) for stride in each)
            for each in strides
        ),
        size_unit=tl.constexpr(
            math.gcd(VECTOR.value, dims[-1].size) if 1 in dims[-1].strides else 1
        ),
        stride_unit=tl.constexpr(math.gcd(VECTOR.value, *long_strides)),
        leads=tuple(map(tl.constexpr, leads)),
    )


@triton.jit
def widened(value: tl.tensor, WIDE: tl.constexpr) -> tl.tensor:
    """`value` in the type that offsets are computed in."""
    return value.to(tl.int64 if WIDE else tl.int32)


@triton.jit
def offsets(axis: Axis, positions: tl.tensor, TENSOR: tl.constexpr) -> tl.tensor:
    """Where `positions` along `axis` lie in one of its tensors."""
    LAST: tl.constexpr = len(axis.sizes) - 1
    total = positions
    for dim in tl.static_range(LAST, -1, -1):
        coordinate = positions
        if dim > 0:
            size = axis.sizes[dim]
            if dim == LAST:
                size = size // axis.size_unit * axis.size_unit
            coordinate = positions % size
            positions = positions // size
        if isinstance(axis.strides[TENSOR][dim], tl.tensor):
            term = coordinate * (axis.strides[TENSOR][dim] // axis.stride_unit * axis.stride_unit)
        else:
            term = coordinate * axis.strides[TENSOR][dim]
        total = term if dim == LAST else total + term
    return total


@triton.jit
def inside(axis: Axis, positions: tl.tensor) -> tl.tensor:
    return positions < axis.length // axis.size_unit * axis.size_unit
