"""Checkpoints of every format open and continue, in the tables that they fit and no others."""

import copy
import io
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from flatout.compat import tt_embeddings_ops
from flatout.embedding import TTEmbedding, TTEmbeddingBag, TTEmbeddingBagCollection
from support.embedding_oracle import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures" / "embedding"
OPTIONS = {"fused_optimizer": "adagrad", "lr": 0.1, "eps": 0.1}
# Shapes are left to be chosen, since a checkpoint depends on that choice.
TABLES = {
    "bag": lambda: TTEmbeddingBag(50, 12, 2, cache_size=3, **OPTIONS),
    "four cores": lambda: TTEmbedding(50, 24, [2, 3, 2], **OPTIONS),
    "collection": lambda: TTEmbeddingBagCollection([50, 60, 70], [8, 6, 8], 2, **OPTIONS),
    "fbtt": lambda: tt_embeddings_ops.TTEmbeddingBag(
        50, 8, [2, 2], optimizer=tt_embeddings_ops.OptimType.EXACT_ADAGRAD, eps=0.1, cache_size=3
    ),
}


def continue_training(table, batch):
    """The outputs before and after a step and a new choice of cached rows."""
    before = table(*batch)
    before.sum().backward()
    for name in ("populate_cache", "cache_populate"):
        if getattr(table, "cache", None) is not None and hasattr(table, name):
            getattr(table, name)()
    return [before.detach(), table(*batch).detach()]


@pytest.mark.quick
@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_serves_its_rows_and_resumes(device, name, version):
    path = FIXTURES / f"checkpoints-v{version}.pt"
    stored = torch.load(path, weights_only=True, map_location=device)[name]
    table = TABLES[name]().to(device)
    table.load_state_dict(stored["state"])
    added = {"_extra_state"} if version == 1 and name != "fbtt" else set()
    assert table.state_dict().keys() == stored["state"].keys() | added
    assert_close(continue_training(table, stored["batch"]), stored["outputs"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("version", [1, 2])
def test_a_distributed_checkpoint_serves_its_rows_and_resumes(tmp_path, version):
    stored = torch.load(FIXTURES / f"checkpoints-v{version}.pt", weights_only=True)["bag"]
    dcp.save(stored["state"], checkpoint_id=tmp_path)
    table = TABLES["bag"]()
    state = table.state_dict()
    planner = dcp.DefaultLoadPlanner(allow_partial_load=version == 1)
    dcp.load(state, checkpoint_id=tmp_path, planner=planner)
    table.load_state_dict(state)
    assert_close(continue_training(table, stored["batch"]), stored["outputs"])


def test_version_1_counts_are_found_where_they_were_left():
    table = TABLES["bag"]()
    table.load_state_dict(
        torch.load(FIXTURES / "checkpoints-v1.pt", weights_only=True)["bag"]["state"]
    )
    assert table.cache.frequent.estimate(torch.tensor([49, 7, 20, 3])).tolist() == [8, 6, 4, 0]


def fbtt(ranks, q_shapes):
    return tt_embeddings_ops.TTEmbeddingBag(8, 16, ranks, [2, 2, 2], q_shapes)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "saved", "other", "message"),
    [
        (
            TTEmbeddingBagCollection,
            ([1000, 50000], 4, 2),
            ([50000, 1000], 4, 2),
            "its table 0 has num_embeddings=1000, and the module has 50000",
        ),
        (TTEmbeddingBagCollection, ([8, 8], 4, 2), ([64], 4, 2), "it has 2 tables"),
        (
            TTEmbeddingBagCollection,
            ([8, 8], 4, 2, [(2, 4), (4, 2)]),
            ([8, 8], 4, 2, [(4, 2), (2, 4)]),
            r"p_shapes=\(2, 4\)",
        ),
        (TTEmbedding, (999, 4, 2), (1000, 4, 2), "it has num_embeddings=999"),
        (lambda row: TTEmbedding(8, 4, 2, padding_idx=row), (0,), (None,), "padding_idx=0"),
        (fbtt, ([4, 8], [4, 2, 2]), ([8, 4], [2, 2, 4]), r"q_shapes=\(4, 2, 2\)"),
    ],
)
def test_cores_of_the_same_shapes_but_other_tables_are_refused(make, saved, other, message):
    file = io.BytesIO()
    torch.save(torch.nn.Sequential(make(*saved)).state_dict(), file)
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    model = torch.nn.Sequential(make(*other))
    before = copy.deepcopy(model.state_dict())
    assert [value.shape for key, value in state.items() if "cores" in key] == [
        value.shape for key, value in before.items() if "cores" in key
    ]
    with pytest.raises(RuntimeError, match=f"under '0.' cannot be loaded: .*{message}"):
        model.load_state_dict(state, strict=False)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "message"), [(lambda x: x + 1, "upgrade Flatout"), (torch.Tensor.half, "damaged")]
)
def test_a_later_or_damaged_layout_is_refused(change, message):
    table = TTEmbedding(8, 4, 2)
    state = table.state_dict()
    with pytest.raises(RuntimeError, match=message):
        table.load_state_dict(state | {"_extra_state": change(state["_extra_state"])})
