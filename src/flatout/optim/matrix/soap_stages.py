"""Stages that carry an update into its gradients' eigenbases and back, and keep those fresh."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack
from flatout.optim.matrix import axes, eigenbases, probes
from flatout.optim.matrix.blocks import Region, Shape, regions
from flatout.optim.matrix.eigenbases import ByAxis
from flatout.optim.matrix.factorizations import eigenbasis
from flatout.optim.matrix.preconditioner import Blocks, Entry, Group, Preconditioner, advance
from flatout.optim.matrix.schedules import Probability, logarithmic_probability
from flatout.optim.matrix.workspace import MatrixStage, buffer, replay

_LEAST_SHIFT = 1e-8
_REFRESH = "refresh"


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

    def rotates(self, stack: Stack) -> bool:
        return any(blocks.by_axis("basis") for blocks in self.blocks(stack))

    def leave(self, stack: Stack, x: Tensor, refresh: bool) -> Tensor:
        """Rotate `x`, and tell the `RotationBack` what to do."""
        if self.rotates(stack):
            replay(stack, _rotate, self.blocks(stack), x)
        stack.shared[_REFRESH] = refresh
        return x


@dataclass(frozen=True)
class RotationBack(MatrixStage):
    """Undoes `rotation`. A refresh carries the named state over into the new bases."""

    rotation: Rotation
    means: tuple[str, ...]
    squares: tuple[str, ...] = ()

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        further_moments = len(self.means) + len(self.squares) - 1
        return self.rotation.scratch_bytes(param, group) + 4 * further_moments * param.numel()

    def allocate(self, stack: Stack, index: int, dtype: torch.dtype) -> Tensor:
        return buffer(stack, 1, dtype)  # The pass that fills this is reading slot 0.

    def __call__(self, stack: Stack, x: Tensor) -> Tensor:
        if not self.rotation.rotates(stack):
            return x
        regions = self.rotation.blocks(stack)
        replay(stack, _rotate_back, regions, x)
        if not stack.shared[_REFRESH]:
            return x
        names = (*self.means, *self.squares)
        moments = tuple(
            buffer(stack, slot, stack.dtype).copy_(stack.read(name))
            for slot, name in zip((0, 2, 3), names, strict=False)
        )
        means, squares = moments[: len(self.means)], moments[len(self.means) :]
        shift = self.rotation.least_shift(stack.group)
        replay(stack, _refresh, regions, self.rotation.next_basis, shift, means, squares)
        for name, moment in zip(names, moments, strict=True):
            stack.write(name, moment)
        return x


@dataclass(frozen=True)
class ShampooRotation(Rotation):
    """The bases are those of moving averages of the input's Gram matrices.

    The averages are stored without bias correction; `weight` is what they must be divided by.
    """

    kl: bool = False
    heavy: bool = False

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        limit = group["max_precond_dim"]
        return regions(shape, limit, merge=group["merge_dims"], split=group["split"], squeeze=False)

    def entries(self, block: Shape, group: Group) -> list[Entry]:
        entries = [Entry("weight", None, ())] if self.kl else []
        if len(block) > 1 or group["precondition_1d"]:
            for axis, side in enumerate(block):
                if 1 < side <= group["max_precond_dim"]:
                    entries += (Entry(name, axis, (side, side)) for name in ("factor", "basis"))
        return entries

    def probability(self, group: Group) -> Probability:
        if not group["use_precond_schedule"]:
            return 1 / group["precondition_frequency"]
        scale, power = group["precond_scheduler"]
        return functools.partial(logarithmic_probability, scale=scale, power=power)

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        return 4 * ((3 + self.kl) * param.numel() + 4 * self.largest_state(param, group))

    def next_basis(self, blocks: Blocks, axis: int, least_shift: float) -> Tensor:
        factor, basis = blocks.tensors["factor", axis], blocks.tensors["basis", axis]
        return eigenbases.shifted_power_step(factor, basis, least_shift)

    def least_shift(self, group: Group) -> float:
        return float(group["eps"]) if self.kl else _LEAST_SHIFT

    def whitening(self, group: Group) -> Whitening | None:
        return Whitening(float(group["eps"]), drop_small=self.heavy) if self.kl else None

    def __call__(self, stack: Stack, x: Tensor) -> Tensor:
        regions, beta = self.blocks(stack), stack.group["shampoo_beta"]
        fresh, due = advance(stack, self.probability(stack.group))
        running = len(fresh) < len(x)
        if running and self.rotates(stack):
            replay(stack, _observe, regions, x, beta, self.whitening(stack.group))
        for member in fresh:
            own = tuple(blocks.of(member).cleared() for blocks in regions)
            _observe(own, x[member : member + 1], beta, None)
            for blocks in own:
                for axis, basis in blocks.by_axis("basis").items():
                    basis.copy_(eigenbasis(blocks.tensors["factor", axis]).mT)
        return self.leave(stack, x, due and running)


@dataclass(frozen=True)
class KLShampooStage(ShampooRotation):
    """Multiplies its first input by the inverse square roots of KL averages of the second."""

    kl: bool = True

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        return super().scratch_bytes(param, group) + 8 * param.numel()

    def __call__(self, stack: Stack, momentum: Tensor, x: Tensor) -> Tensor:  # type: ignore[override]
        group, regions, draws = stack.group, self.blocks(stack), probes.draws_of(stack)
        beta = group["shampoo_beta"]
        fresh, due = advance(stack, self.probability(group))
        if len(fresh) < len(x):
            settings = (beta, self.whitening(group), group["dampening"])
            replay(stack, _kl_shampoo, regions, momentum, x, draws, *settings)
            if due and self.rotates(stack):
                replay(stack, _refresh, regions, self.next_basis, self.least_shift(group), (), ())
        for member in fresh:  # Last, because the lines above work on whole stacks.
            torch.mul(x[member], 0, out=momentum[member])  # Zeros, unless there is a NaN.
            draws.counts[member].zero_()
            for blocks in regions:
                _start_at_identity(blocks.of(member).cleared(), beta, group["init_factor"])
        return momentum


def _start_at_identity(blocks: Blocks, beta: float, factor: float) -> None:
    blocks["weight"].fill_(1 - beta)
    for name, diagonal in (("basis", 1), ("factor", (1 - beta) * factor)):
        for matrices in blocks.by_axis(name).values():
            matrices.diagonal(dim1=1, dim2=2).fill_(diagonal)


def _rotate(regions: Sequence[Blocks], x: Tensor, *, back: bool = False) -> None:
    for blocks in regions:
        with blocks.region.edit(x) as values:
            eigenbases.rotate(values, blocks.by_axis("basis"), back=back)


_rotate_back = functools.partial(_rotate, back=True)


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
                eigenbases.change_basis(
                    basis, next_basis(blocks, axis, least_shift), axis, *moments
                )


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
            eigenbases.rotate(update, bases)
            _whiten(blocks, update, values, kl.eps)
            eigenbases.rotate(update, bases, back=True)
        _average(blocks, blocks.region.read(x), values, beta, kl)
        axes.balance(blocks.by_axis("factor").values())


def _whiten(blocks: Blocks, momentum: Tensor, values: ByAxis, eps: float) -> None:
    """Divide a rotated momentum by the roots of `values`, first raising those that are too low.

    The factors have not seen this step's gradient. After a run of zeros they have decayed, and the
    quotient would be huge. But no mean exceeds its root mean square, so each eigenvalue is at least
    the momentum's own. While the factors' weight is small, that bound is loosened with it.
    """
    weight, is_kl = blocks["weight"][:, None], _is_matrix(blocks)
    if not is_kl:  # Each factor is a plain Gram matrix.
        for axis, along in values.items():
            along.clamp_min_(axes.gram_diagonal(momentum, axis).nan_to_num_() * weight)
    for axis, along in values.items():
        axes.multiply(momentum, axis, along.clamp_min(eps).rsqrt())
    # A white slice has a mean square of 1. Three Gram matrices overshoot that on small gradients.
    for axis, along in values.items():
        mean_square = axes.gram_diagonal(momentum, axis) * (along.numel() / momentum.numel())
        excess = (mean_square.nan_to_num_() * weight).clamp_min_(1)
        axes.multiply(momentum, axis, excess.rsqrt())
        if is_kl:  # The other factor is about to average the gradient as this one whitens it.
            torch.where(excess > 1, along.clamp_min(eps) * excess, along, out=along)


def _average(blocks: Blocks, x: Tensor, values: ByAxis, beta: float, kl: Whitening | None) -> None:
    factors = blocks.by_axis("factor")
    if kl and _is_matrix(blocks):
        inverses = {
            axis: torch.where(along > kl.eps, 1 / along, 0 if kl.drop_small else 1 / kl.eps)
            for axis, along in values.items()
        }
        eigenbases.average_whitened_grams(factors, blocks.by_axis("basis"), inverses, x, beta)
    else:
        for axis, factor in factors.items():
            eigenbases.average_gram(factor, x, axis, beta)
    if ("weight", None) in blocks.tensors:
        blocks["weight"].mul_(beta).add_(1 - beta)


def _is_matrix(blocks: Blocks) -> bool:
    """Whether the KL update applies: two axes, each with a factor."""
    return len(blocks.region.shape) == len(blocks.by_axis("factor")) == 2


def _eigenvalues(blocks: Blocks) -> ByAxis:
    return {
        axis: eigenbases.eigenvalues(factor, blocks.tensors["basis", axis])
        / blocks["weight"][:, None]
        for axis, factor in blocks.by_axis("factor").items()
    }
