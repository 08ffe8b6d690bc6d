import pytest
import torch
from torch.nn import functional

import flatout
from flatout.padding import acceleration
from flatout.padding.plan import Plan
from flatout.runtime import gates
from support.ops_tensors import gradients

pytestmark = pytest.mark.usefixtures("kernels")


@pytest.fixture
def padded(monkeypatch):
    """The shapes of the results of the padded products so far."""
    shapes, call = [], Plan.__call__

    def noted(*arguments):
        result = call(*arguments)
        shapes.append(tuple(result.shape))
        return result

    monkeypatch.setattr(Plan, "__call__", noted)
    return shapes


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (functional.linear, [(2, 5, 7), (9, 7), (9,)]),
        (lambda x, w, b: torch.addmm(b, x, w, beta=0.5, alpha=2), [(5, 7), (7, 9), (9,)]),
        (torch.matmul, [(3, 5, 7), (3, 7, 9)]),
        (lambda x, table: x @ table.t(), [(5, 7), (9, 7)]),
    ],
)
def test_both_passes_of_torchs_products_are_padded(device, padded, product, shapes):
    inputs = [torch.randn(shape, device=device) for shape in shapes]
    expected = gradients(product, *inputs)
    # On its own thread, autograd would not see the backend that this test has chosen.
    with acceleration.accelerate(), torch.autograd.set_multithreading_enabled(False):
        actual = gradients(product, *inputs)
    assert len(padded) >= 3
    torch.testing.assert_close(actual, expected, check_stride=True)


def test_aligned_products_and_bad_ones_are_torchs(device, padded):
    x = torch.randn(8, 8, device=device)
    with acceleration.accelerate():
        torch.testing.assert_close(x @ x, (x[:, :, None] * x).sum(1))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            x[:, :7] @ x[:5]
        with pytest.raises(RuntimeError, match="dtype"):
            x[:, :7] @ x[:7].half()
    assert not padded


@pytest.mark.parametrize(
    ("inner", "columns", "is_filtered"),
    [(1024, 8, True), (1025, 8, False), (1023, 8, True), (1024, 1, True), (1024, 3, False)],
)
def test_only_large_unaligned_products_pass_the_gate(device, inner, columns, is_filtered):
    x = torch.ones(1024, inner, device=device)
    with flatout.backend("auto"), acceleration.accelerate():
        before = gates.tallies()["padding", "mm"]
        assert (x @ x[:columns].t()).eq(inner).all()
        after = gates.tallies()["padding", "mm"]
    assert (after.replaced + after.declined == before.replaced + before.declined) == is_filtered
