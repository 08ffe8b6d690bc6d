"""Launches for `topk`, `kthvalue` and `median`, worked out once for each layout."""

import math

import torch
from torch import Tensor

from flatout.ops.layout import Dim, Layout, dense, dims_of
from flatout.ops.routing import Plan
from flatout.ops.selection import kernels
from flatout.ops.walks import plan_walk
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

MOST_WINNERS = 128
LONGEST_HELD = 16384
_LONGEST_UNGROUPED = 2048
_MOST_KEYS = 8192
_KEYS_PER_WARP = 512
_KEYS_OF_SHORT_LANES = 512


def _dims(source: Layout, dim: int, result: Layout) -> tuple[list[Dim], list[Dim]]:
    kept = (*source.shape[:dim], 1, *source.shape[dim + 1 :])
    per_lane = dense(kept, torch.int32, source.device).strides_within(source.shape)
    lanes = dims_of(source.shape, source.strides, result.strides, per_lane)
    return [lanes.pop(dim)], lanes


def group_size(length: int, k: int) -> int | None:
    """Into how large groups to cut a lane, so that both rounds of choosing are short.

    1 means no groups, and None that the rounds would not fit in registers.
    """
    size = min(max(next_power_of_2(math.isqrt(length // k)), 8), 128)
    if length <= _LONGEST_UNGROUPED or length < 4 * k * size:
        return 1 if length <= _MOST_KEYS else None
    return size if max(ceil_div(length, size), next_power_of_2(k) * size) <= _MOST_KEYS else None


class TopPlan(Plan):
    def __init__(self, source: Layout, k: int, dim: int, largest: bool, size: int) -> None:
        values = dense(
            (*source.shape[:dim], k, *source.shape[dim + 1 :]), source.dtype, source.device
        )
        super().__init__(values, values._replace(dtype=torch.int64))
        dims, winners, self._k = _dims(source, dim, values), next_power_of_2(k), k
        groups = ceil_div(source.shape[dim], size)
        self._find_best = None
        if size == 1:
            keys = max(_KEYS_OF_SHORT_LANES, next_power_of_2(groups))
            walk = plan_walk(*dims, source, most_held=keys, tile=keys, items=1, splits=False)
        else:
            cut = plan_walk(*dims, source, most_held=0, items=size, tile=8192)
            self._find_best = Launch(
                kernels.best_of_groups_kernel,
                (cut.programs,),
                walk=cut,
                LARGEST=largest,
                num_warps=cut.warps,
            )
            self._allocate_best = dense(
                (cut.lanes.length, groups), torch.int32, source.device
            ).allocator()
            length = next_power_of_2(source.shape[dim])
            walk = plan_walk(*dims, source, most_held=length, tile=1, items=1, splits=False)
            keys = max(next_power_of_2(groups), winners * size)
        self._choose = Launch(
            kernels.top_kernel,
            (walk.programs,),
            walk=walk,
            LARGEST=largest,
            K=winners,
            GROUPS=next_power_of_2(groups),
            GROUP_SIZE=size,
            num_warps=min(max(keys // _KEYS_PER_WARP, 1), 16),
        )

    def run(self, source: Tensor, values: Tensor, indices: Tensor) -> None:
        best = None
        if self._find_best is not None:
            best = self._allocate_best()
            self._find_best.run((source, best))
        self._choose.run((source, best, values, indices), self._k)


class KthPlan(Plan):
    """With `nan_wins`, a lane that holds NaN gives it, as for a median."""

    def __init__(self, source: Layout, k: int, dim: int, keepdim: bool, nan_wins: bool) -> None:
        before, after = source.shape[:dim], source.shape[dim + 1 :]
        values = dense((*before, *[1] * keepdim, *after), source.dtype, source.device)
        super().__init__(values, values._replace(dtype=torch.int64))
        self._k, self._dim, self._nan_wins = k, dim, nan_wins
        self._launch = None
        if source.shape[dim] <= LONGEST_HELD:
            dims = _dims(source, dim, source)
            walk = plan_walk(
                *dims, source, most_held=LONGEST_HELD, tile=1024, items=1, splits=False
            )
            warps = max(walk.warps, 4)
            self._launch = Launch(
                kernels.kth_kernel, (walk.programs,), walk=walk, NAN_WINS=nan_wins, num_warps=warps
            )

    def run(self, source: Tensor, values: Tensor, indices: Tensor) -> None:
        if self._launch is not None:
            self._launch.run((source, values, indices), self._k)
            return
        # torch selects with one block for each lane, but sorts with the whole card.
        ordered, places = (each.movedim(self._dim, 0) for each in source.sort(self._dim))
        value, place = ordered[self._k - 1], places[self._k - 1]
        if self._nan_wins:
            has_nan = ordered[-1] != ordered[-1]
            value, place = ordered[-1].where(has_nan, value), places[-1].where(has_nan, place)
        values.copy_(value.reshape(values.shape))
        indices.copy_(place.reshape(values.shape))
