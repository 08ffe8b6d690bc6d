"""Update rules, and all that is needed to write one.

A rule is a function `(update, step) -> update` over symbolic `Value`s. `optim.Optimizer` traces it
once, and runs it as a fused kernel on a GPU and as PyTorch calls elsewhere.

    def signum(update, step):
        return rules.sign(step.average("exp_avg", update, step.hyper("beta")))

    optimizer = optim.Optimizer(params, signum, lr=1e-4, beta=0.9)

The built-in rules read `betas`, `eps` and so on from the group, and follow torch's conventions. In
a group with `debiased=True` they store unbiased averages, and eps is a floor, as in `LaProp`.
"""

from flatout.optim.compiler.graph import (
    Value,
    clamp,
    exp,
    log,
    log1p,
    maximum,
    minimum,
    norm,
    rms,
    sign,
    signbit,
    sqrt,
    sum_of,
    tanh,
    where,
)
from flatout.optim.compiler.tracing import Rule, State, Step
from flatout.optim.rules.clipping import CLIPPINGS
from flatout.optim.rules.compose import branch, chain, identity, route, using
from flatout.optim.rules.descent import (
    averaged_descent,
    corrected_weight_decay,
    coupled_weight_decay,
    descend,
    hyperball,
    momentum_sam,
    schedule_free,
)
from flatout.optim.rules.geometry import graft, grafted_sign, orthogonal_to_param, suds
from flatout.optim.rules.moments import (
    adadelta,
    adagrad,
    adam,
    adamax,
    ademamix,
    adopt,
    laprop,
    lion,
    momentum,
    nadam,
    normalize_by_rms,
    radam,
    rmsprop,
    rprop,
    unscaled_adam,
)

__all__ = [
    "CLIPPINGS",
    "Rule",
    "State",
    "Step",
    "Value",
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "ademamix",
    "adopt",
    "averaged_descent",
    "branch",
    "chain",
    "clamp",
    "corrected_weight_decay",
    "coupled_weight_decay",
    "descend",
    "exp",
    "graft",
    "grafted_sign",
    "hyperball",
    "identity",
    "laprop",
    "lion",
    "log",
    "log1p",
    "maximum",
    "minimum",
    "momentum",
    "momentum_sam",
    "nadam",
    "norm",
    "normalize_by_rms",
    "orthogonal_to_param",
    "radam",
    "rms",
    "rmsprop",
    "route",
    "rprop",
    "schedule_free",
    "sign",
    "signbit",
    "sqrt",
    "suds",
    "sum_of",
    "tanh",
    "unscaled_adam",
    "using",
    "where",
]
