"""What a solve is asked, the checks of that, and what it fills in."""

import math
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from flatout.runtime.checks import (
    FLOATS,
    check_choice,
    check_integer,
    check_number,
    check_same_device,
    check_tensor,
)
from flatout.runtime.device import is_capturing
from flatout.runtime.private import tensor_version

Precision = Literal["high", "highest"]

# With a tolerance, the gap is measured this often. A check costs about five iterations. It is even,
# so that the Gram form's two velocities are back in their places.
CHECK_EVERY = 24
_DEFAULT_ITERATIONS = 100
_DEFAULT_CAP = 10_000

# Looking at values on a GPU is a sync, so the host looks again only after a write that torch has
# counted. These decide only whether bad values raise: those that get past make every code NaN.
_finite_dictionaries = WeakIdKeyDictionary()
_valid_penalties = WeakIdKeyDictionary()
_valid_row_penalties = WeakIdKeyDictionary()
_valid_steps = WeakIdKeyDictionary()


class Options(NamedTuple):
    """The arguments of `fista` that are never tensors, and that a `FistaSolver` takes per call."""

    iterations: int | None
    tol: float | None
    positive: bool
    l2: float
    chunk_rows: int | None
    progress: bool


class Problem(NamedTuple):
    """Checked settings. Tensors are on the dictionary's device, in the codes' dtype."""

    lam: float | Tensor
    l2: float
    step: float | Tensor
    positive: bool
    iterations: int
    tol: float | None


class Solution(NamedTuple):
    """Contiguous tensors that a path fills in for some rows."""

    codes: Tensor
    gap: Tensor | None
    iterations: Tensor | None


# Fills in the solution for some rows of x, from their first codes or from 0.
Solve = Callable[[Tensor, Tensor | None, Solution], None]


def momenta() -> Iterator[float]:
    """The weight of the last move in each iteration of textbook FISTA (Beck and Teboulle, 2009)."""
    yield 0.0
    t = 1.0
    while True:
        next_t = 0.5 + math.sqrt(0.25 + t * t)
        yield (t - 1) / next_t
        t = next_t


def codes_dtype(x: Tensor, dictionary: Tensor) -> torch.dtype:
    return torch.float64 if torch.float64 in (x.dtype, dictionary.dtype) else torch.float32


def empty_solution(
    x: Tensor, dictionary: Tensor, *, codes_only: bool, sparse: bool = False
) -> Solution:
    """If `sparse`, the codes have a shape and a dtype, but no memory."""
    leading, dtype = x.shape[:-1], codes_dtype(x, dictionary)
    shape = (*leading, dictionary.shape[1])
    codes = (
        x.new_zeros((), dtype=dtype).expand(shape) if sparse else x.new_empty(shape, dtype=dtype)
    )
    if codes_only:
        return Solution(codes, None, None)
    return Solution(codes, codes.new_empty(leading), codes.new_empty(leading, dtype=torch.int32))


def check_dictionary_shape(dictionary: Tensor) -> None:
    check_tensor("dictionary", dictionary, dtypes=FLOATS, ndim=2)
    if not dictionary.numel():
        raise ValueError(
            f"dictionary has shape {tuple(dictionary.shape)}; it needs a feature and an atom"
        )


def check_dictionary(dictionary: Tensor) -> None:
    check_dictionary_shape(dictionary)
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
        if init.layout != torch.strided and init.dense_dim():
            raise ValueError("init is partly dense; it must be sparse in all dimensions, or none")
        check_same_device(x=x, init=init)
        if init.shape != (expected := (*x.shape[:-1], atoms)):
            raise ValueError(f"init has shape {tuple(init.shape)}; it must be {expected}")


def checked_iterations(options: Options) -> int:
    """Check all the options, and return the count of iterations, or with `tol` the cap."""
    iterations, tol, positive, l2, chunk_rows, _ = options
    if iterations is None:
        iterations = _DEFAULT_ITERATIONS if tol is None else _DEFAULT_CAP
    check_integer("iterations", iterations, at_least=0, at_most=2**31 - 1)
    check_choice("positive", positive, (False, True))
    check_number("l2", l2, at_least=0)
    if tol is not None:
        check_number("tol", tol, above=0)
    if chunk_rows is not None:
        check_integer("chunk_rows", chunk_rows, at_least=1)
    return int(iterations)


def checked_lam(lam: float | Tensor, dictionary: Tensor, dtype: torch.dtype) -> float | Tensor:
    """`lam` as a float, or as one contiguous value for each atom beside the dictionary."""
    if not isinstance(lam, Tensor):
        check_number("lam", lam, at_least=0)
        return float(lam)
    atoms = dictionary.shape[1]
    check_tensor("lam", lam, dtypes=FLOATS)
    if lam.shape not in ((), (atoms,)):
        raise ValueError(
            f"lam has shape {tuple(lam.shape)}; it must be a scalar, {(atoms,)} for each atom, "
            "or [..., 1] for each row"
        )
    if not _holds(lam, lambda values: values.isfinite() & (values >= 0), _valid_penalties):
        raise ValueError("lam holds a negative or non-finite value; each must be at least 0")
    return lam.detach().to(dictionary.device, dtype).expand(atoms).contiguous()


def check_row_penalties(lam: Tensor, x: Tensor) -> None:
    check_tensor("lam", lam, dtypes=FLOATS)
    if lam.shape != (expected := (*x.shape[:-1], 1)):
        raise ValueError(f"lam has shape {tuple(lam.shape)}; for each row, it must be {expected}")
    if not _holds(lam, lambda values: values.isfinite() & (values > 0), _valid_row_penalties):
        raise ValueError("lam holds a value that is not finite or not above 0, as a row's must be")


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


def _holds(tensor: Tensor, test: Callable[[Tensor], Tensor], passed: WeakIdKeyDictionary) -> bool:
    version = -1 if tensor.is_inference() else tensor_version(tensor), tensor.data_ptr()
    if tensor.is_cuda and (passed.get(tensor) == version or is_capturing(tensor.device)):
        return True
    if not test(tensor.detach()).all():
        return False
    passed[tensor] = version
    return True
