"""What an embedding case trains on: its shapes, its ids, and the work that a step must do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from flatout.embedding.shapes import resolve_shape
from flatout.runtime.checks import check_choice, check_integer, check_number

DISTRIBUTIONS = ("shuffled", "unshuffled", "equal")
_SHUFFLE = 2_147_483_647  # A prime, so multiplying by it permutes the ids of a table.


def zipf_ids(rows: int, count: int, exponent: float = 1.05) -> Tensor:
    """Draws from a power law that ends at `rows`, with the frequent ids scattered among them."""
    rise = 1 - exponent
    places = (1 + torch.rand(count, dtype=torch.float64) * ((rows + 1) ** rise - 1)) ** (1 / rise)
    return torch.randperm(rows)[(places.long() - 1).clamp_max(rows - 1)]


class Inputs(NamedTuple):
    """`cores` stack the tables. `ids` is [batches, tables, bags, ids a bag], as are `weights`."""

    cores: list[Tensor]
    ids: Tensor
    weights: Tensor | None
    gradient: Tensor


@dataclass(frozen=True)
class Workload:
    bags: int = 512
    bag_length: int = 20
    p_shapes: tuple[int, ...] = (200, 220, 250)
    q_shapes: tuple[int, ...] = (4, 4, 4)
    ranks: tuple[int, ...] = (32, 32)
    tables: int = 1
    batches: int = 10
    optimizer: str = "sgd"
    fused: bool = True
    long_index: bool = True
    alpha: float = 1.0
    distribution: str = "shuffled"
    reuse: float = 0.0
    weighted: bool = False

    def __post_init__(self) -> None:
        for name in ("bags", "bag_length", "tables", "batches"):
            check_integer(name, getattr(self, name), at_least=1)
        resolve_shape(
            max(self.rows, 1), max(self.width, 1), self.ranks, self.p_shapes, self.q_shapes
        )
        check_choice("optimizer", self.optimizer, ("sgd", "adagrad"))
        check_choice("distribution", self.distribution, DISTRIBUTIONS)
        check_number("alpha", self.alpha, at_least=0)
        check_number("reuse", self.reuse, at_least=0, at_most=1)
        if not self.long_index and self.rows > 2**31:
            raise ValueError(f"the table has {self.rows} rows; int32 ids reach only 2**31")

    @property
    def rows(self) -> int:
        return math.prod(self.p_shapes)

    @property
    def width(self) -> int:
        return math.prod(self.q_shapes)

    @property
    def lookups(self) -> int:
        return self.tables * self.bags * self.bag_length

    @property
    def core_shapes(self) -> list[tuple[int, int, int, int]]:
        ranks = self.ranks
        return list(zip(self.p_shapes, (1, *ranks), self.q_shapes, (*ranks, 1), strict=True))

    @property
    def flops(self) -> int:
        """Multiplying each look-up's slices from the left, and twice as much again for backward."""
        columns, total = self.q_shapes[0], 0
        for _, left, q, right in self.core_shapes[1:]:
            total += 2 * columns * left * q * right
            columns *= q
        return 3 * total * self.lookups

    @property
    def bytes(self) -> int:
        return self._bytes_with(self.core_shapes)

    @property
    def uncompressed_bytes(self) -> int:
        return self._bytes_with([(self.rows, self.width)])

    def _bytes_with(self, shapes: Sequence[Sequence[int]]) -> int:
        """Ids, weights, output and gradient; and the rows in reach, read and written."""
        touched = sum(min(rows, self._distinct_ids) * math.prod(row) for rows, *row in shapes)
        passes = 4 if self.optimizer == "adagrad" else 2
        per_lookup = (8 if self.long_index else 4) + 4 * self.weighted
        per_table_floats = 2 * self.bags * self.width + passes * touched
        return self.lookups * per_lookup + 4 * self.tables * per_table_floats

    @property
    def _distinct_ids(self) -> int:
        """About how many one table is asked for in a batch."""
        draws = self.bags * self.bag_length
        if self.distribution == "equal":
            return 1
        if self.alpha <= 1:
            return draws
        # Karlin's law for the number of distinct values in draws from Zipf's distribution.
        zeta = float(torch.special.zeta(torch.tensor(self.alpha, dtype=torch.float64), 1))
        expected = math.gamma(1 - 1 / self.alpha) * (draws / zeta) ** (1 / self.alpha)
        return min(math.ceil(expected), draws)

    def inputs(self, device: torch.device) -> Inputs:
        cores = [
            torch.randn(self.tables * p, left, q, right, device=device) / (left * right) ** 0.25
            for p, left, q, right in self.core_shapes
        ]
        ids = self._ids().to(device, torch.int64 if self.long_index else torch.int32)
        weights = torch.randn(ids.shape, device=device) if self.weighted else None
        gradient = 0.1 * torch.rand(self.bags, self.tables * self.width, device=device)
        return Inputs(cores, ids, weights, gradient)

    def _ids(self) -> Tensor:
        shape = (self.batches, self.tables, self.bags * self.bag_length)
        if self.distribution == "equal":
            ids = torch.randint(self.rows, ()).expand(shape).clone()
        elif self.alpha <= 1:
            ids = torch.randint(self.rows, shape)
        else:
            generator = numpy.random.default_rng(int(torch.randint(2**62, ())))
            ids = torch.from_numpy(generator.zipf(self.alpha, shape)) % self.rows
            if self.distribution == "shuffled":
                distinct, index = ids.unique(return_inverse=True)
                ids = torch.tensor([id * _SHUFFLE % self.rows for id in distinct.tolist()])[index]
        reused = int(self.reuse * shape[2])
        for batch in range(1, self.batches if reused else 0):
            for table in range(self.tables):
                positions = torch.randperm(shape[2])[:reused]
                ids[batch, table, positions] = ids[batch - 1, table, positions]
        return ids.unflatten(2, (self.bags, self.bag_length))
