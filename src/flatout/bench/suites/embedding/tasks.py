"""What tables are trained on to measure their quality: synthetic clicks, or a labelled corpus."""

import itertools
import re
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from flatout.bench.suites.embedding.workload import zipf_ids
from flatout.runtime.files import BadFileError, read_bytes

_LARGEST_FILE = 256 << 20
_CLICK_ROWS = (1_000_000, 400_000, 100_000, 30_000, 3000, 500, 50, 5)
_TRUE_WIDTH = 4


class Samples(NamedTuple):
    """A batch. `ids` and `lengths` have all samples of one feature, and then of the next."""

    ids: Tensor
    lengths: Tensor
    labels: Tensor


@dataclass(frozen=True)
class Task:
    """Data, and the model around the tables, of which there is one for each feature.

    Attributes:
        head: Builds the layers that take the pooled rows, side by side.
        score: The held-out metric, from all outputs and labels. Higher is better.
    """

    name: str
    metric: str
    rows: Sequence[int]
    width: int
    training: list[Samples]
    held_out: list[Samples]
    head: Callable[[], nn.Module]
    loss: Callable[[Tensor, Tensor], Tensor]
    score: Callable[[Tensor, Tensor], float]

    def to(self, device: torch.device) -> "Task":
        training, held_out = (
            [Samples(*(tensor.to(device) for tensor in batch)) for batch in batches]
            for batches in (self.training, self.held_out)
        )
        return replace(self, training=training, held_out=held_out)


def clicks(samples: int, rows: Sequence[int] = _CLICK_ROWS, batch_size: int = 1024) -> Task:
    """One pass over clicks on Zipf ids. Each id has a bias, and a vector that meets the others'."""
    total = samples + samples // 4
    ids = torch.stack([zipf_ids(count, total) for count in rows])
    effects = torch.stack(
        [torch.randn(count, 1 + _TRUE_WIDTH)[own] for count, own in zip(rows, ids, strict=True)]
    )
    biases, vectors = effects[..., 0], effects[..., 1:]
    pairs = (vectors.sum(0).square() - vectors.square().sum(0)).sum(1) / 2
    logits = 1.2 * _standardised(biases.sum(0)) + 0.6 * _standardised(pairs) - 1.4
    labels = torch.bernoulli(logits.sigmoid())

    def batches(part: slice) -> list[Samples]:
        pieces = zip(ids[:, part].split(batch_size, 1), labels[part].split(batch_size), strict=True)
        return [Samples(x.flatten(), torch.ones_like(x).flatten(), y) for x, y in pieces]

    width = 16
    return Task(
        name="Zipf clicks",
        metric="AUC",
        rows=rows,
        width=width,
        training=batches(slice(samples)),
        held_out=batches(slice(samples, None)),
        head=lambda: _Interactions(len(rows), width),
        loss=F.binary_cross_entropy_with_logits,
        score=area_under_curve,
    )


def topics(
    name: str,
    texts: Sequence[tuple[str, str]],
    rows: int = 1_000_000,
    epochs: int = 3,
    batch_size: int = 512,
) -> Task:
    """Classifying texts by their hashed words and pairs of words. A tenth of them is held out."""
    classes = {label: index for index, label in enumerate(sorted({label for label, _ in texts}))}
    examples = [(classes[label], _hashed_ngrams(text, rows)) for label, text in texts]
    examples = [examples[index] for index in torch.randperm(len(examples)).tolist()]
    cut, width = len(examples) // 10, 32

    def batches(part: list[tuple[int, list[int]]]) -> list[Samples]:
        result = []
        for start in range(0, len(part), batch_size):
            labels, bags = zip(*part[start : start + batch_size], strict=True)
            lists = ([*itertools.chain(*bags)], [*map(len, bags)], labels)
            result.append(Samples(*(torch.tensor(each, dtype=torch.int64) for each in lists)))
        return result

    return Task(
        *(name, "accuracy", [rows], width),
        *(batches(examples[cut:]) * epochs, batches(examples[:cut])),
        head=lambda: nn.Linear(width, len(classes)),
        loss=F.cross_entropy,
        score=lambda logits, labels: (logits.argmax(1) == labels).float().mean().item(),
    )


def area_under_curve(scores: Tensor, labels: Tensor) -> float:
    """The chance that a click outscores a sample without one. A tie counts half."""
    clicked, others = scores[labels > 0], scores[labels == 0].sort().values
    below = torch.searchsorted(others, clicked) + torch.searchsorted(others, clicked, right=True)
    return int(below.sum()) / (2 * len(clicked) * len(others))


class _Interactions(nn.Module):
    """As in DLRM, a perceptron is given the rows and their dot products."""

    def __init__(self, features: int, width: int) -> None:
        super().__init__()
        self.features = features
        inputs = features * (width + features)
        self.top = nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, 1))

    def forward(self, pooled: Tensor) -> Tensor:
        rows = pooled.unflatten(1, (self.features, -1))
        return self.top(torch.cat([pooled, (rows @ rows.mT).triu(1).flatten(1)], 1))[:, 0]


def _standardised(values: Tensor) -> Tensor:
    return (values - values.mean()) / values.std()


def read_corpus(path: Path) -> list[tuple[str, str]]:
    """Labels and texts: WordNet's glosses by lexicographer file, or `label<TAB>text` lines."""
    files = sorted(path.glob("data.*")) if path.is_dir() else [path]
    pattern = r"^\d+ (\d+) .*? \| (.*)$" if path.is_dir() else r"^ *(\S[^\t\n]*?) *\t(.*)$"
    try:
        contents = [read_bytes(x, size_limit=_LARGEST_FILE).decode("utf-8-sig") for x in files]
    except UnicodeDecodeError:
        raise BadFileError(path, "is not UTF-8 text") from None
    texts = [pair for text in contents for pair in re.findall(pattern, text, re.MULTILINE)]
    if len(texts) < 10:
        raise BadFileError(path, f"holds {len(texts)} labelled texts; at least 10 are needed")
    return texts


def _hashed_ngrams(text: str, rows: int) -> list[int]:
    words = re.findall(r"\w+", text.lower())
    pairs = map(" ".join, itertools.pairwise(["^", *words]))
    return [zlib.crc32(ngram.encode()) % rows for ngram in (*words, *pairs)]
