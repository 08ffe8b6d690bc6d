"""Launches for one product of three operands: sorting its look-ups, forward and backward."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.embedding import plan, tiles
from flatout.embedding.kernels.grouping import count_kernel, place_kernel
from flatout.embedding.kernels.products import backward_kernel, forward_kernel
from flatout.embedding.request import Batch, Spec
from flatout.runtime.device import device_facts, is_capturing, stream_id
from flatout.runtime.faults import fault_log
from flatout.runtime.integers import ceil_div
from flatout.runtime.launch import Launch

Operands = tuple[Tensor, Tensor, Tensor | None]


class Region(NamedTuple):
    """Where a core's gradient is summed in a flat tensor: `copies` of `rows`, from `start`."""

    start: int = 0
    rows: int = 0
    row_size: int = 0
    copies: int = 1

    def of(self, sums: Tensor) -> Tensor:
        return sums.narrow(0, self.start, self.rows * self.row_size).view(self.rows, self.row_size)


class Sorted(NamedTuple):
    plan: Tensor
    lookups: int
    chunks: int


class Stage:
    """first[q0, r1] · middle[r1, q1, r2] · last[r2, q2], around the core numbered `middle_core`.

    Without a last operand, r2 and q2 are 1. If `middle_core` is 2, the first operand is an earlier
    stage's output, with a row for each look-up. `regions` has an entry for each core. A
    `deterministic` stage sorts stably and gives every sum a single writer; it must not pool.
    A `traced` one runs in a compiled graph.
    """

    def __init__(
        self,
        spec: Spec,
        shape: tuple[int, int, int, int, int],
        regions: Sequence[Region],
        *,
        middle_core: int,
        pooling: str,
        device: torch.device,
        precision: str,
        deterministic: bool,
        traced: bool,
    ) -> None:
        self.width = shape[0] * shape[2] * shape[4]
        self._spec = spec
        self._mean = pooling == "mean"
        self._deterministic, self._traced, self._device = deterministic, traced, device
        self._multiprocessors = device_facts(device).multiprocessors
        self._groups = regions[middle_core].rows
        self._regions = (
            regions[0] if middle_core == 1 else None,
            regions[middle_core],
            regions[-1] if middle_core + 2 == len(regions) else None,
        )

        pool = pooling != "none"
        sorting = {"groups": self._groups, "MEAN": self._mean, "BLOCK": tiles.SORT_BLOCK}
        self._count = Launch(
            count_kernel,
            own_tables=spec.own_tables,
            CORES=len(regions),
            MIDDLE_CORE=middle_core,
            CLOSING=spec.closing,
            **sorting,
        )
        self._place = Launch(place_kernel, width=self.width, POOL=pool, **sorting)
        # More stages gain 4% on uniform ids and lose 25% on equal ones.
        products = {"PRECISION": precision, "num_warps": 4, "num_stages": 1}
        self._forward = Launch(forward_kernel, SIDE=tiles.side(shape), POOL=pool, **products)
        first, middle, last = (
            Region() if deterministic or region is None else region for region in self._regions
        )
        self._backward = Launch(
            backward_kernel,
            first_start=first.start,
            middle_start=middle.start,
            last_start=last.start,
            first_rows=first.rows,
            last_rows=last.rows,
            first_copies=first.copies,
            last_copies=last.copies,
            FIRST_SIDE=tiles.side(shape),
            MIDDLE_SIDE=tiles.side(shape, rows=32),
            LAST_SIDE=tiles.side(shape, mirrored=True),
            PRIVATE_FIRST=deterministic and middle_core == 1,
            PRIVATE=deterministic,
            **products,
        )

    def sort(
        self,
        batch: Batch,
        weights: Tensor | None,
        log: Tensor | None,
        bags: Tensor | None,
        output: Tensor | None,
    ) -> Sorted:
        """Group the look-ups. Faults go to `log`, and each look-up's pooled row to `bags`."""
        tables, ids, offsets, _ = batch
        lookups, table_count = ids.numel(), tables.shape[0]
        per_table = batch.bags_per_table(self._spec)
        chunk_size, chunks, words, counting = _sizes(self, lookups, per_table, table_count)
        allocate = tables.new_zeros if self._mean or self._deterministic else tables.new_empty
        scratch = allocate(words, dtype=torch.int32)

        bag_length = ids.shape[1] or 1 if offsets is None else 1
        self._count.run(
            (scratch, self._tally(), ids, offsets, tables, log),
            *(lookups, per_table, bag_length, table_count, chunks, chunk_size),
            programs=counting,
        )
        slots = None
        if self._deterministic:
            slots = plan.field(scratch, lookups, plan.GROUP).argsort(stable=True).argsort()
        cleared = 0 if output is None else output.numel()
        self._place.run(
            (scratch, weights, slots, bags, output),
            *(lookups, chunks, chunk_size, cleared // self.width),
            programs=_placing_programs(lookups, cleared),
        )
        return Sorted(scratch, lookups, chunks)

    def forward(self, order: Sorted, operands: Operands, output: Tensor) -> None:
        """Fill `output`, which `sort` has cleared."""
        self._forward.run((order.plan, *operands, output), order.lookups, programs=order.chunks)

    def backward(
        self, order: Sorted, operands: Operands, gradient: Tensor, sums: Tensor, first_sums: Tensor
    ) -> None:
        """Add the cores' gradients to `sums`, and the first operand's to `first_sums`."""
        scratch, lookups, chunks = order
        programs = chunks * (2 if operands[2] is None else 3)
        parts = [first_sums, sums, sums, fault_log(self._device)]
        if not self._deterministic:
            self._backward.run((scratch, *operands, gradient, *parts), lookups, programs=programs)
            return

        owners = (
            plan.field(scratch, lookups, plan.FIRST),
            plan.chunk_groups(scratch, lookups, chunks),
            plan.field(scratch, lookups, plan.LAST),
        )
        cores = [(k, region) for k, region in enumerate(self._regions) if region is not None]
        for k, region in cores:
            parts[k] = sums.new_zeros(len(owners[k]), region.row_size)
        self._backward.run((scratch, *operands, gradient, *parts), lookups, programs=programs)
        for k, region in cores:
            region.of(sums).index_add_(0, owners[k], parts[k])

    def _sizes(self, lookups: int, per_table: int, table_count: int) -> tuple[int, int, int, int]:
        """A chunk's look-ups, the most chunks, the plan's words, and the programs that count."""
        chunk_size = tiles.chunk_size(lookups, self._multiprocessors)
        chunks = lookups // chunk_size + min(self._groups, lookups)
        counted_bags = per_table * self._spec.own_tables if self._mean else 0
        words = plan.words(lookups, chunks, self._groups, counted_bags)
        programs = ceil_div(max(lookups, per_table * table_count + 1), tiles.SORT_BLOCK)
        return chunk_size, chunks, words, programs

    def _tally(self) -> Tensor:
        device = self._device
        if self._traced or is_capturing(device):  # A graph must own its memory.
            return _shared_tally.__wrapped__(device, 0, self._groups)
        return _shared_tally(device, stream_id(device), self._groups)


# A small batch is bound by the host, where this arithmetic costs as much as a launch.
_sizes = functools.lru_cache(maxsize=1024)(Stage._sizes)


@functools.lru_cache(maxsize=1024)
def _placing_programs(lookups: int, cleared: int) -> int:
    return max(ceil_div(lookups, tiles.SORT_BLOCK), ceil_div(cleared, tiles.CLEARED_BLOCK))


@functools.lru_cache(maxsize=256)
def _shared_tally(device: torch.device, stream: int, groups: int) -> Tensor:
    """Clearing a new one for each call would cost as much host time as a launch."""
    return torch.zeros(plan.tally_words(groups), dtype=torch.int32, device=device)
