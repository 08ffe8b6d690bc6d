"""The part that puts the fused `clip_grad_norm_` in the place of torch's."""

import functools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import Tensor

from flatout.acceleration.account import Account
from flatout.acceleration.sharing import SharedChange
from flatout.acceleration.verifying import Verifier
from flatout.runtime import private
from flatout.runtime.backend import current_backend, interpreting
from flatout.runtime.native import what_triton_lacks

_NAME = "clip_grad_norm_"


def replaced(account: Account, verifier: Verifier | None) -> AbstractContextManager[None]:
    return _replacement.used_by((account, verifier))


@contextmanager
def _replacing() -> Iterator[None]:
    cell = private.clipping_cell()
    theirs = cell.cell_contents

    def clip_grad_norm_(
        parameters: Any,
        max_norm: float,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Tensor:
        if not private.is_under_dynamo() and (users := _replacement.users):
            params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
            settings = (float(max_norm), float(norm_type), error_if_nonfinite)
            if params:  # Otherwise torch has a warning to give.
                if (norm := _attempt(params, settings, *users[-1])) is not None:
                    return norm
                parameters = params
        return theirs(parameters, max_norm, norm_type, error_if_nonfinite, foreach)

    cell.cell_contents = clip_grad_norm_
    try:
        yield
    finally:
        cell.cell_contents = theirs


def _attempt(
    params: list[Tensor],
    settings: tuple[float, float, bool],
    account: Account,
    verifier: Verifier | None,
) -> Tensor | None:
    outcome: Tensor | str = "the gradients are not on a GPU"
    if params[0].is_cuda or current_backend() == "triton":
        grads = [grad for param in params if (grad := param.grad) is not None]
        if verifier:
            outcome = verifier.clip(_with_kernels(), grads, *settings)
        else:
            outcome = _with_kernels()(grads, *settings)
    if isinstance(outcome, str):
        account.left["clipping", _NAME, outcome] += 1
        return None
    account.replaced["clipping", _NAME] += 1
    return outcome


@functools.cache
def _with_kernels() -> Any:
    from flatout.optim.clipping import clip_with_kernels

    lack = None if interpreting() else what_triton_lacks()
    return (lambda *_: lack) if lack else clip_with_kernels


_replacement: SharedChange[tuple[Account, Verifier | None]] = SharedChange(_replacing)
