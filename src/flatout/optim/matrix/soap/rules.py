"""SOAP's rules, and the stages that carry an update into its gradients' eigenbases and back.

A rule is traced once. On each step its first stage averages the Gram matrices and rotates, a fused
pass runs the inner optimizer, and `RotationBack` rotates back and now and then refreshes the bases.
Factors and bases are kept in dicts by axis, and a basis holds its vectors in rows.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack
from flatout.optim.linalg.factorizations import eigenbasis, eigenvalues, shifted_power_step
from flatout.optim.linalg.products import (
    balance,
    gram,
    gram_diagonal,
    multiply_along,
    multiply_axes,
    product,
)
from flatout.optim.matrix import probes
from flatout.optim.matrix.preconditioner import (
    Blocks,
    Group,
    Preconditioner,
    Probability,
    Region,
    Shape,
    StackedState,
    StateSpec,
    advance,
    regions,
)
from flatout.optim.matrix.workspace import MatrixStage, buffer, replay
from flatout.optim.rules import Rule, Step, Value, maximum, where
from flatout.optim.rules.moments import is_first_step

ByAxis = dict[int, Tensor]

TWO_MEANS = ("exp_avg", "exp_avg_slow")  # AdEMAMix's.
_LEAST_SHIFT = 1e-8


def in_eigenbasis(
    inner: Rule, back: RotationBack, step: Step, *inputs: Value, counts_first_step: bool = False
) -> Value:
    """Run `inner` on the rotated update. The first step only finds the bases."""
    rotated = step._whole(back.rotation, *inputs)
    count, is_first = step.count, is_first_step(step)
    if not counts_first_step:
        step.count = maximum(count - 1, 1)
    with step.frozen(is_first):
        direction = inner(rotated, step)
    step.count = count
    direction = where(is_first, rotated - rotated, direction)  # Zeros, unless there is a NaN.
    return _skipped_where(is_first, step._whole(back, direction), step)


def _skipped_where(is_first: Value, direction: Value, step: Step) -> Value:
    """Skip the first step, whose direction is zero. It stores no moment, so a NaN must pass."""
    step.skip(where(is_first, direction, 1) == 0)
    return direction


@dataclass(frozen=True)
class SoapRule:
    """`inner` in the eigenbases of Shampoo's factors.

    Attributes:
        means: The first moments of `inner`, which a refresh rotates.
        kl: Average the factors as KL-Shampoo does.
        heavy: A refresh carries the second moment over too, and the KL update drops eigenvalues
            under `eps`.
    """

    inner: Rule
    means: tuple[str, ...] = ("exp_avg",)
    kl: bool = False
    heavy: bool = False

    def __call__(self, update: Value, step: Step) -> Value:
        rotation = ShampooRotation(kl=self.kl, heavy=self.heavy)
        back = RotationBack(rotation, self.means, ("exp_avg_sq",) if self.heavy else ())
        return in_eigenbasis(self.inner, back, step, update)


@dataclass(frozen=True)
class KLShampooRule:
    heavy: bool = False

    def __call__(self, update: Value, step: Step) -> Value:
        is_first = is_first_step(step)
        with step.frozen(is_first):
            momentum = step.average("exp_avg", update, step.hyper("betas")[0])
        direction = step._whole(KLShampooStage(heavy=self.heavy), momentum, update)
        return _skipped_where(is_first, direction, step)


class Whitening(NamedTuple):
    """How the KL update (arXiv 2509.03378) inverts eigenvalues: floored at `eps`, or dropped."""

    eps: float
    drop_small: bool


class Rotation(Preconditioner):
    """Rotates its input into the state `basis`. A `RotationBack` follows, and refreshes that."""

    def next_basis(self, blocks: Blocks, axis: int, least_shift: float) -> Tensor:
        raise NotImplementedError

    def least_shift(self, group: Group) -> float:
        return _LEAST_SHIFT

    def rotated(self, stack: Stack, state: StackedState, x: Tensor, *, refresh: bool) -> Tensor:
        """Rotate `x`, and leave word for the `RotationBack` whether to refresh."""
        if state.has_bases:
            replay(stack, _rotate, state.regions, x)
        state.refresh_due = refresh
        return x


@dataclass(frozen=True)
class RotationBack(MatrixStage):
    """Undoes `rotation`. A refresh carries the named state over into the new bases."""

    rotation: Rotation
    means: tuple[str, ...]
    squares: tuple[str, ...] = ()

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        further_moments = max(len(self.means) + len(self.squares) - 1, 0)
        return self.rotation.scratch_bytes(param, group) + 4 * further_moments * param.numel()

    def allocate(self, stack: Stack, index: int, dtype: torch.dtype) -> Tensor:
        return buffer(stack, 1, dtype)  # The pass that fills this is reading slot 0.

    def __call__(self, stack: Stack, x: Tensor) -> Tensor:
        state = stack.derived(self.rotation.stacked_state)
        if not state.has_bases:
            return x
        replay(stack, _rotate_back, state.regions, x)
        if not state.refresh_due:
            return x
        names = (*self.means, *self.squares)
        moments = tuple(
            buffer(stack, slot, stack.dtype).copy_(stack.read(name))
            for slot, name in zip((0, 2, 3), names, strict=False)
        )
        means, squares = moments[: len(self.means)], moments[len(self.means) :]
        shift = self.rotation.least_shift(stack.group)
        replay(stack, _refresh, state.regions, self.rotation.next_basis, shift, means, squares)
        for name, moment in zip(names, moments, strict=True):
            stack.write(name, moment)
        return x


@dataclass(frozen=True)
class ShampooRotation(Rotation):
    """The bases are those of moving averages of the last input's Gram matrices.

    The averages are stored without bias correction; `weight` is what they must be divided by.
    """

    kl: bool = False
    heavy: bool = False

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        limit = group["max_precond_dim"]
        return regions(shape, limit, merge=group["merge_dims"], split=group["split"], squeeze=False)

    def specs(self, block: Shape, group: Group) -> list[StateSpec]:
        specs = [StateSpec("weight", None, ())] if self.kl else []
        if len(block) > 1 or group["precondition_1d"]:
            for axis, side in enumerate(block):
                if 1 < side <= group["max_precond_dim"]:
                    specs += (StateSpec(name, axis, (side, side)) for name in ("factor", "basis"))
        return specs

    def probability(self, group: Group) -> Probability:
        if not group["use_precond_schedule"]:
            return 1 / group["precondition_frequency"]
        scale, power = group["precond_scheduler"]
        return functools.partial(_logarithmic_probability, scale=scale, power=power)

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        return 4 * ((3 + self.kl) * param.numel() + 4 * self.largest_state(param, group))

    def next_basis(self, blocks: Blocks, axis: int, least_shift: float) -> Tensor:
        factor, basis = blocks.tensors["factor", axis], blocks.tensors["basis", axis]
        return shifted_power_step(factor, basis, least_shift)

    def least_shift(self, group: Group) -> float:
        return float(group["eps"]) if self.kl else _LEAST_SHIFT

    def whitening(self, group: Group) -> Whitening | None:
        return Whitening(float(group["eps"]), drop_small=self.heavy) if self.kl else None

    def __call__(self, stack: Stack, x: Tensor, *other: Tensor) -> Tensor:
        state, sample = stack.derived(self.stacked_state), other[0] if other else x
        regions, beta = state.regions, stack.group["shampoo_beta"]
        fresh, due = advance(stack, self.probability(stack.group))
        running = len(fresh) < len(x)
        if running and state.has_bases:
            replay(stack, _observe, regions, sample, beta, self.whitening(stack.group))
        for member in fresh:
            own = tuple(blocks.of(member).cleared() for blocks in regions)
            _observe(own, sample[member : member + 1], beta, None)
            for blocks in own:
                for axis, basis in blocks.by_axis("basis").items():
                    basis.copy_(eigenbasis(blocks.tensors["factor", axis]).mT)
        return self.rotated(stack, state, x, refresh=due and running)


@dataclass(frozen=True)
class KLShampooStage(ShampooRotation):
    """Multiplies its first input by the inverse square roots of KL averages of the second."""

    kl: bool = True

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        return super().scratch_bytes(param, group) + 8 * param.numel()

    def __call__(self, stack: Stack, momentum: Tensor, x: Tensor) -> Tensor:  # type: ignore[override]
        state, draws = stack.derived(self.stacked_state), stack.derived(probes.draws_of)
        group, regions, beta = stack.group, state.regions, stack.group["shampoo_beta"]
        fresh, due = advance(stack, self.probability(group))
        if len(fresh) < len(x):
            settings = (beta, self.whitening(group), group["dampening"])
            replay(stack, _kl_shampoo, regions, momentum, x, draws, *settings)
            if due and state.has_bases:
                replay(stack, _refresh, regions, self.next_basis, self.least_shift(group), (), ())
        for member in fresh:  # Last, because the lines above work on whole stacks.
            torch.mul(x[member], 0, out=momentum[member])  # Zeros, unless there is a NaN.
            draws.counts[member].zero_()
            for blocks in regions:
                _start_at_identity(blocks.of(member).cleared(), beta, group["init_factor"])
        return momentum


def _logarithmic_probability(step: int, scale: float, power: float) -> float:
    """The optional schedule, 1 / (1 + log₁₀(step^scale)^power)."""
    return 1 / (1 + (scale * math.log10(step)) ** power)


def _start_at_identity(blocks: Blocks, beta: float, factor: float) -> None:
    blocks["weight"].fill_(1 - beta)
    for name, diagonal in (("basis", 1), ("factor", (1 - beta) * factor)):
        for matrices in blocks.by_axis(name).values():
            matrices.diagonal(dim1=1, dim2=2).fill_(diagonal)


def _rotate(regions: Sequence[Blocks], x: Tensor, *, back: bool = False) -> None:
    for blocks in regions:
        with blocks.region.edit(x) as values:
            _rotate_blocks(values, blocks.by_axis("basis"), back=back)


_rotate_back = functools.partial(_rotate, back=True)


def _rotate_blocks(blocks: Tensor, bases: ByAxis, *, back: bool = False) -> None:
    multiply_axes(blocks, {axis: basis.mT if back else basis for axis, basis in bases.items()})


def _refresh(
    regions: Sequence[Blocks],
    next_basis: Callable[[Blocks, int, float], Tensor],
    least_shift: float,
    means: Sequence[Tensor],
    squares: Sequence[Tensor],
) -> None:
    for blocks in regions:
        with ExitStack() as edits:
            moments = [
                [edits.enter_context(blocks.region.edit(moment)) for moment in kind]
                for kind in (means, squares)
            ]
            for axis, basis in blocks.by_axis("basis").items():
                _change_basis(basis, next_basis(blocks, axis, least_shift), axis, *moments)


def _change_basis(
    basis: Tensor, new: Tensor, axis: int, means: Sequence[Tensor], squares: Sequence[Tensor]
) -> None:
    """Replace `basis`, and carry along the first and second moments that are expressed in it."""
    if means or squares:
        transition = product(new, basis.mT)
        for mean in means:
            multiply_along(mean, axis, transition)
        for square in squares:
            square.clamp_max_(torch.finfo(square.dtype).max / 4)  # Infinity times zero is NaN.
            multiply_along(square, axis, transition.square())
    basis.copy_(new)


def _observe(regions: Sequence[Blocks], x: Tensor, beta: float, kl: Whitening | None) -> None:
    for blocks in regions:
        values = _eigenvalues(blocks) if kl and _is_matrix(blocks) else {}
        _average(blocks, blocks.region.read(x), values, beta, kl)


def _kl_shampoo(
    regions: Sequence[Blocks],
    momentum: Tensor,
    x: Tensor,
    draws: probes.Draws,
    beta: float,
    kl: Whitening,
    dampening: float,
) -> None:
    if dampening:
        x = probes.dampen(x, draws, dampening)[1]
    for blocks in regions:
        bases, values = blocks.by_axis("basis"), _eigenvalues(blocks)
        with blocks.region.edit(momentum) as update:
            _rotate_blocks(update, bases)
            _whiten(blocks, update, values, kl.eps)
            _rotate_blocks(update, bases, back=True)
        _average(blocks, blocks.region.read(x), values, beta, kl)
        balance(blocks.by_axis("factor").values())


def _whiten(blocks: Blocks, momentum: Tensor, values: ByAxis, eps: float) -> None:
    """Divide a rotated momentum by the roots of `values`, first raising those that are too low.

    The factors have not seen this step's gradient. After a run of zeros they have decayed, and the
    quotient would be huge. But no mean exceeds its root mean square, so each eigenvalue is at least
    the momentum's own. While the factors' weight is small, that bound is loosened with it.
    """
    weight, is_kl = blocks["weight"][:, None], _is_matrix(blocks)
    if not is_kl:  # Each factor is a plain Gram matrix.
        for axis, along in values.items():
            along.clamp_min_(gram_diagonal(momentum, axis).nan_to_num_() * weight)
    for axis, along in values.items():
        multiply_along(momentum, axis, along.clamp_min(eps).rsqrt())
    # A white slice has a mean square of 1. Three Gram matrices overshoot that on small gradients.
    for axis, along in values.items():
        mean_square = gram_diagonal(momentum, axis) * (along.numel() / momentum.numel())
        excess = (mean_square.nan_to_num_() * weight).clamp_min_(1)
        multiply_along(momentum, axis, excess.rsqrt())
        if is_kl:  # The other factor is about to average the gradient as this one whitens it.
            torch.where(excess > 1, along.clamp_min(eps) * excess, along, out=along)


def _average(blocks: Blocks, x: Tensor, values: ByAxis, beta: float, kl: Whitening | None) -> None:
    factors = blocks.by_axis("factor")
    if kl and _is_matrix(blocks):
        inverses = {
            axis: torch.where(along > kl.eps, 1 / along, 0 if kl.drop_small else 1 / kl.eps)
            for axis, along in values.items()
        }
        _average_whitened_grams(factors, blocks.by_axis("basis"), inverses, x, beta)
    else:
        for axis, factor in factors.items():
            _average_gram(factor, x, axis, beta)
    if ("weight", None) in blocks.tensors:
        blocks["weight"].mul_(beta).add_(1 - beta)


def _average_gram(factor: Tensor, blocks: Tensor, axis: int, beta: float) -> None:
    gram(blocks, axis, out=factor, alpha=1 - beta, addend=factor, beta=beta, keep_finite=True)


def _average_whitened_grams(
    factors: ByAxis, bases: ByAxis, inverse_eigenvalues: ByAxis, blocks: Tensor, beta: float
) -> None:
    """The KL update of a matrix's two factors: each sees the gradient whitened by the other."""
    for axis, other in ((0, 1), (1, 0)):
        whitened = blocks.clone()
        multiply_along(whitened, other, bases[other])
        side = blocks.shape[other + 1]
        multiply_along(whitened, other, (inverse_eigenvalues[other] / side).sqrt())
        _average_gram(factors[axis], whitened, axis, beta)


def _is_matrix(blocks: Blocks) -> bool:
    """Whether the KL update applies: two axes, each with a factor."""
    return len(blocks.region.shape) == len(blocks.by_axis("factor")) == 2


def _eigenvalues(blocks: Blocks) -> ByAxis:
    return {
        axis: eigenvalues(factor, blocks.tensors["basis", axis]) / blocks["weight"][:, None]
        for axis, factor in blocks.by_axis("factor").items()
    }
