"""Times the choices for one product against each other."""

import functools
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from flatout.padding.gemm import DTYPES, Choice, Gemm, Recipe, recipe_for
from flatout.padding.plan import Plan, torch_product
from flatout.runtime.backend import use_kernel
from flatout.runtime.private import float32_precision
from flatout.runtime.timing import call_time, unstalled_time

Times = dict[Choice, float]  # Seconds a call.

# Short calls are timed several at a time: the first after a sync is slow on the host.
_SAMPLE_SECONDS, _MOST_CALLS = 4e-4, 3
_FIRST_HOLD, _LONGEST_HOLD = 3e-4, 5e-3
# A choice that is this much slower than the best is not timed again. Nor is a call this long, to
# which the clock's noise is nothing.
_TOO_SLOW, _LONG_SECONDS = 1.2, 4e-3

# What a call costs the host depends on the steps that it queues, and not on their sizes. A busy
# host's speed swings threefold, so the recent timings of the same steps are pooled.
_host_seconds: dict[Hashable, deque[float]] = defaultdict(lambda: deque(maxlen=255))


def time_choices(
    gemm: Gemm, a: Tensor, b: Tensor, choices: Sequence[Choice], *, rounds: int = 3
) -> Times:
    """The best time of each choice over interleaved rounds. Equal recipes are timed once."""
    recipes = {choice: recipe_for(gemm, choice) for choice in choices}
    clocks = {
        recipe: _Clock(
            _work(gemm, recipe, a, b),
            a.device,
            None if gemm.compiled else _host_seconds[_steps(gemm, recipe), use_kernel(a)],
        )
        for recipe in dict.fromkeys(recipes.values())
    }
    running = list(clocks.values())
    for _ in range(rounds):
        for clock in running:
            clock.sample()
        limit = min(_TOO_SLOW * min(each.seconds for each in running), _LONG_SECONDS)
        if not (running := [clock for clock in running if clock.seconds <= limit]):
            break
    return {choice: clocks[recipe].seconds for choice, recipe in recipes.items()}


class _Clock:
    """Eager calls in a loop go at the pace of the device or of the host, whichever is slower.

    Timing the two apart gives that pace from a few calls. Without a `host_pool`, the device's time
    alone counts.
    """

    def __init__(
        self, work: Callable[[], Tensor], device: torch.device, host_pool: deque[float] | None
    ) -> None:
        self._work = work
        self._device = device
        self._host_pool = host_pool if device.type == "cuda" else None
        # This call may compile or load a kernel, so it only bounds the time.
        self._on_device = call_time(work, device)
        if self._host_pool is not None and not self._host_pool:
            # Or a choice that drops out after one call would seem to cost the host nothing.
            self._repeat(_MOST_CALLS)

    @property
    def seconds(self) -> float:
        return max(self._on_device, statistics.median(self._host_pool or [0.0]))

    def sample(self) -> None:
        calls = min(1 + int(_SAMPLE_SECONDS / self._on_device), _MOST_CALLS)
        repeat = functools.partial(self._repeat, calls)
        seconds, hold = None, _FIRST_HOLD
        while seconds is None and self._device.type == "cuda" and hold < _LONGEST_HOLD:
            seconds = unstalled_time(repeat, self._device, hold)
            hold *= 3
        self._on_device = min(self._on_device, (seconds or call_time(repeat, self._device)) / calls)

    def _repeat(self, calls: int) -> None:
        for _ in range(calls):
            start = time.perf_counter()
            self._work()
        if self._host_pool is not None and calls > 1:
            self._host_pool.append(time.perf_counter() - start)


def _steps(gemm: Gemm, recipe: Recipe | None) -> Hashable:
    if recipe is None:
        return None
    return len(recipe.copied_sizes(gemm)), recipe.transposed_result, recipe.staggered


def _work(gemm: Gemm, recipe: Recipe | None, a: Tensor, b: Tensor) -> Callable[[], Tensor]:
    if recipe is None:
        return functools.partial(torch_product, a, b)
    plan = Plan(gemm, recipe, a, b, use_kernel=use_kernel(a))
    ready_a = plan.pad_a(a) if gemm.prepadded_a else None
    ready_b = plan.pad_b(b) if gemm.prepadded_b else None
    trims_for_free = recipe.trims_for_free(gemm)

    def work() -> Tensor:
        padded_a = plan.pad_a(a) if ready_a is None else ready_a
        padded_b = plan.pad_b(b) if ready_b is None else ready_b
        result = plan.multiply(padded_a, padded_b)
        return result if trims_for_free else plan.trim(result)

    return work


@contextmanager
def precision_of(gemm: Gemm) -> Iterator[None]:
    """Turn TF32 on or off, as `gemm` asks."""
    before = float32_precision()
    torch.backends.cuda.matmul.fp32_precision = "tf32" if gemm.dtype == "tf32" else "ieee"
    try:
        yield
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def random_operands(
    gemm: Gemm, device: torch.device, generator: torch.Generator | None = None
) -> tuple[Tensor, Tensor]:
    def operand(rows: int, columns: int, transposed: bool) -> Tensor:
        batch = (gemm.batch,) if gemm.batch > 1 else ()
        shape = (*batch, columns, rows) if transposed else (*batch, rows, columns)
        values = torch.randn(shape, dtype=DTYPES[gemm.dtype], device=device, generator=generator)
        return values.mT if transposed else values

    return (
        operand(gemm.m, gemm.k, gemm.transposed_a),
        operand(gemm.k, gemm.n, gemm.transposed_b),
    )
