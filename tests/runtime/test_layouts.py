import array

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

from flatout.runtime import helper
from flatout.runtime.layouts import LayoutGuard, are_same, increment_versions

CHANGES = {
    "shape": lambda x: x.view(8, 2),
    "rank": lambda x: x.view(4, 4, 1),
    "strides": lambda x: x.t(),
    "dtype": lambda x: x.view(torch.float64),
    "conjugate": lambda x: x.conj(),
    "negated": torch._neg_view,
    "device": lambda x: x.to("meta"),
    "sparse": lambda x: x.to_sparse(),
    "subclass": lambda x: TwoTensor(x, x.clone()),
    "absent": lambda x: None,
}


@pytest.fixture
def guard_for(with_helper):
    def make(tensors):
        guard = LayoutGuard(tensors)
        guard.addresses(tensors)
        assert bool(guard._layouts) == with_helper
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


def test_the_helper_reads_gradients_where_they_are(guard_for, with_helper, device):
    params, grads = some_tensors(device), some_tensors(device)
    guard = guard_for(some_tensors(device))
    assert guard.addresses_of_grads(params) is None
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    assert guard.addresses_of_grads(params) == (guard.addresses(grads) if with_helper else None)
    params[3].grad = grads[3].t()
    assert guard.addresses_of_grads(params) is None


def test_identity_and_versions(with_helper, device):
    tensors = some_tensors(device)
    assert are_same([*tensors], tensors)
    assert are_same(tuple(tensors), tensors)
    assert not are_same(tensors[:3], tensors)
    assert not are_same([*tensors[:3], tensors[3].detach()], tensors)
    with torch.inference_mode():
        untracked = torch.zeros(1)
    increment_versions([*tensors, untracked, tensors[3].t()])
    assert [x._version for x in tensors] == [1, 1, 1, 2]


def test_a_helper_that_cannot_be_built_is_done_without(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "false")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    helper.wait()
    monkeypatch.setattr(helper, "loaded", None)
    helper.request.__wrapped__().join()
    assert helper.loaded is None
