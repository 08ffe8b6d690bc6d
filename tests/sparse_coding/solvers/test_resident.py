"""The resident kernel's programs wait for each other, so in the interpreter each gets a thread."""

import inspect
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import numpy
import pytest
import torch

from flatout.sparse_coding import fista
from flatout.sparse_coding.solvers import resident
from support.accuracy import relative_error
from support.ahead_of_time import CARDS
from support.sparse_coding_problems import make_problem, textbook, true_step

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_on_a_gpu.py has real teams")


@contextmanager
def programs_in_threads(kernel):
    from triton.runtime.interpreter import interpreter_builder as builder

    program, atomic = kernel.rewrite(), builder.create_atomic_rmw
    local, turn, arrivals, failures = threading.local(), threading.Condition(), [], []
    own_index = property(lambda _: local.index, lambda _, index: setattr(local, "index", index))

    def atomic_without_spinning(operation, pointer, value, *others):
        with turn:
            if value.data.any():
                arrivals.append(local.index)
                turn.notify_all()
            else:
                has_news = turn.wait_for(lambda: failures or len(arrivals) > local.seen, 120)
                assert has_news, "the team is deadlocked"
                assert not failures, "another program has failed"
                local.seen = len(arrivals)
            return atomic(operation, pointer, value, *others)

    def run(index, arguments):
        local.index, local.seen = index, 0
        try:
            with numpy.errstate(all="ignore"):  # The rows that fill up a tile hold anything.
                program(**arguments)
        except Exception as error:
            with turn:
                failures.append(error)
                turn.notify_all()

    class FirstRunsAll:
        __signature__ = inspect.signature(program)
        __annotations__, __globals__ = program.__annotations__, program.__globals__
        __name__ = program.__name__

        def __call__(self, **arguments):
            if not any(builder.grid_idx):
                indices = list(itertools.product(*map(range, builder.grid_dim)))
                with ThreadPoolExecutor(len(indices)) as pool:
                    list(pool.map(run, indices, itertools.repeat(arguments)))
                if failures:
                    raise failures[0]

    with (
        mock.patch.object(type(builder), "grid_idx", own_index, create=True),
        mock.patch.object(builder, "create_atomic_rmw", atomic_without_spinning),
        mock.patch.object(kernel, "rewrite", FirstRunsAll),
    ):
        yield


@pytest.mark.parametrize(
    ("shape", "rows", "teams"),
    [
        pytest.param((70, 500), 3, 1, id="the shares fill the tile"),
        pytest.param((20, 1100), 3, 1, id="a member has no share, and a span is short"),
        pytest.param((130, 260), 257, 2, id="a share is cut short, and a team takes two tiles"),
    ],
)
def test_teams_are_textbook_fista(device, kernels, shape, rows, teams):
    x, dictionary, lam = make_problem(shape, device, rows)
    lam = lam * torch.linspace(0.5, 1, shape[1], device=device)
    init, step = 0.01 * torch.randn(rows, shape[1], device=device), true_step(dictionary)
    card = replace(CARDS[90], multiprocessors=teams * -(-shape[1] // 128))
    with (
        mock.patch.object(resident, "can_solve", return_value=True),
        mock.patch.object(resident, "device_facts", return_value=card),
        programs_in_threads(resident.resident_kernel),
    ):
        codes = fista(x, dictionary, lam, 3, step=step, init=init, l2=9).codes
    expected = textbook(x, dictionary, lam, 3, step, l2=9, init=init)
    assert relative_error(codes, expected) < 1.5e-3
