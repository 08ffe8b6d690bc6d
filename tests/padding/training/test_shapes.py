import itertools
import math

import pytest

from flatout.padding.training import shapes

pytestmark = pytest.mark.quick

UNLIMITED = shapes.Limits(math.inf, math.inf)


def first(count, stream):
    return list(itertools.islice(stream, count))


def test_the_generator_has_the_published_distribution():
    gemms = first(4000, shapes.generated(0, UNLIMITED))

    def share(condition, among=gemms):
        return pytest.approx(sum(map(condition, among)) / len(among), abs=0.03)

    assert share(lambda p: p.dtype == "float16") == 1 / 3
    assert share(lambda p: p.dtype == "tf32", [p for p in gemms if p.itemsize == 4]) == 0.2
    assert share(lambda p: p.transposed_a and p.transposed_b) == 0.05
    assert share(lambda p: p.transposed_a and not p.transposed_b) == 0.95 / 3
    assert share(lambda p: p.prepadded_a, [p for p in gemms if not p.transposed_a]) == 0.2
    assert share(lambda p: any(d.bit_count() == 1 for d in (p.m, p.k, p.n))) == 0.48
    assert 60_000 < max(p.k for p in gemms) <= 65_536


@pytest.mark.parametrize("draw", [shapes.generated, shapes.model_like])
def test_streams_are_seeded_distinct_unaligned_and_within_limits(draw):
    limits = shapes.Limits(1e9, 1e7)
    gemms = first(100, draw(1, limits, ["tf32", "float16"]))
    assert gemms == first(100, draw(1, limits, ["tf32", "float16"]))
    assert gemms != first(100, draw(2, limits, ["tf32", "float16"]))
    assert len(set(gemms)) == 100
    assert {p.dtype for p in gemms} == {"tf32", "float16"}
    assert all(p.flops <= 1e9 and p.bytes < 1e7 and not p.is_aligned for p in gemms)


def test_a_stream_ends_when_nothing_fits():
    assert not list(shapes.model_like(0, shapes.Limits(10, 10)))
