"""Dion, which steps along a low-rank part of the momentum and keeps the rest for later."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim.executor.stages import Stack
from flatout.optim.linalg.factorizations import orthonormalize
from flatout.optim.linalg.products import largest_entry, product
from flatout.optim.matrix.muon.optimizers import WithAdamW
from flatout.optim.matrix.muon.parts import PART_SETTINGS, matrices_of
from flatout.optim.matrix.muon.rules import LEAST_NORM, depend_on_parts, or_adam, shape_factors
from flatout.optim.matrix.preconditioner import (
    Blocks,
    Group,
    Preconditioner,
    Region,
    Shape,
    StateSpec,
    advance,
)
from flatout.optim.matrix.workspace import buffer, replay
from flatout.optim.rules import Step, Value
from flatout.runtime.checks import check_number

# Beside the strongest direction, one as weak as this may be nothing but rounding errors.
_WEAKEST = 1e-4


@dataclass(frozen=True)
class _PowerStep(Preconditioner):
    """Maps B to P·Q' and P·R'. The state `directions` is Q', and P and R are transposed too."""

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        return list(matrices_of(shape, group))

    def specs(self, block: Shape, group: Group) -> list[StateSpec]:
        rank = math.ceil(round(group["rank_fraction"] * min(block), 6)) or 1
        return [StateSpec("directions", None, (rank, block[1]))]

    def scratch_bytes(self, param: Tensor, group: Group) -> int:
        return math.ceil(4 * param.numel() * (5 + 5 * group["rank_fraction"]))

    def __call__(self, stack: Stack, x: Tensor) -> tuple[Tensor, Tensor]:
        regions = stack.derived(self.stacked_state).regions
        for member in advance(stack, 1)[0]:
            generator = torch.Generator().manual_seed(stack.seeds[member])
            for start in (blocks.of(member)["directions"] for blocks in regions):
                noise = torch.randn(
                    start.shape, generator=generator, dtype=torch.float32, device="cpu"
                )
                start.copy_(noise / noise.norm(dim=2, keepdim=True))
        update = buffer(stack, 1, stack.dtype)
        replay(stack, _power_step, regions, x, update, shape_factors(stack))
        return update, x


def _power_step(regions: Sequence[Blocks], x: Tensor, out: Tensor, scales: Sequence[float]) -> None:
    for blocks, scale in zip(regions, scales, strict=True):
        directions = blocks["directions"]
        with blocks.region.edit(x) as momentum, blocks.region.edit(out) as update:
            left = product(directions, momentum.mT)
            left /= largest_entry(left)[:, None, None]
            left = orthonormalize(left.mT)[0]
            right = product(left.mT, momentum)
            product(left, right, out=momentum)

            size = largest_entry(right)[:, None, None]
            lengths = right.div_(size).norm(dim=2, keepdim=True)
            floor = (_WEAKEST * lengths.amax(1, keepdim=True)).maximum(LEAST_NORM / size)
            counts = lengths > floor
            right *= torch.where(counts, 1 / lengths, 0)
            product(left, right, out=update, alpha=scale)
            torch.where(counts, right, directions, out=directions)


def _dion(update: Value, step: Step) -> Value:
    depend_on_parts(step)
    step.option("rank_fraction")
    momentum = step.state("momentum_buffer")
    total = momentum.value + update
    direction, used = step._whole(_PowerStep(), total, outputs=2)
    momentum.value = total - used * (1 - step.hyper("momentum"))
    return direction


class Dion(WithAdamW, rule=or_adam(_dion), keywords={"rank_fraction": 0.25}):
    """Orthonormal steps of low rank, by one step of power iteration (arXiv 2504.05295).

        B = m + g,  P = the orthonormal factor of B·Q's QR,  R = B'·P
        m ← B − (1 − μ)·P·R'
        Q ← R with columns of length 1
        p ← p·(1 − lr·weight_decay) − lr·scale·P·Q'

    Q starts at random, from the `seed` option. A column of R that is under 1e-4 of the longest
    stays out of the step, so a gradient of low rank adds no arbitrary directions. Vectors, and
    groups with `use_muon=False`, get AdamW. The arguments not listed here, and the keywords, are as
    in `MuonAdamW`.

    Args:
        momentum: μ.
        adjust_lr_fn: Chooses `scale`, as in `Muon`. The paper's is `"spectral_unclamped"`.

    Keyword Args:
        rank_fraction (float): The columns of Q, as a share of the matrix's shorter side (0.25).
    """

    _shape_the_state = frozenset({"matrix_view", "rank_fraction", *PART_SETTINGS})

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        momentum: float = 0.95,
        adjust_lr_fn: str | None = "match_rms_adamw",
        **options: Any,
    ) -> None:
        own = {"betas": betas, "eps": eps, "momentum": momentum, "adjust_lr_fn": adjust_lr_fn}
        self._build(params, options, lr=lr, weight_decay=weight_decay, **own)

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        check_number("rank_fraction", group["rank_fraction"], above=0, at_most=1)
