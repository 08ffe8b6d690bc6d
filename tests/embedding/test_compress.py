"""`compress` keeps to its budget, and keeps the model working."""

import copy

import pytest
import torch
from torch import nn

from flatout.embedding import Embedding, EmbeddingBag, TTEmbedding, compress


def tables():
    return nn.ModuleDict(
        {
            "users": nn.EmbeddingBag(4096, 16, mode="max", padding_idx=5, include_last_offset=True),
            "songs": nn.Embedding(1000, 16, max_norm=2.0, sparse=True),
            "days": nn.Embedding(7, 16),
        }
    )


def tied():
    weight = TTEmbedding(512, 16, 2).full_weight().detach()
    model = nn.Sequential(nn.Embedding.from_pretrained(weight, False, 3), nn.Linear(16, 512))
    model[1].weight = model[0].weight
    return model


def stored_bytes(module):
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))


@pytest.mark.quick
@pytest.mark.parametrize("budget", [20_000, 0.2])
def test_the_budget_is_used_and_the_report_is_true(device, budget):
    model = tables().to(device)
    nn.init.normal_(model.users.weight)  # With a padding row that is not zeros.
    before = copy.deepcopy(model)
    allowed = budget if budget > 1 else budget * stored_bytes(model)
    report = compress(model, budget=budget)
    assert 0.9 * allowed < stored_bytes(model) == report.bytes_after <= allowed
    assert report.bytes_before == stored_bytes(before)
    assert [type(table) for table in model.values()] == [EmbeddingBag, Embedding, nn.Embedding]
    for name in ("users", "songs"):
        old, entry = before[name].weight, report.tables[name]
        error = (model[name].full_weight() - old).double().norm() / old.double().norm()
        assert entry.error == pytest.approx(error.item(), rel=1e-5)
        assert entry.bytes_after == stored_bytes(model[name])
        assert f"{entry.bytes_after:,}" in str(report)
    assert report.tables["days"].ranks is None


def test_a_whole_budget_changes_nothing():
    model = tables()
    compress(model, 1.0)
    assert model.state_dict().keys() == tables().state_dict().keys()


def test_settings_hooks_and_references_are_kept():
    model, calls = tables().double().eval(), []
    users, ids, offsets = model.users, torch.tensor([5, 9, 4000, 5]), torch.tensor([0, 3, 4])
    users.requires_grad_(False).register_forward_hook(lambda *_: calls.append(1))
    compress(model, 0.1)
    expected = nn.functional.embedding_bag(
        ids, users.full_weight(), offsets, mode="max", padding_idx=5, include_last_offset=True
    )
    torch.testing.assert_close(users(ids, offsets), expected)
    assert calls == [1]
    assert not users.tt.training
    assert {(p.dtype, p.requires_grad) for p in users.parameters()} == {(torch.float64, False)}
    rows = model["songs"](torch.arange(1000))
    assert rows.norm(dim=1).max().item() == pytest.approx(2.0)
    rows.sum().backward()
    assert all(core.grad.is_sparse for core in model["songs"].parameters())


def test_untrained_tables_keep_their_scale_and_fit_a_trained_checkpoint():
    trained, new = tables(), tables()
    nn.init.normal_(new.users.weight, std=0.02)
    with torch.device("meta"):
        empty = tables()
    compress(trained, 0.2)
    compress(empty, 0.2)
    assert compress(new, 0.2, trained=False).tables["users"].error is None
    assert new.users.full_weight().std().item() == pytest.approx(0.02, rel=0.2)
    for model in (new, empty):
        model.load_state_dict(trained.state_dict(), assign=True)
        torch.testing.assert_close(model.users.full_weight(), trained.users.full_weight())


def test_a_tied_head_follows_the_train_and_trains_it():
    dense, ids = tied(), torch.tensor([3, 8, 511])
    model = copy.deepcopy(dense)
    assert compress(model, 0.1).tables["0"].tied == ("1",)
    assert stored_bytes(model) <= 0.1 * dense[0].weight.nbytes + dense[1].bias.nbytes
    with pytest.raises(AttributeError, match="full_weight"):
        nn.init.zeros_(model[1].weight)
    model = copy.deepcopy(model)
    torch.testing.assert_close(model(ids), dense(ids), rtol=1e-5, atol=1e-4)
    for each in (model, dense):
        each(ids).mean().backward()
    cores = list(model[0].parameters())
    expected = torch.autograd.grad(model[0].full_weight(), cores, dense[0].weight.grad)
    torch.testing.assert_close([core.grad for core in cores], list(expected))


def test_tables_that_share_a_weight_share_a_train():
    model = nn.ModuleList([nn.Embedding(512, 16), nn.Embedding(512, 16)])
    model[1].weight = model[0].weight
    assert compress(model, 0.1).bytes_before == 512 * 16 * 4
    assert model[0].tt is model[1].tt


def test_what_cannot_be_converted_stays_dense_and_is_named():
    class Scaled(nn.Embedding):
        def forward(self, ids):
            return 2 * self.weight[ids]

    model = nn.ModuleList([Scaled(64, 16), *(nn.Embedding(64, 16) for _ in range(3))])
    model.extend([nn.EmbeddingBag(64, 16), nn.Embedding(4096, 16)])
    model[4].weight = model[3].weight
    nn.utils.parametrize.register_parametrization(model[2], "weight", nn.Tanh())
    report = compress(model, 20_000, skip=["1"])
    notes = {"0": "Scaled", "1": "skipped", "2": "Parametrized", "3": "other settings"}
    for name, note in notes.items():
        assert note in report.tables[name].note
    assert [hasattr(table, "weight") for table in model] == [True] * 5 + [False]
    assert report.bytes_after <= 20_000


@pytest.mark.parametrize(
    ("arguments", "fill", "error", "message"),
    [
        ({"budget": 100}, 1, ValueError, r"at least \d+ bytes"),
        ({"budget": 1e6}, 1, ValueError, "bytes as an int"),
        ({"budget": "1MB"}, 1, TypeError, "budget is '1MB'"),
        ({"budget": 0.1, "skip": ["user"]}, 1, ValueError, "skip is 'user'"),
        ({"budget": 0.1, "skip": ["users"]}, 1, ValueError, "'users' stays dense"),
        ({"budget": 0.1}, torch.nan, ValueError, "'songs' holds NaN"),
        ({"budget": 0.1}, 0, ValueError, "'songs' is all zeros"),
    ],
)
def test_a_failure_leaves_the_model_as_it_was(arguments, fill, error, message):
    model = tables()
    nn.init.constant_(model["songs"].weight, fill)
    before = copy.deepcopy(model)
    with pytest.raises(error, match=message):
        compress(model, **arguments)
    assert [*map(type, model.modules())] == [*map(type, before.modules())]
    torch.testing.assert_close(
        model.state_dict(), before.state_dict(), rtol=0, atol=0, equal_nan=True
    )


def test_a_language_model_trains_and_generates():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=512, n_positions=8, n_embd=16, n_layer=1, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(512, (2, 4))
    assert compress(model, 0.2).tables["transformer.wte"].tied == ("lm_head",)
    optimizer = torch.optim.SGD(model.transformer.wte.parameters(), lr=0.1)
    loss = model(ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    assert model(ids, labels=ids).loss < loss
    assert model.generate(ids, max_new_tokens=2, pad_token_id=0).shape == (2, 6)


@pytest.mark.parametrize(
    "kind", ["GPT2LMHeadModel", "BertForMaskedLM", "T5ForConditionalGeneration"]
)
def test_transformers_ties_saves_and_restores_a_compressed_model(tmp_path, kind):
    model_class = getattr(pytest.importorskip("transformers", minversion="5"), kind)
    sizes = {"vocab_size": 512, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model, restored = (model_class(model_class.config_class(**sizes)).eval() for _ in range(2))
    for each in (model, restored):
        compress(each, 0.3, trained=False)
        each.tie_weights()
        each.tie_weights(recompute_mapping=False)
    model.save_pretrained(tmp_path)
    pytest.importorskip("safetensors.torch").load_model(restored, tmp_path / "model.safetensors")
    ids = torch.randint(512, (2, 4))
    inputs = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    assert torch.equal(restored(ids, **inputs).logits, model(ids, **inputs).logits)
    model_class(model.config).tie_weights()  # The class's own list is as it was.
