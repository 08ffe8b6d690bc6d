"""State dicts and tensors that tell the optimizer when their memory changes places.

Looking at every state tensor on every step would cost more than the step.
"""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor

from flatout.runtime.private import without_torch_function


def _counted(method: Callable[..., Any]) -> Any:
    def edit(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        StateTensor.edits += 1
        return method(self, *arguments, **keywords)

    return edit


class StateTensor(Tensor):
    """A plain tensor, but that it counts being given other memory or strides, as by `.data =`."""

    edits: ClassVar[int] = 0  # Of all of them. A plan holds for as long as this stands still.

    __torch_function__ = without_torch_function
    __setattr__ = _counted(Tensor.__setattr__)
    set_ = _counted(Tensor.set_)
    resize_ = _counted(Tensor.resize_)
    as_strided_ = _counted(Tensor.as_strided_)
    t_ = _counted(Tensor.t_)
    transpose_ = _counted(Tensor.transpose_)
    share_memory_ = _counted(Tensor.share_memory_)

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.detach())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self.detach(), memo)


def watch_tensor(tensor: Tensor) -> bool:
    """Make `tensor` a `StateTensor` in place. Returns False if it has another class to keep."""
    if type(tensor) is Tensor:
        tensor.__class__ = StateTensor
    return type(tensor) is StateTensor


class _Watched(dict[Any, Any]):
    """A dict that reports when something whose address a plan may hold is replaced or removed."""

    on_change: Callable[[], None]

    def __setitem__(self, key: Any, value: Any) -> None:
        old = self.get(key)
        if old is not value and isinstance(old, Tensor | dict):
            self.on_change()
        super().__setitem__(key, value)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key)
        self.on_change()

    def __ior__(self, other: Any) -> _Watched:  # type: ignore[misc]
        self.update(other)
        return self

    def update(self, *others: Any, **entries: Any) -> None:
        for key, value in dict(*others, **entries).items():
            self[key] = value

    def pop(self, key: Any, *default: Any) -> Any:
        if key in self:
            self.on_change()
        return super().pop(key, *default)

    def popitem(self) -> tuple[Any, Any]:
        self.on_change()
        return super().popitem()

    def clear(self) -> None:
        self.on_change()
        super().clear()

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class States(_Watched, defaultdict[Tensor, Any]):
    """`optimizer.state`: a dict for each parameter."""

    def __init__(self, entries: dict[Any, Any], on_change: Callable[[], None]) -> None:
        defaultdict.__init__(self, dict, entries)
        self.on_change = on_change

    def watched(self, param: Tensor) -> dict[str, Any]:
        entry = self[param]
        if not isinstance(entry, _Watched):
            entry = _Watched(entry)
            dict.__setitem__(self, param, entry)
        entry.on_change = self.on_change
        return entry

    def copy(self) -> defaultdict[Tensor, Any]:  # type: ignore[override]
        return defaultdict(dict, self)

    __copy__ = copy  # type: ignore[assignment]
