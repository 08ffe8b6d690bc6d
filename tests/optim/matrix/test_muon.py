import copy
from pathlib import Path

import pytest
import torch
from torch import nn

from flatout import embedding, optim
from flatout.compat import heavyball
from support.accuracy import relative_error
from support.matrix_problems import (
    flattened,
    make_params,
    moved,
    take_steps,
    through_singular_values,
)

SHAPES = [(24, 40), (24, 40), (40, 8)]
BF16_ITERATION = 4e-2


@pytest.mark.quick
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"nesterov": False, "momentum": 0.5, "adjust_lr_fn": "match_rms_adamw"},
        {"ns_steps": 3, "ns_coefficients": (2.0, -1.5, 0.5), "weight_decay": 0},
    ],
)
def test_follows_torch(device, settings):
    ours = moved(optim.Muon, SHAPES, device, steps=2, lr=0.02, **settings)
    theirs = moved(torch.optim.Muon, SHAPES, device, steps=2, lr=0.02, **settings)
    assert relative_error(ours, theirs) < BF16_ITERATION


@pytest.mark.quick
@pytest.mark.parametrize("order", [(optim.Muon, torch.optim.Muon), (torch.optim.Muon, optim.Muon)])
def test_checkpoints_pass_to_and_from_torch(device, order):
    params = make_params(SHAPES, device)
    first = order[0](params, lr=0.02, momentum=0.8)
    take_steps(first, params, 2)
    twins = copy.deepcopy(params)
    second = order[1](twins)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    start = params[0].detach().clone()
    take_steps(first, params, 1, seed=5)
    take_steps(second, twins, 1, seed=5)
    assert relative_error(twins[0] - start, params[0] - start) < BF16_ITERATION
    momenta = [
        each.state[own[0]]["momentum_buffer"] for each, own in ((first, params), (second, twins))
    ]
    assert relative_error(*momenta) < 1e-6


@pytest.mark.parametrize(
    ("view", "shape", "matrices"),
    [("flatten", (16, 8, 3, 3), (1, 16, 72)), ("batch", (3, 24, 8), (3, 24, 8))],
)
def test_convolutions_and_expert_stacks(backend, device, view, shape, matrices):
    param = torch.zeros(shape, device=device, requires_grad=True)
    param.grad = torch.randn_like(param)
    with pytest.raises(ValueError, match=r"'flatten'.*'batch'"):
        optim.Muon([param])
    optim.Muon([param], lr=1, matrix_view=view).step()
    scale = max(1, matrices[1] / matrices[2]) ** 0.5
    expected = -scale * through_singular_values(param.grad.view(matrices))
    assert relative_error(param.view(matrices), expected) < 2e-2


def test_the_iteration_leaves_a_bf16_momentum_alone(backend, device):
    param = torch.zeros(8, 8, device=device, dtype=torch.bfloat16, requires_grad=True)
    param.grad = torch.full_like(param, 4)
    optimizer = optim.Muon([param], momentum=0.5, nesterov=False)
    optimizer.step()
    assert (optimizer.state[param]["momentum_buffer"] == 2).all()


@pytest.mark.quick
def test_muon_adamw_is_muon_for_matrices_and_adamw_for_the_rest(device):
    shapes = [(12, 20), (7,), (9, 5)]

    def together(params):
        groups = [{"params": params[:2]}, {"params": params[2:], "use_muon": False}]
        return optim.MuonAdamW(groups, lr=0.01)

    def apart(params):
        muon = {"optimizer": optim.Muon, "adjust_lr_fn": "match_rms_adamw"}
        adamw = {"optimizer": torch.optim.AdamW, "betas": (0.9, 0.95), "weight_decay": 0.1}
        specs = [{"params": params[:1], **muon}, {"params": params[1:], **adamw}]
        return optim.SplitOpt([{**spec, "lr": 0.01} for spec in specs])

    assert relative_error(moved(together, shapes, device), moved(apart, shapes, device)) < 1e-4


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.position_embedding = nn.Parameter(torch.zeros(1, 4, 8))
        self.gain = nn.Parameter(torch.ones(1, 1, 8))
        self.words = nn.Embedding(10, 8)
        self.stem = nn.Conv1d(8, 8, 3, bias=False)
        self.frozen = nn.Linear(8, 8).requires_grad_(False)
        self.hidden = nn.Linear(8, 8)
        self.head = nn.Linear(8, 10, bias=False)


def roles(optimizer):
    return {
        name: (group["use_muon"], group["lr"], group["weight_decay"], group["matrix_view"])
        for group in optimizer.param_groups
        for name in group["param_names"]
    }


@pytest.mark.quick
def test_the_usual_set_up_from_a_model():
    outer, vector = (False, 3e-4, 0.1, None), (False, 3e-4, 0, None)
    assert roles(optim.MuonAdamW.from_model(Model(), 0.02, adamw_lr=3e-4)) == {
        **dict.fromkeys(("hidden.weight", "frozen.weight"), (True, 0.02, 0.1, None)),
        "stem.weight": (True, 0.02, 0.1, "flatten"),
        **dict.fromkeys(("position_embedding", "words.weight", "head.weight"), outer),
        **dict.fromkeys(("gain", "hidden.bias", "frozen.bias"), vector),
    }


def test_a_set_up_with_a_named_head_and_experts():
    model = Model()
    model.experts = nn.Parameter(torch.zeros(2, 8, 8))
    with pytest.raises(ValueError, match="matrix_view"):
        optim.MuonAdamW.from_model(model)
    found = roles(optim.MuonAdamW.from_model(model, exclude=[model.hidden], matrix_view="batch"))
    assert [found[name][0] for name in ("hidden.weight", "head.weight")] == [False, True]
    assert [found[name][3] for name in ("experts", "stem.weight")] == ["batch", "flatten"]
    for alone in (model.hidden, model.hidden.weight):
        assert roles(optim.MuonAdamW.from_model(model, exclude=alone, matrix_view="batch")) == found
    with pytest.raises(ValueError, match="not the model's"):
        optim.MuonAdamW.from_model(model, exclude=[nn.Linear(2, 2)])


def test_a_layer_that_is_unfrozen_after_the_set_up_trains(device):
    model = Model().to(device)
    model.codes = nn.Parameter(torch.zeros(8, 8, dtype=torch.uint8), requires_grad=False)
    optimizer, frozen = optim.MuonAdamW.from_model(model), list(model.frozen.parameters())
    for trains in (False, True):
        before = copy.deepcopy(frozen)
        model.frozen.requires_grad_(trains)
        model.hidden(model.frozen(torch.ones(8, device=device))).sum().backward()
        optimizer.step()
        assert [(new != old).any() for new, old in zip(frozen, before, strict=True)] == [trains] * 2


def test_frozen_experts_need_a_view_only_once_they_train():
    model = Model()
    model.experts = nn.Parameter(torch.zeros(2, 8, 8), requires_grad=False)
    optimizer, hidden = optim.MuonAdamW.from_model(model), model.hidden.weight
    take_steps(optimizer, [hidden], 1)
    before = hidden.clone()
    with pytest.raises(ValueError, match="matrix_view"):
        take_steps(optimizer, [hidden, model.experts.requires_grad_()], 1)
    assert torch.equal(hidden, before)
    optimizer.param_groups[0]["matrix_view"] = "batch"
    optimizer.step()
    assert model.experts.any()


def test_a_stored_checkpoint_that_left_out_frozen_layers_continues():
    path = Path(__file__).parents[2] / "fixtures" / "matrix" / "frozen-1.pt"
    stored, model = torch.load(path, weights_only=True), Model()
    model.stem.requires_grad_(False)  # All of one group.
    model.load_state_dict(stored["weights"])
    optimizer = optim.MuonAdamW.from_model(model)
    optimizer.load_state_dict(stored["checkpoint"])
    params = [param for param in model.parameters() if param.requires_grad]
    start = flattened(params)
    take_steps(optimizer, params, 2, seed=2)
    assert relative_error(flattened(params) - start, stored["movement"]) < 1e-4
    with pytest.raises(ValueError, match="sizes"):
        optim.MuonAdamW.from_model(Model()).load_state_dict(stored["checkpoint"])


@pytest.mark.parametrize("fused_optimizer", [None, "sgd"])
def test_a_compressed_table_goes_to_adamw(device, fused_optimizer):
    table = embedding.TTEmbedding(64, 8, rank=2, cache_size=4, fused_optimizer=fused_optimizer)
    model = nn.Sequential(table, nn.Linear(8, 8), nn.Linear(8, 2)).to(device)
    optimizer = optim.MuonAdamW.from_model(model)
    assert [name for name, role in roles(optimizer).items() if role[0]] == ["1.weight"]
    assert len(roles(optimizer)) == len(list(model.parameters()))
    model(torch.arange(8, device=device)).square().sum().backward()
    before = flattened(table.cores)
    optimizer.step()
    assert torch.equal(flattened(table.cores), before) == (fused_optimizer is not None)


@pytest.mark.parametrize("make", [optim.MuonAdamW, optim.Scion, heavyball.Muon, heavyball.Scion])
def test_a_step_does_not_depend_on_the_gradients_scale(device, make):
    results = []
    for scale in (1, 1e-14):
        params = make_params(SHAPES[:1] + [(5,)] * (make.__name__ == "Scion"), device)
        for param in params:
            param.grad = param.detach() * scale
            param.data.zero_()
        make(params).step()
        results.append(flattened(params))
    assert relative_error(*results) < 1e-2


def test_a_momentum_that_is_fed_zeros_stops_moving_the_weights(device):
    params = make_params([(4, 4), (4,)], device)
    optimizer = optim.Scion(params)
    take_steps(optimizer, params, 1)
    for param in params:
        optimizer.state[param]["momentum_buffer"].mul_(1e-42)
        param.grad.zero_()
    before = flattened(params)
    optimizer.step()
    assert torch.equal(flattened(params), before)


def test_heavyballs_scion_overwrites_nothing_unasked(device):
    matrix, vector, frozen = params = make_params([(8, 4), (5,), (4, 4)], device)
    kept, start = frozen.requires_grad_(False).clone(), flattened(params)
    optimizer = heavyball.Scion(params, lr=1e-4)
    take_steps(optimizer, params[:2], 1)
    assert (flattened(params) - start).abs().max() < 1e-3
    optimizer.initialize_weights()
    assert relative_error(torch.linalg.svdvals(matrix), torch.full((4,), 2**0.5)) < 1e-5
    assert not vector.any()
    assert torch.equal(frozen, kept)


@pytest.mark.quick
def test_scion_steps_have_unit_norm_and_overwrite_nothing_unasked(device):
    matrix, vector = params = make_params([(32, 8), (50,)], device)
    start = copy.deepcopy(params)
    optimizer = optim.Scion(params, 0.1, scale=3, ns_coefficients="polar_express", ns_steps=8)
    take_steps(optimizer, params, 1)
    assert relative_error(torch.linalg.svdvals(matrix - start[0]), torch.full((8,), 0.6)) < 1e-2
    assert (vector - start[1]).square().mean().sqrt().item() == pytest.approx(0.3, rel=1e-5)
    kept = vector.clone()
    optimizer.initialize_weights()
    assert relative_error(torch.linalg.svdvals(matrix), torch.full((8,), 6.0)) < 1e-5
    assert torch.equal(vector, kept)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "settings", "message"),
    [
        ((4,), {}, "MuonAdamW"),
        ((4, 4), {"eps": 0}, "eps"),
        ((4, 4), {"nesterov": "no"}, "nesterov"),
        ((4, 4), {"ns_steps": 100}, "ns_steps"),
        ((4, 4), {"ns_coefficients": (1, 2)}, "ns_coefficients"),
        ((4, 4), {"adjust_lr_fn": "spectral"}, "adjust_lr_fn"),
        ((4, 4), {"matrix_view": "stack"}, "matrix_view"),
    ],
)
def test_bad_settings(shape, settings, message):
    with pytest.raises(ValueError, match=message):
        optim.Muon(make_params([shape], "cpu"), **settings)


@pytest.mark.gpu
def test_optimizers_on_two_streams_do_not_disturb_each_other(device):
    def train(streams):
        results = []
        for stream in streams:
            torch.manual_seed(0)
            params = [torch.zeros(1024, 1024, device=device, requires_grad=True) for _ in range(16)]
            for param in params:
                param.grad = torch.randn_like(param)
            results.append((stream, params, optim.Muon(params)))
        torch.cuda.synchronize()
        for _ in range(12):
            for stream, _, optimizer in results:
                with torch.cuda.stream(stream):
                    optimizer.step()
        torch.cuda.synchronize()
        return [torch.stack(params) for _, params, _ in results]

    (alone,) = train([torch.cuda.current_stream()])
    for together in train([torch.cuda.Stream(), torch.cuda.Stream()]):
        assert torch.equal(together, alone)
