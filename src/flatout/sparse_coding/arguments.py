"""Checks of a solve's arguments."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flatout.runtime.checks import FLOATS, check_number, check_same_device, check_tensor
from flatout.runtime.device import is_capturing

# Looking at values on a GPU is a sync, so the host looks again only after a write that torch has
# counted. These decide only whether bad values raise: those that get past make every code NaN.
_finite_dictionaries = WeakIdKeyDictionary()
_valid_penalties = WeakIdKeyDictionary()
_valid_steps = WeakIdKeyDictionary()


def check_dictionary(dictionary: Tensor) -> None:
    check_tensor("dictionary", dictionary, dtypes=FLOATS, ndim=2)
    if not dictionary.numel():
        raise ValueError(
            f"dictionary has shape {tuple(dictionary.shape)}; it needs a feature and an atom"
        )
    if not _holds(dictionary, torch.isfinite, _finite_dictionaries):
        raise ValueError("dictionary holds NaN or infinity; it must be finite")


def check_rows(x: Tensor, dictionary: Tensor, init: Tensor | None) -> None:
    check_tensor("x", x, dtypes=FLOATS)
    features, atoms = dictionary.shape
    if not x.ndim or x.shape[-1] != features:
        message = (
            f"x has shape {tuple(x.shape)} and dictionary {(features, atoms)}; "
            "they must be [..., d] and [d, K]"
        )
        if x.ndim and x.shape[-1] == atoms:
            message += ". The dictionary looks transposed: atoms are columns, so pass dictionary.T"
        raise ValueError(message)
    if not x.is_cpu:
        check_same_device(dictionary=dictionary, x=x)
    if init is not None:
        check_tensor("init", init, dtypes=FLOATS)
        check_same_device(x=x, init=init)
        if init.shape != (expected := (*x.shape[:-1], atoms)):
            raise ValueError(f"init has shape {tuple(init.shape)}; it must be {expected}")


def checked_lam(lam: float | Tensor, dictionary: Tensor, dtype: torch.dtype) -> float | Tensor:
    """`lam` as a float, or as one contiguous value for each atom beside the dictionary."""
    if not isinstance(lam, Tensor):
        check_number("lam", lam, at_least=0)
        return float(lam)
    atoms = dictionary.shape[1]
    check_tensor("lam", lam, dtypes=FLOATS)
    if lam.shape not in ((), (atoms,)):
        raise ValueError(f"lam has shape {tuple(lam.shape)}; it must be a scalar or {(atoms,)}")
    if not _holds(lam, lambda values: values.isfinite() & (values >= 0), _valid_penalties):
        raise ValueError("lam holds a negative or non-finite value; each must be at least 0")
    return lam.detach().to(dictionary.device, dtype).expand(atoms).contiguous()


def check_step(step: float | Tensor) -> None:
    if not isinstance(step, Tensor):
        check_number("step", step, above=0)
    elif step.numel() != 1:
        raise ValueError(f"step has shape {tuple(step.shape)}; it must hold one number")
    elif not _holds(step, lambda value: value.isfinite() & (value > 0), _valid_steps):
        raise ValueError(f"step is {step.item()}; it must be finite and above 0")


def checked_step(step: float | Tensor, dictionary: Tensor, dtype: torch.dtype) -> float | Tensor:
    """`step` as a float, or if it is on a GPU, as a 0-d tensor that is NaN if it is bad."""
    check_step(step)
    if not isinstance(step, Tensor) or step.is_cpu:
        return float(step.item() if isinstance(step, Tensor) else step)
    step = step.detach().to(dictionary.device, dtype).reshape(())
    return step + 0 * step.log()


def spoil_if_bad(step: float | Tensor, lam: float | Tensor) -> float | Tensor:
    """`step`, or NaN if `lam` holds a value that is negative or not finite."""
    return step + 0 * lam.sqrt().sum() if isinstance(lam, Tensor) else step


def _holds(tensor: Tensor, test: Callable[[Tensor], Tensor], passed: WeakIdKeyDictionary) -> bool:
    version = -1 if tensor.is_inference() else tensor._version, tensor.data_ptr()
    if tensor.is_cuda and (passed.get(tensor) == version or is_capturing(tensor.device)):
        return True
    if not test(tensor.detach()).all():
        return False
    passed[tensor] = version
    return True
