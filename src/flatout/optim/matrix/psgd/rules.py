"""PSGD's rules, and the stages that fit its Kronecker factors and apply them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.optim import rules
from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.linalg import packing
from flatout.optim.linalg.factorizations import eigenbasis, sorted_power_step
from flatout.optim.linalg.products import balance, multiply_axes
from flatout.optim.matrix import probes
from flatout.optim.matrix.preconditioner import (
    Blocks,
    Group,
    Preconditioner,
    Probability,
    Region,
    Shape,
    StateSpec,
    advance,
    regions,
)
from flatout.optim.matrix.psgd import kronecker
from flatout.optim.matrix.psgd.hessian import Pairs
from flatout.optim.matrix.soap.rules import Rotation, RotationBack, in_eigenbasis
from flatout.optim.matrix.workspace import buffer, replay
from flatout.optim.rules import Step, Value, clamp, maximum, rms, sqrt
from flatout.optim.rules.moments import first_moment
from flatout.runtime.precision import wide_dtype

# A white update has entries of size 1.
_LARGEST_ENTRY = 10.0
_LARGEST_RMS = 2.0
_SQUARABLE = (1e-12, 1e12)
_VANISHING_GRADIENT = 1e-8


@dataclass(frozen=True)
class PsgdRule:
    """The momentum, or the gradient, through a stage that preconditions it."""

    stage: Stage

    def __call__(self, update: Value, step: Step) -> Value:
        return step._whole(self.stage, *_with_sample(_momentum(update, step), step))


@dataclass(frozen=True)
class DenseRule:
    """PSGD with dense factors, whose update has no trust region but is held near its white size.

    Q grows while gradients vanish, and takes as long to shrink when they return. Entries are
    clipped before the whole is, so that one row which wakes up does not silence the others.

    Attributes:
        root: Multiply by Q and not by Q'Q. The white size is then the root of the input's.
    """

    root: bool = False

    def __call__(self, update: Value, step: Step) -> Value:
        momentum = _momentum(update, step)
        white = clamp(sqrt(rms(momentum)), *_SQUARABLE) if self.root else 1
        stage = Kronecker(triangular=False, root=self.root)
        update = step._whole(stage, *_with_sample(momentum, step))
        update = clamp(update, -_LARGEST_ENTRY * white, _LARGEST_ENTRY * white)
        return update / maximum(rms(update) / (_LARGEST_RMS * white), 1)


@dataclass(frozen=True)
class LatherRule:
    rotation: KroneckerRotation

    def __call__(self, update: Value, step: Step) -> Value:
        back, inputs = RotationBack(self.rotation, ("exp_avg",)), _with_sample(update, step)
        return in_eigenbasis(rules.adam, back, step, *inputs, counts_first_step=True)


def _momentum(update: Value, step: Step) -> Value:
    return first_moment(update, step) if step.option("exp_avg_input") else update


def _with_sample(update: Value, step: Step) -> tuple[Value, ...]:
    """`update`, and then what the preconditioner is fitted to if that needs its own buffer."""
    if not step.option("momentum_into_precond_update"):
        return update, step.grad
    return (update, update) if step.option("precond_grad_accum") else (update,)


class FitExtras(NamedTuple):
    """What the optimizer passes to its stages for one step, as `Stack.extras`.

    Attributes:
        pairs: Hessian-vector products, if the step has taken any.
        pooled_moments: For some new parameters, the mean fourth power to start from in place of
            their own.
    """

    pairs: Pairs
    pooled_moments: dict[Tensor, Tensor]


_NO_EXTRAS = FitExtras({}, {})  # As in a step inside backward.


class Fit(NamedTuple):
    """What a step fits to: `image`, which is the Hessian times `probe` or else is a gradient."""

    image: Tensor
    probe: Tensor | None
    draws: probes.Draws
    dampening: float
    settings: kronecker.FitSettings


def _annealed_probability(step: int) -> float:
    """PSGD's default: every step for the first thousand, then falling to 3% of them."""
    return max(0.03, 0.999 ** max(step - 1000, 0))


def fit_probability(group: Group) -> Probability:
    given = group["preconditioner_update_probability"]
    return _annealed_probability if given is None else given


def fourth_powers(sample: Tensor) -> Tensor:
    """Their sum, in the device's widest dtype."""
    return torch.linalg.vector_norm(sample, 4, dtype=wide_dtype(sample.device)) ** 4


def initial_scale(stack: Stack, member: int) -> Tensor | float:
    """The factor by which a parameter's Q starts. Gradients that vanish say nothing, and give 1."""
    group, param = stack.group, stack.params[member]
    if group["precond_init_scale"] is not None:
        return group["precond_init_scale"]
    pairs, pooled = stack.extras or _NO_EXTRAS
    sample = pairs[param][1] if param in pairs else stack.grads[member]
    size = (pooled[param] if param in pooled else fourth_powers(sample) / param.numel()) ** 0.25
    power = group["precond_init_scale_power"]
    scale = (group["precond_init_scale_scale"] * size.rsqrt()) ** (0.5 if power is None else power)
    return torch.where(size.isfinite() & (size > _VANISHING_GRADIENT), scale, 1)


def hessian_pair(stack: Stack) -> tuple[Tensor, Tensor] | None:
    pairs, _ = stack.extras or _NO_EXTRAS
    if not pairs or any(param not in pairs for param in stack.params):
        return None
    probe, image = (buffer(stack, slot, stack.dtype) for slot in (2, 3))
    for side, target in enumerate((probe, image)):
        torch.cat([pairs[param][side].flatten() for param in stack.params], out=target.view(-1))
    return probe, image


def averaged(total: Tensor, sample: Tensor, states: Sequence[dict[str, Any]], due: bool) -> None:
    """Add `sample` to `total`. When a fit is due, move their mean into `sample`."""
    terms = max(state.get("fit_terms", 0) for state in states) + 1
    total += sample
    if due:
        torch.div(total, terms, out=sample)
        total.zero_()
    for state in states:
        state["fit_terms"] = 0 if due else terms


@dataclass(frozen=True)
class KroneckerFactors(Preconditioner):
    """A factor `q` for each axis: diagonal, or else triangular or dense."""

    triangular: bool = True

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        limit = group["max_size_triangular"]
        return regions(shape, limit, merge=group["merge_dims"], split=group["split"], squeeze=True)

    def specs(self, block: Shape, group: Group) -> list[StateSpec]:
        diagonal = kronecker.diagonal_axes(
            block,
            group["max_size_triangular"],
            group["min_ndim_triangular"],
            group["memory_save_mode"],
        )
        specs = [StateSpec("bound", None, (len(block),), wide=True)]
        for axis, side in enumerate(block):
            if axis in diagonal:
                specs.append(StateSpec("q", axis, (side,)))
                continue
            packed = self.triangular and group["store_triu_as_line"]
            shape = packing.packed_shape(side) if packed else (side, side)
            specs.append(StateSpec("q", axis, shape, group["q_dtype"]))
            specs += (StateSpec(name, axis, (side, side)) for name in self.companions(group))
        return specs

    def companions(self, group: Group) -> tuple[str, ...]:
        """The further matrices that go with each factor that is not diagonal."""
        raise NotImplementedError

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        squares = [0]
        for region in self.regions(param.shape, group):
            for spec in self.specs(region.shape, group):
                if spec.name == "q" and len(spec.shape) == 2:
                    squares.append(region.count * region.shape[spec.axis or 0] ** 2)
        inputs = (
            2 if group["precond_grad_accum"] or not group["momentum_into_precond_update"] else 1
        )
        # Six bytes for four: temporaries of so many sizes leave gaps in the graphs' memory pool.
        return 6 * ((inputs + 3) * param.numel() + sum(squares) + 3 * max(squares))

    def start(self, stack: Stack, fresh: Sequence[int]) -> None:
        """Make the new members' factors multiples of the identity."""
        for member in fresh:
            scale = initial_scale(stack, member)
            for blocks in (whole.of(member) for whole in stack.derived(self.stacked_state).regions):
                factors = _factors(blocks, stack.dtype)
                for factor in factors:
                    diagonal = factor if factor.ndim == 2 else factor.diagonal(dim1=1, dim2=2)
                    diagonal.fill_(scale ** (1 / len(factors)))
                _store(blocks, factors, self.triangular)

    def fit_to(self, stack: Stack, sample: Tensor, due: bool) -> Fit | None:
        """This step's fit, if one is due. With `precond_grad_accum`, `sample` is overwritten."""
        group, draws = stack.group, stack.derived(probes.draws_of)
        if group["precond_grad_accum"]:
            total = stack.state("fit_total", stack.shape[1:], stack.dtype)
            averaged(total, sample, stack.states, due)
        if not due:
            return None
        probe, image = hessian_pair(stack) or (None, sample)
        settings = kronecker.FitSettings(
            group["precond_lr"], group["lower_bound_beta"], group["precond_update_power_iterations"]
        )
        return Fit(image, probe, draws, group["dampening"], settings)


@dataclass(frozen=True)
class Kronecker(KroneckerFactors):
    """Multiplies its first input by each Q'Q, or by each Q. It is fitted to its last input."""

    root: bool = False

    def companions(self, group: Group) -> tuple[str, ...]:
        return ("q_squared",) if group["cached"] and not self.root else ()

    def __call__(self, stack: Stack, x: Tensor, *other: Tensor) -> Tensor:
        regions = stack.derived(self.stacked_state).regions
        fresh, due = advance(stack, fit_probability(stack.group))
        self.start(stack, fresh)
        fit = self.fit_to(stack, other[0] if other else x, due)
        replay(stack, self._step, regions, x, fit, stack.group.get("delayed", False))
        return x

    def _step(self, regions: Sequence[Blocks], x: Tensor, fit: Fit | None, delayed: bool) -> None:
        pair = [] if fit is None else _pair(fit)
        for blocks in regions:
            factors = _factors(blocks, x.dtype)
            if delayed:
                self._apply(blocks, factors, x)
            if fit is not None:
                _fit(blocks, factors, pair, fit.settings, self.triangular)
            if blocks is regions[-1]:
                pair.clear()  # Their memory serves the products that follow.
            if not delayed:
                self._apply(blocks, factors, x)

    def _apply(self, blocks: Blocks, factors: Sequence[Tensor], x: Tensor) -> None:
        cached = blocks.by_axis("q_squared")
        with blocks.region.edit(x) as update:
            if self.root:
                multiply_axes(update, dict(enumerate(factors)))
            else:
                kronecker.precondition(update, factors, cached, triangular=self.triangular)


@dataclass(frozen=True)
class KroneckerRotation(KroneckerFactors, Rotation):
    """LATHER's bases, which are those of PSGD's Q'Q."""

    def companions(self, group: Group) -> tuple[str, ...]:
        return ("basis",)

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        return super().scratch_bytes(param, group) + 8 * param.numel()

    def next_basis(self, blocks: Blocks, axis: int, least_shift: float) -> Tensor:
        return sorted_power_step(_squared(blocks, axis), blocks.tensors["basis", axis])

    def __call__(self, stack: Stack, x: Tensor, *other: Tensor) -> Tensor:
        state = stack.derived(self.stacked_state)
        fresh, due = advance(stack, fit_probability(stack.group))
        self.start(stack, fresh)
        fit = self.fit_to(stack, other[0] if other else x, due)
        if fit is not None:
            replay(stack, _fit_all, state.regions, fit)
        for blocks in (blocks.of(member) for member in fresh for blocks in state.regions):
            for axis, basis in blocks.by_axis("basis").items():
                basis.copy_(eigenbasis(_squared(blocks, axis)).mT)
        return self.rotated(stack, state, x, refresh=due and len(fresh) < len(x))


def _pair(fit: Fit) -> list[Tensor]:
    if fit.probe is not None:
        return [fit.probe, fit.image]
    return list(probes.dampen(fit.image, fit.draws, fit.dampening))


def _fit_all(regions: Sequence[Blocks], fit: Fit) -> None:
    pair = _pair(fit)
    for blocks in regions:
        _fit(blocks, _factors(blocks, fit.image.dtype), pair, fit.settings, triangular=True)


def _fit(
    blocks: Blocks,
    factors: Sequence[Tensor],
    pair: Sequence[Tensor],
    settings: kronecker.FitSettings,
    triangular: bool,
) -> None:
    probe, image = map(blocks.region.read, pair)
    balance(factors)
    if triangular:
        kronecker.fit_triangular(factors, blocks["bound"], probe, image, settings)
    else:
        kronecker.fit_dense(factors, blocks["bound"], image, settings)
    _store(blocks, factors, triangular)


def _is_packed(stored: Tensor) -> bool:
    return stored.ndim == 3 and stored.shape[1] != stored.shape[2]


def _unpacked(stored: Tensor, dtype: torch.dtype) -> Tensor:
    return packing.unpack(stored, dtype) if _is_packed(stored) else stored.to(dtype)


def _factors(blocks: Blocks, dtype: torch.dtype) -> list[Tensor]:
    """The factors to compute with: the stored tensors themselves where they will do."""
    return [_unpacked(stored, dtype) for stored in blocks.by_axis("q").values()]


def _squared(blocks: Blocks, axis: int) -> Tensor:
    factor = _unpacked(blocks.tensors["q", axis], blocks.tensors["basis", axis].dtype)
    return kronecker.squared(factor, triangular=True)


def _store(blocks: Blocks, factors: Sequence[Tensor], triangular: bool) -> None:
    for stored, factor in zip(blocks.by_axis("q").values(), factors, strict=True):
        if _is_packed(stored):
            packing.pack(factor, stored)
        else:
            stored.copy_(factor)
    for axis, cache in blocks.by_axis("q_squared").items():
        cache.copy_(kronecker.squared(factors[axis], triangular=triangular))
