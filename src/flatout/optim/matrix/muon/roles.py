"""Which of a model's parameters are hidden matrices, and which go to AdamW."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

from flatout.runtime.checks import FLOATS

_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Roles(NamedTuple):
    """Parameters by name. `outer` has the embeddings, and `exclude` or else the head."""

    convolutions: dict[str, Tensor]
    hidden: dict[str, Tensor]
    outer: dict[str, Tensor]
    vectors: dict[str, Tensor]


def find_roles(
    model: nn.Module, exclude: nn.Module | Tensor | Iterable[nn.Module | Tensor] | None
) -> Roles:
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

    roles = Roles({}, {}, {}, {})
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
