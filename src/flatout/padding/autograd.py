"""The padded product as a differentiable function, and as an operator for compiled code."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from flatout.padding.decide import plan_for
from flatout.padding.gemm import Choice, check_bias, check_operands, is_transposed
from flatout.padding.plan import torch_product
from flatout.runtime.backend import backend, current_backend
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.faults import raise_pending_fault

Gradients = tuple[Tensor | None, ...]


def run(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    beta: float,
    alpha: float,
    choice: Choice | None,
    compiled: bool = False,
) -> Tensor:
    """The product, as decided, with no record for autograd."""
    plan = plan_for(a, b, bias is None, choice, compiled)
    return (plan or torch_product)(a, b, bias, beta, alpha)


class PaddedProduct(torch.autograd.Function):
    """Each of the two products of the backward pass gets a decision of its own."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        _save(ctx, inputs)
        ctx.backend = current_backend()
        return run(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Gradients:
        multiply = PaddedProduct.apply if torch.is_grad_enabled() else run
        if not is_ordinary(gradients[0]):
            multiply = _unpadded
        with backend(ctx.backend):
            return _backward(ctx, gradients[0], multiply)


def _unpadded(a: Tensor, b: Tensor, *_: object) -> Tensor:
    return torch_product(a, b)


def _run_compiled(
    a: Tensor, b: Tensor, bias: Tensor | None, beta: float, alpha: float, choice: str | None
) -> Tensor:
    """Decides when it runs, so it serves any shape."""
    raise_pending_fault()
    return run(a, b, bias, beta, alpha, cast(Choice | None, choice), compiled=True)


def _fake_result(a: Tensor, b: Tensor, bias: Tensor | None, *_: object) -> Tensor:
    check_operands(a, b)
    if bias is not None:
        check_bias(bias, a, b)
    return a.new_empty((*a.shape[:-1], b.shape[-1]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor | None = None) -> None:
    a, b, bias, ctx.beta, ctx.alpha, ctx.choice = inputs
    ctx.save_for_backward(a if b.requires_grad else None, b if a.requires_grad else None)
    ctx.transposed = is_transposed(a), is_transposed(b)
    ctx.bias_shape = None if bias is None else bias.shape


def _backward(ctx: Any, gradient: Tensor, multiply: Callable[..., Tensor]) -> Gradients:
    def product(left: Tensor, right: Tensor, transposed: bool) -> Tensor:
        """In its operand's order, so that it is accumulated without a copy."""
        if transposed:
            return product(right.mT, left.mT, transposed=False).mT
        return _scaled(multiply(left, right, None, 1.0, 1.0, ctx.choice), ctx.alpha)

    a, b = ctx.saved_tensors
    needs_a, needs_b, needs_bias = ctx.needs_input_grad[:3]
    return (
        product(gradient, b.mT, ctx.transposed[0]) if needs_a else None,
        product(a.mT, gradient, ctx.transposed[1]) if needs_b else None,
        _scaled(gradient.sum_to_size(ctx.bias_shape), ctx.beta) if needs_bias else None,
        *(None, None, None),
    )


def _scaled(tensor: Tensor, factor: float) -> Tensor:
    return tensor if factor == 1 else tensor * factor


_TAGS = (torch.Tag.flexible_layout,)

padded_product_op = torch.library.custom_op(
    "flatout::padded_product", _run_compiled, mutates_args=(), tags=_TAGS
)
padded_product_op.register_fake(_fake_result)
padded_product_op.register_autograd(
    lambda ctx, gradient: _backward(ctx, gradient, padded_product_op), setup_context=_save
)

# For graphs that are already differentiated, this spares each call the wrappers of `custom_op`.
_FORWARD = "flatout::padded_product_forward"
torch.library.define(
    _FORWARD, torch.library.infer_schema(_run_compiled, mutates_args=()), tags=_TAGS
)
torch.library.impl(_FORWARD, "default", _run_compiled)
torch.library.register_fake(_FORWARD, _fake_result)
forward_only_op = torch.ops.flatout.padded_product_forward.default
