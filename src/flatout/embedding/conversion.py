"""`compress`: converting the tables of an existing model, and the output layers tied to them."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from flatout.embedding.budget import Size, bytes_allowed, fewest_bytes, share
from flatout.embedding.decompose import energy
from flatout.embedding.drop_ins import DenseOrTrain, Embedding, EmbeddingBag
from flatout.embedding.inputs import refuse_weight
from flatout.embedding.modules import SingleTable
from flatout.embedding.shapes import Shape
from flatout.embedding.ties import following_ties
from flatout.embedding.tracing import mark_as_leaf
from flatout.runtime.checks import FLOATS, check_choice
from flatout.runtime.private import own_parameters

# By exact type: a subclass may read `weight`, or compute something else.
_DROP_INS: dict[type, type[DenseOrTrain]] = {
    nn.Embedding: Embedding,
    nn.EmbeddingBag: EmbeddingBag,
    Embedding: Embedding,
    EmbeddingBag: EmbeddingBag,
}


@dataclass(frozen=True)
class TableReport:
    """What `compress` did with one table.

    Attributes:
        shape: Its rows and width.
        bytes_before: The size of its weight.
        bytes_after: The size of what now holds it.
        ranks: The ranks of its train, or `None` if it is still dense.
        error: ‖new − old‖ / ‖old‖, or `None` if the train was drawn anew.
        tied: The other modules that share it.
        note: Why it is still dense.
    """

    shape: tuple[int, ...]
    bytes_before: int
    bytes_after: int
    ranks: tuple[int, ...] | None
    error: float | None
    tied: tuple[str, ...]
    note: str


@dataclass(frozen=True)
class CompressionReport:
    """The result of `compress`. It prints as a table.

    Attributes:
        tables: By the name of the table's module.
    """

    tables: dict[str, TableReport]

    @property
    def bytes_before(self) -> int:
        """The size of all the tables, as they were."""
        return sum(table.bytes_before for table in self.tables.values())

    @property
    def bytes_after(self) -> int:
        """Their size now, which is within the budget."""
        return sum(table.bytes_after for table in self.tables.values())

    def __str__(self) -> str:
        lines = [("table", "shape", "bytes before", "bytes after", "ranks", "error", "")]
        lines += [
            (
                name or "(model)",
                " × ".join(map(str, table.shape)),
                f"{table.bytes_before:,}",
                f"{table.bytes_after:,}",
                str(table.ranks or "dense"),
                "new" if table.error is None else f"{table.error:.3g}",
                table.note or (f"tied to {', '.join(table.tied)}" if table.tied else ""),
            )
            for name, table in self.tables.items()
        ]
        lines.append(("total", "", f"{self.bytes_before:,}", f"{self.bytes_after:,}", "", "", ""))
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


class TiedLinear(nn.Linear):
    """An `nn.Linear` whose weight is a compressed table, rebuilt in each call."""

    table: DenseOrTrain

    def tie(self, table: DenseOrTrain) -> None:
        del self.weight
        vars(self)["table"] = table  # Not a child, so checkpoints hold the cores once.
        mark_as_leaf(self)

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.table.full_weight(), self.bias)

    def reset_parameters(self) -> None:
        """Draw the bias as torch does. The weight is the table's to draw."""
        if self.bias is not None:
            nn.init.uniform_(self.bias, -(self.in_features**-0.5), self.in_features**-0.5)

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "table" in vars(self):
            raise AttributeError("a tied layer has no weight; read table.full_weight()")
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_weight(name)
        super().__setattr__(name, value)


@dataclass
class _Table:
    """A weight, and the modules that hold it, by name. The first of them is an embedding."""

    weight: Tensor
    holders: dict[str, Any]
    obstacle: str

    @property
    def name(self) -> str:
        return next(iter(self.holders))

    def size(self) -> Size:
        rows, width = self.weight.shape
        is_padded = self.holders[self.name].padding_idx is not None
        return Size(rows, width, self.weight.itemsize, is_padded)


def compress(
    model: nn.Module, budget: int | float, *, trained: bool = True, skip: Collection[str] = ()
) -> CompressionReport:
    """Turn a model's `nn.Embedding`s and `nn.EmbeddingBag`s into tensor trains, in place.

    The tables get ranks as equal as the budget allows, and one stays dense where that is smaller.
    The ranks depend only on sizes, so a checkpoint fits any like model with the same budget. Each
    module keeps its identity, settings and hooks, and an `nn.Linear` that shares a table's weight
    follows its train. Build optimizers, and wrap the model for DDP or FSDP, afterwards.

    If an error is raised, the model is as it was.

    Args:
        model: Any module. Tables that are compressed already are left out, of the budget too.
        budget: For all the tables, dense ones included: an int is bytes, and a float is a share
            of their present size, at most 1.
        trained: Fit each train to its table, by TT-SVD. Otherwise draw it anew, at the table's
            scale, which is much faster. Tables on the meta device are always drawn anew.
        skip: The names of tables to keep dense.

    Returns:
        Each table's size and error.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be an nn.Module")
    check_choice("trained", trained, (True, False))
    tables = _find_tables(model, skip)
    shapes = _choose_shapes(tables, budget)
    trains = {
        table.name: _build_train(table, shape, trained)
        for table in tables
        if (shape := shapes.get(table.name)) is not None
    }

    with following_ties(model):  # All that can fail is done.
        for table in tables:
            if table.name in trains:
                _convert(table, *trains[table.name])

    reports = {}
    for table in tables:
        before, (_, *tied) = table.weight.nbytes, table.holders
        if table.name in trains:
            tt, _ = trains[table.name]
            after = table.size().bytes(shapes[table.name])
            outcome: Any = (after, tt.ranks, tt.compression_error, tuple(tied), "")
        else:
            outcome = (before, None, 0.0, tuple(tied), table.obstacle or "fits the budget")
        reports[table.name] = TableReport(tuple(table.weight.shape), before, *outcome)
    return CompressionReport(reports)


def _find_tables(model: nn.Module, skip: Collection[str]) -> list[_Table]:
    if isinstance(skip, str) or not isinstance(skip, Collection):
        raise TypeError(f"skip is {skip!r}; it must be a list of names")
    named = {
        name: module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and hasattr(module, "weight")
    }
    if not named:
        raise ValueError("model has no dense nn.Embedding or nn.EmbeddingBag; it must have one")
    for name in skip:
        check_choice("a name in skip", name, named)
    skipped = {named[name] for name in skip}

    holders: dict[int, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)][name] = module
    tables = []
    seen: set[nn.Module] = set()
    for name, module in named.items():
        if module not in seen:
            weight = module.weight
            sharing = {name: module} | holders[id(weight)]
            seen.update(sharing.values())
            obstacle = "skipped" if skipped & {*sharing.values()} else _obstacle(weight, sharing)
            tables.append(_Table(weight, sharing, obstacle))
    return tables


def _obstacle(weight: Tensor, holders: dict[str, Any]) -> str:
    """Why the table must stay dense, if it must."""
    first = next(iter(holders.values()))
    for name, module in holders.items():
        is_known = type(module) in _DROP_INS or type(module) is nn.Linear
        if not is_known or "forward" in vars(module):
            return f"{name or 'the model'} is a {type(module).__name__}, which may read its weight"
        if own_parameters(module).get("weight") is not weight or type(weight) is not nn.Parameter:
            return "its weight is computed or sharded"
        if type(module) is not nn.Linear and _behaviour(module) != _behaviour(first):
            return f"it is shared with {name}, which has other settings"
    if weight.dtype not in FLOATS or not weight.numel():
        return f"its weight is empty or of an unsupported dtype ({weight.dtype})"
    return ""


def _behaviour(module: Any) -> dict[str, Any]:
    return {name: getattr(module, name) for name in (*_DROP_INS[type(module)]._settings, "sparse")}


def _choose_shapes(tables: list[_Table], budget: int | float) -> dict[str, Shape | None]:
    allowed = bytes_allowed(budget, sum(table.weight.nbytes for table in tables))
    sizes = {table.name: table.size() for table in tables if not table.obstacle}
    kept = [table for table in tables if table.obstacle]
    fixed = sum(table.weight.nbytes for table in kept)
    least = fixed + fewest_bytes([*sizes.values()])
    if allowed < least:
        reasons = "".join(f". {table.name!r} stays dense: {table.obstacle}" for table in kept)
        raise ValueError(
            f"budget is {budget!r}, or {allowed} bytes; it must be at least {least} bytes{reasons}"
        )
    return dict(zip(sizes, share([*sizes.values()], allowed - fixed), strict=True))


def _build_train(table: _Table, shape: Shape, trained: bool) -> tuple[SingleTable, Tensor | None]:
    module, weight = table.holders[table.name], table.weight.detach()
    options: dict[str, Any] = {"device": weight.device, "dtype": weight.dtype}
    options["init_std"] = getattr(module, "init_std", 1.0)
    if not weight.is_meta:
        scale = math.sqrt(energy(weight) / weight.numel())
        if not math.isfinite(scale):
            raise ValueError(f"the table {table.name!r} holds NaN or infinity; it must be finite")
        if not scale:
            raise ValueError(
                f"the table {table.name!r} is all zeros, from which a train cannot learn; "
                "initialise it, or name it in skip"
            )
        options["init_std"] = scale
    build = _DROP_INS[type(module)]._train_for
    tt, padding_row = build(module, shape, weight if trained else None, **options)
    if padding_row is not None:
        padding_row.copy_(weight[module.padding_idx])
    return tt.requires_grad_(table.weight.requires_grad), padding_row


def _convert(table: _Table, tt: SingleTable, padding_row: Tensor | None) -> None:
    """Each module changes its class, so that its hooks and all references to it stay good."""
    has_head = any(type(module) is nn.Linear for module in table.holders.values())
    for module in table.holders.values():
        if type(module) is nn.Linear:
            module.__class__ = TiedLinear
            TiedLinear.tie(module, table.holders[table.name])  # type: ignore[arg-type]
        else:
            module.tt = None
            module.__class__ = _DROP_INS[type(module)]
            module.sparse = module.sparse and not has_head  # A head made the gradient dense.
            module._adopt(tt, padding_row)
