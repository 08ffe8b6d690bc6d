"""The kernels behind `layer_norm` and `rms_norm`, which hold each row in registers."""

import triton
import triton.language as tl

from flatout.ops.tiles import LANE, inside, offsets
from flatout.ops.walks import Walk, lane_sums, locate, positions, present, read, read_shared, write
from flatout.runtime.kernel_helpers import narrow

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
        values *= read_shared(weight_ptr, WEIGHT, walk).to(tl.float32)
    if bias_ptr is not None:
        values += read_shared(bias_ptr, WEIGHT, walk).to(tl.float32)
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
    STAGES: tl.constexpr,
) -> None:
    """Programs take blocks of rows in turn, and each sums its own for the weight and the bias.

    `partials_ptr` is [2, programs, width], or without `CENTRES` has no part for the bias.
    """
    for_weight = tl.zeros((walk.groups, walk.items, walk.width), tl.float32)
    for_bias = for_weight
    for block in tl.range(
        tl.program_id(0), walk.lane_blocks, tl.num_programs(0), num_stages=STAGES
    ):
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
                grad *= read_shared(weight_ptr, WEIGHT, walk).to(tl.float32)
            result = grad - normal * _row_means(grad * normal, walk)
            if CENTRES:
                result -= _row_means(grad, walk)
            write(target_ptr, TARGET, walk, lane, 0, result * scale)

    if partials_ptr is not None:
        step, width = positions(walk, 0, 0), walk.steps.length
        sums_ptr = partials_ptr + tl.program_id(0) * width + offsets(walk.steps, step, WEIGHT)
        tl.store(sums_ptr, tl.sum(for_weight, LANE, keep_dims=True), step < width)
        if CENTRES:
            sums_ptr += tl.num_programs(0) * width
            tl.store(sums_ptr, tl.sum(for_bias, LANE, keep_dims=True), step < width)


@triton.jit(do_not_specialize=["rows"])
def sum_partials_kernel(
    partials_ptr: tl.tensor,
    for_weight_ptr: tl.tensor,
    for_bias_ptr: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Sum [2, rows, width] into the gradients of the weight and the bias. Either may be None."""
    blocks = tl.cdiv(width, COLUMNS)
    part = (tl.program_id(0) // blocks + (for_weight_ptr is None)).to(tl.int64)
    column = tl.program_id(0) % blocks * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, rows, ROWS):
        row = start + tl.arange(0, ROWS)[:, None]
        at = (part * rows + row) * width + column[None, :]
        sums += tl.load(partials_ptr + at, (row < rows) & (column < width)[None, :], 0.0)
    total = tl.sum(sums, 0)
    if part == 0:
        store_if_wanted(for_weight_ptr, column, total, column < width)
    else:
        store_if_wanted(for_bias_ptr, column, total, column < width)


@triton.jit
def store_if_wanted(pointer: tl.tensor, at: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointer is not None:
        tl.store(pointer + at, narrow(values, pointer.dtype.element_ty), mask)


@triton.jit
def _row_means(values: tl.tensor, walk: Walk) -> tl.tensor:
    """A correctly rounded quotient leaves nothing of a constant row once its mean is taken off."""
    return tl.div_rn(lane_sums(values), tl.cast(walk.steps.length, tl.float32))
