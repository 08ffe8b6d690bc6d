"""Padded matrix products against torch, Inductor's padding and perfect choice."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from flatout import padding
from flatout.bench.case import Candidate, Case
from flatout.bench.suites.padding.gpt2 import training_steps
from flatout.padding.gemm import CHOICES, Gemm, recipe_for
from flatout.padding.measure import precision_of, random_operands
from flatout.padding.training import shapes as streams
from flatout.padding.training.logs import is_held_out, read_shapes

_GPT2_HEAD = Gemm(8192, 768, 50257, "bfloat16")
_NAMED = (
    _GPT2_HEAD,
    replace(_GPT2_HEAD, transposed_b=True),
    Gemm(4095, 4097, 4099, "bfloat16"),
    Gemm(4095, 4096, 4096, "bfloat16"),
    Gemm(4096, 768, 30522, "float16", transposed_b=True),
    Gemm(577, 577, 64, "float16", batch=512),
)
_SMALL = Gemm(66, 24, 259, "float32")
# Products this small cost only their call, so the difference from torch is the decision.
# They are aligned, too small to consider, and looked up.
_OVERHEAD = tuple(Gemm(size, size, size, "bfloat16") for size in (64, 63, 319))
_HELD_OUT_SEED = 1_000_003
_TF32_TOLERANCE = 2e-3


def headline(device: torch.device, *, small: bool, quick: bool) -> Iterator[Case]:
    yield eager_case("padded mm", _SMALL if small else _GPT2_HEAD, device)


def cases(
    device: torch.device,
    *,
    small: bool,
    quick: bool,
    samples: int = 24,
    shapes: str | None = None,
    model: str | None = None,
) -> Iterator[Case]:
    if model is not None:
        padding.use_model(model)
    if shapes is not None:
        for gemm in dict.fromkeys(map(_in_eager_mode, read_shapes(shapes))):
            yield eager_case("listed shapes", gemm, device, every_choice=True)
        return

    named = (_SMALL,) if small else _NAMED[:3] if quick else _NAMED
    yield from (eager_case("padded mm", gemm, device) for gemm in named)
    yield from (eager_case("padding decision", gemm, device) for gemm in _OVERHEAD)
    if quick:
        return
    # The reference holds the matrices in float64, several times over.
    limits = streams.Limits(2e7, 1 << 20) if small else streams.Limits(2e12, 1 << 30)
    for group, draw in (("generator", streams.generated), ("models", streams.model_like)):
        eager = (gemm for gemm in draw(_HELD_OUT_SEED, limits) if not gemm.compiled)
        for gemm in itertools.islice(
            filter(is_held_out, eager), min(samples, 2) if small else samples
        ):
            yield eager_case(f"held-out {group}", gemm, device, every_choice=True)
    yield from training_steps(device, small)
    yield from (_compiled(gemm, device) for gemm in named)


def _in_eager_mode(gemm: Gemm) -> Gemm:
    return replace(gemm, compiled=False, prepadded_a=False, prepadded_b=False, fused_trim=False)


def eager_case(group: str, gemm: Gemm, device: torch.device, every_choice: bool = False) -> Case:
    ours, theirs = (padding.bmm, torch.bmm) if gemm.batch > 1 else (padding.mm, torch.mm)
    products: dict[str, Callable[..., Tensor]] = {"flatout": ours, "torch": theirs}
    if every_choice:
        distinct = {recipe_for(gemm, choice): choice for choice in reversed(CHOICES)}
        for recipe, choice in distinct.items():
            if recipe is not None:
                products[f"pad {choice}"] = functools.partial(ours, choice=choice)
    if gemm.dtype == "tf32":
        products = {name: _with_precision(gemm, product) for name, product in products.items()}
    return _case(group, gemm, device, products)


def _with_precision(gemm: Gemm, product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def call(a: Tensor, b: Tensor) -> Tensor:
        with precision_of(gemm):
            return product(a, b)

    return call


def _compiled(gemm: Gemm, device: torch.device) -> Case:
    """The first call shows the time to compile, so Inductor's caches are off."""

    def compiled(options: Callable[[], dict[str, Any]], *, goes_first: bool) -> Candidate:
        def setup(a: Tensor, b: Tensor) -> Callable[[], Tensor]:
            if goes_first:
                _start_compiler(device)
                torch.compiler.reset()  # Or earlier cases would count towards the recompile limit.
            product = torch.compile(
                lambda a, b: a @ b, fullgraph=True, dynamic=False, options=options()
            )
            calls = itertools.count()

            def call() -> Tensor:
                if next(calls):
                    return product(a, b)
                with _caches_off():
                    return product(a, b)

            return call

        return Candidate(setup, setup=True)

    candidates = {
        "flatout": compiled(padding.compile_options, goes_first=True),
        "inductor": compiled(dict, goes_first=False),
    }
    # In torch 2.11, Inductor saves a copy by returning a slice of the padded result.
    return replace(_case("compiled padding", gemm, device, candidates), same_strides=False)


@functools.cache
def _start_compiler(device: torch.device) -> None:
    """A process's first compilation takes seconds more, which no candidate should be charged."""
    with _caches_off():
        torch.compile(lambda x: x @ x + 1, fullgraph=True)(torch.ones(8, 8, device=device))


def _caches_off() -> AbstractContextManager[None]:
    return torch.compiler.config.patch(force_disable_caches=True)  # type: ignore[attr-defined]


def _case(group: str, gemm: Gemm, device: torch.device, candidates: dict[str, Any]) -> Case:
    return Case(
        name=f"{group}/{gemm}",
        inputs=lambda: random_operands(gemm, device),
        candidates=candidates,
        reference=torch.matmul,
        tolerance=_TF32_TOLERANCE if gemm.dtype == "tf32" else None,
        bytes=gemm.bytes,
        flops=gemm.flops,
        same_strides=True,
    )
