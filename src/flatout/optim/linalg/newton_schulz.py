"""The polar factor of a stack of matrices, by Newton-Schulz iteration."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from flatout.optim.linalg.products import normalized, product
from flatout.runtime.cache import cached
from flatout.runtime.checks import FLOATS, check_choice, check_integer, check_number, check_tensor
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.precision import without_autocast

Quintic = tuple[float, float, float]
Coefficients = str | Sequence[float] | Sequence[Sequence[float]]

_POLAR_EXPRESS = (
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    (1.8750014808534479, -1.2500016453999487, 0.3750001645474248),
)
COEFFICIENT_SETS: dict[str, tuple[Quintic, ...]] = {
    "jordan": ((3.4445, -4.7750, 2.0315),),
    "heavyball": (
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ),
    # Shrinking the argument by 1% keeps rounding errors inside each polynomial's interval.
    "polar_express": (
        *((a / 1.01, b / 1.01**3, c / 1.01**5) for a, b, c in _POLAR_EXPRESS),
        (1.875, -1.25, 0.375),
    ),
}

# Steps taken on the Gram matrix alone multiply its fp16 rounding errors by each step's slope at
# zero, so it is formed afresh before their product passes this.
_LARGEST_GAIN = 42.0
# The Gram form saves 9·(long − short) of every 15·long + 5·short operations, for three more
# launches.
_GRAM_ASPECT = 1.25


def orthogonalize(
    x: Tensor, *, coefficients: Coefficients = "jordan", steps: int = 5, eps: float | None = None
) -> Tensor:
    """Approximate the polar factor `U·V'` of each matrix `U·S·V'` in `x`.

    Each matrix is divided by its Frobenius norm, and each step then maps its singular values
    through `a·s + b·s³ + c·s⁵`.

    The kernel path works in fp16, which is three bits finer than torch's bf16, with fp32 sums. On a
    rectangular matrix it iterates on the small Gram matrix, and forms that afresh every two or
    three steps, before rounding errors can grow.

    Args:
        x: `[..., rows, columns]`, of any layout. It is not changed, and no gradient flows to it.
        coefficients: `"jordan"` is torch's (3.4445, −4.7750, 2.0315) at every step, which leaves
            singular values between about 0.7 and 1.2. `"heavyball"` is HeavyBall's five triples.
            `"polar_express"` has the optimal polynomial for each step (arXiv 2505.16932), and
            converges to 1 in about eight. Or give `(a, b, c)`, or one such triple for each step;
            steps past the end of a list repeat its last.
        steps: How many polynomials to apply.
        eps: The least divisor. Without one, the result does not depend on a matrix's scale.
            Zeros give zeros either way.

    Returns:
        A contiguous tensor with the shape and dtype of `x`.
    """
    check_tensor("x", x, dtypes=FLOATS)
    if x.ndim < 2:
        raise ValueError(f"x has shape {tuple(x.shape)}; it must have at least two dimensions")
    if eps is not None:
        check_number("eps", eps, above=0)
    floor = 0.0 if eps is None else eps
    quintics = schedule(coefficients, steps)
    if torch.compiler.is_compiling():
        return _orthogonalize_op(x.detach(), [term for step in quintics for term in step], floor)
    return _orthogonalized(x.detach(), quintics, floor)


def schedule(coefficients: Coefficients, steps: int, prefix: str = "") -> tuple[Quintic, ...]:
    """One checked `(a, b, c)` for each step. `prefix` begins the arguments' names in errors."""
    name = f"{prefix}coefficients"
    check_integer(f"{prefix}steps", steps, at_least=1, at_most=99)
    given: Any = coefficients
    if isinstance(given, str):
        check_choice(name, given, COEFFICIENT_SETS)
        given = COEFFICIENT_SETS[given]
    if isinstance(given, tuple | list) and given and isinstance(given[0], numbers.Real):
        given = [given]
    if not (
        isinstance(given, tuple | list)
        and given
        and all(isinstance(step, tuple | list) and len(step) == 3 for step in given)
    ):
        raise ValueError(
            f"{name} is {coefficients!r}; it must be a set's name, (a, b, c), or a list of those"
        )
    for step in given:
        for term in step:
            check_number(name, term)
    chosen = [given[min(step, len(given) - 1)] for step in range(steps)]
    return tuple((float(a), float(b), float(c)) for a, b, c in chosen)


def polar_factor(
    stack: Tensor, out: Tensor, quintics: Sequence[Quintic], eps: float, scale: float = 1.0
) -> None:
    """Write `scale` times the iteration's result for `stack` to `out`, which may be `stack`."""
    x = normalized(stack, eps)
    if x.shape[1] > x.shape[2]:
        x, out = x.mT, out.mT
    runs = _runs(tuple(quintics), x.shape[2] >= _GRAM_ASPECT * x.shape[1])
    for run in runs[:-1]:
        x = _multiplied(_run_factor(x, run), x)
    product(_run_factor(x, runs[-1]), x, out=out, alpha=scale)


def _run_factor(x: Tensor, run: Sequence[Quintic]) -> Tensor:
    """The matrix that takes `x` through the steps of `run`, found from `x·x'` alone.

    Every matrix here is a polynomial in the first, so all commute and all products are symmetric.
    """

    def times(left: Tensor, right: Tensor, **terms: Any) -> Tensor:
        return product(left, right.mT, symmetric=True, **terms)

    gram, factor = times(x, x), None
    for remaining, (a, b, c) in zip(reversed(range(len(run))), run, strict=True):
        step = times(gram, gram, alpha=c, addend=gram, beta=b, diagonal=a)
        factor = step if factor is None else times(step, factor)
        if remaining:
            gram = times(step, times(step, gram))
    assert factor is not None
    return factor


def _multiplied(factor: Tensor, x: Tensor) -> Tensor:
    """`factor·x`, laid out as `x` is."""
    return product(factor, x) if x.stride(2) == 1 else product(x.mT, factor.mT).mT


@cached
def _runs(quintics: tuple[Quintic, ...], gram_form: bool) -> list[list[Quintic]]:
    """The steps, in runs that share one Gram matrix. Later ones are gentler: fill from the end."""
    runs: list[list[Quintic]] = []
    for step in reversed(quintics):
        longer = [step, *runs[0]] if runs else []
        gain = math.prod(abs(a) for a, _, _ in longer)
        if gram_form and 0 < len(longer) <= 3 and gain <= _LARGEST_GAIN:
            runs[0] = longer
        else:
            runs.insert(0, [step])
    return runs


def _orthogonalized(x: Tensor, quintics: Sequence[Quintic], eps: float) -> Tensor:
    raise_pending_fault()
    out = x.new_empty(x.shape)
    if x.numel():
        matrix = x.shape[-2:]
        with without_autocast(x.device):
            polar_factor(x.reshape(-1, *matrix), out.view(-1, *matrix), quintics, eps)
    return out


@torch.library.custom_op("flatout::orthogonalize", mutates_args=())
def _orthogonalize_op(x: Tensor, terms: list[float], eps: float) -> Tensor:
    return _orthogonalized(x, list(zip(terms[::3], terms[1::3], terms[2::3], strict=True)), eps)


@_orthogonalize_op.register_fake
def _(x: Tensor, terms: list[float], eps: float) -> Tensor:
    return x.new_empty(x.shape)
