"""Moving whole tensors to and from the ranks that own them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from flatout.runtime.integers import ceil_div


class Parcel(NamedTuple):
    """One tensor, as a rank sees it.

    Attributes:
        part: This rank's shard, or its replica.
        whole: The whole tensor on its owner. Elsewhere only its shape counts: a meta tensor.
        dim: The axis that is cut as by `torch.chunk`, or `None` for a replica.
    """

    owner: int
    part: Tensor
    whole: Tensor
    dim: int | None

    def piece(self, rank: int, ranks: int) -> Tensor:
        """The view of `whole` that is `rank`'s shard. It may be empty."""
        assert self.dim is not None
        length = self.whole.shape[self.dim]
        size = ceil_div(length, ranks)
        start = min(rank * size, length)
        return self.whole.narrow(self.dim, start, min(size, length - start))


def collect(parcels: Iterable[Parcel], group: dist.ProcessGroup) -> None:
    """Fill the owners' whole tensors from the shards. An owner's replica is whole already."""
    for alike in _by_kind(parcel for parcel in parcels if parcel.dim is not None):
        parts, pieces = _routes(alike, group)
        _all_to_all(parts, pieces, alike[0].part, group)


def distribute(parcels: Sequence[Parcel], group: dist.ProcessGroup) -> None:
    """Overwrite every shard and replica from its owner's whole tensor."""
    for alike in _by_kind(parcel for parcel in parcels if parcel.dim is not None):
        parts, pieces = _routes(alike, group)
        _all_to_all(pieces, parts, alike[0].part, group)
    for alike in _by_kind(parcel for parcel in parcels if parcel.dim is None):
        for owner in sorted({parcel.owner for parcel in alike}):
            _broadcast([parcel.part for parcel in alike if parcel.owner == owner], owner, group)


def total(terms: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The sum of all ranks' `terms`."""
    message = terms.to(_carrier(terms, group), copy=True)
    dist.all_reduce(message, group=group)
    return message.to(terms.device)


def _carrier(tensor: Tensor, group: dist.ProcessGroup) -> torch.device:
    """Where a message must lie: FSDP may offload shards to the CPU, and NCCL takes none there."""
    types = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    return tensor.device if tensor.device.type in types else torch.device(types[0])


def _by_kind(parcels: Iterable[Parcel]) -> Iterable[list[Parcel]]:
    kinds = defaultdict(list)
    for parcel in parcels:
        kinds[parcel.part.dtype, parcel.part.device].append(parcel)
    return kinds.values()


def _routes(
    parcels: Sequence[Parcel], group: dist.ProcessGroup
) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
    """For each rank: our shards of what it owns, and its shards' places in what we own."""
    ranks = range(group.size())
    owned = [parcel for parcel in parcels if parcel.owner == group.rank()]
    parts = [[parcel.part for parcel in parcels if parcel.owner == rank] for rank in ranks]
    return parts, [[parcel.piece(rank, len(ranks)) for parcel in owned] for rank in ranks]


def _all_to_all(
    sources: list[list[Tensor]], targets: list[list[Tensor]], like: Tensor, group: dist.ProcessGroup
) -> None:
    sent, received = (
        [sum(map(Tensor.numel, each)) for each in side] for side in (sources, targets)
    )
    outbox = torch.cat([like.new_empty(0), *(x.reshape(-1) for each in sources for x in each)])
    outbox = outbox.to(_carrier(like, group))
    inbox = outbox.new_empty(sum(received))
    dist.all_to_all_single(inbox, outbox, received, sent, group=group)
    _unpack(inbox, [target for each in targets for target in each])


def _broadcast(replicas: list[Tensor], owner: int, group: dist.ProcessGroup) -> None:
    device = _carrier(replicas[0], group)
    if owner == group.rank():
        message = torch.cat([replica.reshape(-1) for replica in replicas]).to(device)
    else:
        message = replicas[0].new_empty(sum(map(Tensor.numel, replicas)), device=device)
    dist.broadcast(message, group=group, group_src=owner)
    if owner != group.rank():
        _unpack(message, replicas)


def _unpack(message: Tensor, targets: list[Tensor]) -> None:
    if targets:
        pieces = message.to(targets[0].device).split([target.numel() for target in targets])
        torch._foreach_copy_(
            targets, [x.view(t.shape) for x, t in zip(pieces, targets, strict=True)]
        )
