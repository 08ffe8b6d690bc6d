"""The label by which a saved group says what it fits, and keeps other readers from using it.

`torch.optim` passes unknown keys by, and `torch.distributed.checkpoint` cannot load a checkpoint
that lacks a key which today's would have. So the label is no key of its own: `weight_decay`, with
which every optimizer computes, is saved as `(value, label)`.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from flatout.optim.executor.formats import StateDict
from flatout.optim.saved_scales import block_scaled

LABEL = "flatout_label"  # Where `unlabelled` puts it.
ABSOLUTE_Z = "absolute_z"  # Marks a z of version 1, until the weights are there to subtract.
# State that version 1 lacks, and that is therefore saved in the label.
NOTED_SCALARS = (
    ABSOLUTE_Z,
    "interpolation",
)


def add_label(
    group: dict[str, Any], entries: Sequence[StateDict], kind: str, *, torch_has_kind: bool
) -> None:
    """Label a saved group, unless torch's optimizer of that kind would read it rightly."""
    label: dict[str, Any] = {"fits": kind, "8-bit": any(map(block_scaled, entries))}
    if torch_has_kind and not (label["8-bit"] or group["palm"]):  # PaLM's v is stored unbiased.
        return
    for name in NOTED_SCALARS:
        values = [float(entry.pop(name)) if name in entry else None for entry in entries]
        if known := set(values) - {None}:
            # One number also serves a reader that groups the tensors otherwise, as FSDP1 does.
            label[name] = known.pop() if len(known) == 1 else values
    group["weight_decay"] = (group["weight_decay"], label)
    if torch_has_kind:  # Such a checkpoint is likely to reach torch, which then refuses it at once.
        group["params"] = [*group["params"], *group["params"][-1:]]


def unlabelled(group: Mapping[str, Any]) -> dict[str, Any]:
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
    if label.get("8-bit") and stepped and not any(map(block_scaled, stepped)):
        raise ValueError(
            "the checkpoint's 8-bit state has lost its scales; build the optimizer with "
            "state_dtype=torch.int8 before torch.distributed.checkpoint loads it"
        )


def with_noted_scalars(label: Mapping[str, Any], entries: list[Any]) -> list[Any]:
    """The parameters' saved states, with what the label keeps for them."""
    for name in NOTED_SCALARS:
        noted = label.get(name)
        values = noted if isinstance(noted, list) else [noted] * len(entries)
        if len(values) != len(entries):
            raise ValueError(f"the checkpoint has {len(values)} of {name!r}, not {len(entries)}")
        entries = [
            {**entry, name: value} if isinstance(entry, Mapping) and entry else entry
            for entry, value in zip(entries, values, strict=True)
        ]
    return entries
