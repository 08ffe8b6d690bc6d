import re
import runpy
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch.autograd import forward_ad

from flatout.runtime import private

pytestmark = pytest.mark.quick


def test_this_torch_has_every_name():
    missing = {name for name, x in vars(private).items() if getattr(x, "__name__", "") == "Missing"}
    only_with_cuda = {"raw_stream", "end_allocating_to_pool"}
    assert missing <= (set() if torch.backends.cuda.is_built() else only_with_cuda)


def test_no_other_module_calls_a_private_function_in_place():
    """ruff's ban lets through names that also end in an underscore."""
    files = Path(private.__file__).parents[1].rglob("*.py")
    assert [x.name for x in files if re.search(r"torch\._[a-z]", x.read_text())] == ["private.py"]


@pytest.mark.parametrize(
    ("owner", "dropped", "use"),
    [
        (torch._C, "_is_any_autocast_enabled", "is_autocasting"),
        (torch.utils._python_dispatch, "TorchDispatchMode", "DispatchMode"),
        (forward_ad, "_current_level", "forward_ad_level"),
        (torch.nn.parallel.DistributedDataParallel, "_active_ddp_module", "running_ddp"),
    ],
)
def test_a_dropped_name_fails_only_its_own_call_and_names_the_version(
    monkeypatch, owner, dropped, use
):
    monkeypatch.delattr(owner, dropped)
    names = runpy.run_path(private.__file__)
    assert names["tensor_version"](torch.zeros(1).add_(1)) == 1
    with pytest.raises(RuntimeError, match=dropped) as raised:
        names[use]()
    assert f"torch {metadata.version('torch')} lacks" in str(raised.value)
