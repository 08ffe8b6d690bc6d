import pytest
import torch
from torch.optim._muon import _zeropower_via_newtonschulz as torch_iteration

from flatout.optim.linalg.newton_schulz import COEFFICIENT_SETS, orthogonalize
from support.accuracy import relative_error
from support.matrix_problems import through_singular_values, with_spectrum

HALF_PRECISION_ERROR = 1e-2


@pytest.mark.parametrize("shape", [(40, 40), (2, 150, 37), (2, 1, 20, 140), (1, 9), (9, 1), (1, 1)])
def test_any_shape(backend, device, shape):
    x = torch.randn(shape, device=device)
    result = orthogonalize(x)
    assert result.is_contiguous()
    assert relative_error(result, through_singular_values(x)) < HALF_PRECISION_ERROR


@pytest.mark.quick
@pytest.mark.parametrize("coefficients", [*COEFFICIENT_SETS, (1.5, -0.5, 0), [(2, -1.5, 0.5)] * 2])
@pytest.mark.parametrize("shape", [(12, 12), (12, 50)])
@pytest.mark.parametrize("steps", [1, 5, 10])
def test_the_gram_form_is_the_same_polynomial(coefficients, shape, steps):
    x = torch.randn(shape, dtype=torch.float64)
    result = orthogonalize(x, coefficients=coefficients, steps=steps)
    assert relative_error(result, through_singular_values(x, coefficients, steps)) < 1e-10


@pytest.mark.parametrize("aspect", [1, 4])
@pytest.mark.parametrize("condition", [1.1, 1e2, 1e4, 1e7])
def test_as_near_the_polar_factor_as_torch(kernels, device, aspect, condition):
    side = 768 if device.type == "cuda" else 96
    x = with_spectrum(side, side * aspect, condition).to(device)
    left, _, right = torch.linalg.svd(x.double(), full_matrices=False)
    ours, theirs = orthogonalize(x), torch_iteration(x, (3.4445, -4.7750, 2.0315), 5, 1e-7)
    exact = through_singular_values(x)
    assert relative_error(ours, exact) < relative_error(theirs, exact)
    assert relative_error(ours, left @ right) < 1.01 * relative_error(theirs, left @ right)


@pytest.mark.parametrize("coefficients", COEFFICIENT_SETS)
def test_low_rank_inputs_stay_bounded(kernels, device, coefficients):
    side = 512 if device.type == "cuda" else 48
    x = torch.stack([torch.randn(side, rank) @ torch.randn(rank, 3 * side) for rank in (1, 3)])
    result = orthogonalize(x.to(device), coefficients=coefficients, steps=10)
    assert (torch.linalg.matrix_norm(result, 2) < 1.25).all()


@pytest.fixture
def steps(device):
    """Only the first and the last kernel see the caller's tensors, and the interpreter is slow."""
    return 5 if device.type == "cuda" else 1


def test_scale_does_not_matter(backend, device, steps):
    """From subnormal entries to a norm that fp32 cannot hold."""
    x = torch.randn(16, 24, device=device)
    scales = torch.tensor([1e-40, 1e-20, 1e-10, 1e15, 5e37, 0], device=device)
    *results, zeros = orthogonalize(x * scales[:, None, None], steps=steps)
    for result in results:
        expected = through_singular_values(x, steps=steps)
        assert relative_error(result, expected) < HALF_PRECISION_ERROR
    assert not zeros.any()


def test_a_matrix_under_eps_is_divided_by_eps(backend, device):
    x = torch.randn(4, 6, device=device)
    result = orthogonalize(x * 1e-9, coefficients=(1, 0, 0), steps=1, eps=1e-7)
    assert relative_error(result, x / 100) < HALF_PRECISION_ERROR


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_any_layout_and_dtype_and_the_input_is_kept(backend, device, dtype, steps):
    storage = torch.randn(50, 41, device=device).to(dtype)
    kept = storage.clone()
    for x in (storage.T, storage[1::2, 3:], storage[:20].expand(2, 20, 41)):
        result = orthogonalize(x, steps=steps)
        assert result.dtype == dtype
        expected = through_singular_values(x, steps=steps)
        assert relative_error(result, expected) < HALF_PRECISION_ERROR
    assert torch.equal(storage, kept)
    assert orthogonalize(storage[:0]).shape == (0, 41)


def test_inside_torch_compile(device):
    x = torch.randn(2, 8, 12, device=device)
    compiled = torch.compile(
        lambda x: orthogonalize(x, coefficients="polar_express") * 2,
        fullgraph=True,
        backend="aot_eager",
    )
    assert torch.equal(compiled(x), orthogonalize(x, coefficients="polar_express") * 2)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": torch.ones(3)}, ValueError, "two dimensions"),
        ({"x": torch.ones(3, 3).long()}, TypeError, "dtype"),
        ({"coefficients": "best"}, ValueError, "polar_express"),
        ({"coefficients": (1, 2)}, ValueError, r"\(a, b, c\)"),
        ({"coefficients": (1, 2, float("nan"))}, ValueError, "finite"),
        ({"steps": 0}, ValueError, "steps"),
        ({"eps": 0}, ValueError, "eps"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        orthogonalize(**{"x": torch.ones(3, 3), **arguments})


@pytest.mark.gpu
def test_a_stack_past_two_to_the_31_elements(device):
    x = torch.randn(1, 128, 4096, device=device, dtype=torch.bfloat16)
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB")
    result = orthogonalize(x.expand(4100, -1, -1), steps=1)
    assert torch.equal(result[-1], result[0])
    assert relative_error(result[-1:], through_singular_values(x, steps=1)) < HALF_PRECISION_ERROR
