"""`flatout bench embedding --quality`."""

import csv

import pytest
import torch

from flatout.bench.suites.embedding import quality, tasks
from support.command import run_flatout


def test_the_area_under_the_curve_is_scikit_learns():
    metrics = pytest.importorskip("sklearn.metrics")
    scores, labels = torch.randint(9, (200,)).float(), torch.randint(2, (200,))
    wanted = metrics.roc_auc_score(labels, scores)
    assert tasks.area_under_curve(scores, labels) == pytest.approx(wanted)


def test_a_corpus_is_read_as_windows_saves_it(tmp_path):
    path = tmp_path / "texts"
    path.write_bytes(("café \tthe menu\r\n\t\r\n" * 10).encode("utf-8-sig"))
    assert [label for label, _ in tasks.read_corpus(path)] == ["café"] * 10
    path.write_text("café\tthe menu\n" * 10, encoding="utf-16")
    with pytest.raises(ValueError, match="not UTF-8"):
        tasks.read_corpus(path)


def test_every_kind_is_trained_within_its_budget_and_drawn(monkeypatch, tmp_path, capsys):
    pytest.importorskip("matplotlib")
    clicks, topics = tasks.clicks, tasks.topics
    monkeypatch.setattr(tasks, "clicks", lambda _: clicks(400, (50_000, 9), 200))
    monkeypatch.setattr(tasks, "topics", lambda *given, epochs: topics(*given, 50_000, 1, 9))
    lines = [f"{n:08} 0{n % 2} n | {('furry cat', 'baked dish')[n % 2]}" for n in range(60)]
    (tmp_path / "data.noun").write_text("\n".join(["  1 A licence | comes first", *lines]))
    table, image = tmp_path / "scores.csv", tmp_path / "scores.svg"
    flags = ["--quality", "--quick", "--corpus", tmp_path, "--csv", table, "--plot", image]
    status, printed, errors = run_flatout(capsys, "bench", "embedding", *flags)
    assert status == 0, errors
    assert "held-out AUC" in printed
    assert "quotient-remainder" in image.read_text()
    rows = list(csv.DictReader(table.read_text().splitlines()))
    assert len(rows) == 2 * len(quality.KINDS) * quality.SEEDS
    dense = {row["task"]: int(row["bytes"]) for row in rows if row["table"] == "dense"}
    for row in rows:
        assert 0.5 < int(row["bytes"]) / (float(row["share"]) * dense[row["task"]]) <= 1
        assert row["metric"] == "AUC" or float(row["score"]) == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--corpus", "x"], "needs --quality"),
        (["--quality", "--tables", "2"], "workloads of its own"),
        (["--quality", "--list"], "takes only"),
        (["--quality", "--corpus", "notes"], "0 labelled texts"),
        (["--quality", "--csv", "notes"], "--force"),
    ],
)
def test_bad_flags_are_refused(monkeypatch, tmp_path, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes").write_text("To be kept")
    status, _, errors = run_flatout(capsys, "bench", "embedding", *flags)
    assert status == 2
    assert message in errors
