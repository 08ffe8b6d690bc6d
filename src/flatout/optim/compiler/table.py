"""What a launch is made of: tiles, and a table with a row of 64-bit words for each tensor."""

import itertools
from collections.abc import Iterable
from enum import IntEnum
from typing import NamedTuple

import torch

from flatout.optim.compiler.program import Program
from flatout.optim.executor.formats import BlockScaled, Corrected
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.tuning import Setting

NO_GRADIENT = -1  # In place of a gradient's address. An empty tensor's may be 0.
_LIGHT_OPERATIONS = 16  # AdamW has 13, and NAdam 17.


class Tile(NamedTuple):
    block: int  # Elements for each program.
    warps: int

    @property
    def slice(self) -> int:
        """Elements for each turn of the loop over a ragged block: two a thread."""
        return self.warps * 32 * 2


def _tile_setting(name: str, safe: Tile) -> Setting[Tile]:
    choices = [Tile(512, 2), Tile(1024, 4), Tile(2048, 4), Tile(4096, 4), Tile(4096, 8)]
    return Setting(f"optim.{name}", choices, lambda _: safe)


# Light rules need large blocks to keep enough bytes in flight. Heavy ones need occupancy.
SCALED_STATE = _tile_setting("scaled_state", Tile(512, 2))
CORRECTED = _tile_setting("corrected", Tile(1024, 4))
STATELESS = _tile_setting("stateless", Tile(4096, 4))
EXACT = _tile_setting("exact", Tile(1024, 4))
EXACT_IN_PASSES = _tile_setting("exact_in_passes", Tile(2048, 4))
ROUNDED_LIGHT = _tile_setting("rounded_light", Tile(2048, 4))
ROUNDED_HEAVY = _tile_setting("rounded_heavy", Tile(512, 2))
ROUNDED_IN_PASSES = _tile_setting("rounded_in_passes", Tile(1024, 4))


def tile_setting(program: Program) -> Setting[Tile]:
    is_one_pass = len(program.rounds) == 1
    formats = [slot.format for slot in program.slots]
    if any(isinstance(each, BlockScaled) for each in formats):
        return SCALED_STATE
    if any(isinstance(each, Corrected) for each in formats):
        return CORRECTED
    if len(formats) == 1:
        return STATELESS
    if all(each.is_exact for each in formats):
        return EXACT if is_one_pass else EXACT_IN_PASSES
    if sum(bool(x.elementwise and x.args) for x in program.rounds[-1].nodes) <= _LIGHT_OPERATIONS:
        return ROUNDED_LIGHT
    return ROUNDED_HEAVY if is_one_pass else ROUNDED_IN_PASSES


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
    """Where a program's own values lie in a row."""

    def __init__(self, program: Program) -> None:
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
