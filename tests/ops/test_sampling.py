import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

import flatout
from flatout import ops
from flatout.ops.sampling import plan
from flatout.ops.sampling.reference import MODES, PADDINGS
from support.accuracy import relative_error
from support.ops_tensors import (
    FLOATS,
    INF,
    NAN,
    assert_close,
    assert_identical,
    gradients,
    guarded,
    tensors,
    widened,
)

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def repacking(monkeypatch, replanned):
    """Otherwise it takes a large image."""
    monkeypatch.setattr(plan, "pays_to_repack", lambda *args, **options: True)


def assert_matches_float64(image, grid, *options):
    actual = gradients(lambda *pair: ops.grid_sample(*pair, *options), image, grid)
    expected = gradients(
        lambda *pair: functional.grid_sample(*pair, *options), widened(image), widened(grid)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == image.dtype
        assert ours.is_contiguous()
        assert relative_error(ours, theirs) < max(torch.finfo(image.dtype).eps, 1e-5)


@pytest.mark.parametrize("align_corners", [False, True])
@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_every_option_forward_and_backward(device, mode, padding, align_corners):
    image = guarded(torch.randn(1, 2, 5, 7, device=device))
    grid = torch.randn(1, 6, 8, 2, device=device) * 2
    assert_matches_float64(image, grid, mode, padding, align_corners)


@settings(max_examples=12)
@given(st.data(), st.sampled_from(MODES), st.sampled_from(PADDINGS), st.booleans())
def test_any_layout_with_points_on_pixel_edges(device, data, mode, padding, align_corners):
    channels, height, width = (data.draw(st.sampled_from([1, 2, 5])) for _ in range(3))
    image = data.draw(tensors(device, (2, channels, height, width), FLOATS, special=()))
    grid = data.draw(tensors(device, (2, 3, 4, 2), [image.dtype], special=()))
    expected = functional.grid_sample(widened(image), widened(grid), mode, padding, align_corners)
    assert_close(ops.grid_sample(image, grid, mode, padding, align_corners), expected, atol=1e-5)


@pytest.mark.parametrize(("channels", "dtype"), [(3, torch.float32), (20, torch.bfloat16)])
def test_a_smooth_and_a_random_grid_in_one_batch(device, repacking, launches, channels, dtype):
    image = torch.randn(2, channels, 6, 40, device=device).to(dtype)
    grid = functional.affine_grid(torch.eye(2, 3).repeat(2, 1, 1) * 0.9, [2, 1, 3, 50], False)
    grid[1].uniform_(-1, 1)
    assert_matches_float64(image, grid.to(device, dtype), "bilinear", "zeros", False)
    assert launches[:2] == ["repack_kernel", "sample_kernel"]


@pytest.mark.parametrize(("padding", "channels"), [("zeros", 3), ("reflection", 6)])
def test_planes_that_exceed_the_cache_take_one_launch(device, launches, padding, channels):
    image = guarded(torch.randn(2, channels, 130, 256, device=device))
    grid = functional.affine_grid(torch.eye(2, 3).repeat(2, 1, 1) * 0.1, [2, 1, 3, 50], False)
    grid = (grid.index_copy(0, torch.tensor([1]), torch.randn(1, 3, 50, 2)) * 256).round() / 256
    grid = grid.to(device)  # Rounded, so that fp32 holds the coordinates exactly.
    expected = functional.grid_sample(widened(image), widened(grid), "bilinear", padding, False)
    assert_close(ops.grid_sample(image, grid, "bilinear", padding), expected, atol=1e-5)
    assert launches == ["sample_kernel"]


@pytest.mark.quick
def test_channels_last_needs_no_copy(device, launches):
    image = torch.randn(1, 8, 5, 5, device=device).contiguous(memory_format=torch.channels_last)
    assert_matches_float64(
        image, torch.randn(1, 4, 4, 2, device=device), "bilinear", "border", True
    )
    assert launches[0] == "sample_kernel"


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("mode", MODES)
def test_wild_coordinates_spoil_nothing(device, mode, padding):
    image = guarded(torch.arange(1.0, 19, device=device).view(1, 2, 3, 3))
    grid = torch.zeros(1, 1, 5, 2, device=device)
    grid[0, 0, :4, 0] = torch.tensor([NAN, -INF, INF, 1e30])

    def sample(*pair):
        return ops.grid_sample(*pair, mode, padding, True)

    actual = gradients(sample, image, grid)
    expected = {"zeros": [0, 0, 0, 0, 5], "border": [4, 4, 6, 6, 5], "reflection": [4, 4, 4, 4, 5]}
    assert actual[0][0, 0, 0].tolist() == expected[padding]
    for other in ("reference", "auto"):  # The second hands small images to torch.
        with flatout.backend(other):
            torch.testing.assert_close(actual, gradients(sample, image, grid))


@pytest.mark.quick
@pytest.mark.parametrize(("dtype", "width"), [(torch.float16, 16), (torch.bfloat16, 512)])
def test_half_precision_computes_coordinates_in_fp32(device, backend, dtype, width):
    image = torch.randn(1, 2, 16, width, device=device).to(dtype)
    grid = (torch.rand(1, 8, 8, 2, device=device) * 2 - 1).to(dtype)
    assert_matches_float64(image, grid, "bilinear", "zeros", False)


@pytest.mark.parametrize("which", [0, 1])
def test_one_gradient_alone(device, repacking, which):
    pair = [torch.randn(1, 4, 5, 5, device=device), torch.randn(1, 3, 3, 2, device=device)]

    def of_one(x):
        return ops.grid_sample(*pair[:which], x, *pair[which + 1 :])

    expected = gradients(ops.grid_sample, *pair)[1 + which]
    torch.testing.assert_close(gradients(of_one, pair[which])[1], expected)


def test_offsets_past_32_bits(device):
    storage = torch.empty(2**31 + 8, dtype=torch.float16, device=device)
    image = storage.as_strided((1, 1, 3, 8), (0, 0, 2**30, 1)).copy_(torch.randn(3, 8))
    grid = torch.rand(1, 4, 4, 2, device=device).half()
    assert_identical(ops.grid_sample(image, grid), ops.grid_sample(image.contiguous(), grid))


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_large_images_forward_and_backward(device, mode):
    image = torch.randn(3, 20, 128, 256, device=device)
    grid = torch.randint(-(2**12), 2**12, (3, 130, 250, 2), device=device) / 2**12 + 2**-14
    assert_matches_float64(image, grid, mode, "reflection", False)


@pytest.mark.gpu
def test_deterministic_mode_refuses_the_images_gradient_as_torch_does(device):
    image = torch.randn(1, 1, 4, 4, device=device, requires_grad=True)
    loss = ops.grid_sample(image, torch.zeros(1, 2, 2, 2, device=device)).sum()
    torch.use_deterministic_algorithms(True)
    try:
        with pytest.raises(RuntimeError, match="deterministic"):
            loss.backward()
    finally:
        torch.use_deterministic_algorithms(False)
