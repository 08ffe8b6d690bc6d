"""The interface of the `fista` package (fista.triton), on Flatout's solver.

All three functions find non-negative codes for a `[d, K]` dictionary, in a fixed number of
iterations. By default they scale each row of the input to unit norm, and do not scale codes back.
"""

import torch
from torch import Tensor

from flatout.runtime.checks import (
    FLOATS,
    check_choice,
    check_integer,
    check_number,
    check_same_device,
    check_tensor,
)
from flatout.runtime.precision import working_dtype
from flatout.sparse_coding import fista
from flatout.sparse_coding.problem import Precision, check_dictionary
from flatout.sparse_coding.reference import exact_step

__all__ = ["fista_torch", "fista_torch_script", "fista_triton"]

_PRECISIONS: dict[str, Precision] = {"tf32": "high", "ieee": "highest"}


def fista_triton(
    inp: Tensor,
    dictionary: Tensor,
    num_iterations: int,
    lambda_value: float,
    normalize_vectors: bool = True,
    eta: float | Tensor | None = None,
    out: Tensor | None = None,
    verbose: bool = False,
    input_precision: str = "tf32",
) -> Tensor:
    """Minimise ½‖x − dictionary·a‖² + lambda_value·‖a‖₁ over a ≥ 0, for each row x of `inp`.

    Args:
        inp: `[..., d]`.
        dictionary: `[d, K]`: atoms are columns.
        num_iterations: How many iterations of FISTA to run.
        lambda_value: The penalty, at least 0.
        normalize_vectors: Scale each row to unit norm first.
        eta: The step size. By default exactly 1 / ‖dictionary‖₂², which waits for the device.
        out: Receives the codes, as `[..., K]` or `[n, K]`. It is not a warm start.
        verbose: Show progress through a large input, and print the final residual's norm.
        input_precision: The products' accuracy: `"tf32"`, or `"ieee"` for that of float32.

    Returns:
        The codes, `[..., K]`, as float32 or in `out`.
    """
    check_choice("input_precision", input_precision, _PRECISIONS)
    check_integer("num_iterations", num_iterations, at_least=0)
    if not isinstance(lambda_value, Tensor):
        check_number("lambda_value", lambda_value, at_least=0)
    x = _rows(inp, normalize_vectors)
    step = _step(dictionary, eta)
    shape = (*x.shape[:-1], dictionary.shape[1])
    if out is not None:
        check_tensor("out", out, dtypes=FLOATS)
        check_same_device(inp=inp, out=out)
        if out.shape not in (shape, flat := (x.shape[:-1].numel(), shape[-1])):
            raise ValueError(f"out has shape {tuple(out.shape)}; it must be {shape} or {flat}")
    codes = fista(
        x,
        dictionary,
        lambda_value,
        num_iterations,
        positive=True,
        precision=_PRECISIONS[input_precision],
        step=step,
        progress=verbose,
    ).codes
    if verbose:
        print(f"Residual norm: {_residual(x, dictionary, codes).norm():.6g}")
    return codes.float() if out is None else out.copy_(codes.view(out.shape)).view(shape)


def fista_torch(
    inp: Tensor,
    dictionary: Tensor,
    eta: float | Tensor | None = None,
    num_iterations: int = 100,
    lambda_value: float = 0.1,
    pre_norm: bool = True,
    return_residual: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`fista_triton` at float32's accuracy, with the leading dimensions of `inp` flattened.

    Args:
        inp: `[..., d]`, with n rows in all.
        dictionary: `[d, K]`: atoms are columns.
        eta: The step size. By default exactly 1 / ‖dictionary‖₂².
        num_iterations: How many iterations of FISTA to run.
        lambda_value: The penalty, at least 0.
        pre_norm: Scale each row to unit norm first.
        return_residual: Also compute what the codes leave of the (scaled) rows.

    Returns:
        The float32 codes `[n, K]`, and the residual `[n, d]` or `None`.
    """
    codes = fista_triton(
        inp, dictionary, num_iterations, lambda_value, pre_norm, eta, input_precision="ieee"
    )
    features, atoms = dictionary.shape
    codes = codes.view(-1, atoms)
    if not return_residual:
        return codes, None
    return codes, _residual(_rows(inp, pre_norm).reshape(-1, features), dictionary, codes)


fista_torch_script = fista_torch
"""The same function as `fista_torch`."""


def _rows(inp: Tensor, normalize: bool) -> Tensor:
    check_tensor("inp", inp, dtypes=FLOATS)
    if not normalize:
        return inp.detach()
    # The floor of 1e-12 on the norm is 0 in fp16.
    wide = inp.detach().to(working_dtype(inp.dtype))
    return torch.nn.functional.normalize(wide, dim=-1, eps=1e-12)


def _step(dictionary: Tensor, eta: float | Tensor | None) -> float | Tensor:
    check_dictionary(dictionary)
    if eta is None:
        return exact_step(dictionary)
    if not isinstance(eta, Tensor):
        check_number("eta", eta, above=0)
    return eta


def _residual(x: Tensor, dictionary: Tensor, codes: Tensor) -> Tensor:
    return x.to(codes) - codes @ dictionary.detach().to(codes).T
