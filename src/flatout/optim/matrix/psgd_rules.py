"""The update rules and the settings of the PSGD family."""

from dataclasses import dataclass
from typing import Any

import torch

from flatout.optim import rules
from flatout.optim.executor.stages import Stage
from flatout.optim.matrix.kronecker import MEMORY_SAVE_MODES
from flatout.optim.matrix.psgd_stages import Kronecker, KroneckerRotation
from flatout.optim.matrix.soap_rules import in_eigenbasis
from flatout.optim.matrix.soap_stages import RotationBack
from flatout.optim.rules import Step, Value, clamp, maximum, rms, sqrt
from flatout.optim.rules.moments import first_moment
from flatout.runtime.checks import FLOATS, check_choice, check_integer, check_number

_SHARED: dict[str, Any] = {
    "preconditioner_update_probability": None,
    "momentum_into_precond_update": True,
    "precond_grad_accum": False,
    "precond_lr": 0.1,
    "precond_init_scale": None,
    "precond_init_scale_scale": 1.0,
    "precond_init_scale_power": None,
    "q_dtype": None,
}
_FACTORS = {
    "max_size_triangular": 2048,
    "min_ndim_triangular": 2,
    "memory_save_mode": None,
    "merge_dims": False,
    "split": False,
    "lower_bound_beta": 0.9,
    "dampening": 1e-9,
    "precond_update_power_iterations": 2,
    "cuda_graphs": True,
}
_HESSIAN = {
    "hessian_approx": False,
    "hvp_interval": 1,
    "finite_differences": False,
    "fallback_to_finite_differences": True,
}
PRO_SETTINGS = _SHARED | _FACTORS | {"exp_avg_input": True, "cached": False}
KRON_SETTINGS = PRO_SETTINGS | _HESSIAN | {"store_triu_as_line": True, "delayed": False}
LATHER_SETTINGS = _SHARED | _FACTORS | _HESSIAN | {"store_triu_as_line": True}
LOW_RANK_SETTINGS = _SHARED | _HESSIAN | {"exp_avg_input": True, "delayed": False, "rank": None}

# A white update has entries of size 1.
_LARGEST_ENTRY = 10.0
_LARGEST_RMS = 2.0
_SQUARABLE = (1e-12, 1e12)


@dataclass(frozen=True)
class PsgdRule:
    """The momentum, or the gradient, through a stage that preconditions it."""

    stage: Stage

    def __call__(self, update: Value, step: Step) -> Value:
        return step._whole(self.stage, *_with_sample(_momentum(update, step), step))


@dataclass(frozen=True)
class DenseRule:
    """PSGD with dense factors, whose update has no trust region but is held near its white size.

    Q grows while gradients vanish, and takes as long to shrink when they return. Entries are
    clipped before the whole is, so that one row which wakes up does not silence the others.

    Attributes:
        root: Multiply by Q and not by Q'Q. The white size is then the root of the input's.
    """

    root: bool = False

    def __call__(self, update: Value, step: Step) -> Value:
        momentum = _momentum(update, step)
        white = clamp(sqrt(rms(momentum)), *_SQUARABLE) if self.root else 1
        stage = Kronecker(triangular=False, root=self.root)
        update = step._whole(stage, *_with_sample(momentum, step))
        update = clamp(update, -_LARGEST_ENTRY * white, _LARGEST_ENTRY * white)
        return update / maximum(rms(update) / (_LARGEST_RMS * white), 1)


@dataclass(frozen=True)
class LatherRule:
    rotation: KroneckerRotation

    def __call__(self, update: Value, step: Step) -> Value:
        back, inputs = RotationBack(self.rotation, ("exp_avg",)), _with_sample(update, step)
        return in_eigenbasis(rules.adam, back, step, *inputs, counts_first_step=True)


def _momentum(update: Value, step: Step) -> Value:
    return first_moment(update, step) if step.option("exp_avg_input") else update


def _with_sample(update: Value, step: Step) -> tuple[Value, ...]:
    """`update`, and then what the preconditioner is fitted to if that needs its own buffer."""
    if not step.option("momentum_into_precond_update"):
        return update, step.grad
    return (update, update) if step.option("precond_grad_accum") else (update,)


def check_psgd_group(group: dict[str, Any]) -> None:
    probability = group["preconditioner_update_probability"]
    if probability is not None and not callable(probability):
        check_number("preconditioner_update_probability", probability, at_least=0, at_most=1)
    check_number("precond_lr", group["precond_lr"], at_least=0, below=1)
    check_number("precond_init_scale_scale", group["precond_init_scale_scale"], above=0)
    for name in ("precond_init_scale", "precond_init_scale_power"):
        if group[name] is not None:
            check_number(name, group[name], above=0)
    if isinstance(group["q_dtype"], str):
        group["q_dtype"] = getattr(torch, group["q_dtype"], group["q_dtype"])
    check_choice("q_dtype", group["q_dtype"], (None, *FLOATS))
    if "hvp_interval" in group:
        check_integer("hvp_interval", group["hvp_interval"], at_least=1)
    if "rank" in group:
        if group["rank"] is not None:
            check_integer("rank", group["rank"], at_least=1)
        return
    for name in ("max_size_triangular", "min_ndim_triangular"):
        check_integer(name, group[name], at_least=1)
    name = "precond_update_power_iterations"
    check_integer(name, group[name], at_least=0)
    check_choice("memory_save_mode", group["memory_save_mode"], MEMORY_SAVE_MODES)
    check_number("lower_bound_beta", group["lower_bound_beta"], at_least=0, at_most=1)
    check_number("dampening", group["dampening"], at_least=0)
