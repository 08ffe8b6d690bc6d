"""No optimizer, ours or torch's, takes a checkpoint for something that it is not."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from flatout import optim
from flatout.compat import heavyball
from flatout.optim import rules
from support.optim_contract import (
    assert_identical,
    joined,
    make_params,
    sparsify_grads,
    through_a_file,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

OURS = {
    prefix + name: cls
    for prefix, library in (("", optim), ("heavyball.", heavyball))
    for name, cls in vars(library).items()
    if isinstance(cls, type) and issubclass(cls, optim.Optimizer) and cls is not optim.Optimizer
}
TORCHS = {f"torch.{name}": getattr(torch.optim, name) for name in OURS if name in vars(torch.optim)}
SAME_STATE = [
    {
        prefix + name
        for prefix in ("", "torch.")
        for name in ("Adam", "AdamW", "RAdam", "SparseAdam")
    },
    *({name, f"torch.{name}"} for name in ("SGD", "NAdam", "RMSprop", "Adagrad", "Muon")),
    *({name, f"torch.{name}"} for name in ("Adadelta", "Adafactor", "Adamax", "ASGD", "Rprop")),
    *(
        {name, f"heavyball.{name}"}
        for name, cls in OURS.items()
        if cls.__module__ == "flatout.optim.modern"
    ),
]


def build(name):
    params = make_params([(3, 3)], "cpu")
    settings = {"momentum": 0.9} if name in ("SGD", "torch.SGD") else {}
    if name in ("AdamW", "torch.AdamW"):  # SparseAdam would refuse its decay.
        settings["weight_decay"] = 0
    optimizer = (OURS | TORCHS)[name](params, **settings)
    if name.endswith("SparseAdam"):
        optimizer.register_step_pre_hook(sparsify_grads)
    return optimizer, params


@pytest.fixture(scope="module")
def checkpoints():
    saved = {}
    for name in OURS | TORCHS:
        optimizer, params = build(name)
        train(optimizer, params, 2)
        saved[name] = through_a_file(optimizer.state_dict())
    return saved


def alike(name):
    return set().union({name}, *(names for names in SAME_STATE if name in names))


@pytest.mark.parametrize("reader", OURS)
def test_a_checkpoint_loads_only_where_its_state_means_the_same(reader, checkpoints):
    optimizer, loaded = build(reader)[0], set()
    for writer, saved in checkpoints.items():
        try:
            optimizer.load_state_dict(saved)
        except ValueError as error:
            assert "checkpoint" in str(error)  # noqa: PT017
        else:
            loaded.add(writer)
            optimizer = build(reader)[0]
    assert loaded == alike(reader) & checkpoints.keys()


# torch's SparseAdam never reads `weight_decay`, which is where a label stops the others.
@pytest.mark.parametrize("reader", [name for name in TORCHS if name != "torch.SparseAdam"])
def test_torch_steps_from_no_state_that_means_something_else(reader, checkpoints):
    stepped = set()
    for writer in OURS:
        optimizer, params = build(reader)
        start = joined(params)
        try:
            optimizer.load_state_dict(copy.deepcopy(checkpoints[writer]))
            train(optimizer, params, 1)
        except (KeyError, TypeError, ValueError):
            assert_identical(joined(params), start)
        else:
            stepped.add(writer)
    # These read the moments that they share with the writer, and pass the rest by.
    also = {"NAdam"} if "Adam" in alike(reader) else set()
    assert stepped == alike(reader) & OURS.keys() | also


@pytest.mark.parametrize(
    ("writer", "reader"),
    [("LaProp", "AdamC"), ("SOAP", "AdamW"), ("heavyball.NAdam", "heavyball.AdamW")],
)
def test_without_a_label_the_settings_tell_kinds_apart(writer, reader, checkpoints):
    saved = copy.deepcopy(checkpoints[writer])
    saved["param_groups"][0].update(weight_decay=0.0, flatout_format=1)
    build(writer)[0].load_state_dict(saved)
    with pytest.raises(ValueError, match="another kind"):
        build(reader)[0].load_state_dict(saved)


def test_composed_rules_are_told_apart_and_subclasses_are_not():
    class Logged(optim.LaProp):
        pass

    params, settings = make_params([(3,)], "cpu"), {"lr": 0.1, "betas": (0.9, 0.9), "eps": 1e-8}
    Logged(params).load_state_dict(optim.LaProp(params).state_dict())
    saved = optim.Optimizer(params, rules.laprop, **settings).state_dict()
    clipped = rules.chain(rules.CLIPPINGS["l2"], rules.using(rules.laprop, eps=0.1))
    optim.Optimizer(params, clipped, **settings).load_state_dict(saved)
    with pytest.raises(ValueError, match=r"Optimizer\(laprop\).*Optimizer\(adam\)"):
        optim.Optimizer(params, rules.adam, **settings).load_state_dict(saved)


def through_dcp(folder, writer, reader, *, flat=False):
    """Both optimizers' next steps, after `reader` has loaded what `writer` saved."""
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model = torch.nn.ParameterList(make_params([(2, 32), (5,)], "cpu"))
    first = writer(model.parameters())
    train(first, model, 2)
    dcp.save(get_optimizer_state_dict(model, first, options=options), checkpoint_id=folder)
    twin = torch.nn.ParameterList(torch.nn.Parameter(param.detach().clone()) for param in model)
    second = reader(twin.parameters())
    state = get_optimizer_state_dict(twin, second, options=options)
    dcp.load(state, checkpoint_id=folder)
    set_optimizer_state_dict(twin, second, state, options=options)
    return train(first, model, [2]), train(second, twin, [2])


def adamw_in_8_bits(params):
    return optim.AdamW(params, state_dtype=torch.int8)


@pytest.mark.parametrize("flat", [False, True])
def test_distributed_checkpoints_keep_their_labels(flat, tmp_path):
    for index, make in enumerate([optim.SFAdamW, adamw_in_8_bits]):
        assert_identical(*through_dcp(tmp_path / str(index), make, make, flat=flat))
    with pytest.raises(ValueError, match="state of LaProp"):
        through_dcp(tmp_path / "kind", optim.LaProp, optim.OrthoLaProp, flat=flat)
    with pytest.raises(ValueError, match="lost its scales"):
        through_dcp(tmp_path / "ours", adamw_in_8_bits, optim.AdamW, flat=flat)
    with pytest.raises(TypeError):
        through_dcp(tmp_path / "torch", adamw_in_8_bits, torch.optim.AdamW, flat=flat)
