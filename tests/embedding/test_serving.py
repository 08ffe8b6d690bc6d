"""From training to serving: checkpoints, `torch.export` and `torch.fx`."""

import pytest
import torch
from torch import nn
from torch.export import Dim, export

from flatout.embedding import (
    Embedding,
    EmbeddingBag,
    TTEmbedding,
    TTEmbeddingBag,
    TTEmbeddingBagCollection,
    compress,
)

IDS, OFFSETS = torch.tensor([3, 499, 7, 7, 0, 3, 41]), torch.tensor([0, 2, 2, 5])
TABLES = {
    "cached": lambda **options: TTEmbeddingBag(500, 16, 2, cache_size=2, **options),
    "drop-in": lambda **options: EmbeddingBag(500, 16, padding_idx=3, rank=2, **options),
    "max": lambda **options: EmbeddingBag(500, 16, 1.0, mode="max", rank=(2, 3, 2), **options),
    "collection": lambda **options: TTEmbeddingBagCollection([500, 50], [16, 8], 2, **options),
}


def trained(name):
    table = TABLES[name](fused_optimizer="adagrad", lr=0.1)
    for _ in range(2):
        table(IDS, OFFSETS).sum().backward()
        if name == "cached":
            table.populate_cache()
    return table.eval()


@pytest.mark.quick
@pytest.mark.parametrize("name", TABLES)
def test_a_training_checkpoint_loads_strictly_without_the_optimizer(name):
    table, server = trained(name), nn.Sequential(TABLES[name]())
    state = nn.Sequential(table).state_dict()
    server.load_state_dict(state)
    assert any("adagrad" in key for key in state)
    torch.testing.assert_close(server[0](IDS, OFFSETS), table(IDS, OFFSETS))


def test_another_optimizer_or_a_missing_cache_is_still_refused():
    state = trained("cached").state_dict()
    with pytest.raises(RuntimeError, match=r"Unexpected.*adagrad"):
        TABLES["cached"](fused_optimizer="sgd").load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Unexpected.*cache\.weight"):
        TTEmbeddingBag(500, 16, 2).load_state_dict(state)


@pytest.mark.parametrize(
    ("name", "strict"), [*((name, False) for name in TABLES), ("drop-in", True)]
)
def test_an_export_serves_other_batches_and_refuses_bad_ones(name, strict):
    table = trained(name)
    bags = 2 * Dim("half") if name == "collection" else Dim("bags")
    program = export(
        table, (IDS, OFFSETS), dynamic_shapes=({0: Dim("ids")}, {0: bags}), strict=strict
    )
    assert "flatout" not in str([node.target for node in program.graph.nodes])
    served, ids, offsets = program.module(), torch.arange(12), torch.tensor([0, 1, 1, 4, 9, 12])
    for batch in ((IDS, OFFSETS), (ids, offsets), (ids[:0], offsets * 0)):
        torch.testing.assert_close(served(*batch), table(*batch))
    for batch in (
        (ids + 489, offsets),
        (ids - 1, offsets),
        (ids, offsets * 2),
        (ids, offsets.flip(0)),
    ):
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds|DATA bounds)"):
            served(*batch)


def test_an_export_takes_weights_and_a_closing_offset():
    table = EmbeddingBag(500, 16, mode="sum", include_last_offset=True, sparse=True, rank=2)
    served = export(table, (IDS, OFFSETS, torch.rand(7))).module()
    batch = (IDS, OFFSETS, torch.rand(7))
    torch.testing.assert_close(served(*batch), table(*batch))


def tied_model():
    model = nn.Sequential(nn.Embedding(500, 16, padding_idx=3), nn.Linear(16, 500))
    model[1].weight = model[0].weight
    compress(model, 0.1)
    return model.eval()


def test_a_saved_export_with_a_tied_head_holds_only_torchs_operators(tmp_path):
    model = tied_model()
    program = export(model, (IDS[:4],), dynamic_shapes=({0: Dim("ids")},))
    torch.export.save(program, tmp_path / "model.pt2")
    loaded = torch.export.load(tmp_path / "model.pt2")
    assert "flatout" not in str([node.target for node in loaded.graph.nodes])
    torch.testing.assert_close(loaded.module()(IDS), model(IDS))


def test_fx_records_each_table_as_one_call():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.bags = nn.ModuleList(make() for make in TABLES.values())
            self.fixed, self.small, self.tied = (
                TTEmbedding(500, 4, 2),
                Embedding(4, 4),
                tied_model(),
            )

        def forward(self, ids, offsets):
            pooled = [bag(ids, offsets) for bag in self.bags]
            return *pooled, self.fixed(IDS), self.small(ids % 4), self.tied(ids)

    model = Model()
    traced = torch.fx.symbolic_trace(model)
    calls = [node.target for node in traced.graph.nodes if node.op == "call_module"]
    assert calls == [*(f"bags.{k}" for k in range(4)), "fixed", "small", "tied.0", "tied.1"]
    torch.testing.assert_close(traced(IDS, OFFSETS), model(IDS, OFFSETS))
