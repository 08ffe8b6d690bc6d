"""Sharing a number of bytes among tables. Only sizes count, so like models get like layouts."""

import heapq
import numbers
from collections.abc import Sequence
from typing import NamedTuple

from flatout.embedding.drop_ins import train_elements
from flatout.embedding.shapes import LARGEST_RANK, Shape, resolve_shape
from flatout.runtime.checks import check_number


class Size(NamedTuple):
    rows: int
    width: int
    itemsize: int
    has_padding_row: bool

    def shape(self, rank: int) -> Shape | None:
        """The train of this rank; or `None` if dense is no larger, or the rank is too high."""
        if rank > LARGEST_RANK:
            return None
        shape = resolve_shape(self.rows, self.width, rank, None, None).with_usable_ranks()
        is_smaller = train_elements(shape, self.has_padding_row) < self.rows * self.width
        return shape if is_smaller else None

    def bytes(self, shape: Shape | None) -> int:
        if shape is None:
            return self.rows * self.width * self.itemsize
        return train_elements(shape, self.has_padding_row) * self.itemsize


def bytes_allowed(budget: int | float, dense_bytes: int) -> int:
    """An int is bytes, and a float is a share."""
    check_number("budget", budget, above=0)
    if isinstance(budget, numbers.Integral):
        return int(budget)
    if budget > 1:
        raise ValueError(
            f"budget is {budget!r}; a float is a share and must be at most 1. Give bytes as an int"
        )
    return int(budget * dense_bytes)


def fewest_bytes(sizes: Sequence[Size]) -> int:
    return sum(size.bytes(size.shape(1)) for size in sizes)


def share(sizes: Sequence[Size], budget: int) -> list[Shape | None]:
    """Each table's train, or `None` for dense. `budget` must cover `fewest_bytes`.

    All ranks rise together. A table drops out once it is dense, or its next rank does not fit.
    """
    shapes = [size.shape(1) for size in sizes]
    spare = budget - fewest_bytes(sizes)
    rising = [(1, index) for index, shape in enumerate(shapes) if shape is not None]
    while rising:
        rank, index = heapq.heappop(rising)
        size, larger = sizes[index], sizes[index].shape(rank + 1)
        cost = size.bytes(larger) - size.bytes(shapes[index])
        if cost <= spare:
            shapes[index], spare = larger, spare - cost
            if larger is not None:
                heapq.heappush(rising, (rank + 1, index))
    return shapes
