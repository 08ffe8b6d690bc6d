"""The helpers that fista.triton's scripts import."""

import random

import torch
from torch import Tensor

__all__ = ["create_dictionary", "set_seed"]


def set_seed(seed: int) -> None:
    """Seed Python's generator, and torch's on every device."""
    torch.manual_seed(seed)
    random.seed(seed)


def create_dictionary(input_shape: tuple[int, int]) -> Tensor:
    """A float32 `[d, K]` dictionary, uniform on [0, 1) and not normalised."""
    return torch.empty(input_shape, dtype=torch.float32).uniform_()
