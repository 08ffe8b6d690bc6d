"""Across ranks, each matrix has one owner, which alone keeps its state and steps it.

A step gathers the shards of weights and gradients to their owners, which step full tensors in the
parameters' place. The new weights are then scattered, or for replicas broadcast.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import increment_version

from flatout.optim.compiler.program import Program
from flatout.optim.executor.shards import is_sharded, local, local_like
from flatout.optim.matrix.exchange import Exchange, OwnedMatrix, gather, scatter
from flatout.optim.matrix.workspace import matrix_shape
from flatout.runtime.checks import check_choice
from flatout.runtime.collectives import Ranks

# Passes over the elements cost about as much as products with a side of this length.
_ELEMENTWISE_COST = 256


class Owners:
    """Gives owners to sharded matrices, and to those that are replicas across `process_group`.

    Attributes:
        ranks: Those that share the matrices. Without a group, the first sharded matrix names them.
        matrices: By parameter, all that have an owner.
        exchange: With `overlaps`, the traffic of the step in progress. Otherwise it is empty.
    """

    def __init__(self, process_group: dist.ProcessGroup | None, *, overlaps: bool = False) -> None:
        check_choice("overlap_exchange", overlaps, (False, True))
        self._overlaps = overlaps
        self.ranks = Ranks(process_group)
        self.shares_replicas = process_group is not None
        self.matrices: dict[Tensor, OwnedMatrix] = {}
        self.exchange = Exchange([], [], self.ranks)
        self._group_numbers: dict[Tensor, int] = {}
        self._loads: dict[bool, list[int]] = {}  # Of trainable matrices, and of frozen ones.

    def add(self, group: dict[str, Any], programs: Sequence[Program]) -> None:
        """Spread over the ranks those of a new group's parameters that go through a stage."""
        jobs: dict[object, list[Tensor]] = {}
        for param, program in zip(group["params"], programs, strict=True):
            if program.stages and (is_sharded(param) or self.shares_replicas):
                together = any(stage.together for stage in program.stages)
                jobs.setdefault(None if together else param, []).append(param)
        self._group_numbers |= dict.fromkeys(group["params"], len(self._group_numbers))
        # Frozen matrices are spread by themselves, so that the work is even with and without them.
        for trains in (True, False):
            alike = [job for job in jobs.values() if any(x.requires_grad for x in job) is trains]
            if alike:
                self._assign(alike, trains, group.get("matrix_view"))

    def full_tensor(self, param: Tensor) -> Tensor | None:
        """What this rank steps in the place of `param`, if it is the owner."""
        # An owner holds no full copy of a matrix that has always been frozen.
        (matrix,) = self._refreshed([param], with_memory=param.requires_grad)
        self.exchange.receive([matrix.full])  # New state may be made from the weights.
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
    def exchanging(self, grads: Mapping[Tensor, Tensor]) -> Iterator[None]:
        """Like `gathered`, with gradients. What `exchange` holds may still be on its way."""
        params, idle = self._in_stepping_order(grads), self.exchange
        weights = self._refreshed(params)
        try:
            gradients = [self._with_grad(param, grads[param]) for param in params]
            if self._overlaps:
                self.exchange = Exchange(weights, gradients, self.ranks)
                yield
                self.exchange.complete()
            else:
                gather(weights, self.ranks)
                gather(gradients, self.ranks)
                yield
                scatter(weights, self.ranks)
            increment_version(params)
        finally:
            self.exchange, ended = idle, self.exchange
            ended.abandon()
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

    def _in_stepping_order(self, params: Iterable[Tensor]) -> list[Tensor]:
        """An owner steps one group after another, and in each, matrices of one shape together."""
        stacks: dict[object, list[Tensor]] = {}
        for param in params:
            kind = (self.matrices[param].owner, self._group_numbers[param], param.shape)
            stacks.setdefault(kind, []).append(param)
        return [param for alike in stacks.values() for param in alike]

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
