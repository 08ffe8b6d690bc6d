"""What the interpreter cannot show: rounding in tensor cores, races, graphs and streams."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton

from flatout.sparse_coding import FistaSolver, fista
from support.accuracy import relative_error
from support.ahead_of_time import CARDS
from support.sparse_coding_problems import every_form, lasso_gap, make_problem, true_step

pytestmark = pytest.mark.gpu
SHAPES = [(768, 3072), (768, 768), (64, 256)]


def unit_rows(shape, device, rows=512):
    x, dictionary, _ = make_problem(shape, device, rows)
    return x / x.norm(dim=1, keepdim=True), dictionary


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("precision", "positive", "bound"), [("high", True, 1.5e-3), ("highest", False, 2e-5)]
)
def test_accuracy_at_full_size_is_the_same_on_every_call(device, shape, precision, positive, bound):
    x, dictionary = unit_rows(shape, device)
    settings = {"positive": positive, "step": true_step(dictionary)}
    first, *others = (
        fista(x, dictionary, 0.1, precision=precision, **settings).codes for _ in range(4)
    )
    assert all(torch.equal(first, other) for other in others)
    assert relative_error(first, fista(x.double(), dictionary, 0.1, **settings).codes) < bound


@pytest.mark.parametrize("shape", SHAPES)
def test_the_certificate_holds_in_float64(device, shape):
    x, dictionary = unit_rows(shape, device, rows=1000)
    x *= torch.logspace(-1.5, 0, 1000, device=device)[torch.randperm(1000), None]
    for _ in range(3):
        result = fista(x, dictionary, 0.1, tol=1e-4, positive=True)
        assert result.converged.all()
        assert lasso_gap(x, dictionary, 0.1, result.codes, positive=True).max() < 1.05e-4


@pytest.mark.parametrize("shape", [(3, 5), (64, 256), (100, 128), (250, 60)])
@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize(
    ("settings", "bound"), [({}, 2e-3), ({"precision": "highest"}, 1e-5), ({"tol": 1e-5}, 2e-3)]
)
def test_every_build_of_the_on_chip_kernel(device, shape, warm, settings, bound):
    x, dictionary, lam = make_problem(shape, device, rows=70)
    init = 0.01 * torch.randn(70, shape[1], device=device) if warm else None
    settings = {"init": init, "l2": 5.0 * warm, "positive": warm, **settings}
    codes = fista(x, dictionary, lam, **settings).codes
    assert relative_error(codes, fista(x.double(), dictionary, lam, **settings).codes) < bound


@pytest.mark.parametrize(
    ("shape", "rows"),
    [
        ((130, 300), 9000),
        ((100, 2900), 700),
        ((640, 2000), 130),
        ((20, 16_896), 200),
        ((20, 17_000), 9),
    ],
)
def test_teams_of_every_size(device, shape, rows):
    x, dictionary, lam = make_problem(shape, device, rows)
    settings = {"init": 1e-3 * torch.rand(rows, shape[1], device=device), "l2": 5.0}
    codes = fista(x, dictionary, lam, 30, positive=True, **settings).codes
    expected = fista(x.double(), dictionary, lam, 30, positive=True, **settings).codes
    assert relative_error(codes, expected) < 1.5e-3


@pytest.mark.parametrize("shape", [(300, 900), (400, 300)])
@pytest.mark.parametrize("settings", [{}, {"precision": "highest"}, {"tol": 1e-5}])
def test_the_tiles_that_other_cards_get(device, shape, settings):
    from flatout.sparse_coding.solvers import iteration, resident

    x, dictionary, lam = make_problem(shape, device, rows=200)
    with (
        mock.patch.object(iteration, "device_facts", return_value=CARDS[80]),
        mock.patch.object(resident, "device_facts", return_value=CARDS[80]),
    ):
        codes = fista(x, dictionary, lam, **settings).codes
    assert relative_error(codes, fista(x.double(), dictionary, lam, **settings).codes) < 1.5e-3


@every_form
def test_graphs_follow_new_dictionaries_and_penalties(device, form):
    for index in range(4):
        x, dictionary, lam = make_problem(form, device)
        with torch.inference_mode(index == 0):
            codes = fista(x, dictionary, lam, 131, precision="highest").codes
        assert relative_error(codes, fista(x.double(), dictionary, lam, 131).codes) < 2e-5


@every_form
def test_new_numbers_compile_nothing(device, form):
    x, dictionary, lam = make_problem(form, device, rows=20_000)
    fista(x[:5], dictionary, lam, 3, positive=True)
    fista(x[:5], dictionary, lam, tol=1e-3, positive=True)
    with mock.patch.object(triton.knobs.runtime, "jit_cache_hook", return_value=False) as compiled:
        for rows, count in [(1, 1), (16, 16), (1001, 7), (19_999, 2)]:
            step = true_step(dictionary) / count
            fista(x[1 : 1 + rows], dictionary, lam / count, count, positive=True, step=step)
            fista(x[1 : 1 + rows], dictionary, lam * count, 999 + count, 1e-2, positive=True)
    compiled.assert_not_called()


@every_form
@pytest.mark.parametrize("tol", [None, 1e-4])
def test_a_users_graph_can_hold_a_solve(device, form, tol):
    x, dictionary, lam = make_problem(form, device)
    solver = FistaSolver(dictionary)
    solver(x, lam, 200, tol, positive=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = solver(x, lam, 200, tol, positive=True)
    x.normal_()
    dictionary.normal_()
    graph.replay()
    assert torch.equal(result.codes, solver(x, lam, 200, tol, positive=True).codes)


@every_form
def test_repeated_calls_never_wait_for_the_device(device, form):
    x, dictionary, lam = make_problem(form, device)
    solver, lam = FistaSolver(dictionary), torch.full_like(dictionary[0], lam)
    for _ in range(2):
        solver(x, lam, positive=True)
    dictionary.data.mul_(3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        codes = [solver(x, lam, positive=True).codes for _ in range(2)]
        expected = fista(x, dictionary, lam, positive=True).codes
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(torch.equal(each, expected) for each in codes)


@pytest.mark.parametrize("shape", [*SHAPES, (3072, 768), (1100, 1100)])
def test_the_kernels_step_is_that_of_float64(device, shape):
    dictionary = torch.randn(shape, device=device)
    expected = FistaSolver(dictionary.double()).step
    assert FistaSolver(dictionary).step == pytest.approx(expected, rel=3e-6)


@pytest.mark.parametrize("precision", ["high", "highest"])
def test_threads_and_streams_share_no_scratch(device, precision):
    problems = [make_problem((768, 3072), device, rows=600) for _ in range(3)]
    settings = {"positive": True, "precision": precision, "step": 1e-4}
    expected = [fista(*problem, **settings).codes for problem in problems]
    torch.cuda.synchronize()

    def solve(problem):
        with torch.cuda.stream(torch.cuda.Stream()):
            return [fista(*problem, **settings).codes.cpu() for _ in range(5)]

    with ThreadPoolExecutor(3) as pool:
        for results, wanted in zip(pool.map(solve, problems), expected, strict=True):
            assert all(torch.equal(codes, wanted.cpu()) for codes in results)


@every_form
def test_rows_in_host_memory_come_back_there(device, form):
    x, dictionary, lam = make_problem(form, device, rows=1000)
    result = fista(x.cpu(), dictionary, lam, tol=1e-4, positive=True, chunk_rows=300)
    assert result.codes.is_cpu
    assert result.converged.all()
    assert lasso_gap(x, dictionary, lam, result.codes, positive=True).max() < 1.05e-4


@pytest.mark.parametrize("settings", [{}, {"precision": "highest"}, {"tol": 0.3}])
def test_scratch_memory_is_bounded_by_the_chunk(device, settings):
    x, dictionary = unit_rows((768, 3072), device, rows=20_000)
    solver = FistaSolver(dictionary, precision=settings.get("precision", "high"))
    solver(x[:1], 0.1, 1, positive=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    codes = solver(x, 0.1, 200, settings.get("tol"), positive=True, chunk_rows=4096).codes
    assert torch.cuda.max_memory_allocated() - before - codes.nbytes <= 4 * codes[:4096].nbytes


@pytest.mark.parametrize("shape", [(16, 256), (128, 4096)])
def test_more_than_two_to_the_31_codes(device, shape):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free memory")
    x, dictionary, lam = make_problem(shape, device, rows=2)
    many = x[0].expand(2**31 // shape[1] + 3, -1).clone()
    many[-1] = x[1]
    codes = fista(many, dictionary, lam, 2, positive=True).codes[[0, -1]]
    torch.cuda.empty_cache()
    assert relative_error(codes, fista(x, dictionary, lam, 2, positive=True).codes) < 1e-3
