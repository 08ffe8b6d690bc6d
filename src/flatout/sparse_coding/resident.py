"""Launching the kernel that keeps the codes in registers."""

import torch
from torch import Tensor

from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2, round_up
from flatout.runtime.kernel_helpers import INTERPRETING
from flatout.sparse_coding.kernels.resident import COUNTER_STRIDE, resident_kernel
from flatout.sparse_coding.operands import (
    TILE,
    Operands,
    Rows,
    describe,
    shared_launch,
)
from flatout.sparse_coding.problem import Precision, Problem, Solution

_DEPTH = 64
_MOST_SPANS = 8
_SMALLEST_SHARE = 1024  # Four elements for each thread.


def can_solve(operands: Operands, precision: Precision, problem: Problem) -> bool:
    """Split products and anchors need more registers than there are."""
    facts = device_facts(operands.largest.device)
    # The interpreter runs one program at a time, so a team would wait for ever.
    most_members = 1 if INTERPRETING else facts.multiprocessors
    return (
        operands.layout.form == "two products"
        and (precision, problem.tol) == ("high", None)
        and facts.capability == (9, 0)
        and facts.is_nvidia
        and operands.layout.padded_atoms // TILE <= most_members
    )


def solve(
    operands: Operands, problem: Problem, x: Tensor, init: Tensor | None, solution: Solution
) -> None:
    layout = operands.layout
    features, atoms = layout.padded_features, layout.padded_atoms
    count = round_up(len(x), TILE)
    rows = Rows.allocate(layout, count, x.device)
    rows.load(operands, problem, x, init)

    members = atoms // TILE
    teams = min(device_facts(x.device).multiprocessors // members, count // TILE)
    span = round_up(ceil_div(atoms, min(max(atoms // features, 1), _MOST_SPANS)), _DEPTH)
    spans = ceil_div(atoms, span)
    velocity, probe, partials = (
        x.new_empty(copies * teams * TILE, width, dtype=torch.float16)
        for copies, width in ((1, atoms), (1, features), (spans, features))
    )
    counters = x.new_zeros(teams * COUNTER_STRIDE.value, dtype=torch.int32)
    dictionary = operands.dictionary[0]
    launch = shared_launch(
        resident_kernel,
        FEATURES=features,
        ATOMS=atoms,
        SPAN=span,
        TILE=TILE,
        DEPTH=_DEPTH,
        STAGES=3,  # On an H200, 4 cost 1% more and 5 cost 5%: the pipeline restarts often.
        SHARE=max(next_power_of_2(ceil_div(TILE * features, members)), _SMALLEST_SHARE),
        POSITIVE=problem.positive,
        RIDGE=problem.l2 > 0,
        PER_ATOM=isinstance(problem.lam, Tensor),
        num_warps=8,
        num_stages=1,
        launch_cooperative_grid=True,
    )
    launch(
        counters, rows.codes, rows.x, probe, partials, rows.lam, rows.scale, rows.constants,
        describe(velocity, TILE, _DEPTH), describe(velocity, TILE, TILE),
        describe(probe, TILE, _DEPTH), describe(partials, TILE, TILE),
        describe(dictionary, TILE, _DEPTH), describe(dictionary, _DEPTH, TILE),
        problem.iterations, count, grid=(members, teams),
    )  # fmt: skip
    rows.store(solution.codes)
