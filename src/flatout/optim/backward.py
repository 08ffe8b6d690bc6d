"""Stepping inside backward, so that no more than one gradient exists at a time."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from flatout.optim.executor.plan import check_alone
from flatout.runtime.backend import backend, current_backend

if TYPE_CHECKING:
    from flatout.optim.optimizer import Optimizer


class BackwardHooks:
    """The hooks that `Optimizer.step_in_backward` has put on the parameters."""

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._backend = current_backend()  # Autograd's threads do not inherit it.
        self._handles: list[RemovableHandle] = []
        find = functools.partial(optimizer._stepper.programs.find, optimizer._whole_rule)
        for group in optimizer.param_groups:
            check_alone(find(group, group["params"]))
        for index in range(len(optimizer.param_groups)):
            self._add(index)
        optimizer._backward_hooks = self
        # Nothing on a parameter says that DDP holds it, so the first forward pass is watched.
        self._lookout: RemovableHandle | None = None
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._lookout = register_module_forward_pre_hook(self._refuse_ddp)

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        self._stop_looking()
        while self._handles:
            self._handles.pop().remove()
        if self._optimizer._backward_hooks is self:
            self._optimizer._backward_hooks = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _refuse_ddp(self, module: nn.Module, _: object) -> None:
        if not isinstance(module, DistributedDataParallel):
            return
        own = {param for group in self._optimizer.param_groups for param in group["params"]}
        if not own.isdisjoint(module._module_parameters):
            raise RuntimeError(
                "step_in_backward() cannot be used under DistributedDataParallel: each rank would "
                "step before the gradients are averaged, and the replicas would drift apart"
            )

    def _stop_looking(self) -> None:
        if self._lookout is not None:
            self._lookout.remove()
            self._lookout = None

    def _add(self, group_index: int) -> None:
        hook = functools.partial(self._step, group_index)
        for param in self._optimizer.param_groups[group_index]["params"]:
            if param.is_floating_point() or param.is_complex():
                # torch gives no hook to a frozen parameter, but lets it keep one until it thaws.
                is_trained, param.requires_grad = param.requires_grad, True
                self._handles.append(param.register_post_accumulate_grad_hook(hook))
                param.requires_grad = is_trained

    def _step(self, group_index: int, param: Tensor) -> None:
        self._stop_looking()
        with backend(self._backend):
            self._optimizer._step_alone(param, group_index)
        param.grad = None
