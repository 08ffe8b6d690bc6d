"""The tiled solver's buffers, and the launches that advance them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from flatout.runtime.device import DeviceFacts, device_facts
from flatout.runtime.integers import ceil_div, round_up
from flatout.sparse_coding.kernels import iteration as kernels
from flatout.sparse_coding.kernels.arithmetic import DICTIONARY_GAIN
from flatout.sparse_coding.operands import TILE, Layout, Operands, Rows, describe, shared_launch

_MOST_SPANS = 8
_SUM_BLOCK = 1024

# Takes the iteration's number, its momentum, and whether a check has just anchored it.
Stage = Callable[[int, float, int], None]


class Mode(NamedTuple):
    positive: bool
    split: bool  # Operands have low halves too.
    anchored: bool  # There is a tolerance.


class Tiles(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


@dataclass(frozen=True, eq=False)
class State:
    """Everything that changes during a solve, padded to whole tiles."""

    rows: Rows
    velocity: Tensor  # [copies, halves, rows, atoms]
    residual: Tensor  # It takes the place of `rows.x`, unless checks will need that again.
    probe: Tensor | None  # [halves, rows, features]
    partials: Tensor | None
    correlation: Tensor | None
    momentum: Tensor | None  # Only anchored solves have this and the fields below.
    overshoot: Tensor | None
    origin: Tensor | None  # The row of x that each row holds, or −1.


def allocate(layout: Layout, mode: Mode, rows: int, device: torch.device) -> State:
    def buffer(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    features, atoms = layout.padded_features, layout.padded_atoms
    is_gram, halves = layout.form == "gram", 1 + mode.split
    facts = device_facts(device)
    row_counts = range(TILE, rows + 1, TILE) if mode.anchored else [rows]
    spans = {count: _count_spans(layout, count, facts) for count in row_counts}
    partial_rows = max(count * parts if parts > 1 else 1 for count, parts in spans.items())
    atom_tiles = atoms // step_tiles(layout, mode, facts).columns
    loaded = Rows.allocate(layout, rows, device)
    # fp32 partial sums cost a tenth of an iteration more, at 512 rows on an H200.
    partial_dtype = torch.float32 if mode.split else torch.float16
    return State(
        rows=loaded,
        velocity=buffer(1 + is_gram, halves, rows, atoms, dtype=torch.float16),
        residual=buffer(rows, features) if mode.anchored else loaded.x,
        probe=None if is_gram else buffer(halves, rows, features, dtype=torch.float16),
        partials=None if is_gram else buffer(partial_rows, features, dtype=partial_dtype),
        correlation=buffer(rows, atoms) if is_gram or mode.anchored else None,
        momentum=buffer(rows) if mode.anchored else None,
        overshoot=buffer(rows, atom_tiles) if mode.anchored else None,
        origin=buffer(rows, dtype=torch.int64) if mode.anchored else None,
    )


def residual_tiles(mode: Mode, facts: DeviceFacts) -> Tiles:
    """No choice of tiles depends on the row count, so that a new one compiles nothing."""
    if facts.capability != (9, 0):
        return Tiles(64, 64, 32 if mode.split else 64, 4, 3)
    return Tiles(128, 128, 64, 8, 3 if mode.split else 4)


def step_tiles(layout: Layout, mode: Mode, facts: DeviceFacts) -> Tiles:
    if facts.capability != (9, 0):
        return Tiles(64, 64, 32, 4, 3)
    if layout.form == "gram":
        return Tiles(64, 64, 64, 4, 3)
    return Tiles(128, 128, 64, 8, 3) if mode.split else Tiles(128, 64, 64, 8, 4)


def build_stages(operands: Operands, mode: Mode, state: State, rows: int) -> list[Stage]:
    """The launches of one iteration on the first `rows` rows."""
    facts = device_facts(state.rows.codes.device)
    stages = [_step_stage(operands, mode, state, rows, facts)]
    if operands.layout.form == "two products":
        stages.insert(0, _residual_stage(operands, mode, state, rows, facts))
    if mode.anchored:
        stages.append(_restart_stage(state, rows, facts))
    return stages


def iterate(stages: Sequence[Stage], momenta: Sequence[float], anchored: bool) -> None:
    for index, momentum in enumerate(momenta):
        for stage in stages:
            stage(index, momentum, int(anchored and index == 0))


def _count_spans(layout: Layout, rows: int, facts: DeviceFacts) -> int:
    """Into how many spans to divide the residual's long sum, so that few rows fill the card."""
    tiles = rows * layout.padded_features // TILE**2
    return max(1, min(facts.multiprocessors // tiles, layout.padded_atoms // 256, _MOST_SPANS))


def _residual_stage(
    operands: Operands, mode: Mode, state: State, rows: int, facts: DeviceFacts
) -> Stage:
    assert state.probe is not None
    features, atoms = operands.layout.padded_features, operands.layout.padded_atoms
    tiles = residual_tiles(mode, facts)
    span = round_up(ceil_div(atoms, _count_spans(operands.layout, rows, facts)), tiles.depth)
    spans = ceil_div(atoms, span)
    multiply = shared_launch(kernels.residual_kernel, **_tile_options(tiles), **_overlap(facts))
    add = shared_launch(
        kernels.sum_spans_kernel, MOST_SPANS=_MOST_SPANS, BLOCK=_SUM_BLOCK, **_overlap(facts)
    )
    grid = (features // tiles.columns, rows // tiles.rows, spans)
    probe_low = state.probe[1] if mode.split else None
    buffers = (state.partials, state.residual, state.probe[0], probe_low, state.momentum)
    factors = (
        *_describe_halves(state.velocity[0], tiles.rows, tiles.depth),
        *_describe_halves(operands.dictionary[: 1 + mode.split], tiles.columns, tiles.depth),
    )

    def run(index: int, momentum: float, at_anchor: int) -> None:
        multiply(*buffers, *factors, momentum, at_anchor, rows, features, atoms, span, grid=grid)
        if spans > 1:
            blocks = rows * features // _SUM_BLOCK
            add(*buffers, momentum, at_anchor, rows, features, spans, grid=(blocks,))

    return run


def _step_stage(
    operands: Operands, mode: Mode, state: State, rows: int, facts: DeviceFacts
) -> Stage:
    layout = operands.layout
    tiles = step_tiles(layout, mode, facts)
    launch = shared_launch(
        kernels.step_kernel, POSITIVE=mode.positive, **_tile_options(tiles), **_overlap(facts)
    )
    grid = (layout.padded_atoms // tiles.columns, rows // tiles.rows)
    tile = tiles.rows, tiles.columns

    def bind(left: Tensor, right: Tensor, velocity: Tensor, following: Tensor | None) -> Any:
        return (
            *(state.rows.constants, state.rows.lam, state.rows.scale),
            *(state.momentum, state.overshoot),
            *_describe_halves(left, tiles.rows, tiles.depth),
            *_describe_halves(right, tiles.depth, tiles.columns),
            describe(state.rows.codes, *tile),
            describe(state.correlation, *tile),
            *_describe_halves(velocity, *tile),
            *((None, None) if following is None else _describe_halves(following, *tile)),
        )

    if operands.gram is not None:
        even, odd = state.velocity
        bound = [bind(even, operands.gram, even, odd), bind(odd, operands.gram, odd, even)]
        depth, gain = layout.padded_atoms, layout.gram_gain
    else:
        assert state.probe is not None
        bound = [bind(state.probe, operands.dictionary[: 1 + mode.split], state.velocity[0], None)]
        depth, gain = layout.padded_features, DICTIONARY_GAIN.value

    def run(index: int, momentum: float, at_anchor: int) -> None:
        launch(*bound[index % len(bound)], momentum, at_anchor, depth, 1 / gain, grid=grid)

    return run


def _restart_stage(state: State, rows: int, facts: DeviceFacts) -> Stage:
    overshoot, momentum = state.overshoot, state.momentum
    assert overshoot is not None
    launch = shared_launch(kernels.restart_kernel, ROWS=16, BLOCK=32, **_overlap(facts))
    return lambda *_: launch(overshoot, momentum, overshoot.shape[1], grid=(rows // 16,))


def _tile_options(tiles: Tiles) -> dict[str, int]:
    return {
        "ROWS": tiles.rows,
        "COLUMNS": tiles.columns,
        "DEPTH": tiles.depth,
        "num_warps": tiles.warps,
        "num_stages": tiles.stages,
    }


def _overlap(facts: DeviceFacts) -> dict[str, bool]:
    """Programmatic dependent launch, which starts a kernel while the previous one still runs."""
    if facts.capability >= (9, 0) and facts.is_nvidia:
        return {"OVERLAP": True, "launch_pdl": True}
    return {"OVERLAP": False}


def _describe_halves(halves: Tensor, *block: int) -> tuple[TensorDescriptor | None, ...]:
    return describe(halves[0], *block), describe(halves[1] if len(halves) > 1 else None, *block)
