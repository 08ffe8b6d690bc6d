"""Dense tables and trains of one width, with a cache of frequent rows that keeps itself up."""

import itertools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatout.embedding.cache import RowCache
from flatout.embedding.configs import EmbeddingBagConfig
from flatout.embedding.fused import FusedOptimizer, redirect_gradient
from flatout.embedding.inputs import DIGITS, Batch, Spec, Table, describe_tables, register_faults
from flatout.embedding.ops import look_up, look_up_mixed, pool
from flatout.embedding.reference import full_table
from flatout.embedding.routes import GAIN, route
from flatout.embedding.shapes import Shape
from flatout.embedding.sketch import Sketch
from flatout.embedding.tables import BatchedTables, copy_from_first_rank
from flatout.embedding.tracing import is_exporting
from flatout.runtime.backend import use_kernel
from flatout.runtime.device import is_capturing
from flatout.runtime.precision import working_dtype
from flatout.runtime.private import constant_when_traced, is_in_functorch, own_buffers, own_modules

_LONGEST_INTERVAL = 512
_KEPT_ORDERS = 16
_NO_TRAIN = Table(1, (1, 1, 1))  # Stands in where all tables are dense, since the trains check ids.

# Its name, its route, and its digits as in `describe_tables`.
_Feature = tuple[str, tuple[int, ...], tuple[int, ...]]


class MixedTables(BatchedTables):
    """`cache.weight` has the cache's rows, and then those that are always dense, table by table.

    `shapes` has each table's train, or `None`; they must agree in their columns and ranks. No two
    tables may have a feature in common. The cache numbers the trains' ids straight through.
    """

    cache: RowCache

    def __init__(
        self,
        configs: Sequence[EmbeddingBagConfig],
        shapes: Sequence[Shape | None],
        cache_size: int,
        **options: Any,
    ) -> None:
        width = configs[0].embedding_dim
        pairs = [*zip(configs, shapes, strict=True)]
        trains = [Table(c.num_embeddings, shape.p_shapes) for c, shape in pairs if shape]
        _, *kind = next(filter(None, shapes), Shape((), (1, 1, width), (1, 1)))
        super().__init__(trains or [_NO_TRAIN], *kind, init_std=1.0, **options)
        self.configs, self.shapes, self.passes = list(configs), list(shapes), 0

        leading = [1 if shape else config.num_embeddings for config, shape in pairs]
        self._first_slots = [*itertools.accumulate(leading, initial=cache_size)]
        keyed = (config.num_embeddings if shape else 0 for config, shape in pairs)
        self._first_keys = [*itertools.accumulate(keyed, initial=0)]
        if self._first_slots[-1] >= 2**31 or self._first_keys[-1] >= 2**63 - 1:
            raise ValueError(
                f"the tables of width {width} have {self._first_slots[-1]} dense rows and "
                f"{self._first_keys[-1]} compressed; they must be below 2**31 and 2**63"
            )
        features: list[_Feature] = []
        entries = iter(describe_tables(trains, len(self.q_shapes), self._name))
        for table, (config, shape) in enumerate(pairs):
            digits = next(entries)[DIGITS:] if shape else [1, 1, 0] * len(self.q_shapes)
            rows = (config.num_embeddings, leading[table])
            firsts = (self._first_slots[table], self._first_keys[table])
            for feature in config.feature_names:
                own_route = (len(features), *rows, *firsts, int(config.pooling == "mean"))
                features.append((feature, own_route, tuple(digits)))
        self._features = tuple(features)
        self._pooling = Spec(self.q_shapes, self.ranks, len(self._features), "sum", "exact")

        sketch = Sketch(cache_size, self.cores[0].device)
        self.cache = RowCache(cache_size, width, self.cores[0], sum(leading), sketch)
        self._provide_for_rule()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw every table at its own scale, and clear the cache and the optimizer's state."""
        super().reset_parameters()
        self.passes = 0
        # FSDP's shards cannot be sliced, so each row is given a factor.
        stds = [config.init_std or 1.0 for config in self.configs]
        counts = [end - start for start, end in itertools.pairwise([0, *self._first_slots])]
        _scale_rows(nn.init.normal_(self.cache.weight), [0.0, *stds], counts)
        trains = [(std, shape) for std, shape in zip(stds, self.shapes, strict=True) if shape]
        for k, core in enumerate(self.cores if trains else ()):
            factors = [(std / GAIN) ** (1 / len(self.cores)) for std, _ in trains]
            _scale_rows(core, factors, [shape.p_shapes[k] for _, shape in trains])

    def pooled(
        self, keys: tuple[str, ...], ids: Tensor, offsets: Tensor | None, weights: Tensor | None
    ) -> Tensor:
        """[samples, own features × width], from bags that come feature by feature, as in `keys`."""
        cores, fused, spec = self._core_tensors(), self._active_optimizer(), self._pooling
        cache = own_modules(self)["cache"]
        weight, cached = cache.weight, (cache.ids, cache.slots)
        tables, routes = self._describe(keys, weight.device)
        batch = Batch(tables, *self._batch(cores[0], ids, offsets, weights)[1:])
        counts = self.training and self._has_cache() and torch.is_grad_enabled()
        counts = counts and weight.requires_grad and not is_exporting()
        is_by_row = torch.are_deterministic_algorithms_enabled() or (
            weights is not None and weights.requires_grad and torch.is_grad_enabled()
        )
        if (
            torch.compiler.is_compiling()
            or is_by_row
            or is_in_functorch()
            or not use_kernel(weight, "embedding")
        ):
            batch = batch._replace(weights=weights)
            output = self._composed(cores, routes, batch, fused, is_by_row, counts)
        else:
            rows = (
                weight,
                routes,
                cached,
                (*own_buffers(cache.frequent).values(),) if counts else (),
            )
            output = look_up_mixed(cores, rows, batch, spec, fused, self.validate, self._scratch)
        return output if output.dtype is weight.dtype else output.to(weight.dtype)

    def _composed(
        self,
        cores: Sequence[Tensor],
        routes: Tensor,
        batch: Batch,
        fused: FusedOptimizer | None,
        is_by_row: bool,
        counts: bool,
    ) -> Tensor:
        """The output, with torch's operators for the dense rows."""
        weight, spec = self.cache.weight, self._pooling
        cached, dtype = (self.cache.ids, self.cache.slots), working_dtype(weight.dtype)
        ids, scales, slots, targets, keys = route(routes, cached, batch, spec, dtype)
        batch, how = batch._replace(ids=ids, weights=None), (fused, self.validate, self._scratch)
        if is_by_row:
            unpooled = look_up(cores, batch, spec._replace(pooling="none"), *how)
            output = pool(unpooled, scales, batch._replace(weights=scales.detach()), spec)
        else:
            output = look_up(cores, batch._replace(weights=scales.detach()), spec, *how)

        is_hit = slots >= 0
        if counts:
            self.cache.frequent.count(keys, is_hit)
        # Misses are spread over the rows, or their zero gradients would queue for one address.
        slots = slots.where(
            is_hit, torch.arange(slots.shape[0], device=ids.device) % weight.shape[0]
        )
        rows = F.embedding(slots, weight if fused is None else weight.detach())
        if fused is not None and weight.requires_grad and not is_exporting():
            lr, (proxy, reports) = fused.proxies_of([weight], fused.core_count)
            is_sparse = weight.is_cpu and not torch.compiler.is_compiling()
            taken = F.embedding(slots, proxy, sparse=is_sparse)
            sound = lr.new_zeros(1, dtype=torch.int32)
            rows = redirect_gradient(rows, taken, reports, lr, sound, weight)
        rows = rows.to(dtype).where(is_hit[:, None], 0) * scales[:, None]
        return output.view(-1, weight.shape[1]).index_add(0, targets, rows).view(output.shape)

    def leading_rows(self, table: int) -> Tensor:
        """A view of a table's rows that are always dense."""
        return self.cache.weight.detach()[self._first_slots[table] : self._first_slots[table + 1]]

    def full_weight(self, table: int) -> Tensor:
        cores, shape, rows = self._core_tensors(), self.shapes[table], self.configs[table]
        (dense,) = self._for_torch_ops([self.cache.weight], len(cores))
        leading = dense[self._first_slots[table] : self._first_slots[table + 1]]
        if shape is None:
            return leading.to(cores[0].dtype, copy=True)
        earlier = [other.p_shapes for other in self.shapes[:table] if other]
        own = [
            core.narrow(0, sum(p[k] for p in earlier), shape.p_shapes[k])
            for k, core in enumerate(self._for_torch_ops(cores))
        ]
        weight = full_table([own[0] * GAIN, *own[1:]], rows.num_embeddings)
        if self._has_cache():
            weight = self.cache.overlay(weight, dense, self._first_keys[table])
        return torch.cat([leading, weight[1:]]).to(cores[0].dtype)

    # The order of a batch's features.

    def _describe(self, keys: tuple[str, ...], device: torch.device) -> tuple[Tensor, Tensor]:
        """`describe_tables` for these features, and their routes."""
        is_traced = torch.compiler.is_compiling()
        described = None if is_traced else self._orders.get((keys, device))
        if described is None:
            tables, routes = _entries(self._features, self._name, keys)
            if is_traced:
                return torch.tensor(tables, device=device), torch.tensor(routes, device=device)
            if len(self._orders) >= _KEPT_ORDERS:
                del self._orders[next(iter(self._orders))]
            with torch.inference_mode(False):
                described = torch.tensor(tables, device=device), torch.tensor(routes, device=device)
            self._orders[keys, device] = described
        return described

    def _describe_tables(self) -> None:
        super()._describe_tables()
        self._orders: dict[object, tuple[Tensor, Tensor]] = {}

    # Keeping the cache up.

    @torch.no_grad()
    def populate_cache(self) -> None:
        """Ranks count on their own, and all then go by the first one's counts."""
        if not self._has_cache():
            return
        cores, cache, group = self._core_tensors(), self.cache, self.process_group
        if group is not None:
            copy_from_first_rank(cache.frequent.buffers(), group)
        size = len(cache.ids)
        keys = cache.frequent.most_frequent(size, cache.contents()[0], self._first_keys[-1])
        firsts = [key for key, shape in zip(self._first_keys, self.shapes, strict=False) if shape]
        starts = keys.new_tensor(firsts)
        ids = keys - starts[torch.searchsorted(starts, keys, right=True) - 1]
        batch = self._batch(cores[0], ids, torch.searchsorted(keys, starts), None)
        rows = look_up(cores, batch, self._specs["none", "absent"], None, False, self._scratch)
        cache.assign(keys, rows.values * GAIN)
        cache.frequent.age()
        if group is not None:  # The rows' last bits may differ between ranks.
            copy_from_first_rank([cache.weight[:size]], group)

    def _has_cache(self) -> bool:
        return self._first_slots[0] > 0

    def _after_pass(self) -> None:
        """Populate after passes 1, 2, 3, 4, 6, 8, 12, 16, ..., and later at a fixed interval."""
        weight = self.cache.weight
        if self.training and weight.requires_grad and not is_capturing(weight.device):
            self.passes += 1
            interval = min(1 << max(self.passes.bit_length() - 2, 0), _LONGEST_INTERVAL)
            if self.passes % interval == 0:
                self.populate_cache()

    def _make_proxies(self) -> None:
        super()._make_proxies()
        if self.cache is None or not self._has_cache():
            return
        self._fused.after_pass = weakref.WeakMethod(self._after_pass)
        weight, owner = self.cache.weight, weakref.ref(self._fused)

        def await_end_of_pass(weight: Tensor) -> None:
            if (fused := owner()) is not None:
                fused.pending_step(weight.device)

        if (handle := vars(self).get("_hook")) is not None:
            handle.remove()
        if not weight.is_inference():
            was_trained = weight.requires_grad  # It may be thawed later.
            self._hook = weight.requires_grad_().register_post_accumulate_grad_hook(
                await_end_of_pass
            )
            weight.requires_grad_(was_trained)

    # Checkpoints and copies.

    def get_extra_state(self) -> Tensor:
        """The backward passes so far, and a checksum of each table's name."""
        state, weight = (
            torch.tensor([self.passes, *self._checksums()], device="cpu"),
            self.cache.weight,
        )
        return state if weight.is_meta else state.to(weight.device)

    def set_extra_state(self, state: Tensor) -> None:
        if isinstance(state, Tensor) and state.is_meta:
            return
        is_list = isinstance(state, Tensor) and state.dtype == torch.int64 and state.ndim == 1
        if not is_list or state[1:].tolist() != self._checksums():
            names = [config.name for config in self.configs]
            raise RuntimeError(
                f"the checkpoint cannot be loaded: it must have the tables {names}, in this order"
            )
        self.passes = max(int(state[0]), 0)

    def _checksums(self) -> list[int]:
        return [zlib.crc32(config.name.encode()) for config in self.configs]

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_hook": None, "_orders": {}}


@constant_when_traced
def _entries(own: tuple[_Feature, ...], name: str, keys: tuple[str, ...]) -> tuple[Any, Any]:
    features = {feature: (own_route, digits) for feature, own_route, digits in own}
    foreign = (-1, 0, 0, 0, 0, 0), (1, 1, 0) * (len(own[0][2]) // 3)
    if missing := [feature for feature in features if feature not in keys]:
        raise ValueError(f"the batch has the features {list(keys)}; it must also have {missing}")
    if len(set(keys)) < len(keys):
        raise ValueError(f"the batch has the features {list(keys)}; it must have none twice")
    owners = [f"feature {key!r} of {name}" for key in keys]
    site = register_faults(name, owners)
    tables, routes = [], []
    for key in keys:
        entry, digits = features.get(key, foreign)
        tables.append((*entry[:2], 0, site, *digits))
        routes.append(entry)
    return tuple(tables), tuple(routes)


@torch.no_grad()
def _scale_rows(tensor: Tensor, factors: Sequence[float], counts: Sequence[int]) -> None:
    """Multiply the first `counts[0]` rows by `factors[0]`, and so on."""
    if tensor.is_meta:
        return
    scales = torch.tensor(factors, device="cpu").repeat_interleave(
        torch.tensor(counts, device="cpu")
    )
    scales = scales.view(-1, *[1] * (tensor.ndim - 1)).to(tensor.device, tensor.dtype)
    if mesh := getattr(tensor, "device_mesh", None):
        from torch.distributed.tensor import DTensor

        scales = DTensor.from_local(scales, mesh)
    tensor.mul_(scales)
