"""A call works on what its tensors hold now, also after writes that torch does not count."""

from unittest import mock

import pytest
import torch

import flatout
from flatout.sparse_coding import FistaSolver, fista, problem, reference
from support.sparse_coding_problems import make_problem, textbook, true_step


def fused_adam_step(dictionary):
    dictionary.grad = -dictionary.detach().sign()
    torch.optim.Adam([dictionary], lr=1.0, fused=True).step()


def swap_storage(dictionary):
    dictionary.data = 3 * dictionary.data[:, :-1]


CHANGES = {
    "fused Adam": fused_adam_step,
    "data": lambda dictionary: dictionary.data.mul_(3),
    "one entry": lambda dictionary: dictionary.data[-1, -1].add_(30),
    "storage": swap_storage,
}


@pytest.mark.parametrize(
    ("change", "tol"), [*((change, None) for change in CHANGES), ("data", 0.1)]
)
def test_a_solver_follows_its_dictionary(device, backend, change, tol):
    x, dictionary, lam = make_problem("on chip", device)
    solver = FistaSolver(dictionary.requires_grad_())
    solver(x, lam, 0)
    CHANGES[change](dictionary)
    count = 2 if tol is None else None
    expected = fista(x, dictionary, lam, count, tol).codes
    for _ in range(2):  # The second takes what the first has kept.
        assert torch.equal(solver(x, lam, count, tol).codes, expected)
    assert 0.985 < solver.step / true_step(dictionary.detach()) < 1


@pytest.mark.quick
def test_a_solver_follows_a_dictionary_made_in_inference_mode(device):
    with torch.inference_mode():
        x, dictionary, lam = make_problem("on chip", device)
        solver = FistaSolver(dictionary)
        solver(x, lam, 3)
        dictionary.normal_(std=5)
        expected = fista(x, dictionary, lam, 3).codes
        assert torch.equal(solver(x, lam, 3).codes, expected)
    assert torch.equal(solver(x, lam, 3).codes, expected)


@pytest.mark.quick
def test_the_host_computes_the_step_once_for_an_unchanged_dictionary():
    x, dictionary, lam = make_problem("on chip", "cpu")
    solver = FistaSolver(dictionary)
    with mock.patch.object(reference, "safe_step", side_effect=reference.safe_step) as computed:
        solver(x, lam, 1)
        solver(x, lam, tol=0.5)
    assert computed.call_count == 1


def test_the_kernels_skip_a_step_that_is_not_needed(device):
    from flatout.sparse_coding.solvers.operands import prepare
    from flatout.sparse_coding.solvers.step_size import safe_step

    dictionary = make_problem("on chip", device)[1]
    operands, needed = prepare(dictionary), torch.tensor(False, device=device)
    with mock.patch.object(torch.Tensor, "new_empty", torch.Tensor.new_zeros):
        assert safe_step(operands, needed).isinf()  # The scratch is still 0.


@pytest.mark.parametrize("shape", [(3, 5), (130, 20), (70, 260)])
def test_both_paths_choose_the_same_step(device, shape):
    dictionary = 1e9 * torch.randn(shape, device=device)
    expected = FistaSolver(dictionary.double()).step
    with flatout.backend("triton"):
        assert FistaSolver(dictionary).step == pytest.approx(expected, rel=2e-6, abs=0)


def test_a_solver_follows_a_step_that_is_a_tensor(device, backend):
    x, dictionary, lam = make_problem("on chip", device)
    step = torch.tensor([true_step(dictionary)], device=device)
    solver = FistaSolver(dictionary, precision="highest", step=step)
    step.data.mul_(0.5)
    expected = textbook(x, dictionary, lam, 2, step.item())
    torch.testing.assert_close(solver(x, lam, 2).codes.cpu(), expected.float())


@pytest.mark.parametrize(
    ("name", "value"),
    [("dictionary", torch.nan), ("dictionary", torch.inf), ("lam", -1)],
)
def test_bad_values_that_the_host_does_not_see_give_nan(device, backend, name, value):
    x, dictionary, lam = make_problem("on chip", device)
    step = true_step(dictionary)
    tensors = {"dictionary": dictionary, "lam": torch.full_like(dictionary[0], lam)}
    tensors[name].view(-1)[-1] = value
    with mock.patch.object(problem, "_holds", return_value=True):  # As a GPU's memo would say.
        assert fista(x, iterations=2, positive=True, step=step, **tensors).codes.isnan().all()


@pytest.mark.parametrize("value", [0.25, 0.0, -1.0, torch.inf])
def test_a_bad_step_on_a_gpu_becomes_nan(device, value):
    step = torch.tensor([value], device=device)
    with (
        mock.patch.object(problem, "_holds", return_value=True),
        mock.patch.object(torch.Tensor, "is_cpu", False),
    ):
        checked = problem.checked_step(step, step, torch.float32)
    assert checked == value if value == 0.25 else checked.isnan()
