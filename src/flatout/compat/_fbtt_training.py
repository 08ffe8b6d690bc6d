"""How FBTT-Embedding trains: its five initialisers, and the rules that `OptimType` names."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from flatout.embedding.rules import BETAS, Direction, Rule, Step, adagrad, over_root, sgd, squared
from flatout.runtime.checks import check_choice

WEIGHT_DISTS = ("uniform", "naive-uniform", "normal", "approx-normal", "approx-uniform")


def initial_cores(
    weight_dist: str, shapes: Sequence[tuple[int, ...]], rows: int, width: int
) -> list[Tensor]:
    """CPU cores of `shapes`, each [tables × p, left rank, q, right rank], by torch's seed."""
    check_choice("weight_dist", weight_dist, WEIGHT_DISTS)
    with torch.device("cpu"):
        if weight_dist == "approx-uniform":
            return [core * rows ** (-1 / 6) for core in _approximately_uniform(shapes)]
        ranks = math.prod(shape[1] for shape in shapes)
        draw, scale = {
            "uniform": (torch.rand, (2 / ((rows + width) * ranks)) ** (1 / (2 * len(shapes)))),
            "naive-uniform": (torch.rand, rows**-0.5),
            "normal": (torch.randn, rows**-0.5),
            "approx-normal": (_normal_tails, (3 * rows) ** (-1 / 6)),
        }[weight_dist]
        return [draw(shape) * scale for shape in shapes]  # type: ignore[operator]


def _normal_tails(shape: tuple[int, ...]) -> Tensor:
    """Standard normal values, given that they lie at least 2 from 0."""
    tail = math.erfc(math.sqrt(2)) / 2
    magnitude = torch.special.ndtri((1 - torch.rand(shape, dtype=torch.float64)) * tail)
    return (magnitude * (2 * torch.randint(2, shape) - 1)).float()


def _approximately_uniform(shapes: Sequence[tuple[int, ...]]) -> list[Tensor]:
    """Cores whose product is close to the sum of two combs, one in each of the later cores."""
    if len(shapes) != 3 or shapes[2][1] < 2:
        raise ValueError(
            "weight_dist is 'approx-uniform'; that needs three cores and a second rank above 1"
        )
    _, r1, _, r2 = shapes[1]
    first, middle, last = (0.01 * torch.randn(shape) for shape in shapes)
    first += r1**-0.5
    middle += r1**-0.5

    fibres = (shapes[1][0], 1, shapes[1][2], 1)
    fibre = 1e-4 * r1**0.5 * torch.randn(fibres[0], r1, *fibres[2:])
    fibre.scatter_(1, torch.randint(r1, fibres), _teeth(fibres) * r1**0.5)
    middle.scatter_(3, 2 * torch.randint((r2 + 1) // 2, fibres).expand_as(fibre), fibre)

    entries = (shapes[2][0], 1, shapes[2][2], 1)
    last.scatter_(1, 2 * torch.randint(r2 // 2, entries) + 1, _teeth(entries))
    return [first, middle, last]


def _teeth(shape: tuple[int, ...]) -> Tensor:
    return torch.randint(-14, 15, shape) / 15 + (2 * torch.rand(shape) - 1) * 0.7 / 60


# To a rule, each core of each table is a layer, and so is the cache. Its settings are its paper's.

_LARS_MOMENTUM, _LARS_TRUST = 0.9, 0.001


def _adam(
    weight: Tensor, gradient: Tensor, step: Step, mean: Tensor, squares: Tensor, steps: Tensor
) -> Direction:
    """Each row counts its own steps, because one of the cache starts again with each new id."""
    mean = mean.lerp(gradient, 1 - BETAS[0])
    squares = squares.lerp(squared(gradient, like=squares), 1 - BETAS[1])
    steps = steps + 1
    first, second = (-torch.expm1(steps * math.log(beta)) for beta in BETAS)
    unbiased = squares / (second if squares.ndim == steps.ndim else second[..., None])
    return over_root(mean / first[..., None], unbiased, step.eps), (mean, squares, steps)


def _lamb(weight: Tensor, gradient: Tensor, step: Step, *state: Tensor) -> Direction:
    direction, new_state = _adam(weight, gradient, step, *state)
    return direction * _trust_ratio(weight, direction, 1.0), new_state


def _lars(weight: Tensor, gradient: Tensor, step: Step, velocity: Tensor) -> Direction:
    velocity = _LARS_MOMENTUM * velocity + gradient * _trust_ratio(weight, gradient, _LARS_TRUST)
    return velocity, (velocity,)


def _trust_ratio(weight: Tensor, update: Tensor, trust: float) -> Tensor:
    size, length = (torch.linalg.matrix_norm(each, keepdim=True) for each in (weight, update))
    return torch.where((size > 0) & (length > 0), trust * size / length, 1)


_ADAM, _PARTIAL_ADAM = ("element", "element", "row"), ("element", "row", "row")
RULES = {
    rule.name: rule
    for rule in (
        Rule("sgd", sgd, kernel="sgd"),
        Rule("adagrad", adagrad, ("element",), cache_state=("row",), kernel="adagrad"),
        Rule("exact_row_wise_adagrad", adagrad, ("row",)),
        Rule("adam", _adam, _ADAM),
        Rule("lamb", _lamb, _ADAM),
        Rule("partial_row_wise_adam", _adam, _PARTIAL_ADAM),
        Rule("partial_row_wise_lamb", _lamb, _PARTIAL_ADAM),
        Rule("lars_sgd", _lars, ("element",)),
    )
}
