"""Finding the most frequent ids of a stream, on its device and in bounded memory."""

import functools

import torch
from torch import Tensor, nn
from torch._library.effects import EffectType

from flatout.embedding import collectives
from flatout.runtime.backend import use_kernel
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

# Stored sketches depend on these. Each hash takes high bits of a product with an odd number.
MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)
_CELLS_PER_ID = 4
_FEWEST_CELLS = 1024
_BLOCK = 256


class FrequentIds(nn.Module):
    """A count-min sketch, in which each cell also names the most frequent id that falls in it.

    An id has one cell under each of three hashes. The least of their totals estimates its count,
    never too low. It is found unless all three cells are shared with more frequent ids.

    Attributes:
        cells: int64 [3, hashes, cells]: the totals, the best estimates, and the ids that made them.
    """

    cells: Tensor

    def __init__(self, wanted: int, device: torch.device) -> None:
        super().__init__()
        width = max(next_power_of_2(_CELLS_PER_ID * wanted), _FEWEST_CELLS)
        shape = (3, len(MULTIPLIERS), width)
        self.register_buffer("cells", torch.zeros(shape, dtype=torch.int64, device=device))

    def count(self, ids: Tensor, limit: int, ignored: int | None, group: str | None = None) -> None:
        """Count the `ids` in [0, limit), other than `ignored`, of every rank in `group`."""
        arguments = (self.cells, ids, limit, -1 if ignored is None else ignored)
        compiling = torch.compiler.is_compiling()
        if group is None:
            (_count_op if compiling else _count)(*arguments)
        else:
            (_count_on_ranks_op if compiling else _count_on_ranks)(*arguments, group)

    def most_frequent(self, at_most: int) -> Tensor:
        """Distinct ids, the most frequent first."""
        _, bests, holders = self.cells
        ids = holders[bests > 0].unique()
        return ids[self.estimate(ids).argsort(descending=True, stable=True)[:at_most]]

    def estimate(self, ids: Tensor) -> Tensor:
        return self.cells[0].gather(1, _hash(ids, self.cells.shape[2])).amin(0)

    def restore(self, ids: Tensor, counts: Tensor) -> None:
        """Start again from these counts."""
        self.reset()
        _add(self.cells, ids, counts)

    def reset(self) -> None:
        self.cells.zero_()


def _count(cells: Tensor, ids: Tensor, limit: int, ignored: int) -> None:
    if use_kernel(cells) and not torch.are_deterministic_algorithms_enabled():
        launch = _launch(cells.shape[2], limit, ignored, ids.dtype, ids.device)
        launch.run((cells, ids.contiguous()), ids.numel(), programs=ceil_div(ids.numel(), _BLOCK))
        torch.autograd.graph.increment_version(cells)
    else:
        _add(cells, *_with_counts(ids, limit, ignored))


_count_op = torch.library.custom_op("flatout::tt_count_ids", _count, mutates_args=("cells",))


def _count_on_ranks(cells: Tensor, ids: Tensor, limit: int, ignored: int, group: str) -> None:
    """`_add` for the ranks' batches joined. Cells are exchanged, as their number is known."""
    totals, bests, holders = cells
    ids, counts = _with_counts(ids, limit, ignored)
    index = _hash(ids, cells.shape[2])
    added, records, winners = torch.zeros_like(cells)
    totals += collectives.total(added.scatter_add_(1, index, counts.expand_as(index)), group)
    estimates = (totals.gather(1, index).amin(0) * counts).expand_as(index)
    collectives.largest(records.scatter_reduce_(1, index, estimates, "amax"), group)
    entrants = torch.where(estimates == records.gather(1, index), ids, 0)
    collectives.largest(winners.scatter_reduce_(1, index, entrants, "amax"), group)
    holders.copy_(torch.where(records > bests, winners, holders))
    bests.clamp_min_(records)


# Declared as an ordered side effect, because collectives must keep their order.
_count_on_ranks_op = torch.library.custom_op(
    "flatout::tt_count_ids_on_ranks", _count_on_ranks, mutates_args=()
)
_count_on_ranks_op.register_fake(lambda *arguments: None)
_count_on_ranks_op.register_effect(EffectType.ORDERED)


def _with_counts(ids: Tensor, limit: int, ignored: int) -> tuple[Tensor, Tensor]:
    ids = ids.flatten().long()
    return ids, ((ids >= 0) & (ids < limit) & (ids != ignored)).long()


def _add(cells: Tensor, ids: Tensor, counts: Tensor) -> None:
    totals, bests, holders = cells
    index = _hash(ids, cells.shape[2])
    totals.scatter_add_(1, index, counts.expand_as(index))
    estimates = (totals.gather(1, index).amin(0) * (counts > 0)).expand_as(index)
    before = bests.gather(1, index)
    bests.scatter_reduce_(1, index, estimates, "amax")
    wins = (estimates > before) & (estimates == bests.gather(1, index))
    # Winners first clear their cells, so that the largest of several winning ids is left.
    holders.scatter_reduce_(1, index, torch.where(wins, 0, 2**63 - 1), "amin")
    holders.scatter_reduce_(1, index, torch.where(wins, ids, 0), "amax")


def _hash(ids: Tensor, width: int) -> Tensor:
    """[hashes, ids]. Products wrap around."""
    return torch.stack([(ids * factor >> 32) & (width - 1) for factor in MULTIPLIERS])


@functools.lru_cache(maxsize=1024)
def _launch(width: int, limit: int, ignored: int, *_: object) -> Launch:
    from flatout.embedding.kernels.frequency import count_ids_kernel

    sizes = {"width": width, "limit": limit, "ignored": ignored}
    return Launch(count_ids_kernel, **sizes, MULTIPLIERS=MULTIPLIERS, BLOCK=_BLOCK)
