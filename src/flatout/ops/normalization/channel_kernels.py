"""The kernels behind `group_norm` and `batch_norm`.

A lane is a channel: of one sample for groups, and of all for a batch. In a batch of small planes it
is one place of a channel. Both passes first sum spans of each lane, then turn the sums of a group
of lanes into `COEFFICIENTS`, and last apply those:

    target = slope · (source − mean) + shift, and in the backward pass + gain · grad
"""

import triton
import triton.language as tl

from flatout.ops.normalization.row_kernels import store_if_wanted
from flatout.ops.tiles import inside, offsets
from flatout.ops.walks import Walk, lane_sums, locate, present, read, write
from flatout.runtime.kernel_helpers import narrow

SOURCE, TARGET, PER_LANE, GRAD = map(tl.constexpr, range(4))  # The tensors of a walk.
# A lane's record. The forward pass leaves the reciprocal of the deviation in the place of the gain.
MEAN, SLOPE, SHIFT, GAIN = map(tl.constexpr, range(4))
COEFFICIENTS = tl.constexpr(4)


@triton.jit
def sum_spans_kernel(
    source_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    walk: Walk,
) -> None:
    """`partials_ptr` is [spans, lanes, 2]: a span's mean and its sum of squares about that.

    With a gradient, it gets the sums of that, and of its products with source − mean.
    """
    span, lane = locate(walk, tl.program_id(0))
    at, mask = offsets(walk.lanes, lane, PER_LANE), inside(walk.lanes, lane)
    TILE: tl.constexpr = walk.groups * walk.items
    begin = span * walk.span_tiles
    left = walk.steps.length - begin * TILE
    if grad_ptr is None:  # Sums about a value near the mean do not cancel.
        pivot = lane_sums(read(source_ptr, SOURCE, walk, lane, begin).to(tl.float32))
        pivot /= tl.minimum(left, TILE)
    else:
        pivot = tl.load(coefficients_ptr + at * COEFFICIENTS + MEAN, mask, 0.0)

    # A sum for each element of the tile. Folding items in the loop crashes Triton 3.9's LLVM.
    firsts = tl.zeros((walk.groups, walk.items, walk.width), tl.float32)
    seconds = firsts
    for tile in range(begin, begin + walk.span_tiles):
        values = read(source_ptr, SOURCE, walk, lane, tile).to(tl.float32)
        if grad_ptr is None:
            gaps = tl.where(present(walk, lane, tile), values - pivot, 0.0)
            terms = gaps
        else:
            gaps, terms = values - pivot, read(grad_ptr, GRAD, walk, lane, tile).to(tl.float32)
        firsts += terms
        seconds += terms * gaps

    first, second = lane_sums(firsts), lane_sums(seconds)
    if grad_ptr is None:
        drift = first / tl.minimum(left, walk.span_tiles * TILE)
        first, second = pivot + drift, second - first * drift
    record_ptr = partials_ptr + (span * walk.lanes.length + at) * 2
    tl.store(record_ptr, first, mask)
    tl.store(record_ptr + 1, second, mask)


@triton.jit(do_not_specialize=["spans", "span_steps", "length", "lanes", "channels", "members"])
def moments_kernel(
    coefficients_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_variance_ptr: tl.tensor,
    momentum: tl.float32,
    eps: tl.float32,
    spans: tl.tensor,
    span_steps: tl.tensor,
    length: tl.tensor,
    lanes: tl.tensor,
    channels: tl.tensor,
    members: tl.tensor,
    SPANS: tl.constexpr,
    MEMBERS: tl.constexpr,
    OF_BATCH: tl.constexpr,
) -> None:
    """A program takes a group of `members` lanes. Without partials it uses the running moments."""
    group, member = tl.program_id(0).to(tl.int64), tl.arange(0, MEMBERS)
    lane, mask = group * members + member, member < members
    if partials_ptr is None:
        mean = tl.load(running_mean_ptr + group).to(tl.float32)
        variance = tl.load(running_variance_ptr + group).to(tl.float32)
    else:
        elements = tl.cast(length, tl.float32) * members
        pivot = tl.load(partials_ptr + 2 * group * members)
        drifts = tl.zeros((SPANS, MEMBERS), tl.float32)
        for start in range(0, spans, SPANS):
            record_ptr, exists, size = _spans(
                partials_ptr, start, spans, span_steps, length, lanes, lane, mask, SPANS
            )
            drifts += tl.where(exists, size * (tl.load(record_ptr, exists) - pivot), 0.0)
        mean = pivot + tl.sum(drifts) / elements
        squares = tl.zeros((SPANS, MEMBERS), tl.float32)
        for start in range(0, spans, SPANS):
            record_ptr, exists, size = _spans(
                partials_ptr, start, spans, span_steps, length, lanes, lane, mask, SPANS
            )
            gap = tl.load(record_ptr, exists) - mean
            squares += tl.where(exists, tl.load(record_ptr + 1, exists) + size * gap * gap, 0.0)
        variance = tl.maximum(tl.sum(squares), 0.0, tl.PropagateNan.ALL) / elements
        if running_mean_ptr is not None:
            _blend(running_mean_ptr + group, mean, momentum)
            _blend(running_variance_ptr + group, variance * (elements / (elements - 1)), momentum)

    scale = tl.rsqrt(variance + eps)
    channel = lane // members if OF_BATCH else lane % channels
    weight = _per_channel(weight_ptr, channel, mask, 1.0)
    bias = _per_channel(bias_ptr, channel, mask, 0.0)
    _store_record(coefficients_ptr, lane, mask, mean, scale * weight, bias, scale)


@triton.jit(do_not_specialize=["spans", "length", "lanes", "channels", "members"])
def gradient_terms_kernel(
    partials_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    forward_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    for_weight_ptr: tl.tensor,
    for_bias_ptr: tl.tensor,
    spans: tl.tensor,
    length: tl.tensor,
    lanes: tl.tensor,
    channels: tl.tensor,
    members: tl.tensor,
    SPANS: tl.constexpr,
    MEMBERS: tl.constexpr,
    OF_BATCH: tl.constexpr,
) -> None:
    """It also writes the gradients of the weight and the bias; for groups, each sample's share."""
    member = tl.arange(0, MEMBERS)
    lane, mask = tl.program_id(0).to(tl.int64) * members + member, member < members
    firsts = tl.zeros((SPANS, MEMBERS), tl.float32)
    seconds = firsts
    for start in range(0, spans, SPANS):
        record_ptr, exists, _ = _spans(
            partials_ptr, start, spans, 1, length, lanes, lane, mask, SPANS
        )
        firsts += tl.load(record_ptr, exists, 0.0)
        seconds += tl.load(record_ptr + 1, exists, 0.0)
    mean = tl.load(forward_ptr + lane * COEFFICIENTS + MEAN, mask, 0.0)
    scale = tl.load(forward_ptr + lane * COEFFICIENTS + GAIN, mask, 0.0)
    for_weight, for_bias = tl.sum(seconds, 0) * scale, tl.sum(firsts, 0)
    if OF_BATCH:
        store_if_wanted(for_weight_ptr, tl.program_id(0), tl.sum(for_weight), None)
        store_if_wanted(for_bias_ptr, tl.program_id(0), tl.sum(for_bias), None)
    else:
        store_if_wanted(for_weight_ptr, lane, for_weight, mask)
        store_if_wanted(for_bias_ptr, lane, for_bias, mask)

    weight = _per_channel(weight_ptr, lane // members if OF_BATCH else lane % channels, mask, 1.0)
    share = scale / (tl.cast(length, tl.float32) * members)
    slope = -share * scale * tl.sum(weight * for_weight)
    shift = -share * tl.sum(weight * for_bias)
    _store_record(coefficients_ptr, lane, mask, mean, slope, shift, scale * weight)


@triton.jit
def apply_kernel(
    target_ptr: tl.tensor,
    source_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    coefficients_ptr: tl.tensor,
    walk: Walk,
) -> None:
    """Without a source, only the gradient counts. It goes backwards, while the cache is warm."""
    span, lane = locate(walk, tl.num_programs(0) - 1 - tl.program_id(0))
    record_ptr = coefficients_ptr + offsets(walk.lanes, lane, PER_LANE) * COEFFICIENTS
    mask = inside(walk.lanes, lane)
    mean, slope = tl.load(record_ptr + MEAN, mask), tl.load(record_ptr + SLOPE, mask)
    shift, gain = tl.load(record_ptr + SHIFT, mask), tl.load(record_ptr + GAIN, mask)
    for countdown in range(walk.span_tiles):
        tile, result = (span + 1) * walk.span_tiles - 1 - countdown, 0.0
        if source_ptr is not None:
            values = read(source_ptr, SOURCE, walk, lane, tile).to(tl.float32)
            result = slope * (values - mean) + shift
        if grad_ptr is not None:
            result += gain * read(grad_ptr, GRAD, walk, lane, tile).to(tl.float32)
        write(target_ptr, TARGET, walk, lane, tile, result)


@triton.jit
def _spans(
    partials_ptr: tl.tensor,
    start: tl.tensor,
    spans: tl.tensor,
    span_steps: tl.tensor,
    length: tl.tensor,
    lanes: tl.tensor,
    lane: tl.tensor,
    mask: tl.tensor,
    SPANS: tl.constexpr,
) -> tl.tuple:
    """Where some spans' records are, which of them exist, and how many steps each has."""
    span = start + tl.arange(0, SPANS)[:, None].to(tl.int64)
    size = tl.minimum(length - span * span_steps, span_steps).to(tl.float32)
    return partials_ptr + (span * lanes + lane[None, :]) * 2, (span < spans) & mask[None, :], size


@triton.jit
def _per_channel(
    pointer: tl.tensor, channel: tl.tensor, mask: tl.tensor, ABSENT: tl.constexpr
) -> tl.tensor:
    return ABSENT if pointer is None else tl.load(pointer + channel, mask, 0.0).to(tl.float32)


@triton.jit
def _blend(pointer: tl.tensor, value: tl.tensor, momentum: tl.tensor) -> None:
    old = tl.load(pointer).to(tl.float32)
    tl.debug_barrier()  # Every thread reads it, and one writes it.
    tl.store(pointer, narrow((1 - momentum) * old + momentum * value, pointer.dtype.element_ty))


@triton.jit
def _store_record(
    coefficients_ptr: tl.tensor,
    lane: tl.tensor,
    mask: tl.tensor,
    mean: tl.tensor,
    slope: tl.tensor,
    shift: tl.tensor,
    gain: tl.tensor,
) -> None:
    record_ptr = coefficients_ptr + lane * COEFFICIENTS
    tl.store(record_ptr + MEAN, mean, mask)
    tl.store(record_ptr + SLOPE, slope, mask)
    tl.store(record_ptr + SHIFT, shift, mask)
    tl.store(record_ptr + GAIN, gain, mask)
