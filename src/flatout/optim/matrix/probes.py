"""Random probes: a pure function of the seed, the parameter, the draw and the element."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.optim.executor.noise import step_keys, top_bits
from flatout.optim.executor.stages import Stack
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div
from flatout.runtime.launch import Launch

_BLOCK = 1024
_RELATIVE_DAMPENING = 2.0**-23


class Draws(NamedTuple):
    """Each parameter's seed, and how many probes it has had."""

    seeds: Tensor
    counts: Tensor


def draws_of(stack: Stack) -> Draws:
    """Call this through `stack.derived`: sending the seeds waits for the device."""
    seeds = torch.tensor(stack.seeds, dtype=torch.int32, device=stack.device)
    return Draws(seeds, stack.state("probes", (), torch.int32))


def normal(draws: Draws, length: int, dtype: torch.dtype) -> Tensor:
    """`[parameters, length]` standard normal numbers, by the Box-Muller transform."""
    index = torch.arange(length, device=draws.seeds.device)
    bits = step_keys(step_keys(*draws)[:, None], index)
    radius = top_bits(bits, 16).to(dtype).add_(0.5).div_(65536).log_().mul_(-2).sqrt_()
    return radius.mul_(bits.bitwise_and_(65535).to(dtype).mul_(math.tau / 65536).cos_())


def dampen(source: Tensor, draws: Draws, dampening: float) -> tuple[Tensor, Tensor]:
    """A new probe, and `source` with a little of it added, which keeps the fit bounded."""
    draws.counts.add_(1)
    count = len(draws.seeds)
    length = source.numel() // count
    if not use_kernel(source):
        probe = normal(draws, length, source.dtype).view(source.shape)
        amounts = source.abs().mul_(_RELATIVE_DAMPENING).add_(dampening)
        return probe, amounts.mul_(probe).add_(source)
    probe, image = torch.empty_like(source), torch.empty_like(source)
    _dampen_launch()(
        *(source, probe, image, *draws, float(dampening), _RELATIVE_DAMPENING, length),
        grid=(count * ceil_div(length, _BLOCK),),
    )
    return probe, image


@cached
def _dampen_launch() -> Launch:
    from flatout.optim.matrix.probe_kernels import dampen_kernel

    return Launch(dampen_kernel, BLOCK=_BLOCK)
