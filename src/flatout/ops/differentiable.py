"""The way to autograd for ops that have kernels for both passes, and gain only when large."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from flatout.ops.layout import Description, Layout, dense, describe
from flatout.ops.routing import needs_grad
from flatout.runtime import tapes
from flatout.runtime.backend import backend, current_backend, use_kernel
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.dispatch import PLAIN_TYPES, is_ordinary, recording
from flatout.runtime.precision import without_autocast
from flatout.runtime.private import (
    apply_without_functorch,
    break_graph,
    hidden_from_dynamo,
    is_autocasting,
)

Tensors = Sequence[Any]  # None stands for an absent one.

FEWEST_ELEMENTS = 2**20
# Eager's best kernels get through this many elements in the time that a call costs the host.
_ELEMENTS_IN_A_CALL, _ELEMENTS_IN_BOTH_PASSES = 2**24, 2**27
_ELEMENTS_IN_A_TAPE = 2**21


class TwoPasses:
    """An op's launches for given layouts. Calling it joins autograd, if that is needed."""

    def forward(self, *inputs: Any) -> tuple[Tensor, Tensors]:
        """The result, and what `backward` needs."""
        raise NotImplementedError

    def backward(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        """The gradient of each input, as far as it is wanted."""
        raise NotImplementedError

    def in_torch(self, *saved: Any) -> Tensor:
        """The result by torch's ops, if what is saved starts with the inputs."""
        raise NotImplementedError

    def backward_in_torch(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        """For second derivatives, and for gradients that a transform has wrapped."""
        again = torch.is_grad_enabled()
        with torch.enable_grad(), backend("reference"), without_autocast(grad.device):
            # A view for each, or a tensor that is given twice would get its whole gradient twice.
            inputs = [x.view_as(x) if each else x for x, each in zip(saved, wanted, strict=False)]
            result = self.in_torch(*inputs, *saved[len(wanted) :])
            chosen = [x for x, is_wanted in zip(inputs, wanted, strict=True) if is_wanted]
            grads = iter(torch.autograd.grad(result, chosen, grad, create_graph=again))
        return [next(grads) if is_wanted else None for is_wanted in wanted]

    @hidden_from_dynamo
    def gradients(self, grad: Tensor, saved: Tensors, wanted: Sequence[bool]) -> Tensors:
        tensors = (grad, *(each for each in saved if each is not None))
        is_plain = not torch.is_grad_enabled() and all(map(is_ordinary, tensors))
        return (self.backward if is_plain else self.backward_in_torch)(grad, saved, wanted)

    def __call__(self, *inputs: Any) -> Tensor:
        if needs_grad(*inputs):
            return _apply(self, *inputs)
        return self.forward(*inputs)[0]


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, passes: TwoPasses, *inputs: Any) -> Tensor:
        ctx.passes = passes
        result, saved = passes.forward(*inputs)
        ctx.save_for_backward(*saved)
        if (recorder := recording()) is not None:
            recorder.note_passes(inputs, result, saved, passes.gradients)
        return result

    @staticmethod
    @hidden_from_dynamo
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        if is_compiling():
            break_graph("compiled autograd cannot trace the launch of a Flatout kernel")
        return None, *ctx.passes.gradients(grad, ctx.saved_tensors, ctx.needs_input_grad[1:])


_apply = apply_without_functorch(_Function)


def suits_kernels(input: Any, *others: Any, growth: float = 1) -> bool:
    """Whether a call on floats is not small, and has only tensors that kernels may touch.

    `growth` is how many times larger than `input` its result is. `torch.compile` gets torch's op,
    which it can fuse.
    """
    if type(input) not in PLAIN_TYPES or is_compiling():
        return False
    if input.numel() * growth < FEWEST_ELEMENTS and current_backend() != "triton":
        return False
    return (
        is_ordinary(input)
        and use_kernel(input)
        and input.dtype in KERNEL_FLOATS
        and input.numel() > 0
        and all(x is None or (is_ordinary(x) and x.device == input.device) for x in others)
    )


def beats_eager(slowness: float, input: Tensor, *parameters: Tensor | None) -> bool:
    """Whether eager would keep the card for longer than this call keeps the host.

    `slowness` is eager's time for an element of `input`, over that of its best kernels. 0 stands
    for a layout in which it is as fast as the kernels, at any size.
    """
    fewest = _ELEMENTS_IN_BOTH_PASSES if needs_grad(input, *parameters) else _ELEMENTS_IN_A_CALL
    fewest = _ELEMENTS_IN_A_TAPE if tapes.are_expected() else fewest
    return input.numel() * slowness >= fewest or current_backend() == "triton"


def described(tensor: Tensor | None) -> Description | None:
    return None if tensor is None else describe(tensor)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """For the key of a plan that `result_like_torch` has shaped."""
    is_on = is_autocasting() and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def result_like_torch(
    shape: Sequence[int], function: Callable[..., Tensor], *inputs: Description | None
) -> Layout | None:
    """A result of `shape`, with the dtype and the order in memory that torch would give it.

    Those depend on torch's version, the device and autocast, so `function` is tried on stand-ins
    with at most two elements a side. None means that it refuses these dtypes.
    """
    with torch.no_grad(), backend("reference"):
        try:
            result = function(*(each and _stand_in(Layout(*each)) for each in inputs))
        except (RuntimeError, ValueError):
            return None
    if result.dtype not in KERNEL_FLOATS:
        return None
    order = None if result.is_contiguous() else _order(result.stride())
    return dense(shape, result.dtype, result.device, order)


def _stand_in(layout: Layout) -> Tensor:
    shape = [min(size, 2) for size in layout.shape]
    small = dense(shape, layout.dtype, layout.device, _order(layout.strides))
    return small.allocator()().zero_()


def _order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda dim: -strides[dim])
