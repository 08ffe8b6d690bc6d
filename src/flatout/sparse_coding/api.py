"""`fista` and `FistaSolver`: checking a call, and choosing its step size and its path."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast, get_args

import torch
from torch import Tensor

from flatout.runtime.backend import use_kernel
from flatout.runtime.checks import check_choice
from flatout.runtime.device import is_capturing, stream_id
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.precision import without_autocast
from flatout.sparse_coding import reference, working_sets
from flatout.sparse_coding.chunks import choose_chunk_rows, solve_in_chunks, solve_to_sparse
from flatout.sparse_coding.codes import reshaped, scaled
from flatout.sparse_coding.gradients import ThroughSolution
from flatout.sparse_coding.problem import (
    Options,
    Precision,
    Problem,
    Solution,
    Solve,
    check_dictionary,
    check_dictionary_shape,
    check_row_penalties,
    check_rows,
    check_step,
    checked_iterations,
    checked_lam,
    checked_step,
    codes_dtype,
    empty_solution,
)

if TYPE_CHECKING:  # The solvers import Triton, so they are loaded only for a kernel's first call.
    from flatout.sparse_coding.solvers.operands import Operands

# With full momentum and restarts, steps of up to 4/3 of 1 / ‖dictionary‖₂² are stable.
_GREEDY_STEP = 1.3
# From the warning, through `_solve`, `_call` and the public function, to the user's line.
_CALLERS_STACK_LEVEL = 5


class ConvergenceWarning(UserWarning):
    """Some rows did not reach `tol`. A call warns once, with their number and the cause."""


@dataclass(frozen=True, eq=False)
class FistaResult:
    """What a solve returns, on the device of `x`. Without `tol`, all but `codes` are `None`.

    Attributes:
        codes: `[..., K]`. float64 if `x` or the dictionary is. Otherwise float32, also for fp16
            and bf16 inputs, because rounding the codes would void the gap. With `sparse`, a
            coalesced COO tensor.
        gap: `[...]`, the duality gap over the objective. No codes have an objective that is lower
            by more than this share. NaN for a row that is not finite.
        converged: `[...]`, whether `gap <= tol`.
        iterations: `[...]`, int32: how many each row took. Gaps are measured every 24. A round
            on a working set, which takes one product with all atoms, counts as one.
    """

    codes: Tensor
    gap: Tensor | None = None
    converged: Tensor | None = None
    iterations: Tensor | None = None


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
    sparse: bool = False,
) -> FistaResult:
    """For each row of `x`, minimise ½‖x − dictionary·a‖² + lam·‖a‖₁ + ½·l2·‖a‖² over codes a.

    Without `tol`, this is FISTA as Beck and Teboulle (2009) give it. With `tol` it is the greedy
    FISTA of Liang, Luo and Schönlieb: full momentum, dropped for a row whose last move went uphill.
    From 2,048 atoms on, a row runs that on a working set of its likely atoms, while they fit.
    Tensors are float32, bfloat16, float16 or float64, in any layout. A row with NaN or infinity
    gets NaN codes, and changes no other row.

    Args:
        x: `[..., d]`, on the dictionary's device or in host memory.
        dictionary: `[d, K]`: atoms are columns. The work is done on its device.
        lam: At least 0: a number, or a tensor that holds one, or `[K]`, one for each atom. Or
            `[..., 1]`, one above 0 for each row, which costs a copy of `x`.
        iterations: Without `tol`, how many to run: 100 by default. With `tol`, the most that a row
            may take: 10,000 by default.
        tol: Stop each row when its duality gap is at most this share of its objective. Rows that
            do not get there cause a `ConvergenceWarning`.
        positive: Keep the codes non-negative.
        precision: The kernels' products are as accurate as TF32 (`"high"`) or as float32
            (`"highest"`). It has no effect on the reference path, nor with `tol`, where the gap
            is always measured in float32.
        step: A number or a one-element tensor, at most 1 / ‖dictionary‖₂². It is used as it is.
            The default is under that bound by about 1% or less, and with `tol` is 1.3 times that.
        init: Codes to start from, `[..., K]`, dense or sparse. With `positive`, negative ones
            start at 0.
        l2: The weight of the elastic net's quadratic term.
        differentiable: Let gradients reach `x`, the dictionary and a tensor `lam`, by implicit
            differentiation of the solution. Otherwise the result is detached.
        chunk_rows: How many rows to solve at a time, which bounds the scratch memory. On a GPU,
            the default makes about 256 MB of codes.
        progress: On a terminal, show a bar if there is more than one chunk.
        sparse: Return sparse codes, and hold only a chunk of them dense. It waits for the GPU, and
            does not go with `differentiable` or `torch.compile`.

    Raises:
        ValueError: Shapes do not match, the dictionary is not finite, `lam` is negative or `step`
            is not positive. Reading a GPU tensor waits for the device, so its values are checked
            only at its first use and after each write that PyTorch counts. Bad values that
            arrive another way, as through `.data`, make every code NaN.
    """
    options = Options(iterations, tol, positive, l2, chunk_rows, progress)
    return _call(x, dictionary, init, lam, precision, step, options, differentiable, sparse, None)


class FistaSolver:
    """`fista` for one dictionary, whose step size is kept between calls.

    Each call compares the dictionary with a copy, so it follows any change, however it was made.
    Without `tol`, the kernels do that on the GPU, and the host does not wait.

    Args:
        dictionary: `[d, K]`. It is held by reference.
        precision: As for `fista`.
        step: As for `fista`.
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
        self._kept_step = _KeptStep()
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
        prepared = _prepare(self._dictionary, codes_dtype(self._dictionary, self._dictionary))
        return self._kept_step.get(*prepared, may_wait=True).item()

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
        sparse: bool = False,
    ) -> FistaResult:
        """Solve for the rows of `x`. The arguments are those of `fista`."""
        options = Options(iterations, tol, positive, l2, chunk_rows, progress)
        return _call(
            x, self._dictionary, init, lam, self._precision, self._given_step, options,
            differentiable, sparse, self._kept_step,
        )  # fmt: skip


class _KeptStep:
    """`_safe_step`, kept beside a copy of the values that it is for.

    Only a comparison shows every change: torch does not count the writes of fused optimizers, nor
    those through `.data` or NumPy.
    """

    def __init__(self) -> None:
        self._kept: tuple[Hashable, Tensor, Tensor] | None = None

    def get(self, matrix: Tensor, operands: Operands | None, *, may_wait: bool) -> Tensor:
        """`may_wait` says that the caller is going to wait for the device in any case."""
        device, kept = matrix.device, self._kept
        # What a graph computes does not exist until it is replayed. And where the host cannot ask,
        # only kernels can skip their work.
        if is_capturing(device) or (operands is None and not may_wait):
            return _safe_step(matrix, operands)
        key = matrix.shape, matrix.dtype, device, stream_id(device), operands is None
        if kept is None or kept[0] != key:
            step = _safe_step(matrix, operands)
        else:
            _, copy, step = kept
            if not may_wait:
                changed = (matrix != copy).any()
                step = torch.where(changed, _safe_step(matrix, operands, changed), step)
            elif torch.equal(matrix, copy):
                return step
            else:
                step = _safe_step(matrix, operands)
        self._kept = key, matrix.clone(), step
        return step


def _call(
    x: Tensor,
    dictionary: Tensor,
    init: Tensor | None,
    lam: float | Tensor,
    precision: Precision,
    step: float | Tensor | None,
    options: Options,
    differentiable: bool,
    sparse: bool,
    kept_step: _KeptStep | None,
) -> FistaResult:
    """`_solve`, as `torch.compile` and autograd see it."""
    is_compiling = torch.compiler.is_compiling()
    if sparse and (differentiable or is_compiling):
        raise ValueError("sparse is True; it does not go with differentiable or torch.compile")
    scales = None
    if isinstance(lam, Tensor) and lam.ndim > 1 and lam.shape[-1] == 1:
        # A row's codes grow with its x and its lam together, so all rows can share a lam of 1.
        if not is_compiling:
            check_dictionary_shape(dictionary)  # Its values are for `_solve` to read.
            check_rows(x, dictionary, init)
            check_row_penalties(lam, x)
        with torch.set_grad_enabled(differentiable and torch.is_grad_enabled()):
            scales = lam.to(x.device, codes_dtype(x, dictionary))
            scales = scales + 0 * scales.detach().log()  # NaN, for one that the host has not seen.
            x, lam = x / scales, 1.0
        init = None if init is None else scaled(init.detach(), 1 / scales.detach())

    lam_tensor = lam if isinstance(lam, Tensor) else None
    if is_compiling:
        step_tensor = step if isinstance(step, Tensor) else None
        with torch.no_grad():
            codes, gap, counts = _solve_op(
                x, dictionary, init, lam_tensor, lam if lam_tensor is None else 0.0,
                precision, step_tensor, step if step_tensor is None else None, *options,
            )  # fmt: skip
    else:
        codes, gap, counts = _solve(
            x, dictionary, init, lam, precision, step, options, kept_step, sparse
        )
    if differentiable:
        codes = ThroughSolution.apply(codes, x, dictionary, lam_tensor, options.l2)
    if scales is not None:
        codes = scaled(codes, scales)
    tol = options.tol
    return FistaResult(codes) if tol is None else FistaResult(codes, gap, gap <= tol, counts)


def _solve(
    x: Tensor,
    dictionary: Tensor,
    init: Tensor | None,
    lam: float | Tensor,
    precision: Precision,
    step: float | Tensor | None,
    options: Options,
    kept_step: _KeptStep | None,
    sparse: bool = False,
) -> Solution:
    raise_pending_fault()
    check_choice("sparse", sparse, (False, True))
    check_choice("precision", precision, get_args(Precision))
    check_dictionary(dictionary)
    check_rows(x, dictionary, init)
    iterations = checked_iterations(options)
    tol = None if options.tol is None else float(options.tol)
    dtype, device = codes_dtype(x, dictionary), dictionary.device
    lam = checked_lam(lam, dictionary, dtype)

    matrix, operands = _prepare(dictionary, dtype)
    if step is not None:
        step = checked_step(step, dictionary, dtype)
    else:
        if kept_step is None:
            step = _safe_step(matrix, operands)
        else:
            may_wait = tol is not None or (operands is None and matrix.is_cpu)
            step = kept_step.get(matrix, operands, may_wait=may_wait)
        if tol is not None:
            step = step * _GREEDY_STEP
    if isinstance(lam, Tensor):  # A bad value that the host has not seen makes the step NaN.
        step = step + 0 * lam.sqrt().sum()
    problem = Problem(lam, float(options.l2), step, bool(options.positive), iterations, tol)

    features, atoms = dictionary.shape
    rows = math.prod(x.shape[:-1])
    chunk_rows = int(choose_chunk_rows(options.chunk_rows, max(features, atoms), device))
    solution = empty_solution(x, dictionary, codes_only=tol is None, sparse=sparse)
    codes, gap, counts = solution
    if not rows:
        return solution._replace(codes=codes.to_sparse()) if sparse else solution
    with without_autocast(device):
        found = (solve_to_sparse if sparse else solve_in_chunks)(
            _choose_path(matrix, operands, precision, problem, min(rows, chunk_rows)),
            x.detach().reshape(rows, features),
            None if init is None else reshaped(init.detach(), rows, atoms),
            Solution(codes.view(rows, atoms), _flat(gap), _flat(counts)),
            device=device,
            chunk_rows=chunk_rows,
            show_progress=options.progress,
        )
    _warn_of_unconverged_rows(solution, problem)
    return solution if found is None else solution._replace(codes=reshaped(found, *codes.shape))


def _prepare(dictionary: Tensor, dtype: torch.dtype) -> tuple[Tensor, Operands | None]:
    """The dictionary for the reference path, or it and its fp16 form for the kernels."""
    matrix = dictionary.detach()
    if dtype == torch.float64:
        matrix = matrix.double()
    if not use_kernel(matrix, "sparse_coding"):
        return matrix.to(dtype), None
    from flatout.sparse_coding.solvers.operands import prepare

    return matrix, prepare(matrix)


def _safe_step(matrix: Tensor, operands: Operands | None, needed: Tensor | None = None) -> Tensor:
    if operands is None:
        return reference.safe_step(matrix)
    from flatout.sparse_coding.solvers.step_size import safe_step

    return safe_step(operands, needed)


def _choose_path(
    matrix: Tensor, operands: Operands | None, precision: Precision, problem: Problem, rows: int
) -> Solve:
    def dense_solver(problem: Problem, rows: int) -> Solve:
        if operands is None:
            return functools.partial(reference.solve, matrix, problem)
        from flatout.sparse_coding import solvers

        return solvers.choose(operands, precision, problem, rows)

    solve: Solve
    if take_round := working_sets.choose(matrix, problem, with_kernels=operands is not None):
        solve = functools.partial(working_sets.solve, take_round, dense_solver, problem)
    else:
        solve = dense_solver(problem, rows)

    def solve_chunk(x: Tensor, init: Tensor | None, solution: Solution) -> None:
        if init is not None:
            # The gap certifies only codes that are feasible.
            init = (init.clamp_min(0) if problem.positive else init).contiguous()
        solve(x.contiguous(), init, solution)

    return solve_chunk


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
    warnings.warn(message + "; ".join(causes), ConvergenceWarning, _CALLERS_STACK_LEVEL)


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
    solution = _solve(
        x, dictionary, init, lam if lam_tensor is None else lam_tensor,
        cast(Precision, precision), step if step_tensor is None else step_tensor,
        Options(iterations, tol, positive, l2, chunk_rows, progress), None,
    )  # fmt: skip
    return _all_tensors(solution)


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
    return _all_tensors(empty_solution(x, dictionary, codes_only=tol is None))


def _all_tensors(solution: Solution) -> tuple[Tensor, Tensor, Tensor]:
    """An operator cannot return `None`."""
    codes, gap, iterations = solution
    if gap is None or iterations is None:
        return codes, codes.new_empty(0), codes.new_empty(0)
    return codes, gap, iterations
