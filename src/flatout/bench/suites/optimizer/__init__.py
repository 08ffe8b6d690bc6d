"""Optimizer steps, against torch's and those of other libraries."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from flatout.bench.case import Case
from flatout.bench.suites.optimizer import matrix
from flatout.bench.suites.optimizer.elementwise import STATE_COUNTS, has_contenders, step_case
from flatout.bench.suites.optimizer.workloads import (
    LIBRARIES,
    Peers,
    Scenario,
    parse_shape,
    workload_shapes,
)
from flatout.optim.executor.formats import INT4
from flatout.runtime.checks import check_choice

Names = list[str] | None

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_DTYPE_LABELS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_STORAGE: dict[str, tuple[torch.dtype, dict[str, Any]]] = {
    "bf16+8 weights, 8-bit": (torch.bfloat16, {"param_ecc": "bf16+8", "state_dtype": torch.int8}),
    "fp32 weights, 8-bit": (torch.float32, {"state_dtype": torch.int8}),
    "bf16 weights, 8-bit": (torch.bfloat16, {"state_dtype": torch.int8}),
    "bf16 weights, 4-bit": (torch.bfloat16, {"state_dtype": INT4}),
    **{
        f"{high}+{low} throughout": (
            _DTYPES[high],
            {"param_ecc": f"{high}+{low}", "ecc": f"{high}+{low}"},
        )
        for high in ("bf16", "fp16")
        for low in (8, 16)
    },
}


def headline(device: torch.device, *, small: bool, quick: bool) -> Iterator[Case]:
    peers = Peers(("flatout", "torch"), fused=True)
    rows = [("square", "fp32"), ("square", "bf16"), ("lora", "fp32")]
    for workload, dtype in rows[2:] if quick else rows:
        scenario = Scenario("AdamW", workload_shapes(workload, small), _DTYPES[dtype])
        yield step_case(f"adamw/{workload} {dtype}", scenario, peers, device)


def cases(
    device: torch.device,
    *,
    small: bool,
    quick: bool,
    optimizer: Names = None,
    library: Names = None,
    dtype: Names = None,
    shape: Names = None,
    workload: Names = None,
    compile_step: bool = False,
    fused: bool | None = None,
    update_precond: bool | None = None,
) -> Iterator[Case]:
    for name in library or ():
        check_choice("library", name, LIBRARIES)
    labels = [_DTYPE_LABELS.get(name, name) for name in dtype or ["fp32"]]
    for given, label in zip(dtype or (), labels, strict=False):
        if label not in _DTYPES:
            check_choice("dtype", given, _DTYPE_LABELS)
    peers = Peers(library or LIBRARIES, fused, compile_step)

    if not (optimizer or dtype or shape or workload):
        if quick:
            yield from headline(device, small=small, quick=True)
        else:
            yield from _survey(peers, device, small)
            yield from matrix.survey(peers, device, small)
        return

    sets = {
        name: workload_shapes(name, small) for name in workload or ([] if shape else ["square"])
    }
    if shape:
        sets[" ".join(shape) if len(shape) <= 3 else f"{len(shape)} tensors"] = [
            parse_shape(text) for text in shape
        ]
    for name in dict.fromkeys(optimizer or ["AdamW"]):
        check_choice("optimizer", name, (*STATE_COUNTS, *matrix.OPTIMIZERS))
        for title, shapes in sets.items():
            for label in dict.fromkeys(labels):
                heading = f"{name.lower()}/{title} {label}"
                scenario = Scenario(name, shapes, _DTYPES[label])
                if name in STATE_COUNTS:
                    yield step_case(heading, scenario, peers, device)
                else:
                    yield matrix.matrix_case(heading, scenario, peers, update_precond, device)


def _survey(peers: Peers, device: torch.device, small: bool) -> Iterator[Case]:
    """Every rule and storage format, and AdamW in the settings where the host or a norm counts."""

    def adamw(workload: str, dtype: str = "fp32") -> Scenario:
        return Scenario("AdamW", workload_shapes(workload, small), _DTYPES[dtype])

    large = [(workload, dtype) for workload in ("square", "gpt2") for dtype in ("fp32", "bf16")]
    scenarios = {f"adamw/{workload} {dtype}": adamw(workload, dtype) for workload, dtype in large}
    scenarios |= {
        "adamw/lora fp32": adamw("lora"),
        "adamw/lora fp32, fresh gradients": replace(adamw("lora"), fresh_grads=True),
        "adamw/gpt2 fp32, max_grad_norm": replace(adamw("gpt2"), options={"max_grad_norm": 1.0}),
    }
    for title, (dtype, options) in _STORAGE.items():
        for workload in ("square", "gpt2"):
            scenario = replace(adamw(workload), dtype=dtype, options=options)
            scenarios[f"adamw storage/{workload}, {title}"] = scenario
    for workload in ("square", "gpt2", "lora") if device.type == "cuda" else ():
        scenario = replace(adamw(workload), options={"offload_state": True})
        scenarios[f"adamw host state/{workload} fp32"] = scenario
    for name in sorted(STATE_COUNTS.keys() - {"AdamW"}):
        for workload, label in large[:1] if small else large:
            scenario = replace(adamw(workload, label), optimizer=name)
            scenarios[f"optimizer rules/{name} {workload} {label}"] = scenario

    for title, scenario in scenarios.items():
        if has_contenders(scenario, peers, device):
            yield step_case(title, scenario, peers, device)
