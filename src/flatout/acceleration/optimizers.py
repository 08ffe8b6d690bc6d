"""The part that steps torch's own optimizers on Flatout's kernels.

torch's `step` runs as ever, with its hooks, closure and checks. It asks a method to list each
group's tensors for the update. That method is replaced, on the one optimizer, by one that takes the
whole step and lists nothing.
"""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from flatout.acceleration.account import Account
from flatout.acceleration.sharing import SharedChange
from flatout.acceleration.verifying import Verifier
from flatout.runtime.backend import current_backend
from flatout.runtime.native import what_triton_lacks
from flatout.runtime.private import GROUP_LISTER, idle_step_hooks, is_under_dynamo

if TYPE_CHECKING:
    from flatout.acceleration.shadow import Shadow

# AdamW is a subclass of Adam.
_KINDS = (
    *("Adam", "SGD", "RMSprop", "Adagrad", "NAdam", "RAdam"),
    *("Adadelta", "Adamax", "ASGD", "Rprop", "Muon"),
)
# Each process builds the CPU's loops, in about a second. For less, that would take long to repay.
_FEWEST_ON_A_CPU = 2**22
# A shadow costs the host some 35 µs a group, which is more than torch's leanest steps spend on a
# few tensors. By whether the optimizer is SGD, and fused: how many a group needs on average.
_FEWEST_TENSORS = {(False, False): 0, (False, True): 16, (True, False): 16, (True, True): 128}
_ELEMENTS_THAT_HIDE_THE_HOST = 2**24
_STEPS_TO_REPAY_A_SHADOW = 100

# By the optimizer's id, since a weak key takes a microsecond to look up. They outlive a block,
# because the next one can use them and a CUDA graph may refer to them.
_takeovers: dict[int, _Takeover | str | None] = {}


def replaced(account: Account, verifier: Verifier | None) -> AbstractContextManager[None]:
    return _replacement.used_by((account, verifier))


@contextmanager
def _replacing() -> Iterator[None]:
    try:
        with register_optimizer_step_pre_hook(_before_step):
            yield
    finally:
        for takeover in list(_takeovers.values()):
            if isinstance(takeover, _Takeover):
                takeover.withdraw()


def _before_step(optimizer: Optimizer, *_: Any) -> None:
    if is_under_dynamo():
        return
    if (key := id(optimizer)) not in _takeovers:
        _takeovers[key] = _takeover_for(optimizer)
        weakref.finalize(optimizer, _takeovers.pop, key).atexit = False
    takeover = _takeovers[key]
    refusal = takeover.offer(optimizer) if isinstance(takeover, _Takeover) else takeover
    if refusal and (users := _replacement.users):
        users[-1][0].left["optimizer", type(optimizer).__name__, refusal] += 1


idle_step_hooks.append(_before_step)


def _takeover_for(optimizer: Optimizer) -> _Takeover | str | None:
    """Or why there can be none. Of Flatout's own optimizers there is nothing to say."""
    own = type(optimizer)
    if any(base.__module__.startswith("flatout.") for base in own.__mro__):
        return None
    kind = next((name for name in _KINDS if issubclass(own, getattr(torch.optim, name))), None)
    if kind is None:
        return "this class is not covered"
    theirs = getattr(torch.optim, kind)
    if not hasattr(theirs, GROUP_LISTER):
        return "this version of torch steps in another way"
    methods = (GROUP_LISTER, "__getstate__")
    if GROUP_LISTER in vars(optimizer) or any(
        inspect.unwrap(getattr(own, name)) is not inspect.unwrap(getattr(theirs, name))
        for name in methods
    ):
        return "it changes how torch's class keeps its state"
    # A subclass's step that calls torch's is covered.
    step = inspect.unwrap(own.step)
    if step is not inspect.unwrap(theirs.step) and "step" not in step.__code__.co_names:
        return "it has its own step"
    return _Takeover(optimizer, kind)


class _Takeover:
    """Stands in for one optimizer's listing method."""

    def __init__(self, optimizer: Optimizer, kind: str) -> None:
        self._optimizer: Any = weakref.ref(optimizer)
        self._kind, self._name = kind, type(optimizer).__name__
        self._step_code = inspect.unwrap(getattr(torch.optim, kind).step).__code__
        self._nothing_special = (False, False) if kind == "Adagrad" else False
        self._shadow: Shadow | None = None
        self._captured: set[Shadow] = set()
        self._refusal = ""
        self._has_stepped = False
        self._steps = self._replaced_steps = self._attempts = self._rests_until = 0

    def offer(self, optimizer: Optimizer) -> str | None:
        """Stand in for the coming step, or say why not. A tiny model pays even for a refusal."""
        self._steps += 1
        if self._steps >= self._rests_until:
            if self._shadow is not None or self._may_try_again():
                vars(optimizer)[GROUP_LISTER] = self
                return None
            self._rests_until = 2 ** self._steps.bit_length()
            self.withdraw()
        return self._refusal

    def withdraw(self) -> None:
        optimizer = self._optimizer()
        if optimizer is not None and vars(optimizer).get(GROUP_LISTER) is self:
            delattr(optimizer, GROUP_LISTER)

    def __call__(self, group: dict[str, Any], *lists: Any) -> Any:
        optimizer = self._optimizer()
        users = () if is_under_dynamo() else _replacement.users
        # Any other caller, such as Dynamo or a subclass's own step, wants the lists.
        if users and sys._getframe(1).f_code is self._step_code:  # noqa: SLF001
            if group is optimizer.param_groups[0]:
                self._has_stepped = self._step(optimizer, *users[-1])
            if self._has_stepped:
                return self._nothing_special
        return getattr(type(optimizer), GROUP_LISTER)(optimizer, group, *lists)

    def _step(self, optimizer: Optimizer, account: Account, verifier: Verifier | None) -> bool:
        is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        if self._shadow is None or not self._shadow.fits(optimizer):
            self._shadow = None
            if is_capturing:
                self._refusal = "a CUDA graph needs two steps before it is captured"
            elif self._may_try_again():
                self._attempts += 1
                self._make_shadow(optimizer)
        refusal: str | None = self._refusal
        if (shadow := self._shadow) is not None:
            if is_capturing:
                self._captured.add(shadow)
            if verifier and not is_capturing:
                refusal = verifier.step(shadow, optimizer, self._kind)
            else:
                refusal = shadow.step(optimizer)
        if refusal:
            account.left["optimizer", self._name, refusal] += 1
            return False
        self._replaced_steps += 1
        account.replaced["optimizer", self._name] += 1
        return True

    def _may_try_again(self) -> bool:
        """A shadow costs many steps to make, so a program that keeps spoiling them gets few."""
        earned = self._replaced_steps // _STEPS_TO_REPAY_A_SHADOW
        return self._attempts < 3 + self._steps.bit_length() + earned

    def _make_shadow(self, optimizer: Optimizer) -> None:
        if refusal := _why_torch_is_better(optimizer, self._kind):
            self._refusal = refusal
            return
        from flatout.acceleration.shadow import NotCoveredError, Shadow

        try:
            self._shadow = Shadow(optimizer, self._kind)
            self._refusal = "its tensors keep being moved or replaced"
        except NotCoveredError as error:
            self._refusal = str(error)


def _why_torch_is_better(optimizer: Optimizer, kind: str) -> str | None:
    if current_backend() == "triton":
        return None
    groups = optimizer.param_groups
    params = [param for group in groups for param in group["params"] if param.grad is not None]
    if not params:
        return "there are no gradients"
    if kind == "SGD" and not any(group["momentum"] or group["weight_decay"] for group in groups):
        return "torch's step is a single pass already"
    elements = sum(param.numel() for param in params)
    is_fused = all(group.get("fused") for group in groups)
    if params[0].is_cpu:
        if elements < _FEWEST_ON_A_CPU:
            return "too small to gain on a CPU"
        if kind == "Muon" or is_fused:
            return "torch is as fast on a CPU"
    elif (
        len(params) < len(groups) * _FEWEST_TENSORS[kind == "SGD", is_fused]
        and elements < len(groups) * _ELEMENTS_THAT_HIDE_THE_HOST
    ):
        return "torch is as fast on groups of a few small tensors"
    return what_triton_lacks() if params[0].is_cuda else None


_replacement: SharedChange[tuple[Account, Verifier | None]] = SharedChange(_replacing)
