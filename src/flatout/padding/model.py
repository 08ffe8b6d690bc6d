"""A trained decision tree: its answers, its rules in words, and its JSON file."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from flatout.padding.card import Card
from flatout.padding.estimate import is_worth_timing
from flatout.padding.features import FEATURES, features_of
from flatout.padding.problem import CHOICES, Choice, Problem
from flatout.runtime.files import BadFileError, JsonFormat, StrPath

_FILE = JsonFormat("flatout-padding-model", version=1, size_limit=4 << 20)
_MOST_DEPTH = 64


@dataclass(frozen=True)
class Leaf:
    ranking: tuple[Choice, ...]  # By the time lost on the leaf's samples, least first.
    sure: bool
    samples: int

    def calls_for_timing(self, problem: Problem) -> bool:
        """Free copies are lost to a product that waits to be timed, so there a guess is better."""
        is_fair_guess = self.samples > 0 and problem.has_free_copy
        return not self.sure and not is_fair_guess and is_worth_timing(problem)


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

    def predict(self, problem: Problem) -> Leaf:
        """The leaf that `problem` falls in, made unsure if nothing like it was seen."""
        features = features_of(problem)
        node = self.tree
        while isinstance(node, Split):
            node = node.at_most if features[node.feature] <= node.threshold else node.above
        ranges = self.seen.get(problem.dtype)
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
        document = _FILE.read(path)
        try:
            return _parse_model(document)
        except KeyError as error:
            raise BadFileError(path, f"is damaged: it lacks {error}") from error
        except (TypeError, ValueError, OverflowError) as error:
            raise BadFileError(path, f"is damaged: {error}") from error


def _rules(node: Leaf | Split, indent: str) -> Iterator[str]:
    if isinstance(node, Leaf):
        answer = node.ranking[0] if node.sure else f"unsure, probably {node.ranking[0]}"
        yield f"{indent}{answer}  ({node.samples} samples)"
        return
    yield f"{indent}if {node.feature} <= {node.threshold:g}:"
    yield from _rules(node.at_most, indent + "  ")
    yield f"{indent}else:"
    yield from _rules(node.above, indent + "  ")


def _parse_model(document: dict[str, Any]) -> Model:
    cards = tuple(
        Card(_typed(card["name"], str), _typed(card["chip"], str))
        for card in _typed(document["cards"], list)
    )
    if not cards:
        raise ValueError("it names no card")
    software = tuple(_typed(name, str) for name in _typed(document["software"], list))
    seen = {
        dtype: {
            _feature(name): (_number(low), _number(high))
            for name, (low, high) in _typed(ranges, dict).items()
        }
        for dtype, ranges in _typed(document["seen"], dict).items()
    }
    return Model(cards, software, seen, _parse_node(document["tree"], depth=0))


def _parse_node(node: Any, depth: int) -> Leaf | Split:
    if depth > _MOST_DEPTH:
        raise ValueError(f"its tree is more than {_MOST_DEPTH} deep")
    if "feature" in _typed(node, dict):
        branches = (_parse_node(node[side], depth + 1) for side in ("at_most", "above"))
        return Split(_feature(node["feature"]), _number(node["threshold"]), *branches)
    ranking = tuple(_typed(node["ranking"], list))
    if not {"none", "all"} <= set(ranking) <= set(CHOICES):
        raise ValueError(f"{list(ranking)} is no ranking of {', '.join(CHOICES)}")
    return Leaf(ranking, _typed(node["sure"], bool), _typed(node["samples"], int))


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind:
        raise TypeError(f"{value!r:.40} should be of type {kind.__name__}")
    return value


def _number(value: Any) -> float:
    if type(value) not in (int, float) or not math.isfinite(value):
        raise TypeError(f"{value!r:.40} should be a finite number")
    return float(value)


def _feature(name: Any) -> str:
    if name not in FEATURES:
        raise ValueError(f"{name!r:.40} is no feature")
    return str(name)
