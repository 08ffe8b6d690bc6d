import math
import random

import pytest
from scipy.stats import binom

from flatout.bench.figures import (
    Estimate,
    all_rows,
    count_outliers,
    median_estimate,
    paired_speedup,
    quantile,
    summarize,
    verdict,
)
from support import sample_results

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("count", [6, 9, 20, 200])
def test_the_interval_is_the_narrowest_with_95_percent_coverage(count):
    rank = median_estimate(range(1, count + 1)).low - 1
    assert binom.cdf(rank, count, 0.5) <= 0.025 < binom.cdf(rank + 1, count, 0.5)


def test_too_few_samples_bound_nothing():
    assert median_estimate([1, 2, 3]) == (2, 0, math.inf)


def test_pairing_sees_through_drift_and_outliers():
    noise = random.Random(0)
    drift = [1 + index / 20 for index in range(30)]
    baseline = [level * noise.gauss(1, 0.005) for level in drift]
    slowed = [1.05 * level * noise.gauss(1, 0.005) for level in drift]
    slowed[3] *= 50
    assert verdict(paired_speedup(baseline, slowed)) == "slower"
    assert count_outliers(slowed) == 1


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (1.03, 1.2, "faster"),
        (0.8, 0.97, "slower"),
        (0.99, 1.015, "same"),
        (1.01, 1.2, "inconclusive"),
        (0, math.inf, "inconclusive"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, expected):
    assert verdict(Estimate(1, low, high)) == expected


def test_quantiles_interpolate():
    assert [quantile([4, 0, 2], share) for share in (0, 0.25, 1)] == [0, 1, 4]


def test_figures_take_the_best_peer_and_the_binding_ceiling():
    win, loss = sample_results.case("a/win", 2.5e-4), sample_results.case("b/loss", 4e-3)
    win.outcomes.append(sample_results.outcome("better peer", 5e-4))
    rows = all_rows(sample_results.results(win, loss))
    assert rows[0].best_peer == "better peer"
    assert rows[0].speedups["call"].value == pytest.approx(2)
    assert (rows[0].bound, rows[0].share) == ("memory", pytest.approx(1e-4 / 1.25e-4))
    overall = summarize(rows)[-1]
    assert overall.geometric_mean == pytest.approx(math.sqrt(2 * 0.25))
    assert overall.worst.case is loss
    assert overall.counts == {"faster": 1, "slower": 1}


def test_an_impossible_rate_is_flagged():
    case = sample_results.case("a", 1e-5)
    for outcome in case.outcomes:
        outcome.samples["cold"] = outcome.samples["call"]
    mine, peer = all_rows(sample_results.results(case))
    assert "faster than memory allows" in mine.warnings[0]
    assert not peer.warnings
