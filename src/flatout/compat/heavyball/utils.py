"""What programs take from `heavyball.utils`."""

import sys
from collections.abc import Iterable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

__all__ = ["capture_param_shapes", "compile_mode", "set_torch"]

compile_mode: str | None = None
"""It may be set, and has no effect: a step is always fused."""

# HeavyBall's globals that change results, with their defaults, and what to do here.
_FIXED = {
    "zeroth_power_mode": ("newtonschulz", "pass ns_coefficients and ns_steps to the optimizer"),
    "precise_zeroth_power_mode": ("qr", "there is no other"),
    "default_division_backend": ("eps_clamp", "there is no other"),
}


def set_torch(benchmark_limit: int = 32, einsum_strategy: str = "auto-hq") -> None:
    """Set torch's global options as HeavyBall does. The optimizers need none of them.

    It allows TF32 products and nondeterministic algorithms, and has cuDNN time up to
    `benchmark_limit` of its own. `einsum_strategy` counts if `opt_einsum` is installed.
    """
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.benchmark_limit = benchmark_limit
    torch.backends.cudnn.deterministic = False
    torch.use_deterministic_algorithms(False)
    torch.set_float32_matmul_precision("high")
    if torch.backends.opt_einsum.is_available():
        torch.backends.opt_einsum.enabled = True
        is_own = einsum_strategy == "heavyball"
        torch.backends.opt_einsum.strategy = "auto-hq" if is_own else einsum_strategy


def capture_param_shapes(params: nn.Module | Iterable[Tensor]) -> dict[int, tuple[int, ...]]:
    """Each parameter's shape by its `id`, for `orig_shapes`, which checks that none has changed."""
    tensors = params.parameters() if isinstance(params, nn.Module) else params
    return {id(tensor): tuple(tensor.shape) for tensor in tensors}


class _Guarded(ModuleType):
    """Setting a global that nothing reads would pass in silence, and train another way."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED and value != _FIXED[name][0]:
            default, advice = _FIXED[name]
            raise ValueError(f"{name} is {value!r}; it must be {default!r} ({advice})")
        super().__setattr__(name, value)


sys.modules[__name__].__class__ = _Guarded
