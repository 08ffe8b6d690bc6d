"""The dictionary, the penalties and the rows, rescaled and padded as the kernels read them."""

from typing import Any, Literal, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from flatout.runtime.cache import cached
from flatout.runtime.device import device_facts
from flatout.runtime.integers import next_power_of_2, round_up
from flatout.runtime.launch import Launch
from flatout.sparse_coding.problem import Problem
from flatout.sparse_coding.solvers.arithmetic import (
    DICTIONARY_GAIN,
    ROW_NORM,
    choose_row_scale,
    floor_power_of_2,
    halves,
    load_constants,
    norm,
)

TILE = 128
ROW_BLOCK = 1024
SMALLEST_SIDE = 64  # Of a Hopper tensor-core instruction.


class Layout(NamedTuple):
    form: Literal["on chip", "gram", "two products"]
    features: int
    atoms: int
    padded_features: int
    padded_atoms: int

    @property
    def gram_gain(self) -> float:
        """The rescaled Gram matrix's entries are below 4 × features, which this brings to 2¹⁵."""
        return 2.0**13 / next_power_of_2(self.features)


class Operands(NamedTuple):
    """Matrices are fp16, `[2, rows, columns]`: high halves, then low."""

    layout: Layout
    largest: Tensor  # The dictionary's largest magnitude, which sets its scale.
    dictionary: Tensor
    gram: Tensor | None


class ScaledChunk(NamedTuple):
    """A chunk's rescaled problem, padded to whole tiles."""

    x: Tensor
    codes: Tensor
    scale: Tensor
    lam: Tensor
    constants: Tensor

    @staticmethod
    def allocate(layout: Layout, count: int, device: torch.device) -> "ScaledChunk":
        features, atoms = layout.padded_features, layout.padded_atoms
        shapes = (count, features), (count, atoms), (count,), (atoms,), (3,)
        buffers = (torch.empty(shape, dtype=torch.float32, device=device) for shape in shapes)
        return ScaledChunk(*buffers)

    def load(self, operands: Operands, problem: Problem, x: Tensor, init: Tensor | None) -> None:
        rescale_penalties(operands.largest, problem, self.lam, self.constants)
        shared_launch(load_rows_kernel, BLOCK=ROW_BLOCK)(
            x, self.codes if init is None else init, int(init is not None),
            self.x, self.codes, self.scale, self.constants, *operands.layout[1:], grid=(len(x),),
        )  # fmt: skip

    def store(self, codes: Tensor) -> None:
        count, atoms = codes.shape
        shared_launch(store_rows_kernel, BLOCK=ROW_BLOCK)(
            codes, self.codes, self.scale, self.constants, atoms, len(self.lam), grid=(count,)
        )


def choose_layout(features: int, atoms: int, device: torch.device) -> Layout:
    sides = [max(next_power_of_2(side), SMALLEST_SIDE) for side in (features, atoms)]
    facts = device_facts(device)
    # Both halves of the dictionary, and as much again for the operands that pass through. Without
    # tensor cores they are widened to fp32, and not even the smallest fits.
    if facts.capability >= (8, 0) and 8 * sides[0] * sides[1] <= facts.shared_memory_bytes:
        return Layout("on chip", features, atoms, *sides)
    padded = round_up(features, TILE), round_up(atoms, TILE)
    # One fp16 Gram matrix loses 6× the accuracy of two products, so it takes both its halves.
    # That doubles its cost, and moves the break-even from K = 2d to K = d.
    return Layout("gram" if padded[1] <= padded[0] else "two products", features, atoms, *padded)


def prepare(dictionary: Tensor) -> Operands:
    layout = choose_layout(dictionary.shape[0], dictionary.shape[1], dictionary.device)
    largest = torch.linalg.vector_norm(dictionary, torch.inf, dtype=torch.float32)
    gain = DICTIONARY_GAIN.value
    split = _split(dictionary, largest, gain, layout.padded_features, layout.padded_atoms)
    if layout.form != "gram":
        return Operands(layout, largest, split, None)
    side = layout.padded_atoms
    gram = largest.new_empty(side, side)
    accurate_product(gram, split.sum(0, dtype=torch.float32).T.contiguous(), split)
    split_gram = _split(gram, torch.ones_like(largest), layout.gram_gain / gain, side, side)
    return Operands(layout, largest, split, split_gram)


def accurate_product(
    result: Tensor, left: Tensor, dictionary: Tensor, target: Tensor | None = None
) -> None:
    """`result = target − left @ dictionary.T`, or with no target `left @ dictionary`."""
    rows, width = result.shape
    launch = shared_launch(accurate_product_kernel, ROWS=64, COLUMNS=64, DEPTH=64, num_stages=3)
    launch(result, left, dictionary, target, width, left.shape[1], grid=(rows * width // 64**2,))


def rescale_penalties(largest: Tensor, problem: Problem, lam: Tensor, constants: Tensor) -> None:
    """Fill `lam`, one for each padded atom, and the three `constants`."""

    def number_or_memory(value: float | Tensor) -> tuple[Tensor, int, float]:
        return (value, value.numel(), 0.0) if isinstance(value, Tensor) else (largest, 0, value)

    shared_launch(rescale_penalties_kernel, BLOCK=SMALLEST_SIDE, num_warps=1)(
        largest,
        lam,
        constants,
        *number_or_memory(problem.lam),
        *number_or_memory(problem.step),
        problem.l2,
        grid=(len(lam) // SMALLEST_SIDE,),
    )


def descriptor(matrix: Tensor | None, *block: int) -> TensorDescriptor | None:
    return None if matrix is None else TensorDescriptor.from_tensor(matrix, list(block))


@cached
def shared_launch(kernel: Any, **fixed: Any) -> Launch:
    return Launch(kernel, **fixed)


def _split(matrix: Tensor, largest: Tensor, gain: float, rows: int, columns: int) -> Tensor:
    split = matrix.new_empty((2, rows, columns), dtype=torch.float16)
    shared_launch(split_matrix_kernel, ROWS=32, COLUMNS=64)(
        matrix, largest, split, gain, *matrix.shape, *matrix.stride(), rows, columns,
        grid=(rows // 32, columns // 64),
    )  # fmt: skip
    return split


@triton.jit
def split_matrix_kernel(
    matrix_ptr: tl.tensor,
    largest_ptr: tl.tensor,
    halves_ptr: tl.tensor,
    gain: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    padded_rows: tl.tensor,
    padded_columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Write the rescaled matrix's high halves, then its low ones, each padded with zeros."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.program_id(1).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    entries = matrix_ptr + row * row_stride + column * column_stride
    values = tl.load(entries, (row < rows) & (column < columns), 0).to(tl.float32)
    high, low = halves(values * (gain / floor_power_of_2(tl.load(largest_ptr))))
    tl.store(halves_ptr + row * padded_columns + column, high)
    tl.store(halves_ptr + (padded_rows + row) * padded_columns + column, low)


@triton.jit(do_not_specialize=["lam_per_atom_ptr", "lam_count", "step_count"])
def rescale_penalties_kernel(
    largest_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    lam_per_atom_ptr: tl.tensor,
    lam_count: tl.tensor,
    lam: tl.tensor,
    step_ptr: tl.tensor,
    step_count: tl.tensor,
    step: tl.tensor,
    l2: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """`lam` and `step` come as numbers or, where their count is not 0, from memory."""
    scale = floor_power_of_2(tl.load(largest_ptr))
    atom = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(lam_ptr + atom, (lam + tl.load(lam_per_atom_ptr + atom, atom < lam_count, 0)) / scale)
    if tl.program_id(0) == 0:
        tl.store(constants_ptr, scale)
        tl.store(constants_ptr + 1, (step + tl.load(step_ptr, step_count > 0, 0)) * scale * scale)
        tl.store(constants_ptr + 2, l2 / scale / scale)


@triton.jit
def _load_block(
    source_ptr: tl.tensor, start: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> tl.tensor:
    offsets = start + tl.arange(0, BLOCK)
    return tl.load(source_ptr + offsets, offsets < length, 0).to(tl.float32)


@triton.jit
def _norm_bound(source_ptr: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    total = tl.zeros((1,), tl.float32)
    for start in range(0, length, BLOCK):
        total += norm(_load_block(source_ptr, start, length, BLOCK))
    return total


@triton.jit
def copy_row(
    source_ptr: tl.tensor,
    length: tl.tensor,
    factor: tl.tensor,
    target_ptr: tl.tensor,
    target_length: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Copy a row times `factor`, cut or padded with zeros to `target_length`."""
    for start in range(0, target_length, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        values = _load_block(source_ptr, start, length, BLOCK) * factor
        tl.store(target_ptr + offsets, values, offsets < target_length)


@triton.jit(do_not_specialize=["x_ptr", "init_ptr", "has_init"])
def load_rows_kernel(
    x_ptr: tl.tensor,
    init_ptr: tl.tensor,
    has_init: tl.tensor,
    target_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    features: tl.tensor,
    atoms: tl.tensor,
    padded_features: tl.tensor,
    padded_atoms: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """One program a row. The rows that pad the last tile keep their junk: rows never mix."""
    row = tl.program_id(0).to(tl.int64)
    dictionary_scale, step, _ = load_constants(constants_ptr)
    x_ptr += row * features
    init_ptr += row * atoms
    init_length = has_init * atoms

    init_norm = _norm_bound(init_ptr, init_length, BLOCK) * dictionary_scale
    scale = tl.sum(choose_row_scale(_norm_bound(x_ptr, features, BLOCK), init_norm, step))
    tl.store(row_scale_ptr + row, scale)
    target_ptr += row * padded_features
    codes_ptr += row * padded_atoms
    copy_row(x_ptr, features, 1 / scale, target_ptr, padded_features, BLOCK)
    copy_row(init_ptr, init_length, dictionary_scale / scale, codes_ptr, padded_atoms, BLOCK)


@triton.jit(do_not_specialize=["result_ptr"])
def store_rows_kernel(
    result_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    row_scale_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    atoms: tl.tensor,
    padded_atoms: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    factor = tl.load(row_scale_ptr + row) / tl.load(constants_ptr)
    copy_row(codes_ptr + row * padded_atoms, atoms, factor, result_ptr + row * atoms, atoms, BLOCK)


@triton.jit
def accurate_product_kernel(
    result_ptr: tl.tensor,
    left_ptr: tl.tensor,
    dictionary_ptr: tl.tensor,
    target_ptr: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """`target − left @ dictionary.T`, or with no target `left @ dictionary`. `left` is fp32."""
    tiles = width // COLUMNS
    row = (tl.program_id(0) // tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = (tl.program_id(0) % tiles).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    inner = tl.arange(0, DEPTH)
    left_ptr += row * depth + inner[None, :]
    if target_ptr is None:
        high_ptr, advance = dictionary_ptr + inner[:, None] * width + column, DEPTH * width
    else:
        high_ptr, advance = dictionary_ptr + inner[:, None] + column * depth, DEPTH
    plane = tl.cast(width, tl.int64) * depth

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for _ in range(0, depth, DEPTH):
        left = tl.load(left_ptr)
        size = floor_power_of_2(tl.max(tl.abs(left), 1, keep_dims=True)) * (1 / ROW_NORM)
        left_high, left_low = halves(left * (1 / size))
        high, low = tl.load(high_ptr), tl.load(high_ptr + plane)
        # Summed outside the tensor cores, whose truncation would bias a long sum.
        total += size * tl.dot(left_high, high, tl.dot(left_low, high, tl.dot(left_high, low)))
        left_ptr += DEPTH
        high_ptr += advance
    total *= 1 / DICTIONARY_GAIN
    if target_ptr is not None:
        total = tl.load(target_ptr + row * width + column) - total
    tl.store(result_ptr + row * width + column, total)
