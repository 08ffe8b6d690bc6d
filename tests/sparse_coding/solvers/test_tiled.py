"""What the tiled solver keeps between chunks, and its tiles for long dictionaries."""

import gc
import weakref
from unittest import mock

import pytest

from flatout.sparse_coding import fista
from flatout.sparse_coding.solvers import iteration, resident, tiled
from support.accuracy import relative_error
from support.sparse_coding_problems import lasso_gap, make_problem, textbook, true_step

pytestmark = pytest.mark.usefixtures("kernels")


def test_a_solve_with_more_batches_than_graphs_replays_the_same_ones_every_round(device):
    x, dictionary, lam = make_problem((130, 70), device, rows=2)  # The Gram form.
    step = true_step(dictionary)
    tiled._kept_workspaces.clear()
    with (
        mock.patch.multiple(tiled, _GRAPH_ITERATIONS=2, _GRAPHED_BATCHES=2, _KEPT_GRAPHS=2),
        mock.patch.object(tiled, "Replay", side_effect=tiled.Replay) as made,
    ):
        codes = fista(x, dictionary, lam, 7, precision="highest", step=step, chunk_rows=1).codes
    tiled._kept_workspaces.clear()
    assert made.call_count == 2
    assert relative_error(codes, textbook(x, dictionary, lam, 7, step)) < 1e-5


@pytest.fixture
def widest_tiles(monkeypatch):
    """A small dictionary counts as a long one, whatever the card's table says."""
    monkeypatch.setattr(iteration, "_FEWEST_LONG_ATOMS", 0)
    monkeypatch.setattr(resident, "can_solve", lambda *_: False)
    for setting in ("LONG_STEP", "LONG_RESIDUAL"):
        tiles = iteration.Tiles(128, 256, 32, 8, 2)
        monkeypatch.setattr(iteration, setting, mock.Mock(on=lambda _, tiles=tiles: tiles))
    tiled._kept_workspaces.clear()
    yield
    tiled._kept_workspaces.clear()


@pytest.mark.usefixtures("widest_tiles")
def test_a_long_dictionary_takes_the_widest_tiles(device):
    x, dictionary, lam = make_problem((250, 1000), device, rows=3)
    step = true_step(dictionary)
    codes = fista(x, dictionary, lam, 4, step=step).codes
    assert relative_error(codes, textbook(x, dictionary, lam, 4, step)) < 2e-3
    result = fista(x[:2], dictionary, lam, tol=0.1, step=step)
    assert result.converged.all()
    assert (lasso_gap(x[:2], dictionary, lam, result.codes) <= 0.1001).all()


def test_a_workspace_that_is_not_kept_is_freed_without_the_collector(device):
    x, dictionary, lam = make_problem("two products", device, rows=1)
    fista(x, dictionary, lam, 1, precision="highest", step=1e-3)  # Compiling makes cycles.
    allocate, buffers = tiled.allocate, []

    def watched(*arguments):
        state = allocate(*arguments)
        buffers.append(weakref.ref(state))
        return state

    gc.disable()
    try:
        with mock.patch.multiple(tiled, allocate=watched, _KEPT_WORKSPACE_BYTES=0):
            fista(x, dictionary, lam, 1, precision="highest", step=1e-3)
        assert [state() for state in buffers] == [None]
    finally:
        gc.enable()
