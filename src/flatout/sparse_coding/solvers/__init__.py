"""The methods that run as Triton kernels, and the choice among them. This imports Triton.

They solve a rescaled problem, so that fp16 operands can neither overflow nor vanish. The
dictionary is divided by a power of two that brings its largest entry into [1, 2), and each row by
one that brings its norm near `ROW_NORM`. The operands are the *velocity* (the last change of the
codes) and the residual. FISTA's energy bounds both by the row's norm, which the codes are not.
Codes and residuals are held in float32. `"highest"` splits each operand into two fp16 halves, and
takes three products.
"""

import functools

from flatout.sparse_coding.problem import Precision, Problem, Solve
from flatout.sparse_coding.solvers import on_chip, resident, tiled
from flatout.sparse_coding.solvers.operands import Operands


def choose(operands: Operands, precision: Precision, problem: Problem, rows: int) -> Solve:
    """The fastest method for `problem`, for chunks of up to `rows` rows."""
    if operands.layout.form == "on chip":
        return functools.partial(on_chip.solve, operands, precision, problem)
    if resident.can_solve(operands, precision, problem):
        return functools.partial(resident.solve, operands, problem)
    return functools.partial(tiled.workspace(operands, precision, problem, rows).solve, problem)
