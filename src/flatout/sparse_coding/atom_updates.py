"""How the learner moves its atoms, once a batch has been encoded.

Both ways fit unit-norm atoms to a running average over batches, in which the new one has `weight`.
They keep different summaries of the earlier batches. Each takes this rank's part of the batch, and
`count`, the rows of all ranks.
"""

import itertools

import torch
from torch import Tensor

from flatout.runtime.backend import use_kernel
from flatout.runtime.collectives import Ranks
from flatout.sparse_coding.problem import momenta
from flatout.sparse_coding.reference import eigenvalue_bound

State = dict[str, Tensor]

_GRADIENT_STEPS = 10
_CONJUGATE_STEPS = 4


def fit_to_moments(
    state: State, batch: Tensor, codes: Tensor, weight: float, count: Tensor, ranks: Ranks
) -> State:
    """Lower ½ tr(D · code_moments · Dᵀ) − tr(Dᵀ · data_moments), the averages of aᵀa and xᵀa.

    Each atom's step is divided by its own energy, so that rare atoms learn as fast as common ones.
    """
    code_moments, data_moments = (
        state[name].lerp(ranks.sum(left.T @ codes) / count, weight)
        for name, left in (("code_moments", codes), ("data_moments", batch))
    )
    energy = code_moments.diagonal()
    inverse_root = torch.where(_is_usable(energy), energy.rsqrt(), 0)
    coupling = eigenvalue_bound(code_moments * inverse_root * inverse_root[:, None])
    steps = inverse_root.square() / coupling.clamp_min(1)
    pull, push = code_moments * steps, data_moments * steps
    previous = dictionary = state["dictionary"]
    for momentum in itertools.islice(momenta(), _GRADIENT_STEPS):
        point = torch.lerp(dictionary, previous, -momentum)
        moved = torch.addmm(point + push, point, pull, alpha=-1)
        previous, dictionary = dictionary, unit_columns(moved, fallback=dictionary)
    return {"dictionary": dictionary, "code_moments": code_moments, "data_moments": data_moments}


class SparseCodes:
    """A batch's codes a, from a coalesced COO matrix, for products that skip their zeros.

    These are sums of bags, which unlike `torch.sparse.mm` on a GPU give the same bits every time.
    """

    def __init__(self, codes: Tensor) -> None:
        (rows, atoms), self.values = codes.indices(), codes.values()
        sorted_atoms, order = atoms.sort(stable=True)
        row_starts, atom_starts = (
            torch.searchsorted(index, torch.arange(size + 1, device=index.device))
            for index, size in zip((rows, sorted_atoms), codes.shape, strict=True)
        )
        self._by_row = atoms, row_starts, self.values
        self._by_atom = rows[order], atom_starts, self.values[order]
        self.uses = atom_starts.diff()

    def times(self, atoms: Tensor) -> Tensor:
        """a @ atoms"""
        return _sum_bags(atoms, *self._by_row)

    def transposed_times(self, rows: Tensor) -> Tensor:
        """aᵀ @ rows"""
        return _sum_bags(rows, *self._by_atom)

    def energies(self) -> Tensor:
        """The diagonal of aᵀa."""
        rows, starts, values = self._by_atom
        return _sum_bags(values.new_ones(1, 1), rows * 0, starts, values.square())[:, 0]


def fit_to_batch(
    state: State, residual: Tensor, codes: SparseCodes, weight: float, count: Tensor, ranks: Ranks
) -> State:
    """Lower the batch's misfit plus ½ Σ curvature · ‖an atom's move‖², with no K × K matrix.

    The atoms were fitted to the earlier batches, so those only resist a move, and `curvature` is
    the diagonal of their Hessian. Within the batch, atoms are coupled exactly. This is a Newton
    step along the spheres that the atoms lie on, by preconditioned conjugate gradients.
    """
    atoms, share = state["dictionary"].T.contiguous(), weight / count.to(residual.dtype)

    def pull_of(rows: Tensor) -> tuple[Tensor, Tensor]:
        """Its parts across and along each atom."""
        pull = ranks.sum(codes.transposed_times(rows * share))
        along = torch.linalg.vecdot(pull, atoms)[:, None]
        return pull.addcmul_(atoms, along, value=-1), along

    remainder, outward = pull_of(residual)
    # A pull outwards holds an atom in its place on the sphere.
    resistance = (1 - weight) * state["curvature"][:, None] + outward.clamp_min(0)
    curvature = resistance + share * ranks.sum(codes.energies())[:, None]
    inverse = torch.where(_is_usable(curvature), 1 / curvature, 0)

    move, direction = torch.zeros_like(atoms), remainder * inverse
    energy = _inner(remainder, direction)
    for _ in range(_CONJUGATE_STEPS):
        image = pull_of(codes.times(direction))[0].addcmul_(direction, resistance)
        stride = _ratio(energy, _inner(direction, image))
        move.addcmul_(direction, stride)
        scaled = torch.mul(remainder.addcmul_(image, stride, value=-1), inverse, out=image)
        energy, previous = _inner(remainder, scaled), energy
        direction = scaled.addcmul_(direction, _ratio(energy, previous))
    dictionary = unit_columns(move.add_(atoms).T, fallback=atoms.T).contiguous()
    return {"dictionary": dictionary, "curvature": curvature[:, 0]}


def unit_columns(columns: Tensor, *, fallback: Tensor) -> Tensor:
    norms = columns.norm(dim=0)
    return torch.where(norms > 0, columns / norms, fallback)


def _sum_bags(table: Tensor, indices: Tensor, starts: Tensor, weights: Tensor) -> Tensor:
    if use_kernel(table, "sparse_coding"):
        from flatout.sparse_coding.solvers.bags import sum_bags

        return sum_bags(table.contiguous(), indices, starts, weights)
    return torch.nn.functional.embedding_bag(
        indices, table, starts, mode="sum", per_sample_weights=weights, include_last_offset=True
    )


def _is_usable(energy: Tensor) -> Tensor:
    return energy > torch.finfo(energy.dtype).tiny ** 0.75


def _inner(left: Tensor, right: Tensor) -> Tensor:
    return torch.linalg.vecdot(left, right).sum()


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    return torch.where(denominator > 0, numerator / denominator, 0)
