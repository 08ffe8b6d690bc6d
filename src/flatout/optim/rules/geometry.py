"""Rules that turn or resize a whole tensor's update. Each needs sums, and so a further pass."""

from flatout.optim.compiler.graph import Value, maximum, norm, sign, sqrt, sum_of, where
from flatout.optim.compiler.tracing import Step
from flatout.optim.rules.moments import adam, is_first_step, sit_out

_LEAST_GRAFTED_NORM = 1e-6


def graft(size: Value, direction: Value) -> Value:
    """`direction`, scaled to the norm of `size`. It suits `branch` as a `merge`."""
    return direction * (norm(size) / maximum(norm(direction), _LEAST_GRAFTED_NORM))


def norm_of_difference(x: Value, y: Value, factor: Value) -> Value:
    """‖x − factor·y‖, from sums that need not wait for the scalar `factor`.

    Only where they cancel, and would leave noise, does the difference cost a pass of its own.
    """
    squares = sum_of(x * x) + factor * factor * sum_of(y * y)
    derived = squares - 2 * factor * sum_of(x * y)
    cancels, difference = ~(derived * 16 >= squares), x - y * factor
    return sqrt(where(cancels, sum_of(where(cancels, difference * difference, 0)), derived))


def grafted_sign(update: Value, step: Step) -> Value:
    """The update's signs, at the update's norm."""
    return graft(update, sign(update))


def orthogonal_to_param(update: Value, step: Step) -> Value:
    """The part orthogonal to the parameter, at the same norm (arXiv 2501.04697). Reads `eps`."""
    param = step.param
    along = sum_of(update * param) / (sum_of(param * param) + step.hyper("eps"))
    size = maximum(norm_of_difference(update, param, along), _LEAST_GRAFTED_NORM)
    return (update - param * along) * (norm(update) / size)


def suds(update: Value, step: Step) -> Value:
    """Adam in a basis whose first axis tracks the gradients' top direction, by Oja's rule.

    Also reads `precond_lr`. The first step only sets the direction.
    """
    first, count = is_first_step(step), step.count
    top = step.state("top_direction")
    normal = step.is_first_element - top.value
    squared_normal = sum_of(normal * normal)
    strength = where(squared_normal > 1e-24, 2 / squared_normal, 0)

    def reflect(x: Value) -> Value:
        return x - normal * (sum_of(x * normal) * strength)

    step.count = maximum(count - 1, 1)
    with step.frozen(first):
        direction = reflect(adam(reflect(update), step))
    step.count = count
    sit_out(first, update, step)

    overlap, rate = sum_of(update * top.value), step.hyper("precond_lr")
    kept, gained = where(first, 0, 1 - rate * overlap**2), where(first, 1, rate * overlap)
    # Scaled by the larger term first, since the overlap's square can leave fp32's range.
    size = maximum(maximum(abs(kept), abs(gained) * norm(update)), 1e-30)
    moved = top.value * (kept / size) + update * (gained / size)
    top.value = moved / maximum(sqrt(sum_of(moved * moved)), 1e-12)
    return direction
