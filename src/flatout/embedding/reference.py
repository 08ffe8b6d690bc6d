"""Look-ups in plain PyTorch: gather each id's slice of every core, and multiply them in turn."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.embedding.inputs import DIGITS, SITE, Batch, Spec, Unpooled, fault_message, is_faulty
from flatout.runtime.precision import without_autocast, working_dtype

_GATHERED_ELEMENTS = 1 << 24  # Look-ups are taken in runs, to bound the memory of their slices.


class Indices(NamedTuple):
    """`bags` covers every id, with -1 where it counts for nothing; the rest, just the others."""

    bags: Tensor
    core_rows: Tensor
    targets: Tensor
    scales: Tensor


def find_indices(batch: Batch, spec: Spec) -> Indices:
    """Check the batch, and find each look-up's core rows, output row and weight."""
    ids, per_table = batch.ids.flatten().long(), batch.bags_per_table(spec)
    bag = _bag_of_each_id(batch, spec, per_table * len(batch.tables))
    table = bag // max(per_table, 1)
    entry = batch.tables.index_select(0, table.clamp_min(0))
    place, size, padding = entry[:, :SITE].unbind(1)
    own = (bag >= 0) & (place >= 0)
    is_bad = own & ((ids < 0) | (ids >= size))
    if is_bad.any():
        reports = torch.stack([entry[:, SITE] + 1 + table, ids, size], dim=1)
        raise IndexError(fault_message(*reports[is_bad][0].tolist()))

    place_value, radix, first_row = entry[:, DIGITS:].unflatten(1, (-1, 3)).unbind(2)
    core_rows = first_row + ids[:, None] // place_value % radix
    bags = (bag - table * per_table) * spec.own_tables + place
    targets = torch.arange(len(ids), device=ids.device) if spec.pooling == "none" else bags
    # A copy, since the caller may refill the weights before backward.
    scales = torch.ones_like(ids) if batch.weights is None else batch.weights.flatten().clone()
    counts = own & (ids != padding)
    if counts.all():
        return Indices(bags, core_rows, targets, scales)
    return Indices(bags.where(counts, -1), core_rows[counts], targets[counts], scales[counts])


def scales_of(indices: Indices, spec: Spec, dtype: torch.dtype) -> Tensor:
    """The factor with which each look-up enters its row of the output."""
    scales, targets = indices.scales.to(dtype), indices.targets
    return scales / targets.bincount()[targets] if spec.pooling == "mean" else scales


def forward(cores: Sequence[Tensor], batch: Batch, spec: Spec, indices: Indices) -> Tensor:
    output = cores[0].new_zeros(batch.output_shape(spec), dtype=working_dtype(cores[0].dtype))
    rows = output.view(-1, math.prod(spec.q_shapes))
    with without_autocast(output.device):
        for _, targets, scales, slices in _runs(cores, spec, indices):
            rows.index_add_(0, targets, _prefixes(slices)[-1].flatten(1) * scales[:, None])
    return output


def gradients(
    cores: Sequence[Tensor], spec: Spec, indices: Indices, gradient: Tensor
) -> list[Tensor]:
    """Each core's gradient, in the working precision."""
    totals = [gradient.new_zeros(core.shape) for core in cores]
    gradient = gradient.reshape(-1, math.prod(spec.q_shapes))
    with without_autocast(gradient.device):
        for core_rows, targets, scales, slices in _runs(cores, spec, indices):
            prefixes = _prefixes(slices)
            pulled = gradient[targets] * scales[:, None]
            for k in reversed(range(len(cores))):
                matrix = slices[k].flatten(2)
                pulled = pulled.reshape(len(targets), -1, matrix.shape[2])
                part = (prefixes[k].mT @ pulled).flatten(1)
                totals[k].view(-1, part.shape[1]).index_add_(0, core_rows[:, k], part)
                pulled = pulled @ matrix.mT
    return totals


def full_table(
    cores: Sequence[Tensor], rows: int | None = None, padding_idx: int | None = None
) -> Tensor:
    """The first `rows` of the train with cores [p, left rank, q, right rank]. Differentiable."""
    with without_autocast(cores[0].device):
        table, *others = (core.to(working_dtype(core.dtype)) for core in cores)
        table = table[:, 0]
        for core in others:
            table = torch.einsum("ija,paqb->ipjqb", table, core).flatten(2, 3).flatten(0, 1)
    table = table[:rows, :, 0].to(cores[0].dtype)
    if padding_idx is not None:
        table[padding_idx] = 0
    return table


def _bag_of_each_id(batch: Batch, spec: Spec, bags: int) -> Tensor:
    """-1 for an id past the closing offset."""
    count = batch.ids.numel()
    position = torch.arange(count, device=batch.ids.device)
    if batch.offsets is None:
        return position // max(batch.ids.shape[1], 1)
    offsets = batch.offsets.long()
    is_bad = offsets > count
    is_bad[:1] |= offsets[:1] != 0
    is_bad[1:] |= offsets[1:] < offsets[:-1]
    if spec.closing == "exact":
        is_bad[-1] |= offsets[-1] != count
    if is_bad.any():
        raise IndexError(fault_message(int(batch.tables[0, SITE]), int(offsets[is_bad][0]), count))
    bag = torch.searchsorted(offsets, position, right=True) - 1
    return bag.masked_fill(bag >= bags, -1)


def _runs(
    cores: Sequence[Tensor], spec: Spec, indices: Indices
) -> Iterator[tuple[Tensor, Tensor, Tensor, list[Tensor]]]:
    """Runs of look-ups: their core rows, targets, weights and slices [run, left, q, right]."""
    dtype = working_dtype(cores[0].dtype)
    core_rows, targets, scales = indices.core_rows, indices.targets, scales_of(indices, spec, dtype)
    shapes = spec.row_shapes()
    length = max(_GATHERED_ELEMENTS // max(math.prod(shape) for shape in shapes), 1)
    for start in range(0, len(targets), length):
        run = slice(start, start + length)
        slices = [
            core.reshape(-1, *shape).index_select(0, core_rows[run, k]).to(dtype)
            for k, (core, shape) in enumerate(zip(cores, shapes, strict=True))
        ]
        yield core_rows[run], targets[run], scales[run], slices


def _prefixes(slices: Sequence[Tensor]) -> list[Tensor]:
    """The products of the first 0, 1, 2, ... slices, each [run, columns so far, rank]."""
    products = [slices[0].new_ones(len(slices[0]), 1, 1)]
    for piece in slices:
        products.append((products[-1] @ piece.flatten(2)).view(len(piece), -1, piece.shape[3]))
    return products


# What `nn.EmbeddingBag` can do only to rows that are in memory.


def pool(unpooled: Unpooled, weights: Tensor | None, batch: Batch, spec: Spec) -> Tensor:
    """The pooled output. `weights` are those of the batch, still attached to their graph."""
    rows, bags, status = unpooled
    shape = batch.output_shape(spec)
    targets, count = bags + 1, shape[0] * spec.own_tables + 1  # Row 0 takes what is discarded.
    faulty = is_faulty(status)
    if spec.pooling == "max":
        return _maximum(rows, targets, count)[1:].view(shape).masked_fill(faulty, math.nan)
    if weights is not None:
        rows = rows * weights.reshape(-1, 1).to(rows.dtype)
    totals = rows.new_zeros(count, rows.shape[1]).index_add_(0, targets, rows)
    if spec.pooling == "mean":
        sizes = targets.new_zeros(count).index_add_(0, targets, torch.ones_like(targets))
        totals = totals / sizes[:, None].clamp_min(1)
    return totals[1:].view(shape).masked_fill(faulty, math.nan)


def limit_norms(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Shrink rows as `max_norm` does. There, too, the gradient passes through unchanged."""
    values = rows.detach()
    norms = torch.linalg.vector_norm(values, norm_type, dim=1, keepdim=True)
    return values * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1) + (rows - values)


def divide_gradient_by_frequency(rows: Tensor, ids: Tensor, bags: Tensor) -> Tensor:
    ids = torch.where(bags < 0, -1, ids)
    ordered = ids.sort().values
    repeats = torch.searchsorted(ordered, ids, right=True) - torch.searchsorted(ordered, ids)
    return rows.detach() + (rows - rows.detach()) / repeats[:, None]


def _maximum(rows: Tensor, targets: Tensor, bag_count: int) -> Tensor:
    """Each column's largest entry in each bag. Of equal ones, the first gets the gradient."""
    count, width = rows.shape
    values, spread = rows.detach(), targets[:, None].expand(count, width)
    best = values.new_full((bag_count, width), -math.inf).scatter_reduce_(0, spread, values, "amax")
    # With int32, an export would have to bound its dynamic sizes.
    dtype = torch.int64 if torch.compiler.is_exporting() else torch.int32
    positions = torch.arange(count, dtype=dtype, device=rows.device)[:, None]
    candidates = torch.where((values == best[targets]) | values.isnan(), positions, count)
    winners = candidates.new_full(best.shape, count).scatter_reduce_(0, spread, candidates, "amin")
    return torch.nn.functional.pad(rows, (0, 0, 0, 1)).gather(0, winners.long())
