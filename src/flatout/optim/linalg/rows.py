"""Work on the rows of stacks of matrices `[count, rows, columns]`, in one pass over memory."""

from typing import NamedTuple

import torch
from torch import Tensor

from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div
from flatout.runtime.launch import Launch

_BLOCK_ROWS = 4
_BLOCK_COLUMNS = 512


class Term(NamedTuple):
    """A stack with a factor for each matrix, and with its rows in `order` if that is given.

    A matrix whose factor is zero counts as zeros, whatever it holds.
    """

    stack: Tensor
    weights: Tensor
    order: Tensor | None = None


def select_rows(stack: Tensor, order: Tensor) -> Tensor:
    """Each matrix's rows in its own `order`, copied whole."""
    count, rows, _ = stack.shape
    first_rows = torch.arange(0, count * rows, rows, device=stack.device)[:, None]
    return stack.flatten(0, 1)[order + first_rows]


def row_dots(first: Tensor, second: Tensor) -> Tensor:
    """`[count, rows]`: the dot product of each row with its like in the other stack."""
    if not use_kernel(first, "matrix"):
        return torch.linalg.vecdot(first, second)
    out = first.new_empty(first.shape[:2])
    _run("row_dots_kernel", first.shape, out, first.contiguous(), second.contiguous())
    return out


def weighted_sum(first: Term, second: Term) -> Tensor:
    if not use_kernel(first.stack, "matrix"):
        return _evaluated(first).add_(_evaluated(second))
    out = first.stack.new_empty(first.stack.shape)
    terms = (tuple(x.contiguous() for x in term if x is not None) for term in (first, second))
    _run("weighted_sum_kernel", out.shape, out, *terms)
    return out


def _evaluated(term: Term) -> Tensor:
    stack = term.stack if term.order is None else select_rows(term.stack, term.order)
    weights = term.weights[:, None, None]
    return (stack * weights).masked_fill_(weights == 0, 0)


def _run(kernel: str, shape: torch.Size, *operands: object) -> None:
    count, rows, columns = shape
    _launch(kernel)(*operands, rows, columns, grid=(count * ceil_div(rows, _BLOCK_ROWS),))


@cached
def _launch(kernel: str) -> Launch:
    from flatout.optim.linalg import row_kernels

    return Launch(
        getattr(row_kernels, kernel), BLOCK_ROWS=_BLOCK_ROWS, BLOCK_COLUMNS=_BLOCK_COLUMNS
    )
