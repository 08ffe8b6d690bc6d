import io
from pathlib import Path
from unittest import mock

import pytest
import torch

from flatout.sparse_coding import DictionaryLearner, fista, learning
from flatout.sparse_coding.atom_updates import SparseCodes
from support.sparse_coding_problems import objective, planted

pytestmark = pytest.mark.quick


@pytest.fixture(params=["moments", "curvature"])
def summary(request, monkeypatch):
    """Runs the test with what small dictionaries keep of past batches, and what large ones do."""
    if request.param == "curvature":
        monkeypatch.setattr(learning, "_MOST_ATOMS_WITH_MOMENTS", 0)


def through_a_file(learner):
    file = io.BytesIO()
    torch.save(learner.state_dict(), file)
    file.seek(0)
    loaded = DictionaryLearner(1, 0)
    loaded.load_state_dict(torch.load(file, weights_only=True))
    return loaded


@pytest.mark.parametrize("width", [3, 300])
def test_products_with_sparse_codes(backend, device, width):
    dense = torch.randn(5, 19, device=device).relu()
    dense[1], dense[2], dense[:, 4] = 0, 1, 0
    codes = SparseCodes(dense.to_sparse())
    atoms, rows = torch.randn(24, width, device=device).split([19, 5])
    torch.testing.assert_close(codes.times(atoms), dense @ atoms)
    torch.testing.assert_close(codes.transposed_times(rows), dense.T @ rows)
    torch.testing.assert_close(codes.energies(), dense.square().sum(0))


def test_it_finds_a_planted_dictionary(device, summary):
    x, truth = planted(2000, device)
    state = torch.get_rng_state()
    learner = DictionaryLearner(30, 0.15, iterations=30).fit(x, 8, batch_size=200)
    assert torch.equal(torch.get_rng_state(), state)
    assert learner.steps == 80
    torch.testing.assert_close(learner.dictionary.norm(dim=0), torch.ones(30, device=device))
    assert (truth.T @ learner.dictionary).abs().amax(1).min() > 0.98


def test_both_paths_lower_the_objective(device, backend):
    x, _ = planted(32, device)
    start = torch.nn.functional.normalize(torch.randn(16, 24, device=device), dim=0)

    def total(dictionary):
        return objective(x, dictionary, 0.1, fista(x, dictionary, 0.1, 20).codes).sum()

    learner = DictionaryLearner(24, 0.1, iterations=20, init=start).partial_fit(x).partial_fit(x)
    assert total(learner.dictionary) < 0.8 * total(start)


def test_dead_atoms_come_back(summary):
    x = torch.nn.functional.pad(planted(200)[0], (0, 1))
    init = torch.nn.functional.pad(torch.randn(16, 8), (0, 0, 0, 1))
    init[:, 0] = torch.eye(17)[16]  # At right angles to all the data.
    learner = DictionaryLearner(8, 0.1, init=init, revive_after=400)
    assert learner.partial_fit(x).dictionary[16, 0] == 1
    assert learner.partial_fit(x).dictionary[16, 0] == 0
    assert fista(x, learner.dictionary, 0.1).codes[:, 0].any()


def test_atoms_have_unit_norm_with_few_rows_or_rows_of_zeros(summary):
    learner = DictionaryLearner(9, 0.1, revive_after=1).partial_fit(torch.zeros(2, 4))
    torch.testing.assert_close(learner.dictionary.norm(dim=0), torch.ones(9))


def test_an_interrupted_fit_resumes_exactly(device, summary):
    x, _ = planted(100, device)
    settings = {"positive": True, "iterations": 5, "seed": 3, "revive_after": 30}
    whole = DictionaryLearner(40, 0.3, **settings).fit(x, 3, batch_size=30)
    broken = DictionaryLearner(40, 0.3, **settings)

    def stop_at_the_seventh(*arguments, **keywords):
        if broken.steps == 6:
            raise KeyboardInterrupt
        return fista(*arguments, **keywords)

    stopping = mock.patch("flatout.sparse_coding.learning.fista", stop_at_the_seventh)
    with stopping, pytest.raises(KeyboardInterrupt):
        broken.fit(x, 3, batch_size=30)
    resumed = through_a_file(broken).fit(x, 2, batch_size=30)
    assert resumed.steps == whole.steps
    assert torch.equal(resumed.dictionary, whole.dictionary)


@pytest.mark.parametrize("rows", [70, 110])
def test_a_pass_over_other_data_takes_all_of_it(rows):
    learner = DictionaryLearner(4, 0.1, iterations=1).fit(planted(100)[0], batch_size=50)
    x, _ = planted(rows)
    with mock.patch("flatout.sparse_coding.learning.fista", side_effect=fista) as encode:
        through_a_file(learner).fit(x, batch_size=50)
    seen = torch.cat([call.args[0] for call in encode.call_args_list])
    assert sorted(seen.tolist()) == sorted(x.tolist())


def test_a_learner_with_no_dictionary_yet():
    learner = through_a_file(DictionaryLearner(5, 0.25))
    assert (learner.atoms, learner.lam) == (5, 0.25)
    with pytest.raises(RuntimeError, match="no dictionary yet"):
        _ = learner.dictionary


def test_a_large_dictionary_learns_with_no_square_matrix(device):
    x, _ = planted(20, device)
    learner = DictionaryLearner(65_536, 0.1, init=torch.randn(16, 65_536, device=device))
    first = learner.partial_fit(x).objective
    assert learner.partial_fit(x).objective < 0.95 * first
    tensors = [each for each in learner.state_dict().values() if torch.is_tensor(each)]
    assert sum(each.numel() for each in tensors) == (16 + 2) * 65_536


def test_the_objective_is_that_of_the_batchs_codes(summary):
    x, start = planted(30)
    learner = DictionaryLearner(24, 0.1, l2=0.2, init=start)
    assert learner.objective is None
    lowest = objective(x, start, 0.1, fista(x, start, 0.1, tol=1e-5, l2=0.2).codes, 0.2).mean()
    assert learner.partial_fit(x).objective == pytest.approx(lowest.item(), rel=1e-3)


def test_fit_stops_once_the_objective_has_levelled_off():
    x, _ = planted(400)
    settings = {"batch_size": 100, "patience": 4}
    whole = DictionaryLearner(24, 0.15, iterations=20).fit(x, 20, **settings)
    early = DictionaryLearner(24, 0.15, iterations=20).fit(x, 20, tol=5e-3, **settings)
    assert 8 < early.steps < whole.steps / 2
    reached, best = (
        objective(x, each.dictionary, 0.15, fista(x, each.dictionary, 0.15).codes).mean()
        for each in (early, whole)
    )
    assert reached < 1.05 * best
    for bad in ({"tol": -1}, {"patience": 0}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            early.fit(x, **bad)


@pytest.mark.parametrize("version", [1, 2])
def test_stored_state_still_loads(version):
    path = Path(__file__).parents[1] / "fixtures" / "sparse_coding" / f"learner-v{version}.pt"
    learner = DictionaryLearner(1, 0)
    learner.load_state_dict(torch.load(path, weights_only=True))
    assert (learner.atoms, learner.lam, learner.steps) == (2, 0.1, 3)
    torch.testing.assert_close(learner.partial_fit(torch.eye(2)).dictionary, torch.eye(2))


@pytest.mark.gpu
def test_state_from_the_host_is_loaded_beside_the_dictionary(device):
    learner = DictionaryLearner(4, 0.1, init=torch.randn(16, 4, device=device))
    learner.load_state_dict(DictionaryLearner(4, 0.1, init=torch.randn(16, 4)).state_dict())
    assert learner.dictionary.device == device


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ({"format": "other"}, "not what"),
        ({"version": 3}, "version 3"),
        ({"lam": -1.0}, "lam is -1"),
        ({"steps": -1}, "steps is -1"),
        ({"position": 9, "epoch_rows": 9}, "position is 9"),
        ({"curvature": torch.zeros(3)}, "curvature is damaged"),
        ({"code_moments": torch.zeros(3, 3)}, "code_moments is damaged"),
        ({"data_moments": torch.full((16, 4), torch.nan)}, "data_moments is damaged"),
    ],
)
def test_damaged_state_changes_nothing(damage, message):
    learner = DictionaryLearner(4, 0.1, iterations=2).partial_fit(planted(9)[0])
    before = learner.dictionary
    with pytest.raises(ValueError, match=message):
        learner.load_state_dict(learner.state_dict() | damage)
    assert learner.dictionary is before


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (torch.tensor([[0.0] * 15 + [torch.nan]]), "NaN"),
        (torch.ones(0, 16), "not empty"),
        (torch.ones(2, 7), "x has shape"),
    ],
)
def test_a_bad_batch_changes_nothing(batch, message):
    learner = DictionaryLearner(4, 0.1, iterations=2).partial_fit(planted(9)[0])
    with pytest.raises(ValueError, match=message):
        learner.partial_fit(batch)
    assert learner.steps == 1


def test_nothing_needs_float64(without_float64, summary):
    x, _ = planted(20)
    dictionary = DictionaryLearner(8, 0.1, iterations=2, revive_after=1).fit(x).dictionary
    codes = fista(x.requires_grad_(), dictionary, 0.1, tol=1e-2, differentiable=True).codes
    codes.sum().backward()
    assert x.grad.any()
