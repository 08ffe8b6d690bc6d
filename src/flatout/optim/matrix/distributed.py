"""Across ranks, each matrix has one owner, which alone keeps its state and steps it.

A step gathers the shards of weights and gradients to their owners, which step full tensors in the
parameters' place. The new weights are then scattered, or for replicas broadcast.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from flatout.optim.compiler.program import Program
from flatout.optim.executor.shards import is_sharded, local, local_like
from flatout.optim.matrix.workspace import matrix_shape
from flatout.runtime import private
from flatout.runtime.collectives import Ranks
from flatout.runtime.integers import ceil_div

# Passes over the elements cost about as much as products with a side of this length.
_ELEMENTWISE_COST = 256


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


class Owners:
    """Gives owners to sharded matrices, and to those that are replicas across `process_group`.

    Attributes:
        ranks: Those that share the matrices. Without a group, the first sharded matrix names them.
        matrices: By parameter, all that have an owner.
    """

    def __init__(self, process_group: dist.ProcessGroup | None) -> None:
        self.ranks = Ranks(process_group)
        self.shares_replicas = process_group is not None
        self.matrices: dict[Tensor, OwnedMatrix] = {}
        self._loads: dict[bool, list[int]] = {}  # Of trainable matrices, and of frozen ones.

    def add(self, group: dict[str, Any], programs: Sequence[Program]) -> None:
        """Spread over the ranks those of a new group's parameters that go through a stage."""
        jobs: dict[object, list[Tensor]] = {}
        for param, program in zip(group["params"], programs, strict=True):
            if program.stages and (is_sharded(param) or self.shares_replicas):
                together = any(stage.together for stage in program.stages)
                jobs.setdefault(None if together else param, []).append(param)
        # Frozen matrices are spread by themselves, so that the work is even with and without them.
        for trains in (True, False):
            alike = [job for job in jobs.values() if any(x.requires_grad for x in job) is trains]
            if alike:
                self._assign(alike, trains, group.get("matrix_view"))

    def full_tensor(self, param: Tensor) -> Tensor | None:
        """What this rank steps in the place of `param`, if it is the owner."""
        # An owner holds no full copy of a matrix that has always been frozen.
        (matrix,) = self._refreshed([param], with_memory=param.requires_grad)
        return None if matrix.full.is_meta else matrix.full

    @contextmanager
    def gathered(self, params: Iterable[Tensor]) -> Iterator[None]:
        """Inside the block the full tensors hold `params`; after it, `params` hold those."""
        params = [param for param in params if param in self.matrices]
        matrices = self._refreshed(params)
        gather(matrices, self.ranks)
        yield
        scatter(matrices, self.ranks)
        increment_version(params)

    @contextmanager
    def gathered_grads(self, grads: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Inside the block, and inside `gathered`, the full tensors have these gradients."""
        try:
            gather([self._with_grad(param, grad) for param, grad in grads.items()], self.ranks)
            yield
        finally:
            for param in grads:
                self.matrices[param].full.grad = None

    @contextmanager
    def swapped(
        self, params: Sequence[Tensor], swap: AbstractContextManager[None]
    ) -> Iterator[None]:
        """Show on all ranks what entering `swap` does to the full tensors."""
        matrices = self._refreshed(params)
        originals = [matrix.local.clone() for matrix in matrices]
        gather(matrices, self.ranks)
        try:
            with swap:
                scatter(matrices, self.ranks)
                yield
        finally:
            for matrix, original in zip(matrices, originals, strict=True):
                matrix.local.copy_(original)

    def _assign(self, jobs: Sequence[list[Tensor]], trains: bool, view: str | None) -> None:
        dims = {param: self._shard_dim(param) for job in jobs for param in job}
        loads = self._loads.setdefault(trains, [0] * self.ranks.size)
        costs = [sum(cost(param.shape, view) for param in job) for job in jobs]
        for job, owner in zip(jobs, assign(costs, loads), strict=True):
            for param in job:
                full = torch.empty(param.shape, dtype=param.dtype, device="meta")
                self.matrices[param] = OwnedMatrix(owner, local(param).detach(), full, dims[param])

    def _shard_dim(self, param: Any) -> int | None:
        """The axis along which `param` is sharded. The same ranks must share all matrices."""
        if not is_sharded(param):
            return None
        from torch.distributed.tensor import Shard

        cut = [(dim, x) for dim, x in enumerate(param.placements) if not x.is_replicate()]
        if len(cut) > 1 or (cut and type(cut[0][1]) is not Shard):
            raise ValueError(
                f"a parameter has placements {param.placements}; a matrix optimizer needs at most "
                "one Shard, and otherwise Replicate"
            )
        group = param.device_mesh.get_group(cut[0][0] if cut else param.device_mesh.ndim - 1)
        known, members = self.ranks.group, dist.get_process_group_ranks
        if known is not None and members(group) != members(known):
            raise ValueError(
                f"parameters are spread over ranks {members(known)} and {members(group)}; "
                "give each set its own optimizer, and join those with SplitOpt"
            )
        self.ranks = Ranks(group)
        return cut[0][1].dim if cut else None

    def _refreshed(
        self, params: Sequence[Tensor], *, with_memory: bool = True
    ) -> list[OwnedMatrix]:
        """The matrices of `params`, following any tensors that have moved or changed dtype.

        Without `with_memory`, a full tensor that is still to be made gets only a shape.
        """
        for param in params:
            owner, _, full, dim = self.matrices[param]
            part = local(param).detach()
            if owner == self.ranks.rank:
                fits = (full.dtype, full.device) == (part.dtype, part.device)
                if dim is None:
                    new = part
                elif fits and (full.is_contiguous() or not with_memory):
                    new = full
                elif with_memory:
                    new = part.new_empty(param.shape)
                else:
                    new = part.new_empty(()).expand(param.shape)
                # The executor knows the tensor by its identity, and notices when its memory moves.
                if full.is_meta:
                    full = new
                else:
                    full.data = new
            self.matrices[param] = OwnedMatrix(owner, part, full, dim)
        return [self.matrices[param] for param in params]

    def _with_grad(self, param: Tensor, grad: Tensor) -> OwnedMatrix:
        """Give the owner's full tensor room for a gradient. Returns what is to be gathered."""
        owner, _, full, dim = self.matrices[param]
        part = local_like(param, grad)
        if not full.is_meta:
            full.grad_dtype = None  # FSDP may reduce in a wider dtype than the parameter's.
            full.grad = part if dim is None else part.new_empty(param.shape)
        return OwnedMatrix(owner, part, full if full.grad is None else full.grad, dim)


def cost(shape: Sequence[int], view: str | None = None) -> int:
    """Roughly the work of a step: products of each matrix with a square of its shorter side."""
    side = min(matrix_shape(shape, view)) if len(shape) > 1 else 1
    return math.prod(shape) * (side + _ELEMENTWISE_COST)


def assign(costs: Sequence[int], loads: list[int]) -> list[int]:
    """Give each job, dearest first, to the rank with the least load so far, and add to that."""
    owners = [0] * len(costs)
    for job in sorted(range(len(costs)), key=lambda job: -costs[job]):
        owners[job] = loads.index(min(loads))
        loads[owners[job]] += costs[job]
    return owners


def gather(matrices: Sequence[OwnedMatrix], ranks: Ranks) -> None:
    """Fill the owners' full tensors from the shards. An owner's replica is full already."""
    for alike in _by_kind(x for x in matrices if x.shard_dim is not None):
        shards, places = _routes(alike, ranks)
        _all_to_all(shards, places, alike[0].local, ranks)


def scatter(matrices: Sequence[OwnedMatrix], ranks: Ranks) -> None:
    """Overwrite every shard and replica from its owner's full tensor."""
    for alike in _by_kind(x for x in matrices if x.shard_dim is not None):
        shards, places = _routes(alike, ranks)
        _all_to_all(places, shards, alike[0].local, ranks)
    for alike in _by_kind(x for x in matrices if x.shard_dim is None):
        for owner in sorted({x.owner for x in alike}):
            _broadcast([x.local for x in alike if x.owner == owner], owner, ranks)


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


def _all_to_all(
    sources: list[list[Tensor]], targets: list[list[Tensor]], like: Tensor, ranks: Ranks
) -> None:
    sent, received = (
        [sum(map(Tensor.numel, each)) for each in side] for side in (sources, targets)
    )
    flat = torch.cat([like.new_empty(0), *(x.reshape(-1) for each in sources for x in each)])
    _unflatten(
        ranks.start_all_to_all(flat, sent, received)(), [x for each in targets for x in each]
    )


def _broadcast(replicas: list[Tensor], owner: int, ranks: Ranks) -> None:
    if owner == ranks.rank:
        ranks.broadcast(torch.cat([replica.reshape(-1) for replica in replicas]), owner)
    else:
        flat = replicas[0].new_empty(sum(map(Tensor.numel, replicas)))
        _unflatten(ranks.broadcast(flat, owner), replicas)


def _unflatten(flat: Tensor, targets: list[Tensor]) -> None:
    if targets:
        pieces = flat.split([target.numel() for target in targets])
        shaped = [piece.view(target.shape) for piece, target in zip(pieces, targets, strict=True)]
        private.foreach_copy_(targets, shaped)
