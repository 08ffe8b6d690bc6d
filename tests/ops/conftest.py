import pytest

from flatout.ops import routing
from flatout.ops.indexing import api as indexing
from flatout.ops.sampling import api as sampling
from flatout.ops.scan import api as scan
from flatout.runtime.launch import Launch


@pytest.fixture
def launches(monkeypatch):
    """The names of the kernels launched so far."""
    names, call = [], Launch.__call__

    def recorded(launch, *arguments, **options):
        names.append(launch._kernel.fn.__name__)
        call(launch, *arguments, **options)

    def run_unplanned(launch, tensors, *values):
        launch(*tensors, *values)

    monkeypatch.setattr(Launch, "__call__", recorded)
    monkeypatch.setattr(Launch, "run", run_unplanned)
    return names


@pytest.fixture
def replanned():
    """For a test that changes how plans are made."""

    def forget_plans():
        routing.CALLS.clear()
        for cache in (scan._plan, indexing._plan, sampling._plan, sampling._backward_plan):
            cache.cache_clear()

    forget_plans()
    yield
    forget_plans()
