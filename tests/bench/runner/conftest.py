import pytest


@pytest.fixture
def unwritten_memory_is_junk():
    """Switched off, since here the runner must see to it."""
