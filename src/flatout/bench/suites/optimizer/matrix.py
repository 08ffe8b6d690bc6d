"""Benchmark cases for the matrix optimizers, and for `orthogonalize` alone."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatout import optim
from flatout.bench.case import Candidate, Case, Work
from flatout.bench.suites.optimizer.workloads import (
    Make,
    Peers,
    Scenario,
    Shape,
    make_heavyball,
    make_inputs,
    updates,
    workload_shapes,
)
from flatout.compat import heavyball as compat
from flatout.optim.linalg.newton_schulz import COEFFICIENT_SETS
from flatout.runtime.backend import backend

_MUONS = ("Muon", "MuonAdamW", "MuonLaProp", "Scion")
_SOAPS = tuple(
    weight + name
    for weight in ("", "Heavy")
    for name in ("SOAP", "SOLP", "SOAPNAdam", "SOAPAdEMAMix", "KLSOAP", "KLShampoo")
)
_PSGDS = ("PSGDKron", "PSGDPRO", "QSGD", "LATHER", "PSGDLRA")
# HeavyBall has none of these.
_NEWER_MUONS = ("NorMuon", "Dion", "HyperBallMuon", "SOAPMuon")
_NEWER_SOAPS = ("HyperBallSOAP", "HyperBallKLSOAP")
OPTIMIZERS = (*_MUONS, *_SOAPS, *_PSGDS, *_NEWER_MUONS, *_NEWER_SOAPS)

_CHECKED_CALLS = 3
_GRADIENTS_PER_SHAPE = 8  # At least, so that no parameter meets one twice while it is checked.
_SETTINGS: dict[str, Any] = {"lr": 0.02, "weight_decay": 0.01}
# Newton-Schulz in bf16, as the peers run it, is good to 2% or so.
_BF16_ITERATION = 5e-2
# Adam's first steps are the signs of a rotated gradient, and rounding an eigenvector flips some.
_SIGNS_IN_AN_EIGENBASIS = 0.15
# HeavyBall's probes are not the reference's, and they all but decide LATHER's first bases.
_OTHER_PROBES = dict.fromkeys(_PSGDS, 0.5) | {"LATHER": 0.95}
_STEPS = [COEFFICIENT_SETS["jordan"][0]] * 5


def survey(peers: Peers, device: torch.device, small: bool) -> Iterator[Case]:
    """Muon, SOAP and PSGDKron on square matrices and on GPT-2's, and their first building block."""
    for name, workload in itertools.product(
        ("Muon", "SOAP", "PSGDKron"), ("square", "gpt2-matrices")
    ):
        if name == "Muon" or {"flatout", "heavyball"} & set(peers.libraries):
            title, shapes = f"{name.lower()}/{workload} fp32", workload_shapes(workload, small)
            yield matrix_case(title, Scenario(name, shapes, torch.float32), peers, None, device)
    if "flatout" in peers.libraries:
        for shape in (
            [(2, 32, 128)] if small else [(32, 2048, 2048), (12, 768, 3072), (64, 512, 2048)]
        ):
            yield orthogonalize_case(shape, device)


def matrix_case(
    title: str,
    problem: Scenario,
    peers: Peers,
    update_precond: bool | None,
    device: torch.device,
) -> Case:
    """Steps of one optimizer. `update_precond` makes every step refresh, or none."""
    name, shapes, dtype = problem.optimizer, problem.shapes, problem.dtype
    if name in (*_NEWER_MUONS, *_NEWER_SOAPS):
        return _case_without_peers(title, problem, peers, update_precond, device)
    settings = _SETTINGS | _schedule(name, update_precond)
    # A call covers one whole cycle of SOAP's default schedule.
    steps = 2 if name in _SOAPS and update_precond is None else 1
    preset = partial(getattr(compat, name), **settings, consume_grad=False)
    # SOAP's refresh is shifted by machine epsilon, so in float64 it would take another path.
    if name in _SOAPS:
        exact_preset = partial(_trajectory, preset, steps, torch.float32)
    else:
        exact = {"storage_dtype": "float64"} | ({"q_dtype": "float64"} if name in _PSGDS else {})
        exact_preset = partial(_trajectory, partial(preset, **exact), steps, torch.float64)
    like_torch = name == "Muon" and all(len(shape) == 2 for shape in shapes)
    ours = partial(optim.Muon, **settings) if like_torch else preset
    has_eigenbasis = name == "LATHER" or name in _SOAPS
    tolerance = _SIGNS_IN_AN_EIGENBASIS if has_eigenbasis else 1e-3 if name in _PSGDS else 1e-2
    if dtype != torch.float32:
        tolerance = max(tolerance, _BF16_ITERATION)

    def candidate(make: Make, **traits: Any) -> Candidate:
        return Candidate(partial(_stepper, make, steps), setup=True, capturable=False, **traits)

    candidates = {}
    if "flatout" in peers.libraries:
        candidates["flatout"] = candidate(ours, ours=True)
    if "torch" in peers.libraries and like_torch:
        candidates["torch"] = candidate(
            partial(torch.optim.Muon, **settings), tolerance=_BF16_ITERATION
        )
    if "heavyball" in peers.libraries:
        make = partial(make_heavyball, name, settings | {"consume_grad": False}, peers.compile_step)
        candidates["heavyball" if peers.compile_step else "heavyball eager"] = candidate(
            make,
            requires="heavyball",
            reference=exact_preset if like_torch else None,
            tolerance=_OTHER_PROBES.get(name, max(tolerance, _BF16_ITERATION)),
        )
    if not candidates:
        raise ValueError(
            f"library is {list(peers.libraries)}; none of them has {name} for {shapes}"
        )
    return Case(
        name=title,
        inputs=partial(_inputs, shapes, dtype, device),
        candidates=candidates,
        reference=partial(_trajectory, ours, steps, torch.float64) if like_torch else exact_preset,
        tolerance=tolerance,
        flops=sum(map(_iteration_flops, shapes)) if like_torch else None,
        stateful=True,
        checked_calls=_CHECKED_CALLS,
        observe=updates,
        parameters={"steps a call": steps},
        per=("parameter", sum(map(math.prod, shapes))),
    )


def _case_without_peers(
    title: str,
    problem: Scenario,
    peers: Peers,
    update_precond: bool | None,
    device: torch.device,
) -> Case:
    name, shapes, dtype = problem.optimizer, problem.shapes, problem.dtype
    if "flatout" not in peers.libraries:
        raise ValueError(f"library is {list(peers.libraries)}; none of them has {name}")
    has_eigenbasis = "SOAP" in name
    settings = _SETTINGS | ({"matrix_view": "flatten"} if name in _NEWER_MUONS else {})
    steps = 1
    if has_eigenbasis:  # On SOAP's schedule, so that a call covers a whole cycle.
        settings |= _schedule(name, update_precond) or {"precondition_frequency": 2}
        steps = 2 if update_precond is None else 1
    make = partial(getattr(optim, name), **settings)
    tolerance = 1e-2 if dtype == torch.float32 else _BF16_ITERATION
    stepper = Candidate(partial(_stepper, make, steps), setup=True, capturable=False, ours=True)
    return Case(
        name=title,
        inputs=partial(_inputs, shapes, dtype, device),
        candidates={"flatout": stepper},
        reference=partial(
            _trajectory, make, steps, torch.float32 if has_eigenbasis else torch.float64
        ),
        tolerance=_SIGNS_IN_AN_EIGENBASIS if has_eigenbasis else tolerance,
        stateful=True,
        checked_calls=_CHECKED_CALLS,
        observe=updates,
        parameters={"steps a call": steps},
        per=("parameter", sum(map(math.prod, shapes))),
    )


def _schedule(name: str, update_precond: bool | None) -> dict[str, Any]:
    if name in _PSGDS:
        return {"preconditioner_update_probability": float(update_precond is not False)}
    if name in _MUONS or update_precond is None:
        return {}
    return {"precondition_frequency": 1 if update_precond else 10**9}


def _inputs(
    shapes: list[Shape], dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """Parameters and their gradients, followed by spare gradients for shapes that are rare."""
    missing = collections.Counter(dict.fromkeys(shapes, _GRADIENTS_PER_SHAPE))
    spares = list((missing - collections.Counter(shapes)).elements())
    params, grads = make_inputs([*shapes, *spares], dtype, device)
    return params[: len(shapes)], grads


def _stepper(make: Make, steps: int, params: list[Tensor], grads: list[Tensor]) -> Work:
    """Parameters of one shape pass their gradients round.

    A gradient that never changed would be diagonal in SOAP's bases, which would then have nothing
    to follow. The first is diagonal as a matrix: the eigenvectors of any other are partly
    arbitrary unless it is square, and no two solvers' trajectories could be compared.
    """
    params = [param.requires_grad_() for param in params]
    optimizer = make(params)
    sources = []
    for index, param in enumerate(params):
        alike = [grad for grad in (*grads[index:], *grads[:index]) if grad.shape == param.shape]
        sources.append(itertools.chain(map(_diagonal_part, alike[:1]), itertools.cycle(alike)))

    def call() -> list[Tensor]:
        for _ in range(steps):
            for param, source in zip(params, sources, strict=True):
                param.grad = next(source)
            optimizer.step()
        return params

    return call


def _diagonal_part(grad: Tensor) -> Tensor:
    """The diagonal of `grad`, scaled to its norm."""
    matrix = grad.view(len(grad), -1)
    return (matrix.triu().tril() * math.sqrt(max(matrix.shape))).view(grad.shape)


def _trajectory(
    make: Make, steps: int, dtype: torch.dtype, params: list[Tensor], grads: list[Tensor]
) -> list[Tensor]:
    with backend("reference"):
        call = _stepper(
            make, steps, [x.to(dtype, copy=True) for x in params], [x.to(dtype) for x in grads]
        )
        return [call() for _ in range(_CHECKED_CALLS)][-1]


def _iteration_flops(shape: Sequence[int]) -> int:
    """Five steps with symmetric products, in whichever of the two forms takes fewer."""
    short, long = sorted(shape[-2:])
    each = short**2 * min(15 * long + 5 * short, 6 * long + 14 * short)
    return math.prod(shape[:-2]) * each


def orthogonalize_case(shape: Shape, device: torch.device) -> Case:
    return Case(
        name=f"orthogonalize/{'x'.join(map(str, shape))} bf16",
        inputs=lambda: (torch.randn(shape, dtype=torch.bfloat16, device=device),),
        candidates={
            "flatout": Candidate(optim.orthogonalize, ours=True, tolerance=1e-2),
            "torch batched": _batched_iteration,
            "gram-newton-schulz": Candidate(
                _gram_newton_schulz, setup=True, requires="gram_newton_schulz", capturable=False
            ),
        },
        reference=_batched_iteration,
        tolerance=_BF16_ITERATION,
        flops=_iteration_flops(shape),
    )


def _batched_iteration(x: Tensor) -> Tensor:
    """The plain iteration on wide matrices, as full cuBLAS products."""
    x = x / torch.linalg.matrix_norm(x, keepdim=True)
    for a, b, c in _STEPS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _gram_newton_schulz(x: Tensor) -> Work:
    from gram_newton_schulz import GramNewtonSchulz  # type: ignore[import-not-found]

    iteration = GramNewtonSchulz(
        ns_coefficients=[list(step) for step in _STEPS],
        gram_newton_schulz_reset_iterations=[2],
        ns_use_kernels=x.is_cuda,
    )
    return partial(iteration, x)
