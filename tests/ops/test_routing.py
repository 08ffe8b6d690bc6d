"""What all the ops share: `out=`, errors, backends, and living with the rest of torch."""

from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
from torch.autograd import forward_ad

import flatout
from flatout import ops
from support.ops_calls import IN_TORCH, NAMES, calls, in_torch
from support.ops_tensors import assert_close, assert_same_layout, gradients

WITH_OUT = [name for name in NAMES if name not in IN_TORCH]


def leaves(result):
    return [result] if isinstance(result, torch.Tensor) else list(result)


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMES)
def test_each_backend_takes_its_own_path(device, backend, launches, name):
    arguments = calls(device)[name]
    torch.testing.assert_close(getattr(ops, name)(*arguments), in_torch(name)(*arguments))
    assert len(launches) == (backend == "triton")


@pytest.mark.parametrize("name", NAMES)
def test_a_repeated_call_notices_what_has_changed(device, kernels, name):
    x, *others = calls(device)[name]
    storage = torch.rand(2 * x.numel() + 1, device=device) + 1
    misaligned = storage.as_strided(x.shape, x.stride(), 1)
    for each in (x, x, x + 1, misaligned, x, x.clone().requires_grad_()):
        actual, expected = getattr(ops, name)(each, *others), in_torch(name)(each, *others)
        torch.testing.assert_close(actual, expected)
        assert leaves(actual)[0].requires_grad == each.requires_grad


@pytest.mark.quick
def test_a_repeated_call_notices_other_strides(device, kernels):
    x = torch.rand(4, 4, device=device)
    for first, second in ((x, x), (x.t(), x), (x, x.t())):
        torch.testing.assert_close(ops.sub(first, second), first - second)
        torch.testing.assert_close(ops.cumsum(first, 0), first.cumsum(0))


@pytest.mark.quick
def test_a_repeated_call_notices_another_number_or_backend(device, launches):
    x = torch.arange(3, device=device)
    with flatout.backend("triton"):
        assert [ops.add(x, one).dtype for one in (1, 1.0)] == [torch.int64, torch.float32]
        ops.cumsum(x, 0)
    with flatout.backend("reference"):
        ops.cumsum(x, 0)
    assert launches == ["map_kernel", "map_kernel", "scan_kernel"]


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("cumsum", {"axis": 1}),
        ("cummax", {"axis": 0}),
        ("sum", {"axis": 1, "keepdims": True}),
        ("max", {"axis": 0, "keepdims": True}),
        ("softmax", {"axis": 0}),
        ("logsumexp", {"axis": 1, "keepdims": True}),
        ("topk", {"k": 2, "axis": 0}),
        ("median", {"axis": 1, "keepdims": True}),
    ],
)
def test_torchs_other_keywords_are_taken(device, backend, name, keywords):
    x = torch.randn(4, 6, device=device)
    actual, expected = (getattr(each, name)(x, **keywords) for each in (ops, torch))
    torch.testing.assert_close(actual, expected)
    with pytest.raises(TypeError, match="axis and dim"):
        getattr(ops, name)(x, dim=0, **keywords)


def test_other_makes_an_extreme_elementwise(device):
    x, y = torch.randn(2, 5, device=device)
    assert torch.equal(ops.min(x, other=y), torch.minimum(x, y))


def test_many_ops_can_each_be_compiled_alone():
    x = torch.rand(3, 4)
    with torch._dynamo.config.patch(recompile_limit=1):
        for name in ("sum", "mean", "softmax"):
            compiled = torch.compile(getattr(ops, name), backend="eager", fullgraph=True)
            torch.testing.assert_close(compiled(x, axis=1), getattr(torch, name)(x, 1))


@pytest.mark.parametrize(
    ("name", "shape", "others", "with_gradients", "in_python", "with_tapes"),
    [
        ("layer_norm", (2**20, 64), ([64],), True, True, True),
        ("layer_norm", (2**14, 4096), ([4096],), True, False, True),
        ("layer_norm", (2**14, 4096), ([4096],), False, True, True),
        ("layer_norm", (2**8, 4096), ([4096],), False, False, False),
        ("batch_norm", (64, 256, 56, 56), (None, None, None, None, True), True, True, True),
        ("batch_norm", (64, 2048, 7, 7), (None, None, None, None, True), True, False, True),
        ("group_norm", (4096, 2048, 7, 7), (32,), True, False, False),
        ("softmax", (2048, 2048), (0,), False, True, True),
        ("softmax", (2048, 2048), (1,), False, False, True),
    ],
)
@pytest.mark.parametrize("has_tapes", [False, True])
def test_eager_keeps_the_layers_at_which_it_is_as_fast(
    monkeypatch, name, shape, others, with_gradients, in_python, with_tapes, has_tapes
):
    has_kernel = with_tapes if has_tapes else in_python
    monkeypatch.setattr("flatout.runtime.tapes.are_expected", lambda: has_tapes)
    monkeypatch.setattr("flatout.ops.differentiable.use_kernel", lambda tensor: True)
    for planner in (
        "softmaxes.api._softmax",
        "normalization.api._row",
        "normalization.api._channel",
    ):
        monkeypatch.setattr(f"flatout.ops.{planner}_plan", lambda *key: lambda *inputs: "kernel")
    x = torch.empty(shape, device="meta", requires_grad=with_gradients)
    with flatout.backend("auto"):
        assert isinstance(getattr(ops, name)(x, *others), str) == has_kernel


@pytest.mark.parametrize("kind", ["fitting", "empty", "strided"])
@pytest.mark.parametrize("name", WITH_OUT)
def test_out_is_written_and_returned(device, backend, name, kind):
    arguments = calls(device)[name]
    expected = leaves(in_torch(name)(*arguments))
    make = {
        "fitting": torch.zeros_like,
        "empty": lambda each: each.new_empty(0),
        "strided": lambda each: each.new_zeros(*each.shape, 2)[..., 0],
    }[kind]
    outs = [make(each) for each in expected]
    results = getattr(ops, name)(*arguments, out=tuple(outs) if len(outs) > 1 else outs[0])
    for result, out, wanted in zip(leaves(results), outs, expected, strict=True):
        assert result is out
        assert out._version > 0
        torch.testing.assert_close(out, wanted)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["cumsum", "sqrt", "add"])
def test_out_may_be_the_input(device, backend, name):
    x, *others = calls(device)[name]
    expected = in_torch(name)(x, *others)
    torch.testing.assert_close(getattr(ops, name)(x, *others, out=x), expected)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("cumsum", lambda f, x: f(x, 2)),
        ("cumsum", lambda f, x: f(x, 1.0)),
        ("cumsum", lambda f, x: f([1.0], 0)),
        ("cumsum", lambda f, x: f(x.requires_grad_(), 0, out=torch.empty_like(x))),
        ("cumsum", lambda f, x: f(x, 0, out=x.new_empty(1, 1).expand(3, 4))),
        ("logcumsumexp", lambda f, x: f(x.long(), 0)),
        ("cummin", lambda f, x: f(x, 0, out=(x.clone(), x.clone()))),
        ("sum", lambda f, x: f(x, (0, -2))),
        ("sum", lambda f, x: f(x, -3)),
        ("mean", lambda f, x: f(x.long())),
        ("max", lambda f, x: f(x[:0], 0)),
        ("max", lambda f, x: f(x, (0, 1))),
        ("max", lambda f, x: f(x, keepdim=True)),
        ("max", lambda f, x: f(x, x, True)),
        ("add", lambda f, x: f(x, x.t())),
        ("add", lambda f, x: f(x, "1")),
        ("add", lambda f, x: f(x.long(), 1, alpha=0.5)),
        ("add", lambda f, x: f(x.char(), x.char(), alpha=300)),
        ("add", lambda f, x: f(x, x, out=x.long())),
        ("add", lambda f, x: f(x[1:], 1, out=x[:-1])),
        ("sub", lambda f, x: f(x, x > 0)),
        ("fmax", lambda f, x: f(x, 1.0)),
        ("index", lambda f, x: f(x, torch.ones(2))),
        ("index", lambda f, x: f(x, ([0], [0], [0]))),
        ("index", lambda f, x: f(x, ([0, 1], [0, 1, 2]))),
        ("index", lambda f, x: f(x[:0], [0])),
        ("grid_sample", lambda f, x: f(x[None, None], x.view(1, 2, 3, 2), "cubic", "zeros", False)),
        ("grid_sample", lambda f, x: f(x[None, None], x.view(2, 1, 3, 2), align_corners=False)),
        ("grid_sample", lambda f, x: f(x[None, None], x.view(1, 2, 2, 3), align_corners=False)),
    ],
)
def test_errors_have_torchs_types(device, launches, name, call):
    def error_of(function):
        x = torch.ones(3, 4, device=device)
        with pytest.raises((IndexError, RuntimeError, TypeError, ValueError)) as caught:
            call(function, x)
        assert x.eq(1).all()
        return caught.type

    with flatout.backend("triton"):
        assert error_of(getattr(ops, name)) is error_of(in_torch(name))
    assert not launches


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("cumsum", numpy.int64),
        ("cumsum", torch.tensor),
        ("sum", numpy.int64),
        ("sum", torch.tensor),
        ("max", numpy.int32),
    ],
)
def test_a_dimension_may_be_any_kind_of_integer(device, backend, name, kind):
    x, dim = calls(device)[name]
    torch.testing.assert_close(getattr(ops, name)(x, kind(dim)), in_torch(name)(x, dim))


@pytest.mark.quick
@pytest.mark.parametrize("name", ["cumsum", "cummin", "sum", "sqrt", "add", "index"])
def test_empty_tensors(device, backend, name):
    x = torch.ones(3, 0, device=device)
    others = {"sqrt": (), "add": (x,), "index": ([0, 2],)}.get(name, (1,))
    torch.testing.assert_close(getattr(ops, name)(x, *others), in_torch(name)(x, *others))


@pytest.mark.quick
def test_the_triton_backend_never_falls_back(device):
    x = torch.ones(3, device=device)
    with flatout.backend("triton"):
        with pytest.raises(TypeError, match="float64"):
            ops.cumsum(x.double(), 0)
        with pytest.raises(ValueError, match="no kernel"):
            ops.div(x, x, rounding_mode="floor")
        with pytest.raises(ValueError, match="no kernel"):
            ops.index(x, x > 0)
        with pytest.raises(RuntimeError, match="no kernel"):
            ops.cumsum(x, 0, out=(x.clone(),))


@pytest.mark.parametrize("name", NAMES)
def test_compiles_as_one_graph_with_gradients(device, backend, name):
    x, *others = calls(device)[name]

    def function(x):
        return getattr(ops, name)(x * 2, *others)

    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    expected = gradients(lambda x: in_torch(name)(x * 2, *others), x)
    torch.testing.assert_close(gradients(compiled, x), expected)


@pytest.mark.parametrize("indices", [[1, -1], (slice(1, 4), [0, 0])])
def test_a_list_of_indices_compiles(device, backend, indices):
    x = torch.rand(5, 6, device=device)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: ops.index(x, indices), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), x[indices])


@pytest.mark.parametrize("name", ["cumsum", "max", "sqrt", "index"])
def test_transforms_and_lazy_views_get_torchs_answers(device, name):
    x, *others = calls(device)[name]

    def under_each_transform(op):
        def function(x):
            return leaves(op(x, *others))[0]

        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent
        return tangent, torch.vmap(function)(x[None]), function(torch._neg_view(-x))

    expected = under_each_transform(in_torch(name))
    torch.testing.assert_close(under_each_transform(getattr(ops, name)), expected)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vectorized_jacobians_are_torchs(device, kernels, name):
    x, *others = calls(device)[name]

    def jacobian(op):
        return torch.autograd.functional.jacobian(
            lambda x: leaves(op(x, *others))[0], x, vectorize=True
        )

    torch.testing.assert_close(jacobian(getattr(ops, name)), jacobian(in_torch(name)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_autocast_gives_torchs_dtypes(device, kernels, name):
    x, *others = calls(device)[name]
    with torch.autocast("cuda"):
        actual, expected = getattr(ops, name)(x.half(), *others), in_torch(name)(x.half(), *others)
    assert_same_layout(leaves(actual)[0], leaves(expected)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_calls_can_be_captured(device, kernels, name):
    x, *others = calls(device)[name]
    getattr(ops, name)(x, *others)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = getattr(ops, name)(x, *others)
    x.uniform_(1, 2)
    graph.replay()
    torch.testing.assert_close(result, in_torch(name)(x, *others))


@pytest.mark.gpu
def test_auto_runs_kernels_only_where_they_win(device, launches):
    large, small = torch.ones(4096, 4096, device=device), torch.ones(64, 64, device=device)
    ops.add(large, large), ops.add(small, small.t()), ops.sum(small, 0)
    ops.sum(large), ops.mean(large.view(-1), 0)
    assert not launches
    ops.add(large, large.t()), ops.max(large, 0), ops.cumsum(large, 0)
    assert list(dict.fromkeys(launches)) == ["map_kernel", "reduce_kernel", "scan_kernel"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sum", "mean"])
def test_auto_takes_a_middling_sum_only_in_one_launch(device, launches, name):
    op, x = getattr(ops, name), torch.randn(2048, 512, device=device)
    op(x), op(x.view(-1, 64), 0), op(x.double(), 0), op(x.clone().requires_grad_(), 0)
    assert not launches
    for dim in (0, -1):
        assert_close(op(x, dim), in_torch(name)(x.double(), dim), atol=1e-4)
    assert launches == ["reduce_kernel"] * 2
    with pytest.raises(IndexError):
        op(x, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2**25,), (2**17, 256), (2**24, 2), (5793, 5791)])
@pytest.mark.parametrize("name", ["cumsum", "cummin", "sum", "max"])
def test_scratch_stays_under_2_percent_or_a_megabyte(device, kernels, name, shape):
    x = torch.randn(shape, device=device, dtype=torch.bfloat16)
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    results = leaves(getattr(ops, name)(x, 0))
    requested = torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    scratch = requested - sum(result.nbytes for result in results)
    assert scratch <= max(0.02 * x.nbytes, 2**20)


@pytest.mark.gpu
def test_inductor_can_replay_a_scan_that_spans_programs(device):
    def function(x):
        return ops.cumsum(x + 1, 0) * 2

    compiled = torch.compile(function, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        x = torch.randint(4, (2**21,), device=device).float()
        assert torch.equal(compiled(x), (x + 1).cumsum(0) * 2)


@pytest.mark.gpu
def test_ten_thousand_calls_of_changing_sizes_from_two_threads(device):
    pool = torch.randint(-4, 5, (2**22,), device=device).float()
    picks = torch.tensor([3, -1], device=device)
    torch.cuda.synchronize()

    def work(first_rows, rounds):
        wrong = 0
        with torch.cuda.stream(streams[first_rows]), flatout.backend("triton"):
            for rows in range(first_rows, first_rows + 16 * rounds, 16):
                x = pool[: rows * 64].view(rows, 64)
                wrong += (ops.cumsum(x.view(-1), 0) != x.view(-1).cumsum(0)).sum()
                wrong += (ops.sum(x, 1) != x.sum(1)).sum()
                wrong += (ops.max(x, 1).indices != x.max(1).indices).sum()
                wrong += (ops.add(x, x[0]) != x + x[0]).sum()
                wrong += (ops.index(x, picks) != x[picks]).sum()
            return int(wrong)

    streams = {rows: torch.cuda.Stream() for rows in (16_000, 32_000)}
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        # A scan's workspace belongs to a stream and a thread, so each stream keeps to one thread.
        jobs = list(zip((first, second), streams, strict=True))
        assert [thread.submit(work, rows, 1).result() for thread, rows in jobs] == [0, 0]
        before = torch.cuda.memory_allocated()
        running = [thread.submit(work, rows, 1000) for thread, rows in jobs]
        assert [each.result() for each in running] == [0, 0]
    assert torch.cuda.memory_allocated() <= before


@pytest.mark.parametrize("name", NAMES)
def test_the_reference_path_needs_no_float64(name, without_float64):
    x, *others = calls("cpu")[name]
    x.requires_grad_()
    leaves(getattr(ops, name)(x, *others))[0].sum().backward()
    assert x.grad.isfinite().all()
