"""Batched lasso solving with a certificate, matching pursuit, and dictionary learning.

`SparseCoder` and `DictionaryLearning` are public too. They import scikit-learn when first named,
so `import *` leaves them out.
"""

from typing import TYPE_CHECKING, Any

from flatout.sparse_coding.api import ConvergenceWarning, FistaResult, FistaSolver, fista
from flatout.sparse_coding.learning import DictionaryLearner
from flatout.sparse_coding.path import lasso_path
from flatout.sparse_coding.pursuit import OmpResult, omp

if TYPE_CHECKING:
    from flatout.sparse_coding.estimators import DictionaryLearning as DictionaryLearning
    from flatout.sparse_coding.estimators import SparseCoder as SparseCoder

__all__ = [
    "ConvergenceWarning",
    "DictionaryLearner",
    "FistaResult",
    "FistaSolver",
    "OmpResult",
    "fista",
    "lasso_path",
    "omp",
]


def __getattr__(name: str) -> Any:
    if name in ("DictionaryLearning", "SparseCoder"):
        from flatout.sparse_coding import estimators

        return getattr(estimators, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
