import functools

import pytest

from flatout import optim
from support.optim_contract import OptimizerContract

SETTINGS = {
    "SGD": {"lr": 0.02, "momentum": 0.9},
    "Adagrad": {"lr": 0.3},
    **{
        name: {"lr": 0.05}
        for name in (
            *("Adam", "AdamW", "NAdam", "RAdam", "RMSprop", "Lion", "ADOPT", "AdEMAMix", "LaProp"),
            *("SignLaProp", "OrthoLaProp", "LaPropOrtho", "AdamC", "UnscaledAdamW", "SUDSAdamW"),
            *("HyperBallAdamW", "SFAdamW", "MSAMLaProp"),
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
