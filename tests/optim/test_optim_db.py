"""The settings with which torch tests its own optimizers, on every class that Flatout has too."""

import copy

import pytest
import torch

import flatout
from flatout import optim
from support.accuracy import relative_error
from support.optim_contract import joined, make_params, sparsify_grads, through_a_file, train

pytest.importorskip("expecttest")
from torch.testing._internal.common_optimizers import optim_db

SHARED = {x.optim_cls.__name__: x for x in optim_db if x.optim_cls.__name__ in optim.__all__}
SHAPES = [(5, 4), (3, 6)]

pytestmark = [pytest.mark.quick, pytest.mark.parametrize("name", SHARED)]


def settings_of(name, device):
    inputs = SHARED[name].optim_inputs_func(device=device.type)
    assert inputs
    return [x.kwargs for x in inputs]


@pytest.fixture(autouse=True)
def _wide_scalars():
    """torch then keeps its scalar state in float64 too."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.fixture(autouse=True)
def _reference():
    """Each of so many settings would be compiled. Other tests hold the paths to one another."""
    with flatout.backend("reference"):
        yield


def run(name, settings, libraries, device):
    """Three steps with each library in turn, which takes over through a checkpoint."""
    params = make_params(SHAPES, device, torch.float64)
    start, checkpoint = joined(params), None
    for leg, library in enumerate(libraries):
        optimizer = getattr(library, name)(params, **({} if leg else copy.deepcopy(settings)))
        if SHARED[name].only_supports_sparse_grads:
            optimizer.register_step_pre_hook(sparsify_grads)
        if checkpoint is not None:
            optimizer.load_state_dict(checkpoint)
        train(optimizer, params, range(3 * leg, 3 * leg + 3))
        checkpoint = through_a_file(optimizer.state_dict())
    return joined(params) - start, checkpoint["state"]


def test_weights_and_state_follow_torchs_through_checkpoints(name, device):
    for settings in settings_of(name, device):
        expected, their_state = run(name, settings, [torch.optim] * 3, device)
        actual, our_state = run(name, settings, [optim, torch.optim, optim], device)
        # torch's Newton-Schulz is in bf16, and the settings that are tensors may be in fp32.
        limit = 3e-2 if name == "Muon" else 1e-6
        assert relative_error(actual, expected) < limit, settings
        for index, state in their_state.items():
            for key, value in state.items():
                torch.testing.assert_close(our_state[index][key], value, check_dtype=False)


def test_what_torch_refuses_is_refused(name, device):
    cases = SHARED[name].optim_error_inputs_func(device=device.type, dtype=torch.float32)
    refused = [x.optimizer_error_input for x in cases if not issubclass(x.error_type, Warning)]
    assert refused
    for given in refused:
        params = make_params(SHAPES, device) if given.params is None else given.params
        numbers = [given.kwargs.get("lr"), *given.kwargs.get("betas", ())]
        # Only torch's implementations have limits on where a setting may be a tensor, and only
        # its later releases on a finite dampening, which programs may rely on.
        has_tensor = any(torch.is_tensor(x) and x.numel() == 1 for x in numbers)
        if has_tensor or abs(given.kwargs.get("dampening", 0.5) - 0.5) > 0.5:
            optimizer = getattr(optim, name)(params, **given.kwargs)
            assert train(optimizer, params, 1).isfinite().all()
        else:
            with pytest.raises((ValueError, TypeError)):
                getattr(optim, name)(params, **given.kwargs).step()
