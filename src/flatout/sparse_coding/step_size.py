"""A step size that is never too long, without an eigendecomposition."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy
import torch
from torch import Tensor

from flatout.runtime.device import is_capturing, stream_id
from flatout.runtime.precision import wide_dtype, without_autocast

if TYPE_CHECKING:
    from flatout.sparse_coding.operands import Operands

_ROUNDS = 4  # Of two squarings each.
_MARGIN = 1.002  # Covers rounding, even where the user has allowed TF32 products.


def eigenvalue_bound(matrix: Tensor) -> Tensor:
    """An upper bound on the largest eigenvalue of a positive semidefinite `matrix` of side m.

    It is ‖matrix²⁵⁶‖_F^(1/256), which is at most m^(1/512) times too large: 1.3% for m = 768.
    Power iteration would approach from below, where FISTA can diverge.
    """
    tiny = torch.finfo(matrix.dtype).tiny
    bound = matrix.new_full((), _MARGIN)
    for index in range(_ROUNDS + 1):
        norm = torch.linalg.matrix_norm(matrix).clamp_min(tiny)
        bound = bound * norm ** (0.25**index)
        if index < _ROUNDS:
            matrix = torch.linalg.matrix_power(matrix / norm, 4)
    return bound


def safe_step(
    dictionary: Tensor, operands: Operands | None, needed: Tensor | None = None
) -> Tensor:
    """Just under 1 / ‖dictionary‖₂², as a 0-d tensor, so that the host need not wait for it.

    Given `operands`, kernels compute it. If the flag `needed` is off, they leave junk instead.
    """
    if operands is not None:
        return operands.bound_step(2 * _ROUNDS, _MARGIN, needed)
    largest = torch.linalg.vector_norm(dictionary, torch.inf)
    with without_autocast(dictionary.device):
        bound = eigenvalue_bound(_smaller_gram(dictionary / largest))
    return torch.where(largest > 0, 1 / (bound * largest * largest), 1)


class _Kept(NamedTuple):
    key: Hashable
    dictionary: Tensor
    step: Tensor


class StepCache:
    """`safe_step`, kept beside a copy of the values that it is for.

    Only a comparison shows every change: torch does not count the writes of fused optimizers, nor
    those through `.data` or NumPy.
    """

    def __init__(self) -> None:
        self._kept: _Kept | None = None

    def step(self, dictionary: Tensor, operands: Operands | None, *, may_wait: bool) -> Tensor:
        """`may_wait` says that the caller is going to wait for the device in any case."""
        device, kept = dictionary.device, self._kept
        # What a graph computes does not exist until it is replayed. And where the host cannot ask,
        # only kernels can skip their work.
        if is_capturing(device) or (operands is None and not may_wait):
            return safe_step(dictionary, operands)
        key = dictionary.shape, dictionary.dtype, device, stream_id(device), operands is None
        if kept is not None and kept.key == key and not may_wait:
            changed = (dictionary != kept.dictionary).any()
            step = torch.where(changed, safe_step(dictionary, operands, changed), kept.step)
        elif kept is not None and kept.key == key and torch.equal(dictionary, kept.dictionary):
            return kept.step
        else:
            step = safe_step(dictionary, operands)
        self._kept = _Kept(key, dictionary.clone(), step)
        return step


def exact_step(dictionary: Tensor) -> float:
    """1 / ‖dictionary‖₂², for results that must match other libraries' iterate for iterate."""
    wide = dictionary.detach().to(wide_dtype(dictionary.device))
    if wide.dtype == torch.float64:
        largest = torch.linalg.eigvalsh(_smaller_gram(wide))[-1].item()
    else:
        largest = float(numpy.linalg.norm(wide.cpu().numpy().astype(numpy.float64), 2)) ** 2
    return 1 / largest if largest > 0 else 1.0


def _smaller_gram(matrix: Tensor) -> Tensor:
    rows, columns = matrix.shape
    return matrix @ matrix.T if rows <= columns else matrix.T @ matrix
