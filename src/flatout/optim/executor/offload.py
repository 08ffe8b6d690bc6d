"""State in pinned host memory, and the copies that take it through the GPU during a pass.

A pass is cut into chunks. While the kernel works on one, the next is copied up and the last is
copied down, each on a stream of its own, so both directions of the link stay busy. The kernel is
the usual one: it is given a table whose addresses lead to the copies.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from flatout.optim.compiler.program import Program, Round
from flatout.optim.compiler.table import NO_GRADIENT, Column, Columns
from flatout.optim.executor.formats import flat
from flatout.optim.executor.runner import Operands
from flatout.runtime.cache import cached
from flatout.runtime.device import is_capturing
from flatout.runtime.integers import ceil_div, round_up

_CHUNKS_IN_FLIGHT = 3
# In elements. The link idles in one direction during the first chunk and the last, and each chunk
# costs the host a few calls.
_LEAST_CHUNK, _LARGEST_CHUNK = 2**20, 2**22
# The kernel reads and writes smaller pieces where they lie, which spares the host their copies.
_LEAST_COPIED = 2**17


def offloaded(tensor: Tensor) -> Tensor:
    """A copy of gapless `tensor` in host memory, laid out alike."""
    if tensor.is_cpu:
        return tensor
    return torch.empty_like(tensor, device="cpu", pin_memory=tensor.is_cuda).copy_(tensor)


def is_offloaded(tensor: Tensor, device: torch.device) -> bool:
    """Whether `tensor` lies where `offloaded` puts one from `device`."""
    return tensor.is_cpu and (device.type != "cuda" or not tensor.numel() or tensor.is_pinned())


class _Copy(NamedTuple):
    row: int
    key: str
    host: Tensor  # As bytes.
    place: slice  # In the staging memory.


class Pipeline:
    """A batch's chunks. A piece is what one tensor has in one chunk, and gets a row of its own."""

    def __init__(
        self,
        program: Program,
        operands: Operands,
        block: int,
        upload: Callable[[Tensor, torch.device], Tensor],
    ) -> None:
        self._device = device = operands.device
        self._grad_addresses = memoryview(b"").cast("q")
        blocks = [ceil_div(length, block) for length in operands.lengths]
        total = sum(blocks)
        elements = min(max(total * block // 16, _LEAST_CHUNK), _LARGEST_CHUNK)
        self._chunk = chunk = round_up(min(ceil_div(elements, block), total), 16)
        self._copies: list[list[_Copy]] = [[] for _ in range(ceil_div(total, chunk))]

        # Each offloaded part has a ring in the staging memory, in which blocks take turns.
        ring = min(len(self._copies), _CHUNKS_IN_FLIGHT) * chunk
        rings: dict[str, tuple[int, int]] = {}  # Where it starts, and a block's bytes.
        self._staging_bytes = 0
        for slot in program.slots:
            for key, part in zip(slot.keys, slot.format.parts, strict=True):
                if slot.is_offloaded:
                    rings[key] = self._staging_bytes, block // part.span * part.dtype.itemsize
                    self._staging_bytes += ring * rings[key][1]

        columns = Columns(program)
        pieces = list(_pieces(blocks, chunk))
        # A piece's row is its tensor's, plus `shifts`, plus the staging address where `staged`.
        shifts, staged = numpy.zeros((2, len(pieces), columns.width), dtype=numpy.int64)
        for piece, (row, first, skipped, count) in enumerate(pieces):
            shifts[piece, Column.FIRST_BLOCK] = -(first // chunk * chunk)
            for key, (origin, size) in rings.items() if count * block >= _LEAST_COPIED else ():
                whole = flat(operands.stored[key][row]).view(torch.uint8)
                host, at = whole[skipped * size :][: count * size], origin + first % ring * size
                self._copies[first // chunk].append(
                    _Copy(row, key, host, slice(at, at + len(host)))
                )
                shifts[piece, columns.addresses[key]] = at - host.data_ptr()
                staged[piece, columns.addresses[key]] = 1

        rows, firsts, _, _ = torch.tensor(pieces, device="cpu").T.contiguous()
        self._rows, firsts, self._shifts, self._staged = (
            upload(words, device)
            for words in (rows, firsts, *map(torch.from_numpy, (shifts, staged)))
        )
        every_block = torch.arange(total, device=device)
        owners = torch.searchsorted(firsts[1:], every_block, right=True, out_int32=True)
        self._owners = owners.split(chunk)
        if device.type == "cuda":
            weakref.finalize(self, _release, device, operands.stored).atexit = False

    def begin(self, grad_addresses: bytes) -> None:
        self._grad_addresses = memoryview(grad_addresses).cast("q")

    def chunks(self, current: Round, table: Tensor) -> Iterator[tuple[Tensor, Tensor, int]]:
        """For each chunk, what its launch needs: a table, its blocks' rows, its first block."""
        module = torch.get_device_module(self._device)
        own, (up, down) = module.current_stream(self._device), _side_streams(self._device)
        # What is stored is fetched too, since a step that overflowed leaves it unwritten.
        stored = {key for slot in current.stores for key in slot.keys}
        fetched = stored.union(*(slot.keys for slot in current.loads.values()))
        staging = torch.empty(self._staging_bytes, dtype=torch.uint8, device=self._device)
        table = table[self._rows].add_(self._shifts).add_(self._staged, alpha=staging.data_ptr())

        up.wait_stream(own)
        down.wait_stream(own)
        vacated: list[Any] = []
        try:
            for index, owners in enumerate(self._owners):
                copies = [
                    (each.host, staging[each.place], each.key in stored)
                    for each in self._copies[index]
                    if each.key in fetched and self._grad_addresses[each.row] != NO_GRADIENT
                ]
                if index >= _CHUNKS_IN_FLIGHT:
                    up.wait_event(vacated[index - _CHUNKS_IN_FLIGHT])
                with module.stream(up):
                    for host, staged, _ in copies:
                        staged.copy_(host, non_blocking=True)
                own.wait_stream(up)
                yield table, owners, index * self._chunk
                down.wait_stream(own)
                with module.stream(down):
                    for host, staged, is_stored in copies:
                        if is_stored:
                            host.copy_(staged, non_blocking=True)
                vacated.append(down.record_event())
        finally:  # The staging memory goes back to this stream's allocator.
            own.wait_stream(up)
            own.wait_stream(down)


def _pieces(blocks: list[int], chunk: int) -> Iterator[tuple[int, int, int, int]]:
    """Each piece's tensor, its first block in the batch and in that tensor, and its blocks."""
    first = 0
    for row, length in enumerate(blocks):
        done = 0
        while done < length:
            count = min(length - done, chunk - first % chunk)
            yield row, first, done, count
            first, done = first + count, done + count


@cached
def _side_streams(device: torch.device) -> tuple[Any, Any]:
    module = torch.get_device_module(device)
    return module.Stream(device), module.Stream(device)


def _release(device: torch.device, tensors: object) -> None:
    """torch's allocator would hand out pinned `tensors` again while a kernel still writes them."""
    if not is_capturing(device):
        torch.cuda.synchronize(device)
