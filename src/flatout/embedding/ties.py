"""Transformers' lists of tied weights, which must follow a table when it is compressed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

_OWN, _ALL = "_tied_weights_keys", "all_tied_weights_keys"


@contextmanager
def following_ties(model: nn.Module) -> Iterator[None]:
    """Weights that vanish in this block leave the lists, and the tensors of shared trains join.

    `tie_weights()` looks each name up, and `save_pretrained` refuses shared tensors that have none.
    """
    modules: Any = model.modules()
    before = {
        module: (module.get_expanded_tied_weights_keys(), getattr(module, _ALL, {}))
        for module in modules
        if hasattr(module, "get_expanded_tied_weights_keys")
    }
    yield
    for module, lists in before.items():
        for attribute, ties in zip((_OWN, _ALL), lists, strict=True):
            if (renamed := dict(_renamed(module, ties))) != ties:
                setattr(module, attribute, renamed)


def _renamed(model: nn.Module, ties: dict[str, str]) -> Iterator[tuple[str, str]]:
    tensors = dict(model.named_parameters(remove_duplicate=False))
    tensors |= dict(model.named_buffers(remove_duplicate=False))  # type: ignore[arg-type]
    for target, source in ties.items():
        if target in tensors:
            yield target, source
            continue
        ours, theirs = target.removesuffix("weight"), source.removesuffix("weight")
        for name, tensor in tensors.items():
            twin = theirs + name.removeprefix(ours)
            if name.startswith(ours) and tensors.get(twin) is tensor:
                yield name, twin
