import pytest
import torch

import flatout
from flatout.bench import doctor
from flatout.bench.doctor import KERNEL_CHECKS
from flatout.runtime.backend import why_no_kernels
from flatout.runtime.launch import Launch
from support.ahead_of_time import CARDS
from support.c_compiler import building_with
from support.command import run_flatout


def test_doctor_names_each_features_path_and_checks_its_kernels(capsys):
    with flatout.backend("reference"):
        done = run_flatout(capsys, "doctor")
    assert done.status == 0, done.out
    assert f"torch {torch.__version__}" in done.out
    assert done.out.count("the backend is set to 'reference'") == 6
    assert done.out.count("right to") == len(KERNEL_CHECKS) == 15


@pytest.fixture
def idle_kernels(monkeypatch):
    """Kernels do nothing, so their results are NaN, with which deterministic mode fills memory."""
    monkeypatch.setattr(Launch, "__call__", lambda *_, **__: None)
    monkeypatch.setattr(Launch, "run", lambda *_, **__: None)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.skipif(torch.cuda.is_available(), reason="would leave garbage in a GPU's scratch")
def test_every_check_fails_if_its_kernels_do_not_work(capsys, idle_kernels):
    done = run_flatout(capsys, "doctor")
    assert done.status == 1
    assert "WRONG" in done.out
    assert "right to" not in done.out


@pytest.mark.parametrize(
    ("card", "reason", "features"),
    [(75, "tensor cores only from compute capability 8.0", 3), ("gfx942", "only on NVIDIA", 6)],
)
def test_doctor_says_why_a_card_takes_the_reference_path(monkeypatch, card, reason, features):
    monkeypatch.setattr("flatout.runtime.device._cuda_facts", lambda index: CARDS[card])
    monkeypatch.setattr(doctor, "why_no_kernels", why_no_kernels.__wrapped__)
    texts = [finding.text for finding in doctor._paths(torch.device("cuda", 0))]
    assert sum(reason in text for text in texts) == features


def test_doctor_says_what_to_install_without_a_compiler(capsys, monkeypatch):
    monkeypatch.setenv("CC", "absent")
    monkeypatch.setattr(doctor, "KERNEL_CHECKS", ())
    with building_with([]):
        done = run_flatout(capsys, "doctor")
    assert "there is no C compiler, so optim and embedding run several times slower" in done.out
    assert "apt-get install gcc" in done.out


def test_what_is_missing_comes_with_its_remedy(capsys, monkeypatch):
    monkeypatch.setattr(doctor, "installed_version", lambda package: None)
    monkeypatch.setattr(doctor, "triton_installed", lambda: False)
    done = run_flatout(capsys, "doctor")
    assert done.status == 0
    assert "pip install triton" in done.out
    assert "pip install '.[report]'" in done.out


@pytest.mark.parametrize("version", ["3.6.0", "3.9.0"])
def test_numpy_is_blamed_only_with_the_triton_that_minds_it(monkeypatch, version):
    monkeypatch.setattr(doctor, "interpreting", lambda: True)
    monkeypatch.setattr(doctor, "installed_version", lambda package: version)
    assert ("NumPy" in doctor._kernel_advice()) == (version == "3.6.0")
