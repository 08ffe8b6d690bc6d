import numpy
import pytest
import torch

import flatout
from flatout import optim
from support.accuracy import relative_error
from support.optim_contract import (
    assert_identical,
    joined,
    make_params,
    state_of,
    through_a_file,
    train,
)

ECC = {"bf16+8": 2**-14.9, "bf16+16": 2**-22, "fp16+8": 2**-17.9, "fp16+16": 2**-23}


def stored_after_a_step(values, *, square=False, **options):
    """What a piece of state holds after `values` were assigned to it."""

    def remember(update, step):
        step.state("kept", kind="square" if square else "mean").value = update
        return update

    param = torch.zeros_like(values)
    param.grad = values
    optimizer = optim.Optimizer([param], remember, lr=0.0, **options)
    optimizer.step()
    return optimizer._read(param, "kept")


@pytest.mark.quick
@pytest.mark.parametrize("ecc", ECC)
def test_ecc_keeps_the_promised_bits(ecc, device, backend):
    values = torch.randn(1500, device=device).mul(3).exp().clamp(1e-4, 6e4)
    values[::2] *= -1
    values[:4] = torch.tensor([0.0, 1.0, 1 - 2**-12, 2 + 2**-10])
    assert ((stored_after_a_step(values, ecc=ecc) - values).abs() <= values.abs() * ECC[ecc]).all()


def test_ecc_uses_the_subnormal_spacing_near_zero(device, backend):
    values = torch.linspace(-2e-7, 2e-7, 100, device=device)
    assert (stored_after_a_step(values, ecc="fp16+8") - values).abs().max() < 2**-25 / 126


@pytest.mark.parametrize(
    ("options", "spacing"),
    [
        ({"state_dtype": torch.bfloat16}, 2**-7),
        ({"ecc": "bf16+8"}, 2**-8 / 127),
        ({"state_dtype": torch.int8}, 2 * (1.001 * 4) ** 0.5 / 127),
    ],
)
def test_rounding_is_unbiased(options, spacing, device, backend):
    values = torch.full((4096,), 1.001, device=device)
    values[::32] = 4.0
    errors = (stored_after_a_step(values, **options).double() - values)[values < 2]
    assert errors.min() < 0 < errors.max()
    assert errors.abs().max() < spacing * 1.01
    assert errors.mean().abs() < spacing / 30


def test_rounding_noise_is_new_for_every_step_tensor_slot_and_seed(device):
    def halfway(update, step):
        for name in ("first", "second"):
            step.state(name).value = 1 + 2**-8
        return update

    patterns = []
    for seed in (0, 1):
        params = make_params([(4096,)] * 2, device, torch.bfloat16)
        optimizer = optim.Optimizer(params, halfway, lr=0.0, seed=seed)
        for step in range(3):
            train(optimizer, params, [step])
            patterns += [optimizer.state[x][n] > 1 for x in params for n in ("first", "second")]
    patterns += [patterns[0].roll(shift) for shift in (1, 2, 32, 1024)]
    correlations = torch.stack(patterns).float().corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 0.07


def test_a_numpy_seed_is_the_same_seed():
    results = []
    for seed in (3, numpy.int64(3)):
        params = make_params([(64,)], "cpu", torch.bfloat16)
        results.append(train(optim.SGD(params, lr=0.1, seed=seed), params, 1))
    assert_identical(*results)


def test_small_updates_reach_bf16_weights_only_with_stochastic_rounding(device):
    means = []
    for stochastic in (True, False):
        param = torch.ones(4096, device=device, dtype=torch.bfloat16)
        param.grad = torch.ones_like(param)
        optimizer = optim.SGD([param], lr=1e-3, stochastic_rounding=stochastic)
        for _ in range(100):
            optimizer.step()
        means.append(param.double().mean().item())
    assert means == [pytest.approx(0.9, abs=1e-3), 1.0]


def test_nan_and_infinity_survive_stochastic_rounding(device, backend):
    full_nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    values = torch.cat([full_nan, torch.tensor([torch.inf, -torch.inf, 0.0])]).repeat(8).to(device)
    stored = stored_after_a_step(values, state_dtype=torch.bfloat16)
    torch.testing.assert_close(stored, values, equal_nan=True)


@pytest.mark.parametrize("scale", [1e-30, 1.0, 1e30])
@pytest.mark.parametrize(("codes", "error"), [(torch.int8, 6e-3), (torch.int4, 0.1)])
def test_squares_in_codes_keep_zeros_and_never_lose_a_positive(
    codes, error, scale, device, backend
):
    values = torch.rand(1101, device=device).square() * scale
    values[0], values[1], values[64:96] = 0, scale * 1e-7, 0
    stored = stored_after_a_step(values, square=True, state_dtype=codes)
    assert torch.equal(stored > 0, values > 0)
    assert relative_error(stored, values) < error


@pytest.mark.parametrize("square", [False, True])
def test_every_4_bit_code_comes_back_from_either_half_of_a_byte(square, device, backend):
    limit = 15 if square else 7
    codes = torch.randint(0 if square else -limit, limit + 1, (1101,), device=device)
    codes[::32] = limit
    values = codes * codes.abs() / limit**2
    stored = stored_after_a_step(
        values, square=square, state_dtype=torch.int4, stochastic_rounding=False
    )
    torch.testing.assert_close(stored, values)


def test_4_bit_roots_are_rounded_without_bias(device, backend):
    values = torch.full((4096,), -((3.25 / 7) ** 2), device=device)
    values[::32] = 1.0
    codes = stored_after_a_step(values, state_dtype=torch.int4)[values < 0].neg().sqrt() * 7
    assert codes.round().unique().tolist() == [3, 4]
    assert codes.mean().item() == pytest.approx(3.25, abs=0.02)


def test_4_bit_adamw_follows_fp32_down_a_noisy_and_badly_scaled_slope(device):
    losses = []
    for codes in (None, torch.int4):
        torch.manual_seed(0)
        param, scales = torch.randn(2048, device=device), torch.randn(2048, device=device).exp()
        optimizer = optim.AdamW([param], lr=0.02, weight_decay=0, state_dtype=codes)
        for _ in range(400):
            param.grad = (param + torch.randn_like(param)) * scales
            optimizer.step()
        losses.append((param.square() * scales).mean().item())
    assert losses[1] < 1.5 * losses[0] < 0.05


@pytest.mark.parametrize("shape", [(3, 64), (5, 7), (1,), (), (0, 32)])
def test_4_bit_state_resumes_exactly_and_converts(shape, device):
    params, twins = (make_params([shape], device) for _ in range(2))
    first = optim.AdamW(params, lr=0.1, state_dtype=torch.int4)
    train(first, params, 2)
    assert first.state[params[0]]["exp_avg"].nbytes == (params[0].numel() + 1) // 2
    resumed = optim.AdamW(params)
    resumed.load_state_dict(through_a_file(first.state_dict()))
    expected = train(optim.AdamW(twins, lr=0.1, state_dtype=torch.int4), twins, 4)
    assert_identical(train(resumed, params, [2, 3]), expected)

    mean = resumed._read(params[0], "exp_avg")
    for codes, keys in ((torch.int8, 5), (torch.int4, 5), (None, 3)):
        resumed.param_groups[0]["state_dtype"] = codes
        resumed.load_state_dict(resumed.state_dict())
        assert len(resumed.state[params[0]]) == keys
        torch.testing.assert_close(resumed._read(params[0], "exp_avg"), mean, rtol=0.05, atol=1e-3)


@pytest.mark.parametrize("damage", ["exp_avg", "exp_avg_4bit_scale"])
@pytest.mark.parametrize("shape", [(3, 64), (5, 7)])
def test_damaged_4_bit_state_is_refused(shape, damage):
    params = make_params([shape], "cpu")
    optimizer = optim.AdamW(params, state_dtype=torch.int4)
    train(optimizer, params, 1)
    saved = optimizer.state_dict()
    good = saved["state"][0].pop(damage)
    for entry in ({}, {damage: good[:, 1:]}, {damage: good[1:]}, {damage: 1}):
        with pytest.raises(ValueError, match="exp_avg"):
            optimizer.load_state_dict({**saved, "state": {0: saved["state"][0] | entry}})
    with pytest.raises(ValueError, match="match"):
        torch.optim.AdamW(params).load_state_dict(saved)


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.bfloat16, {}),
        (torch.float16, {}),
        (torch.bfloat16, {"state_dtype": torch.float32, "stochastic_rounding": False}),
        (torch.float32, {"param_ecc": "bf16+8", "state_dtype": torch.int8}),
        (torch.float32, {"param_ecc": "fp16+16", "ecc": "bf16+16"}),
        (torch.bfloat16, {"state_dtype": torch.int4}),
    ],
)
def test_both_paths_round_alike_and_stay_near_float64(dtype, options, device):
    results = []
    for backend in ("reference", "triton"):
        params = make_params([(37, 41)], device, dtype)
        optimizer = optim.AdamW(params, lr=0.25, **options)
        with flatout.backend(backend):
            train(optimizer, params, 3)
        results.append(optimizer._read(params[0], "param"))
    twins = make_params([(37, 41)], device, torch.float64)
    start = joined(twins)
    expected = train(torch.optim.AdamW(twins, lr=0.25), twins, 3) - start
    assert relative_error(joined(results[1:]) - start, expected) < (
        0.3 if torch.int4 in options.values() else 0.06
    )
    # Different noise would leave most elements a whole step of the format apart.
    assert ((results[0] - results[1]).abs() > 2e-5).float().mean() < 0.02


def test_fp16_parameters_get_fp32_state(device):
    params = make_params([(4,)], device, torch.float16)
    params[0].grad = torch.full_like(params[0], 1e-5)
    optimizer = optim.AdamW(params)
    optimizer.step()
    assert optimizer.state[params[0]]["exp_avg_sq"].min() > 0


def test_param_ecc_narrows_the_model_and_keeps_the_rest(device):
    model = torch.nn.Conv2d(3, 4, 3, device=device).to(memory_format=torch.channels_last)
    exact, strides = model.weight.detach().clone(), model.weight.stride()
    with pytest.raises(ValueError, match="lr"):
        optim.AdamW(
            [{"params": model.weight}, {"params": model.bias, "lr": -1}], param_ecc="bf16+8"
        )
    assert model.weight.dtype is torch.float32

    optimizer = optim.AdamW(model.parameters(), lr=0.0, param_ecc="bf16+16")
    assert (model.weight.dtype, model.weight.stride()) == (torch.bfloat16, strides)
    model(torch.ones(1, 3, 4, 4, device=device, dtype=torch.bfloat16)).sum().backward()
    optimizer.step()
    assert relative_error(optimizer._read(model.weight, "param"), exact) < 1e-6


@pytest.mark.parametrize("library", [torch.optim, optim])
def test_param_ecc_takes_over_an_fp32_run_without_rounding_its_weights(library):
    params = make_params([(40, 9)], "cpu")
    earlier = library.AdamW(params)
    exact = train(earlier, params, 2)
    optimizer = optim.AdamW(params, param_ecc="bf16+16")
    optimizer.load_state_dict(earlier.state_dict())
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, params, 1)
    assert relative_error(joined([optimizer._read(params[0], "param")]), exact) < 1e-6


@pytest.mark.parametrize(
    ("dtype", "state_dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]
)
def test_loading_keeps_a_state_dtype_that_is_not_the_parameters(dtype, state_dtype):
    params = make_params([(40, 9)], "cpu", dtype)
    optimizer, resumed = optim.AdamW(params, state_dtype=state_dtype), optim.AdamW(params)
    train(optimizer, params, 2)
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    assert resumed.state[params[0]]["exp_avg"].dtype is state_dtype
    assert_identical(state_of(resumed), state_of(optimizer))


@pytest.mark.parametrize("options", [{"state_dtype": torch.int8}, {"ecc": "bf16+8"}])
def test_torch_gets_the_moments_of_compressed_state_or_an_error(options):
    params = make_params([(40, 9)], "cpu")
    optimizer, theirs = optim.AdamW(params, **options), torch.optim.AdamW(params)
    train(optimizer, params, 2)
    expected = optimizer._read(params[0], "exp_avg")
    if "ecc" in options:  # The first 16 bits are the moments themselves.
        theirs.load_state_dict(optimizer.state_dict())
        assert relative_error(theirs.state[params[0]]["exp_avg"], expected) < 2**-8
        with pytest.raises(ValueError, match="no format"):
            optimizer.load_state_dict(theirs.state_dict())
    else:
        with pytest.raises(ValueError, match="match"):
            theirs.load_state_dict(optimizer.state_dict())
        assert not theirs.state

    optimizer.param_groups[0].update(state_dtype=None, ecc=None)
    optimizer.load_state_dict(optimizer.state_dict())
    theirs.load_state_dict(optimizer.state_dict())
    assert_identical(theirs.state[params[0]]["exp_avg"], expected)


def test_ecc_weights_with_8_bit_moments_hold_under_7_3_bytes(device):
    params = make_params([(256, 256)], device)
    optimizer = optim.AdamW(params, param_ecc="bf16+8", state_dtype=torch.int8)
    train(optimizer, params, 1)
    held = [params[0], params[0].grad, *optimizer.state[params[0]].values()]
    assert sum(x.untyped_storage().nbytes() for x in held) / params[0].numel() < 7.13


def test_state_is_converted_when_the_format_changes(device):
    params, twins = make_params([(40, 9)], device), make_params([(40, 9)], device)
    start, theirs = joined(params), torch.optim.AdamW(params, lr=0.1)
    train(theirs, params, 2)
    optimizer = optim.AdamW(params, state_dtype=torch.int8)
    optimizer.load_state_dict(through_a_file(theirs.state_dict()))
    assert optimizer.state[params[0]]["exp_avg_sq"].dtype is torch.uint8
    for step, change in enumerate([{"ecc": "bf16+8"}, {"ecc": None, "state_dtype": None}], 2):
        optimizer.param_groups[0].update(change)
        train(optimizer, params, [step])
    assert optimizer.state[params[0]].keys() == {"step", "exp_avg", "exp_avg_sq"}
    expected = train(torch.optim.AdamW(twins, lr=0.1), twins, 4)
    assert relative_error(joined(params) - start, expected - start) < 0.02


@pytest.mark.parametrize("options", [{"ecc": "fp16+8"}, {"state_dtype": torch.float16}])
def test_small_squares_do_not_vanish_in_fp16(options, device, backend):
    param = torch.zeros(1, device=device)
    optimizer = optim.AdamW([param], lr=1e-3, **options)
    for grad in [1e-4] * 5 + [1e-7]:
        param.grad = torch.full_like(param, grad)
        optimizer.step()
    assert -0.006 < param.item() < -0.005


@pytest.mark.parametrize("steps", [0, 1, 2])
def test_loaded_weights_do_not_inherit_the_corrections_of_the_old(steps, device):
    model = torch.nn.ParameterList(make_params([(64,)], device))
    optimizer = optim.SGD(model.parameters(), lr=0.01, param_ecc="bf16+8")
    train(optimizer, model, steps)
    loaded = make_params([(64,)], device, torch.bfloat16, seed=1)
    model.load_state_dict({"0": loaded[0]})
    optimizer.param_groups[0]["lr"] = 0.0
    train(optimizer, model, 1)
    assert_identical(joined([optimizer._read(model[0], "param")]), joined(loaded))


def test_corrections_survive_a_resume_in_either_order_and_an_average(device):
    model = torch.nn.ParameterList(make_params([(64,)], device))
    optimizer = optim.SGD(model.parameters(), lr=0.01, param_ecc="bf16+8", ema_decay=0.5)
    train(optimizer, model, 2)
    saved = [(each, through_a_file(each.state_dict())) for each in (model, optimizer)]
    expected = train(optimizer, model, [2, 3])
    for order in (saved, saved[::-1]):
        for each, checkpoint in order:
            each.load_state_dict(checkpoint)
        train(optimizer, model, [2])
        with optimizer.ema_weights():
            pass
        assert_identical(train(optimizer, model, [3]), expected)


def test_weights_that_are_clamped_after_every_step_keep_their_corrections(device):
    param = torch.ones(1, device=device)
    optimizer = optim.SGD([param], lr=2**-11, param_ecc="bf16+16")
    param.grad = -torch.ones_like(param)
    for _ in range(16):
        optimizer.step()
        param.clamp_(0, 2)
    assert optimizer._read(param, "param").item() == pytest.approx(1 + 2**-7, abs=1e-5)
