import functools

import pytest
import torch

from flatout import optim
from support.optim_contract import OptimizerContract, assert_identical, joined, make_params, train

SETTINGS = {
    "SGD": {"lr": 0.02, "momentum": 0.9},
    "Adagrad": {"lr": 0.3},
    "Adadelta": {"lr": 10.0},
    "ASGD": {"lr": 0.02, "t0": 1},
    **{
        name: {"lr": 0.05}
        for name in (
            *("Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Lion", "ADOPT", "AdEMAMix", "LaProp"),
            *("SignLaProp", "OrthoLaProp", "LaPropOrtho", "AdamC", "UnscaledAdamW", "SUDSAdamW"),
            *("HyperBallAdamW", "SFAdamW", "MSAMLaProp", "Adamax"),
        )
    },
}

QUICK = dict.fromkeys(("AdamW", "SFAdamW"), pytest.mark.quick)


class TestElementwise(OptimizerContract):
    # A single number has no direction orthogonal to itself, so those rules give it rounding noise.
    shapes = ((12, 8), (8,), (6, 4, 3, 3))

    @pytest.fixture(params=[pytest.param(x, marks=QUICK.get(x, ())) for x in SETTINGS])
    def make(self, request):
        return functools.partial(getattr(optim, request.param), **SETTINGS[request.param])


class TestRprop(OptimizerContract):
    @pytest.fixture
    def make(self):
        return functools.partial(optim.Rprop, lr=0.05)

    def test_follows_a_scheduler_with_a_float_or_a_tensor_lr(self, make, device):
        """As in torch, only the first step reads lr."""
        params, twins = (make_params(self.shapes, device) for _ in range(2))
        optimizer = make(params, lr=torch.tensor(0.25, device=device))
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for step in range(4):
            train(optimizer, params, [step])
            scheduler.step()
        assert_identical(joined(params), train(make(twins, lr=0.25), twins, 4))


class TestAdafactor(OptimizerContract):
    @pytest.fixture
    def make(self):
        # Its steps are relative, so weights that start at zero need a larger least scale.
        return functools.partial(optim.Adafactor, lr=0.05, eps=(None, 0.1))
