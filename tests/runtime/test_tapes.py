import contextlib
import threading
import weakref

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import flatout
from flatout import ops
from flatout.ops.scatter.api import sum_rows
from flatout.runtime import gates, tapes
from flatout.runtime.launch import Launch
from support.driver import playing_tapes
from support.ops_calls import NAMES, calls, in_torch
from support.ops_tensors import gradients

pytestmark = pytest.mark.skipif(not tapes.are_expected(), reason="needs a C++ compiler")


@pytest.fixture(autouse=True)
def in_python(monkeypatch):
    """The kernels that Python has launched."""
    names = []

    def noting(method):
        def noted(launch, *arguments, **options):
            names.append(launch._kernel.fn.__name__)
            method(launch, *arguments, **options)

        return noted

    for name in ("__call__", "run"):
        monkeypatch.setattr(Launch, name, noting(getattr(Launch, name)))
    with playing_tapes():
        yield names


def until_taped(function, *arguments):
    for _ in range(4):  # A backward pass is recorded only once its forward pass is played.
        function(*arguments)


def layers(device):
    """For each, a function of a library, an input [3, 4, 5, 6], and its other inputs."""
    per_channel, per_column = (torch.randn(size, device=device) for size in (4, 6))
    target = torch.randint(4, (3, 5, 6), device=device)
    return {
        "softmax": (lambda on, x: on.log_softmax(x, 1),),
        "layer_norm": (lambda on, x, *rest: on.layer_norm(x, [6], *rest), per_column, -per_column),
        "rms_norm": (lambda on, x, weight: on.rms_norm(x, [6], weight, 1e-5), per_column),
        "group_norm": (lambda on, x, *rest: on.group_norm(x, 2, *rest), per_channel, -per_channel),
        "batch_norm": (lambda on, x, w: on.batch_norm(x, None, None, w, None, True), per_channel),
        "interpolate": (lambda on, x: on.interpolate(x, scale_factor=4.0, mode="bilinear"),),
        "cross_entropy": (lambda on, x: on.cross_entropy(x, target),),
    }


@pytest.mark.parametrize("is_gated", [False, True], ids=["directly", "behind a gate"])
@pytest.mark.parametrize("name", NAMES)
def test_a_repeated_call_is_played_on_its_own_tensors(device, in_python, name, is_gated):
    if name == "index" and device.type == "cpu":
        pytest.skip("indices on the host are read by Python")
    function = in_torch(name) if is_gated else getattr(ops, name)
    first, arguments = calls(device)[name], calls(device)[name]
    expected = in_torch(name)(*arguments)
    with ops.accelerate() if is_gated else contextlib.nullcontext():
        until_taped(function, *first)
        assert in_python
        in_python.clear()
        actual = function(*arguments)
    assert not in_python
    assert type(actual) is type(expected)
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("name", list(layers("cpu")))
@pytest.mark.parametrize("library", [ops, functional], ids=["directly", "behind a gate"])
def test_both_passes_are_played_with_the_same_bits(device, in_python, name, library):
    layer, *others = layers(device)[name]

    def both_passes(x):
        return gradients(lambda *inputs: layer(library, *inputs), x, *others)

    x = torch.randn(3, 4, 5, 6, device=device)
    with ops.accelerate("softmax", "normalization", "interpolate"):
        expected = both_passes(x)
        assert in_python
        until_taped(both_passes, torch.randn_like(x))
        in_python.clear()
        torch.testing.assert_close(both_passes(x), expected, rtol=0, atol=0)
    assert not in_python


def test_a_tape_is_only_for_calls_like_its_own(device):
    x, y = torch.randn(2, 8, 8, device=device)
    until_taped(ops.add, x, x)
    until_taped(ops.mul, x, 2.0)
    until_taped(ops.softmax, x, 0)
    for first, second in ((x, y), (x, x.t()), (x, y.half()), (x, y[:1])):
        torch.testing.assert_close(ops.add(first, second), first + second)
    torch.testing.assert_close(ops.mul(x, 3.0), x * 3)
    torch.testing.assert_close(ops.softmax(x, 1), x.softmax(1))
    unaligned = torch.randn(65, device=device)[1:].view(8, 8)
    torch.testing.assert_close(ops.softmax(unaligned, 0), unaligned.softmax(0))
    assert ops.softmax(x.clone().requires_grad_(), 0).requires_grad
    with torch.inference_mode():
        assert ops.softmax(x, 0).is_inference()


def test_a_gate_tells_numbers_apart(device):
    x = torch.randn(8, 8, device=device)
    with ops.accelerate("elementwise"):
        until_taped(torch.mul, x, 0.0)
        results = [x * each for each in (0.0, 1, 2, 2.5)]
    for result, factor in zip(results, (0.0, 1, 2, 2.5), strict=True):
        assert torch.equal(result, x * factor)


def test_a_played_copy_writes_its_target_and_counts_as_a_write(device, in_python):
    source = torch.randn(8, 8, device=device).t()
    with ops.accelerate("copy"):
        until_taped(torch.empty(8, 8, device=device).copy_, source)
        in_python.clear()
        target = torch.empty(8, 8, device=device)
        assert target.copy_(source) is target
        assert not in_python
        with pytest.raises(RuntimeError, match="single memory location"):
            target.copy_(target.t())
    assert torch.equal(target, source)
    assert target._version >= 1


def test_running_moments_are_updated_once_a_call(device):
    x = torch.randn(4, 3, 5, device=device)
    ours, theirs = torch.ones(2, 2, 3, device=device)
    for _ in range(5):
        ops.batch_norm(x, *ours, training=True)
        functional.batch_norm(x, *theirs, training=True)
    torch.testing.assert_close(ours, theirs)


def test_a_call_with_torchs_ops_in_it_stays_in_python(device, in_python):
    x, weight = torch.randn(4, 6, device=device), torch.randn(12, device=device)[::2]
    until_taped(ops.layer_norm, x, [6], weight)
    weight.mul_(2)
    in_python.clear()
    torch.testing.assert_close(
        ops.layer_norm(x, [6], weight), functional.layer_norm(x, [6], weight)
    )
    assert in_python


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_reshape_that_copies_is_not_taken_for_a_view(device, mode):
    with mode():
        for _ in range(3):
            rows, ids = torch.randn(3, 4, 2, device=device), torch.randint(5, (4, 3), device=device)
            rows = rows.transpose(0, 1)
            sums = torch.zeros(5, 2, device=device).index_add(0, ids.flatten(), rows.flatten(0, 1))
            torch.testing.assert_close(sum_rows(rows, ids, 5), sums)


def test_a_backend_block_stops_tapes(device, in_python):
    x = torch.randn(4, 6, device=device)
    with ops.accelerate("softmax"):
        until_taped(torch.softmax, x, 0)
        before = gates.tallies()["softmax", "softmax.int"]
        with flatout.backend("reference"):
            x.softmax(0)
        assert gates.tallies()["softmax", "softmax.int"].replaced == before.replaced


def test_played_passes_keep_autograds_rules(device):
    def norm(x):
        return ops.layer_norm(x, [6])

    x = torch.randn(4, 6, device=device, requires_grad=True)
    until_taped(gradients, norm, x)

    def second_derivative(function):
        (first,) = torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), x)

    expected = second_derivative(lambda x: functional.layer_norm(x, [6]))
    for _ in range(3):
        torch.testing.assert_close(second_derivative(norm), expected, rtol=1e-3, atol=1e-3)

    copy = x.clone()
    result = norm(copy)
    copy.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()
    result = norm(x).sum()
    result.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        result.backward()


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpoints_may_mix_played_calls_and_others(device, use_reentrant):
    model = torch.nn.Sequential(torch.nn.LayerNorm(6), torch.nn.Softmax(0)).to(device)
    x = torch.randn(4, 6, device=device, requires_grad=True)
    (expected,) = torch.autograd.grad(model(x).square().sum(), x)
    with ops.accelerate("softmax", "normalization"):
        model(x)
        for _ in range(4):
            x.grad = None
            checkpoint(model, x, use_reentrant=use_reentrant).square().sum().backward()
            torch.testing.assert_close(x.grad, expected)


@pytest.mark.parametrize("earlier_calls", [0, 4])
def test_compiled_autograd_gets_through_both_kinds_of_node(device, earlier_calls):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    for _ in range(earlier_calls):
        ops.softmax(x, 0)
    loss = ops.softmax(x, 0).square().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close([x.grad], torch.autograd.grad(x.softmax(0).square().sum(), x))


def test_dynamo_leaves_a_replacement_alone(device, in_python):
    @torch.compiler.disable(recursive=False)
    def eagerly(x):
        return x.softmax(0)

    x = torch.randn(4, 6, device=device)
    with ops.accelerate("softmax"):
        result = torch.compile(lambda x: eagerly(x + 1), backend="eager")(x)
    assert "softmax_kernel" in in_python
    torch.testing.assert_close(result, x.softmax(0))


def test_a_tape_holds_no_tensor(device):
    x = torch.randn(4, 6, device=device, requires_grad=True)
    references = [weakref.ref(ops.softmax(x, 0)) for _ in range(4)] + [weakref.ref(x)]
    del x
    assert not any(reference() is not None for reference in references)


def test_a_new_thread_gets_right_results(device):
    x, results = torch.randn(4, 6, device=device), []
    until_taped(ops.softmax, x, 0)
    thread = threading.Thread(target=lambda: results.append(ops.softmax(x, 0)))
    thread.start()
    thread.join()
    torch.testing.assert_close(results, [x.softmax(0)])


def test_a_gate_gives_torch_the_shapes_of_a_program_that_never_repeats(device, monkeypatch):
    seen = []
    family = gates.Family(
        "trial", {"tan": lambda x: seen.append(len(x)) or x.clone()}, lambda _: gates.Gate(0)
    )
    with gates.replaced(family):
        for length in [*range(1, 200), 1, 199]:
            torch.ones(length, device=device).tan()
    assert seen == [*range(1, 66), 1]
    assert gates.tallies()["trial", "tan"] == (66, 0, 135)


def test_a_gate_keeps_taking_a_shape_whose_numbers_change(device):
    """Or a checkpoint could meet torch's batch norm where it had saved for ours."""
    seen = []
    family = gates.Family(
        "numbers",
        {"hardshrink": lambda x, at: seen.append(at) or x.clone()},
        lambda _: gates.Gate(0),
    )
    with gates.replaced(family):
        for bound in range(1, 200):
            torch.ones(3, device=device).hardshrink(bound)
    assert seen == list(range(1, 200))


def test_a_watcher_gets_both_kernels(device):
    x, seen = torch.randn(4, 6, device=device), []

    def compare(overload, ours, theirs, args, kwargs):
        torch.testing.assert_close(ours(*args, **kwargs), theirs(*args, **kwargs))
        seen.append(overload)

    with ops.accelerate("softmax"), gates.watching(compare):
        until_taped(torch.softmax, x, 0)
    assert seen == ["softmax.int"] * 2


@pytest.mark.gpu
def test_tapes_play_on_the_current_stream_and_into_graphs(device, in_python):
    x = torch.randn(64, 64, device=device)
    until_taped(ops.softmax, x, 0)
    in_python.clear()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.softmax(x, 0)
    x.normal_()
    graph.replay()
    torch.testing.assert_close(result, x.softmax(0))
    assert not in_python
