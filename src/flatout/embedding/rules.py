"""The rules of a fused step, in plain PyTorch, and the state that they keep."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn

from flatout.embedding.inputs import is_faulty
from flatout.runtime.precision import working_dtype
from flatout.runtime.private import own_buffers

BETAS = (0.9, 0.999)
SEEDS = 1 << 16
NOISE_STRIDE = 40_503  # SEEDS over the golden ratio, which spreads neighbours' noise most evenly.
SMALLEST_HALF = torch.finfo(torch.float16).smallest_normal

Direction = tuple[Tensor, Sequence[Tensor]]


class Rule(NamedTuple):
    """An update `weight -= lr * direction`.

    Attributes:
        name: Also that of the child module which holds its state.
        direction: Takes the weight, its gradient, the `Step` and its state. Gives the direction
            and the new state, and changes nothing.
        state: For each tensor that it keeps for a core, whether that has a number for each
            `"element"` or for each `"row"`, or just a `"pair"`. A row is the last axis.
        cache_state: The same for the cache's rows, if it differs.
        kernel: What the kernels call it, if they have it.
    """

    name: str
    direction: Callable[..., Direction]
    state: tuple[str, ...] = ()
    cache_state: tuple[str, ...] = ()
    kernel: str = ""


class Step(NamedTuple):
    """What every parameter's update shares, in one fused step.

    Attributes:
        rule: The `kernel` of a `Rule`.
        lr: The learning rate.
        eps: Added to the rule's divisor.
        status: If it is faulty, nothing is updated.
        seed: For 16-bit parameters, an int32 that decides how they are rounded.
        betas: The decay of Adam's averages.
    """

    rule: str
    lr: float | Tensor
    eps: float
    status: Tensor
    seed: Tensor | None
    betas: tuple[float, float] = BETAS

    def rate(self) -> tuple[Tensor | None, float]:
        """`lr` as a kernel takes it: in memory, or else by value."""
        return (None, self.lr) if isinstance(self.lr, float) else (self.lr, 0.0)

    def shares(self) -> tuple[float, float]:
        """The newest gradient's share in each of Adam's averages."""
        return 1 - self.betas[0], 1 - self.betas[1]


def sgd(weight: Tensor, gradient: Tensor, step: Step) -> Direction:
    return gradient, ()


def adagrad(weight: Tensor, gradient: Tensor, step: Step, squares: Tensor) -> Direction:
    squares = squares + squared(gradient, like=squares)
    return over_root(gradient, squares, step.eps), (squares,)


def adam(
    weight: Tensor, gradient: Tensor, step: Step, mean: Tensor, squares: Tensor, totals: Tensor
) -> Direction:
    """`totals` are 1 − β^t. Dense rows with no gradient are left alone, as by `SparseAdam`."""
    first, second = step.shares()
    totals = torch.stack(
        [totals[0] + first * (1 - totals[0]), totals[1] + second * (1 - totals[1])]
    )
    new_mean, new_squares = mean.lerp(gradient, first), squares.lerp(gradient.square(), second)
    direction = over_root(new_mean / totals[0], new_squares / totals[1], step.eps)
    if weight.ndim != 2:
        return direction, (new_mean, new_squares, totals)
    moves = gradient.ne(0).any(1, keepdim=True)
    state = (new_mean.where(moves, mean), new_squares.where(moves, squares), totals)
    return direction.where(moves, 0), state


RULES = {
    rule.name: rule
    for rule in (
        Rule("sgd", sgd, kernel="sgd"),
        Rule("adagrad", adagrad, ("element",), kernel="adagrad"),
        # A train has no rows, and its cores are small, so they keep a sum for each element.
        Rule("rowwise_adagrad", adagrad, ("element",), ("row",), kernel="adagrad"),
        Rule("adam", adam, ("element", "element", "pair"), kernel="adam"),
    )
}


def squared(gradient: Tensor, like: Tensor) -> Tensor:
    """The squares; or each row's mean of them, for a state that has a number a row."""
    return gradient.square() if like.ndim == gradient.ndim else gradient.square().mean(-1)


def over_root(values: Tensor, squares: Tensor, eps: float) -> Tensor:
    divisor = (squares if squares.ndim == values.ndim else squares[..., None]).sqrt() + eps
    return values / divisor.masked_fill(divisor == 0, 1)


def apply_rule(
    rule: Rule, parameter: Tensor, gradient: Tensor, state: Sequence[Tensor], step: Step
) -> None:
    weight = parameter.to(gradient.dtype)
    direction, new_state = rule.direction(weight, gradient, step, *state)
    if parameter.is_cpu and step.seed is None:  # The status can be read, and no copy is needed.
        if not is_faulty(step.status):
            parameter.sub_(direction, alpha=float(step.lr))
            for old, new in zip(state, new_state, strict=True):
                old.copy_(new)
        return
    weight = weight - step.lr * direction
    if step.seed is not None:
        weight = round_stochastically(weight, parameter.dtype, step.seed)
    skips = is_faulty(step.status)
    for old, new in zip([parameter, *state], [weight, *new_state], strict=True):
        old.copy_(torch.where(skips, old, new))


def apply_rule_to_rows(
    rule: Rule, parameter: Tensor, gradient: Tensor, state: Sequence[Tensor], step: Step
) -> None:
    """`apply_rule` for a sparse gradient, which reads and writes only the rows that it lists."""
    gradient = gradient.coalesce()
    rows, totals = gradient.indices()[0], gradient.values()
    kinds = ("element", *(rule.cache_state or rule.state))
    wholes = list(zip((parameter, *state), kinds, strict=True))
    parts = [x if kind == "pair" else x.index_select(0, rows) for x, kind in wholes]
    apply_rule(rule, parts[0], totals, parts[1:], step)
    for (whole, kind), part in zip(wholes, parts, strict=True):
        if kind != "pair":
            whole.index_copy_(0, rows, part)


def round_stochastically(values: Tensor, dtype: torch.dtype, seed: Tensor) -> Tensor:
    """Round float32 `values` up or down to a 16-bit `dtype`, right on average over the seeds.

    Rounding to nearest would lose every update of less than half a unit in the last place.
    """
    index = torch.arange(values.numel(), device=values.device).view(values.shape)
    noise = ((seed + index * NOISE_STRIDE) % SEEDS).int()
    if dtype == torch.bfloat16:
        rounded = ((values.view(torch.int32) + noise) & -0x10000).view(torch.float32)
    else:
        # Subnormal numbers are lifted among the smallest normal ones, which are as far apart.
        lift = (SMALLEST_HALF * (values.abs() < SMALLEST_HALF)).to(values).copysign(values)
        bits = ((values + lift).view(torch.int32) + (noise >> 3)) & -0x2000
        rounded = bits.view(torch.float32) - lift
    return torch.where(values.isnan(), values, rounded).to(dtype)


class State(nn.Module):
    """What a rule keeps for some parameters. It stays in float32 when they are cast to 16 bits."""

    def __init__(self, kinds: Sequence[str], parameters: Iterable[Tensor]) -> None:
        super().__init__()
        self.kinds = tuple(kinds)
        for parameter in parameters:
            shapes = {"element": parameter.shape, "row": parameter.shape[:-1], "pair": (2,)}
            for kind in kinds:
                zeros = parameter.new_zeros(shapes[kind], dtype=working_dtype(parameter.dtype))
                self.register_buffer(str(len(self.tensors())), zeros)

    def tensors(self) -> list[Tensor]:
        """Parameter after parameter."""
        return list(own_buffers(self).values())

    def reset(self) -> None:
        for tensor in self.tensors():
            tensor.zero_()

    def reset_rows(self, rows: Tensor) -> None:
        """For the state of a single parameter."""
        for tensor, kind in zip(self.tensors(), self.kinds, strict=True):
            if kind != "pair":
                tensor[rows] = 0

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_precision(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            narrowed = result.dtype != working_dtype(result.dtype)
            return tensor.to(result.device, torch.float32) if narrowed else result

        super()._apply(keep_precision, recurse)
        return self


def states_in(module: nn.Module) -> list[State]:
    """Those of every rule that the module has had: one that is set again goes on as it was."""
    return [child for child in module.children() if isinstance(child, State)]
