"""Saving state, and checking and copying a checkpoint before anything is changed.

A saved group has a label, which says what it fits and keeps other readers from using it.
`torch.optim` passes unknown keys by, and `torch.distributed.checkpoint` cannot load a checkpoint
that lacks a key which today's would have. So the label is no key of its own: `weight_decay`, with
which every optimizer computes, is saved as `(value, label)`.
"""

import copy
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.optim.compiler.program import Program
from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor.formats import (
    CORRECTION,
    PARAM,
    SCALE,
    SCALE_SPAN,
    SCALES,
    BlockScaled,
    Corrected,
    StateDict,
    found_format,
)
from flatout.optim.executor.shards import (
    cut_like,
    has_whole_rows,
    is_sharded,
    local,
    local_like,
    spread_like,
    whole,
    without_int16,
)
from flatout.optim.executor.state import complete_state, part_shape, spread_state
from flatout.optim.executor.watch import StateTensor
from flatout.optim.rules.descent import no_offset
from flatout.runtime.precision import wide_dtype

VERSION = 2
VERSION_KEY = "flatout_format"  # It lies in each group, where torch's optimizers pass it by.
LABEL = "flatout_label"  # Where `_unlabelled` puts it.
ABSOLUTE_Z = "absolute_z"  # Marks a z of version 1, until the weights are there to subtract.
_NOTED_SCALARS = (ABSOLUTE_Z, "interpolation")  # State that version 1 lacks. The label keeps it.
_CODE_DTYPES = (torch.int8, torch.uint8)

# Without a label, as from torch or version 1, a group's kind shows only in which of these it has.
_TELLING_SETTINGS = (
    *("betas", "beta", "eps", "momentum", "momentum_decay", "alpha", "lr_decay", "train_mode"),
    *("sam_step_size", "precond_lr", "shampoo_beta", "init_factor", "ns_steps", "beta2_decay"),
)


def saved_state(state: StateDict, param: Tensor) -> StateDict:
    """One parameter's state as plain tensors, and as shards that NCCL can gather."""
    saved = _with_saved_scales(state, param)
    for key, value in saved.items():
        if is_sharded(value):
            saved[key] = without_int16(value)
        elif isinstance(value, StateTensor):
            saved[key] = value.detach()
    return saved


def saved_groups(
    checkpoint: Mapping[str, Any], groups: Sequence[Mapping[str, Any]]
) -> Sequence[Mapping[str, Any]]:
    """The checkpoint's groups, if they are as many and as large as the optimizer's."""
    saved = checkpoint.get("param_groups")
    if not isinstance(saved, list | tuple) or not isinstance(checkpoint.get("state"), Mapping):
        raise ValueError("the checkpoint must have a 'state' dict and a 'param_groups' list")
    if not all(isinstance(x, Mapping) and isinstance(x.get("params"), Sequence) for x in saved):
        raise ValueError("each of the checkpoint's groups must be a dict with a 'params' list")
    for group in saved:
        version = group.get(VERSION_KEY, VERSION)
        if not isinstance(version, int) or version > VERSION:
            raise ValueError(
                f"the checkpoint has format {version!r}; "
                f"this Flatout reads up to {VERSION}: upgrade"
            )
    saved = list(map(_unlabelled, saved))
    found, expected = ([len(group["params"]) for group in each] for each in (saved, groups))
    if found != expected:
        raise ValueError(
            f"the checkpoint's parameter groups have sizes {found}; they must be {expected}"
        )
    _check_params([key for group in saved for key in group["params"]], checkpoint["state"])
    return saved


def _check_params(keys: Sequence[object], state: Mapping[Any, Any]) -> None:
    if not all(isinstance(key, int | str) for key in keys) or len(set(keys)) < len(keys):
        raise ValueError("the checkpoint's 'params' must be distinct integers or names")
    if strays := state.keys() - set(keys):
        raise ValueError(
            f"the checkpoint has state for {min(strays, key=repr)!r}; "
            "it must be one of its groups' 'params'"
        )


def check_kind(saved: Mapping[str, Any], own: Mapping[str, Any], defaults: Collection[str]) -> None:
    """Raise if a saved group has the settings of another kind of optimizer."""
    for name in (*_TELLING_SETTINGS, "max_lr"):
        if name in defaults and name not in saved:
            raise ValueError(f"the checkpoint lacks {name!r}; it is from another kind of optimizer")
    for name in _TELLING_SETTINGS:  # OneCycleLR gives any group a `max_lr`.
        if name in saved and name not in own:
            raise ValueError(f"the checkpoint has {name!r}; it is from another kind of optimizer")
    if bool(saved.get("debiased")) != bool(own.get("debiased")):
        raise ValueError("the checkpoint stores its moments as another kind of optimizer does")


def merged_group(saved: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """The saved settings, with the optimizer's own for those that the checkpoint lacks."""
    settings = {k: v for k, v in saved.items() if k not in ("params", VERSION_KEY, LABEL)}
    if not settings.get("param_ecc"):  # Weights that were narrowed for it must not go without.
        settings["param_ecc"] = own["param_ecc"]
    if "offload_state" in own:  # It depends on this machine's memory.
        settings.pop("offload_state", None)
    return {**own, **copy.deepcopy(settings)}


def restored_state(
    saved: Any, param: Tensor, program: Program, group: dict[str, Any], param_key: object
) -> StateDict:
    """A copy of one parameter's saved state, in the form that `program` needs."""
    try:
        if not isinstance(saved, Mapping):
            raise ValueError(f"it is a {type(saved).__name__}; it must be a dict")
        state = {
            key: _copied(key, x, param, program, is_packed=f"{key}{SCALES[4]}" in saved)
            for key, x in saved.items()
            if x is not None
        }
        _load_scales(state, local(param))
        _check_tensors(state, local(param), program)
        if state.keys() - {STEP, PARAM + CORRECTION}:
            _check_complete(state, program)
            for stage in program.stages:
                stage.check(state, param, group)
            complete_state(program, param, state)
        spread_state(program, param, state)
    except ValueError as error:
        raise ValueError(f"the checkpoint does not fit parameter {param_key!r}: {error}") from error
    return state


def is_version_1(saved: Mapping[str, Any]) -> bool:
    # A flattened distributed checkpoint loses the version, but not the label.
    return not saved[LABEL] and saved.get(VERSION_KEY, 1) == 1


def mark_absolute_z(state: StateDict, program: Program) -> None:
    """Version 1 held z itself, where the built-in rules now hold z − p."""
    if "z" in state and any(slot.init is no_offset for slot in program.slots):
        state[ABSOLUTE_Z] = 1.0


def _copied(key: str, value: Any, param: Tensor, program: Program, *, is_packed: bool) -> Any:
    """This rank's own copy of an entry."""
    if not isinstance(value, Tensor):
        return copy.deepcopy(value)
    if is_sharded(value) and value.ndim:
        if value.shape != param.shape and not (is_packed or key.endswith(SCALE)):
            raise ValueError(f"{key!r} has shape {tuple(value.shape)}, not {tuple(param.shape)}")
        value = local_like(param, value) if is_sharded(param) else whole(value)
    elif is_sharded(param) and key in program.keys and value.shape[:1] == param.shape[:1]:
        value = cut_like(param, value)
    value = whole(value)
    dtype = wide_dtype(param.device) if value.dtype is torch.float64 else value.dtype
    if key.endswith(CORRECTION) and dtype is torch.int32:  # See `saved_state`.
        dtype = torch.int16
    return value.to(param.device, dtype, copy=True).detach().to_dense()


def _check_complete(state: StateDict, program: Program) -> None:
    for slot in (*program.slots, *program.scalar_slots):
        if slot.name not in state and not slot.optional:
            raise ValueError(f"its state lacks {slot.name!r}")


def _check_tensors(state: StateDict, param: Tensor, program: Program) -> None:
    for slot in program.scalar_slots:
        value = state.get(slot.name, 0)
        if isinstance(value, Tensor):
            is_number = value.numel() == 1 and not value.is_complex()
        else:
            is_number = isinstance(value, numbers.Real)
        if not is_number:
            raise ValueError(f"{slot.name!r} must be one number")
        if slot.name == STEP and not 0 <= value < float("inf"):
            raise ValueError(f"{STEP!r} is {float(value)}; it must be a count")
    held = {**state, PARAM: param}
    declared = {slot.name for slot in (*program.slots, *program.scalar_slots)}
    for name in (slot.name for slot in program.slots if slot.name in held):
        for key in (name + suffix for suffix in ("", CORRECTION, *SCALES.values())):
            if key in held and not isinstance(held[key], Tensor):
                raise ValueError(f"{key!r} is a {type(held[key]).__name__}; it must be a tensor")
        storage = found_format(held, name)
        if isinstance(storage, Corrected):
            known = storage.dtype.itemsize == 2 and storage.correction in (torch.int8, torch.int16)
        elif isinstance(storage, BlockScaled):
            known = storage.dtype in _CODE_DTYPES
        elif any(name + suffix in held.keys() - declared for suffix in SCALES.values()):
            known = False  # torch's loader turns codes into floats.
        else:  # A frozen parameter may have any dtype.
            is_real = held[name].is_floating_point() and not param.is_complex()
            is_complex = held[name].is_complex() and param.is_complex()
            known = is_real or is_complex or held[name].dtype is param.dtype
        if not known:
            raise ValueError(f"{name!r} is {held[name].dtype}, in no format that fits")
        for part in storage.parts:
            found, expected = held[name + part.suffix].shape, part_shape(part, param)
            if found != expected:
                raise ValueError(
                    f"{name + part.suffix!r} has shape {tuple(found)}; it must be {tuple(expected)}"
                )


def add_label(
    group: dict[str, Any], entries: Sequence[StateDict], kind: str, *, torch_has_kind: bool
) -> None:
    """Label a saved group, unless torch's optimizer of that kind would read it rightly."""
    label: dict[str, Any] = {"fits": kind, "8-bit": any(map(_block_scaled, entries))}
    if torch_has_kind and not (label["8-bit"] or group["palm"]):  # PaLM's v is stored unbiased.
        return
    for name in _NOTED_SCALARS:
        values = [float(entry.pop(name)) if name in entry else None for entry in entries]
        if known := set(values) - {None}:
            # One number also serves a reader that groups the tensors otherwise, as FSDP1 does.
            label[name] = known.pop() if len(known) == 1 else values
    group["weight_decay"] = (group["weight_decay"], label)
    if torch_has_kind:  # Such a checkpoint is likely to reach torch, which then refuses it at once.
        group["params"] = [*group["params"], *group["params"][-1:]]


def _unlabelled(group: Mapping[str, Any]) -> dict[str, Any]:
    """A saved group with its plain settings, and its label, which may be empty, under `LABEL`."""
    match group.get("weight_decay"):
        case (decay, {"fits": str()} as label):
            params = list(group["params"])
            if params[-1:] == params[-2:-1]:
                del params[-1:]
            return {**group, "weight_decay": decay, "params": params, LABEL: label}
    return {**group, LABEL: {}}


def check_label(label: Mapping[str, Any], kind: str, entries: Sequence[Any]) -> None:
    if label.get("fits", kind) != kind:
        raise ValueError(
            f"the checkpoint holds the state of {label['fits']}; it must hold that of {kind}"
        )
    # A distributed checkpoint is copied into the state that the optimizer has, whatever its format.
    stepped = [x for x in entries if isinstance(x, dict) and len(x) > 1]
    if label.get("8-bit") and stepped and not any(map(_block_scaled, stepped)):
        raise ValueError(
            "the checkpoint's 8-bit or 4-bit state has lost its scales; build the optimizer with "
            "its state_dtype before torch.distributed.checkpoint loads it"
        )


def with_noted_scalars(label: Mapping[str, Any], entries: list[Any]) -> list[Any]:
    """The parameters' saved states, with what the label keeps for them."""
    for name in _NOTED_SCALARS:
        noted = label.get(name)
        values = noted if isinstance(noted, list) else [noted] * len(entries)
        if len(values) != len(entries):
            raise ValueError(f"the checkpoint has {len(values)} of {name!r}, not {len(entries)}")
        entries = [
            {**entry, name: value} if isinstance(entry, Mapping) and entry else entry
            for entry, value in zip(entries, values, strict=True)
        ]
    return entries


def _with_saved_scales(state: StateDict, param: Tensor) -> StateDict:
    """Codes and scales, row by row where rows are whole spans, or else one for each element.

    In memory, scales and packed codes are a flat vector for each shard, which could not be cut anew
    for other ranks.
    """
    saved = dict(state)
    for name, storage in _block_scaled(state).items():
        like = state[name] if storage.bits == 8 else param
        shard, row_length = local(like), math.prod(like.shape[1:])
        for suffix, _, span in (part for part in storage.parts if part.span > 1):
            values = state[name + suffix]
            if row_length % SCALE_SPAN == 0 and has_whole_rows(like):
                by_row = values.view(len(shard), row_length // span)
                saved[name + suffix] = spread_like(like, by_row, (len(like), by_row.shape[1]))
            else:
                values = values.repeat_interleave(span) if suffix else storage.unpacked(values)
                saved[name + suffix] = spread_like(like, values[: shard.numel()].view(shard.shape))
    return saved


def _load_scales(state: StateDict, shard: Tensor) -> None:
    """Bring the scales and packed codes of one shard's loaded state back to flat vectors."""
    for name, storage in _block_scaled(state).items():
        key = name + SCALES[storage.bits]
        codes, scales = state[name], state[key]
        if codes.shape == scales.shape == shard.shape:
            unpacked, repeated = codes.reshape(-1), scales.reshape(-1)
            codes, scales = storage.packed(unpacked), repeated[::SCALE_SPAN].clone()
            if not torch.equal(_repeated(scales, len(unpacked)), repeated):
                # The shard now starts within a span, so its values are coded afresh.
                storage.encode([codes, scales], storage.scaled(unpacked, repeated.float()), None)
            state[name] = codes.view(part_shape(storage.parts[0], shard))
        elif storage.bits == 4 and codes.shape[:1] == shard.shape[:1]:
            state[name] = codes.reshape(-1)
        state[key] = scales.reshape(-1)


def _block_scaled(state: StateDict) -> dict[str, BlockScaled]:
    """The state that is held as codes, by name."""
    return {
        name: BlockScaled(value.dtype, bits)
        for name, value in state.items()
        for bits, suffix in SCALES.items()
        if isinstance(value, Tensor)
        and value.dtype in _CODE_DTYPES
        and isinstance(state.get(f"{name}{suffix}"), Tensor)
    }


def _repeated(scales: Tensor, length: int) -> Tensor:
    return scales.repeat_interleave(SCALE_SPAN)[:length]
