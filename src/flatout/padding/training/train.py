"""Fits the tree that loses the least time.

The tree is a scikit-learn regressor on the time that each choice loses. A leaf takes the choice
that loses least in total, so a rare large loss outweighs many near ties. Besides sizes and
alignments, the tree can split on the cost model's estimate of each choice's gain.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flatout.padding.estimate import FEATURES, features_of
from flatout.padding.gemm import Choice
from flatout.padding.model import Leaf, Model, Split
from flatout.padding.training.logs import Sample, is_held_out, shape_bucket
from flatout.runtime.optional import require

Array = NDArray[Any]

_LEAST_SAMPLES = 10
_FOLDS = 5
_LEAF_COUNTS = (4, 8, 16, 32, 64, 128)
_LEAST_LEAF, _LEAST_LEAF_SHARE = 5, 1 / 250
# Splits are sought among small losses: past this, a choice is simply a bad one.
_LOSS_CEILING = np.log(1.4)
# A leaf is sure if its choice loses no more than this, on average.
_SURE_LOSS = np.log(1.015)
_RANGED_FEATURES = ("m", "k", "n", "batch", "flops", "bytes")


@dataclass(frozen=True)
class _Data:
    """A row a sample. A loss is the logarithm of a choice's time over the best choice's."""

    features: Array
    losses: Array
    choices: tuple[Choice, ...]

    def __getitem__(self, rows: Array) -> "_Data":
        return _Data(self.features[rows], self.losses[rows], self.choices)


def train(samples: Sequence[Sample], *, max_leaves: int = _LEAF_COUNTS[-1]) -> Model:
    """A model of the samples that are not held out. Cross-validation by shape sets its size."""
    samples = [sample for sample in samples if not is_held_out(sample.gemm)]
    if len(samples) < _LEAST_SAMPLES:
        raise ValueError(
            f"only {len(samples)} samples are left once the held-out shapes are set aside; "
            f"training needs at least {_LEAST_SAMPLES}"
        )
    seconds = np.array([list(sample.seconds.values()) for sample in samples])
    data = _Data(
        np.array([list(features_of(sample.gemm).values()) for sample in samples], dtype=float),
        np.log(seconds / seconds.min(axis=1, keepdims=True)),
        tuple(samples[0].seconds),
    )
    folds = np.array([shape_bucket(sample.gemm) % _FOLDS for sample in samples])
    sizes = [*(count for count in _LEAF_COUNTS if count < max_leaves), max_leaves]
    leaves = min(sizes, key=lambda count: _validation_loss(data, folds, count))
    dtypes = np.array([sample.gemm.dtype for sample in samples])
    return Model(
        cards=tuple(sorted({sample.card for sample in samples})),
        software=tuple(sorted({sample.software for sample in samples})),
        seen={str(dtype): _ranges(data[dtypes == dtype]) for dtype in np.unique(dtypes)},
        tree=_convert(_fit(data, leaves).tree_, 0, data),
    )


def _fit(data: _Data, leaves: int) -> Any:
    regressor = require("sklearn.tree", extra="learn").DecisionTreeRegressor(
        max_leaf_nodes=leaves,
        max_depth=32,
        min_samples_leaf=max(_LEAST_LEAF, int(_LEAST_LEAF_SHARE * len(data.losses))),
        random_state=0,
    )
    return regressor.fit(_compress(data.features), np.minimum(data.losses, _LOSS_CEILING))


def _compress(features: Array) -> Array:
    """scikit-learn splits halfway between values, and these span many orders of magnitude."""
    return np.log(features + 1e-12).astype(np.float32)


def _validation_loss(data: _Data, folds: Array, leaves: int) -> float:
    total = 0.0
    for fold in np.unique(folds) if len(np.unique(folds)) > 1 else ():
        known, unknown = data[folds != fold], data[folds == fold]
        regressor = _fit(known, leaves)
        losses_by_leaf = np.zeros((regressor.tree_.node_count, len(data.choices)))
        np.add.at(losses_by_leaf, regressor.apply(_compress(known.features)), known.losses)
        chosen = losses_by_leaf.argmin(axis=1)[regressor.apply(_compress(unknown.features))]
        total += unknown.losses[np.arange(len(chosen)), chosen].sum()
    return total


def _convert(tree: Any, index: int, data: _Data) -> Leaf | Split:
    """scikit-learn's subtree as ours, without the splits that change no answer."""
    if tree.children_left[index] < 0:
        return _leaf(data)
    values = data.features[:, tree.feature[index]]
    is_low = _compress(values) <= tree.threshold[index]
    at_most = _convert(tree, tree.children_left[index], data[is_low])
    above = _convert(tree, tree.children_right[index], data[~is_low])
    if isinstance(at_most, Leaf) and isinstance(above, Leaf):
        answers = {(leaf.ranking[0], _runner_up(leaf), leaf.sure) for leaf in (at_most, above)}
        if len(answers) == 1:
            return _leaf(data)
    threshold = _round_between(values[is_low].max(), values[~is_low].min())
    return Split(FEATURES[tree.feature[index]], threshold, at_most, above)


def _leaf(data: _Data) -> Leaf:
    order = data.losses.mean(axis=0).argsort(kind="stable")
    losses = data.losses[:, order[0]]
    sure = losses.mean() <= _SURE_LOSS
    return Leaf(tuple(data.choices[index] for index in order), bool(sure), len(losses))


def _runner_up(leaf: Leaf) -> Choice:
    """The answer for a product with a bias, which cannot be staggered."""
    return next(choice for choice in leaf.ranking if choice != "staggered")


def _round_between(low: float, high: float) -> float:
    """A number in [low, high) that has few digits, so that the rules can be read."""
    middle = (low * high) ** 0.5 if low else high / 2
    rounded = (float(f"{middle:.{digits}g}") for digits in range(1, 18))
    return next((value for value in rounded if low <= value < high), float(low))


def _ranges(data: _Data) -> dict[str, tuple[float, float]]:
    columns = {name: data.features[:, FEATURES.index(name)] for name in _RANGED_FEATURES}
    return {name: (float(values.min()), float(values.max())) for name, values in columns.items()}
