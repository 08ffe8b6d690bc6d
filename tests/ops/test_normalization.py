from dataclasses import replace

import pytest
import torch
from torch.nn import functional

from flatout import ops
from support.ops_tensors import (
    assert_like_float64,
    assert_same_layout,
    assert_second_derivatives,
    gradients,
    guarded,
    widened,
)

pytestmark = pytest.mark.usefixtures("kernels")
DTYPES = [torch.float32, torch.bfloat16]
LAYOUTS = [torch.contiguous_format, torch.channels_last]

# Each takes a library, an input, a weight and a bias.
NORMS = {
    "layer_norm": lambda library, x, w, b: library.layer_norm(x, w.shape, w, b),
    "rms_norm": lambda library, x, w, b: library.rms_norm(x, w.shape, w + b, 1e-6),
    "group_norm": lambda library, x, w, b: library.group_norm(x, 2, w, b),
    "batch_norm": lambda library, x, w, b: library.batch_norm(x, None, None, w, b, True),
}


def both(name):
    return lambda *x: NORMS[name](ops, *x), lambda *x: NORMS[name](functional, *x)


def parameters(shape, like):
    return [torch.randn(shape).to(like) for _ in range(2)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "rank"), [((70, 64), 1), ((9, 1001), 1), ((2, 3, 8192), 1), ((5, 3, 7), 2)]
)
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_rows_of_any_width(device, name, shape, rank, dtype):
    x = guarded(torch.randn(shape, device=device).add(0.5).to(dtype))
    assert_like_float64(*both(name), x, *parameters(shape[-rank:], x))


@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_rows_that_lie_across_memory(device, name):
    x = torch.randn(2, 24, 37, device=device).mT
    assert_like_float64(*both(name), x, *parameters(24, x))


def test_more_rows_than_programs(device, monkeypatch, replanned):
    from flatout.ops.normalization import plan

    card = replace(plan.device_facts(device), multiprocessors=1)
    monkeypatch.setattr(plan, "device_facts", lambda _: card)
    x = torch.randn(50, 600, device=device)
    assert_like_float64(*both("layer_norm"), x, *parameters(600, x))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 6, 5, 7), (2, 4, 130, 131)])
@pytest.mark.parametrize("name", ["group_norm", "batch_norm"])
def test_images_in_both_layouts(device, name, shape, layout, dtype):
    x = torch.randn(shape, device=device) + torch.randn(shape[1], 1, 1, device=device)
    x = x.to(dtype, memory_format=layout)
    assert_like_float64(*both(name), x, *parameters(shape[1], x))


@pytest.mark.parametrize("name", ["layer_norm", "group_norm", "batch_norm"])
def test_a_large_mean_does_not_drown_the_variance(device, name):
    x = torch.randn((4, 6) if name == "layer_norm" else (2, 6, 20_000), device=device) + 1e3
    ours, in_torch = both(name)
    inputs = (x, *parameters(6, x))
    error = widened(ours(*inputs)) - in_torch(*map(widened, inputs))
    assert error.abs().max() < 2e-3


@pytest.mark.parametrize("wanted", range(3))
@pytest.mark.parametrize("name", NORMS)
def test_one_gradient_alone(device, name, wanted):
    inputs = [torch.randn(3, 6, 6, device=device), *parameters(6, torch.zeros(1, device=device))]

    def of_one(function):
        return gradients(
            lambda x: function(*inputs[:wanted], x, *inputs[wanted + 1 :]), inputs[wanted]
        )

    torch.testing.assert_close(*map(of_one, both(name)), rtol=1e-4, atol=1e-4)


@pytest.mark.quick
def test_batch_norm_keeps_running_moments_and_uses_them(device):
    results = []
    x = torch.randn(4, 3, 9, device=device) * 2 + 1
    for library in (ops, functional):
        moments = [torch.zeros(3, device=device), torch.ones(3, device=device)]
        for momentum in (0.1, 0.5):
            library.batch_norm(x, *moments, training=True, momentum=momentum)
        frozen = gradients(lambda x, w, f=library.batch_norm, m=moments: f(x, *m, w), x, x[0, :, 0])
        results.append((moments, frozen))
    torch.testing.assert_close(*results)


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("name", NORMS)
def test_autocast_gives_torchs_dtypes(device, name):
    x = torch.randn(3, 6, 6, device=device)
    inputs = (x.bfloat16(), *parameters(6, x))
    with torch.autocast(device.type, torch.bfloat16):
        actual, expected = (gradients(each, *inputs) for each in both(name))
    for each, wanted in zip(actual, expected, strict=True):
        assert_same_layout(each, wanted)
        torch.testing.assert_close(each, wanted, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("name", NORMS)
def test_second_derivatives(device, name):
    x = torch.randn(3, 6, 6, device=device)
    assert_second_derivatives(*both(name), x, *parameters(6, x))
