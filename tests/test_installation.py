"""Flatout installed outside the checkout, with only its required dependencies and no Triton.

The dependencies are linked in from this environment, so nothing is downloaded.
"""

import os
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[1]
pytest.importorskip("hatchling")


def run(*command, cwd):
    hidden = ("PYTHONPATH", "TRITON_INTERPRET")
    environment = {name: value for name, value in os.environ.items() if name not in hidden}
    environment["CUDA_VISIBLE_DEVICES"] = ""
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def needed_by(requirements, found):
    for requirement in map(Requirement, requirements):
        applies = requirement.marker is None or requirement.marker.evaluate({"extra": ""})
        if applies and requirement.name not in (*found, "triton"):
            found[requirement.name] = metadata.distribution(requirement.name)
            needed_by(found[requirement.name].requires or [], found)
    return found


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Built from the source distribution, so both are known to be complete."""
    folder = tmp_path_factory.mktemp("dist")
    built = run(sys.executable, "-m", "hatchling", "build", "-t", "sdist", "-d", folder, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-index", "--no-build-isolation"]
    built = run(*pip, "--no-cache-dir", *folder.glob("*.tar.gz"), cwd=folder)
    assert built.returncode == 0, built.stderr
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def home(tmp_path_factory, wheel):
    home = tmp_path_factory.mktemp("home")
    venv.create(home, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", vars={"base": home}))
    required = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    for distribution in needed_by(required, {}).values():
        for name in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / name).exists():
                (packages / name).symlink_to(distribution.locate_file(name))
    pip = [sys.executable, "-m", "pip", "--python", home / "bin" / "python", "install"]
    installed = run(*pip, "--no-deps", "--no-index", "--no-compile", wheel, cwd=home)
    assert installed.returncode == 0, installed.stderr
    return home


def test_the_wheel_holds_every_file_of_the_package(wheel):
    source = ROOT / "src"
    files = [path for path in source.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    expected = {path.relative_to(source).as_posix() for path in files}
    assert {"flatout/py.typed", "flatout/bench/report/page.html"} <= expected
    with zipfile.ZipFile(wheel) as archive:
        assert expected <= set(archive.namelist())


def test_every_feature_works_and_missing_extras_are_named(home):
    flatout = home / "bin" / "flatout"
    bench = run(flatout, "bench", "--quick", "--json", "results.json", cwd=home)
    assert bench.returncode == 0, bench.stdout + bench.stderr
    assert "CPU path" in bench.stdout
    assert "triton" not in bench.stdout

    rules = run(flatout, "pad", "rules", "shipped", cwd=home)
    assert rules.returncode == 0, rules.stderr

    report = run(flatout, "report", "results.json", "-o", "report", cwd=home)
    assert report.returncode == 2
    assert "pip install '.[report]'" in report.stderr
    estimator = "from flatout.sparse_coding import SparseCoder"
    assert (
        "pip install '.[learn]'" in run(home / "bin" / "python", "-c", estimator, cwd=home).stderr
    )
