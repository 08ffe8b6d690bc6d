"""How a collection finds its frequent ids: a count-min sketch, and a sample of recent ids."""

import torch
from torch import Tensor, nn

from flatout.embedding.cache import MULTIPLIERS

# For each row of the cache. With one count a row, rare ids take a fifth of the cache's hits.
_COUNTS_PER_ROW, _RECENT_PER_ROW = 8, 4
_FEWEST_CELLS, _MOST_CELLS = 256, 1 << 29
_REMEMBERED = 128  # The mean count at which all are halved, so that new ids can catch up.


class Sketch(nn.Module):
    """Counting only adds and stores, so a kernel waits for nothing.

    Attributes:
        counts: int32 [hashes, cells]. The least of an id's cells estimates its count.
        recent: The last uncached id that fell on each cell, or -1. One more cell takes what is
            discarded. A large batch is sampled, or its last features would fill every cell.
    """

    counts: Tensor
    recent: Tensor

    def __init__(self, rows: int, device: torch.device) -> None:
        super().__init__()
        counts, recent = (
            min(max(rows * each, _FEWEST_CELLS), _MOST_CELLS) if rows else 0
            for each in (_COUNTS_PER_ROW, _RECENT_PER_ROW)
        )
        shape = (len(MULTIPLIERS), counts)
        self.register_buffer("counts", torch.zeros(shape, dtype=torch.int32, device=device))
        self.register_buffer("recent", torch.full((recent + 1,), -1, device=device))

    def count(self, ids: Tensor, is_cached: Tensor) -> None:
        """Count those of `ids` that are not negative."""
        hashes, cells = _hashes(ids), self.recent.shape[0] - 1
        self.counts.scatter_add_(
            1, hashes % self.counts.shape[1], (ids >= 0).int().expand_as(hashes)
        )
        is_sampled = (
            torch.arange(ids.shape[0], device=ids.device) % (1 + ids.shape[0] // cells) == 0
        )
        places = (hashes[0] % cells).where((ids >= 0) & is_sampled & ~is_cached, cells)
        self.recent.index_put_((places,), ids.where(places < cells, -1))

    def most_frequent(self, at_most: int, cached: Tensor, limit: int) -> Tensor:
        """Of the recent ids below `limit` and the `cached` ones, in ascending order.

        A cached id counts for a quarter more, since it would lose what its row has learned.
        """
        ids = torch.cat([self.recent[:-1], cached]).unique()
        ids = ids[(ids >= 0) & (ids < limit)]
        counts = self.counts.gather(1, _hashes(ids) % self.counts.shape[1])
        estimates = (counts.long() & 0xFFFFFFFF).amin(0)
        scores = torch.where(
            torch.isin(ids, cached, assume_unique=True), 5 * estimates + 1, 4 * estimates
        )
        return ids[scores.argsort(descending=True, stable=True)[:at_most].sort().values]

    def age(self) -> None:
        if self.counts[0].sum() > _REMEMBERED * self.counts.shape[1]:
            self.counts.copy_((self.counts.long() & 0xFFFFFFFF) >> 1)

    def reset(self) -> None:
        self.counts.zero_()
        self.recent.fill_(-1)


def _hashes(ids: Tensor) -> Tensor:
    """[hashes, ids], of 31 bits. Products wrap around."""
    return torch.stack([(ids * factor >> 32) & 0x7FFFFFFF for factor in MULTIPLIERS])
