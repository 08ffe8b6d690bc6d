"""Each residual's cosine with every atom, in fp16, to find the few atoms that are worth a look.

A cosine is within `cosine_error` of the truth. So whoever recomputes in float32 all those that come
that near to mattering has the result of a float32 product, at the cost of an fp16 one.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.integers import next_power_of_2, round_up
from flatout.runtime.tuning import Setting
from flatout.sparse_coding.solvers.arithmetic import norm
from flatout.sparse_coding.solvers.iteration import Tiles, product, tile_options
from flatout.sparse_coding.solvers.operands import TILE, descriptor, shared_launch

_LARGE = [Tiles(128, 128, 64, 4, 3), Tiles(128, 128, 64, 8, 3), Tiles(128, 256, 64, 8, 3)]
COSINES = Setting("sparse_coding.cosines", [Tiles(64, 64, 64, 4, 3), *_LARGE])
MOST_FEATURES = 8192  # A row's kernels hold it in registers.
# Unit vectors are stored this much larger, which keeps their entries out of fp16's subnormals.
UNIT_GAIN = tl.constexpr(2.0**7)
_ROW_TILES = tl.constexpr(16)  # So many run side by side, and share each tile of atoms through L2.


def cosine_error(features: int) -> float:
    """Both factors and the result are rounded to 11 bits, and tensor cores truncate their sums."""
    return 3.1 * 2.0**-11 + features * 2.0**-23


def row_options(features: int) -> dict[str, int]:
    """For a kernel that holds a row, and reads `GROUP` vectors of its length at a time."""
    width = max(next_power_of_2(features), 32)
    warps = min(max(width // 256, 1), 16)
    group = min(max(1024 * warps // width, 1), 8)
    return {"FEATURES": features, "WIDTH": width, "GROUP": group, "num_warps": warps}


class Screen(NamedTuple):
    """Buffers for some rows, padded to whole tiles."""

    directions: Tensor  # [rows, features]: the residuals, from `store_direction`.
    cosines: Tensor  # [rows, atoms]
    peaks: Tensor | None  # [rows, tiles]: the largest magnitude in each tile of cosines.

    @staticmethod
    def allocate(atoms: Tensor, rows: int, *, with_peaks: bool = False) -> "Screen":
        rows, (count, features) = round_up(rows, TILE), atoms.shape
        tiles = count // COSINES.on(atoms.device).columns
        peaks = atoms.new_empty(rows, tiles) if with_peaks else None
        return Screen(atoms.new_zeros(rows, features), atoms.new_empty(rows, count), peaks)

    def measure(self, atoms: Tensor) -> None:
        tiles = COSINES.on(atoms.device)
        rows, count = self.cosines.shape
        shared_launch(cosines_kernel, **tile_options(tiles))(
            atoms, self.peaks,
            descriptor(self.directions, tiles.rows, tiles.depth),
            descriptor(atoms, tiles.columns, tiles.depth),
            descriptor(self.cosines, tiles.rows, tiles.columns),
            rows // tiles.rows, count // tiles.columns, atoms.shape[1],
            grid=(rows // tiles.rows * (count // tiles.columns),),
        )  # fmt: skip


def narrowed(atoms: Tensor) -> Tensor:
    """`[K, d]`, no longer than 1, as `Screen` takes them."""
    count, features = atoms.shape
    shape = round_up(count, 2 * TILE), round_up(features, TILE // 2)
    padded = atoms.new_zeros(shape, dtype=torch.float16)
    torch.mul(atoms, UNIT_GAIN.value, out=padded[:count, :features])
    return padded


@triton.jit
def store_direction(
    directions_ptr: tl.tensor, row: tl.tensor, residual: tl.tensor, FEATURES: tl.constexpr
) -> tl.tensor:
    """Returns the residual's norm."""
    feature = tl.arange(0, residual.shape[0])
    length = tl.sum(norm(residual))
    direction = tl.where(length > 0, residual / length, 0.0) * UNIT_GAIN
    padded: tl.constexpr = (FEATURES + 63) // 64 * 64
    tl.store(directions_ptr + row * padded + feature, direction, feature < FEATURES)
    return length


@triton.jit(do_not_specialize=["row_tiles"])
def cosines_kernel(
    atoms_ptr: tl.tensor,
    peaks_ptr: tl.tensor,
    directions: tl.tensor_descriptor,
    atoms: tl.tensor_descriptor,
    cosines: tl.tensor_descriptor,
    row_tiles: tl.tensor,
    atom_tiles: tl.tensor,
    features: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`atoms_ptr` only tells the launch its device."""
    tile = tl.program_id(0)
    row_tile, atom_tile = tl.swizzle2d(
        tile // atom_tiles, tile % atom_tiles, row_tiles, atom_tiles, _ROW_TILES
    )
    row, column = row_tile * ROWS, atom_tile * COLUMNS
    total = product(
        directions, None, atoms, None, row, column, 0, features, ROWS, COLUMNS, DEPTH, True
    )
    total *= 1 / (UNIT_GAIN * UNIT_GAIN)
    cosines.store([row, column], total.to(tl.float16))
    if peaks_ptr is not None:
        places = (row + tl.arange(0, ROWS)) * atom_tiles + atom_tile
        tl.store(peaks_ptr + places, tl.max(tl.abs(total), 1))
