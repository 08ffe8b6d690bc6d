"""The kernels behind `layer_norm` and `rms_norm`, which hold each row in registers."""

import triton
import triton.language as tl

from flatout.ops.tiles import LANE, inside, offsets
from flatout.ops.walks import Walk, lane_sums, locate, positions, present, read, write

# The tensors of a walk. Biases lie as weights do, and each row has two statistics.
SOURCE, TARGET, WEIGHT, PER_LANE, GRAD = map(tl.constexpr, range(5))


@triton.jit
def normalize_rows_kernel(
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    target_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    eps: tl.float32,
    walk: Walk,
    CENTRES: tl.constexpr,
) -> None:
    """`statistics_ptr` gets each row's mean, and the reciprocal of its deviation."""
    _, lane = locate(walk, tl.program_id(0))
    values = read(source_ptr, SOURCE, walk, lane, 0).to(tl.float32)
    mean = tl.zeros(lane.shape, tl.float32)
    if CENTRES:
        mean = _row_means(values, walk)
        values = tl.where(present(walk, lane, 0), values - mean, 0.0)
    scale = tl.rsqrt(_row_means(values * values, walk) + eps)
    record_ptr = statistics_ptr + 2 * offsets(walk.lanes, lane, PER_LANE)
    tl.store(record_ptr, mean, inside(walk.lanes, lane))
    tl.store(record_ptr + 1, scale, inside(walk.lanes, lane))

    values *= scale
    if weight_ptr is not None:
        values *= read(weight_ptr, WEIGHT, walk, lane, 0).to(tl.float32)
    if bias_ptr is not None:
        values += read(bias_ptr, WEIGHT, walk, lane, 0).to(tl.float32)
    write(target_ptr, TARGET, walk, lane, 0, values)


@triton.jit
def row_gradients_kernel(
    grad_ptr: tl.tensor,
    source_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    target_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    walk: Walk,
    CENTRES: tl.constexpr,
) -> None:
    """Programs take blocks of rows in turn, and each sums its own for the weight and the bias.

    `partials_ptr` is [programs, 2, width], or without `CENTRES` has no row for the bias.
    """
    for_weight = tl.zeros((walk.groups, walk.items, walk.width), tl.float32)
    for_bias = for_weight
    for block in range(tl.program_id(0), walk.lane_blocks, tl.num_programs(0)):
        _, lane = locate(walk, tl.cast(block, tl.int32))
        grad = read(grad_ptr, GRAD, walk, lane, 0).to(tl.float32)
        values = read(source_ptr, SOURCE, walk, lane, 0).to(tl.float32)
        record_ptr = statistics_ptr + 2 * offsets(walk.lanes, lane, PER_LANE)
        mean = tl.load(record_ptr, inside(walk.lanes, lane), 0.0)
        scale = tl.load(record_ptr + 1, inside(walk.lanes, lane), 0.0)
        normal = tl.where(present(walk, lane, 0), (values - mean) * scale, 0.0)
        if partials_ptr is not None:
            for_weight += grad * normal
            if CENTRES:
                for_bias += grad
        if target_ptr is not None:
            if weight_ptr is not None:
                grad *= read(weight_ptr, WEIGHT, walk, lane, 0).to(tl.float32)
            result = grad - normal * _row_means(grad * normal, walk)
            if CENTRES:
                result -= _row_means(grad, walk)
            write(target_ptr, TARGET, walk, lane, 0, result * scale)

    if partials_ptr is not None:
        step, width = positions(walk, 0, 0), walk.steps.length
        sums_ptr = partials_ptr + tl.program_id(0) * (2 if CENTRES else 1) * width
        sums_ptr += offsets(walk.steps, step, WEIGHT)
        tl.store(sums_ptr, tl.sum(for_weight, LANE, keep_dims=True), step < width)
        if CENTRES:
            tl.store(sums_ptr + width, tl.sum(for_bias, LANE, keep_dims=True), step < width)


@triton.jit
def _row_means(values: tl.tensor, walk: Walk) -> tl.tensor:
    """A correctly rounded quotient leaves nothing of a constant row once its mean is taken off."""
    return tl.div_rn(lane_sums(values), tl.cast(walk.steps.length, tl.float32))
