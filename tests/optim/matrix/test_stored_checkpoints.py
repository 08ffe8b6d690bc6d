"""A checkpoint of any release must go on as it did then."""

from pathlib import Path

import pytest
import torch

from flatout import optim
from flatout.compat import heavyball
from support.accuracy import relative_error
from support.matrix_problems import flattened, make_params, take_steps

pytestmark = pytest.mark.quick

STORED = Path(__file__).parents[2] / "fixtures" / "matrix"
SHAPES = [(5, 3, 2), (3,)]
SETTINGS = {
    "MuonAdamW": {"matrix_view": "flatten"},
    "KLSOAP": {"max_precond_dim": 3, "split": True},
    "PSGDKron": {
        "precond_grad_accum": True,
        "preconditioner_update_probability": 0.4,
        "cached": True,
    },
    "LATHER": {},
    "PSGDLRA": {},
}


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize("version", [1, 2])
def test_stored_checkpoints_continue(name, version):
    stored = torch.load(STORED / f"checkpoints-{version}.pt", weights_only=True)[name]
    params = make_params(SHAPES, "cpu")
    start = flattened(params)
    optimizer = getattr(optim, name)(params, **SETTINGS[name])
    optimizer.load_state_dict(stored["checkpoint"])
    take_steps(optimizer, params, 3, seed=2)
    assert relative_error(flattened(params) - start, stored["movement"]) < 1e-3


def sam_round_a_split(params):
    specs = [
        {"params": params[:1], "optimizer": heavyball.SOAP, "max_precond_dim": 5},
        {"params": params[1:], "optimizer": heavyball.PSGDKron},
    ]
    return optim.SAMWrapper(params, optim.SplitOpt(specs), ball=0.5)


def descend(optimizer, params):
    for _ in range(3):
        optimizer.step(lambda: sum((param - 1).pow(4).sum() for param in params).backward())


def test_stored_checkpoints_of_wrappers_and_presets_continue():
    stored = torch.load(STORED / "wrappers-1.pt", weights_only=True)
    params = make_params(SHAPES, "cpu")
    start, optimizer = flattened(params), sam_round_a_split(params)
    optimizer.load_state_dict(stored["checkpoint"])
    descend(optimizer, params)
    assert relative_error(flattened(params) - start, stored["movement"]) < 1e-3
