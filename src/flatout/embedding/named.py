"""Named tables and features, as in TorchRec, within a budget of bytes."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatout.embedding.collection import Stacks
from flatout.embedding.configs import EmbeddingBagConfig, allot, checked_configs
from flatout.embedding.inputs import ID_DTYPES, check_bags
from flatout.embedding.mixed import MixedTables
from flatout.embedding.rules import BETAS
from flatout.embedding.shapes import Layout, Shape
from flatout.embedding.sparse_gradients import make_gradients_sparse
from flatout.embedding.tracing import mark_as_leaf
from flatout.runtime.checks import FLOATS, check_choice, check_tensor
from flatout.runtime.faults import raise_pending_fault


@dataclass(eq=False)
class PooledEmbeddings:
    """The result of an `EmbeddingBagCollection`. It is read as TorchRec's `KeyedTensor` is."""

    tensor: Tensor
    names: tuple[str, ...]
    widths: tuple[int, ...]

    def values(self) -> Tensor:
        """All features side by side: [samples, Σ widths]."""
        return self.tensor

    def keys(self) -> list[str]:
        """The features, in the order of their tables."""
        return list(self.names)

    def length_per_key(self) -> list[int]:
        """Their widths."""
        return list(self.widths)

    def to_dict(self) -> dict[str, Tensor]:
        """A view [samples, width] for each feature. Backward is cheaper than for each by name."""
        return dict(zip(self.names, self.tensor.split(self.length_per_key(), dim=1), strict=True))

    def __getitem__(self, name: str) -> Tensor:
        if name not in self.names:
            raise KeyError(f"there is no feature {name!r}; there are {list(self.names)}")
        index = self.names.index(name)
        return self.tensor.narrow(1, sum(self.widths[:index]), self.widths[index])


# FSDP and the compiler find a module's output tensors by flattening it.
torch.export.register_dataclass(PooledEmbeddings, serialized_type_name="flatout.PooledEmbeddings")


class EmbeddingBagCollection(Stacks):
    """TorchRec's `EmbeddingBagCollection`, in a fraction of its bytes.

    Small tables are dense. Large ones are tensor trains, whose most frequent ids have dense rows in
    a cache that training keeps up. All tables of one width and rank share their launches.

    The keywords that are not listed are those of `TTEmbeddingBag`, and hold for every table.

    Args:
        tables: The tables and their features. A feature of several tables comes out once for each,
            named `feature@table`.
        is_weighted: Whether batches have a weight for each id.
        device: Where the parameters live.
        budget: For the parameters and the cache's index: an int is bytes, and a float is a share of
            what dense tables would take. By default it is 0.01, and at least 1 MiB, plus the tables
            whose `rank` is `"dense"`.
        cache: Whether frequent ids have rows of their own. Otherwise the trains get those bytes.
        sparse: Give sparse gradients, as `SparseAdam` demands. This waits for the device.
        betas: The decay of the fused Adam's averages.
    """

    def __init__(
        self,
        tables: Sequence[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        budget: int | float | None = None,
        cache: bool = True,
        sparse: bool = False,
        fused_optimizer: str | None = None,
        lr: float | Tensor = 0.01,
        eps: float = 1e-10,
        betas: tuple[float, float] = BETAS,
        grad_scaler: torch.amp.GradScaler | None = None,
        validate: bool = False,
        process_group: "torch.distributed.ProcessGroup | None" = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, flag in {"is_weighted": is_weighted, "cache": cache, "sparse": sparse}.items():
            check_choice(name, flag, (True, False))
        check_choice("dtype", dtype, (None, *FLOATS))
        self._configs = configs = checked_configs(tables)
        itemsize = (dtype or torch.get_default_dtype()).itemsize
        self._shapes, cached_rows = allot(configs, budget, itemsize, cache)
        self._is_weighted, self.sparse = is_weighted, sparse

        self._members = _stack_up(configs, self._shapes)
        self.stacks = nn.ModuleList(
            MixedTables(
                [configs[table] for table in members],
                [self._shapes[table] for table in members],
                sum(cached_rows[table] for table in members),
                name=f"an {type(self).__name__}",
                fused_optimizer=fused_optimizer,
                lr=lr,
                eps=eps,
                grad_scaler=grad_scaler,
                validate=validate,
                device=device,
                dtype=dtype,
            )
            for members in self._members
        )
        outputs = [(name, config) for config in configs for name in config.feature_names]
        uses = Counter(name for name, _ in outputs)
        self.feature_names = tuple(uses)
        self._names = tuple(name if uses[name] == 1 else f"{name}@{c.name}" for name, c in outputs)
        self._widths = tuple(config.embedding_dim for _, config in outputs)
        self._plan_runs(
            [self._find(table)[0] for table in range(len(configs))],
            [len(config.feature_names) * config.embedding_dim for config in configs],
        )
        self.betas, self.process_group = betas, process_group
        mark_as_leaf(self)

    def forward(
        self, features: Any, lengths: Tensor | None = None, weights: Tensor | None = None
    ) -> PooledEmbeddings:
        """Pool each sample's bag of each feature. An empty bag gives zeros.

        Args:
            features: A `KeyedJaggedTensor`, whose keys may have any order and include others. Or
                its values, in the order of `feature_names`: all samples' ids of the first feature,
                then of the second, ... Without `lengths`, [features, samples] or [features,
                samples, ids a bag].
            lengths: The length of each bag: [features × samples], or [features, samples].
            weights: A factor for each id, if the collection `is_weighted`. A mean divides by the
                bag's length.
        """
        keys, ids, offsets, weights = self._unpack(features, lengths, weights)
        if (weights is not None) != self._is_weighted:
            raise ValueError(
                f"the batch has {'no ' * (weights is None)}weights, but is_weighted is "
                f"{self._is_weighted}; they must agree"
            )
        check_bags(ids, offsets, weights, mode="sum", closing="exact", tables=len(keys))
        output = self._joined([stack.pooled(keys, ids, offsets, weights) for stack in self.stacks])
        if self.sparse and output.requires_grad:
            make_gradients_sparse(self, output)
        return PooledEmbeddings(output, self._names, self._widths)

    def _unpack(
        self, features: Any, lengths: Tensor | None, weights: Tensor | None
    ) -> tuple[tuple[str, ...], Tensor, Tensor | None, Tensor | None]:
        """The batch's features, ids, offsets and weights."""
        keys = self.feature_names
        if not isinstance(features, Tensor):
            if not hasattr(features, "weights_or_none") or not hasattr(features, "keys"):
                raise TypeError(
                    f"features is a {type(features).__name__}; it must be a KeyedJaggedTensor or "
                    "a tensor"
                )
            if lengths is not None or weights is not None or features.variable_stride_per_key():
                raise ValueError(
                    "features is a KeyedJaggedTensor; it must have as many samples for each key, "
                    "and come without lengths or weights"
                )
            weights = features.weights_or_none() if self._is_weighted else None
            return tuple(features.keys()) or keys, features.values(), features.offsets(), weights

        check_tensor("features", features, dtypes=ID_DTYPES, ndim=None if lengths is None else 1)
        if lengths is not None:
            check_tensor("lengths", lengths, dtypes=ID_DTYPES)
            if lengths.ndim != 1 and (lengths.ndim != 2 or lengths.shape[0] != len(keys)):
                raise ValueError(
                    f"lengths has shape {tuple(lengths.shape)}; it must be 1-dimensional, or "
                    f"[{len(keys)} features, samples]"
                )
            return keys, features, F.pad(lengths.flatten().cumsum(0), (1, 0)), weights
        if features.ndim not in (2, 3) or features.shape[0] != len(keys):
            raise ValueError(
                f"features has shape {tuple(features.shape)}; without lengths it must be "
                f"[{len(keys)} features, samples], or have a third axis for the ids of a bag"
            )
        shape = (len(keys) * features.shape[1], 1 if features.ndim == 2 else features.shape[2])
        if weights is not None:
            check_tensor("weights", weights, dtypes=FLOATS)
            if weights.shape != features.shape:
                raise ValueError(
                    f"weights has shape {tuple(weights.shape)}; it must be {tuple(features.shape)}"
                )
            weights = weights.reshape(shape)
        return keys, features.reshape(shape), None, weights

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        """The tables, with the `rank` that each was given."""
        return [
            replace(config, rank="dense" if shape is None else shape.ranks)
            for config, shape in zip(self._configs, self._shapes, strict=True)
        ]

    def is_weighted(self) -> bool:
        """Whether batches have a weight for each id."""
        return self._is_weighted

    def full_weight(self, name: str) -> Tensor:
        """A dense copy of the table of this name: [its rows, its width]. Differentiable."""
        raise_pending_fault()
        names = [config.name for config in self._configs]
        check_choice("name", name, names)
        stack, table = self._find(names.index(name))
        return self.stacks[stack].full_weight(table)

    def populate_cache(self) -> None:
        """Cache the most frequent ids now. Only training from a CUDA graph needs to call this."""
        for stack in self.stacks:
            stack.populate_cache()

    def reset_parameters(self) -> None:
        """Draw every table anew, and clear the cache and the fused optimizer's state."""
        for stack in self.stacks:
            stack.reset_parameters()

    def extra_repr(self) -> str:
        return "\n".join(
            f"{c.name}: {c.num_embeddings} × {c.embedding_dim}, rank={c.rank}, {c.pooling} of "
            + ", ".join(c.feature_names)
            for c in self.embedding_bag_configs()
        )

    def _find(self, table: int) -> tuple[int, int]:
        """A table's stack, and its place there."""
        return next((s, own.index(table)) for s, own in enumerate(self._members) if table in own)

    def _layouts(self) -> list[Layout]:
        return [
            Layout(
                c.num_embeddings, None, *(shape or ((c.num_embeddings,), (c.embedding_dim,), ()))
            )
            for c, shape in zip(self._configs, self._shapes, strict=True)
        ]


def _stack_up(
    configs: Sequence[EmbeddingBagConfig], shapes: Sequence[Shape | None]
) -> list[list[int]]:
    """The tables of each stack. Each joins the first that can take it."""

    def fit_together(first: int, second: int) -> bool:
        one, other = shapes[first], shapes[second]
        return (
            configs[first].embedding_dim == configs[second].embedding_dim
            and (one is None or other is None or one[1:] == other[1:])
            and {*configs[first].feature_names}.isdisjoint(configs[second].feature_names)
        )

    stacks: list[list[int]] = []
    for table in range(len(configs)):
        takers = (own for own in stacks if all(map(fit_together, own, itertools.repeat(table))))
        if (members := next(takers, None)) is None:
            stacks.append(members := [])
        members.append(table)
    return stacks
