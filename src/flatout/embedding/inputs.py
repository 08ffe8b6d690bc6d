"""What a look-up is given: the checks on it, and the form that both paths take it in.

A batch's *status* is an int32 tensor on its device, whose word `FAULTY` is not zero after a bad id
or offset. So later kernels can refuse the batch without a sync.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.runtime.checks import FLOATS, check_integer, check_tensor
from flatout.runtime.faults import register_sites

MODES = ("sum", "mean", "max")
FAULTY = 0
SITE, DIGITS = 3, 4  # Places in an entry of `describe_tables`.

ID_DTYPES = (torch.int64, torch.int32)
_MOST_IDS = 2**31 - 2**16  # The kernels hold positions as int32.
_messages: dict[int, str] = {}


class Spec(NamedTuple):
    """All that is fixed about a look-up, apart from the sizes of its tables.

    Attributes:
        q_shapes: The factors of the width, one a core.
        ranks: The ranks between the cores.
        own_tables: How many of the batch's tables these cores hold.
        pooling: `"sum"`, `"mean"` or `"max"`; or `"none"`, for a row per look-up.
        closing: Whether offsets end with a closing one: `"absent"`; `"present"`, which may leave
            ids unused; or `"exact"`, which may not.
    """

    q_shapes: tuple[int, ...]
    ranks: tuple[int, ...]
    own_tables: int
    pooling: str
    closing: str

    def row_shapes(self) -> list[tuple[int, int, int]]:
        """The shape of one row of each core: [left rank, q, right rank]."""
        return list(zip((1, *self.ranks), self.q_shapes, (*self.ranks, 1), strict=True))


class Batch(NamedTuple):
    """The bags of one call, table after table.

    Attributes:
        tables: The result of `describe_tables`.
        ids: 1-D with `offsets`, or [bags, ids a bag] without.
        offsets: Where each bag starts in `ids`.
        weights: A factor for each id.
    """

    tables: Tensor
    ids: Tensor
    offsets: Tensor | None
    weights: Tensor | None

    def bags_per_table(self, spec: Spec) -> int:
        if self.offsets is None:
            return self.ids.shape[0] // self.tables.shape[0]
        closing = 0 if spec.closing == "absent" else 1
        return (self.offsets.shape[0] - closing) // self.tables.shape[0]

    def output_shape(self, spec: Spec) -> tuple[int, int]:
        """A row for each look-up; or, if pooled, for each bag, with the tables side by side."""
        width = math.prod(spec.q_shapes)
        if spec.pooling == "none":
            return self.ids.numel(), width
        return self.bags_per_table(spec), spec.own_tables * width


class Unpooled(NamedTuple):
    """The result of a look-up without pooling.

    Attributes:
        values: A row for each id.
        bags: The row of a pooled output to which each id belongs, or -1.
        status: Whether the batch is faulty.
    """

    values: Tensor
    bags: Tensor
    status: Tensor


class Table(NamedTuple):
    rows: int
    p_shapes: tuple[int, ...]
    padding_idx: int | None = None


def is_faulty(status: Tensor) -> Tensor:
    return status[FAULTY] != 0


def describe_tables(tables: Sequence[Table | None], cores: int, name: str) -> list[list[int]]:
    """How each table's ids map to rows of the cores, in which the tables are stacked.

    An entry holds the table's place in the output, its row count and its padding id; the module's
    first site in the fault log; then, for each core, a digit's place value, its radix and the
    table's first row. `None` is a table that other cores hold: its place is -1 and its ids are
    passed over. `name` is the module's, for errors.
    """
    count = len(tables)
    owners = [name] if count == 1 else [f"table {table} of {name}" for table in range(count)]
    site = register_faults(name, owners)
    entries = []
    place, first_rows = 0, [0] * cores
    for table in tables:
        if table is None:
            entries.append([-1, 0, -1, site] + [1, 1, 0] * cores)
            continue
        digits: list[int] = []
        place_value = 1
        for core in reversed(range(cores)):
            digits = [place_value, table.p_shapes[core], first_rows[core], *digits]
            place_value *= table.p_shapes[core]
            first_rows[core] += table.p_shapes[core]
        padding = -1 if table.padding_idx is None else table.padding_idx
        entries.append([place, table.rows, padding, site, *digits])
        place += 1
    return entries


def fault_message(site: int, index: int, bound: int) -> str:
    """What the fault log would say, for the reference path to raise at once."""
    return _messages[site].format(index=index, bound=bound)


def register_faults(name: str, owners: Sequence[str]) -> int:
    """The site of a bad offset. Those of each table's bad ids follow it, named by `owners`."""
    messages = [
        f"in a look-up in {name}, offsets holds {{index}} out of place; offsets must start at 0, "
        "never fall, and not pass the number of ids, {bound}, which a required closing offset "
        "must equal",
        *(
            f"in a look-up in {owner}, input holds the id {{index}}; ids must be at least 0 and "
            "below {bound}"
            for owner in owners
        ),
    ]
    site = register_sites(*messages)
    _messages.update(enumerate(messages, site))
    return site


# The checks that need no look at the device.


def check_bags(
    input: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    *,
    mode: str,
    closing: str,
    tables: int = 1,
) -> None:
    check_ids(input)
    if input.ndim == 2 and offsets is None:
        bags = input.shape[0]
    elif input.ndim == 1 and offsets is not None:
        check_tensor("offsets", offsets, dtypes=ID_DTYPES, ndim=1)
        bags = offsets.shape[0] - (0 if closing == "absent" else 1)
    else:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and offsets is "
            f"{'None' if offsets is None else 'given'}; input must be 1-dimensional with offsets, "
            "or 2-dimensional without"
        )
    if bags < 0:
        raise ValueError("offsets is empty; it must hold at least the closing offset")
    if bags % tables:
        raise ValueError(
            f"the batch has {bags} bags; it must have as many for each of {tables} tables"
        )
    if weights is not None:
        check_tensor("per_sample_weights", weights, dtypes=FLOATS)
        if weights.shape != input.shape:
            raise ValueError(
                f"per_sample_weights has shape {tuple(weights.shape)}; it must have input's, "
                f"{tuple(input.shape)}"
            )
        if mode != "sum":
            raise ValueError(f"per_sample_weights is given with mode {mode!r}; it needs 'sum'")


def check_ids(input: Tensor) -> None:
    if not isinstance(input, Tensor) or input.dtype not in ID_DTYPES:
        check_tensor("input", input, dtypes=ID_DTYPES)
    # An export runs no kernel, and would take the limit for a constraint on its dynamic sizes.
    if not torch.compiler.is_exporting() and input.numel() > _MOST_IDS:
        raise ValueError(f"input has {input.numel()} ids; a call takes at most {_MOST_IDS}")


def unnest_bags(
    input: Tensor, offsets: Tensor | None, weights: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The ids, offsets and weights of bags given as a nested tensor. The offsets are closed."""
    check_jagged(input)
    if input.ndim != 2 or offsets is not None:
        raise ValueError(
            f"input is nested with {input.ndim} dimensions and offsets is "
            f"{'None' if offsets is None else 'given'}; it must have 2, and no offsets"
        )
    if weights is not None:
        check_tensor("per_sample_weights", weights)
        if not weights.is_nested:
            raise ValueError("per_sample_weights is not nested; it must be, as input is")
        weights = weights.values()
    return input.values(), input.offsets(), weights  # type: ignore[attr-defined]


def check_jagged(input: Tensor) -> None:
    if input.layout != torch.jagged or not input.is_contiguous():
        raise ValueError(
            f"input is nested with layout {input.layout}; it must be torch.jagged, and contiguous"
        )


def refuse_weight(attribute: str) -> None:
    """Called for each attribute that is set. A new `weight` would be stored, and never read."""
    if attribute == "weight":
        raise TypeError(
            "a tensor-train table has cores and no weight, so it cannot share or take one. To tie "
            "an output layer to it, compute F.linear(hidden, table.full_weight()); to start from "
            "a dense table, use from_pretrained"
        )


def wrap_padding_idx(padding_idx: int | None, rows: int) -> int | None:
    if padding_idx is None:
        return None
    check_integer("padding_idx", padding_idx, at_least=-rows, at_most=rows - 1)
    return int(padding_idx % rows)
