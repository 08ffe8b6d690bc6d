import subprocess
import sys

import pytest
import torch
from torch.nn import functional

from flatout import ops
from flatout.ops.scatter import plan
from flatout.ops.scatter.sorting import Keys, sort
from support.ops_tensors import NAN, assert_identical, assert_like_float64, gradients, guarded

pytestmark = pytest.mark.usefixtures("kernels")


def ids_of(kind, count, size, device):
    if kind == "equal":
        return torch.full((count,), size - 1, device=device)
    return (size * torch.rand(count, device=device) ** (8 if kind == "skewed" else 1)).long()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["uniform", "skewed", "equal"])
@pytest.mark.parametrize(("count", "width"), [(1, 3), (32, 1), (33, 130), (1100, 8)])
def test_index_add_through_every_level(device, count, width, kind, dtype):
    ids = ids_of(kind, count, 40, device)
    x, source = (guarded(torch.randn(rows, width, device=device).to(dtype)) for rows in (40, count))
    assert_like_float64(
        lambda x, source: ops.index_add(x, 0, ids, source, alpha=0.5),
        lambda x, source: x.index_add(0, ids.to(x.device), source, alpha=0.5),
        *(x, source),
    )


@pytest.mark.parametrize("kind", ["uniform", "skewed", "equal"])
@pytest.mark.parametrize(("count", "size"), [(64, 40), (97, 200), (300, 12)])
def test_chunks_of_several_rounds(device, monkeypatch, count, size, kind):
    monkeypatch.setattr(plan, "_FEWEST_PROGRAMS", 1)
    ids = ids_of(kind, count, size, device)
    x, source = (guarded(torch.randint(9, (n, 128), device=device).float()) for n in (size, count))
    assert_identical(ops.index_add(x, 0, ids, source), x.index_add(0, ids, source))


@pytest.mark.parametrize(("size", "count"), [(1, 1), (255, 512), (256, 1100), (2**30, 300)])
def test_the_sort_is_stable_and_puts_bad_ids_last(device, size, count):
    ids = torch.randint(-size - 2, size + 2, (count, 2), device=device)[:, 0]
    keys = torch.where(ids < 0, ids + size, ids)
    keys = torch.where((keys < 0) | (keys >= size) | (keys == 3), size, keys)
    actual = sort(ids, Keys(size, wraps=True, skipped=3))
    assert torch.equal(torch.stack(actual).long(), torch.stack(keys.sort(stable=True)))


@pytest.mark.gpu
def test_the_sort_of_many_blocks(device):
    ids = ids_of("skewed", 3_000_001, 70_000, device)
    actual = sort(ids, Keys(70_000))
    assert torch.equal(torch.stack(actual).long(), torch.stack(ids.sort(stable=True)))


@pytest.mark.quick
def test_a_middle_dimension_and_a_nan_that_stays_in_its_row(device):
    x, source = (
        torch.zeros(2, 5, 3, device=device),
        torch.ones(3, 70, 2, device=device).permute(2, 1, 0),
    )
    ids = torch.arange(70, dtype=torch.int32, device=device) % 4
    source[0, 9, 1] = NAN
    assert_identical(ops.index_add(x, 1, ids, source), x.index_add(1, ids, source))


@pytest.mark.parametrize("route", ["index", "embedding", "padded embedding", "index_add_"])
def test_accelerate_reaches_the_sums(device, launches, route):
    ids = ids_of("skewed", 90, 11, device).view(9, 10)
    function = {
        "index": lambda x: x[ids - 11],
        "embedding": lambda x: functional.embedding(ids, x),
        "padded embedding": lambda x: functional.embedding(ids, x, padding_idx=0),
        "index_add_": lambda x: (x * 2).index_add_(0, ids[0], x[:10]),
    }[route]
    x = torch.randn(11, 6, device=device)
    expected = gradients(function, x)
    # On its own thread, autograd would not see the backend that this test has chosen.
    with ops.accelerate("scatter"), torch.autograd.set_multithreading_enabled(False):
        torch.testing.assert_close(gradients(function, x), expected)
    assert "add_runs_kernel" in launches


@pytest.mark.gpu
def test_large_sums_are_right_and_repeat_bit_for_bit(device):
    ids, source = ids_of("skewed", 200_000, 5000, device), torch.randn(200_000, 96, device=device)
    x = torch.zeros(5000, 96, device=device)
    first, second = (ops.index_add(x, 0, ids, source) for _ in range(2))
    assert torch.equal(first, second)
    expected = x.double().index_add(0, ids, source.double())
    torch.testing.assert_close(first.double(), expected, rtol=1e-5, atol=1e-3)


@pytest.mark.gpu
def test_a_bad_index_is_fatal_as_in_torch():
    program = (
        "import torch, flatout.ops; torch.set_default_device('cuda'); "
        "x, ids = torch.ones(2**17, 128), torch.arange(2**17) + 1; "
        "flatout.ops.index_add(x, 0, ids, x); torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "scatter/sorting.py" in done.stderr
    assert "index out of bounds" in done.stderr
