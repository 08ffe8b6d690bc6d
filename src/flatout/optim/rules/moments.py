"""Rules built from moving averages of the gradient and of its square.

By default they store raw averages and add eps to the root, as `torch.optim` does. In a group with
`debiased=True` they store the averages already corrected for their bias, and eps is a floor.
"""

import math

from flatout.optim.compiler.graph import (
    ONE,
    Value,
    clamp,
    exp,
    log,
    maximum,
    minimum,
    sign,
    sqrt,
    where,
)
from flatout.optim.compiler.tracing import Step

_SLOW_LIMIT = 3  # For gradients of a steady size, a mean is at most one root mean square.


def first_moment(x: Value, step: Step, name: str = "exp_avg") -> Value:
    """The unbiased moving average of `x`, with β1."""
    beta = step.hyper("betas")[0]
    if step.enabled("debiased"):
        return step.average(name, x, _debiased(beta, step.count))
    return step.average(name, x, beta) / (1 - beta**step.count)


def root_mean_square(x: Value, step: Step) -> Value:
    """The root of the unbiased moving average of x², with β2, kept from zero by eps."""
    beta, eps = step.hyper("betas")[1], step.hyper("eps")
    # The usual correction holds only for a constant β2.
    corrected = step.enabled("debiased") or step.enabled("palm")
    weight = _debiased(beta, step.count) if corrected else beta
    square = step.average("exp_avg_sq", x * x, weight, kind="square")
    if step.enabled("amsgrad"):
        peak = step.state("max_exp_avg_sq", kind="square")
        peak.value = square = maximum(peak.value, square)
    if corrected:
        return _guarded_root(square, step)
    correction = sqrt(1 - beta**step.count)
    return (sqrt(square) + eps * correction) / correction


def is_first_step(step: Step) -> Value:
    """The condition that the parameter has had no gradient before."""
    started = step.state("started", kind="scalar")
    first = started.value == 0
    started.value = 1
    return first


def nan_unless_finite(x: Value) -> Value:
    """Zero otherwise. Added to a bounded update, it shows what would stay hidden in the state."""
    return x * 0


def sit_out(first: Value, update: Value, step: Step) -> None:
    """Leave the parameter alone on a step that only prepares, unless the gradient is not finite."""
    step.skip(where(first, nan_unless_finite(update), 1) == 0)


def normalize_by_rms(update: Value, step: Step) -> Value:
    """g / √v̂: Adam without momentum."""
    return update / root_mean_square(update, step)


def adam(update: Value, step: Step) -> Value:
    """m̂ / √v̂ (Kingma and Ba, arXiv 1412.6980). Reads `betas`, `eps` and `amsgrad`."""
    return first_moment(update, step) / root_mean_square(update, step)


def laprop(update: Value, step: Step) -> Value:
    """The momentum of g / √v̂ (Ziyin, Wang and Ueda, arXiv 2002.04839)."""
    return first_moment(normalize_by_rms(update, step), step)


def unscaled_adam(update: Value, step: Step) -> Value:
    """LaProp's direction, scaled back by √v̂ to the size of the gradient."""
    root = root_mean_square(update, step)
    return first_moment(update / root, step) * root


def nadam(update: Value, step: Step) -> Value:
    """Adam with Nesterov momentum (Dozat, 2016). Also reads `momentum_decay`."""
    beta, decay = step.hyper("betas")[0], step.hyper("momentum_decay")
    now, then = (beta * (1 - 0.5 * 0.96 ** (t * decay)) for t in (step.count, step.count + 1))
    product = step.state("mu_product", kind="scalar", init=1.0)
    product.value *= now
    mean = step.average("exp_avg", update, beta)
    ahead = update * ((1 - now) / (1 - product.value)) + mean * (then / (1 - product.value * then))
    return ahead / root_mean_square(update, step)


def radam(update: Value, step: Step) -> Value:
    """Adam that trusts v only once its variance is small (Liu et al., arXiv 1908.03265)."""
    beta, count = step.hyper("betas")[1], step.count
    mean = first_moment(update, step)
    weight, correction = beta, sqrt(1 - beta**count)
    if step.enabled("palm"):  # That correction holds only for a constant β2.
        weight, correction = _debiased(beta, count), 1  # type: ignore[assignment]
    square = step.average("exp_avg_sq", update * update, weight, kind="square")
    limit = 2 / (1 - beta) - 1
    length = limit - 2 * count * beta**count / (1 - beta**count)
    rectifier = sqrt((length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length))
    adaptive = mean / _guarded_root(square, step) * (rectifier * correction)
    return where(length > 5, adaptive, mean)


def adopt(update: Value, step: Step) -> Value:
    """LaProp that divides by the v of the step before (Taniguchi et al., arXiv 2411.02853).

    The first step only sets v. The t-th after it clips the quotient to ±t^¼, as the paper does,
    since v may still be zero.
    """
    first, count = is_first_step(step), step.count
    square = step.state("exp_avg_sq", kind="square")
    normalized = update / _guarded_root(square.value, step)
    beta = where(first, 0, _debiased(step.hyper("betas")[1], count))
    square.value = square.value * beta + update * update * (1 - beta)
    step.count = maximum(count - 1, 1)
    clipped = clamp(normalized, -(step.count**0.25), step.count**0.25)
    with step.frozen(first):
        direction = first_moment(clipped + nan_unless_finite(update), step)
    step.count = count
    sit_out(first, update, step)
    return direction


def ademamix(update: Value, step: Step) -> Value:
    """Adam plus α times a slow average (Pagliardini, Ablin and Grangier, arXiv 2409.03137).

    Reads three `betas`, `eps`, `alpha`, and optionally `alpha_warmup` and `beta3_warmup`.
    """
    beta1, _, beta3 = step.hyper("betas")
    alpha = step.hyper("alpha")
    if step.enabled("alpha_warmup"):
        alpha *= minimum(step.count / step.hyper("alpha_warmup"), 1)
    if step.enabled("beta3_warmup"):
        progress = step.count / step.hyper("beta3_warmup")
        half_life = _half_life(beta1) * (1 - progress) + _half_life(beta3) * progress
        beta3 = where(progress < 1, exp(math.log(0.5) / half_life), beta3)
    fast, slow = first_moment(update, step), step.average("exp_avg_slow", update, beta3)
    root = root_mean_square(update, step)
    # Once gradients stop, v fades long before the slow average, whose quotient would explode.
    return fast / root + clamp(slow / root, -_SLOW_LIMIT, _SLOW_LIMIT) * alpha


def lion(update: Value, step: Step) -> Value:
    """The sign of a blend of momentum and gradient (Chen et al., arXiv 2302.06675)."""
    beta1, beta2 = step.hyper("betas")
    mean = step.state("exp_avg")
    direction = sign(mean.value * beta1 + update * (1 - beta1)) + nan_unless_finite(update)
    mean.value = mean.value * beta2 + update * (1 - beta2)
    return direction


def momentum(update: Value, step: Step) -> Value:
    """Heavy-ball momentum. Reads `momentum`, and optionally `dampening` and `nesterov`."""
    if not step.enabled("momentum"):
        return update
    beta, weight = step.hyper("momentum"), 1
    if step.enabled("dampening"):
        weight = where(step.count == 1, 1, 1 - step.hyper("dampening"))  # type: ignore[assignment]
    velocity = step.state("momentum_buffer")
    velocity.value = velocity.value * beta + update * weight
    return update + velocity.value * beta if step.enabled("nesterov") else velocity.value


def rmsprop(update: Value, step: Step) -> Value:
    """g over the root of a raw average of g². Reads `alpha`, `eps` and optionally `centered`."""
    alpha = step.hyper("alpha")
    square = step.average("square_avg", update * update, alpha, kind="square")
    if step.enabled("centered"):
        mean = step.average("grad_avg", update, alpha)
        square = maximum(square - mean * mean, 0)  # Rounding can leave it just below.
    return update / _guarded_root(square, step)


def adagrad(update: Value, step: Step) -> Value:
    """g over the root of the sum of all g² so far (Duchi, Hazan and Singer, 2011).

    Reads `eps`, and optionally `lr_decay` and `initial_accumulator_value`.
    """
    total = step.state("sum", kind="square", init=step.option("initial_accumulator_value") or 0.0)
    total.value += update * update
    if step.enabled("lr_decay"):
        step.lr /= 1 + (step.count - 1) * step.hyper("lr_decay")
    return update / _guarded_root(total.value, step)


def adadelta(update: Value, step: Step) -> Value:
    """g times the size of past updates, over that of gradients (Zeiler, arXiv 1212.5701).

    Reads `rho` and `eps`.
    """
    rho, eps = step.hyper("rho"), step.hyper("eps")
    square = step.average("square_avg", update * update, rho, kind="square")
    past = step.state("acc_delta", kind="square")
    delta = update * sqrt(past.value + eps) / sqrt(square + eps)
    past.value = past.value * rho + delta * delta * (1 - rho)
    return delta


def adamax(update: Value, step: Step) -> Value:
    """m̂ over a fading maximum of |g| (Kingma and Ba, arXiv 1412.6980). Reads `betas` and `eps`."""
    mean = first_moment(update, step)
    peak = step.state("exp_inf", kind="square")
    peak.value = maximum(peak.value * step.hyper("betas")[1], abs(update) + step.hyper("eps"))
    return mean / peak.value


def rprop(update: Value, step: Step) -> Value:
    """The sign of g, times a length that grows while that sign lasts (Riedmiller and Braun, 1993).

    Reads `etas` and `step_sizes`. The lengths start at lr, and take its place from then on.
    """
    shrink, grow = step.hyper("etas")
    last, length = step.state("prev"), step.state("step_size", kind="square")
    agreement = update * last.value
    factor = where(agreement > 0, grow, where(agreement < 0, shrink, 1))
    before = where(step.count == 1, step.lr, length.value)
    length.value = clamp(before * factor, *step.hyper("step_sizes"))
    # After a turn the element rests, and the zero keeps its next step from shrinking again.
    last.value = where(agreement < 0, 0, update)
    step.lr = Value(ONE)
    return sign(last.value) * length.value


def _debiased(beta: Value, count: Value) -> Value:
    """The β with which a moving average stays unbiased from its first step."""
    return 1 - (1 - beta) / (1 - beta**count)


def _guarded_root(square: Value, step: Step) -> Value:
    eps = step.hyper("eps")
    return maximum(sqrt(square), eps) if step.enabled("debiased") else sqrt(square) + eps


def _half_life(beta: Value) -> Value:
    return math.log(0.5) / log(beta + 1e-8)
