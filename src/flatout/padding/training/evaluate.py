"""Judges a model, and the fixed policies, against perfect choice, and plots the result."""

import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from flatout.padding.gemm import Choice
from flatout.padding.model import Model
from flatout.padding.training.logs import Sample
from flatout.runtime.optional import require

# Timings repeat to about this, so a closer call has no wrong answer.
_NEVER_TIMING = "model, never timing"
_TIE = 1.02
_INDUCTOR_MARGIN = 1.1


@dataclass(frozen=True)
class Policy:
    """Regret is the time of the policy's choice over that of the best, for each sample."""

    name: str
    regrets: list[float]
    speedup: float | None  # Over never padding, on half precision and TF32: the geometric mean.

    @property
    def mean_regret(self) -> float:
        return statistics.geometric_mean(self.regrets)

    @property
    def tail_regret(self) -> float:
        return float(np.percentile(self.regrets, 99))

    @property
    def worst_regret(self) -> float:
        return max(self.regrets)


@dataclass(frozen=True)
class Evaluation:
    correct: int
    wrong: int
    unsure: int
    policies: list[Policy]

    @property
    def regret_without_timing(self) -> float:
        return next(each.mean_regret for each in self.policies if each.name == _NEVER_TIMING)


def evaluate(model: Model, samples: Sequence[Sample]) -> Evaluation:
    """Where the model is unsure and would time the choices, it is credited with the best."""
    if not samples:
        raise ValueError("there are no samples to evaluate on")
    verdicts: Counter[str] = Counter()
    picks = []
    for sample in samples:
        seconds, answer = sample.seconds, model.predict(sample.gemm)
        best = min(seconds, key=seconds.__getitem__)
        guess = next(choice for choice in answer.ranking if choice in seconds)
        is_correct = seconds[guess] <= _TIE * seconds[best]
        verdicts["unsure" if not answer.sure else "correct" if is_correct else "wrong"] += 1
        inductor_pads = seconds["none"] > _INDUCTOR_MARGIN * seconds["all"]
        pick: dict[str, Choice] = {
            "model": best if answer.calls_for_timing(sample.gemm) else guess,
            _NEVER_TIMING: guess,
            "never pad": "none",
            "always pad": "all",
            "Inductor's 1.1× rule": "all" if inductor_pads else "none",
            "perfect choice": best,
        }
        picks.append(pick)
    policies = [_policy(name, [pick[name] for pick in picks], samples) for name in picks[0]]
    eager = [index for index, sample in enumerate(samples) if not sample.gemm.compiled]
    if 0 < len(eager) < len(samples):
        choices = [picks[index]["model"] for index in eager]
        policies.insert(
            1, _policy("model, eager only", choices, [samples[index] for index in eager])
        )
    return Evaluation(verdicts["correct"], verdicts["wrong"], verdicts["unsure"], policies)


def _policy(name: str, choices: list[Choice], samples: Sequence[Sample]) -> Policy:
    regrets, speedups = [], []
    for choice, sample in zip(choices, samples, strict=True):
        regrets.append(sample.seconds[choice] / min(sample.seconds.values()))
        if sample.gemm.dtype != "float32":
            speedups.append(sample.seconds["none"] / sample.seconds[choice])
    return Policy(name, regrets, statistics.geometric_mean(speedups) if speedups else None)


def regret_curves(evaluation: Evaluation) -> Any:
    """A matplotlib figure: for each policy, how many products lose at least a given factor."""
    figure = require("matplotlib.figure", extra="report").Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for policy in evaluation.policies:
        if policy.name != "perfect choice":
            regrets = sorted(policy.regrets, reverse=True)
            shares = [100 * (rank + 1) / len(regrets) for rank in range(len(regrets))]
            label = f"{policy.name}: mean {policy.mean_regret:.3f}×"
            axes.step(regrets, shares, where="post", label=label)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.yaxis.set_major_formatter("{x:g}%")
    axes.set_xlabel("Regret: time over that of the best choice")
    axes.set_ylabel("Products with at least this regret")
    axes.set_title(
        f"Time lost on {len(evaluation.policies[0].regrets):,} products (lower left is better)"
    )
    axes.grid(alpha=0.3)
    axes.legend()
    return figure
