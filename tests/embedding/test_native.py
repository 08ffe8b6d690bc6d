"""The loops in C that serve look-ups on the CPU. Other tests run on them too, less optimised."""

from unittest import mock

import pytest
import torch

from flatout.embedding import TTEmbeddingBag, native, reference
from support.c_compiler import AS_SHIPPED, building_with, threads
from support.embedding_oracle import assert_matches_oracle, ragged, small_bag


@pytest.fixture
def shipped_loops(monkeypatch):
    """Optimised in full, on three threads, and with no reference to fall back on."""
    monkeypatch.setattr(native, "_library", native._library.__wrapped__)
    monkeypatch.setattr(reference, "_runs", None)
    with building_with(AS_SHIPPED), threads(3):
        yield


@pytest.mark.parametrize(
    ("width", "rank", "p_shapes", "q_shapes", "dtype"),
    [
        (64, 32, (5, 3, 4), (4, 4, 4), torch.float32),
        (105, (5, 19), (7, 2, 5), (3, 5, 7), torch.float32),
        (36, (3, 20, 6), (3, 2, 2, 5), (2, 3, 2, 3), torch.float64),
    ],
)
def test_threads_share_long_bags(width, rank, p_shapes, q_shapes, dtype, shipped_loops):
    bag = TTEmbeddingBag(60, width, rank, p_shapes, q_shapes, mode="mean", dtype=dtype)
    with mock.patch.object(native, "_run", wraps=native._run) as run:
        assert_matches_oracle(bag, *ragged(60, [700, 0, 3, 250, 1], "cpu"))
    assert [call.args[-1] for call in run.call_args_list] == [3, 3]


def test_weights_may_be_refilled_before_backward():
    bag, ids = small_bag("cpu"), torch.randint(57, (3, 4))
    gradients = []
    for refills in (False, True):
        weights = torch.ones(3, 4)
        output = bag(ids, None, weights)
        weights.fill_(1 + refills)
        gradients.append(torch.autograd.grad(output.sum(), list(bag.cores)))
    torch.testing.assert_close(*gradients)


def test_a_core_that_has_lost_rows_is_not_read_past_its_end():
    bag = small_bag("cpu")
    bag.cores[1].data = bag.cores[1].data[:1].clone()
    with pytest.raises((IndexError, ValueError)):
        bag(torch.arange(57).view(3, -1))
