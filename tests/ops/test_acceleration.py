import contextlib
import operator
from unittest import mock

import pytest
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.nn import functional
from torch.utils.checkpoint import CheckpointError, checkpoint

from flatout import ops
from flatout.ops.scan import plan
from flatout.runtime import gates, tapes
from support.ops_calls import NAMES, calls, in_torch
from support.ops_tensors import gradients


def registrations():
    return [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("cumsum", "add.Tensor")]


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMES)
def test_accelerate_reaches_torchs_own_calls(device, kernels, launches, name):
    x, *others = calls(device)[name]

    def function(x):
        return in_torch(name)(x, *others)

    expected = gradients(function, x)
    with ops.accelerate():
        function(x)
        assert len(launches) == 1
        actual = gradients(function, x)
    torch.testing.assert_close(actual, expected)
    launches.clear()
    function(x)
    assert not launches


@pytest.mark.parametrize("align_corners", [False, True])
def test_accelerate_reaches_backward_passes(device, kernels, launches, align_corners):
    image, grid, *_ = calls(device)["grid_sample"]

    def function(image, grid):
        return functional.grid_sample(image, grid, align_corners=align_corners).cumsum(1)

    expected = gradients(function, image, grid)
    with ops.accelerate("scan", "grid_sample"):
        torch.testing.assert_close(gradients(function, image, grid), expected)
    assert launches.count("scan_kernel") == 2
    assert "sample_backward_kernel" in launches


def test_accelerate_keeps_no_memory_that_inductors_graphs_would_reject(device, kernels):
    x = torch.ones(65_537, device=device)
    with mock.patch.object(plan, "_workspaces", wraps=plan._workspaces) as pool:
        with ops.accelerate("scan"):
            assert x.cumsum(0)[-1] == len(x)
        assert pool.call_count == 0
        ops.cumsum(x, 0)
        assert pool.call_count == 1


@pytest.fixture
def in_python(monkeypatch):
    """The first arguments of the calls that reach Python, which hands them all back."""
    seen = []
    monkeypatch.setattr(gates, "is_ordinary", seen.append)
    return seen


@pytest.mark.parametrize(
    ("call", "rows", "is_admitted"),
    [
        (lambda x: x + x.t(), 2048, True),
        (lambda x: x + x.t(), 2047, False),
        (lambda x: x + x, 2048, False),
        (lambda x: x.t() * 2, 2048, False),
        (lambda x: x + x[0], 2048, True),
        (lambda x: x + x.view(torch.int32), 2048, True),
        (lambda x: x.exp(), 2048, False),
        (lambda x: x.sin(), 2048, True),
        (lambda x: x.half(), 2048, False),
        (lambda x: x.view(torch.int32).long(), 2048, True),
        (lambda x: x.t().contiguous(), 2048, True),
        (lambda x: x.t().contiguous(), 64, False),
        (lambda x: x.max(0), 512, True),
        (lambda x: x.max(0), 511, False),
        (lambda x: x.softmax(0), 1024, True),
        (lambda x: x.requires_grad_().softmax(0), 64, False),
        (lambda x: functional.layer_norm(x, [64], x[0]), 64, False),
        (lambda x: x.cumsum(0), 128, True),
        (lambda x: x.cumsum(0), 127, False),
    ],
)
def test_calls_that_would_be_handed_back_never_enter_python(
    device, in_python, call, rows, is_admitted
):
    x = torch.rand(rows, rows, device=device)
    expected = call(x)
    with ops.accelerate():
        actual = call(x)
    assert bool(in_python) == is_admitted
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "overload", "options"),
    [
        ("elementwise", "sub.Tensor", lambda x: {"other": x[0], "alpha": 2}),
        ("elementwise", "rsqrt", lambda x: {}),
        ("elementwise", "sin", lambda x: {}),
        ("reduction", "mean.dim", lambda x: {"dim": [0], "keepdim": True}),
        ("softmax", "softmax.int", lambda x: {"dim": 0, "dtype": torch.float64}),
        ("normalization", "rms_norm", lambda x: {"normalized_shape": [6], "eps": 0.5}),
        ("normalization", "layer_norm", lambda x: {"normalized_shape": [6], "bias": x[0]}),
    ],
)
def test_a_small_call_reaches_torch_whole_and_counts_once(device, family, overload, options):
    """A function of torch's passes its arguments as they are, and `torch.ops` boxes them."""
    x, name = torch.rand(4, 6, device=device), overload.partition(".")[0]
    functions = getattr(torch, name), operator.attrgetter(overload)(torch.ops.aten)
    expected = functions[0](x, **options(x))
    with ops.accelerate(family):
        before = gates.tallies()[family, overload]
        assert all(torch.equal(function(x, **options(x)), expected) for function in functions)
        assert gates.tallies()[family, overload] == before._replace(filtered=before.filtered + 2)


def test_a_model_trains_and_compiles_behind_the_gates(device, in_python):
    model = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.Softmax(0)).to(device)
    x = torch.randn(4, 6, device=device)
    expected = gradients(model, x)
    with ops.accelerate():
        for each in (model, torch.compile(model, backend="aot_eager", dynamic=True)):
            torch.testing.assert_close(gradients(each, x), expected)


def test_compilers_find_torchs_kernels_again_afterwards(device):
    x = torch.ones(2, 2, device=device)
    with enable_python_dispatcher():
        with ops.accelerate():
            x.clone().softmax(0)
        assert x.clone().softmax(0).tolist() == [[0.5, 0.5]] * 2


@pytest.mark.parametrize("has_gates", [False, True])
def test_accelerate_hands_back_what_it_does_not_take(monkeypatch, device, launches, has_gates):
    if not has_gates:
        monkeypatch.setattr(tapes, "library", lambda: None)

    def program():
        x = torch.arange(6, device=device)
        doubles = x.double()
        return x + 1, 2.5 - x, x / 2, x.half() * 3, x[x > 2], doubles.cumsum(0), doubles.max(0)

    expected = program()
    with ops.accelerate():
        torch.testing.assert_close(program(), expected)
        with pytest.raises(IndexError):
            torch.ones(2, device=device).cumsum(3)
    assert not launches


def test_accelerate_nests_and_restores_even_after_an_error():
    before, untouched = registrations(), torch._C._dispatch_dump_table("aten::mm")
    with contextlib.suppress(KeyError), ops.accelerate("scan"):
        with ops.accelerate():
            assert torch._C._dispatch_dump_table("aten::mm") == untouched
        assert [now == then for now, then in zip(registrations(), before, strict=True)] == [
            False,
            True,
        ]
        raise KeyError
    assert registrations() == before


@pytest.mark.quick
def test_accelerate_lists_the_valid_families():
    with pytest.raises(ValueError, match="'scan', 'reduction'"), ops.accelerate("scans"):
        pass


@pytest.mark.parametrize("inside", ["forward", "backward"])
@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w: x.softmax(0),
        lambda x, w: x.log_softmax(1),
        lambda x, w: x.logsumexp(1),
        lambda x, w: functional.cross_entropy(x, w.new_ones(2, dtype=torch.int64)),
        lambda x, w: functional.layer_norm(x, [2]),
        lambda x, w: functional.layer_norm(x, [2], w, w),
        lambda x, w: functional.rms_norm(x, [2]),
        lambda x, w: functional.rms_norm(x, [2], w),
        lambda x, w: functional.group_norm(x, 1),
        lambda x, w: functional.group_norm(x, 2, w, w),
        lambda x, w: functional.batch_norm(x, None, None, training=True),
        lambda x, w: functional.batch_norm(x, None, None, w, w, training=True),
    ],
)
def test_a_checkpoint_across_the_blocks_edge_is_right_or_an_error(kernels, device, layer, inside):
    """torch matches recomputed tensors by shape, and with sides of two the most are alike."""
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in ((2, 2), (2,))]

    def loss(x, w):
        return layer(x, w).tanh().tanh().tanh().sum()

    expected = torch.autograd.grad(loss(*inputs), inputs, materialize_grads=True)
    blocks = [ops.accelerate("softmax", "normalization"), contextlib.nullcontext()]
    first, second = blocks if inside == "forward" else reversed(blocks)
    with first:
        total = checkpoint(loss, *inputs, use_reentrant=False)
    on_this_thread = torch.autograd.set_multithreading_enabled(False)
    with second, on_this_thread, contextlib.suppress(CheckpointError):
        actual = torch.autograd.grad(total, inputs, materialize_grads=True)
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)
