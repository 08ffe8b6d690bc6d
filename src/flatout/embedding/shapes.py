"""The shape of a tensor train: choosing or checking one, and recording it in checkpoints."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flatout.embedding.inputs import Table
from flatout.runtime.checks import check_integer
from flatout.runtime.integers import ceil_div

LARGEST_RANK = 128
_LARGEST_ID = 2**63 - 1

FORMAT = 2
_KEY = "_extra_state"
_MOST_CORES = 4
_COLUMNS = 3 + 3 * _MOST_CORES


class Shape(NamedTuple):
    p_shapes: tuple[int, ...]
    q_shapes: tuple[int, ...]
    ranks: tuple[int, ...]

    def width(self) -> int:
        return math.prod(self.q_shapes)

    def elements(self) -> int:
        """How many numbers the cores hold."""
        sizes = zip(self.p_shapes, (1, *self.ranks), self.q_shapes, (*self.ranks, 1), strict=True)
        return sum(map(math.prod, sizes))

    def with_usable_ranks(self) -> "Shape":
        """No rank above the shorter side of the matrix that TT-SVD cuts there."""
        sizes = [p * q for p, q in zip(self.p_shapes, self.q_shapes, strict=True)]
        ranks = [1]
        for k, rank in enumerate(self.ranks):
            ranks.append(min(rank, ranks[-1] * sizes[k], math.prod(sizes[k + 1 :])))
        return self._replace(ranks=tuple(ranks[1:]))


def resolve_shape(
    num_embeddings: int,
    embedding_dim: int,
    rank: int | Sequence[int],
    p_shapes: Sequence[int] | None,
    q_shapes: Sequence[int] | None,
) -> Shape:
    """Fill in what is missing. Whichever sequence is given sets the number of cores, else three."""
    check_integer("num_embeddings", num_embeddings, at_least=1, at_most=_LARGEST_ID // 2)
    check_integer("embedding_dim", embedding_dim, at_least=1)
    ranks = _integers("rank", rank, LARGEST_RANK) if isinstance(rank, Sequence) else None
    p = None if p_shapes is None else _integers("p_shapes", p_shapes)
    q = None if q_shapes is None else _integers("q_shapes", q_shapes)

    counts = {len(given) for given in (p, q) if given is not None}
    counts |= set() if ranks is None else {len(ranks) + 1}
    if len(counts) > 1 or not counts <= {2, 3, 4}:
        raise ValueError(
            f"rank is {rank}, p_shapes {p_shapes} and q_shapes {q_shapes}; they must agree on 2, 3 "
            "or 4 cores, with a factor for each core and a rank between each two"
        )
    cores = counts.pop() if counts else 3
    ranks = ranks or _integers("rank", [rank] * (cores - 1), LARGEST_RANK)
    p = p or _covering_factors(int(num_embeddings), cores)
    q = q or min(factorisations(int(embedding_dim), cores), key=sum)
    if not num_embeddings <= math.prod(p) <= _LARGEST_ID:
        raise ValueError(
            f"p_shapes is {p}, with product {math.prod(p)}; that must be at least "
            f"num_embeddings, {num_embeddings}, and below 2**63"
        )
    if math.prod(q) != embedding_dim:
        raise ValueError(
            f"q_shapes is {q}, with product {math.prod(q)}; that must be embedding_dim, "
            f"{embedding_dim}"
        )
    return Shape(p, q, ranks)


def factorisations(number: int, count: int, smallest: int = 1) -> Iterator[tuple[int, ...]]:
    """Every way to write `number` as a product of `count` ascending factors."""
    if count == 1:
        yield (number,)
        return
    factor = smallest
    while factor**count <= number:
        if number % factor == 0:
            for others in factorisations(number // factor, count - 1, factor):
                yield (factor, *others)
        factor += 1


def _covering_factors(number: int, count: int) -> tuple[int, ...]:
    """Nearly equal factors whose product is at least `number`."""
    if count == 1:
        return (number,)
    root = round(number ** (1 / count))
    root += root**count < number
    return (root, *_covering_factors(ceil_div(number, root), count - 1))


def _integers(name: str, values: Sequence, at_most: int | None = None) -> tuple[int, ...]:
    if not isinstance(values, Sequence):
        raise TypeError(f"{name} is {values!r}; it must be a list or a tuple of integers")
    for value in values:
        check_integer(name, value, at_least=1, at_most=at_most)
    return tuple(int(value) for value in values)


class Layout(NamedTuple):
    """How a table's rows are read from its cores. Cores of one shape can hold many tables."""

    num_embeddings: int
    padding_idx: int | None
    p_shapes: tuple[int, ...]
    q_shapes: tuple[int, ...]
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, table: Table, q_shapes: tuple[int, ...], ranks: tuple[int, ...]) -> "Layout":
        return cls(table.rows, table.padding_idx, table.p_shapes, q_shapes, ranks)


def encode_layouts(layouts: Sequence[Layout]) -> Tensor:
    """A row for each table. It is a tensor because safetensors stores nothing else."""
    rows = [
        [FORMAT, count, -1 if padding is None else padding]
        + [value for shape in shapes for value in (*shape, *[0] * (_MOST_CORES - len(shape)))]
        for count, padding, *shapes in layouts
    ]
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def check_fit(stored: object, layouts: Sequence[Layout], prefix: str) -> None:
    """Raises as torch does for a tensor of the wrong shape, but before anything is copied."""
    misfit = _misfit(stored, layouts)
    if misfit is not None:
        place = f" under {prefix!r}" if prefix else ""
        raise RuntimeError(f"the tensor-train checkpoint{place} cannot be loaded: {misfit}")


def _misfit(stored: object, layouts: Sequence[Layout]) -> str | None:
    damaged = f"its {_KEY} is damaged; it must be int64, with {_COLUMNS} numbers for each table"
    if not isinstance(stored, Tensor) or stored.dtype != torch.int64 or stored.ndim != 2:
        return damaged
    if stored.is_meta:  # It has no values, and nor have the cores.
        return None
    if stored.numel() and (version := int(stored[0, 0])) > FORMAT:
        return f"it has format {version}, and this release reads up to {FORMAT}; upgrade Flatout"
    if stored.shape[1] != _COLUMNS:
        return damaged
    if len(stored) != len(layouts):
        return f"it has {len(stored)} tables, and the module has {len(layouts)}"
    for table, (row, layout) in enumerate(zip(stored.tolist(), layouts, strict=True)):
        for name, found, wanted in zip(Layout._fields, _decode(row), layout, strict=True):
            if found != wanted:
                owner = "it" if len(layouts) == 1 else f"its table {table}"
                return f"{owner} has {name}={found}, and the module has {wanted}"
    return None


def _decode(row: list[int]) -> Layout:
    _, count, padding, *values = row
    p, q, ranks = (tuple(filter(None, values[k * _MOST_CORES :][:_MOST_CORES])) for k in range(3))
    return Layout(count, None if padding < 0 else padding, p, q, ranks)


class SavesLayout(nn.Module):
    """A module whose `state_dict` says which tables it fits."""

    def _layouts(self) -> list[Layout]:
        raise NotImplementedError

    def get_extra_state(self) -> Tensor:
        """The layout, beside the cores: NCCL can broadcast no `state_dict` with a host tensor."""
        layout, core = encode_layouts(self._layouts()), next(self.parameters())
        return layout if core.is_meta else layout.to(core.device)

    def set_extra_state(self, state: Tensor) -> None:
        """The layout is checked and not loaded: the constructor's arguments decide it."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        layouts = self._layouts()
        # Format 1 has no layout. `state` is torch's own copy.
        check_fit(state.setdefault(prefix + _KEY, encode_layouts(layouts)), layouts, prefix)
        super()._load_from_state_dict(state, prefix, *others)
