"""Look-ups among dense tables, cached rows and trains: where each id's row comes from.

A dense table has a dense row for every id. A train has one for id 0, and for the ids in the cache.
The trains are then asked for the same bags, with 0 as their padding id, and with 0 in place of
every id that has a dense row. A bad id has none, so it reaches the trains' checks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.embedding.exported import bag_of_each_id, quotient
from flatout.embedding.inputs import Batch, Spec

# An entry of a route: the feature's place in the output, or -1; its table's rows; how many of them
# are always dense; where those begin; what makes an id a key of the cache; whether it takes a mean.
ROUTE_WORDS = 6

# A train's row is its cores' product times this. A step on a core moves thousands of rows, so at a
# rate that suits dense rows it does harm. Cores that are 4 times as large take steps that are, for
# their size, 4 times as small, under any adaptive optimizer. Stored checkpoints depend on it.
GAIN = 1 / 64


class Routed(NamedTuple):
    """An entry for each look-up.

    Attributes:
        ids: What the trains are asked for.
        scales: The factor with which its row enters the output.
        slots: Its dense row, or -1.
        targets: Its row of the output, taken as [samples × features, width].
        keys: Its key in the cache, or -1 if it can have none.
    """

    ids: Tensor
    scales: Tensor
    slots: Tensor
    targets: Tensor
    keys: Tensor


def route(
    routes: Tensor, cached: Sequence[Tensor], batch: Batch, spec: Spec, dtype: torch.dtype
) -> Routed:
    """`cached` is the cache's keys and their slots. Gradients reach the batch's weights.

    No size and no branch depends on a tensor's values, so this can be traced.
    """
    ids, samples = batch.ids.flatten().long(), batch.bags_per_table(spec)
    bag = bag_of_each_id(batch, spec, samples * routes.shape[0])[0].clamp_min(0)
    feature = quotient(bag, samples)
    place, rows, leading, first_slot, first_key, is_mean = routes.index_select(0, feature).unbind(1)
    is_good = (place >= 0) & (ids >= 0) & (ids < rows)
    slots = (first_slot + ids).where(is_good & (ids < leading), -1)
    keys = (first_key + ids).where(is_good & (ids >= leading), -1)
    if size := cached[0].shape[0]:
        index = torch.searchsorted(cached[0], keys).clamp_max(size - 1)
        slots = cached[1][index].where(cached[0][index] == keys, slots)

    if batch.offsets is None:
        lengths = torch.full_like(ids, batch.ids.shape[1])
    else:
        lengths = torch.cat([batch.offsets, batch.offsets[-1:]]).diff()[bag]
    divisors = lengths.where(is_mean != 0, 1).to(dtype)
    scales = 1 / divisors if batch.weights is None else batch.weights.flatten().to(dtype) / divisors
    scales = scales.where(slots >= 0, scales * GAIN)
    targets = (bag - feature * samples) * spec.own_tables + place.clamp_min(0)
    return Routed(ids.where(slots < 0, 0).view(batch.ids.shape), scales, slots, targets, keys)
