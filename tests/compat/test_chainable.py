"""Chains as programs use them. `test_matrix_heavyball` compares their trajectories."""

import copy
import functools

import pytest
import torch

import flatout
import flatout.compat.heavyball.chainable as C
from flatout.compat import heavyball
from support.accuracy import relative_error
from support.optim_contract import assert_identical, joined, make_params, through_a_file, train

SHAPES = [(6, 6), (6, 6), (5,)]
SETTINGS = {"lr": 0.01, "betas": (0.9, 0.99)}


def graft(outputs):
    return [sgd * (adam.norm() / sgd.norm()) for adam, sgd in zip(*outputs, strict=True)]


def halve(update, step):
    return update / 2


CHAINS = {
    "grafted": [C.Parallel([[C.scale_by_adam], [C.identity, halve]], graft)],
    "soap": [C.scale_by_soap, C.orthogonalize_update],
    "psgd": [C.exp_avg, functools.partial(C.scale_by_psgd, cached=True)],
}


def build(params, chain, **settings):
    optimizer = C.BaseOpt(params, SETTINGS | settings, fns=CHAINS[chain])
    optimizer.precond_schedule = 0.5
    return optimizer


@pytest.mark.parametrize("chain", CHAINS)
def test_a_chain_resumes_from_a_checkpoint_or_a_copy(chain, device):
    params, twins = (make_params(SHAPES, device) for _ in range(2))
    first, resumed = (build(params, chain, ecc="bf16+8") for _ in range(2))
    train(first, params, 3)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    resumed, params = copy.deepcopy((resumed, params))
    expected = train(build(twins, chain, ecc="bf16+8"), twins, 6)
    assert_identical(train(resumed, params, [3, 4, 5]), expected)
    assert params[0].grad is None


@pytest.mark.parametrize("chain", ["grafted", pytest.param("soap", marks=pytest.mark.gpu)])
def test_the_kernels_follow_the_reference(chain, device):
    moves = []
    for path in ("triton", "reference"):
        params = make_params(SHAPES, device)
        start = joined(params)
        with flatout.backend(path):
            moves.append(train(build(params, chain), params, 4) - start)
    assert relative_error(*moves) < (0.05 if chain == "soap" else 1e-4)


def test_adopt_is_the_class_of_that_name(device):
    params, twins = (make_params(SHAPES, device) for _ in range(2))
    expected = train(heavyball.ADOPT(twins, **SETTINGS), twins, 4)
    torch.testing.assert_close(
        train(C.BaseOpt(params, SETTINGS, fns=[C.scale_by_adopt]), params, 4), expected
    )


def test_fns_can_be_assigned_in_mid_run(device):
    params = make_params(SHAPES, device)
    optimizer = heavyball.AdamW(params, lr=0.5)
    before = train(optimizer, params, 2)
    optimizer.fns = [*optimizer.fns, functools.partial(C.sign, graft=False)]
    assert (train(optimizer, params, [2]) - before).abs().sub(0.5).abs().max() < 1e-6
    assert optimizer.state[params[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize(
    ("name", "added", "error", "message"),
    [
        ("AdamW", C.scale_by_soap, ValueError, "BaseOpt"),
        ("AdamW", C.scale_by_ademamix, ValueError, "betas"),
        ("AdamW", lambda state, group, update, grad, param: update, TypeError, "rules"),
        ("Muon", functools.partial(C.orthogonalize_update, scale_mode="no"), ValueError, "scale_"),
        ("PSGDLRA", C.orthogonalize_update, ValueError, "whole group"),
    ],
)
def test_a_bad_chain_is_refused_and_changes_nothing(name, added, error, message):
    params, twins = (make_params(SHAPES, "cpu") for _ in range(2))
    optimizer, twin = (getattr(heavyball, name)(x) for x in (params, twins))
    with pytest.raises(error, match=message):
        optimizer.fns = [*optimizer.fns, added]
    assert optimizer.param_groups[0].keys() == twin.param_groups[0].keys()
    assert_identical(train(optimizer, params, 2), train(twin, twins, 2))


@pytest.mark.parametrize(
    ("fns", "settings", "message"),
    [
        ([], {}, "empty"),
        ([C.scale_by_soap, C.scale_by_psgd], {}, "at most one"),
        ([C.scale_by_soap], {"shampoo_beta": 1.5}, "shampoo_beta"),
        ([C.scale_by_psgd], {"hessian_approx": True}, "hessian_approx"),
        ([C.orthogonalize_update], {"ns_steps": 0}, "ns_steps"),
    ],
)
def test_bad_chains_and_settings_raise_at_once(fns, settings, message):
    with pytest.raises(ValueError, match=message):
        C.BaseOpt(make_params(SHAPES, "cpu"), SETTINGS | settings, fns=fns)


def test_a_merge_of_other_shapes_and_another_chains_checkpoint_are_refused():
    params = make_params(SHAPES, "cpu")
    wrong = C.Parallel([[C.identity]], lambda outputs: outputs[0][::-1])
    with pytest.raises(ValueError, match="merge_fn"):
        train(C.BaseOpt(params, SETTINGS, fns=[wrong]), params, 1)
    adam, laprop = (
        C.BaseOpt(params, SETTINGS, fns=[x]) for x in (C.scale_by_adam, C.scale_by_laprop)
    )
    train(adam, params, 1)
    for saved in (adam.state_dict(), adam.state_dict() | {"heavyball": {}}):
        with pytest.raises(ValueError, match="checkpoint"):
            laprop.load_state_dict(saved)


def test_orig_shapes_must_still_be_the_shapes():
    model = torch.nn.Linear(4, 3)
    shapes = heavyball.capture_param_shapes(model)
    saved = heavyball.SOAP(model.parameters(), orig_shapes=shapes).state_dict()
    assert saved["param_groups"][0]["orig_shapes"] is None
    model.weight.data = model.weight.data.view(-1)
    with pytest.raises(ValueError, match="orig_shapes"):
        heavyball.SOAP(model.parameters(), orig_shapes=shapes)


def test_utils_set_torchs_options_and_refuse_what_would_change_results(monkeypatch):
    # torch's own test helpers, which other tests import, freeze these options.
    monkeypatch.setattr(torch.backends.m, "flags_frozen", lambda: False)
    precision = torch.get_float32_matmul_precision()
    for name in ("benchmark", "benchmark_limit", "deterministic"):
        monkeypatch.setattr(torch.backends.cudnn, name, getattr(torch.backends.cudnn, name))
    monkeypatch.setattr(heavyball.utils, "compile_mode", "default")
    try:
        heavyball.utils.set_torch()
        assert torch.backends.cudnn.benchmark
        assert torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision(precision)
    with pytest.raises(ValueError, match="ns_coefficients"):
        heavyball.utils.zeroth_power_mode = "svd"
