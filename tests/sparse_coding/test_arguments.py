from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flatout.runtime import faults
from flatout.sparse_coding import FistaSolver, fista
from support.sparse_coding_problems import true_step

pytestmark = pytest.mark.quick
NAN = float("nan")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"dictionary": torch.ones(4, 3)}, ValueError, "looks transposed"),
        ({"dictionary": torch.ones(5, 4)}, ValueError, r"\(2, 3\) and dictionary \(5, 4\).*K\]$"),
        ({"dictionary": torch.ones(3)}, ValueError, "2-dimensional"),
        ({"dictionary": torch.ones(3, 0)}, ValueError, "needs a feature and an atom"),
        ({"dictionary": torch.full((3, 4), NAN)}, ValueError, "must be finite"),
        ({"dictionary": torch.full((3, 4), -torch.inf)}, ValueError, "must be finite"),
        ({"x": torch.tensor(1.0)}, ValueError, r"x has shape \(\)"),
        ({"x": torch.ones(2, 3, dtype=torch.int64)}, TypeError, "x has dtype"),
        ({"x": [[1.0, 2.0, 3.0]]}, TypeError, "x is a list"),
        ({"lam": -0.1}, ValueError, "lam is -0.1"),
        ({"lam": NAN}, ValueError, "lam is nan"),
        ({"lam": torch.tensor([1.0, -1, 1, 1])}, ValueError, "lam holds a negative"),
        ({"lam": torch.ones(3)}, ValueError, r"lam has shape \(3,\)"),
        ({"l2": -1}, ValueError, "l2 is -1"),
        ({"iterations": -1}, ValueError, "iterations is -1"),
        ({"iterations": 2.5}, TypeError, "iterations is 2.5"),
        ({"tol": 0}, ValueError, "tol is 0"),
        ({"step": 0}, ValueError, "step is 0"),
        ({"step": torch.tensor(-1.0)}, ValueError, "step is -1"),
        ({"step": torch.ones(2)}, ValueError, r"step has shape \(2,\)"),
        ({"precision": "medium"}, ValueError, "'high' or 'highest'"),
        ({"positive": "no"}, ValueError, "positive is 'no'"),
        ({"init": torch.ones(4)}, ValueError, r"it must be \(2, 4\)"),
        ({"chunk_rows": 0}, ValueError, "chunk_rows is 0"),
    ],
)
def test_bad_arguments_are_named(device, change, error, message):
    arguments = {"x": torch.ones(2, 3), "dictionary": torch.ones(3, 4), "lam": 0.1, **change}
    moved = {name: value.to(device) for name, value in arguments.items() if torch.is_tensor(value)}
    with pytest.raises(error, match=message):
        fista(**arguments | moved)


def test_a_dictionary_that_goes_bad_is_refused(device):
    x, dictionary = torch.ones(3, device=device), torch.ones(3, 4, device=device)
    solver = FistaSolver(dictionary)
    dictionary[1, 2] = NAN
    with pytest.raises(ValueError, match="finite"):
        solver(x, 0.1)


@given(
    features=st.integers(1, 70),
    atoms=st.integers(1, 70),
    exponent=st.integers(-8, 8),
    kind=st.sampled_from(["random", "orthogonal", "rank one", "uneven"]),
)
def test_the_automatic_step_is_safe_and_nearly_the_longest(features, atoms, exponent, kind):
    dictionary = {
        "random": torch.randn(features, atoms),
        "orthogonal": torch.eye(features, atoms),
        "rank one": torch.randn(features, 1) * torch.randn(atoms),
        "uneven": torch.randn(features, atoms) * torch.logspace(-4, 0, atoms),
    }[kind] * 10.0**exponent
    assert 0.985 < FistaSolver(dictionary).step / true_step(dictionary) < 1


def test_a_pending_bad_index_is_raised_by_a_solve():
    with (
        mock.patch.object(faults, "_words", [1]),
        mock.patch.object(faults, "_take_fault", return_value="no row 7"),
        pytest.raises(IndexError, match="no row 7"),
    ):
        fista(torch.ones(3), torch.ones(3, 4), 0.1)
