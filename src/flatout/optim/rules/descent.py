"""Weight decay, and the rules that end a chain by moving the parameter."""

import torch
from torch import Tensor

from flatout.optim.compiler.graph import Value, maximum, norm, signbit, where
from flatout.optim.compiler.tracing import State, Step, rounded_to_nearest
from flatout.optim.rules.geometry import norm_of_difference


def descend(update: Value, step: Step) -> Value:
    """p ← p(1 − ηλ) − ηu."""
    step.param = _descended(step.param, update, step)
    return update


def coupled_weight_decay(update: Value, step: Step) -> Value:
    """Add λp to the update here, in place of the decay that `descend` would apply."""
    if step.enabled("weight_decay"):
        decayed = update + step.param * step.hyper("weight_decay")
        update = _where_decay_acts(step.param, update, step, decayed, update)
    step.override("weight_decay", 0)
    return update


def decay_unless_decoupled(update: Value, step: Step) -> Value:
    return update if step.enabled("decoupled_weight_decay") else coupled_weight_decay(update, step)


def corrected_weight_decay(update: Value, step: Step) -> Value:
    """Scale λ by η / `max_lr` (Defazio, arXiv 2506.02285)."""
    step.override("weight_decay", step.hyper("weight_decay") * step.lr / step.hyper("max_lr"))
    return update


def averaged_descent(update: Value, step: Step) -> Value:
    """Descend at a falling rate, and average the weights after step `t0` (Polyak and Juditsky).

    Also reads `lambd` and `alpha`. As in torch, each step sets the rate and the share of the next.
    """
    lr, lambd = step.lr, step.hyper("lambd")
    rate, share = step.state("eta", kind="scalar"), step.state("mu", kind="scalar", init=1.0)
    step.lr = where(step.count == 1, lr, rate.value)
    step.param = _descended(step.param * (1 - lambd * step.lr), update, step)
    mean = step.state("ax", kind="weights")
    blended = mean.value + (step.param - mean.value) * share.value
    mean.value = where(share.value == 1, step.param, blended)
    rate.value = lr / (1 + lambd * lr * step.count) ** step.hyper("alpha")
    share.value = 1 / maximum(step.count - step.hyper("t0"), 1)
    return update


def schedule_free(update: Value, step: Step) -> Value:
    """Descend with z, and hold p between z and its running average (arXiv 2405.15682).

    Reads `betas`, `r` and `weight_lr_power`.
    """
    weight = abs(step.lr) ** step.hyper("weight_lr_power") * step.count ** step.hyper("r")
    weights = step.state("weight_sum", kind="scalar")
    weights.value += weight
    share = where(weights.value > 0, weight / weights.value, 0)
    # p = (1 − β)z + βx held with the last step's β, which a scheduler may since have moved.
    beta = step.hyper("betas")[0]
    last_beta = step.state("interpolation", kind="scalar", optional=True)
    kept = (1 - share) * where(last_beta.value > 0, beta / last_beta.value, 1)
    last_beta.value = beta
    offset, lag = _offset_to_z(step), step.lr * beta * (1 - share)
    moved = step.param + offset.value * (1 - kept) + update * (lag - step.lr)
    _move(step, moved, offset, offset.value * kept - update * lag)
    return update


def momentum_sam(update: Value, step: Step) -> Value:
    """Descend with z, and hold p `sam_step_size` further along the update (arXiv 2401.12033)."""
    offset = _offset_to_z(step)
    ahead = update * (step.hyper("sam_step_size") / maximum(norm(update), 1e-8))
    _move(step, _descended(step.param + offset.value, update, step) - ahead, offset, ahead)
    return update


def no_offset(param: Tensor) -> Tensor:
    return torch.zeros_like(param)


def _offset_to_z(step: Step) -> State:
    """z − p. Stored as it is, z would be a copy of the weights that undoes any edit of them."""
    return step.state("z", kind="weights", init=no_offset)


def _move(step: Step, param: Value, offset: State, to_z: Value) -> None:
    """What rounding to nearest takes from the weights stays in the offset, so that z keeps it."""
    step.param, stored = param, rounded_to_nearest(param, step)
    offset.value = to_z if stored is param else to_z + (param - stored)


def hyperball(update: Value, step: Step) -> Value:
    """Move by η times the parameter's first norm, and scale back to that norm.

    Weights that were given another norm since the last step keep the new one. Those that start at
    zero have no sphere to stay on, and take the plain step.
    """
    first = step.state("radius", kind="scalar", init=-1.0)  # No norm, so the first step sets it.
    present = norm(step.param)
    was_edited = abs(present - first.value) > first.value * step.measure(_norm_rounding)
    first.value = radius = where(was_edited & (first.value != 0), present, first.value)
    rate = step.lr * where(radius > 0, radius / maximum(norm(update), 1e-12), 1)
    size = maximum(norm_of_difference(step.param, update, rate), 1e-12)
    step.param = (step.param - update * rate) * where(radius > 0, radius / size, 1)
    return update


def _norm_rounding(param: Tensor) -> float:
    """A bound on the relative error of a stored tensor's norm."""
    return max(2 * torch.finfo(param.dtype).eps, 1e-5)


def _descended(weights: Value, update: Value, step: Step) -> Value:
    decayed = weights * (1 - step.lr * step.hyper("weight_decay"))
    return _where_decay_acts(weights, update, step, decayed, weights) - update * step.lr


def _where_decay_acts(
    weights: Value, update: Value, step: Step, decayed: Value, untouched: Value
) -> Value:
    if not step.enabled("cautious_weight_decay"):
        return decayed
    return where(signbit(weights) == signbit(update), decayed, untouched)
