"""Launches for the norms and their gradients, worked out once for each layout.

Weights, biases and running moments must be contiguous.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from flatout.ops.differentiable import Tensors, TwoPasses
from flatout.ops.layout import (
    Description,
    Layout,
    Shape,
    dense,
    describe,
    dims_of,
    memory_order,
    stages_that_fit,
)
from flatout.ops.normalization import channel_kernels, row_kernels
from flatout.ops.walks import Walk, plan_walk
from flatout.runtime.cache import cached
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch
from flatout.runtime.tuning import Setting

WIDEST_ROW = 8192
MOST_MEMBERS = 4096
_LARGEST_SMALL_PLANE = 256
_SUMMED_COLUMNS = 16
_NARROWEST_ROW_ALONE = 257  # An aligned row this wide fills a program.


class Pipeline(NamedTuple):
    warps_per_multiprocessor: int
    stages: int


ROW_GRADIENTS = Setting("layers.row_gradients", [Pipeline(16, 4), Pipeline(32, 3), Pipeline(16, 1)])


def _dense_like(source: Layout) -> Layout:
    order = memory_order(source.shape, [source.strides])
    return dense(source.shape, source.dtype, source.device, order)


def _widened(*tensors: Tensor | None) -> list[Any]:
    return [None if each is None else each.float() for each in tensors]


def _empty_gradients(parameters: Tensors, wanted: Sequence[bool]) -> list[Any]:
    pairs = zip(parameters, wanted, strict=True)
    return [each.new_empty(each.shape) if is_wanted else None for each, is_wanted in pairs]


def _sum_partials(partials: Tensor, for_weight: Tensor | None, for_bias: Tensor | None) -> None:
    dtypes = (None if each is None else each.dtype for each in (for_weight, for_bias))
    _summer(*partials.shape[1:], partials.device, *dtypes).run((partials, for_weight, for_bias))


@cached
def _summer(rows: int, width: int, _device: torch.device, *dtypes: torch.dtype | None) -> Launch:
    programs = ceil_div(width, _SUMMED_COLUMNS) * (len(dtypes) - dtypes.count(None))
    settings = {"rows": rows, "width": width, "ROWS": 256, "COLUMNS": _SUMMED_COLUMNS}
    return Launch(row_kernels.sum_partials_kernel, (programs,), **settings)


class RowNormPlan(TwoPasses):
    """`layer_norm` if it `centres`, or else `rms_norm`, over the last `rank` dimensions."""

    def __init__(
        self, source: Layout, target: Layout, rank: int, centres: bool, eps: float
    ) -> None:
        self._rank, self._centres, self._eps, self._dtype = rank, centres, eps, target.dtype
        walk = _row_walk(source, target.strides, (0,) * len(source.shape), rank, 4096)
        self._allocate = target.allocator()
        statistics = dense((walk.lanes.length, 2), torch.float32, source.device)
        self._allocate_statistics = statistics.allocator()
        self._launch = Launch(
            row_kernels.normalize_rows_kernel,
            (walk.programs,),
            walk=walk,
            CENTRES=centres,
            num_warps=walk.warps,
        )

    def forward(
        self, source: Tensor, weight: Tensor | None, bias: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        target, statistics = self._allocate(), self._allocate_statistics()
        self._launch.run((source, weight, bias, target, statistics), self._eps)
        return target, [source, weight, bias, statistics]

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        source, weight, bias, statistics = saved
        for_source, for_others = wanted[0], any(wanted[1:])
        launch, result, partial_sums = self._gradients(
            describe(grad), describe(source), for_source, for_others
        )
        target = result.allocator()() if for_source else None
        partials = partial_sums.allocator()() if for_others else None
        factors = None if weight is None else weight.contiguous()
        launch.run((grad, source, factors, statistics, target, partials))
        parameters = _empty_gradients((weight, bias), wanted[1:])
        if partials is not None:
            _sum_partials(partials, *parameters)
        return target, *parameters

    @cached
    def _gradients(
        self, grad: Description, description: Description, *_wanted: bool
    ) -> tuple[Launch, Layout, Layout]:
        source = Layout(*description)
        target = _dense_like(source)
        card, (resident, stages) = device_facts(source.device), ROW_GRADIENTS.on(source.device)
        walk = _row_walk(source, target.strides, Layout(*grad).strides, self._rank, 2048)
        warps = min(2 * walk.warps, 16)  # The sums take as many registers again as the rows.
        sharers = max(resident // warps, 1)
        programs = min(walk.programs, card.multiprocessors * sharers)
        partials = dense(
            (1 + self._centres, programs, walk.steps.length), torch.float32, source.device
        )
        elements = walk.groups.value * walk.items.value * walk.width.value
        tile_bytes = elements * (source.dtype.itemsize + Layout(*grad).dtype.itemsize)
        # Copies to shared memory are very slow unless they are wide, and of one row at a time.
        narrowest = min(source.dtype.itemsize, Layout(*grad).dtype.itemsize)
        is_wide = walk.items.value * narrowest >= 16 and Layout(*grad).strides == target.strides
        is_staged = is_wide and walk.width.value == 1
        stages = stages_that_fit(stages, sharers * tile_bytes, card) if is_staged else 1
        settings = {"walk": walk, "CENTRES": self._centres, "STAGES": stages, "num_warps": warps}
        if card.is_nvidia:  # With more, some programs would wait for others to end.
            settings["maxnreg"] = 128
        return Launch(row_kernels.row_gradients_kernel, (programs,), **settings), target, partials

    def in_torch(self, source: Tensor, weight: Any, bias: Any, _statistics: Tensor) -> Tensor:
        shape, (source, weight, bias) = source.shape[-self._rank :], _widened(source, weight, bias)
        if self._centres:
            return functional.layer_norm(source, shape, weight, bias, self._eps).to(self._dtype)
        return functional.rms_norm(source, list(shape), weight, self._eps).to(self._dtype)


def _row_walk(source: Layout, target: Shape, grad: Shape, rank: int, tile: int) -> Walk:
    shape, device = source.shape, source.device
    weight = dense(shape[-rank:], torch.float32, device).strides_within(shape)
    per_lane = dense((*shape[:-rank], *[1] * rank), torch.float32, device).strides_within(shape)
    dims = dims_of(shape, source.strides, target, weight, per_lane, grad)
    width = math.prod(shape[-rank:])
    if width >= _NARROWEST_ROW_ALONE and width % 8 == 0 and source.strides[-1] == 1:
        tile = next_power_of_2(width)
    return plan_walk(
        dims[-rank:], dims[:-rank], source, most_held=WIDEST_ROW, tile=tile, splits=False
    )


class ChannelNormPlan(TwoPasses):
    """`group_norm` in so many `groups`; or with None, `batch_norm`.

    If it is `frozen`, it normalises by the running moments. Otherwise it updates any that it gets.
    """

    def __init__(
        self, source: Layout, target: Layout, groups: int | None, frozen: bool, eps: float
    ) -> None:
        self._groups, self._frozen, self._eps, self._dtype = groups, frozen, eps, target.dtype
        self._channels = source.shape[1]
        plane = math.prod(source.shape[2:])
        # A walk along small, odd planes would have narrow accesses, and a division for each.
        is_planar = source.strides[-1] == 1 and len(source.shape) > 2
        self._by_place = groups is None and is_planar and plane % 4 and plane < _LARGEST_SMALL_PLANE
        self._members = self._channels // groups if groups else plane if self._by_place else 1
        walk = self._walk(source, target.strides, (0,) * len(source.shape))
        self._sum, self._apply, partials = self._launches(walk, source.device)
        self._allocate, self._allocate_partials = target.allocator(), partials.allocator()
        records = (walk.lanes.length, channel_kernels.COEFFICIENTS.value)
        self._allocate_coefficients = dense(records, torch.float32, source.device).allocator()
        span_steps = walk.span_tiles * walk.groups.value * walk.items.value
        self._moments = self._per_group(channel_kernels.moments_kernel, walk, span_steps=span_steps)

    def forward(
        self,
        source: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        means: Tensor | None,
        variances: Tensor | None,
        momentum: float,
    ) -> tuple[Tensor, Tensors]:
        partials = None if self._frozen else self._allocate_partials()
        if partials is not None:
            self._sum.run((source, None, None, partials))
        coefficients, target = self._allocate_coefficients(), self._allocate()
        self._moments.run(
            (coefficients, partials, weight, bias, means, variances), momentum, self._eps
        )
        self._apply.run((target, source, None, coefficients))
        return target, [source, weight, bias, coefficients]

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        source, weight, bias, forward = saved
        forward, factors = forward.contiguous(), None if weight is None else weight.contiguous()
        total, terms, apply, result, partial_sums = self._gradients(
            describe(grad), describe(source), *wanted[1:3]
        )
        partials, coefficients = partial_sums.allocator()(), self._allocate_coefficients()
        parameters = _empty_gradients((weight, bias), wanted[1:3])
        total.run((source, grad, forward, partials))
        if self._groups is None or not any(wanted[1:3]):
            terms.run((partials, factors, forward, coefficients, *parameters))
        else:
            shares = forward.new_empty(2, len(source), self._channels)
            terms.run((partials, factors, forward, coefficients, shares[0], shares[1]))
            _sum_partials(shares, *parameters)
        target = result.allocator()() if wanted[0] else None
        if target is not None:
            apply.run((target, None if self._frozen else source, grad, coefficients))
        return target, *parameters, None, None, None

    @cached
    def _gradients(
        self, grad: Description, description: Description, *_wanted: bool
    ) -> tuple[Launch, Launch, Launch, Layout, Layout]:
        source = Layout(*description)
        target = _dense_like(source)
        walk = self._walk(source, target.strides, Layout(*grad).strides)
        total, apply, partials = self._launches(walk, source.device)
        terms = self._per_group(channel_kernels.gradient_terms_kernel, walk)
        return total, terms, apply, target, partials

    def backward_in_torch(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        return *super().backward_in_torch(grad, saved, wanted[:3]), None, None, None

    def in_torch(self, source: Tensor, weight: Any, bias: Any, forward: Tensor) -> Tensor:
        source, weight, bias = _widened(source, weight, bias)
        if self._groups is not None:
            result = functional.group_norm(source, self._groups, weight, bias, self._eps)
        elif self._frozen:
            forward = forward[:: self._members]
            means, variances = forward[:, 0].contiguous(), forward[:, -1] ** -2 - self._eps
            result = functional.batch_norm(source, means, variances, weight, bias, eps=self._eps)
        else:
            result = functional.batch_norm(source, None, None, weight, bias, True, eps=self._eps)
        return result.to(self._dtype)

    def _walk(self, source: Layout, target: Shape, grad: Shape) -> Walk:
        shape, first = source.shape, int(self._groups is None)
        end = len(shape) if self._by_place else 2
        kept = [size if first <= dim < end else 1 for dim, size in enumerate(shape)]
        per_lane = dense(kept, torch.float32, source.device).strides_within(shape)
        dims = dims_of(shape, source.strides, target, per_lane, grad)
        steps = sorted([*dims[:first], *dims[end:]], key=lambda each: -each.strides[0])
        return plan_walk(steps, dims[first:end], source, most_held=4096)

    @staticmethod
    def _launches(walk: Walk, device: torch.device) -> tuple[Launch, Launch, Layout]:
        """Those that sum and apply, and the partial sums between them."""
        total, apply = (
            Launch(kernel, (walk.programs,), walk=walk, num_warps=walk.warps)
            for kernel in (channel_kernels.sum_spans_kernel, channel_kernels.apply_kernel)
        )
        return total, apply, dense((walk.spans, walk.lanes.length, 2), torch.float32, device)

    def _per_group(self, kernel: Any, walk: Walk, **others: int) -> Launch:
        members = next_power_of_2(self._members)
        return Launch(
            kernel,
            (walk.lanes.length // self._members,),
            spans=walk.spans,
            length=walk.steps.length,
            lanes=walk.lanes.length,
            channels=self._channels,
            members=self._members,
            SPANS=max(512 // members, 1),
            MEMBERS=members,
            OF_BATCH=self._groups is None,
            **others,
        )
