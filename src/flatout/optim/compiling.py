"""A step inside `torch.compile`: one opaque operator, which finds its optimizer by a number."""

from __future__ import annotations

import ast
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from flatout.optim.executor.batch import GradOf
from flatout.runtime.private import constant_when_traced, is_changed_in_trace

_handles: weakref.WeakValueDictionary[int, Handle] = weakref.WeakValueDictionary()
_numbers = itertools.count()
_TYPES: dict[str, Any] = {"Tensor": Tensor.detach, "bool": bool, "int": int, "float": float}
_DTYPES = {str(x): x for x in vars(torch).values() if isinstance(x, torch.dtype)}


class Handle:
    """All that the compiler sees. Shown every setting, it would compile again for a new lr."""

    def __init__(self, optimizer: Optimizer, take_step: Callable[[GradOf], None]) -> None:
        self.number = next(_numbers)
        self.param_lists: list[list[Tensor]] = []
        # Weak, so that deleting an optimizer frees its memory at once.
        self.optimizer: Any = weakref.ref(optimizer)
        self.take_step: Any = weakref.WeakMethod(take_step)
        _handles[self.number] = self

    def step(self, optimizer: Optimizer) -> None:
        params = [param for params in self.param_lists for param in params]
        values: list[Tensor] = []
        layout = []
        for index, name in _settings_in_the_graph(self.number):
            # Asked for the attribute, Dynamo would guard on every setting and all the state.
            setting = optimizer.__dict__["param_groups"][index][name]
            shape = "tuple" if isinstance(setting, tuple | list) else "one"
            kinds = [_pack(name, item, values) for item in _items(setting)]
            layout.append(f"{index} {name} {shape} {' '.join(kinds)}")
        with torch.no_grad():
            grads = [param.grad for param in params]
            _optimizer_step(params, grads, values, ",".join(layout), self.number)


@constant_when_traced
def _settings_in_the_graph(handle: int) -> tuple[tuple[int, str], ...]:
    """Those that the traced code may have changed, which `param_groups` shows only afterwards."""
    optimizer = _handles[handle].optimizer()
    names = optimizer.defaults.keys() - {"capturable"}  # It does nothing, and Dynamo replaces it.
    return tuple(
        (index, name)
        for index, group in enumerate(optimizer.param_groups)
        for name in sorted(names & group.keys())
        if any(isinstance(item, Tensor) for item in _items(group[name]))
        or is_changed_in_trace(group)
    )


def _items(setting: Any) -> Sequence[Any]:
    return setting if isinstance(setting, tuple | list) else [setting]


def _pack(name: str, item: object, values: list[Tensor]) -> str:
    """A word for `item`. A number goes to `values`, so as not to be compiled in."""
    if isinstance(item, Tensor):
        values.append(item)
        return "Tensor"
    if isinstance(item, int | float) and name != "seed":  # A seed may not fit a float.
        values.append(torch.ones((), dtype=torch.float64, device="cpu") * item)
        return "bool" if isinstance(item, bool) else "int" if isinstance(item, int) else "float"
    if isinstance(item, str) and " " not in item and "," not in item:
        return f"'{item}'"
    if item is None or isinstance(item, int | torch.dtype):
        return f"{item}"
    return f"@{id(item)}"  # Such as a rule, which no operator can be given.


def _unpack(word: str, values: Iterator[Tensor], name: str, setting: object) -> Any:
    if word.startswith("@"):
        for item in _items(setting):
            if word == f"@{id(item)}":
                return item
        raise RuntimeError(
            f"{name} was set to an object inside torch.compile; it must be set outside, "
            "unless it is a number, a tensor or a name"
        )
    if word in _TYPES:
        return _TYPES[word](next(values))
    return _DTYPES[word] if word in _DTYPES else ast.literal_eval(word)


@contextmanager
def _unpacked(groups: list[dict[str, Any]], values: list[Tensor], layout: str) -> Iterator[None]:
    """The groups as the traced code had them at the step."""
    given, before = iter(values), []
    try:
        for index, name, shape, *kinds in (line.split() for line in layout.split(",") if line):
            group = groups[int(index)]
            items = tuple(_unpack(kind, given, name, group[name]) for kind in kinds)
            before.append((group, name, group[name]))
            group[name] = items if shape == "tuple" else items[0]
        yield
    finally:
        for group, name, setting in before:
            group[name] = setting


@torch.library.custom_op("flatout::optimizer_step", mutates_args=["params"])
def _optimizer_step(
    params: list[Tensor],
    grads: Sequence[Tensor | None],
    values: list[Tensor],
    layout: str,
    handle: int,
) -> None:
    """State and other settings are read when this runs, so changing them compiles nothing."""
    optimizer = _handles[handle].optimizer()
    own = [param for group in optimizer.param_groups for param in group["params"]]
    if list(map(id, own)) != list(map(id, itertools.chain(*_handles[handle].param_lists))):
        raise RuntimeError(
            "a group's 'params' list was replaced; under torch.compile, edit it in place"
        )
    grad_by_id = {id(param): grad for param, grad in zip(own, grads, strict=True)}
    # The compiler may hand over copies, and go on reading the originals until it copies back.
    lent = [
        (param.data, given, param.detach().clone())
        for param, given in zip(own, params, strict=True)
        if param.data_ptr() != given.data_ptr()
    ]
    for param, given, _ in lent:
        param.copy_(given)
    with _unpacked(optimizer.param_groups, values, layout):
        _handles[handle].take_step()(lambda param: grad_by_id[id(param)])
    for param, given, original in lent:
        given.copy_(param)
        param.copy_(original)
