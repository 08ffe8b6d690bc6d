import functools

import pytest
import torch
from sklearn.decomposition import sparse_encode
from sklearn.linear_model import ElasticNet

import flatout
from flatout.sparse_coding import ConvergenceWarning, FistaSolver, fista
from support.accuracy import relative_error
from support.sparse_coding_problems import every_form, lasso_gap, make_problem, objective

pytestmark = pytest.mark.filterwarnings("error::flatout.sparse_coding.ConvergenceWarning")


@pytest.mark.parametrize(
    ("form", "positive"),
    [("on chip", False), ("on chip", True), ("two products", True), ("gram", False)],
)
def test_converged_codes_are_scikit_learns(device, backend, form, positive):
    x, dictionary, lam = make_problem(form, device)
    init = None
    if form != "on chip" and not x.is_cuda:  # From 0, the interpreter would take too long.
        with flatout.backend("reference"):
            until = {"iterations": 15} if form == "gram" else {"tol": 1e-4}
            init = fista(x, dictionary, lam, positive=positive, **until).codes
    result = fista(x, dictionary, lam, tol=1e-5, positive=positive, init=init)
    assert result.converged.all()
    assert result.iterations.any()
    true_gap = lasso_gap(x, dictionary, lam, result.codes, positive)
    torch.testing.assert_close(result.gap.cpu().double(), true_gap, rtol=0, atol=1e-6)
    arrays = x.cpu().double().numpy(), dictionary.T.cpu().double().numpy()
    expected = sparse_encode(*arrays, algorithm="lasso_cd", alpha=lam, positive=positive)
    assert relative_error(result.codes, torch.from_numpy(expected)) < 1e-3


@pytest.mark.quick
@every_form
def test_reaching_the_cap_warns_and_reports_the_true_gap(device, backend, form):
    x, dictionary, lam = make_problem(form, device)
    x[0], x[1, 2] = 0, torch.nan
    lam = lam * (0.5 + torch.rand(dictionary.shape[1], device=device))
    with pytest.warns(ConvergenceWarning, match=r"4 of 5 .* 3 reached the cap of 3 .* 1 held NaN"):
        result = fista(x * 1e6, dictionary * 1e-6, lam, 3, tol=1e-6)
    assert result.converged.tolist() == [True, False, False, False, False]
    assert result.iterations.tolist() == [0, 0, 3, 3, 3]
    assert result.codes[1].isnan().all()
    true_gap = lasso_gap(x * 1e6, dictionary * 1e-6, lam, result.codes)
    torch.testing.assert_close(result.gap[2:].cpu().double(), true_gap[2:], rtol=0, atol=2e-6)


@pytest.mark.parametrize(("form", "share"), [("on chip", 0.5), ("on chip", 0), ("gram", 0.5)])
def test_the_elastic_nets_gap_bounds_its_distance_from_the_optimum(device, backend, form, share):
    x, dictionary, lam = make_problem(form, device)
    lam, l2 = share * lam, 30.0
    arrays = dictionary.cpu().double().numpy(), x.T.cpu().double().numpy()
    model = ElasticNet((lam + l2) / x.shape[1], l1_ratio=max(lam / (lam + l2), 1e-12))
    optimum = model.set_params(fit_intercept=False, tol=1e-10, max_iter=10_000).fit(*arrays).coef_
    lowest = objective(x, dictionary, lam, optimum, l2)

    with pytest.warns(ConvergenceWarning):
        early = fista(x, dictionary, lam, 2, tol=1e-7, l2=l2)
    excess = 1 - lowest / objective(x, dictionary, lam, early.codes, l2)
    assert (excess <= early.gap.cpu() + 1e-6).all()
    codes = fista(x, dictionary, lam, tol=1e-5, l2=l2).codes
    assert (1 - lowest / objective(x, dictionary, lam, codes, l2)).max() < 1.1e-5


@every_form
def test_a_warm_start_at_the_solution_takes_no_iterations(device, backend, form):
    x, dictionary, lam = make_problem(form, device)
    with flatout.backend("reference"):
        solved = fista(x.double(), dictionary.double(), lam, tol=1e-9).codes.float()
    result = fista(x, dictionary, lam, tol=1e-5, init=solved)
    assert not result.iterations.any()
    assert relative_error(result.codes, solved) < 1e-6


@pytest.mark.quick
def test_a_negative_warm_start_is_not_certified_as_non_negative(device, backend):
    x, dictionary, lam = make_problem("on chip", device)
    signed = fista(x, dictionary, lam, tol=1e-5).codes
    result = fista(x, dictionary, lam, tol=1e-4, positive=True, init=signed)
    assert result.codes.min() == 0
    assert lasso_gap(x, dictionary, lam, result.codes, positive=True).max() < 1.1e-4


def test_finished_rows_make_way_for_the_others(device, backend):
    x, dictionary, lam = make_problem("gram", device, rows=140)
    hard = [3, 130, 139]
    x[[row for row in range(140) if row not in hard]] *= 1e-3
    result = fista(x, dictionary, lam, tol=1e-4)
    assert result.iterations.nonzero().flatten().tolist() == hard
    assert lasso_gap(x, dictionary, lam, result.codes).max() < 1.1e-4


@pytest.mark.quick
def test_the_warning_points_at_the_call():
    x, dictionary, lam = make_problem("on chip", "cpu")
    for solve in (functools.partial(fista, dictionary=dictionary), FistaSolver(dictionary)):
        with pytest.warns(ConvergenceWarning) as caught:
            solve(x, lam=lam, iterations=1, tol=1e-6)
        assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.quick
def test_float64_reaches_gaps_beyond_float32():
    x, dictionary, lam = make_problem("on chip", "cpu")
    result = fista(x.double(), dictionary, lam, tol=1e-12, chunk_rows=2)
    assert result.codes.dtype == torch.float64
    assert lasso_gap(x, dictionary, lam, result.codes).max() < 1e-11


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_it_stays_converged_long_after_it_has_arrived(scale):
    x, dictionary, lam = make_problem("on chip", "cpu", rows=50)
    with pytest.warns(ConvergenceWarning):
        result = fista(x, dictionary * scale, lam * scale, 5000, tol=1e-30)
    assert lasso_gap(x, dictionary * scale, lam * scale, result.codes).max() < 1e-5


def test_restarts_beat_plain_fista():
    x, dictionary, lam = make_problem("two products", "cpu", rows=20)
    count = int(fista(x, dictionary, lam / 20, tol=1e-4).iterations.max())
    plain = fista(x, dictionary, lam / 20, 2 * count).codes
    assert lasso_gap(x, dictionary, lam / 20, plain).max() > 1e-4
