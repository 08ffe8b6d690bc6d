"""The rules that FBTT-Embedding's `OptimType` names.

Each core of each table is a layer to them, and so is the cache. Their settings are the papers'.
"""

import math

import torch
from torch import Tensor

from flatout.embedding.rules import Direction, Rule, adagrad, over_root, sgd, squared

_BETAS = (0.9, 0.999)
_LARS_MOMENTUM, _LARS_TRUST = 0.9, 0.001


def _adam(
    weight: Tensor, gradient: Tensor, eps: float, mean: Tensor, squares: Tensor, steps: Tensor
) -> Direction:
    """Each row counts its own steps, because one of the cache starts again with each new id."""
    mean = mean.lerp(gradient, 1 - _BETAS[0])
    squares = squares.lerp(squared(gradient, like=squares), 1 - _BETAS[1])
    steps = steps + 1
    first, second = (-torch.expm1(steps * math.log(beta)) for beta in _BETAS)
    unbiased = squares / (second if squares.ndim == steps.ndim else second[..., None])
    return over_root(mean / first[..., None], unbiased, eps), (mean, squares, steps)


def _lamb(weight: Tensor, gradient: Tensor, eps: float, *state: Tensor) -> Direction:
    direction, new_state = _adam(weight, gradient, eps, *state)
    return direction * _trust_ratio(weight, direction, 1.0), new_state


def _lars(weight: Tensor, gradient: Tensor, eps: float, velocity: Tensor) -> Direction:
    velocity = _LARS_MOMENTUM * velocity + gradient * _trust_ratio(weight, gradient, _LARS_TRUST)
    return velocity, (velocity,)


def _trust_ratio(weight: Tensor, update: Tensor, trust: float) -> Tensor:
    size, length = (torch.linalg.matrix_norm(each, keepdim=True) for each in (weight, update))
    return torch.where((size > 0) & (length > 0), trust * size / length, 1)


_ADAM, _PARTIAL_ADAM = ("element", "element", "row"), ("element", "row", "row")
RULES = {
    rule.name: rule
    for rule in (
        Rule("sgd", sgd),
        Rule("adagrad", adagrad, ("element",), cache_state=("row",)),
        Rule("exact_row_wise_adagrad", adagrad, ("row",)),
        Rule("adam", _adam, _ADAM),
        Rule("lamb", _lamb, _ADAM),
        Rule("partial_row_wise_adam", _adam, _PARTIAL_ADAM),
        Rule("partial_row_wise_lamb", _lamb, _PARTIAL_ADAM),
        Rule("lars_sgd", _lars, ("element",)),
    )
}
