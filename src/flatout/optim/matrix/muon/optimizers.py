"""Muon, MuonAdamW, MuonLaProp and Scion, and which of a model's parameters go to Muon."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from flatout.optim import rules
from flatout.optim.checkpoint import VERSION_KEY
from flatout.optim.compiler.tracing import STEP
from flatout.optim.linalg.newton_schulz import COEFFICIENT_SETS, Coefficients
from flatout.optim.matrix.muon.rules import (
    Orthogonalization,
    check_orthogonal_group,
    is_matrix,
    muon_momentum,
    orthogonalized,
    scion_direction,
    scion_weights,
)
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.options import check_hyper
from flatout.optim.rules import Step, Value
from flatout.runtime.checks import FLOATS, check_choice, check_number

_JORDAN = COEFFICIENT_SETS["jordan"][0]
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class _Orthogonal(MatrixOptimizer, keywords={"matrix_view": None, "cuda_graphs": True}, betas=2):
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
        cuda_graphs (bool): Replay the products from CUDA graphs, which hold on to their scratch
            memory. The default is true.
        process_group (ProcessGroup | None): Ranks that hold replicas, as under DDP. Each matrix is
            then stepped by one of them. FSDP2's shards need no such group.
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


def _muon_or_adam(update: Value, step: Step) -> Value:
    if step.option("use_muon") and step.fact(is_matrix):
        return orthogonalized(muon_momentum(update, step), step)
    return rules.adam(update, step)


class MuonAdamW(_Orthogonal, rule=_muon_or_adam, fixed={"use_muon": True}):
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

    @classmethod
    def from_model(
        cls,
        model: nn.Module,
        lr: float | Tensor = 1e-3,
        *,
        adamw_lr: float | Tensor | None = None,
        exclude: nn.Module | Tensor | Iterable[nn.Module | Tensor] | None = None,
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
            **settings: The constructor's other keywords.
        """
        convolutions, hidden, outer, vectors = _split_by_role(model, exclude)
        adamw = {"use_muon": False, "lr": lr if adamw_lr is None else adamw_lr}
        groups: list[dict[str, Any]] = [
            {"params": list(hidden.items())},
            {"params": list(convolutions.items()), "matrix_view": "flatten"},
            {"params": list(outer.items()), **adamw},
            {"params": list(vectors.items()), **adamw, "weight_decay": 0.0},
        ]
        return cls([group for group in groups if group["params"]], lr, **settings)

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


class _Roles(NamedTuple):
    """Parameters by name. `outer` has the embeddings, and `exclude` or else the head."""

    convolutions: dict[str, Tensor]
    hidden: dict[str, Tensor]
    outer: dict[str, Tensor]
    vectors: dict[str, Tensor]


def _split_by_role(
    model: nn.Module, exclude: nn.Module | Tensor | Iterable[nn.Module | Tensor] | None
) -> _Roles:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if isinstance(exclude, nn.Module | Tensor):
        exclude = [exclude]
    modules = list(model.modules())
    outside = [m for m in modules if _is_table(m)]
    outer = _parameters([*outside, *(_head(model) if exclude is None else exclude)])
    if not outer <= set(model.parameters()):
        raise ValueError("exclude has a parameter that is not the model's")
    filters = _parameters(m for m in modules if isinstance(m, _CONVOLUTIONS))

    roles = _Roles({}, {}, {}, {})
    for name, param in model.named_parameters():
        if not param.requires_grad and param.dtype not in FLOATS:  # Quantised, for good.
            continue
        if sum(size > 1 for size in param.shape) < 2:
            roles.vectors[name] = param
        elif param in outer or "emb" in name.rpartition(".")[2].lower():
            roles.outer[name] = param
        else:
            (roles.convolutions if param in filters else roles.hidden)[name] = param
    return roles


def _is_table(module: nn.Module) -> bool:
    """One of torch's embedding tables, or of Flatout's, which alone have a `fused_optimizer`."""
    return isinstance(module, nn.Embedding | nn.EmbeddingBag) or hasattr(module, "fused_optimizer")


def _head(model: nn.Module) -> Sequence[nn.Module]:
    """What the model calls its output embeddings, or else its last linear layer."""
    declared = getattr(model, "get_output_embeddings", lambda: None)()
    if declared is not None:
        return [declared]
    return [module for module in model.modules() if isinstance(module, nn.Linear)][-1:]


def _parameters(owners: Iterable[nn.Module | Tensor]) -> set[Tensor]:
    found: set[Tensor] = set()
    for owner in owners:
        if not isinstance(owner, nn.Module | Tensor):
            raise TypeError(
                f"exclude has a {type(owner).__name__}; it takes modules and parameters"
            )
        found.update([owner] if isinstance(owner, Tensor) else owner.parameters())
    return found
