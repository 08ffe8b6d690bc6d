import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from flatout import ops
from flatout.ops.elementwise import api
from flatout.ops.layout import describe
from support.accuracy import relative_error
from support.ops_tensors import (
    FLOATS,
    SPECIAL,
    assert_close,
    assert_identical,
    assert_same_layout,
    far_apart,
    gradients,
    guarded,
    shapes,
    tensors,
    widened,
)

UNARY = ["abs", "neg", "reciprocal", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh", "sigmoid"]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "fmax", "fmin"]
pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.parametrize("dtype", FLOATS[:2])
@pytest.mark.parametrize("name", UNARY)
def test_unary_functions_are_accurate_over_the_whole_range(device, name, dtype):
    magnitudes = torch.logspace(-37, 37, 1000) * torch.tensor([1, -1]).repeat(500)
    x = torch.cat([torch.tensor(SPECIAL), magnitudes, torch.randn(1043) * 20]).to(device, dtype)
    assert_close(getattr(ops, name)(x), getattr(torch, name)(widened(x)), roundings=3, atol=2e-38)


@pytest.mark.quick
@pytest.mark.parametrize("name", BINARY)
def test_binary_functions_on_every_pair_of_special_values(device, name):
    x = torch.tensor([*SPECIAL, 1.5, -3.0, 1e-40], device=device)
    assert_close(getattr(ops, name)(x[:, None], x), getattr(torch, name)(x[:, None], x), 0)


@pytest.mark.parametrize("name", ["neg", "abs", "sqrt", "sin", "tanh"])
def test_zeros_keep_torchs_signs(device, name):
    x = torch.tensor([0.0, -0.0], device=device)
    assert_identical(getattr(ops, name)(x), getattr(torch, name)(x))


@given(st.data(), st.sampled_from(["sqrt", "abs", "neg"]))
def test_unary_layouts_and_dtypes_match_torch(device, data, name):
    x = data.draw(tensors(device))
    assume(x.dtype != torch.bool or name == "sqrt")
    actual, expected = getattr(ops, name)(x), getattr(torch, name)(x)
    assert_same_layout(actual, getattr(torch, name)(x) if x.is_cuda else abs_like(x, actual))
    assert_close(actual, expected)


def abs_like(x, result):
    """On the CPU torch copies an input to promote it, which changes the strides of the result."""
    return torch.abs(same_strides_as(x, result.dtype))


def same_strides_as(x, dtype):
    storage = torch.ones(x.untyped_storage().nbytes(), dtype=dtype, device=x.device)
    return storage.as_strided(x.shape, x.stride())


@settings(max_examples=50)
@given(st.data(), shapes(), st.sampled_from(BINARY))
def test_binary_layouts_broadcasts_and_promotions_match_torch(device, data, shape, name):
    def operand():
        kept = shape[data.draw(st.integers(0, len(shape))) :] if data.draw(st.booleans()) else shape
        sizes = tuple(data.draw(st.sampled_from([size, size, size, 1])) for size in kept)
        return data.draw(tensors(device, sizes))

    x, y = operand(), operand()
    assume([x.dtype, y.dtype].count(torch.bool) < (1 if name == "sub" else 2))
    actual, expected = getattr(ops, name)(x, y), getattr(torch, name)(x, y)
    assert actual.dtype == expected.dtype
    assert_close(actual, expected)
    assert_same_layout(actual, torch.mul(*(same_strides_as(each, actual.dtype) for each in (x, y))))


@pytest.mark.parametrize("dtype", [torch.float16, torch.int32])
@pytest.mark.parametrize("number", [1, 16, -2.5, True])
def test_numbers_and_alpha(device, dtype, number):
    x = torch.arange(-5, 7, device=device).to(dtype)
    for name, options in [("add", {"alpha": 3}), ("mul", {}), ("div", {"rounding_mode": None})]:
        expected = getattr(torch, name)(x, number, **options)
        torch.testing.assert_close(getattr(ops, name)(x, number, **options), expected)


def test_a_0d_tensor_does_not_promote(device):
    x = torch.ones(4, dtype=torch.float16, device=device)
    assert_identical(ops.add(x, torch.tensor(2.0, device=device)), x * 3)


@pytest.mark.parametrize("shape", [(130, 67), (1, 9001), (3, 9, 2, 33)])
def test_many_tiles_of_mixed_layouts(device, shape):
    x = guarded(torch.randn(shape, device=device))
    y = guarded(torch.randn(shape[::-1], device=device).half()).permute(*range(x.ndim)[::-1])
    assert_identical(ops.sub(x, y), x - y)
    assert_identical(ops.fmax(y, x), torch.fmax(y, x))


@pytest.mark.parametrize("length", [1025, 2047, 2049])
def test_odd_rows_start_at_every_alignment(device, length):
    x, row = torch.randn(9, length, device=device), torch.randn(length, device=device)
    out = guarded(x)
    assert_identical(ops.add(out, guarded(row), out=out), x + row)
    assert out._base.isnan().sum() == 32


def test_offsets_past_32_bits(device):
    x = far_apart(device)
    assert_identical(ops.add(x, x), x.cpu() * 2)


@pytest.mark.parametrize("name", ["sqrt", "sin", "add", "fmax", "div"])
def test_gradients_match_torch(device, launches, name):
    inputs = [torch.rand(6, 9, device=device).t() + 1, torch.rand(6, device=device) + 1]
    inputs = inputs[: 1 + (name in BINARY)]
    actual = gradients(getattr(ops, name), *inputs)
    assert launches == ["map_kernel"]
    expected = gradients(getattr(torch, name), *map(widened, inputs))
    assert all(relative_error(*pair) < 1e-6 for pair in zip(actual, expected, strict=True))


def test_auto_leaves_only_one_long_dense_run_to_eager(device):
    def has_plan(name, *tensors):
        return api._plan(name, tensors[0].dtype, True, *map(describe, tensors)) is not None

    x = torch.empty(2048, 2048, device=device)
    assert not has_plan("add", x, x)
    assert has_plan("add", x[:256], x[:256])
    assert not has_plan("sin", x.t())
    assert has_plan("add", x, x.t())
    assert has_plan("add", x, x.half())
    assert has_plan("sin", x.half())
