"""Train a DLRM-style click model whose 26 embedding tables take a hundredth of their dense size.

    python examples/train_click_model.py train.txt

The file has the format of Criteo's click logs, plain or gzipped: on each line a label, 13 counts
and 26 hexadecimal categories, separated by tabs, of which any but the label may be empty. Without a
file, clicks are made up. The data is read once, and each batch is scored before it is learned from.
"""

import argparse
import gzip
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, nn

from flatout.embedding import EmbeddingBagCollection, EmbeddingBagConfig

COUNTS = 13
# The distinct values of each category in Criteo's Display Advertising Challenge.
ROWS = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27),
    *(14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)


class Batch(NamedTuple):
    counts: Tensor  # [samples, 13]
    ids: Tensor  # Those of the first category, then of the second, ...
    lengths: Tensor  # [26, samples]: 1, or 0 where the category is missing.
    labels: Tensor


class ClickModel(nn.Module):
    def __init__(self, tables: EmbeddingBagCollection, width: int) -> None:
        super().__init__()
        self.tables, self.width = tables, width
        self.bottom = nn.Sequential(nn.Linear(COUNTS, 64), nn.ReLU(), nn.Linear(64, width))
        vectors = len(ROWS) + 1
        self.top = nn.Sequential(
            nn.Linear(vectors * (width + vectors), 128), nn.ReLU(), nn.Linear(128, 1)
        )

    def forward(self, counts: Tensor, ids: Tensor, lengths: Tensor) -> Tensor:
        joined = torch.cat([self.bottom(counts), self.tables(ids, lengths).values()], dim=1)
        vectors = joined.unflatten(1, (-1, self.width))
        products = (vectors @ vectors.mT).triu(1).flatten(1)
        return self.top(torch.cat([joined, products], dim=1))[:, 0]


def read_clicks(path: Path, rows: list[int], size: int) -> Iterator[Batch]:
    """Categories are hashed into their tables, so they need no dictionary."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        samples = (parse(line, number, rows) for number, line in enumerate(file, 1) if line.strip())
        while batch := list(itertools.islice(samples, size)):
            labels, counts, ids = map(torch.tensor, zip(*batch, strict=True))
            present = ids.T >= 0
            yield Batch(counts, ids.T[present], present.int(), labels)


def parse(line: str, number: int, rows: list[int]) -> tuple[float, list[float], list[int]]:
    label, *fields = line.rstrip("\r\n").split("\t")
    try:
        counts = [math.log(1 + max(int(text or 0), 0)) for text in fields[:COUNTS]]
        pairs = zip(fields[COUNTS:], rows, strict=True)
        ids = [int(text, 16) % count if text else -1 for text, count in pairs]
        return float(("0", "1").index(label)), counts, ids
    except ValueError:
        raise ValueError(f"line {number} is not 0 or 1, 13 integers and 26 hex numbers") from None


def make_up_clicks(rows: list[int], size: int) -> Iterator[Batch]:
    """Ids follow Zipf's law, and each has an effect of its own on the odds of a click."""
    limits = torch.tensor(rows, dtype=torch.float64)[:, None]
    while True:
        places = (limits + 1) ** torch.rand(len(rows), size, dtype=torch.float64)
        ids = places.long() * 2_147_483_647 % limits.long()
        counts = torch.rand(size, COUNTS)
        logits = 0.5 * torch.sin(ids * limits.sqrt()).sum(0) + counts[:, 0] - 2
        labels = torch.bernoulli(logits.sigmoid()).float()
        yield Batch(counts, ids.flatten(), torch.ones_like(ids), labels)


def area_under_curve(logits: Tensor, labels: Tensor) -> float:
    clicked, others = logits[labels == 1], logits[labels == 0].sort().values
    return torch.searchsorted(others, clicked).double().mean().item() / max(len(others), 1)


def train(model: ClickModel, batches: Iterator[Batch], device: torch.device, every: int) -> int:
    """Gives the number of samples. The tables step inside backward, and have no gradients."""
    optimizer = torch.optim.Adam([*model.bottom.parameters(), *model.top.parameters()], lr=2e-3)
    samples = 0
    while True:
        start, scored = time.perf_counter(), []
        for batch in itertools.islice(batches, every):
            counts, ids, lengths, labels = (tensor.to(device) for tensor in batch)
            logits = model(counts, ids, lengths)
            nn.functional.binary_cross_entropy_with_logits(logits, labels).backward()
            optimizer.step()
            optimizer.zero_grad()
            scored.append(torch.stack([logits.detach(), labels]))
        if not scored:
            return samples
        logits, labels = torch.cat(scored, dim=1).cpu()
        samples, rate = samples + len(labels), len(labels) / (time.perf_counter() - start)
        loss = nn.functional.binary_cross_entropy_with_logits(logits, labels)
        auc = area_under_curve(logits, labels)
        print(f"{samples:>12,} samples  loss {loss:.4f}  AUC {auc:.4f}  {rate:,.0f}/s", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("clicks", type=Path, nargs="?", help="a file in Criteo's format")
    parser.add_argument("--steps", type=positive, help="default: the whole file, or 500")
    parser.add_argument("--batch-size", type=positive, default=2048)
    parser.add_argument("--width", type=positive, default=16)
    parser.add_argument("--most-rows", type=positive, default=max(ROWS), help="of any table")
    parser.add_argument("--budget", type=float, help="a share of the dense bytes; default: 0.01")
    parser.add_argument("--lr", type=float, default=0.05, help="for the tables")
    parser.add_argument("--report-every", type=positive, default=100, help="steps")
    parser.add_argument("--save", type=Path, help="a new file for the model's state_dict")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(argv)
    if options.save and (options.save.exists() or not options.save.parent.is_dir()):
        parser.error(f"{options.save} must be a new file in a folder that exists")
    device, width = torch.device(options.device), options.width
    rows = [min(count, options.most_rows) for count in ROWS]
    configs = [EmbeddingBagConfig(count, width, f"C{n}") for n, count in enumerate(rows, 1)]
    if options.clicks is None:
        batches, steps = make_up_clicks(rows, options.batch_size), options.steps or 500
    else:
        batches, steps = read_clicks(options.clicks, rows, options.batch_size), options.steps

    torch.manual_seed(0)
    try:
        tables = EmbeddingBagCollection(
            configs, budget=options.budget, fused_optimizer="rowwise_adagrad", lr=options.lr
        )
    except ValueError as error:
        parser.error(str(error))
    size = sum(parameter.nbytes for parameter in tables.parameters())
    print(f"The tables take {size / 1e6:,.1f} MB, in place of {4 * width * sum(rows) / 1e6:,.1f}")
    model = ClickModel(tables, width).to(device)
    try:
        if not train(model, itertools.islice(batches, steps), device, options.report_every):
            parser.error(f"{options.clicks} holds no samples")
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"{options.clicks}: {error}")
    if options.save:
        torch.save(model.state_dict(), options.save)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


if __name__ == "__main__":
    main()
