import pytest
import torch

from flatout.bench.runner.sources import SUITES, Source

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("suite", [None, *SUITES])
@pytest.mark.parametrize("quick", [False, True])
@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_each_built_in_case_has_its_own_name(suite, quick, kind):
    """Listing cases touches no device, so the full sizes are checked without a GPU too."""
    names = [case.name for case in Source(suite, quick=quick).cases(torch.device(kind, 0))]
    assert len(set(names)) == len(names) > 0


def test_an_error_in_a_users_file_names_its_line(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # So that `sys.path` is restored.
    path = tmp_path / "cases.py"
    path.write_text("def cases(device):\n    return 1 / 0")
    with pytest.raises(
        ValueError, match=r"cases\.py: line 2: ZeroDivisionError: division by zero$"
    ):
        Source(str(path)).cases(torch.device("cpu"))
