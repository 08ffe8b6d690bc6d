"""The parts that work in torch's dispatcher: padded products, and ops."""

from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch

from flatout.acceleration.account import Account
from flatout.acceleration.settings import Settings
from flatout.acceleration.verifying import Verifier
from flatout.runtime import private
from flatout.runtime.backend import current_backend, interpreting, why_no_kernels
from flatout.runtime.native import what_triton_lacks

_NO_CUDA = "CUDA was not used"
_FILTERED = {"padding": "small or aligned", "ops": "small or dense, so torch is as fast"}
_DECLINED = {
    "padding": "padding would not pay",
    "ops": "no kernel for that layout or dtype, or torch is as fast",
}


def padded_products(account: Account, verifier: Verifier | None) -> AbstractContextManager[None]:
    def start(stack: ExitStack) -> None:
        from flatout.padding.acceleration import accelerate

        stack.enter_context(_counted("padding", {"padding"}, account))
        stack.enter_context(accelerate())

    return _once_cuda_is_used("padding", start, account, verifier)


def replaced_ops(
    account: Account, verifier: Verifier | None, settings: Settings
) -> AbstractContextManager[None]:
    def start(stack: ExitStack) -> None:
        from flatout.ops.acceleration import FAMILIES, accelerate

        if families := settings.families(FAMILIES):
            stack.enter_context(_counted("ops", families, account))
            stack.enter_context(accelerate(*families))

    return _once_cuda_is_used("ops", start, account, verifier)


@contextmanager
def awaiting_cuda(begin: Callable[[], None]) -> Iterator[None]:
    """Call `begin` once CUDA is in use, unless the block has ended by then."""
    is_wanted = True
    try:
        if interpreting():
            begin()
        elif torch.backends.cuda.is_built():
            private.when_cuda_starts(lambda: begin() if is_wanted else None)
        yield
    finally:
        is_wanted = False


@contextmanager
def _once_cuda_is_used(
    part: str, start: Callable[[ExitStack], None], account: Account, verifier: Verifier | None
) -> Iterator[None]:
    """Until then a program may still choose its cards or fork, and one on the CPU pays nothing."""
    stack = ExitStack()

    def begin() -> None:
        from flatout.runtime import gates

        if reason := _why_not():
            account.notes[part] = reason
            return
        del account.notes[part]
        if current_backend() != "triton" and not gates.has_gates():
            account.notes[part] = "the frequent calls: their filter needs a C++ compiler (g++)"
        start(stack)
        if verifier:
            stack.enter_context(verifier.watching_ops())

    account.notes[part] = _NO_CUDA
    with stack, awaiting_cuda(begin):
        yield


def _why_not() -> str | None:
    backend = current_backend()
    if backend == "reference":
        return "the backend is 'reference'"
    if interpreting():
        return None if backend == "triton" else _NO_CUDA
    return why_no_kernels(torch.cuda.current_device(), None) or what_triton_lacks()


@contextmanager
def _counted(part: str, families: Collection[str], account: Account) -> Iterator[None]:
    from flatout.runtime.gates import Tally, tallies

    earlier: dict[Any, Tally] = tallies()
    try:
        yield
    finally:
        for key, tally in tallies().items():
            family, overload = key
            if family in families:
                name, before = overload.partition(".")[0], earlier.get(key, Tally(0, 0, 0))
                account.replaced[part, name] += tally.replaced - before.replaced
                account.left[part, name, _FILTERED[part]] += tally.filtered - before.filtered
                account.left[part, name, _DECLINED[part]] += tally.declined - before.declined
        account.replaced, account.left = +account.replaced, +account.left
