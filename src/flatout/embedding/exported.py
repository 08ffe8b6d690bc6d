"""The look-up that `torch.export` records: torch's own operators, so it runs without Flatout.

Unlike in `reference.py`, no size and no branch may depend on a tensor's values.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from flatout.embedding import reference
from flatout.embedding.inputs import DIGITS, SITE, Batch, Spec, Unpooled
from flatout.runtime.precision import without_autocast, working_dtype


def look_up(cores: Sequence[Tensor], batch: Batch, spec: Spec) -> Tensor | Unpooled:
    """As `ops.look_up`. A bad id or offset becomes an index out of range, which torch refuses."""
    ids, per_table = batch.ids.flatten().long(), batch.bags_per_table(spec)
    bag, has_bad_offsets = bag_of_each_id(batch, spec, per_table * batch.tables.shape[0])
    table = quotient(bag.clamp_min(0), per_table)
    entry = batch.tables.index_select(0, table)
    place, size, padding = entry[:, :SITE].unbind(1)
    own = (bag >= 0) & (place >= 0)
    is_bad = (own & ((ids < 0) | (ids >= size))) | has_bad_offsets
    counts = own & (ids != padding)

    place_value, radix, first_row = entry[:, DIGITS:].unflatten(1, (-1, 3)).unbind(2)
    core_rows = (first_row + ids[:, None] // place_value % radix).where(own[:, None], 0)
    dtype = working_dtype(cores[0].dtype)
    slices = [
        core.reshape(-1, *shape)
        .index_select(0, core_rows[:, k].masked_fill(is_bad, core.numel()))
        .to(dtype)
        for k, (core, shape) in enumerate(zip(cores, spec.row_shapes(), strict=True))
    ]
    rows = slices[0].flatten(1, 2)
    with without_autocast(rows.device):
        for piece in slices[1:]:
            rows = (rows @ piece.flatten(2)).unflatten(2, piece.shape[2:]).flatten(1, 2)

    bags = ((bag - table * per_table) * spec.own_tables + place).where(counts, -1)
    status = has_bad_offsets.int().view(1)
    unpooled = Unpooled(rows.flatten(1).where(counts[:, None], 0), bags, status)
    if spec.pooling == "none":
        return unpooled
    return reference.pool(unpooled, batch.weights, batch, spec)


def quotient(values: Tensor, size: int) -> Tensor:
    """`size` may be symbolic, or 0. Dynamo cannot trace `sym_max` of a plain int in torch 2.11."""
    return values // values.new_full((), size).clamp_min(1)


def bag_of_each_id(batch: Batch, spec: Spec, bags: int) -> tuple[Tensor, Tensor]:
    """Each id's bag, or -1 past the closing offset; and whether any offset is out of place."""
    count = batch.ids.numel()
    position = torch.arange(count, device=batch.ids.device)
    if batch.offsets is None:
        bag = quotient(position, batch.ids.shape[1])
        return bag, position.new_zeros((), dtype=torch.bool)
    offsets = batch.offsets.long()
    steps = torch.cat([offsets, offsets.new_full((1,), count)]).diff()
    is_bad = (steps < 0).any() | (offsets[:1] != 0).any()
    if spec.closing == "exact":
        is_bad = is_bad | (steps[-1] != 0)
    bag = torch.searchsorted(offsets, position, right=True) - 1
    return bag.masked_fill(bag >= bags, -1), is_bad
