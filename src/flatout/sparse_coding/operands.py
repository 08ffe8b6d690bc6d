"""The dictionary, the penalties and the rows in the form that the kernels read."""

import functools
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from flatout.runtime.device import device_facts
from flatout.runtime.integers import next_power_of_2, round_up
from flatout.runtime.launch import Launch
from flatout.sparse_coding.kernels import certificate, preparation, step_size
from flatout.sparse_coding.kernels.arithmetic import DICTIONARY_GAIN
from flatout.sparse_coding.problem import Problem

TILE = 128
ROW_BLOCK = 1024
_SMALLEST_SIDE = 64  # Of a Hopper tensor-core instruction.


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
    largest: Tensor
    dictionary: Tensor
    gram: Tensor | None

    def bound_step(self, squarings: int, margin: float, needed: Tensor | None) -> Tensor:
        """See `step_size.safe_step`."""
        _, features, atoms = self.dictionary.shape
        side, depth = sorted((features, atoms))
        strides = (atoms, 1) if features <= atoms else (1, atoms)
        tiles = (side // _SMALLEST_SIDE) ** 2
        powers = self.dictionary.new_empty(2, 2, side, side).unbind()
        squares = self.largest.new_empty(squarings + 1, tiles)
        multiply = shared_launch(step_size.gram_kernel, TILE=_SMALLEST_SIDE, DEPTH=64, num_stages=2)
        most = step_size.LARGEST_NORM.value
        gain = most / (2 * DICTIONARY_GAIN.value) ** 2 / next_power_of_2(depth)
        multiply(
            self.dictionary, powers[0], squares, needed, 0, gain, side, depth, *strides,
            grid=(tiles,),
        )  # fmt: skip
        for count in range(1, squarings + 1):
            source, target = powers[1 - count % 2], powers[count % 2]
            multiply(
                source, target, squares, needed, count, most, side, side, side, 1, grid=(tiles,)
            )
        step = torch.empty_like(self.largest)
        finish = shared_launch(step_size.step_size_kernel, SQUARINGS=squarings, num_warps=1)
        finish(step, self.largest, squares, tiles, gain / margin)
        return step


class Rows(NamedTuple):
    """A chunk's rescaled problem, padded to whole tiles."""

    x: Tensor
    codes: Tensor
    scale: Tensor
    lam: Tensor
    constants: Tensor

    @staticmethod
    def allocate(layout: Layout, count: int, device: torch.device) -> "Rows":
        features, atoms = layout.padded_features, layout.padded_atoms
        shapes = (count, features), (count, atoms), (count,), (atoms,), (3,)
        return Rows(*(torch.empty(shape, dtype=torch.float32, device=device) for shape in shapes))

    def load(self, operands: Operands, problem: Problem, x: Tensor, init: Tensor | None) -> None:
        rescale_penalties(operands.largest, problem, self.lam, self.constants)
        shared_launch(preparation.load_rows_kernel, BLOCK=ROW_BLOCK)(
            x, self.codes if init is None else init, int(init is not None),
            self.x, self.codes, self.scale, self.constants, *operands.layout[1:], grid=(len(x),),
        )  # fmt: skip

    def store(self, codes: Tensor) -> None:
        count, atoms = codes.shape
        shared_launch(preparation.store_rows_kernel, BLOCK=ROW_BLOCK)(
            codes, self.codes, self.scale, self.constants, atoms, len(self.lam), grid=(count,)
        )


def choose_layout(features: int, atoms: int, device: torch.device) -> Layout:
    sides = [max(next_power_of_2(side), _SMALLEST_SIDE) for side in (features, atoms)]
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
    halves = _split(dictionary, largest, gain, layout.padded_features, layout.padded_atoms)
    if layout.form != "gram":
        return Operands(layout, largest, halves, None)
    side = layout.padded_atoms
    gram = largest.new_empty(side, side)
    accurate_product(gram, halves.sum(0, dtype=torch.float32).T.contiguous(), halves)
    gram_halves = _split(gram, torch.ones_like(largest), layout.gram_gain / gain, side, side)
    return Operands(layout, largest, halves, gram_halves)


def accurate_product(
    result: Tensor, left: Tensor, dictionary: Tensor, target: Tensor | None = None
) -> None:
    """`result = target − left @ dictionary.T`, or with no target `left @ dictionary`."""
    rows, width = result.shape
    launch = shared_launch(
        certificate.accurate_product_kernel, ROWS=64, COLUMNS=64, DEPTH=64, num_stages=3
    )
    launch(result, left, dictionary, target, width, left.shape[1], grid=(rows * width // 64**2,))


def rescale_penalties(largest: Tensor, problem: Problem, lam: Tensor, constants: Tensor) -> None:
    """Fill `lam`, one for each padded atom, and the three `constants`."""

    def number_or_memory(value: float | Tensor) -> tuple[Tensor, int, float]:
        return (value, value.numel(), 0.0) if isinstance(value, Tensor) else (largest, 0, value)

    shared_launch(preparation.rescale_penalties_kernel, BLOCK=_SMALLEST_SIDE, num_warps=1)(
        largest,
        lam,
        constants,
        *number_or_memory(problem.lam),
        *number_or_memory(problem.step),
        problem.l2,
        grid=(len(lam) // _SMALLEST_SIDE,),
    )


def describe(matrix: Tensor | None, *block: int) -> TensorDescriptor | None:
    return None if matrix is None else TensorDescriptor.from_tensor(matrix, list(block))


@functools.lru_cache(maxsize=256)
def shared_launch(kernel: Any, **fixed: Any) -> Launch:
    return Launch(kernel, **fixed)


def _split(matrix: Tensor, largest: Tensor, gain: float, rows: int, columns: int) -> Tensor:
    halves = matrix.new_empty((2, rows, columns), dtype=torch.float16)
    shared_launch(preparation.split_matrix_kernel, ROWS=32, COLUMNS=64)(
        matrix, largest, halves, gain, *matrix.shape, *matrix.stride(), rows, columns,
        grid=(rows // 32, columns // 64),
    )  # fmt: skip
    return halves
