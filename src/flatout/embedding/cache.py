"""An uncompressed, separately trained copy of the most frequent rows, and how they are found."""

import functools
from typing import Any

import torch
from torch import Tensor, nn

from flatout.embedding.fused import FusedOptimizer, redirect_gradient
from flatout.embedding.inputs import Unpooled
from flatout.embedding.ops import runs_row_kernels
from flatout.embedding.rules import states_in
from flatout.embedding.tracing import is_exporting
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.collectives import Ranks
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch
from flatout.runtime.private import group_named, keep_in_order

_VACANT = 2**63 - 1  # Sorts after every id.

# Stored sketches depend on these. Each hash takes high bits of a product with an odd number.
MULTIPLIERS = (0x2545F4914F6CDD1D, 0x5851F42D4C957F2D, 0x369DEA0F31A53F85)
_CELLS_PER_ID = 4
_FEWEST_CELLS = 1024
_BLOCK = 256


class RowCache(nn.Module):
    """Serves `ids[i]` from `weight[slots[i]]`. `ids` ascends, and ends with any vacancies.

    An id keeps its slot for as long as it is cached, so an optimizer's state stays with its row.
    Anything may write the buffers, so only they say what is cached: an empty cache is searched too.
    `weight` ends with `others` rows that the owner uses. The owner may also bring its own counts.
    """

    ids: Tensor
    slots: Tensor

    def __init__(
        self, size: int, width: int, like: Tensor, others: int = 0, frequent: Any = None
    ) -> None:
        super().__init__()
        self.weight = nn.Parameter(like.new_zeros(size + others, width))
        self.register_buffer("ids", torch.full((size,), _VACANT, device=like.device))
        self.register_buffer("slots", torch.arange(size, device=like.device))
        self.frequent: Any = FrequentIds(size, like.device) if frequent is None else frequent

    def contents(self) -> tuple[Tensor, Tensor]:
        """The cached ids and their slots."""
        held = self.ids != _VACANT
        return self.ids[held], self.slots[held]

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each id is cached; and its slot if so, or else some slot."""
        index = torch.searchsorted(self.ids, ids).clamp_max(self.ids.shape[0] - 1)
        return self.ids[index] == ids, self.slots[index]

    def overlay(self, table: Tensor, rows: Tensor, first_id: int = 0) -> Tensor:
        """A dense `table`, with the cached ids' rows from `rows`, which stand for `weight`."""
        hit, slots = self._find_spread(first_id + torch.arange(len(table), device=table.device))
        return torch.where(hit[:, None], rows.index_select(0, slots), table)

    def override(self, unpooled: Unpooled, ids: Tensor, fused: FusedOptimizer | None) -> Tensor:
        """The rows, with those of cached ids in a bag replaced, and cut off from the cores."""
        rows, bags, status = unpooled
        if (
            runs_row_kernels(rows)
            and self.weight.is_contiguous()
            and not torch.are_deterministic_algorithms_enabled()
        ):
            from flatout.embedding.kernels.rows import Override

            receive = fused and functools.partial(fused.receive_cache_gradient, fused.lr, status)
            return Override.apply(rows, self.weight, ids, bags, (self.ids, self.slots), receive)

        hit, slots = self._find_spread(ids.flatten().long())
        hit = hit & (bags >= 0)
        own = self.weight.index_select(0, slots)
        if fused is not None and self.weight.requires_grad and not is_exporting():
            lr, (proxy, reports) = fused.proxies_of([self.weight], fused.core_count)
            own = redirect_gradient(own, proxy.index_select(0, slots), reports, lr, status)
        return torch.where(hit[:, None], own.to(rows.dtype), rows)

    @torch.no_grad()
    def assign(self, ids: Tensor, rows: Tensor) -> None:
        """Cache just the distinct `ids`. Newcomers start from `rows`; the others keep theirs."""
        stays, slots = self.find(ids)
        vacant = self._other_slots(slots[stays])
        slots[~stays] = vacant[: int((~stays).sum())]
        self.weight[slots[~stays]] = rows[~stays].to(self.weight.dtype)
        for state in states_in(self):
            state.reset_rows(vacant)
        if (gradient := self.weight.grad) is not None:  # That of the ids which have left.
            kept = self.slots.new_ones(len(self.weight), dtype=torch.bool).index_fill_(0, vacant, 0)
            if gradient.is_sparse:
                gradient = self.weight.grad = gradient.coalesce()
                gradient, kept = gradient.values(), kept[gradient.indices()[0]]
            gradient.masked_fill_(~kept[:, None], 0)
        self.place(ids, slots)

    def place(self, ids: Tensor, slots: Tensor) -> None:
        """Serve just the distinct `ids`, from the distinct `slots`."""
        ordered, order = ids.sort()
        self.ids.fill_(_VACANT)[: len(ids)] = ordered
        self.slots.copy_(torch.cat([slots[order], self._other_slots(slots)]))

    def resize(self, size: int) -> None:
        """Become an empty cache of `size` rows. `weight` stays the parameter that it was."""
        self.weight.data = self.weight.new_empty(size, self.weight.shape[1])
        self.weight.grad = None
        for state in states_in(self):
            for name, tensor in state.named_buffers():
                setattr(state, name, tensor.new_empty(size, *tensor.shape[1:]))
        self.ids, self.slots = self.ids.new_empty(size), self.slots.new_empty(size)
        self.frequent = FrequentIds(size, self.ids.device)
        self.reset()

    def reset(self) -> None:
        """Forget the counts and the cached rows."""
        self.frequent.reset()
        with torch.no_grad():
            self.weight.zero_()
        for state in states_in(self):
            state.reset()
        self.ids.fill_(_VACANT)
        self.slots.copy_(torch.arange(len(self.slots)))

    def _find_spread(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Misses are spread over the slots, or their zero gradients would queue for one address."""
        hit, slots = self.find(ids)
        others = torch.arange(ids.shape[0], device=ids.device) % len(self.ids)
        return hit, torch.where(hit, slots, others)

    def _other_slots(self, slots: Tensor) -> Tensor:
        return torch.ones_like(self.slots).index_fill_(0, slots, 0).nonzero()[:, 0]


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
    ranks = Ranks(group_named(group))
    totals, bests, holders = cells
    ids, counts = _with_counts(ids, limit, ignored)
    index = _hash(ids, cells.shape[2])
    added, records, winners = torch.zeros_like(cells)
    totals += ranks.sum(added.scatter_add_(1, index, counts.expand_as(index)))
    estimates = (totals.gather(1, index).amin(0) * counts).expand_as(index)
    records = ranks.max(records.scatter_reduce_(1, index, estimates, "amax"))
    candidates = torch.where(estimates == records.gather(1, index), ids, 0)
    winners = ranks.max(winners.scatter_reduce_(1, index, candidates, "amax"))
    holders.copy_(torch.where(records > bests, winners, holders))
    bests.clamp_min_(records)


# Declared as an ordered side effect, because collectives must keep their order.
_count_on_ranks_op = torch.library.custom_op(
    "flatout::tt_count_ids_on_ranks", _count_on_ranks, mutates_args=()
)
_count_on_ranks_op.register_fake(lambda *arguments: None)
keep_in_order(_count_on_ranks_op)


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


@cached
def _launch(width: int, limit: int, ignored: int, *_: object) -> Launch:
    from flatout.embedding.kernels.frequency import count_ids_kernel

    sizes = {"width": width, "limit": limit, "ignored": ignored}
    return Launch(count_ids_kernel, **sizes, MULTIPLIERS=MULTIPLIERS, BLOCK=_BLOCK)
