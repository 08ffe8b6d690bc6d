"""Launches that add rows by their ids, worked out once for each pair of layouts."""

from collections.abc import Sequence

import torch
from torch import Tensor

from flatout.ops.layout import Dim, Layout, count, dense, dims_of, merged
from flatout.ops.scatter.kernels import add_runs_kernel, start_kernel
from flatout.ops.scatter.sorting import Keys, sort
from flatout.ops.tiles import axis
from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

_STEPS = 16
# Longer chunks carry less to the next launch, as long as enough programs are left to fill the card.
_MOST_ROUNDS, _FEWEST_PROGRAMS = 8, 2048
_TILE = 128  # At least an element for each thread, or two would add to the same one.
_STARTED_BLOCK = 2048


def started(shape: Sequence[int], like: Tensor, *, copies: bool) -> Tensor:
    """A contiguous tensor to add to: a copy of `like`, or zeros."""
    if copies and not like.is_contiguous():
        return like.contiguous()
    target = like.new_empty(shape)
    _starter(target.numel(), like.dtype, like.device, copies).run(
        (target, like if copies else None)
    )
    return target


@cached
def _starter(elements: int, *_: object) -> Launch:
    programs = ceil_div(elements, _STARTED_BLOCK)
    return Launch(start_kernel, (programs,), count=elements, BLOCK=_STARTED_BLOCK)


class ScatterPlan:
    """Adds slices along the first dimension. The number of ids may differ from call to call."""

    def __init__(self, target: Layout, source: Layout) -> None:
        self._size, self._width = target.shape[0], count(dims_of(target.shape[1:]))
        carried = dense((2, *target.shape[1:]), torch.float32, target.device)
        tile_columns = min(next_power_of_2(self._width), 128)
        self._chunks, self._blocks = _TILE // tile_columns, ceil_div(self._width, tile_columns)

        def launch(read: Layout) -> Launch:
            rows, *columns = dims_of(target.shape, read.strides, target.strides)
            return Launch(
                add_runs_kernel,
                rows=axis([Dim(self._size, rows.strides)], 2),
                columns=axis(merged(columns), 2),
                STEPS=_STEPS,
                CHUNKS=self._chunks,
                COLUMNS=tile_columns,
                num_warps=1,
            )

        # By whether a launch is the first, and whether it is the last.
        self._launches = {
            (is_first, is_last): launch(source if is_first else carried)
            for is_first in (False, True)
            for is_last in (False, True)
        }

    def __call__(
        self, target: Tensor, ids: Tensor, source: Tensor, keys: Keys, alpha: float = 1.0
    ) -> None:
        """`ids` is a vector, with one for each slice of `source`."""
        order: Tensor | None
        ids, order = sort(ids, keys)
        while True:
            rounds = len(ids) // (_STEPS * self._chunks * max(_FEWEST_PROGRAMS // self._blocks, 2))
            rounds = min(max(rounds, 1), _MOST_ROUNDS)
            chunks = ceil_div(len(ids), rounds * _STEPS)
            carried = carried_ids = None
            if chunks > 1:
                carried = target.new_empty(2 * chunks, self._width, dtype=torch.float32)
                carried_ids = ids.new_empty(2 * chunks)
            tensors = (target, source, ids, order, carried, carried_ids)
            programs = ceil_div(chunks, self._chunks) * self._blocks
            self._launches[order is not None, chunks == 1].run(
                tensors, alpha, len(ids), rounds, programs=programs
            )
            if carried is None or carried_ids is None:
                return
            source, ids, order = carried, carried_ids, None
