"""Fused updates, determinism, and life inside torch.compile and CUDA graphs."""

import copy
import functools
import pickle

import pytest
import torch

from flatout.embedding import TTEmbedding, TTEmbeddingBag
from support.embedding_oracle import (
    assert_close,
    assert_matches_oracle,
    deterministic,
    expected_of,
    leaves,
    on_cpu,
    ragged,
    small_bag,
)

OPTIMIZERS = {"sgd": torch.optim.SGD, "adagrad": functools.partial(torch.optim.Adagrad, eps=0.1)}


def assert_steps_like_torch(bag, rule, batches, tolerance=1e-5):
    start, cores = leaves(bag.cores), leaves(bag.cores)
    optimizer = OPTIMIZERS[rule](cores, lr=float(bag.lr))
    for batch in batches:
        output = bag(*batch)
        gradient = torch.randn_like(output)
        output.backward(gradient)
        optimizer.zero_grad()
        expected_of(bag, cores, *batch).backward(on_cpu(gradient))
        optimizer.step()
    assert all(core.grad is None for core in bag.cores)
    moved = [now - before for now, before in zip(leaves(bag.cores), start, strict=True)]
    assert_close(moved, [now - before for now, before in zip(cores, start, strict=True)], tolerance)


@pytest.mark.parametrize(("rule", "cores"), [("sgd", 2), ("sgd", 3), ("adagrad", 4)])
def test_fused_steps_match_torch_optim(device, backend, rule, cores):
    options = {"fused_optimizer": rule, "lr": 0.05, "eps": 0.1, "device": device}
    bag = TTEmbeddingBag(57, 16, [8] * (cores - 1), **options)
    assert_steps_like_torch(bag, rule, [ragged(57, [3, 0, 6], device) for _ in range(2)])


def test_the_fused_step_reaches_the_last_row_of_every_core(device, backend):
    options = {"fused_optimizer": "sgd", "lr": 0.5, "device": device}
    bag = TTEmbeddingBag(11_000_000, 64, 32, (200, 220, 250), **options)
    if device.type == "cpu":  # The interpreter takes a minute over a million elements.
        bag = TTEmbeddingBag(11_000_000, 4, 2, (200, 220, 250), **options)
    assert_steps_like_torch(bag, "sgd", [(torch.tensor([[10_999_999, 0]], device=device),)])


def test_a_tensor_learning_rate_max_pooling_and_strided_cores(device, backend):
    lr = torch.tensor(0.05, device=device)
    bag = small_bag(device, mode="max", fused_optimizer="adagrad", lr=lr, eps=0.1)
    bag.to(memory_format=torch.channels_last)
    assert_steps_like_torch(bag, "adagrad", [ragged(57, [3, 0, 6], device) for _ in range(2)])


def test_adagrad_in_bfloat16_keeps_float32_state(device, backend):
    bag = small_bag(device, fused_optimizer="adagrad", lr=0.5, eps=0.1).bfloat16()
    assert_steps_like_torch(bag, "adagrad", [ragged(57, [3, 6], device)], tolerance=1e-2)
    assert bag.state_dict()["adagrad.1"].dtype == torch.float32


@pytest.mark.quick
def test_rows_not_looked_up_and_frozen_cores_stay_even_with_no_eps(device, backend):
    bag = small_bag(device, fused_optimizer="adagrad", eps=0)
    bag.cores[1].requires_grad_(False)
    before = [core.detach().clone() for core in bag.cores]
    versions = [core._version for core in bag.cores]
    bag(torch.tensor([[0]], device=device)).sum().backward()
    assert torch.equal(bag.cores[1], before[1])
    for k in (0, 2):
        assert torch.equal(bag.cores[k][1:], before[k][1:])
        assert (bag.cores[k][0] != before[k][0]).all()
        assert bag.cores[k]._version > versions[k]


def test_the_learning_rate_is_that_of_the_forward_pass(device):
    bag = small_bag(device, fused_optimizer="sgd", lr=0)
    before = copy.deepcopy(bag.state_dict())
    output = bag(*ragged(57, [4], device))
    bag.lr = 1.0
    output.sum().backward()
    torch.testing.assert_close(bag.state_dict(), before, rtol=0, atol=0)


def test_two_half_batches_accumulate_to_the_whole(device, backend):
    bag, ids = small_bag(device), torch.randint(57, (4, 3), device=device)
    whole = torch.autograd.grad(bag(ids).square().sum(), list(bag.cores))
    for half in ids.chunk(2):
        bag(half).square().sum().backward()
    assert_close([core.grad for core in bag.cores], whole)


def test_a_fused_step_is_repeated_only_through_a_retained_graph(device):
    loss = small_bag(device, fused_optimizer="sgd")(*ragged(57, [3], device)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_parametrised_cores_take_gradients_and_refuse_a_fused_step(device):
    bag, ids = small_bag(device), torch.randint(57, (2, 3), device=device)
    torch.nn.utils.parametrize.register_parametrization(bag.cores, "0", torch.nn.Tanh())
    assert_close([bag(ids)], [bag.full_weight()[ids].sum(1)])
    bag.fused_optimizer = "sgd"
    with pytest.raises(ValueError, match="step would be lost"):
        bag(ids)


def test_a_second_derivative_is_refused(device):
    bag = small_bag(device)
    loss = bag(*ragged(57, [3], device)).square().sum()
    (gradient,) = torch.autograd.grad(loss, bag.cores[0], create_graph=True)
    with pytest.raises(RuntimeError, match="differentiate twice"):
        gradient.sum().backward()


@pytest.mark.parametrize("cores", [2, 3, 4])
def test_deterministic_mode_is_right(device, kernels, cores):
    bag = TTEmbeddingBag(57, 16, [8] * (cores - 1), mode="mean", padding_idx=3, device=device)
    ids, offsets = ragged(57, [40, 0, 9], device)
    ids[:36], ids[37] = 8, 3
    with deterministic():
        assert_matches_oracle(bag, ids, offsets)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [24, 64])
def test_no_sum_is_cleared_before_it_is_read(device, width):
    bag = TTEmbeddingBag(1001, width, rank=5, device=device)
    for _ in range(30):  # A race shows only now and then.
        assert_matches_oracle(bag, *ragged(1001, [40, 0, 70], device))


@pytest.mark.gpu
@pytest.mark.parametrize("cores", [3, 4])
def test_deterministic_mode_repeats_bit_for_bit(device, cores):
    start = TTEmbeddingBag(5000, 16, [8] * (cores - 1), fused_optimizer="adagrad", device=device)
    ids = torch.randint(5000, (2048, 20), device=device)
    runs = []
    for _ in range(3):
        bag = copy.deepcopy(start)
        with deterministic():
            output = bag(ids)
            output.square().sum().backward()
        runs.append([output, *bag.state_dict().values()])
    torch.testing.assert_close(runs[1:], runs[:1] * 2, rtol=0, atol=0)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("backend", "options"),
    [
        ("triton", {}),
        ("reference", {"mode": "max"}),
        ("triton", {"fused_optimizer": "adagrad", "eps": 0.1, "cache_size": 4}),
    ],
    ids=["gradients", "max", "fused and cached"],
    indirect=["backend"],
)
def test_compiles_whole_for_any_batch_and_learning_rate(device, backend, compiler, options):
    torch.compiler.reset()
    bag = small_bag(device, **options)
    if bag.cache is not None:
        bag.cache.frequent.count(torch.arange(57, device=device)[::8], 57, None)
        bag.populate_cache()
    twin = copy.deepcopy(bag)
    compiled = torch.compile(twin, fullgraph=True, dynamic=True, backend=compiler)
    for step, lengths in enumerate([[3, 0, 16], [2, 5, 1, 4]]):
        batch = ragged(57, lengths, device)
        bag.lr = twin.lr = 0.01 / (step + 1)
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outputs = [bag(*batch), compiled(*batch)]
        for output in outputs:
            output.square().sum().backward()
        torch.testing.assert_close(*outputs)
    torch.testing.assert_close(list(twin.parameters()), list(bag.parameters()))
    torch.testing.assert_close([c.grad for c in twin.cores], [c.grad for c in bag.cores])


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"mode": "max", "cache_size": 4}])
def test_a_captured_step_follows_new_ids_and_learning_rates(device, options):
    lr = torch.tensor(0.01, device=device)
    bag = small_bag(device, fused_optimizer="sgd", lr=lr, **options)
    ids, offsets = ragged(57, [3, 0, 6], device)
    bag(ids, offsets).sum().backward()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        bag(ids, offsets).sum().backward()
    if bag.cache is not None:
        bag.populate_cache()
    twin = copy.deepcopy(bag)
    for rate in (0.02, 0.005):
        ids[::2].random_(57)
        lr.fill_(rate)
        twin.lr = rate
        graph.replay()
        twin(ids, offsets).sum().backward()
    assert_close(bag.parameters(), twin.parameters())


@pytest.mark.gpu
def test_a_step_never_waits_for_the_device_and_needs_little_scratch(device):
    bag = TTEmbeddingBag(11_000_000, 64, fused_optimizer="sgd", lr=1e-6, device=device)
    ids = torch.randint(11_000_000, (16384, 20), device=device)
    gradient = torch.rand(16384, 64, device=device)
    bag(ids).backward(gradient)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    torch.cuda.set_sync_debug_mode("error")
    try:
        bag(ids).backward(gradient)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.max_memory_allocated() - before < 32e6


@pytest.mark.gpu
def test_tables_of_one_shape_train_on_two_streams_at_once(device):
    first = TTEmbeddingBag(10**6, 64, fused_optimizer="sgd", lr=1e-4, device=device)
    second, alone = copy.deepcopy(first), copy.deepcopy(first)
    batches = torch.randint(10**6, (8, 2048, 20), device=device)
    streams = [torch.cuda.Stream(), torch.cuda.Stream()]
    for ids in batches:
        alone(ids).sum().backward()
    torch.cuda.synchronize()
    for ids in batches:
        for bag, stream in zip((first, second), streams, strict=True):
            with torch.cuda.stream(stream):
                bag(ids).sum().backward()
    torch.cuda.synchronize()
    assert_close([*first.cores, *second.cores], [*alone.cores] * 2)


@pytest.mark.quick
def test_tables_survive_pickling_and_the_meta_device(device):
    table = TTEmbedding(57, 16, 8, device=device)
    ids = torch.arange(57, device=device)[::9]
    emptied = TTEmbedding(57, 16, 8, device="meta").to_empty(device=device)
    emptied.load_state_dict(table.state_dict())
    assigned = TTEmbedding(57, 16, 8, device="meta")
    assigned.load_state_dict(table.state_dict(), assign=True)
    for other in (pickle.loads(pickle.dumps(table)), emptied, assigned):
        assert torch.equal(other(ids), table(ids))
        other.fused_optimizer = "adagrad"
        revived = pickle.loads(pickle.dumps(other))
        revived.full_weight().sum().backward()
        assert revived.adagrad.tensors()[0].all()
