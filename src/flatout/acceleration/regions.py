"""Which pieces of a model are worth compiling on their own."""

from collections import Counter
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from torch import nn
from torch.nn.parallel import DistributedDataParallel

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Regions(NamedTuple):
    """A model's repeated blocks, and what comes after them.

    Attributes:
        blocks: The outermost modules of the classes that some container holds twice alike.
        head: The module whose `forward` calls the trunks and then computes logits and a loss, as in
            transformers' models. None if there is no such module.
        trunks: Its descendants that hold the blocks.
    """

    blocks: list[nn.Module]
    head: nn.Module | None
    trunks: list[nn.Module]


def find_regions(model: nn.Module) -> Regions:
    repeated = {
        kind
        for container in model.modules()
        if isinstance(container, _CONTAINERS)
        for kind, count in Counter(
            map(kind_of, filter(_is_composite, container.children()))
        ).items()
        if count > 1
    }
    blocks = list({id(block): block for block in _blocks_in(model, repeated)}.values())
    block_ids = set(map(id, blocks))

    top = model.module if isinstance(model, DistributedDataParallel) else model
    inner = top
    while len(children := [x for x in inner.children() if _has_parameters(x)]) == 1:
        (inner,) = children  # Wrappers, such as PEFT's, have one child.
    trunks = [x for x in children if not block_ids.isdisjoint(map(id, x.modules()))]
    has_head = trunks and not any(
        isinstance(x, _CONTAINERS) or id(x) in block_ids or "forward" in vars(x) for x in trunks
    )
    return Regions(blocks, top, trunks) if has_head else Regions(blocks, None, [])


def kind_of(module: nn.Module) -> tuple[type, Hashable]:
    """Equal for modules that can share their compiled code."""
    params = module.parameters()
    return type(module), tuple(() if nn.parameter.is_lazy(x) else x.shape for x in params)


def _blocks_in(module: nn.Module, repeated: set[tuple[type, Hashable]]) -> Iterator[nn.Module]:
    classes = {own for own, _ in repeated} - {nn.Sequential}
    for child in module.children():
        if isinstance(module, _CONTAINERS) and (
            type(child) in classes or kind_of(child) in repeated
        ):
            yield child
        else:
            yield from _blocks_in(child, repeated)


def _is_composite(module: nn.Module) -> bool:
    """A single layer has nothing to fuse, and a list cannot be called."""
    is_list = isinstance(module, nn.ModuleList | nn.ModuleDict)
    return not is_list and any(map(_has_parameters, module.children()))


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
