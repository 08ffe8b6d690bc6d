"""Which device a measurement was taken on, and with what software."""

import importlib.metadata
from dataclasses import dataclass

import torch

from flatout.runtime.backend import triton_installed
from flatout.runtime.device import device_facts


@dataclass(frozen=True, order=True)
class Card:
    """`chip` is `cpu`, or a compute capability with its multiprocessors if known: `sm90x132`."""

    name: str
    chip: str

    def stands_for(self, other: "Card") -> bool:
        """Whether timings from this card hold for `other`, as an H100's do for an H200."""
        return self.chip in (other.chip, other.chip.partition("x")[0])


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type.upper(), device.type)
    facts = device_facts(device)
    maker = "sm" if facts.is_nvidia else "amd"  # torch gives an MI250 an H100's capability.
    return Card(facts.name, "{}{}{}x{}".format(maker, *facts.capability, facts.multiprocessors))


def software() -> str:
    triton = f" triton {importlib.metadata.version('triton')}" if triton_installed() else ""
    return f"torch {torch.__version__}{triton}"
