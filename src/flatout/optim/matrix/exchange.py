"""Moves matrices between their shards or replicas and their owners, beside the owners' work.

A step's matrices travel in waves, in which every owner has a like share. An owner starts on its
first stack when the first wave has come, and sends that wave back while it steps the next stack.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.runtime import private
from flatout.runtime.collectives import Ranks
from flatout.runtime.integers import ceil_div

Finish = Callable[[], None]

# An owner's least share of a wave, and the most waves: each costs the host and the links a launch.
WAVE_BYTES = 32 << 20
_MOST_WAVES = 8


class OwnedMatrix(NamedTuple):
    """One tensor, as a rank sees it.

    Attributes:
        local: This rank's shard, or its replica.
        full: The whole tensor on its owner. Elsewhere only its shape counts: a meta tensor.
        shard_dim: The axis that is cut as by `torch.chunk`, or `None` for a replica.
    """

    owner: int
    local: Tensor
    full: Tensor
    shard_dim: int | None

    def shard_of(self, rank: int, ranks: int) -> Tensor:
        """The view of `full` that is `rank`'s shard. It may be empty."""
        assert self.shard_dim is not None
        length = self.full.shape[self.shard_dim]
        size = ceil_div(length, ranks)
        start = min(rank * size, length)
        return self.full.narrow(self.shard_dim, start, min(size, length - start))


class Exchange:
    """One step's traffic, which begins at once. All ranks start its collectives in one order.

    Args:
        weights: The matrices, in the order in which their owners step them.
        grads: Their gradients.
    """

    def __init__(
        self, weights: Sequence[OwnedMatrix], grads: Sequence[OwnedMatrix], ranks: Ranks
    ) -> None:
        waves = _waves(weights)
        self._ranks = ranks
        self._unsent = [[weights[index] for index in wave] for wave in waves]
        self._wave_of = {x.full: wave for wave, each in enumerate(self._unsent) for x in each}
        self._unstepped = {x.full for x in weights if x.owner == ranks.rank}
        self._arriving = [
            start_gather([x for index in wave for x in (weights[index], grads[index])], ranks)
            for wave in waves
        ]
        self._returning: list[Finish] = []

    def receive(self, fulls: Iterable[Tensor]) -> None:
        """Wait until these full tensors and their gradients are filled."""
        for full in fulls:
            if full in self._wave_of:
                _finish(self._arriving[self._wave_of[full]])

    def send(self, fulls: Iterable[Tensor]) -> None:
        """Note that these have been stepped, and start the waves that now lack nothing."""
        self._unstepped.difference_update(fulls)
        while self._unsent and not any(x.full in self._unstepped for x in self._unsent[0]):
            _finish(self._arriving[-len(self._unsent)])
            self._returning += start_scatter(self._unsent.pop(0), self._ranks)

    def complete(self) -> None:
        """Send what is left, and wait until every shard and replica is written."""
        self.send(list(self._unstepped))
        _finish(self._returning)

    def abandon(self) -> None:
        """After an error, wait for what is under way and start nothing more."""
        for unfinished in (*self._arriving, self._returning):
            _finish(unfinished)


def _waves(matrices: Sequence[OwnedMatrix]) -> list[list[int]]:
    """The positions of each wave's matrices: the first part of every owner's, then the second."""
    sizes = [x.full.numel() * x.local.itemsize for x in matrices]
    totals: dict[int, int] = defaultdict(int)
    for matrix, size in zip(matrices, sizes, strict=True):
        totals[matrix.owner] += size
    count = min(max(max(totals.values(), default=0) // WAVE_BYTES, 1), _MOST_WAVES)
    before: dict[int, int] = defaultdict(int)
    waves = defaultdict(list)
    for index, (matrix, size) in enumerate(zip(matrices, sizes, strict=True)):
        waves[before[matrix.owner] * count // max(totals[matrix.owner], 1)].append(index)
        before[matrix.owner] += size
    return [waves[number] for number in sorted(waves)]


def _finish(unfinished: list[Finish]) -> None:
    while unfinished:
        unfinished.pop(0)()


def gather(matrices: Sequence[OwnedMatrix], ranks: Ranks) -> None:
    """Fill the owners' full tensors from the shards. An owner's replica is full already."""
    _finish(start_gather(matrices, ranks))


def scatter(matrices: Sequence[OwnedMatrix], ranks: Ranks) -> None:
    """Overwrite every shard and replica from its owner's full tensor."""
    _finish(start_scatter(matrices, ranks))


def start_gather(matrices: Sequence[OwnedMatrix], ranks: Ranks) -> list[Finish]:
    return [
        _start_all_to_all(*_routes(alike, ranks), alike[0].local, ranks)
        for alike in _by_kind(x for x in matrices if x.shard_dim is not None)
    ]


def start_scatter(matrices: Sequence[OwnedMatrix], ranks: Ranks) -> list[Finish]:
    started = []
    for alike in _by_kind(x for x in matrices if x.shard_dim is not None):
        shards, places = _routes(alike, ranks)
        started.append(_start_all_to_all(places, shards, alike[0].local, ranks))
    for alike in _by_kind(x for x in matrices if x.shard_dim is None):
        for owner in sorted({x.owner for x in alike}):
            replicas = [x.local for x in alike if x.owner == owner]
            started.append(_start_broadcast(replicas, owner, ranks))
    return started


def _by_kind(matrices: Iterable[OwnedMatrix]) -> Iterable[list[OwnedMatrix]]:
    kinds = defaultdict(list)
    for matrix in matrices:
        kinds[matrix.local.dtype, matrix.local.device].append(matrix)
    return kinds.values()


def _routes(
    matrices: Sequence[OwnedMatrix], ranks: Ranks
) -> tuple[list[list[Tensor]], list[list[Tensor]]]:
    """For each rank: our shards of what it owns, and its shards' places in what we own."""
    owned = [x for x in matrices if x.owner == ranks.rank]
    shards = [[x.local for x in matrices if x.owner == rank] for rank in range(ranks.size)]
    return shards, [[x.shard_of(rank, ranks.size) for x in owned] for rank in range(ranks.size)]


def _start_all_to_all(
    sources: list[list[Tensor]], targets: list[list[Tensor]], like: Tensor, ranks: Ranks
) -> Finish:
    sent, received = (
        [sum(map(Tensor.numel, each)) for each in side] for side in (sources, targets)
    )
    flat = torch.cat([like.new_empty(0), *(x.reshape(-1) for each in sources for x in each)])
    arrival = ranks.start_all_to_all(flat, sent, received)
    return functools.partial(_unflatten, arrival, [x for each in targets for x in each])


def _start_broadcast(replicas: list[Tensor], owner: int, ranks: Ranks) -> Finish:
    if owner == ranks.rank:
        flat, replicas = torch.cat([replica.reshape(-1) for replica in replicas]), []
    else:
        flat = replicas[0].new_empty(sum(map(Tensor.numel, replicas)))
    return functools.partial(_unflatten, ranks.start_broadcast(flat, owner), replicas)


def _unflatten(arrival: Callable[[], Tensor], targets: list[Tensor]) -> None:
    flat = arrival()
    if targets:
        pieces = flat.split([target.numel() for target in targets])
        shaped = [piece.view(target.shape) for piece, target in zip(pieces, targets, strict=True)]
        private.foreach_copy_(targets, shaped)
