"""`EmbeddingBagCollection`, against dense tables that hold the same rows."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import flatout
from flatout.bench.suites.embedding.click_tables import CRITEO_ROWS
from flatout.embedding import EmbeddingBagCollection, EmbeddingBagConfig
from support.embedding_oracle import assert_close, raise_any_fault
from support.launches import counted_launches

CONFIGS = [
    EmbeddingBagConfig(900, 8, "items", feature_names=["item", "history"], init_std=1, rank=4),
    EmbeddingBagConfig(5, 8, "days", pooling="mean", init_std=1),
    EmbeddingBagConfig(700, 8, "users", pooling="mean", init_std=1, rank=4),
]
# A second width, with no train; and a second table for a feature, with four cores.
MORE = [
    EmbeddingBagConfig(6, 3, "hours", init_std=1),
    EmbeddingBagConfig(900, 8, "ads", feature_names=["item"], init_std=1, rank=[2, 2, 2]),
]


class Keyed:
    """What the collection asks of a `KeyedJaggedTensor`."""

    def __init__(self, bags):
        self.keys = lambda: list(bags)
        ids, lengths, weights = (torch.cat(parts) for parts in zip(*bags.values(), strict=True))
        self.values, self.weights_or_none = lambda: ids, lambda: weights
        self.offsets = lambda: F.pad(lengths.cumsum(0), (1, 0)).int()
        self.variable_stride_per_key = lambda: False


def collection(device="cpu", configs=CONFIGS, budget=4000, **options):
    return EmbeddingBagCollection(configs, device=device, budget=budget, **options)


def draw(tables, device="cpu", samples=4):
    """Each feature's ids, lengths and weights. Ids 0 and 3 are frequent."""
    bags = {}
    for config in tables.embedding_bag_configs():
        for name in config.feature_names:
            lengths = torch.randint(5, (samples,))
            ids = torch.randint(config.num_embeddings, (int(lengths.sum()),))
            ids[::3], ids[1::5] = 3, 0
            bags[name] = tuple(x.to(device) for x in (ids, lengths, torch.randn(len(ids))))
    return bags


def flat(bags):
    return [torch.cat(parts) for parts in zip(*bags.values(), strict=True)][:2]


def expected(tables, bags):
    parts = []
    for config in tables.embedding_bag_configs():
        weight = tables.full_weight(config.name)
        for name in config.feature_names:
            ids, lengths, weights = bags[name]
            rows = weight[ids] * (weights[:, None] if tables.is_weighted() else 1)
            sums = torch.stack([bag.sum(0) for bag in rows.split(lengths.tolist())])
            parts.append(sums / lengths.clamp_min(1)[:, None] if config.pooling == "mean" else sums)
    return torch.cat(parts, 1)


def warmed(device="cpu", **options):
    """With some ids in the cache, whose rows differ from the trains'."""
    tables = collection(device, **options)
    with flatout.backend("reference"):
        tables(Keyed(draw(tables, device))).values().square().mean().backward()
    tables.zero_grad()
    for stack in tables.stacks:
        nn.init.normal_(stack.cache.weight)
    assert 3 in tables.stacks[0].cache.contents()[0]
    return tables


def in_float64(tables):
    twin = copy.deepcopy(tables).double().eval()
    twin.fused_optimizer = None
    return twin


@pytest.mark.parametrize("learns_weights", [False, True])
def test_outputs_and_gradients_are_those_of_the_full_weights(device, backend, learns_weights):
    tables = warmed(device, configs=CONFIGS + MORE, budget=5000, is_weighted=True).eval()
    twin, bags = in_float64(tables), draw(tables, device)
    weights = [each[2].requires_grad_() for each in bags.values()] if learns_weights else []
    shuffled = {"other": bags["users"], **dict(reversed(bags.items()))}
    result, wanted = tables(Keyed(shuffled)), expected(twin, bags)
    assert result.keys() == ["item@items", "history", "days", "users", "hours", "item@ads"]
    assert result.length_per_key() == [8, 8, 8, 8, 3, 8]
    assert torch.equal(result["hours"], result.values()[:, 32:35])
    assert torch.equal(result["item@ads"], result.to_dict()["item@ads"])
    assert_close([result.values()], [wanted])
    gradient = torch.randn_like(result.values())
    found = torch.autograd.grad(result.values(), [*tables.parameters(), *weights], gradient)
    true = torch.autograd.grad(
        wanted, [*twin.parameters(), *weights], gradient.double(), materialize_grads=True
    )
    for ours, theirs in zip(found, true, strict=True):
        torch.testing.assert_close(ours, theirs.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.quick
def test_every_form_of_input_gives_the_same(device, backend):
    tables = warmed(device).eval().requires_grad_(False)
    ids = torch.randint(5, (4, 3, 2), device=device)
    lengths = torch.full((4, 3), 2, device=device)
    wanted = tables(ids.flatten(), lengths.flatten()).values()
    assert_close([tables(ids.int()).values()], [wanted])
    single = tables(ids[..., 0].flatten(), lengths // 2).values()
    assert_close([tables(ids[..., 0]).values()], [single])
    assert tables(ids[:, :0]).values().shape == (0, 32)
    assert not tables(ids.flatten()[:0], 0 * lengths).values().any()


def step_by_hand(rule, parameter, state, lr, eps):
    gradient = parameter.grad
    if rule == "adam":
        # torch's own, which must leave alone the dense rows that have no gradient.
        adam = state.setdefault("adam", torch.optim.Adam([parameter], lr, (0.8, 0.9), eps))
        idle = gradient.flatten(1).eq(0).all(1) & (parameter.ndim == 2)
        kept = [parameter, *(x for x in adam.state[parameter].values() if x.ndim)]
        before = [x[idle] for x in kept]
        adam.step()
        for tensor, old in zip(kept, before, strict=True):
            tensor[idle] = old
        return
    squares = gradient.square()
    if rule == "rowwise_adagrad" and parameter.ndim == 2:
        squares = squares.mean(1, keepdim=True)
    state["sum"] = state.get("sum", 0) + squares
    parameter -= lr * (gradient if rule == "sgd" else gradient / (state["sum"].sqrt() + eps))


@pytest.mark.parametrize("rule", ["sgd", "adagrad", "rowwise_adagrad", "adam"])
def test_fused_steps_follow_their_rule(device, backend, rule):
    tables = warmed(device).eval()
    tables.fused_optimizer, tables.lr, tables.eps, tables.betas = rule, 0.05, 0.1, (0.8, 0.9)
    twin = in_float64(tables)
    states = [{} for _ in twin.parameters()]
    for _ in range(2):
        bags = draw(tables, device)
        tables(*flat(bags)).values().sin().sum().backward()
        expected(twin, bags).sin().sum().backward()
        with torch.no_grad():
            for parameter, state in zip(twin.parameters(), states, strict=True):
                step_by_hand(rule, parameter, state, 0.05, 0.1)
        twin.zero_grad()
    assert all(parameter.grad is None for parameter in tables.parameters())
    assert_close(list(tables.parameters()), list(twin.parameters()))


def test_bfloat16_tables_step_with_a_scaled_loss_and_frozen_cores(device, backend):
    tables = warmed(device).eval().bfloat16()
    tables.stacks[0].cores.requires_grad_(False)
    twin, bags = in_float64(tables), draw(tables, device)
    scaler = torch.amp.GradScaler(device.type, init_scale=64)
    tables.fused_optimizer, tables.lr, tables.grad_scaler = "sgd", 0.5, scaler
    output, wanted = tables(*flat(bags)).values(), expected(twin, bags)
    scaler.scale(output.sum()).backward()
    wanted.sum().backward()
    stepped = [x if x.grad is None else x - 0.5 * x.grad for x in twin.parameters()]
    assert output.dtype == torch.bfloat16
    assert_close([output, *tables.parameters()], [wanted, *stepped], 1e-2)


def test_sparse_adam_steps_as_the_fused_adam(device):
    fused = warmed(device).eval()
    tables = copy.deepcopy(fused)
    tables.sparse, fused.fused_optimizer, fused.eps = True, "adam", 1e-12
    optimizer = torch.optim.SparseAdam(tables.parameters(), lr=0.01, eps=1e-12)
    for _ in range(3):
        batch = flat(draw(tables, device))
        for each in (tables, fused):
            each(*batch).values().sin().sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close([*tables.parameters()], [*fused.parameters()], rtol=0, atol=1e-4)


def test_both_paths_count_alike(device):
    first, second = (collection(device).stacks[0] for _ in range(2))
    ids = torch.tensor([[899], [0], [4], [77]], device=device)
    for stack, backend in ((first, "reference"), (second, "triton")):
        with flatout.backend(backend):
            stack.pooled(("item", "history", "days", "users"), ids, None, None)
    counts, recent = first.cache.frequent.buffers()
    assert counts.sum() == 3 * 2
    assert recent[recent >= 0].sort().values.tolist() == [899, 977]
    assert all(map(torch.equal, (counts, recent), second.cache.frequent.buffers()))


@pytest.mark.parametrize("rule", [None, "adam"])
def test_the_cache_follows_the_frequent_ids_and_changes_no_output(device, rule):
    config = EmbeddingBagConfig(5000, 8, "a", rank=2)
    tables = EmbeddingBagCollection(
        [config], False, device, budget=1350, fused_optimizer=rule, lr=0
    )
    tables = pickle.loads(pickle.dumps(tables))
    cache, before = tables.stacks[0].cache, tables.full_weight("a").detach()
    assert len(cache.ids) == 4
    for frequent, steps in (([7, 70, 700, 4999], 8), ([1, 2, 3, 4], 24)):
        for _ in range(steps):
            ids = torch.cat([torch.randint(5000, (50,)), torch.tensor(frequent).repeat(20)])
            tables(ids[None].to(device)).values().sum().backward()
        assert cache.ids.tolist() == frequent
    assert_close([tables.full_weight("a")], [before])
    if rule is None:  # A row that changes hands starts without the gradient of its last id.
        assert cache.weight.grad[:4].max() < 20 * 24


def test_batches_without_ids_leave_the_cache_empty(device, backend):
    tables = collection(device, fused_optimizer="adagrad")
    before, ids = tables.full_weight("users").detach(), torch.zeros(4, 2, device=device).long()
    for batch in ([ids[:, :0]], [ids[0, :0], ids]):
        tables(*batch).values().sum().backward()
    assert len(tables.stacks[0].cache.contents()[0]) == 0
    assert torch.equal(tables.full_weight("users"), before)


def test_evaluating_counts_nothing(device):
    tables = collection(device)
    batch = flat(draw(tables, device))
    with torch.no_grad():
        tables(*batch)
    tables.eval()(*batch).values().sum().backward()
    assert not tables.stacks[0].cache.frequent.counts.any()
    assert tables.stacks[0].passes == 0


@pytest.mark.quick
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("width", "budget"), [(16, None), (64, 0.001), (64, 10**9), (4, 1.0)])
def test_the_budget_holds_and_no_train_is_larger_than_its_table(width, budget, cache):
    configs = [EmbeddingBagConfig(rows, width, f"t{n}") for n, rows in enumerate(CRITEO_ROWS)]
    tables = EmbeddingBagCollection(configs, device="meta", budget=budget, cache=cache)
    (stack,) = tables.stacks
    dense = 4 * width * sum(CRITEO_ROWS)
    allowed = budget if isinstance(budget, int) else (budget or 0.01) * dense
    used = sum(x.nbytes for x in (*tables.parameters(), stack.cache.ids, stack.cache.slots))
    assert used <= allowed + 100  # Without trains, the cores are a single row.
    assert used > 0.99 * allowed or not cache
    for rows, shape in zip(CRITEO_ROWS, stack.shapes, strict=True):
        assert shape is None or shape.elements() < rows * width


@pytest.mark.quick
def test_each_table_starts_at_its_own_scale():
    configs = [
        EmbeddingBagConfig(30_000, 16, "a", init_std=0.5, rank=8),
        EmbeddingBagConfig(30_000, 16, "b", rank=8),
        EmbeddingBagConfig(1000, 16, "c", init_std=2.0, rank="dense"),
    ]
    tables = EmbeddingBagCollection(configs, device="meta").to_empty(device="cpu")
    tables.reset_parameters()
    stds = [tables.full_weight(name).std().item() for name in "abc"]
    assert stds == pytest.approx([0.5, 1 / 300, 2.0], rel=0.1)


def test_dense_and_compressed_tables_share_their_launches(device, kernels):
    def launches(count):
        ranks = [2, "dense"] * count
        configs = [EmbeddingBagConfig(99, 8, f"t{n}", rank=rank) for n, rank in enumerate(ranks)]
        tables = EmbeddingBagCollection(configs, device=device, fused_optimizer="sgd").eval()
        with counted_launches() as launched:
            tables(
                torch.ones(2 * count, 2, dtype=torch.int64, device=device)
            ).values().sum().backward()
        return len(launched)

    assert launches(4) == launches(1) > 0


def test_training_resumes_exactly_and_serves_without_an_optimizer():
    def train(tables, batches):
        for batch in batches:
            tables(*batch).values().sin().sum().backward()
        return tables.state_dict()

    first, second = (collection(fused_optimizer="adam") for _ in range(2))
    batches = [flat(draw(first)) for _ in range(9)]
    torch.save(train(first, batches[:5]), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    torch.testing.assert_close(
        train(second, batches[5:]), train(first, batches[5:]), rtol=0, atol=0
    )

    server = collection().eval()
    server.load_state_dict(first.state_dict())
    assert torch.equal(server(*batches[0]).values(), first(*batches[0]).values())


@pytest.mark.quick
def test_a_checkpoint_of_other_tables_is_refused():
    def named(*names):
        return EmbeddingBagCollection([EmbeddingBagConfig(9, 4, name) for name in names])

    tables = named("a", "b")
    before = tables.full_weight("a")
    with pytest.raises(RuntimeError, match=r"tables \['a', 'b'\], in this order"):
        tables.load_state_dict(named("b", "a").state_dict())
    with pytest.raises(RuntimeError, match="it has 1 tables"):
        tables.load_state_dict(named("a").state_dict())
    assert torch.equal(tables.full_weight("a"), before)


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, ids, lengths):
        pooled = self.tables(ids, lengths)
        return pooled["users"] * pooled["history"] + pooled["days"]


def test_it_is_exported_with_dynamic_sizes_and_is_a_leaf_to_fx():
    model = Model(warmed(fused_optimizer="adagrad")).eval()
    first, second = flat(draw(model.tables)), flat(draw(model.tables, samples=7))
    any_size = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(model, tuple(first), dynamic_shapes=(any_size, any_size))
    assert "flatout" not in str([node.target for node in program.graph.nodes])
    assert_close([program.module()(*second)], [model(*second)])
    traced = torch.fx.symbolic_trace(model)
    assert [node.target for node in traced.graph.nodes if node.op == "call_module"] == ["tables"]


@pytest.mark.parametrize("rule", [None, "rowwise_adagrad"])
def test_a_compiled_model_trains_alike_and_keeps_its_cache_up(device, rule):
    eager = Model(collection(device, fused_optimizer=rule, eps=0.1))
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=False)
    batch = flat(draw(eager.tables, device))
    for each in (eager, compiled) * 3:
        each(*batch).sum().backward()
    assert model.tables.stacks[0].passes == 3
    assert_close([model(*batch)], [eager(*batch)])
    assert 3 in model.tables.stacks[0].cache.ids


@pytest.mark.parametrize(
    ("position", "value", "extra", "message"),
    [
        (5, 5, 0, "feature 'days' .* id 5; .* below 5"),
        (7, -1, 0, "'users' .* id -1"),
        (0, 0, 1, "offsets holds 9"),
    ],
)
def test_a_bad_batch_is_reported_and_takes_no_step(
    device, backend, position, value, extra, message
):
    tables = warmed(device, fused_optimizer="adam").eval()
    before = copy.deepcopy(tables.state_dict())
    ids, lengths = torch.ones(2, 8, dtype=torch.int64, device=device)
    ids[position], lengths[-1] = value, 1 + extra

    def step():
        output = tables(ids, lengths).values()
        assert output.isnan().all()
        output.sum().backward()
        raise_any_fault(device)

    with pytest.raises(IndexError, match=message):
        step()
    torch.testing.assert_close(tables.state_dict(), before, rtol=0, atol=0)


IDS = torch.zeros(4, 2, dtype=torch.int64)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: collection(configs=[]), "must list"),
        (lambda: collection(configs=[5]), "holds a int"),
        (lambda: collection(configs=CONFIGS * 2), "a name twice"),
        (lambda: collection(budget=100), "at least 3760"),
        (lambda: collection(betas=(1, 0)), "betas"),
        (lambda: collection(configs=[EmbeddingBagConfig(9, 4, "a", pooling="max")]), "pooling"),
        (lambda: collection(configs=[EmbeddingBagConfig(9, 4, "a", rank="full")]), "'dense'"),
        (lambda: collection(configs=[EmbeddingBagConfig(99, 4, "a", rank=0)]), "rank is 0"),
        (lambda: collection(configs=[EmbeddingBagConfig(9, 4, "a", feature_names="b")]), "a list"),
        (lambda: collection()({}), "KeyedJaggedTensor or"),
        (lambda: collection()(IDS[:3]), "4 features"),
        (lambda: collection()(IDS.flatten(), IDS.T), "lengths has shape"),
        (lambda: collection()(IDS.flatten(), IDS.flatten()[:7]), "7 bags"),
        (lambda: collection()(IDS, None, IDS.float()), "is_weighted is False"),
        (lambda: collection(is_weighted=True)(IDS), "no weights"),
        (lambda: collection()(Keyed({"days": (IDS[0], IDS[0] + 1, IDS[0])})), "also have"),
        (lambda: collection().full_weight("item"), "'items'"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_it_takes_torchrecs_configs_and_trains_in_its_dlrm():
    torchrec = pytest.importorskip("torchrec")
    from torchrec.models.dlrm import DLRM

    mean = torchrec.PoolingType.MEAN
    configs = [
        torchrec.EmbeddingBagConfig(
            90_000, 8, "goods", feature_names=["item", "seen"], pooling=mean
        ),
        torchrec.EmbeddingBagConfig(7, 8, "days", feature_names=["day"]),
    ]
    tables = EmbeddingBagCollection(configs, fused_optimizer="rowwise_adagrad", lr=0.1)
    theirs = torchrec.EmbeddingBagCollection(configs)
    model, dense, labels = DLRM(tables, 3, [8], [8, 1]), torch.randn(2, 3), torch.tensor([0.0, 1.0])
    batch = torchrec.KeyedJaggedTensor.from_lengths_sync(
        ["day", "item", "seen"],
        torch.tensor([6, 1, 89_999, 5, 5, 8]),
        torch.tensor([1, 1, 1, 0, 1, 2]),
    )
    losses = []
    for _ in range(20):
        losses.append(F.binary_cross_entropy_with_logits(model(dense, batch)[:, 0], labels))
        losses[-1].backward()
    assert losses[-1] < losses[0]
    for name, bag in theirs.embedding_bags.items():
        bag.weight.data = tables.full_weight(name).detach()
    torch.testing.assert_close(tables(batch).to_dict(), theirs(batch).to_dict())


@pytest.mark.gpu
def test_a_step_is_captured_in_a_graph_and_many_bags_do_not_race(device):
    tables = warmed(device, fused_optimizer="sgd", lr=1e-4)
    twin, ids = in_float64(tables), torch.randint(5, (4, 20_000), device=device)
    ids[0] = torch.randint(900, (20_000,))

    def step(model):
        model(ids).values().sin().sum().backward()

    step(copy.deepcopy(tables))
    step(tables.eval())
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step(tables.train())
    graph.replay()
    twin.fused_optimizer = "sgd"
    step(twin)
    step(twin)
    torch.testing.assert_close(
        [*tables.double().parameters()], [*twin.parameters()], rtol=0, atol=1e-3
    )
