"""torch's matrix products, padded where that is faster.

Each function first offers its call to torch, if `look_up` allows. Should torch refuse the
arguments, the long way round finds and names the bad one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling

from flatout.padding.autograd import PaddedProduct, padded_product_op
from flatout.padding.decide import UNRECOGNISABLE, Record, leave_to_torch, look_up, plan_for
from flatout.padding.gemm import CHOICES, Choice, check_bias, check_operands
from flatout.padding.plan import torch_product
from flatout.runtime.checks import KERNEL_FLOATS, check_choice, check_tensor
from flatout.runtime.device import is_capturing
from flatout.runtime.dispatch import is_dense, is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.private import is_autocasting

# Even where the forward product is best left alone, from this size on the backward ones get their
# own decisions. Below it, a Python autograd function costs more than they could gain.
_LEAST_MULTIPLIES_TO_PAD_BACKWARD = 2e10
_REFUSALS = (RuntimeError, TypeError)


def mm(a: Tensor, b: Tensor, *, choice: Choice | None = None) -> Tensor:
    """`torch.mm`, padded with zeros to aligned sizes where that is faster.

    Only float16, bfloat16 and float32 are padded. Values differ from torch's as one cuBLAS kernel's
    rounding differs from another's. Gradients of any order, autocast, CUDA graphs and
    `torch.compile(fullgraph=True)` work.

    Args:
        a: [m, k], with any strides.
        b: [k, n], with any strides, and the dtype and device of `a`.
        choice: Pad in this way, and not as the model decides.

            - `"none"`: nothing.
            - `"all"`: m, k and n, as Inductor does. A copied operand becomes row-major.
            - `"layout"`: only the dimensions along which a matrix is contiguous, in copies that
              keep the order. The result is computed by rows or by columns, whichever copies less.
            - `"staggered"`: the operands only, and the result is written in place. It needs an
              unaligned n of at least 256, an m of at least 64, no bias and no batch, and otherwise
              means `"layout"`.

    Returns:
        `a @ b`: [m, n], contiguous, in the dtype that torch would give.
    """
    raise_pending_fault()
    record = look_up("mm", a, b) if choice is None else UNRECOGNISABLE
    if record is None:
        try:
            return torch.mm(a, b)
        except _REFUSALS:
            pass
    return _product(a, b, None, 1.0, 1.0, choice, 2, record)


def addmm(
    bias: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1.0,
    alpha: float = 1.0,
    choice: Choice | None = None,
) -> Tensor:
    """`torch.addmm`, padded where that is faster, as `mm` is.

    Args:
        bias: Broadcasts to [m, n], and has the dtype and device of `a`.
        a: [m, k].
        b: [k, n].
        beta: Scales `bias`. With 0, its NaNs and infinities are ignored.
        alpha: Scales the product.
        choice: As for `mm`.

    Returns:
        `beta * bias + alpha * (a @ b)`: [m, n], contiguous.
    """
    raise_pending_fault()
    record = look_up("addmm", a, b) if choice is None else UNRECOGNISABLE
    if record is None:
        try:
            return torch.addmm(bias, a, b, beta=beta, alpha=alpha)
        except _REFUSALS:
            pass
    if bias is None:
        raise TypeError("bias is None; it must be a tensor")
    return _product(a, b, bias, beta, alpha, choice, 2, record)


def bmm(a: Tensor, b: Tensor, *, choice: Choice | None = None) -> Tensor:
    """`torch.bmm`, padded where that is faster, as `mm` is.

    Args:
        a: [batch, m, k].
        b: [batch, k, n], with the dtype and device of `a`.
        choice: As for `mm`.

    Returns:
        `a[i] @ b[i]` for each i: [batch, m, n], contiguous.
    """
    raise_pending_fault()
    record = look_up("bmm", a, b) if choice is None else UNRECOGNISABLE
    if record is None:
        try:
            return torch.bmm(a, b)
        except _REFUSALS:
            pass
    return _product(a, b, None, 1.0, 1.0, choice, 3, record)


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, choice: Choice | None = None
) -> Tensor:
    """`torch.nn.functional.linear`, padded where that is faster, as `mm` is.

    Args:
        x: [..., inputs].
        weight: [outputs, inputs], with the dtype and device of `x`.
        bias: [outputs], or None.
        choice: As for `mm`.

    Returns:
        `x @ weight.T + bias`: [..., outputs].
    """
    raise_pending_fault()
    record = look_up("linear", x, weight) if choice is None else UNRECOGNISABLE
    if record is None:
        try:
            return F.linear(x, weight, bias)
        except _REFUSALS:
            pass
    if not (is_dense(x) and is_dense(weight) and weight.ndim == 2):
        return F.linear(x, weight, bias)
    outputs, inputs = weight.shape
    if not x.ndim or x.shape[-1] != inputs:
        raise ValueError(
            f"x has shape {tuple(x.shape)}; it must be (..., {inputs}), "
            f"as weight has shape {(outputs, inputs)}"
        )
    if not inputs or (isinstance(bias, Tensor) and bias.ndim > 1):
        return F.linear(x, weight, bias)
    if x.ndim == 2:
        return _product(x, weight.t(), bias, 1.0, 1.0, choice, 2, record)
    result = _product(x.reshape(-1, inputs), weight.t(), bias, 1.0, 1.0, choice, 2, record)
    return result.view(*x.shape[:-1], outputs)


def _product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    beta: float,
    alpha: float,
    choice: Choice | None,
    ndim: int,
    record: Record | None,
) -> Tensor:
    if choice is not None:
        check_choice("choice", choice, CHOICES)
    if not (is_dense(a) and is_dense(b)):
        check_tensor("a", a, ndim=ndim)
        check_tensor("b", b, ndim=ndim)
        return torch_product(a, b, bias, beta, alpha)
    if a.ndim != ndim or b.ndim != ndim:
        check_operands(a, b, ndim)
    if is_compiling():
        return _traced_product(a, b, bias, beta, alpha, choice)
    if not (is_ordinary(a) and is_ordinary(b) and (bias is None or is_ordinary(bias))):
        if bias is not None:
            check_tensor("bias", bias)
        return torch_product(a, b, bias, beta, alpha)

    if is_autocasting():
        a, b, bias = _autocast(a), _autocast(b), None if bias is None else _autocast(bias)
    if bias is not None:
        check_bias(bias, a, b)
    plan = plan_for(a, b, bias is None, choice)
    if plan is None and not _may_pad_backward(a, b):
        if not is_capturing(a.device):  # Or the decision may have been a guess.
            leave_to_torch(record)
        return torch_product(a, b, bias, beta, alpha)
    if torch.is_grad_enabled() and (
        a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return PaddedProduct.apply(a, b, bias, beta, alpha, choice)
    return (plan or torch_product)(a, b, bias, beta, alpha)


def _traced_product(
    a: Tensor, b: Tensor, bias: Tensor | None, beta: float, alpha: float, choice: Choice | None
) -> Tensor:
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    sizes = (a.shape[-1], b.shape[-1], a.shape[-2] if a.stride(-1) != 1 else 0)
    is_aligned = choice is None and all(statically_known_true(size % 8 == 0) for size in sizes)
    if is_aligned or a.dtype not in KERNEL_FLOATS:
        return torch_product(a, b, bias, beta, alpha)
    bias = None if bias is None else _autocast(bias)
    return padded_product_op(_autocast(a), _autocast(b), bias, beta, alpha, choice)


def _may_pad_backward(a: Tensor, b: Tensor) -> bool:
    is_large = a.numel() * b.shape[-1] >= _LEAST_MULTIPLIES_TO_PAD_BACKWARD
    return is_large and a.is_cuda and a.dtype in KERNEL_FLOATS


def _autocast(tensor: Tensor) -> Tensor:
    """`tensor` as autocast would hand it to a matrix product."""
    if tensor.dtype not in KERNEL_FLOATS or tensor.is_meta:
        return tensor
    kind = tensor.device.type
    return tensor.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else tensor
