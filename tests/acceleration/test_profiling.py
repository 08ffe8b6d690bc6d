"""The profiler's clock is replaced by one that the program moves, so no test depends on speed."""

import inspect
import re

import pytest
import torch
from torch import nn

import flatout
from flatout.acceleration import advice, optimizers, profiling


@pytest.fixture
def clock(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(profiling, "_synchronized_time", lambda: now[0])
    monkeypatch.setattr(profiling.Profiler, "_measure_the_card", lambda self: iter(()))
    return now


def here():
    return f"test_profiling.py:{inspect.currentframe().f_back.f_lineno}"


def test_it_times_each_way_and_ranks_the_edits(clock, monkeypatch, tmp_path):
    monkeypatch.setattr(optimizers, "_FEWEST_ON_A_CPU", 0)
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: 0)  # That of other tests.
    with flatout.accelerate(profile=True, output=tmp_path, quiet=True) as account:
        table, table_line = nn.Embedding(100_000, 8), here()
        optimizer, optimizer_line = torch.optim.Adam(table.parameters()), here()
        table(torch.tensor([1])).sum().backward()
        for _ in range(50):
            clock[0] += 0.02 if optimizers._replacement.users else 0.03
            optimizer.step()
        assert optimizers._replacement.users
    text = "\n".join(account.profile)
    assert "a step takes 20 ms, and 30 ms with torch alone: 1.50× (3 rounds" in text
    assert "  optimizer  saves 10 ms\n" in text
    assert re.search(
        rf"1\. \S*{optimizer_line}: frees 4.7 MB, 37% .*\n.*state_dtype=torch.int8", text
    )
    assert re.search(rf"2\. \S*{table_line}: frees .*\n.*flatout.embedding", text)
    page = (tmp_path / "profile.html").read_text()
    assert all(words in page for words in ("1.50×", "saves 10 ms", optimizer_line, "Adam ×"))


def test_a_program_that_trains_nothing_is_timed_by_its_model(clock):
    model = nn.Sequential(nn.Linear(2, 2))
    with flatout.accelerate(profile=True, quiet=True) as account, torch.no_grad():
        for _ in range(30):
            model(torch.ones(2))
            clock[0] += 0.5
    assert "a step takes 500 ms, and 500 ms with torch alone: 1.00×" in account.profile[0]


def test_a_short_program_gets_no_figures():
    with flatout.accelerate(profile=True, quiet=True) as account:
        torch.optim.SGD([torch.ones(1)]).step()
    assert account.profile == ["flatout: no profile: the program took too few steps (1)"]


def test_a_graph_is_advised_only_if_the_card_waits():
    (edit,) = advice.Adviser().edits(0.010, 0.004, "train.py:7")
    assert (edit.saving, edit.line) == ("saves up to 6 ms, 60% of a step", "train.py:7")
    assert advice.Adviser().edits(0.010, 0.009, "train.py:7") == []


def test_another_file_is_not_replaced(tmp_path):
    (tmp_path / "profile.html").write_text("mine")
    with pytest.raises(ValueError, match="is not an earlier profile"):
        flatout.accelerate(profile=True, output=tmp_path).__enter__()
    assert (tmp_path / "profile.html").read_text() == "mine"


@pytest.mark.gpu
def test_a_step_that_is_bound_by_the_host(device):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(9))).to(device)
    optimizer, x = torch.optim.Adam(model.parameters()), torch.ones(4, device=device)
    with flatout.accelerate(only="optimizer", profile=True, quiet=True) as account:
        for _ in range(170):
            model(x).sum().backward()
            optimizer.step()
    assert "torch.cuda.graph" in str(account)
