"""Without a GPU, kernels run in Triton's interpreter. With one, the same tests run on it."""

import os
import shutil

import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from torch.utils._python_dispatch import TorchDispatchMode

import flatout
from flatout.runtime import helper, precision, private
from flatout.runtime.backend import triton_installed
from support.ahead_of_time import Compiler, cards_named
from support.c_compiler import build_quickly
from support.hints import check_hints
from support.interpreter import (
    patch_language_once_a_launch,
    reduce_xor_in_numpy,
    skip_overflow_checks,
)
from support.launches import pin_choice

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"
    if triton_installed():
        check_hints()
        skip_overflow_checks()
        patch_language_once_a_launch()
        reduce_xor_in_numpy()

build_quickly()
os.environ["FLATOUT_TUNING"] = os.devnull  # The tables that this user has tuned must not count.

# Test tensors are small, and pytest-xdist already fills the cores.
torch.set_num_threads(1)
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    # On a GPU, shrinking a failure would compile a kernel for every try.
    phases=[Phase.explicit, Phase.generate] if HAS_GPU else list(Phase),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--cards",
        default="sm_90",
        help="the cards to compile kernels for: 'all', or a list such as 'sm_75,gfx942'",
    )
    parser.addoption(
        "--choice",
        type=int,
        help="give every launch setting its choice of this number, in place of the card's",
    )


@pytest.fixture(scope="session", autouse=True)
def chosen_settings(pytestconfig):
    if (number := pytestconfig.getoption("choice")) is not None:
        pin_choice(number, DEVICE)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def unwritten_memory_is_junk():
    """Or a kernel that skips an element could be handed the reference's freed answer."""
    with private.junk_in_new_cpu_tensors():
        yield


@pytest.fixture(scope="session")
def device():
    """Where kernels run: the GPU, or the CPU under the interpreter."""
    return DEVICE


@pytest.fixture
def kernels():
    """Forces the Triton path."""
    with flatout.backend("triton"):
        yield


@pytest.fixture(params=["reference", "triton"])
def backend(request):
    """Runs the test on both paths."""
    with flatout.backend(request.param):
        yield request.param


@pytest.fixture(params=[False, True], ids=["in Python", "with the helper"])
def with_helper(request, monkeypatch):
    """Runs the test without the helper in C++, and with it."""
    helper.request().join()
    if not request.param:
        monkeypatch.setattr(helper, "loaded", None)
    elif not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    return request.param


@pytest.fixture(scope="session")
def compile_ahead(pytestconfig):
    """See `Compiler.__call__`."""
    with Compiler(cards_named(pytestconfig.getoption("cards"))) as compiler:
        yield compiler


class RefuseFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for each in result if isinstance(result, tuple | list) else [result]:
            is_wide = getattr(each, "dtype", None) in (torch.float64, torch.complex128)
            assert not is_wide, f"{op} made a {each.dtype} tensor"
        return result


@pytest.fixture
def without_float64(monkeypatch):
    """The CPU poses as a device that has no float64, as Apple's GPUs have none."""
    monkeypatch.setattr(precision, "_WITHOUT_FLOAT64", {"cpu"})
    with RefuseFloat64():
        yield
