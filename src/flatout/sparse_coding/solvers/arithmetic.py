"""The formulas that the methods' kernels share."""

import triton
import triton.language as tl

ROW_NORM = tl.constexpr(2.0**12)
# The fp16 dictionary is stored this much larger, which keeps its low halves out of the subnormals.
DICTIONARY_GAIN = tl.constexpr(2.0**8)

# For a kernel that branches on a sum of products. Threads add each other's parts, and one that
# fused its own product into the addition would round differently from the rest, and disagree.
SAME_IN_ALL_THREADS = {"enable_fp_fusion": False}


@triton.jit
def floor_power_of_2(value: tl.tensor) -> tl.tensor:
    """The power of two at or below `value`. It is safe to divide by, and 1 for 0."""
    power = (value.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(value == 0, 1.0, tl.maximum(power, 2.0**-100))


@triton.jit
def norm(values: tl.tensor) -> tl.tensor:
    """The Euclidean norm along axis 0, whose squares neither overflow nor vanish."""
    size = floor_power_of_2(tl.max(tl.abs(values), 0, keep_dims=True))
    scaled = values * (1 / size)
    return tl.sqrt(tl.sum(scaled * scaled, 0, keep_dims=True)) * size


@triton.jit
def choose_row_scale(x_norm: tl.tensor, init_norm: tl.tensor, step: tl.tensor) -> tl.tensor:
    """What to divide a row by. 1 / √step is about the dictionary's spectral norm."""
    return floor_power_of_2(x_norm + init_norm * tl.rsqrt(step)) * (1 / ROW_NORM)


@triton.jit
def load_constants(constants_ptr: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The dictionary's scale, and the rescaled problem's step and `l2`."""
    return tl.load(constants_ptr), tl.load(constants_ptr + 1), tl.load(constants_ptr + 2)


@triton.jit
def halves(value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Two fp16 numbers whose sum is `value` to 22 bits."""
    high = value.to(tl.float16)
    return high, (value - high.to(tl.float32)).to(tl.float16)


@triton.jit
def shrink(value: tl.tensor, threshold: tl.tensor, POSITIVE: tl.constexpr) -> tl.tensor:
    """The soft threshold, as a subtraction: `maximum` would turn a NaN into 0."""
    removed = tl.minimum(value, threshold)
    if not POSITIVE:
        removed = tl.maximum(removed, -threshold)
    return value - removed


@triton.jit
def damp(codes: tl.tensor, step: tl.tensor, l2: tl.tensor) -> tl.tensor:
    """`codes / (1 + step · l2)`. That divisor would round off most of a small `l2`."""
    return codes - codes * (step * l2 / (1 + step * l2))


@triton.jit
def next_momentum(t: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The momentum and the `t` that follow `t`, as in `problem.momenta`."""
    next_t = 0.5 + tl.sqrt_rn(0.25 + t * t)
    return (t - 1) / next_t, next_t


@triton.jit
def gap_terms(
    codes: tl.tensor, correlation: tl.tensor, lam: tl.tensor, l2: tl.tensor, POSITIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The reductions over atoms, on axis 0, that `relative_gap` takes."""
    slope, pull = correlation - l2 * codes, correlation
    if not POSITIVE:
        slope, pull = tl.abs(slope), tl.abs(pull)
    excess = tl.maximum(pull - lam, 0.0)
    return (
        tl.sum(lam * tl.abs(codes), 0),
        tl.sum(l2 * codes * codes, 0),
        tl.sum(codes * correlation, 0),
        tl.sum(excess * excess, 0),
        tl.min(tl.where(slope > lam, lam / slope, 1.0), 0),
    )


@triton.jit
def relative_gap(
    misfit: tl.tensor,
    penalty: tl.tensor,
    ridge: tl.tensor,
    explained: tl.tensor,
    excess: tl.tensor,
    feasible: tl.tensor,
    l2: tl.tensor,
) -> tl.tensor:
    """See `reference.relative_gap`. `misfit` is the residual's squared norm."""
    objective = 0.5 * (misfit + ridge) + penalty
    slack = 1 - feasible
    gap = 0.5 * slack * slack * (misfit + ridge) + penalty - feasible * (explained - ridge)
    ridge_gap = penalty + 0.5 * ridge - explained + 0.5 * excess / l2
    gap = tl.where(ridge_gap < gap, ridge_gap, gap)  # Never without `l2`: it is inf or NaN.
    return tl.where((objective == 0) | (gap < 0), 0.0, gap / objective)
