import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from flatout.bench import Results

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def python_blocks(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}.py"  # A real file, because Triton reads a kernel's source.
    script.write_text("\n".join(python_blocks(page)))
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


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
