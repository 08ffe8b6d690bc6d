"""Launches for softmax, its relatives and their gradients, worked out once for each layout."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flatout.ops.differentiable import Tensors, TwoPasses
from flatout.ops.layout import Description, Layout, Shape, dense, describe, dims_of, memory_order
from flatout.ops.softmaxes import kernels
from flatout.ops.walks import Walk, plan_walk
from flatout.runtime.cache import cached
from flatout.runtime.faults import fault_log, register_sites
from flatout.runtime.integers import ceil_div
from flatout.runtime.launch import Launch

_LOSS_BLOCK = 256
_FAULT = "ops.cross_entropy got the target {index}; it must be below {bound}, or ignore_index"


def _walk(
    first: Layout, second: Shape | None, target: Shape | None, dims: Sequence[int], most_held: int
) -> Walk:
    """`second` and `target` are strides."""
    nowhere = (0,) * len(first.shape)
    kept = [1 if dim in dims else size for dim, size in enumerate(first.shape)]
    per_lane = dense(kept, torch.float32, first.device).strides_within(first.shape)
    all_dims = dims_of(first.shape, first.strides, second or nowhere, target or nowhere, per_lane)
    steps = sorted((all_dims[dim] for dim in dims), key=lambda each: -each.strides[0])
    lanes = [each for dim, each in enumerate(all_dims) if dim not in dims]
    return plan_walk(steps, lanes, first, most_held=most_held, shifts=True)


class _Totals:
    """The one or two launches of `softmax_kernel`."""

    def __init__(
        self, walk: Walk, kind: str, device: torch.device, *, gradient: bool, dot: bool
    ) -> None:
        def launch(programs: int, totals_spans: bool) -> Launch:
            settings = {"KIND": kind, "GRADIENT": gradient, "DOT": dot, "num_warps": walk.warps}
            return Launch(
                kernels.softmax_kernel,
                (programs,),
                walk=walk,
                TOTALS_SPANS=totals_spans,
                **settings,
            )

        writes_spans = kind in ("softmax", "log_softmax")
        self._total_spans = launch(walk.programs, True) if walk.spans > 1 else None
        self._finish = launch(walk.programs if writes_spans else walk.lane_blocks, False)
        records = (walk.lanes.length, kernels.STATISTICS.value)
        self._allocate_partials = dense((walk.spans, *records), torch.float32, device).allocator()
        self.allocate_statistics = dense(records, torch.float32, device).allocator()

    def __call__(
        self, first: Tensor, second: Tensor | None, target: Tensor | None, statistics: Tensor | None
    ) -> None:
        partials = None
        if self._total_spans is not None:
            partials = self._allocate_partials()
            self._total_spans.run((first, second, None, None, partials))
        self._finish.run((first, second, target, statistics, partials))


class SoftmaxPlan(TwoPasses):
    """`kind` is "softmax" or "log_softmax"."""

    def __init__(self, kind: str, source: Layout, dim: int, dtype: torch.dtype) -> None:
        self._kind, self._dim, self._source_dtype = kind, dim, source.dtype
        target = dense(source.shape, dtype, source.device)
        self._allocate = target.allocator()
        walk = _walk(source, None, target.strides, [dim], most_held=16384)
        self._totals = _Totals(walk, kind, source.device, gradient=False, dot=False)

    def forward(self, source: Tensor) -> tuple[Tensor, Tensors]:
        target = self._allocate()
        self._totals(source, None, target, None)
        return target, [target]

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        (result,) = saved
        target = result.new_empty(result.shape, dtype=self._source_dtype)
        totals = _gradient_totals(
            self._kind, describe(grad), result.stride(), describe(target), self._dim
        )
        totals(grad, result, target, None)
        return [target]

    def backward_in_torch(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        gradient = getattr(torch.ops.aten, f"_{self._kind}_backward_data")
        return [gradient(grad, saved[0], self._dim, grad.dtype).to(self._source_dtype)]


@cached
def _gradient_totals(
    kind: str, grad: Description, result: Shape, target: Description, dim: int
) -> _Totals:
    first = Layout(*grad)
    walk = _walk(first, result, Layout(*target).strides, [dim], most_held=8192)
    return _Totals(walk, kind, first.device, gradient=True, dot=True)


@cached
def _shares(
    logits: Description, weights: Shape | None, dims: tuple[int, ...], smooths: bool, *_: object
) -> tuple[Launch, Layout]:
    """A launch of `shares_kernel`, and its result. The rest of the key tells its dtypes."""
    source = Layout(*logits)
    order = memory_order(source.shape, [source.strides])
    target = dense(source.shape, source.dtype, source.device, order)
    walk = _walk(source, weights if smooths else None, target.strides, dims, most_held=4096)
    settings = {"walk": walk, "SMOOTHS": smooths, "num_warps": walk.warps}
    return Launch(kernels.shares_kernel, (walk.programs,), **settings), target


class LogSumExpPlan(TwoPasses):
    def __init__(self, source: Layout, dims: tuple[int, ...], target: Layout) -> None:
        self._dims, self._target, self._allocate = dims, target, target.allocator()
        walk = _walk(source, None, None, dims, most_held=8192)
        self._totals = _Totals(walk, "logsumexp", source.device, gradient=False, dot=False)

    def forward(self, source: Tensor) -> tuple[Tensor, Tensors]:
        target, statistics = self._allocate(), self._totals.allocate_statistics()
        self._totals(source, None, target, statistics)
        return target, [source, statistics]

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        source, statistics = saved
        launch, layout = _shares(describe(source), None, self._dims, False, grad.dtype)
        target = layout.allocator()()
        launch.run((source, None, target, grad.contiguous(), statistics, None, None, None), 0.0, 0)
        return [target]

    def in_torch(self, source: Tensor, _statistics: Tensor) -> Tensor:
        return source.to(self._target.dtype).logsumexp(self._dims).reshape(self._target.shape)


class CrossEntropyPlan(TwoPasses):
    """Classes lie along `dim`. Labels and weights must be contiguous, and the weights fp32."""

    def __init__(
        self,
        logits: Layout,
        dtype: torch.dtype,
        is_weighted: bool,
        ignored: int,
        reduction: str,
        smoothing: float,
    ) -> None:
        self._dim = dim = min(len(logits.shape) - 1, 1)
        self._dtype, self._reduction = dtype, reduction
        self._numbers, self._smooths = (smoothing, ignored), smoothing > 0
        along_classes = tuple(int(each == dim) for each in range(len(logits.shape)))
        self._weight_strides = along_classes if is_weighted and self._smooths else None
        walk = _walk(logits, self._weight_strides, None, [dim], most_held=8192)
        self._totals = _Totals(walk, "loss", logits.device, gradient=False, dot=self._smooths)
        self._log, self._site = fault_log(logits.device), register_sites(_FAULT)
        self._blocks = blocks = ceil_div(walk.lanes.length, _LOSS_BLOCK)
        self._total = Launch(
            kernels.total_loss_kernel, count=blocks, MEAN=reduction == "mean", BLOCK=2048
        )
        self._losses = Launch(
            kernels.loss_kernel,
            (blocks,),
            classes=walk.steps,
            lanes=walk.lanes,
            SMOOTHS=self._smooths,
            BLOCK=_LOSS_BLOCK,
            WIDE=walk.wide.value,
            debug=True,  # Without it Triton drops assertions, and with it adds its own.
            sanitize_overflow=False,
        )

    def forward(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None
    ) -> tuple[Tensor, Tensors]:
        statistics = self._totals.allocate_statistics()
        spread = weights if self._weight_strides else None
        self._totals(logits, spread, None, statistics)
        mass = None if spread is None else spread.sum()
        losses = sums = divisor = None
        if self._reduction == "none":
            loss = losses = logits.new_empty(labels.shape, dtype=self._dtype)
        else:
            loss = logits.new_empty((), dtype=self._dtype)
            sums, divisor = statistics.new_empty(self._blocks, 2), statistics.new_empty(())
        tensors = (logits, labels, weights, mass, statistics, losses, sums, self._log)
        self._losses.run(tensors, *self._numbers, self._site)
        if sums is not None:
            self._total.run((sums, loss, divisor))
        return loss, [logits, labels, weights, mass, statistics, divisor]

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        logits, labels, weights, mass, statistics, divisor = saved
        key = (describe(logits), self._weight_strides, (self._dim,), self._smooths)
        launch, layout = _shares(*key, grad.dtype, weights is None, divisor is None)
        target, weights = layout.allocator()(), None if weights is None else weights.contiguous()
        tensors = (logits, weights, target, grad.contiguous(), statistics, labels.contiguous())
        launch.run((*tensors, mass, divisor), *self._numbers)
        return target, None, None

    def in_torch(
        self, logits: Tensor, labels: Tensor, weights: Tensor | None, *_: Tensor
    ) -> Tensor:
        smoothing, ignored = self._numbers
        options: Any = {"ignore_index": ignored, "reduction": self._reduction}
        loss = functional.cross_entropy(
            logits.float(), labels, weights, label_smoothing=smoothing, **options
        )
        return loss.to(self._dtype)
