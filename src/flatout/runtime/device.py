"""Facts about a device, from which launch settings are computed."""

import functools
from dataclasses import dataclass

import torch

from flatout.runtime.private import raw_stream


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    capability: tuple[int, int]
    multiprocessors: int
    shared_memory_bytes: int  # The most that one program may ask for.
    l2_bytes: int
    memory_bytes: int
    is_nvidia: bool = True  # torch calls AMD's cards "cuda" too, and gives them a capability.


# The interpreter gets a Hopper card's facts, so that it walks the same code paths.
_interpreter_facts = DeviceFacts("interpreter", (9, 0), 132, 232_448, 50 << 20, 80 << 30)


def device_facts(device: torch.device) -> DeviceFacts:
    """What kernels may assume about `device`."""
    if device.type != "cuda":
        return _interpreter_facts
    return _cuda_facts(torch.cuda.current_device() if device.index is None else device.index)


def is_capturing(device: torch.device) -> bool:
    """Whether work sent to `device` is being recorded into a CUDA graph."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def stream_id(device: torch.device) -> int:
    """The current stream's handle, to key scratch memory that two streams must not share."""
    return raw_stream(device.index) if device.type == "cuda" else 0


def synchronize(device: torch.device) -> None:
    """Wait for all work on `device`, on every stream."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type != "cpu":
        torch.accelerator.synchronize(device)


@functools.cache
def _cuda_facts(index: int) -> DeviceFacts:
    card = torch.cuda.get_device_properties(index)
    return DeviceFacts(
        name=card.name,
        capability=(card.major, card.minor),
        multiprocessors=card.multi_processor_count,
        shared_memory_bytes=getattr(
            card, "shared_memory_per_block_optin", card.shared_memory_per_block
        ),
        l2_bytes=card.L2_cache_size,
        memory_bytes=card.total_memory,
        is_nvidia=torch.version.hip is None,
    )
