"""Checkpoints of every format, which every later release must continue from."""

from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from flatout import optim
from flatout.compat import heavyball
from support.optim_contract import give_grads, joined, make_params, train

pytestmark = pytest.mark.quick

CLASSES = {
    "AdamW": optim.AdamW,
    "AdamW 8-bit": optim.AdamW,
    "NAdam ECC": optim.NAdam,
    "SFAdamW": optim.SFAdamW,
    "heavyball.ADOPT": heavyball.ADOPT,
}
FIXTURES = Path(__file__).parents[1] / "fixtures" / "optim"


@pytest.mark.parametrize("label", CLASSES)
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_run_continues_as_it_did(label, version, monkeypatch):
    if version == 1:  # ADOPT then had no clip.
        monkeypatch.setattr(optim.rules.moments, "clamp", lambda x, *_: x)
    stored = torch.load(FIXTURES / f"checkpoints-v{version}.pt", weights_only=True)[label]
    params = stored["params"]
    optimizer = CLASSES[label](params)
    optimizer.load_state_dict(stored["optimizer"])
    torch.testing.assert_close(
        [optimizer._read(x, "exp_avg_sq") for x in params], stored["exp_avg_sq"]
    )
    for param, grad in zip(params, stored["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    stepped = [optimizer._read(param, "param") for param in params]
    torch.testing.assert_close(stepped, stored["stepped"], rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("name", ["SFAdamW", "MSAMLaProp"])
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_a_stored_z_is_taken_against_weights_that_are_loaded_after_it(name, mode):
    stored = torch.load(FIXTURES / "two-modes-v1.pt", weights_only=True)[f"{name} {mode}"]
    params = [torch.zeros(4)]
    optimizer = getattr(optim, name)(params)
    optimizer.load_state_dict(stored["optimizer"])
    optimizer.load_state_dict(optimizer.state_dict())
    params[0].copy_(stored["weights"])
    train(optimizer.train(), params, [3, 4])
    optimizer.eval()
    torch.testing.assert_close(params[0], stored["ended"])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_stored_distributed_checkpoint_has_every_key_that_is_asked_for():
    model = torch.nn.ParameterList(make_params([(2, 32), (5,), (3,)], "cpu", seed=1))
    optimizers = [
        optim.AdamW([model[0]], state_dtype=torch.int8),
        optim.SFAdamW([model[1]]),
        optim.MSAMLaProp([model[2]]),
    ]
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizers), strict=True))
    dcp.load(state, checkpoint_id=FIXTURES / "distributed-v1")
    set_state_dict(
        model, optimizers, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    give_grads(model, 3)
    for optimizer in optimizers:
        optimizer.step()
    assert joined(model)[[0, 64, 69]].tolist() == pytest.approx([-1.1156808, 0.3973562, -0.6367784])


def test_4_bit_codes_mean_what_the_format_says():
    param = torch.zeros(1, 32)
    optimizer = optim.AdamW([param], state_dtype=torch.int4)
    pairs, scale = torch.full((1, 16), 0xE7, dtype=torch.uint8), torch.full((1, 1), 2.0).bfloat16()
    entry = {"step": 1, "exp_avg": pairs.view(torch.int8), "exp_avg_sq": pairs}
    entry |= {"exp_avg_4bit_scale": scale, "exp_avg_sq_4bit_scale": scale}
    optimizer.load_state_dict(optimizer.state_dict() | {"state": {0: entry}})
    for name, values in (("exp_avg", [1, -4 / 49]), ("exp_avg_sq", [49 / 225, 196 / 225])):
        torch.testing.assert_close(optimizer._read(param, name), 2 * torch.tensor([values * 16]))
