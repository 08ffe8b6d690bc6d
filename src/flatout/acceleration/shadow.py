"""A Flatout optimizer that works in the memory of one of torch's.

torch's optimizer keeps its state exactly as it made it, so either of the two may take the next
step. The shadow owns none of that memory, which is freed when the program moves or drops it. So
before each step, `fits` must confirm that every tensor still lies where it lay.
"""

from __future__ import annotations

import inspect
import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flatout import optim
from flatout.optim.compiler.program import Program
from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor import native
from flatout.optim.executor.formats import PARAM, has_strides
from flatout.optim.executor.shards import is_sharded, local, local_like
from flatout.optim.executor.state import strides_for
from flatout.optim.optimizer import unscale_grads
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.checks import FLOATS
from flatout.runtime.dispatch import is_dense, is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.integers import span
from flatout.runtime.layouts import LayoutGuard, are_same, increment_versions, packed
from flatout.runtime.precision import wide_dtype
from flatout.runtime.private import borrowed_memory

_HOW_TORCH_COMPUTES = {"params", "foreach", "fused", "capturable"}
_SHAPING_THE_STATE = ("momentum", "amsgrad", "centered")
_SET_BY_SCALER = ("grad_scale", "found_inf")
_NO_STATE = "torch makes a parameter's state in its first step"
_grad_of = operator.attrgetter("grad")


class NotCoveredError(Exception):
    """The step is torch's to take. The message says why."""


class Shadow:
    """Raises `NotCoveredError`, with nothing changed, if there can be none for `optimizer` now."""

    def __init__(self, optimizer: Optimizer, kind: str) -> None:
        groups = optimizer.param_groups
        own_class, theirs = getattr(optim, kind), getattr(torch.optim, kind)
        names = [x for x in inspect.signature(theirs).parameters if x not in _HOW_TORCH_COMPUTES]
        if unknown := set(names) - {"maximize", *inspect.signature(own_class).parameters}:
            raise NotCoveredError(f"Flatout's class has no {min(unknown)}")
        if any(group.get("differentiable") for group in groups):
            raise NotCoveredError("it is differentiable")
        self._names, self._settings_of = names, operator.itemgetter(*names)
        self._shaping = [name for name in _SHAPING_THE_STATE if name in names]
        self._switches = self._switches_of(groups)
        self._backend = current_backend()
        self._params = [list(group["params"]) for group in groups]

        members: list[list[Tensor]] = [[] for _ in groups]
        self._idle: list[Tensor] = []
        for group, stepped in zip(groups, members, strict=True):
            for param in group["params"]:
                is_member = param.grad is not None or optimizer.state.get(param)
                (stepped if is_member else self._idle).append(param)
        self._members = [param for params in members for param in params]
        _check_params(self._members)
        self._is_sharded = any(map(is_sharded, self._members))
        self._stand_ins: dict[int, Tensor] = {}  # By the `id` of their parameters.
        # For each set of state keys, the parameters that have it.
        self._holders: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
        self._mirrors: list[_Mirror] = []
        with torch.inference_mode(False):
            try:
                self._build(optimizer, own_class, members)
            except (KeyError, TypeError, ValueError) as error:
                raise NotCoveredError(f"Flatout's class refuses it: {error}") from error

        self._stand_in_ids = [id(self._stand_ins[id(param)]) for param in self._members]
        tensors = self._tensors(optimizer)
        self._guard, self._addresses = LayoutGuard(tensors), packed(map(Tensor.data_ptr, tensors))

    def fits(self, optimizer: Optimizer) -> bool:
        groups = optimizer.param_groups
        try:
            return (
                len(groups) == len(self._params)
                and all(map(are_same, map(operator.itemgetter("params"), groups), self._params))
                and self._switches_of(groups) == self._switches
                and self._backend == current_backend()
                and all(grad is None for grad in map(_grad_of, self._idle))
                and self._guard.addresses(self._tensors(optimizer)) == self._addresses
            )
        except (KeyError, TypeError):  # Some state has been deleted.
            return False

    def step(self, optimizer: Optimizer) -> str | None:
        """Take the step; or change nothing, and say why."""
        own, attributes = self._own, vars(optimizer)
        if not is_ordinary(local(self._members[0])):
            return "a mode or a transform must see its ops"
        raise_pending_fault()
        scaling = {x: attributes[x] for x in _SET_BY_SCALER if attributes.get(x) is not None}
        if scaling and not all(mirror.is_beside_params for mirror in self._mirrors):
            return "a GradScaler would have to wait for counts on the CPU"
        grads = list(map(_grad_of, self._members))
        if self._is_sharded:
            grads = list(map(local_like, self._members, grads))
        grad_by_id = dict(zip(self._stand_in_ids, grads, strict=True))
        for group, theirs in zip(own.param_groups, optimizer.param_groups, strict=True):
            group.update(zip(self._names, self._settings_of(theirs), strict=True))
        for mirror in self._mirrors:
            mirror.read()

        vars(own).update(scaling)
        try:
            own._step(lambda stand_in: grad_by_id[id(stand_in)])
        except (TypeError, ValueError) as error:  # These come before the first write.
            return f"Flatout's class refuses it: {error}"
        finally:
            for name in scaling:
                delattr(own, name)

        stepped = [x for x, grad in zip(self._members, grads, strict=True) if grad is not None]
        increment_versions(stepped)
        for mirror in self._mirrors:
            mirror.write(optimizer, len(stepped) == len(grads))
        if "grad_scale" in scaling:
            unscale_grads(stepped, scaling["grad_scale"])
        return None

    def _build(self, optimizer: Optimizer, own_class: Any, members: list[list[Tensor]]) -> None:
        # The real groups are added by hand, since Adagrad's constructor would make their state.
        first = local(self._members[0])
        self._own = own = own_class([first.new_empty(1, 1)], stochastic_rounding=False)
        own.param_groups.clear()
        scalars: dict[tuple[Any, ...], list[_Scalar]] = defaultdict(list)
        for group, params in zip(optimizer.param_groups, members, strict=True):
            stand_ins = [_borrow(local(param)) for param in params]
            self._stand_ins.update(zip(map(id, params), stand_ins, strict=True))
            settings = dict(zip(self._names, self._settings_of(group), strict=True))
            own.param_groups.append(own.defaults | settings | {"params": stand_ins})
            own._check_group(own.param_groups[-1])
            programs = own._programs(own.param_groups[-1])
            for param, stand_in, program in zip(params, stand_ins, programs, strict=True):
                entry = optimizer.state.get(param, {})
                own.state[stand_in] = state = _borrowed_state(entry, param, program)
                for slot in program.scalar_slots:
                    if slot.name in entry:
                        tensor = _checked_scalar(entry[slot.name])
                        kind = (slot.name, tensor.dtype, tensor.device, stand_in.device)
                        scalars[kind].append((tensor, param, state, own.param_groups[-1]))
                    elif slot.name != STEP:
                        raise NotCoveredError(_NO_STATE)
                    else:  # Where torch keeps no count, having state is its sign of a step.
                        state[STEP] = torch.ones((), dtype=torch.float32, device=stand_in.device)
                names = [slot.name for slot in (*program.slots, *program.scalar_slots)]
                self._holders[tuple(name for name in names if name in entry)].append(param)

        for kind in sorted(scalars, key=lambda kind: kind[0] != STEP):
            (name, dtype, home, device), found = kind, scalars[kind]
            mirror = _mirror_class(name, home, device)
            if mirror is _Mirror and name == STEP and dtype is torch.float32:
                for tensor, _, state, _ in found:
                    state[name] = _borrow(tensor)
            else:
                self._mirrors.append(mirror(name, found, device))

    def _switches_of(self, groups: list[dict[str, Any]]) -> list[bool]:
        return [bool(group[name]) for name in self._shaping for group in groups]

    def _tensors(self, optimizer: Optimizer) -> list[Tensor]:
        tensors = list(self._members)
        for names, params in self._holders.items():
            entries: Any = list(map(optimizer.state.get, params)) if names else ()
            for name in names:
                tensors += map(operator.itemgetter(name), entries)
        return list(map(local, tensors)) if self._is_sharded else tensors


def _check_params(params: list[Tensor]) -> None:
    if not params:
        raise NotCoveredError("there are no gradients")
    if len(set(map(id, params))) < len(params):
        raise NotCoveredError("a parameter is listed twice")
    for param in params:
        shard, grad = local(param), local(param.grad)
        if not is_dense(shard) or not (grad is None or is_dense(grad)):
            raise NotCoveredError("a parameter or a gradient is sparse, or a subclass of Tensor")
        if shard.dtype not in FLOATS:
            raise NotCoveredError(f"a parameter is {shard.dtype}")


def _borrowed_state(entry: dict[str, Any], param: Tensor, program: Program) -> dict[str, Any]:
    """The tensors that have the parameter's shape, if kernels can use them as they are."""
    shard = local(param)
    if not (
        use_kernel(shard, "matrix" if program.stages else "optim")
        or native.can_run(program, shard.device)
    ):
        raise NotCoveredError(f"there are no kernels for {shard.dtype} on {shard.device.type} here")
    if program.stages and is_sharded(param):
        raise NotCoveredError("its matrices are sharded")
    strides, state = strides_for(program, shard), {}
    for slot in program.slots:
        if slot.name == PARAM:
            continue
        if entry.get(slot.name) is None:
            raise NotCoveredError(_NO_STATE)
        tensor = local(entry[slot.name])
        if not (
            is_dense(tensor)
            and [part.dtype for part in slot.format.parts] == [tensor.dtype]
            and (tensor.shape, tensor.device) == (shard.shape, shard.device)
            and has_strides(tensor, strides)
        ):
            raise NotCoveredError(f"the kernels keep {slot.name} in another dtype or layout")
        state[slot.name] = _borrow(tensor)
    return state


def _checked_scalar(value: Any) -> Tensor:
    if not (is_dense(value) and value.ndim == 0 and value.is_floating_point()):
        raise NotCoveredError("its counts are not plain tensors")
    return value


def _borrow(tensor: Tensor) -> Tensor:
    """The same elements, through a tensor that does not keep them from being freed."""
    if not tensor.numel():
        return torch.empty_like(tensor)
    size = span(tensor.shape, tensor.stride()) * tensor.itemsize
    memory = borrowed_memory(tensor.data_ptr(), size, tensor.dtype, tensor.device)
    return memory.as_strided(tensor.shape, tensor.stride())


# One of torch's scalars, with its parameter, and that one's state and group in the shadow.
_Scalar = tuple[Tensor, Tensor, dict[str, Any], dict[str, Any]]


class _Mirror:
    """A scalar of each parameter's state, which the kernels need in another dtype.

    torch's scalars are tensors of their own. To be read or written in one call, they are indexed as
    elements of the stretch of memory that holds them all.
    """

    is_beside_params = True

    def __init__(self, name: str, scalars: list[_Scalar], device: torch.device) -> None:
        tensors = [tensor for tensor, *_ in scalars]
        addresses, first = list(map(Tensor.data_ptr, tensors)), tensors[0]
        if len(set(addresses)) < len(addresses):
            raise NotCoveredError(f"parameters share their {name}")
        start, size = min(addresses), first.itemsize
        self._memory = borrowed_memory(
            start, max(addresses) - start + size, first.dtype, first.device
        )
        self._index = torch.tensor([(x - start) // size for x in addresses], device=first.device)
        dtype = torch.float32 if name == STEP else wide_dtype(device)
        self._own = torch.empty(len(scalars), dtype=dtype, device=device)
        for element, (_, _, state, _) in zip(self._own, scalars, strict=True):
            state[name] = element

    def read(self) -> None:
        self._own.copy_(self._memory.index_select(0, self._index))

    def write(self, optimizer: Optimizer, all_were_stepped: bool) -> None:
        self._memory.index_copy_(0, self._index, self._own.to(self._memory.dtype))


class _HostCounts(_Mirror):
    """Counts that torch keeps on the CPU. They advance there too, so that no step has to sync."""

    is_beside_params = False

    def __init__(self, name: str, scalars: list[_Scalar], device: torch.device) -> None:
        super().__init__(name, scalars, device)
        self._params = [param for _, param, _, _ in scalars]
        self._values, self._positions = self._memory.numpy(), self._index.numpy()
        self._on_device = b""

    def read(self) -> None:
        values = self._values[self._positions]
        if values.tobytes() != self._on_device:  # torch has stepped, or the program has reset one.
            self._own.copy_(torch.from_numpy(values), non_blocking=True)
            self._on_device = values.tobytes()

    def write(self, optimizer: Optimizer, all_were_stepped: bool) -> None:
        has_grad = all_were_stepped or [param.grad is not None for param in self._params]
        self._values[self._positions] += has_grad
        self._on_device = self._values[self._positions].tobytes()


class _HostProducts(_HostCounts):
    """NAdam's products of its momenta so far. They advance after the counts, which they need."""

    def __init__(self, name: str, scalars: list[_Scalar], device: torch.device) -> None:
        super().__init__(name, scalars, device)
        self._groups = [group for *_, group in scalars]

    def write(self, optimizer: Optimizer, all_were_stepped: bool) -> None:
        for position, param, group in zip(self._positions, self._params, self._groups, strict=True):
            if param.grad is not None:
                decay = 0.96 ** (optimizer.state[param][STEP].item() * group["momentum_decay"])
                self._values[position] *= float(group["betas"][0]) * (1 - 0.5 * decay)
        self._on_device = b""  # The kernels' own product is wider, and a resumed run would lack it.


def _mirror_class(name: str, home: torch.device, device: torch.device) -> type[_Mirror]:
    if home == device:
        return _Mirror
    if home.type != "cpu" or name not in (STEP, "mu_product"):
        raise NotCoveredError(f"its {name} is on another device than its parameter")
    return _HostCounts if name == STEP else _HostProducts
