"""Tensors of awkward layouts and values, and comparisons with torch that let nothing slip."""

import math

import torch
from hypothesis import strategies as st

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
DTYPES = (*FLOATS, torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)
NAN, INF = float("nan"), float("inf")
SPECIAL = (NAN, INF, -INF, 0.0, -0.0)


def shapes(least_dims=0, most_dims=4):
    sizes = st.sampled_from([1, 2, 3, 4, 5, 8, 17, 40])
    lists = st.lists(sizes, min_size=least_dims, max_size=most_dims)
    return lists.filter(lambda shape: math.prod(shape) <= 1000).map(tuple)


@st.composite
def tensors(draw, device, shape=None, dtypes=DTYPES, special=SPECIAL):
    """Permuted, sliced, expanded and misaligned tensors of quarters, so that ties are common."""
    shape = draw(shapes()) if shape is None else shape
    dtype = draw(st.sampled_from(dtypes))
    strides, extent = [0] * len(shape), 1
    for dim in draw(st.permutations(range(len(shape)))):
        step = draw(st.sampled_from([1, 1, 1, 2, 0]))
        strides[dim] = extent * step
        extent *= max(shape[dim] * step, 1)
    offset = draw(st.sampled_from([0, 0, 1]))

    generator = torch.Generator().manual_seed(draw(st.integers(0, 1000)))
    storage = torch.randint(-8, 9, (extent + offset,), generator=generator)
    if dtype.is_floating_point:
        storage = storage / 4
        for value in draw(st.lists(st.sampled_from(special), max_size=4)) if special else ():
            storage[torch.rand(len(storage), generator=generator) < 0.05] = value
    return storage.to(dtype).to(device).as_strided(shape, strides, offset)


def dims_of(tensor):
    return st.integers(-max(tensor.ndim, 1), max(tensor.ndim, 1) - 1)


def widened(tensor):
    """A float64 copy on the CPU, where torch is the oracle."""
    return tensor.detach().cpu().double() if tensor.is_floating_point() else tensor.cpu()


def assert_close(actual, expected, roundings=2, atol=1e-6):
    """`expected` may be wider than `actual`. Integers, NaNs and infinities must be equal."""
    actual, expected = actual.detach().cpu(), expected.detach().cpu().to(actual.dtype)
    rtol = roundings * torch.finfo(actual.dtype).eps if actual.is_floating_point() else 0
    torch.testing.assert_close(actual, expected, rtol=rtol, atol=rtol and atol, equal_nan=True)


def assert_identical(actual, expected):
    """The same dtype and values, down to the sign of a zero."""
    actual, expected = actual.cpu(), expected.cpu()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    if actual.is_floating_point():
        assert torch.equal(actual.signbit() & (actual == 0), expected.signbit() & (expected == 0))


def assert_same_layout(actual, expected):
    """The stride of a dimension of size 1 means nothing, and torch's varies by device."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    for size, ours, theirs in zip(actual.shape, actual.stride(), expected.stride(), strict=True):
        assert size <= 1 or ours == theirs, (actual.stride(), expected.stride())


def guarded(tensor):
    """A contiguous copy with NaNs on both sides, which spoil any result that reads them."""
    storage = tensor.new_full((tensor.numel() + 32,), NAN)
    return storage[16:-16].view(tensor.shape).copy_(tensor)


def far_apart(device):
    """An int8 view of shape (3, 8) whose last row lies past 2³¹. Only 24 bytes are ever touched."""
    storage = torch.empty(2**31 + 8, dtype=torch.int8, device=device)
    return storage.as_strided((3, 8), (2**30, 1)).copy_(torch.randint(-9, 9, (3, 8)))


def gradients(function, *inputs):
    """The result, and the gradients of a fixed random weighting of it."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    result = result if isinstance(result, torch.Tensor) else result[0]
    weights = torch.randint(-4, 5, result.shape, generator=torch.Generator().manual_seed(1)) / 4
    return result, *torch.autograd.grad(result, leaves, weights.to(result))


def assert_like_float64(ours, in_torch, *inputs, roundings=4):
    """The result and the gradients, by their norms. The result must have torch's layout too."""
    actual, expected = gradients(ours, *inputs), gradients(in_torch, *map(widened, inputs))
    assert_same_layout(actual[0], in_torch(*inputs))
    for each, wanted in zip(actual, expected, strict=True):
        tolerance = max(roundings * torch.finfo(each.dtype).eps, 2e-5)
        error = (widened(each) - wanted.detach()).norm()
        assert error <= tolerance * max(wanted.norm(), 0.1), (error, wanted.norm())


def assert_second_derivatives(ours, in_torch, *inputs):
    def penalty(function):
        def of_gradient(*leaves):
            result = function(*leaves)
            (grad,) = torch.autograd.grad(result.sin().sum(), leaves[0], create_graph=True)
            return grad

        return of_gradient

    actual, expected = (gradients(penalty(each), *inputs) for each in (ours, in_torch))
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
