import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flatout import ops
from support.ops_tensors import FLOATS, assert_identical, assert_same_layout, gradients, tensors

pytestmark = pytest.mark.usefixtures("kernels")


@given(data=st.data())
def test_any_layout_becomes_contiguous(device, data):
    x = data.draw(tensors(device))
    copy = ops.contiguous(x)
    assert copy.is_contiguous()
    assert (copy is x) == x.is_contiguous()
    assert_identical(copy, x)


@pytest.mark.quick
def test_every_bit_of_a_nan_is_kept(device):
    words = torch.arange(-(2**15), 2**15, 7, dtype=torch.int16, device=device)[:9000].view(90, 100)
    assert torch.equal(ops.contiguous(words.view(torch.bfloat16).t()).view(torch.int16), words.t())


@pytest.mark.quick
def test_channels_last_with_gradients(device, launches):
    x = torch.randn(2, 5, 3, 7, device=device)
    actual = gradients(lambda x: ops.contiguous(x, torch.channels_last), x)
    expected = gradients(lambda x: x.contiguous(memory_format=torch.channels_last), x)
    assert_same_layout(actual[0], expected[0])
    torch.testing.assert_close(actual, expected)
    assert launches == ["map_kernel"]


@given(data=st.data(), dtype=st.sampled_from(FLOATS))
def test_accelerate_reaches_copies_and_casts(device, data, dtype):
    x = data.draw(tensors(device, dtypes=FLOATS))

    def program():
        spaced = torch.zeros(2, *x.shape, 2, dtype=dtype, device=device)
        spaced[..., 1].copy_(x)
        return spaced, x.to(dtype, memory_format=torch.contiguous_format)

    with ops.accelerate("copy"):
        actual = program()
    for each, expected in zip(actual, program(), strict=True):
        assert_identical(each, expected)


@pytest.mark.quick
def test_copies_that_torch_refuses_or_must_resolve_are_left_to_it(device, launches):
    x = torch.arange(6.0, device=device)
    repeated, negated, target = x[:1].clone().expand(6), torch._neg_view(x), torch.zeros_like(x)
    with ops.accelerate("copy"):
        for refused in (
            lambda: x[1:].copy_(x[:-1]),
            lambda: repeated.copy_(x),
            lambda: target.copy_(x[:4]),
        ):
            with pytest.raises(RuntimeError):
                refused()
        assert not launches
        assert target.copy_(negated).tolist() == [0, -1, -2, -3, -4, -5]
        assert target.copy_(x)._version > 1
