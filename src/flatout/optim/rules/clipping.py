"""Clipping and compression, for gradients or for updates."""

import math
from collections.abc import Mapping
from types import MappingProxyType

from flatout.optim.compiler.graph import (
    Value,
    clamp,
    log,
    log1p,
    maximum,
    norm,
    rms,
    sign,
    sqrt,
    tanh,
    where,
)
from flatout.optim.compiler.tracing import Rule, Step


def _l2(x: Value, step: Step) -> Value:
    return x / maximum(norm(x), 1)


def _rms(x: Value, step: Step) -> Value:
    return x / maximum(rms(x), 1)


def _global_l2(x: Value, step: Step) -> Value:
    return x / maximum(sqrt(step.total(x * x, name="clipped_squares")), 1)


def _global_rms(x: Value, step: Step) -> Value:
    squares = step.total(x * x, name="clipped_squares")
    return x / maximum(sqrt(squares / step.total(step.numel, name="clipped_elements")), 1)


def _l2_normalize(x: Value, step: Step) -> Value:
    return x / maximum(norm(x), 1e-8)


def _rms_normalize(x: Value, step: Step) -> Value:
    return x / maximum(rms(x), 1e-6)


def _trust_region(x: Value, step: Step) -> Value:
    y = x / 1.5
    return clamp(1.5 * (0.9 * tanh(y) + 0.1 * sign(y) * log1p(abs(y))), -2, 2)


def _mu_law(x: Value, step: Step) -> Value:
    return sign(x) * log1p(127 * abs(x)) / math.log(128)


def _a_law(x: Value, step: Step) -> Value:
    y = 87.6 * abs(x)
    return sign(x) * where(y < 1, y, 1 + log(y)) / (1 + math.log(87.6))


def _softsign(x: Value, step: Step) -> Value:
    return 2 * x / (1 + abs(x))


CLIPPINGS: Mapping[str, Rule] = MappingProxyType(
    {
        "l2": _l2,
        "rms": _rms,
        "global_l2": _global_l2,
        "global_rms": _global_rms,
        "l2_normalize": _l2_normalize,
        "rms_normalize": _rms_normalize,
        "trust_region": _trust_region,
        "mu_law": _mu_law,
        "a_law": _a_law,
        "softsign": _softsign,
    }
)
"""The rules that `gradient_clipping` and `update_clipping` take by name.

| Name | Result |
|---|---|
| `"l2"`, `"rms"` | x / max(1, its norm or root mean square), for each tensor |
| `"global_l2"`, `"global_rms"` | The same, over the group |
| `"l2_normalize"`, `"rms_normalize"` | x at norm, or root mean square, 1 |
| `"trust_region"` | 1.5·(0.9·tanh y + 0.1·sign y·ln(1 + abs y)) within ±2, for y = x / 1.5 |
| `"mu_law"`, `"a_law"` | The telephone companding laws, with μ = 127 and A = 87.6 |
| `"softsign"` | 2x / (1 + abs x) |
"""
