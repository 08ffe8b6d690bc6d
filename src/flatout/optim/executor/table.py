"""The table through which one launch finds many tensors: a row of 64-bit words for each."""

import itertools
from enum import IntEnum

import numpy
import torch
from torch import Tensor

from flatout.optim.compiler.program import Program
from flatout.optim.executor.runner import Operands
from flatout.optim.executor.tiles import choose_tile
from flatout.runtime.integers import ceil_div, round_up


class Column(IntEnum):
    """The words that every row starts with. The first four are written anew on every step."""

    LIVE_LENGTH = 0  # The length, or -1 if this step passes the tensor over.
    IS_ALIGNED = 1
    GRAD = 2
    NOISE_KEY = 3
    FIRST_BLOCK = 4
    STACK_OFFSET = 5
    LENGTH = 6
    ADDRESS_BITS = 7  # All the lasting addresses, OR-ed, to tell whether all are aligned.
    SEED = 8
    WHOLE_LENGTH = 9  # This and the next tell a shard's place in its tensor.
    FIRST_ELEMENT = 10


class Columns:
    """Where a program's own values lie in a row, and the tile by which its blocks are counted."""

    def __init__(self, program: Program) -> None:
        self.tile = choose_tile(program)
        free = itertools.count(len(Column))
        self.addresses = {key: next(free) for key in program.keys}
        # Coefficients are fp32, two to a word, so they are counted in half words.
        words = [next(free) for _ in range(ceil_div(len(program.coefficients), 2))]
        self.coefficients = {
            node: 2 * words[0] + position for position, node in enumerate(program.coefficients)
        }
        self.scalar_addresses = {slot.name: next(free) for slot in program.scalar_slots}
        self.measures = {node: next(free) for node in program.measures}
        self.carried = {node: next(free) for node in program.carried}
        self.width = round_up(next(free), 4)  # Rows do not share a 32-byte sector.


def fill_table(columns: Columns, operands: Operands) -> Tensor:
    lengths = numpy.array(operands.lengths, dtype=numpy.int64)
    blocks = -(-lengths // columns.tile.block)
    table = numpy.zeros((len(lengths), columns.width), dtype=numpy.int64)
    table[:, Column.LENGTH] = lengths
    table[:, Column.FIRST_BLOCK] = blocks.cumsum() - blocks
    table[:, Column.STACK_OFFSET] = lengths.cumsum() - lengths
    table[:, Column.WHOLE_LENGTH] = operands.whole_lengths
    table[:, Column.FIRST_ELEMENT] = operands.first_elements
    table[:, Column.SEED] = operands.seeds
    for key, column in (columns.addresses | columns.scalar_addresses).items():
        table[:, column] = [tensor.data_ptr() for tensor in operands.stored[key]]
    for column in columns.addresses.values():
        table[:, Column.ADDRESS_BITS] |= table[:, column]
    for node, column in columns.measures.items():
        table.view(numpy.float64)[:, column] = operands.measures[node]
    return torch.from_numpy(table)
