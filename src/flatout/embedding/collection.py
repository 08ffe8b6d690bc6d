"""Many tables, looked up together."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flatout.embedding.inputs import (
    MODES,
    Table,
    check_bags,
    check_ids,
    refuse_weight,
    wrap_padding_idx,
)
from flatout.embedding.reference import full_table
from flatout.embedding.shapes import Layout, SavesLayout, resolve_shape
from flatout.embedding.tables import BatchedTables
from flatout.embedding.tracing import mark_as_leaf
from flatout.runtime.checks import check_choice, check_integer
from flatout.runtime.faults import raise_pending_fault

Factors = Sequence[int] | None


def _of_every_stack(name: str) -> Any:
    def set_all(collection: "Stacks", value: Any) -> None:
        for stack in collection.stacks:
            setattr(stack, name, value)

    return property(
        lambda collection: getattr(collection.stacks[0], name),
        set_all,
        doc=f"`{name}` as for `TTEmbeddingBag`, of every table.",
    )


class Stacks(SavesLayout):
    """What collections share: stacks of tables that are set together, and their outputs' order."""

    stacks: Any

    fused_optimizer = _of_every_stack("fused_optimizer")
    lr = _of_every_stack("lr")
    eps = _of_every_stack("eps")
    betas = _of_every_stack("betas")
    grad_scaler = _of_every_stack("grad_scaler")
    validate = _of_every_stack("validate")
    process_group = _of_every_stack("process_group")

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_weight(name)
        super().__setattr__(name, value)

    def _plan_runs(self, stack_of: Sequence[int], widths: Sequence[int]) -> None:
        """Neighbouring tables of one stack come out side by side, and are moved as one run."""
        self._run_widths: list[list[int]] = [[] for _ in self.stacks]
        self._runs: list[tuple[int, int]] = []
        for stack, run in itertools.groupby(range(len(widths)), stack_of.__getitem__):
            self._runs.append((stack, len(self._run_widths[stack])))
            self._run_widths[stack].append(sum(widths[table] for table in run))

    def _joined(self, outputs: Sequence[Tensor]) -> Tensor:
        if len(outputs) == 1:
            return outputs[0]
        parts = [out.split(w, dim=1) for out, w in zip(outputs, self._run_widths, strict=True)]
        return torch.cat([parts[stack][run] for stack, run in self._runs], dim=1)


class TTEmbeddingBagCollection(Stacks):
    """Tensor-train tables of any sizes. All those of one width and rank share their launches.

    The other arguments are those of `TTEmbeddingBag`, and hold for every table. There is no cache,
    `max_norm` or `scale_grad_by_freq`. A bad id fills with NaN the output of every table that has
    the faulty one's width and rank.

    Args:
        num_embeddings: The rows of each table.
        embedding_dim: One width for all tables, or a list with one for each.
        rank: One rank for all, or a list with an entry for each table: a rank, or its ranks.
        p_shapes: A list with each table's factors, or `None` where they are to be chosen.
        q_shapes: The same, for the widths.
        padding_idx: One for all, or a list with one, or `None`, for each table.
    """

    def __init__(
        self,
        num_embeddings: Sequence[int],
        embedding_dim: int | Sequence[int],
        rank: int | Sequence[int | Sequence[int]] = 32,
        p_shapes: Sequence[Factors] | None = None,
        q_shapes: Sequence[Factors] | None = None,
        mode: str = "sum",
        *,
        padding_idx: int | Sequence[int | None] | None = None,
        include_last_offset: bool = False,
        init_std: float = 1.0,
        fused_optimizer: str | None = None,
        lr: float | Tensor = 0.01,
        eps: float = 1e-10,
        grad_scaler: torch.amp.GradScaler | None = None,
        validate: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(num_embeddings, Sequence) or not num_embeddings:
            raise ValueError(
                f"num_embeddings is {num_embeddings!r}; it must list each table's rows"
            )
        check_choice("mode", mode, MODES)
        count = len(num_embeddings)
        self.num_embeddings = tuple(num_embeddings)
        self.embedding_dims = _for_each("embedding_dim", embedding_dim, count)
        self.mode, self.include_last_offset = mode, include_last_offset
        shapes = [
            resolve_shape(*arguments)
            for arguments in zip(
                num_embeddings,
                self.embedding_dims,
                _for_each("rank", rank, count),
                _for_each("p_shapes", p_shapes, count),
                _for_each("q_shapes", q_shapes, count),
                strict=True,
            )
        ]
        self._tables = [
            Table(int(rows), shape.p_shapes, wrap_padding_idx(padding, rows))
            for rows, shape, padding in zip(
                num_embeddings, shapes, _for_each("padding_idx", padding_idx, count), strict=True
            )
        ]

        kinds = list(dict.fromkeys((shape.q_shapes, shape.ranks) for shape in shapes))
        self._stack_of = [kinds.index((shape.q_shapes, shape.ranks)) for shape in shapes]
        self.stacks = nn.ModuleList(
            BatchedTables(
                [
                    t if s == stack else None
                    for t, s in zip(self._tables, self._stack_of, strict=True)
                ],
                *kind,
                name=f"{type(self).__name__}({list(num_embeddings)})",
                init_std=init_std,
                fused_optimizer=fused_optimizer,
                lr=lr,
                eps=eps,
                grad_scaler=grad_scaler,
                validate=validate,
                device=device,
                dtype=dtype,
            )
            for stack, kind in enumerate(kinds)
        )
        self._plan_runs(self._stack_of, self.embedding_dims)
        self.process_group = process_group
        mark_as_leaf(self)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool the same number of bags from every table, into [bags, Σ embedding_dims].

        Args:
            input: Ids local to their tables: [tables, bags, ids a bag], or 1-D with `offsets`.
            offsets: Where each bag starts in `input`: all bags of table 0, then of table 1, ...
            per_sample_weights: A factor for each id, with `mode="sum"`.
        """
        tables, weights = len(self.num_embeddings), per_sample_weights
        check_ids(input)
        if offsets is None:
            if input.ndim != 3 or input.shape[0] != tables:
                raise ValueError(
                    f"input has shape {tuple(input.shape)}; without offsets it must be "
                    f"[{tables} tables, bags, ids a bag]"
                )
            if isinstance(weights, Tensor) and weights.shape == input.shape:
                weights = weights.flatten(0, 1)
            input = input.flatten(0, 1)
        closing = "present" if self.include_last_offset else "absent"
        check_bags(input, offsets, weights, mode=self.mode, closing=closing, tables=tables)

        return self._joined(
            [stack._pooled(input, offsets, weights, self.mode, closing) for stack in self.stacks]
        )

    def table_cores(self, table: int) -> list[Tensor]:
        """Views of one table's cores, shaped as those of a `TTEmbeddingBag`."""
        check_integer("table", table, at_least=0, at_most=len(self._tables) - 1)
        return self._part_of(table, list(self.stacks[self._stack_of[table]].cores))

    def full_weight(self, table: int) -> Tensor:
        """One table, dense: [its rows, its width]. Differentiable."""
        raise_pending_fault()
        check_integer("table", table, at_least=0, at_most=len(self._tables) - 1)
        stack, (rows, _, padding_idx) = self.stacks[self._stack_of[table]], self._tables[table]
        cores = stack._core_tensors()
        own = self._part_of(table, stack._for_torch_ops(cores))
        return full_table(own, rows, padding_idx).to(cores[0].dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dims}, mode={self.mode!r}"

    def _layouts(self) -> list[Layout]:
        return [
            Layout.of(table, self.stacks[stack].q_shapes, self.stacks[stack].ranks)
            for table, stack in zip(self._tables, self._stack_of, strict=True)
        ]

    def _part_of(self, table: int, stacked: Sequence[Tensor]) -> list[Tensor]:
        stack = self._stack_of[table]
        earlier = [self._tables[t].p_shapes for t in range(table) if self._stack_of[t] == stack]
        return [
            core.narrow(0, sum(p[k] for p in earlier), self._tables[table].p_shapes[k])
            for k, core in enumerate(stacked)
        ]


def _for_each(name: str, value: Any, tables: int) -> tuple[Any, ...]:
    if not isinstance(value, Sequence):
        return (value,) * tables
    if len(value) != tables:
        raise ValueError(f"{name} is {value!r}; it must have an entry for each of {tables} tables")
    return tuple(value)
