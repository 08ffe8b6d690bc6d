"""The stand-ins for `nn.EmbeddingBag` and `nn.Embedding`."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from flatout.embedding.cache import RowCache
from flatout.embedding.decompose import error_left_by_padding, relative_error, tt_svd
from flatout.embedding.inputs import (
    MODES,
    Batch,
    Table,
    Unpooled,
    check_bags,
    check_ids,
    check_jagged,
    unnest_bags,
    wrap_padding_idx,
)
from flatout.embedding.reference import divide_gradient_by_frequency, full_table, limit_norms
from flatout.embedding.shapes import LARGEST_RANK, Layout, SavesLayout, resolve_shape
from flatout.embedding.tables import BatchedTables
from flatout.runtime.checks import FLOATS, check_choice, check_integer, check_number, check_tensor
from flatout.runtime.faults import raise_pending_fault


class SingleTable(SavesLayout, BatchedTables):
    """One compressed table: what `TTEmbeddingBag` and `TTEmbedding` share."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        rank: int | Sequence[int],
        p_shapes: Sequence[int] | None,
        q_shapes: Sequence[int] | None,
        *,
        padding_idx: int | None,
        max_norm: float | None,
        norm_type: float,
        scale_grad_by_freq: bool,
        cache_size: int,
        process_group: "torch.distributed.ProcessGroup | None",
        **options: Any,
    ) -> None:
        p, q, ranks = resolve_shape(num_embeddings, embedding_dim, rank, p_shapes, q_shapes)
        padding_idx = wrap_padding_idx(padding_idx, num_embeddings)
        if max_norm is not None:
            check_number("max_norm", max_norm, above=0)
        check_integer("cache_size", cache_size, at_least=0, at_most=num_embeddings)
        name = f"{type(self).__name__}({num_embeddings}, {embedding_dim})"
        table = Table(int(num_embeddings), p, padding_idx)
        super().__init__([table], q, ranks, name=name, **options)
        self.num_embeddings, self.embedding_dim = int(num_embeddings), int(embedding_dim)
        self.p_shapes = p
        self._table = table
        self.max_norm, self.norm_type = max_norm, norm_type
        self.scale_grad_by_freq = scale_grad_by_freq
        self.compression_error: float | None = None
        if cache_size:
            self._add_cache(cache_size)
        self.process_group = process_group

    @property
    def padding_idx(self) -> int | None:
        """The id whose row is zeros, and is left out of its bag."""
        return self._table.padding_idx

    @padding_idx.setter
    def padding_idx(self, padding_idx: int | None) -> None:
        padding_idx = wrap_padding_idx(padding_idx, self.num_embeddings)
        self._table = self._table._replace(padding_idx=padding_idx)
        self._batch_tables = [self._table]
        self._describe_tables()

    @classmethod
    def from_pretrained(
        cls,
        weight: Tensor,
        rank: int | Sequence[int] | None = None,
        p_shapes: Sequence[int] | None = None,
        q_shapes: Sequence[int] | None = None,
        *,
        max_error: float | None = None,
        freeze: bool | None = None,
        **options: Any,
    ) -> Self:
        """Compress a trained table on its device, by TT-SVD (Oseledets, 2011).

        The result's `compression_error` is ‖full_weight() − weight‖ / ‖weight‖. That counts
        the row of a `padding_idx`, which becomes zeros.

        Args:
            weight: [num_embeddings, embedding_dim]. It sets the default device and dtype.
            rank: The most that the ranks may be: by default 32, or 128 with `max_error`. Ranks
                that the shapes cannot use are lowered.
            p_shapes: As for the constructor.
            q_shapes: As for the constructor.
            max_error: Use ranks only as high as this relative error needs. `ValueError` is raised
                if `rank` does not allow them.
            freeze: Whether the table is left out of training. By default it is, as in `torch.nn`,
                unless it has a `fused_optimizer`.
            **options: The constructor's other keywords.
        """
        raise_pending_fault()
        check_tensor("weight", weight, dtypes=FLOATS, ndim=2)
        if max_error is not None:
            check_number("max_error", max_error, above=0, below=1)
        if rank is None:
            rank = 32 if max_error is None else LARGEST_RANK
        rows, width = weight.shape
        shape = resolve_shape(rows, width, rank, p_shapes, q_shapes)
        if not weight.isfinite().all():
            raise ValueError("weight holds NaN or infinity; it must be finite")

        weight, padding_idx = weight.detach(), wrap_padding_idx(options.get("padding_idx"), rows)
        cores = tt_svd(weight, shape, error_left_by_padding(max_error, weight, padding_idx))
        ranks = [core.shape[3] for core in cores[:-1]]
        options = {"device": weight.device, "dtype": weight.dtype, **options}
        process_group = options.pop("process_group", None)
        table = cls(rows, width, ranks, shape.p_shapes, shape.q_shapes, **options)
        for parameter, core in zip(table.cores, cores, strict=True):
            parameter.detach().copy_(core)
        error = relative_error(
            [core.to(weight.device) for core in table.cores], weight, padding_idx
        )
        if max_error is not None and error > max_error:
            raise ValueError(
                f"max_error is {max_error}, but ranks {ranks} in {table.cores[0].dtype} reach only "
                f"{error:.3g}; allow more error, a higher rank, or other shapes"
            )
        table.compression_error, table.process_group = error, process_group
        if freeze is None:
            freeze = table.fused_optimizer is None
        return table.requires_grad_(not freeze)

    def full_weight(self) -> Tensor:
        """The dense table [num_embeddings, embedding_dim], cached rows included. Differentiable."""
        raise_pending_fault()
        cores, count = self._core_tensors(), self.num_embeddings
        weight = full_table(self._for_torch_ops(cores), count)
        if self.cache is not None:
            (cached,) = self._for_torch_ops([self.cache.weight], len(cores))
            weight = self.cache.overlay(weight, cached)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0
        return weight.to(cores[0].dtype)

    def populate_cache(self) -> None:
        """Cache the ids seen most often in training so far. This waits for the device.

        No row changes, except that an id which drops out goes back to its row in the cores. An id
        that stays keeps its trained row and its place. An outside optimizer's state for a place
        passes to the id that takes it. With a `process_group`, all its ranks must call this.
        """
        self._fill_cache(self._required_cache())

    def reset_cache(self) -> None:
        """Forget the counts and the cached rows, so that every row comes from the cores."""
        self._required_cache().reset()

    def extra_repr(self) -> str:
        return (
            f"{self.num_embeddings}, {self.embedding_dim}, rank={self.ranks}, "
            f"p_shapes={self.p_shapes}, q_shapes={self.q_shapes}"
        )

    def _layouts(self) -> list[Layout]:
        return [Layout.of(self._table, self.q_shapes, self.ranks)]

    def _counted(self, ids: Tensor, output: Tensor) -> Tensor:
        """Count the ids of a look-up that has succeeded, and hand on its output."""
        if self.cache is not None and self.training:
            self.cache.frequent.count(ids, self.num_embeddings, self.padding_idx, self._fused.group)
        return output

    def _changes_rows(self) -> bool:
        return self.cache is not None or self.max_norm is not None or self.scale_grad_by_freq

    def _rows(self, cores: Sequence[Tensor], batch: Batch, closing: str) -> Unpooled:
        rows, bags, status = super()._rows(cores, batch, closing)
        if self.max_norm is not None:
            rows = limit_norms(rows, self.max_norm, self.norm_type)
        if self.scale_grad_by_freq:
            rows = divide_gradient_by_frequency(rows, batch.ids.flatten(), bags)
        return Unpooled(rows, bags, status)

    def _required_cache(self) -> RowCache:
        if self.cache is None:
            raise ValueError("cache_size is 0; it must be positive for the table to have a cache")
        return self.cache


class TTEmbeddingBag(SingleTable):
    """`nn.EmbeddingBag` with its table held as a tensor train.

    Row i and column j are written in digits, most significant first, with radices `p_shapes` and
    `q_shapes`. With three cores, of shapes `[p_k, left rank, q_k, right rank]`,

        W[i, j] = Σ_ab cores[0][i0, 0, j0, a] · cores[1][i1, a, j1, b] · cores[2][i2, b, j2, 0]

    Sums are in float32, whatever torch's TF32 settings. See Yin et al., "TT-Rec", MLSys 2021.

    Args:
        num_embeddings: Rows of the table.
        embedding_dim: Its width.
        rank: The rank between every two cores, or one for each pair; at most 128.
        p_shapes: Two to four factors with a product of at least `num_embeddings`.
        q_shapes: As many factors with a product of `embedding_dim`. Both default to even ones.
            Any list among these three arguments sets the number of cores; otherwise it is 3.
        mode: `"sum"`, `"mean"` or `"max"`. torch's default is `"mean"`.
        padding_idx: An id whose row is zeros, and is left out of its bag.
        include_last_offset: Whether `offsets` ends with the end of the last bag.
        max_norm: Rows with a larger `norm_type`-norm are scaled down as they are read. Unlike in
            torch, the table is not changed.
        norm_type: See `max_norm`.
        scale_grad_by_freq: Divide each row's gradient by its count in the batch.
        sparse: Accepted and ignored: the cores are small, and their gradients dense.
        init_std: The standard deviation of a new table's entries, at any rank.
        fused_optimizer: `"sgd"`, `"adagrad"`, `"rowwise_adagrad"` or `"adam"` makes every backward
            pass update the table, in place of giving it gradients. This, the next three and `betas`
            are attributes that may be set.
        lr: The fused optimizer's learning rate.
        eps: Added to the divisor of Adagrad or Adam.
        grad_scaler: What scales the loss. A fused optimizer needs it under float16 autocast.
        cache_size: How many frequent rows `populate_cache` may take out to train uncompressed.
            Counting ids takes 288 to 576 bytes a row. With 0, nothing is allocated or counted.
        validate: Wait for the GPU in every call, to raise at once for a bad id or offset.
        process_group: The ranks that hold replicas, and share fused steps and the cache. Inside
            DDP it is DDP's group by default. Also an attribute that may be set.
        device: Where the parameters live.
        dtype: Their type, which is also the output's, even under autocast: float32, bfloat16 or
            float16. float64 takes the reference path.

    Attributes:
        cores (nn.ParameterList): The cores.
        compression_error (float | None): Set by `from_pretrained`.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        rank: int | Sequence[int] = 32,
        p_shapes: Sequence[int] | None = None,
        q_shapes: Sequence[int] | None = None,
        mode: str = "sum",
        *,
        padding_idx: int | None = None,
        include_last_offset: bool = False,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_std: float = 1.0,
        fused_optimizer: str | None = None,
        lr: float | Tensor = 0.01,
        eps: float = 1e-10,
        grad_scaler: torch.amp.GradScaler | None = None,
        cache_size: int = 0,
        validate: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        check_choice("mode", mode, MODES)
        super().__init__(
            *(num_embeddings, embedding_dim, rank, p_shapes, q_shapes),
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            init_std=init_std,
            fused_optimizer=fused_optimizer,
            lr=lr,
            eps=eps,
            grad_scaler=grad_scaler,
            cache_size=cache_size,
            validate=validate,
            process_group=process_group,
            device=device,
            dtype=dtype,
        )
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool bags of rows into [bags, embedding_dim]. An empty bag gives zeros.

        Args:
            input: int32 or int64 ids: [bags, ids a bag], dense or jagged; or 1-D with `offsets`.
            offsets: Where each bag starts in `input`.
            per_sample_weights: A factor for each id, with `mode="sum"`.
        """
        closing = "present" if self.include_last_offset else "absent"
        if isinstance(input, Tensor) and input.is_nested:
            input, offsets, per_sample_weights = unnest_bags(input, offsets, per_sample_weights)
            closing = "present"
        check_bags(input, offsets, per_sample_weights, mode=self.mode, closing=closing)
        output = self._pooled(input, offsets, per_sample_weights, self.mode, closing)
        return self._counted(input, output)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class TTEmbedding(SingleTable):
    """`nn.Embedding` with its table held as a tensor train.

    The arguments are those of `TTEmbeddingBag`, without pooling. `padding_idx` gives zeros.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        rank: int | Sequence[int] = 32,
        p_shapes: Sequence[int] | None = None,
        q_shapes: Sequence[int] | None = None,
        *,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        init_std: float = 1.0,
        fused_optimizer: str | None = None,
        lr: float | Tensor = 0.01,
        eps: float = 1e-10,
        grad_scaler: torch.amp.GradScaler | None = None,
        cache_size: int = 0,
        validate: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            *(num_embeddings, embedding_dim, rank, p_shapes, q_shapes),
            padding_idx=padding_idx,
            max_norm=max_norm,
            norm_type=norm_type,
            scale_grad_by_freq=scale_grad_by_freq,
            init_std=init_std,
            fused_optimizer=fused_optimizer,
            lr=lr,
            eps=eps,
            grad_scaler=grad_scaler,
            cache_size=cache_size,
            validate=validate,
            process_group=process_group,
            device=device,
            dtype=dtype,
        )

    def forward(self, input: Tensor) -> Tensor:
        """The rows [*input.shape, embedding_dim] of int32 or int64 ids."""
        check_ids(input)
        if input.is_nested:
            check_jagged(input)
            offsets = input.offsets()  # type: ignore[attr-defined]
            return torch.nested.nested_tensor_from_jagged(self.forward(input.values()), offsets)
        cores = self._core_tensors()
        batch = self._batch(cores[0], input.reshape(-1, 1), None, None)
        rows = self._rows(cores, batch, "absent").values
        return self._counted(input, rows.to(cores[0].dtype).view(*input.shape, self.embedding_dim))
