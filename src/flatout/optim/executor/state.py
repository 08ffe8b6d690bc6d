"""Creating a parameter's state, and converting it to the format and layout now needed."""

from __future__ import annotations

import torch
from torch import Tensor

from flatout.optim.compiler.program import Program
from flatout.optim.compiler.tracing import STEP, ScalarSlot, Slot
from flatout.optim.executor.formats import (
    CORRECTION,
    PARAM,
    SCALES,
    Part,
    StateDict,
    Strides,
    encode_into,
    found_format,
    has_strides,
    read,
    walking_strides,
    with_strides,
)
from flatout.optim.executor.offload import is_offloaded, offloaded
from flatout.optim.executor.shards import is_sharded, local, spread_like, whole
from flatout.runtime.device import is_capturing
from flatout.runtime.integers import ceil_div
from flatout.runtime.precision import wide_dtype


def strides_for(program: Program, param: Tensor) -> Strides:
    # Stages see matrices, and scales must mean the same to a parameter in any layout.
    scaled = any(part.span > 1 for slot in program.slots for part in slot.format.parts)
    return walking_strides(local(param), row_major=scaled or bool(program.stages))


def complete_state(program: Program, param: Tensor, state: StateDict) -> None:
    """Give `state` all that `program` needs, on the right device and in the right form."""
    for slot in program.scalar_slots:
        _complete_scalar(slot, param, state)
    shard, strides = local(param), strides_for(program, param)
    shards = {key: local(value) for key, value in state.items()} if is_sharded(param) else state
    for slot in program.slots:
        if not _is_in_place(slot, shard, shards, strides):
            _refuse_during_capture(param)
            _rebuild(slot, shard, shards, strides)
            if slot.is_offloaded:
                shards.update({key: offloaded(shards[key]) for key in slot.keys})
    if shards is not state:
        for key in state.keys() - shards.keys():
            del state[key]
        state.update({key: x for key, x in shards.items() if x is not local(state.get(key))})
        spread_state(program, param, state)


def spread_state(program: Program, param: Tensor, state: StateDict) -> None:
    """Make DTensors of the state that has a DTensor's shape, for checkpoints to reshard."""
    for slot in program.slots:
        for key, part in zip(slot.keys, slot.format.parts, strict=True):
            if part.span == 1 and key in state and not is_sharded(state[key]):
                state[key] = spread_like(param, state[key])


def _complete_scalar(slot: ScalarSlot, param: Tensor, state: StateDict) -> None:
    dtype = torch.float32 if slot.name == STEP else wide_dtype(param.device)
    if slot.name in state:
        value = state[slot.name]
    else:
        _refuse_during_capture(param)
        value = slot.init
        if callable(value):
            value = value(spread_like(param, read(param, state, PARAM)))
    if isinstance(value, Tensor):
        value = whole(value)
        state[slot.name] = (value.reshape(()) if value.ndim else value).to(param.device, dtype)
    else:
        state[slot.name] = torch.full((), value, dtype=dtype, device=param.device)


def _is_in_place(slot: Slot, param: Tensor, state: StateDict, strides: Strides) -> bool:
    expected = {part.suffix: part for part in slot.format.parts}
    if slot.name in state and found_format(state, slot.name).parts[0].span != expected[""].span:
        return False
    for suffix in (CORRECTION,) if slot.name == PARAM else ("", CORRECTION, *SCALES.values()):
        part, tensor = expected.get(suffix), state.get(slot.name + suffix)
        if part is None or tensor is None:
            if part is not None or (tensor is not None and suffix == CORRECTION):
                return False
            continue
        shape = part_shape(part, param)
        if tensor.shape != shape:
            raise ValueError(
                f"state {slot.name + suffix!r} has shape {tuple(tensor.shape)}; "
                f"it must be {tuple(shape)}, to fit its parameter"
            )
        is_home = (
            is_offloaded(tensor, param.device)
            if slot.is_offloaded
            else tensor.device == param.device
        )
        if not is_home or tensor.dtype.to_real() is not part.dtype:
            return False
        if not has_strides(tensor, strides if part.span == 1 else (1,)):
            return False
    return True


def _rebuild(slot: Slot, param: Tensor, state: StateDict, strides: Strides) -> None:
    name, parts = slot.name, slot.format.parts
    held = {**state, PARAM: param}
    if name in held and found_format(held, name).parts == parts:  # Only moved, so keep its bits.
        for part in parts[1:] if name == PARAM else parts:
            moved = state[name + part.suffix].to(param.device)
            state[name + part.suffix] = with_strides(moved, strides if part.span == 1 else (1,))
        return

    targets = [_zeros(part, param, strides) for part in parts]
    if name in held:
        encode_into(slot.format, targets, read(param, state, name))
    elif callable(slot.init):
        encode_into(slot.format, targets, slot.init(read(param, state, PARAM)))
    elif slot.init:
        first = complex(slot.init, slot.init) if param.is_complex() else slot.init
        dtype = torch.promote_types(param.dtype, torch.float32)
        encode_into(slot.format, targets, torch.full_like(param, first, dtype=dtype))
    state.pop(name + CORRECTION, None)
    if name in state and not state[name].dtype.is_floating_point:
        for suffix in SCALES.values():
            state.pop(name + suffix, None)
    for part, target in zip(parts, targets, strict=True):
        if name + part.suffix != PARAM:
            state[name + part.suffix] = target


def part_shape(part: Part, param: Tensor) -> tuple[int, ...]:
    return param.shape if part.span == 1 else (ceil_div(param.numel(), part.span),)


def _zeros(part: Part, param: Tensor, strides: Strides) -> Tensor:
    return torch.empty_strided(
        part_shape(part, param),
        strides if part.span == 1 else (1,),
        dtype=part.dtype.to_complex() if param.is_complex() else part.dtype,
        device=param.device,
    ).zero_()


def _refuse_during_capture(param: Tensor) -> None:
    if is_capturing(param.device):
        raise RuntimeError(
            "the optimizer must create state, which every replay of this CUDA graph would reset; "
            "take one step before capturing"
        )
