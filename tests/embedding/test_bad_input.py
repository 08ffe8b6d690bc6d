import copy

import pytest
import torch

from flatout.embedding import TTEmbedding, TTEmbeddingBag, TTEmbeddingBagCollection
from support.embedding_oracle import raise_any_fault, small_bag

BAD_BATCHES = [
    ([1, 57, 2], [0, 1], r"TTEmbeddingBag\(57, 16\), input holds the id 57; .* below 57"),
    ([1, -1, 2], [0, 1], "id -1"),
    ([1, 2**62, 2], [0, 1], f"id {2**62}"),
    ([1, 2, 3], [1, 2], "offsets holds 1"),
    ([1, 2, 3], [0, -5], "offsets holds -5"),
    ([1, 2, 3], [0, 2, 1], "offsets holds 1"),
    ([1, 2, 3], [0, 2**40], f"offsets holds {2**40} .* number of ids, 3,"),
    ([], [0, 1], "offsets holds 1"),
]


def tensors(device, *lists):
    return [torch.tensor(values, dtype=torch.int64, device=device) for values in lists]


@pytest.mark.quick
@pytest.mark.parametrize(("ids", "offsets", "message"), BAD_BATCHES)
def test_validation_raises_at_once_and_only_once(device, backend, ids, offsets, message):
    bag = small_bag(device, validate=True, cache_size=2)
    with pytest.raises(IndexError, match=message):
        bag(*tensors(device, ids, offsets))
    assert not bag.cache.frequent.cells.any()
    raise_any_fault(device)


ROUTES = {
    "pooled": {},
    "mean": {"mode": "mean"},
    "max and cached": {"mode": "max", "cache_size": 2},
    "shrunk": {"max_norm": 1.0},
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("ids", "offsets", "message"), [BAD_BATCHES[0], BAD_BATCHES[5]])
def test_kernels_give_nan_take_no_step_and_raise_later(
    device, kernels, ids, offsets, message, route
):
    bag = small_bag(device, fused_optimizer="adagrad", **ROUTES[route]).eval()
    if bag.cache is not None:
        bag.cache.place(*tensors(device, [1], [0]))
    before = copy.deepcopy(bag.state_dict())
    output = bag(*tensors(device, ids, offsets))
    assert output.isnan().all()
    with pytest.raises(IndexError, match=message):
        bag(*tensors(device, [1], [0]))
    output.square().sum().backward()
    torch.testing.assert_close(bag.state_dict(), before, rtol=0, atol=0)


def test_unpooled_rows_and_all_gradients_are_nan(device, kernels):
    bag, table = small_bag(device), TTEmbedding(57, 4, [2, 2, 2], device=device)
    ids, weights = torch.tensor([[1, 57]], device=device), torch.ones(1, 2, device=device)
    assert table(ids).isnan().all()
    with pytest.raises(IndexError, match=r"TTEmbedding\(57, 4\)"):
        table.full_weight()
    bag(ids, None, weights.requires_grad_()).sum().backward()
    assert all(tensor.grad.isnan().all() for tensor in (weights, *bag.cores))
    with pytest.raises(IndexError):
        raise_any_fault(device)


def test_a_compiled_table_gives_nan_and_takes_no_step(device, kernels):
    torch.compiler.reset()
    bag = small_bag(device, fused_optimizer="sgd", mode="max")
    before = copy.deepcopy(bag.state_dict())
    compiled = torch.compile(bag, fullgraph=True, backend="aot_eager")
    output = compiled(torch.tensor([[1, 57]], device=device))
    assert output.isnan().all()
    with pytest.raises(IndexError, match="id 57"):
        compiled(torch.tensor([[1, 2]], device=device))
    output.sum().backward()
    torch.testing.assert_close(bag.state_dict(), before, rtol=0, atol=0)


def test_one_tables_nan_spoils_no_other_and_leaves_nothing_behind(device, kernels):
    tables = torch.nn.ModuleList(small_bag(device, fused_optimizer="sgd") for _ in range(3))
    before = copy.deepcopy(tables.state_dict())
    sound, bad = tensors(device, [[1]], [[57]])
    (tables[0].full_weight()[:1] * tables[1](sound) * tables[2](bad)).sum().backward()
    with pytest.raises(IndexError, match="id 57"):
        raise_any_fault(device)
    (0 * tables[1](sound)).sum().backward()
    torch.testing.assert_close(tables.state_dict(), before, rtol=0, atol=0)


@pytest.mark.quick
def test_a_weight_cannot_be_tied():
    for table in (small_bag("cpu"), TTEmbeddingBagCollection([5], 4, 2)):
        with pytest.raises(TypeError, match=r"F.linear\(hidden, table.full_weight\(\)\)"):
            table.weight = torch.nn.Linear(16, 57).weight


def test_an_id_is_checked_against_its_own_table(device, backend):
    tables = TTEmbeddingBagCollection([100, 10], 16, 8, validate=True, device=device)
    with pytest.raises(IndexError, match=r"table 1 of .*\[100, 10\].* id 10; .* below 10$"):
        tables(torch.tensor([[[50]], [[10]]], device=device))
    with pytest.raises(ValueError, match="7 bags"):
        tables(*tensors(device, [1], [0] * 7))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_embeddings": 0}, ValueError, "num_embeddings is 0"),
        ({"embedding_dim": 1.5}, TypeError, "embedding_dim is 1.5"),
        ({"rank": 129}, ValueError, "rank is 129"),
        ({"rank": [4, 4, 4, 4]}, ValueError, "2, 3 or 4 cores"),
        ({"rank": [4], "p_shapes": (4, 4, 4)}, ValueError, "must agree"),
        ({"p_shapes": (3, 3, 3)}, ValueError, "product 27"),
        ({"q_shapes": (2, 2, 2)}, ValueError, "product 8"),
        ({"q_shapes": 16}, TypeError, "q_shapes is 16"),
        ({"mode": "median"}, ValueError, "mode is 'median'"),
        ({"padding_idx": 57}, ValueError, "padding_idx is 57"),
        ({"fused_optimizer": "lamb"}, ValueError, "fused_optimizer is 'lamb'"),
        ({"lr": float("nan")}, ValueError, "lr is nan"),
        ({"cache_size": 58}, ValueError, "cache_size is 58"),
        ({"dtype": torch.int8}, ValueError, "dtype is torch.int8"),
    ],
)
def test_bad_constructor_arguments(options, error, message):
    with pytest.raises(error, match=message):
        TTEmbeddingBag(**{"num_embeddings": 57, "embedding_dim": 16, **options})


IDS = torch.zeros(4, dtype=torch.int64)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("options", "batch", "error", "message"),
    [
        ({}, [[1, 2]], TypeError, "input is a list"),
        ({}, [IDS.float(), IDS], TypeError, "input has dtype"),
        ({}, [IDS], ValueError, "offsets is None"),
        ({}, [IDS[None], IDS], ValueError, "offsets is given"),
        ({}, [IDS, IDS[None]], ValueError, "offsets has shape"),
        ({}, [IDS, IDS.to("meta")], ValueError, "offsets is on meta"),
        ({}, [IDS, IDS, torch.ones(3)], ValueError, "per_sample_weights has shape"),
        ({"mode": "mean"}, [IDS, IDS, torch.ones(4)], ValueError, "needs 'sum'"),
        ({"include_last_offset": True}, [IDS, IDS[:0]], ValueError, "offsets is empty"),
    ],
)
def test_bad_call_arguments(options, batch, error, message):
    with pytest.raises(error, match=message):
        small_bag("cpu", **options)(*batch)
