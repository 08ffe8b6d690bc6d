"""One iteration in tiles: its buffers, its launches and its kernels.

The two-product form keeps the residual r of the codes a, and updates it from the velocity v. The
`lookahead` is the residual at the extrapolated point, a + momentum · v:

    change = v Dᵀ;  r −= change;  lookahead = r − momentum · change         `residual_kernel`
    a′ = shrink(a + momentum · v + step · lookahead D);  v = a′ − a         `step_kernel`

The Gram form keeps the correlation r D instead, and needs only `step_kernel`.

With a tolerance the iteration is *anchored*: each check leaves an accurate correlation, and r holds
only the change since then. So fp16's rounding errors shrink as the codes settle, where plain fp16
or TF32 would stall.

An fp16 operand is a pair of descriptors: its high halves, and its low halves or `None`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.tools.tensor_descriptor import TensorDescriptor

from flatout.runtime.device import DeviceFacts, device_facts
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.kernel_helpers import INTERPRETING
from flatout.runtime.tuning import Setting
from flatout.sparse_coding.solvers.arithmetic import (
    DICTIONARY_GAIN,
    damp,
    halves,
    load_constants,
    shrink,
)
from flatout.sparse_coding.solvers.operands import (
    TILE,
    Layout,
    Operands,
    ScaledChunk,
    descriptor,
    shared_launch,
)

_MOST_SPANS = 8
_FEWEST_LONG_ATOMS = 8192
_SUM_BLOCK = 1024
_ROW_TILES = tl.constexpr(16)  # So many run side by side, and share each tile of atoms through L2.

# It takes the iteration's number, its momentum, and whether a check has just anchored it.
BoundLaunch = Callable[[int, float, int], None]


class Mode(NamedTuple):
    positive: bool
    split: bool  # Operands have low halves too.
    anchored: bool  # There is a tolerance.


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    num_warps: int
    num_stages: int


# The first choice of each fits the least shared memory that a card with tensor cores has.
_SHALLOW, _DEEP = Tiles(64, 64, 32, 4, 3), Tiles(64, 64, 64, 4, 3)
_LARGE = [Tiles(128, 64, 64, 8, 3), Tiles(128, 128, 32, 8, 3), Tiles(128, 128, 64, 8, 3)]
RESIDUAL = Setting("sparse_coding.residual", [_DEEP, *_LARGE, Tiles(128, 128, 64, 8, 4)])
STEP = Setting("sparse_coding.step", [_SHALLOW, _DEEP, *_LARGE, Tiles(128, 64, 64, 8, 4)])
SPLIT_RESIDUAL = Setting("sparse_coding.split_residual", [_SHALLOW, _DEEP, *_LARGE])
SPLIT_STEP = Setting("sparse_coding.split_step", [_SHALLOW, _DEEP, *_LARGE])
_WIDE = [Tiles(128, 128, 64, 4, 3), Tiles(128, 256, 64, 8, 3), Tiles(128, 256, 64, 8, 4)]
LONG_RESIDUAL = Setting("sparse_coding.long_residual", [_DEEP, _LARGE[2], *_WIDE])
LONG_STEP = Setting("sparse_coding.long_step", [_SHALLOW, _LARGE[2], *_WIDE[:2]])
GRAM_STEP = Setting("sparse_coding.gram_step", [_SHALLOW, _DEEP, _LARGE[0]])


@dataclass(frozen=True, eq=False)
class State:
    """Everything that changes during a solve, padded to whole tiles."""

    chunk: ScaledChunk
    velocity: Tensor  # [copies, halves, rows, atoms]
    residual: Tensor  # It takes the place of `chunk.x`, unless checks will need that again.
    lookahead: Tensor | None  # [halves, rows, features]
    partials: Tensor | None
    correlation: Tensor | None
    momentum: Tensor | None  # Only anchored solves have this and the fields below.
    overshoot: Tensor | None
    origin: Tensor | None  # The row of x that each row holds, or −1.


def allocate(layout: Layout, mode: Mode, rows: int, device: torch.device) -> State:
    def buffer(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    features, atoms = layout.padded_features, layout.padded_atoms
    is_gram, half_count = layout.form == "gram", 1 + mode.split
    row_counts = range(TILE, rows + 1, TILE) if mode.anchored else [rows]
    spans = {count: _count_spans(layout, mode, count, device) for count in row_counts}
    partial_rows = max(count * parts if parts > 1 else 1 for count, parts in spans.items())
    atom_tiles = atoms // step_tiles(layout, mode, device).columns
    chunk = ScaledChunk.allocate(layout, rows, device)
    # fp32 partial sums cost a tenth of an iteration more, at 512 rows on an H200.
    partial_dtype = torch.float32 if mode.split else torch.float16
    return State(
        chunk=chunk,
        velocity=buffer(1 + is_gram, half_count, rows, atoms, dtype=torch.float16),
        residual=buffer(rows, features) if mode.anchored else chunk.x,
        lookahead=None if is_gram else buffer(half_count, rows, features, dtype=torch.float16),
        partials=None if is_gram else buffer(partial_rows, features, dtype=partial_dtype),
        correlation=buffer(rows, atoms) if is_gram or mode.anchored else None,
        momentum=buffer(rows) if mode.anchored else None,
        overshoot=buffer(rows, atom_tiles) if mode.anchored else None,
        origin=buffer(rows, dtype=torch.int64) if mode.anchored else None,
    )


def residual_tiles(layout: Layout, mode: Mode, device: torch.device) -> Tiles:
    """No choice of tiles depends on the row count, so that a new one compiles nothing."""
    if mode.split:
        return SPLIT_RESIDUAL.on(device)
    return (LONG_RESIDUAL if _is_long(layout) else RESIDUAL).on(device)


def step_tiles(layout: Layout, mode: Mode, device: torch.device) -> Tiles:
    if layout.form == "gram" or mode.split:
        return (GRAM_STEP if layout.form == "gram" else SPLIT_STEP).on(device)
    return (LONG_STEP if _is_long(layout) else STEP).on(device)


def _is_long(layout: Layout) -> bool:
    """Whether there are so many atoms that the largest tiles pay, and fit both sides whole."""
    features, atoms = layout.padded_features, layout.padded_atoms
    return atoms >= _FEWEST_LONG_ATOMS and features % (2 * TILE) == atoms % (2 * TILE) == 0


def bind_iteration(operands: Operands, mode: Mode, state: State, rows: int) -> list[BoundLaunch]:
    """The launches of one iteration on the first `rows` rows."""
    facts = device_facts(state.chunk.codes.device)
    launches = [_bind_step(operands, mode, state, rows, facts)]
    if operands.layout.form == "two products":
        launches.insert(0, _bind_residual(operands, mode, state, rows, facts))
    if mode.anchored:
        launches.append(_bind_restart(state, rows, facts))
    return launches


def iterate(launches: Sequence[BoundLaunch], momenta: Sequence[float], anchored: bool) -> None:
    for index, momentum in enumerate(momenta):
        for launch in launches:
            launch(index, momentum, int(anchored and index == 0))


def _count_spans(layout: Layout, mode: Mode, rows: int, device: torch.device) -> int:
    """Split-K: into how many spans to divide the sum over atoms, so few rows fill the card."""
    columns = max(residual_tiles(layout, mode, device).columns, TILE)
    tiles = rows * layout.padded_features // (TILE * columns)
    most = min(layout.padded_atoms // 256, _MOST_SPANS)
    multiprocessors = device_facts(device).multiprocessors
    if mode.split or not _is_long(layout):
        return max(1, min(multiprocessors // tiles, most))
    # A tile takes so long that a last wave which is half empty costs more than the partial sums.
    waves = {
        spans: ceil_div(tiles * spans, multiprocessors) / spans for spans in range(1, most + 1)
    }
    return next(spans for spans, time in waves.items() if time <= 1.1 * min(waves.values()))


def _bind_residual(
    operands: Operands, mode: Mode, state: State, rows: int, facts: DeviceFacts
) -> BoundLaunch:
    assert state.lookahead is not None
    features, atoms = operands.layout.padded_features, operands.layout.padded_atoms
    device = state.residual.device
    tiles = residual_tiles(operands.layout, mode, device)
    span = round_up(ceil_div(atoms, _count_spans(operands.layout, mode, rows, device)), tiles.depth)
    spans = ceil_div(atoms, span)
    multiply = shared_launch(residual_kernel, **tile_options(tiles), **_overlap(facts))
    add = shared_launch(
        sum_spans_kernel, MOST_SPANS=_MOST_SPANS, BLOCK=_SUM_BLOCK, **_overlap(facts)
    )
    grid = (features // tiles.columns, rows // tiles.rows, spans)
    lookahead_low = state.lookahead[1] if mode.split else None
    buffers = (state.partials, state.residual, state.lookahead[0], lookahead_low, state.momentum)
    factors = (
        *_descriptors(state.velocity[0], tiles.rows, tiles.depth),
        *_descriptors(operands.dictionary[: 1 + mode.split], tiles.columns, tiles.depth),
    )

    def run(index: int, momentum: float, at_anchor: int) -> None:
        multiply(*buffers, *factors, momentum, at_anchor, rows, features, atoms, span, grid=grid)
        if spans > 1:
            blocks = rows * features // _SUM_BLOCK
            add(*buffers, momentum, at_anchor, rows, features, spans, grid=(blocks,))

    return run


def _bind_step(
    operands: Operands, mode: Mode, state: State, rows: int, facts: DeviceFacts
) -> BoundLaunch:
    layout = operands.layout
    tiles = step_tiles(layout, mode, state.residual.device)
    is_split = mode.split or operands.gram is not None
    launch = shared_launch(
        step_kernel,
        POSITIVE=mode.positive,
        # Split products and large tiles leave no registers to hold the state meanwhile.
        LOAD_EARLY=not is_split and tiles.rows * tiles.columns < TILE**2,
        **tile_options(tiles),
        **_overlap(facts),
    )
    grid = (layout.padded_atoms // tiles.columns, rows // tiles.rows)
    tile = tiles.rows, tiles.columns

    def bind(left: Tensor, right: Tensor, velocity: Tensor, following: Tensor | None) -> Any:
        return (
            *(state.chunk.constants, state.chunk.lam, state.chunk.scale),
            *(state.momentum, state.overshoot),
            *_descriptors(left, tiles.rows, tiles.depth),
            *_descriptors(right, tiles.depth, tiles.columns),
            descriptor(state.chunk.codes, *tile),
            descriptor(state.correlation, *tile),
            *_descriptors(velocity, *tile),
            *((None, None) if following is None else _descriptors(following, *tile)),
        )

    if operands.gram is not None:
        even, odd = state.velocity
        bound = [bind(even, operands.gram, even, odd), bind(odd, operands.gram, odd, even)]
        depth, gain = layout.padded_atoms, layout.gram_gain
    else:
        assert state.lookahead is not None
        dictionary = operands.dictionary[: 1 + mode.split]
        bound = [bind(state.lookahead, dictionary, state.velocity[0], None)]
        depth, gain = layout.padded_features, DICTIONARY_GAIN.value

    def run(index: int, momentum: float, at_anchor: int) -> None:
        launch(*bound[index % len(bound)], momentum, at_anchor, depth, 1 / gain, grid=grid)

    return run


def _bind_restart(state: State, rows: int, facts: DeviceFacts) -> BoundLaunch:
    overshoot, momentum = state.overshoot, state.momentum
    assert overshoot is not None
    launch = shared_launch(restart_kernel, ROWS=16, BLOCK=32, **_overlap(facts))
    return lambda *_: launch(overshoot, momentum, overshoot.shape[1], grid=(rows // 16,))


def tile_options(tiles: Tiles) -> dict[str, int]:
    return {
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
        "num_warps": tiles.num_warps,
        "num_stages": tiles.num_stages,
    }


def _overlap(facts: DeviceFacts) -> dict[str, bool]:
    """Programmatic dependent launch, which starts a kernel while the previous one still runs."""
    if facts.capability >= (9, 0) and facts.is_nvidia:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


def _descriptors(split: Tensor, *block: int) -> tuple[TensorDescriptor | None, ...]:
    return descriptor(split[0], *block), descriptor(split[1] if len(split) > 1 else None, *block)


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
def product(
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
    lookahead_high_ptr: tl.tensor,
    lookahead_low_ptr: tl.tensor,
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
    tl.store(lookahead_high_ptr + offsets, high)
    if lookahead_low_ptr is not None:
        tl.store(lookahead_low_ptr + offsets, low)


@triton.jit(do_not_specialize=["at_anchor"])
def residual_kernel(
    partials_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    lookahead_high_ptr: tl.tensor,
    lookahead_low_ptr: tl.tensor,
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
    change = product(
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
            change, tile_rows, offsets, residual_ptr, lookahead_high_ptr, lookahead_low_ptr,
            momentum_ptr, momentum, at_anchor,
        )  # fmt: skip


@triton.jit(do_not_specialize=["at_anchor", "spans"])
def sum_spans_kernel(
    partials_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    lookahead_high_ptr: tl.tensor,
    lookahead_low_ptr: tl.tensor,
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
        change, offsets // features, offsets, residual_ptr, lookahead_high_ptr, lookahead_low_ptr,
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
    LOAD_EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Multiplies lookahead by dictionary, or velocity by Gram matrix, and takes the step.

    The Gram form writes to a second velocity, because other programs still read the first.
    """
    column_tile, row_tile, column_tiles = tl.program_id(0), tl.program_id(1), tl.num_programs(0)
    row_tile, column_tile = tl.swizzle2d(
        row_tile, column_tile, tl.num_programs(1), column_tiles, _ROW_TILES
    )
    column, row = column_tile * COLUMNS, row_tile * ROWS
    tile_rows = row + tl.arange(0, ROWS)
    is_gram: tl.constexpr = next_velocity_high is not None
    if LOAD_EARLY:
        old, velocity = _load_state(codes, velocity_high, velocity_low, row, column)
    _follow_previous_kernel(OVERLAP)
    descent = inverse_gain * product(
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
    if not LOAD_EARLY:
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
        tl.store(overshoot_ptr + tile_rows * column_tiles + column_tile, overshoot)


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
