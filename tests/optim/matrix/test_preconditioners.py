"""What SOAP's and PSGD's families promise beyond HeavyBall's trajectories."""

import copy
import io
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import settings as search_settings
from hypothesis import strategies as st

import flatout
from flatout import optim
from flatout.compat import heavyball
from flatout.optim.matrix import probes, workspace
from flatout.optim.matrix.preconditioner import regions
from support.accuracy import relative_error
from support.matrix_problems import (
    MUONS,
    PSGDS,
    SOAPS,
    flattened,
    make_params,
    moved,
    take_steps,
    with_spectrum,
)
from support.optim_contract import give_grads, moves


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*SOAPS, *PSGDS])
def test_kernels_agree_with_the_reference_over_several_tiles(device, name):
    shapes = [(200, 200), (200, 200), (48, 2100), (12, 12, 12), (33,)]
    params = make_params(shapes, device)
    optimizer = getattr(optim, name)(params, weight_decay=0)
    # From a common state: a first basis has nearly equal eigenvalues, whose vectors rounding mixes.
    with flatout.backend("reference"):
        take_steps(optimizer, params, 7)
    results = []
    for choice in ("triton", "reference"):
        twins, twin = copy.deepcopy((params, optimizer))
        with flatout.backend(choice):
            take_steps(twin, twins, 3 if name in SOAPS else 1, seed=2)
        results.append(flattened(twins) - flattened(params))
    assert relative_error(*results) < 1e-3


def awkward_gradients(shape):
    rank_one = torch.ones(())
    for side in shape:
        rank_one = rank_one[..., None] * torch.randn(side)
    kinds = {"zero": torch.zeros(shape), "rank 1": rank_one, "dense": torch.randn(shape)}
    return lambda kind, scale: kinds[kind] * scale


HISTORIES = [
    [("zero", 1), ("zero", 1), ("dense", 1), ("rank 1", 1)],
    [("rank 1", 1e-20)] * 4,
    [("rank 1", 1e15)] * 4,
    [("dense", 1e30)] * 4,
    [("dense", 1e-20), ("dense", 1e15), ("zero", 1), ("rank 1", 1e15)],
]


@pytest.mark.parametrize("name", [*MUONS[1:], *SOAPS, *PSGDS])
def test_finite_gradients_never_give_nan(device, name):
    side = 512 if device.type == "cuda" and name in ("SOAP", "PSGDKron") else 24
    shapes = [(side, side), (3, 20), (1, 9), (9, 1), (1, 1), (5,), (), (4, 1, 3, 2)]
    gradients = [awkward_gradients(shape) for shape in shapes]
    for history in HISTORIES:
        params = make_params(shapes, device)
        optimizer = getattr(optim, name)(
            params, **({"matrix_view": "flatten"} if name in MUONS else {})
        )
        for kind, scale in history:
            for param, gradient in zip(params, gradients, strict=True):
                param.grad = gradient(kind, scale).to(device)
            optimizer.step()
        state = [
            x for entry in optimizer.state.values() for x in entry.values() if torch.is_tensor(x)
        ]
        assert flattened(params).isfinite().all(), history
        assert not any(tensor.isnan().any() for tensor in state), history


@pytest.mark.parametrize("name", ["SOAP", "KLShampoo", *PSGDS])
def test_training_proceeds_after_a_zero_first_gradient(device, name):
    (param,) = make_params([(6, 6)], device)
    target = torch.randn_like(param)
    optimizer = getattr(optim, name)([param], lr=0.05, weight_decay=0)
    start = (param - target).norm()
    for step in range(60):
        param.grad = (param.detach() - target) * bool(step)
        optimizer.step()
    assert (param - target).norm() < 0.5 * start


@pytest.mark.parametrize(
    ("make", "settings", "scale"),
    [
        *((getattr(optim, name), {}, 1) for name in ("KLShampoo", "PSGDKron", "PSGDPRO")),
        (optim.HeavyKLShampoo, {"max_precond_dim": 6}, 1),
        (optim.QSGD, {}, 1e-4),
        (heavyball.QSGD, {}, 1),
    ],
)
def test_steps_keep_their_size_after_a_long_pause(device, make, settings, scale):
    params = make_params([(8, 6)], device)
    optimizer = make(params, weight_decay=0, **settings)
    usual = moves(optimizer, params, range(50), scale)[20:].max()
    moves(optimizer, params, range(200), 0)
    after = moves(optimizer, params, range(50, 60), scale)
    assert usual / 8 < after.min() <= after.max() < 8 * usual


@pytest.mark.parametrize("name", ["KLShampoo", "PSGDPRO"])
def test_a_row_that_wakes_up_neither_leaps_nor_stops_the_others(device, name):
    (param,) = params = make_params([(12, 6)], device)
    optimizer = getattr(optim, name)(params, lr=1, weight_decay=0)
    for step in range(121):
        give_grads(params, step)
        param.grad[0] *= step == 120
        param.data.zero_()
        optimizer.step()
    assert param.abs().max() <= 10
    assert param[1:].square().mean().sqrt() > 0.1


def test_kl_shampoo_with_three_factors_stays_bounded_on_small_gradients(device):
    params = make_params([(6, 5, 4)], device)
    optimizer = optim.KLShampoo(params, lr=1, weight_decay=0, merge_dims=False, shampoo_beta=0.5)
    assert moves(optimizer, params, range(30), 1e-3).max() < 5


@pytest.mark.parametrize("name", ["SOAP", "SOAPNAdam"])
def test_a_step_that_only_finds_bases_adds_nothing_to_a_global_norm(device, name):
    results = []
    for joins in (False, True):
        params = make_params([(4, 4), (3, 3)], device)
        optimizer = getattr(optim, name)(params, update_clipping="global_l2")
        take_steps(optimizer, params[:1], 2)
        take_steps(optimizer, params[: 1 + joins], 1, seed=2)
        results.append(flattened(params))
    assert relative_error(*results) < 1e-6


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("SOAP", {}, [2, 4, 6, 8]),
        ("SOAP", {"precondition_frequency": 1}, [2, 3, 4, 5, 6, 7, 8]),
        ("SOAP", {"use_precond_schedule": True, "precond_scheduler": (2, 1)}, [3, 5, 8]),
        ("PSGDKron", {}, [1, 2, 3, 4, 5, 6, 7, 8]),
        ("PSGDKron", {"preconditioner_update_probability": 0.25}, [4, 8]),
        ("PSGDKron", {"preconditioner_update_probability": lambda t: float(t > 6)}, [7, 8]),
    ],
)
def test_refreshes_come_as_often_as_asked(device, name, settings, expected):
    params = make_params([(6, 6)], device)
    optimizer = getattr(optim, name)(params, **settings)
    history = []
    for step in range(1, 9):
        take_steps(optimizer, params, 1, seed=step)
        history.append(
            optimizer.state[params[0]]["basis.0.0" if name == "SOAP" else "bound.0"].clone()
        )
    start = history[0] if name == "SOAP" else torch.zeros_like(history[0])
    changes = enumerate(itertools.pairwise([start, *history]), 1)
    refreshed = [step for step, pair in changes if not torch.equal(*pair)]
    assert refreshed == expected


@pytest.mark.parametrize("name", ["SOAP", "PSGDKron"])
def test_state_stays_stacked_and_chunks_do_not_matter(monkeypatch, device, name):
    shapes, make = [(10, 10)] * 4, getattr(optim, name)
    params = make_params(shapes, device)
    optimizer = make(params)

    def storages():
        key = "basis.0.0" if name == "SOAP" else "q.0.0"
        return {optimizer.state[param][key].untyped_storage().data_ptr() for param in params}

    take_steps(optimizer, params, 1)
    first = storages()
    take_steps(optimizer, params, 3)
    assert len(first) == 1
    assert storages() == first

    whole = moved(make, shapes, device)
    monkeypatch.setattr(workspace, "SCRATCH_BYTES", 1)
    assert relative_error(moved(make, shapes, device), whole) < 1e-3


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SOAP", {"max_precond_dim": 4, "split": True, "precondition_frequency": 3}),
        ("HeavySOAPAdEMAMix", {"state_dtype": torch.int8}),
        ("KLShampoo", {"ecc": "bf16+8", "param_ecc": "bf16+16"}),
        ("PSGDKron", {"merge_dims": True, "split": True, "max_size_triangular": 4, "cached": True}),
        ("PSGDKron", {"q_dtype": torch.bfloat16, "update_clipping": "global_rms"}),
        (
            "LATHER",
            {"precond_grad_accum": True, "preconditioner_update_probability": lambda t: 0.3},
        ),
        ("PSGDLRA", {"precond_grad_accum": True, "preconditioner_update_probability": 0.3}),
    ],
)
def test_a_file_resumes_blocked_and_compressed_state_exactly(device, name, settings):
    params = make_params([(9, 5, 3, 2), (9, 5, 3, 2), (7,)], device)
    optimizer = getattr(optim, name)(params, **settings)
    take_steps(optimizer, params, 4)
    file = io.BytesIO()
    torch.save(optimizer.state_dict(), file)
    twins = copy.deepcopy(params)
    resumed = getattr(optim, name)(twins, **settings)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    take_steps(optimizer, params, 4, seed=2)
    take_steps(resumed, twins, 4, seed=2)
    assert torch.equal(flattened(params), flattened(twins))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("SOAP", "basis.0.1", torch.eye(3)),
        ("SOAP", "refresh_step", "many"),
        ("PSGDKron", "q.0.0", None),
        ("PSGDKron", "probes", torch.ones(2)),
        ("PSGDLRA", "u", torch.ones(24, 1)),
    ],
)
def test_a_damaged_preconditioner_is_refused(name, key, value):
    params = make_params([(4, 6)], "cpu")
    optimizer = getattr(optim, name)(params)
    take_steps(optimizer, params, 2)
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0][key] = value
    with pytest.raises(ValueError, match=key):
        optimizer.load_state_dict(saved)


def test_undamped_factors_stop_growing_on_zero_gradients():
    (param,) = make_params([(50,)], "cpu")
    param.grad = torch.zeros_like(param)
    optimizer = optim.PSGDKron(
        [param], dampening=0, precond_init_scale=1e18, precond_lr=0.9, lower_bound_beta=0
    )
    for _ in range(60):
        optimizer.step()
    assert param.isfinite().all()


def test_a_bad_schedule_changes_nothing():
    params = make_params([(4, 4), (3,)], "cpu")
    optimizer = optim.PSGDKron(params, preconditioner_update_probability=lambda step: float(step))
    take_steps(optimizer, params, 1)
    before = copy.deepcopy(optimizer.state_dict()["state"])
    with pytest.raises(ValueError, match="probability at step 2"):
        take_steps(optimizer, params, 1)
    torch.testing.assert_close(optimizer.state_dict()["state"], before, rtol=0, atol=0)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("SOAP", "max_precond_dim", 4),
        ("SOAP", "precondition_frequency", 0),
        ("PSGDKron", "cached", True),
        ("PSGDLRA", "rank", 2),
        ("MuonAdamW", "ns_steps", 0),
    ],
)
def test_a_bad_change_of_a_setting_is_refused_before_anything_moves(name, setting, value):
    params = make_params([(5,), (6, 6)], "cpu")
    optimizer = getattr(optim, name)(params)
    take_steps(optimizer, params, 2)
    group, before = optimizer.param_groups[0], flattened(params)
    old, group[setting] = group[setting], value
    with pytest.raises(ValueError, match=setting):
        optimizer.step()
    assert torch.equal(flattened(params), before)
    group[setting] = old
    take_steps(optimizer, params, 2)
    assert not torch.equal(flattened(params), before)


def test_a_setting_that_shapes_the_state_can_change_before_there_is_any():
    params = make_params([(3, 6)], "cpu")
    optimizer = optim.SOAP(params)
    optimizer.param_groups[0]["max_precond_dim"] = 4
    take_steps(optimizer, params, 2)
    assert [key for key in optimizer.state[params[0]] if "basis" in key] == ["basis.0.0"]


@pytest.mark.parametrize("merge_dims", [False, True])
def test_split_blocks_step_as_parameters_of_their_own(merge_dims):
    (whole,) = make_params([(4, 8)], "cpu", torch.float64)
    halves = [torch.nn.Parameter(half.clone()) for half in whole.detach().chunk(2, 1)]
    split = optim.SOAP([whole], max_precond_dim=4, split=True, merge_dims=merge_dims)
    apart = optim.SOAP(halves)
    for step in range(5):
        take_steps(split, [whole], 1, seed=step)
        for half, grad in zip(halves, whole.grad.chunk(2, 1), strict=True):
            half.grad = grad.clone()
        apart.step()
    assert relative_error(whole, torch.cat(halves, 1)) < 1e-9


def test_psgd_learns_to_whiten(device):
    (param,) = make_params([(6, 5)], device)
    optimizer = optim.PSGDKron([param], 1, exp_avg_input=False, update_clipping=None)
    mixing = 10 * with_spectrum(6, 6, condition=5).to(device)
    updates = []
    for step in range(500):
        param.grad = mixing @ torch.randn_like(param)
        param.data.zero_()
        optimizer.param_groups[0]["precond_lr"] = 0.3 if step < 150 else 0.03
        optimizer.step()
        updates += [param.detach().clone()] * (step >= 300)
    columns = torch.cat(updates, dim=1)
    spread = torch.linalg.eigvalsh(columns @ columns.T / columns.shape[1])
    assert 0.6 < spread.min() < spread.max() < 1.5


def test_probes_are_normal_fresh_and_the_same_on_both_paths(device):
    source = torch.ones(2, 6000, device=device)
    drawn = {}
    for choice in ("triton", "reference"):
        draws = probes.Draws(*torch.tensor([[7, 8], [0, 0]], dtype=torch.int32, device=device))
        with flatout.backend(choice):
            (probe, image), (later, _) = (probes.dampen(source, draws, 0.5) for _ in range(2))
        assert relative_error(image, 1 + 0.5 * probe) < 1e-6
        drawn[choice] = torch.cat([probe, later])
    assert relative_error(drawn["triton"], drawn["reference"]) < 1e-5
    series = torch.cat([drawn["triton"], drawn["triton"].roll(1, 1)])
    assert (series @ series.T / 6000 - torch.eye(8, device=device)).abs().max() < 0.06
    assert series.pow(4).mean().item() == pytest.approx(3, abs=0.2)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SOAP", {"precondition_frequency": 0}),
        ("SOAP", {"shampoo_beta": 1}),
        ("SOAP", {"precond_scheduler": 3}),
        ("SOAPAdEMAMix", {"betas": (0.9, 0.99)}),
        ("KLShampoo", {"init_factor": 0}),
        ("PSGDKron", {"memory_save_mode": "some"}),
        ("PSGDKron", {"preconditioner_update_probability": 2}),
        ("PSGDKron", {"q_dtype": "int8"}),
        ("PSGDPRO", {"delayed": True}),
        ("PSGDLRA", {"rank": 0}),
        ("LATHER", {"eps": 0}),
        ("LATHER", {"betas": (0.9,)}),
        ("SOAP", {"merge_dims": "no"}),
        ("MuonAdamW", {"betas": (0.9,)}),
        ("Scion", {"momentum": 1}),
    ],
)
def test_bad_settings(name, settings):
    with pytest.raises((ValueError, TypeError), match=next(iter(settings))):
        getattr(optim, name)(make_params([(4, 4)], "cpu"), **settings)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("shape", "merged"),
    [
        ((128, 64, 3, 3), (128, 576)),
        ((128, 512, 3, 3), (128, 512, 9)),
        ((5, 1, 7), (5, 7)),
        ((), (1,)),
    ],
)
def test_axes_are_merged_from_the_back(shape, merged):
    (region,) = regions(shape, 2048, merge=True, split=False, squeeze=False)
    assert region.shape == merged


@search_settings(max_examples=60)
@given(st.lists(st.integers(1, 9), max_size=4), st.integers(1, 6))
def test_blocks_cover_a_parameter_once_and_respect_the_limit(shape, limit):
    x = torch.zeros(2, *shape)
    for region in regions(tuple(shape), limit, merge=True, split=True, squeeze=True):
        assert max(region.shape) <= limit
        with region.edit(x) as blocks:
            assert blocks.shape == (2 * region.count, *region.shape)
            blocks += 1
    assert (x == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["MuonAdamW", "HeavySOAP", "KLShampoo", *PSGDS[:4]])
def test_replayed_graphs_give_the_same_bits_as_direct_launches(device, name):
    shapes = [(64, 64), (64, 64), (40, 130), (300, 64), (9,)]
    make = getattr(optim, name)
    replayed = moved(make, shapes, device, steps=9, update_clipping="global_rms")
    direct = moved(make, shapes, device, steps=9, update_clipping="global_rms", cuda_graphs=False)
    assert torch.equal(replayed, direct)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["MuonAdamW", "SOAP", "KLShampoo", *PSGDS])
def test_a_step_never_waits_for_the_device(device, name):
    params = make_params([(64, 64), (9,)], device)
    optimizer = getattr(optim, name)(params)
    take_steps(optimizer, params, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(6):
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("MuonAdamW", {}),
        ("KLSOAP", {"precondition_frequency": 1}),
        ("PSGDKron", {"preconditioner_update_probability": 1.0}),
    ],
)
def test_a_users_graph_keeps_stepping(device, name, settings):
    results = []
    for captured in (False, True):
        params = make_params([(64, 64), (9,)], device)
        optimizer = getattr(optim, name)(params, **settings)
        take_steps(optimizer, params, 2)
        step = optimizer.step
        if captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
            step = graph.replay
        for _ in range(3):
            step()
        results.append(flattened(params))
    assert torch.equal(*results)


@pytest.mark.gpu
def test_a_step_with_a_host_schedule_refuses_capture(device):
    params = make_params([(16, 16)], device)
    optimizer = optim.SOAP(params)
    take_steps(optimizer, params, 2)
    with pytest.raises(RuntimeError, match="every step"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
