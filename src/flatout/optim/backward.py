"""Stepping inside backward, so that no more than one gradient exists at a time."""

import functools
from collections.abc import Callable, Iterable
from typing import Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from flatout.runtime.backend import backend, current_backend


class BackwardHooks:
    """The hooks that `Optimizer.step_in_backward` has put on the parameters.

    Args:
        step: Steps one parameter, given the index of its group.
        on_removal: Called once, by `remove`.
    """

    def __init__(self, step: Callable[[Tensor, int], None], on_removal: Callable[[], None]) -> None:
        self._step = step
        self._on_removal: Callable[[], None] | None = on_removal
        self._backend = current_backend()  # Autograd's threads do not inherit it.
        self._handles: list[RemovableHandle] = []
        self._params: set[Tensor] = set()
        self._ddp_check: RemovableHandle | None = None

    def add(self, params: Iterable[Tensor], group_index: int) -> None:
        hook = functools.partial(self._on_gradient, group_index)
        for param in params:
            if param.is_floating_point() or param.is_complex():
                # torch gives no hook to a frozen parameter, but lets it keep one until it thaws.
                is_trained, param.requires_grad = param.requires_grad, True
                self._handles.append(param.register_post_accumulate_grad_hook(hook))
                param.requires_grad = is_trained
                self._params.add(param)

    def watch_for_ddp(self) -> None:
        """Nothing on a parameter says that DDP holds it, so the first forward pass is watched."""
        if dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
            self._ddp_check = register_module_forward_pre_hook(self._refuse_ddp)

    def remove(self) -> None:
        """Go back to stepping in `step()`."""
        self._stop_watching()
        while self._handles:
            self._handles.pop().remove()
        on_removal, self._on_removal = self._on_removal, None
        if on_removal is not None:
            on_removal()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()

    def _refuse_ddp(self, module: nn.Module, _: object) -> None:
        if not isinstance(module, DistributedDataParallel):
            return
        named, ignored = module.module.named_parameters(), module.parameters_to_ignore
        if any(param in self._params for name, param in named if name not in ignored):
            raise RuntimeError(
                "step_in_backward() cannot be used under DistributedDataParallel: each rank would "
                "step before the gradients are averaged, and the replicas would drift apart"
            )

    def _stop_watching(self) -> None:
        if self._ddp_check is not None:
            self._ddp_check.remove()
            self._ddp_check = None

    def _on_gradient(self, group_index: int, param: Tensor) -> None:
        self._stop_watching()
        with backend(self._backend):
            self._step(param, group_index)
        param.grad = None
