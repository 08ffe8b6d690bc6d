"""Automatic shapes, the initialiser, and compression of a dense table."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flatout.embedding import TTEmbedding, TTEmbeddingBag
from flatout.embedding.shapes import resolve_shape
from support.accuracy import relative_error


@given(st.integers(1, 2**60), st.integers(1, 5000), st.integers(2, 4))
def test_automatic_shapes_fit_every_size_tightly(rows, width, cores):
    p, q, _ = resolve_shape(rows, width, [4] * (cores - 1), None, None)
    assert math.prod(q) == width
    assert math.prod(p) >= rows
    assert max(p) - min(p) <= 2


@pytest.mark.quick
@pytest.mark.parametrize(
    ("width", "q_shapes"), [(64, (4, 4, 4)), (96, (4, 4, 6)), (128, (4, 4, 8)), (768, (8, 8, 12))]
)
def test_usual_widths_split_evenly(width, q_shapes):
    assert TTEmbedding(1000, width, 2).q_shapes == q_shapes


@pytest.mark.quick
@pytest.mark.parametrize("rank", [2, 128, [16], [4, 32, 8]])
def test_new_rows_have_the_stated_deviation_and_follow_the_seed(rank):
    def rows():
        torch.manual_seed(1)
        return TTEmbedding(10**7, 16, rank, init_std=0.02)(torch.randint(10**7, (1000,)))

    assert rows().std().item() == pytest.approx(0.02, rel=0.1)
    assert torch.equal(rows(), rows())


@pytest.mark.quick
@pytest.mark.parametrize("cores", [2, 3, 4])
@pytest.mark.parametrize("rows", [4096, 4090])
def test_a_table_of_low_rank_is_recovered(device, rows, cores):
    weight = TTEmbedding(rows, 16, [4] * (cores - 1), device=device).full_weight().detach()
    bag = TTEmbeddingBag.from_pretrained(weight, [4] * (cores - 1), mode="mean")
    assert relative_error(bag.full_weight(), weight) < 1e-5
    assert bag.compression_error < 1e-5
    assert (bag.mode, bag.cores[0].device, bag.cores[0].requires_grad) == ("mean", device, False)


def test_an_error_bound_picks_the_ranks_and_the_error_is_reported():
    weight = TTEmbedding(1000, 16, 4).full_weight().detach() + 0.01 * torch.randn(1000, 16)
    loose = TTEmbedding.from_pretrained(weight, max_error=0.02, freeze=False)
    tight = TTEmbedding.from_pretrained(weight, max_error=0.005)
    assert loose.ranks == (4, 4) < tight.ranks
    for table, bound in ((loose, 0.02), (tight, 0.005)):
        error = relative_error(table.full_weight(), weight)
        assert table.compression_error == pytest.approx(error, rel=1e-3)
        assert error <= bound
    assert loose.cores[0].requires_grad


def test_the_error_counts_a_padding_row():
    weight = TTEmbedding(64, 16, 2).full_weight().detach()
    lost = (weight[4].norm() / weight.norm()).item()
    with pytest.raises(
        ValueError, match=f"makes row 4 zeros, which alone is an error of {lost:.3g}"
    ):
        TTEmbedding.from_pretrained(weight, max_error=1e-3, padding_idx=4)
    weight += 0.1 * torch.randn(64, 16)
    table = TTEmbedding.from_pretrained(weight, max_error=1.2 * lost, padding_idx=-60)
    error = relative_error(table.full_weight(), weight)
    assert table.compression_error == pytest.approx(error, rel=1e-3)
    assert error <= 1.2 * lost


def test_a_device_without_float64_compresses_and_trains(without_float64):
    weight = TTEmbedding(990, 16, 4).full_weight().detach()
    options = {"fused_optimizer": "adagrad", "cache_size": 2, "padding_idx": 0, "mode": "mean"}
    bag = TTEmbeddingBag.from_pretrained(weight, max_error=0.1, **options).bfloat16()
    bag(torch.tensor([[1, 2]])).sum().backward()
    bag.populate_cache()
    assert TTEmbedding.from_pretrained(weight, 4).compression_error < 1e-4


def test_large_half_precision_and_zero_tables():
    weight = 3000 * TTEmbedding(1000, 16, 4).full_weight().detach()
    assert TTEmbedding.from_pretrained(weight.half(), 4).compression_error < 2e-3
    zeros = TTEmbedding.from_pretrained(torch.zeros(10, 4), max_error=0.1)
    assert (zeros.compression_error, zeros.full_weight().any()) == (0, False)


def test_tables_that_cannot_be_compressed_as_asked():
    with pytest.raises(ValueError, match="reach only"):
        TTEmbedding.from_pretrained(torch.randn(1000, 16), rank=2, max_error=0.1)
    with pytest.raises(ValueError, match="finite"):
        TTEmbedding.from_pretrained(torch.full((8, 4), math.nan))
