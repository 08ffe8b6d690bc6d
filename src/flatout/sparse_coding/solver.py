"""`fista` and `FistaSolver`: checking a call, and sending it down the right path."""

from __future__ import annotations

import functools
import math
import sys
import warnings
from typing import TYPE_CHECKING, cast, get_args

import torch
from torch import Tensor

from flatout.runtime.backend import use_kernel
from flatout.runtime.checks import check_choice, check_integer, check_number
from flatout.runtime.device import is_capturing
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.precision import without_autocast
from flatout.sparse_coding import reference
from flatout.sparse_coding.arguments import (
    check_dictionary,
    check_rows,
    check_step,
    checked_lam,
    checked_step,
    spoil_if_bad,
)
from flatout.sparse_coding.chunks import Solve, choose_chunk_rows, solve_in_chunks
from flatout.sparse_coding.gradients import ThroughSolution
from flatout.sparse_coding.problem import FistaResult, Precision, Problem, Solution
from flatout.sparse_coding.step_size import StepCache, safe_step

if TYPE_CHECKING:
    from flatout.sparse_coding.operands import Operands

_DEFAULT_ITERATIONS = 100
_DEFAULT_CAP = 10_000
# With full momentum and restarts, steps of up to 4/3 of 1 / ‖dictionary‖₂² are stable.
_GREEDY_STEP = 1.3


class ConvergenceWarning(UserWarning):
    """Some rows did not reach `tol`."""


def fista(
    x: Tensor,
    dictionary: Tensor,
    lam: float | Tensor,
    iterations: int | None = None,
    tol: float | None = None,
    positive: bool = False,
    precision: Precision = "high",
    step: float | Tensor | None = None,
    init: Tensor | None = None,
    *,
    l2: float = 0.0,
    differentiable: bool = False,
    chunk_rows: int | None = None,
    progress: bool = True,
) -> FistaResult:
    """For each row of `x`, minimise ½‖x − dictionary·a‖² + lam·‖a‖₁ + ½·l2·‖a‖² over codes a.

    Args:
        x: `[..., d]`, on the dictionary's device or in host memory. Results are on its device.
        dictionary: `[d, K]`: atoms are columns. The work is done on its device.
        lam: A number, or a tensor with one value for each atom.
        iterations: Without `tol`, how many iterations of textbook FISTA to run: 100 by default.
            With `tol`, the most that a row may take: 10,000 by default.
        tol: Stop each row when its duality gap is at most this share of its objective. Rows that
            do not get there cause a `ConvergenceWarning`.
        positive: Keep the codes non-negative.
        precision: The kernels' products are as accurate as TF32 (`"high"`) or as float32
            (`"highest"`). With `tol` it has no effect: the gap is always measured in float32.
        step: The step size, at most 1 / ‖dictionary‖₂². By default a safe one is computed.
        init: Codes to start from, `[..., K]`.
        l2: The weight of the elastic net's quadratic term.
        differentiable: Let gradients reach `x`, the dictionary and `lam` through the solution.
            Otherwise the result is detached.
        chunk_rows: How many rows to solve at a time, which bounds the scratch memory.
        progress: On a terminal, show a bar if there is more than one chunk.
    """
    return _SingleUseSolver(dictionary, precision, step)(
        x,
        lam,
        iterations,
        tol,
        positive,
        init=init,
        l2=l2,
        differentiable=differentiable,
        chunk_rows=chunk_rows,
        progress=progress,
    )


class FistaSolver:
    """`fista` for one dictionary, whose step size is kept between calls.

    Each call compares the dictionary with a copy, so it follows any change, however it was made.
    """

    def __init__(
        self,
        dictionary: Tensor,
        *,
        precision: Precision = "high",
        step: float | Tensor | None = None,
    ) -> None:
        self._dictionary = dictionary
        self._precision = precision
        self._given_step = step
        self._steps = StepCache()
        if not torch.compiler.is_compiling():
            check_choice("precision", precision, get_args(Precision))
            if step is not None:
                check_step(step)
            check_dictionary(dictionary)

    @property
    def step(self) -> float:
        """The step size of a solve without `tol`."""
        if self._given_step is not None:
            return float(self._given_step)
        check_dictionary(self._dictionary)
        prepared = _prepare(self._dictionary, _codes_dtype(self._dictionary, self._dictionary))
        return self._safe_step(*prepared, may_wait=True).item()

    def __call__(
        self,
        x: Tensor,
        lam: float | Tensor,
        iterations: int | None = None,
        tol: float | None = None,
        positive: bool = False,
        *,
        init: Tensor | None = None,
        l2: float = 0.0,
        differentiable: bool = False,
        chunk_rows: int | None = None,
        progress: bool = True,
    ) -> FistaResult:
        """See `fista`."""
        lam_tensor = lam if isinstance(lam, Tensor) else None
        settings = (iterations, tol, positive, l2, chunk_rows, progress)
        if torch.compiler.is_compiling():
            step = self._given_step
            step_tensor = step if isinstance(step, Tensor) else None
            with torch.no_grad():
                codes, gap, counts = _solve_op(
                    x, self._dictionary, init, lam_tensor, lam if lam_tensor is None else 0.0,
                    self._precision, step_tensor, step if step_tensor is None else None, *settings,
                )  # fmt: skip
        else:
            codes, gap, counts = self._solve(x, init, lam, *settings)
        if differentiable:
            codes = ThroughSolution.apply(codes, x, self._dictionary, lam_tensor, l2)
        return FistaResult(codes) if tol is None else FistaResult(codes, gap, gap <= tol, counts)

    def _solve(
        self,
        x: Tensor,
        init: Tensor | None,
        lam: float | Tensor,
        iterations: int | None,
        tol: float | None,
        positive: bool,
        l2: float,
        chunk_rows: int | None,
        progress: bool,
    ) -> Solution:
        raise_pending_fault()
        dictionary = self._dictionary
        check_choice("precision", self._precision, get_args(Precision))
        check_dictionary(dictionary)
        check_rows(x, dictionary, init)
        if iterations is None:
            iterations = _DEFAULT_ITERATIONS if tol is None else _DEFAULT_CAP
        check_integer("iterations", iterations, at_least=0, at_most=2**31 - 1)
        check_choice("positive", positive, (False, True))
        check_number("l2", l2, at_least=0)
        if tol is not None:
            check_number("tol", tol, above=0)
            tol = float(tol)
        if chunk_rows is not None:
            check_integer("chunk_rows", chunk_rows, at_least=1)
        dtype = _codes_dtype(x, dictionary)
        lam = checked_lam(lam, dictionary, dtype)

        matrix, operands = _prepare(dictionary, dtype)
        if self._given_step is not None:
            step = checked_step(self._given_step, dictionary, dtype)
        elif tol is None:
            step = self._safe_step(matrix, operands, may_wait=operands is None and matrix.is_cpu)
        else:
            step = self._safe_step(matrix, operands, may_wait=True) * _GREEDY_STEP
        step = spoil_if_bad(step, lam)
        problem = Problem(lam, float(l2), step, bool(positive), int(iterations), tol)
        features, atoms = dictionary.shape
        rows = math.prod(x.shape[:-1])
        chunk_rows = choose_chunk_rows(chunk_rows, max(features, atoms), dictionary.device)
        solution = _empty_solution(x, dictionary, tol)
        if rows:
            codes, gap, counts = solution
            flat = Solution(codes.view(rows, atoms), _flat(gap), _flat(counts))
            with without_autocast(dictionary.device):
                solve_in_chunks(
                    self._choose_path(matrix, operands, problem, min(rows, int(chunk_rows))),
                    x.detach().reshape(rows, features),
                    None if init is None else init.detach().reshape(rows, atoms),
                    flat,
                    device=dictionary.device,
                    chunk_rows=int(chunk_rows),
                    show_progress=progress,
                )
            _warn_of_unconverged_rows(solution, problem)
        return solution

    def _safe_step(self, matrix: Tensor, operands: Operands | None, *, may_wait: bool) -> Tensor:
        return self._steps.step(matrix, operands, may_wait=may_wait)

    def _choose_path(
        self, matrix: Tensor, operands: Operands | None, problem: Problem, chunk_rows: int
    ) -> Solve:
        solve: Solve
        if operands is None:
            solve = functools.partial(reference.solve, matrix, problem)
        else:
            from flatout.sparse_coding import on_chip, resident, tiled

            if operands.layout.form == "on chip":
                solve = functools.partial(on_chip.solve, operands, self._precision, problem)
            elif resident.can_solve(operands, self._precision, problem):
                solve = functools.partial(resident.solve, operands, problem)
            else:
                workspace = tiled.workspace(operands, self._precision, problem, chunk_rows)
                solve = functools.partial(workspace.solve, problem)

        def solve_chunk(x: Tensor, init: Tensor | None, solution: Solution) -> None:
            if init is not None:
                # The gap certifies only codes that are feasible.
                init = (init.clamp_min(0) if problem.positive else init).contiguous()
            solve(x.contiguous(), init, solution)

        return solve_chunk


class _SingleUseSolver(FistaSolver):
    """It keeps nothing, and leaves all checks to the call."""

    def __init__(
        self, dictionary: Tensor, precision: Precision, step: float | Tensor | None
    ) -> None:
        self._dictionary = dictionary
        self._precision = precision
        self._given_step = step

    def _safe_step(self, matrix: Tensor, operands: Operands | None, *, may_wait: bool) -> Tensor:
        return safe_step(matrix, operands)


def _prepare(dictionary: Tensor, dtype: torch.dtype) -> tuple[Tensor, Operands | None]:
    """The dictionary for the reference path, or it and its fp16 form for the kernels."""
    matrix = dictionary.detach()
    if dtype == torch.float64:
        matrix = matrix.double()
    if not use_kernel(matrix, tensor_cores=True):
        return matrix.to(dtype), None
    from flatout.sparse_coding.operands import prepare

    return matrix, prepare(matrix)


def _codes_dtype(x: Tensor, dictionary: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (x.dtype, dictionary.dtype) else torch.float32


def _empty_solution(x: Tensor, dictionary: Tensor, tol: float | None) -> Solution:
    leading = x.shape[:-1]
    codes = x.new_empty((*leading, dictionary.shape[1]), dtype=_codes_dtype(x, dictionary))
    if tol is None:
        return Solution(codes, None, None)
    return Solution(codes, codes.new_empty(leading), codes.new_empty(leading, dtype=torch.int32))


def _flat(field: Tensor | None) -> Tensor | None:
    return None if field is None else field.view(-1)


def _warn_of_unconverged_rows(solution: Solution, problem: Problem) -> None:
    gap, tol = solution.gap, problem.tol
    if gap is None or tol is None or is_capturing(gap.device) or (gap <= tol).all():
        return
    causes = []
    if capped := int((gap > tol).sum()):
        causes.append(
            f"{capped} reached the cap of {problem.iterations} iterations, with gaps of up to "
            f"{gap.nan_to_num(0).max():.1e} (allow more, or if lam is tiny use float64)"
        )
    if broken := int(gap.isnan().sum()):
        causes.append(f"{broken} held NaN or infinity, or diverged")
    message = f"{capped + broken} of {gap.numel()} rows did not reach tol={tol:g}: "
    warnings.warn(message + "; ".join(causes), ConvergenceWarning, _callers_stack_level())


def _callers_stack_level() -> int:
    """That of the first frame outside this file: `fista` is one deeper than a `FistaSolver`."""
    level = 1
    while sys._getframe(level).f_globals is globals():
        level += 1
    return level


@torch.library.custom_op("flatout::fista", mutates_args=())
def _solve_op(
    x: Tensor,
    dictionary: Tensor,
    init: Tensor | None,
    lam_tensor: Tensor | None,
    lam: float,
    precision: str,
    step_tensor: Tensor | None,
    step: float | None,
    iterations: int | None,
    tol: float | None,
    positive: bool,
    l2: float,
    chunk_rows: int | None,
    progress: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    given_step = step if step_tensor is None else step_tensor
    solver = _SingleUseSolver(dictionary, cast(Precision, precision), given_step)
    settings = (iterations, tol, positive, l2, chunk_rows, progress)
    return _all_tensors(
        solver._solve(x, init, lam if lam_tensor is None else lam_tensor, *settings)
    )


@_solve_op.register_fake
def _(
    x: Tensor,
    dictionary: Tensor,
    init: Tensor | None,
    lam_tensor: Tensor | None,
    lam: float,
    precision: str,
    step_tensor: Tensor | None,
    step: float | None,
    iterations: int | None,
    tol: float | None,
    *others: object,
) -> tuple[Tensor, Tensor, Tensor]:
    return _all_tensors(_empty_solution(x, dictionary, tol))


def _all_tensors(solution: Solution) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return `None`."""
    codes, gap, iterations = solution
    if gap is None or iterations is None:
        return codes, codes.new_empty(0), codes.new_empty(0)
    return codes, gap, iterations
