"""Which tables a checkpoint fits. Cores of the same shapes can hold quite different ones."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flatout.embedding.request import Table

FORMAT = 2
_KEY = "_extra_state"
_MOST_CORES = 4
_COLUMNS = 3 + 3 * _MOST_CORES


class Layout(NamedTuple):
    """All that says how a table's rows are read from its cores."""

    num_embeddings: int
    padding_idx: int | None
    p_shapes: tuple[int, ...]
    q_shapes: tuple[int, ...]
    ranks: tuple[int, ...]

    @classmethod
    def of(cls, table: Table, q_shapes: tuple[int, ...], ranks: tuple[int, ...]) -> "Layout":
        return cls(table.rows, table.padding_idx, table.p_shapes, q_shapes, ranks)


def encode(layouts: Sequence[Layout]) -> Tensor:
    """A row for each table. It is a tensor because safetensors stores nothing else."""
    rows = [
        [FORMAT, count, -1 if padding is None else padding]
        + [value for shape in shapes for value in (*shape, *[0] * (_MOST_CORES - len(shape)))]
        for count, padding, *shapes in layouts
    ]
    return torch.tensor(rows, dtype=torch.int64, device="cpu")


def check_fit(stored: object, layouts: Sequence[Layout], prefix: str) -> None:
    """Raises as torch does for a tensor of the wrong shape, but before anything is copied."""
    problem = _misfit(stored, layouts)
    if problem is not None:
        place = f" under {prefix!r}" if prefix else ""
        raise RuntimeError(f"the tensor-train checkpoint{place} cannot be loaded: {problem}")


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
        layout, core = encode(self._layouts()), next(self.parameters())
        return layout if core.is_meta else layout.to(core.device)

    def set_extra_state(self, state: Tensor) -> None:
        """The layout is checked and not loaded: the constructor's arguments decide it."""

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        layouts = self._layouts()
        # Format 1 has no layout. `state` is torch's own copy.
        check_fit(state.setdefault(prefix + _KEY, encode(layouts)), layouts, prefix)
        super()._load_from_state_dict(state, prefix, *others)
