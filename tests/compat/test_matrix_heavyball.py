"""Trajectories of the matrix presets against HeavyBall itself, uncompiled and in float64."""

import functools
import inspect

import pytest
import torch

from flatout.compat import heavyball as ours
from flatout.optim.matrix import probes
from flatout.optim.matrix.psgd.optimizers import KRON_SETTINGS
from support.accuracy import relative_error
from support.matrix_problems import MUONS, PSGDS, SOAPS

theirs = pytest.importorskip("heavyball")

# Each factor has full rank from the first gradient on, so no eigenvector is arbitrary.
FULL_RANK = [(6, 6), (6, 6), (5,), (6, 2, 3)]
ANY = [(6, 9), (6, 9), (7, 3), (5,), (4, 1, 3, 2)]


@pytest.fixture(autouse=True)
def same_draws(monkeypatch):
    """Every probe, on either side, is the same function of the step and the element."""
    now = {"step": 0}

    def draw(length):
        generator = torch.Generator().manual_seed(now["step"])
        return torch.randn(200, generator=generator, dtype=torch.float64)[:length]

    def their_probe(like):
        stacked = now["stacked"]
        return (
            draw(like[0].numel() if stacked else like.numel())
            .repeat(len(like) if stacked else 1)
            .view(like.shape)
        )

    monkeypatch.setattr(theirs.utils, "compile_mode", None)
    monkeypatch.setattr(torch, "randn_like", their_probe)
    monkeypatch.setattr(probes, "normal", lambda d, n, dtype: draw(n).repeat(len(d.seeds), 1))
    # HeavyBall estimates one norm in bf16.
    monkeypatch.setattr(
        theirs.utils,
        "stochastic_round_",
        lambda ref, source=None: ref if source is None else source.to(ref.dtype),
    )
    now["stacked"] = True
    return now


def movement(library, name, shapes, now, *, steps=7, missing=(), **settings):
    generator = torch.Generator().manual_seed(1)

    def draw(shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    params = [torch.nn.Parameter(draw(shape)) for shape in shapes]
    start = torch.cat([param.detach().flatten() for param in params])
    if name in PSGDS:
        settings["q_dtype"] = "float64"
    optimizer = getattr(library, name)(params, storage_dtype="float64", **settings)
    if library is ours and name == "Scion":  # HeavyBall's first step does this unasked.
        optimizer.initialize_weights()
    for now["step"] in range(steps):
        for param in params:
            param.grad = draw(param.shape) * 0.3
        for index in (index for step, index in missing if step == now["step"]):
            params[index].grad = None
        optimizer.step()
    return torch.cat([param.detach().flatten() for param in params]) - start


def difference(name, shapes, now, **settings):
    expected = movement(theirs, name, shapes, now, **settings)
    assert expected.norm() > 1e-4
    return relative_error(movement(ours, name, shapes, now, **settings), expected)


def test_all_39_classes_are_there():
    classes = {
        name
        for name, value in vars(theirs).items()
        if inspect.isclass(value) and issubclass(value, torch.optim.Optimizer)
    }
    assert classes - {"SOAPBase", "PSGDBase"} == {
        name for name in ours.__all__ if name[0].isupper()
    }
    assert len(classes) == 39 + 2


@pytest.mark.parametrize("name", [*MUONS, *SOAPS, *PSGDS])
def test_every_argument_is_taken_and_has_the_same_default(name):
    params = [torch.nn.Parameter(torch.ones(2, 2))]
    arguments = inspect.signature(getattr(theirs, name)).parameters.values()
    defaults = {
        argument.name: argument.default
        for argument in arguments
        if argument.default not in (argument.empty, theirs.chainable.use_default)
    }
    group = getattr(ours, name)(params).param_groups[0]
    assert getattr(ours, name)(params, **defaults).param_groups[0] == group


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in MUONS),
        ("Muon", {"nesterov": False}),
        ("Muon", {"heavyball_momentum": True, "weight_decay": 0.1, "caution": True}),
        ("Muon", {"heavyball_momentum": True, "nesterov": False, "mars": True}),
        ("MuonAdamW", {"nesterov": False, "update_clipping": "rmsnorm_clip_", "warmup_steps": 3}),
        ("Scion", {"scale": 3.0}),
    ],
)
def test_muon_family(same_draws, name, settings):
    assert difference(name, [*ANY, (), (2, 2, 2, 1, 2)], same_draws, **settings) < 1e-6


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "shapes", "settings"),
    [
        *((name, FULL_RANK, {}) for name in SOAPS),
        ("SOAP", FULL_RANK, {"precondition_frequency": 1, "palm": True, "caution": True}),
        ("SOAP", FULL_RANK, {"precondition_frequency": 3, "shampoo_beta": 0.5}),
        ("SOAP", [(4, 3, 4)], {"merge_dims": False}),
        ("SOAP", [(5, 12), (12, 5), (4, 3, 5)], {"max_precond_dim": 6}),
        ("SOAP", [(8, 12)], {"max_precond_dim": 4, "split": True}),
        ("SOAP", [(4, 12)], {"max_precond_dim": 4, "split": True, "merge_dims": False}),
        ("KLSOAP", [(5, 12), (4, 3, 5)], {"max_precond_dim": 6}),
        ("KLShampoo", [(5, 7), (6,), (4, 3, 5)], {"max_precond_dim": 7, "precondition_1d": True}),
        ("SOAPAdEMAMix", FULL_RANK, {"alpha_warmup": 5, "beta3_warmup": 4}),
    ],
)
def test_soap_family(same_draws, name, shapes, settings):
    assert difference(name, shapes, same_draws, **settings) < 1e-5


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in PSGDS[:4]),
        *(
            ("PSGDKron", {"memory_save_mode": mode})
            for mode in ("one_diag", "smart_one_diag", "one_triu", "all_diag")
        ),
        ("PSGDKron", {"delayed": True, "store_triu_as_line": False, "caution": True}),
        ("PSGDKron", {"cached": True, "preconditioner_update_probability": 0.4}),
        ("PSGDKron", {"exp_avg_input": False, "min_ndim_triangular": 1, "merge_dims": True}),
        ("PSGDKron", {"momentum_into_precond_update": False, "max_size_triangular": 6}),
        ("PSGDKron", {"precond_init_scale": 0.5, "beta": 0.5, "lower_bound_beta": 0.5}),
        ("PSGDKron", {"precond_init_scale_scale": 2.0, "precond_init_scale_power": 1.0}),
        ("PSGDPRO", {"memory_save_mode": "one_diag", "dampening": 0.1}),
    ],
)
def test_kronecker_family(same_draws, name, settings):
    shapes = [*FULL_RANK[:3], (4, 3, 4)] if name == "LATHER" else [*ANY, ()]
    shapes = shapes[:-1] if settings.get("merge_dims") else shapes  # HeavyBall cannot merge ().
    assert difference(name, shapes, same_draws, **settings) < 1e-5


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        # Only without a memory do the factors not depend on how missed steps are weighted.
        *((name, {"shampoo_beta": 0.0}) for name in ("SOAP", "KLSOAP")),
        ("PSGDKron", {"preconditioner_update_probability": 0.5, "precond_init_scale": 1.0}),
    ],
)
@pytest.mark.filterwarnings("ignore:It's recommended")
def test_the_schedule_runs_on_while_a_gradient_is_missing(same_draws, name, settings):
    missing = [(2, 0), (2, 2), (0, 3)]
    shapes = [(6, 6), (6, 6), (5, 5), (4, 4)]
    # HeavyBall decays a late parameter on the step that it skips.
    assert difference(name, shapes, same_draws, missing=missing, weight_decay=0, **settings) < 1e-5


@pytest.mark.parametrize("name", ["SOAP", "KLSOAP", "KLShampoo"])
def test_a_late_parameter_starts_alike_in_a_running_stack_and_alone(same_draws, name):
    late = {"missing": [(0, 0), (1, 0)]}
    stacked = movement(ours, name, [(6, 6), (6, 6)], same_draws, **late)
    alone = movement(ours, name, [(6, 6), (4, 9)], same_draws, **late)
    assert relative_error(stacked[:36], alone[:36]) < 1e-9


def test_heavyballs_global_clipping_function_sees_all_shapes(same_draws):
    clipping = theirs.utils.global_l2norm_clip
    assert difference("Muon", ANY, same_draws, update_clipping=clipping) < 1e-6


def test_accumulated_fits(same_draws):
    settings = {"precond_grad_accum": True, "preconditioner_update_probability": 0.5}
    assert difference("PSGDKron", [(6, 9)], same_draws, **settings) < 1e-5


@pytest.mark.parametrize("settings", [{}, {"delayed": True}, {"rank": 2, "precond_lr": 0.3}])
def test_low_rank(same_draws, monkeypatch, settings):
    same_draws["stacked"] = False
    start_their_factors = theirs.utils.init_lra

    def shared_start(*arguments, **keywords):
        left, _, diagonal = start_their_factors(*arguments, **keywords)
        draws = probes.Draws(torch.zeros(1), torch.zeros(1))
        values = probes.normal(draws, left.numel(), left.dtype).view(left.shape)
        values = values * (diagonal.numel() * (left.shape[-1] + 10)) ** -0.5
        return values, values.clone(), diagonal

    monkeypatch.setattr(theirs.utils, "init_lra", shared_start)
    assert difference("PSGDLRA", [(4, 6)], same_draws, **settings) < 1e-4


def test_wrappers():
    def train(library, build):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(4, 3).double(), torch.randn(8, 4).double()
        optimizer = build(library, list(model.parameters()))

        def closure():
            loss = model(x).square().mean()
            loss.backward()
            return loss

        return torch.stack([optimizer.step(closure).detach() for _ in range(5)])

    def sam(library, params):
        return library.SAMWrapper(params, ball=0.5)

    def split(library, params):
        return library.SplitOpt(
            [
                {"params": params[:1], "optimizer": library.Muon, "lr": 0.05},
                {"params": params[1:], "optimizer": library.AdamW},
                {"params": [], "optimizer": library.SOAP},
            ]
        )

    for build in (sam, split):
        assert relative_error(train(ours, build), train(theirs, build)) < 1e-6


def graft_by_group_norm(outputs):
    sizes, directions = outputs
    total = sum(x.square().sum() for x in sizes).sqrt()
    return [x * (total / x.norm()) for x in directions]


def average(outputs):
    return [(first + second) / 2 for first, second in zip(*outputs, strict=True)]


def chain_of(chainable, links):
    """A link is a transform's name, that with keywords, or branches with their merge."""
    for link in links:
        match link:
            case str():
                yield getattr(chainable, link)
            case (name, dict() as keywords):
                yield functools.partial(getattr(chainable, name), **keywords)
            case (branches, merge):
                yield chainable.Parallel([list(chain_of(chainable, x)) for x in branches], merge)


def chained(library, links, params, update_clipping=None, **settings):
    class Own(library.chainable.BaseOpt):
        precond_schedule = 0.5

    common = {"lr": 0.01, "betas": (0.8, 0.9), "weight_decay": 0.1, "multi_tensor": True}
    fns = tuple(chain_of(library.chainable, links))
    return Own(params, common | settings, update_clipping=update_clipping, fns=fns)


GRAFTED = [([["scale_by_adam"], ["identity"]], graft_by_group_norm)]
SOAP_SETTINGS = {"shampoo_beta": 0.9, "max_precond_dim": 8, "precondition_1d": False}
PSGD_SETTINGS = {**KRON_SETTINGS, "q_dtype": "float64"}


@pytest.mark.parametrize(
    ("links", "settings"),
    [
        (GRAFTED, {"caution": True, "warmup_steps": 3, "update_clipping": "trust_region_clip_"}),
        (GRAFTED, {"multi_tensor": False, "mars": True, "mars_gamma": 0.2}),
        (
            ["mars", "exp_avg", "palm_beta2", "scale_by_adam"],
            {"mars_gamma": 0.1, "beta2_scale": 0.7},
        ),
        (["heavyball_momentum", "sign", "nesterov_ema", ("sign", {"graft": False})], {"beta": 0.5}),
        (["scale_by_laprop", "scale_by_ademamix"], {"betas": (0.8, 0.9, 0.95), "alpha": 2.0}),
        (["nesterov_ema", ("orthogonalize_update", {"scale_mode": "graft"})], {}),
        ([([["exp_avg", "orthogonalize_update"], ["orthogonalize_update"]], average)], {}),
        (["exp_avg", "scale_by_soap", "nesterov_ema"], SOAP_SETTINGS),
        (["exp_avg", "scale_by_psgd", "sign"], PSGD_SETTINGS),
    ],
)
def test_chains(same_draws, links, settings, monkeypatch):
    for library in (ours, theirs):
        make = functools.partial(chained, library, links)
        monkeypatch.setattr(library, "Own", make, raising=False)
    assert difference("Own", FULL_RANK, same_draws, **settings) < 1e-5


def test_a_transform_that_is_appended_to_soap(same_draws, monkeypatch):
    def extended(library, params, **settings):
        optimizer = library.SOAP(params, precondition_frequency=1, **settings)
        optimizer.fns = [*optimizer.fns, library.chainable.orthogonalize_update]
        return optimizer

    for library in (ours, theirs):
        monkeypatch.setattr(library, "Own", functools.partial(extended, library), raising=False)
    assert difference("Own", FULL_RANK, same_draws) < 1e-5
