"""What only a compiler or a GPU can show."""

import contextlib
from unittest import mock

import pytest
import torch

from flatout import optim
from flatout.optim.executor import batch
from flatout.optim.executor.fused import upload_as_arguments
from support.accuracy import relative_error
from support.optim_contract import (
    SHAPES,
    assert_identical,
    give_grads,
    joined,
    make_params,
    pose_lightning,
    train,
)


def step_once(name, dtype, options):
    param = torch.empty(1024, 1024, dtype=dtype)
    param.grad = torch.empty_like(param)
    getattr(optim, name)([param], **options).step()


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", torch.float32, {"max_grad_norm": 1.0, "update_clipping": "trust_region"}),
        ("AdamW", torch.bfloat16, {}),
        ("AdamW", torch.bfloat16, {"param_ecc": "bf16+8", "state_dtype": torch.int8}),
        ("AdamW", torch.bfloat16, {"state_dtype": torch.int4}),
        ("Adafactor", torch.bfloat16, {}),
        ("NAdam", torch.float16, {"lr": torch.tensor(0.1), "caution": True}),
        ("SFAdamW", torch.float16, {"ecc": "fp16+16", "gradient_clipping": "mu_law"}),
        ("Rprop", torch.float32, {}),
    ],
)
def test_compiles_ahead_with_wide_loads_and_no_spills(name, dtype, options, compile_ahead):
    for kernel in compile_ahead(step_once, name, dtype, options):
        assert not kernel.spilled_bytes
        if kernel.name in ("optimizer_pass", "sum_squares_kernel"):
            assert kernel.has_wide_loads or "ld.global.v2.b32" in kernel.ptx
            assert kernel.registers <= 128


def capture_and_shard():
    upload_as_arguments(torch.arange(3), torch.device("cpu"))
    sharding = mock.patch.object(batch, "sharding_of", return_value="some ranks")
    with sharding, mock.patch.object(batch, "add_over_shards"):
        step_once("SGD", torch.float32, {"update_clipping": "l2"})


def test_the_kernels_for_graphs_and_shards_compile_ahead(compile_ahead):
    names = {kernel.name for kernel in compile_ahead(capture_and_shard)}
    assert {"write_words", "collect_sums_kernel"} <= names


def test_words_sent_as_arguments_arrive_whole(device):
    words = torch.tensor([[0, 1, -1, 16, 2**40 + 1, -(2**62)]] * 30)
    assert upload_as_arguments(words, device).tolist() == words.tolist()


@contextlib.contextmanager
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug")
def test_a_step_never_waits_for_the_gpu(device, monkeypatch):
    pose_lightning(monkeypatch, imported=False)
    params = make_params(SHAPES, device)
    optimizer = optim.AdamW(params, lr=torch.tensor(0.1, device=device), max_grad_norm=1.0)
    scaler = torch.amp.GradScaler()
    scaler.scale(torch.ones((), device=device))
    for step in range(4):
        give_grads(params, step)
        params[step].grad = None
        with no_syncs():
            scaler.step(optimizer)
            scaler.update()
    assert [optimizer.state[param]["step"].item() for param in params] == [3] * 4


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1.0, "warmup_steps": 4}])
@pytest.mark.parametrize("disturbance", ["none", "new gradients", "new plan"])
def test_a_captured_step_keeps_counting_and_follows_a_tensor_lr(options, disturbance, device):
    results = []
    for captured in (True, False):
        params = make_params(SHAPES, device, torch.bfloat16)
        lr = torch.tensor(0.1, device=device)
        optimizer = optim.AdamW(params, lr=lr, **options)
        train(optimizer, params, 1)
        if disturbance == "new plan":
            optimizer.state = dict(optimizer.state)
        grads = [x.grad if disturbance == "none" else x.grad.clone() for x in params]
        for param, grad in zip(params, grads, strict=True):
            param.grad = grad
        step = optimizer.step
        if captured:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                optimizer.step()
            step = graph.replay
        for index in range(1, 4):
            train(optimizer, params, [index])  # An eager step in between, with other addresses.
            lr *= 0.5
            for param, grad in zip(params, grads, strict=True):
                param.grad = grad.copy_(-param.grad)
            step()
        results.append((joined(params), optimizer.state[params[0]]["step"]))
    assert_identical(*results)
    assert results[0][1] == 7


@pytest.mark.gpu
def test_capturing_a_first_step_is_refused(device):
    params = make_params(SHAPES, device)
    give_grads(params, 0)
    optimizer = optim.AdamW(params)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        params[0].grad.mul_(2)
        with pytest.raises(RuntimeError, match="before capturing"):
            optimizer.step()


@pytest.mark.gpu
def test_tensors_past_2_to_the_31_move_from_end_to_end(device):
    params = [torch.zeros(n, device=device, dtype=torch.bfloat16) for n in (2**31 + 8, 5000)]
    for param in params:
        param.grad = torch.ones_like(param)
    optim.SGD(params, lr=1.0).step()
    assert [(param.min().item(), param.max().item()) for param in params] == [(-1, -1)] * 2
    del params, param
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [0, 1])
def test_large_sums_are_right_and_repeatable(offset, device):
    results = []
    for dtype in (torch.float32, torch.float32, torch.float64):
        torch.manual_seed(0)
        params = [torch.zeros(n, device=device, dtype=dtype) for n in (10_000_019, 4096, 3)]
        optimizer = optim.SignLaProp(params, gradient_clipping="global_l2")
        for param in params:
            param.grad = torch.randn(len(param) + offset, device=device).to(dtype)[offset:]
        optimizer.step()
        results.append(torch.cat(params))
    assert torch.equal(results[0], results[1])
    assert relative_error(results[0], results[2]) < 1e-5


@pytest.mark.gpu
def test_a_step_needs_no_memory_beyond_state_and_table(device):
    params = make_params([(1024, 1024)] * 4, device)
    give_grads(params, 0)
    optimizer = optim.AdamW(params, max_grad_norm=1.0, caution=True)
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.max_memory_allocated() - before < 8.05 * 4 * 1024**2
