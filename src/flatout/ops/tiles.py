"""What the families' kernels are built from. Importing this imports Triton.

A program works on one tile at a time. `Axis` and `offsets` find a tile's elements in tensors of any
layout, `to_arithmetic` and `ranks` give them a type to compute in, and the scans and `fold` combine
them with an associative operator.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from flatout.ops.layout import Dim, count, stride_key
from flatout.runtime.kernel_helpers import INTERPRETING, narrow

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


def axis(
    dims: Sequence[Dim], tensors: int, across: Sequence[Dim] = (), *, hints: bool = True
) -> Axis:
    """`dims` as a kernel's argument. `across` is the other side of the tile.

    Without `hints` accesses may be narrower, and fewer sizes need a kernel of their own.
    """
    widest = VECTOR.value if hints else 1
    dims = dims or [Dim(1, (0,) * tensors)]
    strides = [[dim.strides[tensor] for dim in dims] for tensor in range(tensors)]
    long_strides = (stride for each in strides for stride in each if stride > 1)
    leads = (
        not across or stride_key(dims[-1], tensor) < stride_key(across[-1], tensor)
        for tensor in range(tensors)
    )
    return Axis(
        length=count(dims),
        sizes=tuple(dim.size for dim in dims),
        strides=tuple(
            tuple(stride if stride > 1 else tl.constexpr(stride) for stride in each)
            for each in strides
        ),
        size_unit=tl.constexpr(math.gcd(widest, dims[-1].size) if 1 in dims[-1].strides else 1),
        stride_unit=tl.constexpr(math.gcd(widest, *long_strides)),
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


# Converting and comparing elements.


def triton_dtype(dtype: torch.dtype) -> tl.dtype:
    return tl.int1 if dtype == torch.bool else getattr(tl, str(dtype).removeprefix("torch."))


@triton.jit
def to_arithmetic(values: tl.tensor) -> tl.tensor:
    """`values` in a type to compute in: fp32, int32 or int64."""
    if values.dtype.is_floating():
        result = values.to(tl.float32)
    elif values.dtype == tl.int64:
        result = values
    else:
        result = values.to(tl.int32)
    return result


@triton.jit
def rounded_to(values: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """What `values` become in a tensor of `dtype`, in the type to compute in."""
    return to_arithmetic(narrow(to_arithmetic(values), dtype))


@triton.jit
def ranks(values: tl.tensor, LOWEST_WINS: tl.constexpr) -> tl.tensor:
    """Integers that are larger for values that win. NaN beats all, and the two zeros tie."""
    if values.dtype.is_floating():
        magnitude = values.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        loses = values > 0 if LOWEST_WINS else values < 0
        result = tl.where(values != values, 0x7FFFFFFF, tl.where(loses, -magnitude, magnitude))
    else:
        result = ~values if LOWEST_WINS else values
    return result


# The associative operators, which kernels name by an `OPERATOR` string.


@triton.jit
def add(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left + right


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return left * right


@triton.jit
def larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    return tl.maximum(left, right, tl.PropagateNan.ALL)


@triton.jit
def log_add_exp(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    # Equal infinities would make the gap NaN.
    ratio = tl.exp2(tl.where(left == right, 0.0, tl.abs(left - right)) * -1.4426950408889634)
    # A least-squares fit of log1p on [0, 1], good to 4e-8 and a third the cost of libdevice's.
    series = 0.00521883001 * ratio - 0.0294774549
    series = series * ratio + 0.0782410126
    series = series * ratio - 0.136716493
    series = series * ratio + 0.191149112
    series = series * ratio - 0.248472968
    series = series * ratio + 0.333201123
    series = series * ratio - 0.499995962
    return tl.maximum(left, right) + (series * ratio + 1.0) * ratio


@triton.jit
def combine(left: tl.tensor, right: tl.tensor, OPERATOR: tl.constexpr) -> tl.tensor:
    if OPERATOR == "add":
        result = add(left, right)
    elif OPERATOR == "multiply":
        result = multiply(left, right)
    elif OPERATOR == "larger":
        result = larger(left, right)
    else:
        result = log_add_exp(left, right)
    return result


# These combine pairs of a total and the total before its last term, for exclusive scans.


@triton.jit
def add_pairs(left: tl.tensor, _: tl.tensor, right: tl.tensor, before: tl.tensor) -> tl.tuple:
    return add(left, right), add(left, before)


@triton.jit
def multiply_pairs(left: tl.tensor, _: tl.tensor, right: tl.tensor, before: tl.tensor) -> tl.tuple:
    return multiply(left, right), multiply(left, before)


@triton.jit
def larger_pairs(left: tl.tensor, _: tl.tensor, right: tl.tensor, before: tl.tensor) -> tl.tuple:
    return larger(left, right), larger(left, before)


@triton.jit
def log_add_exp_pairs(
    left: tl.tensor, _: tl.tensor, right: tl.tensor, before: tl.tensor
) -> tl.tuple:
    return log_add_exp(left, right), log_add_exp(left, before)


# Scans and reductions see a tile as [groups, items, lanes]. Lanes are independent, and the items of
# a group are consecutive steps that one thread holds. Combining those in its registers first leaves
# only the groups' totals to cross between threads.
GROUP, ITEM, LANE = map(tl.constexpr, range(3))


@triton.jit
def inclusive_scan(states: tl.tensor, AXIS: tl.constexpr, OPERATOR: tl.constexpr) -> tl.tensor:
    """The inclusive scan of a tile along `AXIS`."""
    if INTERPRETING:  # Its own scan makes a Python call for every element.
        place, distance = indices_along(states, AXIS), 1
        while distance < states.shape[AXIS]:
            earlier = tl.gather(states, tl.maximum(place - distance, 0), AXIS)
            states = tl.where(place >= distance, combine(earlier, states, OPERATOR), states)
            distance *= 2
    elif states.shape[AXIS] > 1:
        # Triton cannot hand a function that came as an argument on to its scan or reduction.
        if OPERATOR == "add":
            states = tl.associative_scan(states, AXIS, add)
        elif OPERATOR == "multiply":
            states = tl.associative_scan(states, AXIS, multiply)
        elif OPERATOR == "larger":
            states = tl.associative_scan(states, AXIS, larger)
        else:
            states = tl.associative_scan(states, AXIS, log_add_exp)
    return states


@triton.jit
def exclusive_scan(states: tl.tensor, OPERATOR: tl.constexpr, IDENTITY: tl.constexpr) -> tl.tensor:
    """The exclusive scan of a tile along its groups.

    Shifting an inclusive scan with `tl.gather` changes the tile's layout, at twice the total time.
    """
    nothing = tl.full(states.shape, IDENTITY, states.dtype)
    if states.shape[GROUP] == 1:
        before = nothing
    elif INTERPRETING:
        group = indices_along(states, GROUP)
        shifted = tl.gather(
            inclusive_scan(states, GROUP, OPERATOR), tl.maximum(group - 1, 0), GROUP
        )
        before = tl.where(group == 0, nothing, shifted)
    elif OPERATOR == "add":
        before = tl.associative_scan((states, nothing), GROUP, add_pairs)[1]
    elif OPERATOR == "multiply":
        before = tl.associative_scan((states, nothing), GROUP, multiply_pairs)[1]
    elif OPERATOR == "larger":
        before = tl.associative_scan((states, nothing), GROUP, larger_pairs)[1]
    else:
        before = tl.associative_scan((states, nothing), GROUP, log_add_exp_pairs)[1]
    return before


@triton.jit
def fold(states: tl.tensor, AXIS: tl.constexpr, OPERATOR: tl.constexpr) -> tl.tensor:
    """The total of a tile along `AXIS`, which is kept."""
    if states.shape[AXIS] == 1:
        result = states
    elif INTERPRETING:
        result = last_slice(inclusive_scan(states, AXIS, OPERATOR), AXIS)
    elif OPERATOR == "add":
        result = tl.reduce(states, AXIS, add, keep_dims=True)
    elif OPERATOR == "multiply":
        result = tl.reduce(states, AXIS, multiply, keep_dims=True)
    elif OPERATOR == "larger":
        result = tl.reduce(states, AXIS, larger, keep_dims=True)
    else:
        result = tl.reduce(states, AXIS, log_add_exp, keep_dims=True)
    return result


@triton.jit
def last_slice(states: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The last slice of a tile along `AXIS`, which is kept."""
    bits = states if states.dtype.is_int() else states.to(tl.int32, bitcast=True)
    chosen = tl.where(indices_along(states, AXIS) == states.shape[AXIS] - 1, bits, 0)
    return tl.sum(chosen, AXIS, keep_dims=True).to(states.dtype, bitcast=True)


@triton.jit
def indices_along(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The index along `AXIS` of each element of a tile."""
    return tl.broadcast_to(arange_along(tile.shape[AXIS], AXIS), tile.shape)


@triton.jit
def arange_along(LENGTH: tl.constexpr, AXIS: tl.constexpr) -> tl.tensor:
    """A range that lies along one axis of a tile."""
    if AXIS == 0:
        result = tl.arange(0, LENGTH)[:, None, None]
    elif AXIS == 1:
        result = tl.arange(0, LENGTH)[None, :, None]
    else:
        result = tl.arange(0, LENGTH)[None, None, :]
    return result
