"""A trained decision tree: the cards that it holds for, its answers, and its JSON file."""

from __future__ import annotations

import importlib.metadata
import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

import torch

from flatout.padding.estimate import FEATURES, features_of, is_worth_timing
from flatout.padding.gemm import Choice, Gemm
from flatout.runtime.backend import triton_installed
from flatout.runtime.device import device_facts
from flatout.runtime.files import BadFileError, JsonFormat, StrPath, validated

_FILE = JsonFormat("flatout-padding-model", version=1, size_limit=4 << 20)
_MOST_DEPTH = 64


@dataclass(frozen=True, order=True)
class Card:
    """`chip` is `cpu`, or a compute capability with its multiprocessors if known: `sm90x132`."""

    name: str
    chip: str

    def stands_for(self, other: Card) -> bool:
        """Whether timings from this card hold for `other`, as an H100's do for an H200."""
        return self.chip in (other.chip, other.chip.partition("x")[0])


def card_of(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card(device.type.upper(), device.type)
    facts = device_facts(device)
    maker = "sm" if facts.is_nvidia else "amd"  # torch gives an MI250 an H100's capability.
    return Card(facts.name, "{}{}{}x{}".format(maker, *facts.capability, facts.multiprocessors))


def software() -> str:
    triton = f" triton {importlib.metadata.version('triton')}" if triton_installed() else ""
    return f"torch {torch.__version__}{triton}"


@dataclass(frozen=True)
class Leaf:
    ranking: tuple[Choice, ...]  # By the time lost on the leaf's samples, least first.
    sure: bool
    samples: int

    def __post_init__(self) -> None:
        if not {"none", "all"} <= set(self.ranking):
            raise ValueError("a leaf's ranking lacks 'none' or 'all'")

    def calls_for_timing(self, gemm: Gemm) -> bool:
        """Free copies are lost to a product that waits to be timed, so there a guess is better."""
        is_fair_guess = self.samples > 0 and gemm.has_free_copy
        return not self.sure and not is_fair_guess and is_worth_timing(gemm)


@dataclass(frozen=True)
class Split:
    feature: str
    threshold: float
    at_most: Leaf | Split
    above: Leaf | Split


@dataclass(frozen=True)
class Model:
    """`seen` has, for each dtype that was trained on, the least and greatest of some features."""

    cards: tuple[Card, ...]
    software: tuple[str, ...]
    seen: dict[str, dict[str, tuple[float, float]]]
    tree: Leaf | Split

    def covers(self, card: Card) -> bool:
        return any(own.stands_for(card) for own in self.cards)

    def predict(self, gemm: Gemm) -> Leaf:
        """The leaf that `gemm` falls in, made unsure if nothing like it was seen."""
        features = features_of(gemm)
        node = self.tree
        while isinstance(node, Split):
            node = node.at_most if features[node.feature] <= node.threshold else node.above
        ranges = self.seen.get(gemm.dtype)
        if ranges and all(low <= features[name] <= high for name, (low, high) in ranges.items()):
            return node
        return Leaf(node.ranking, sure=False, samples=0)

    def rules(self) -> str:
        lines = [
            f"Trained on {', '.join(f'{card.name} ({card.chip})' for card in self.cards)}",
            f"with {', '.join(self.software)}",
            "",
            "unsure, unless the product is one of:",
        ]
        for dtype, ranges in self.seen.items():
            bounds = (f"{name} {low:g} to {high:g}" for name, (low, high) in ranges.items())
            lines.append(f"  {dtype} with {', '.join(bounds)}")
        return "\n".join([*lines, "", *_rules(self.tree, "")])

    def save(self, path: StrPath) -> None:
        _FILE.write(path, asdict(self), indent=1)

    @staticmethod
    def load(path: StrPath) -> Model:
        stored = validated(path, _FILE.read(path), _StoredModel)
        return Model(stored.cards, stored.software, stored.seen, _subtree(path, stored.tree, 0))


def _rules(node: Leaf | Split, indent: str) -> Iterator[str]:
    if isinstance(node, Leaf):
        answer = node.ranking[0] if node.sure else f"unsure, probably {node.ranking[0]}"
        yield f"{indent}{answer}  ({node.samples} samples)"
        return
    yield f"{indent}if {node.feature} <= {node.threshold:g}:"
    yield from _rules(node.at_most, indent + "  ")
    yield f"{indent}else:"
    yield from _rules(node.above, indent + "  ")


# Splits and leaves are stored without a tag, so msgspec takes the tree one node at a time.


@dataclass
class _StoredModel:
    cards: tuple[Card, ...]
    software: tuple[str, ...]
    seen: dict[str, dict[str, tuple[float, float]]]
    tree: dict[str, Any]

    def __post_init__(self) -> None:
        if not self.cards:
            raise ValueError("it names no card")
        for ranges in self.seen.values():
            for feature, bounds in ranges.items():
                _check_feature(feature, *bounds)


@dataclass
class _StoredSplit:
    feature: str
    threshold: float
    at_most: dict[str, Any]
    above: dict[str, Any]

    def __post_init__(self) -> None:
        _check_feature(self.feature, self.threshold)


def _subtree(path: StrPath, node: dict[str, Any], depth: int) -> Leaf | Split:
    if depth > _MOST_DEPTH:
        raise BadFileError(path, f"is damaged: its tree is more than {_MOST_DEPTH} deep")
    if "feature" not in node:
        return validated(path, node, Leaf)
    split = validated(path, node, _StoredSplit)
    branches = (_subtree(path, side, depth + 1) for side in (split.at_most, split.above))
    return Split(split.feature, split.threshold, *branches)


def _check_feature(name: str, *bounds: float) -> None:
    if name not in FEATURES:
        raise ValueError(f"{name!r:.40} is no feature")
    if not all(map(math.isfinite, bounds)):
        raise ValueError(f"a bound on {name} is not a finite number")
