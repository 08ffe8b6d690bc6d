"""The module underneath every table: its cores, its settings, and the route of a look-up."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from flatout.embedding.cache import RowCache
from flatout.embedding.fused import FreeList, FusedOptimizer, stored_cores
from flatout.embedding.inputs import (
    MODES,
    Batch,
    Spec,
    Table,
    Unpooled,
    describe_tables,
    refuse_weight,
)
from flatout.embedding.ops import look_up, pool
from flatout.embedding.rules import RULES, Rule, State, states_in
from flatout.embedding.tracing import is_exporting, mark_as_leaf
from flatout.runtime.cache import Scratch
from flatout.runtime.checks import (
    FLOATS,
    check_choice,
    check_number,
    check_process_group,
    check_same_device,
    check_tensor,
)
from flatout.runtime.collectives import Ranks
from flatout.runtime.private import (
    break_graph,
    group_named,
    is_autocasting,
    is_managed_by_fsdp,
    own_modules,
    running_ddp,
)

# What may be set on a table after it is built.
SETTABLE = ("fused_optimizer", "lr", "eps", "betas", "grad_scaler", "validate", "process_group")


class BatchedTables(nn.Module):
    """Tables of one width and ranks, stacked: core k is [Σ p_k, left rank, q_k, right rank].

    `tables` has an entry for each table of a batch; `None` is one that another module serves. Only
    a lone table may be given a `cache`. `name` stands for the module in errors.
    """

    cores: nn.ParameterList
    cache: RowCache | None
    _rules: ClassVar[Mapping[str, Rule]] = RULES
    _cores_name = "cores"
    _knows_its_group = False
    _is_fsdp_managed_module = False  # FSDP sets it. Asking a module for what it lacks is slow.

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
        self._fused = FusedOptimizer(own_modules(self), self._cores_name, len(q_shapes))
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
            for k, row in enumerate(self._specs["sum", "absent"].row_shapes())
        ]
        self._register_cores([torch.empty(shape, device=device, dtype=dtype) for shape in shapes])
        self.cache = None
        self._scratch = Scratch(FreeList.allocate, capacity=1)
        self._name, self._batch_tables = name, list(tables)
        self.fused_optimizer = fused_optimizer
        self._place()
        self.register_load_state_dict_post_hook(BatchedTables._place)
        BatchedTables.reset_parameters(self)
        mark_as_leaf(self)

    @property
    def fused_optimizer(self) -> str | None:
        """The rule by which each backward pass updates the table, or `None` to give gradients.

        The step equals that of `torch.optim.SGD`, `Adagrad` or `Adam`, but a dense row that has no
        gradient is left alone. `"rowwise_adagrad"` keeps one sum for each dense row. 16-bit tables
        are rounded at random, from torch's generator, so they move as far as in float32 on average.
        The state stays in float32.
        """
        return None if self._fused.rule is None else self._fused.rule.name

    @fused_optimizer.setter
    def fused_optimizer(self, name: str | None) -> None:
        check_choice("fused_optimizer", name, (None, *self._rules))
        if name is not None and self._fused.rule is None:
            self.zero_grad()  # Or the first step would take in what another optimizer has applied.
        self._fused.rule = None if name is None else self._rules[name]
        self._provide_for_rule()

    @property
    def lr(self) -> float | Tensor:
        """The fused optimizer's learning rate. A step uses that of its forward pass.

        A 0-d tensor on the GPU may change under a captured CUDA graph.
        """
        return self._fused.lr

    @lr.setter
    def lr(self, lr: float | Tensor) -> None:
        if isinstance(lr, Tensor):
            check_tensor("lr", lr, dtypes=FLOATS, ndim=0)
        else:
            check_number("lr", lr, at_least=0)
        self._fused.lr = lr if isinstance(lr, Tensor) else float(lr)

    @property
    def eps(self) -> float:
        """What the fused optimizer adds to its divisor."""
        return self._fused.eps

    @eps.setter
    def eps(self, eps: float) -> None:
        check_number("eps", eps, at_least=0)
        self._fused.eps = float(eps)

    @property
    def betas(self) -> tuple[float, float]:
        """The decay of the fused Adam's averages: by default (0.9, 0.999)."""
        return self._fused.betas

    @betas.setter
    def betas(self, betas: tuple[float, float]) -> None:
        if not isinstance(betas, Sequence) or len(betas) != 2:
            raise TypeError(f"betas is {betas!r}; it must be two numbers")
        for beta in betas:
            check_number("each of betas", beta, at_least=0, below=1)
        self._fused.betas = (float(betas[0]), float(betas[1]))

    @property
    def grad_scaler(self) -> torch.amp.GradScaler | None:
        """What scales the loss. The fused step unscales, skips an overflow, and tells it of one.

        A copied or unpickled table has none.
        """
        return self._fused.scaler

    @grad_scaler.setter
    def grad_scaler(self, scaler: torch.amp.GradScaler | None) -> None:
        if scaler is not None and not isinstance(scaler, torch.amp.GradScaler):
            raise TypeError(f"grad_scaler is {scaler!r}; it must be a GradScaler or None")
        self._fused.scaler = scaler

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks that share fused steps and the cache. Inside DDP it becomes DDP's group.

        Set it on all of them together: that copies the first rank's table to the others.
        Ordinary gradients are left for DDP to average. A copied or unpickled table has no group.
        """
        return None if self._fused.group is None else group_named(self._fused.group)

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        if group is not None:
            check_process_group(group)
            copy_from_first_rank([*self.parameters(), *self.buffers()], group)
        self._fused.group = None if group is None else group.group_name  # An operator can take it.
        self._knows_its_group = group is not None

    def reset_parameters(self) -> None:
        """Draw normal cores whose product has entries of mean 0 and deviation `init_std`.

        The fused optimizer's state and the cache are cleared.
        """
        for core, (left, _, right) in zip(
            self.cores, self._specs["sum", "absent"].row_shapes(), strict=True
        ):
            nn.init.normal_(
                core, std=self.init_std ** (1 / len(self.cores)) / (left * right) ** 0.25
            )
        for state in states_in(self):
            state.reset()
        if self.cache is not None:
            self.cache.reset()

    # A look-up.

    def _pooled(
        self, input: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str, closing: str
    ) -> Tensor:
        """[bags per table, own tables × width], for arguments that `check_bags` has passed."""
        cores = self._core_tensors()
        batch, spec = self._batch(cores[0], input, offsets, weights), self._specs[mode, closing]
        if (
            mode == "max"
            or self._changes_rows()
            or (weights is not None and weights.requires_grad and torch.is_grad_enabled())
            or torch.are_deterministic_algorithms_enabled()
        ):
            output = pool(self._rows(cores, batch, closing), weights, batch, spec)
        else:
            output = look_up(
                cores, batch, spec, self._active_optimizer(), self.validate, self._scratch
            )
        return output if output.dtype is cores[0].dtype else output.to(cores[0].dtype)

    def _core_tensors(self) -> list[Tensor]:
        """The cores for a look-up, once it is settled how they will be trained."""
        container, rule = own_modules(self)[self._cores_name], self._fused.rule
        if rule is not None or self._has_cache():
            if not self._knows_its_group and running_ddp() is not None:
                self._notice_ddp()
            if self._is_fsdp_managed_module and is_managed_by_fsdp(container):
                raise ValueError(
                    "FSDP shards this table, so fused_optimizer must be None and it must have no "
                    "cache; or else have FSDP ignore its parameters, and set its process_group"
                )
        cores = stored_cores(container)
        if len(cores) == len(self.q_shapes):
            return cores
        if rule is not None:
            raise ValueError(
                f"fused_optimizer is {rule.name!r}; it must be None when a core is computed from "
                "other parameters, since the step would be lost"
            )
        return list(container)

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

    def _changes_rows(self) -> bool:
        """Whether `_rows` does more than look them up."""
        return self.cache is not None

    def _rows(self, cores: Sequence[Tensor], batch: Batch, closing: str) -> Unpooled:
        """A row for each id, and the bag that it belongs to."""
        fused, batch = self._active_optimizer(), Batch(batch.tables, batch.ids, batch.offsets, None)
        rows = look_up(
            cores, batch, self._specs["none", closing], fused, self.validate, self._scratch
        )
        if self.cache is None:
            return rows
        return Unpooled(self.cache.override(rows, batch.ids, fused), rows.bags, rows.status)

    # The fused optimizer.

    def _active_optimizer(self) -> FusedOptimizer | None:
        """The fused optimizer, if what is now computed from the table will have a fused step."""
        fused = self._fused
        if fused.rule is None or not torch.is_grad_enabled():
            return None
        if fused.scaler is None and is_autocasting():
            self._refuse_scaled_loss()
        return fused

    def _refuse_scaled_loss(self) -> None:
        device = self.cores[0].device.type
        if (
            torch.is_autocast_enabled(device)
            and torch.get_autocast_dtype(device) == torch.float16
            and any(parameter.requires_grad for parameter in self.parameters())
        ):
            raise ValueError(
                "grad_scaler is None under float16 autocast, so the fused optimizer would step by "
                "the scaled gradient; it must be the loss's GradScaler, or GradScaler("
                "enabled=False) if the loss is not scaled. For inference, use torch.no_grad()"
            )

    def _for_torch_ops(self, parameters: Sequence[Tensor], first: int = 0) -> list[Tensor]:
        """The parameters from `first` on, such that their gradients reach the fused step if any."""
        fused = self._active_optimizer()
        if fused is None or is_exporting():
            return list(parameters)
        return fused.redirect(parameters, first)

    def _provide_for_rule(self) -> None:
        rule, cache = self._fused.rule, self.cache
        if rule is not None and rule.state:
            if not hasattr(self, rule.name):
                self.add_module(rule.name, State(rule.state, self.cores))
            if cache is not None and not hasattr(cache, rule.name):
                cache.add_module(rule.name, State(rule.cache_state or rule.state, [cache.weight]))
        self._make_proxies()

    def _make_proxies(self) -> None:
        self._fused.proxies = ()
        if self._fused.rule is not None:
            cached = [] if self.cache is None else [self.cache.weight]
            self._fused.make_proxies([*self.cores, *cached])

    # The cache.

    def _has_cache(self) -> bool:
        return self.cache is not None

    def _add_cache(self, size: int) -> None:
        self.cache = RowCache(size, math.prod(self.q_shapes), self.cores[0])
        self._provide_for_rule()

    @torch.no_grad()
    def _fill_cache(self, cache: RowCache) -> None:
        cores = self._core_tensors()
        ids = cache.frequent.most_frequent(len(cache.weight))
        batch = self._batch(cores[0], ids[:, None], None, None)
        rows = look_up(cores, batch, self._specs["none", "absent"], None, False, self._scratch)
        cache.assign(ids, rows.values)
        if self.process_group is not None:  # The rows' last bits may differ between ranks.
            copy_from_first_rank([cache.weight], self.process_group)

    # DDP keeps equal only what gradients change, so fused steps and the cache need its group.

    def _notice_ddp(self) -> None:
        if not (self.training or torch.is_grad_enabled()):
            return  # One rank may evaluate alone.
        if torch.compiler.is_compiling():
            break_graph(
                "a tensor-train table joins DDP's group at its first call; "
                "set its process_group beforehand to compile it whole"
            )
            torch.compiler.disable(self._take_ddp_group)()
        else:
            self._take_ddp_group()

    def _take_ddp_group(self) -> None:
        ddp, own = running_ddp(), set(self.parameters())
        named = ddp.module.named_parameters()
        # A table that DDP was told to ignore is this rank's own.
        if any(p in own and name not in ddp.parameters_to_ignore for name, p in named):
            self.process_group = ddp.process_group
        self._knows_its_group = True

    # Building, moving and copying.

    def _register_cores(self, cores: list[Tensor]) -> None:
        self.cores = nn.ParameterList(cores)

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
        self._scratch.clear()
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        """A table without a fused optimizer passes over the state of one, in torch's own copy."""
        if self._fused.rule is None:
            unused = tuple(
                f"{prefix}{owner}{name}."
                for name in self._rules
                if not hasattr(self, name)
                for owner in ("", "cache.")
            )
            for key in [key for key in state if key.startswith(unused)]:
                del state[key]
        super()._load_from_state_dict(state, prefix, *others)

    def __setattr__(self, name: str, value: Any) -> None:
        refuse_weight(name)
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no group, and no scaler: a copy of that would not follow the loss's own."""
        dropped: Any = dict.fromkeys(("scaler", "group", "pending", "after_pass"))
        fused = dataclasses.replace(self._fused, proxies=(), **dropped)
        return super().__getstate__() | {"_fused": fused, "_knows_its_group": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._describe_tables()  # Sites in the fault log are numbered anew by each process.
        self._make_proxies()


@torch.no_grad()
def copy_from_first_rank(tensors: Iterable[Tensor], group: "dist.ProcessGroup") -> None:
    ranks = Ranks(group)
    for tensor in tensors:
        if not tensor.is_meta:
            tensor.copy_(ranks.broadcast(tensor.detach()))
