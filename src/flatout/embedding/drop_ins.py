"""`nn.Embedding` and `nn.EmbeddingBag` with torch's arguments: tensor trains, where smaller."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from flatout.embedding.decompose import error_without_row
from flatout.embedding.inputs import MODES, refuse_weight, wrap_padding_idx
from flatout.embedding.modules import SingleTable, TTEmbedding, TTEmbeddingBag
from flatout.embedding.reference import limit_norms
from flatout.embedding.shapes import Shape, resolve_shape
from flatout.embedding.sparse_gradients import make_gradients_sparse
from flatout.embedding.tables import SETTABLE
from flatout.embedding.tracing import mark_as_leaf
from flatout.runtime.checks import FLOATS, check_choice, check_tensor

_ROW_SETTINGS = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq")


def train_elements(shape: Shape, has_padding_row: bool) -> int:
    """How many numbers a compressed `Embedding` or `EmbeddingBag` stores, without a cache."""
    return shape.elements() + has_padding_row * shape.width()


class DenseOrTrain(nn.Module):
    """What both drop-ins add to torch's class. With `tt` as `None`, they are that class."""

    _train_class: ClassVar[Any]
    _settings: ClassVar[tuple[str, ...]]  # Those of torch's attributes that the train follows.

    tt: Any
    weight: Tensor
    padding_row: Tensor | None
    padding_idx: int | None
    num_embeddings: int
    embedding_dim: int
    sparse: bool

    def _build(
        self,
        rows: int,
        width: int,
        weight: Tensor | None,
        shapes: tuple[Any, Any, Any],
        settings: dict[str, Any],
        options: dict[str, Any],
    ) -> None:
        shape = resolve_shape(rows, width, *shapes).with_usable_ranks()
        settings["padding_idx"] = wrap_padding_idx(settings["padding_idx"], rows)
        place = {name: options.pop(name) for name in ("device", "dtype")}
        if weight is not None:
            check_tensor("_weight", weight, dtypes=FLOATS)
            if weight.shape != (rows, width):
                raise ValueError(
                    f"_weight has shape {tuple(weight.shape)}; it must be {(rows, width)}"
                )
            weight = weight.detach().to(**place)
            place = {"device": weight.device, "dtype": weight.dtype}
        if "cache_size" in options and isinstance(options["cache_size"], int):
            options["cache_size"] = min(options["cache_size"], rows)

        elements = train_elements(shape, settings["padding_idx"] is not None)
        arguments = (rows, width, shape.ranks, shape.p_shapes, shape.q_shapes)
        unshared = options | {"process_group": None}
        # An empty train checks every argument, so a mistake shows whatever the table's size.
        empty = self._train_class(
            *arguments, **settings, **unshared, device="meta", dtype=place["dtype"]
        )
        elements += 0 if empty.cache is None else empty.cache.weight.numel()
        is_dense = rows * width <= elements and empty.fused_optimizer is None

        self.tt, self.init_std, self.compression_error = None, empty.init_std, None
        torch_init: Any = super().__init__
        if is_dense:
            torch_init(rows, width, _weight=weight, **settings, **place)
            self.compression_error = None if weight is None else 0.0
            mark_as_leaf(self)
        else:
            torch_init(rows, width, _weight=torch.empty(rows, width, device="meta"), **settings)
            self._adopt(*self._train_for(self, shape, weight, **place, **options))

    @classmethod
    def _train_for(
        cls, table: Any, shape: Shape, weight: Tensor | None, **options: Any
    ) -> tuple[SingleTable, Tensor | None]:
        """A train with the settings of torch's `table`, new or fitted; and its padding row."""
        options |= {name: getattr(table, name) for name in cls._settings}
        shapes, padding_idx = (shape.ranks, shape.p_shapes, shape.q_shapes), table.padding_idx
        if weight is None or weight.is_meta:
            tt = cls._train_class(table.num_embeddings, table.embedding_dim, *shapes, **options)
        else:
            tt = cls._train_class.from_pretrained(weight, *shapes, freeze=False, **options)
            if padding_idx is not None and tt.compression_error is not None:
                tt.compression_error = error_without_row(tt.compression_error, weight, padding_idx)
        if padding_idx is None:
            return tt, None
        if weight is None:
            return tt, tt.cores[0].new_zeros(table.embedding_dim)
        return tt, weight[padding_idx].detach().clone()

    def _adopt(self, tt: SingleTable, padding_row: Tensor | None) -> None:
        """Give up `weight` for the result of `_train_for`."""
        del self.weight
        self.init_std, self.compression_error = tt.init_std, tt.compression_error
        self.tt = tt.train(self.training)
        # A train's padding row is zeros. Torch's keeps what it was given, and gets no gradient.
        self.register_buffer("padding_row", padding_row)
        mark_as_leaf(self)

    def full_weight(self) -> Tensor:
        """The dense table [num_embeddings, embedding_dim]. Differentiable."""
        if self.tt is None:
            return self.weight
        weight = self.tt.full_weight()
        if self.padding_row is not None:
            weight[self.padding_idx] = self.padding_row
        return weight

    def reset_parameters(self) -> None:
        """Draw entries of deviation `init_std`, with zeros for `padding_idx`."""
        if self.tt is None:
            nn.init.normal_(self.weight, std=self.init_std)
            if self.padding_idx is not None:
                self.weight.detach()[self.padding_idx] = 0
        else:
            self.tt.reset_parameters()
            if self.padding_row is not None:
                self.padding_row.zero_()
        self.compression_error = None

    def populate_cache(self) -> None:
        """As for `TTEmbeddingBag`. In a dense table, every id has a row of its own already."""
        if self.tt is not None:
            self.tt.populate_cache()

    def _with_layout(self, output: Tensor) -> Tensor:
        if self.sparse and output.requires_grad:
            make_gradients_sparse(self.tt, output)
        return output

    def __getattr__(self, name: str) -> Any:
        if name == "weight" and "tt" not in self.__dict__:
            raise AttributeError(
                "a compressed table has no weight. Read it with full_weight(), set its scale with "
                "init_std, or keep it dense with compress(skip=...)"
            )
        if name in SETTABLE and self.tt is not None:
            return getattr(self.tt, name)
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        tt = getattr(self, "tt", None)
        if name in SETTABLE:
            if tt is None:
                raise ValueError(
                    f"{name} cannot be set on a dense table; construct it with a fused_optimizer"
                )
            setattr(tt, name, value)
            return
        if tt is not None:
            refuse_weight(name)
            if name == "padding_idx" and value != self.padding_idx:
                raise ValueError(
                    f"padding_idx is {value!r}; a compressed table must keep {self.padding_idx}"
                )
            if name == "mode":
                check_choice("mode", value, MODES)
            if name in (*self._settings, "init_std"):
                setattr(tt, name, value)
        super().__setattr__(name, value)


class Embedding(DenseOrTrain, nn.Embedding):
    """`nn.Embedding`, held as a tensor train unless the dense table is smaller.

    The arguments up to `dtype` are torch's. A train is fitted to `_weight` by TT-SVD. It applies
    `max_norm` to rows as they are read, and is not itself changed. With `sparse`, its gradients
    are sparse tensors that list every slice of the cores.

    Args:
        rank: The rank between every two cores, or one for each pair; at most 128. Ranks that the
            shapes cannot use are lowered.
        p_shapes: As for `TTEmbeddingBag`.
        q_shapes: As for `TTEmbeddingBag`.
        **options: `init_std`, `fused_optimizer`, `lr`, `eps`, `grad_scaler`, `cache_size`,
            `validate` and `process_group`, as for `TTEmbeddingBag`. Only a train has a fused step,
            so a table with a `fused_optimizer` is never dense. A dense one uses only `init_std`.

    Attributes:
        tt (TTEmbedding | None): The train; or `None` for a dense table, which has a `weight`.
        compression_error (float | None): ‖full_weight() − given‖ / ‖given‖, if it was given one.
    """

    _train_class = TTEmbedding
    _settings = _ROW_SETTINGS

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rank: int | Sequence[int] = 32,
        p_shapes: Sequence[int] | None = None,
        q_shapes: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        settings = {
            "padding_idx": padding_idx,
            "max_norm": max_norm,
            "norm_type": norm_type,
            "scale_grad_by_freq": scale_grad_by_freq,
            "sparse": sparse,
        }
        options |= {"device": device, "dtype": dtype}
        shapes = (rank, p_shapes, q_shapes)
        self._build(num_embeddings, embedding_dim, _weight, shapes, settings, options)
        self.requires_grad_(not _freeze)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        **options: Any,
    ) -> Self:
        """A table fitted to `embeddings`. `options` are `rank` and the constructor's others."""
        rows, width = _pretrained_shape(embeddings, freeze, options)
        settings = (padding_idx, max_norm, norm_type, scale_grad_by_freq, sparse)
        return cls(rows, width, *settings, embeddings, freeze, **options)

    def forward(self, input: Tensor) -> Tensor:
        """The rows [*input.shape, embedding_dim] of int32 or int64 ids."""
        tt = self.tt
        if tt is None:
            return super().forward(input)
        rows, padding = tt(input), self.padding_row
        if padding is not None and self.padding_idx is not None:
            if self.max_norm is not None:
                padding = limit_norms(padding[None], self.max_norm, self.norm_type)[0]
            rows = rows + input.eq(self.padding_idx).unsqueeze(-1) * padding
        return self._with_layout(rows)


class EmbeddingBag(DenseOrTrain, nn.EmbeddingBag):
    """`nn.EmbeddingBag`, held as a tensor train unless the dense table is smaller.

    The arguments up to `dtype` are torch's. The keywords and attributes are as for `Embedding`.
    """

    _train_class = TTEmbeddingBag
    _settings = (*_ROW_SETTINGS, "mode", "include_last_offset")

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        _weight: Tensor | None = None,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        rank: int | Sequence[int] = 32,
        p_shapes: Sequence[int] | None = None,
        q_shapes: Sequence[int] | None = None,
        **options: Any,
    ) -> None:
        settings = {
            "max_norm": max_norm,
            "norm_type": norm_type,
            "scale_grad_by_freq": scale_grad_by_freq,
            "mode": mode,
            "sparse": sparse,
            "include_last_offset": include_last_offset,
            "padding_idx": padding_idx,
        }
        options |= {"device": device, "dtype": dtype}
        shapes = (rank, p_shapes, q_shapes)
        self._build(num_embeddings, embedding_dim, _weight, shapes, settings, options)

    @classmethod
    def from_pretrained(
        cls,
        embeddings: Tensor,
        freeze: bool = True,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        mode: str = "mean",
        sparse: bool = False,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        **options: Any,
    ) -> Self:
        """A table fitted to `embeddings`. `options` are `rank` and the constructor's others."""
        rows, width = _pretrained_shape(embeddings, freeze, options)
        settings = (max_norm, norm_type, scale_grad_by_freq, mode, sparse)
        table = cls(rows, width, *settings, embeddings, include_last_offset, padding_idx, **options)
        return table.requires_grad_(not freeze)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pool bags of rows into [bags, embedding_dim], as `TTEmbeddingBag.forward` does."""
        tt = self.tt
        if tt is None:
            return super().forward(input, offsets, per_sample_weights)
        return self._with_layout(tt(input, offsets, per_sample_weights))


def _pretrained_shape(embeddings: Tensor, freeze: bool, options: dict[str, Any]) -> torch.Size:
    check_tensor("embeddings", embeddings, dtypes=FLOATS, ndim=2)
    if freeze and options.get("fused_optimizer") is not None:
        raise ValueError("freeze is True; it must be False for a fused_optimizer to take steps")
    return embeddings.shape
