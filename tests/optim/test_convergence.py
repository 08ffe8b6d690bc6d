import json
import math
import shutil
from pathlib import Path

import pytest

from flatout.bench.suites.optimizer import convergence
from flatout.bench.suites.optimizer.language_model import Run, Size, Trainer, read_text
from support.command import run_flatout

COMMAND = ("bench", "optimizer", "--convergence")
STORED = Path(__file__).parents[1] / "fixtures" / "bench" / "convergence-1.json"
TINY = Size(width=16, heads=2, layers=1, context=16, batch=8, steps=20)


@pytest.fixture(scope="module")
def trainer(device):
    return Trainer(read_text(None), TINY, device, seed=0)


@pytest.mark.parametrize("name", convergence.METHODS)
def test_every_method_learns(trainer, name):
    run = trainer.run(*convergence.METHODS[name])
    assert run.steps == list(range(2, 21, 2))
    assert run.seconds == sorted(run.seconds)
    assert run.final_loss < run.losses[0] - 0.3 < math.log(256)


def test_runs_start_alike_and_the_rate_counts(trainer):
    method, rate = convergence.METHODS["AdamW"]
    first, slow, again = (trainer.run(method, x) for x in (rate, rate / 100, rate))
    assert again.losses == pytest.approx(first.losses, abs=1e-3)
    assert slow.final_loss > first.final_loss + 0.01
    assert first.state_bytes == pytest.approx(8, abs=0.1)


@pytest.mark.parametrize(
    ("best", "rates"),
    [(1, [0.5, 1, 2]), (4, [0.5, 1, 2, 4, 8]), (0.125, [0.0625, 0.125, 0.25, 0.5, 1])],
)
def test_the_search_ends_with_the_best_rate_between_two_worse(best, rates):
    def train(rate):
        loss = math.nan if rate > 2 * best else abs(math.log(rate / best))
        return Run(rate, [1], [1.0], [loss], 0)

    assert [run.rate for run in convergence.search(train, 1)] == rates


def test_the_command_prints_saves_and_draws(capsys, tmp_path, monkeypatch):
    for name in ("ON_A_CPU", "ON_A_GPU"):
        monkeypatch.setattr(convergence, name, TINY)
    saved, image = tmp_path / "runs.json", tmp_path / "loss.svg"
    shutil.copy(STORED, saved)  # An earlier run's file needs no --force.
    chosen = ("--optimizer", "AdamW", "--optimizer", "Muon", "--steps", 4)
    done = run_flatout(capsys, *COMMAND, *chosen, "--json", saved, "--plot", image)
    assert done.status == 0
    runs = json.loads(saved.read_text())["runs"]
    assert list(runs) == ["AdamW", "Muon"]
    assert runs["Muon"][0].keys() == json.loads(STORED.read_text())["runs"]["Muon"][0].keys()
    for name, tried in runs.items():
        (line,) = (line for line in done.out.splitlines() if line.split()[:1] == [name])
        assert f"{min(run['losses'][-1] for run in tried):.3f}" in line
    assert all(label in image.read_text() for label in ("seconds of training", "steps"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--optimizer", "Adam"], "optimizer is 'Adam'"),
        (["--workload", "square"], "--workload"),
        (["--csv", "table.csv"], "--csv"),
        (["--text", "missing.txt"], "cannot be read"),
        (["--text", "short.txt"], "at least"),
        (["--json", "short.txt"], "--force"),
        (["--plot", "loss.bmp"], ".png"),
    ],
)
def test_bad_usage_is_named_and_writes_nothing(capsys, tmp_path, monkeypatch, flags, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "short.txt").write_text("To be.")
    done = run_flatout(capsys, *COMMAND, *flags)
    assert done.status == 2
    assert cause in done.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["To be."]


def test_a_text_needs_the_convergence_run(capsys):
    done = run_flatout(capsys, "bench", "optimizer", "--text", "book.txt")
    assert done.status == 2
    assert "--convergence" in done.err
