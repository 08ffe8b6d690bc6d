"""Update rules that end in an orthogonalisation: those of the Muon family and Scion."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack
from flatout.optim.linalg.newton_schulz import Coefficients, Quintic, polar_factor, schedule
from flatout.optim.matrix.muon import parts
from flatout.optim.matrix.preconditioner import Region
from flatout.optim.matrix.workspace import MatrixStage, replay
from flatout.optim.rules import Rule, Step, Value, adam, maximum, rms
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import check_choice
from flatout.runtime.precision import wide_dtype

# A momentum that is fed zeros sticks among the subnormal numbers, and would move the weights for
# ever. These floors let it fade, and lie far below any gradient.
LEAST_NORM = 1e-30
_LEAST_RMS = 1e-18  # Its square is still a normal number.


@dataclass(frozen=True)
class Orthogonalization(MatrixStage):
    """Replaces each matrix by its polar factor, times a factor that depends on its shape.

    Attributes:
        scaling: Which factor. `None` leaves the choice to the group's `adjust_lr_fn`.
        eps_key: The group's setting that holds the least norm, if one does.
    """

    scaling: str | None = None
    eps_key: str | None = None
    is_pure = True

    def scratch_bytes(self, param: Tensor, group: dict[str, Any]) -> int:
        regions = parts.matrices_of(param.shape, group)
        squareness = max(min(region.shape) / max(region.shape) for region in regions)
        width = 2 if use_kernel(param, "matrix") else max(param.itemsize, 4)
        return math.ceil(width * param.numel() * (3 + parts.has_parts(group) + 3 * squareness))

    def __call__(self, stack: Stack, x: Tensor) -> Tensor:
        return self.polar_factors(stack, x, shape_factors(stack, self.scaling))

    def polar_factors(self, stack: Stack, x: Tensor, scales: tuple[float, ...]) -> Tensor:
        """The result takes the input's place, in the iteration's own format."""
        group = stack.group
        regions = parts.matrices_of(stack.shape[1:], group)
        quintics = _schedule(_as_tuples(group["ns_coefficients"]), group["ns_steps"])
        eps = float(group[self.eps_key]) if self.eps_key else LEAST_NORM
        replay(stack, _polar_factors, regions, x, quintics, eps, scales)
        return _as_result(x)


def _polar_factors(
    regions: Sequence[Region],
    x: Tensor,
    quintics: Sequence[Quintic],
    eps: float,
    scales: Sequence[float],
) -> None:
    for region, scale in zip(regions, scales, strict=True):
        with region.edit(_as_result(x)) as out:
            polar_factor(out.view(x.dtype), out, quintics, eps, scale)


def _as_result(x: Tensor) -> Tensor:
    return x.view(torch.float16) if x.dtype == torch.bfloat16 else x


def shape_factors(stack: Stack, scaling: str | None = None) -> tuple[float, ...]:
    """For each region, what its updates are multiplied by: by default, as `adjust_lr_fn` says."""
    group, shape = stack.group, stack.shape[1:]
    taps = 1 if group["matrix_view"] == "batch" else math.prod(shape[2:])
    scaling = scaling or group.get("adjust_lr_fn") or "original"
    return tuple(
        {
            "original": max(1, rows / columns) ** 0.5,
            "match_rms_adamw": 0.2 * max(rows, columns) ** 0.5,
            "spectral_unclamped": (rows / columns) ** 0.5,
            "spectral": (rows * taps / columns) ** 0.5 / taps,
        }[scaling]
        for rows, columns in (region.shape for region in parts.matrices_of(shape, group))
    )


@cached
def _schedule(coefficients: Coefficients, steps: int) -> tuple[Quintic, ...]:
    """Checking the coefficients on every step would cost as much as replaying the graph."""
    return schedule(coefficients, steps, prefix="ns_")


def _as_tuples(value: Any) -> Any:
    """Nested lists in a form that can be hashed."""
    if not isinstance(value, list | tuple):
        return value
    return tuple(map(_as_tuples, value) if value and isinstance(value[0], list | tuple) else value)


def check_orthogonal_group(group: dict[str, Any], params: list[Tensor]) -> None:
    """`params` are those of the group that will be orthogonalised."""
    if "ns_steps" in group:
        schedule(group["ns_coefficients"], group["ns_steps"], prefix="ns_")
    parts.check_settings(group)
    adjustments = (None, "original", "match_rms_adamw", "spectral_unclamped")
    check_choice("adjust_lr_fn", group.get("adjust_lr_fn"), adjustments)
    for param in params:
        if param.requires_grad and is_matrix(param):  # A frozen one, once it has a gradient.
            parts.matrices_of(param.shape, group)


def is_matrix(param: Tensor) -> bool:
    return param.ndim >= 2


def is_hidden(step: Step) -> bool:
    """Whether the parameter is one that is not left to AdamW."""
    return bool(step.option("use_muon") and step.fact(is_matrix))


def or_adam(rule: Rule) -> Rule:
    """`rule` for hidden matrices, and Adam for the rest."""
    return functools.partial(_or_adam, rule)


def _or_adam(rule: Rule, update: Value, step: Step) -> Value:
    return (rule if is_hidden(step) else adam)(update, step)


def depend_on_parts(step: Step) -> None:
    """The size of the stacks depends on these settings, so a change must make a new plan."""
    for name in ("matrix_view", *parts.PART_SETTINGS):
        step.option(name)


def _buffer_dtype(param: Tensor) -> torch.dtype | None:
    """bf16 halves the traffic, and is what the iteration starts from in torch and HeavyBall."""
    return torch.bfloat16 if param.is_cuda and param.dtype != torch.float64 else None


def orthogonalized(update: Value, step: Step, stage: Orthogonalization | None = None) -> Value:
    """The polar factor of a matrix's update. Vectors pass unchanged."""
    if not step.fact(is_matrix):
        return update
    depend_on_parts(step)
    return step._whole(stage or Orthogonalization(), update, dtype=step.fact(_buffer_dtype))


def muon_momentum(update: Value, step: Step) -> Value:
    momentum = step.hyper("momentum")
    average = step.average("momentum_buffer", update, momentum)
    return update * (1 - momentum) + average * momentum if step.option("nesterov") else average


def scion_direction(update: Value, step: Step) -> Value:
    """The steepest direction under the spectral norm for matrices, and the RMS norm for vectors."""
    if step.fact(is_matrix):
        direction = orthogonalized(update, step, Orthogonalization("spectral"))
    else:
        direction = update / maximum(rms(update), _LEAST_RMS)
    return direction * step.hyper("scale")


def scion_weights(param: Tensor, group: dict[str, Any], seed: int) -> Tensor:
    """Weights on Scion's sphere of radius `scale`: orthogonal matrices, or zeros for a vector."""
    weights = torch.zeros(param.shape, dtype=wide_dtype(param.device), device="cpu")
    if not is_matrix(param) or not param.numel():
        return weights
    if group["matrix_view"] == "batch":
        matrices, taps = weights.view(-1, *param.shape[-2:]), 1
    else:
        matrices = weights.view(*param.shape[:2], -1).permute(2, 0, 1)
        taps = len(matrices)
    generator = torch.Generator().manual_seed(seed)
    for matrix in matrices:
        torch.nn.init.orthogonal_(matrix, generator=generator)
    return weights * (matrices.shape[1] / matrices.shape[2]) ** 0.5 / taps * group["scale"]
