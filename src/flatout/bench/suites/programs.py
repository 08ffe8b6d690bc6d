"""Whole steps of ordinary programs, with and without `flatout run`, eager and compiled."""

import functools
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from flatout.acceleration.regions import find_regions
from flatout.acceleration.session import Session
from flatout.acceleration.settings import Settings
from flatout.bench.case import Candidate, Case
from flatout.bench.programs import PROGRAMS
from flatout.bench.report import programs as names

# Of the first losses, as a vector. Compiled dropout draws other masks.
_TOLERANCE, _COMPILED_TOLERANCE = 1e-2, 3e-2
_QUICK = ("gpt2", "autoencoder", "mlp")
_EAGER_HEADS = ("segformer",)  # It resizes images, so `--compile` leaves it too.


def headline(device: torch.device, *, small: bool, quick: bool) -> Iterator[Case]:
    """None, since the programs need libraries that Flatout does not."""
    return iter(())


def cases(
    device: torch.device, *, small: bool, quick: bool, losses: int = 5, whole_models: bool = False
) -> Iterator[Case]:
    programs = [_Program(name, device, small, losses) for name in (_QUICK if quick else PROGRAMS)]
    for program in programs:
        ways = {names.RUN: program.under_flatout(compile=False), names.PLAIN: program.alone(None)}
        yield program.case(names.EAGER, ways, _TOLERANCE)
    for program in () if quick else programs:
        regions = functools.partial(_compile_regions, with_head=program.name not in _EAGER_HEADS)
        ways = {
            names.RUN_COMPILED: program.under_flatout(compile=True),
            names.COMPILED_ALONE: program.alone(regions),
        }
        if whole_models:
            ways[names.COMPILED_WHOLE] = program.alone(nn.Module.compile)
        yield program.case(names.COMPILED, ways, _COMPILED_TOLERANCE)


class _Program:
    def __init__(self, name: str, device: torch.device, small: bool, losses: int) -> None:
        self.name = name
        self._device, self._small, self._losses = device, small, losses
        missing = (package for package in PROGRAMS[name] if not importlib.util.find_spec(package))
        self._missing = next(missing, None)
        self._plain_losses: dict[int, list[Tensor]] = {}  # By seed.

    def case(self, group: str, candidates: dict[str, Candidate], tolerance: float) -> Case:
        def reference(seed: int) -> list[Tensor]:
            """It runs first, so what a process pays only once is in no candidate's first step."""
            if group == names.COMPILED:
                _start_compiler(self._device)
                torch.compiler.reset()
            if seed not in self._plain_losses:
                with torch.enable_grad():
                    step = self._start(None, seed)
                    self._plain_losses[seed] = [step() for _ in range(self._losses)][-1]
            return self._plain_losses[seed]

        return Case(
            name=f"{group}/{self.name}",
            inputs=lambda: (int(torch.randint(2**31, (), device="cpu")),),
            candidates=candidates,
            reference=reference,
            tolerance=tolerance,
            stateful=True,
            checked_calls=self._losses,
            observe=lambda losses, _: torch.stack(losses).float(),
            whole_steps=True,
        )

    def alone(self, prepare: Callable[[nn.Module], None] | None) -> Candidate:
        # As under `--compile`, blocks of one class may be compiled for any number of shapes.
        config: Any = torch.compiler.config
        limits: Any = prepare and functools.partial(config.patch, recompile_limit=64)
        setup = functools.partial(self._start, prepare)
        return Candidate(setup, setup=True, requires=self._missing, context=limits)

    def under_flatout(self, *, compile: bool) -> Candidate:
        setup, session = functools.partial(self._start, None), Session(Settings(compile=compile))
        return Candidate(
            setup, setup=True, ours=True, requires=self._missing, context=session.running
        )

    def _start(
        self, prepare: Callable[[nn.Module], None] | None, seed: int
    ) -> Callable[[], list[Tensor]]:
        """A function that takes a step, and returns the first losses."""
        module = importlib.import_module(f"flatout.bench.programs.{self.name}")
        torch.cuda.empty_cache()  # As in a new process, and others may share the card meanwhile.
        torch.manual_seed(seed)
        model, take_step = module.build(self._device, self._small)
        if prepare:
            prepare(model)
        losses: list[Tensor] = []

        def step() -> list[Tensor]:
            loss = take_step()
            if len(losses) < self._losses:
                losses.append(loss)
            return losses

        return step


def _compile_regions(model: nn.Module, *, with_head: bool) -> None:
    """With torch's own means. A model without blocks is compiled whole."""
    blocks, head, trunks = find_regions(model)
    for block in blocks:
        block.compile(dynamic=False if model.training else None)
    if not with_head:
        return
    for trunk in trunks:
        trunk.forward = torch.compiler.disable(trunk.forward)
    if head is not None or not blocks:
        model.compile()


@functools.cache
def _start_compiler(device: torch.device) -> None:
    """A process's first compilation takes seconds more, which no candidate should be charged."""
    torch.compile(lambda x: x * x + 1)(torch.ones(8, device=device))
