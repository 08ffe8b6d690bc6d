"""The rules behind the options that every optimizer takes. Each does nothing unless asked."""

import torch

from flatout.optim.compiler.graph import Value, maximum, minimum, signbit, sqrt, sum_of, where
from flatout.optim.compiler.tracing import Step, final_param
from flatout.optim.rules.moments import nan_unless_finite


def schedules(update: Value, step: Step) -> Value:
    """Warm-up, and PaLM's β2 = 1 − t^−`beta2_scale` (arXiv 2204.02311)."""
    step.lr *= step.count / maximum(step.count, step.hyper("warmup_steps") + 1)
    if step.enabled("palm"):
        beta2 = 1 - step.count ** -step.hyper("beta2_scale")
        if step.enabled("betas"):
            beta1, _, *others = step.hyper("betas")
            step.override("betas", (beta1, beta2, *others))
        else:
            step.override("alpha", beta2)
    return update


def prepare_gradient(grad: Value, step: Step) -> Value:
    """Unscale, flip for `maximize`, clip to `max_grad_norm`, and reduce variance by MARS."""
    if step.enabled("grad_scale"):
        grad /= step.hyper("grad_scale")
    if step.enabled("maximize"):
        grad = -grad
    if step.enabled("max_grad_norm"):
        size = sqrt(step.total(grad * grad, over="optimizer", name="grad_norm"))
        grad *= minimum(step.hyper("max_grad_norm") / (size + 1e-6), 1)
    if step.enabled("mars"):
        grad = _mars(grad, step)
    step.grad = grad
    return grad


def caution(update: Value, step: Step) -> Value:
    """Drop what points against the gradient, and scale up the rest (arXiv 2411.16085)."""
    if not step.enabled("caution"):
        return update
    agrees = signbit(update) == signbit(step.grad)
    kept = where(agrees, update, abs(nan_unless_finite(update)))  # Decay reads the sign of zero.
    return kept * (step.numel / maximum(sum_of(agrees), 1))


def average_weights(update: Value, step: Step) -> Value:
    """Keep a moving average of the parameter, which starts at its first value."""
    if step.enabled("ema_decay"):
        average = step.state("ema", kind="weights", init=torch.clone, optional=True)
        average.value += (final_param(step) - average.value) * (1 - step.hyper("ema_decay"))
    return update


def first_beta(step: Step) -> Value:
    if step.enabled("betas"):
        return step.hyper("betas")[0]
    return step.hyper("beta" if step.option("beta") is not None else "momentum")


def _mars(grad: Value, step: Step) -> Value:
    """g + γ·β1/(1 − β1)·(g − the last g) (Yuan et al., arXiv 2411.10438)."""
    beta = first_beta(step)
    previous = step.state("previous_grad", optional=True)
    change = grad - previous.value
    previous.value = grad
    return grad + change * (step.hyper("mars_gamma") * beta / (1 - beta))
