import copy
import math

import pytest
import torch

import flatout
from flatout.compat.tt_embeddings_ops import (
    OptimType,
    TableBatchedTTEmbeddingBag,
    TTEmbeddingBag,
    suggested_tt_shapes,
)
from support.embedding_oracle import (
    assert_close,
    expected_bags,
    leaves,
    on_cpu,
    ragged,
    raise_any_fault,
)

SHAPES = (57, 16, [8, 8], [4, 3, 5], [2, 2, 4])
ROWS = [(1, 2, 8), (8, 2, 8), (8, 4, 1)]


def rows_served(bag, ids):
    ids = torch.tensor(ids, device=bag.L.device)
    return bag(ids, torch.arange(len(ids) + 1, device=ids.device)).detach().cpu()


def fbtt_checkpoint(**cache):
    """The published test vector, under the keys that FBTT saves."""
    state = {
        "L": torch.tensor([6, 2, 1]),
        "hashtbl": torch.empty(0, dtype=torch.int64),
        "cache_state": torch.empty(0, dtype=torch.int32),
    }
    for k, p in enumerate((2, 3, 2)):
        state[f"tt_cores.{k}"] = (torch.arange(4.0 * p) * (k + 2) % 7 - 3).view(1, p, 4)
        state[f"optimizer_state.optimizer_state{k}"] = torch.empty(0)
    return state | {key: torch.as_tensor(value) for key, value in cache.items()}


def vector_bag(**options):
    return TTEmbeddingBag(12, 4, [2, 2], [2, 3, 2], [2, 1, 2], **options)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("arguments", "shapes"),
    [
        ((1682,), [10, 13, 13]),
        ((50257,), [30, 40, 50]),
        ((10131227,), [200, 220, 250]),
        ((11000000,), [200, 220, 250]),
        ((10**6, 4), [25, 40, 25, 40]),
        ((16,), [2, 2, 4]),
        ((32,), [2, 4, 4]),
        ((256,), [4, 8, 8]),
        ((128,), [5, 5, 8]),
        ((768, 3, False), [8, 8, 12]),
        ((7, 3, False), [1, 1, 7]),
        ((1,), [1, 1, 1]),
    ],
)
def test_suggested_shapes(arguments, shapes):
    assert suggested_tt_shapes(*arguments) == shapes


@pytest.mark.parametrize("width", [6, 96, 128, 768])
def test_widths_that_fbtt_rounds_away_work(width):
    bag = TTEmbeddingBag(1682, width, [2, 2])
    assert (bag.tt_p_shapes, bag.tt_ranks) == ([10, 13, 13], [1, 2, 2, 1])
    assert bag.full_weight().shape == (1690, width)
    assert_close([rows_served(bag, [1681])], [bag.full_weight()[1681:1682]])


@pytest.mark.parametrize("optimizer", [None, OptimType.EXACT_SGD, OptimType.EXACT_ADAGRAD])
def test_batched_tables_train_as_autograd_says(device, backend, optimizer):
    options = {"optimizer": optimizer} if optimizer else {"sparse": False}
    tables = TableBatchedTTEmbeddingBag(2, *SHAPES, eps=0.1, device=device, **options)
    tables.set_learning_rate(0.5)
    ids, offsets = ragged(57, [2, 0, 3, 1, 4, 0], device, closing=True)
    flat = leaves(tables.tt_cores)
    output = tables(ids, offsets)
    gradient = torch.randn(16, 3, 2, device=device).permute(2, 1, 0)
    output.backward(gradient)

    cores = [[c[t].view(-1, *row) for c, row in zip(flat, ROWS, strict=True)] for t in range(2)]
    expected = torch.stack(
        [expected_bags(cores[t], ids, offsets[:-1])[3 * t :][:3] for t in (0, 1)]
    )
    gradients = torch.autograd.grad(expected, flat, on_cpu(gradient))
    assert_close([output], [expected])
    if optimizer is None:
        assert_close([core.grad for core in tables.tt_cores], gradients)
        return
    if optimizer is OptimType.EXACT_ADAGRAD:
        assert_close(tables.optimizer_state, [g * g for g in gradients])
        gradients = [g / (g.abs() + 0.1) for g in gradients]
    assert_close(tables.tt_cores, [core - 0.5 * g for core, g in zip(flat, gradients, strict=True)])


def test_a_missing_closing_offset_is_an_error(device, backend):
    bag = TTEmbeddingBag(*SHAPES, device=device)

    def look_up_and_wait():
        bag(torch.tensor([1, 2, 4, 5], device=device), torch.tensor([0, 2], device=device))
        raise_any_fault(device)

    with pytest.raises(IndexError, match="closing offset"):
        look_up_and_wait()


def by_the_paper(name, weight, gradients, lr, eps):
    """One layer [rows, width] after a step for each gradient."""
    mean = squares = 0
    for step, gradient in enumerate(gradients, 1):
        square = gradient.square().mean(1, True) if "ROWWISE" in name else gradient.square()
        if "ADAGRAD" in name:
            squares = squares + square
            update = gradient / (squares.sqrt() + eps)
        elif name == "LARS_SGD":
            update = mean = 0.9 * mean + 0.001 * weight.norm() / gradient.norm() * gradient
        else:
            mean, squares = 0.9 * mean + 0.1 * gradient, 0.999 * squares + 0.001 * square
            update = mean / (1 - 0.9**step) / ((squares / (1 - 0.999**step)).sqrt() + eps)
            if "LAMB" in name:
                update = update * weight.norm() / update.norm()
        weight = weight - lr * update
    return weight


@pytest.mark.quick
@pytest.mark.parametrize(
    "name",
    [
        *("ADAM", "LAMB", "LARS_SGD", "EXACT_ROWWISE_ADAGRAD"),
        *("PARTIAL_ROWWISE_ADAM", "PARTIAL_ROWWISE_LAMB"),
    ],
)
@pytest.mark.parametrize("tables", [1, 2])
def test_each_optimizer_runs_the_rule_that_it_names_and_resumes(device, name, tables):
    lr = 10.0 if name == "LARS_SGD" else 0.1

    def make(**options):
        return TableBatchedTTEmbeddingBag(
            *(tables, *SHAPES, OptimType[name], lr, 0.1),
            use_cache=tables == 1,
            device=device,
            **options,
        )

    bag, twin, history = make(), make(sparse=False), []
    bag.update_cache(torch.arange(0, 57, 12, device=device))
    bag.cache_populate()
    start = leaves(bag.get_params())
    for _ in range(3):
        state, bag = bag.state_dict(), make()
        batch = ragged(57, [3, 4] * tables, device, closing=True)
        batch[0][0] = 12
        for module in (bag, twin):
            module.load_state_dict(state)
            module.zero_grad()
            module(*batch).sin().sum().backward()
        history.append([on_cpu(parameter.grad) for parameter in twin.get_params()])

    for k, (now, before) in enumerate(zip(leaves(bag.get_params()), start, strict=True)):
        layers = [
            each.view(-1, *now.shape[-2:]) for each in (now, before, *(h[k] for h in history))
        ]
        for got, weight, *gradients in zip(*layers, strict=True):
            assert_close([got - weight], [by_the_paper(name, weight, gradients, lr, 0.1) - weight])


def test_adam_set_after_construction_is_torchs(device, kernels):
    bag = TTEmbeddingBag(*SHAPES, eps=0.1, sparse=False, use_cache=False, device=device)
    twin = copy.deepcopy(bag)
    bag.optimizer, bag.sparse = OptimType.ADAM, True
    batch = ragged(57, [2], device, closing=True)
    bag(*batch).sum().backward()
    with flatout.backend("reference"):
        twin(*batch).sum().backward()
    torch.optim.Adam(twin.parameters(), lr=0.1, eps=0.1).step()
    assert_close(bag.tt_cores, twin.tt_cores)


@pytest.mark.parametrize("optimizer", [OptimType.ADAM, OptimType.EXACT_ROWWISE_ADAGRAD])
def test_adagrads_sums_are_taken_only_by_a_rule_that_means_the_same(optimizer):
    squares = torch.rand(1, 2, 4)
    bag = vector_bag(optimizer=optimizer)
    bag(torch.tensor([1]), torch.tensor([0, 1])).sum().backward()
    bag.load_state_dict(fbtt_checkpoint() | {"optimizer_state.optimizer_state0": squares})
    first, *others = bag.get_submodule(optimizer.value).tensors()
    assert torch.equal(first, 0 * squares if optimizer is OptimType.ADAM else squares.mean(2))
    assert not any(tensor.any() for tensor in others)


@pytest.mark.parametrize(
    ("weight_dist", "mean", "square"),
    [
        ("uniform", (s := (2 / (8016 * 256)) ** (1 / 6)) / 2, s * s / 3),
        ("naive-uniform", 8000**-0.5 / 2, 1 / 24000),
        ("normal", 0, 1 / 8000),
        ("approx-normal", 0, 5.746 * 24000 ** (-1 / 3)),
    ],
)
def test_initialisers_have_their_moments(weight_dist, mean, square):
    values = torch.cat(
        [c.flatten() for c in TTEmbeddingBag(8000, 16, [16, 16], weight_dist=weight_dist).tt_cores]
    )
    assert values.mean().item() == pytest.approx(mean, abs=0.03 * square**0.5)
    assert values.square().mean().item() == pytest.approx(square, rel=0.04)


def test_approx_uniform_is_near_uniform_and_follows_the_seed():
    def table():
        torch.manual_seed(3)
        return TTEmbeddingBag(8000, 64, [16, 16], weight_dist="approx-uniform").full_weight()

    first, middle, last = (
        core.detach() * 8000 ** (1 / 6)
        for core in TTEmbeddingBag(8000, 64, [16, 16], weight_dist="approx-uniform").tt_cores
    )
    middle, last = middle.view(20, 16, 4, 16), last.view(20, 16, 4)
    assert (first - 0.25).abs().max() < 0.06
    assert ((middle[..., ::2].median(1).values.abs() < 0.01).sum(2) == 1).all()
    assert (middle[..., 1::2] - 0.25).abs().max() < 0.06
    assert last[:, ::2].abs().max() < 0.06
    assert (table() * math.sqrt(8000)).std().item() == pytest.approx(3**-0.5, rel=0.15)
    assert torch.equal(table(), table())


@pytest.mark.parametrize("use_cache", [False, True])
@pytest.mark.parametrize("old", [False, True])
def test_a_checkpoint_serves_the_published_rows(device, backend, use_cache, old):
    state = fbtt_checkpoint()
    if old:
        state |= {f"tt_cores.{k}": state[f"tt_cores.{k}"][0] for k in range(3)}
    bag = vector_bag(use_cache=use_cache, device=device)
    bag.load_state_dict(state)
    assert rows_served(bag, [3, 11]).tolist() == [[7, -48, -5, 48], [0, 18, -3, 9]]


@pytest.mark.quick
def test_a_checkpoint_serves_its_cached_rows(device, backend):
    # Id 7 wraps around the table, 3 is hidden by an uncached entry, and 5 shares the row of 0.
    cache_weight = torch.arange(12.0).view(3, 4)
    state = fbtt_checkpoint(
        hashtbl=[7, -1, 3, 3, 0, 5, 11, 7],
        cache_state=[0, 1, -1, 1, 1, 1, -1, 2],
        cache_freq=[1, 0, 1, 1, 1, 1, 50, 1],
        cache_weight=cache_weight,
        cache_optimizer_state=cache_weight + 1,
    )
    state["tt_cores.3"] = cache_weight
    model = torch.nn.Sequential(vector_bag(optimizer=OptimType.EXACT_ADAGRAD, device=device))
    model.load_state_dict({f"0.{key}": value for key, value in state.items()})
    served = [[8, 9, 10, 11], [7, -48, -5, 48], [4, 5, 6, 7], [4, 5, 6, 7], [0, 18, -3, 9]]
    assert rows_served(model[0], [7, 3, 0, 5, 11]).tolist() == served
    assert model[0].cache.adagrad.tensors()[0].tolist() == [1, 2, 3, 2]
    model[0].cache_populate()
    assert 11 in model[0].cache.contents()[0]


def test_damaged_or_unusable_caches_are_refused():
    state = fbtt_checkpoint(
        hashtbl=[7], cache_state=[4], cache_freq=[1], cache_weight=torch.ones(2, 4)
    )
    with pytest.raises(RuntimeError, match="names row 4"):
        vector_bag().load_state_dict(state)
    with pytest.raises(RuntimeError, match=r"Unexpected.*cache_weight"):
        vector_bag(use_cache=False).load_state_dict(state)


def test_the_cache_trains_by_row_wise_adagrad_and_is_saved_under_fbtt_keys(device, backend):
    options = {"optimizer": OptimType.EXACT_ADAGRAD, "cache_size": 2, "hashtbl_size": 9}
    bag, other = (TTEmbeddingBag(*SHAPES, device=device, **options) for _ in range(2))
    bag.update_cache(torch.tensor([9, 9, 9, 4, 4, 1], device=device))
    assert bag.warmup
    bag.cache_populate()
    before = bag.full_weight().detach().cpu()
    gradient = torch.randn(1, 16)
    bag(*(torch.tensor(v, device=device) for v in ([9, 9], [0, 2]))).backward(gradient.to(device))
    step = 0.1 * gradient / gradient.square().mean().sqrt()
    assert_close([rows_served(bag, [9]), bag.full_weight()], [before[9:10] - step, before])

    state = bag.state_dict()
    assert {key: tuple(value.shape) for key, value in state.items() if "cores" not in key} == {
        "L": (3,),
        "optimizer_state.optimizer_state0": (1, 4, 16),
        "optimizer_state.optimizer_state1": (1, 3, 128),
        "optimizer_state.optimizer_state2": (1, 5, 32),
        **dict.fromkeys(("hashtbl", "cache_state", "cache_freq"), (9,)),
        **dict.fromkeys(("cache_weight", "cache_optimizer_state"), (2, 16)),
    }
    other.load_state_dict(state)
    torch.testing.assert_close(other.state_dict(), state, rtol=0, atol=0)
    assert len(bag.get_params()) == len(bag.get_params()) == 4
    bag.reset_cache()
    assert_close([rows_served(bag, [9])], [before[9:10]])


def test_the_default_cache_is_small():
    bag = TTEmbeddingBag(11_000_000, 64, [2, 2])
    assert sum(tensor.nbytes for tensor in (*bag.parameters(), *bag.buffers())) < 10e6
