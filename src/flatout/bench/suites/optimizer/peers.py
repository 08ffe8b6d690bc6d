"""The optimizers of other libraries, and the bare copies that bound a step with host state."""

import importlib
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.bench.suites.optimizer.workloads import CHECKED_STEPS, Make, Scenario
from flatout.optim.executor.formats import CODE_BITS

# Not every library has torch's defaults.
_MOMENTS: dict[str, dict[str, Any]] = {
    **{name: {"betas": (0.9, 0.999), "eps": 1e-8} for name in ("Adam", "AdamW")},
    "Lion": {"betas": (0.9, 0.99)},
}


class Peer(NamedTuple):
    library: str  # As its module is called.
    make: Make
    weight_bytes: int  # What it keeps of each weight, corrections included.


def peers_for(scenario: Scenario, settings: dict[str, Any], device: torch.device) -> Iterator[Peer]:
    """Those that have the scenario's optimizer, with state of as many bits."""
    name, dtype, options = scenario.optimizer, scenario.dtype, scenario.options
    if name not in _MOMENTS or options.keys() - {"state_dtype", "param_ecc"}:
        return

    def peer(module: str, cls: str, correction_bytes: int = 0, **own: Any) -> Peer:
        make = partial(_make, module, cls, {**_MOMENTS[name], **settings, **own})
        return Peer(module.partition(".")[0], make, dtype.itemsize + correction_bytes)

    bits = CODE_BITS.get(options.get("state_dtype", dtype))
    if not options and dtype is not torch.float16:  # There its squares underflow.
        yield peer("optimi", name, 2 * (dtype is torch.bfloat16))  # Kahan's summation.
    if bits and name != "Lion":
        yield peer(
            "torchao.optim", f"{name}{bits}bit", bf16_stochastic_round=dtype is torch.bfloat16
        )
    if bits == 8:
        yield peer("bitsandbytes.optim", f"{name}8bit")
    if bits == 8 and device.type == "cuda":
        ecc = "param_ecc" in options
        yield peer("flashoptim", f"Flash{name}", ecc, master_weight_bits=24 if ecc else None)


def _make(module: str, cls: str, settings: dict[str, Any], params: list[Tensor]) -> Any:
    optimizer = getattr(importlib.import_module(module), cls)(params, **settings)
    return _KeepingGrads(optimizer, params) if module == "optimi" else optimizer


class _KeepingGrads:
    """optimi uses the gradients as scratch memory, and the next checked step is made from them."""

    def __init__(self, optimizer: Any, params: list[Tensor]) -> None:
        self._optimizer, self._params, self._steps = optimizer, params, 0

    def step(self) -> None:
        self._steps += 1
        if self._steps < CHECKED_STEPS:
            for param in self._params:
                param.grad = None if param.grad is None else param.grad.clone()
        self._optimizer.step()


class BareCopies:
    """Sends `size` bytes to the GPU and as many back, both at once, and steps nothing."""

    def __init__(self, size: int, params: list[Tensor]) -> None:
        device = params[0].device
        there, back = (torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2))
        self._pairs = [(there.to(device), there), (back, back.to(device))]
        self._streams = [torch.cuda.Stream(device) for _ in self._pairs]

    def step(self) -> None:
        own = torch.cuda.current_stream(self._streams[0].device)
        for stream, (target, source) in zip(self._streams, self._pairs, strict=True):
            stream.wait_stream(own)
            with torch.cuda.stream(stream):
                target.copy_(source, non_blocking=True)
        for stream in self._streams:
            own.wait_stream(stream)
