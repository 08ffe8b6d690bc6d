"""A batch's parameters, and the check on every step that they are still where they were.

For small tensors this check is most of a step's cost, so each part of it is one loop in C.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from flatout.optim.compiler.program import Program
from flatout.optim.executor.formats import PARAM, StateDict
from flatout.optim.executor.layout import Strides, with_strides
from flatout.optim.executor.shards import is_sharded, local, local_like
from flatout.optim.executor.watch import watch_tensor

GradOf = Callable[[Tensor], Tensor | None]

NO_GRADIENT = -1  # An empty tensor's address may be 0.
_FEW = 128  # For up to so many tensors, a look at each one's layout costs less than a launch.

own_grad: GradOf = operator.attrgetter("grad")
_address = Tensor.data_ptr
# Twice as fast as asking each tensor, but only builds with CUDA have it.
_compare_addresses = getattr(torch._C, "_tensors_data_ptrs_at_indices_equal", None)
_shard = operator.attrgetter("_local_tensor")


@dataclass(frozen=True)
class Member:
    param: Tensor
    tensor: Tensor  # What is stepped: the parameter, or a stand-in for it.
    state: StateDict
    strides: Strides
    seed: int


class Gradients(NamedTuple):
    """One step's gradients, each in its parameter's walking order."""

    tensors: Sequence[Tensor | None] = ()
    addresses: Sequence[int] = ()  # The very same list for as long as they stay where they are.
    stepped: Sequence[Tensor] = ()  # The members' tensors that have one.


class Roster:
    """Gathers the members' gradients."""

    def __init__(
        self, members: Sequence[Member], program: Program, grad_dtype: torch.dtype
    ) -> None:
        self._members = members
        self._params = [member.param for member in members]
        self._tensors = [member.tensor for member in members]
        self._rows = list(range(len(members)))
        self._is_sharded = is_sharded(self._tensors[0])
        self._needs_all = bool(program.stages)
        self._grad_dtype = grad_dtype
        self._addresses = list(map(_address, self._shards()))
        self._layouts = list(map(_layout, self._shards()))
        self._reorderable = _reorderable(self._shards(), program)
        self._layout_guard = _guard_of(self._reorderable)
        keys = [key for key in program.keys if key != PARAM]
        keys += (slot.name for slot in program.scalar_slots)
        # Code that offloads state by freeing its storage frees all of it, so one member's will do.
        self._sentinels = [
            local(member.state[key])
            for member in members
            for key in keys
            if not watch_tensor(local(member.state[key])) or member is members[0]
        ]
        self._sentinel_addresses = list(map(_address, self._sentinels))
        # torch holds a gradient to its parameter's shape, device and `grad_dtype`. So for these,
        # one that is contiguous and at the old address needs no closer look.
        self._is_regular = all(map(Tensor.is_contiguous, self._shards())) and all(
            x.tensor is x.param and x.param.grad_dtype is grad_dtype and not grad_dtype.is_complex
            for x in members
        )
        self._guard: Any = None
        self._guarded_addresses: list[int] = []
        self._gathered = Gradients()

    def gather(self, grad_of: GradOf, *, takes_sparse: bool) -> bool:
        """Find this step's gradients. Returns False if a member has changed."""
        if not _lie_at(self._shards(), self._addresses, self._rows):
            return False
        if list(map(_address, self._sentinels)) != self._sentinel_addresses:
            return False
        if self._reorderable and not self._layout_guard.check(*self._reorderable):
            return False
        grads: list[Any] = list(map(grad_of, self._params))
        if self._is_sharded:
            grads = list(map(local_like, self._tensors, grads))
        if self._guard is None:
            return self._inspect(grads, takes_sparse)

        unmoved = _lie_at(grads, self._guarded_addresses, self._rows)
        if not (unmoved and self._is_regular and all(map(Tensor.is_contiguous, grads))):
            # The guard compares every dtype, device, shape and stride with those last accepted.
            if not self._guard.check(*grads):
                return self._inspect(grads, takes_sparse)
            if not unmoved:
                self._guarded_addresses = list(map(_address, grads))
        self._gathered = Gradients(grads, self._guarded_addresses, self._tensors)
        return True

    def take(self) -> Gradients:
        """Hand over the gradients, keeping none alive."""
        gathered, self._gathered = self._gathered, Gradients()
        return gathered

    def _shards(self) -> list[Tensor]:
        return list(map(_shard, self._tensors)) if self._is_sharded else self._tensors

    def _inspect(self, grads: list[Tensor | None], takes_sparse: bool) -> bool:
        """Check the gradients one by one, and copy those that are laid out otherwise."""
        arranged = list(grads)
        for row, (shard, grad) in enumerate(zip(self._shards(), grads, strict=True)):
            if grad is None:
                if self._needs_all:
                    return False
                continue
            if _layout(shard) != self._layouts[row] or grad.dtype is not self._grad_dtype:
                return False
            check_grad(shard, grad, takes_sparse=takes_sparse)
            arranged[row] = with_strides(grad, self._members[row].strides)

        addresses = [NO_GRADIENT if grad is None else grad.data_ptr() for grad in arranged]
        stepped = [x for x, grad in zip(self._tensors, grads, strict=True) if grad is not None]
        if len(stepped) == len(grads) and all(map(operator.is_, grads, arranged)):
            self._guard = _guard_of(grads)
            self._guarded_addresses = addresses
        self._gathered = Gradients(arranged, addresses, stepped)
        return True


def _reorderable(shards: list[Tensor], program: Program) -> list[Tensor]:
    """The parameters whose layout is checked on every step, besides their address.

    A transpose that changes a parameter's shape cuts it off from its state, so among many, those
    with state are checked only if they have two equal axes.
    """
    if len(shards) <= _FEW or len(program.slots) == 1:
        return list(shards)
    return [shard for shard in shards if len(set(shard.shape)) < shard.ndim]


def _guard_of(tensors: Sequence[Tensor | None]) -> Any:
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)


def _lie_at(tensors: list[Tensor], addresses: list[int], rows: list[int]) -> bool:
    try:
        if _compare_addresses is not None:
            return _compare_addresses(tensors, addresses, rows)
        return list(map(_address, tensors)) == addresses
    except (TypeError, RuntimeError):  # One is `None`, or sparse.
        return False


def check_grad(param: Tensor, grad: Tensor, *, takes_sparse: bool) -> None:
    if grad.layout is not torch.strided and not takes_sparse:
        raise TypeError(
            f"a gradient has layout {grad.layout}; it must be dense for this optimizer "
            "(SGD and Adagrad take sparse ones)"
        )
    if grad.shape != param.shape or grad.device != param.device:
        raise ValueError(
            f"a gradient has shape {tuple(grad.shape)} on {grad.device}; "
            f"it must be {tuple(param.shape)} on {param.device}, as its parameter is"
        )
    for tensor in (param, grad):
        if type(local(tensor)).__torch_dispatch__ is not Tensor.__torch_dispatch__:
            raise TypeError(
                f"a parameter or its gradient is a {type(local(tensor)).__name__}; "
                "it must be a plain tensor or a DTensor"
            )


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.shape, tensor.stride()
