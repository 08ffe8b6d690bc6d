"""Triton GPU kernels for PyTorch that run at the hardware's limit.

The features are subpackages: `optim`, `sparse_coding`, `embedding`, `ops` and `padding`.
`accelerate` puts them beneath a program that does not import them.
"""

from flatout.acceleration.api import accelerate
from flatout.runtime.backend import backend

__all__ = ["accelerate", "backend"]
__version__ = "0.1.0"
