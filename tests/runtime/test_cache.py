import copy
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.autograd import forward_ad

import flatout
from flatout.runtime import cache
from flatout.runtime.cache import Scratch
from flatout.runtime.memo import CallMemo

pytestmark = pytest.mark.quick
CPU = torch.device("cpu")


@pytest.fixture
def memo():
    memo = CallMemo(capacity=4)
    memo.remember("add", torch.add, torch.ones(3, 3), torch.ones(3, 3))
    return memo


def test_a_like_call_runs_on_its_own_tensors(memo):
    a, b = torch.randn(2, 3, 3)
    assert torch.equal(memo.recall("add", a, b), a + b)
    assert memo.recall("sub", a, b) is None
    assert memo.recall("add", a) is None


@pytest.mark.parametrize(
    "other",
    [
        lambda: torch.ones(3, 3).t(),
        lambda: torch.ones(3, 1),
        lambda: torch.ones(3, 3).double(),
        lambda: torch.ones(3, 3, requires_grad=True),
        lambda: torch.ones(3, 3).to_sparse(),
        lambda: torch.nested.nested_tensor([torch.ones(3), torch.ones(2)]),
        lambda: 2.0,
    ],
)
def test_another_kind_of_tensor_is_not_recalled(memo, other):
    assert memo.recall("add", torch.ones(3, 3), other()) is None
    assert memo.recall("add", other(), torch.ones(3, 3)) is None


@pytest.mark.parametrize(
    "mode",
    [
        torch.no_grad,
        forward_ad.dual_level,
        lambda: torch.autocast("cpu"),
        lambda: flatout.backend("reference"),
    ],
)
def test_a_call_in_another_mode_is_not_recalled(memo, mode):
    x, y = torch.ones(2, 3, 3)
    assert memo.recall("add", x, y) is not None
    with mode():
        assert memo.recall("add", x, y) is None


def test_the_least_recently_used_call_goes_first(memo):
    x, y = torch.ones(2, 3, 3)
    for length in range(1, 9):
        memo.remember("neg", torch.neg, torch.ones(length))
        assert memo.recall("add", x, y) is not None
    assert memo.recall("neg", torch.ones(8)) is not None
    assert memo.recall("neg", torch.ones(1)) is None


def zeros(device, size):
    return torch.zeros(size, device=device)


def test_scratch_is_shared_only_on_one_stream_and_thread(monkeypatch):
    scratch = Scratch(zeros, capacity=8)
    first = scratch(CPU, 4)
    assert scratch(CPU, 4) is first
    assert scratch(CPU, 5).shape == (5,)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(scratch, CPU, 4).result() is not first
    monkeypatch.setattr(cache, "stream_id", lambda _: 7)
    assert scratch(CPU, 4) is not first


def test_a_captured_graph_owns_its_scratch(monkeypatch):
    scratch, own = Scratch(zeros, capacity=8), torch.zeros(1)
    shared = scratch(CPU, 4, captured=lambda: own)
    monkeypatch.setattr(cache, "is_capturing", lambda _: True)
    captured = [scratch(CPU, 4), scratch(CPU, 4)]
    assert len({id(each) for each in (shared, own, *captured)}) == 4
    assert scratch(CPU, 4, captured=lambda: own) is own


def test_scratch_beyond_the_capacity_lasts_while_it_is_held():
    scratch = Scratch(zeros, capacity=1)
    held, dropped, latest = scratch(CPU, 1), *(weakref.ref(scratch(CPU, n)) for n in (2, 3))
    assert dropped() is None
    assert latest() is not None
    assert scratch(CPU, 1) is held
    kept = weakref.ref(held)
    del scratch, held
    assert kept() is None


def test_scratch_made_in_inference_mode_can_be_written_outside_it():
    scratch = Scratch(zeros, capacity=1)
    with torch.inference_mode():
        scratch(CPU, 2)
    assert scratch(CPU, 2).add_(1).tolist() == [1, 1]


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_scratch_starts_empty(clone):
    scratch = Scratch(zeros, capacity=1)
    scratch(CPU, 2).fill_(1)
    assert clone(scratch)(CPU, 2).tolist() == [0, 0]
