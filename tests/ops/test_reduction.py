import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flatout import ops
from support.accuracy import relative_error
from support.ops_tensors import (
    INF,
    NAN,
    assert_close,
    assert_identical,
    assert_same_layout,
    dims_of,
    far_apart,
    gradients,
    guarded,
    tensors,
    widened,
)

pytestmark = pytest.mark.usefixtures("kernels")


def assert_extremes_match(name, x, *arguments):
    actual, expected = getattr(ops, name)(x, *arguments), getattr(torch, name)(x.cpu(), *arguments)
    assert type(actual) is type(expected)
    assert_identical(actual.values, expected.values)
    assert_identical(actual.indices, expected.indices)


@given(st.data(), st.booleans(), st.booleans())
def test_sums_and_means_match_torch(device, data, keepdim, averages):
    x = data.draw(tensors(device))
    name = "mean" if averages and x.is_floating_point() else "sum"
    dims = data.draw(st.none() | st.lists(dims_of(x), unique_by=lambda dim: dim % max(x.ndim, 1)))
    actual = getattr(ops, name)(x, dims, keepdim)
    assert_same_layout(actual, getattr(torch, name)(x, dims, keepdim))
    assert_close(actual, getattr(torch, name)(widened(x), dims, keepdim))


@given(st.data(), st.sampled_from(["max", "min"]), st.booleans())
def test_extremes_match_torch(device, data, name, keepdim):
    x = data.draw(tensors(device))
    assert_extremes_match(name, x, data.draw(dims_of(x)), keepdim)


@pytest.mark.parametrize(
    ("shape", "dim"), [((70_001,), 0), ((3, 9001), 1), ((50_000, 2), 0), ((3000, 33), 0)]
)
def test_long_reductions_of_every_aspect_ratio(device, shape, dim):
    x = guarded(torch.randint(-999, 1000, shape, device=device).float())
    assert_identical(ops.sum(x, dim), x.cpu().sum(dim))
    assert_close(ops.mean(x, dim), widened(x).mean(dim))
    assert_extremes_match("max", x, dim)
    assert_extremes_match("min", x.fill_(INF), dim)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["max", "min"])
@pytest.mark.parametrize(
    ("values", "index"), [([NAN, INF], 0), ([INF, NAN], 1), ([1, NAN, INF, NAN], 1)]
)
def test_the_first_nan_wins(device, name, values, index):
    result = getattr(ops, name)(torch.tensor(values, device=device), 0)
    assert result.values.isnan()
    assert result.indices == index


def test_every_second_column(device):
    x = torch.arange(12.0, device=device).view(3, 4)[:, ::2]
    assert ops.sum(x) == 30
    assert ops.mean(x) == 5
    assert ops.sum(x, 0).tolist() == [12, 18]


@pytest.mark.quick
def test_the_other_forms_of_max_and_min(device):
    x, y = torch.randn(2, 5, 7, device=device)
    assert_identical(ops.max(x.t()), x.max())
    assert_identical(ops.min(x, out=x.new_empty(())), x.min())
    assert_identical(ops.max(x, y), torch.maximum(x, y))


def test_the_input_is_cast_to_dtype_first(device):
    x = torch.full((300,), 1.9, device=device)
    assert_identical(ops.sum(x, dtype=torch.int16), torch.tensor(300, dtype=torch.int16))
    assert_identical(ops.mean(x.long(), dtype=torch.float16), torch.tensor(1.0).half())


def test_offsets_past_32_bits(device):
    x = far_apart(device)
    assert_identical(ops.sum(x, 0), x.cpu().sum(0))
    assert_extremes_match("max", x, 1)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["sum", "mean", "max", "min"])
def test_gradients_match_torch(device, launches, name):
    x = torch.randn(6, 9, device=device)
    actual = gradients(lambda x: getattr(ops, name)(x, 0), x)
    assert launches == ["reduce_kernel"]
    expected = gradients(lambda x: getattr(torch, name)(x, 0), widened(x))
    assert all(relative_error(*pair) < 1e-6 for pair in zip(actual, expected, strict=True))


@pytest.mark.gpu
def test_an_index_past_two_to_the_31(device):
    x = torch.zeros(2**31 + 9, dtype=torch.int8, device=device)
    x[-3] = 5
    assert ops.max(x, 0).indices == 2**31 + 6
    assert ops.sum(x) == 5
