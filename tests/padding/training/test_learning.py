from dataclasses import replace

import pytest

from flatout.padding.decide import SHIPPED_MODEL
from flatout.padding.gemm import Gemm
from flatout.padding.model import Leaf, Model
from flatout.padding.training.evaluate import evaluate
from flatout.padding.training.logs import is_held_out, load_samples
from flatout.padding.training.train import train
from support.padding_fixtures import CARD, made_up_samples

SAMPLES = list(made_up_samples(300))


@pytest.fixture(scope="module")
def model():
    return train(SAMPLES)


def test_a_planted_rule_is_recovered_in_one_split(model):
    tree = model.tree
    assert (tree.feature, tree.threshold) == ("flops", pytest.approx(1e9, rel=0.2))
    assert (tree.at_most.ranking[0], tree.above.ranking[0]) == ("none", "layout")
    assert f"if flops <= {tree.threshold:g}:\n  none" in model.rules()
    assert (model.cards, model.software) == ((CARD,), ("torch 2.11.0",))


def test_lost_time_counts_and_not_the_majority():
    """Three in four samples favour leaving alone by 1%, and the fourth padding by 5×."""
    gemm = next(s.gemm for s in SAMPLES if not is_held_out(s.gemm))
    times = [{"none": 5.0 if index % 4 == 0 else 0.99, "all": 1.0} for index in range(40)]
    model = train([replace(SAMPLES[0], gemm=gemm, seconds=each) for each in times])
    assert model.predict(gemm) == Leaf(("all", "none"), sure=True, samples=40)


def test_held_out_shapes_have_no_influence(model):
    nonsense = {"none": 9.0, "all": 1.0, "layout": 9.0, "staggered": 9.0}
    poisoned = [replace(s, seconds=nonsense) if is_held_out(s.gemm) else s for s in SAMPLES]
    assert poisoned != SAMPLES
    assert train(poisoned) == model
    for p in (sample.gemm for sample in SAMPLES):
        assert is_held_out(p) == is_held_out(Gemm(p.n, p.m, p.k, "tf32", True))


def test_it_is_unsure_outside_what_it_has_seen(model):
    inside = Gemm(1001, 2001, 3001, "float16")
    assert model.predict(inside).sure
    for outside in (replace(inside, m=10**6), replace(inside, batch=2)):
        assert not model.predict(outside).sure
    assert not train([s for s in SAMPLES if s.gemm.dtype != "float16"]).predict(inside).sure


def test_too_few_samples_are_refused():
    with pytest.raises(ValueError, match="at least 10"):
        train(SAMPLES[:5])


@pytest.mark.quick
def test_evaluation_by_hand():
    model = Model((CARD,), (), {"float16": {"m": (1, 10)}}, Leaf(("all", "none"), True, 1))
    samples = [
        replace(
            SAMPLES[0],
            gemm=Gemm(m, 9999, 9999, "float16"),
            seconds={"none": none, "all": 1.0},
        )
        for m, none in ((3, 4.0), (5, 0.5), (7, 1.05), (99, 0.125))
    ]
    result = evaluate(model, samples)
    assert (result.correct, result.wrong, result.unsure) == (2, 1, 1)
    assert {policy.name: policy.regrets for policy in result.policies} == {
        "model": [1, 2, 1, 1],
        "model, never timing": [1, 2, 1, 8],
        "never pad": [4, 1, 1.05, 1],
        "always pad": [1, 2, 1, 8],
        "Inductor's 1.1× rule": [1, 1, 1.05, 1],
        "perfect choice": [1, 1, 1, 1],
    }
    always = result.policies[3]
    assert (always.mean_regret, always.worst_regret) == pytest.approx((2, 8))
    assert always.speedup == pytest.approx((4 * 0.5 * 1.05 * 0.125) ** 0.25)


@pytest.mark.parametrize(("m", "free", "regret"), [(9, False, 1), (9, True, 2), (99, True, 1)])
def test_a_product_that_would_not_be_timed_is_charged_for_the_guess(m, free, regret):
    model = Model((CARD,), (), {"float16": {"m": (1, 10)}}, Leaf(("all", "none"), False, 1))
    gemm = Gemm(m, 9999, 9999, "float16", compiled=True, fused_trim=free)
    sample = replace(SAMPLES[0], gemm=gemm, seconds={"none": 1.0, "all": 2.0})
    assert evaluate(model, [sample]).policies[0].regrets == [regret]


def test_a_model_reads_back(model, tmp_path):
    model.save(tmp_path / "model.json")
    assert Model.load(tmp_path / "model.json") == model


def test_the_shipped_model_meets_its_targets_on_the_held_out_part_of_its_log():
    model = Model.load(SHIPPED_MODEL)
    samples = load_samples(sorted(SHIPPED_MODEL.parent.glob("*.csv")), mix_cards=True)
    assert all(model.covers(sample.card) for sample in samples)
    policy = evaluate(model, [s for s in samples if is_held_out(s.gemm)]).policies[0]
    assert policy.mean_regret < 1.02
    assert policy.tail_regret < 1.25
    assert policy.speedup > 1.3
