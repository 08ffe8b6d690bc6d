import pytest

from flatout.ops.routing import CALLS
from flatout.runtime.cache import forget_plans
from flatout.runtime.launch import Launch


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched so far."""
    names, call = [], Launch.__call__

    def recorded(launch, *arguments, **options):
        names.append(launch._kernel.fn.__name__)
        call(launch, *arguments, **options)

    def run_unplanned(launch, tensors, *values, programs=None):
        launch(*tensors, *values, grid=programs and (programs,))

    monkeypatch.setattr(Launch, "__call__", recorded)
    monkeypatch.setattr(Launch, "run", run_unplanned)
    CALLS.clear()  # A remembered call holds on to the method that it was made with.
    yield names
    CALLS.clear()


@pytest.fixture
def replanned():
    """For a test that changes how plans are made."""
    forget_plans()
    yield
    forget_plans()
