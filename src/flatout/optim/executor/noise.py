"""Rounding noise: a pure function of the seed, the parameter, the step and the element.

No generator is involved, so replicas agree, and so does a resumed run. `kernels` has the same
functions for the GPU, and gives the same bits.
"""

import torch
from torch import Tensor

STEP_STRIDE = 0x9E3779B9
ELEMENT_STRIDE = 0x9E3779B1
MIXERS = (0x85EBCA6B, 0xC2B2AE35)


def parameter_seed(seed: int, index: int) -> int:
    """31 well-mixed bits for the optimizer's `index`th parameter."""
    bits = int(seed)  # NumPy's integers would overflow.
    for addend in (1, index):
        bits = (bits + addend) * 0x9E3779B97F4A7C15 % 2**64
        bits = (bits ^ bits >> 32) * 0xD6E8FEB86659FD93 % 2**64
        bits ^= bits >> 32
    return bits >> 33


def draw_multiplier(position: int) -> int:
    """An element's noise times this odd number is its draw for the slot at `position`."""
    return _signed(2 * parameter_seed(0, position) + 1)


def step_keys(seeds: Tensor, counts: Tensor) -> Tensor:
    bits = seeds + counts.to(torch.int32) * _signed(STEP_STRIDE)
    for mixer in MIXERS:
        bits = _mix(bits, mixer)
    return bits


def element_noise(key: Tensor, start: int, length: int) -> Tensor:
    index = torch.arange(length, dtype=torch.int32, device=key.device).add_(_signed(start))
    return _mix(index.mul_(_signed(ELEMENT_STRIDE)).add_(key), MIXERS[0])


def top_bits(draws: Tensor, count: int) -> Tensor:
    return (draws >> (32 - count)).bitwise_and_((1 << count) - 1)


def _mix(bits: Tensor, mixer: int) -> Tensor:
    bits = (bits ^ top_bits(bits, 16)).mul_(_signed(mixer))
    return bits.bitwise_xor_(top_bits(bits, 19))


def _signed(number: int) -> int:
    return (number + 2**31) % 2**32 - 2**31
