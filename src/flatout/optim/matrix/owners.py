"""Across ranks, each matrix has one owner, which alone keeps its state and steps it."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flatout.optim import checkpoint
from flatout.optim.backward import BackwardHooks
from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor.formats import CORRECTION, PARAM
from flatout.optim.executor.members import GradOf, own_grad
from flatout.optim.executor.shards import is_sharded, local, local_like
from flatout.optim.matrix import exchange
from flatout.optim.matrix.blocks import matrix_shape
from flatout.optim.optimizer import Optimizer
from flatout.runtime.checks import check_process_group
from flatout.runtime.faults import raise_pending_fault

# In the checkpoint of every parameter that has state, on every rank. torch's distributed
# checkpoints need an entry there, and an owner that is given nothing more knows state is missing.
STEPPED = "stepped"
# Passes over the elements cost about as much as products with a side of this length.
_ELEMENTWISE_COST = 256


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


class Owning(Optimizer):
    """Gives owners to sharded matrices, and to those that are replicas across `process_group`."""

    def __init__(self, *arguments: Any, process_group: Any = None, **settings: Any) -> None:
        check_process_group(process_group)
        self._ranks: Any = process_group  # A ProcessGroup, once any parameter has an owner.
        self._shares_replicas = process_group is not None
        self._loads: dict[bool, list[int]] = {}  # Of trainable matrices, and of frozen ones.
        self._parcels: dict[Tensor, exchange.Parcel] = {}
        super().__init__(*arguments, **settings)

    def __getstate__(self) -> dict[str, Any]:
        if self._parcels:
            raise TypeError("an optimizer whose state is spread over ranks cannot be copied")
        alone: dict[str, Any] = {
            "_ranks": None,
            "_shares_replicas": False,
            "_loads": {},
            "_parcels": {},
        }
        return super().__getstate__() | alone

    def state_dict(self) -> dict[str, Any]:
        saved = super().state_dict()
        params = (param for group in self.param_groups for param in group["params"])
        for label, param in enumerate(params):
            entry = saved["state"].get(label, {})
            has_state = entry.keys() - {STEP, PARAM + CORRECTION}
            if self._stepped_tensor(param) is None:
                saved["state"].pop(label, None)
                entry = {}
            if has_state:
                saved["state"][label] = {**entry, STEPPED: True}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        if not self._parcels:
            return
        saved_groups = checkpoint.saved_groups(state_dict, self.param_groups)
        for saved, group in zip(saved_groups, self.param_groups, strict=True):
            for label, param in zip(saved["params"], group["params"], strict=True):
                if param in self._parcels and STEPPED in (state_dict["state"].get(label) or ()):
                    self.state[param][STEPPED] = True

    def step_in_backward(self) -> BackwardHooks:
        if self._parcels:
            raise RuntimeError("step_in_backward() cannot be used when matrices have owners")
        return super().step_in_backward()

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        stepped = [param for param in self._parcels if STEPPED in self.state.get(param, ())]
        parcels = self._refresh_parcels(stepped)
        originals = [parcel.part.clone() for parcel in parcels]
        exchange.collect(parcels, self._ranks)
        try:
            with super().ema_weights():
                exchange.distribute(parcels, self._ranks)
                yield
        finally:
            for parcel, original in zip(parcels, originals, strict=True):
                parcel.part.copy_(original)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        spread = [param for param in group["params"] if is_sharded(param)]
        if group.get("hessian_approx") and (spread or self._shares_replicas):
            raise ValueError("hessian_approx is True; it must be False when matrices have owners")

    def _start_group(self, group: dict[str, Any]) -> None:
        super()._start_group(group)
        params = group["params"]
        programs = self._stepper.programs.find(self._whole_rule, group, params)
        jobs: dict[object, list[Tensor]] = {}
        for param, program in zip(params, programs, strict=True):
            if program.stages and (is_sharded(param) or self._shares_replicas):
                together = any(stage.together for stage in program.stages)
                jobs.setdefault(None if together else param, []).append(param)
        # Frozen matrices are spread by themselves, so that the work is even with and without them.
        for trains in (True, False):
            alike = [job for job in jobs.values() if any(x.requires_grad for x in job) is trains]
            if alike:
                self._give_owners(alike, trains, group.get("matrix_view"))

    def _give_owners(self, jobs: Sequence[list[Tensor]], trains: bool, view: str | None) -> None:
        dims = {param: self._cut_axis(param) for job in jobs for param in job}
        loads = self._loads.setdefault(trains, [0] * self._ranks.size())
        costs = [sum(cost(param.shape, view) for param in job) for job in jobs]
        for job, owner in zip(jobs, assign(costs, loads), strict=True):
            for param in job:
                part = local(param).detach()
                whole = torch.empty(param.shape, dtype=param.dtype, device="meta")
                self._parcels[param] = exchange.Parcel(owner, part, whole, dims[param])

    def _cut_axis(self, param: Any) -> int | None:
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
        ranks = param.device_mesh.get_group(cut[0][0] if cut else param.device_mesh.ndim - 1)
        members = dist.get_process_group_ranks
        if self._ranks is not None and members(ranks) != members(self._ranks):
            raise ValueError(
                f"parameters are spread over ranks {members(self._ranks)} and {members(ranks)}; "
                "give each set its own optimizer, and join those with SplitOpt"
            )
        self._ranks = ranks
        return cut[0][1].dim if cut else None

    def _refresh_parcels(
        self, params: Sequence[Tensor], *, with_memory: bool = True
    ) -> list[exchange.Parcel]:
        """The parcels of `params`, following any tensors that have moved or changed dtype.

        Without `with_memory`, a stand-in that is still to be made gets only a shape.
        """
        for param in params:
            owner, _, whole, dim = self._parcels[param]
            part = local(param).detach()
            if owner == self._ranks.rank():
                fits = (whole.dtype, whole.device) == (part.dtype, part.device)
                if dim is None:
                    new = part
                elif fits and (whole.is_contiguous() or not with_memory):
                    new = whole
                elif with_memory:
                    new = part.new_empty(param.shape)
                else:
                    new = part.new_empty(()).expand(param.shape)
                # The engine knows a stand-in by its identity, and notices when its memory moves.
                if whole.is_meta:
                    whole = new
                else:
                    whole.data = new
            self._parcels[param] = exchange.Parcel(owner, part, whole, dim)
        return [self._parcels[param] for param in params]

    def _stepped_tensor(self, param: Tensor) -> Tensor | None:
        if param not in self._parcels:
            return param
        # An owner holds no whole copy of a matrix that has always been frozen.
        (parcel,) = self._refresh_parcels([param], with_memory=param.requires_grad)
        return None if parcel.whole.is_meta else parcel.whole

    def _add_over_owners(self, total: Tensor) -> Tensor:
        return exchange.total(total, self._ranks)

    @contextmanager
    def _on_owners(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Inside the block the stand-ins hold `params`; after it, `params` hold the stand-ins."""
        params = [param for param in params if param in self._parcels]
        parcels = self._refresh_parcels(params)
        exchange.collect(parcels, self._ranks)
        yield
        exchange.distribute(parcels, self._ranks)
        torch._C._increment_version(params)

    def _overwrite(self, makers: Mapping[Tensor, Callable[[], Tensor]]) -> None:
        """Give each parameter the whole weights that its function makes, on its owner alone."""
        raise_pending_fault()
        with self._on_owners(list(makers)):
            for param, make in makers.items():
                if self._stepped_tensor(param) is not None and param.numel():
                    self._write(param, PARAM, make().to(param.device))

    def _step(self, grad_of: GradOf = own_grad) -> None:
        if not self._parcels:
            super()._step(grad_of)
            return
        raise_pending_fault()
        grads: Mapping[Tensor, Any] = {param: grad_of(param) for param in self._parcels}
        moving = [param for param, grad in grads.items() if grad is not None]

        def whole_grad(param: Tensor) -> Tensor | None:
            return self._parcels[param].whole.grad if param in self._parcels else grad_of(param)

        with self._on_owners(moving):
            try:
                self._collect_grads({param: grads[param] for param in moving})
                super()._step(whole_grad)
            finally:
                for param in moving:
                    self._parcels[param].whole.grad = None
        for param in moving:
            self.state[param][STEPPED] = True

    def _collect_grads(self, grads: Mapping[Tensor, Tensor]) -> None:
        parcels = []
        for param, grad in grads.items():
            owner, _, whole, dim = self._parcels[param]
            part = local_like(param, grad)
            if not whole.is_meta:
                whole.grad_dtype = None  # FSDP may reduce in a wider dtype than the parameter's.
                whole.grad = part if dim is None else part.new_empty(param.shape)
            target = whole if whole.grad is None else whole.grad
            parcels.append(exchange.Parcel(owner, part, target, dim))
        exchange.collect(parcels, self._ranks)
