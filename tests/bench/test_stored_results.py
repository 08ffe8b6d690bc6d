"""Results that earlier releases wrote must open for ever, and mean the same."""

import csv
import json
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from flatout.bench import Case, Results
from flatout.bench.runner.checking import fingerprint
from flatout.bench.runner.sources import Digests
from support.command import run_flatout

STORED = Path(__file__).parents[1] / "fixtures" / "bench" / "results-1.json"


@pytest.mark.quick
def test_version_1_has_its_values():
    results = Results.load(STORED)
    assert (results.source, results.seed, results.complete) == ("script", 0, True)
    assert (results.environment.card, results.environment.path) == ("AMD EPYC", "reference")
    assert results.ceilings.bytes_per_second == pytest.approx(35.4817e9, rel=1e-5)
    assert not results.ok
    assert type(results.cases[0].parameters["length"]) is int
    assert (results.pending, results.digests) == ([], {})

    small, large = results.cases
    assert (small.name, small.fingerprint) == ("silu/4096", "f8ef02e8159a9c70")
    assert (small.flops, small.unit, small.units) == (16384, "element", 4096)
    assert {outcome.flops for outcome in small.outcomes} == {16384}
    assert small.parameters == {"length": 4096, "dtype": "float32"}
    assert [(each.name, each.ours, each.status, each.reason) for each in large.outcomes] == [
        ("mine", True, "ok", ""),
        ("torch", False, "ok", ""),
        ("relu", False, "wrong", "error 3.5e-01 is above 3.5e-05"),
        ("absent", False, "skipped", "some_package is not installed"),
    ]
    assert large.outcomes[0].samples == {
        "call": [9.13e-05, 8.7058e-05, 8.7234e-05, 8.6709e-05, 0.00011796, 8.6563e-05]
    }


def assert_holds(value, stored):
    """`value` has all that `stored` has. A later version may have more fields."""
    if isinstance(stored, dict):
        for name, part in stored.items():
            assert_holds(value[name], part)
    elif isinstance(stored, list):
        for pair in zip(value, stored, strict=True):
            assert_holds(*pair)
    else:
        assert value == stored


def test_version_2_says_what_it_lacks_and_what_it_was_made_from():
    results = Results.load(STORED.with_name("results-2.json"))
    assert ([case.name for case in results.cases], results.pending) == (
        ["double/64"],
        ["double/128"],
    )
    assert not results.complete
    assert results.digests.keys() == {"<flatout>", "cases.py"}


@pytest.mark.quick
@pytest.mark.parametrize("version", [1, 2])
def test_nothing_is_lost_when_saved_again(tmp_path, version):
    path = STORED.with_name(f"results-{version}.json")
    Results.load(path).save(tmp_path / "again.json")
    stored = json.loads(path.read_text())
    del stored["version"]
    assert_holds(json.loads((tmp_path / "again.json").read_text()), stored)


@pytest.mark.quick
def test_a_workload_keeps_its_fingerprint():
    """Or every comparison with a stored run would be inconclusive."""
    case = Case(name="any", inputs=lambda: torch.ones(64), candidates={"a": abs}, reference=abs)
    (stored,) = Results.load(STORED.with_name("results-2.json")).cases
    assert fingerprint(case, [case.inputs()]) == stored.fingerprint


def test_compare_judges_a_new_run_against_version_1(tmp_path, capsys):
    assert run_flatout(capsys, "compare", STORED, STORED).status == 0

    later = Results.load(STORED)
    samples = later.cases[1].outcomes[0].samples
    samples["call"] = [3 * seconds for seconds in samples["call"]]
    later.save(tmp_path / "later.json")
    finished = run_flatout(capsys, "compare", STORED, tmp_path / "later.json")
    assert finished.status == 1
    assert "1 slower" in finished.out


def read_csv(path):
    def parsed(cell):
        try:
            return float(cell)
        except ValueError:
            return cell

    rows = csv.DictReader(path.read_text().splitlines())
    return [{column: parsed(cell) for column, cell in row.items()} for row in rows]


def test_report_takes_version_1_and_keeps_the_columns_of_its_csv(tmp_path, capsys):
    assert run_flatout(capsys, "report", STORED, "-o", tmp_path).status == 0
    assert "silu/65536" in (tmp_path / "index.html").read_text()
    written, stored = read_csv(tmp_path / "results.csv"), read_csv(STORED.with_suffix(".csv"))
    for row, expected in zip(written, stored, strict=True):
        assert {column: row[column] for column in expected} == pytest.approx(expected)


@pytest.mark.parametrize("name", ["cuda_utils", "__triton_launcher", "my_kernel"])
def test_results_name_the_users_modules_and_no_compilers_cache(monkeypatch, tmp_path, name):
    monkeypatch.delitem(sys.modules, name, raising=False)
    digests = Digests([])
    monkeypatch.setitem(sys.modules, name, SimpleNamespace(__file__=str(tmp_path / f"{name}.so")))
    assert any(name in path for path in digests.so_far()) == (name == "my_kernel")
