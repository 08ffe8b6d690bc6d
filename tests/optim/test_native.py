"""The loops in C that step CPU tensors. The contract runs on them too, less optimised."""

import functools
from unittest import mock

import pytest
import torch

import flatout
from flatout import optim
from flatout.optim import rules
from flatout.optim.executor.native import NativeRunner
from flatout.optim.executor.reference import ReferenceRunner
from flatout.runtime import native
from support.accuracy import relative_error
from support.c_compiler import AS_SHIPPED, building_with, threads
from support.optim_contract import (
    assert_identical,
    give_grads,
    joined,
    make_params,
    state_of,
    train,
)

# Several threads' worth, with ends inside a block, a span of scales and a vector.
SHAPES = [(131, 257), (), (0, 3), (1024,), (33,)]
STORAGES = {
    "fp32": (torch.float32, {"max_grad_norm": 1.0, "caution": True}),
    "fp64": (torch.float64, {"update_clipping": "rms"}),
    "bf16": (torch.bfloat16, {}),
    "fp16+16": (torch.float16, {"param_ecc": "fp16+16", "ecc": "fp16+8"}),
    "8-bit": (torch.bfloat16, {"param_ecc": "bf16+8", "state_dtype": torch.int8}),
    "4-bit": (torch.float32, {"state_dtype": torch.int4}),
}


def runners(optimizer):
    return {type(x._runner) for plan in optimizer._stepper.plans.values() for x in plan.batches}


def trained(dtype, options, runner=NativeRunner):
    params = make_params(SHAPES, "cpu", dtype)
    start = joined(params)
    optimizer = optim.AdamW(params, lr=0.1, **options)
    moved = train(optimizer, params, 3) - start
    assert runners(optimizer) == {runner}
    return moved, state_of(optimizer)


@pytest.mark.parametrize("storage", STORAGES)
def test_the_bits_depend_on_neither_threads_nor_vectors(storage):
    with building_with(["-O0"]):
        expected = trained(*STORAGES[storage])
    with building_with(AS_SHIPPED):
        for count in (1, 3):
            with threads(count):
                assert_identical(trained(*STORAGES[storage]), expected)


@pytest.mark.quick
@pytest.mark.parametrize("storage", STORAGES)
def test_the_loops_round_as_the_reference_does(storage):
    moved, _ = trained(*STORAGES[storage])
    with flatout.backend("reference"):
        expected, _ = trained(*STORAGES[storage], ReferenceRunner)
    # Other noise would leave an error of 1e-2 in the 16-bit formats.
    assert relative_error(moved, expected) < {"fp32": 1e-6, "fp64": 1e-14}.get(storage, 1e-3)


def keep_and_replace(update, step):
    """Puts the gradient in a state, and moves nothing."""
    step.state("kept").value = update
    return update * 0


def kept(values, dtype):
    param = torch.zeros_like(values).requires_grad_()
    param.grad = values
    settings = {"lr": 0.0, "state_dtype": dtype, "stochastic_rounding": False}
    optimizer = optim.Optimizer([param], keep_and_replace, **settings)
    with building_with(AS_SHIPPED):
        optimizer.step()
    assert runners(optimizer) == {NativeRunner}
    return optimizer.state[param]["kept"].detach()


def assert_same_numbers(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() & ~actual.isnan(), expected.signbit() & ~actual.isnan())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_float_converts_as_in_torch(dtype):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    assert_same_numbers(kept(every, torch.float32), every.float())

    wide = every.double()
    ties = ((wide[:-1] + wide[1:]) / 2).float()
    beside = [ties.nextafter(ties * factor) for factor in (0, 2)]
    limits = torch.tensor([65519.99, 65520.0, 1e30, torch.finfo().max, 1e-40])
    values = torch.cat([every.float(), ties, *beside, limits, -limits])
    assert_same_numbers(kept(values, dtype), values.to(dtype))


@pytest.mark.parametrize("storage", ["fp32", "bf16"])
def test_nothing_is_written_beside_a_parameter(storage):
    dtype, options = STORAGES[storage]
    whole = torch.ones(3000, dtype=dtype)
    param = whole[1:1030].requires_grad_()
    with building_with(AS_SHIPPED):
        train(optim.AdamW([param], lr=0.5, **options), [param], 2)
    assert (param != 1).any()
    assert (whole[0] == 1) & (whole[1030:] == 1).all()


@pytest.mark.parametrize("path", ["auto", "reference"])
def test_state_may_move_to_shared_memory(path):
    """As when a tensor is put in a queue to another process."""
    results = []
    for is_shared in (False, True):
        params = make_params([(8,)] * 2, "cpu")
        optimizer = optim.AdamW(params)
        with flatout.backend(path):
            train(optimizer, params, 2)
            for tensor in optimizer.state[params[1]].values() if is_shared else ():
                tensor.untyped_storage().share_memory_()
            results.append((train(optimizer, params, [2, 3]), state_of(optimizer)))
    assert_identical(*results)


@pytest.mark.parametrize(("compiler", "reason"), [("absent", "no C compiler"), ("false", "failed")])
def test_without_a_working_compiler_pytorch_takes_the_step(compiler, reason, monkeypatch):
    expected, _ = trained(torch.float32, {})
    monkeypatch.setenv("CC", compiler)
    with building_with(AS_SHIPPED):
        moved, _ = trained(torch.float32, {}, ReferenceRunner)
        assert reason in native.why_no_builds()
    assert relative_error(moved, expected) < 1e-6


def test_a_changed_setting_or_size_builds_nothing():
    step = functools.partial(optim.SGD, momentum=0.9)
    params = make_params([(5,)], "cpu")
    train(step(params), params, 1)
    params = make_params([(7, 3), (2000,)], "cpu")
    with mock.patch("subprocess.run", side_effect=AssertionError):
        train(step(params, lr=0.5), params, 2)


def test_a_rule_with_a_logarithm_of_each_element_stays_in_pytorch():
    params = make_params([(5,)], "cpu")
    optimizer = optim.Optimizer(params, lambda update, _: rules.log1p(abs(update)), lr=0.1)
    give_grads(params, 0)
    optimizer.step()
    assert runners(optimizer) == {ReferenceRunner}
