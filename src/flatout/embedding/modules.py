"""The stand-ins for `nn.EmbeddingBag` and `nn.Embedding`."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flatout.embedding.arguments import MODES, check_bags, check_ids, check_jagged, unnest_bags
from flatout.embedding.table import SingleTable
from flatout.runtime.checks import check_choice


class TTEmbeddingBag(SingleTable):
    """`nn.EmbeddingBag` with its table held as a tensor train.

    Row i and column j are written in digits, with radices `p_shapes` and `q_shapes`. With three
    cores, W[i, j] = Σ_ab cores[0][i0, 0, j0, a] · cores[1][i1, a, j1, b] · cores[2][i2, b, j2, 0].
    See Yin et al., "TT-Rec", MLSys 2021.

    Args:
        num_embeddings: Rows of the table.
        embedding_dim: Its width.
        rank: The rank between every two cores, or one for each pair; at most 128.
        p_shapes: Two to four factors with a product of at least `num_embeddings`.
        q_shapes: As many factors with a product of `embedding_dim`. Both default to even ones.
        mode: `"sum"`, `"mean"` or `"max"`.
        padding_idx: An id that is left out of its bag.
        include_last_offset: Whether `offsets` ends with the end of the last bag.
        max_norm: Rows with a larger `norm_type`-norm are scaled down as they are read.
        norm_type: See `max_norm`.
        scale_grad_by_freq: Divide each row's gradient by its count in the batch.
        sparse: Accepted and ignored: the cores are small, and their gradients dense.
        init_std: The standard deviation of a new table's entries.
        fused_optimizer: `"sgd"` or `"adagrad"` makes every backward pass update the table, in place
            of giving it gradients. This and the next three are attributes that may be set.
        lr: The fused optimizer's learning rate.
        eps: Added to Adagrad's divisor.
        grad_scaler: What scales the loss. A fused optimizer needs it under float16 autocast.
        cache_size: How many frequent rows `populate_cache` may take out to train uncompressed.
        validate: Wait for the GPU in every call, to raise at once for a bad id or offset.
        process_group: The ranks that hold replicas, and share fused steps and the cache. Inside
            DDP it is DDP's group by default. Also an attribute that may be set.
        device: Where the parameters live.
        dtype: Their type, which is also the output's.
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
