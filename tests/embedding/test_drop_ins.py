"""`Embedding` and `EmbeddingBag` against torch's, as trains and as dense tables."""

import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

from flatout.embedding import Embedding, EmbeddingBag, TTEmbedding

PAIRS = [(Embedding, nn.Embedding), (EmbeddingBag, nn.EmbeddingBag)]
IDS = torch.tensor([[3, 7, 7, 1], [0, 3, 3, 5]])


def low_rank(rows, device):
    return TTEmbedding(rows, 16, 2, device=device).full_weight().detach()


@pytest.mark.quick
@pytest.mark.parametrize(("ours", "torchs"), PAIRS)
@pytest.mark.parametrize("method", ["__init__", "from_pretrained", "forward"])
def test_the_positional_arguments_are_torchs(ours, torchs, method):
    def positional(cls):
        parameters = inspect.signature(getattr(cls, method)).parameters.values()
        return [(p.name, p.default) for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]

    assert positional(ours) == positional(torchs)


@pytest.mark.parametrize("rows", [8, 512], ids=["dense", "train"])
@pytest.mark.parametrize(
    ("pair", "settings"),
    [
        (0, {}),
        (0, {"padding_idx": 3}),
        (0, {"padding_idx": 3, "max_norm": 0.5, "norm_type": 1.0}),
        (0, {"scale_grad_by_freq": True}),
        (1, {}),
        (1, {"mode": "max", "padding_idx": 3}),
        (1, {"mode": "sum", "max_norm": 0.5, "include_last_offset": True}),
    ],
)
def test_values_and_gradients_are_torchs(device, rows, pair, settings):
    (ours, torchs), weight = PAIRS[pair], low_rank(rows, device)
    table = ours.from_pretrained(weight.clone(), False, **settings, rank=8)
    dense = torchs.from_pretrained(weight.clone(), False, **settings)
    assert (table.tt is None) == (rows == 8)
    assert table.compression_error < 1e-5
    batch = [IDS.flatten(), torch.tensor([0, 3, 3, 8])] if pair else [IDS]
    batch = [part.to(device) for part in batch]
    output, expected = table(*batch), dense(*batch)
    torch.testing.assert_close(output, expected)
    gradient, parameters = torch.randn_like(output), list(table.parameters())
    expected.backward(gradient)
    torch.testing.assert_close(
        torch.autograd.grad(output, parameters, gradient),
        torch.autograd.grad(table.full_weight(), parameters, dense.weight.grad),
    )


@pytest.mark.parametrize(("ours", "torchs"), PAIRS)
def test_a_small_table_is_torchs_own(ours, torchs):
    table = ours(20, 16, padding_idx=-1)
    torch.manual_seed(0)
    torch.testing.assert_close(table.state_dict(), torchs(20, 16, padding_idx=-1).state_dict())


def test_no_table_is_larger_than_torchs():
    for rows in (1, 30, 300, 1000, 3000, 10**5, 10**10):
        table = EmbeddingBag(rows, 16, device="meta")
        assert sum(p.numel() for p in table.parameters()) <= rows * 16
    assert table.tt.ranks == (32, 32)


@pytest.mark.parametrize("rows", [50, 8000])
def test_scale_dtype_and_freezing_hold_at_any_size(rows):
    table = Embedding(rows, 16, _freeze=True, dtype=torch.float64, init_std=0.02, rank=16)
    assert table.full_weight().std().item() == pytest.approx(0.02, rel=0.2)
    assert {(p.dtype, p.requires_grad) for p in table.parameters()} == {(torch.float64, False)}
    frozen = EmbeddingBag.from_pretrained(table.full_weight(), rank=16)
    assert not any(p.requires_grad for p in frozen.parameters())
    EmbeddingBag(rows, 16, rank=16).load_state_dict(frozen.state_dict())


def test_a_small_table_still_takes_its_fused_step():
    table = EmbeddingBag(8, 4, fused_optimizer="sgd", lr=0.0)
    before = table.full_weight().detach()
    table.lr = 0.1
    table(IDS).sum().backward()
    assert not torch.equal(table.full_weight(), before)


def test_settings_changed_later_take_effect_in_copies_too():
    table = pickle.loads(pickle.dumps(EmbeddingBag(512, 16, rank=2)))
    mean = table(IDS)
    table.mode = "sum"
    torch.testing.assert_close(table(IDS), mean * 4)


def test_jagged_ids_get_the_padding_row():
    weight = low_rank(512, "cpu")
    ids = torch.nested.nested_tensor_from_jagged(IDS.flatten(), torch.tensor([0, 3, 8]))
    rows = Embedding.from_pretrained(weight, padding_idx=3, rank=2)(ids)
    torch.testing.assert_close(rows.values(), weight[IDS.flatten()])


@pytest.mark.parametrize("cls", [Embedding, EmbeddingBag])
def test_sparse_adam_trains_a_sparse_table_as_adam_would(device, cls):
    table = cls(512, 16, sparse=True, rank=2, device=device)
    twin = copy.deepcopy(table)
    twin.sparse = False
    for model, kind in ((table, torch.optim.SparseAdam), (twin, torch.optim.Adam)):
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-20)
        for _ in range(2):
            optimizer.zero_grad()
            for ids in (IDS, IDS * 60):
                model(ids.to(device)).square().sum().backward()
            optimizer.step()
    torch.testing.assert_close(table.state_dict(), twin.state_dict())


def test_it_compiles_whole_and_follows_its_settings():
    bag, rows = EmbeddingBag(512, 16, rank=2), Embedding(512, 16, 3, rank=2)
    model = nn.ModuleList([bag, rows, Embedding(8, 16)])

    def run(ids):
        return model[0](ids) + model[1](ids)[:, 0] + model[2](ids)[:, 0]

    compiled = torch.compile(run, fullgraph=True, backend="eager")
    for bag.mode in ("mean", "sum"):
        torch.testing.assert_close(compiled(IDS), run(IDS))


def test_a_compiled_sparse_table_has_sparse_gradients():
    table = EmbeddingBag(512, 16, sparse=True, rank=2)
    torch.compile(table, backend="eager")(IDS).sum().backward()
    assert all(core.grad.is_sparse for core in table.parameters())


@pytest.mark.parametrize("rows", [4, 10_000])
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"mode": "median"}, ValueError, "mode is 'median'"),
        ({"padding_idx": 10_000}, ValueError, "padding_idx is 10000"),
        ({"rank": 0}, ValueError, "rank is 0"),
        ({"ranks": 4}, TypeError, "ranks"),
        ({"_weight": torch.ones(3, 16)}, ValueError, r"_weight has shape \(3, 16\)"),
    ],
)
def test_bad_arguments_are_refused_at_any_size(rows, arguments, error, message):
    with pytest.raises(error, match=message):
        EmbeddingBag(rows, 16, **arguments)


def test_what_would_be_lost_is_refused():
    table = Embedding(512, 16, rank=2)
    with pytest.raises(AttributeError, match="full_weight"):
        nn.init.zeros_(table.weight)
    with pytest.raises(TypeError, match="no weight"):
        table.weight = nn.Parameter(torch.ones(512, 16))
    with pytest.raises(ValueError, match="padding_idx is 2"):
        table.padding_idx = 2
    with pytest.raises(ValueError, match="dense table"):
        Embedding(4, 4).fused_optimizer = "sgd"
    with pytest.raises(ValueError, match="freeze is True"):
        Embedding.from_pretrained(torch.ones(4, 4), fused_optimizer="sgd")
