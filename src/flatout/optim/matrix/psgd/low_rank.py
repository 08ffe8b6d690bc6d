"""PSGD's low-rank preconditioner Q'Q, with Q = (I + U·W')·diag(d), and the stage that uses it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm

from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.matrix import probes
from flatout.optim.matrix.preconditioner import Group, advance, check_state
from flatout.optim.matrix.psgd.rules import averaged, fit_probability, hessian_pair, initial_scale
from flatout.runtime.precision import wide_dtype, without_autocast

_DAMPENING = 1e-9
_NAMES = ("u", "w", "d")


class LowRank(NamedTuple):
    """U and W, which are `[length, rank]`, and d."""

    left: Tensor
    right: Tensor
    diagonal: Tensor

    def precondition(self, vector: Tensor, diagonal: Tensor) -> Tensor:
        return self._times_transpose(self._times(diagonal * vector)).mul_(diagonal)

    def fit(
        self, probe: Tensor, image: Tensor, *, rate: float, eps: float, fit_left: bool
    ) -> Tensor:
        """Move d and one of U and W towards ‖Q·image‖ = ‖Q'⁻¹·probe‖. Returns d's change.

        A singular Q or an overflow moves nothing.
        """
        left, right, diagonal = self
        imbalance = (vector_norm(left) / vector_norm(right)).sqrt()
        imbalance = torch.where(imbalance.isfinite() & (imbalance > 1e-6), imbalance, 1)
        left.div_(imbalance)
        right.mul_(imbalance)

        core = right.T @ left
        core.diagonal().add_(1)
        core_inverse = torch.linalg.inv_ex(core).inverse
        forward = self._times(diagonal * image)
        backward = probe / diagonal
        backward.addmv_(right, (backward @ left) @ core_inverse, alpha=-1)
        there_and_back = self._times_transpose(forward).mul_(diagonal)
        back_and_there = torch.addmv(backward, left, core_inverse @ (backward @ right), alpha=-1)

        curvature = there_and_back.hypot(probe).mul_((back_and_there / diagonal).hypot_(image))
        change = there_and_back.mul_(diagonal).mul_(image).sub_(back_and_there.mul_(probe))
        change.mul_(-rate / curvature.max().clamp_min(eps)).nan_to_num_(0, 0, 0)
        diagonal.add_(change)
        del curvature, back_and_there

        moved, fixed = (left, right) if fit_left else (right, left)
        vectors = torch.stack((forward, backward))
        loadings = vectors @ fixed
        projections = loadings @ fixed.T
        curvature = (vector_norm(vectors, dim=1) * vector_norm(projections, dim=1)).sum()
        if fit_left:
            loadings = loadings @ core
        else:
            vectors += loadings @ right.T
        loadings *= rate / curvature.clamp_min(eps)
        loadings[0].neg_()
        moved.addmm_(vectors.nan_to_num_(0, 0, 0).T, loadings.nan_to_num_(0, 0, 0))
        return change

    def _times(self, vector: Tensor) -> Tensor:
        return torch.addmv(vector, self.left, vector @ self.right)

    def _times_transpose(self, vector: Tensor) -> Tensor:
        return torch.addmv(vector, self.right, vector @ self.left)


@dataclass(frozen=True)
class LowRankStage(Stage):
    """Preconditions its first input, and is fitted to its last.

    Attributes:
        together: One preconditioner spans the group. Otherwise each parameter has its own.
        mirrored: A step that fits uses d moved the opposite way, as HeavyBall's does.
    """

    together: bool = True
    mirrored: bool = False
    stateful = True

    def capacity(self, param: Tensor, group: Group) -> int:
        return 1

    def check(self, state: Mapping[str, Any], param: Tensor, group: Group) -> None:
        factor = (param.numel(), rank_of(group))
        check_state(state, {"u": factor, "w": factor, "d": factor[:1]}, factor[:1])

    def __call__(self, stack: Stack, x: Tensor, *other: Tensor) -> Tensor:
        group, draws = stack.group, stack.derived(probes.draws_of)
        _, due = advance(stack, fit_probability(group), capturable=False)
        stored, total = stack.derived(_joined_state)
        x, sample = x.view(-1), (other[0] if other else x).view(-1)
        if total is not None:
            averaged(total, sample, stack.states, due)

        with without_autocast(stack.device):
            factors = LowRank(*(tensor.to(stack.dtype) for tensor in stored))
            if not due:
                for state in stack.states:  # Distributed checkpoints load only the keys they see.
                    state.setdefault("fits", 0)
                return factors.precondition(x, factors.diagonal)
            early = factors.precondition(x, factors.diagonal) if group["delayed"] else None
            change = _fit(stack, factors, sample, draws)
            for tensor, fitted in zip(stored, factors, strict=True):
                tensor.copy_(fitted)
            if early is not None:
                return early
            diagonal = factors.diagonal - 2 * change if self.mirrored else factors.diagonal
            return factors.precondition(x, diagonal)


def _fit(stack: Stack, factors: LowRank, sample: Tensor, draws: probes.Draws) -> Tensor:
    fits = max(state.get("fits", 0) for state in stack.states)
    for state in stack.states:
        state["fits"] = fits + 1
    # One stream of noise covers the whole vector.
    first = probes.Draws(draws.seeds[:1], draws.counts[:1])
    probe, image = hessian_pair(stack) or probes.dampen(sample, first, _DAMPENING)
    rate, eps = stack.group["precond_lr"], stack.group["eps"]
    return factors.fit(probe.view(-1), image.view(-1), rate=rate, eps=eps, fit_left=fits % 2 == 1)


def _joined_state(stack: Stack) -> tuple[LowRank, Tensor | None]:
    """The parameters' state end to end, which they then hold views of."""
    group, draws = stack.group, stack.derived(probes.draws_of)
    rank, dtype = rank_of(group), group["q_dtype"] or stack.dtype
    lengths = [param.numel() for param in stack.params]
    deviation = (sum(param.numel() for param in group["params"]) * (rank + 10)) ** -0.5

    def initial(name: str, member: int) -> Tensor:
        if name == "fit_total":
            return torch.zeros((), device=stack.device)
        if name == "d":
            return torch.as_tensor(initial_scale(stack, member), dtype=wide_dtype(stack.device))
        seeds = draws.seeds[member : member + 1]
        # Probes count up from 1, so these two draws are none of theirs.
        own = probes.Draws(seeds, torch.full_like(seeds, -1 - _NAMES.index(name)))
        return probes.normal(own, lengths[member] * rank, stack.dtype).view(-1, rank) * deviation

    def joined(name: str, tail: Sequence[int], dtype: torch.dtype) -> Tensor:
        whole = torch.empty((sum(lengths), *tail), dtype=dtype, device=stack.device)
        for member, (state, piece) in enumerate(
            zip(stack.states, whole.split(lengths), strict=True)
        ):
            piece.copy_(state[name] if name in state else initial(name, member))
            dict.__setitem__(state, name, piece)  # Unwatched: the engine holds no address of it.
        return whole

    factors = LowRank(
        joined("u", (rank,), dtype), joined("w", (rank,), dtype), joined("d", (), dtype)
    )
    return factors, joined("fit_total", (), stack.dtype) if group["precond_grad_accum"] else None


def rank_of(group: Group) -> int:
    """By default, log₂ of the number of the group's elements."""
    elements = sum(param.numel() for param in group["params"])
    return group["rank"] or max(1, round(math.log2(max(elements, 1))))
