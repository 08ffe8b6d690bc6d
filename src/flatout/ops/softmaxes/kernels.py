"""The kernels behind softmax, its relatives, and their gradients.

A lane has three statistics: its `peak`, the `total` of exp(x − peak), and a `dot` product that
gradients and label smoothing need. Each thread keeps its own, so the walk crosses no threads.
"""

import triton
import triton.language as tl

from flatout.ops.tiles import GROUP, ITEM, Axis, arange_along, inside, offsets, widened
from flatout.ops.walks import Walk, lane_sums, locate, positions, present, read, write
from flatout.runtime.kernel_helpers import narrow, report_bad_index

# The tensors of a walk. The last stands for any that has one number for each lane.
FIRST, SECOND, TARGET, PER_LANE = map(tl.constexpr, range(4))
STATISTICS = tl.constexpr(3)
_INF = tl.constexpr(float("inf"))
_MINUS_INF = tl.constexpr(float("-inf"))


@triton.jit
def softmax_kernel(
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    target_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    walk: Walk,
    KIND: tl.constexpr,
    GRADIENT: tl.constexpr,
    DOT: tl.constexpr,
    TOTALS_SPANS: tl.constexpr,
) -> None:
    """Write the "softmax", "log_softmax" or "logsumexp" of `first`; or for a "loss", nothing.

    For a `GRADIENT`, `first` is that of the result, and `second` the result. `statistics_ptr`
    receives the peak, the log of the total, and with `DOT` the sum of `first` · `second`.

    Lanes of several spans take two launches, of which the first only `TOTALS_SPANS`.
    """
    span, lane = locate(walk, tl.program_id(0))
    at, in_lanes = offsets(walk.lanes, lane, PER_LANE), inside(walk.lanes, lane)
    begin = span * walk.span_tiles
    OTHER: tl.constexpr = 0.0 if GRADIENT else _MINUS_INF
    if walk.holds:
        first = read(first_ptr, FIRST, walk, lane, 0, OTHER).to(tl.float32)
        second = _read_second(second_ptr, walk, lane, 0)
        peak = tl.max(tl.max(first, ITEM, keep_dims=True), GROUP, keep_dims=True)
        total = lane_sums(tl.exp(first - _finite(peak)))
        dot = lane_sums(_products(first, second, walk, lane, 0, KIND, GRADIENT))
    elif partials_ptr is None or TOTALS_SPANS:
        peak, total, dot = _walk_span(first_ptr, second_ptr, walk, lane, begin, KIND, GRADIENT, DOT)
    else:
        peak, total, dot = _merge_spans(partials_ptr, walk, at, in_lanes)

    if TOTALS_SPANS:
        record_ptr = partials_ptr + (at * walk.spans + span) * STATISTICS
        _store_statistics(record_ptr, peak, total, dot, in_lanes, DOT)
        return
    if KIND != "logsumexp":  # As in torch, an infinite input leaves no share of the whole.
        total = tl.where(peak == _INF, float("nan"), total)
    peak = _finite(peak)
    if statistics_ptr is not None:
        _store_statistics(statistics_ptr + at * STATISTICS, peak, tl.log(total), dot, in_lanes, DOT)
    if KIND == "logsumexp" and target_ptr is not None:
        tl.store(
            target_ptr + at, narrow(peak + tl.log(total), target_ptr.dtype.element_ty), in_lanes
        )
    elif target_ptr is not None:
        if walk.holds:
            result = _result(first, second, peak, total, dot, KIND, GRADIENT)
            write(target_ptr, TARGET, walk, lane, 0, result)
        else:
            for countdown in range(walk.span_tiles):  # The cache still has the last tiles.
                tile = begin + walk.span_tiles - 1 - countdown
                values = read(first_ptr, FIRST, walk, lane, tile).to(tl.float32)
                others = _read_second(second_ptr, walk, lane, tile)
                result = _result(values, others, peak, total, dot, KIND, GRADIENT)
                write(target_ptr, TARGET, walk, lane, tile, result)


@triton.jit
def _walk_span(
    first_ptr: tl.tensor,
    second_ptr: tl.tensor,
    walk: Walk,
    lane: tl.tensor,
    begin: tl.tensor,
    KIND: tl.constexpr,
    GRADIENT: tl.constexpr,
    DOT: tl.constexpr,
) -> tl.tuple:
    OTHER: tl.constexpr = 0.0 if GRADIENT else _MINUS_INF
    totals = tl.zeros((walk.groups, 1, walk.width), tl.float32)
    peaks, dots = totals + _MINUS_INF, totals
    for tile in range(begin, begin + walk.span_tiles):
        first = read(first_ptr, FIRST, walk, lane, tile, OTHER).to(tl.float32)
        if not GRADIENT:
            higher = tl.maximum(peaks, tl.max(first, ITEM, keep_dims=True))
            terms = tl.sum(tl.exp(first - _finite(higher)), ITEM, keep_dims=True)
            peaks, totals = higher, totals * tl.exp(peaks - _finite(higher)) + terms
        if DOT:
            second = _read_second(second_ptr, walk, lane, tile)
            products = _products(first, second, walk, lane, tile, KIND, GRADIENT)
            dots += tl.sum(products, ITEM, keep_dims=True)
    return _fold(peaks, totals, dots)


@triton.jit
def _merge_spans(partials_ptr: tl.tensor, walk: Walk, at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    totals = tl.zeros((walk.groups, 1, walk.width), tl.float32)
    peaks, dots = totals + _MINUS_INF, totals
    for start in range(0, walk.spans, walk.groups):
        span = start + arange_along(walk.groups, GROUP)
        record_ptr = partials_ptr + (at * walk.spans + span) * STATISTICS
        exists = mask & (span < walk.spans)
        peak = tl.load(record_ptr, exists, _MINUS_INF)
        higher = tl.maximum(peaks, peak)
        totals *= tl.exp(peaks - _finite(higher))
        totals += tl.load(record_ptr + 1, exists, 0.0) * tl.exp(peak - _finite(higher))
        peaks, dots = higher, dots + tl.load(record_ptr + 2, exists, 0.0)
    return _fold(peaks, totals, dots)


@triton.jit
def _fold(peaks: tl.tensor, totals: tl.tensor, dots: tl.tensor) -> tl.tuple:
    peak = tl.max(peaks, GROUP, keep_dims=True)
    return peak, lane_sums(totals * tl.exp(peaks - _finite(peak))), lane_sums(dots)


@triton.jit
def _finite(peak: tl.tensor) -> tl.tensor:
    """What to subtract. An infinity would make NaN of itself."""
    return tl.where(tl.abs(peak) == _INF, 0.0, peak)


@triton.jit
def _read_second(pointer: tl.tensor, walk: Walk, lane: tl.tensor, tile: tl.tensor) -> tl.tensor:
    return 1.0 if pointer is None else read(pointer, SECOND, walk, lane, tile).to(tl.float32)


@triton.jit
def _products(
    first: tl.tensor,
    second: tl.tensor,
    walk: Walk,
    lane: tl.tensor,
    tile: tl.tensor,
    KIND: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> tl.tensor:
    if not GRADIENT:
        first = tl.where(present(walk, lane, tile), first, 0.0)
    return first if KIND == "log_softmax" else first * second


@triton.jit
def _result(
    first: tl.tensor,
    second: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    dot: tl.tensor,
    KIND: tl.constexpr,
    GRADIENT: tl.constexpr,
) -> tl.tensor:
    if GRADIENT:
        result = (first - dot) * second if KIND == "softmax" else first - tl.exp(second) * dot
    elif KIND == "softmax":
        result = tl.exp(first - peak) * (1.0 / total)
    else:
        result = first - peak - tl.log(total)
    return result


@triton.jit
def _store_statistics(
    record_ptr: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    dot: tl.tensor,
    mask: tl.tensor,
    DOT: tl.constexpr,
) -> None:
    tl.store(record_ptr, peak, mask)
    tl.store(record_ptr + 1, total, mask)
    tl.store(record_ptr + 2, dot if DOT else 0.0, mask)


@triton.jit(do_not_specialize=["ignored", "site"])
def loss_kernel(
    logits_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    losses_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    log_ptr: tl.tensor,
    smoothing: tl.float32,
    ignored: tl.int64,
    site: tl.int32,
    classes: Axis,
    lanes: Axis,
    SMOOTHS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Write each lane's loss; or for each program, the sums of its losses and labels' weights.

    `mass_ptr` has the sum of the classes' weights. A bad label stops the device, as in torch.
    """
    lane = widened(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK)
    at, mask = offsets(lanes, lane, PER_LANE), inside(lanes, lane)
    label = tl.load(labels_ptr + at, mask, ignored)
    is_bad = (label != ignored) & ((label < 0) | (label >= classes.length))
    report_bad_index(log_ptr, site, label, classes.length, is_bad)
    tl.device_assert(~is_bad, "ops.cross_entropy: target out of bounds")
    counts = (label != ignored) & ~is_bad

    row_ptr, record_ptr = logits_ptr + offsets(lanes, lane, FIRST), statistics_ptr + at * STATISTICS
    logit = tl.load(row_ptr + offsets(classes, label, FIRST), counts).to(tl.float32)
    peak, log_total = tl.load(record_ptr, mask), tl.load(record_ptr + 1, mask)
    weight, mass = _weigh(weights_ptr, mass_ptr, label, counts, classes.length)
    loss = weight * (log_total - (logit - peak))
    if SMOOTHS:
        everywhere = mass * (peak + log_total) - tl.load(record_ptr + 2, mask)
        loss = (1 - smoothing) * loss + smoothing / classes.length * everywhere
    loss = tl.where(is_bad, float("nan"), tl.where(counts, loss, 0.0))
    if sums_ptr is None:
        tl.store(losses_ptr + at, narrow(loss, losses_ptr.dtype.element_ty), mask)
    else:
        tl.store(sums_ptr + 2 * tl.program_id(0), tl.sum(loss))
        tl.store(sums_ptr + 2 * tl.program_id(0) + 1, tl.sum(weight))


@triton.jit(do_not_specialize=["count"])
def total_loss_kernel(
    sums_ptr: tl.tensor,
    loss_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    count: tl.tensor,
    MEAN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    losses = tl.zeros((BLOCK,), tl.float32)
    weights = losses
    for start in range(0, count, BLOCK):
        block = start + tl.arange(0, BLOCK)
        losses += tl.load(sums_ptr + 2 * block, block < count, 0.0)
        weights += tl.load(sums_ptr + 2 * block + 1, block < count, 0.0)
    divisor = tl.sum(weights) if MEAN else tl.full((), 1.0, tl.float32)
    tl.store(loss_ptr, narrow(tl.div_rn(tl.sum(losses), divisor), loss_ptr.dtype.element_ty))
    tl.store(divisor_ptr, divisor)


@triton.jit
def _weigh(
    weights_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    label: tl.tensor,
    counts: tl.tensor,
    classes: tl.tensor,
) -> tl.tuple:
    """The labels' weights, and the sum of all the classes'."""
    weight = counts if weights_ptr is None else tl.load(weights_ptr + label, counts, 0.0)
    mass = tl.cast(classes, tl.float32) if mass_ptr is None else tl.load(mass_ptr)
    return weight.to(tl.float32), mass


@triton.jit(do_not_specialize=["ignored"])
def shares_kernel(
    logits_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    target_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    labels_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    divisor_ptr: tl.tensor,
    smoothing: tl.float32,
    ignored: tl.int64,
    walk: Walk,
    SMOOTHS: tl.constexpr,
) -> None:
    """The gradient of `logsumexp`, which is a softmax; or with labels, of the cross-entropy.

    With a divisor, all lanes share one gradient.
    """
    span, lane = locate(walk, tl.program_id(0))
    at, mask = offsets(walk.lanes, lane, PER_LANE), inside(walk.lanes, lane)
    peak = tl.load(statistics_ptr + at * STATISTICS, mask)
    log_total = tl.load(statistics_ptr + at * STATISTICS + 1, mask)
    if divisor_ptr is None:
        scale = tl.load(grad_ptr + at, mask).to(tl.float32)
    else:
        scale = tl.div_rn(tl.load(grad_ptr).to(tl.float32), tl.load(divisor_ptr))
    if labels_ptr is not None:
        label = tl.load(labels_ptr + at, mask, ignored)
        counts = (label != ignored) & (label >= 0) & (label < walk.steps.length)
        weight, mass = _weigh(weights_ptr, mass_ptr, label, counts, walk.steps.length)
        scale = tl.where(counts, scale, 0.0)
        on_label, spread = scale * weight * (1 - smoothing), scale * (smoothing / walk.steps.length)
        scale = on_label + spread * mass if SMOOTHS else on_label
        label = widened(tl.where(counts, label, 0), walk.wide)

    for tile in range(span * walk.span_tiles, (span + 1) * walk.span_tiles):
        logits = read(logits_ptr, FIRST, walk, lane, tile).to(tl.float32)
        result = scale * tl.exp(logits - peak - log_total)
        if labels_ptr is not None:
            result = tl.where(positions(walk, lane, tile) == label, result - on_label, result)
            if SMOOTHS:
                result -= spread * _read_second(weights_ptr, walk, lane, tile)
        write(target_ptr, TARGET, walk, lane, tile, result)
