import pytest
import torch

from flatout.sparse_coding import FistaSolver, fista
from support.accuracy import relative_error
from support.sparse_coding_problems import every_form, make_problem, textbook, true_step

pytestmark = pytest.mark.usefixtures("backend")
BOUNDS = {"high": 1.5e-3, "highest": 3e-6}


@pytest.mark.parametrize(
    ("iterations", "expected"),
    [(0, (0, 0, 0)), (1, (0.166667, 0.233333, 0.433333)), (3, (0.100103, 0.249192, 0.458686))],
)
def test_a_problem_small_enough_to_do_by_hand(device, iterations, expected):
    dictionary = torch.tensor([[1.0, 0, 1], [0, 1, 1]], device=device)
    x = torch.tensor([0.6, 0.8], device=device)
    result = fista(x, dictionary, 0.1, iterations, positive=True, precision="highest", step=1 / 3)
    assert result.codes.tolist() == pytest.approx(expected, abs=1e-6)
    assert result.gap is result.converged is result.iterations is None


@pytest.mark.quick
@every_form
@pytest.mark.parametrize(("precision", "positive"), [("high", True), ("highest", False)])
def test_it_is_textbook_fista(device, form, precision, positive):
    x, dictionary, lam = make_problem(form, device)
    step = true_step(dictionary)
    codes = fista(x, dictionary, lam, 7, positive=positive, precision=precision, step=step).codes
    expected = textbook(x, dictionary, lam, 7, step, positive)
    assert relative_error(codes, expected) < BOUNDS[precision]
    assert (codes == 0).any()


@every_form
def test_a_warm_start_with_an_elastic_net_and_a_penalty_for_each_atom(device, form):
    x, dictionary, lam = make_problem(form, device)
    atoms, step = dictionary.shape[1], true_step(dictionary)
    lam = lam * torch.rand(atoms, device=device)
    init = torch.randn(len(x), atoms, device=device) * torch.logspace(-3, 3, 5).to(x)[:, None]
    kept = init.clone()
    codes = fista(x, dictionary, lam, 4, precision="highest", step=step, init=init, l2=20).codes
    expected = textbook(x, dictionary, lam, 4, step, l2=20, init=init)
    assert max(map(relative_error, codes, expected)) < BOUNDS["highest"]
    assert torch.equal(init, kept)


@every_form
@pytest.mark.parametrize(("precision", "scale"), [("high", 1e6), ("highest", 1e-6)])
def test_extreme_scales_lose_nothing(device, form, precision, scale):
    x, dictionary, _ = make_problem(form, device, rows=3)
    x = x * torch.tensor([[1e-6], [1], [1e6]], device=device)
    step = true_step(dictionary * scale)
    solver = FistaSolver(dictionary * scale, precision=precision, step=step)
    lam = 3e-6 * scale
    expected = textbook(x, dictionary * scale, lam, 4, step, precision == "high")
    codes = solver(x, lam, 4, positive=precision == "high").codes
    assert max(map(relative_error, codes, expected)) < BOUNDS[precision]


@every_form
def test_bad_rows_leave_their_neighbours_alone(device, form):
    x, dictionary, lam = make_problem(form, device)
    x[4] = 0
    solver = FistaSolver(dictionary, step=true_step(dictionary))
    clean = solver(x, lam, 3, positive=True).codes
    x[1, 3], x[2, 0] = torch.nan, torch.inf
    codes = solver(x, lam, 3, positive=True).codes
    assert codes[1:3].isnan().all()
    assert torch.equal(codes[[0, 3, 4]], clean[[0, 3, 4]])
    assert not codes[4].any()


@pytest.mark.parametrize("form", ["on chip", "two products"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_inputs_give_float32_codes(device, form, dtype):
    x, dictionary, lam = make_problem(form, device)
    x, solver = x.to(dtype), FistaSolver(dictionary.to(dtype), precision="highest")
    codes = solver(x, lam, 2).codes
    assert codes.dtype == torch.float32
    expected = textbook(x, dictionary.to(dtype), lam, 2, solver.step)
    assert relative_error(codes, expected) < BOUNDS["highest"]


@pytest.mark.parametrize("form", ["on chip", "two products"])
def test_any_layout_and_leading_dimensions(device, form):
    x, dictionary, lam = make_problem(form, device, rows=6)
    step = true_step(dictionary)
    expected = fista(x, dictionary, lam, 2, positive=True, step=step).codes
    padded = torch.zeros(6, 2 * x.shape[1] + 1, device=device)
    padded[:, 1::2] = x
    strided = padded[:, 1::2].unflatten(0, (2, 3)).transpose(0, 1)
    codes = fista(strided, dictionary.T.contiguous().T, lam, 2, positive=True, step=step).codes
    assert relative_error(codes, expected.unflatten(0, (2, 3)).transpose(0, 1)) < 1e-6


def test_no_rows(device):
    result = fista(torch.empty(2, 0, 3, device=device), torch.ones(3, 4, device=device), 1, tol=0.1)
    assert result.codes.shape == (2, 0, 4)
    assert result.gap.shape == result.converged.shape == result.iterations.shape == (2, 0)


def test_a_dictionary_of_zeros_gives_zeros(device):
    x = torch.randn(2, 3, device=device)
    assert fista(x, torch.zeros(3, 4, device=device), 0.1, 3).codes.tolist() == [[0] * 4] * 2


@pytest.mark.parametrize("form", ["on chip", "gram"])
def test_chunks_change_nothing(device, form):
    x, dictionary, lam = make_problem(form, device)
    init = torch.randn(len(x), dictionary.shape[1], device=device)
    solver = FistaSolver(dictionary, precision="highest", step=true_step(dictionary))
    whole = solver(x, lam, 3, init=init).codes
    assert relative_error(solver(x, lam, 3, init=init, chunk_rows=3).codes, whole) < 1e-6


def test_a_long_sum_over_atoms_is_divided_unevenly(device):
    x, dictionary, lam = make_problem((100, 850), device, rows=2)
    step = true_step(dictionary)
    codes = fista(x, dictionary, lam, 3, precision="highest", step=step).codes
    assert relative_error(codes, textbook(x, dictionary, lam, 3, step)) < BOUNDS["highest"]


def test_autocast_changes_nothing(device):
    x, dictionary, lam = make_problem("on chip", device)
    with torch.autocast(device.type, torch.bfloat16):
        codes = fista(x, dictionary, lam, 3).codes
    assert torch.equal(codes, fista(x, dictionary, lam, 3).codes)
