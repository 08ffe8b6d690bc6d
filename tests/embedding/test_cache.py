import io

import pytest
import torch

from flatout.embedding import TTEmbeddingBag
from flatout.embedding.cache import FrequentIds
from support.embedding_oracle import assert_close, small_bag


def show(bag, counts):
    ids = [id for id, count in counts.items() for _ in range(count)]
    bag(torch.tensor([ids], device=bag.cores[0].device))


def cached(bag):
    return bag.cache.contents()[0].tolist()


def test_memory_follows_the_cache_and_not_the_table():
    def cache_bytes(rows, size):
        state = TTEmbeddingBag(rows, 64, 2, cache_size=size).state_dict()
        return sum(value.nbytes for key, value in state.items() if key.startswith("cache"))

    assert cache_bytes(10**10, 0) == 0
    assert cache_bytes(10**10, 4096) == cache_bytes(10**4, 4096) < 4096 * 600


@pytest.mark.quick
def test_populating_takes_the_most_frequent_ids_and_changes_no_row(device, backend):
    bag = small_bag(device, cache_size=3, padding_idx=0)
    show(bag, {0: 9, 5: 4, 56: 3, 7: 2, 8: 1})
    show(bag.eval(), {8: 9})
    before = bag.full_weight()
    bag.populate_cache()
    assert cached(bag) == [5, 7, 56]
    assert_close([bag.full_weight(), bag(torch.arange(57, device=device)[:, None])], [before] * 2)


@pytest.mark.parametrize("rule", [None, "sgd", "adagrad"])
def test_a_cached_id_trains_only_its_own_row(device, backend, rule):
    bag = small_bag(device, cache_size=4, fused_optimizer=rule, lr=0.5, eps=0.1)
    show(bag, {5: 1, 9: 1})
    bag.populate_cache()
    before = bag.full_weight().detach()
    gradient = torch.randn(2, 16, device=device)
    bag(torch.tensor([[5, 5], [5, 9]], device=device)).backward(gradient)
    torch.optim.SGD(bag.parameters(), lr=0.5).step()
    total = torch.zeros_like(before)
    total[5], total[9] = 2 * gradient[0] + gradient[1], gradient[1]
    direction = total / (total.abs() + 0.1) if rule == "adagrad" else total
    assert_close([before - bag.full_weight()], [0.5 * direction])


def test_unused_ids_past_the_closing_offset_do_not_stop_cached_rows_training(device, backend):
    bag = small_bag(device, cache_size=1, fused_optimizer="sgd", lr=0.5, include_last_offset=True)
    show(bag, {5: 1})
    bag.populate_cache()
    before = bag.full_weight().detach()
    ids, offsets = torch.tensor([[5, -1], [0, 1]], device=device)
    bag(ids, offsets).sum().backward()
    assert_close([bag.full_weight()[5]], [before[5] - 0.5])


@pytest.mark.quick
def test_populating_again_keeps_trained_rows_and_gives_newcomers_their_own(device):
    bag = small_bag(device, cache_size=2, fused_optimizer="adagrad", lr=1.0)
    show(bag, {30: 5, 40: 2})
    original = bag.full_weight().detach()
    bag.populate_cache()
    bag(torch.tensor([[30, 40]], device=device)).sum().backward()
    show(bag, {1: 9})
    bag.populate_cache()
    assert cached(bag) == [1, 30]
    original[30] -= 1
    assert_close([bag.full_weight()], [original])
    assert bag.state_dict()["cache.adagrad.0"].sum(1).tolist() == [16, 0]

    bag.reset_cache()
    bag.populate_cache()
    assert cached(bag) == []


@pytest.mark.quick
def test_the_cache_and_its_counts_are_saved_with_the_model(device):
    bag, other = small_bag(device, cache_size=2), small_bag(device, cache_size=2)
    show(bag, {3: 2})
    bag.populate_cache()
    bag.cache.weight.detach().add_(1)
    show(bag, {4: 1})
    file = io.BytesIO()
    torch.save(bag.state_dict(), file)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(other.full_weight(), bag.full_weight())
    other.populate_cache()
    assert cached(other) == [3, 4]


def test_a_copy_made_before_populating_serves_the_rows_that_it_is_given(device):
    bag = small_bag(device, cache_size=2)
    averaged = torch.optim.swa_utils.AveragedModel(bag).eval()
    show(bag, {3: 2})
    bag.populate_cache()
    bag.cache.weight.detach().add_(1)
    averaged.update_parameters(bag)
    ids = torch.tensor([[3, 4]], device=device)
    assert_close([averaged(ids), averaged.module.full_weight()], [bag(ids), bag.full_weight()])


def test_the_sketch_finds_the_head_of_a_long_tail(device, backend):
    ranks = torch.multinomial(1 / torch.arange(1, 20_001.0) ** 1.1, 12_000, replacement=True)
    ids = (ranks * 7_919_000_001).to(device)
    sketch = FrequentIds(40, device)
    for batch in ids.chunk(4):
        sketch.count(batch, 2**62, None)
    distinct, counts = ids.unique(return_counts=True)
    assert (sketch.estimate(distinct) >= counts).all()
    found = counts[torch.isin(distinct, sketch.most_frequent(40))].sum()
    assert found >= 0.99 * counts.topk(40).values.sum()


def test_a_table_without_a_cache_says_so():
    with pytest.raises(ValueError, match="cache_size is 0"):
        small_bag("cpu").populate_cache()
