import pytest
import torch

from flatout.optim.linalg.factorizations import (
    eigenbasis,
    invert_upper,
    orthonormalize,
    shifted_power_step,
    sorted_power_step,
)
from support.accuracy import relative_error
from support.matrix_problems import with_spectrum


def positive_qr(stack):
    basis, triangle = torch.linalg.qr(stack.double())
    return basis * triangle.diagonal(dim1=1, dim2=2).sign()[:, None]


def test_qr_of_well_and_badly_conditioned_matrices_in_one_stack(backend, device):
    side = 300 if device.type == "cuda" else 70
    conditions = (1.5, 1e4)
    stack = torch.stack([with_spectrum(side, side, c) for c in conditions]).to(device)
    expected = positive_qr(stack)
    bases, found = orthonormalize(stack)
    assert found.all()
    for basis, right, condition in zip(bases, expected, conditions, strict=True):
        assert relative_error(basis.double().T @ basis.double(), torch.eye(side)) < 1e-4
        assert relative_error(basis, right) < 3e-5 + 1e-6 * condition


def test_qr_of_a_tall_matrix_of_several_blocks(backend, device):
    stack = torch.randn(1, 200, 70, device=device)
    expected = positive_qr(stack)
    basis, found = orthonormalize(stack)
    assert found.all()
    assert relative_error(basis, expected) < 3e-5


def test_a_failed_qr_keeps_the_old_basis(backend, device):
    basis = positive_qr(torch.randn(2, 20, 20)).float().contiguous().to(device)
    factor = torch.randn(2, 20, 20, device=device)
    factor = factor @ factor.mT
    factor[0, 3, 3] = torch.inf
    stepped = shifted_power_step(factor, basis, 1e-8)
    assert torch.equal(stepped[0], basis[0])
    assert relative_error(stepped[1], basis[1]) > 0.1
    assert relative_error(stepped[1] @ stepped[1].T, torch.eye(20)) < 1e-4


def test_power_steps_find_the_eigenvectors_in_order(backend, device):
    side, steps = (150, 300) if device.type == "cuda" else (8, 1)
    vectors = positive_qr(torch.randn(1, side, side))
    factor = (vectors * 0.95 ** torch.arange(side) @ vectors.mT).float().to(device)
    nudge = torch.randn(1, side, side) * (0.1 if steps > 1 else 1e-4)
    basis = positive_qr(vectors + nudge).mT.flip(1).float().contiguous().to(device)
    for _ in range(steps):
        basis = sorted_power_step(factor, basis)
    assert relative_error((basis.cpu().double() @ vectors).abs()[0], torch.eye(side)) < 2e-2


@pytest.mark.parametrize("side", [5, 130, 530])
def test_triangular_inverse(backend, device, side):
    upper = torch.randn(1 if side > 500 else 2, side, side).triu() / side**0.5 + torch.diag(
        2 + torch.rand(side)
    )
    assert relative_error(invert_upper(upper.to(device)).triu(), upper.double().inverse()) < 2e-5


@pytest.mark.quick
@pytest.mark.parametrize("scale", [1e-36, 1, 1e36])
def test_eigenvectors_come_largest_first_at_any_scale(device, scale):
    vectors = positive_qr(torch.randn(1, 6, 6))
    matrix = vectors * torch.arange(6, 0, -1) @ vectors.mT * scale
    basis = eigenbasis(matrix.float().to(device)).cpu().double()
    assert relative_error((basis.mT @ vectors).abs()[0], torch.eye(6)) < 1e-5


@pytest.mark.quick
@pytest.mark.parametrize("float64_works", [True, False])
def test_a_failing_eigensolver_is_retried_in_float64_and_then_given_up(monkeypatch, float64_works):
    solve = torch.linalg.eigh

    def failing(matrix):
        if matrix.dtype == torch.float64 and float64_works:
            return solve(matrix)
        raise torch.linalg.LinAlgError("did not converge")

    monkeypatch.setattr(torch.linalg, "eigh", failing)
    basis = eigenbasis(torch.diag(torch.tensor([1.0, 2.0, 3.0]))[None])[0]
    assert torch.equal(basis.abs(), torch.eye(3).flip(1) if float64_works else torch.eye(3))
