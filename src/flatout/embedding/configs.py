"""The tables of an `EmbeddingBagCollection`: what is asked for, and how bytes are shared out."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, NamedTuple

from flatout.embedding.budget import bytes_allowed
from flatout.embedding.shapes import Shape, resolve_shape
from flatout.runtime.checks import check_choice, check_integer, check_number

INDEX_BYTES = 16  # A cached row's id and its slot.

# Stored checkpoints depend on these.
_RANKS = (64, 48, 32, 24, 16, 12, 8, 6, 4, 3, 2, 1)
_TRAINS_SHARE = 0.25  # Of the bytes that dense tables leave. Frequent rows make better use of them.
_HIGHEST_WITH_CACHE = 16  # The trains then serve only rare ids.
_DEFAULT_SHARE = 0.01
_LEAST_DEFAULT_BYTES = 1 << 20


@dataclass
class EmbeddingBagConfig:
    """One table of an `EmbeddingBagCollection`. TorchRec's class of this name serves as well.

    Attributes:
        num_embeddings: Its rows.
        embedding_dim: Its width.
        name: Unique in the collection.
        feature_names: The features that look it up. By default there is one, named as the table.
        pooling: `"sum"` or `"mean"`.
        init_std: The standard deviation of new entries. By default it is TorchRec's,
            1 / √(3 · num_embeddings).
        rank: `"dense"`, or the rank of its train, or one for each pair of cores. By default the
            collection's budget decides.
    """

    num_embeddings: int
    embedding_dim: int
    name: str
    _: KW_ONLY
    feature_names: Sequence[str] = ()
    pooling: str = "sum"
    init_std: float | None = None
    rank: int | Sequence[int] | str | None = None


class Allotment(NamedTuple):
    """Each table's train, or `None` for dense; and the rows of the cache that it brings along."""

    shapes: list[Shape | None]
    cached_rows: list[int]


def checked_configs(tables: Sequence[Any]) -> list[EmbeddingBagConfig]:
    """Copies, with the defaults filled in."""
    if not isinstance(tables, Sequence) or not tables:
        raise ValueError(f"tables is {tables!r}; it must list an EmbeddingBagConfig for each table")
    configs = [_checked(table) for table in tables]
    _check_names("the tables' names", [config.name for config in configs])
    return configs


def _checked(table: Any) -> EmbeddingBagConfig:
    config = table if isinstance(table, EmbeddingBagConfig) else _from_torchrec(table)
    owner = f"of the table {config.name!r}"
    check_integer(f"num_embeddings {owner}", config.num_embeddings, at_least=1)
    check_integer(f"embedding_dim {owner}", config.embedding_dim, at_least=1)
    check_choice(f"pooling {owner}", config.pooling, ("sum", "mean"))
    rows, width, init_std = int(config.num_embeddings), int(config.embedding_dim), config.init_std
    if init_std is None:
        init_std = (3 * rows) ** -0.5
    check_number(f"init_std {owner}", init_std, above=0)
    if isinstance(config.rank, str):
        check_choice(f"rank {owner}, if it is no number,", config.rank, ("dense",))
    features = config.feature_names or [config.name]
    _check_names(f"feature_names {owner}", features)
    return replace(
        config,
        num_embeddings=rows,
        embedding_dim=width,
        feature_names=list(features),
        init_std=init_std,
    )


def _from_torchrec(table: Any) -> EmbeddingBagConfig:
    if not hasattr(table, "get_weight_init_max") or not hasattr(table, "pooling"):
        raise TypeError(f"tables holds a {type(table).__name__}; it must hold EmbeddingBagConfigs")
    low, high = table.get_weight_init_min(), table.get_weight_init_max()
    if low != -high:
        raise ValueError(
            f"the table {table.name!r} is to start between {low} and {high}; its mean must be 0"
        )
    return EmbeddingBagConfig(
        *(table.num_embeddings, table.embedding_dim, table.name),
        feature_names=table.feature_names,
        pooling=table.pooling.name.lower(),
        init_std=high / math.sqrt(3),
    )


def _check_names(what: str, names: Sequence[str]) -> None:
    if not isinstance(names, list | tuple) or not all(isinstance(x, str) and x for x in names):
        raise TypeError(f"{what}: {names!r} must be a list of strings, none of them empty")
    if len(set(names)) < len(names):
        raise ValueError(f"{what}: {names!r} must not hold a name twice")


def allot(
    configs: Sequence[EmbeddingBagConfig], budget: int | float | None, itemsize: int, cache: bool
) -> Allotment:
    """Every table has an equal share of the budget. One that fits it is dense, and passes on the
    rest. The others spend theirs on a train and, if there is a `cache`, on frequent rows."""
    dense = [config.num_embeddings * config.embedding_dim * itemsize for config in configs]

    def shape_at(table: int, rank: Any) -> Shape:
        config = configs[table]
        return resolve_shape(config.num_embeddings, config.embedding_dim, rank, None, None)

    def size(table: int, shape: Shape | None) -> int:
        return dense[table] if shape is None else (shape.elements() + shape.width()) * itemsize

    tables, ranks = range(len(configs)), [config.rank for config in configs]
    shapes = [
        None if ranks[t] == "dense" else shape_at(t, 1 if ranks[t] is None else ranks[t])
        for t in tables
    ]
    for table in tables:
        if ranks[table] is None and dense[table] <= size(table, shapes[table]):
            shapes[table] = None
    least = sum(size(table, shapes[table]) for table in tables)
    if budget is None:
        kept = sum(dense[table] for table in tables if ranks[table] == "dense")
        allowed = max(kept + int(_DEFAULT_SHARE * (sum(dense) - kept)), _LEAST_DEFAULT_BYTES, least)
    elif (allowed := bytes_allowed(budget, sum(dense))) < least:
        raise ValueError(f"budget is {budget!r}, or {allowed} bytes; it must be at least {least}")

    trains = sorted((t for t in tables if shapes[t] is not None), key=dense.__getitem__)
    spare = allowed - least
    for table in [t for t in trains if ranks[t] is None]:
        cost = dense[table] - size(table, shapes[table])
        if cost <= spare // len(trains):
            shapes[table], spare = None, spare - cost
            trains.remove(table)

    # One rank for all, so that they share their launches.
    free = [table for table in trains if ranks[table] is None]
    spare += sum(size(table, shapes[table]) for table in free)
    limit = spare * len(free) / max(len(trains), 1) * (_TRAINS_SHARE if cache else 1)
    allowed_ranks = (r for r in _RANKS if r <= _HIGHEST_WITH_CACHE or not cache)
    rank = next(
        (r for r in allowed_ranks if sum(size(t, shape_at(t, r)) for t in free) <= limit), 1
    )
    for table in free:
        shapes[table] = shape_at(table, rank)
        if dense[table] <= size(table, shapes[table]):
            shapes[table] = None
            trains.remove(table)
        spare -= size(table, shapes[table])

    cached_rows = [0] * len(configs)
    for table in trains if cache else ():
        row_bytes = configs[table].embedding_dim * itemsize + INDEX_BYTES
        cached_rows[table] = min(
            spare // len(trains) // row_bytes, configs[table].num_embeddings - 1
        )
    return Allotment(shapes, cached_rows)
