"""A training step of a click model's 26 tables, against the same tables in one dense matrix.

Both start from the same rows. The output is checked, and so is the update of the tables that are
dense in both. Batches come from a million samples, which hold far more ids than the cache does.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flatout.bench.case import Candidate, Case
from flatout.bench.suites.embedding.candidates import EPS, in_turn, torch_optimizer
from flatout.bench.suites.embedding.workload import zipf_ids
from flatout.embedding import EmbeddingBagCollection, EmbeddingBagConfig
from flatout.runtime.device import device_facts

# The distinct values of each categorical feature in Criteo's Display Advertising Challenge.
CRITEO_ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27),
    *(14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)

Result = tuple[Tensor, list[Tensor]]


@dataclass(frozen=True)
class ClickTables:
    """One id for each sample and table. `warming` steps fill the cache, and move nothing."""

    samples: int
    optimizer: str
    exponent: float = 1.05
    rows: Sequence[int] = CRITEO_ROWS
    width: int = 64
    pool: int = 1 << 20
    warming: int = 512

    def case(self, device: torch.device, dense: bool) -> Case:
        candidates = {"flatout": Candidate(self._flatout, setup=True, ours=True)}
        # The matrix, Adagrad's sums, and room to build them.
        needed = 4 * 4 * sum(self.rows) * self.width
        has_card = device.type == "cuda" and torch.cuda.is_available()  # A listing needs none.
        if dense and needed <= (device_facts(device).memory_bytes if has_card else 2**32):
            candidates["concatenated"] = Candidate(self._dense, setup=True, capturable=False)
        ids = f"zipf {self.exponent:g}" if self.exponent else "uniform"
        label = f"{len(self.rows)} tables ×{self.width} {ids} {self.optimizer}"
        lookups = len(self.rows) * self.samples
        return Case(
            name=f"click-tables/{label} {self.samples} samples",
            inputs=lambda: self._inputs(device),
            candidates=candidates,
            reference=self._reference,
            tolerance=1e-5,
            bytes=lookups * (8 + 2 * 4 * self.width),  # The ids, the output and its gradient.
            stateful=True,
            observe=self._output_and_updates,
            parameters={"samples": self.samples, "workload": label},
            per=("look-up", lookups),
        )

    def _inputs(self, device: torch.device) -> tuple[list[Tensor], Tensor, Tensor]:
        """The collection's parameters; ids [batches, tables, samples]; the output's gradient."""
        with torch.device(device):
            ids = torch.stack([zipf_ids(rows, self.pool, self.exponent) for rows in self.rows])
            gradient = 0.1 * torch.rand(self.samples, len(self.rows) * self.width)
            parameters = [each.detach() for each in self._collection(()).parameters()]
        return (
            parameters,
            ids.unflatten(1, (-1, self.samples)).transpose(0, 1).contiguous(),
            gradient,
        )

    def _collection(self, parameters: Sequence[Tensor]) -> EmbeddingBagCollection:
        configs = [
            EmbeddingBagConfig(rows, self.width, str(table), init_std=0.1)
            for table, rows in enumerate(self.rows)
        ]
        tables = EmbeddingBagCollection(configs, eps=EPS)
        if parameters:  # Only now, since another dtype would be given other shapes.
            tables.to(parameters[0])
        for parameter, values in zip(tables.parameters(), parameters, strict=False):
            parameter.detach().copy_(values)
        return tables

    def _flatout(
        self, parameters: list[Tensor], ids: Tensor, gradient: Tensor
    ) -> Callable[[], Result]:
        tables, batches = self._collection(parameters), ids.unbind()
        tables.fused_optimizer, tables.lr = "sgd", 0
        for batch in itertools.islice(itertools.cycle(reversed(batches)), self.warming):
            tables(batch).values().backward(gradient)
        tables.fused_optimizer = self.optimizer
        dense = [tables.stacks[0].leading_rows(table) for table in _dense_tables(tables)]
        upcoming = in_turn(batches, lambda lr: setattr(tables, "lr", lr))

        def step() -> Result:
            output = tables(next(upcoming)).values()
            output.backward(gradient)
            return output, dense

        return step

    def _dense(
        self, parameters: list[Tensor], ids: Tensor, gradient: Tensor
    ) -> Callable[[], Result]:
        tables = self._collection(parameters).requires_grad_(False)
        weight = torch.cat([tables.full_weight(str(table)) for table in range(len(self.rows))])
        bag = nn.EmbeddingBag.from_pretrained(weight, freeze=False, mode="sum", sparse=True)
        first_rows = ids.new_tensor([0, *itertools.accumulate(self.rows[:-1])])
        batches = (ids.mT + first_rows).flatten(1).unbind()
        offsets = torch.arange(len(batches[0]), device=ids.device)
        dense = [weight.split(list(self.rows))[table] for table in _dense_tables(tables)]
        set_lr, update = torch_optimizer(self.optimizer, [bag.weight])
        upcoming, flat_gradient = in_turn(batches, set_lr), gradient.view(-1, self.width)

        def step() -> Result:
            output = bag(next(upcoming), offsets)
            output.backward(flat_gradient)
            update()
            return output.view_as(gradient), dense

        return step

    def _reference(self, parameters: list[Tensor], ids: Tensor, gradient: Tensor) -> Result:
        """In float64 the look-up runs no kernel, and builds no large table."""
        tables, dense = self._collection(parameters).requires_grad_(False), []
        for table in _dense_tables(tables):
            weight, own = tables.full_weight(str(table)), gradient.split(self.width, 1)[table]
            weight.grad = torch.zeros_like(weight).index_add_(0, ids[0, table], own)
            torch_optimizer(self.optimizer, [weight])[1]()
            dense.append(weight)
        return tables(ids[0]).values(), dense

    def _output_and_updates(self, result: Result, inputs: Sequence[Any]) -> list[Tensor]:
        tables = self._collection(inputs[0])
        before = [tables.stacks[0].leading_rows(table) for table in _dense_tables(tables)]
        return [result[0], torch.cat(result[1]) - torch.cat(before)]


def _dense_tables(tables: EmbeddingBagCollection) -> list[int]:
    return [n for n, config in enumerate(tables.embedding_bag_configs()) if config.rank == "dense"]
