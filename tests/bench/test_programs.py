import ast
import contextlib
import importlib
import importlib.util
from pathlib import Path

import pytest
import torch

from flatout import bench
from flatout.acceleration.regions import find_regions
from flatout.bench import programs
from flatout.bench.report.programs import table
from flatout.bench.suites.programs import cases

CPU = torch.device("cpu")


def test_no_program_imports_flatout():
    for path in Path(programs.__file__).parent.glob("*.py"):
        imports = (x for x in ast.walk(ast.parse(path.read_text())) if "Import" in type(x).__name__)
        assert not any("flatout" in ast.unparse(node) for node in imports)


@pytest.mark.parametrize("name", programs.PROGRAMS)
def test_a_program_steps_and_has_blocks(name):
    for package in programs.PROGRAMS[name]:
        pytest.importorskip(package)
    model, step = importlib.import_module(f"flatout.bench.programs.{name}").build(CPU, small=True)
    first, second = step(), step()
    assert torch.equal(first, second) if name == "generate" else second < first
    assert bool(find_regions(model).blocks) == (name not in ("autoencoder", "mlp"))


def test_the_table(monkeypatch):
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda x: (x != "timm" and find_spec(x)) or None
    )
    names = ("programs/vit", "programs/mlp")
    chosen = [case for case in cases(CPU, small=True, quick=False) if case.name in names]
    results = bench.run(chosen, device=CPU, seconds=0, show=False)
    titles, (vit, mlp) = table(results)
    assert titles == ["Program", "plain", "flatout run", "Losses"]
    assert vit == ["vit", "skipped", "skipped", ""]
    assert results.cases[0].outcomes[0].reason == "timm is not installed"
    assert "× (" in mlp[2]
    assert mlp[3] == "0e+00"


def test_a_candidates_context_surrounds_only_its_own_calls():
    inside = []

    @contextlib.contextmanager
    def context():
        inside.append(True)
        yield
        inside.clear()

    candidates = {
        "within": bench.Candidate(lambda x: x * len(inside), context=context),
        "without": lambda x: x + len(inside),
    }
    reference = candidates["without"]
    assert bench.compare(candidates, torch.ones(3), reference=reference, seconds=0, show=False).ok
