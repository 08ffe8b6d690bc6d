"""One benchmark case for an elementwise optimizer: its contenders, and how they are checked."""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout import optim
from flatout.bench.case import Candidate, Case, Work
from flatout.bench.suites.optimizer.peers import BareCopies, peers_for
from flatout.bench.suites.optimizer.workloads import (
    CHECKED_STEPS,
    Make,
    Peers,
    Scenario,
    make_heavyball,
    make_inputs,
    updates,
)
from flatout.compat import heavyball as compat
from flatout.optim.executor.formats import CODE_BITS, ECC_FORMATS, SCALE_SPAN
from flatout.runtime.backend import backend
from flatout.runtime.private import foreach_abs_, foreach_mul_, set_grad

# How many tensors of the parameter's size each optimizer keeps.
STATE_COUNTS = {
    "Adafactor": 0,
    **dict.fromkeys(("SGD", "RMSprop", "Adagrad", "ASGD", "Lion", "HyperBallAdamW"), 1),
    **dict.fromkeys(("Adam", "AdamW", "NAdam", "RAdam", "ADOPT", "AdamC", "SFAdamW"), 2),
    **dict.fromkeys(("LaProp", "SignLaProp", "OrthoLaProp", "LaPropOrtho", "UnscaledAdamW"), 2),
    **dict.fromkeys(("Adadelta", "Adamax", "Rprop"), 2),
    **dict.fromkeys(("AdEMAMix", "SUDSAdamW", "MSAMLaProp"), 3),
}


class Reads(NamedTuple):
    """How many tensors of the parameter's size a step must read. Each is written at most once."""

    grads: int
    weights: int
    states: int


# A norm must be known before the elements that it scales, so these rules come back for them. The
# second count is for 16-bit state, which has lost the exact average: that is worked out again.
READS_IN_PASSES = {
    "Adafactor": (Reads(3, 2, 0), Reads(3, 2, 0)),
    "HyperBallAdamW": (Reads(2, 2, 2), Reads(2, 2, 2)),
    "LaPropOrtho": (Reads(1, 2, 3), Reads(2, 2, 4)),
    "MSAMLaProp": (Reads(1, 1, 4), Reads(2, 1, 5)),
    "OrthoLaProp": (Reads(2, 2, 2), Reads(2, 2, 2)),
    "SignLaProp": (Reads(1, 1, 3), Reads(2, 1, 4)),
    "SUDSAdamW": (Reads(3, 1, 7), Reads(3, 1, 7)),
}
_FUSED_IN_TORCH = ("SGD", "Adam", "AdamW")
# Large beside the parameters, so that an update stands clear of their rounding in 16 bits.
_COMMON = {"lr": 0.02, "weight_decay": 0.01}
# For the same end, HyperBall needs another rate as its own is relative to the parameters, ADOPT
# as its clipped steps nearly cancel, and Adadelta as its first steps are of the size of √eps.
_OWN_SETTINGS: dict[str, dict[str, Any]] = {
    "SGD": {"momentum": 0.9},
    "HyperBallAdamW": {"lr": 0.5},
    "ADOPT": {"lr": 0.1},
    "Adadelta": {"lr": 10.0},
    # Its rate is relative too, and its default floor differs between a dtype and the oracle's.
    "Adafactor": {"lr": 0.5, "eps": (1e-7, 1e-3)},
}


def step_case(name: str, scenario: Scenario, peers: Peers, device: torch.device) -> Case:
    count = sum(map(math.prod, scenario.shapes))
    candidates = dict(_candidates(scenario, peers, device))
    if not candidates:
        raise ValueError(
            f"library is {list(peers.libraries)}; none of them has {scenario.optimizer}"
        )
    return Case(
        name=name,
        inputs=partial(make_inputs, scenario.shapes, scenario.dtype, device),
        candidates=candidates,
        reference=partial(_trajectory, partial(_oracle, scenario)),
        tolerance=_tolerance(scenario),
        # With host state the link is the limit, and the bare copies measure it.
        bytes=None if _is_offloaded(scenario) else round(count * _bytes_per_parameter(scenario)),
        stateful=True,
        checked_calls=CHECKED_STEPS,
        observe=updates,
        per=("parameter", count),
    )


def has_contenders(scenario: Scenario, peers: Peers, device: torch.device) -> bool:
    return any(_candidates(scenario, peers, device))


def _candidates(
    scenario: Scenario, peers: Peers, device: torch.device
) -> Iterator[tuple[str, Candidate]]:
    def candidate(make: Make, **traits: Any) -> Candidate:
        return Candidate(partial(_stepper, make, scenario.fresh_grads), setup=True, **traits)

    name = scenario.optimizer
    count = sum(map(math.prod, scenario.shapes))
    if "flatout" in peers.libraries:
        make = partial(getattr(optim, name), **_settings(scenario), **scenario.options)
        yield "flatout", candidate(make, ours=True)
    if _is_offloaded(scenario):
        if "flatout" in peers.libraries:
            copies = partial(BareCopies, round(count * _state_size(scenario) * STATE_COUNTS[name]))
            yield "copies alone", candidate(copies, reference=lambda params, _: params)
        return
    if "torch" in peers.libraries and hasattr(torch.optim, name):
        reads = _reads(scenario)
        traits: dict[str, Any] = {
            "reference": partial(_trajectory, partial(_torch, scenario)),
            "bytes": count * scenario.dtype.itemsize * (sum(reads) + 1 + STATE_COUNTS[name]),
        }
        if (
            scenario.dtype is torch.float16
        ):  # Its moments are fp16 too, and small squares underflow.
            traits["tolerance"] = 0.5
        can_fuse = name in _FUSED_IN_TORCH
        if can_fuse and peers.fused is not False:
            extra: dict[str, Any] = {"fused": True}
            if name != "SGD" and device.type == "cuda":
                extra["capturable"] = True
            yield (
                "torch fused",
                candidate(partial(_torch, scenario, **extra), **traits),
            )
        # torch's default step does its arithmetic in fp16, where eps is zero, and so makes NaNs.
        only_fused = scenario.dtype is torch.float16 if peers.fused is None else peers.fused
        if not (can_fuse and only_fused):
            yield "torch", candidate(partial(_torch, scenario), capturable=False, **traits)
        if name == "Adafactor":  # Alone among torch's, it goes tensor by tensor unless asked.
            make = partial(_torch, scenario, foreach=True)
            yield "torch foreach", candidate(make, capturable=False, **traits)
    for library, make_peer, weight_size in peers_for(scenario, _settings(scenario), device):
        if library in peers.libraries:
            size = round(count * _bytes_per_parameter(scenario, weight_size))
            yield library, candidate(make_peer, requires=library, bytes=size, capturable=False)
    if "heavyball" in peers.libraries and name in compat.__all__ and not scenario.options:
        settings = {**_COMMON, "lr": _settings(scenario)["lr"], "consume_grad": False}
        if name == "NAdam":  # Its coupled decay has the wrong sign.
            settings["decoupled_weight_decay"] = True
        mirror = partial(getattr(compat, name), **settings)
        if name == "ADOPT":  # It has no clip, so only it can be its own reference.
            wide = settings | {"storage_dtype": "float64"}
            mirror = partial(make_heavyball, name, wide, peers.compile_step)
        yield (
            "heavyball" if peers.compile_step else "heavyball eager",
            candidate(
                partial(make_heavyball, name, settings, peers.compile_step),
                requires="heavyball",
                reference=partial(_trajectory, mirror),
                capturable=False,
            ),
        )


def _settings(scenario: Scenario) -> dict[str, Any]:
    # torch's Rprop has no decay.
    common = {"lr": _COMMON["lr"]} if scenario.optimizer == "Rprop" else _COMMON
    return common | _OWN_SETTINGS.get(scenario.optimizer, {}) | {**scenario.settings}


class _Clipped:
    def __init__(self, optimizer: Any, params: list[Tensor], limit: float, *, keep: bool) -> None:
        self._optimizer, self._params, self._limit, self._keep = optimizer, params, limit, keep

    def step(self) -> None:
        if self._keep:  # torch clips in place, where Flatout leaves the gradients as they were.
            for param in self._params:
                param.grad = None if param.grad is None else param.grad.clone()
        torch.nn.utils.clip_grad_norm_(self._params, self._limit)
        self._optimizer.step()


def _torch(
    scenario: Scenario, params: list[Tensor], *, keep_grads: bool = False, **extra: Any
) -> Any:
    optimizer = getattr(torch.optim, scenario.optimizer)(params, **_settings(scenario), **extra)
    limit = scenario.options.get("max_grad_norm")
    return optimizer if limit is None else _Clipped(optimizer, params, limit, keep=keep_grads)


def _oracle(scenario: Scenario, params: list[Tensor]) -> Any:
    """torch's own optimizer where it has one, and otherwise the PyTorch path, both in float64."""
    if hasattr(torch.optim, scenario.optimizer):
        return _torch(scenario, params, keep_grads=True, foreach=False)
    return getattr(optim, scenario.optimizer)(params, **_settings(scenario))


def _stepper(make: Make, fresh_grads: bool, params: list[Tensor], grads: list[Tensor]) -> Work:
    params = [param.requires_grad_() for param in params]
    sets = [grads, *([grad.clone() for grad in grads] for _ in range(2 * fresh_grads))]
    optimizer = make(params)
    calls = itertools.count()

    def step() -> list[Tensor]:
        call = next(calls)
        if 0 < call < CHECKED_STEPS:  # A constant gradient would hide mistakes in the averages.
            for each in sets:
                foreach_abs_(each)
                foreach_mul_(each, -0.5 if call == 1 else 4.0)
        if fresh_grads or call < CHECKED_STEPS:
            # This is timed with the step, for every library alike, so it is done as one loop in C.
            deque(map(set_grad, params, sets[call % len(sets)]), maxlen=0)
        optimizer.step()
        return params

    return step


def _trajectory(make: Make, params: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    with backend("reference"):
        step = _stepper(make, False, [x.clone() for x in params], [x.clone() for x in grads])
        return [step() for _ in range(CHECKED_STEPS)][-1]


def _tolerance(scenario: Scenario) -> float:
    if bits := CODE_BITS.get(scenario.options.get("state_dtype", scenario.dtype)):
        return {8: 6e-2, 4: 0.3}[bits]
    return 1e-4 if scenario.dtype is torch.float32 and not scenario.options.get("ecc") else 3e-2


def _is_offloaded(scenario: Scenario) -> bool:
    return bool(scenario.options.get("offload_state"))


def _reads(scenario: Scenario) -> Reads:
    if scenario.optimizer in READS_IN_PASSES:
        return READS_IN_PASSES[scenario.optimizer][_state_size(scenario) < 4]
    return Reads(1, 1, STATE_COUNTS[scenario.optimizer])


def _ecc_size(name: str) -> int:
    return sum(dtype.itemsize for dtype in ECC_FORMATS[name])


def _state_size(scenario: Scenario) -> float:
    if "ecc" in scenario.options:
        return _ecc_size(scenario.options["ecc"])
    if bits := CODE_BITS.get(scenario.options.get("state_dtype", scenario.dtype)):
        return bits / 8 + torch.bfloat16.itemsize / SCALE_SPAN
    return 4 if scenario.dtype is torch.float16 else scenario.dtype.itemsize


def _bytes_per_parameter(scenario: Scenario, weight_size: int | None = None) -> float:
    """What must be read, and the parameter and its state written once."""
    options, size, reads = scenario.options, scenario.dtype.itemsize, _reads(scenario)
    if weight_size is None:
        weight_size = _ecc_size(options["param_ecc"]) if "param_ecc" in options else size
    return (
        size * (reads.grads + ("max_grad_norm" in options))
        + weight_size * (reads.weights + 1)
        + _state_size(scenario) * (reads.states + STATE_COUNTS[scenario.optimizer])
    )
