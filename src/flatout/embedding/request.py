"""What a look-up is given, in the form that the kernels and the reference both take."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import Tensor

from flatout.runtime.faults import register_sites

# Places in an entry of `describe_tables`.
SITE, DIGITS = 3, 4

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


class Step(NamedTuple):
    """What every parameter's update shares, in one fused step.

    Attributes:
        rule: The name of a `rules.Rule`.
        lr: The learning rate.
        eps: Added to the rule's divisor.
        header: Starts as a plan does. If it is faulty, nothing is updated.
        seed: For 16-bit parameters, an int32 that decides how they are rounded.
    """

    rule: str
    lr: float | Tensor
    eps: float
    header: Tensor
    seed: Tensor | None

    def rate(self) -> tuple[Tensor | None, float]:
        """`lr` as a kernel takes it: in memory, or else by value."""
        return (None, self.lr) if isinstance(self.lr, float) else (self.lr, 0.0)


class Rows(NamedTuple):
    """The result of a look-up without pooling.

    Attributes:
        values: A row for each id.
        bags: The row of a pooled output to which each id belongs, or -1.
        header: Starts as a plan does, with whether the batch is faulty.
    """

    values: Tensor
    bags: Tensor
    header: Tensor


class Spare(dict[Hashable, Tensor]):
    """The zeros in which a table's last backward pass summed, kept for the next one.

    Allocating and clearing them anew is a third of that pass's host time. Copies start empty.
    """

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Spare, ()


class Table(NamedTuple):
    rows: int
    p_shapes: tuple[int, ...]
    padding_idx: int | None = None


def describe_tables(tables: Sequence[Table | None], cores: int, name: str) -> list[list[int]]:
    """How each table's ids map to rows of the cores, in which the tables are stacked.

    An entry holds the table's place in the output, its row count and its padding id; the module's
    first site in the fault log; then, for each core, a digit's place value, its radix and the
    table's first row. `None` is a table that other cores hold: its place is -1 and its ids are
    passed over. `name` is the module's, for errors.
    """
    site = _register_faults(name, len(tables))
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


def _register_faults(name: str, tables: int) -> int:
    """The site of a bad offset. Those of each table's bad ids follow it."""
    owners = [name] if tables == 1 else [f"table {table} of {name}" for table in range(tables)]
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
