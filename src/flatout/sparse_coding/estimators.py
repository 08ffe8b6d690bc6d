"""scikit-learn estimators: NumPy arrays in and out, atoms as rows, and `alpha` for `lam`."""

import warnings
from typing import Any, Self

import numpy
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from flatout.runtime.checks import check_integer, check_number
from flatout.runtime.optional import require
from flatout.sparse_coding.api import ConvergenceWarning, fista
from flatout.sparse_coding.learning import DictionaryLearner

require("sklearn", extra="learn")

from sklearn import exceptions  # noqa: E402
from sklearn.base import (  # noqa: E402
    BaseEstimator,
    ClassNamePrefixFeaturesOutMixin,
    TransformerMixin,
)
from sklearn.utils import check_array, check_random_state  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

FLOAT_TYPES = [numpy.float64, numpy.float32]


class DictionaryTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, BaseEstimator):
    """All that needs only the atoms, however codes are found. `compat` builds on it too."""

    def inverse_transform(self, X: ArrayLike) -> NDArray[Any]:
        """The samples, `[n_samples, n_features]`, that the codes `X` reconstruct."""
        check_is_fitted(self)
        codes, atoms = check_array(X, dtype=FLOAT_TYPES), self._atoms()
        if codes.shape[1] != self._n_features_out:
            raise ValueError(f"X has {codes.shape[1]} columns; it must have {self._n_features_out}")
        return self._signed(codes) @ atoms

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    @property
    def _n_features_out(self) -> int:
        return len(self._atoms())

    def _atoms(self) -> NDArray[Any]:
        return self.components_

    def _signed(self, codes: NDArray[Any]) -> NDArray[Any]:
        """What `transform` gave, with one column for each atom."""
        return codes


class FixedDictionary(DictionaryTransformer):
    """Its atoms are an argument, and are not learned."""

    dictionary: ArrayLike

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.requires_fit = False
        return tags

    def _atoms(self) -> NDArray[Any]:
        return check_array(self.dictionary, dtype=FLOAT_TYPES, input_name="dictionary")


class _Encoder(DictionaryTransformer):
    """Finds codes by `fista`."""

    positive_code: bool
    transform_tol: float
    transform_max_iter: int
    device: str | torch.device | None

    def transform(self, X: ArrayLike) -> NDArray[Any]:
        """Codes `[n_samples, n_components]` for `X` `[n_samples, n_features]`, in its dtype."""
        check_is_fitted(self)
        rows = validate_data(self, X, dtype=FLOAT_TYPES, reset=False)
        atoms = self._atoms().astype(rows.dtype, copy=False)
        self._check_features(rows, atoms)
        check_number("transform_alpha", self._transform_alpha(), at_least=0)
        check_number("transform_tol", self.transform_tol, above=0)
        check_integer("transform_max_iter", self.transform_max_iter, at_least=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            result = fista(
                as_tensor(rows),
                as_tensor(atoms).to(chosen_device(self.device)).T,
                self._transform_alpha(),
                self.transform_max_iter,
                self.transform_tol,
                self.positive_code,
            )
        assert result.converged is not None
        if missed := int((~result.converged).sum()):
            warnings.warn(
                f"{missed} of {len(rows)} samples did not reach transform_tol="
                f"{self.transform_tol:g} within transform_max_iter={self.transform_max_iter}",
                exceptions.ConvergenceWarning,
                stacklevel=3,
            )
        return result.codes.numpy()

    def _transform_alpha(self) -> float:
        raise NotImplementedError

    def _check_features(self, rows: NDArray[Any], atoms: NDArray[Any]) -> None:
        features = rows.shape[1]
        if features != atoms.shape[1]:
            hint = " The dictionary looks transposed: atoms are rows." * (features == len(atoms))
            raise ValueError(
                f"X has {features} features, but {type(self).__name__} is expecting "
                f"{atoms.shape[1]} features as input.{hint}"
            )


class SparseCoder(FixedDictionary, _Encoder):
    """Minimises ½‖x − a·dictionary‖² + transform_alpha·‖a‖₁, as scikit-learn's `lasso_cd` does.

    Args:
        dictionary: `[n_components, n_features]`: atoms are rows.
        transform_alpha: The penalty.
        positive_code: Keep the codes non-negative.
        transform_tol: The relative duality gap to reach.
        transform_max_iter: The most iterations that a sample may take.
        device: Where to work. By default a GPU, if there is one. Only float32 runs the kernels.
    """

    def __init__(
        self,
        dictionary: ArrayLike,
        *,
        transform_alpha: float = 1.0,
        positive_code: bool = False,
        transform_tol: float = 1e-4,
        transform_max_iter: int = 10_000,
        device: str | torch.device | None = None,
    ) -> None:
        self.dictionary = dictionary
        self.transform_alpha = transform_alpha
        self.positive_code = positive_code
        self.transform_tol = transform_tol
        self.transform_max_iter = transform_max_iter
        self.device = device

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Only checks `X`. `transform` works without it."""
        atoms = self._atoms()
        self._check_features(validate_data(self, X, dtype=FLOAT_TYPES), atoms)
        self.n_components_ = len(atoms)
        return self

    def _transform_alpha(self) -> float:
        return self.transform_alpha


class DictionaryLearning(_Encoder):
    """`DictionaryLearner`, with the objective of scikit-learn's `MiniBatchDictionaryLearning`.

    Args:
        n_components: How many atoms to learn. By default, as many as there are features.
        alpha: The penalty while learning.
        max_iter: Passes over the data.
        batch_size: Samples in each step of `fit`.
        dict_init: The first dictionary, `[n_components, n_features]`.
        transform_alpha: The penalty in `transform`. By default, `alpha`.
        positive_code: Keep the codes non-negative.
        transform_tol: The relative duality gap that `transform` reaches.
        transform_max_iter: The most iterations that a sample may take in `transform`.
        random_state: For the first dictionary and the shuffling.
        device: Where to work. By default a GPU, if there is one. Only float32 runs the kernels.

    Attributes:
        components_: The unit-norm atoms, `[n_components, n_features]`.
        n_iter_: The passes that `fit` made.
        n_steps_: The batches learned from.
    """

    def __init__(
        self,
        n_components: int | None = None,
        *,
        alpha: float = 1.0,
        max_iter: int = 10,
        batch_size: int = 256,
        dict_init: ArrayLike | None = None,
        transform_alpha: float | None = None,
        positive_code: bool = False,
        transform_tol: float = 1e-4,
        transform_max_iter: int = 10_000,
        random_state: int | numpy.random.RandomState | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self.n_components = n_components
        self.alpha = alpha
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.dict_init = dict_init
        self.transform_alpha = transform_alpha
        self.positive_code = positive_code
        self.transform_tol = transform_tol
        self.transform_max_iter = transform_max_iter
        self.random_state = random_state
        self.device = device

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Learn a new dictionary from `X`, `[n_samples, n_features]`. `y` is ignored."""
        check_integer("max_iter", self.max_iter, at_least=1)
        rows = validate_data(self, X, dtype=FLOAT_TYPES)
        learner = self._new_learner(rows)
        self._keep(learner.fit(as_tensor(rows), self.max_iter, batch_size=self.batch_size))
        self.n_iter_ = self.max_iter
        return self

    def partial_fit(self, X: ArrayLike, y: object = None) -> Self:
        """Go on learning, with `X` as one batch."""
        is_first = not hasattr(self, "components_")
        rows = validate_data(self, X, dtype=FLOAT_TYPES, reset=is_first)
        if is_first:
            learner = self._new_learner(rows)
        else:
            learner = DictionaryLearner(1, 0, device=chosen_device(self.device))
            changeable = {"lam": self.alpha, "positive": self.positive_code}
            atoms = {"dictionary": as_tensor(self.components_).T}
            learner.load_state_dict({**self._learner_state, **changeable, **atoms})
        self._keep(learner.partial_fit(as_tensor(rows)))
        return self

    def _new_learner(self, rows: NDArray[Any]) -> DictionaryLearner:
        check_number("alpha", self.alpha, at_least=0)
        atoms, init = rows.shape[1], None
        if self.dict_init is not None:
            given = check_array(self.dict_init, dtype=rows.dtype, input_name="dict_init")
            self._check_features(rows, given)
            atoms, init = len(given), as_tensor(given).T
        if self.n_components is not None:
            check_integer("n_components", self.n_components, at_least=1)
            if init is not None and atoms != self.n_components:
                raise ValueError(f"dict_init has {atoms} rows; it must have {self.n_components}")
            atoms = self.n_components
        seed = check_random_state(self.random_state).randint(2**31 - 1)
        return DictionaryLearner(
            atoms, self.alpha, positive=self.positive_code, init=init, seed=seed,
            device=chosen_device(self.device),
        )  # fmt: skip

    def _keep(self, learner: DictionaryLearner) -> None:
        # On the host, so that a pickled estimator opens on a machine with no GPU.
        self._learner_state = {
            name: value.cpu() if isinstance(value, Tensor) else value
            for name, value in learner.state_dict().items()
        }
        self.components_ = self._learner_state.pop("dictionary").T.numpy().copy()
        self.n_steps_ = learner.steps

    def _transform_alpha(self) -> float:
        return self.alpha if self.transform_alpha is None else self.transform_alpha


def chosen_device(name: str | torch.device | None) -> torch.device:
    return torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))


def as_tensor(array: NDArray[Any]) -> Tensor:
    with warnings.catch_warnings():
        # Nothing here writes to it, and a memory-mapped input is too large to copy.
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        return torch.from_numpy(array if min(array.strides) > 0 else array.copy())
