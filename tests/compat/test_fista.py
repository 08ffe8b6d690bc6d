import random

import pytest
import torch

from flatout.compat.fista import fista_torch, fista_torch_script, fista_triton
from flatout.compat.fista.utils import create_dictionary, set_seed
from support.accuracy import relative_error
from support.sparse_coding_problems import textbook, true_step

pytestmark = pytest.mark.quick


@pytest.fixture
def problem(device):
    x = torch.randn(3, 2, 12, device=device).transpose(0, 1)  # No view can flatten it.
    return x, torch.randn(12, 30, device=device)


def test_a_problem_small_enough_to_do_by_hand(device, backend):
    dictionary = torch.tensor([[1.0, 0, 1], [0, 1, 1]], device=device)
    x = torch.tensor([[3.0, 4]], device=device)
    codes = fista_triton(x, dictionary, 3, 0.1, input_precision="ieee")
    assert codes[0].tolist() == pytest.approx([0.100103, 0.249192, 0.458686], abs=1e-6)


@pytest.mark.parametrize(("precision", "bound"), [("tf32", 1.5e-3), ("ieee", 3e-6)])
def test_fista_triton_keeps_leading_dimensions(backend, problem, precision, bound):
    x, dictionary = problem
    codes = fista_triton(x, dictionary, 8, 0.1, False, input_precision=precision)
    assert relative_error(codes, textbook(*problem, 0.1, 8, true_step(dictionary), True)) < bound


def test_out_receives_the_codes_and_is_no_warm_start(problem, capsys):
    out = torch.ones(2, 3, 30, device=problem[0].device)
    codes = fista_triton(*problem, 5, 0.1, eta=torch.tensor(0.01), out=out, verbose=True)
    assert codes.data_ptr() == out.data_ptr()
    assert torch.equal(out, fista_triton(*problem, 5, 0.1, eta=torch.tensor(0.01).item()))
    assert "Residual norm" in capsys.readouterr().out


@pytest.mark.parametrize("function", [fista_torch, fista_torch_script])
def test_the_torch_variants_return_a_flat_pair(problem, function):
    x, dictionary = problem
    unit = torch.nn.functional.normalize(x.reshape(6, 12), dim=1)
    codes, residual = function(x, dictionary, 0.01, 8, 0.2, True, True)
    assert relative_error(codes, textbook(unit, dictionary, 0.2, 8, 0.01, True)) < 3e-6
    torch.testing.assert_close(residual, unit - codes @ dictionary.T)
    codes, residual = function(x.double(), dictionary.double())
    assert (codes.shape, codes.dtype, residual) == ((6, 30), torch.float32, None)


def test_a_large_penalty_or_a_row_of_zeros_gives_zeros(backend, problem):
    x, dictionary = problem
    assert not fista_triton(x, dictionary, 2, 1e3).any()
    assert not fista_triton(torch.zeros_like(x).half(), dictionary, 2, 0.1).any()


def test_bad_arguments_leave_out_alone(problem):
    out = torch.ones(2, 3, 30, device=problem[0].device)
    with pytest.raises(ValueError, match="input_precision is 'fp8'"):
        fista_triton(*problem, 5, 0.1, out=out, input_precision="fp8")
    with pytest.raises(ValueError, match="out has shape"):
        fista_triton(*problem, 5, 0.1, out=out[..., 1:])
    for name in ("num_iterations", "lambda_value", "eta"):
        with pytest.raises(ValueError, match=f"{name} is -1"):
            fista_triton(*problem, **{"num_iterations": 5, "lambda_value": 0.1, name: -1}, out=out)
    assert (out == 1).all()


def test_the_step_is_exact_on_a_device_without_float64(request):
    x, dictionary = torch.randn(2, 12), torch.randn(12, 30)
    expected = fista_triton(x, dictionary, 8, 0.1)
    request.getfixturevalue("without_float64")
    assert torch.equal(fista_triton(x, dictionary, 8, 0.1), expected)


def test_the_scripts_helpers_repeat_their_draws():
    set_seed(3)
    drawn = create_dictionary((4, 6)), random.random()
    set_seed(3)
    assert torch.equal(torch.rand(4, 6), drawn[0])
    assert random.random() == drawn[1]
