import pytest
import torch

import flatout
from flatout.sparse_coding import FistaSolver, fista
from support.accuracy import relative_error
from support.sparse_coding_problems import make_problem


def leaves(device, dtype=torch.float32, shape="on chip"):
    x, dictionary, lam = make_problem(shape, device, rows=3)
    lam = lam * (0.5 + torch.rand(dictionary.shape[1], device=device))
    return [tensor.to(dtype).requires_grad_() for tensor in (x, dictionary, lam)]


def test_results_are_detached_unless_asked(device, backend):
    assert not fista(*leaves(device), 2).codes.requires_grad


@pytest.mark.quick
@pytest.mark.parametrize(("positive", "l2"), [(False, 0.0), (True, 0.7)])
def test_gradients_match_finite_differences(positive, l2):
    def solve(*inputs):
        return fista(*inputs, tol=1e-14, positive=positive, l2=l2, differentiable=True).codes

    inputs = leaves("cpu", torch.float64, (6, 9))
    assert torch.autograd.gradcheck(solve, inputs, eps=1e-5, atol=1e-5, fast_mode=True)


def test_float32_gradients_match_float64(device, backend):
    narrow = leaves(device)
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in narrow]
    fista(*narrow, tol=1e-6, differentiable=True).codes.sum().backward()
    with flatout.backend("reference"):
        fista(*wide, tol=1e-13, differentiable=True).codes.sum().backward()
    for actual, expected in zip(narrow, wide, strict=True):
        assert relative_error(actual.grad, expected.grad) < 1e-4


def test_autocast_does_not_round_the_gradients(device):
    inputs = leaves(device)

    def gradients():
        return torch.autograd.grad(fista(*inputs, differentiable=True).codes.sum(), inputs)

    expected = gradients()
    with torch.autocast(device.type, torch.bfloat16):
        actual = gradients()
    torch.testing.assert_close(actual, expected)


def test_unconverged_and_empty_rows_give_bounded_gradients():
    x, dictionary, _ = leaves("cpu")
    lam = torch.tensor(0.01, requires_grad=True)
    scaled = x * torch.tensor([[1.0], [0], [1]])
    codes = fista(scaled, dictionary, lam, 3, differentiable=True).codes
    assert codes[0].count_nonzero() > len(dictionary)
    codes.square().sum().backward()
    assert all(leaf.grad.abs().max() < 100 for leaf in (x, dictionary, lam))


@pytest.mark.parametrize("tol", [None, 1e-4])
def test_it_compiles_as_one_graph(device, backend, tol):
    x, dictionary, _ = leaves(device)
    solver = FistaSolver(dictionary, step=torch.tensor(1e-3, device=device) if tol else None)

    def loss(x):
        result = fista(x, dictionary, 4.0, 30 if tol is None else None, tol, differentiable=True)
        return result.codes.square().sum() + solver(x, 4.0, 2).codes.sum(), result.converged

    torch.compiler.reset()
    actual, converged = torch.compile(loss, fullgraph=True, backend="aot_eager")(x)
    expected, _ = loss(x)
    assert converged is None if tol is None else converged.all()
    torch.testing.assert_close(actual, expected)
    gradients = (torch.autograd.grad(value, (x, dictionary)) for value in (actual, expected))
    torch.testing.assert_close(*gradients)
