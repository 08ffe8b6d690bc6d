"""Benchmarks from a script or a notebook, run in the caller's process."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from flatout.bench.case import Candidate, Case
from flatout.bench.machine import Monitor, resolve_device
from flatout.bench.report import terminal
from flatout.bench.results import Results
from flatout.bench.runner.checking import make_inputs, tensors_in
from flatout.bench.runner.measuring import Runner
from flatout.bench.runner.sources import checked_cases
from flatout.bench.runner.trial import Sampling
from flatout.runtime.checks import check_integer
from flatout.runtime.progress import progress


def compare(
    candidates: Mapping[str, Candidate | Callable[..., Any]],
    inputs: Sequence[Any] | torch.Tensor | Callable[..., Any],
    *,
    reference: Callable[..., Any],
    name: str = "compare",
    sweep: Mapping[str, Iterable[Any]] | None = None,
    bytes: int | Callable[..., int] | None = None,
    flops: int | Callable[..., int] | None = None,
    tolerance: float | None = None,
    seconds: float = 1.0,
    seed: int = 0,
    show: bool = True,
) -> Results:
    """Check functions against a reference, time them side by side, and print the table.

    They run in this process, on copies of the inputs. It is short for `run` on a `Case` for each
    point of the sweep.

    Args:
        candidates: Functions of the inputs, by name. The first is compared with the others.
        inputs: The arguments, or a function that makes them. Their device is the one timed.
        reference: Computes the right answer, from the inputs with floats widened to float64.
        name: What to call the case.
        sweep: Values for named parameters. Every combination is a case, and is passed by keyword
            to `inputs`, and to `bytes` and `flops` if they are functions.
        bytes: The fewest bytes that a call must move, for the share of the memory ceiling.
        flops: The operations that a call must do, for the share of the matmul ceiling.
        tolerance: The largest relative error allowed. By default it follows the dtypes: see `Case`.
        seconds: When to stop sampling a case whose intervals are not yet tight.
        seed: Seeds torch while `inputs` is called.
        show: Whether to print the table.

    Returns:
        The raw samples. A wrong candidate raises nothing: look at `Results.ok`.
    """
    axes = {parameter: list(values) for parameter, values in (sweep or {}).items()}
    if axes and not callable(inputs):
        raise TypeError("inputs is not a function; with a sweep it must take the parameters")
    if not all(axes.values()):
        raise ValueError(f"sweep is {axes}; every parameter needs at least one value")

    cases = []
    for values in itertools.product(*axes.values()):
        point = dict(zip(axes, values, strict=True))
        label = " ".join(f"{parameter}={value}" for parameter, value in point.items())
        cases.append(
            Case(
                name=f"{name}/{label}" if label else name,
                inputs=functools.partial(_at, inputs, point),
                candidates=candidates,
                reference=reference,
                tolerance=tolerance,
                bytes=_at(bytes, point),
                flops=_at(flops, point),
                parameters=point,
            )
        )
    devices = [
        tensor.device for tensor in tensors_in(make_inputs(cases[0], seed, resolve_device(None)))
    ]
    device = next((device for device in devices if device.type != "cpu"), "cpu")
    return run(cases, device=device, seconds=seconds, seed=seed, show=show)


def run(
    cases: Iterable[Case],
    *,
    device: str | torch.device | None = None,
    seconds: float = 1.0,
    seed: int = 0,
    show: bool = True,
) -> Results:
    """Check and time cases in this process, and print a table for each.

    A candidate that raises fails alone. One that crashes or hangs takes this process with it;
    `flatout bench FILE` survives that.

    Args:
        cases: At least one, each with its own name.
        device: Where their inputs live: by default the GPU, if there is one.
        seconds: When to stop sampling a case whose intervals are not yet tight.
        seed: Seeds torch while inputs are made. The global generators are left as they were.
        show: Whether to print the tables.

    Returns:
        The raw samples. A wrong candidate raises nothing: look at `Results.ok`.
    """
    check_integer("seed", seed, at_least=0, at_most=2**62)
    cases = checked_cases(cases)
    target = resolve_device(device)
    runner = Runner(target, seed, Sampling(seconds), Monitor.of(target))
    with torch.cuda.device(target) if target.type == "cuda" else contextlib.nullcontext():
        results = runner.blank_results("script")
        with progress("Measuring", len(cases), show=show) as advance:
            for case in cases:
                results.cases.append(runner.measure(case, {}))
                advance(1)
    results.complete = True
    if show:
        terminal.print_results(results)
    return results


def _at(value: Any, point: Mapping[str, Any]) -> Any:
    return value(**point) if callable(value) else value
