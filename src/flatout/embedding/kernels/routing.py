"""The kernels of `routes.py`: finding the dense rows, pooling them, and their gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.embedding import routes
from flatout.embedding.cache import MULTIPLIERS
from flatout.embedding.inputs import Batch, Spec
from flatout.embedding.kernels.sorting import bounded, last_at_most, nan_if_faulty
from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

ROUTE_WORDS = tl.constexpr(routes.ROUTE_WORDS)
GAIN = tl.constexpr(routes.GAIN)
_ROUTE_BLOCK = 256
_TILE = 2048
_STRIPES = 64


@triton.jit(
    do_not_specialize=[
        "lookups",
        "samples",
        "bag_length",
        "features",
        "cached",
        "size",
        "count_cells",
        "recent_cells",
    ]
)
def route_kernel(
    routes_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    cached_keys_ptr: tl.tensor,
    cached_slots_ptr: tl.tensor,
    train_ids_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    places_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    recent_ptr: tl.tensor,
    lookups: tl.tensor,
    samples: tl.tensor,
    bag_length: tl.tensor,
    features: tl.tensor,
    cached: tl.tensor,
    size: tl.tensor,
    count_cells: tl.tensor,
    recent_cells: tl.tensor,
    own_features: tl.tensor,
    MULTIPLIERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`routes.route`, and `Sketch.count`."""
    position = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    present = position < lookups
    bags = samples * features
    if offsets_ptr is None:
        bag, length = position // bag_length, bag_length
    else:
        bag = last_at_most(offsets_ptr, position, bags)
        length = tl.load(offsets_ptr + bag + 1, mask=bag < bags, other=0) - tl.load(
            offsets_ptr + bag
        )
    feature = bag // tl.maximum(samples, 1)
    live = present & (bag < bags)
    entry_ptr = routes_ptr + feature * ROUTE_WORDS
    place = tl.load(entry_ptr, mask=live, other=-1).to(tl.int32)
    ids = tl.load(ids_ptr + position, mask=present, other=0).to(tl.int64)
    is_good = (place >= 0) & (ids >= 0) & (ids < tl.load(entry_ptr + 1, mask=live, other=0))
    is_leading = ids < tl.load(entry_ptr + 2, mask=live, other=0)
    slot = tl.where(is_good & is_leading, tl.load(entry_ptr + 3, mask=live, other=0) + ids, -1)
    key = tl.where(is_good & ~is_leading, tl.load(entry_ptr + 4, mask=live, other=0) + ids, -1)
    if cached_keys_ptr is not None:  # noqa: SIM102
        if tl.max(key) >= 0:
            index = last_at_most(cached_keys_ptr, key, cached)
            is_hit = (key >= 0) & (tl.load(cached_keys_ptr + index) == key)
            slot = tl.where(is_hit, tl.load(cached_slots_ptr + index, mask=is_hit, other=0), slot)
    slot = tl.where((slot >= 0) & (slot < size), slot, -1)  # The slots may come from a bad file.

    scale = tl.full((BLOCK,), 1.0, tl.float32)
    if weights_ptr is not None:
        scale = tl.load(weights_ptr + position, mask=present, other=0.0).to(tl.float32)
    is_mean = tl.load(entry_ptr + 5, mask=live, other=0) != 0
    scale /= tl.where(is_mean, length, 1).to(tl.float32)
    tl.store(train_ids_ptr + position, tl.where(slot < 0, ids, 0), mask=present)
    tl.store(scales_ptr + position, tl.where(slot < 0, scale * GAIN, scale), mask=present)
    tl.store(places_ptr + position, slot.to(tl.int32), mask=present)
    target = (bag - feature * samples) * own_features + place
    tl.store(places_ptr + tl.cast(lookups, tl.int64) + position, target, mask=present)
    if counts_ptr is not None:
        for row in tl.static_range(len(MULTIPLIERS)):
            hashed = ((key * MULTIPLIERS[row] >> 32) & 0x7FFFFFFF).to(tl.int32)
            cell = row * count_cells + hashed % count_cells
            tl.atomic_add(counts_ptr + cell, 1, mask=key >= 0, sem="relaxed")
            if row == 0:
                is_kept = (key >= 0) & (slot < 0) & (position % (1 + lookups // recent_cells) == 0)
                tl.store(recent_ptr + hashed % recent_cells, key, mask=is_kept)


@triton.jit(do_not_specialize=["lookups", "samples", "bag_length", "features"])
def gather_kernel(
    status_ptr: tl.tensor,
    routes_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    places_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    output_ptr: tl.tensor,
    lookups: tl.tensor,
    samples: tl.tensor,
    bag_length: tl.tensor,
    features: tl.tensor,
    own_features: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Fill the output with each bag's sum of dense rows. A program has bags of one feature."""
    feature = tl.program_id(0) % features
    place = tl.load(routes_ptr + feature * ROUTE_WORDS)
    if place < 0:
        return
    sample = tl.program_id(0) // features * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    present = sample < samples
    bag = feature * samples + sample
    if offsets_ptr is None:
        start, length, longest = bag * bag_length, tl.where(present, bag_length, 0), bag_length
    else:
        start = bounded(tl.load(offsets_ptr + bag, mask=present, other=0), lookups)
        length = bounded(tl.load(offsets_ptr + bag + 1, mask=present, other=0), lookups) - start
        longest = tl.max(length)
    output_ptr += (sample.to(tl.int64) * own_features + place) * WIDTH
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        total = tl.zeros((BLOCK_ROWS, BLOCK_WIDTH), tl.float32)
        for step in range(longest):
            slot = tl.load(places_ptr + start + step, mask=step < length, other=-1).to(tl.int64)
            scale = tl.load(scales_ptr + start + step, mask=step < length, other=0.0)
            row = tl.load(weight_ptr + slot * WIDTH + column, (slot >= 0) & (column < WIDTH), 0.0)
            total += row.to(tl.float32) * tl.where(slot >= 0, scale, 0.0)
        total = nan_if_faulty(status_ptr, total)
        tl.store(output_ptr + column, total, mask=present & (column < WIDTH))


@triton.jit(do_not_specialize=["lookups"])
def scatter_kernel(
    status_ptr: tl.tensor,
    places_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    lookups: tl.tensor,
    WIDTH: tl.constexpr,
    STRIPES: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Add each look-up's gradient to its dense row.

    Programs that run together lie far apart, or all would queue for the few rows of a small table.
    """
    block = tl.program_id(0) % STRIPES * (tl.num_programs(0) // STRIPES)
    block += tl.program_id(0) // STRIPES
    position = block.to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    slot = tl.load(places_ptr + position, mask=position < lookups, other=-1).to(tl.int64)
    target = tl.load(places_ptr + lookups + position, mask=position < lookups, other=0).to(tl.int64)
    scale = nan_if_faulty(status_ptr, tl.load(scales_ptr + position, position < lookups, 0.0))
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        inside = (slot >= 0) & (column < WIDTH)
        gradient = tl.load(gradient_ptr + target * WIDTH + column, mask=inside, other=0.0)
        tl.atomic_add(sums_ptr + slot * WIDTH + column, gradient * scale, inside, sem="relaxed")


class Routed(NamedTuple):
    """As `routes.Routed`. `places` holds the slots, and then the targets."""

    ids: Tensor
    scales: Tensor
    places: Tensor


class RoutingPlan:
    """The launches for one width and one combination of dtypes. Tensors must be contiguous."""

    def __init__(self, spec: Spec, width: int) -> None:
        block_width = min(next_power_of_2(width), 128)
        self._spec, self._block_rows = spec, min(_TILE // block_width, 128)
        tile = {"WIDTH": width, "BLOCK_ROWS": self._block_rows, "BLOCK_WIDTH": block_width}
        self._route = Launch(
            route_kernel, own_features=spec.own_tables, MULTIPLIERS=MULTIPLIERS, BLOCK=_ROUTE_BLOCK
        )
        self._gather = Launch(gather_kernel, own_features=spec.own_tables, **tile)
        self._scatter = Launch(scatter_kernel, STRIPES=_STRIPES, **tile)

    def route(
        self,
        routes: Tensor,
        cached: Sequence[Tensor],
        batch: Batch,
        size: int,
        sketch: Sequence[Tensor],
    ) -> Routed:
        """`size` is the number of dense rows. `sketch` is empty if nothing is to be counted."""
        _, ids, offsets, weights = batch
        lookups, cached_rows = ids.numel(), cached[0].shape[0]
        train_ids = routes.new_empty(ids.shape)
        scales = routes.new_empty(lookups, dtype=torch.float32)
        places = routes.new_empty(2 * lookups, dtype=torch.int32)
        cells = (sketch[0].shape[1], sketch[1].shape[0] - 1) if sketch else (0, 0)
        index = cached if cached_rows else (None, None)
        self._route.run(
            (
                routes,
                ids,
                offsets,
                weights,
                *index,
                train_ids,
                scales,
                places,
                *(sketch or (None, None)),
            ),
            *(lookups, batch.bags_per_table(self._spec), ids.shape[-1] or 1, routes.shape[0]),
            *(cached_rows, size, *cells),
            programs=ceil_div(lookups, _ROUTE_BLOCK),
        )
        return Routed(train_ids, scales, places)

    def gather(
        self,
        status: Tensor,
        routes: Tensor,
        batch: Batch,
        routed: Routed,
        weight: Tensor,
        output: Tensor,
    ) -> None:
        ids, samples, features = batch.ids, output.shape[0], routes.shape[0]
        self._gather.run(
            (status, routes, batch.offsets, routed.places, routed.scales, weight, output),
            *(ids.numel(), samples, ids.shape[-1], features),
            programs=ceil_div(samples, self._block_rows) * features,
        )

    def scatter(self, status: Tensor, routed: Routed, gradient: Tensor, sums: Tensor) -> None:
        lookups = routed.scales.shape[0]
        self._scatter.run(
            (status, routed.places, routed.scales, gradient, sums),
            lookups,
            programs=ceil_div(lookups, self._block_rows * _STRIPES) * _STRIPES,
        )


@cached
def routing_plan(spec: Spec, width: int, *_kinds: object) -> RoutingPlan:
    return RoutingPlan(spec, width)
