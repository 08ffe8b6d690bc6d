"""An uncompressed, separately trained copy of the most frequent rows."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from flatout.embedding.frequency import FrequentIds
from flatout.embedding.pooling import runs_row_kernels
from flatout.embedding.proxies import divert
from flatout.embedding.request import Rows
from flatout.embedding.rules import states_in

if TYPE_CHECKING:
    from flatout.embedding.fused import Fused

_VACANT = 2**63 - 1  # Sorts after every id.


class RowCache(nn.Module):
    """Serves `ids[i]` from `weight[slots[i]]`. `ids` ascends, and ends with any vacancies.

    An id keeps its slot for as long as it is cached, so an optimizer's state stays with its row.
    Anything may write the buffers, so only they say what is cached: an empty cache is searched too.
    """

    ids: Tensor
    slots: Tensor

    def __init__(self, size: int, width: int, like: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(like.new_zeros(size, width))
        self.register_buffer("ids", torch.full((size,), _VACANT, device=like.device))
        self.register_buffer("slots", torch.arange(size, device=like.device))
        self.frequent = FrequentIds(size, like.device)

    def contents(self) -> tuple[Tensor, Tensor]:
        """The cached ids and their slots."""
        held = self.ids != _VACANT
        return self.ids[held], self.slots[held]

    def find(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Whether each id is cached; and its slot if so, or else some slot."""
        index = torch.searchsorted(self.ids, ids).clamp_max(self.ids.shape[0] - 1)
        return self.ids[index] == ids, self.slots[index]

    def overlay(self, table: Tensor, rows: Tensor) -> Tensor:
        """A dense `table`, with the cached ids' rows from `rows`, which stand for `weight`."""
        hit, slots = self._find_spread(torch.arange(len(table), device=table.device))
        return torch.where(hit[:, None], rows.index_select(0, slots), table)

    def override(self, looked_up: Rows, ids: Tensor, fused: "Fused | None") -> Tensor:
        """The rows, with those of cached ids in a bag replaced, and cut off from the cores."""
        rows, bags, header = looked_up
        if (
            runs_row_kernels(rows)
            and self.weight.is_contiguous()
            and not torch.are_deterministic_algorithms_enabled()
        ):
            from flatout.embedding.row_launcher import Override

            index = (self.ids, self.slots)
            return Override.apply(rows, self.weight, ids, bags, header, index, fused)

        hit, slots = self._find_spread(ids.flatten().long())
        hit = hit & (bags >= 0)
        cached = self.weight.index_select(0, slots)
        if fused is not None and self.weight.requires_grad:
            lr, (proxy, reports) = fused._proxies_of([self.weight], len(fused.q_shapes))
            cached = divert(cached, proxy.index_select(0, slots), reports, lr, header)
        return torch.where(hit[:, None], cached.to(rows.dtype), rows)

    @torch.no_grad()
    def assign(self, ids: Tensor, rows: Tensor) -> None:
        """Cache just the distinct `ids`. Newcomers start from `rows`; the others keep theirs."""
        stays, slots = self.find(ids)
        vacant = self._other_slots(slots[stays])
        slots[~stays] = vacant[: int((~stays).sum())]
        self.weight[slots[~stays]] = rows[~stays].to(self.weight.dtype)
        for state in states_in(self):
            for tensor in state.buffers():
                tensor[vacant] = 0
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
        others = torch.arange(len(ids), device=ids.device) % len(self.ids)
        return hit, torch.where(hit, slots, others)

    def _other_slots(self, slots: Tensor) -> Tensor:
        return torch.ones_like(self.slots).index_fill_(0, slots, 0).nonzero()[:, 0]
