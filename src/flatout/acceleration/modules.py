"""Seeing a program's outermost module calls, and redirecting some, at no cost to the others.

A global hook would slow every call of every module. Instead `nn.Module` itself gets the attribute
that `Module.compile` sets. Whichever module is called first hides it from its descendants.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from flatout.acceleration.sharing import SharedChange
from flatout.runtime.private import MODULE_CALL, call_with_hooks

Call = Callable[..., Any]  # Takes a module, and then its arguments.

_marked = WeakIdKeyDictionary()


def watching_roots(watcher: Callable[[nn.Module], None]) -> AbstractContextManager[None]:
    """Have `watcher` told before each call of a module that is not known to be inside another."""
    return _watchers.used_by(watcher)


def redirect(module: nn.Module, call: Call | None) -> None:
    """While roots are watched, have `call` run in the module's place. `None` ends that."""
    route = vars(module).get(MODULE_CALL)
    if isinstance(route, _Route) and route.is_root:
        route.call = call
    elif not is_compiled_by_program(module):
        _mark(module, call and _Route(module, call, is_root=False))


def is_compiled_by_program(module: nn.Module) -> bool:
    return not isinstance(vars(module).get(MODULE_CALL), _Route | None)


class _Route:
    def __init__(self, module: nn.Module, call: Call | None, *, is_root: bool) -> None:
        self._module: Any = weakref.ref(module)  # Or deleting a model would not free it.
        self.call, self.is_root = call, is_root

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        if _is_being_traced():
            return call_with_hooks(module, *args, **kwargs)
        if self.is_root:
            for watcher in _watchers.users:
                watcher(module)
        return (self.call or call_with_hooks)(module, *args, **kwargs)


def _first_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if _is_being_traced():
        return call_with_hooks(module, *args, **kwargs)
    for each in module.modules():
        if not is_compiled_by_program(each):
            _mark(each, None)
    _mark(module, route := _Route(module, None, is_root=True))
    return route(*args, **kwargs)


def _is_being_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _mark(module: nn.Module, route: Any) -> None:
    vars(module)[MODULE_CALL] = route
    _marked[module] = None


@contextmanager
def _intercepting() -> Iterator[None]:
    setattr(nn.Module, MODULE_CALL, _first_call)
    try:
        yield
    finally:
        setattr(nn.Module, MODULE_CALL, None)
        for module in list(_marked):
            if not is_compiled_by_program(module):
                vars(module).pop(MODULE_CALL, None)
        _marked.clear()


_watchers: SharedChange[Callable[[nn.Module], None]] = SharedChange(_intercepting)
