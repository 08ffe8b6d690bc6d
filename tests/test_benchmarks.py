"""The published results, and the scripts that measure them and write them into the docs."""

import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from flatout.bench import Results
from flatout.bench.case import candidates_of
from flatout.bench.runner.sources import Source

FOLDER = Path(__file__).parents[1] / "benchmarks"


@pytest.fixture
def measure():
    with mock.patch.dict(os.environ):  # It chooses the compilers' caches.
        yield runpy.run_path(str(FOLDER / "measure.py"))["main"]


def test_measuring_resumes_where_it_stopped(measure, tmp_path):
    arguments = [str(tmp_path), "--only", "fista", "--quick", "--seconds", "0"]
    command = [sys.executable, FOLDER / "measure.py", *arguments, "--workers", "1"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in done.stderr  # A compiling worker that dies costs only time.
    path = tmp_path / "fista.json"
    stopped = Results.load(path)
    last = stopped.cases.pop()
    stopped.complete = False
    stopped.save(path)

    measure(arguments)
    resumed = Results.load(path)
    assert resumed.complete
    assert resumed.cases[:-1] == stopped.cases != []
    assert resumed.cases[-1].name == last.name


def test_nothing_is_measured_if_the_tests_fail(measure, tmp_path):
    with (
        mock.patch.object(subprocess, "call", return_value=1) as call,
        pytest.raises(SystemExit, match="the tests failed"),
    ):
        measure([str(tmp_path), "--tests", "--quick"])
    assert call.call_args.args[0][1:] == ["-m", "pytest"]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("status", "changes", "message"),
    [(0, " M src/x.py", "commit these"), (128, "", "git checkout")],
)
def test_only_committed_code_is_measured(measure, tmp_path, monkeypatch, status, changes, message):
    monkeypatch.chdir(FOLDER)
    git = subprocess.CompletedProcess([], status, changes)
    with (
        mock.patch.object(subprocess, "run", return_value=git),
        pytest.raises(SystemExit, match=message),
    ):
        measure([str(tmp_path)])
    assert not any(tmp_path.iterdir())


@pytest.mark.quick
@pytest.mark.parametrize("path", sorted(FOLDER.glob("results/*.json")), ids=lambda x: x.stem)
def test_a_new_run_can_be_compared_with_the_published_one(path):
    """`flatout compare` matches cases and candidates by name."""
    cases = Source(None if path.stem == "headline" else path.stem).cases(torch.device("cuda", 0))
    present = {(case.name, name) for case in cases for name in candidates_of(case)}
    published = Results.load(path).cases
    ours = {(case.name, each.name) for case in published for each in case.outcomes if each.ours}
    assert ours - present == set()


@pytest.mark.quick
def test_the_tables_are_those_of_the_stored_results():
    """`make tables` mends a failure."""
    generator = runpy.run_path(str(FOLDER / "generate.py"))
    for path in generator["PAGES"]:
        page = path.read_text(encoding="utf-8")
        assert generator["MARKER"].search(page)
        assert generator["filled"](page) == page
