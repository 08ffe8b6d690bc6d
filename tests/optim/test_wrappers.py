import copy
import functools

import pytest
import torch
from torch.optim import lr_scheduler

from flatout import optim
from support.accuracy import relative_error
from support.matrix_problems import flattened, make_params

pytestmark = pytest.mark.quick

SHAPES = [(6, 4), (5,)]


def split(params):
    return optim.SplitOpt(
        [
            {"params": params[:1], "optimizer": optim.SOAP, "lr": 0.02},
            {"params": params[1:], "optimizer": optim.AdamW, "lr": 0.01},
        ]
    )


def sam(params):
    return optim.SAMWrapper(params, functools.partial(optim.AdamW, lr=0.01))


def quartic(params):
    def closure():
        loss = sum((param - 1).pow(4).sum() for param in params)
        loss.backward()
        return loss

    return closure


@pytest.mark.parametrize("make", [split, sam])
@pytest.mark.parametrize(
    "schedule",
    [
        functools.partial(lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=10),
        functools.partial(lr_scheduler.ExponentialLR, gamma=0.5),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_schedulers_reach_the_inner_optimizers_also_after_a_load(make, schedule):
    params = make_params(SHAPES, "cpu")
    optimizer = make(params)
    scheduler = schedule(optimizer)
    rates = set()
    for _ in range(4):
        optimizer.step(quartic(params))
        optimizer.load_state_dict(optimizer.state_dict())
        scheduler.step()
        inner = [group["lr"] for each in optimizer.optimizers for group in each.param_groups]
        assert inner == scheduler.get_last_lr()
        rates.add(inner[0])
    assert len(rates) == 4


@pytest.mark.parametrize("make", [split, sam])
def test_checkpoints_and_copies_continue_exactly(make):
    def train(optimizer, params):
        for _ in range(3):
            optimizer.zero_grad()
            optimizer.step(quartic(params))
        return flattened(params)

    params = make_params(SHAPES, "cpu")
    optimizer = make(params)
    train(optimizer, params)
    twins = copy.deepcopy(params)
    resumed = make(twins)
    resumed.load_state_dict(optimizer.state_dict())
    copied = copy.deepcopy((optimizer, params))
    expected = train(optimizer, params)
    assert torch.equal(train(resumed, twins), expected)
    assert torch.equal(train(*copied), expected)


def test_a_checkpoint_that_one_child_refuses_changes_no_other():
    optimizer = split(make_params(SHAPES, "cpu"))
    saved = optimizer.state_dict()
    saved["optimizers"][0]["param_groups"][0]["lr"] = 7.0
    saved["optimizers"][1]["param_groups"] = []
    with pytest.raises(ValueError, match="groups"):
        optimizer.load_state_dict(saved)
    assert optimizer.param_groups[0]["lr"] == 0.02


@pytest.mark.parametrize("adaptive", [False, True])
def test_sam_steps_from_here_with_the_gradient_uphill(device, adaptive):
    params = make_params(SHAPES, device, torch.float64)
    start = flattened(params)
    metric = start.abs() if adaptive else 1
    slope = 4 * (start - 1) ** 3 * metric
    uphill = start + 0.3 * metric * slope / slope.norm()
    optimizer = optim.SAMWrapper(params, torch.optim.SGD(params, 0.1), 0.3, adaptive=adaptive)
    loss = optimizer.step(quartic(params))
    assert relative_error(flattened(params), start - 0.4 * (uphill - 1) ** 3) < 1e-12
    assert relative_error(loss, (uphill - 1).pow(4).sum()) < 1e-12


def test_each_group_has_a_ball_that_can_change_and_is_saved():
    def make(params):
        groups = [{"params": params[:1], "ball": 0.01}, {"params": params[1:2]}]
        optimizer = optim.SAMWrapper(groups, torch.optim.SGD, ball=0.02, normalize=False)
        optimizer.add_param_group({"params": params[2:]})
        return optimizer

    params = make_params([(1,)] * 3, "cpu", torch.float64)
    start, first = flattened(params), make(params)
    first.param_groups[1]["ball"] = 0.03
    resumed = make(params)
    resumed.load_state_dict(first.state_dict())
    resumed.step(quartic(params))
    uphill = start + start.new_tensor([0.01, 0.03, 0.02]) * 4 * (start - 1) ** 3
    assert relative_error(flattened(params), start - 4e-3 * (uphill - 1) ** 3) < 1e-12


def test_a_checkpoint_brings_the_meaning_of_its_ball():
    params = make_params(SHAPES, "cpu")
    twins = copy.deepcopy(params)
    first = optim.SAMWrapper(params, torch.optim.SGD, 0.3, adaptive=True, normalize=False)
    resumed = optim.SAMWrapper(twins, torch.optim.SGD)
    resumed.load_state_dict(first.state_dict())
    first.step(quartic(params))
    resumed.step(quartic(twins))
    assert torch.equal(flattened(twins), flattened(params))


@pytest.mark.parametrize("make", [split, sam])
def test_a_change_of_the_state_reaches_the_inner_optimizers(make):
    params = make_params(SHAPES, "cpu")
    optimizer = make(params)
    optimizer.step(quartic(params))
    optimizer.state[params[1]] = entry = dict(optimizer.state[params[1]])
    assert optimizer.optimizers[-1].state[params[1]] is entry
    optimizer.state.clear()
    assert optimizer.state.get(params[0]) is None
    assert not any(inner.state for inner in optimizer.optimizers)


@pytest.mark.parametrize("make", [split, sam])
def test_weights_that_are_loaded_in_mid_run_are_kept(make):
    params = make_params(SHAPES, "cpu")
    optimizer = make(params)
    optimizer.step(quartic(params))
    params[0].data.fill_(3)
    params[1].data = torch.full_like(params[1], 3)
    optimizer.step(quartic(params))
    assert (flattened(params) - 3).abs().max() < 0.2


def test_sam_puts_the_weights_back_if_the_closure_fails():
    params = make_params(SHAPES, "cpu")
    start, outcomes = flattened(params), iter([quartic(params), lambda: 1 / 0])
    with pytest.raises(ZeroDivisionError):
        sam(params).step(lambda: next(outcomes)())
    assert torch.equal(flattened(params), start)


def test_a_closure_that_runs_twice_leaves_the_other_optimizers_one_gradient():
    params = make_params(SHAPES, "cpu")
    expected = params[1] - 0.4 * (params[1] - 1) ** 3
    specs = [
        {"params": params[:1], "optimizer": optim.SAMWrapper},
        {"params": params[1:], "optimizer": torch.optim.SGD, "lr": 0.1},
    ]
    optim.SplitOpt(specs).step(quartic(params))
    assert relative_error(params[1], expected) < 1e-6


def test_grad_scaler_skips_a_split_step_that_overflows():
    params = make_params(SHAPES, "cpu")
    optimizer, scaler, start = split(params), torch.amp.GradScaler("cpu"), flattened(params)
    scaler.scale(params[0].sum() + params[1].sum() * torch.inf).backward()
    scaler.step(optimizer)
    assert torch.equal(flattened(params), start)
    assert not optimizer.state


def test_bad_arguments():
    params = make_params(SHAPES, "cpu")
    spec = {"params": params, "optimizer": optim.AdamW}
    with pytest.raises(ValueError, match="twice"):
        optim.SplitOpt([spec, spec])
    with pytest.raises(ValueError, match="no parameters"):
        optim.SplitOpt([{**spec, "params": []}])
    with pytest.raises(ValueError, match="'optimizer'"):
        optim.SplitOpt([{"params": params}])
    with pytest.raises(TypeError, match="wrapped_optimizer"):
        optim.SAMWrapper(params, "adamw")
    with pytest.raises(ValueError, match="ball"):
        optim.SAMWrapper(params, ball=-1)
    with pytest.raises(ValueError, match="closure"):
        sam(params).step()
    with pytest.raises(ValueError, match="must come first"):
        optim.SplitOpt(
            [
                {"params": params[:1], "optimizer": optim.AdamW},
                {"params": params[1:], "optimizer": optim.PSGDKron, "hessian_approx": True},
            ]
        )
    with pytest.raises(ValueError, match="does not step"):
        optim.SAMWrapper(params, optim.AdamW(params[:1]))
    with pytest.raises(ValueError, match="empty"):
        optim.SAMWrapper(spent := iter(params), optim.AdamW(spent))
    with pytest.raises(ValueError, match="ball differs"):
        optim.SAMWrapper(
            [{"params": params[:1], "ball": 1}, {"params": params[1:]}], optim.AdamW(params)
        )
    for make in (split, sam):
        with pytest.raises(TypeError, match="state_dict"):
            make(params).load_state_dict([])
