"""Muon, MuonAdamW, HyperBallMuon, MuonLaProp and Scion, and the bases of their relatives."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any, Self

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.checkpoint import VERSION_KEY
from flatout.optim.compiler.tracing import STEP
from flatout.optim.linalg.newton_schulz import COEFFICIENT_SETS, Coefficients
from flatout.optim.matrix.muon.fused import Split, find_splits
from flatout.optim.matrix.muon.parts import PART_SETTINGS, has_parts
from flatout.optim.matrix.muon.roles import find_roles
from flatout.optim.matrix.muon.rules import (
    Orthogonalization,
    check_orthogonal_group,
    is_hidden,
    is_matrix,
    muon_momentum,
    or_adam,
    orthogonalized,
    scion_direction,
    scion_weights,
)
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.options import check_hyper
from flatout.optim.rules import Step, Value
from flatout.runtime.checks import check_choice, check_number

_JORDAN = COEFFICIENT_SETS["jordan"][0]


class _Orthogonal(
    MatrixOptimizer,
    keywords={"matrix_view": None, "cuda_graphs": True},
    extras=dict.fromkeys(PART_SETTINGS),
    betas=2,
):
    def _build(self, params: ParamsT, options: Mapping[str, Any], **named: Any) -> None:
        parts = {name: options[name] for name in PART_SETTINGS if options.get(name) is not None}
        others = {name: value for name, value in options.items() if name not in PART_SETTINGS}
        super()._build(params, others, **named, **parts)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for name in ("nesterov", "use_muon"):
            check_choice(name, group.get(name, True), (False, True))

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        check_orthogonal_group(group, group["params"] if group.get("use_muon", True) else [])


def _muon(update: Value, step: Step) -> Value:
    return orthogonalized(muon_momentum(update, step), step, Orthogonalization(eps_key="eps"))


class Muon(_Orthogonal, rule=_muon, like_torch=True):
    """Muon (Jordan et al., 2024), with the arguments and checkpoints of `torch.optim.Muon`.

        m ← μ·m + (1 − μ)·g
        u = orthogonalize((1 − μ)·g + μ·m)
        p ← p·(1 − lr·weight_decay) − lr·scale·u

    Args:
        params: Floating-point tensors of two dimensions or more, or groups of them.
        lr: The learning rate, which may be a tensor.
        weight_decay: Decoupled from the gradient, and not scaled by `adjust_lr_fn`.
        momentum: μ.
        nesterov: If false, m itself is orthogonalised.
        ns_coefficients: As `coefficients` of `orthogonalize`, so a set's name will do.
        eps: The least norm by which a momentum is divided. Under it, steps shrink.
        ns_steps: As `steps` of `orthogonalize`.
        adjust_lr_fn: `scale` is √max(1, rows/columns) for `None` and `"original"`, or
            0.2·√max(rows, columns) for `"match_rms_adamw"`. `"spectral_unclamped"` is
            √(rows / columns).
        **options: The keywords below, and the options of every Flatout optimizer.

    Keyword Args:
        matrix_view (str | None): Required for more than two dimensions. `"flatten"` makes one
            matrix of the first axis by the rest; `"batch"` makes one of the last two axes for each
            leading index.
        row_parts (int | tuple | None): Cut each matrix into this many equal blocks of rows, or into
            blocks of these sizes. Each is orthogonalised and scaled as a matrix of its own.
        column_parts (int | tuple | None): The same for columns.
        cuda_graphs (bool): Replay the products from CUDA graphs, which hold on to their scratch
            memory. The default is true.
        process_group (ProcessGroup | None): Ranks that hold replicas, as under DDP. Each matrix is
            then stepped by one of them. FSDP2's shards need no such group.
        overlap_exchange (bool): Send matrices to and from those ranks in waves, while others are
            being stepped. The default is false.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = _JORDAN,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            eps=eps,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def _upgrade(self, group: dict[str, Any], entries: list[Any]) -> list[Any]:
        # torch keeps no count.
        return [{STEP: 1, **x} if isinstance(x, Mapping) and x else x for x in entries]

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for param in group["params"]:
            if not is_matrix(param):
                raise ValueError(
                    f"a parameter has shape {tuple(param.shape)}; Muon needs two dimensions or "
                    "more (MuonAdamW gives the others to AdamW)"
                )


class WithAdamW(_Orthogonal, fixed={"use_muon": True}):
    """The base of those that give AdamW the vectors, and the groups with `use_muon=False`."""

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        adamw_lr: float | Tensor | None = None,
        exclude: nn.Module | Tensor | Iterable[nn.Module | Tensor] | None = None,
        split: str | None = None,
        head_dim: int | None = None,
        **settings: Any,
    ) -> Self:
        """The usual set-up: Muon for hidden matrices, AdamW for embeddings, the head and vectors.

        Embeddings are torch's tables, Flatout's, and bare parameters with `emb` in their name.
        Convolutions are flattened. Vectors get no weight decay. Frozen parameters are included,
        cost no state, and train once they have gradients.

        Args:
            model: The module whose parameters are to be trained.
            lr: Muon's learning rate.
            adamw_lr: The learning rate of what goes to AdamW; by default `lr`.
            exclude: Modules and parameters that go to AdamW besides embeddings and vectors. By
                default the head: `model.get_output_embeddings()`, or else the last `nn.Linear`.
            split: `"parts"` treats the queries, keys and values of a fused projection, and the
                halves of a fused gate, as matrices of their own. `"heads"` also cuts those three,
                fused or not, into heads. Layers are known by their usual names.
            head_dim: The size of a head, for attention modules that do not tell it.
            **settings: The constructor's other keywords.
        """
        convolutions, hidden, outer, vectors = find_roles(model, exclude)
        splits = find_splits(model, split, head_dim)
        by_split: dict[Split | None, list[tuple[str, Tensor]]] = {None: []}
        for name, param in hidden.items():
            by_split.setdefault(splits.get(param), []).append((name, param))
        if split is not None and len(by_split) == 1:
            raise ValueError(
                f"split is {split!r}, and no hidden layer has a name that it knows; "
                "give those matrices a group with row_parts instead"
            )
        adamw = {"use_muon": False, "lr": lr if adamw_lr is None else adamw_lr}
        groups: list[dict[str, Any]] = [
            *({"params": alike, **dict([cut] if cut else [])} for cut, alike in by_split.items()),
            {"params": list(convolutions.items()), "matrix_view": "flatten"},
            {"params": list(outer.items()), **adamw},
            {"params": list(vectors.items()), **adamw, "weight_decay": 0.0},
        ]
        return cls([group for group in groups if group["params"]], lr=lr, **settings)


class MuonAdamW(WithAdamW, rule=or_adam(rules.chain(muon_momentum, orthogonalized))):
    """Muon for matrices, and AdamW for vectors and for groups with `use_muon=False`.

    `from_model` makes the usual groups. Unlike `Muon`'s, its steps do not depend on the gradient's
    scale. The arguments not listed here, and the keywords, are as in `Muon`.

    Args:
        betas: AdamW's.
        eps: AdamW's.
        adjust_lr_fn: By default Muon's update is scaled to the size of AdamW's (arXiv 2502.16982),
            so that one learning rate suits both.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: Coefficients = _JORDAN,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = "match_rms_adamw",
        **options: Any,
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            momentum=momentum,
            nesterov=nesterov,
            ns_coefficients=ns_coefficients,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `Optimizer.load_state_dict`, also from before `from_model` kept frozen layers."""
        super().load_state_dict(_with_frozen_parameters(state_dict, self.param_groups))


def _with_frozen_parameters(saved: Any, groups: list[dict[str, Any]]) -> Any:
    """Migrate a checkpoint of format 1, in which `from_model` had left out what was frozen.

    Any other is returned as it is, for the usual checks.
    """
    try:
        old_groups = [group for group in saved["param_groups"] if group[VERSION_KEY] == 1]
        labels = {
            name: label
            for group in old_groups
            for name, label in zip(group["param_names"], group["params"], strict=True)
        }
        params = {
            name: param
            for group in groups
            for name, param in zip(group["param_names"], group["params"], strict=True)
        }
        first_names = {group["param_names"][0]: group for group in old_groups}
    except (KeyError, IndexError, TypeError, ValueError):
        return saved
    trained = {name for name, param in params.items() if param.requires_grad}
    if not labels or not trained <= labels.keys() < params.keys():
        return saved
    widened = []
    for group in groups:
        own = group["param_names"]
        old = next((first_names[name] for name in own if name in first_names), group)
        widened.append({**old, "param_names": own, "params": [labels.get(x, x) for x in own]})
    return {**saved, "param_groups": widened}


def _on_the_sphere(update: Value, step: Step) -> Value:
    return (rules.hyperball if is_hidden(step) else rules.descend)(update, step)


class HyperBallMuon(MuonAdamW, apply=_on_the_sphere):
    """`MuonAdamW` that keeps each of Muon's parameters at the norm R that it had at first.

        p ← R·normalize(p − lr·R·normalize(u))

    So `lr` is the step's length relative to R, and the norm needs no `weight_decay`, which only
    AdamW's parameters get. Give those a rate of their own. A matrix that starts at zero takes
    Muon's plain step. The other arguments are `MuonAdamW`'s.
    """

    def __init__(self, params: ParamsT, lr: float | Tensor = 1e-2, **settings: Any) -> None:
        super().__init__(params, lr, **settings)

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        lr: float | Tensor = 1e-2,
        *,
        adamw_lr: float | Tensor | None = 1e-3,
        **settings: Any,
    ) -> Self:
        """As `MuonAdamW.from_model`, with default rates that suit the two kinds of step."""
        return super().from_model(model, lr, adamw_lr=adamw_lr, **settings)


class MuonLaProp(_Orthogonal, rule=rules.chain(rules.laprop, orthogonalized)):
    """Orthogonalises LaProp's update (arXiv 2002.04839). Vectors get plain LaProp.

    The arguments not listed here, and the keywords, are as in `Muon`.

    Args:
        betas: The decays of LaProp's momentum and of its mean square.
        eps: LaProp's.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        ns_coefficients: Coefficients = _JORDAN,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        **options: Any,
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            ns_coefficients=ns_coefficients,
            ns_steps=ns_steps,
            adjust_lr_fn=adjust_lr_fn,
        )


def _scion(update: Value, step: Step) -> Value:
    return scion_direction(step.average("momentum_buffer", update, step.hyper("momentum")), step)


class Scion(_Orthogonal, rule=_scion):
    """Scion (arXiv 2502.07529): steps of length `lr·scale` in the spectral or the RMS norm.

    With m ← μ·m + (1 − μ)·g, a matrix moves along √(rows/columns)·orthogonalize(m), and a vector
    along m / rms(m). The weights stay as they are until `initialize_weights` is called. The
    arguments not listed here, and the keywords, are as in `Muon`.

    Args:
        momentum: μ, below 1.
        scale: The radius of the norm's ball, above 0.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 2.5e-3,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        *,
        scale: float = 1.0,
        ns_coefficients: Coefficients = _JORDAN,
        ns_steps: int = 5,
        **options: Any,
    ) -> None:
        self._build(
            params,
            options,
            lr=lr,
            momentum=momentum,
            weight_decay=weight_decay,
            scale=scale,
            ns_coefficients=ns_coefficients,
            ns_steps=ns_steps,
        )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        check_hyper("momentum", group["momentum"], below=1)
        check_number("scale", group["scale"], above=0)
        if has_parts(group):
            raise ValueError(
                "Scion takes no row_parts or column_parts: its norm is a whole layer's"
            )

    def initialize_weights(self) -> None:
        """Overwrite matrices with the paper's orthogonal ones of norm `scale`.

        Vectors and frozen parameters are kept.
        """
        members = [(param, group) for group in self.param_groups for param in group["params"]]
        self._overwrite(
            {
                param: functools.partial(scion_weights, param, group, group["seed"] + index)
                for index, (param, group) in enumerate(members)
                if is_matrix(param) and param.requires_grad
            }
        )
