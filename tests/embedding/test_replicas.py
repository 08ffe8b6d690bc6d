"""Tables in a real torchrun job, against one process that is given all the ranks' bags."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel

import flatout
from flatout.compat import tt_embeddings_ops
from flatout.embedding import (
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    TTEmbedding,
    TTEmbeddingBag,
    TTEmbeddingBagCollection,
)
from support.embedding_oracle import assert_close, raise_any_fault, small_bag
from support.interpreter import patch_language_once_a_launch, skip_overflow_checks
from support.ranks import run_on_ranks

SGD = {"fused_optimizer": "sgd", "lr": 0.05}
ADAGRAD = {"fused_optimizer": "adagrad", "lr": 0.05, "eps": 0.1}
CACHED = {**ADAGRAD, "cache_size": 4}
# For each step, the lengths of each rank's bags. The cache is populated before the last two.
LENGTHS = [([3, 0, 5], [4], [2, 2]), ([], [6, 1], [0]), ([2, 7], [0, 0], [5])]
LAST_TWO = [1, 2]  # Of three ranks. They form a group without the job's first rank.


class OnBags(nn.Module):
    """Gives the other kinds of table the interface of a bag."""

    def __init__(self, table):
        super().__init__()
        self.table = table

    def forward(self, ids, offsets):
        end = offsets.new_tensor([len(ids)])
        if isinstance(self.table, TTEmbedding):
            bags = torch.arange(len(ids), device=ids.device)[None] >= offsets[:, None]
            bags &= torch.arange(len(ids), device=ids.device) < torch.cat([offsets, end])[1:, None]
            return bags.float() @ self.table(ids)
        if isinstance(self.table, TTEmbeddingBagCollection):
            return self.table(torch.cat([ids, ids % 9]), torch.cat([offsets, offsets + end]))
        return self.table(ids, torch.cat([offsets, end]))


def fbtt_bag(device):
    options = {"optimizer": tt_embeddings_ops.OptimType.EXACT_ADAGRAD, "eps": 0.1, "cache_size": 4}
    return tt_embeddings_ops.TTEmbeddingBag(57, 16, [8, 8], weight_dist="normal", **options).to(
        device
    )


TABLES = {
    "gradients": small_bag,
    "gradients and cache": lambda device: small_bag(device, cache_size=4),
    "sgd": lambda device: small_bag(device, **SGD),
    "adagrad and cache": lambda device: small_bag(device, **CACHED),
    "four cores": lambda device: TTEmbeddingBag(57, 16, [4] * 3, **ADAGRAD, device=device),
    "unpooled": lambda device: OnBags(TTEmbedding(57, 16, 8, cache_size=4, **SGD, device=device)),
    "collection": lambda device: OnBags(
        TTEmbeddingBagCollection([57, 9], [12, 4], 4, **SGD, device=device)
    ),
    "fbtt": lambda device: OnBags(fbtt_bag(device)),
}
# A table, its backend, and DDP's options. The interpreter is slow, so few take the kernels.
SCENARIOS = {name: (name, "reference", {}) for name in TABLES} | {
    "kernels": ("adagrad and cache", "triton", {}),
    "kernels and gradients": ("gradients and cache", "triton", {}),
    "finding unused": ("adagrad and cache", "reference", {"find_unused_parameters": True}),
    "bucket views": ("adagrad and cache", "reference", {"gradient_as_bucket_view": True}),
}


class Model(nn.Module):
    def __init__(self, table, device):
        super().__init__()
        self.table, self.head = TABLES[table](device), nn.Linear(16, 2, device=device)

    def forward(self, ids, offsets):
        return self.head(self.table(ids, offsets))


def new_model(table, device, seed=0):
    torch.manual_seed(seed)
    return Model(table, device)


def batch(step, ranks, device):
    """The bags of these ranks. Each has an id of its own that is frequent."""
    lengths, ids = [], []
    for rank in ranks:
        lengths += LENGTHS[step][rank]
        generator = torch.Generator().manual_seed(10 * step + rank)
        ids.append(torch.randint(57, (sum(LENGTHS[step][rank]),), generator=generator))
        ids[-1][::2] = 50 + rank
    return torch.cat(ids).to(device), torch.tensor([0, *lengths]).cumsum(0)[:-1].to(device)


def populate(model):
    for module in model.modules():
        if getattr(module, "cache", None) is not None:
            getattr(module, "populate_cache", getattr(module, "cache_populate", None))()


def state(module):
    return {name: value.cpu().clone() for name, value in module.state_dict().items()}


def fit(model, wrapped, ranks, device):
    """DDP takes the mean over ranks, and so does the loss of a process that has several."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=0.1, weight_decay=1)
    for step in range(len(LENGTHS)):
        if step:
            populate(model)
        (softplus(wrapped(*batch(step, ranks, device))).sum() / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return state(model)


def step_once(table, *bags, through=None):
    softplus((table if through is None else through)(*bags)).sum().backward()
    return state(table)


def with_a_bad_batch_on_the_last_rank(device):
    rank, results = dist.get_rank(), {}
    is_last = rank == dist.get_world_size() - 1
    ids, offsets = batch(0, [rank], device)
    table = new_model("adagrad and cache", device).table
    wrapped = DistributedDataParallel(table)
    step_once(table, ids, offsets, through=wrapped)
    table.populate_cache()
    results["before"] = state(table.eval())
    bad_batches = {
        "id 57": (ids.index_fill(0, offsets[:1], 57), offsets),
        "offsets holds 1": (ids[:0], offsets[:1] + 1),
    }
    for message, bad in bad_batches.items():
        with flatout.backend("triton"):
            bags = bad if is_last else (ids, offsets)
            results[message] = step_once(table, *bags, through=wrapped)
        if is_last:
            with pytest.raises(IndexError, match=message):
                raise_any_fault(device)

    table = new_model("adagrad and cache", device).table
    table.validate, table.process_group = True, dist.group.WORLD
    if is_last:
        with pytest.raises(IndexError, match="id 57"):
            table(*bad_batches["id 57"])
        ids, offsets = ids[:0], offsets[:0]
    results["replaced"] = step_once(table, ids, offsets)
    return results


def on_groups_of_their_own(device):
    rank, results = dist.get_rank(), {}
    bags = batch(0, [rank], device)
    torch.manual_seed(rank)
    table = small_bag(device, **CACHED, process_group=dist.group.WORLD)
    results["without DDP"] = step_once(table, *bags)
    assert table.process_group is dist.group.WORLD
    assert copy.deepcopy(table).process_group is None
    assert pickle.loads(pickle.dumps(table)).process_group is None
    if rank == 0:
        table.eval()(*bags)  # Would hang if it were a collective.

    with flatout.backend("triton"):
        table = small_bag(device, **SGD, dtype=torch.bfloat16, process_group=dist.group.WORLD)
        results["bfloat16 before"], results["bfloat16"] = state(table), step_once(table, *bags)

    model = new_model("sgd", device)
    ignored = [f"table.cores.{k}" for k in range(3)]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    step_once(DistributedDataParallel(model), *bags)
    results["ignored"] = state(model.table)

    group = dist.new_group(LAST_TWO)
    if rank in LAST_TWO:
        model = new_model("adagrad and cache", device, seed=rank - LAST_TWO[0])
        wrapped = DistributedDataParallel(model, process_group=group)
        results["subgroup"] = fit(model, wrapped, [rank], device)
        results |= compiled_and_sharded(device, group)
    return results


def compiled_and_sharded(device, group):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    rank, results = dist.get_rank(), {}
    model = new_model("adagrad and cache", device)
    model.table.process_group = group
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    results["whole"] = fit(
        model, DistributedDataParallel(compiled, process_group=group), [rank], device
    )

    table = new_model("adagrad and cache", device).table
    compiled = torch.compile(
        DistributedDataParallel(table, process_group=group), backend="aot_eager"
    )
    results["no set-up"] = step_once(table, *batch(0, [rank], device), through=compiled)

    mesh = DeviceMesh.from_group(group, device.type)
    sharded = fully_shard(new_model("sgd", device), mesh=mesh)
    with pytest.raises(ValueError, match="FSDP shards this table"):
        sharded.table(*batch(0, [rank], device))
    return results


def sparse_gradients(ranks, device, wrap=lambda table: table):
    """Those of a drop-in with `sparse=True`, summed over two passes."""
    torch.manual_seed(0)
    table = EmbeddingBag(57, 16, sparse=True, rank=2, device=device)
    wrapped = wrap(table)
    with flatout.backend("reference"):
        for step in (0, 2):
            (softplus(wrapped(*batch(step, ranks, device))).sum() / len(ranks)).backward()
    assert all(core.grad.is_sparse for core in table.parameters())
    return {name: core.grad.to_dense().cpu() for name, core in table.named_parameters()}


def named_tables(device, **options):
    torch.manual_seed(0)
    configs = [
        EmbeddingBagConfig(57, 8, "a", init_std=1, rank=2),
        EmbeddingBagConfig(9, 8, "b", init_std=1, pooling="mean", rank="dense"),
    ]
    return EmbeddingBagCollection(configs, device=device, budget=1000, lr=0.05, eps=0.1, **options)


def fit_named(tables, wrapped, ranks, device):
    optimizer = torch.optim.SGD(tables.parameters(), lr=0.1)
    for step in range(len(LENGTHS)):
        ids, offsets = batch(step, ranks, device)
        lengths = offsets.diff(append=offsets.new_tensor([len(ids)]))[: len(offsets)]
        pooled = wrapped(torch.cat([ids, ids % 9]), lengths.repeat(2))
        (softplus(pooled.values()).sum() / len(ranks)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return {
        name: getattr(value, "full_tensor", value.detach)().cpu()
        for name, value in tables.state_dict().items()
    }


NAMED = {"gradients": {}, "fused": {"fused_optimizer": "rowwise_adagrad"}}


def named_on_ranks(device):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import fully_shard

    rank, results = [dist.get_rank()], {}
    for name, options in NAMED.items():
        for cache, backend in ((False, "reference"), (True, "triton")):
            tables = named_tables(device, cache=cache, **options)
            with flatout.backend(backend):
                wrapped = DistributedDataParallel(tables)
                results["named", name, cache] = fit_named(tables, wrapped, rank, device)

    mesh = DeviceMesh.from_group(dist.group.WORLD, device.type)
    tables = named_tables(device, **NAMED["fused"], process_group=dist.group.WORLD)
    fully_shard(tables, mesh=mesh, ignored_params=set(tables.parameters()))
    results["named", "ignored", True] = fit_named(tables, tables, rank, device)
    with pytest.raises(ValueError, match="FSDP shards this table"):
        fit_named(tables := fully_shard(named_tables(device), mesh=mesh), tables, rank, device)
    if device.type == "cpu":  # gloo gathers no shards on a GPU.
        tables = fully_shard(named_tables(device, cache=False), mesh=mesh)
        results["named", "sharded", False] = fit_named(tables, tables, rank, device)
        tables.reset_parameters()
        assert 0.7 < tables.stacks[0].cache.weight.full_tensor().std() < 1.3
    return results


def job(device):
    if device.type == "cpu":  # A rank has no conftest.
        skip_overflow_checks()
        patch_language_once_a_launch()
    rank, results = dist.get_rank(), {}
    for name, (table, backend, options) in SCENARIOS.items():
        model = new_model(table, device, seed=rank)
        with flatout.backend(backend):
            results[name] = fit(model, DistributedDataParallel(model, **options), [rank], device)
    results |= with_a_bad_batch_on_the_last_rank(device) | on_groups_of_their_own(device)
    results["sparse"] = sparse_gradients([rank], device, DistributedDataParallel)
    return results | named_on_ranks(device)


@pytest.fixture(scope="module")
def ranks(device):
    return run_on_ranks(3, job, device)


def alone(table, ranks, device):
    model = new_model(table, device)
    with flatout.backend("reference"):
        return fit(model, model, ranks, device)


def assert_equal_replicas(states, expected):
    torch.testing.assert_close(states[1:], states[:1] * (len(states) - 1), rtol=0, atol=0)
    for name, value in expected.items():
        if value.is_floating_point():
            assert_close([states[0][name]], [value])
        else:
            assert torch.equal(states[0][name], value)


@pytest.mark.parametrize("name", SCENARIOS)
def test_replicas_under_ddp_stay_equal_and_match_one_process(ranks, device, name):
    expected = alone(SCENARIOS[name][0], range(len(ranks)), device)
    assert_equal_replicas([results[name] for results in ranks], expected)


def test_the_cache_holds_the_frequent_ids_of_every_rank(ranks):
    cached = ranks[0]["kernels"]["table.cache.ids"].tolist()
    assert {50, 51} <= set(cached)


@pytest.mark.parametrize("fault", ["id 57", "offsets holds 1"])
def test_no_rank_steps_when_a_kernel_finds_a_fault_on_one(ranks, fault):
    for results in ranks:
        torch.testing.assert_close(results[fault], ranks[0]["before"], rtol=0, atol=0)


def one_step_alone(ranks, sharing, device):
    table = new_model("adagrad and cache", device).table
    with flatout.backend("reference"):
        (softplus(table(*batch(0, ranks, device))).sum() / sharing).backward()
    return state(table)


def test_a_rank_that_has_raised_rejoins_with_an_empty_batch(ranks, device):
    expected = one_step_alone(range(len(ranks) - 1), len(ranks), device)
    assert_equal_replicas([results["replaced"] for results in ranks], expected)


def test_a_given_group_starts_from_the_first_rank_and_needs_no_ddp(ranks, device):
    expected = one_step_alone(range(len(ranks)), len(ranks), device)
    assert_equal_replicas([results["without DDP"] for results in ranks], expected)


def test_bfloat16_replicas_move_together(ranks):
    assert_equal_replicas([results["bfloat16"] for results in ranks], ranks[0]["bfloat16"])
    assert not torch.equal(ranks[0]["bfloat16"]["cores.1"], ranks[0]["bfloat16 before"]["cores.1"])


def test_a_table_that_ddp_ignores_stays_its_ranks_own(ranks, device):
    for rank, results in enumerate(ranks):
        model = new_model("sgd", device)
        with flatout.backend("reference"):
            step_once(model, *batch(0, [rank], device))
        assert_equal_replicas([results["ignored"]], state(model.table))


def test_a_table_takes_the_group_that_ddp_was_given(ranks, device):
    expected = alone("adagrad and cache", LAST_TWO, device)
    assert_equal_replicas([results["subgroup"] for results in ranks[-2:]], expected)


def test_compiled_replicas_match_one_process(ranks, device):
    expected = alone("adagrad and cache", LAST_TWO, device)
    assert_equal_replicas([results["whole"] for results in ranks[-2:]], expected)


def test_a_compiled_table_finds_ddp_by_itself(ranks, device):
    expected = one_step_alone(LAST_TWO, 2, device)
    assert_equal_replicas([results["no set-up"] for results in ranks[-2:]], expected)


def test_sparse_gradients_are_averaged(ranks, device):
    expected = sparse_gradients(range(len(ranks)), device)
    assert_equal_replicas([results["sparse"] for results in ranks], expected)


@pytest.mark.parametrize("name", [*NAMED, "sharded"])
def test_named_tables_under_ddp_and_fsdp_match_one_process(ranks, device, name):
    if ("named", name, False) not in ranks[0]:
        pytest.skip("gloo gathers no shards on a GPU")
    tables = named_tables(device, cache=False, **NAMED.get(name, {}))
    expected = fit_named(tables, tables, range(len(ranks)), device)
    assert_equal_replicas([results["named", name, False] for results in ranks], expected)


@pytest.mark.parametrize("name", [*NAMED, "ignored"])
def test_named_tables_keep_up_equal_caches(ranks, name):
    states = [results["named", name, True] for results in ranks]
    assert_equal_replicas(states, {})
    assert 50 in states[0]["stacks.0.cache.ids"]


def test_a_process_group_must_be_one():
    with pytest.raises(TypeError, match="process_group is 'world'"):
        small_bag("cpu", process_group="world")
