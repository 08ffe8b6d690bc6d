import subprocess
import sys
from unittest import mock

import pytest
import torch

import flatout
from flatout import padding
from flatout.padding import decide, estimate
from flatout.padding.gemm import CHOICES, Gemm, recipe_for
from flatout.padding.measure import precision_of, random_operands
from flatout.padding.model import Model
from support.accuracy import relative_error
from support.padding_fixtures import always, padded_products, timings

LARGE = Gemm(1027, 1029, 1031, "float16")


@pytest.mark.parametrize(("choice", "count"), [("none", 0), ("all", 2), ("layout", 2)])
@pytest.mark.quick
def test_a_sure_model_is_obeyed_without_timing(device, tmp_path, choice, count):
    a, b = random_operands(Gemm(5, 7, 9, "float32"), device)
    with always(choice, device, tmp_path), padded_products() as padded, timings() as timed:
        padding.mm(a, b)
        padding.mm(a, b)
    assert (padded.call_count, timed.call_count) == (count, 0)


def test_the_triton_backend_always_pads(device, tmp_path):
    a, b = random_operands(Gemm(5, 8, 8, "float32"), device)
    with always("none", device, tmp_path), padded_products() as padded:
        padding.mm(a, b)
        assert not padded.called
        with flatout.backend("triton"):
            padding.mm(a, b)
            assert padded.called
            with pytest.raises(TypeError, match="float64"):
                padding.mm(a.double(), b.double())


@pytest.mark.quick
def test_a_cpu_is_neither_padded_nor_timed_by_default():
    with padded_products() as padded, timings() as timed:
        padding.mm(*random_operands(Gemm(315, 317, 319, "float32"), torch.device("cpu")))
    assert not padded.called
    assert not timed.called


def test_plans_are_bounded():
    a = torch.ones(1, 3, dtype=torch.float64)
    for rows in range(8200):
        decide.plan_for(a.expand(rows, 3), a.T, True, None)
    assert decide._kept_plan.cache_info().currsize == 8192


def test_deciding_loads_no_heavy_package():
    program = (
        "import sys, torch; from flatout import padding;"
        "padding.mm(torch.ones(301, 301), torch.ones(301, 301));"
        "assert not {'triton', 'sklearn', 'matplotlib', 'charset_normalizer', 'torch._inductor'}"
        " & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def small_products_are_timed():
    with mock.patch.object(estimate, "_LEAST_WORTH_TIMING", 0):
        yield


@pytest.mark.parametrize("knows_card", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_when_unsure_it_times_once(device, tmp_path, small_products_are_timed, knows_card):
    a, b = random_operands(Gemm(215, 217, 219, "float32"), device)
    known = device if knows_card else torch.device("meta")
    with always("none", known, tmp_path, sure=not knows_card), timings() as timed:
        first, second = padding.mm(a, b), padding.mm(a, b)
    assert timed.call_count == 1
    assert torch.equal(first, second)


def test_a_timed_decision_outlasts_thousands_of_others(device, tmp_path, small_products_are_timed):
    a, b = random_operands(Gemm(5, 7, 9, "float32"), device)
    with always("none", device, tmp_path, sure=False), timings() as timed:
        decide.plan_for(a, b, True, None)
        for rows in range(4096):
            decide.plan_for(a[:1].expand(rows, -1), b, True, "none")
        decide.plan_for(a, b, True, None)
    assert timed.call_count == 1


def test_a_short_product_is_not_worth_timing(device, tmp_path):
    with always("none", device, tmp_path, sure=False), timings() as timed:
        padding.mm(*random_operands(Gemm(65, 67, 69, "float32"), device))
    assert not timed.called


@pytest.mark.parametrize(
    ("gemm", "choice"),
    [
        (Gemm(8192, 768, 50257, "bfloat16"), "staggered"),
        (Gemm(8192, 50257, 768, "bfloat16"), "layout"),
        (Gemm(4095, 4096, 4096, "bfloat16"), "none"),
        (Gemm(63, 65, 67, "bfloat16"), "none"),
    ],
    ids=str,
)
@pytest.mark.quick
def test_the_estimate_and_the_shipped_model_know_the_clear_cases(gemm, choice):
    best = Model.load(decide.SHIPPED_MODEL).predict(gemm).ranking[0]
    guess = min(CHOICES, key=lambda each: estimate.estimate(gemm, each))
    assert recipe_for(gemm, best) == recipe_for(gemm, choice)
    assert (recipe_for(gemm, guess) is None) == (choice == "none")


def test_deterministic_mode_never_times(device, tmp_path, small_products_are_timed):
    a, b = random_operands(Gemm(215, 217, 219, "float32"), device)
    torch.use_deterministic_algorithms(True)
    try:
        with (
            always("all", device, tmp_path, sure=False),
            timings() as timed,
            padded_products() as padded,
        ):
            padding.mm(a, b)
    finally:
        torch.use_deterministic_algorithms(False)
    assert (padded.call_count, timed.call_count) == (1, 0)


@pytest.mark.gpu
@pytest.mark.parametrize("choice", ["layout", "staggered"])
def test_a_capture_never_times_and_its_guess_is_not_kept(device, tmp_path, choice):
    a, b = random_operands(LARGE, device)
    padding.mm(a, b, choice=choice)
    with always(choice, device, tmp_path, sure=False), timings() as timed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = padding.mm(a, b)
        assert not timed.called
        a.normal_()
        graph.replay()
        assert relative_error(result, a.double() @ b.double()) < 2e-3
        padding.mm(a, b)
        assert timed.call_count == 1


@pytest.mark.gpu
def test_tf32_gets_a_decision_of_its_own(device, tmp_path):
    a, b = random_operands(Gemm(2051, 2053, 2055, "float32"), device)
    with always("none", device, tmp_path, sure=False), timings() as timed:
        try:
            for precision in ("high", "highest"):
                torch.set_float32_matmul_precision(precision)
                padding.mm(a, b)
        finally:
            torch.set_float32_matmul_precision("highest")
    assert [call.args[0].dtype for call in timed.call_args_list] == ["tf32", "float32"]


@pytest.mark.quick
def test_the_shortcut_is_dropped_with_the_model(device, tmp_path):
    a, b = random_operands(Gemm(261, 263, 265, "float32"), device)
    with always("none", device, tmp_path):
        assert decide.look_up("mm", a, b) is not None
        padding.mm(a, b)
        assert decide.look_up("mm", a, b) is None
        assert decide.look_up("mm", a.half(), b.half()) is not None
    assert decide.look_up("mm", a, b) is not None


def test_the_shortcut_tells_apart_what_changes_a_decision(device, tmp_path):
    a, b = random_operands(Gemm(7, 7, 7, "float32"), device)
    with always("none", device, tmp_path):
        padding.mm(a, b)
        assert decide.look_up("mm", a.clone(), b.clone()) is None
        for call in (("addmm", a, b), ("mm", a.T, b), ("mm", a, b.T), ("mm", a[1:], b)):
            assert decide.look_up(*call) is not None
        for setting in (
            torch.autocast(device.type, torch.bfloat16),
            flatout.backend("triton"),
            precision_of(Gemm(7, 7, 7, "tf32")),
        ):
            with setting:
                assert decide.look_up("mm", a, b) is not None
        torch.use_deterministic_algorithms(True)
        try:
            assert decide.look_up("mm", a, b) is not None
        finally:
            torch.use_deterministic_algorithms(False)


@pytest.mark.quick
def test_the_shortcut_knows_a_layer_by_its_input_before_reshaping_and_autocast(device, tmp_path):
    x = torch.randn(2, 3, 7, device=device)
    weights = [torch.randn(outputs, 7, device=device) for outputs in range(9, 16)]
    with always("none", device, tmp_path), torch.autocast(device.type, torch.bfloat16):
        for weight in weights:
            padding.linear(x, weight)
        assert all(decide.look_up("linear", x, weight) is None for weight in weights)


@pytest.mark.filterwarnings("ignore:.*(beta state|prototype stage)")
def test_the_shortcut_passes_over_tensors_without_strides(device, tmp_path):
    a = torch.randn(7, 7, device=device)
    with always("none", device, tmp_path):
        padding.mm(a, a)
        for other in (a.to_sparse(), a.to_sparse_csr(), torch.nested.nested_tensor([a])):
            assert decide.look_up("mm", a, other) is not None
            assert decide.look_up("mm", other, a) is not None


@pytest.mark.quick
def test_tiny_products_skip_the_look_up_unless_kernels_are_forced(device):
    a, b = random_operands(Gemm(5, 7, 9, "float32"), device)
    assert decide.look_up("mm", a, b) is None
    with flatout.backend("triton"):
        assert decide.look_up("mm", a, b) is not None
