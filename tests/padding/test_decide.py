import subprocess
import sys
from unittest import mock

import pytest
import torch

import flatout
from flatout import padding
from flatout.padding import decide, estimate, shortcut
from flatout.padding.card import Card, card_of
from flatout.padding.measure import random_operands
from flatout.padding.model import Model
from flatout.padding.problem import CHOICES, Problem, recipe_for
from flatout.runtime.device import DeviceFacts
from support.accuracy import relative_error
from support.padding_fixtures import always, padded_products, timings

LARGE = Problem(1027, 1029, 1031, "float16")


@pytest.mark.parametrize(("choice", "count"), [("none", 0), ("all", 2), ("layout", 2)])
def test_a_sure_model_is_obeyed_without_timing(device, tmp_path, choice, count):
    a, b = random_operands(Problem(5, 7, 9, "float32"), device)
    with always(choice, device, tmp_path), padded_products() as padded, timings() as timed:
        padding.mm(a, b)
        padding.mm(a, b)
    assert (padded.call_count, timed.call_count) == (count, 0)


def test_timings_from_hopper_do_not_stand_for_an_amd_card_of_the_same_capability():
    facts = DeviceFacts("MI250", (9, 0), 104, 65_536, 8 << 20, 64 << 30, is_nvidia=False)
    with mock.patch("flatout.padding.card.device_facts", return_value=facts):
        assert not Card("H100", "sm90").stands_for(card_of(torch.device("cuda", 0)))


def test_the_triton_backend_always_pads(device, tmp_path):
    a, b = random_operands(Problem(5, 8, 8, "float32"), device)
    with always("none", device, tmp_path), padded_products() as padded:
        padding.mm(a, b)
        assert not padded.called
        with flatout.backend("triton"):
            padding.mm(a, b)
            assert padded.called
            with pytest.raises(TypeError, match="float64"):
                padding.mm(a.double(), b.double())


def test_a_cpu_is_neither_padded_nor_timed_by_default():
    with padded_products() as padded, timings() as timed:
        padding.mm(*random_operands(Problem(315, 317, 319, "float32"), torch.device("cpu")))
    assert not padded.called
    assert not timed.called


def test_plans_are_bounded():
    with mock.patch.object(decide, "_MOST_PLANS", 4):
        padding.use_model(None)
        for rows in range(1, 20):
            padding.mm(torch.ones(rows, 3), torch.ones(3, 3), choice="all")
    assert len(decide._plans) == 4


def test_a_card_stands_for_those_with_its_chip():
    h100, h200, h20 = Card("H100", "sm90x132"), Card("H200", "sm90x132"), Card("H20", "sm90x78")
    assert h100.stands_for(h200)
    assert not h100.stands_for(h20)
    assert Card("any", "sm90").stands_for(h20)
    assert not Card("any", "sm80").stands_for(h100)


def test_deciding_loads_no_heavy_package():
    program = (
        "import sys, torch; from flatout import padding;"
        "padding.mm(torch.ones(301, 301), torch.ones(301, 301));"
        "assert not {'triton', 'sklearn', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.fixture
def small_products_are_timed():
    with mock.patch.object(estimate, "_LEAST_WORTH_TIMING", 0):
        yield


@pytest.mark.parametrize("knows_card", [pytest.param(False, marks=pytest.mark.gpu), True])
def test_when_unsure_it_times_once(device, tmp_path, small_products_are_timed, knows_card):
    a, b = random_operands(Problem(215, 217, 219, "float32"), device)
    known = device if knows_card else torch.device("meta")
    with always("none", known, tmp_path, sure=not knows_card), timings() as timed:
        first, second = padding.mm(a, b), padding.mm(a, b)
    assert timed.call_count == 1
    assert torch.equal(first, second)


def test_a_short_product_is_not_worth_timing(device, tmp_path):
    with always("none", device, tmp_path, sure=False), timings() as timed:
        padding.mm(*random_operands(Problem(65, 67, 69, "float32"), device))
    assert not timed.called


@pytest.mark.parametrize(
    ("problem", "choice"),
    [
        (Problem(8192, 768, 50257, "bfloat16"), "staggered"),
        (Problem(8192, 50257, 768, "bfloat16"), "layout"),
        (Problem(4095, 4096, 4096, "bfloat16"), "none"),
        (Problem(63, 65, 67, "bfloat16"), "none"),
    ],
    ids=str,
)
def test_the_estimate_and_the_shipped_model_know_the_clear_cases(problem, choice):
    best = Model.load(decide.SHIPPED_MODEL).predict(problem).ranking[0]
    guess = min(CHOICES, key=lambda each: estimate.estimate(problem, each))
    assert recipe_for(problem, best) == recipe_for(problem, choice)
    assert (recipe_for(problem, guess) is None) == (choice == "none")


def test_deterministic_mode_never_times(device, tmp_path, small_products_are_timed):
    a, b = random_operands(Problem(215, 217, 219, "float32"), device)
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
    a, b = random_operands(Problem(2051, 2053, 2055, "float32"), device)
    with always("none", device, tmp_path, sure=False), timings() as timed:
        try:
            for precision in ("high", "highest"):
                torch.set_float32_matmul_precision(precision)
                padding.mm(a, b)
        finally:
            torch.set_float32_matmul_precision("highest")
    assert [call.args[0].dtype for call in timed.call_args_list] == ["tf32", "float32"]


def test_the_shortcut_is_dropped_with_the_model(device, tmp_path):
    a, b = random_operands(Problem(261, 263, 265, "float32"), device)
    with always("none", device, tmp_path):
        assert shortcut.signature("mm", a, b) is not None
        padding.mm(a, b)
        assert shortcut.signature("mm", a, b) is None
        assert shortcut.signature("mm", a.half(), b.half()) is not None
    assert shortcut.signature("mm", a, b) is not None


def test_tiny_products_skip_the_look_up_unless_kernels_are_forced(device):
    a, b = random_operands(Problem(5, 7, 9, "float32"), device)
    assert shortcut.signature("mm", a, b) is None
    with flatout.backend("triton"):
        assert shortcut.signature("mm", a, b) is not None
