"""One iteration in tiles, with every matrix padded to whole tiles.

The two-product form keeps the residual r of the codes a, and updates it from the velocity v:

    change = v Dᵀ;  r −= change;  probe = r − momentum · change         `residual_kernel`
    a′ = shrink(a + momentum · v + step · probe D);  v = a′ − a          `step_kernel`

The Gram form keeps the correlation r D instead, and needs only `step_kernel`.

With a tolerance the iteration is *anchored*: each check leaves an accurate correlation, and r holds
only the change since then. So fp16's rounding errors shrink as the codes settle.

An fp16 operand is a pair of descriptors: its high halves, and its low halves or `None`.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from flatout.runtime.kernel_helpers import INTERPRETING
from flatout.sparse_coding.kernels.arithmetic import (
    DICTIONARY_GAIN,
    damp,
    halves,
    load_constants,
    shrink,
)


@triton.jit
def _follow_previous_kernel(OVERLAP: tl.constexpr) -> None:
    """Code above this call runs beside the previous kernel, but after the one before that."""
    if OVERLAP and not INTERPRETING:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _load_right(
    right: tl.tensor_descriptor, inner: tl.tensor, column: tl.tensor, TRANSPOSE: tl.constexpr
) -> tl.tensor:
    return right.load([column, inner]).T if TRANSPOSE else right.load([inner, column])


@triton.jit
def _product(
    left_high: tl.tensor_descriptor,
    left_low: tl.tensor_descriptor,
    right_high: tl.tensor_descriptor,
    right_low: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    TRANSPOSE: tl.constexpr,
) -> tl.tensor:
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    # Tensor cores truncate each partial sum, so the small terms get a sum of their own.
    small = total
    for inner in range(start, stop, DEPTH):
        left = left_high.load([row, inner])
        right = _load_right(right_high, inner, column, TRANSPOSE)
        total = tl.dot(left, right, total)
        if right_low is not None:
            small = tl.dot(left, _load_right(right_low, inner, column, TRANSPOSE), small)
        if left_low is not None:
            small = tl.dot(left_low.load([row, inner]), right, small)
    if right_low is not None:
        total += small
    return total


@triton.jit
def _store_halves(
    high: tl.tensor_descriptor,
    low: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
    values: tl.tensor,
) -> None:
    high_values, low_values = halves(values)
    high.store([row, column], high_values)
    if low is not None:
        low.store([row, column], low_values)


@triton.jit
def _update_residual(
    change: tl.tensor,
    row: tl.tensor,
    offsets: tl.tensor,
    residual_ptr: tl.tensor,
    probe_high_ptr: tl.tensor,
    probe_low_ptr: tl.tensor,
    momentum_ptr: tl.tensor,
    momentum: tl.tensor,
    at_anchor: tl.tensor,
) -> None:
    residual = tl.load(residual_ptr + offsets) - change
    if momentum_ptr is not None:
        momentum = tl.load(momentum_ptr + row)
        residual = tl.where(at_anchor != 0, 0.0, residual)
    tl.store(residual_ptr + offsets, residual)
    high, low = halves(residual - momentum * change)
    tl.store(probe_high_ptr + offsets, high)
    if probe_low_ptr is not None:
        tl.store(probe_low_ptr + offsets, low)


@triton.jit(do_not_specialize=["at_anchor"])
def residual_kernel(
    partials_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    probe_high_ptr: tl.tensor,
    probe_low_ptr: tl.tensor,
    momentum_ptr: tl.tensor,
    velocity_high: tl.tensor_descriptor,
    velocity_low: tl.tensor_descriptor,
    dictionary_high: tl.tensor_descriptor,
    dictionary_low: tl.tensor_descriptor,
    momentum: tl.tensor,
    at_anchor: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    atoms: tl.tensor,
    span: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The grid's last axis divides the atoms into spans, which `sum_spans_kernel` then adds."""
    column, row, part = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS, tl.program_id(2)
    _follow_previous_kernel(OVERLAP)
    start, stop = part * span, tl.minimum((part + 1) * span, atoms)
    change = _product(
        velocity_high, velocity_low, dictionary_high, dictionary_low,
        row, column, start, stop, ROWS, COLUMNS, DEPTH, TRANSPOSE=True,
    )  # fmt: skip
    change *= 1 / DICTIONARY_GAIN

    tile_rows = row + tl.arange(0, ROWS)[:, None]
    offsets = tile_rows * features + column + tl.arange(0, COLUMNS)[None, :]
    if tl.num_programs(2) > 1:
        tl.store(partials_ptr + part * rows * features + offsets, change)
    else:
        _update_residual(
            change, tile_rows, offsets, residual_ptr, probe_high_ptr, probe_low_ptr,
            momentum_ptr, momentum, at_anchor,
        )  # fmt: skip


@triton.jit(do_not_specialize=["at_anchor", "spans"])
def sum_spans_kernel(
    partials_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    probe_high_ptr: tl.tensor,
    probe_low_ptr: tl.tensor,
    momentum_ptr: tl.tensor,
    momentum: tl.tensor,
    at_anchor: tl.tensor,
    rows: tl.tensor,
    features: tl.tensor,
    spans: tl.tensor,
    MOST_SPANS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Adds in a fixed order. Atomics would make each run's result differ."""
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    _follow_previous_kernel(OVERLAP)
    change = tl.zeros((BLOCK,), tl.float32)
    for part in tl.static_range(MOST_SPANS):
        # A block, because Triton 3.9's interpreter cannot broadcast a comparison of scalars.
        exists = tl.full((BLOCK,), part, tl.int32) < spans
        change += tl.load(partials_ptr + part * rows * features + offsets, exists, 0)
    _update_residual(
        change, offsets // features, offsets, residual_ptr, probe_high_ptr, probe_low_ptr,
        momentum_ptr, momentum, at_anchor,
    )  # fmt: skip


@triton.jit
def _load_state(
    codes: tl.tensor_descriptor,
    velocity_high: tl.tensor_descriptor,
    velocity_low: tl.tensor_descriptor,
    row: tl.tensor,
    column: tl.tensor,
) -> tuple[tl.tensor, tl.tensor]:
    velocity = velocity_high.load([row, column])
    if velocity_low is not None:
        velocity = velocity.to(tl.float32) + velocity_low.load([row, column]).to(tl.float32)
    return codes.load([row, column]), velocity


@triton.jit(do_not_specialize=["at_anchor"])
def step_kernel(
    constants_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    momentum_ptr: tl.tensor,
    overshoot_ptr: tl.tensor,
    left_high: tl.tensor_descriptor,
    left_low: tl.tensor_descriptor,
    right_high: tl.tensor_descriptor,
    right_low: tl.tensor_descriptor,
    codes: tl.tensor_descriptor,
    correlation: tl.tensor_descriptor,
    velocity_high: tl.tensor_descriptor,
    velocity_low: tl.tensor_descriptor,
    next_velocity_high: tl.tensor_descriptor,
    next_velocity_low: tl.tensor_descriptor,
    momentum: tl.tensor,
    at_anchor: tl.tensor,
    depth: tl.tensor,
    inverse_gain: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    POSITIVE: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiplies probe by dictionary, or velocity by Gram matrix, and takes the step.

    The Gram form writes to a second velocity, because other programs still read the first.
    """
    column, row = tl.program_id(0) * COLUMNS, tl.program_id(1) * ROWS
    tile_rows = row + tl.arange(0, ROWS)
    is_gram: tl.constexpr = next_velocity_high is not None
    load_early: tl.constexpr = right_low is None  # Split products leave no registers for it.
    if load_early:
        old, velocity = _load_state(codes, velocity_high, velocity_low, row, column)
    _follow_previous_kernel(OVERLAP)
    descent = inverse_gain * _product(
        left_high, left_low, right_high, right_low,
        row, column, 0, depth, ROWS, COLUMNS, DEPTH, TRANSPOSE=False,
    )  # fmt: skip
    if momentum_ptr is not None:
        momentum = tl.load(momentum_ptr + tile_rows)[:, None]
    if is_gram:
        running = correlation.load([row, column]) - tl.where(at_anchor != 0, 0.0, descent)
        correlation.store([row, column], running)
        descent = running - momentum * descent
    elif correlation is not None:
        descent += correlation.load([row, column])
    if not load_early:
        old, velocity = _load_state(codes, velocity_high, velocity_low, row, column)

    _, step, l2 = load_constants(constants_ptr)
    row_step = step / tl.load(row_scale_ptr + tile_rows)
    threshold = row_step[:, None] * tl.load(lam_ptr + column + tl.arange(0, COLUMNS))[None, :]
    point = old + momentum * velocity.to(tl.float32)
    new = damp(shrink(point + step * descent, threshold, POSITIVE), step, l2)
    codes.store([row, column], new)
    if is_gram:
        _store_halves(next_velocity_high, next_velocity_low, row, column, new - old)
    else:
        _store_halves(velocity_high, velocity_low, row, column, new - old)
    if overshoot_ptr is not None:
        overshoot = tl.sum((point - new) * (new - old), 1)
        tl.store(overshoot_ptr + tile_rows * tl.num_programs(0) + tl.program_id(0), overshoot)


@triton.jit
def restart_kernel(
    overshoot_ptr: tl.tensor,
    momentum_ptr: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Momentum is 1, but 0 for a row whose last move went uphill."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    _follow_previous_kernel(OVERLAP)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for start in range(0, tiles, BLOCK):
        tile = start + tl.arange(0, BLOCK)[None, :]
        total += tl.load(overshoot_ptr + row[:, None] * tiles + tile, tile < tiles, 0)
    tl.store(momentum_ptr + row, tl.where(tl.sum(total, 1) > 0, 0.0, 1.0))
