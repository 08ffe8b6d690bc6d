"""Large batches, in which the look-ups that share a prefix share its product."""

import pytest
import torch

from flatout.embedding import TTEmbeddingBag, TTEmbeddingBagCollection
from flatout.runtime.cache import forget_plans
from support.embedding_oracle import assert_close, assert_matches_oracle, ragged, raise_any_fault
from support.launches import counted_launches

tiles = pytest.importorskip("flatout.embedding.kernels.tiles")


@pytest.fixture
def by_prefix(monkeypatch, kernels):
    """Small batches count as large, and are cut into many chunks."""
    monkeypatch.setattr(tiles, "FEWEST_FOR_PREFIXES", 0)
    monkeypatch.setattr(tiles, "LOOKUPS_PER_PREFIX", 0)
    monkeypatch.setattr(tiles, "PREFIX_CHUNK", 6)
    monkeypatch.setattr(tiles, "HEADS_CHUNK", 2)
    forget_plans()
    yield
    forget_plans()


@pytest.mark.parametrize(
    ("q_shapes", "rank", "options"),
    [
        ((4, 4, 4), 32, {"padding_idx": 1}),
        ((3, 2, 5), (40, 17), {"mode": "mean"}),
        ((2, 2, 1), 16, {"mode": "max"}),
        ((4, 4, 8), 16, {"dtype": torch.bfloat16}),
    ],
)
def test_shapes_and_modes(device, by_prefix, q_shapes, rank, options):
    width = torch.Size(q_shapes).numel()
    bag = TTEmbeddingBag(30, width, rank, (3, 2, 5), q_shapes, device=device, **options)
    ids, offsets = ragged(30, [3, 0, 12, 1, 9], device)
    ids[:9] %= 5
    assert_matches_oracle(bag, ids, offsets, tolerance=1e-2 if "dtype" in options else 1e-5)
    with counted_launches() as launched:
        bag(ids, offsets)
    assert "tail_forward_kernel" in [launch._kernel.__name__ for launch in launched]


def test_a_kept_graph_gives_the_same_gradients_again(device, by_prefix):
    tables = TTEmbeddingBagCollection([8, 4], 8, 16, device=device)
    ids, weights = torch.randint(4, (2, 2, 3), device=device), torch.randn(2, 2, 3, device=device)
    parts = [(tables.full_weight(t)[ids[t]] * weights[t, ..., None]).sum(1) for t in range(2)]
    cores, loss = list(tables.parameters()), tables(ids, None, weights).square().sum()
    wanted = torch.autograd.grad(torch.cat(parts).square().sum(), cores)
    for keeps in (True, False):
        assert_close(torch.autograd.grad(loss, cores, retain_graph=keeps), wanted)


def test_a_bad_id_takes_no_step_and_leaves_no_counts(device, by_prefix):
    bag = TTEmbeddingBag(8, 8, 16, fused_optimizer="sgd", device=device)
    before = bag.full_weight().detach()
    output = bag(torch.tensor([[1, 8, 5]], device=device))
    assert output.isnan().all()
    output.sum().backward()
    with pytest.raises(IndexError, match="id 8"):
        raise_any_fault(device)
    assert_close([bag(torch.tensor([[1, 7, 5]], device=device))[0]], [before[[1, 7, 5]].sum(0)])


@pytest.mark.gpu
@pytest.mark.parametrize("distinct", [1, 3000, 1_000_000])
def test_a_large_batch_matches_the_full_weight(device, distinct):
    bag = TTEmbeddingBag(1_000_000, 64, device=device)
    ids = torch.randint(distinct, (4096, 20), device=device) * 7919 % 1_000_000
    twin = TTEmbeddingBag(1_000_000, 64, device=device, dtype=torch.float64)
    twin.load_state_dict(bag.state_dict())
    output, wanted = bag(ids), twin.full_weight()[ids].sum(1)
    gradient = torch.rand_like(output)
    found = torch.autograd.grad(output, list(bag.cores), gradient)
    true = torch.autograd.grad(wanted, list(twin.cores), gradient.double())
    assert_close([output, *found], [wanted, *true])
