"""Whole-tensor stages, which sit between two fused passes of a rule."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from flatout.optim.executor.formats import Part, found_format, read, write
from flatout.optim.executor.watch import watch_tensor
from flatout.runtime import private
from flatout.runtime.precision import working_dtype

T = TypeVar("T")

_STACK_ELEMENTS = 2**26


class Outer(NamedTuple):
    """A stage's result as `left * right`, of shapes `[..., m, 1]` and `[..., 1, n]`.

    Kernels multiply the two as they go, so the product takes no memory.
    """

    left: Tensor
    right: Tensor


class Stage:
    """Work that needs whole tensors, such as a matrix product. A rule calls it by `step._whole`.

    Attributes:
        stateful: It has state or a schedule on the host, so it cannot be undone after an overflow.
        together: It takes all of a group's tensors of one dtype and device, as one flat vector.
        is_pure: It does no harm on unfilled buffers, so its kernels can be compiled by a rehearsal.
    """

    stateful = False
    is_pure = False
    together = False

    def capacity(self, param: Tensor, group: dict[str, Any]) -> int:
        """The most tensors like `param` that one stack may hold, which bounds scratch memory."""
        return _STACK_ELEMENTS // param.numel()

    def allocate(self, stack: Stack, index: int, dtype: torch.dtype) -> Tensor:
        """The contiguous buffer into which the pass before writes input `index`."""
        return torch.empty(stack.shape, dtype=dtype, device=stack.device)

    def check(self, state: dict[str, Any], param: Tensor, group: dict[str, Any]) -> None:
        """Raise `ValueError` if a checkpoint's entry does not fit `param`."""

    def __call__(self, stack: Stack, *inputs: Any, **unused: Any) -> Any:
        """Map `[n, ...]` buffers, which may be overwritten, and `[n]` scalars to such buffers.

        A result may also be an `Outer`.
        """
        raise NotImplementedError


class Stack:
    """The parameters that go through a stage at once.

    It lives until the set of parameters with gradients, an option or the state changes.

    Attributes:
        count: The number of this step, from 1. Only stacks of stateful stages keep it.
        seeds: For each parameter, an integer that follows from the `seed` option.
        grads: This step's raw gradients.
        grad_addresses: Where they lie, as int64 on the device, if the passes run as kernels.
        extras: What the optimizer passes to its stages for this step, if anything.
        workspace: The scratch memory that the stages last used, which this keeps alive.
        graphs: The CUDA graphs that replay the stages' launches in that memory.
    """

    def __init__(
        self,
        params: list[Tensor],
        states: list[dict[str, Any]],
        group: dict[str, Any],
        seeds: list[int],
        *,
        together: bool,
    ) -> None:
        self.params = params
        self.states = states
        self.group = group
        self.seeds = seeds
        self.device = params[0].device
        self.dtype = working_dtype(params[0].dtype)
        self.shape = (
            (sum(param.numel() for param in params),)
            if together
            else (len(params), *params[0].shape)
        )
        self.count = 0
        self.grads: Sequence[Tensor] = ()
        self.grad_addresses: Tensor | None = None
        self.extras: Any = None
        self.workspace: object = None
        self.graphs: dict[Hashable, Any] = {}
        self._stacked: dict[str, Tensor] = {}
        self._derived: dict[Callable[[Stack], Any], Any] = {}

    def derived(self, build: Callable[[Stack], T]) -> T:
        """`build(self)`, worked out once. It must not hold the stack, or freeing waits for `gc`."""
        if build not in self._derived:
            self._derived[build] = build(self)
        return self._derived[build]

    def state(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype,
        init: Callable[[Tensor], object] | None = None,
    ) -> Tensor:
        """A lasting `[n, *shape]` tensor, whose rows are the parameters' state `name`.

        New rows are zeros, which `init` may then overwrite.
        """
        if name not in self._stacked:
            rows = [state.get(name) for state in self.states]
            stacked = _as_one(rows, tuple(shape), dtype, self.device)
            if stacked is None:
                stacked = torch.zeros((len(rows), *shape), dtype=dtype, device=self.device)
                if init is not None and any(row is None for row in rows):
                    init(stacked)
                for state, old, new in zip(self.states, rows, stacked, strict=True):
                    # The plan holds no address of this, so the dict need not tell it.
                    dict.__setitem__(state, name, new if old is None else new.copy_(old))
            for state in self.states:
                watch_tensor(state[name])
            self._stacked[name] = stacked
        return self._stacked[name]

    def read(self, name: str) -> Tensor:
        """A decoded, stacked copy of elementwise state."""
        rows = [state[name] for state in self.states]
        if len(self._parts(name)) > 1:
            rows = [read(p, state, name) for p, state in zip(self.params, self.states, strict=True)]
        pieces = [row.view(-1).to(self.device) for row in rows]
        return torch.cat(pieces).to(self.dtype).view(self.shape)

    def write(self, name: str, values: Tensor) -> None:
        """Replace elementwise state, rounding to nearest."""
        pieces = values.reshape(-1).split([param.numel() for param in self.params])
        if len(self._parts(name)) == 1 and self.states[0][name].device == self.device:
            private.foreach_copy_([state[name].view(-1) for state in self.states], pieces)
            return
        for param, state, piece in zip(self.params, self.states, pieces, strict=True):
            write(param, state, name, piece.view(param.shape))

    def _parts(self, name: str) -> tuple[Part, ...]:
        return found_format(self.states[0], name).parts


def _as_one(
    rows: Sequence[Tensor | None], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor | None:
    """The stack of which `rows` are already the rows, if there is one."""
    first = rows[0]
    for position, row in enumerate(rows):
        if first is None or row is None or not row.is_contiguous():
            return None
        if (row.shape, row.dtype, row.device) != (shape, dtype, device):
            return None
        same_memory = row.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
        if not same_memory or row.data_ptr() != first.data_ptr() + position * first.nbytes:
            return None
    assert first is not None
    return first.as_strided((len(rows) * first.numel(),), (1,)).view(len(rows), *shape)
