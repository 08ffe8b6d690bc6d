"""Training steps of tensor-train tables, beside plain PyTorch, the dense table and FBTT."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flatout.bench.case import Candidate, Case
from flatout.bench.suites.embedding import candidates
from flatout.bench.suites.embedding.click_tables import ClickTables
from flatout.bench.suites.embedding.workload import Inputs, Workload

_SMALL = Workload(bags=32, p_shapes=(20, 22, 25), ranks=(8, 8))
_LARGEST_DENSE_BYTES = 4 << 30


def headline(device: torch.device, *, small: bool, quick: bool) -> Iterator[Case]:
    yield step_case(_SMALL if small else Workload(), device, compiled=not (small or quick))


def cases(
    device: torch.device, *, small: bool, quick: bool, run_baseline: bool = True, **changes: Any
) -> Iterator[Case]:
    """The standard cases; or, if any field of `Workload` is given, that one workload."""
    changes = {name: tuple(v) if isinstance(v, list) else v for name, v in changes.items()}
    reshaped = changes.keys() & {"p_shapes", "q_shapes", "ranks"}
    base = _SMALL if small else Workload()
    if reshaped:
        base = Workload(bags=base.bags)
    case = functools.partial(step_case, device=device, dense=run_baseline)
    compiled = not (small or quick)
    yield case(replace(base, **changes), compiled=compiled)
    if changes or quick:
        return
    large = replace(base, bags=base.bags * (4 if small else 32))
    yield case(large, compiled=compiled)
    for workload in (base, large):
        yield case(replace(workload, alpha=1.2), compiled=compiled)
        yield case(replace(workload, distribution="equal"), compiled=compiled)
        yield case(replace(workload, optimizer="adagrad"), compiled=compiled)
    yield case(replace(base, tables=4 if small else 26), compiled=compiled)
    shrunk: Any = (
        {"rows": (90_000, 300, 7), "width": 16, "pool": 512, "warming": 4} if small else {}
    )
    for samples in (32, 128) if small else (2048, 65_536):
        for optimizer, exponent in (("adagrad", 1.05), ("sgd", 1.05), ("adagrad", 0)):
            yield ClickTables(samples, optimizer, exponent, **shrunk).case(device, run_baseline)


def step_case(
    workload: Workload, device: torch.device, *, compiled: bool, dense: bool = True
) -> Case:
    def bound(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return lambda *inputs: function(workload, Inputs(*inputs), **options)

    # torch's Adagrad counts its steps on the host, so a graph would not replay them.
    graphs = workload.optimizer == "sgd"
    output_only = bound(candidates.reference, with_cores=False)
    contenders = {
        "flatout": Candidate(
            bound(candidates.flatout), setup=True, ours=True, capturable=graphs or workload.fused
        ),
        f"gather+bmm{' compiled' * compiled}": Candidate(
            bound(candidates.gather_and_bmm, compiled=compiled),
            setup=True,
            capturable=graphs,
            tolerance=1e-3,  # A hot row's gradient is a single float32 sum of every look-up.
        ),
    }
    if workload.tables > 1:
        contenders["loop over tables"] = Candidate(
            bound(candidates.table_loop), setup=True, capturable=graphs or workload.fused
        )
    if dense and 4 * workload.tables * workload.rows * workload.width <= _LARGEST_DENSE_BYTES:
        contenders["uncompressed"] = Candidate(
            bound(candidates.uncompressed),
            setup=True,
            reference=output_only,
            bytes=workload.uncompressed_bytes,
            flops=0,  # It multiplies no matrices.
            capturable=False,
        )
    if device.type == "cuda" and workload.fused and not workload.weighted:
        contenders["FBTT"] = Candidate(
            bound(candidates.fbtt),
            setup=True,
            requires="tt_embeddings_ops",
            reference=output_only,
            capturable=False,
        )
    return Case(
        name=f"tt-embedding/{_label(workload)}",
        inputs=lambda: tuple(workload.inputs(device)),
        candidates=contenders,
        reference=bound(candidates.reference, with_cores=True),
        tolerance=1e-5,
        bytes=workload.bytes,
        flops=workload.flops,
        stateful=True,
        observe=_output_and_updates,
        parameters={"bags": workload.bags, "workload": _label(replace(workload, bags=1))},
        per=("look-up", workload.lookups),
    )


def _output_and_updates(result: candidates.Result, inputs: Sequence[Any]) -> list[Tensor]:
    output, cores = result
    updates = (torch.cat(list(new)) - old for new, old in zip(cores, inputs[0], strict=False))
    return [output, *updates]


def _label(workload: Workload) -> str:
    rows = f"{workload.rows / 1e6:g}M" if workload.rows >= 1e6 else str(workload.rows)
    zipf = workload.alpha > 1 and workload.distribution != "equal"
    words = {
        f"{workload.tables} tables": workload.tables > 1,
        f"{rows}×{workload.width} {workload.bags} bags": True,
        f"zipf {workload.alpha:g}": zipf,
        "unshuffled": zipf and workload.distribution == "unshuffled",
        "equal ids": workload.distribution == "equal",
        f"reuse {workload.reuse:g}": workload.reuse > 0,
        "weighted": workload.weighted,
        "adagrad": workload.optimizer == "adagrad",
        "unfused": not workload.fused,
    }
    return " ".join(word for word, applies in words.items() if applies)
