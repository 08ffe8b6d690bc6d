from unittest import mock

import pytest
import torch

from flatout.sparse_coding import ConvergenceWarning, api, fista, working_sets
from flatout.sparse_coding.problem import Problem
from flatout.sparse_coding.reference import relative_gap
from support.sparse_coding_problems import lasso_gap, mixtures

pytestmark = pytest.mark.filterwarnings(
    "error::flatout.sparse_coding.ConvergenceWarning", "ignore:Sparse"
)
LAM = 0.15


@pytest.fixture
def handed_over(monkeypatch):
    """The rows that went to the dense solver. Small dictionaries get working sets too."""
    rows, finish = [], working_sets._finish

    def watch(dense_solver, problem, x, left, solution):
        rows.extend(left.tolist())
        finish(dense_solver, problem, x, left, solution)

    monkeypatch.setattr(working_sets, "_finish", watch)
    monkeypatch.setattr(working_sets, "_FEWEST_ATOMS", 200)
    return rows


def assert_true_gaps(result, x, dictionary, lam, positive=False):
    true_gap = lasso_gap(x, dictionary, lam, result.codes.to_dense(), positive)
    torch.testing.assert_close(result.gap.cpu().double(), true_gap, rtol=0, atol=3e-6)


@pytest.mark.parametrize(("positive", "clusters"), [(False, 0), (True, 8)])
def test_a_few_rounds_certify_the_gap_over_all_atoms(
    device, backend, handed_over, positive, clusters
):
    x, dictionary = mixtures(1, 100, 2300, 4, device, clusters)
    result = fista(x, dictionary, LAM, tol=1e-4, positive=positive)
    assert result.converged.all()
    assert not handed_over
    assert 0 < result.iterations.min() <= result.iterations.max() <= 6
    assert_true_gaps(result, x, dictionary, LAM, positive)
    assert not positive or result.codes.min() == 0

    again = fista(x, dictionary, LAM, tol=1e-4, positive=positive, init=result.codes.to_sparse())
    assert not again.iterations.any()
    assert torch.equal(again.codes, result.codes)


def test_a_row_whose_step_is_too_long_goes_back(device, backend, handed_over):
    """Pairs of atoms lean both ways along an axis that x barely has, so the probe misses it."""
    axes = torch.eye(160, device=device)
    leaning = [(axes[:, :55] + lean * axes[:, -1:]) / 1.0625**0.5 for lean in (0.25, -0.25)]
    dictionary = torch.cat([*leaning, axes[:, 55:-1]], 1)
    x = torch.zeros(1, 160, device=device)
    x[0, :55], x[0, -1] = 1 + torch.rand(55), 1e-5
    result = fista(x, dictionary, LAM, tol=1e-3)
    assert result.converged.all()
    assert not handed_over
    assert_true_gaps(result, x, dictionary, LAM)


def test_an_elastic_net_on_atoms_of_any_norm(device, backend, handed_over):
    x, dictionary = mixtures(2, 70, 300, 3, device)
    lengths = torch.logspace(-2, 2, 300, device=device)[torch.randperm(300)]
    dictionary, lam = dictionary * lengths * 1e-4, LAM * lengths * 1e2
    dictionary[:, 7] = 0
    result = fista(x * 1e6, dictionary, lam, tol=1e-4, l2=1e-12)
    assert result.converged.all()
    assert not handed_over
    problem = Problem(lam.double(), 1e-12, 1.0, False, 0, None)
    gap = relative_gap(dictionary.double(), problem, x.double() * 1e6, result.codes.double())
    torch.testing.assert_close(result.gap.double(), gap, rtol=0, atol=3e-6)


def test_an_atom_that_is_barely_beyond_its_bound_is_not_missed(device, backend, handed_over):
    """By less than fp16 resolves, and behind two others in its lane of the kernel."""
    dictionary = torch.zeros(4, 3000, device=device)
    dictionary[0, 5] = dictionary[1, 1029] = dictionary[2, 2053] = 1
    x = torch.tensor([[1.0003, 1.0002, 1.0001, 0]], device=device)
    result = fista(x, dictionary, 1.0, tol=1e-9)
    torch.testing.assert_close(result.codes[0, [5, 1029, 2053]], x[0, :3] - 1, rtol=0.01, atol=0)
    assert not handed_over


@pytest.mark.parametrize("easy_rows", [0, 3])
def test_a_row_that_outgrows_its_set_is_finished_densely(device, backend, handed_over, easy_rows):
    dictionary = torch.linalg.qr(torch.randn(256, 256, device=device)).Q
    x = torch.cat([torch.randn(1, 256, device=device), dictionary.T[:easy_rows]])
    result = fista(x, dictionary, LAM, 3, tol=1e-3, step=1)
    assert handed_over == [0]
    assert result.codes[0].count_nonzero() > working_sets.SET_SIZE
    assert result.iterations.tolist() == [3] + [1] * easy_rows
    assert_true_gaps(result, x, dictionary, LAM)
    again = fista(x, dictionary, LAM, tol=1e-3, step=1, init=result.codes)
    assert not again.iterations.any()


@pytest.mark.parametrize("cap", [0, 1])
def test_the_cap_and_rows_that_are_not_finite(device, backend, handed_over, cap):
    x, dictionary = mixtures(4, 70, 300, 6, device)
    x[0], x[1, 2], x[2, 2] = 0, torch.nan, torch.inf
    with pytest.warns(ConvergenceWarning, match=f"1 reached the cap of {cap} .* 2 held NaN"):
        result = fista(x, dictionary, LAM, cap, tol=1e-6)
    assert result.iterations.tolist() == [0, 0, 0, cap]
    assert not result.codes[0].any()
    assert result.codes[1:3].isnan().all()
    true_gap = lasso_gap(x[3], dictionary, LAM, result.codes[3]).item()
    assert result.gap[3].item() == pytest.approx(true_gap, abs=3e-6)


def test_they_are_chosen_for_a_large_dictionary_with_a_tolerance():
    x, dictionary = mixtures(5, 256, 2048, 4, "cpu")
    with mock.patch.object(working_sets, "solve", side_effect=working_sets.solve) as solve:
        fista(x, dictionary, LAM, 2, step=0.01)
        fista(x, dictionary[:, :500], LAM, tol=0.1, step=0.01)
        solve.assert_not_called()
        result = fista(x.double(), dictionary, LAM, tol=1e-11, sparse=True, chunk_rows=3)
    assert solve.call_count == 2
    assert lasso_gap(x, dictionary, LAM, result.codes.to_dense()).max() < 2e-11


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("features", "atoms", "clusters"), [(768, 32_768, 0), (768, 32_768, 256), (2050, 5001, 0)]
)
def test_at_full_size_the_certificate_holds_and_repeats(
    device, handed_over, features, atoms, clusters
):
    x, dictionary = mixtures(700, features, atoms, 32, device, clusters)
    first, second = (fista(x, dictionary, LAM, tol=1e-4) for _ in range(2))
    assert first.converged.all()
    assert len(handed_over) < 14
    assert torch.equal(first.codes, second.codes)
    problem = Problem(LAM, 0.0, 1.0, False, 0, None)
    gap = relative_gap(dictionary.double(), problem, x.double(), first.codes.double())
    torch.testing.assert_close(first.gap.double(), gap, rtol=0, atol=5e-6)


@pytest.mark.parametrize("step", [None, 0.01])
@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_value_that_the_host_has_not_seen_makes_every_code_nan(
    device, backend, handed_over, step, bad
):
    if backend == "triton" and device.type == "cpu" and (step is None or bad > 0):
        pytest.skip("slow in the interpreter")
    x, dictionary = mixtures(1, 70, 260, 4, device)
    dictionary[5, 200] = bad
    unchecked = mock.patch.object(api, "check_dictionary")
    with unchecked, pytest.warns(ConvergenceWarning, match="1 held NaN"):
        assert fista(x, dictionary, LAM, tol=1e-3, step=step).codes.isnan().all()


def take_a_round(features, atoms):
    from flatout.sparse_coding.solvers.rounds import KernelRound

    take_round = KernelRound(torch.ones(features, atoms), Problem(LAM, 0.0, 1.0, False, 9, 1e-3))
    sets, rows = working_sets._first_sets(torch.empty(128, 1), None)
    take_round(torch.empty(128, features), sets, rows, True)


def test_ahead_of_time_a_round_keeps_its_gram_matrix_in_registers(compile_ahead):
    kernels = {kernel.name: kernel for kernel in compile_ahead(take_a_round, 768, 4096)}
    assert len(kernels) == 4
    assert all(each.has_wide_loads for each in kernels.values())
    assert sum(each.spilled_bytes for each in kernels.values()) <= 64  # Its share is 256 bytes.
    assert kernels["cosines_kernel"].uses_tensor_cores
    assert kernels["solve_set_kernel"].uses_tensor_cores
