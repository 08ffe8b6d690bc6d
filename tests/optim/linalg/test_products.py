import pytest
import torch

from flatout.optim.linalg.products import (
    empty_padded,
    gram,
    multiply_along,
    multiply_axes,
    product,
)
from support.accuracy import relative_error

SPLIT_ERROR = 2e-5


def masked(stack, triangle):
    return {None: stack, "upper": stack.triu(), "lower": stack.tril()}[triangle].double()


@pytest.mark.parametrize("shape", [(2, 150, 70, 130), (1, 1, 40, 9), (3, 33, 1, 17), (1, 9, 9, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_products_of_any_size_and_layout(backend, device, shape, transposed):
    count, rows, depth, columns = shape
    left = torch.randn(count, rows, depth + 3, device=device)[:, :, 3:]
    right = torch.randn(count, columns, depth, device=device).mT
    out = torch.full((count, rows, columns), torch.nan, device=device)
    out = out.mT.contiguous().mT if transposed else out
    product(left, right, out=out, alpha=0.5)
    assert relative_error(out, 0.5 * left.double() @ right.double()) < SPLIT_ERROR


@pytest.mark.parametrize(
    "triangles", [("upper", None), (None, "upper"), ("lower", "upper"), ("upper", "upper")]
)
def test_only_the_named_triangles_are_read(backend, device, triangles):
    side = 200 if device.type == "cuda" else 136  # Two tiles either way.
    left, right = torch.randn(2, 1, side, side, device=device)
    expected = masked(left, triangles[0]) @ masked(right, triangles[1])
    for operand, triangle in zip((left, right), triangles, strict=True):
        operand[masked(operand, triangle) == 0] = torch.nan
    assert relative_error(product(left, right, triangles=triangles), expected) < SPLIT_ERROR


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_symmetric_product_with_a_polynomial_epilogue(kernels, device, dtype):
    x = empty_padded(torch.empty(2, 0, dtype=dtype, device=device), 270, 50).normal_()
    addend = product(x, x.mT, symmetric=True)
    result = product(x, x.mT, alpha=0.5, addend=addend, beta=-2, diagonal=30, symmetric=True)
    expected = -1.5 * x.double() @ x.double().mT + 30 * torch.eye(270, device=device)
    assert relative_error(result, expected) < (SPLIT_ERROR if dtype == torch.float32 else 1e-3)
    assert torch.equal(result[:, 128:, :128], result[:, :128, 128:].mT)


@pytest.mark.quick
def test_a_zero_weight_leaves_its_matrix_alone(backend, device):
    left, right = torch.randn(2, 3, 20, 20, device=device)
    left[1] = torch.nan
    weights = torch.tensor([2.0, 0.0, -1.0], device=device)
    expected = right + weights[:, None, None] * (left.nan_to_num() @ right)
    product(left, right, out=right, addend=right, weights=weights)
    assert relative_error(right, expected) < SPLIT_ERROR


def test_overflowing_entries_keep_the_addend(backend, device):
    x, total = torch.ones(1, 16, 16, device=device), torch.ones(1, 16, 16, device=device)
    x[0, 0] = 1e30
    product(x, x.mT, out=total, addend=total, symmetric=True, keep_finite=True)
    assert total[0, 0, 0] == 1
    assert total[0, 1, 1] == 17


@pytest.mark.parametrize("axis", range(3))
def test_every_axis_of_a_tensor(backend, device, axis):
    x = torch.randn(2, 9, 3, 11, device=device)
    factor = torch.randn(2, x.shape[axis + 1], x.shape[axis + 1], device=device)
    vectors = x.double().movedim(axis + 1, 1).flatten(2)
    assert relative_error(gram(x, axis), vectors @ vectors.mT) < SPLIT_ERROR
    multiply_along(x, axis, factor)
    assert (
        relative_error(x.movedim(axis + 1, 1).flatten(2), factor.double() @ vectors) < SPLIT_ERROR
    )


@pytest.mark.parametrize(
    ("shape", "triangle"), [((2, 19, 9), None), ((2, 140, 24), "upper"), ((2, 24, 140), "lower")]
)
def test_both_sides_of_a_matrix(backend, device, shape, triangle):
    x = torch.randn(shape, device=device)
    left, right = (torch.randn(len(x), side, side, device=device) for side in shape[1:])
    expected = masked(left, triangle) @ x.double() @ masked(right, triangle).mT
    multiply_axes(x, {0: left, 1: right}, triangle)
    assert relative_error(x, expected) < SPLIT_ERROR


@pytest.mark.quick
def test_a_long_sum_is_cut_into_pieces(device):
    x, addend = torch.randn(2, 12, 20_000, device=device), torch.ones(2, 12, 12, device=device)
    expected = 2 * x.double() @ x.double().mT + 1
    assert relative_error(gram(x, 0, alpha=2, addend=addend), expected) < SPLIT_ERROR
