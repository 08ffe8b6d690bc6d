"""Translating the cache to and from the keys of FBTT-Embedding's `state_dict`."""

import torch
from torch import Tensor

from flatout.embedding.cache import RowCache

_PROBES = 3


def export_cache(cache: RowCache, table_size: int) -> dict[str, Tensor]:
    """The cached ids, then the most counted others, in `table_size` unhashed entries."""
    cached, slots = cache.contents()
    counted = cache.frequent.most_frequent(table_size)
    ids = torch.cat([cached, counted[~torch.isin(counted, cached)]])[:table_size]

    def padded(values: Tensor, length: int, filler: int) -> Tensor:
        return torch.nn.functional.pad(values, (0, length - len(values)), value=filler)

    return {
        "hashtbl": padded(ids, table_size, -1),
        "cache_state": padded(slots.int(), table_size, -1),
        "cache_freq": padded(cache.frequent.estimate(ids), table_size, 0),
    }


@torch.no_grad()
def import_cache(cache: RowCache, entries: dict[str, Tensor], rows: int) -> None:
    """Serve the rows that the saved model served. Raises `ValueError` before changing anything.

    `entries` has FBTT's keys, and those of the cache's own that hold a rule's state.
    """
    table, states, counts, weight = (
        entries[key].to(cache.ids.device)
        for key in ("hashtbl", "cache_state", "cache_freq", "cache_weight")
    )
    if table.ndim != 1 or not table.shape == states.shape == counts.shape:
        raise ValueError("hashtbl, cache_state and cache_freq must be 1-D and of one length")
    if weight.ndim != 2 or weight.shape[1] != cache.weight.shape[1]:
        raise ValueError(
            f"cache_weight has shape {tuple(weight.shape)}; "
            f"it must be [rows, {cache.weight.shape[1]}]"
        )
    deciding = _deciding_entries(table, rows)
    ids, states, counts = table[deciding], states[deciding].long(), counts[deciding]
    cached, sources = ids[states >= 0], states[states >= 0]
    if (sources >= len(weight)).any():
        raise ValueError(
            f"cache_state names row {int(sources.max())}; cache_weight has {len(weight)}"
        )
    saved = {key: value for key, value in entries.items() if "." in key}
    if "cache_optimizer_state" in entries:
        squares = entries["cache_optimizer_state"].flatten()
        saved = {"adagrad.0": squares, "exact_row_wise_adagrad.0": squares} | saved
    own = {key: state for key, state in cache.named_buffers() if key in saved}
    if any(
        len(saved[key]) < len(weight) or saved[key].shape[1:] != own[key].shape[1:] for key in own
    ):
        raise ValueError("the optimizer's state must have an entry for each row of cache_weight")

    # After a second populate, FBTT may serve two ids from one row. The later one gets a copy.
    shares = ~_is_first(sources)
    slots = sources.masked_scatter(shares, len(weight) + torch.arange(len(sources)).to(sources))
    origins = torch.cat([torch.arange(len(weight)).to(sources), sources[shares]])
    if len(origins) > len(cache.weight):
        cache.resize(len(origins))
    cache.reset()
    cache.weight[: len(origins)] = weight[origins].to(cache.weight.dtype)
    for key in own:
        state = cache.get_buffer(key)
        state[: len(origins)] = saved[key].to(state)[origins]
    cache.place(cached, slots)
    cache.frequent.restore(ids, counts)


def _deciding_entries(table: Tensor, rows: int) -> Tensor:
    """For each id, the entry that FBTT's probing, which wraps around, met first."""
    hidden = (table < 0) | (table >= rows)
    if len(table) >= 2 * _PROBES - 1:
        for distance in range(1, _PROBES):
            hidden |= table == table.roll(distance)
    entries = (~hidden).nonzero()[:, 0]
    return entries[_is_first(table[entries])]


def _is_first(values: Tensor) -> Tensor:
    """Whether each value appears here for the first time."""
    ordered, order = values.sort(stable=True)
    first = torch.ones_like(values, dtype=torch.bool)
    first[order[1:]] = ordered[1:] != ordered[:-1]
    return first
