"""Update rules that end in an orthogonalisation: those of the Muon family and Scion."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack
from flatout.optim.linalg.newton_schulz import Coefficients, Quintic, polar_factor, schedule
from flatout.optim.matrix.workspace import MatrixStage, matrix_shape, replay
from flatout.optim.rules import Step, Value, maximum, rms
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import check_choice
from flatout.runtime.precision import wide_dtype

MATRIX_VIEWS = (None, "flatten", "batch")
# A momentum that is fed zeros sticks among the subnormal numbers, and would move the weights for
# ever. These floors let it fade, and lie far below any gradient.
_LEAST_NORM = 1e-30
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
        _check_view(param, group)
        rows, columns = matrix_shape(param.shape, group["matrix_view"])
        short, long = sorted((rows, columns))
        width = 2 if use_kernel(param, "matrix") else max(param.itemsize, 4)
        return math.ceil(width * param.numel() * (3 + 3 * short / long))

    def __call__(self, stack: Stack, x: Tensor) -> Tensor:
        group, shape = stack.group, stack.params[0].shape
        rows, columns = matrix_shape(shape, group["matrix_view"])
        taps = 1 if group["matrix_view"] == "batch" else math.prod(shape[2:])
        scale = {
            "original": max(1, rows / columns) ** 0.5,
            "match_rms_adamw": 0.2 * max(rows, columns) ** 0.5,
            "spectral_unclamped": (rows / columns) ** 0.5,
            "spectral": (rows * taps / columns) ** 0.5 / taps,
        }[self.scaling or group.get("adjust_lr_fn") or "original"]
        quintics = _schedule(_as_tuples(group["ns_coefficients"]), group["ns_steps"])
        eps = float(group[self.eps_key]) if self.eps_key else _LEAST_NORM
        matrices = x.view(-1, rows, columns)
        # The result takes the input's place, in the iteration's own format.
        out = matrices.view(torch.float16) if x.dtype == torch.bfloat16 else matrices
        replay(stack, polar_factor, matrices, out, quintics, eps, scale)
        return out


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
    schedule(group["ns_coefficients"], group["ns_steps"], prefix="ns_")
    check_choice("matrix_view", group["matrix_view"], MATRIX_VIEWS)
    adjustments = (None, "original", "match_rms_adamw", "spectral_unclamped")
    check_choice("adjust_lr_fn", group.get("adjust_lr_fn"), adjustments)
    for param in params:
        if param.requires_grad:  # A frozen one is checked once it has a gradient.
            _check_view(param, group)


def _check_view(param: Tensor, group: dict[str, Any]) -> None:
    if param.ndim > 2 and group["matrix_view"] is None:
        raise ValueError(
            f"a parameter has shape {tuple(param.shape)} and matrix_view is None; it must be "
            "'flatten' (one matrix, as for a convolution) or 'batch' (a matrix for each "
            "leading index, as for stacked experts)"
        )


def is_matrix(param: Tensor) -> bool:
    return param.ndim >= 2


def _buffer_dtype(param: Tensor) -> torch.dtype | None:
    """bf16 halves the traffic, and is what the iteration starts from in torch and HeavyBall."""
    return torch.bfloat16 if param.is_cuda and param.dtype != torch.float64 else None


def orthogonalized(update: Value, step: Step, stage: Orthogonalization | None = None) -> Value:
    """The polar factor of a matrix's update. Vectors pass unchanged."""
    if not step.fact(is_matrix):
        return update
    step.option("matrix_view")  # The size of the stacks depends on it.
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
