"""The whole solve in one kernel, for a dictionary that fits in shared memory.

The iteration is that of `iteration.py`, on tiles transposed to [atoms, rows] and [features, rows]:
tensor cores want 64 along the first axis, and the registers cannot hold the state of 64 rows.
With a tolerance, a tile's 16 rows finish together.
"""

import triton
import triton.language as tl
from torch import Tensor

from flatout.runtime.integers import ceil_div
from flatout.sparse_coding.problem import CHECK_EVERY, Precision, Problem, Solution
from flatout.sparse_coding.solvers.arithmetic import (
    DICTIONARY_GAIN,
    ROW_NORM,
    choose_row_scale,
    damp,
    floor_power_of_2,
    gap_terms,
    halves,
    load_constants,
    next_momentum,
    norm,
    relative_gap,
    shrink,
)
from flatout.sparse_coding.solvers.operands import Operands, rescale_penalties, shared_launch


def solve(
    operands: Operands,
    precision: Precision,
    problem: Problem,
    x: Tensor,
    init: Tensor | None,
    solution: Solution,
) -> None:
    layout = operands.layout
    lam, constants = operands.largest.new_empty(layout.padded_atoms), operands.largest.new_empty(3)
    rescale_penalties(operands.largest, problem, lam, constants)
    # 250,000 patches on an H200 take 4.9 ms in tiles of 32 rows, and 6.8 ms in tiles of 16. The
    # anchor leaves room for only 16.
    rows = 32 if problem.tol is None else 16
    launch = shared_launch(
        solve_kernel,
        features=layout.features,
        atoms=layout.atoms,
        FEATURES=layout.padded_features,
        ATOMS=layout.padded_atoms,
        ROWS=rows,
        CHECK_EVERY=CHECK_EVERY,
        POSITIVE=problem.positive,
        SPLIT=precision == "highest" and problem.tol is None,
        RIDGE=problem.l2 > 0,
        PER_ATOM=isinstance(problem.lam, Tensor),
        num_warps=4,
        num_stages=1,
    )
    launch(
        x, init, *solution, operands.dictionary, lam, constants,
        len(x), problem.iterations, problem.tol or 0.0, grid=(ceil_div(len(x), rows),),
    )  # fmt: skip


@triton.jit
def _product(high: tl.tensor, low: tl.tensor, right: tl.tensor, SPLIT: tl.constexpr) -> tl.tensor:
    right_high, right_low = halves(right)
    if SPLIT:
        # The small terms go first, because tensor cores truncate each partial sum.
        result = tl.dot(high, right_high, tl.dot(high, right_low, tl.dot(low, right_high)))
    else:
        result = tl.dot(high, right_high)
    return result


@triton.jit
def _residual(high: tl.tensor, low: tl.tensor, x: tl.tensor, codes: tl.tensor) -> tl.tensor:
    size = floor_power_of_2(tl.max(tl.abs(codes), 0, keep_dims=True)) * (1 / ROW_NORM)
    return x - _product(high, low, codes * (1 / size), True) * (size * (1 / DICTIONARY_GAIN))


@triton.jit
def _run_fixed(
    high: tl.tensor,
    low: tl.tensor,
    codes: tl.tensor,
    residual: tl.tensor,
    threshold: tl.tensor,
    step: tl.tensor,
    l2: tl.tensor,
    iterations: tl.tensor,
    POSITIVE: tl.constexpr,
    SPLIT: tl.constexpr,
    RIDGE: tl.constexpr,
) -> tl.tensor:
    # A warm start enters as a first move, with no momentum. Do not take its product before the
    # loop instead: ptxas 12.8 miscompiles that, and only a GPU shows it.
    velocity = codes
    t, momentum = 1.0, 0.0
    for _ in range(iterations):
        change = _product(high, low, velocity, SPLIT) * (1 / DICTIONARY_GAIN)
        point = codes + momentum * velocity
        residual -= change
        descent = _product(high.T, low.T, residual - momentum * change, SPLIT)
        moved = shrink(point + descent * (step / DICTIONARY_GAIN), threshold, POSITIVE)
        if RIDGE:
            moved = damp(moved, step, l2)
        velocity, codes = moved - codes, moved
        momentum, t = next_momentum(t)
    return codes


@triton.jit
def _run_to_gap(
    high: tl.tensor,
    low: tl.tensor,
    codes: tl.tensor,
    x: tl.tensor,
    lam: tl.tensor,
    step: tl.tensor,
    l2: tl.tensor,
    running: tl.tensor,
    iterations: tl.tensor,
    tol: tl.tensor,
    CHECK_EVERY: tl.constexpr,
    POSITIVE: tl.constexpr,
    RIDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The codes, gaps and iteration counts. A finished row stands still until the last one is."""
    velocity = tl.zeros_like(codes)
    momentum = tl.zeros(running.shape, tl.float32)
    gap = tl.zeros(running.shape, tl.float32)
    count = tl.zeros(running.shape, tl.int32)
    done, batch = 0, 1
    while batch > 0:
        exact = _residual(high, low, x, codes)
        anchor = _product(high.T, low.T, exact, SPLIT=True) * (1 / DICTIONARY_GAIN)
        penalty, ridge, explained, excess, feasible = gap_terms(codes, anchor, lam, l2, POSITIVE)
        misfit = tl.sum(exact * exact, 0)
        measured = relative_gap(misfit, penalty, ridge, explained, excess, feasible, l2)
        gap, count = tl.where(running, measured, gap), tl.where(running, done, count)
        running &= gap > tol
        batch = tl.minimum(CHECK_EVERY, iterations - done) * tl.max(running.to(tl.int32))

        row_step = tl.where(running, step, 0.0)[None, :]
        momentum = tl.where(running, momentum, 0.0)
        residual = tl.zeros_like(x)
        for index in range(batch):
            change = _product(high, low, velocity, SPLIT=False) * (1 / DICTIONARY_GAIN)
            point = codes + momentum[None, :] * velocity
            residual = tl.where(index > 0, residual - change, 0.0)
            lookahead = residual - momentum[None, :] * change
            descent = anchor + _product(high.T, low.T, lookahead, SPLIT=False) * (
                1 / DICTIONARY_GAIN
            )
            moved = shrink(point + row_step * descent, row_step * lam, POSITIVE)
            if RIDGE:
                moved = damp(moved, row_step, l2)
            velocity, codes = moved - codes, moved
            momentum = tl.where(tl.sum((point - moved) * velocity, 0) > 0, 0.0, 1.0)
        done += batch
    return tl.where((gap != gap)[None, :], float("nan"), codes), gap, count


@triton.jit(
    do_not_specialize=["rows", "iterations"],
    do_not_specialize_on_alignment=["x_ptr", "init_ptr", "codes_ptr", "gap_ptr", "count_ptr"],
)
def solve_kernel(
    x_ptr: tl.tensor,
    init_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    gap_ptr: tl.tensor,
    count_ptr: tl.tensor,
    dictionary_ptr: tl.tensor,
    lam_ptr: tl.tensor,
    constants_ptr: tl.tensor,
    rows: tl.tensor,
    iterations: tl.tensor,
    tol: tl.tensor,
    features: tl.tensor,
    atoms: tl.tensor,
    FEATURES: tl.constexpr,
    ATOMS: tl.constexpr,
    ROWS: tl.constexpr,
    CHECK_EVERY: tl.constexpr,
    POSITIVE: tl.constexpr,
    SPLIT: tl.constexpr,
    RIDGE: tl.constexpr,
    PER_ATOM: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * ROWS
    x_ptr += first * features
    row, rows = tl.arange(0, ROWS), (rows - first).to(tl.int32)
    feature, atom = tl.arange(0, FEATURES)[:, None], tl.arange(0, ATOMS)[:, None]
    entries = dictionary_ptr + feature * ATOMS + atom.T
    high = tl.load(entries)
    low = tl.load(entries + FEATURES * ATOMS)
    dictionary_scale, step, l2 = load_constants(constants_ptr)

    x_mask = (row < rows)[None, :] & (feature < features)
    x = tl.load(x_ptr + row[None, :] * features + feature, x_mask, 0).to(tl.float32)
    code_offsets, code_mask = row[None, :] * atoms + atom, (row < rows)[None, :] & (atom < atoms)
    codes, init_norm = tl.zeros((ATOMS, ROWS), tl.float32), 0.0
    if init_ptr is not None:
        init = tl.load(init_ptr + first * atoms + code_offsets, code_mask, 0)
        codes = init.to(tl.float32) * dictionary_scale
        init_norm = norm(codes)
    row_scale = choose_row_scale(norm(x), init_norm, step)
    x *= 1 / row_scale
    if init_ptr is not None:
        codes *= 1 / row_scale
    lam = (tl.load(lam_ptr + atom) if PER_ATOM else tl.load(lam_ptr)) * (1 / row_scale)
    # The loop needs every register, so each row's scale waits in the place of its first code.
    codes_ptr += first * atoms
    parked_ptr = codes_ptr + row[None, :] * atoms
    tl.store(parked_ptr, row_scale / dictionary_scale, (row < rows)[None, :])
    tl.debug_barrier()

    if gap_ptr is None:
        codes = _run_fixed(
            high, low, codes, x, step * lam, step, l2, iterations, POSITIVE, SPLIT, RIDGE
        )
    else:
        codes, gap, count = _run_to_gap(
            high, low, codes, x, lam, step, l2, row < rows, iterations, tol,
            CHECK_EVERY, POSITIVE, RIDGE,
        )  # fmt: skip
        tl.store(gap_ptr + first + row, gap, row < rows)
        tl.store(count_ptr + first + row, count, row < rows)
    codes *= tl.load(parked_ptr, (row < rows)[None, :])
    tl.debug_barrier()  # Every thread has read the scales before any overwrites them.
    tl.store(codes_ptr + code_offsets, codes, code_mask)
