"""A run that HeavyBall began goes on here along HeavyBall's trajectory, or is refused whole."""

import copy
import pickle

import pytest
import torch

from flatout import optim
from flatout.compat import heavyball as ours
from flatout.optim.matrix import probes
from support.accuracy import relative_error
from support.matrix_problems import PSGDS
from support.optim_contract import (
    assert_identical,
    give_grads,
    joined,
    make_params,
    state_of,
    through_a_file,
    train,
)

theirs = pytest.importorskip("heavyball")

pytestmark = pytest.mark.filterwarnings("ignore:.*max_lr", "ignore:It's recommended", "ignore:rank")

NAMES = [name for name in ours.__all__ if name[0].isupper()]
NAMES = [name for name in NAMES if name not in ("SAMWrapper", "SplitOpt")]
SHAPES = [(6, 6), (6, 6), (5,), (6, 2, 3)]
# HeavyBall records nothing that tells these apart.
LAPROPS = {"LaProp", "SignLaProp", "OrthoLaProp", "LaPropOrtho", "MuonLaProp"}


@pytest.fixture(autouse=True)
def _same_arithmetic(monkeypatch):
    """HeavyBall is uncompiled and does not round to bf16, and both draw the same probes."""
    monkeypatch.setattr(theirs.utils, "compile_mode", None)
    # A constant, because the two cut their draws into blocks differently.
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    monkeypatch.setattr(probes, "normal", lambda d, n, dtype: torch.ones(len(d.seeds), n).to(dtype))
    monkeypatch.setattr(
        theirs.utils,
        "stochastic_round_",
        lambda ref, source=None: ref if source is None else source.to(ref.dtype),
    )
    # HeavyBall's ADOPT lacks the paper's clip.
    monkeypatch.setattr(optim.rules.moments, "clamp", lambda x, low, high: x)


def begin(name, steps=3, shapes=SHAPES, **settings):
    params = make_params(shapes, "cpu", torch.float64)
    wide = {"storage_dtype": "float64"} | ({"q_dtype": "float64"} if name in PSGDS else {})
    optimizer = getattr(theirs, name)(params, **(wide | settings))
    train(optimizer, params, steps)
    return optimizer, params


def copies_of(params):
    return [torch.nn.Parameter(param.detach().clone()) for param in params]


def resumed_error(name, original, params, **given):
    """How far the next steps differ, in an optimizer that is given only `given` and the file."""
    copies, start = copies_of(params), joined(params)
    resumed = getattr(ours, name)(copies, **given)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    steps = range(10, 14)
    actual, expected = train(resumed, copies, steps), train(original, params, steps)
    return relative_error(actual - start, expected - start)


@pytest.mark.quick
@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("name", NAMES)
def test_every_class_goes_on(name, steps):
    assert resumed_error(name, *begin(name, steps, lr=0.01, warmup_steps=5)) < 1e-5


@pytest.mark.parametrize(
    ("name", "shapes", "settings"),
    [
        ("AdamW", [(), (1, 3)], {"mars": True, "mars_gamma": 0.2, "caution": True, "palm": True}),
        ("SGD", SHAPES, {"beta": 0.5, "weight_decay": 0.3}),
        ("SFAdamW", SHAPES, {"r": 0.5, "warmup_steps": 5}),
        ("Muon", SHAPES, {"nesterov": False}),
        ("Muon", SHAPES, {"heavyball_momentum": True}),
        ("MuonAdamW", SHAPES, {"nesterov": False}),
        ("SOAP", [(4, 3, 4)], {"merge_dims": False, "precondition_frequency": 5}),
        ("SOAP", [(5, 12), (12, 5)], {"max_precond_dim": 6, "shampoo_beta": 0.5}),
        ("SOAP", [(8, 12)], {"max_precond_dim": 4, "split": True, "mars": True}),
        ("KLShampoo", [(5, 7), (6,)], {"precondition_1d": True}),
        ("PSGDKron", [(10, 11)], {"max_size_triangular": 4, "merge_dims": True, "split": True}),
        ("PSGDKron", [(), (4, 1, 3), (7, 3)], {"memory_save_mode": "one_diag", "beta": 0.5}),
        ("PSGDKron", SHAPES, {"cached": True, "preconditioner_update_probability": 0.4}),
        ("PSGDKron", SHAPES, {"delayed": True, "store_triu_as_line": False}),
        ("PSGDKron", [(6, 9)], {"precond_grad_accum": True, "exp_avg_input": False}),
        ("LATHER", [(6, 6), (4, 3, 4)], {"memory_save_mode": "one_diag"}),
        ("PSGDLRA", [(4, 6), (5,)], {"delayed": True, "rank": 2, "beta": 0.5}),
    ],
)
def test_settings_come_with_the_checkpoint(name, shapes, settings):
    assert resumed_error(name, *begin(name, 3, shapes, **settings)) < 1e-5


def test_clippings_come_from_the_constructor_as_in_heavyball():
    clipping = {"update_clipping": "softsign_compress", "gradient_clipping": "l2_clip_"}
    assert resumed_error("AdamW", *begin("AdamW", **clipping), **clipping) < 1e-5


@pytest.mark.parametrize("name", ["AdamW", "SOAP", "PSGDKron"])
def test_a_checkpoint_from_before_the_first_step(name):
    assert resumed_error(name, *begin(name, 0)) < 1e-5


def test_a_parameter_that_has_had_no_gradient_has_its_groups_count():
    original, params = begin("AdamW", 0, warmup_steps=8)
    for step in range(3):
        give_grads(params[1:], step)
        original.step()
    assert resumed_error("AdamW", original, params) < 1e-5


@pytest.mark.parametrize("name", ["SFAdamW", "MSAMLaProp"])
def test_eval_mode_is_kept_and_the_weights_may_be_loaded_last(name):
    original, params = begin(name, lr=0.1)
    original.eval()
    copies = make_params(SHAPES, "cpu", torch.float64, seed=5)
    resumed = getattr(ours, name)(copies)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    resumed.load_state_dict(through_a_file(resumed.state_dict()))
    for target, param in zip(copies, params, strict=True):
        target.detach().copy_(param)
    start = joined(params)
    actual, expected = train(resumed.train(), copies, [3]), train(original.train(), params, [3])
    assert relative_error(actual - start, expected - start) < 1e-5


@pytest.mark.parametrize("ecc", ["bf16+8", "fp16+16"])
def test_corrections_keep_their_values(ecc):
    params = make_params(SHAPES, "cpu")
    original = theirs.AdamW(params, ecc=ecc, param_ecc=ecc)
    train(original, params, 3)
    copies = copies_of(params)
    resumed = ours.AdamW(copies, param_ecc=ecc)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    state, mean = original.state[params[0]][0], "update_by_adam_exp_avg_0"
    for name, key, rounded in (("param", "param", params[0].data), ("exp_avg", mean, state[mean])):
        correction = state[f"{key}::ecc"]
        expected = theirs.utils._ULPState(correction, torch.iinfo(correction.dtype).max)
        actual = resumed._read(copies[0], name)
        assert relative_error(actual, expected.decode(rounded)) < 1e-7
        assert relative_error(actual, rounded) > 1e-5


def test_wrappers():
    def build(library, params, ball):
        parts = [
            {"params": params[:1], "optimizer": library.Muon},
            {"params": params[1:], "optimizer": library.AdamW},
        ]
        return [library.SplitOpt(parts), library.SAMWrapper(params, ball=ball)]

    def fit(optimizer, params):
        for _ in range(3):
            optimizer.step(lambda: sum((x - 1).pow(4).mean() for x in params).backward())
        return joined(params)

    for index in range(2):
        params = make_params(SHAPES, "cpu", torch.float64)
        original = build(theirs, params, 0.5)[index]
        start, copies = fit(original, params), copies_of(params)
        resumed = build(ours, copies, 0.1)[index]
        resumed.load_state_dict(through_a_file(original.state_dict()))
        assert relative_error(fit(resumed, copies) - start, fit(original, params) - start) < 1e-5


def test_a_checkpoint_loads_only_into_its_own_class():
    saved = {name: begin(name, 2, [(3, 3)])[0].state_dict() for name in NAMES}
    for reader in NAMES:
        optimizer, loaded = getattr(ours, reader)(make_params([(3, 3)], "cpu")), set()
        for writer in NAMES:
            try:
                optimizer.load_state_dict(saved[writer])
            except ValueError as error:
                assert "checkpoint" in str(error)  # noqa: PT017
            else:
                loaded.add(writer)
        assert loaded == (LAPROPS if reader in LAPROPS else {reader})
    with pytest.raises(ValueError, match="checkpoint"):
        optim.AdamW(make_params([(3, 3)], "cpu")).load_state_dict(saved["AdamW"])


def assert_refused(name, saved, message, shapes=SHAPES):
    params = make_params(shapes, "cpu", torch.float64)
    optimizer = getattr(ours, name)(params)
    train(optimizer, params, 1)
    state, groups = state_of(optimizer), copy.deepcopy(optimizer.state_dict()["param_groups"])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(state_of(optimizer), state)
    assert optimizer.state_dict()["param_groups"] == groups


@pytest.mark.parametrize("name", ["AdamW", "SOAP", "PSGDKron", "PSGDLRA"])
def test_other_shapes_are_refused(name):
    assert_refused(name, begin(name, 2, [(3, 4)], lr=0.5)[0].state_dict(), "shape", [(4, 3)])


def test_what_cannot_be_converted_is_refused():
    settings = {"precond_grad_accum": True, "preconditioner_update_probability": 0.5}
    assert_refused("PSGDKron", begin("PSGDKron", **settings)[0].state_dict(), "precond_grad_accum")
    averaged, _ = begin("AdamW")
    averaged.ema_update()
    assert_refused("AdamW", averaged.state_dict(), "param_ema")
    damaged = through_a_file(begin("SOAP")[0].state_dict())
    del damaged["state"][3][0]["scale_by_soap_GG_3"]
    assert_refused("SOAP", damaged, "factor")


def test_a_pickled_schedule_is_never_run(monkeypatch):
    schedule = theirs.utils.precond_update_prob_schedule(flat_start=1, decay=0.7)
    given = {"preconditioner_update_probability": schedule}
    original, params = begin("PSGDKron", **given)
    for name in ("loads", "load", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    assert_refused("PSGDKron", original.state_dict(), "give that to the constructor")
    monkeypatch.setattr(f"{__name__}.through_a_file", copy.deepcopy)
    assert resumed_error("PSGDKron", original, params, **given) < 1e-5
