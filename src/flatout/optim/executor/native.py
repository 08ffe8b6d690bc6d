"""Runs a program on the CPU as loops in C, which the machine's compiler builds when first used."""

from __future__ import annotations

import struct
import weakref
from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor

from flatout.optim.compiler import c_source
from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Buffer, Program
from flatout.optim.compiler.table import Column, Columns
from flatout.optim.executor.runner import Gradients, Operands, Scalar, fill_table
from flatout.runtime import native
from flatout.runtime.integers import ceil_div
from flatout.runtime.precision import wide_dtype, working_dtype

_BLOCKS_PER_THREAD = 8  # With fewer, waking another thread costs more than it saves.
# They outlive a runner, since sparse gradients get a new one for each step.
_functions: weakref.WeakKeyDictionary[Program, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def can_run(program: Program, device: torch.device) -> bool:
    return (
        device.type == "cpu"
        and wide_dtype(device) is torch.float64
        and c_source.is_vectorisable(program)
        and native.is_chosen()
    )


class NativeRunner:
    """Keeps the GPU's table for a batch, and beside it a row of all its scalars for each tensor."""

    def __init__(self, program: Program, operands: Operands) -> None:
        self._program = program
        self._dtypes = working_dtype(operands.dtype), operands.grad_dtype
        self._positions = c_source.scalar_positions(program)
        self._functions = _functions.setdefault(program, {})
        if not self._functions:
            library = native.build(c_source.scalars_source(program))
            rounds = range(len(program.rounds))
            self._functions |= {index: library[f"compute_scalars_{index}"] for index in rounds}
        self._stored = operands.stored  # The table has only their addresses.

        rows = len(operands.lengths)
        blocks = sum(ceil_div(length, c_source.BLOCK) for length in operands.lengths)
        sums = max(len(current.sums) for current in program.rounds)
        self._most_threads = max(blocks // _BLOCKS_PER_THREAD, 1)
        self._words = fill_table(Columns(program), operands, c_source.BLOCK)
        self._scalars, self._partials, self._sums = (
            torch.zeros(shape, dtype=torch.float64, device=operands.device)
            for shape in ((rows, len(self._positions)), blocks * sums, rows * sums)
        )
        addresses = map(Tensor.data_ptr, (self._words, self._scalars, self._partials, self._sums))
        self._tables = struct.pack("6q", rows, blocks, *addresses)  # `struct batch` in `loops.c`.
        self._grad_column = self._words.numpy()[:, Column.GRAD]
        self._grad_addresses = b""

    def begin(self, grads: Gradients, hypers: Mapping[Node, Scalar]) -> bool:
        overflow = self._program.trace.overflow
        if overflow is not None and hypers[overflow.args[0]]:
            return False
        if grads.addresses != self._grad_addresses:
            self._grad_column[:] = memoryview(grads.addresses).cast("q")
            self._grad_addresses = grads.addresses
        self.compute_scalars(0, hypers)
        return True

    def compute_scalars(self, index: int, totals: Mapping[Node, Scalar]) -> None:
        given = self._program.rounds[index].given_scalars
        packed = struct.pack(f"{len(given)}d", *map(totals.__getitem__, given))
        self._functions[index](self._tables, packed)

    def scalar(self, node: Node) -> Tensor:
        return self._scalars[:, self._positions[node]]

    def make_pass(self, index: int, buffers: Mapping[Buffer, Tensor]) -> None:
        stacks = [buffers[buffer] for buffer in self._program.rounds[index].buffers]
        key = (index, *self._dtypes, tuple([stack.dtype for stack in stacks]))
        if key not in self._functions:
            source = c_source.pass_source(self._program, *key)
            self._functions[key] = native.build(source).make_pass
        packed = struct.pack(f"{len(stacks)}q", *map(Tensor.data_ptr, stacks))
        self._functions[key](self._tables, packed, min(torch.get_num_threads(), self._most_threads))

    def local_sums(self, index: int) -> Tensor:
        return self._sums[: len(self._scalars) * len(self._program.rounds[index].sums)]

    def end(self) -> None:
        pass
