"""The fused step against torch's optimizer on the same graph."""

import copy
import functools
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import flatout
from flatout.embedding import TTEmbedding, TTEmbeddingBag, TTEmbeddingBagCollection
from flatout.embedding.fused import Accumulator, FreeList
from flatout.embedding.rules import SEEDS, round_stochastically
from flatout.runtime.cache import Scratch
from support.embedding_oracle import assert_close, small_bag

ADAGRAD = {"fused_optimizer": "adagrad", "lr": 0.1, "eps": 1.0}
reentrant = functools.partial(checkpoint, use_reentrant=True)
recomputed = functools.partial(checkpoint, use_reentrant=False)


def compiled(function, **options):
    return torch.compile(function, **{"backend": "aot_eager", "fullgraph": True, **options})


def layer(table, ids):
    return lambda x: (x * table(ids)).tanh()


def twice(table, ids, x):
    return layer(table, ids[1])(layer(table, ids[0])(x))


def through(first, second):
    return lambda table, ids, x: second(layer(table, ids[1]), first(layer(table, ids[0]), x))


def plain(function, x):
    return function(x)


GRAPHS = {
    "twice": twice,
    "reentrant": through(reentrant, reentrant),
    "recomputed": through(recomputed, recomputed),
    "reentrant, then plain": through(reentrant, plain),
    "nested": through(plain, lambda f, x: reentrant(lambda x: reentrant(f, x), x)),
    "offloaded": lambda *arguments: with_saved_copies(twice, *arguments),
    "tied head": lambda table, ids, x: twice(table, ids, x) @ table.full_weight().T / 8,
    "only the full weight": lambda table, ids, x: x @ table.full_weight().T / 8,
    "penalty": lambda table, ids, x: twice(table, ids, x) + table.cores[1].square().mean(),
}
COMPILED_GRAPHS = {
    "whole": compiled(GRAPHS["tied head"]),
    "recomputed": compiled(GRAPHS["recomputed"]),
    "in reentrant pieces": lambda table, ids, x: GRAPHS["reentrant"](compiled(table), ids, x),
    "beside eager": lambda table, ids, x: layer(compiled(table), ids[1])(layer(table, ids[0])(x)),
}


def with_saved_copies(graph, *arguments):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        return graph(*arguments)


def assert_steps_as_torch_does(graph, device, *, steps=1, eager=None, **options):
    table = small_bag(device, **options)
    ids = torch.randint(57, (2, 2, 2), device=device)
    if table.cache is not None:
        table.cache.frequent.count(ids[:, 0], 57, None)
        table.populate_cache()
    twin, before = copy.deepcopy(table), [p.detach().clone() for p in table.parameters()]
    for name, value in ADAGRAD.items():
        setattr(table, name, value)
    optimizer = torch.optim.Adagrad(twin.parameters(), lr=0.1, eps=1.0)
    for _ in range(steps):
        x = torch.randn(2, 16, device=device, requires_grad=True)
        twin_x = x.detach().requires_grad_()
        graph(table, ids, x).square().sum().backward()
        with flatout.backend("reference"):
            (eager or graph)(twin, ids, twin_x).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        assert_close([x.grad], [twin_x.grad], 1e-4)
    assert all(parameter.grad is None for parameter in table.parameters())
    moves = [[p - b for p, b in zip(t.parameters(), before, strict=True)] for t in (table, twin)]
    assert_close(*moves, 1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("graph", GRAPHS)
@pytest.mark.parametrize("cache_size", [0, 2])
def test_one_step_for_each_backward_pass(device, graph, cache_size):
    assert_steps_as_torch_does(GRAPHS[graph], device, steps=2, cache_size=cache_size)


@pytest.mark.parametrize(("graph", "cache_size"), [("twice", 0), ("tied head", 2)])
def test_the_kernels_take_one_step_too(device, kernels, graph, cache_size):
    assert_steps_as_torch_does(GRAPHS[graph], device, cache_size=cache_size)


@pytest.mark.parametrize("graph", COMPILED_GRAPHS)
def test_one_step_for_each_compiled_backward_pass(device, graph):
    torch.compiler.reset()
    eager = GRAPHS["tied head" if graph == "whole" else "twice"]
    cache_size = 2 * (graph == "whole")
    assert_steps_as_torch_does(
        COMPILED_GRAPHS[graph], device, steps=2, eager=eager, cache_size=cache_size
    )


@pytest.mark.gpu
def test_one_step_for_each_replay_of_inductors_cuda_graphs(device):
    torch.compiler.reset()
    graph = compiled(twice, backend="inductor", mode="reduce-overhead")
    assert_steps_as_torch_does(graph, device, steps=4, eager=twice)


@pytest.mark.gpu
def test_one_step_for_look_ups_on_two_streams(device):
    side = torch.cuda.Stream()

    def graph(table, ids, x):
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            rows = table(ids[0])
        torch.cuda.current_stream().wait_stream(side)
        return layer(table, ids[1])((x * rows).tanh())

    assert_steps_as_torch_does(graph, device, steps=2, eager=twice)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_one_step_for_each_replay_of_a_captured_pass(device, dtype):
    table = small_bag(device, **ADAGRAD, dtype=dtype)
    ids, x = torch.randint(57, (2, 2, 2), device=device), torch.randn(2, 16, device=device)
    twice(table, ids, x).sum().backward()
    twin, graph = copy.deepcopy(table), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        twice(table, ids, x).sum().backward()
    graph.replay()
    twice(twin, ids, x).sum().backward()
    assert_close(table.adagrad.tensors(), twin.adagrad.tensors())
    assert_close(table.cores, twin.cores, 1e-5 if dtype == torch.float32 else 2**-7)


def test_a_pass_that_fails_leaves_nothing_for_the_next(device, backend):
    def fail(_):
        raise MemoryError

    table, ids = small_bag(device, **ADAGRAD), torch.tensor([[[3]], [[40]]], device=device)
    twin, x = copy.deepcopy(table), torch.ones(16, device=device, requires_grad=True)
    earlier = x * 2
    earlier.register_hook(fail)
    for each in (table, twin):  # This leaves the memory in which the failing pass will sum.
        (0 * each(ids[0])).sum().backward()
    with pytest.raises(MemoryError):
        (earlier * table(ids[0])).sum().backward()
    for each in (table, twin):
        each(ids[1]).sum().backward()
    assert_close(table.cores, twin.cores)


@pytest.mark.quick
def test_memory_for_sums_is_reused_only_once_it_is_released(device):
    scratch = Scratch(FreeList.allocate, capacity=1)
    plan = SimpleNamespace(device=device, sums_size=4, update=None)
    first = Accumulator(plan, scratch)
    first.release()
    running = Accumulator(plan, scratch)
    assert running.values is first.values
    running.values.add_(1)
    assert not Accumulator(plan, scratch).values.any()


@pytest.mark.quick
def test_a_table_is_freed_without_gc_and_its_last_step_still_lands(device):
    table = small_bag(device, **ADAGRAD)
    core, state = table.cores[0], weakref.ref(table.adagrad)
    before, loss = core.detach().clone(), table(torch.tensor([[3]], device=device)).sum()
    gc.disable()
    try:
        del table
        loss.backward()
        del loss
        assert state() is None
    finally:
        gc.enable()
    assert not torch.equal(core, before)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_is_right_on_average_and_keeps_what_needs_none(dtype):
    values = torch.tensor([1.0001, -0.99999, 3e-5, -1e-7, 300.01])
    for value in values:  # One seed gives each of this many elements another noise.
        rounded = round_stochastically(value.expand(SEEDS).contiguous(), dtype, torch.tensor(7))
        assert len(rounded.unique()) == 2
        assert (rounded.double().mean() - value).abs() < 0.02 * (value.to(dtype) - value).abs()
    exact = torch.tensor([0, 1, -2, 2**-24, torch.inf, torch.nan])
    exact.view(torch.int32)[-1] = 2**31 - 1  # A GPU's NaN.
    rounded = round_stochastically(exact, dtype, torch.tensor(SEEDS - 1))
    torch.testing.assert_close(rounded.float(), exact, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "lr"), [(torch.bfloat16, 2e-4), (torch.float16, 2e-5)])
def test_16_bit_cores_move_as_far_as_float32_ones(device, dtype, lr):
    narrow = TTEmbeddingBag(1000, 16, 8, fused_optimizer="sgd", lr=lr, device=device, dtype=dtype)
    wide, start = copy.deepcopy(narrow).float(), nn.utils.parameters_to_vector(narrow.cores).float()
    ids, gradient = torch.randint(1000, (16, 4), device=device), torch.randn(16, 16, device=device)
    moves = []
    for table in (narrow, wide):
        for _ in range(25):
            (table(ids) * gradient).sum().backward()
        moves.append((nn.utils.parameters_to_vector(table.cores).float() - start).detach())
    assert (moves[0] @ moves[1] / moves[1].square().sum()).item() == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_kernels_round_as_the_reference_does(device, dtype):
    start = small_bag(device, fused_optimizer="sgd", lr=3e-5, cache_size=1, dtype=dtype)
    for core in start.cores:
        core.detach().sign_()  # So that both paths' gradients are exact.
    start.cores[0].detach().mul_(2**-15)  # Subnormal in float16.
    start.cache.place(*torch.tensor([[3], [0]], device=device))
    start.cache.weight.detach().fill_(2**-6 if dtype == torch.bfloat16 else 2**-3)
    results = []
    for backend in ("reference", "triton"):
        table = copy.deepcopy(start)
        torch.manual_seed(1)
        with flatout.backend(backend):
            (table(torch.tensor([[3, 40]], device=device)) * 0.625).sum().backward()
        results.append(nn.utils.parameters_to_vector(table.parameters()))
        assert len(table.cache.weight.unique()) == 2
    assert torch.equal(*results)


def test_a_scaled_step_is_unscaled_and_an_overflow_lowers_the_scale(device, backend):
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    table = small_bag(device, **ADAGRAD, grad_scaler=scaler)
    twin, ids = copy.deepcopy(table), torch.tensor([[3, 40]], device=device)
    assert twin.grad_scaler is None
    with flatout.backend("reference"):
        twin(ids).sum().backward()
    for factor, scale in ((1, 1024), (100, 512)):
        with torch.autocast(device.type, torch.float16):
            loss = factor * table(ids).half().float().sum()
        scaler.scale(loss).backward()
        scaler.update()
        assert scaler.get_scale() == scale
        assert_close(table.state_dict().values(), twin.state_dict().values())


@pytest.mark.quick
def test_float16_autocast_without_a_scaler_is_refused(device):
    table, ids = small_bag(device, **ADAGRAD), torch.tensor([[3]], device=device)
    with torch.autocast(device.type, torch.bfloat16):
        table(ids)
    with torch.autocast(device.type, torch.float16):
        with pytest.raises(ValueError, match="grad_scaler is None under float16 autocast"):
            table(ids)
        with torch.no_grad():
            table(ids)
        table.grad_scaler = torch.amp.GradScaler(device.type, enabled=False)
        table(ids).sum().backward()
    assert table.adagrad.tensors()[0].any()
    with pytest.raises(TypeError, match="grad_scaler is 1024"):
        table.grad_scaler = 1024


@pytest.mark.quick
def test_a_collection_passes_its_settings_to_every_table(device):
    make = functools.partial(TTEmbeddingBagCollection, [20, 20], [16, 6], 8, device=device)
    late, early = make(), make(**ADAGRAD)
    early.load_state_dict(late.state_dict(), strict=False)
    ids = torch.zeros(2, 1, 1, dtype=torch.int64, device=device)
    late(ids).sum().backward()  # These gradients are another optimizer's.
    for name, value in ADAGRAD.items():
        setattr(late, name, value)
    for tables in (late, early):
        (tables(ids).sum() + tables.full_weight(1).sum()).backward()
    assert late.fused_optimizer == "adagrad"
    assert all(parameter.grad is None for parameter in late.parameters())
    torch.testing.assert_close(late.state_dict(), early.state_dict())
    with pytest.raises(ValueError, match="fused_optimizer is 'lamb'"):
        late.fused_optimizer = "lamb"


def test_a_pretrained_table_with_a_fused_optimizer_trains(device):
    table = TTEmbedding.from_pretrained(torch.randn(20, 4, device=device), 2, **ADAGRAD)
    before = table.cores[0].detach().clone()
    table(torch.tensor([3], device=device)).sum().backward()
    assert not torch.equal(table.cores[0], before)


def test_the_fused_adam_is_torchs_for_four_cores_of_which_one_is_frozen(device, backend):
    plain = TTEmbeddingBag(57, 16, [3] * 3, device=device)
    plain.cores[1].requires_grad_(False)
    fused, optimizer = copy.deepcopy(plain), torch.optim.Adam(plain.parameters(), 0.01, eps=0.1)
    fused.fused_optimizer, fused.eps = "adam", 0.1
    for ids in torch.randint(57, (2, 2, 2), device=device):
        for bag in (plain, fused):
            bag(ids).sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert_close(fused.cores, plain.cores)
