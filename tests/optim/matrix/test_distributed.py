"""A real job of two and then three ranks, against a single process."""

import copy
import datetime
import functools
import itertools
import math
import os
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from flatout import optim
from flatout.compat import heavyball
from flatout.optim.matrix import exchange, workspace
from flatout.optim.matrix.distributed import assign, cost
from flatout.optim.matrix.exchange import OwnedMatrix, scatter
from flatout.optim.matrix.muon.rules import Orthogonalization
from flatout.runtime.collectives import Ranks
from support.accuracy import relative_error
from support.matrix_problems import MUONS, NEWER_MUONS, PSGDS, SOAPS
from support.ranks import run_on_ranks

CLIPPED = {"max_grad_norm": 0.1, "caution": True, "update_clipping": "global_rms"}
MAKERS = {
    **{name: getattr(optim, name) for name in (*MUONS[1:], *NEWER_MUONS, *SOAPS, *PSGDS)},
    "Adafactor": optim.Adafactor,
    "clipped": functools.partial(optim.MuonAdamW, **CLIPPED),
    "overlapped": functools.partial(heavyball.PSGDKron, overlap_exchange=True),
    "compressed": functools.partial(optim.SOAP, ecc="bf16+8"),
    "heavyball.Scion": heavyball.Scion,
    # Their first scale is pooled over matrices that have different owners.
    "heavyball.PSGDKron": heavyball.PSGDKron,
    "heavyball.LATHER": heavyball.LATHER,
    "heavyball.SOAP": heavyball.SOAP,
}
WRAPPERS = ("ddp", "ddp with owners", "fsdp2", "hybrid shards", "hybrid replicas")
# Those that are resumed, and how they are spread when they are saved.
RESUMED = dict.fromkeys(("MuonAdamW", "compressed", "PSGDKron", "PSGDLRA", "Adafactor"), "sharded")
RESUMED |= dict.fromkeys(("LATHER", "Dion"), "replicated")
# Rules with no total, with one, with several, and with a norm of vectors that are sharded.
OVERLAPPED = {
    "plain": {},
    "clipped": {"max_grad_norm": 0.1},
    "two totals": CLIPPED,
    "norms": {"update_clipping": "rms", "ema_decay": 0.5},
}
# On a GPU, a stack's size changes how cuBLAS rounds, and SOAP's first steps amplify that.
TOLERANCE = 2e-2 if torch.cuda.is_available() else 1e-4


def build(mode, make, hidden=3):
    """A model whose last layer has one row, so that some ranks' shards are empty."""
    torch.manual_seed(0)
    layers = [*(nn.Linear(7, 7) for _ in range(hidden)), nn.Linear(7, 1)]
    model = nn.Sequential(*layers).to("cuda" if torch.cuda.is_available() else "cpu")
    if mode == "sharded":
        from torch.distributed.fsdp import fully_shard

        device = model[0].weight.device.type
        fully_shard(model, mesh=dist.init_device_mesh(device, (dist.get_world_size(),)))
    shared = {"process_group": dist.group.WORLD} if mode == "replicated" else {}
    return model, make(model.parameters(), lr=0.02, **shared)


def whole(model):
    """On the CPU, since gloo cannot gather a DTensor that is on a GPU."""
    pieces = [param.detach() for param in model.parameters()]
    if hasattr(pieces[0], "to_local"):
        shards = [None] * dist.get_world_size()
        dist.all_gather_object(shards, [piece.to_local().cpu() for piece in pieces])
        pieces = [torch.cat(parts) for parts in zip(*shards, strict=True)]
    return torch.cat([piece.cpu().flatten() for piece in pieces])


def train(model, optimizer, steps):
    """Steps on the gradients that a reduction over ranks would leave."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for param in model.parameters():
            grad = torch.randn(param.shape, generator=generator).to(param.device)
            param.grad = torch.zeros_like(param)
            if hasattr(param, "to_local"):
                rows = param.grad.to_local()
                start = dist.get_rank() * -(-len(grad) // dist.get_world_size())
                rows.copy_(grad[start : start + len(rows)])
            else:
                param.grad.copy_(grad)
        optimizer.step()
    return whole(model)


def state_bytes(optimizer):
    tensors = (
        x for entry in optimizer.state.values() for x in entry.values() if torch.is_tensor(x)
    )
    return sum(tensor.nbytes for tensor in tensors)


def bytes_sent(mode):
    """What this rank hands to collectives in one step, its own share included."""
    model, optimizer = build(mode, optim.PSGDKron)
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcasts,
    ):
        train(model, optimizer, [0])
    own = [
        call
        for call in broadcasts.call_args_list
        if call.kwargs.get("group_src") == dist.get_rank()
    ]
    return sum(call.args[1].nbytes for call in exchanges.call_args_list) + sum(
        call.args[0].nbytes for call in own
    )


def averaged_and_sharp(mode):
    """The averaged weights, the live ones after them, and the weights after a step of SAM."""
    model, optimizer = build(mode, functools.partial(optim.Scion, ema_decay=0.5))
    optimizer.initialize_weights()
    train(model, optimizer, range(3))
    with optimizer.ema_weights():
        averaged = whole(model)
    live = whole(model)
    if not torch.cuda.is_available():
        sam = optim.SAMWrapper(model.parameters(), optimizer, ball=0.5)
        wrapped = nn.parallel.DistributedDataParallel(model) if mode == "replicated" else model
        sam.step(lambda: wrapped(torch.eye(7)).tanh().sum().backward())
    return torch.stack([averaged, live, whole(model)])


def unfrozen_late(mode):
    """The weights after all but the last layer have joined late, and the bytes held until then."""
    model, _ = build(mode, optim.MuonAdamW)
    model[:3].requires_grad_(False)
    shared = {"process_group": dist.group.WORLD} if mode == "replicated" else {}
    optimizer = optim.MuonAdamW.from_model(model, 0.02, **shared)
    train(model[3], optimizer, [0])
    held = sum(
        x.full.untyped_storage().nbytes()
        for x in optimizer._owners.matrices.values()
        if not x.full.is_meta
    )
    return train(model.requires_grad_(), optimizer, [1, 2]), held


def with_corrections(mode):
    """Weights and moments that have int16 corrections, which NCCL could not send."""
    ecc = {"ecc": "bf16+16"} | ({} if mode == "sharded" else {"param_ecc": "bf16+16"})
    with (
        mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges,
        mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcasts,
    ):
        train(*build(mode, functools.partial(optim.MuonAdamW, **ecc)), range(2))
    return {call.args[0].dtype for call in exchanges.call_args_list + broadcasts.call_args_list}


def in_waves(mode, name):
    """The movement with a stack and a wave for every matrix, and what a later step did in turn."""
    model, _ = build(mode, optim.MuonAdamW, hidden=7)
    shared = {"process_group": dist.group.WORLD} if mode == "replicated" else {}
    groups = [{"params": model[:2].parameters()}, {"params": model[2:].parameters()}]
    optimizer = optim.MuonAdamW(groups, 0.02, **OVERLAPPED[name], **shared, overlap_exchange=True)
    start, events = whole(model), []

    def noting(owner, attribute, event):
        function = getattr(owner, attribute)

        def noted(*arguments, **keywords):
            events.append(event)
            return function(*arguments, **keywords)

        return mock.patch.object(owner, attribute, noted)

    with (
        mock.patch.object(exchange, "WAVE_BYTES", 1),
        mock.patch.object(workspace, "SCRATCH_BYTES", 1),
        noting(Orthogonalization, "polar_factors", "step"),
        noting(exchange, "start_scatter", "send"),
        noting(exchange, "_unflatten", "receive"),
    ):
        train(model, optimizer, range(4))
        events.clear()
        return train(model, optimizer, [4]) - start, events


def fit_wrapped(wrapper, dtype=torch.float32, device="cpu"):
    """Real forward and backward passes, in which each rank sees its own rows of the batch."""
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1)).to(device, dtype)
    rows, wrapped, shared = torch.randn(6, 5).to(device, dtype), model, {}
    start = whole(model)
    if wrapper is not None:
        ranks = dist.get_world_size()
        rows = rows.chunk(ranks)[dist.get_rank()]
        torch.manual_seed(dist.get_rank())
    if wrapper in ("ddp", "ddp with owners"):
        wrapped = nn.parallel.DistributedDataParallel(model)
        shared = {"process_group": dist.group.WORLD} if wrapper == "ddp with owners" else {}
    elif wrapper is not None:
        shape = (ranks, 1) if wrapper == "hybrid replicas" else (1, ranks)
        mesh = dist.init_device_mesh(device, shape, mesh_dim_names=("replicate", "shard"))
        fully_shard(model, mesh=mesh["shard"] if wrapper == "fsdp2" else mesh)
    optimizer = optim.PSGDKron(wrapped.parameters(), lr=0.02, **shared)
    for _ in range(3):
        optimizer.zero_grad()
        wrapped(rows).square().mean().backward()
        optimizer.step()
    if wrapper == "hybrid replicas":
        return torch.cat([x.detach().to_local().flatten() for x in model.parameters()]) - start
    return whole(model) - start


def wrapped_jobs():
    found = {wrapper: fit_wrapped(wrapper) for wrapper in WRAPPERS}
    for wrapper in WRAPPERS[:2]:
        found[wrapper, "bf16"] = fit_wrapped(wrapper, dtype=torch.bfloat16)
    return found


def check_that_fsdp1_is_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel

    for use_orig_params in (False, True):
        model = nn.Linear(5, 7, bias=False)
        built_before = optim.MuonAdamW(model.parameters())
        wrapped = FullyShardedDataParallel(
            model, use_orig_params=use_orig_params, device_id=torch.device("cpu")
        )
        for make in (optim.Muon, *MAKERS.values()):
            with pytest.raises(ValueError, match="use FSDP2"):
                make(wrapped.parameters())
    wrapped(torch.ones(5)).sum().backward()
    with pytest.raises(ValueError, match="use FSDP2"):
        built_before.step()


def check_that_two_cuts_are_refused():
    from torch.distributed.tensor import Shard, distribute_tensor

    mesh = dist.init_device_mesh("cpu", (1, dist.get_world_size()))
    param = nn.Parameter(distribute_tensor(torch.ones(6, 6), mesh, [Shard(0), Shard(1)]))
    with pytest.raises(ValueError, match="at most one Shard"):
        optim.Muon([param])


def from_one_process(mode):
    """The movement in two steps after loading a checkpoint of three."""
    source = build("alone", optim.PSGDKron)
    train(*source, range(3))
    model, optimizer = build(mode, optim.PSGDKron)
    optimizer.load_state_dict(source[1].state_dict())
    start = whole(model)
    return train(model, optimizer, range(3, 5)) - start


def resume(folder, name, mode):
    model, optimizer = build(mode, (MAKERS | OVER_NCCL)[name])
    weights, state = get_state_dict(model, optimizer)
    checkpoint.load({"model": weights, "optimizer": state}, checkpoint_id=f"{folder}/{name}")
    set_state_dict(model, optimizer, model_state_dict=weights, optim_state_dict=state)
    return train(model, optimizer, range(3, 5))


def scenarios(folder):
    found = {}
    for mode in ("sharded", "replicated"):
        for name, make in MAKERS.items():
            model, optimizer = build(mode, make)
            train(model, optimizer, range(3))
            if RESUMED.get(name) == mode and dist.get_world_size() == 2:
                weights, state = get_state_dict(model, optimizer)
                saved = {"model": weights, "optimizer": state}
                checkpoint.save(saved, checkpoint_id=f"{folder}/{name}")
            found[mode, name] = train(model, optimizer, range(3, 5))
            found[mode, name, "bytes"] = state_bytes(optimizer)
        found |= {(mode, "waves", name): in_waves(mode, name) for name in OVERLAPPED}
        found[mode, "sent"] = bytes_sent(mode)
        found[mode, "from one"] = from_one_process(mode)
        found[mode, "unfrozen"] = unfrozen_late(mode)
        found[mode, "dtypes"] = with_corrections(mode)
        found[mode, "others"] = averaged_and_sharp(mode)
    for mode, name in itertools.product(("sharded", "replicated"), RESUMED):
        if dist.get_world_size() == 3:
            found[mode, name, "resumed"] = resume(folder, name, mode)
    if not torch.cuda.is_available():
        found["wrapped"] = wrapped_jobs()
        check_that_fsdp1_is_refused()
        check_that_two_cuts_are_refused()
    found["checkpoint"] = copy.deepcopy(optimizer.state_dict())
    return found


def job(folder):
    """Starting a process takes longer than all scenarios, so three of them form both worlds."""
    rank, found = dist.get_rank(), {}
    for size in (2, 3):
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        if rank < size:
            store = dist.FileStore(f"{folder}/world-{size}", size)
            timeout = datetime.timedelta(seconds=300)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timeout
            )
            found[size] = scenarios(folder)
    return found


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return str(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture(scope="module")
def jobs(folder):
    found = run_on_ranks(3, job, folder)
    return [[rank[size] for rank in found[:size]] for size in (2, 3)]


@functools.cache
def alone(name):
    model, optimizer = build("alone", (MAKERS | OVER_NCCL)[name])
    return whole(model), train(model, optimizer, range(5)), state_bytes(optimizer)


def distance(result, name):
    start, expected, _ = alone(name)
    return relative_error(result - start, expected - start)


@pytest.mark.parametrize("mode", ["sharded", "replicated"])
def test_every_optimizer_matches_one_process_and_ranks_agree(jobs, mode):
    for ranks in jobs:
        for name in MAKERS:
            assert distance(ranks[0][mode, name], name) < TOLERANCE, name
            assert all(torch.equal(rank[mode, name], ranks[0][mode, name]) for rank in ranks)
        for rank in ranks:
            assert relative_error(rank[mode, "others"], averaged_and_sharp("alone")) < TOLERANCE


@pytest.mark.parametrize("mode", ["sharded", "replicated"])
def test_state_is_held_once_and_evenly(jobs, mode):
    for name in ("SOAP", "PSGDKron"):
        held = [rank[mode, name, "bytes"] for rank in jobs[1]]
        assert sum(held) == alone(name)[2]
        assert max(held) < 0.45 * sum(held)


@pytest.mark.skipif(torch.cuda.is_available(), reason="FSDP would move these models to the GPU")
class TestInsideTheWrappers:
    @pytest.mark.parametrize("wrapper", WRAPPERS)
    def test_training_matches_one_process(self, jobs, wrapper):
        expected = fit_wrapped(None)
        for rank in itertools.chain(*jobs):
            assert relative_error(rank["wrapped"][wrapper], expected) < 1e-4

    def test_bf16_replicas_round_alike_with_and_without_owners(self, jobs):
        for ranks in jobs:
            first, *others = (rank["wrapped"][x, "bf16"] for rank in ranks for x in WRAPPERS[:2])
            assert first.any()
            assert all(torch.equal(first, other) for other in others)


@pytest.mark.parametrize("mode", ["sharded", "replicated"])
def test_frozen_matrices_cost_their_owners_nothing_and_can_join(jobs, mode):
    start, expected = alone("MuonAdamW")[0], unfrozen_late("alone")[0]
    for rank in itertools.chain(*jobs):
        assert relative_error(rank[mode, "unfrozen"][0] - start, expected - start) < TOLERANCE
        assert rank["sharded", "unfrozen"][1] <= 8


def check_waves(found, mode, name):
    movement, events = found[mode, "waves", name]
    assert relative_error(movement, in_waves("alone", name)[0]) < TOLERANCE
    steps = [index for index, event in enumerate(events) if event == "step"]
    if name in ("plain", "clipped"):
        assert "send" in events[steps[0] : steps[-1]]
    if name == "plain" and mode == "sharded":
        assert "receive" in events[steps[0] : steps[-1]]


@pytest.mark.parametrize("mode", ["sharded", "replicated"])
@pytest.mark.parametrize("name", OVERLAPPED)
def test_waves_travel_between_the_stacks_and_change_no_result(jobs, mode, name):
    for rank in itertools.chain(*jobs):
        check_waves(rank, mode, name)


OVER_NCCL = {name: MAKERS[name] for name in ("MuonAdamW", "compressed", "PSGDKron", "Dion")}
OVER_NCCL["AdamW"] = functools.partial(optim.AdamW, max_grad_norm=0.1)


def nccl_job(folder):
    """NCCL takes one rank for each GPU. With one, its streams and its dtypes are still real."""
    dist.destroy_process_group()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    store, device = dist.FileStore(f"{folder}/store", 1), torch.device("cuda", 0)
    dist.init_process_group("nccl", store=store, rank=0, world_size=1, device_id=device)
    found = {}
    for mode in ("sharded", "replicated"):
        for name, make in OVER_NCCL.items():
            own_mode = "alone" if (name, mode) == ("AdamW", "replicated") else mode
            model, optimizer = build(own_mode, make)
            train(model, optimizer, range(3))
            weights, state = get_state_dict(model, optimizer)
            saved = {"model": weights, "optimizer": state}
            checkpoint.save(saved, checkpoint_id=f"{folder}/{mode}/{name}")
            found[mode, name] = train(model, optimizer, range(3, 5))
            found[mode, name, "resumed"] = resume(f"{folder}/{mode}", name, own_mode)
        found |= {(mode, "waves", name): in_waves(mode, name) for name in ("plain", "clipped")}
    found["wrapped"] = {wrapper: fit_wrapped(wrapper, device="cuda") for wrapper in WRAPPERS[:3]}
    return found


@pytest.mark.gpu
def test_one_rank_over_nccl(tmp_path):
    (found,) = run_on_ranks(1, nccl_job, str(tmp_path))
    for mode in ("sharded", "replicated"):
        for name in OVER_NCCL:
            assert distance(found[mode, name], name) < TOLERANCE, (mode, name)
            assert torch.equal(found[mode, name, "resumed"], found[mode, name]), (mode, name)
        for name in ("plain", "clipped"):
            check_waves(found, mode, name)
    for wrapper, movement in found["wrapped"].items():
        assert relative_error(movement, fit_wrapped(None, device="cuda")) < TOLERANCE, wrapper


def test_only_floats_are_exchanged(jobs):
    for rank in jobs[0]:
        assert rank["sharded", "dtypes"] == {torch.float32}
        assert rank["replicated", "dtypes"] == {torch.bfloat16}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("backends", "device"), [("meta:nccl", "meta"), ("meta:nccl,cpu:gloo", "cpu")]
)
@pytest.mark.parametrize("kind", ["all_to_all_single", "broadcast", "all_reduce"])
def test_offloaded_tensors_travel_on_a_device_that_the_group_takes(backends, device, kind):
    ranks = Ranks(mock.Mock(dist.ProcessGroup, size=lambda: 1, rank=lambda: 0))
    part = torch.ones(2, 2)
    matrix = OwnedMatrix(0, part, part, None if kind == "broadcast" else 0)
    with (
        mock.patch.object(dist, "get_backend_config", return_value=backends),
        mock.patch.object(dist, kind, side_effect=InterruptedError) as collective,
        pytest.raises(InterruptedError),
    ):
        ranks.sum(part) if kind == "all_reduce" else scatter([matrix], ranks)
    assert {x.device.type for x in collective.call_args.args[:2]} == {device}


def test_bytes_exchanged(jobs):
    weights = alone("PSGDKron")[0].nbytes
    for ranks in jobs:
        assert sum(rank["sharded", "sent"] for rank in ranks) == 3 * weights
        assert sum(rank["replicated", "sent"] for rank in ranks) == weights


@pytest.mark.parametrize("name", RESUMED)
@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_checkpoint_of_two_ranks_resumes_on_three_and_on_one(jobs, folder, name):
    results = [jobs[1][0][mode, name, "resumed"] for mode in ("sharded", "replicated")]
    for result in (*results, resume(folder, name, "alone")):
        assert distance(result, name) < TOLERANCE


@pytest.mark.parametrize("mode", ["sharded", "replicated"])
def test_a_checkpoint_of_one_process_loads_on_every_rank(jobs, mode):
    expected = from_one_process("alone")
    for rank in itertools.chain(*jobs):
        assert relative_error(rank[mode, "from one"], expected) < TOLERANCE


def test_one_ranks_checkpoint_is_not_taken_for_the_whole(jobs):
    _, optimizer = build("alone", heavyball.SOAP)
    with pytest.raises(ValueError, match="lacks"):
        optimizer.load_state_dict(jobs[0][0]["checkpoint"])


GPT2 = [(768, 2304), (768, 768), (768, 3072), (3072, 768)] * 12
LLAMA = ([(4096, 4096)] * 4 + [(11008, 4096)] * 2 + [(4096, 11008)]) * 32


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shapes", "ranks", "speed_up", "sharded_bytes", "replicated_bytes"),
    [
        (GPT2, 8, 8, 111e6, 297e6),
        (GPT2, 64, 36, 28e6, 334e6),
        (LLAMA, 8, 8, 8.5e9, 22.7e9),
        (LLAMA, 64, 60.5, 1.26e9, 25.5e9),
    ],
)
def test_the_scaling_model_in_the_docs(shapes, ranks, speed_up, sharded_bytes, replicated_bytes):
    loads, owned = [0] * ranks, [0] * ranks
    for shape, owner in zip(shapes, assign(list(map(cost, shapes)), loads), strict=True):
        owned[owner] += 4 * math.prod(shape)
    assert sum(loads) / max(loads) == pytest.approx(speed_up, rel=0.01)
    # An owner takes in the other ranks' shards twice, and sends them out once.
    assert 3 * max(owned) * (1 - 1 / ranks) == pytest.approx(sharded_bytes, rel=0.02)
    assert sum(owned) - min(owned) == pytest.approx(replicated_bytes, rel=0.02)


def test_a_stack_of_experts_costs_as_much_as_its_matrices():
    assert cost((8, 512, 1024), "batch") == 8 * cost((512, 1024))
