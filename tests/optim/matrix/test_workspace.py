"""The bookkeeping around CUDA graphs, with the graphs and the device mocked."""

import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from flatout.optim.matrix import workspace
from flatout.runtime import cache

pytestmark = pytest.mark.quick


@pytest.fixture
def replays(monkeypatch):
    """Stands in for `Replay`."""
    for module in (workspace, cache):
        monkeypatch.setattr(module, "is_capturing", lambda device: False)
    monkeypatch.setattr(cache, "stream_id", lambda device: -1)
    monkeypatch.setattr(workspace, "use_kernel", lambda *_, **__: True)
    monkeypatch.setattr(workspace, "capture", mock.Mock())
    monkeypatch.setattr(workspace, "Replay", mock.Mock())
    return workspace.Replay


def make_stack():
    group, device = {"cuda_graphs": True}, torch.device("cuda", 0)
    return SimpleNamespace(params=[None], group=group, device=device, workspace=None, graphs={})


def test_stacks_share_a_workspace_that_goes_with_the_last_of_them(replays):
    stacks = [make_stack(), make_stack()]
    for index in range(2):
        workspace.replay(stacks[index], print)
    assert stacks[0].workspace is stacks[1].workspace
    shared = weakref.ref(stacks[0].workspace)
    stacks.pop()
    assert shared() is not None
    stacks.pop()
    assert shared() is None


def test_a_graph_serves_until_an_address_or_a_number_changes(replays):
    stack, (x, y) = make_stack(), torch.zeros(2, 4)
    made = []
    for arguments in [(x, 1), (x[:], 1), (x, None), (x, 1), (x, 2), (y, 2)]:
        workspace.replay(stack, print, *arguments)
        made.append(replays.call_count)
    assert made == [1, 1, 2, 2, 3, 4]
