"""NorMuon, which evens out the rows of Muon's update."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack
from flatout.optim.matrix.muon.optimizers import MuonAdamW
from flatout.optim.matrix.muon.parts import PART_SETTINGS, matrices_of
from flatout.optim.matrix.muon.rules import (
    Orthogonalization,
    muon_momentum,
    or_adam,
    orthogonalized,
    shape_factors,
)
from flatout.optim.matrix.preconditioner import (
    Blocks,
    Group,
    Preconditioner,
    Region,
    Shape,
    StateSpec,
    advance,
)
from flatout.optim.matrix.workspace import replay
from flatout.optim.rules import Step, Value
from flatout.runtime.checks import check_number

_RMS = 0.2
# A polar factor's norm is about 1 or more. Under this, the momentum has faded and so do the steps.
_FADED_NORM = 0.1


@dataclass(frozen=True)
class _EvenRows(Orthogonalization, Preconditioner):
    """The polar factor, with each row divided by the root of its moving mean square."""

    is_pure = False

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        return list(matrices_of(shape, group))

    def specs(self, block: Shape, group: Group) -> list[StateSpec]:
        return [StateSpec("row_mean_square", None, block[:1])]

    def __call__(self, stack: Stack, x: Tensor) -> Tensor:
        group, regions = stack.group, stack.derived(self.stacked_state).regions
        advance(stack, 1)
        out = self.polar_factors(stack, x, (1.0,) * len(regions))
        scales = None if group["adjust_lr_fn"] == "match_rms_adamw" else shape_factors(stack)
        replay(stack, _even_out, regions, out, group["muon_beta2"], float(group["eps"]), scales)
        return out


def _even_out(
    regions: Sequence[Blocks], x: Tensor, beta: float, eps: float, scales: Sequence[float] | None
) -> None:
    for index, blocks in enumerate(regions):
        mean_square = blocks["row_mean_square"]
        with blocks.region.edit(x) as update:
            _, rows, columns = update.shape
            lengths = torch.linalg.vector_norm(update, dim=2, dtype=mean_square.dtype)
            mean_square.lerp_(lengths.square() / columns, 1 - beta)
            factors = 1 / (mean_square.sqrt() + eps)
            before, after = (x.norm(dim=1, keepdim=True) for x in (lengths, lengths * factors))
            if scales is None:
                wanted = (before / _FADED_NORM).clamp_max(1) * (_RMS * (rows * columns) ** 0.5)
            else:
                wanted = before * scales[index]
            factors *= wanted / after.clamp_min(torch.finfo(after.dtype).tiny)
            update.mul_(factors[:, :, None])


def _normuon(update: Value, step: Step) -> Value:
    return orthogonalized(muon_momentum(update, step), step, _EvenRows())


class NorMuon(MuonAdamW, rule=or_adam(_normuon), keywords={"muon_beta2": 0.95}):
    """`MuonAdamW` that gives a matrix's rows steps of like size (arXiv 2510.05491).

        o = orthogonalize(momentum)
        v ← β₂·v + (1 − β₂)·(the mean of o² in each row)
        u = o / (√v + eps), scaled to a root mean square of 0.2

    That scale is the paper's. With another `adjust_lr_fn`, u gets the norm that Muon's update would
    have, as in the authors' code. The paper has `nesterov=False`. Arguments are `MuonAdamW`'s.

    Keyword Args:
        muon_beta2 (float): β₂ (0.95).
    """

    _shape_the_state = frozenset({"matrix_view", *PART_SETTINGS})

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        check_number("muon_beta2", group["muon_beta2"], at_least=0, below=1)
