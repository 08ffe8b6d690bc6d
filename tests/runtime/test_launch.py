import sysconfig
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from flatout.runtime.graphs import Replay, capture
from flatout.runtime.integers import ceil_div
from flatout.runtime.kernel_helpers import narrow
from flatout.runtime.launch import Launch

COMPILE = "flatout.runtime.launch.compile_kernel"


@triton.jit
def scale_kernel(source_ptr, target_ptr, factor, length, BLOCK: tl.constexpr = 1024):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source_ptr + offsets, mask=offsets < length).to(tl.float32) * factor
    result = narrow(values, target_ptr.dtype.element_ty)
    tl.store(target_ptr + offsets, result, mask=offsets < length)


@triton.jit
def add_pair_kernel(target_ptr, pair):
    tl.store(target_ptr, tl.load(pair[0]) + pair[1])


def scale(source, factor):
    target = torch.empty_like(source)
    length = source.numel()
    Launch(scale_kernel, (ceil_div(length, 1024),), length=length)(source, target, factor)
    return target


def test_one_launch_serves_every_dtype_alignment_and_length(device):
    launch = Launch(scale_kernel, BLOCK=512)
    for dtype in (torch.float32, torch.bfloat16):
        storage = torch.randn(1100, device=device).to(dtype)
        for start, length in [(0, 1024), (0, 1), (1, 1024), (0, 1023), (0, 1024)]:
            source = storage[start : start + length]
            target = torch.zeros(1100, device=device, dtype=dtype)
            launch(source, target, 3.0, length, grid=(ceil_div(length, 512),))
            assert torch.equal(target[:length], source * 3)
            assert not target[length:].any()


def test_a_planned_launch_follows_addresses_and_alignment(device, with_helper):
    launch = Launch(scale_kernel, (1,), length=1024)
    storage = torch.randn(1100, device=device)
    for start, factor in [(0, 2.0), (4, 3.0), (1, 4.0), (8, 5.0)]:
        source, target = storage[start : start + 1024], torch.zeros(1024, device=device)
        launch.run((source, target), factor)
        assert torch.equal(target, source * factor)


def test_tuples_and_wide_integers(device):
    launch = Launch(add_pair_kernel)
    source, target = torch.tensor([5], device=device), torch.tensor([0], device=device)
    for addend in (1, 7, 16, 2**40 + 1):
        launch(target, (source, addend))
        assert target.item() == 5 + addend


@pytest.fixture
def loaded_kernels(monkeypatch):
    """A stand-in for the driver, with the compiled kernels that have not been collected."""
    alive = weakref.WeakSet()

    class CompiledKernel:
        function, packed_metadata, run = 1, (), staticmethod(lambda *_: None)

    def compile_anew(*_, **__):
        alive.add(kernel := CompiledKernel())
        return kernel

    monkeypatch.setattr("flatout.runtime.launch.interpreting", lambda: False)
    monkeypatch.setattr(COMPILE, compile_anew)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: -1)
    monkeypatch.setattr("flatout.runtime.private.raw_stream", lambda _: 0)
    return alive


def test_a_launch_keeps_its_kernel_loaded(loaded_kernels):
    launch = Launch(mock.Mock(params=[]))
    launch(torch.ones(4))
    launch(torch.ones(4))
    assert len(loaded_kernels) == 1
    del launch
    assert not loaded_kernels


@pytest.mark.parametrize(
    ("compiler", "has_headers", "message"),
    [
        ("absent", True, "needs a C compiler, .* `apt-get install gcc libc6-dev`"),
        ("true", False, r"needs Python's headers, .* `apt-get install python3.\d+-dev`"),
        ("true", True, "^another cause$"),
    ],
)
def test_a_first_call_says_what_to_install(
    compiler, has_headers, message, loaded_kernels, monkeypatch, tmp_path
):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setitem(sysconfig.get_config_vars(), "INCLUDEPY", str(tmp_path))
    if has_headers:
        (tmp_path / "Python.h").touch()
    Launch(mock.Mock(params=[]))(torch.ones(4))  # As when Triton's cache has the launcher.
    monkeypatch.setattr(COMPILE, mock.Mock(side_effect=RuntimeError("another cause")))
    with pytest.raises(RuntimeError, match=message):
        Launch(mock.Mock(params=[]))(torch.ones(4))


@pytest.mark.parametrize(("is_amd", "kernels"), [(False, 1), (True, 2)])
def test_amd_gets_another_kernel_for_a_large_storage(loaded_kernels, monkeypatch, is_amd, kernels):
    monkeypatch.setattr("flatout.runtime.launch._IS_AMD", is_amd)
    launch = Launch(mock.Mock(params=[]))
    launch(torch.empty(4, dtype=torch.uint8))
    launch(torch.empty(2**31, dtype=torch.uint8)[:4])
    assert len(loaded_kernels) == kernels


def test_narrowing_rounds_as_torch_does(device):
    special = torch.tensor([float("nan"), float("inf"), -0.0, 3.4e38, 1.00390625, 1.01171875])
    source = torch.cat([special, torch.randn(1000)]).to(device)
    target = torch.empty_like(source, dtype=torch.bfloat16)
    Launch(scale_kernel, length=source.numel())(source, target, 1.0)
    torch.testing.assert_close(target, source.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_replay_does_the_work_once_a_call(device):
    values = torch.ones(8, device=device)
    double = Launch(scale_kernel, length=8)
    replay = Replay(lambda: double(values, values, 2.0), device)
    for count in range(1, 5):
        replay()
        assert values.tolist() == [2**count] * 8


@pytest.mark.gpu
def test_replay_joins_a_users_capture(device):
    values = torch.zeros(8, device=device)
    replay = Replay(lambda: values.add_(1), device)
    replay()
    replay()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replay()
    graph.replay()
    assert values.tolist() == [3] * 8


@pytest.mark.gpu
def test_launches_follow_the_current_stream(device):
    source = torch.zeros(1024, device=device)
    scale(source, 2.0)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        source.fill_(1)
        target = scale(source, 2.0)
    torch.cuda.synchronize()
    assert target.tolist() == [2] * 1024


def scale_half_precision(length):
    scale(torch.empty(length, dtype=torch.bfloat16), 2.0)


def test_ahead_of_time_compiles_tell_wide_loads_from_narrow_ones(compile_ahead):
    (aligned,) = compile_ahead(scale_half_precision, 4096)
    (ragged,) = compile_ahead(scale_half_precision, 4097)
    assert aligned.has_wide_loads
    assert not ragged.has_wide_loads
    assert not aligned.spilled_bytes
    assert not aligned.uses_tensor_cores


@pytest.mark.gpu
def test_a_failed_capture_leaves_the_device_usable(device):
    values = torch.ones(8, device=device)
    with pytest.raises(RuntimeError):
        capture(lambda: (values * 2).sum().item(), device)
    assert torch.rand(8, device=device).sum() > 0
    reserved = torch.cuda.memory_reserved()
    torch.empty(1 << 30, dtype=torch.uint8, device=device)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() <= reserved


@pytest.mark.gpu
def test_a_capture_makes_room_when_the_cache_has_filled_the_card(device, monkeypatch):
    torch.empty(1 << 30, dtype=torch.uint8, device=device)
    reserved = torch.cuda.memory_reserved()
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 20, 1 << 40))
    capture(lambda: torch.ones(8, device=device), device)
    assert torch.cuda.memory_reserved() < reserved


@pytest.mark.gpu
def test_graphs_for_different_streams_are_captured_on_different_streams(device):
    def work():
        captured_on.append(torch.cuda.current_stream())
        torch.cuda._sleep(1)

    captured_on = []
    for stream in [torch.cuda.current_stream(), torch.cuda.Stream()] * 2:
        with torch.cuda.stream(stream):
            capture(work, device)
    assert captured_on[0] == captured_on[2] != captured_on[1] == captured_on[3]


@pytest.mark.gpu
def test_a_graph_outlives_another_that_also_used_cublas(device):
    # A long inner dimension makes cuBLAS split it, and sum the parts in its workspace.
    tall = torch.randn(1 << 16, 128, device=device, dtype=torch.bfloat16)
    expected = tall.T @ tall
    result = torch.zeros_like(expected)
    first, second = (capture(lambda: torch.mm(tall.T, tall, out=result), device) for _ in range(2))
    del first
    torch.cuda.empty_cache()
    second.replay()
    torch.testing.assert_close(result, expected)
