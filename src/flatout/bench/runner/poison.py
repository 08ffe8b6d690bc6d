"""Spoiling free memory, where a right answer may lie for a candidate that leaves output unwritten.

The check frees copies of the answer, and so do other candidates and earlier cases.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from flatout.runtime.private import junk_in_new_cpu_tensors

_LARGEST_SMALL_BLOCK = 1 << 20  # CUDA's caching allocator serves more from its other pool.


@contextmanager
def poisoned_memory(device: torch.device) -> Iterator[None]:
    """Inside it, what a new tensor holds is nothing that was computed before."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device).cuda_stream
        sizes = _free_sizes(torch.cuda.memory_snapshot(), device.index, stream)
        poison_blocks((size, device) for size in sizes)
        torch.cuda.synchronize(device)  # Or work on another stream could be overwritten.
    with junk_in_new_cpu_tensors():
        yield


def poison_blocks(sizes: Iterable[tuple[int, torch.device]]) -> None:
    """Leave NaNs and -1s in free blocks of these sizes. All are held at once, so none repeats."""
    blocks = [torch.full((size,), 255, dtype=torch.uint8, device=device) for size, device in sizes]
    del blocks


def _free_sizes(segments: Iterable[Mapping[str, Any]], card: int, stream: int) -> list[int]:
    """Requests that take all that is cached for a stream, each by the block that fits it best."""
    sizes = []
    for segment in segments:
        if (segment["device"], segment["stream"]) != (card, stream):
            continue
        if any(segment["segment_pool_id"]):  # A CUDA graph's, which no other request is given.
            continue
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                continue
            if segment["segment_type"] == "small" and block["size"] > _LARGEST_SMALL_BLOCK:
                sizes += [_LARGEST_SMALL_BLOCK, block["size"] - _LARGEST_SMALL_BLOCK]
            else:
                sizes.append(block["size"])
    return sorted(sizes, reverse=True)
