"""Small lasso problems, and an oracle that shares no code with the library."""

import pytest
import torch

# Features and atoms that reach each way of running the kernels. None is a whole number of tiles.
FORMS = {"on chip": (20, 50), "two products": (70, 260), "gram": (260, 70)}
every_form = pytest.mark.parametrize("form", FORMS)


def make_problem(form, device, rows=5):
    """x, a dictionary, and a `lam` that leaves a few atoms in each row."""
    features, atoms = FORMS.get(form, form)
    x, dictionary = torch.randn(rows, features), torch.randn(features, atoms)
    lam = 0.4 * (x @ dictionary).abs().amax(1).median().item()
    return x.to(device), dictionary.to(device), lam


def planted(rows, device="cpu", features=16, atoms=24):
    """Rows that are each made of two atoms, and the dictionary that those are from."""
    dictionary = torch.nn.functional.normalize(torch.randn(features, atoms), dim=0)
    support = torch.rand(rows, atoms).topk(2).indices
    codes = torch.zeros(rows, atoms).scatter_(1, support, torch.randn(rows, 2))
    return (codes @ dictionary.T).to(device), dictionary.to(device)


def mixtures(rows, features, atoms, active, device, clusters=0):
    """Noisy sums of `active` atoms, and the dictionary, whose atoms may lie in `clusters`."""
    dictionary = torch.randn(features, atoms, device=device)
    if clusters:
        dictionary += torch.randn(features, clusters, device=device)[
            :, torch.arange(atoms) % clusters
        ]
    dictionary /= dictionary.norm(dim=0)
    chosen = dictionary.T[torch.randint(atoms, (rows, active), device=device)]
    x = (chosen * (0.3 + torch.rand(rows, active, 1, device=device))).sum(1)
    return x + 0.02 * torch.randn_like(x), dictionary


def true_step(dictionary):
    return 1 / torch.linalg.matrix_norm(dictionary.cpu().double(), 2).item() ** 2


def textbook(x, dictionary, lam, iterations, step, positive=False, l2=0.0, init=None):
    x, dictionary, lam = _wide(x), _wide(dictionary), _wide(lam)
    codes = x.new_zeros(*x.shape[:-1], dictionary.shape[1]) if init is None else _wide(init)
    point, t = codes, 1.0
    for _ in range(iterations):
        moved = point + step * (x - point @ dictionary.T) @ dictionary
        size = (moved if positive else moved.abs()) - step * lam
        new = moved.sign() * size.relu() / (1 + step * l2)
        next_t = (1 + (1 + 4 * t * t) ** 0.5) / 2
        point = new + (t - 1) / next_t * (new - codes)
        codes, t = new, next_t
    return codes


def objective(x, dictionary, lam, codes, l2=0.0):
    x, dictionary, lam, codes = map(_wide, (x, dictionary, lam, codes))
    misfit = (x - codes @ dictionary.T).square().sum(-1)
    return 0.5 * misfit + (lam * codes.abs()).sum(-1) + 0.5 * l2 * codes.square().sum(-1)


def lasso_gap(x, dictionary, lam, codes, positive=False):
    """The relative duality gap, straight from its definition."""
    x, dictionary, lam, codes = map(_wide, (x, dictionary, lam, codes))
    residual = x - codes @ dictionary.T
    pull = residual @ dictionary if positive else (residual @ dictionary).abs()
    dual_point = residual / (pull / lam).amax(-1, keepdim=True).clamp_min(1)
    dual = (dual_point * x).sum(-1) - 0.5 * dual_point.square().sum(-1)
    return 1 - dual / objective(x, dictionary, lam, codes)


def _wide(value):
    return torch.as_tensor(value, dtype=torch.float64, device="cpu").detach()


class AnyWidth:
    """scikit-learn's checks use many widths, so a coder's atoms are cut to the one fitted."""

    def fit(self, X, y=None):
        vars(self).pop("n_features_in_", None)
        return super().fit(X, y)

    def transform(self, X):
        if not hasattr(self, "n_features_in_"):
            return type(self)(**self.get_params()).fit(X).transform(X)
        return super().transform(X)

    def _atoms(self):
        return super()._atoms()[:, : getattr(self, "n_features_in_", None)]
