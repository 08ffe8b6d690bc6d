"""The paths by their defining conditions, with no FISTA after them to mend a mistake."""

import pytest
import torch

from flatout.sparse_coding import homotopy


@pytest.fixture
def problem(device):
    """Atoms that share a direction, so that many leave the path again."""
    atoms = (torch.randn(60, 16) + 2 * torch.randn(16)) * (0.5 + torch.rand(60, 1))
    return torch.randn(40, 16).double().to(device), atoms.double().to(device)


def lasso(x, atoms, lam, positive=False):
    return homotopy.lasso(x, atoms, lam, 1000, positive=positive, progress=False)


def assert_optimal(x, atoms, lam, codes, positive=False):
    correlations = (x - codes @ atoms) @ atoms.T
    assert (correlations if positive else correlations.abs()).max() <= lam + 1e-9
    assert ((correlations - lam * codes.sign()) * (codes != 0)).abs().max() < 1e-9
    assert not positive or codes.min() >= 0


@pytest.mark.quick
@pytest.mark.parametrize("positive", [False, True])
@pytest.mark.parametrize("lam", [0.01, 1.0, 8.0, 1e3])
def test_the_lasso_is_solved_exactly(problem, lam, positive):
    assert_optimal(*problem, lam, lasso(*problem, lam, positive), positive)


def test_copies_of_atoms_and_zeros_do_not_derail_it(problem):
    x, atoms = problem
    atoms = torch.cat([atoms, atoms[:20], -atoms[:20], atoms[:1] * 0])
    x = torch.cat([x, x[:1] * 0, atoms[:3]])
    assert_optimal(x, atoms, 0.1, lasso(x, atoms, 0.1))


def test_ties_are_all_taken(device):
    x, atoms = torch.tensor([[3.0, -3, 3, 1]], device=device), torch.eye(4, device=device)
    codes = lasso(x.double(), atoms.double(), 2.0)
    assert codes.tolist() == [pytest.approx([1, -1, 1, 0], abs=1e-9)]


def test_without_a_penalty_it_is_least_squares(device):
    x, atoms = (torch.randn(n, 150, dtype=torch.float64, device=device) for n in (2, 135))
    torch.testing.assert_close(lasso(x, atoms, 0.0), x @ atoms.pinverse())


@pytest.mark.parametrize("steps", [1, 9])
def test_least_angle_stops_where_the_next_atom_draws_level(problem, steps):
    x, atoms = problem
    codes = homotopy.least_angle(x, atoms, steps, progress=False)
    sizes = ((x - codes @ atoms) @ atoms.T).abs()
    is_level = sizes > sizes.amax(1, keepdim=True) - 1e-9
    assert codes.count_nonzero(1).tolist() == [steps] * len(x)
    assert is_level.sum(1).tolist() == [steps + 1] * len(x)
    assert is_level[codes != 0].all()
