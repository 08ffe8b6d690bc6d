import copy
import functools

import pytest
import torch

import flatout
from flatout import optim
from support.accuracy import relative_error
from support.optim_contract import (
    SHAPES,
    assert_identical,
    give_grads,
    joined,
    make_params,
    moves,
    through_a_file,
    train,
)


def test_warmup_scales_whatever_lr_is_set(device, backend):
    param = torch.zeros(1, device=device)
    optimizer, moves = optim.SGD([param], lr=1.0, warmup_steps=3), []
    for step in range(6):
        param.zero_().grad = -torch.ones_like(param)
        optimizer.param_groups[0]["lr"] = 8.0 if step == 1 else 1.0
        optimizer.step()
        moves.append(param.item())
    assert moves == [0.25, 4.0, 0.75, 1.0, 1.0, 1.0]


def test_mars_has_the_papers_factor(device, backend):
    param = torch.zeros(1, device=device)
    optimizer = optim.SGD([param], lr=1.0, momentum=0.75, mars=True, mars_gamma=0.5)
    for grad in (1.0, 3.0):
        param.grad = torch.full_like(param, grad)
        optimizer.step()
        assert param.grad.item() == grad
    first, second = 1 + 1.5 * (1 - 0), 3 + 1.5 * (3 - 1)
    assert param.item() == -(first + 0.75 * first + second)


def test_palm_means_the_same_with_raw_moments(device):
    results = []
    for cls in (optim.AdamW, optim.AdamC):  # The second is checked against HeavyBall.
        params = make_params(SHAPES, device, torch.float64)
        optimizer = cls(params, 0.1, (0.9, 0.5), 1e-30, 0, palm=True)
        results.append(train(optimizer, params, 5))
    assert relative_error(*results) < 1e-12


def test_radam_with_palm_keeps_an_unbiased_square():
    # With a constant gradient, m̂/√v̂ is 1, and what is left of the step is the rectifier.
    param = torch.zeros(1, dtype=torch.float64)
    optimizer, count = optim.RAdam([param], lr=1.0, eps=0, palm=True), 40
    for _ in range(count):
        param.zero_().grad = torch.full_like(param, -3.0)
        optimizer.step()
    beta = 1 - count**-0.8
    limit = 2 / (1 - beta) - 1
    length = limit - 2 * count * beta**count / (1 - beta**count)
    rectifier = ((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)) ** 0.5
    assert param.item() == pytest.approx(rectifier, rel=1e-12)


def test_adamc_measures_each_group_against_its_own_first_lr():
    params = [torch.ones(1, dtype=torch.float64) for _ in range(3)]
    groups = [{"params": params[:1], "lr": 0.5}, {"params": params[1:2]}]
    optimizer = optim.AdamC(groups, lr=0.25, weight_decay=1.0)
    optimizer.add_param_group({"params": params[2:], "lr": 0.125})
    for group in optimizer.param_groups:
        group["lr"] /= 2
        group["params"][0].grad = torch.zeros_like(params[0])
    optimizer.step()
    assert joined(params).tolist() == [1 - lr / 4 for lr in (0.5, 0.25, 0.125)]


@pytest.mark.quick
def test_all_options_at_once_agree_on_both_paths(device):
    options = {"caution": True, "cautious_weight_decay": True, "mars": True, "palm": True}
    options |= {"gradient_clipping": "global_rms", "update_clipping": "a_law", "ema_decay": 0.5}
    results = []
    for backend in ("reference", "triton"):
        params = make_params([(50, 45), (3,)], device)
        optimizer = optim.AdamW(params, 0.1, max_grad_norm=60.0, warmup_steps=1, **options)
        with flatout.backend(backend):
            results.append((train(optimizer, params, 3), optimizer.state_dict()["state"]))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_the_weight_average_is_swapped_in_and_out_exactly(device):
    params = make_params(SHAPES, device)
    average = joined(params)
    optimizer = optim.ADOPT(params, lr=0.1, ema_decay=0.75, param_ecc="bf16+16")
    for step in range(4):
        train(optimizer, params, [step])
        average = 0.75 * average + 0.25 * joined(optimizer._read(x, "param") for x in params)
    before = copy.deepcopy((params, optimizer.state_dict()["state"]))
    with optimizer.ema_weights():
        assert relative_error(joined(optimizer._read(x, "param") for x in params), average) < 1e-6
        with pytest.raises(RuntimeError, match="ema_weights"):
            optimizer.step()
    assert_identical((params, optimizer.state_dict()["state"]), before)
    with pytest.raises(ValueError, match="ema_decay"), optim.SGD(params).ema_weights():
        pass


def test_stepping_in_backward_frees_gradients_and_changes_nothing_else(device, backend):
    results = []
    for in_backward in (False, True):
        params = make_params([(6, 6), (6,)], device, torch.bfloat16)
        optimizer = optim.AdamW(params[:1], lr=0.1)
        hooks = optimizer.step_in_backward() if in_backward else None
        optimizer.add_param_group({"params": params[1:], "lr": 0.3})
        for step in range(3):
            if hooks is not None and step == 2:
                hooks.remove()
            (params[0] @ params[1]).tanh().sum().backward()
            assert [param.grad is None for param in params] == [in_backward and step < 2] * 2
            optimizer.step()
            optimizer.zero_grad()
        results.append(joined(params))
    assert_identical(*results)


def test_a_global_norm_cannot_be_taken_in_backward():
    optimizer = optim.AdamW(make_params(SHAPES, "cpu"), max_grad_norm=1.0)
    with pytest.raises(ValueError, match="all gradients at once"):
        optimizer.step_in_backward()


@pytest.mark.parametrize("name", ["SFAdamW", "MSAMLaProp"])
def test_the_mode_is_saved_and_switching_is_idempotent(name, device):
    params = make_params(SHAPES, device)
    optimizer = getattr(optim, name)(params, lr=0.1)
    training = train(optimizer, params, 4)
    optimizer.eval()
    evaluating = joined(params)
    assert relative_error(evaluating, training) > 1e-3

    copies = copy.deepcopy(params)
    resumed = getattr(optim, name)(copies)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    resumed.eval().eval()
    assert_identical(joined(copies), evaluating)
    give_grads(copies, 0)
    with pytest.raises(RuntimeError, match="eval mode"):
        resumed.step()
    resumed.train().train()
    assert relative_error(joined(copies), training) < 1e-6


def test_the_trained_weights_survive_whatever_is_done_inside_ema_weights():
    params = make_params(SHAPES, "cpu")
    optimizer = optim.SFAdamW(params, lr=0.1, ema_decay=0.5)
    trained, saved = train(optimizer, params, 2), copy.deepcopy(optimizer.state_dict())
    load = functools.partial(optimizer.load_state_dict, saved)
    with optimizer.ema_weights():
        for call in (optimizer.state_dict, optimizer.eval, load, lambda: copy.deepcopy(optimizer)):
            with pytest.raises(RuntimeError, match="inside ema_weights"):
                call()
        params[0].data = params[0].data.clone()  # As moving the model does.
    assert_identical(joined(params), trained)


def test_a_parameter_unfrozen_after_step_in_backward_trains(device):
    param = torch.nn.Parameter(torch.ones(2, device=device), requires_grad=False)
    with optim.SGD([param], lr=1.0).step_in_backward():
        assert not param.requires_grad
        param.requires_grad_().sum().backward()
    assert (param.tolist(), param.grad) == ([0, 0], None)


def test_step_in_backward_refuses_a_scaler_and_a_late_global_norm():
    param = torch.ones(2, requires_grad=True)
    optimizer, scaler = optim.SGD([param]), torch.amp.GradScaler("cpu")
    with optimizer.step_in_backward():
        scaler.scale(param.sum()).backward()
        with pytest.raises(RuntimeError, match="GradScaler"):
            scaler.step(optimizer)
        optimizer.param_groups[0]["max_grad_norm"] = 1.0
        with pytest.raises(ValueError, match="all gradients at once"):
            param.sum().backward()


def test_schedule_free_evaluates_the_average_while_a_scheduler_moves_the_betas(device, backend):
    params = make_params([(5,)], device)
    optimizer = optim.SFAdamW(params)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.5, total_steps=7)
    z, weighted, weights = joined(params), 0, 0
    for sign in (1, 1, -1, 1, 1):  # With gradients of one size, g/√v is their sign.
        params[0].grad = torch.full_like(params[0], sign)
        lr = optimizer.param_groups[0]["lr"]
        optimizer.step()
        scheduler.step()
        z = z - lr * sign
        weighted, weights = weighted + z * lr**2, weights + lr**2
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.eval()
        assert relative_error(joined(params), weighted / weights) < 1e-6
        optimizer.train()


@pytest.mark.parametrize("name", ["SFAdamW", "MSAMLaProp"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_weights_loaded_in_mid_run_are_trained_on(name, mode, device):
    results = []
    for shift in (0, 5):
        params = make_params(SHAPES, device)
        optimizer = getattr(optim, name)(params, lr=0.1)
        train(optimizer, params, 3)
        getattr(optimizer, mode)()
        params[0].data[0] += shift  # No version counter sees this.
        train(optimizer.train(), params, [3, 4])
        optimizer.eval()
        params[0].data[0] -= shift
        results.append(joined(params))
    assert relative_error(*results) < 1e-5


def test_hyperball_keeps_the_norm_of_weights_loaded_in_mid_run(device, backend):
    params = make_params(SHAPES[:1], device)
    optimizer = optim.HyperBallAdamW(params, lr=0.1)
    size = train(optimizer, params, 1).norm().item()
    params[0].data.mul_(3)
    assert train(optimizer, params, [1]).norm().item() == pytest.approx(3 * size, rel=1e-5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_z_keeps_the_steps_that_rounding_takes_from_the_weights(dtype, device, backend):
    param = torch.ones(1, device=device, dtype=dtype)
    last_place, param.grad = torch.finfo(dtype).eps, -torch.ones_like(param)
    optimizer = optim.MSAMLaProp(
        [param], lr=last_place / 4, sam_step_size=0, stochastic_rounding=False
    )
    for _ in range(4):
        optimizer.step()
    assert param.item() == 1 + last_place


def test_ademamix_stays_bounded_when_v_fades_before_the_slow_average():
    params = make_params([(8,)], "cpu")
    optimizer = optim.AdEMAMix(params, lr=1.0, betas=(0.5, 0.5, 0.99))
    train(optimizer, params, 3)
    assert moves(optimizer, params, range(40), scale=0).max() < 7
