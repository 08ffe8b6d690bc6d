"""The module underneath every table: cores, cache, and the choice of route."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from flatout.embedding.arguments import MODES, refuse_weight
from flatout.embedding.cache import RowCache
from flatout.embedding.collectives import copy_from_first_rank
from flatout.embedding.fused import Fused
from flatout.embedding.ops import look_up
from flatout.embedding.pooling import pool
from flatout.embedding.request import Batch, Rows, Spare, Spec, Table, describe_tables
from flatout.embedding.rules import states_in
from flatout.runtime.checks import FLOATS, check_choice, check_number, check_same_device


class Trains(Fused):
    """Tables of one width and ranks, stacked: core k is [Σ p_k, left rank, q_k, right rank].

    `tables` has an entry for each table of a batch; `None` is one that another module serves. Only
    a lone table may be given a `cache`. `name` stands for the module in errors.
    """

    def __init__(
        self,
        tables: Sequence[Table | None],
        q_shapes: tuple[int, ...],
        ranks: tuple[int, ...],
        *,
        name: str,
        init_std: float,
        fused_optimizer: str | None,
        lr: float | Tensor,
        eps: float,
        grad_scaler: torch.amp.GradScaler | None,
        validate: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        check_number("init_std", init_std, above=0)
        check_choice("dtype", dtype, (None, *FLOATS))
        self.q_shapes, self.ranks = q_shapes, ranks
        self.init_std = init_std
        self.lr, self.eps, self.grad_scaler = lr, eps, grad_scaler
        self.validate = validate

        own = [table for table in tables if table is not None]
        self._own_tables = len(own)
        self._specs = {
            kind: Spec(q_shapes, ranks, len(own), *kind)
            for kind in itertools.product((*MODES, "none"), ("absent", "present", "exact"))
        }
        shapes = [
            (sum(table.p_shapes[k] for table in own), *row)
            for k, row in enumerate(self._spec("sum", "absent").row_shapes())
        ]
        self._register_cores([torch.empty(shape, device=device, dtype=dtype) for shape in shapes])
        self.cache = None
        self._spare = Spare()
        self._name, self._batch_tables = name, list(tables)
        self.fused_optimizer = fused_optimizer
        self._place()
        self.register_load_state_dict_post_hook(Trains._place)
        Trains.reset_parameters(self)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_weight(name)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._describe_tables()  # Sites in the fault log are numbered anew by each process.

    def reset_parameters(self) -> None:
        """Draw normal cores whose product has entries of mean 0 and deviation `init_std`.

        The fused optimizer's state and the cache are cleared.
        """
        for core, (left, _, right) in zip(
            self.cores, self._spec("sum", "absent").row_shapes(), strict=True
        ):
            nn.init.normal_(
                core, std=self.init_std ** (1 / len(self.cores)) / (left * right) ** 0.25
            )
        for state in states_in(self):
            state.reset()
        if self.cache is not None:
            self.cache.reset()

    def _pooled(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, closing: str
    ) -> Tensor:
        """[bags per table, own tables × width], for arguments that `check_bags` has passed."""
        cores = self._core_tensors()
        batch, spec = self._batch(cores[0], input, offsets, weights), self._spec(mode, closing)
        if (
            mode == "max"
            or self._changes_rows()
            or (weights is not None and weights.requires_grad and torch.is_grad_enabled())
            or torch.are_deterministic_algorithms_enabled()
        ):
            output = pool(self._rows(cores, batch, closing), weights, batch, spec)
        else:
            output = look_up(cores, batch, spec, self._fused(), self.validate, self._spare)
        return output if output.dtype is cores[0].dtype else output.to(cores[0].dtype)

    def _core_tensors(self) -> list[Tensor]:
        """The cores for a look-up, once it is settled how they will be trained."""
        if self._rule is not None or self.cache is not None:
            self._notice_ddp()
            if self._is_fsdp_managed_module and hasattr(self.cores, "_is_fsdp_managed_module"):
                raise ValueError(
                    "FSDP shards this table, so fused_optimizer must be None and cache_size 0; "
                    "or else have FSDP ignore its parameters, and set its process_group"
                )
        return self._own_cores()

    def _changes_rows(self) -> bool:
        """Whether `_rows` does more than look them up."""
        return self.cache is not None

    def _rows(self, cores: Sequence[Tensor], batch: Batch, closing: str) -> Rows:
        """A row for each id, and the bag that it belongs to."""
        fused, batch = self._fused(), Batch(batch.tables, batch.ids, batch.offsets, None)
        rows = look_up(cores, batch, self._spec("none", closing), fused, self.validate, self._spare)
        if self.cache is None:
            return rows
        return Rows(self.cache.override(rows, batch.ids, fused), rows.bags, rows.header)

    def _add_cache(self, size: int) -> None:
        self.cache = RowCache(size, math.prod(self.q_shapes), self.cores[0])
        self._provide_for_rule()

    @torch.no_grad()
    def _fill_cache(self, cache: RowCache) -> None:
        cores = self._core_tensors()
        ids = cache.frequent.most_frequent(len(cache.weight))
        batch = self._batch(cores[0], ids[:, None], None, None)
        rows = look_up(cores, batch, self._spec("none", "absent"), None, False, self._spare)
        cache.assign(ids, rows.values)
        if self._group is not None:  # The rows' last bits may differ between ranks.
            copy_from_first_rank([cache.weight], self._group)

    def _register_cores(self, cores: list[Tensor]) -> None:
        self.cores = nn.ParameterList(cores)

    def _batch(
        self, core: Tensor, ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Batch:
        device, tables = core.device, self._tables
        if (
            ids.device != device
            or (offsets is not None and offsets.device != device)
            or (weights is not None and weights.device != device)
        ):
            check_same_device(table=core, input=ids, offsets=offsets, per_sample_weights=weights)
        return Batch(
            tables if tables.device == device else tables.to(device),
            ids.contiguous(),
            None if offsets is None else offsets.contiguous(),
            None if weights is None else weights.detach().contiguous(),
        )

    def _spec(self, pooling: str, closing: str) -> Spec:
        return self._specs[pooling, closing]

    def _place(self, *_: object) -> None:
        """Bring what is neither parameter nor buffer to where the cores now are."""
        if not hasattr(self, "_tables") or self._tables.device != self.cores[0].device:
            self._describe_tables()
        self._make_proxies()

    def _describe_tables(self) -> None:
        # Not a buffer: `to_empty` would fill one with garbage, and kernels trust it for addresses.
        entries = describe_tables(self._batch_tables, len(self.q_shapes), self._name)
        self._tables: Tensor = torch.tensor(entries, device=self.cores[0].device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self._place()
        self._spare.clear()
        return self
