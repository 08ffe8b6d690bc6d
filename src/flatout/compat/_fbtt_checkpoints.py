"""Translating a `state_dict` to and from FBTT-Embedding's keys.

`module` is a `tt_embeddings_ops.TableBatchedTTEmbeddingBag`.
"""

from typing import Any

import torch
from torch import Tensor, nn

from flatout.compat._fbtt_training import RULES
from flatout.embedding.cache import RowCache

_PROBES = 3
_CACHE_KEYS = ("hashtbl", "cache_state", "cache_freq", "cache_weight")
# The starts of the module's own keys for which FBTT has others.
_TRANSLATED = (
    "adagrad.",
    *(f"cache.{name}" for name in ("adagrad.", "frequent.", "ids", "slots", "weight")),
)


def write_fbtt_keys(module: Any, state: dict[str, Tensor], prefix: str, hashtbl_size: int) -> None:
    """Rules that FBTT lacks keep their state under their own keys."""
    entries = {
        f"optimizer_state.optimizer_state{k}": squares
        for k, squares in enumerate(module.optimizer_state)
    }
    if module.cache is None:
        entries |= {"hashtbl": module.L.new_empty(0), "cache_state": module.L.new_empty(0).int()}
    else:
        size = len(module.cache.weight)
        table_size = max(hashtbl_size, size) if hashtbl_size > 0 else 4 * size
        entries |= _export_cache(module.cache, table_size)
        entries["cache_weight"] = weight = state[f"{prefix}cache.weight"]
        if (squares := state.get(f"{prefix}cache.adagrad.0")) is not None:
            padded = nn.functional.pad(squares, (0, weight.numel() - size))
            entries["cache_optimizer_state"] = padded.view(weight.shape)
    for key in [key for key in state if key.startswith(tuple(prefix + own for own in _TRANSLATED))]:
        del state[key]
    state.update({prefix + key: value for key, value in entries.items()})


def read_fbtt_keys(module: Any, state: dict[str, Tensor], prefix: str, errors: list[str]) -> None:
    """Rewrite FBTT's keys in `state`, which is torch's own copy, as the module's."""
    _read_cores_and_state(module, state, prefix)
    cache_state = _pop_rule_state(state, f"{prefix}cache.")
    entries = {key: state.pop(prefix + key) for key in _CACHE_KEYS[:2] if prefix + key in state}
    if module.cache is None:
        return
    for key in (*_CACHE_KEYS[2:], "cache_optimizer_state"):
        if prefix + key in state:
            entries[key] = state.pop(prefix + key)
    try:
        if entries.keys() >= set(_CACHE_KEYS):
            _import_cache(module.cache, entries | cache_state, module.num_embeddings)
        elif any(entry.numel() for entry in entries.values()):
            raise ValueError(f"only {sorted(entries)} are there; a cache needs {_CACHE_KEYS}")
        elif f"{prefix}tt_cores.0" in state:
            module.cache.reset()
    except ValueError as error:
        errors.append(f"the cache under {prefix!r} cannot be loaded: {error}")
    state.update(module.cache.state_dict(prefix=f"{prefix}cache.", keep_vars=True))


def _read_cores_and_state(module: Any, state: dict[str, Tensor], prefix: str) -> None:
    """A rule's state starts at zero if it was not saved, and is dropped if the module lacks it."""
    saved = _pop_rule_state(state, prefix)
    for k in range(module.tt_ndim):
        key = f"{prefix}tt_cores.{k}"
        if key in state and state[key].ndim == 2:  # Saved before tables were batched.
            state[key] = state[key][None]
        squares = state.pop(f"{prefix}optimizer_state.optimizer_state{k}", None)
        if squares is not None and squares.numel():
            saved[f"adagrad.{k}"] = squares = squares[None] if squares.ndim == 2 else squares
            saved.setdefault(f"exact_row_wise_adagrad.{k}", squares.mean(-1))
    state.pop(f"{prefix}tt_cores.{module.tt_ndim}", None)  # The cache, left by `get_params`.
    if (core := state.get(f"{prefix}tt_cores.0")) is not None:
        for key, own in module.named_buffers():
            if key.split(".")[0] in RULES:
                state[prefix + key] = saved.get(key, torch.zeros_like(own, device=core.device))


def _pop_rule_state(state: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    starts = tuple(f"{prefix}{name}." for name in RULES)
    return {
        key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(starts)
    }


def _export_cache(cache: RowCache, table_size: int) -> dict[str, Tensor]:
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
def _import_cache(cache: RowCache, entries: dict[str, Tensor], rows: int) -> None:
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
