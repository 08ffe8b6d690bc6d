"""Files that earlier releases wrote must open for ever, and mean the same."""

from pathlib import Path

import pytest

from flatout.padding.estimate import features_of
from flatout.padding.gemm import Gemm
from flatout.padding.model import Card, Model
from flatout.padding.training.logs import read_log, read_shapes

pytestmark = pytest.mark.quick

FIXTURES = Path(__file__).parents[1] / "fixtures" / "padding"
H200 = Card("NVIDIA H200", "sm90x132")
GPT2_HEAD = Gemm(8192, 768, 50257, "bfloat16", transposed_b=True)
NARROW = Gemm(58777, 63862, 2, "float32", compiled=True, prepadded_a=True, fused_trim=True)


def test_log_version_1():
    first, second = read_log(FIXTURES / "log-1.csv")
    assert (first.gemm, second.gemm) == (Gemm(2048, 1365, 512, "float16"), NARROW)
    assert (second.card, second.software) == (H200, "torch 2.11.0+cu130 triton 3.6.0")
    seconds = {"none": 16.38e-3, "all": 6.8812e-3, "layout": 7.1557e-3, "staggered": 7.1557e-3}
    assert second.seconds == pytest.approx(seconds)


def test_autoheuristic_log():
    (sample,) = read_log(FIXTURES / "autoheuristic.txt")
    assert (sample.gemm, sample.card.chip) == (NARROW, "sm90")
    assert sample.seconds == pytest.approx({"none": 16.38e-3, "all": 6.8812e-3})


def test_shape_list():
    assert read_shapes(FIXTURES / "shapes.csv") == [GPT2_HEAD]


def test_model_version_1():
    model = Model.load(FIXTURES / "model-1.json")
    assert model.cards == (H200,)
    answers = map(model.predict, (GPT2_HEAD, Gemm(63, 65, 67, "float16")))
    assert [(each.ranking[0], each.sure) for each in answers] == [
        ("staggered", True),
        ("none", True),
    ]


def test_the_estimates_that_stored_trees_split_on_do_not_change():
    features = features_of(Gemm(4096, 768, 30522, "float16", transposed_b=True))
    expected = {
        "estimated_microseconds": 929.28926,
        "padding_gain": 3.080202,
        "layout_gain": 2.122243,
        "staggered_gain_over_layout": 1.451390,
        "layout_copied_share": 0.979443,
        "result_alignment": 4,
    }
    assert {name: features[name] for name in expected} == pytest.approx(expected)
