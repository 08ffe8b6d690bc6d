import functools
import inspect

import pytest
import torch

from flatout import optim
from flatout.compat import heavyball as compat
from support.accuracy import relative_error
from support.optim_contract import OptimizerContract, give_grads, joined, make_params, train

heavyball = pytest.importorskip("heavyball")

NAMES = [
    *("SGD", "AdamW", "AdamC", "RMSprop", "LaProp", "SignLaProp", "UnscaledAdamW", "ADOPT"),
    *("AdEMAMix", "NAdam", "SUDSAdamW", "SFAdamW", "OrthoLaProp", "LaPropOrtho"),
    *("HyperBallAdamW", "MSAMLaProp"),
]
SHAPES = [(6, 5), (7,), (3, 2, 2)]
CLIPPINGS = [
    *("l2_clip_", "rmsnorm_clip_", "global_l2norm_clip", "global_rmsnorm_clip"),
    *("trust_region_clip_", "mu_law_compress", "a_law_compress", "softsign_compress"),
    *("l2_normalization_", "rmsnorm_normalize_"),
]
OPTIONS = {
    "defaults": {},
    "decay": {"weight_decay": 0.3, "warmup_steps": 3, "eps": 0.2},
    "caution": {"weight_decay": 0.3, "caution": True, "cautious_weight_decay": True},
    "mars": {"mars": True, "mars_gamma": 0.2, "caution": True, "gradient_clipping": "l2_clip_"},
    "palm": {"palm": True, "beta2_scale": 0.6},
    "update clipping": {"update_clipping": "softsign_compress", "weight_decay": 0.3},
}


@pytest.fixture(autouse=True)
def uncompiled(monkeypatch):
    monkeypatch.setattr(heavyball.utils, "compile_mode", None)


@pytest.fixture
def unclipped_adopt(monkeypatch):
    """HeavyBall's lacks the paper's clip, and is compared in all else."""
    monkeypatch.setattr(optim.rules.moments, "clamp", lambda x, low, high: x)


def trajectory(cls, settings, absent=()):
    params = make_params(SHAPES, "cpu", torch.float64)
    start = joined(params)
    optimizer = cls(params, **settings)
    for step in range(7):
        give_grads(params, step, scale=2.0)
        if step in absent:
            params[1].grad = None
        optimizer.step()
    return joined(params) - start


def assert_follows(name, settings, absent=()):
    settings = {"storage_dtype": "float64", **settings}
    ours, theirs = (trajectory(getattr(x, name), settings, absent) for x in (compat, heavyball))
    assert relative_error(ours, theirs) < 2e-6


def applicable(name, options):
    settings = dict(OPTIONS[options])
    if name == "SGD":
        settings.pop("eps", None)
    if name == "NAdam":
        settings["decoupled_weight_decay"] = True
    return settings


CASES = [
    (name, options)
    for name in NAMES
    for options in OPTIONS
    if not (options == "palm" and name in ("SGD", "AdEMAMix"))
]


@pytest.mark.filterwarnings("ignore:.*max_lr")
@pytest.mark.parametrize(("name", "options"), CASES)
def test_follows_heavyballs_trajectory(name, options, unclipped_adopt):
    assert_follows(name, applicable(name, options))


@pytest.mark.parametrize("place", ["gradient_clipping", "update_clipping"])
@pytest.mark.parametrize("clipping", CLIPPINGS)
def test_clippings(clipping, place):
    assert_follows("SGD", {place: clipping, "lr": 100.0})


def test_a_clipping_may_be_a_function_of_a_list():
    def halve_largest(tensors):
        largest = max(tensor.abs().max() for tensor in tensors)
        return [tensor.clamp(-largest / 2, largest / 2) for tensor in tensors]

    assert_follows("AdamW", {"gradient_clipping": halve_largest})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdEMAMix", {"alpha": 5.0, "alpha_warmup": 4, "beta3_warmup": 5}),
        ("SFAdamW", {"r": 0.5, "weight_lr_power": 1.0, "warmup_steps": 4}),
        ("MSAMLaProp", {"sam_step_size": 0.5}),
        ("SUDSAdamW", {"precond_lr": 0.1}),
        ("AdamC", {"max_lr": 0.01, "weight_decay": 0.5}),
        ("NAdam", {"momentum_decay": 0.3}),
        ("SGD", {"beta": 0.5}),
    ],
)
def test_own_hyperparameters(name, settings):
    assert_follows(name, settings)


@pytest.mark.parametrize("name", ["AdamW", "LaProp", "ADOPT"])
def test_a_group_shares_one_step_count(name, unclipped_adopt):
    assert_follows(name, {"warmup_steps": 5, "multi_tensor": False}, absent=(0, 1, 4))


@pytest.mark.parametrize("name", ["SFAdamW", "MSAMLaProp"])
def test_eval_mode(name):
    results = []
    for library in (compat, heavyball):
        params = make_params(SHAPES, "cpu", torch.float64)
        optimizer = getattr(library, name)(params, lr=0.1, storage_dtype="float64")
        train(optimizer, params, 4)
        optimizer.eval()
        results.append(joined(params))
    assert relative_error(*results) < 1e-6


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMES)
def test_has_heavyballs_arguments_and_defaults(name):
    theirs = dict(inspect.signature(getattr(heavyball, name)).parameters)
    del theirs["params"], theirs["kwargs"]
    params = make_params(SHAPES, "cpu")
    defaults = getattr(compat, name)(params).defaults
    for argument in theirs.values():
        if argument.default is not heavyball.chainable.use_default and argument.name != "max_lr":
            assert defaults[argument.name] == argument.default
    ours = inspect.signature(getattr(compat, name)).parameters.values()
    positional = [x.name for x in ours if x.kind is x.POSITIONAL_OR_KEYWORD][1:]
    assert positional == list(theirs)[: len(positional)]


def test_coupled_nadam_decay_shrinks_the_weights_as_torchs_does():
    settings = {"lr": 0.01, "weight_decay": 0.5, "eps": 1e-12}
    ours = trajectory(compat.NAdam, {**settings, "storage_dtype": "float64"})
    assert relative_error(ours, trajectory(torch.optim.NAdam, settings)) < 1e-6


@pytest.mark.filterwarnings("ignore:.*max_lr")
@pytest.mark.parametrize("name", [x for x in NAMES if not hasattr(torch.optim, x)])
def test_native_classes_agree_with_heavyball_where_it_has_no_quirk(name, unclipped_adopt):
    settings = {"weight_decay": 0.3, "caution": True, "warmup_steps": 2}
    expected = trajectory(getattr(heavyball, name), {**settings, "storage_dtype": "float64"})
    assert relative_error(trajectory(getattr(optim, name), settings), expected) < 2e-6


def test_consumes_gradients_and_keeps_fp32_state():
    for consume in (True, False):
        params = make_params(SHAPES, "cpu", torch.bfloat16)
        optimizer = compat.AdamW(params, consume_grad=consume)
        train(optimizer, params, 1)
        assert [param.grad is None for param in params] == [consume] * 3
        assert optimizer.state[params[0]]["exp_avg"].dtype is torch.float32


def test_flags_are_checked():
    params = make_params(SHAPES, "cpu")
    with pytest.warns(FutureWarning, match="multi_tensor"):
        assert compat.AdamW(params, foreach=False).defaults["multi_tensor"] is False
    for name, flag in [("AdamW", "amsgrad"), ("AdamW", "fused"), ("SGD", "palm")]:
        with pytest.raises(TypeError, match=flag):
            getattr(compat, name)(params, **{flag: True})
    with pytest.raises(ValueError, match="storage_dtype"):
        compat.AdamW(params, storage_dtype="int4")
    with pytest.raises(ValueError, match="mars_gamma"):
        compat.AdamW(params, mars=True, mars_gamma=1.0)


class TestContract(OptimizerContract):
    shapes = ((12, 8), (8,), (6, 4, 3, 3))
    storages = (
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"param_ecc": "bf16+8", "ecc": "bf16+8"}),
    )

    def test_kernels_agree_with_the_reference(self, make, device):
        if device.type != "cuda" and not hasattr(torch.optim, make.func.__name__):
            pytest.skip("the interpreter runs this rule for flatout.optim's class")
        super().test_kernels_agree_with_the_reference(make, device)

    @pytest.fixture(params=NAMES)
    def make(self, request):
        return functools.partial(getattr(compat, request.param), lr=0.05)
