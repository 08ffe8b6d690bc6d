"""Held-out quality against bytes, for Flatout's tables and for the usual ways to shrink one.

Every kind of table starts at TorchRec's scale and is trained by Adagrad, at the rate that suits it
best in a trial run. All keep small tables dense. Bytes are those that serving needs.
"""

import bisect
import csv
import io
import itertools
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from flatout.bench.suites.embedding.tasks import Samples, Task
from flatout.embedding import EmbeddingBagCollection, EmbeddingBagConfig
from flatout.runtime.files import BadFileError, read_bytes
from flatout.runtime.integers import ceil_div
from flatout.runtime.optional import require
from flatout.runtime.progress import progress

KINDS = ("dense", "hashed", "quotient-remainder", "tensor train", "flatout")
SHARES = (0.003, 0.01, 0.03)
RATES = (0.02, 0.05, 0.1, 0.25, 0.6)
SEEDS = 3
_COLUMNS = ("task", "metric", "table", "share", "bytes", "lr", "seed", "score")


class Point(NamedTuple):
    """One kind of table at one budget, with a score for each seed."""

    task: str
    metric: str
    kind: str
    share: float
    bytes: int
    lr: float
    scores: dict[int, float]

    def mean(self) -> float:
        return statistics.fmean(self.scores.values())


def measure(
    make_task: Callable[[], Task],
    device: torch.device,
    *,
    seed: int = 0,
    shares: Sequence[float] = SHARES,
    rates: Sequence[float] = RATES,
) -> list[Point]:
    """Each seed draws the data, or its split, and the model. A further one picks the rates."""
    runs = [(kind, share) for kind in KINDS for share in ([1.0] if kind == "dense" else shares)]
    total = len(KINDS) * len(rates) + SEEDS * len(runs)
    with progress("Training", total) as advance:

        def run(task: Task, kind: str, share: float, lr: float, seed: int) -> tuple[float, int]:
            result = _train(task, kind, share, lr, seed, device)
            advance(1)
            return result

        def task_for(seed: int) -> Task:
            torch.manual_seed(seed)
            return make_task().to(device)

        task, middle = task_for(seed + SEEDS), shares[len(shares) // 2]
        best = {
            kind: max((run(task, kind, middle, lr, seed + SEEDS)[0], lr) for lr in rates)[1]
            for kind in KINDS
        }
        points: dict[tuple[str, float], Point] = {}
        for each in range(seed, seed + SEEDS):
            task = task_for(each)
            for kind, share in runs:
                score, size = run(task, kind, share, best[kind], each)
                point = Point(task.name, task.metric, kind, share, size, best[kind], {})
                points.setdefault((kind, share), point).scores[each] = score
    return list(points.values())


def _train(
    task: Task, kind: str, share: float, lr: float, seed: int, device: torch.device
) -> tuple[float, int]:
    """The held-out score, and the tables' bytes."""
    torch.manual_seed(seed)
    head = task.head().to(device)
    optimizers: list[torch.optim.Optimizer] = [torch.optim.Adam(head.parameters(), lr=3e-3)]
    tables: nn.Module
    if kind in ("tensor train", "flatout"):
        tables = _Collection(task, share, lr, cache=kind == "flatout").to(device)
    else:
        tables = _Plain(task, kind, share).to(device)
        optimizers.append(torch.optim.Adagrad(tables.parameters(), lr=lr))
    with torch.sparse.check_sparse_tensor_invariants(False):
        for batch in task.training:
            task.loss(head(tables(batch)), batch.labels).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    with torch.no_grad():
        outputs = torch.cat([head(tables(batch)) for batch in task.held_out])
    index = [x for name, x in tables.named_buffers() if name.endswith((".ids", ".slots"))]
    size = sum(tensor.nbytes for tensor in (*tables.parameters(), *index))
    return task.score(outputs, torch.cat([batch.labels for batch in task.held_out])), size


class _Collection(nn.Module):
    def __init__(self, task: Task, share: float, lr: float, cache: bool) -> None:
        super().__init__()
        configs = [EmbeddingBagConfig(n, task.width, f"f{i}") for i, n in enumerate(task.rows)]
        self.tables = EmbeddingBagCollection(
            configs, budget=share, cache=cache, fused_optimizer="adagrad", lr=lr
        )

    def forward(self, batch: Samples) -> Tensor:
        return self.tables(batch.ids, batch.lengths).values()


class _Plain(nn.Module):
    """Tables of at most `cap` rows. Larger ones take ids modulo that; or multiply a row for the
    remainder with one for the quotient (Shi et al., "Compositional Embeddings", KDD 2020)."""

    def __init__(self, task: Task, kind: str, share: float) -> None:
        super().__init__()
        most, has_quotients = max(task.rows), kind == "quotient-remainder"

        def quotients(rows: int, cap: int) -> int:
            return ceil_div(rows, cap) if has_quotients and rows > cap else 0

        def stored(cap: int) -> int:
            return sum(min(rows, cap) + quotients(rows, cap) for rows in task.rows)

        fewest = int(most**0.5) if has_quotients else 1
        fitting = bisect.bisect(range(fewest, most + 1), share * sum(task.rows), key=stored)
        self.cap = most if kind == "dense" else fewest + max(fitting - 1, 0)
        self.remainders = nn.ParameterList(
            torch.randn(min(rows, self.cap), task.width) * (3 * rows) ** -0.5 for rows in task.rows
        )
        self.quotients = nn.ParameterList(
            torch.ones(quotients(rows, self.cap), task.width) for rows in task.rows
        )

    def forward(self, batch: Samples) -> Tensor:
        lengths = batch.lengths.view(len(self.remainders), -1)
        features = zip(batch.ids.split(lengths.sum(1).tolist()), lengths, strict=True)
        pooled = []
        for table, (ids, own) in enumerate(features):
            rows = nn.functional.embedding(ids % self.cap, self.remainders[table], sparse=True)
            if len(quotients := self.quotients[table]):
                rows = rows * nn.functional.embedding(ids // self.cap, quotients, sparse=True)
            bags = torch.repeat_interleave(own, output_size=len(ids))
            pooled.append(rows.new_zeros(len(own), rows.shape[1]).index_add(0, bags, rows))
        return torch.cat(pooled, 1)


# Showing the points.


def as_table(points: Sequence[Point]) -> Any:
    """Those of one task, for Rich."""
    from rich.table import Table
    from rich.text import Text

    first = points[0]
    table = Table(title=Text(f"{first.task}: held-out {first.metric}"), box=None)
    for heading in ("Table", "Budget", "Bytes", "lr", "Mean", "Seeds' range", "− dense"):
        table.add_column(heading, justify="left" if heading == "Table" else "right")
    for point in sorted(points, key=lambda point: -point.share):
        low, high = min(point.scores.values()), max(point.scores.values())
        table.add_row(
            *(point.kind, f"{point.share:.1%}", f"{point.bytes:,}", f"{point.lr:g}"),
            *(
                f"{point.mean():.4f}",
                f"{low:.4f}–{high:.4f}",
                f"{point.mean() - first.mean():+.4f}",
            ),
        )
    return table


def as_csv(points: Sequence[Point]) -> str:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(_COLUMNS)
    writer.writerows((*point[:-1], *score) for point in points for score in point.scores.items())
    return text.getvalue()


def recognise_csv(path: Path) -> None:
    if not read_bytes(path, size_limit=1 << 20).startswith(",".join(_COLUMNS).encode()):
        raise BadFileError(path, "is not a table of embeddings' quality")


def as_figure(points: Sequence[Point]) -> Any:
    """A panel for each task. Bars span the seeds."""
    tasks = [list(own) for _, own in itertools.groupby(points, lambda point: point.task)]
    figure = require("matplotlib.figure", extra="report").Figure(
        figsize=(5.5 * len(tasks), 4), layout="constrained"
    )
    for axes, own in zip(figure.subplots(1, len(tasks), squeeze=False)[0], tasks, strict=True):
        axes.axhline(own[0].mean(), color="gray", linestyle=":")
        for kind in KINDS:
            line = [point for point in own if point.kind == kind]
            below = [max(point.mean() - min(point.scores.values()), 0) for point in line]
            above = [max(max(point.scores.values()) - point.mean(), 0) for point in line]
            sizes, means = [point.bytes for point in line], [point.mean() for point in line]
            axes.errorbar(sizes, means, (below, above), marker="o", capsize=3, label=kind)
        axes.set(xscale="log", xlabel="bytes", ylabel=f"held-out {own[0].metric}")
        axes.set_title(own[0].task, parse_math=False)
        axes.legend()
    return figure
