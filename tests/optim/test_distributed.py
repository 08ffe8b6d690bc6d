"""One real torchrun job runs every scenario, since starting it takes seconds."""

import copy
import datetime
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import flatout
from flatout import optim
from flatout.compat import heavyball
from flatout.optim.executor import shards
from support.accuracy import relative_error
from support.optim_contract import joined
from support.ranks import run_on_ranks

NORMS = {"caution": True, "max_grad_norm": 0.05, "gradient_clipping": "global_rms"}
COMPRESSED = {"param_ecc": "bf16+8", "state_dtype": torch.int8}
FOUR_BIT = {"state_dtype": torch.int4}
# The class, its options, and whether it is run on the kernels too.
SCENARIOS = {
    **{name: (name, {}, False) for name in ("SGD", "NAdam", "RAdam", "RMSprop", "Adagrad", "Lion")},
    **{name: (name, {}, False) for name in ("ADOPT", "AdEMAMix", "SFAdamW", "MSAMLaProp", "AdamC")},
    **{name: (name, {}, False) for name in ("SignLaProp", "LaPropOrtho", "HyperBallAdamW")},
    **{name: (name, {}, False) for name in ("Adadelta", "Adamax", "ASGD", "Rprop")},
    "SUDSAdamW": ("SUDSAdamW", {}, True),
    "norms": ("AdamW", {**NORMS, "update_clipping": "rms_normalize", "ema_decay": 0.5}, True),
}
CLASSES = {
    **{
        name: getattr(optim, name)
        for name in (
            *("SGD", "Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Adagrad", "Lion", "ADOPT"),
            *("AdEMAMix", "LaProp", "SignLaProp", "OrthoLaProp", "LaPropOrtho", "AdamC"),
            *("UnscaledAdamW", "SUDSAdamW", "HyperBallAdamW", "SFAdamW", "MSAMLaProp"),
            *("Adadelta", "Adamax", "ASGD", "Rprop"),
        )
    },
    "heavyball.AdamW": heavyball.AdamW,
}
# One for each form of state: none, made at once, scalars, weights, and a count for the group.
RESHARDED = ("SGD", "Adagrad", "NAdam", "HyperBallAdamW", "SUDSAdamW", "SFAdamW", "heavyball.AdamW")
SHAPES = [(7, 40), (1, 9), (5,), (6, 32)]  # Uneven shards, and empty ones.

needs_fsdp = pytest.mark.skipif(torch.cuda.is_available(), reason="FSDP needs a GPU for each rank")


def where():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 1, bias=False)).to(where())


def fit(model, optimizer, rows=slice(None), steps=3):
    generator = torch.Generator().manual_seed(1)
    dtype = next(model.parameters()).dtype
    for _ in range(steps):
        inputs = torch.randn(12, 6, generator=generator).to(where(), dtype)[rows]
        optimizer.zero_grad()
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()


def gathered(params):
    """Through the CPU, where gloo has every collective."""
    wholes = []
    for param in params:
        parts = [None] * dist.get_world_size()
        dist.all_gather_object(parts, param.to_local().detach().cpu())
        wholes.append(torch.cat(parts))
    return joined(wholes)


class Tensors(nn.Module):
    """Parameters with given gradients, whole or cut along their first axis."""

    def __init__(self, dtype, mesh=None):
        super().__init__()
        self.mesh = mesh
        self.tensors = nn.ParameterList(self.draw(0, dtype))

    def draw(self, seed, dtype):
        from torch.distributed.tensor import Shard, distribute_tensor

        generator = torch.Generator().manual_seed(seed)
        wholes = [torch.randn(shape, generator=generator).to(where(), dtype) for shape in SHAPES]
        if self.mesh is None:
            return wholes
        return [distribute_tensor(x, self.mesh, [Shard(0)], src_data_rank=None) for x in wholes]

    def take_steps(self, optimizer, steps):
        for step in steps:
            grads = self.draw(1 + step, self.tensors[0].dtype)
            for param, grad in zip(self.tensors, grads, strict=True):
                param.grad = grad
            optimizer.step()
        optimizer.zero_grad()
        return gathered(self.tensors) if self.mesh else joined(self.tensors)


def stepped(name, options, dtype=torch.float32, mesh=None, steps=3):
    model = Tensors(dtype, mesh)
    optimizer = getattr(optim, name)(model.parameters(), lr=0.1, **options)
    return model.take_steps(optimizer, range(steps))


def checkpointed(folder, mesh, *, save, name="AdamW", dtype=torch.bfloat16, options=COMPRESSED):
    """Two steps, a checkpoint, and two more; or only the last two, from the checkpoint."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

    model = Tensors(dtype, mesh)
    optimizer = CLASSES[name](model.parameters(), lr=0.1 if save else 0.7, **options)
    if save:
        model.take_steps(optimizer, [0, 1])
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    if save:
        dcp.save(state, checkpoint_id=folder)
    else:
        dcp.load(state, checkpoint_id=folder)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    return model.take_steps(optimizer, [2, 3])


def checkpointed_in_fsdp1(path, rows, *, save):
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    model = make_model()
    if not save:
        weights, saved = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
    # With `use_orig_params`, torch on a CPU gathers both moments into the same memory.
    model = FSDP(model, device_id=where())
    optimizer = optim.AdamW(model.parameters(), lr=0.1 if save else 0.7)
    if save:
        fit(model, optimizer, rows, steps=2)
        checkpoint = model.state_dict(), FSDP.optim_state_dict(model, optimizer)
        if dist.get_rank() == 0:
            torch.save(checkpoint, path)
    else:
        optimizer.load_state_dict(FSDP.optim_state_dict_to_load(model, optimizer, saved))
    fit(model, optimizer, rows, steps=2)
    with FSDP.summon_full_params(model):
        return joined(model.parameters())


def resharded_in_fsdp1(folder, rows, *, save):
    """Through `torch.distributed.checkpoint`, where no rank holds the whole state."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import FullyShardedDataParallel as FSDP

    model = FSDP(make_model(), device_id=where())
    optimizer = optim.AdamW(model.parameters(), lr=0.1 if save else 0.7)
    if save:
        fit(model, optimizer, rows, steps=2)
    weights, state = get_state_dict(model, optimizer)
    if save:
        dcp.save({"model": weights, "optimizer": state}, checkpoint_id=folder)
    else:
        # By default, a rank with an empty shard takes the checkpoint for one of torch 2.3.
        planner = dcp.DefaultLoadPlanner(flatten_sharded_tensors=False)
        dcp.load({"model": weights, "optimizer": state}, checkpoint_id=folder, planner=planner)
        set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    fit(model, optimizer, rows, steps=2)
    with FSDP.summon_full_params(model):
        return joined(model.parameters())


class OnlyWhatNcclTakes(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        from torch.distributed.tensor import DTensor

        if DTensor in types:
            return NotImplemented  # It comes back as the collectives that it needs.
        if "c10d" in op.namespace:
            assert all(getattr(x, "dtype", None) is not torch.int16 for x in tree_leaves(args)), op
        return op(*args, **(kwargs or {}))


def gathered_with_16_bit_corrections(mesh):
    """Shards that are gathered into one process's optimizer, by torch and by Flatout."""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

    model, whole = Tensors(torch.float32, mesh), Tensors(torch.float32)
    optimizer, reader = (optim.AdamW(x.parameters(), ecc="bf16+16") for x in (model, whole))
    model.take_steps(optimizer, [0])
    options, results = StateDictOptions(full_state_dict=True), []
    with OnlyWhatNcclTakes():
        full = get_optimizer_state_dict(model, optimizer, options=options)
        for saved in (full, optimizer.state_dict()):
            reader.load_state_dict(saved)
            results.append(joined(reader._read(x, "exp_avg") for x in whole.tensors))
    return results


def check_that_ddp_refuses_steps_in_backward():
    model, other = (nn.parallel.DistributedDataParallel(make_model()) for _ in range(2))
    inputs = torch.ones(1, 6, device=where())
    with optim.SGD(model.parameters()).step_in_backward():
        other(inputs).sum().backward()
        with pytest.raises(RuntimeError, match="drift apart"):
            model(inputs)
    model(inputs).sum().backward()


def every_class(folder, mesh):
    """Each under DDP on 2 ranks and FSDP2 on 3, and some through a checkpoint that 2 write."""
    from torch.distributed.fsdp import fully_shard

    rows, results = slice(dist.get_rank(), None, mesh.size()), {}
    for name, cls in CLASSES.items():
        if mesh.size() == 2:
            model = nn.parallel.DistributedDataParallel(make_model())
            fit(model, cls(model.parameters(), lr=0.1), rows)
            results[name, "wrapped"] = joined(model.parameters())
        else:
            model = fully_shard(make_model(), mesh=mesh)
            fit(model, cls(model.parameters(), lr=0.1), rows)
            results[name, "wrapped"] = gathered(model.parameters())
    for name in RESHARDED:
        plain = {"name": name, "dtype": torch.float32, "options": {}}
        results[name, "ended"] = checkpointed(
            f"{folder}/{name}", mesh, save=mesh.size() == 2, **plain
        )
    return results


def under_wrappers(folder, mesh):
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    rank, ranks = dist.get_rank(), dist.get_world_size()
    rows, results = slice(rank, None, ranks), {}

    model = nn.parallel.DistributedDataParallel(
        make_model().bfloat16(), gradient_as_bucket_view=True
    )
    torch.manual_seed(rank)
    fit(model, optim.AdamW(model.parameters(), lr=0.1, **NORMS), rows)
    results["ddp"] = joined(model.parameters())
    check_that_ddp_refuses_steps_in_backward()
    if where().type == "cuda":  # gloo cannot scatter on a GPU, and NCCL wants one for each rank.
        return results

    model = fully_shard(make_model(), mesh=mesh)
    fit(model, optim.AdamW(model.parameters(), lr=0.1, **NORMS), rows)
    results["fsdp2"] = gathered(model.parameters())
    results["corrected"] = gathered_with_16_bit_corrections(mesh)

    model = FullyShardedDataParallel(make_model(), use_orig_params=True, device_id=where())
    fit(model, optim.AdamW(model.parameters(), lr=0.1), rows)
    with pytest.raises(ValueError, match="FSDP1"):
        optim.AdamW(model.parameters(), caution=True).step()
    with FullyShardedDataParallel.summon_full_params(model):
        results["fsdp1"] = joined(model.parameters())
    results["fsdp1 ended"] = checkpointed_in_fsdp1(f"{folder}/fsdp1.pt", rows, save=ranks == 2)
    results["fsdp1 resharded"] = resharded_in_fsdp1(f"{folder}/fsdp1", rows, save=ranks == 2)
    return results | every_class(folder, mesh)


def job(folder):
    from torch.distributed.device_mesh import DeviceMesh

    mesh = DeviceMesh.from_group(dist.group.WORLD, where().type)
    results = under_wrappers(folder, mesh)
    for label, (name, options, on_kernels) in SCENARIOS.items():
        with flatout.backend("triton" if on_kernels and mesh.size() == 2 else "auto"):
            results[label] = stepped(name, options, mesh=mesh, steps=2)
    with flatout.backend("triton"):
        results["rounded"] = stepped("AdamW", {}, torch.bfloat16, mesh, steps=2)
    if mesh.size() == 2:
        results["saved"] = checkpointed(folder, mesh, save=True)
        results["4-bit saved"] = checkpointed(f"{folder}/4", mesh, save=True, options=FOUR_BIT)
    results["resumed"] = checkpointed(folder, mesh, save=False)
    results["4-bit resumed"] = checkpointed(f"{folder}/4", mesh, save=False, options=FOUR_BIT)
    with pytest.raises(ValueError, match="DTensor"):
        stepped("AdamW", {"offload_state": True}, mesh=mesh)
    return results


def on_2_ranks_then_3(folder):
    """Each in a world of its own. The third process waits out the first."""
    rank, results = dist.get_rank(), {}
    for size in (2, 3):
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        if rank < size:
            store, limit = f"file://{folder}/store-{size}", datetime.timedelta(seconds=400)
            dist.init_process_group("gloo", store, limit, world_size=size, rank=rank)
            results[size] = job(folder)
    return results


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("checkpoint"))


@pytest.fixture(scope="module")
def jobs(folder):
    results = run_on_ranks(3, on_2_ranks_then_3, folder)
    return {size: [each[size] for each in results[:size]] for size in (2, 3)}


@pytest.mark.parametrize("label", SCENARIOS)
def test_shards_match_one_process(label, jobs):
    name, options, _ = SCENARIOS[label]
    start = stepped(name, options, steps=0)
    expected = stepped(name, options, steps=2) - start
    for results in jobs.values():
        assert relative_error(results[0][label] - start, expected) < 1e-4


def test_sharding_does_not_change_the_rounding_noise(jobs, kernels):
    expected = stepped("AdamW", {}, torch.bfloat16, steps=2)
    assert all(torch.equal(results[-1]["rounded"], expected) for results in jobs.values())


def test_ddp_replicas_stay_bit_identical(jobs):
    start = joined(make_model().bfloat16().parameters())
    for first, *others in jobs.values():
        assert relative_error(first["ddp"], start) > 0.1
        assert all(torch.equal(other["ddp"], first["ddp"]) for other in others)


@needs_fsdp
@pytest.mark.parametrize(("wrapper", "options"), [("fsdp2", NORMS), ("fsdp1", {})])
def test_fsdp_matches_one_process(wrapper, options, jobs):
    model = make_model()
    start = joined(copy.deepcopy(model).parameters())
    fit(model, optim.AdamW(model.parameters(), lr=0.1, **options))
    for results in jobs.values():
        assert (
            relative_error(results[0][wrapper] - start, joined(model.parameters()) - start) < 1e-4
        )


@needs_fsdp
@pytest.mark.parametrize("name", CLASSES)
def test_every_class_matches_one_process_under_ddp_and_fsdp2(name, jobs):
    model = make_model()
    start = joined(model.parameters())
    fit(model, CLASSES[name](model.parameters(), lr=0.1))
    expected = joined(model.parameters()) - start
    for results in jobs.values():
        assert relative_error(results[-1][name, "wrapped"] - start, expected) < 1e-4


@needs_fsdp
@pytest.mark.parametrize(
    "key", ["fsdp1 ended", "fsdp1 resharded", *((name, "ended") for name in RESHARDED)], ids=str
)
def test_a_checkpoint_of_2_ranks_resumes_on_3(key, jobs):
    assert relative_error(jobs[3][0][key], jobs[2][0][key]) < 1e-5


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_compressed_checkpoint_of_2_ranks_resumes_on_2_3_or_1(jobs, folder):
    expected = jobs[2][0]["saved"]
    assert torch.equal(jobs[2][0]["resumed"], expected)
    halfway = stepped("AdamW", COMPRESSED, torch.bfloat16, steps=2)
    for resumed in (jobs[3][0]["resumed"], checkpointed(folder, None, save=False)):
        assert relative_error(resumed - halfway, expected - halfway) < 0.1


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_4_bit_state_of_2_ranks_resumes_on_2_3_or_1(jobs, folder):
    expected = jobs[2][0]["4-bit saved"]
    assert torch.equal(jobs[2][0]["4-bit resumed"], expected)
    halfway = stepped("AdamW", FOUR_BIT, torch.bfloat16, steps=2)
    alone = checkpointed(f"{folder}/4", None, save=False, options=FOUR_BIT)
    for resumed in (jobs[3][0]["4-bit resumed"], alone):
        assert relative_error(resumed - halfway, expected - halfway) < 0.3


@needs_fsdp
def test_16_bit_corrections_are_gathered_in_a_dtype_that_nccl_has(jobs):
    expected = joined(Tensors(torch.float32).draw(1, torch.float32)) * 0.1
    for moments in jobs[3][0]["corrected"]:
        assert relative_error(moments, expected) < 1e-6


def test_sums_that_are_sent_as_a_copy_come_back_in_place(monkeypatch):
    """As those of offloaded shards are, which lie on the CPU. Each sharded dimension adds."""
    monkeypatch.setattr(shards, "Ranks", lambda size: SimpleNamespace(sum=lambda x: x * size))
    sums = torch.ones(2)
    shards.add_over_shards((SimpleNamespace(get_group=[2, 5, 3].__getitem__), (0, 2)), sums)
    assert sums.tolist() == [6, 6]
