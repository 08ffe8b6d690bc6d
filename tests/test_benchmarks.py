import runpy
import subprocess
import sys
from pathlib import Path

from flatout.bench import Results

ROOT = Path(__file__).parents[1]


def test_measuring_resumes_where_it_stopped(tmp_path):
    command = [sys.executable, ROOT / "docs" / "measure.py", tmp_path, "--only", "fista"]
    command += ["--quick", "--seconds", "0"]
    subprocess.run(command, check=True)
    path = tmp_path / "fista.json"
    stopped = Results.load(path)
    last = stopped.cases.pop()
    stopped.complete = False
    stopped.save(path)

    subprocess.run(command, check=True)
    resumed = Results.load(path)
    assert resumed.complete
    assert resumed.cases[:-1] == stopped.cases != []
    assert resumed.cases[-1].name == last.name


def test_the_tables_are_those_of_the_stored_results():
    """`make docs` mends a failure."""
    generator = runpy.run_path(str(ROOT / "docs" / "generate.py"))
    page = generator["PAGE"].read_text(encoding="utf-8")
    assert "<!-- table" in page
    assert generator["filled"](page) == page
