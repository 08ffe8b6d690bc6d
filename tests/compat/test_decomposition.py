"""Against scikit-learn's own, with the same arguments and seeds."""

import inspect
import warnings

import numpy
import pytest
import torch
from numpy.testing import assert_allclose
from sklearn import decomposition as theirs
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import parametrize_with_checks

from flatout.compat import decomposition as ours
from flatout.sparse_coding import homotopy
from support.sparse_coding_problems import AnyWidth


@pytest.fixture(scope="module")
def digits():
    return load_digits().data[:200] / 16


@pytest.fixture(scope="module")
def atoms():
    drawn = numpy.random.default_rng(0).normal(size=(90, 64))
    return drawn / numpy.linalg.norm(drawn, axis=1, keepdims=True)


def arguments_of(function):
    return [(x.name, x.kind, x.default) for x in inspect.signature(function).parameters.values()]


@pytest.mark.quick
@pytest.mark.parametrize("name", ours.__all__)
def test_the_signatures_are_scikit_learns(name):
    assert arguments_of(getattr(ours, name)) == arguments_of(getattr(theirs, name))


class AnyWidthCoder(AnyWidth, ours.SparseCoder):
    pass


@parametrize_with_checks(
    [
        # `fit_transform` gives the lasso's codes, which `transform` repeats once it has converged.
        ours.DictionaryLearning(3, max_iter=20, transform_algorithm="lasso_lars"),
        ours.MiniBatchDictionaryLearning(3, max_iter=2),
        AnyWidthCoder(numpy.random.default_rng(0).normal(size=(4, 40))),
    ]
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


@pytest.mark.quick
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"alpha": 0.2, "positive": True},
        {"algorithm": "lasso_cd", "alpha": 0.5, "n_jobs": 1, "init": numpy.ones((20, 90))},
        {"algorithm": "omp"},
        {"algorithm": "omp", "n_nonzero_coefs": 20},
        {"algorithm": "lars"},
        {"algorithm": "threshold", "alpha": 0.3},
        {"algorithm": "threshold", "alpha": 0.3, "positive": True},
    ],
)
def test_codes_are_scikit_learns(digits, atoms, settings):
    rows, uneven = digits[:20], atoms * numpy.linspace(0.7, 1.4, 90)[:, None]
    codes = ours.sparse_encode(rows, uneven, **settings)
    assert codes.any()
    assert_allclose(codes, theirs.sparse_encode(rows, uneven, **settings), atol=1e-6)


@pytest.mark.parametrize("algorithm", ["lasso_lars", "omp", "lars", "threshold"])
def test_float32_stays_float32(digits, atoms, algorithm):
    expected = theirs.sparse_encode(digits[:5], atoms, algorithm=algorithm)
    codes = ours.sparse_encode(digits[:5].astype("f4"), atoms.astype("f4"), algorithm=algorithm)
    assert codes.dtype == numpy.float32
    assert_allclose(codes, expected, atol=1e-2 if torch.cuda.is_available() else 1e-5)


def test_fista_finishes_the_rows_that_outgrow_the_path(digits, atoms, monkeypatch):
    monkeypatch.setattr(homotopy, "_MOST_ACTIVE", 3)
    expected = theirs.sparse_encode(digits[:5], atoms, alpha=0.2)
    assert_allclose(ours.sparse_encode(digits[:5], atoms, alpha=0.2), expected, atol=1e-5)


def test_an_unfinished_solve_warns_once(digits, atoms):
    with pytest.warns(ConvergenceWarning, match="5 of 5 samples") as caught:
        ours.sparse_encode(digits[:5], atoms, alpha=1e-3, max_iter=1)
    assert len(caught) == 1


def test_the_coder_splits_signs_and_joins_them_again(digits, atoms):
    mine, other = (x.SparseCoder(atoms, split_sign=True).fit(digits) for x in (ours, theirs))
    codes = mine.transform(digits)
    assert_allclose(codes, other.transform(digits), atol=1e-10)
    assert_allclose(mine.inverse_transform(codes), other.inverse_transform(codes))
    assert len(mine.get_feature_names_out()) == codes.shape[1] == 180


def fit_both(name, rows, **settings):
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        mine, other = (
            getattr(x, name)(random_state=0, **settings).fit(rows) for x in (ours, theirs)
        )
    assert_allclose(mine.components_, other.components_, atol=1e-5)
    assert mine.n_iter_ == other.n_iter_
    return mine, other


@pytest.mark.parametrize(
    "settings",
    [
        {"n_components": 12, "tol": 1e-2},
        {"n_components": 70, "max_iter": 2},
        {"n_components": 8, "max_iter": 3, "fit_algorithm": "cd", "positive_dict": True},
        {
            "n_components": 3,
            "max_iter": 2,
            "code_init": numpy.ones((60, 5)),
            "dict_init": numpy.eye(5, 64),
        },
    ],
)
def test_batch_learning_follows_scikit_learns(digits, settings):
    mine, other = fit_both("DictionaryLearning", digits[:60], alpha=0.5, **settings)
    assert_allclose(mine.error_, other.error_, rtol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"tol": 0.01},
        {"tol": 0, "max_no_improvement": 2},
        {"max_iter": 2, "shuffle": False, "dict_init": numpy.eye(5, 64), "batch_size": 3},
        {"max_iter": 1, "fit_algorithm": "cd", "positive_code": True, "positive_dict": True},
    ],
)
def test_online_learning_follows_scikit_learns(digits, settings):
    settings = {"n_components": 10, "batch_size": 32, "max_iter": 20, **settings}
    mine, other = fit_both("MiniBatchDictionaryLearning", digits[:100], **settings)
    assert mine.n_steps_ == other.n_steps_
    for each in (mine, other):
        each.partial_fit(digits[100:]).set_params(transform_algorithm="lasso_lars")
    assert_allclose(mine.transform(digits[:9]), other.transform(digits[:9]), atol=1e-3)


def test_a_callback_sees_the_dictionary_and_no_argument_is_changed(digits):
    first, seen = digits[:4].copy(), []
    learner = ours.MiniBatchDictionaryLearning(4, max_iter=1, batch_size=50, dict_init=first)
    learner.set_params(callback=lambda names: seen.append(names["dictionary"])).fit(digits)
    assert len(seen) == 4
    assert_allclose(seen[-1], learner.components_)
    assert_allclose(first, digits[:4])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algorithm": "lasso"}, "algorithm"),
        ({"algorithm": "omp", "positive": True}, "cannot keep codes positive"),
        ({"algorithm": "omp", "n_nonzero_coefs": 91}, "n_nonzero_coefs"),
        ({"alpha": -1}, "alpha"),
        ({"X": numpy.ones((2, 90))}, "different numbers of features"),
        ({"X": numpy.full((2, 64), numpy.nan)}, "NaN"),
    ],
)
def test_bad_arguments_are_named(digits, atoms, settings, message):
    with pytest.raises(ValueError, match=message):
        ours.sparse_encode(**{"X": digits, "dictionary": atoms, **settings})
