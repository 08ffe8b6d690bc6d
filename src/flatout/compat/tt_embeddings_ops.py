"""FBTT-Embedding's `tt_embeddings_ops`, on Flatout's tensor-train kernels.

`docs/migration.md` lists where the two differ.
"""

import enum
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from flatout.compat._fbtt_checkpoints import read_fbtt_keys, write_fbtt_keys
from flatout.compat._fbtt_training import RULES, initial_cores
from flatout.embedding.inputs import Table, check_bags, check_ids
from flatout.embedding.reference import full_table
from flatout.embedding.shapes import (
    Layout,
    check_fit,
    encode_layouts,
    factorisations,
    resolve_shape,
)
from flatout.embedding.tables import BatchedTables
from flatout.runtime.checks import check_integer, check_same_device, check_tensor
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.integers import round_up

__all__ = ["OptimType", "TTEmbeddingBag", "TableBatchedTTEmbeddingBag", "suggested_tt_shapes"]

# FBTT's default cache is a tenth of the table, which can be a hundred times the size of the cores.
_LARGEST_DEFAULT_CACHE = 16_384
_INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


@enum.unique
class OptimType(enum.Enum):
    """The fused optimizer."""

    SGD = "sgd"
    EXACT_SGD = "exact_sgd"
    LAMB = "lamb"
    ADAM = "adam"
    EXACT_ADAGRAD = "exact_adagrad"
    EXACT_ROWWISE_ADAGRAD = "exact_row_wise_adagrad"
    LARS_SGD = "lars_sgd"
    PARTIAL_ROWWISE_ADAM = "partial_row_wise_adam"
    PARTIAL_ROWWISE_LAMB = "partial_row_wise_lamb"

    def __str__(self) -> str:
        return self.value


def suggested_tt_shapes(n: int, d: int = 3, allow_round_up: bool = True) -> list[int]:
    """The most even `d` factors of `n`, or of `n` rounded up to a multiple of a power of ten."""
    check_integer("n", n, at_least=1)
    check_integer("d", d, at_least=1)
    best: Sequence[int] = ()
    for digits in range(len(str(n)) if allow_round_up else 1):
        options = factorisations(round_up(int(n), 10**digits), d)
        factors = max(options, key=lambda option: (-option.count(1), _entropy(option)))
        if not best or _entropy(factors) > _entropy(best) + 1e-12:
            best = factors
    if d <= 3:
        return list(best)
    half = d // 2  # Small and large factors alternate.
    pairs = [factor for pair in zip(best[:half], best[half:], strict=False) for factor in pair]
    return pairs + list(best[2 * half :])


class TableBatchedTTEmbeddingBag(BatchedTables):
    """`num_tables` sum-pooled tables of one shape. `tt_cores[k]` is [tables, p_k, r_k·q_k·r_k+1].

    Args:
        num_tables: How many tables there are.
        num_embeddings: Rows of each.
        embedding_dim: Their width.
        tt_ranks: The ranks between the cores, of which there may be two to four.
        tt_p_shapes: Factors of the row count; by default `suggested_tt_shapes`'.
        tt_q_shapes: Factors of the width; by default the most even exact ones.
        optimizer: The rule that backward applies if `sparse`.
        learning_rate: Its learning rate.
        eps: Added to the divisor of Adagrad, Adam and LAMB.
        sparse: Update inside backward, in place of giving gradients.
        use_cache: Count ids, so that `cache_populate` can cache the most frequent. One table only.
        cache_size: Rows of the cache; if not positive, a tenth of the table, up to 16,384.
        hashtbl_size: How many ids `state_dict` keeps counts for; by default four for each row.
        weight_dist: `"uniform"`, `"naive-uniform"`, `"normal"`, `"approx-normal"` or
            `"approx-uniform"`.
        enforce_embedding_dim: Ignored: the width is never rounded up.
        grad_scaler: What scales the loss. `sparse` needs it under float16 autocast.
        device: Where the module starts.
    """

    L: Tensor
    _rules = RULES
    _cores_name = "tt_cores"

    def __init__(
        self,
        num_tables: int,
        num_embeddings: int,
        embedding_dim: int,
        tt_ranks: Sequence[int],
        tt_p_shapes: Sequence[int] | None = None,
        tt_q_shapes: Sequence[int] | None = None,
        optimizer: OptimType = OptimType.SGD,
        learning_rate: float = 0.1,
        eps: float = 1e-10,
        sparse: bool = True,
        use_cache: bool = False,
        cache_size: int = 0,
        hashtbl_size: int = 0,
        weight_dist: str = "approx-normal",
        enforce_embedding_dim: bool = False,
        *,
        grad_scaler: torch.amp.GradScaler | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        check_integer("num_tables", num_tables, at_least=1)
        if use_cache and num_tables > 1:
            raise ValueError(f"num_tables is {num_tables}; it must be 1 with use_cache=True")
        p, q, ranks = resolve_shape(
            num_embeddings, embedding_dim, tt_ranks, tt_p_shapes, tt_q_shapes
        )
        if tt_p_shapes is None:
            p = tuple(suggested_tt_shapes(num_embeddings, len(p)))
        if tt_q_shapes is None:
            q = tuple(suggested_tt_shapes(embedding_dim, len(q), allow_round_up=False))
        optimizer = OptimType(optimizer)
        super().__init__(
            [Table(int(num_embeddings), p)] * num_tables,
            q,
            ranks,
            name=f"{type(self).__name__}({num_embeddings}, {embedding_dim})",
            init_std=1.0,
            fused_optimizer=_rule_name(optimizer) if sparse else None,
            lr=learning_rate,
            eps=eps,
            grad_scaler=grad_scaler,
            validate=False,
            device=device,
            dtype=torch.float32,
        )
        self.num_tables, self.num_embeddings = num_tables, int(num_embeddings)
        self.embedding_dim, self.tt_ndim = embedding_dim, len(p)
        self.tt_p_shapes, self.tt_q_shapes, self.tt_ranks = list(p), list(q), [1, *ranks, 1]
        self._optimizer, self.use_cache = optimizer, use_cache
        place_values = [math.prod(p[k + 1 :]) for k in range(len(p))]
        self.register_buffer("L", torch.tensor(place_values, device=self.cores[0].device))

        self._hashtbl_size = hashtbl_size
        if use_cache:
            check_integer("cache_size", cache_size)
            if cache_size <= 0:
                cache_size = min(max(self.num_embeddings // 10, 1), _LARGEST_DEFAULT_CACHE)
            if hashtbl_size > 0:
                check_integer("hashtbl_size", hashtbl_size, at_least=cache_size)
            self._add_cache(cache_size)
        self.reset_parameters(weight_dist)
        self.register_state_dict_post_hook(TableBatchedTTEmbeddingBag._after_saving)
        self.register_load_state_dict_pre_hook(TableBatchedTTEmbeddingBag._before_loading)

    @property
    def cores(self) -> nn.ParameterList:  # type: ignore[override]
        """`tt_cores`."""
        return self.tt_cores

    @property
    def cache_weight(self) -> nn.Parameter | None:
        """The cached rows, [cache_size, embedding_dim]."""
        return None if self.cache is None else self.cache.weight

    @property
    def optimizer(self) -> OptimType:
        """The rule that backward applies if `sparse`. It may be set."""
        return self._optimizer

    @optimizer.setter
    def optimizer(self, optimizer: OptimType) -> None:
        self._optimizer = OptimType(optimizer)
        self.sparse = self.sparse

    @property
    def sparse(self) -> bool:
        """Whether backward updates the table, in place of giving gradients. It may be set."""
        return self.fused_optimizer is not None

    @sparse.setter
    def sparse(self, sparse: bool) -> None:
        self.fused_optimizer = _rule_name(self._optimizer) if sparse else None

    @property
    def optimizer_state(self) -> list[Tensor]:
        """`EXACT_ADAGRAD`'s sums of squares for each core. Else zeros, or for SGD, none."""
        if hasattr(self, "adagrad"):
            return list(self.get_submodule("adagrad").buffers())
        is_sgd = _rule_name(self._optimizer) == "sgd"
        return [core.new_zeros(0 if is_sgd else core.shape) for core in self.cores]

    @property
    def warmup(self) -> bool:
        """Whether every row still comes from the cores. This waits for the device."""
        return self.cache is None or not len(self.cache.contents()[0])

    @property
    def learning_rate(self) -> float | Tensor:
        """Another name for `lr`."""
        return self.lr

    @learning_rate.setter
    def learning_rate(self, lr: float) -> None:
        self.lr = lr

    def forward(self, indices: Tensor, offsets: Tensor, warmup: bool = True) -> Tensor:
        """Sum bags into [tables, bags, embedding_dim]. `warmup` is ignored.

        Args:
            indices: 1-D ids, local to their tables.
            offsets: Where each bag starts, table after table; and last, `len(indices)`.
        """
        output = self._side_by_side(indices, offsets)
        return output.unflatten(1, (self.num_tables, -1)).transpose(0, 1).contiguous()

    def full_weight(self) -> Tensor:
        """All prod(p) rows of a lone table, without the cache. Differentiable."""
        if self.num_tables != 1:
            raise ValueError(f"num_tables is {self.num_tables}; full_weight needs it to be 1")
        raise_pending_fault()
        cores = self._for_torch_ops(self._core_tensors())
        return full_table([c.view(s) for c, s in zip(cores, self._shapes(), strict=True)])

    def reset_parameters(self, weight_dist: str = "approx-normal") -> None:
        """Draw new cores, and clear the optimizer's state and the cache."""
        drawn = initial_cores(weight_dist, self._shapes(), self.num_embeddings, self.embedding_dim)
        super().reset_parameters()
        with torch.no_grad():
            for core, values in zip(self.cores, drawn, strict=True):
                core.copy_(values.view(core.shape))

    def set_learning_rate(self, lr: float) -> None:
        """Set the rate for the forward passes to come."""
        self.lr = lr

    def get_params(self) -> list[Tensor]:
        """The cores, and then the cached rows if there is a cache."""
        return list(self.parameters())

    def update_cache(self, indices: Tensor) -> None:
        """Count these ids, as `forward` does."""
        if self.cache is not None:
            indices = _as_ids("indices", indices)
            check_ids(indices)
            check_same_device(table=self.cache.ids, indices=indices)
            self.cache.frequent.count(indices, self.num_embeddings, None, self._fused.group)

    def cache_populate(self) -> None:
        """Cache the most counted ids. Those that are cached already keep their trained rows."""
        if self.cache is not None:
            self._fill_cache(self.cache)

    def reset_cache(self) -> None:
        """Forget the counts and the cached rows."""
        if self.cache is not None:
            self.cache.reset()

    def _side_by_side(self, indices: Tensor, offsets: Tensor) -> Tensor:
        indices, offsets = _as_ids("indices", indices), _as_ids("offsets", offsets)
        check_bags(indices, offsets, None, mode="sum", closing="exact", tables=self.num_tables)
        output = self._pooled(indices, offsets, None, "sum", "exact")
        if self.training or self._fused.group is None:  # One of several ranks may evaluate alone.
            self.update_cache(indices)
        return output

    def _after_saving(self, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        metadata["layout"] = encode_layouts(self._layouts())  # As a key, FBTT would refuse it.
        write_fbtt_keys(self, state, prefix, self._hashtbl_size)

    def _before_loading(
        self, state: dict[str, Tensor], prefix: str, metadata: Any, *others: Any
    ) -> None:
        if "layout" in metadata:
            check_fit(metadata["layout"], self._layouts(), prefix)
        read_fbtt_keys(self, state, prefix, errors=others[-1])

    def _layouts(self) -> list[Layout]:
        table = Table(self.num_embeddings, tuple(self.tt_p_shapes))
        return [Layout.of(table, self.q_shapes, self.ranks)] * self.num_tables

    def _shapes(self) -> list[tuple[int, ...]]:
        rows = self._specs["sum", "exact"].row_shapes()
        return [(self.num_tables * p, *row) for p, row in zip(self.tt_p_shapes, rows, strict=True)]

    def _register_cores(self, cores: list[Tensor]) -> None:
        self.tt_cores = nn.ParameterList(
            core.flatten(1).unflatten(0, (self._own_tables, -1)) for core in cores
        )


class TTEmbeddingBag(TableBatchedTTEmbeddingBag):
    """One table, with the arguments of `TableBatchedTTEmbeddingBag`. Its cache is on by default."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        tt_ranks: Sequence[int],
        tt_p_shapes: Sequence[int] | None = None,
        tt_q_shapes: Sequence[int] | None = None,
        optimizer: OptimType = OptimType.SGD,
        learning_rate: float = 0.1,
        eps: float = 1e-10,
        sparse: bool = True,
        use_cache: bool = True,
        cache_size: int = 0,
        hashtbl_size: int = 0,
        weight_dist: str = "approx-normal",
        enforce_embedding_dim: bool = False,
        *,
        grad_scaler: torch.amp.GradScaler | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__(
            1,
            num_embeddings,
            embedding_dim,
            tt_ranks,
            tt_p_shapes,
            tt_q_shapes,
            optimizer,
            learning_rate,
            eps,
            sparse,
            use_cache,
            cache_size,
            hashtbl_size,
            weight_dist,
            grad_scaler=grad_scaler,
            device=device,
        )

    def forward(self, indices: Tensor, offsets: Tensor, warmup: bool = True) -> Tensor:
        """Sum bags into [bags, embedding_dim]. `offsets` ends with `len(indices)`."""
        return self._side_by_side(indices, offsets)


def _entropy(factors: Sequence[int]) -> float:
    total = sum(factors)
    return -sum(factor / total * math.log(factor / total) for factor in factors)


def _rule_name(optimizer: OptimType) -> str:
    exact = {OptimType.EXACT_SGD: "sgd", OptimType.EXACT_ADAGRAD: "adagrad"}
    return exact.get(optimizer, optimizer.value)


def _as_ids(name: str, values: Tensor) -> Tensor:
    check_tensor(name, values, dtypes=_INTEGERS, ndim=1)
    return values if values.element_size() >= 4 else values.long()
