"""What the elementwise and the matrix cases share: who is timed, on what, and what is compared."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from flatout.runtime.checks import check_choice

Shape = tuple[int, ...]
Make = Callable[[list[Tensor]], Any]

LIBRARIES = ("flatout", "torch", "heavyball", "optimi", "torchao", "bitsandbytes", "flashoptim")
CHECKED_STEPS = 3
WORKLOADS = ("square", "gpt2", "gpt2-matrices", "lora")


def workload_shapes(name: str, small: bool) -> list[Shape]:
    """A workload's shapes. `small` keeps their kinds, at a size for a CPU."""
    check_choice("workload", name, WORKLOADS)
    if name == "square":
        return [(128, 128)] * 4 if small else [(2048, 2048)] * 32
    if name == "lora":
        return [(4, 256), (256, 4)] * 16 if small else [(16, 4096), (4096, 16)] * 256
    width, layers, words, positions = (32, 2, 503, 64) if small else (768, 12, 50257, 1024)
    matrices = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    if name == "gpt2-matrices":
        return [*matrices] * layers
    norm: list[Shape] = [(width,), (width,)]
    linears = [[matrix, matrix[1:]] for matrix in matrices]
    block = [*norm, *linears[0], *linears[1], *norm, *linears[2], *linears[3]]
    return [(words, width), (positions, width), *block * layers, *norm]


def parse_shape(text: str) -> Shape:
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*)*", text):
        raise ValueError(
            f"shape is {text!r}; it must be positive sizes joined by x, as in 768x3072"
        )
    return tuple(map(int, text.split("x")))


def make_inputs(
    shapes: list[Shape], dtype: torch.dtype, device: torch.device
) -> tuple[list[Tensor], list[Tensor]]:
    """Parameters, at the scale of a freshly initialised model, and a gradient for each."""
    params = [torch.empty(shape, dtype=dtype, device=device).normal_(std=0.02) for shape in shapes]
    return params, [torch.randn_like(param) for param in params]


@dataclass(frozen=True)
class Peers:
    """Who is timed."""

    libraries: Collection[str] = LIBRARIES
    fused: bool | None = None
    compile_step: bool = False


@dataclass(frozen=True)
class Scenario:
    """What is timed. With `fresh_grads`, every step finds its gradients at other addresses."""

    optimizer: str
    shapes: list[Shape]
    dtype: torch.dtype
    options: Mapping[str, Any] = field(default_factory=dict)
    fresh_grads: bool = False
    settings: Mapping[str, Any] = field(default_factory=dict)  # Every library gets these.


def make_heavyball(
    name: str, settings: dict[str, Any], compile_step: bool, params: list[Tensor]
) -> Any:
    import heavyball

    if not compile_step:
        heavyball.utils.compile_mode = None
    return getattr(heavyball, name)(params, **settings, compile_step=compile_step)


def updates(params: list[Tensor], inputs: Sequence[Any]) -> list[Tensor]:
    """How far the parameters moved, as one vector for each shape."""
    moves: dict[torch.Size, list[Tensor]] = {}
    for after, before in zip(params, inputs[0], strict=True):
        moves.setdefault(after.shape, []).append((after.detach() - before).float().view(-1))
    return [torch.cat(vectors) for vectors in moves.values()]
