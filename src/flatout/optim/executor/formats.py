"""How parameters and state are stored: their formats, and the order of their elements.

A format's `encode` and `decode` take flat tensors. `compiler.kernels` has their twins. A parameter
is walked in one order, which its state and its gradient must share.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from flatout.optim.executor.noise import top_bits
from flatout.optim.executor.shards import local
from flatout.runtime.checks import FLOATS, check_choice
from flatout.runtime.precision import working_dtype

Kind = Literal["mean", "square", "weights", "scalar"]
StateDict = dict[str, Any]
Strides = tuple[int, ...]

ECC_FORMATS = {
    "bf16+8": (torch.bfloat16, torch.int8),
    "bf16+16": (torch.bfloat16, torch.int16),
    "fp16+8": (torch.float16, torch.int8),
    "fp16+16": (torch.float16, torch.int16),
}
PARAM = "param"  # The name under which the parameter itself is read and written.
INT4: torch.dtype = torch.int4  # type: ignore[attr-defined]
CODE_BITS = {torch.int8: 8, INT4: 4}  # The values of `state_dtype` that ask for codes.
SCALE_SPAN = 32  # How many codes share a scale.
CORRECTION, SCALE = "_correction", "_scale"
SCALES = {8: SCALE, 4: "_4bit" + SCALE}  # Bytes hold either, so the scale's key tells which.


class Part(NamedTuple):
    """One of a format's tensors. It is kept under the slot's name plus `suffix`."""

    suffix: str
    dtype: torch.dtype
    span: int = 1  # How many of the parameter's elements each of its own serves.


@dataclass(frozen=True, kw_only=True)
class Format(ABC):
    stochastic: bool = False
    is_exact: bool = False  # It holds what the arithmetic gives, with no rounding.

    @property
    @abstractmethod
    def parts(self) -> tuple[Part, ...]: ...

    @abstractmethod
    def decode(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """The values, as `dtype`. The result may be the stored tensor itself.

        Where the last byte of packed codes is half empty, there is one value too many.
        """

    @abstractmethod
    def encode(self, parts: Sequence[Tensor], values: Tensor, draws: Tensor | None) -> None:
        """Store `values`, rounding by 32 random bits each, or without `draws` to nearest."""


@dataclass(frozen=True)
class Plain(Format):
    dtype: torch.dtype

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("", self.dtype),)

    def decode(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        return parts[0] if parts[0].dtype is dtype else parts[0].to(dtype)

    def encode(self, parts: Sequence[Tensor], values: Tensor, draws: Tensor | None) -> None:
        if draws is not None:
            # A NaN with a full mantissa would carry into the sign bit, and come out as zero.
            bits = values.float().view(torch.int32).clamp_max(0x7FC00000)
            values = bits.add_(top_bits(draws, 16)).bitwise_and_(-0x10000).view(torch.float32)
        parts[0].copy_(values)


@dataclass(frozen=True)
class Corrected(Format):
    """The nearest 16-bit float, and the rest as an integer fraction of half its last place."""

    dtype: torch.dtype
    correction: torch.dtype

    @property
    def parts(self) -> tuple[Part, ...]:
        return (Part("", self.dtype), Part(CORRECTION, self.correction))

    def decode(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        rounded, correction = parts
        fraction = correction.to(dtype) / self._steps_per_binade
        return torch.addcmul(rounded.to(dtype), fraction, self._binade(rounded).to(dtype))

    def encode(self, parts: Sequence[Tensor], values: Tensor, draws: Tensor | None) -> None:
        rounded, correction = parts
        rounded.copy_(values)
        steps = (values - rounded) / self._binade(rounded) * self._steps_per_binade
        limit = torch.iinfo(self.correction).max
        correction.copy_(_to_integer(steps.clamp_(-limit, limit), draws, self.correction))

    @property
    def _steps_per_binade(self) -> float:
        return 2 * torch.iinfo(self.correction).max / torch.finfo(self.dtype).eps

    def _binade(self, rounded: Tensor) -> Tensor:
        """The power of two at or below each magnitude. Subnormals share the least normal one."""
        exponent = rounded.float().view(torch.int32).bitwise_and_(0x7F800000)
        return exponent.view(torch.float32).clamp_min_(torch.finfo(self.dtype).tiny)


@dataclass(frozen=True)
class BlockScaled(Format):
    """Codes for ±√(|x| / scale), where the scale is the largest |x| of 32 neighbours.

    The root spends the codes where the values are. A positive square never rounds to zero, which
    would leave a step divided by nothing but eps. A byte has its first 4-bit code in its low half.
    """

    dtype: torch.dtype
    bits: int = 8

    @property
    def parts(self) -> tuple[Part, ...]:
        codes = Part("", self.dtype, 8 // self.bits)
        return (codes, Part(SCALES[self.bits], torch.bfloat16, SCALE_SPAN))

    @property
    def largest_code(self) -> int:
        return 2 ** (self.bits - self.dtype.is_signed) - 1

    def decode(self, parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        codes, scales = self.unpacked(parts[0]), parts[1]
        return self.scaled(codes, scales.to(dtype).repeat_interleave(SCALE_SPAN)[: len(codes)])

    def scaled(self, codes: Tensor, scales: Tensor) -> Tensor:
        """The values of unpacked `codes`, given a scale for each."""
        roots = codes.to(scales.dtype)
        return roots * roots.abs() * (scales / self.largest_code**2)

    def unpacked(self, codes: Tensor) -> Tensor:
        """A byte for each code."""
        return codes if self.bits == 8 else torch.stack([codes << 4, codes], 1).view(-1) >> 4

    def packed(self, codes: Tensor) -> Tensor:
        if self.bits == 8:
            return codes
        low, high = torch.nn.functional.pad(codes, (0, len(codes) % 2)).view(-1, 2).unbind(1)
        return low & 15 | high << 4

    def encode(self, parts: Sequence[Tensor], values: Tensor, draws: Tensor | None) -> None:
        codes, scales = parts
        padding = len(scales) * SCALE_SPAN - len(values)
        sizes = torch.nn.functional.pad(values.float().abs(), (0, padding)).view(-1, SCALE_SPAN)
        largest = sizes.amax(1).clamp_(
            torch.finfo(torch.float32).tiny, torch.finfo(scales.dtype).max
        )
        largest = (largest.view(torch.int32) + 0xFFFF).bitwise_and_(-0x10000).view(torch.float32)
        scales.copy_(largest)

        limit = self.largest_code
        steps = (sizes / largest[:, None]).view(-1)[: len(values)].sqrt_().mul_(limit)
        steps = steps.clamp_max_(limit)
        if self.dtype.is_signed:
            steps = steps.copysign_(values)
        else:
            steps = torch.where(values > 0, steps.clamp_min_(1), 0)
        codes.copy_(self.packed(_to_integer(steps, draws, self.dtype)))


def _to_integer(steps: Tensor, draws: Tensor | None, dtype: torch.dtype) -> Tensor:
    # As many fraction bits as fit beside the integer in an fp32 mantissa, where kernels hold them.
    fraction_bits = 14 if dtype.itemsize == 1 else 7
    fixed = (steps * 2**fraction_bits).round_().to(torch.int32)
    fixed += 2 ** (fraction_bits - 1) if draws is None else top_bits(draws, fraction_bits)
    return fixed >> fraction_bits


def check_storage(option: Callable[[str], Any]) -> None:
    check_choice("state_dtype", option("state_dtype"), (*FLOATS, *CODE_BITS, None))
    for name in ("ecc", "param_ecc"):
        check_choice(name, option(name), (*ECC_FORMATS, None))


def choose_format(
    kind: Kind | Literal["param"], param_dtype: torch.dtype, option: Callable[[str], Any]
) -> Format:
    """The format that a group's options ask for."""
    check_storage(option)  # They may have been edited since the group was added.
    stochastic = bool(option("stochastic_rounding"))
    dtype = param_dtype.to_real()
    if kind in ("param", "weights"):
        ecc, asked = option("param_ecc"), None
        if ecc and ECC_FORMATS[ecc][0] is not param_dtype:
            raise ValueError(
                f"param_ecc is {ecc!r} and a parameter is {param_dtype}; "
                f"it must be {ECC_FORMATS[ecc][0]}"
            )
    else:
        ecc, asked = option("ecc"), option("state_dtype")
    if param_dtype.is_complex and (ecc or asked not in (None, dtype, param_dtype)):
        raise TypeError(f"a parameter is {param_dtype}; ecc and state_dtype need real ones")

    if kind == "square":  # In fp16 small ones would vanish, and a step be divided by eps alone.
        ecc = ecc and ecc.replace("fp16", "bf16")
        asked = torch.bfloat16 if asked is torch.float16 else asked
    if ecc:
        return Corrected(*ECC_FORMATS[ecc], stochastic=stochastic)
    if asked in CODE_BITS:
        codes = torch.uint8 if kind == "square" else torch.int8
        return BlockScaled(codes, CODE_BITS[asked], stochastic=stochastic)
    if asked is not None:
        dtype = asked
    elif dtype is torch.float16 and kind != "param":
        dtype = torch.float32  # Squares of everyday gradients underflow in fp16.
    return Plain(
        dtype,
        stochastic=stochastic and dtype is torch.bfloat16,
        is_exact=dtype is working_dtype(param_dtype),
    )


def found_format(state: Mapping[str, Any], name: str) -> Format:
    """The format in which `state` holds `name`, which may not be the one now asked for."""
    dtype = state[name].dtype
    for bits, suffix in SCALES.items():
        if name + suffix in state and not dtype.is_floating_point:
            return BlockScaled(dtype, bits)
    if name + CORRECTION in state:
        return Corrected(dtype, state[name + CORRECTION].dtype)
    return Plain(dtype.to_real())


def read(param: Tensor, state: StateDict, name: str) -> Tensor:
    """The values of the parameter or a piece of its state, in a new full-precision tensor."""
    held, param = _local_tensors(param, state), local(param)
    storage = found_format(held, name)
    parts = [flat(held[name + part.suffix].to(param.device).contiguous()) for part in storage.parts]
    values = storage.decode(parts, working_dtype(param.dtype))
    if values is parts[0]:
        values = values.clone()
    if param.is_complex():
        values = torch.view_as_complex(values.view(-1, 2))
    return values[: param.numel()].view(param.shape)


def write(param: Tensor, state: StateDict, name: str, values: Tensor) -> None:
    """Store `values` in place, rounded to nearest."""
    held = _local_tensors(param, state)
    storage = found_format(held, name)
    encode_into(storage, [held[name + part.suffix] for part in storage.parts], values)


def _local_tensors(param: Tensor, state: StateDict) -> StateDict:
    return {key: local(value) for key, value in state.items()} | {PARAM: local(param).detach()}


def encode_into(storage: Format, targets: Sequence[Tensor], values: Tensor) -> None:
    if len(targets) == 1:
        targets[0].copy_(values)
        return
    row_major = [target.to(values.device).contiguous() for target in targets]
    storage.encode(list(map(flat, row_major)), values.reshape(-1), None)
    for target, encoded in zip(targets, row_major, strict=True):
        target.copy_(encoded)


def walking_strides(param: Tensor, *, row_major: bool) -> Strides:
    """Gapless strides, with the dimensions in the parameter's own order unless `row_major`."""
    order = list(range(param.ndim))
    if not (row_major or param.is_contiguous()):
        order.sort(key=param.stride, reverse=True)
    strides, covered = [0] * param.ndim, 1
    for dim in reversed(order):
        strides[dim] = covered
        covered *= max(param.shape[dim], 1)
    return tuple(strides)


def has_strides(tensor: Tensor, strides: Strides) -> bool:
    """Whether `tensor` holds its plain values in that order."""
    if tensor.layout is not torch.strided or tensor.is_conj() or tensor.is_neg():
        return False
    actual = tensor.stride()
    return actual == strides or all(
        size == 1 or own == wanted
        for size, own, wanted in zip(tensor.shape, actual, strides, strict=True)
    )


def with_strides(tensor: Tensor, strides: Strides) -> Tensor:
    """`tensor`, or a copy if it is not laid out so."""
    if tensor.layout is not torch.strided:
        tensor = tensor.to_dense()
    if has_strides(tensor, strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


def flat(tensor: Tensor) -> Tensor:
    """A gapless tensor's real numbers, in memory order."""
    elements = tensor.detach().as_strided((tensor.numel(),), (1,))
    return torch.view_as_real(elements).view(-1) if tensor.is_complex() else elements
