import array
import shutil

import pytest
import torch

from flatout.runtime import layouts
from flatout.runtime.layouts import LayoutGuard

CHANGES = {
    "shape": lambda x: x.view(8, 2),
    "rank": lambda x: x.view(4, 4, 1),
    "strides": lambda x: x.t(),
    "dtype": lambda x: x.view(torch.float64),
    "conjugate": lambda x: x.conj(),
    "negated": torch._neg_view,
    "device": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "subclass": lambda x: x.as_subclass(type("Other", (torch.Tensor,), {})),
    "absent": lambda x: None,
}


@pytest.fixture(params=["torch's guards", "helper"])
def guard_for(request, monkeypatch):
    with_helper = request.param == "helper"
    if with_helper and not shutil.which("g++"):
        pytest.skip("needs a C++ compiler")
    monkeypatch.setattr(layouts, "_MANY", 1 if with_helper else 1000)

    def make(tensors):
        guard = LayoutGuard(tensors)
        layouts.wait_for_helper()
        guard.addresses(tensors)
        assert (guard._survey is not None) == with_helper
        return guard

    return make


def some_tensors(device):
    shapes = [(), (0, 3), (5,), (4, 4)]
    return [torch.zeros(shape, dtype=torch.complex64, device=device) for shape in shapes]


def test_like_tensors_give_their_addresses(guard_for, device):
    guard, others = guard_for(some_tensors(device)), some_tensors(device)
    others[2] = others[2].repeat(2)[3:8]
    assert array.array("q", guard.addresses(others)).tolist() == [x.data_ptr() for x in others]


@pytest.mark.parametrize("change", CHANGES)
def test_any_other_tensor_is_refused(guard_for, change, device):
    tensors = some_tensors(device)
    guard = guard_for(tensors)
    assert guard.addresses([*tensors[:3], CHANGES[change](tensors[3])]) is None
    assert guard.addresses(tensors)


def test_freed_memory_shows(guard_for, device):
    tensors = some_tensors(device)
    guard = guard_for(tensors)
    before = guard.addresses(tensors)
    tensors[3].untyped_storage().resize_(0)
    assert guard.addresses(tensors) != before


def test_all_works_if_the_helper_cannot_be_built(monkeypatch, tmp_path, device):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(layouts, "_MANY", 1)
    helper = layouts._helper.__wrapped__()
    assert isinstance(helper.exception(), RuntimeError)
    monkeypatch.setattr(layouts, "_helper", lambda: helper)
    tensors = some_tensors(device)
    guard = LayoutGuard(tensors)
    assert guard.addresses(tensors) == guard.addresses(tensors) is not None
    assert guard.addresses(tensors[::-1]) is None
