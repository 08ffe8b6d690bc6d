"""One compressed table: what `TTEmbeddingBag` and `TTEmbedding` share."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Self

from torch import Tensor

from flatout.embedding.arguments import wrap_padding_idx
from flatout.embedding.cache import RowCache
from flatout.embedding.decompose import relative_error, share_of_row, tt_svd
from flatout.embedding.layout import Layout, SavesLayout
from flatout.embedding.pooling import divide_gradient_by_frequency, limit_norms
from flatout.embedding.reference import full_table
from flatout.embedding.request import Batch, Rows, Table
from flatout.embedding.shapes import LARGEST_RANK, resolve_shape
from flatout.embedding.trains import Trains
from flatout.runtime.checks import FLOATS, check_integer, check_number, check_tensor
from flatout.runtime.faults import raise_pending_fault

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class SingleTable(SavesLayout, Trains):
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
        process_group: "ProcessGroup | None",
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
        """Compress a trained table by TT-SVD, on its device.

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
        cores = tt_svd(weight, shape, _left_by_padding(max_error, weight, padding_idx))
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
        weight = full_table(self._for_torch_ops(cores, 0), count)
        if self.cache is not None:
            (cached,) = self._for_torch_ops([self.cache.weight], len(cores))
            weight = self.cache.overlay(weight, cached)
        if self.padding_idx is not None:
            weight[self.padding_idx] = 0
        return weight.to(cores[0].dtype)

    def populate_cache(self) -> None:
        """Cache the ids seen most often in training so far. This waits for the device.

        No row changes, except that an id which drops out goes back to its row in the cores.
        With a `process_group`, all its ranks must call this.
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
            self.cache.frequent.count(ids, self.num_embeddings, self.padding_idx, self._group)
        return output

    def _changes_rows(self) -> bool:
        return super()._changes_rows() or self.max_norm is not None or self.scale_grad_by_freq

    def _rows(self, cores: Sequence[Tensor], batch: Batch, closing: str) -> Rows:
        rows, bags, header = super()._rows(cores, batch, closing)
        if self.max_norm is not None:
            rows = limit_norms(rows, self.max_norm, self.norm_type)
        if self.scale_grad_by_freq:
            rows = divide_gradient_by_frequency(rows, batch.ids.flatten(), bags)
        return Rows(rows, bags, header)

    def _required_cache(self) -> RowCache:
        if self.cache is None:
            raise ValueError("cache_size is 0; it must be positive for the table to have a cache")
        return self.cache


def _left_by_padding(
    max_error: float | None, weight: Tensor, padding_idx: int | None
) -> float | None:
    """The error that the cores may have, once the padding row has been lost."""
    if max_error is None or padding_idx is None:
        return max_error
    lost = share_of_row(weight, padding_idx)
    if lost >= max_error:
        raise ValueError(
            f"max_error is {max_error}, but padding_idx makes row {padding_idx} zeros, which alone "
            f"is an error of {lost:.3g}; allow more error, or zero that row of weight first"
        )
    return math.sqrt(max_error**2 - lost**2)
