"""Copies that transpose or convert, by the elementwise kernel."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import (
    KERNEL_DTYPES,
    KernelMode,
    attempted,
    fall_back,
    has_at_least,
    needs_grad,
    share_memory,
)
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.dispatch import PLAIN_TYPES, is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.gates import Replacements

if TYPE_CHECKING:
    from flatout.ops.elementwise.plan import MapPlan

FEWEST_ELEMENTS = 2**21
_FEWEST_IN_A_TILE = 256
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)
_WORDS = {2: torch.int16, 4: torch.int32}


def contiguous(
    input: Tensor, memory_format: torch.memory_format = torch.contiguous_format
) -> Tensor:
    """`input.contiguous(memory_format=memory_format)`: itself, or a copy of it, bit for bit.

    Args:
        input: A tensor of any shape and layout.
        memory_format: `torch.contiguous_format`, `torch.channels_last` or `channels_last_3d`.
    """
    raise_pending_fault()
    if type(input) not in PLAIN_TYPES or is_compiling() or not has_at_least(FEWEST_ELEMENTS, input):
        return Tensor.contiguous(input, memory_format=memory_format)
    if input.is_contiguous(memory_format=memory_format):
        return input
    if is_ordinary(input) and memory_format in _FORMATS:
        if needs_grad(input):
            with KernelMode({"clone": _clone_as}):
                return input.contiguous(memory_format=memory_format)
        if (copy := attempted(_clone, input, _FORMATS.index(memory_format))) is not None:
            return copy
    return fall_back(Tensor.contiguous, input, memory_format=memory_format)


def _clone(source: Tensor, format_number: int) -> Tensor | None:
    return _clone_as(source, memory_format=_FORMATS[format_number])


def _clone_as(source: Tensor, *, memory_format: torch.memory_format) -> Tensor | None:
    return _copy(torch.empty_like(source, memory_format=memory_format), source)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor | None:
    if not (
        has_at_least(FEWEST_ELEMENTS, target)
        and is_ordinary(source)
        and source.device == target.device
    ):
        return None
    dtypes = {source.dtype, target.dtype}
    if not (dtypes <= {*KERNEL_FLOATS} or (len(dtypes) == 1 and dtypes <= KERNEL_DTYPES)):
        return None
    if not use_kernel(target, "elementwise") or share_memory(source, target):
        return None
    written = target
    if len(dtypes) == 1 and target.is_floating_point():  # As floats, NaNs would lose their bits.
        source, written = (each.detach().view(_WORDS[each.itemsize]) for each in (source, target))
    plan = _plan(describe(written), describe(source), current_backend() == "auto")
    if plan is None:
        return None
    plan.run(source, None, None, None, written)
    return target


@cached
def _plan(written: Description, read: Description, may_fall_back: bool) -> "MapPlan | None":
    from flatout.ops.elementwise.plan import MapPlan

    target, source = Layout(*written), Layout(*read)
    pairs = zip(source.shape[::-1], target.shape[::-1], strict=False)
    fits = len(source.shape) <= len(target.shape) and all(own in (1, size) for own, size in pairs)
    repeats = any(
        size > 1 and not stride for size, stride in zip(target.shape, target.strides, strict=True)
    )
    if not (fits and target.numel) or repeats:
        return None
    plan = MapPlan("copy", [source], target.dtype, target)
    # On one dense run eager is at the limit, unless it widens.
    is_one_run = len(plan.dims) == 1 and set(plan.dims[0].strides) == {1}
    suits_eager = is_one_run and source.dtype.itemsize >= target.dtype.itemsize
    suits_eager |= plan.elements_per_program < _FEWEST_IN_A_TILE
    return None if may_fall_back and suits_eager else plan


REPLACEMENTS: Replacements = {"copy_": _copy}  # `contiguous`, `clone` and `to` all end in it.
