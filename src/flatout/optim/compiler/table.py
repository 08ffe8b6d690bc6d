"""What a launch is made of: tiles, and a table with a row of 64-bit words for each tensor."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum

import torch

from flatout.optim.compiler.program import Program
from flatout.optim.executor.formats import BlockScaled, Corrected
from flatout.runtime.integers import ceil_div, round_up

NO_GRADIENT = -1  # In place of a gradient's address. An empty tensor's may be 0.
_LIGHT_OPERATIONS = 16  # AdamW has 13, and NAdam 17.


@dataclass(frozen=True)
class Tile:
    block: int  # Elements for each program.
    warps: int

    @property
    def slice(self) -> int:
        """Elements for each turn of the loop over a ragged block: two a thread."""
        return self.warps * 32 * 2


def choose_tile(program: Program) -> Tile:
    """Light rules need large blocks to keep enough bytes in flight. Heavy ones need occupancy.

    The comments give shares of the memory ceiling on an H200, against the next best tile.
    """
    is_one_pass = len(program.rounds) == 1
    formats = [slot.format for slot in program.slots]
    if any(isinstance(each, BlockScaled) for each in formats):
        return Tile(512, 2)  # AdamW with ECC weights: 84%, against 83% at 1024 and 4 warps.
    if any(isinstance(each, Corrected) for each in formats):
        return Tile(1024, 4)  # AdamW: 93%, against 90% at 2048.
    if len(formats) == 1:
        return Tile(4096, 4)  # SGD in bf16: 100%, against 98% with 8 warps.
    if all(each.is_exact for each in formats):
        return Tile(1024 if is_one_pass else 2048, 4)  # AdamW: 100%, against 99%.
    if sum(bool(x.elementwise and x.args) for x in program.rounds[-1].nodes) <= _LIGHT_OPERATIONS:
        return Tile(2048, 4)  # AdamW in bf16: 99%, against 96% at 1024.
    return Tile(512, 2) if is_one_pass else Tile(1024, 4)  # NAdam: 97%, against 93% at 2048.


def lanes_for(dtypes: Iterable[torch.dtype]) -> int:
    """How many neighbours a thread takes: 16 bytes' worth of the widest dtype."""
    return 16 // max(dtype.itemsize for dtype in dtypes)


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
