"""A matrix that holds several maps, and how `from_model` finds it."""

import pytest
import torch
from torch import nn

from flatout import optim
from support.accuracy import relative_error
from support.matrix_problems import make_params, take_steps


def apart_and_together(make, shape, settings, pieces, device, dtype, steps):
    """The movement of a matrix under `settings`, and that of its `pieces` as parameters."""
    (whole,) = make_params([shape], device, dtype)
    start = whole.detach().clone()
    parts = [piece.detach().clone().requires_grad_() for piece in pieces(whole)]
    optimizers = make([whole], lr=0.1, **settings), make(parts, lr=0.1)
    for _ in range(steps):
        whole.grad = torch.randn_like(whole)
        for part, grad in zip(parts, pieces(whole.grad), strict=True):
            part.grad = grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    return (
        torch.cat([(x - y).flatten() for x, y in zip(after, pieces(start), strict=True)])
        for after in (pieces(whole), parts)
    )


CUTS = {
    "equal rows": ((24, 8), {"row_parts": 3}, lambda x: x.chunk(3)),
    "grouped queries": ((24, 16), {"row_parts": [16, 4, 4]}, lambda x: x.split([16, 4, 4])),
    "columns": ((8, 27), {"column_parts": 3}, lambda x: x.chunk(3, 1)),
    "experts": (
        (2, 12, 8),
        {"row_parts": 2, "matrix_view": "batch"},
        lambda x: [half for expert in x for half in expert.chunk(2)],
    ),
}


@pytest.mark.quick
@pytest.mark.parametrize("cut", CUTS)
@pytest.mark.parametrize("make", [optim.Muon, optim.MuonLaProp, optim.NorMuon])
def test_parts_step_as_matrices_of_their_own(device, make, cut):
    together, apart = apart_and_together(make, *CUTS[cut], device, torch.float64, 3)
    assert relative_error(together, apart) < 1e-10


@pytest.mark.parametrize("cut", ["grouped queries", "columns"])
def test_parts_on_the_kernel_path(kernels, device, cut):
    steps = 4 if device.type == "cuda" else 1
    together, apart = apart_and_together(optim.NorMuon, *CUTS[cut], device, torch.float32, steps)
    assert relative_error(together, apart) < 2e-3


@pytest.mark.quick
def test_dion_steps_each_part_at_its_own_rank(device):
    param = torch.zeros(24, 16, device=device, requires_grad=True)
    take_steps(optim.Dion([param], 1, row_parts=(16, 8)), [param], 1)
    ranks = [torch.linalg.matrix_rank(part, rtol=1e-3) for part in param.detach().split([16, 8])]
    assert ranks == [4, 2]


@pytest.mark.quick
@pytest.mark.parametrize("parts", [5, (8, 8), 0, (25, -1), 2.0, "3", True])
def test_parts_that_do_not_fit_are_refused(device, parts):
    params = make_params([(24, 8)], device)
    with pytest.raises((ValueError, TypeError), match="row_parts"):
        optim.Muon(params, row_parts=parts)
    optimizer, before = optim.Muon(params), params[0].detach().clone()
    optimizer.param_groups[0]["row_parts"] = parts
    with pytest.raises((ValueError, TypeError), match="row_parts"):
        take_steps(optimizer, params, 1)
    assert torch.equal(params[0], before)


@pytest.mark.quick
def test_scion_refuses_parts(device):
    with pytest.raises(ValueError, match="row_parts"):
        optim.Scion(make_params([(24, 8)], device), row_parts=3)


def splits(model, split, **settings):
    optimizer = optim.MuonAdamW.from_model(model, split=split, exclude=[], **settings)
    return {
        name.removesuffix(".weight").rpartition(".")[2]: (axis, group[f"{axis}_parts"])
        for group in optimizer.param_groups
        for axis in ("row", "column")
        for name in group["param_names"]
        if f"{axis}_parts" in group
    }


def rows(**parts):
    return {name: ("row", value) for name, value in parts.items()}


@pytest.mark.quick
def test_torchs_attention_is_found():
    layer = nn.TransformerEncoderLayer(16, 4, 32)
    assert splits(layer, None) == {}
    assert splits(layer, "parts") == rows(in_proj_weight=3)
    assert splits(layer, "heads") == rows(in_proj_weight=12)


@pytest.mark.quick
def test_a_model_that_tells_too_little_is_refused():
    attention = nn.ModuleDict({"qkv": nn.Linear(16, 48)})
    assert splits(attention, "parts") == rows(qkv=3)
    assert splits(attention, "heads", head_dim=8) == rows(qkv=6)
    with pytest.raises(ValueError, match=r"qkv cannot be split.*head_dim"):
        splits(attention, "heads")
    with pytest.raises(ValueError, match="no hidden layer"):
        splits(nn.Sequential(nn.Linear(16, 48)), "parts")
    with pytest.raises(ValueError, match="split is 'head'"):
        splits(attention, "head")


@pytest.mark.parametrize(
    ("kind", "by_part", "by_head"),
    [
        ("gpt2", {"c_attn": ("column", 3)}, {"c_attn": ("column", 12)}),
        ("phi3", rows(qkv_proj=(32, 16, 16), gate_up_proj=2), rows(qkv_proj=8, gate_up_proj=2)),
        ("gpt_neox", rows(query_key_value=12), rows(query_key_value=12)),
        ("llama", None, rows(q_proj=4, k_proj=2, v_proj=2)),
    ],
)
def test_hugging_faces_models_are_found(kind, by_part, by_head):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_hidden_layers": 1, "intermediate_size": 48, "vocab_size": 9, "pad_token_id": 0}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **sizes))
    assert splits(model, "heads") == by_head
    if by_part:
        assert splits(model, "parts") == by_part
