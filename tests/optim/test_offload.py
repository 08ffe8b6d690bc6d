"""State in host memory. Without a GPU, the interpreter's kernels go through the same copies."""

import copy
import gc

import pytest
import torch

import flatout
from flatout import optim
from flatout.optim.executor import offload
from support.optim_contract import (
    assert_identical,
    give_grads,
    joined,
    make_params,
    state_of,
    through_a_file,
    train,
)

LARGE = [(3000, 1001), (5,), (2**20,), (700, 700), (0,)]


@pytest.fixture
def small_chunks(monkeypatch):
    """Chunks of 16 blocks, in which all but the smallest tensors are copied."""
    monkeypatch.setattr(offload, "_LARGEST_CHUNK", 1)
    monkeypatch.setattr(offload, "_LEAST_COPIED", 4096)


def both_ways(run):
    assert_identical(run(offload_state=True), run())


@pytest.mark.parametrize(
    ("name", "options", "size"),
    [("AdamW", {"state_dtype": torch.int4}, 9001), ("SignLaProp", {}, 100_001)],
)
def test_chunks_give_the_same_bits(name, options, size, device, kernels, small_chunks):
    def run(**placement):
        params = make_params([(5000,), (7,), (size,), (0,)], device)
        optimizer = getattr(optim, name)(params, lr=0.1, **options, **placement)
        train(optimizer, params, 1)
        give_grads(params, 1)
        params[0].grad = None
        optimizer.step()
        return joined(params), state_of(optimizer)

    both_ways(run)


def test_an_overflow_leaves_host_state_as_it_was(device, kernels, small_chunks):
    def overwrite(update, step):
        step.state("last").value = update
        return update

    params = make_params([(9000,)], device)
    optimizer = optim.Optimizer(params, overwrite, lr=0.1, offload_state=True)
    train(optimizer, params, 1)
    before = state_of(optimizer)
    optimizer.found_inf = torch.ones((), device=device)
    train(optimizer, params, [1])
    assert_identical(state_of(optimizer), before)


@pytest.mark.parametrize(
    ("name", "dtype", "options"),
    [
        ("AdamW", torch.float64, {"ema_decay": 0.5}),
        ("SFAdamW", torch.bfloat16, {"param_ecc": "bf16+8", "ecc": "bf16+8"}),
        ("HeavySOAP", torch.float32, {"precondition_frequency": 1}),
        ("Muon", torch.float32, {"state_dtype": torch.int8}),
    ],
)
def test_other_paths_modes_and_stages_find_it(name, dtype, options, device):
    def run(**placement):
        params = make_params([(12, 8), (12, 8)], device, dtype)
        optimizer = getattr(optim, name)(params, lr=0.1, **options, **placement)
        results = [train(optimizer, params, 4)]
        if "ema_decay" in options:
            with optimizer.ema_weights():
                results.append(joined(params))
        if name == "SFAdamW":
            optimizer.eval()
        return results, joined(params), state_of(optimizer)

    both_ways(run)


def test_a_checkpoint_does_not_overrule_where_state_was_put(device):
    params = make_params([(8,)], device)
    saved = optim.AdamW(params, offload_state=True).state_dict()
    plain = optim.AdamW(params).state_dict()
    assert "offload_state" not in plain["param_groups"][0]
    for given, checkpoint, expected in ((False, saved, False), (True, plain, True)):
        optimizer = optim.AdamW(params, offload_state=given)
        optimizer.load_state_dict(checkpoint)
        assert optimizer.param_groups[0]["offload_state"] is expected
    with pytest.raises(ValueError, match="offload_state"):
        optim.AdamW(params, offload_state="cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"state_dtype": torch.int8, "caution": True}])
@pytest.mark.parametrize("path", ["triton", "reference"])
def test_large_state_stays_off_the_gpu_and_resumes(path, options, device):
    def run(**placement):
        params = make_params(LARGE, device)
        optimizer = optim.AdamW(params, lr=0.1, **options, **placement)
        for step in range(3):
            give_grads(params, step)
            optimizer.step()
            optimizer.step()
            if step == 0:
                optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        assert optimizer.state[params[0]]["exp_avg"].is_pinned() == bool(placement)
        return state_of(copy.deepcopy(optimizer)), joined(params)

    with flatout.backend(path):
        both_ways(run)


@pytest.mark.gpu
def test_it_holds_no_gpu_memory_between_steps_and_can_be_brought_back(device):
    params = make_params([(2048, 2048)] * 8, device)
    give_grads(params, 0)
    optimizer = optim.AdamW(params, offload_state=True)
    gc.collect()
    before, state_bytes = torch.cuda.memory_allocated(), 2 * 8 * params[0].nbytes
    torch.cuda.reset_peak_memory_stats()
    optimizer.step()
    assert torch.cuda.memory_allocated() - before < state_bytes / 100
    assert torch.cuda.max_memory_allocated() - before < state_bytes / 4
    optimizer.param_groups[0]["offload_state"] = False
    optimizer.step()
    torch.testing.assert_close(optimizer.state[params[-1]]["exp_avg"], 0.19 * params[-1].grad)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug")
def test_it_never_waits_and_can_be_captured(device):
    def run(**placement):
        params = make_params(LARGE, device)
        optimizer = optim.AdamW(params, lr=0.1, **placement)
        train(optimizer, params, 1)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            optimizer.step()
        torch.cuda.set_sync_debug_mode("error")
        try:
            for step in (graph.replay, optimizer.step, graph.replay):
                step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return state_of(optimizer), joined(params)

    both_ways(run)
