"""The sparse coding and dictionary learning of `sklearn.decomposition`, on Flatout's solvers.

Arguments, defaults and attributes are scikit-learn's. Codes are found on a GPU if there is one, so
`n_jobs` is accepted and changes nothing. Atoms are updated on the host, one by one.
"""

import itertools
import math
import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from flatout.runtime.backend import use_kernel
from flatout.runtime.checks import check_choice, check_integer, check_number
from flatout.sparse_coding import ConvergenceWarning, fista, homotopy
from flatout.sparse_coding.estimators import (
    FLOAT_TYPES,
    DictionaryTransformer,
    FixedDictionary,
    as_tensor,
    chosen_device,
)
from flatout.sparse_coding.pursuit import pursue
from flatout.sparse_coding.reference import unit_atoms

# isort: split
# Only now, since `estimators` says how to install it.
from sklearn import exceptions
from sklearn.utils import check_array, check_random_state, gen_batches
from sklearn.utils.extmath import randomized_svd, svd_flip
from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["DictionaryLearning", "MiniBatchDictionaryLearning", "SparseCoder", "sparse_encode"]

Array = NDArray[Any]
Seed = int | numpy.random.RandomState | None
Callback = Callable[[dict[str, Any]], object] | None

_GREEDY = ("omp", "lars")
_ALGORITHMS = ("lasso_lars", "lasso_cd", "threshold", *_GREEDY)
_GAP, _KERNEL_GAP = 1e-8, 1e-4  # In float64, and in float32.
_ITERATIONS_PER_STEP = 20  # A step along the lasso's path is worth many of FISTA's.
_UNUSED = 1e-6  # An atom whose codes have a smaller sum of squares is drawn anew.


def sparse_encode(
    X: ArrayLike,
    dictionary: ArrayLike,
    *,
    gram: ArrayLike | None = None,
    cov: ArrayLike | None = None,
    algorithm: str = "lasso_lars",
    n_nonzero_coefs: int | None = None,
    alpha: float | None = None,
    copy_cov: bool = True,
    init: ArrayLike | None = None,
    max_iter: int = 1000,
    n_jobs: int | None = None,
    check_input: bool = True,
    verbose: int = 0,
    positive: bool = False,
) -> Array:
    """Codes `[n_samples, n_components]` with which `codes @ dictionary` is near `X`.

    Args:
        X: `[n_samples, n_features]`.
        dictionary: `[n_components, n_features]`: atoms are rows.
        gram: Ignored, as are `cov`, `copy_cov`, `init`, `n_jobs` and `check_input`.
        algorithm: `"lasso_lars"` and `"lasso_cd"` both minimise ½‖x − a·dictionary‖² + alpha·‖a‖₁,
            to a duality gap of 1e-8, or in float32 on a GPU of 1e-4. `"omp"` and `"lars"` take
            atoms greedily. `"threshold"` shrinks each correlation by `alpha`.
        n_nonzero_coefs: How many atoms to take greedily. By default a tenth of `n_features`.
        alpha: 1 by default.
        max_iter: The most steps along the lasso's path. FISTA may take 20 times as many.
        verbose: Show progress through a large input.
        positive: Keep the codes non-negative. The greedy algorithms cannot.
    """
    check_choice("algorithm", algorithm, _ALGORITHMS)
    check_integer("max_iter", max_iter, at_least=0)
    alpha = 1.0 if alpha is None else alpha
    check_number("alpha", alpha, at_least=0)
    _check_positive(algorithm, positive)
    rows = check_array(X, dtype=FLOAT_TYPES, input_name="X")
    atoms = check_array(dictionary, dtype=FLOAT_TYPES, input_name="dictionary")
    _check_features(rows, atoms)
    if algorithm == "threshold":
        correlations = rows @ atoms.T
        return correlations - correlations.clip(-math.inf if positive else -alpha, alpha)

    x, matrix = as_tensor(rows), as_tensor(atoms).to(chosen_device(None))
    count = max(rows.shape[1] // 10, 1) if n_nonzero_coefs is None else n_nonzero_coefs
    is_capped = n_nonzero_coefs is None or algorithm != "omp"
    check_integer("n_nonzero_coefs", count, at_least=1, at_most=None if is_capped else len(atoms))
    count, show = min(count, len(atoms)), bool(verbose)
    if algorithm == "omp":
        codes, _, _ = pursue(x, matrix.T, count, None, None, show, by_angle=False)
    elif algorithm == "lars":
        codes = homotopy.least_angle(x, matrix.double(), count, progress=show)
    else:
        codes = _lasso(x, matrix, alpha, max_iter, positive, show)
    return codes.numpy().astype(rows.dtype, copy=False)


def _lasso(
    x: Tensor, atoms: Tensor, alpha: float, max_iter: int, positive: bool, show: bool
) -> Tensor:
    """FISTA has the last word, and certifies what it is given. Its kernels need no head start."""
    start, tol = None, _KERNEL_GAP
    if x.dtype == torch.float64 or not use_kernel(atoms, "sparse_coding") or not alpha:
        atoms, tol = atoms.double(), _GAP
        start = homotopy.lasso(x, atoms, alpha, max_iter, positive=positive, progress=show)
        if not alpha:  # Least squares has no gap to measure.
            return start
    unit, lengths = unit_atoms(atoms)  # FISTA has one step size for all.
    scales = lengths.cpu()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = fista(
            x, unit.T, alpha / lengths, _ITERATIONS_PER_STEP * max_iter, tol, positive,
            init=None if start is None else start * scales, progress=show,
        )  # fmt: skip
    assert result.gap is not None
    if missed := int((result.gap > _KERNEL_GAP).sum()):
        warnings.warn(
            f"{missed} of {len(x)} samples may be up to {result.gap.max():.1e} of their objective "
            f"above its least, with max_iter={max_iter}; raise it, or alpha",
            exceptions.ConvergenceWarning,
            stacklevel=3,
        )
    return result.codes / scales


def _check_positive(algorithm: str, positive: bool) -> None:
    check_choice("positive", positive, (False, True))
    if positive and algorithm in _GREEDY:
        raise ValueError(f"{algorithm!r} cannot keep codes positive; use the lasso, or 'cd' to fit")


def _check_features(rows: Array, atoms: Array) -> None:
    if rows.shape[1] != atoms.shape[1]:
        raise ValueError(
            f"X has shape {rows.shape} and the dictionary {atoms.shape}; "
            "they have different numbers of features"
        )


class _Coder(DictionaryTransformer):
    """Finds codes by `sparse_encode`."""

    transform_algorithm: str
    transform_n_nonzero_coefs: int | None
    transform_alpha: float | None
    transform_max_iter: int
    split_sign: bool
    positive_code: bool

    def transform(self, X: ArrayLike) -> Array:
        """The codes of `X`; with `split_sign`, their positive parts and then their negative."""
        check_is_fitted(self)
        alpha = self.transform_alpha
        codes = sparse_encode(
            validate_data(self, X, dtype=FLOAT_TYPES, reset=False),
            self._atoms(),
            algorithm=self.transform_algorithm,
            n_nonzero_coefs=self.transform_n_nonzero_coefs,
            alpha=getattr(self, "alpha", None) if alpha is None else alpha,
            max_iter=self.transform_max_iter,
            positive=self.positive_code,
        )
        return numpy.hstack([codes, -codes]).clip(0) if self.split_sign else codes

    @property
    def _n_features_out(self) -> int:
        return len(self._atoms()) * (2 if self.split_sign else 1)

    def _signed(self, codes: Array) -> Array:
        return numpy.subtract(*numpy.hsplit(codes, 2)) if self.split_sign else codes


class SparseCoder(FixedDictionary, _Coder):
    """`sparse_encode` as a transformer, for a fixed `[n_components, n_features]` dictionary.

    The `transform_` arguments and `positive_code` go to `sparse_encode`.
    """

    def __init__(
        self,
        dictionary: ArrayLike,
        *,
        transform_algorithm: str = "omp",
        transform_n_nonzero_coefs: int | None = None,
        transform_alpha: float | None = None,
        split_sign: bool = False,
        n_jobs: int | None = None,
        positive_code: bool = False,
        transform_max_iter: int = 1000,
    ) -> None:
        self.dictionary = dictionary
        self.transform_algorithm = transform_algorithm
        self.transform_n_nonzero_coefs = transform_n_nonzero_coefs
        self.transform_alpha = transform_alpha
        self.split_sign = split_sign
        self.n_jobs = n_jobs
        self.positive_code = positive_code
        self.transform_max_iter = transform_max_iter

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Only checks `X`. `transform` works without it."""
        rows, atoms = validate_data(self, X), self._atoms()
        _check_features(rows, atoms)
        self.n_components_ = len(atoms)
        return self

    def transform(self, X: ArrayLike, y: object = None) -> Array:
        """The codes of `X`; with `split_sign`, their positive parts and then their negative."""
        return super().transform(X)


class _Learner(_Coder):
    """Lowers ½‖X − codes·atoms‖² + alpha·‖codes‖₁, over atoms of norm at most 1, in turns."""

    n_components: int | None
    alpha: float
    max_iter: int
    tol: float
    fit_algorithm: str
    dict_init: Array | None
    callback: Callback
    verbose: int
    random_state: Seed
    positive_dict: bool

    def _checked_rows(self, X: ArrayLike, *, reset: bool = True) -> Array:
        if self.n_components is not None:
            check_integer("n_components", self.n_components, at_least=1)
        check_number("alpha", self.alpha, at_least=0)
        check_number("tol", self.tol, at_least=0)
        check_integer("max_iter", self.max_iter, at_least=0)
        check_choice("fit_algorithm", self.fit_algorithm, ("lars", "cd"))
        check_choice("transform_algorithm", self.transform_algorithm, _ALGORITHMS)
        _check_positive(self.fit_algorithm, self.positive_code)
        rows: Array = validate_data(self, X, dtype=FLOAT_TYPES, reset=reset)
        return rows

    def _first_atoms(self, rows: Array, given: ArrayLike) -> Array:
        """A copy of `given`, cut or padded with zeros to `n_components` rows."""
        atoms = check_array(given, dtype=rows.dtype, input_name="dict_init")
        _check_features(rows, atoms)
        return _resized(atoms, self.n_components or rows.shape[1])

    def _encode(self, rows: Array, atoms: Array) -> Array:
        steps, positive = self.transform_max_iter, self.positive_code
        return sparse_encode(rows, atoms, alpha=self.alpha, max_iter=steps, positive=positive)

    def _cost(self, rows: Array, codes: Array, atoms: Array) -> float:
        return float(numpy.square(rows - codes @ atoms).sum() / 2 + self.alpha * abs(codes).sum())

    def _sweep(
        self, atoms: Array, code_moments: Array, data_moments: Array, rows: Array, random: Any
    ) -> Array:
        """Fit each atom in turn, in place, with the others fixed. Returns which were drawn anew."""
        uses = code_moments.diagonal()
        for atom, overlaps, target, use in zip(
            atoms, code_moments, data_moments, uses, strict=True
        ):
            if use > _UNUSED:
                atom += (target - overlaps @ atoms) / use
            else:
                sample = rows[random.choice(len(rows))]
                atom[:] = sample + random.normal(0, (sample.std() or 1) / 100, len(sample))
            if self.positive_dict:
                atom.clip(0, out=atom)
            atom /= max(math.sqrt(atom @ atom), 1)
        return uses <= _UNUSED


def _resized(rows: Array, count: int) -> Array:
    return numpy.pad(rows[:count], ((0, max(count - len(rows), 0)), (0, 0)))


class DictionaryLearning(_Learner):
    """Learns a dictionary from all samples at once, starting from their singular vectors.

    It stops when a round lowers the objective by less than the share `tol`. `dict_init` counts only
    together with `code_init`. `callback` is called every fifth round.

    Attributes:
        components_: The atoms, `[n_components, n_features]`.
        error_: The objective after each round.
        n_iter_: How many rounds there were.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float = 1,
        max_iter: int = 1000,
        tol: float = 1e-8,
        fit_algorithm: str = "lars",
        transform_algorithm: str = "omp",
        transform_n_nonzero_coefs: int | None = None,
        transform_alpha: float | None = None,
        n_jobs: int | None = None,
        code_init: Array | None = None,
        dict_init: Array | None = None,
        callback: Callback = None,
        verbose: int = False,
        split_sign: bool = False,
        random_state: Seed = None,
        positive_code: bool = False,
        positive_dict: bool = False,
        transform_max_iter: int = 1000,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.max_iter = max_iter
        self.tol = tol
        self.fit_algorithm = fit_algorithm
        self.transform_algorithm = transform_algorithm
        self.transform_n_nonzero_coefs = transform_n_nonzero_coefs
        self.transform_alpha = transform_alpha
        self.n_jobs = n_jobs
        self.code_init = code_init
        self.dict_init = dict_init
        self.callback = callback
        self.verbose = verbose
        self.split_sign = split_sign
        self.random_state = random_state
        self.positive_code = positive_code
        self.positive_dict = positive_dict
        self.transform_max_iter = transform_max_iter

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn a new dictionary from `X`, `[n_samples, n_features]`. `y` is ignored."""
        self.fit_transform(X)
        return self

    def fit_transform(self, X: ArrayLike, y: object = None) -> Array:
        """As `fit`. Returns the lasso's codes of the last round, not those of `transform`."""
        rows, random = self._checked_rows(X), check_random_state(self.random_state)
        codes, given = self.code_init, self.dict_init
        if codes is None or given is None:
            left, values, right = numpy.linalg.svd(rows, full_matrices=False)
            codes, right = svd_flip(left, right)
            given = values[:, None] * right
        atoms = self._first_atoms(rows, given)
        codes = _resized(numpy.asarray(codes, rows.dtype).T, len(atoms)).T

        costs: list[float] = []
        for index in range(self.max_iter):
            codes = self._encode(rows, atoms)
            codes[:, self._sweep(atoms, codes.T @ codes, codes.T @ rows, rows, random)] = 0
            costs.append(self._cost(rows, codes, atoms))
            if self.verbose:
                print(f"Round {index + 1}: objective {costs[-1]:.6g}")
            if index and costs[-2] - costs[-1] < self.tol * costs[-1]:
                break
            if self.callback is not None and index % 5 == 0:
                progress = {"ii": index, "errors": costs, "current_cost": costs[-1]}
                self.callback({"X": rows, "code": codes, "dictionary": atoms, **progress})
        self.components_, self.error_, self.n_iter_ = atoms, costs, len(costs)
        return codes


class MiniBatchDictionaryLearning(_Learner):
    """Learns a dictionary online, as Mairal, Bach, Ponce and Sapiro (2010) do.

    After one pass or 100 batches, `fit` stops when a batch moves the dictionary by at most `tol` an
    atom, or when the smoothed objective has not fallen for `max_no_improvement` batches.
    `callback` is called after each batch.

    Attributes:
        components_: The atoms, `[n_components, n_features]`.
        n_iter_: The passes that `fit` began.
        n_steps_: The batches learned from.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float = 1,
        max_iter: int = 1000,
        fit_algorithm: str = "lars",
        n_jobs: int | None = None,
        batch_size: int = 256,
        shuffle: bool = True,
        dict_init: Array | None = None,
        transform_algorithm: str = "omp",
        transform_n_nonzero_coefs: int | None = None,
        transform_alpha: float | None = None,
        verbose: int = False,
        split_sign: bool = False,
        random_state: Seed = None,
        positive_code: bool = False,
        positive_dict: bool = False,
        transform_max_iter: int = 1000,
        callback: Callback = None,
        tol: float = 1e-3,
        max_no_improvement: int | None = 10,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.max_iter = max_iter
        self.fit_algorithm = fit_algorithm
        self.n_jobs = n_jobs
        self.batch_size = batch_size
        self.shuffle = shuffle
        self.dict_init = dict_init
        self.transform_algorithm = transform_algorithm
        self.transform_n_nonzero_coefs = transform_n_nonzero_coefs
        self.transform_alpha = transform_alpha
        self.verbose = verbose
        self.split_sign = split_sign
        self.random_state = random_state
        self.positive_code = positive_code
        self.positive_dict = positive_dict
        self.transform_max_iter = transform_max_iter
        self.callback = callback
        self.tol = tol
        self.max_no_improvement = max_no_improvement

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn a new dictionary from `X`, `[n_samples, n_features]`. `y` is ignored."""
        check_integer("batch_size", self.batch_size, at_least=1)
        if self.max_no_improvement is not None:
            check_integer("max_no_improvement", self.max_no_improvement, at_least=0)
        rows = self._checked_rows(X)
        self._start(rows)
        order = self._random.permutation(len(rows)) if self.shuffle else numpy.arange(len(rows))
        batches = list(gen_batches(len(rows), self.batch_size))
        plateau = _Plateau(self.max_no_improvement)
        for part in itertools.islice(itertools.cycle(batches), self.max_iter * len(batches)):
            batch, before = rows[order[part]], self.components_
            cost = self._learn(batch)
            if self.verbose:
                print(f"Batch {self.n_steps_}: objective {cost:.6g} a sample")
            if self.n_steps_ > min(100, len(rows) / len(batch)):
                moved = numpy.linalg.norm(self.components_ - before) / len(before)
                is_still = self.tol > 0 and moved <= self.tol
                if is_still or plateau.is_reached(cost, len(batch) / (len(rows) + 1)):
                    break
            if self.callback is not None:
                progress = {"i": self.n_steps_ - 1, "X_batch": batch, "batch_cost": cost}
                self.callback({"self": self, "X": rows, "dictionary": self.components_, **progress})
        self.n_iter_ = math.ceil(self.n_steps_ / len(batches))
        return self

    def partial_fit(self, X: ArrayLike, y: object = None) -> Self:
        """Go on learning, with `X` as one batch."""
        is_first = not hasattr(self, "components_")
        rows = self._checked_rows(X, reset=is_first)
        if is_first:
            self._start(rows)
        self._learn(rows)
        return self

    def _start(self, rows: Array) -> None:
        random, given = check_random_state(self.random_state), self.dict_init
        if given is None:
            count = self.n_components or rows.shape[1]
            _, values, right = randomized_svd(rows, count, random_state=random)
            given = values[:, None] * right
        self.components_ = atoms = self._first_atoms(rows, given)
        self._code_moments = numpy.zeros((len(atoms), len(atoms)), rows.dtype)
        self._data_moments = numpy.zeros_like(atoms)
        self._random, self.n_steps_ = random, 0

    def _learn(self, batch: Array) -> float:
        """Returns a sample's mean objective before the step."""
        atoms, size, step = self.components_.copy(), len(batch), self.n_steps_ + 1
        codes = self._encode(batch, atoms)
        cost = self._cost(batch, codes, atoms) / size
        # As in the paper, the past is forgotten quickly at first, and then ever more slowly.
        seen = step * size if step < size else size**2 + step - size
        kept = 1 - size / (seen + 1)
        self._code_moments = kept * self._code_moments + codes.T @ codes / size
        self._data_moments = kept * self._data_moments + codes.T @ batch / size
        self._sweep(atoms, self._code_moments, self._data_moments, batch, self._random)
        self.components_, self.n_steps_ = atoms, step
        return cost


class _Plateau:
    """Watches a moving average of the objective for `patience` steps without a new low."""

    def __init__(self, patience: int | None) -> None:
        self._patience = math.inf if patience is None else patience
        self._average: float | None = None
        self._lowest, self._waited = math.inf, 0

    def is_reached(self, cost: float, weight: float) -> bool:
        earlier = cost if self._average is None else self._average
        self._average = earlier + weight * (cost - earlier)
        self._waited = 0 if self._average < self._lowest else self._waited + 1
        self._lowest = min(self._lowest, self._average)
        return self._waited >= self._patience
