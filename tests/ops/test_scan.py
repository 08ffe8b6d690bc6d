import math
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flatout
from flatout import ops
from flatout.ops.scan import plan
from flatout.ops.scan.plan import Tiling
from flatout.runtime import cache
from support.accuracy import relative_error
from support.ops_tensors import (
    FLOATS,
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

SCANS = ["cumsum", "cumprod", "logcumsumexp", "cummin", "cummax"]
pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def tiny_tiles(monkeypatch, replanned):
    """Spans of 64 steps in windows of 4, so that a short scan climbs three levels of totals."""
    tiling = Tiling(groups=16, items=2, lanes=8, warps=1, span_tiles=2, window=4)
    monkeypatch.setattr(plan, "choose_tiling", lambda *arguments: tiling)


def assert_extremes_match(name, x, dim):
    actual, expected = getattr(ops, name)(x, dim), getattr(torch, name)(x.cpu(), dim)
    assert type(actual) is type(expected)
    assert_identical(actual.values, expected.values)
    assert_identical(actual.indices, expected.indices)


@given(st.data())
def test_cumsum_matches_torch(device, data):
    x = data.draw(tensors(device))
    dim = data.draw(dims_of(x))
    actual = ops.cumsum(x, dim)
    assert_same_layout(actual, torch.cumsum(x, dim))
    assert_close(actual, widened(x).cumsum(dim), roundings=0)  # Sums of quarters are exact.


@settings(max_examples=12)
@given(st.data())
def test_cumprod_matches_torch(device, data):
    x = data.draw(tensors(device))
    dim = data.draw(dims_of(x))
    actual = ops.cumprod(x, dim)
    assert_same_layout(actual, torch.cumprod(x, dim))
    assert_close(actual, widened(x).cumprod(dim), roundings=4)


@settings(max_examples=12)
@given(st.data())
def test_logcumsumexp_matches_torch(device, data):
    x = data.draw(tensors(device, dtypes=FLOATS))
    dim = data.draw(dims_of(x))
    assert_close(ops.logcumsumexp(x, dim), widened(x).logcumsumexp(dim), roundings=4)


@given(st.data(), st.sampled_from(["cummin", "cummax"]))
def test_extremes_match_torch(device, data, name):
    x = data.draw(tensors(device))
    assert_extremes_match(name, x, data.draw(dims_of(x)))


@pytest.mark.parametrize(
    ("shape", "dim"),
    [((40_001,), 0), ((3, 9001), 1), ((20_000, 2), 0), ((700, 48), 0), ((3, 300, 7), 1)],
)
def test_long_scans_of_every_aspect_ratio(device, shape, dim):
    x = guarded(torch.randint(-9, 10, shape, device=device).float())
    assert_identical(ops.cumsum(x, dim), x.cpu().cumsum(dim))
    falling = x - torch.ones_like(x).cumsum(dim) // 64  # New minima and ties all the way along.
    assert_extremes_match("cummin", guarded(falling), dim)


@pytest.mark.parametrize("length", [2047, 2048, 2049, 4095, 4097, 8191, 8193])
def test_nothing_is_read_or_written_past_the_edge_of_a_tile(device, length):
    out = guarded(torch.zeros(length, device=device))
    ops.cumsum(guarded(torch.ones(length, device=device)), 0, out=out)
    assert out.tolist() == list(range(1, length + 1))
    assert out._base.isnan().sum() == 32


@pytest.mark.usefixtures("tiny_tiles")
@pytest.mark.parametrize("name", ["cumsum", "cummax"])
def test_totals_pass_through_every_level_of_a_reused_workspace(device, name):
    for length in (1100, 200):
        x = torch.randint(-(2**20), 2**20, (length, 3), device=device, dtype=torch.int32)
        expected = getattr(torch, name)(x.cpu(), 0)
        torch.testing.assert_close(getattr(ops, name)(x, 0), expected, check_device=False)


@pytest.mark.quick
@pytest.mark.usefixtures("tiny_tiles")
def test_a_captured_scan_zeroes_only_the_workspace_that_it_needs(device, monkeypatch):
    x = torch.ones(130, 3, device=device)
    monkeypatch.setattr(cache, "is_capturing", lambda device: True)
    with mock.patch.object(torch, "zeros", wraps=torch.zeros) as zeros:
        assert [ops.cumsum(x, 0)[-1, 0] for _ in range(2)] == [130, 130]
    assert [call.args[0] for call in zeros.call_args_list] == [16 + 3 * 8] * 2


@pytest.mark.usefixtures("replanned")
@pytest.mark.parametrize("shape", [(40,), (127,), (700,), (701,), (3, 204)])
def test_spans_that_are_held_in_registers(device, monkeypatch, shape):
    tiling = Tiling(groups=64, items=1, lanes=1, warps=1, span_tiles=1, window=32)
    assert tiling.holds
    monkeypatch.setattr(plan, "choose_tiling", lambda *arguments: tiling)
    x = guarded(torch.randint(-9, 10, shape, device=device).float())
    assert_identical(ops.cumsum(x, -1), x.cpu().cumsum(-1))
    assert_extremes_match("cummin", x, -1)
    _, backwards = gradients(lambda x: ops.cumsum(x, -1), x)
    torch.testing.assert_close(backwards, gradients(lambda x: x.cumsum(-1), x)[1])


@pytest.mark.parametrize(("dtype", "length"), [(torch.float16, 4096), (torch.bfloat16, 512)])
def test_half_precision_accumulates_in_fp32(device, backend, dtype, length):
    ones = torch.ones(length, 2, dtype=dtype, device=device)
    assert ops.cumsum(ones, 0)[-1].tolist() == [length, length]


@pytest.mark.parametrize("lead", [0, 2045])
def test_the_latest_nan_wins_also_across_a_tile_edge(device, lead):
    x = torch.tensor([3] * lead + [2, 1, 1, NAN, 0, NAN], device=device)
    values, indices = ops.cummin(x, 0)
    assert_identical(values[lead:], torch.tensor([2, 1, 1, NAN, NAN, NAN]))
    assert (indices[lead:] - lead).tolist() == [0, 1, 2, 3, 3, 5]


@pytest.mark.quick
def test_the_last_tie_wins(device):
    assert ops.cummax(torch.ones(3, device=device), 0).indices.tolist() == [0, 1, 2]
    assert ops.cummin(torch.full((2,), INF, device=device), 0).indices.tolist() == [0, 1]
    assert_extremes_match("cummax", torch.tensor([-0.0, 0.0, -0.0], device=device), 0)


def test_transposed_integers_are_scanned_in_order(device):
    x = torch.randint(-5, 5, (10, 4), device=device)
    x[0, :2] = torch.tensor([-(2**63), 2**63 - 1])
    assert_extremes_match("cummax", x.t(), 1)
    assert_extremes_match("cummin", x.t(), 1)


@pytest.mark.usefixtures("replanned")
def test_rows_too_long_to_pack_their_positions(device, monkeypatch):
    monkeypatch.setattr(plan, "_LONGEST_PACKED", 4)
    x = torch.tensor([2, 3, -1, -1, 4, NAN, -7, NAN], device=device)
    assert_extremes_match("cummin", x, 0)
    assert_extremes_match("cummax", x, 0)


def test_offsets_past_32_bits(device):
    x = far_apart(device)
    assert_identical(ops.cumsum(x, 0), x.cpu().cumsum(0))
    assert_extremes_match("cummin", x, 1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.int8, torch.float32])
def test_the_input_is_cast_to_dtype_first(device, dtype):
    x = torch.rand(60, device=device) * 9
    actual = ops.cumsum(x, 0, dtype=dtype)
    assert actual.dtype == dtype
    assert_close(actual, widened(x.to(dtype)).cumsum(0))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SCANS)
def test_gradients_match_float64(device, name, dtype):
    x = torch.randn(9, 6, device=device).to(dtype)
    x[3, 1] = x[0, 2] = x[4, 2] = 0  # A product's gradient has a case for one zero, and for two.
    _, actual = gradients(lambda x: getattr(ops, name)(x, 0), x)
    _, expected = gradients(lambda x: getattr(torch, name)(x, 0), widened(x))
    assert actual.dtype == dtype
    assert relative_error(actual, expected) < 4 * torch.finfo(dtype).eps


@pytest.mark.parametrize("shape", [(), (40, 3), (2049, 2)])
@pytest.mark.parametrize("name", ["cumprod", "logcumsumexp"])
def test_gradients_in_one_launch_and_past_it(device, launches, name, shape):
    x = torch.randn(shape[::-1], device=device).div(16).add(1).t()
    _, actual = gradients(lambda x: getattr(ops, name)(x, 0), x)
    _, expected = gradients(lambda x: getattr(torch, name)(x, 0), widened(x))
    assert relative_error(actual, expected) < 1e-5
    assert ("gradient_kernel" in launches) == (shape != (2049, 2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", SCANS)
def test_small_calls_with_gradients_neither_sync_nor_sum_in_half(device, name, dtype):
    x = torch.rand(200, 3, device=device).div(64).add(1).to(dtype)
    expected = gradients(lambda x: getattr(torch, name)(x, 0), widened(x))
    with flatout.backend("auto"):
        for _ in range(2):
            actual = gradients(lambda x: getattr(ops, name)(x, 0), x)
            assert relative_error(actual[1], expected[1]) < max(4 * torch.finfo(dtype).eps, 1e-5)
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = getattr(ops, name)(x.requires_grad_(), 0)
            (result[0] if isinstance(result, tuple) else result).sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")


def gradient_of_part(scan, values, part, device, **options):
    x = torch.tensor(values, device=device, requires_grad=True)
    return torch.autograd.grad(scan(x, 0)[part].sum(), x, **options)[0].detach().cpu()


@pytest.mark.parametrize("create_graph", [False, True])
def test_masked_inputs_of_logcumsumexp_get_no_gradient(device, backend, create_graph):
    values, share = [-INF, -INF, 0.0, 1.0], 1 / (1 + math.e)
    for part in (slice(2, None), slice(None)):
        actual = gradient_of_part(ops.logcumsumexp, values, part, device, create_graph=create_graph)
        torch.testing.assert_close(actual, torch.tensor([0, 0, 1 + share, 1 - share]))


def test_masked_inputs_of_logcumsumexp_under_a_transform(device):
    x = torch.tensor([-INF, 0.0, 0.0], device=device)
    with flatout.backend("auto"):
        results, backward = torch.func.vjp(lambda x: ops.logcumsumexp(x, 0), x)
        assert results.tolist() == pytest.approx([-INF, 0, math.log(2)])
        assert backward(torch.ones_like(x))[0].tolist() == pytest.approx([0, 1.5, 0.5])


@pytest.mark.parametrize("wild", [INF, NAN])
def test_what_reaches_no_used_result_spoils_no_gradient(device, wild):
    actual = gradient_of_part(ops.logcumsumexp, [0.0, 0.0, wild], slice(2), device)
    torch.testing.assert_close(actual, torch.tensor([1.5, 0.5, 0]))
    assert gradient_of_part(ops.cumprod, [2.0, 3.0, wild], slice(2), device).tolist() == [4, 2, 0]


def test_a_nan_passes_backwards_through_logcumsumexp(device, backend):
    x = torch.zeros(3, device=device, requires_grad=True)
    ops.logcumsumexp(x, 0).backward(torch.tensor([1, NAN, 1], device=device))
    assert x.grad.isnan().tolist() == [True, True, False]


@pytest.mark.gpu
def test_half_precision_does_not_stall_in_an_out_on_the_reference_path(device):
    ones = torch.ones(1024, 4, dtype=torch.bfloat16, device=device)
    out = torch.empty_like(ones)
    with flatout.backend("reference"):
        assert ops.cumsum(ones, 0, out=out) is out
    assert out[-1].tolist() == [1024] * 4


def test_a_gradient_with_no_memory_behind_it(device):
    _, grad = gradients(lambda x: ops.cumsum(x, 0).sgn(), torch.randn(5, device=device))
    assert grad.tolist() == [0] * 5


@pytest.mark.parametrize("name", SCANS[:4])
def test_second_derivatives_match_torch(device, name):
    def curvature(module, x):
        x = x.detach().requires_grad_()
        result = getattr(module, name)(x, 1)
        loss = (result[0] if name == "cummin" else result).square().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    x = torch.randn(3, 5, device=device)
    assert relative_error(curvature(ops, x), curvature(torch, widened(x))) < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize(
    "shape", [(2**24 + 3,), (2**24 + 4,), (2**22, 2), (2**16, 256), (4099, 4097)]
)
def test_scans_that_span_programs_repeat_bit_for_bit(device, shape):
    x = torch.randn(shape, device=device)
    first = ops.cumsum(x, 0)
    assert relative_error(first, widened(x).cumsum(0)) < 1e-5
    assert all(torch.equal(ops.cumsum(x, 0), first) for _ in range(20))
    assert_extremes_match("cummin", x, 0)


@pytest.mark.gpu
def test_streams_and_graphs_do_not_share_totals(device):
    x = torch.randint(9, (2**21,), device=device)
    expected = ops.cumsum(x, 0)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = [ops.cumsum(x, 0)]
    streams = [torch.cuda.Stream() for _ in range(3)]
    torch.cuda.synchronize()
    for stream in streams * 5:
        graph.replay()
        with torch.cuda.stream(stream):
            results.append(ops.cumsum(x, 0))
    torch.cuda.synchronize()
    assert all(torch.equal(result, expected) for result in results)
    assert torch.equal(expected, x.cumsum(0))


@pytest.mark.gpu
def test_threads_share_a_stream_while_another_fills_the_card(device):
    rows = [torch.randint(9, (2**21 - 2**18 * row,), device=device) for row in range(4)]
    square = torch.zeros(4096, 4096, device=device)

    def count_wrong(row):
        expected = row.cumsum(0)
        return int(sum((ops.cumsum(row, 0) != expected).sum() for _ in range(50)))

    assert list(map(count_wrong, rows)) == [0] * 4
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(50):
            torch.mm(square, square)
    with ThreadPoolExecutor(4) as threads:
        wrong = list(threads.map(count_wrong, rows))
    torch.cuda.synchronize()
    assert wrong == [0] * 4


@pytest.mark.gpu
def test_more_than_two_to_the_31_elements(device):
    ones = torch.ones(1, dtype=torch.int8, device=device).expand(2**31 + 1)
    sums = ops.cumsum(ones, 0, dtype=torch.int8)
    assert sums[-1] == 1
    period = torch.arange(1, 257, device=device).to(torch.int8)
    assert (sums[:-1].view(-1, 256) == period).all()


def sum_every_length():
    for length in range(1, 2049):
        ops.cumsum(torch.empty(length), 0)


def test_a_few_kernels_serve_every_short_length(compile_ahead):
    assert len(compile_ahead(sum_every_length)) <= 3
