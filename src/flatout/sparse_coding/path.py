"""The lasso at several penalties."""

from collections.abc import Iterable

from torch import Tensor

from flatout.runtime.checks import check_number
from flatout.sparse_coding.api import FistaResult, FistaSolver


def lasso_path(
    x: Tensor,
    dictionary: Tensor,
    lams: Iterable[float] | Tensor,
    tol: float = 1e-4,
    *,
    iterations: int | None = None,
    positive: bool = False,
    l2: float = 0.0,
    sparse: bool = False,
    chunk_rows: int | None = None,
    progress: bool = True,
) -> list[FistaResult]:
    """`fista` to a gap of `tol`, for each of `lams`, whose results come in the order given.

    They are solved from the largest down, and each starts from the codes of the last. The other
    arguments are those of `fista`.
    """
    penalties = lams.tolist() if isinstance(lams, Tensor) else lams
    if not isinstance(penalties, Iterable):
        raise TypeError(f"lams is {lams!r}; it must be several numbers")
    penalties = list(penalties)
    for lam in penalties:
        check_number("each of lams", lam, at_least=0)
    check_number("tol", tol, above=0)

    solver, codes, results = FistaSolver(dictionary), None, {}
    for place in sorted(range(len(penalties)), key=lambda place: -penalties[place]):
        results[place] = solver(
            x, penalties[place], iterations, tol, positive,
            init=codes, l2=l2, sparse=sparse, chunk_rows=chunk_rows, progress=progress,
        )  # fmt: skip
        codes = results[place].codes
    return [results[place] for place in range(len(penalties))]
