"""What a batch hands to the code that does its arithmetic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy
import torch
from torch import Tensor

from flatout.optim.compiler.graph import Node
from flatout.optim.compiler.program import Buffer, Program
from flatout.optim.compiler.table import Column, Columns

Scalar = float | Tensor


class Gradients(NamedTuple):
    """One step's gradients, each in its parameter's walking order."""

    tensors: Sequence[Tensor | None] = ()  # Kernels may be given only the addresses.
    addresses: bytes = b""  # A 64-bit word for each.
    stepped: Sequence[Tensor] = ()  # The members' tensors that have one.


@dataclass(frozen=True)
class Operands:
    """A batch's lasting tensors. Each list has an entry for every parameter.

    Attributes:
        lengths: How many real numbers each parameter has on this rank.
        whole_lengths: How many it has on all ranks, of which `first_elements` come before these.
        stored: By state key, gapless tensors that are all in the parameter's walking order.
        measures: The values of the program's `measure` nodes.
    """

    device: torch.device
    dtype: torch.dtype
    grad_dtype: torch.dtype
    lengths: list[int]
    whole_lengths: list[int]
    first_elements: list[int]
    seeds: list[int]
    stored: dict[str, list[Tensor]]
    measures: dict[Node, list[float]]


class Runner(Protocol):
    def __init__(self, program: Program, operands: Operands) -> None: ...

    def begin(self, grads: Gradients, hypers: Mapping[Node, Scalar]) -> bool:
        """Compute the first round's scalars. Returns False if the step is known to be void."""

    def compute_scalars(self, index: int, totals: Mapping[Node, Scalar]) -> None:
        """Compute a later round's scalars."""

    def scalar(self, node: Node) -> Tensor:
        """A carried scalar's values, to which parameters without a gradient add nothing."""

    def make_pass(self, index: int, buffers: Mapping[Buffer, Tensor]) -> None:
        """Make round `index`'s pass over the elements."""

    def local_sums(self, index: int) -> Tensor:
        """The sums of the pass just made, for the caller to add other ranks' to, in place."""

    def end(self) -> None:
        """Let go of the gradients."""


def fill_table(columns: Columns, operands: Operands, block: int) -> Tensor:
    """The lasting words of each tensor's row, for passes that take `block` elements at a time."""
    lengths = numpy.array(operands.lengths, dtype=numpy.int64)
    blocks = -(-lengths // block)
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
