import subprocess
import sys

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flatout import ops
from flatout.ops.indexing import plan
from flatout.runtime.device import synchronize
from flatout.runtime.faults import raise_pending_fault
from support.ops_tensors import (
    assert_identical,
    assert_same_layout,
    far_apart,
    gradients,
    shapes,
    tensors,
)

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def unchecked_on_the_host(monkeypatch, replanned):
    """In the interpreter every index is on the host, so the device's path must be forced."""
    monkeypatch.setattr(plan, "is_on_host", lambda index: False)


@given(st.data(), shapes(least_dims=1), st.booleans())
def test_any_layout_and_choice_of_dimensions_matches_torch(device, data, shape, on_host):
    x = data.draw(tensors(device, shape))
    picked = data.draw(st.sampled_from([(3,), (7,), (20,), (2, 3)]))
    dims = data.draw(st.sets(st.integers(0, x.ndim - 1), min_size=1))
    indices = tuple(
        torch.randint(-size, size, picked, device="cpu" if on_host else device)
        if dim in dims
        else slice(None)
        for dim, size in enumerate(shape)
    )
    actual = ops.index(x, indices)
    assert_identical(actual, x[indices])
    assert_same_layout(actual, x[indices])


@pytest.mark.quick
@pytest.mark.parametrize(
    "indices",
    [
        [2, -1],
        [],
        torch.tensor(1),
        torch.tensor([1, 0], dtype=torch.int32),
        (..., [0, 4]),
        (1, None, slice(1, None, 2), [3, 3]),
        (torch.tensor([[0], [2]]), ..., torch.tensor([1, 2, 3])),
        (slice(1), 2),
        range(2, 0, -1),
        numpy.array([[2, -1]], dtype=numpy.int16),
        [numpy.int64(1), 0],
        (numpy.int32(1), ..., (0, 4)),
        (torch.tensor(-1), [[0], [3]], [1, 2]),
    ],
    ids=str,
)
def test_lists_slices_and_broadcasts(device, indices):
    x = torch.randn(3, 4, 5, device=device)
    assert_identical(ops.index(x, indices), x[indices])


@pytest.mark.parametrize(
    "dtype",
    [torch.float64, torch.complex64, torch.complex128, torch.float8_e4m3fn, torch.bool, torch.int8],
)
def test_any_dtype(device, launches, dtype):
    x = torch.randn(11, 50, 50, device=device).to(dtype)
    actual = ops.index(x, [4, -2, 4])
    assert launches == ["gather_kernel"]
    assert actual.dtype == dtype
    assert torch.equal(actual.view(torch.uint8), x.view(torch.uint8)[[4, -2, 4]])


def test_negative_indices_count_from_the_end(device):
    x = torch.randn(11, 3, device=device)
    assert_identical(ops.index(x, torch.tensor([-1, -11, 0], device=device)), x[[10, 0, 0]])
    x = torch.randn(1, 64, 768, device=device)
    assert_identical(ops.index(x, (slice(None), [-1])), x[:, 63:])


@pytest.mark.quick
@pytest.mark.parametrize("count", [1, 30])
@pytest.mark.parametrize("bad", [11, -12])
def test_a_bad_index_on_the_host_raises_at_once(device, backend, launches, bad, count):
    with pytest.raises(IndexError, match=str(bad)):
        ops.index(torch.ones(11, 2, device=device), torch.tensor([bad] * count))
    assert not launches


@pytest.mark.quick
@pytest.mark.usefixtures("unchecked_on_the_host")
@pytest.mark.parametrize("bad", [11, -12, 2**32 + 1])
def test_a_bad_index_on_the_device_gives_nan_and_raises_later(device, bad):
    x = torch.ones(3, 11, device=device, requires_grad=True)
    indices = (torch.tensor([0, 1], device=device), torch.tensor([3, bad], device=device))
    message = f"ops.index got the index {bad} for dimension 1, whose size is 11"
    with pytest.raises(IndexError, match=message):
        ops.index(x, indices, validate=True)

    result = ops.index(x, indices)
    result.sum().backward()
    assert result[0] == 1
    assert result[1].isnan()
    assert x.grad.nonzero().tolist() == [[0, 3]]
    synchronize(device)
    with pytest.raises(IndexError, match=message):
        ops.index(x, [0])
    assert ops.index(x, indices[0], validate=True).sum() == 22


@pytest.mark.usefixtures("unchecked_on_the_host")
@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float16, torch.float64, torch.complex64, torch.float8_e4m3fn],
    ids=str,
)
def test_a_bad_index_gives_nan_in_every_dtype_that_has_one(device, dtype):
    result = ops.index(torch.ones(5, 3).to(device, dtype), torch.tensor([4, 5], device=device))
    assert result.cpu().to(torch.complex128).isnan().tolist() == [[False] * 3, [True] * 3]
    synchronize(device)
    with pytest.raises(IndexError, match="index 5"):
        raise_pending_fault()


@pytest.mark.usefixtures("unchecked_on_the_host")
@pytest.mark.parametrize("dtype", [torch.int64, torch.uint8, torch.bool], ids=str)
def test_validating_spares_the_device_in_other_dtypes(device, dtype):
    x = torch.ones(5, 3, dtype=dtype, device=device)
    with pytest.raises(IndexError, match="index 5"):
        ops.index(x, torch.tensor([4, 5], device=device), validate=True)
    assert ops.index(x, torch.tensor([4], device=device)).all()


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["ops.index(x.long(), ids)", "with ops.accelerate(): x[ids]"])
def test_a_bad_index_is_fatal_as_in_torch_without_nan_or_under_accelerate(call):
    program = (
        "import torch; from flatout import ops\n"
        "x, ids = torch.ones(5, 4096).cuda(), torch.tensor([4, 7]).cuda()\n"
        f"{call}\n"
        "torch.cuda.synchronize(); print('went on')"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode
    assert "went on" not in done.stdout
    assert "device-side assert" in done.stderr
    assert "index 7 for dimension 0, whose size is 5" in done.stderr


def test_offsets_past_32_bits(device):
    x = far_apart(device)
    assert_identical(ops.index(x, [2, 0]), x.cpu()[[2, 0]])


@pytest.mark.quick
@pytest.mark.parametrize("indices", [[1, -1, 1], (slice(1, None), [0, 0]), ([0, 1], ..., [2, -2])])
def test_gradients_match_torch(device, indices):
    x = torch.randn(4, 5, 3, device=device)
    assert_identical(
        gradients(lambda x: ops.index(x, indices), x)[1], gradients(lambda x: x[indices], x)[1]
    )
