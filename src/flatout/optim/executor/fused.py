"""Runs a program as Triton kernels. Importing this module imports Triton."""

from __future__ import annotations

import hashlib
import linecache
import math
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from flatout.optim.compiler import kernels
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Buffer, Program
from flatout.optim.compiler.source import pass_source, scalar_source, writer_source
from flatout.optim.compiler.table import Column, Columns, lanes_for, tile_setting
from flatout.optim.executor.offload import Pipeline
from flatout.optim.executor.runner import Gradients, Operands, Scalar, fill_table
from flatout.optim.executor.stages import Outer
from flatout.runtime.cache import cached
from flatout.runtime.compiling import rehearsing
from flatout.runtime.device import is_capturing
from flatout.runtime.integers import ceil_div
from flatout.runtime.launch import Launch

_WORDS_PER_LAUNCH = 128


class FusedRunner:
    """Keeps a batch's table on the device. Only the gradients' addresses are ever sent again."""

    def __init__(self, program: Program, operands: Operands) -> None:
        self._program = program
        self._operands = operands
        self._device = device = operands.device
        self._columns = Columns(program)
        self._tile = tile_setting(program).on(device)
        self._blocks = sum(ceil_div(length, self._tile.block) for length in operands.lengths)
        self._given = [current.given_scalars for current in program.rounds]
        self._launches: dict[Hashable, Any] = {}

        self._table = upload(fill_table(self._columns, operands, self._tile.block), device)
        self._doubles = self._table.view(torch.float64)
        # The tensor that each block belongs to: the last that starts at or before it.
        self._row_of_block = torch.searchsorted(
            self._table[1:, Column.FIRST_BLOCK].contiguous(),
            torch.arange(self._blocks, device=device),
            right=True,
            out_int32=True,
        )
        sums = max(len(current.sums) for current in program.rounds)
        self._partials = torch.empty(self._blocks * sums, dtype=torch.float32, device=device)
        self._collected: Tensor | None = None
        self._grad_addresses = b""
        self.grad_table = self._table
        self._captured_grad_tables: set[Tensor] = set()
        self._pipeline: Pipeline | None = None
        if self._blocks and any(slot.is_offloaded for slot in program.slots):
            self._pipeline = Pipeline(program, operands, self._tile.block, upload)

    def begin(self, grads: Gradients, hypers: Mapping[Node, Scalar]) -> bool:
        addresses, capturing = grads.addresses, is_capturing(self._device)
        if addresses != self._grad_addresses:
            words = torch.frombuffer(bytearray(addresses), dtype=torch.int64)
            self.grad_table = upload(words, self._device)
            # A captured upload has not happened, so no other step may count on it.
            self._grad_addresses = b"" if capturing else addresses
        if capturing:  # The graph will read this table for as long as it lives.
            self._captured_grad_tables.add(self.grad_table)
        if self._pipeline is not None:
            self._pipeline.begin(addresses)
        self.compute_scalars(0, hypers)
        return True

    def compute_scalars(self, index: int, totals: Mapping[Node, Scalar]) -> None:
        given = list(map(totals.__getitem__, self._given[index]))
        collected, self._collected = self._collected, None
        tensors = [
            self._table,
            self.grad_table,
            self._partials if collected is None else collected,
        ]
        key: Hashable = index
        numbers: list[Any] = given
        if set(map(type, given)) - {float}:
            numbers = [value for value in given if not isinstance(value, Tensor)]
            tensors += (value for value in given if isinstance(value, Tensor))
            key = (index, *(getattr(value, "dtype", None) for value in given))
        if key not in self._launches:
            pointed = {node for node in self._given[index] if isinstance(totals[node], Tensor)}
            source = scalar_source(
                self._program,
                self._columns,
                self._tile,
                index,
                pointed,
                collected=collected is not None,
            )
            self._launches[key] = Launch(
                _define(source, "optimizer_scalars"),
                (len(self._operands.lengths),),
                num_warps=8 if index and self._program.rounds[index - 1].sums else 1,
            )
        self._launches[key].run(tensors, *numbers)

    def scalar(self, node: Node) -> Tensor:
        return self._doubles[:, self._columns.carried[node]]

    def make_pass(self, index: int, buffers: Mapping[Buffer, Tensor | Outer]) -> None:
        if not self._blocks:
            return
        current = self._program.rounds[index]
        stacks, rights, outers = [], [], {}
        sizes: list[int] = []
        for buffer in current.buffers:
            stack = buffers[buffer]
            if isinstance(stack, Outer):
                outers[buffer] = run = math.gcd(
                    stack.right.shape[-1], lanes_for([stack.left.dtype])
                )
                rights.append(stack.right)
                sizes += (stack.left.shape[-2], stack.right.shape[-1] // run)
                stack = stack.left
            stacks.append(stack)
        stacks += rights
        key = ("pass", index, *outers.items(), *[(x.dtype, x.data_ptr() % 16) for x in stacks])
        if key not in self._launches:
            self._launches[key] = self._pass_launch(index, stacks, outers)
        launch = self._launches[key]
        if self._pipeline is None or rehearsing():
            launch.run((self._table, self._row_of_block, self._partials, *stacks), *sizes)
            return
        for table, owners, first in self._pipeline.chunks(current, self._table):
            partials = self._partials[first * len(current.sums) :]
            launch.run((table, owners, partials, *stacks), *sizes, programs=len(owners))

    def _pass_launch(self, index: int, stacks: list[Tensor], outers: dict[Buffer, int]) -> Launch:
        current, grad_dtype = self._program.rounds[index], self._operands.grad_dtype
        slots = [*current.loads.values(), *current.stores]
        dtypes = [part.dtype for slot in slots for part in slot.format.parts]
        lanes = lanes_for([grad_dtype, *dtypes, *(stack.dtype for stack in stacks)])
        if any(stack.data_ptr() % 16 for stack in stacks):
            lanes = 1
        source = pass_source(
            self._program, self._columns, self._tile, index, grad_dtype, lanes, outers
        )
        kernel = _define(source, "optimizer_pass")
        return Launch(kernel, (self._blocks,), num_warps=self._tile.warps)

    def local_sums(self, index: int) -> Tensor:
        shape = (len(self._operands.lengths), len(self._program.rounds[index].sums))
        if ("sums", index) not in self._launches:
            self._launches["sums", index] = Launch(
                kernels.collect_sums_kernel,
                shape,
                WIDTH=self._columns.width,
                SUMS=shape[1],
                BLOCK=self._tile.block,
                num_warps=8,
            )
        self._collected = torch.empty(shape, dtype=torch.float64, device=self._device)
        self._launches["sums", index](self._table, self._partials, self._collected)
        return self._collected

    def end(self) -> None:
        self._collected = None


def upload(words: Tensor, device: torch.device) -> Tensor:
    """A copy of int64 `words` on the device. CUDA queues up to 64 KB without waiting for it."""
    if is_capturing(device):
        return upload_as_arguments(words, device)
    return words.to(device, non_blocking=True)


def upload_as_arguments(words: Tensor, device: torch.device) -> Tensor:
    """A graph keeps its kernels' arguments, where a copy would need host memory for ever."""
    padded = words.view(-1).tolist() + [0] * (-words.numel() % _WORDS_PER_LAUNCH)
    target = torch.empty(len(padded), dtype=torch.int64, device=device)
    launch = Launch(_define(writer_source(_WORDS_PER_LAUNCH), "write_words"), num_warps=1)
    for start in range(0, len(padded), _WORDS_PER_LAUNCH):
        launch(target[start:], *padded[start : start + _WORDS_PER_LAUNCH])
    return target[: words.numel()].view(words.shape)


@cached
def _define(source: str, name: str) -> Any:
    """The kernel `name` of generated source, which sees everything in `kernels`."""
    filename = f"<flatout {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    # Triton reads a kernel's source through `inspect`, which looks here.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    namespace = dict(vars(kernels))
    exec(compile(source, filename, "exec", dont_inherit=True), namespace)
    return namespace[name]
