"""Launch settings for a pass."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from flatout.optim.compiler.program import Program
from flatout.optim.executor.formats import BlockScaled, Corrected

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
