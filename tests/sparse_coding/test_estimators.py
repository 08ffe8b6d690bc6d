import numpy
import pytest
from sklearn import decomposition
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from flatout.sparse_coding import DictionaryLearning, SparseCoder
from support.sparse_coding_problems import AnyWidth


class AnyWidthCoder(AnyWidth, SparseCoder):
    def _check_features(self, rows, atoms):
        pass


@parametrize_with_checks(
    [
        DictionaryLearning(3, max_iter=1, device="cpu"),
        AnyWidthCoder(numpy.random.default_rng(0).normal(size=(4, 40)), device="cpu"),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def digits():
    return load_digits().data[:400] / 16


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "positive"), [(numpy.float64, False), (numpy.float32, True)])
def test_the_coder_has_scikit_learns_orientation_and_penalty(digits, dtype, positive):
    atoms, rows = digits[:20], digits[40:20:-1]
    settings = {"transform_alpha": 0.7, "positive_code": positive}
    theirs = decomposition.SparseCoder(
        atoms, transform_algorithm="lasso_cd", transform_max_iter=10_000, **settings
    )
    coder = SparseCoder(atoms, transform_tol=1e-5, **settings)
    codes = coder.transform(rows.astype(dtype, copy=False))
    assert codes.dtype == dtype
    numpy.testing.assert_allclose(codes, theirs.transform(rows), atol=5e-4)
    numpy.testing.assert_allclose(coder.inverse_transform(codes), codes @ atoms)


def test_it_learns_as_good_a_dictionary_as_scikit_learn(digits):
    def objective(model):
        atoms = model.fit(digits).components_
        codes = SparseCoder(atoms, transform_alpha=0.3, transform_tol=1e-3).transform(digits)
        return 0.5 * ((digits - codes @ atoms) ** 2).sum() + 0.3 * abs(codes).sum()

    settings = {"alpha": 0.3, "max_iter": 3, "batch_size": 100, "random_state": 0}
    theirs = decomposition.MiniBatchDictionaryLearning(20, **settings)
    assert objective(DictionaryLearning(20, **settings)) < 1.01 * objective(theirs)


def test_partial_fit_goes_on_from_fit(digits):
    model = DictionaryLearning(dict_init=digits[:6], max_iter=1, batch_size=200).fit(digits)
    before = model.components_
    assert model.partial_fit(digits[:50]).n_steps_ == 3
    assert 0 < abs(model.components_ - before).max() < 0.3


def test_a_transposed_dictionary_is_pointed_out(digits):
    with pytest.raises(ValueError, match="looks transposed"):
        SparseCoder(digits[:20].T).fit(digits)


def test_the_cap_raises_scikit_learns_warning(digits):
    with pytest.warns(ConvergenceWarning, match="5 of 5 samples"):
        SparseCoder(digits[:20], transform_max_iter=1).transform(digits[-5:])
