import pytest
import torch
from torch.nn import functional

from flatout import ops
from support.ops_tensors import assert_like_float64, assert_second_derivatives, gradients, guarded

pytestmark = pytest.mark.usefixtures("kernels")
METHODS = [{"mode": "nearest"}, {"mode": "bilinear"}, {"mode": "bilinear", "align_corners": True}]
SIZES = [
    {"scale_factor": 2},
    {"scale_factor": (1.7, 0.6)},
    {"scale_factor": (1.7, 0.6), "recompute_scale_factor": True},
    {"size": (1, 31)},
    {"size": (23, 3)},
]


def both(**options):
    return lambda x: ops.interpolate(x, **options), lambda x: functional.interpolate(x, **options)


@pytest.mark.parametrize("size", SIZES, ids=str)
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_up_and_down_forward_and_backward(device, method, size):
    ours, in_torch = both(**method, **size)
    x = guarded(torch.randn(2, 3, 5, 7, device=device))
    result, grad = gradients(ours, x)
    torch.testing.assert_close(result, in_torch(x))
    # Resizing is linear, so torch's forward pass alone says what the gradient must be.
    basis = torch.eye(35, device=device).view(35, 1, 5, 7)
    matrix = in_torch(basis).flatten(1)
    expected = gradients(lambda x: (x.flatten(2) @ matrix).view(result.shape), x)[1]
    torch.testing.assert_close(grad, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(2, 24, 9, 6), (3, 5, 1, 4)])
@pytest.mark.parametrize("method", METHODS, ids=str)
def test_channels_last(device, method, shape, dtype):
    x = torch.randn(shape, device=device).to(dtype, memory_format=torch.channels_last)
    assert_like_float64(*both(scale_factor=4, **method), x)


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_every_pixel_of_a_long_result_is_counted_once(device, method):
    for old, new in ((1000, 3001), (2999, 700)):
        x = torch.ones(1, 1, 1, old, device=device, requires_grad=True)
        ops.interpolate(x, (1, new), **method).sum().backward()
        assert x.grad.sum().item() == pytest.approx(new, abs=0.01)


@pytest.mark.gpu
def test_the_gradient_repeats_bit_for_bit(device):
    x = torch.randn(4, 32, 61, 67, device=device)
    first, second = (gradients(both(size=(256, 250), mode="bilinear")[0], x) for _ in range(2))
    assert torch.equal(first[1], second[1])


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_second_derivatives(device, method):
    assert_second_derivatives(
        *both(scale_factor=2, **method), torch.randn(1, 2, 3, 3, device=device)
    )
