"""The public elementwise ops. Their gradients are torch's own.

From Python a launch costs the host a little more than an eager op, and from a tape less. So a call
that can have a tape runs a kernel once it is worth compiling one, and any other only where eager
would keep the card busy for longer. `flatout bench ops` measures both sides.
"""

# mypy: disable-error-code="empty-body"

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from flatout.ops.layout import Description, Layout, describe
from flatout.ops.routing import KERNEL_DTYPES, KernelMode, fall_back, needs_grad, recall, remember
from flatout.runtime import tapes
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.dispatch import PLAIN_TYPES, is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.private import is_autocasting

if TYPE_CHECKING:
    from flatout.ops.elementwise.plan import MapPlan

FEWEST_ELEMENTS = 2**22  # With no operand this long, eager is done before a launch returns.
_FEWEST_FOR_A_TAPE = 2**16 if tapes.are_expected() else FEWEST_ELEMENTS
_FEWEST_IN_A_TILE = 256
COSTLY = ("sin", "cos")  # In 16 bits, eager is short of the memory limit on these.
TAKES_NUMBERS = ("add", "sub", "mul", "div")

REPLACEMENTS: dict[str, Callable[..., Any]] = {}
_EAGER: dict[str, Callable[..., Tensor]] = {}
_GIVES_FLOATS: set[str] = set()
_Op = TypeVar("_Op", bound=Callable[..., Tensor])


def _binary(gives_floats: bool = False) -> Callable[[_Op], _Op]:
    return lambda op: _registered(op, gives_floats)


def _unary(gives_floats: bool) -> Callable[[_Op], _Op]:
    """Gives a declaration its body, since a small unary op has no time to call a shared one."""

    def define(declared: _Op) -> _Op:
        name, eager = declared.__name__, getattr(torch, declared.__name__)

        def op(input: Tensor, *, out: Tensor | None = None) -> Tensor:
            raise_pending_fault()
            if out is None and type(input) in PLAIN_TYPES and not is_dynamo_compiling():
                is_taped = input.is_cuda and not input.requires_grad
                fewest = _FEWEST_FOR_A_TAPE if is_taped else FEWEST_ELEMENTS
                if input.numel() < fewest and current_backend() != "triton":
                    return eager(input)
                if (result := recall(name, input)) is not None:
                    return result
            return _map(name, (input,), {}, out)

        op.__name__, op.__qualname__, op.__doc__ = name, name, declared.__doc__
        return _registered(cast(_Op, op), gives_floats)

    return define


def _registered(op: _Op, gives_floats: bool) -> _Op:
    name = op.__name__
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
    if out is None and options is None and type(input) in PLAIN_TYPES and not is_dynamo_compiling():
        is_pair = type(other) in PLAIN_TYPES
        is_taped = is_pair and input.is_cuda and not (input.requires_grad or other.requires_grad)
        fewest = _FEWEST_FOR_A_TAPE if is_taped else FEWEST_ELEMENTS
        if (
            input.numel() < fewest
            and (other.numel() < fewest if is_pair else _is_number(other))
            and current_backend() != "triton"
        ):
            return _EAGER[name](input, other)
        if is_pair and (result := recall(name, input, other)) is not None:
            return result
    return _map(name, (input, other), options or {}, out)


def _is_small(fewest: int, input: object, other: object = None) -> bool:
    return (
        not (isinstance(input, Tensor) and input.numel() >= fewest)
        and not (isinstance(other, Tensor) and other.numel() >= fewest)
        and current_backend() != "triton"
    )


def _map(name: str, operands: tuple[Any, ...], options: dict[str, Any], out: Any) -> Tensor:
    eager = _EAGER[name]
    is_plain = out is None and not options and all(isinstance(x, Tensor) for x in operands)
    if is_compiling() or _is_small(_FEWEST_FOR_A_TAPE if is_plain else FEWEST_ELEMENTS, *operands):
        return fall_back(eager, *operands, out=out, **options)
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

    if all(map(is_ordinary, tensors)) and use_kernel(tensors[0], "elementwise"):
        if needs_grad(*tensors) or is_autocasting():
            if _is_small(FEWEST_ELEMENTS, *operands):
                return remember(call, eager, *tensors)
            if out is None:
                with KernelMode(REPLACEMENTS):
                    return eager(*operands, **options)
        elif prepared := _prepared(name, operands, options):
            plan, number, alpha = prepared
            if out is None:
                return remember(call, functools.partial(plan.fresh, number, alpha), *tensors)
            inputs = (tensors[0], tensors[1] if len(tensors) > 1 else None, number, alpha)
            if results := plan.execute(inputs, out, in_place=True):
                return results[0]
        elif out is None and not numbers and current_backend() == "auto":
            return remember(call, functools.partial(eager, **options), *tensors)
    return fall_back(eager, *operands, out=out, **options)


def _replacement(name: str, *operands: Any, **options: Any) -> Tensor | None:
    if _is_small(FEWEST_ELEMENTS, *operands) or not use_kernel(operands[0], "elementwise"):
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


@cached
def _plan(
    name: str, dtype: torch.dtype, may_fall_back: bool, *descriptions: Description | None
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
    return None if may_fall_back and _suits_eager(name, plan, [*tensors, *plan.results]) else plan


def _suits_eager(name: str, plan: "MapPlan", layouts: list[Layout]) -> bool:
    """Eager is at the limit on one dense run of one dtype, except for 16-bit sines and cosines.

    On a short run only the host counts. A kernel also loses if the dimensions are so short that
    its tiles are nearly empty.
    """
    is_one_run = len(plan.dims) == 1 and set(plan.dims[0].strides[: len(layouts)]) == {1}
    is_uniform = len({layout.dtype for layout in layouts}) == 1
    is_costly = name in COSTLY and layouts[0].dtype.itemsize == 2
    has_empty_tiles = plan.elements_per_program < _FEWEST_IN_A_TILE
    is_long = layouts[-1].numel >= FEWEST_ELEMENTS
    return (is_one_run and is_long and is_uniform and not is_costly) or has_empty_tiles


@_unary(gives_floats=False)
def abs(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """|x| of each element, as `torch.abs`."""


@_unary(gives_floats=False)
def neg(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """−x of each element, as `torch.neg`."""


@_unary(gives_floats=True)
def reciprocal(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """1 / x of each element, as `torch.reciprocal`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def sqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """√x of each element, as `torch.sqrt`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def rsqrt(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """1 / √x of each element, as `torch.rsqrt`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def exp(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """eˣ of each element, as `torch.exp`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def log(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """ln x of each element, as `torch.log`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def sin(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """sin x of each element, as `torch.sin`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def cos(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """cos x of each element, as `torch.cos`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def tanh(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """tanh x of each element, as `torch.tanh`. Integers give the default float dtype."""


@_unary(gives_floats=True)
def sigmoid(input: Tensor, *, out: Tensor | None = None) -> Tensor:
    """1 / (1 + e⁻ˣ) of each element, as `torch.sigmoid`. Integers give the default float dtype."""


@_binary()
def add(
    input: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """`input + alpha * other`, as `torch.add`.

    As in all binary ops, the operands broadcast and are promoted to a common dtype. Each is read
    where it lies, in its own layout and dtype, with no copy.

    Args:
        input: A tensor of any shape.
        other: A tensor that broadcasts with it, or a number.
        alpha: The factor of `other`. It must be an integer if the result is.
        out: Where to write the result. It may be one of the operands.
    """
    options = None if type(alpha) is int and alpha == 1 else {"alpha": alpha}
    return _map_pair("add", input, other, options, out)


@_binary()
def sub(
    input: Tensor, other: Tensor | float, *, alpha: float = 1, out: Tensor | None = None
) -> Tensor:
    """`input - alpha * other`, as `torch.sub`. The arguments are those of `add`."""
    options = None if type(alpha) is int and alpha == 1 else {"alpha": alpha}
    return _map_pair("sub", input, other, options, out)


@_binary()
def mul(input: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """`input * other`, as `torch.mul`. `other` is a tensor that broadcasts, or a number."""
    return _map_pair("mul", input, other, None, out)


@_binary(gives_floats=True)
def div(
    input: Tensor,
    other: Tensor | float,
    *,
    rounding_mode: str | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`input / other`, as `torch.div`. Integers give the default float dtype.

    Args:
        input: A tensor of any shape.
        other: A tensor that broadcasts with it, or a number.
        rounding_mode: None, `"trunc"` or `"floor"`. The last two run torch's op.
        out: Where to write the result. It may be one of the operands.
    """
    options = None if rounding_mode is None else {"rounding_mode": rounding_mode}
    return _map_pair("div", input, other, options, out)


@_binary()
def maximum(input: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The larger elements of two tensors that broadcast, as `torch.maximum`. NaN wins."""
    return _map_pair("maximum", input, other, None, out)


@_binary()
def minimum(input: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The smaller elements of two tensors that broadcast, as `torch.minimum`. NaN wins."""
    return _map_pair("minimum", input, other, None, out)


@_binary()
def fmax(input: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The larger elements of two tensors that broadcast, as `torch.fmax`. NaN loses."""
    return _map_pair("fmax", input, other, None, out)


@_binary()
def fmin(input: Tensor, other: Tensor | float, *, out: Tensor | None = None) -> Tensor:
    """The smaller elements of two tensors that broadcast, as `torch.fmin`. NaN loses."""
    return _map_pair("fmin", input, other, None, out)
