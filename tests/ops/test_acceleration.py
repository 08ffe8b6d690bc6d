import contextlib
from unittest import mock

import pytest
import torch
from torch.nn import functional

from flatout import ops
from flatout.ops.scan import plan
from support.ops_calls import NAMES, calls, in_torch
from support.ops_tensors import gradients


def registrations():
    return [torch._C._dispatch_dump_table(f"aten::{name}") for name in ("cumsum", "add.Tensor")]


@pytest.mark.quick
@pytest.mark.parametrize("name", NAMES)
def test_accelerate_reaches_torchs_own_calls(device, kernels, launches, name):
    x, *others = calls(device)[name]

    def function(x):
        return in_torch(name)(x, *others)

    expected = gradients(function, x)
    with ops.accelerate():
        function(x)
        assert len(launches) == 1
        actual = gradients(function, x)
    torch.testing.assert_close(actual, expected)
    launches.clear()
    function(x)
    assert not launches


@pytest.mark.parametrize("align_corners", [False, True])
def test_accelerate_reaches_backward_passes(device, kernels, launches, align_corners):
    image, grid, *_ = calls(device)["grid_sample"]

    def function(image, grid):
        return functional.grid_sample(image, grid, align_corners=align_corners).cumsum(1)

    expected = gradients(function, image, grid)
    with ops.accelerate("scan", "grid_sample"):
        torch.testing.assert_close(gradients(function, image, grid), expected)
    assert launches.count("scan_kernel") == 2
    assert "sample_backward_kernel" in launches


def test_accelerate_keeps_no_memory_that_inductors_graphs_would_reject(device, kernels):
    x = torch.ones(65_537, device=device)
    with mock.patch.object(plan, "_workspaces", wraps=plan._workspaces) as pool:
        with ops.accelerate("scan"):
            assert x.cumsum(0)[-1] == len(x)
        assert pool.call_count == 0
        ops.cumsum(x, 0)
        assert pool.call_count == 1


@pytest.mark.quick
def test_accelerate_hands_back_what_it_does_not_take(device, launches):
    def program():
        x = torch.arange(6, device=device)
        doubles = x.double()
        return x + 1, 2.5 - x, x / 2, x.half() * 3, x[x > 2], doubles.cumsum(0), doubles.max(0)

    expected = program()
    with ops.accelerate():
        torch.testing.assert_close(program(), expected)
        with pytest.raises(IndexError):
            torch.ones(2, device=device).cumsum(3)
    assert not launches


@pytest.mark.quick
def test_accelerate_nests_and_restores_even_after_an_error():
    before, untouched = registrations(), torch._C._dispatch_dump_table("aten::mm")
    with contextlib.suppress(KeyError), ops.accelerate("scan"):
        with ops.accelerate():
            assert torch._C._dispatch_dump_table("aten::mm") == untouched
        assert [now == then for now, then in zip(registrations(), before, strict=True)] == [
            False,
            True,
        ]
        raise KeyError
    assert registrations() == before


@pytest.mark.quick
def test_accelerate_lists_the_valid_families():
    with pytest.raises(ValueError, match="'scan', 'reduction'"), ops.accelerate("scans"):
        pass
