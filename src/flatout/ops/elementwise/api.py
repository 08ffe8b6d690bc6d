"""The public elementwise ops. Their gradients are torch's own."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.compiler import is_compiling, is_dynamo_compiling

from flatout.ops import rule
from flatout.ops.execution import execute
from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import KERNEL_DTYPES, PLANS_KEPT, Beneath, hand_over, needs_grad
from flatout.ops.rule import FEWEST_MAPPED
from flatout.ops.shortcuts import recall, remember
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.faults import raise_pending_fault

if TYPE_CHECKING:
    from flatout.ops.elementwise.plan import MapPlan

REPLACEMENTS: dict[str, Callable[..., Any]] = {}
_EAGER: dict[str, Callable[..., Tensor]] = {}
_GIVES_FLOATS: set[str] = set()
TAKES_NUMBERS = ("add", "sub", "mul", "div")
_Op = TypeVar("_Op", bound=Callable[..., Tensor])


class Unary(Protocol):
    def __call__(self, input: Tensor, *, out: Tensor | None = None) -> Tensor: ...


class Binary(Protocol):
    def __call__(
        self, input: Tensor, other: Tensor | float, *, out: Tensor | None = None
    ) -> Tensor: ...


class Scaled(Protocol):
    def __call__(
        self, input: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None
    ) -> Tensor: ...


def _unary(name: str, *, gives_floats: bool = True) -> Unary:
    eager = getattr(torch, name)

    def op(input: Tensor, *, out: Tensor | None = None) -> Tensor:
        raise_pending_fault()
        # The common cases are settled here, since they have no time for one more call.
        if out is None and type(input) is Tensor and not is_dynamo_compiling():
            if input.numel() < FEWEST_MAPPED and current_backend() != "triton":
                return eager(input)
            if (result := recall(name, input)) is not None:
                return result
        return _map(name, (input,), {}, out)

    return _declared(op, name, gives_floats)


def _binary(name: str) -> Binary:
    def op(input: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
        return _map_pair(name, input, other, None, out)

    return _declared(op, name)


def _scaled(name: str) -> Scaled:
    def op(
        input: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None
    ) -> Tensor:
        options = None if type(alpha) is int and alpha == 1 else {"alpha": alpha}
        return _map_pair(name, input, other, options, out)

    return _declared(op, name)


def _div(
    input: Tensor,
    other: Tensor | float,
    *,
    rounding_mode: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    options = None if rounding_mode is None else {"rounding_mode": rounding_mode}
    return _map_pair("div", input, other, options, out)


def _declared(op: _Op, name: str, gives_floats: bool = False) -> _Op:
    op.__name__ = op.__qualname__ = name
    op.__doc__ = f"`torch.{name}`, reading operands of any layout and dtype where they lie."
    if gives_floats:
        _GIVES_FLOATS.add(name)
    _EAGER[name] = getattr(torch, name)
    overload = f"{name}.Tensor" if name in TAKES_NUMBERS else name
    REPLACEMENTS[overload] = functools.partial(_replacement, name)
    return op


def _map_pair(
    name: str, input: Tensor, other: Any, options: dict[str, Any] | None, out: Tensor | None
) -> Tensor:
    raise_pending_fault()
    if out is None and options is None and type(input) is Tensor and not is_dynamo_compiling():
        is_pair = type(other) is Tensor
        if (
            input.numel() < FEWEST_MAPPED
            and (other.numel() < FEWEST_MAPPED if is_pair else _is_number(other))
            and current_backend() != "triton"
        ):
            return _EAGER[name](input, other)
        if is_pair and (result := recall(name, input, other)) is not None:
            return result
    return _map(name, (input, other), options or {}, out)


def _is_small(input: object, other: object = None) -> bool:
    return (
        not (isinstance(input, Tensor) and input.numel() >= FEWEST_MAPPED)
        and not (isinstance(other, Tensor) and other.numel() >= FEWEST_MAPPED)
        and current_backend() != "triton"
    )


def _map(name: str, operands: tuple[Any, ...], options: dict[str, Any], out: Any) -> Tensor:
    eager = _EAGER[name]
    if is_compiling() or _is_small(*operands):
        return hand_over(eager, *operands, out=out, **options)
    tensors = operands if isinstance(operands[-1], Tensor) else operands[:1]
    numbers = operands[len(tensors) :]
    call: object = name
    if (
        numbers
        or options
        or not all(isinstance(each, Tensor) and each.is_floating_point() for each in tensors)
    ):
        # As text, since 0.0 equals -0.0, and 1 equals 1.0.
        call = (name, repr((numbers, options)), torch.get_default_dtype())
    if out is None and (result := recall(call, *tensors)) is not None:
        return result

    if all(map(is_ordinary, tensors)) and use_kernel(tensors[0]):
        if needs_grad(*tensors) or _is_any_autocast_enabled():
            if out is None:
                with Beneath(REPLACEMENTS):
                    return eager(*operands, **options)
        elif prepared := _prepared(name, operands, options):
            plan, number, alpha = prepared
            if out is None:
                return remember(call, functools.partial(plan.fresh, number, alpha), *tensors)
            inputs = (tensors[0], tensors[1] if len(tensors) > 1 else None, number, alpha)
            if results := execute(plan, inputs, out, in_place=True):
                return results[0]
        elif out is None and not numbers and current_backend() == "auto":
            return remember(call, functools.partial(eager, **options), *tensors)
    return hand_over(eager, *operands, out=out, **options)


def _replacement(name: str, *operands: Any, **options: Any) -> Tensor | None:
    if _is_small(*operands) or not use_kernel(operands[0]):
        return None
    prepared = _prepared(name, operands, options)
    if prepared is None:
        return None
    plan, number, alpha = prepared
    return plan.fresh(number, alpha, *(each for each in operands if isinstance(each, Tensor)))


def _prepared(
    name: str, operands: tuple[Any, ...], options: dict[str, Any]
) -> tuple["MapPlan", float | None, float | None] | None:
    """The plan, the second operand if it is a number, and `alpha` unless it is 1."""
    input = operands[0]
    other: Any = operands[1] if len(operands) > 1 else None
    descriptions: list[Description | None] = [describe(input)]
    if isinstance(other, Tensor):
        descriptions.append(describe(other))
    elif name in TAKES_NUMBERS and _is_number(other) and (name, type(other)) != ("sub", bool):
        descriptions.append(None)
    elif len(operands) > 1:
        return None
    dtype = result_dtype(name, input, other)
    kind = float if dtype.is_floating_point else int

    alpha = None
    for option, value in options.items():
        if option == "alpha" and name in ("add", "sub") and _is_factor(value, dtype):
            alpha = None if value == 1 else kind(value)
        elif (name, option, value) != ("div", "rounding_mode", None):
            return None
    plan = _plan(name, dtype, current_backend() == "auto", *descriptions)
    return (plan, kind(other) if descriptions[-1] is None else None, alpha) if plan else None


def result_dtype(name: str, input: Any, other: Any) -> torch.dtype:
    dtype = input.dtype if other is None else torch.result_type(input, other)
    if name in _GIVES_FLOATS and not (dtype.is_floating_point or dtype.is_complex):
        return torch.get_default_dtype()
    return dtype


def _is_number(value: object) -> bool:
    return isinstance(value, float) or (isinstance(value, int) and -(2**63) <= value < 2**63)


def _is_factor(alpha: object, dtype: torch.dtype) -> bool:
    """Whether torch takes `alpha` on every device. One too large for `dtype` may be an error."""
    if dtype.is_floating_point:
        return type(alpha) in (int, float) and _fits(alpha, torch.finfo(dtype).max)
    is_integer = dtype in KERNEL_DTYPES and dtype != torch.bool
    return is_integer and type(alpha) is int and _fits(alpha, torch.iinfo(dtype).max)


def _fits(value: Any, largest: float) -> bool:
    return _is_number(value) and -largest <= value <= largest


@functools.lru_cache(maxsize=PLANS_KEPT)
def _plan(
    name: str, dtype: torch.dtype, may_hand_over: bool, *descriptions: Description | None
) -> "MapPlan | None":
    operands = [Layout(*each) if each else None for each in descriptions]
    tensors = [operand for operand in operands if operand is not None]
    dtypes = {dtype, *(tensor.dtype for tensor in tensors)}
    if not dtypes <= KERNEL_DTYPES or torch.bool in (dtypes if name == "sub" else {dtype}):
        return None
    if not all(tensor.numel and tensor.device == tensors[0].device for tensor in tensors):
        return None

    from flatout.ops.elementwise.plan import MapPlan

    plan = MapPlan(name, operands, dtype)
    layouts = [*tensors, *plan.results]
    is_needless = rule.eager_maps_well(name, plan.dims, layouts, plan.elements_per_program)
    return None if may_hand_over and is_needless else plan


abs = _unary("abs", gives_floats=False)
neg = _unary("neg", gives_floats=False)
reciprocal = _unary("reciprocal")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")
exp = _unary("exp")
log = _unary("log")
sin = _unary("sin")
cos = _unary("cos")
tanh = _unary("tanh")
sigmoid = _unary("sigmoid")

add = _scaled("add")
sub = _scaled("sub")
mul = _binary("mul")
div = _declared(_div, "div", gives_floats=True)
maximum = _binary("maximum")
minimum = _binary("minimum")
fmax = _binary("fmax")
fmin = _binary("fmin")
