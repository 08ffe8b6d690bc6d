"""SOAP-Muon, which whitens the momentum in SOAP's bases before it is orthogonalised."""

from dataclasses import dataclass
from typing import Any

from flatout.optim.matrix.muon.optimizers import MuonAdamW
from flatout.optim.matrix.muon.parts import whole_matrices_of
from flatout.optim.matrix.muon.rules import muon_momentum, or_adam, orthogonalized
from flatout.optim.matrix.preconditioner import Group, Probability, Region, Shape
from flatout.optim.matrix.soap.rules import RotationBack, ShampooRotation
from flatout.optim.rules import Step, Value, sqrt, where
from flatout.optim.rules.moments import is_first_step
from flatout.runtime.checks import check_integer, check_number


@dataclass(frozen=True)
class _MatrixRotation(ShampooRotation):
    """Parts share their matrix's bases: a pair for each head would dwarf the weights."""

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        return list(whole_matrices_of(shape, group))

    def probability(self, group: Group) -> Probability:
        return 1 / float(group["precondition_frequency"])


def _soap_muon(update: Value, step: Step) -> Value:
    rotation, is_first = _MatrixRotation(), is_first_step(step)
    rotated = step._whole(rotation, muon_momentum(update, step), update)
    with step.frozen(is_first):
        beta = step.hyper("muon_beta2")
        mean_square = step.average("exp_avg_sq", rotated * rotated, beta, kind="square")
    whitened = where(is_first, rotated, rotated / (sqrt(mean_square) + step.hyper("eps")))
    return orthogonalized(step._whole(RotationBack(rotation, means=()), whitened), step)


_SETTINGS: dict[str, Any] = {
    "muon_beta2": 0.9,
    "shampoo_beta": 0.9,
    "precondition_frequency": 10,
    "max_precond_dim": 4096,
}


class SOAPMuon(MuonAdamW, rule=or_adam(_soap_muon), keywords=_SETTINGS):
    """`MuonAdamW` whose momentum is whitened first, as on modded-nanogpt's optimizer track.

    With U and V the eigenvectors of moving averages of g·g' and g'·g, refreshed as in `SOAP`:

        r = U'·momentum·V
        v ← β₂·v + (1 − β₂)·r²
        u = orthogonalize(U·(r / (√v + eps))·V')

    The first step finds the bases, and is Muon's. Arguments are `MuonAdamW`'s.

    Keyword Args:
        muon_beta2 (float): β₂ (0.9).
        shampoo_beta (float): The decay of the Gram matrices' averages (0.9).
        precondition_frequency (float): The bases are refreshed once in this many steps (10).
        max_precond_dim (int): A longer axis is not rotated (4096).
    """

    _shape_the_state = frozenset({"matrix_view", "max_precond_dim"})

    def _check_settings(self, group: dict[str, Any]) -> None:
        super()._check_settings(group)
        for name in ("muon_beta2", "shampoo_beta"):
            check_number(name, group[name], at_least=0, below=1)
        check_number("precondition_frequency", group["precondition_frequency"], at_least=1)
        check_integer("max_precond_dim", group["max_precond_dim"], at_least=1)
