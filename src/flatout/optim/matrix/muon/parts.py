"""The matrices that a parameter holds, by its group's `matrix_view` and parts."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from flatout.optim.matrix.preconditioner import Cut, Group, Region, Shape
from flatout.optim.matrix.workspace import matrix_shape
from flatout.runtime.cache import cached
from flatout.runtime.checks import check_choice, check_integer

Parts = int | Sequence[int] | None

MATRIX_VIEWS = (None, "flatten", "batch")
# A group has these only if they are set: torch's distributed checkpoints cannot be loaded into a
# group that has more keys than they do.
PART_SETTINGS = ("row_parts", "column_parts")


def check_settings(group: Group) -> None:
    check_choice("matrix_view", group["matrix_view"], MATRIX_VIEWS)
    for name in PART_SETTINGS:
        parts = group.get(name)
        if parts is not None:
            for number in parts if isinstance(parts, list | tuple) else [parts]:
                check_integer(name, number, at_least=1)


def has_parts(group: Group) -> bool:
    return any(group.get(name) is not None for name in PART_SETTINGS)


def matrices_of(shape: Shape, group: Group) -> tuple[Region, ...]:
    """A region for each run of equal matrices. Raises if the settings do not fit `shape`."""
    rows, columns = (_hashable(group.get(name)) for name in PART_SETTINGS)
    return _regions(shape, group["matrix_view"], rows, columns)


def whole_matrices_of(shape: Shape, group: Group) -> tuple[Region, ...]:
    """As `matrices_of`, if the group had no parts."""
    return _regions(shape, group["matrix_view"], None, None)


def _hashable(parts: Any) -> Any:
    return tuple(parts) if isinstance(parts, list) else parts


@cached
def _regions(
    shape: Shape, view: str | None, row_parts: Parts, column_parts: Parts
) -> tuple[Region, ...]:
    if len(shape) > 2 and view is None:
        raise ValueError(
            f"a parameter has shape {tuple(shape)} and matrix_view is None; it must be "
            "'flatten' (one matrix, as for a convolution) or 'batch' (a matrix for each "
            "leading index, as for stacked experts)"
        )
    rows, columns = matrix_shape(shape, view)
    count = math.prod(shape[:-2]) if view == "batch" else 1
    return tuple(
        Region((count, rows, columns), (Cut(0, count, 1), down, across), (down.size, across.size))
        for down in _cuts("row", row_parts, rows)
        for across in _cuts("column", column_parts, columns)
    )


def _cuts(axis: str, parts: Parts, length: int) -> list[Cut]:
    if not isinstance(parts, Sequence):
        pieces = parts or 1
        if length % pieces:
            raise ValueError(f"{axis}_parts is {parts}; it must divide a matrix's {length} {axis}s")
        return [Cut(0, pieces, length // pieces)]
    if sum(parts) != length:
        raise ValueError(
            f"{axis}_parts is {parts}; its sizes must add up to a matrix's {length} {axis}s"
        )
    cuts, start = [], 0
    for size, run in itertools.groupby(parts):
        cuts.append(Cut(start, len(list(run)), size))
        start += cuts[-1].pieces * size
    return cuts
