import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from flatout import ops
from flatout.runtime.faults import raise_pending_fault
from support.ops_tensors import (
    FLOATS,
    INF,
    NAN,
    assert_close,
    assert_like_float64,
    assert_second_derivatives,
    dims_of,
    gradients,
    guarded,
    shapes,
    tensors,
    widened,
)

NAMES = ["softmax", "log_softmax", "logsumexp"]
pytestmark = pytest.mark.usefixtures("kernels")


@pytest.mark.filterwarnings("ignore:All-NaN slice")  # The interpreter's.
@pytest.mark.parametrize("name", NAMES)
@given(data=st.data())
def test_any_layout_with_wild_values(device, name, data):
    x = data.draw(tensors(device, data.draw(shapes(1)), FLOATS))
    dim = data.draw(dims_of(x))
    actual = getattr(ops, name)(x, dim)
    assert actual.is_contiguous()
    assert_close(actual, getattr(torch, name)(widened(x), dim), roundings=8, atol=1e-5)


# Held; walked; walked at odd offsets; cut into spans; and the same down columns.
LONG = [
    ((3, 700), 1),
    ((2, 16400), 1),
    ((3, 16391), 1),
    ((70001,), 0),
    ((150, 33), 0),
    ((2100, 17), 0),
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("shape", "dim"), LONG)
@pytest.mark.parametrize("name", NAMES)
def test_long_lanes_forward_and_backward(device, name, shape, dim, dtype):
    x = guarded(torch.randn(shape, device=device).mul(3).to(dtype))
    assert_like_float64(
        lambda x: getattr(ops, name)(x, dim), lambda x: getattr(torch, name)(x, dim), x
    )


@pytest.mark.parametrize("name", NAMES)
def test_wild_values_in_a_lane_of_many_spans(device, name):
    x = torch.randn(5, 40_000, device=device) - 300
    x[0, :30_000], x[1], x[2, 7], x[3, -1] = -INF, -INF, INF, NAN
    assert_close(getattr(ops, name)(x, 1), getattr(torch, name)(widened(x), 1), 64, 1e-5)


@pytest.mark.quick
def test_a_dtype_is_what_the_input_is_cast_to(device):
    x = torch.randn(4, 9, device=device)
    for given_x, dtype in ((x.bfloat16(), torch.float32), (x, torch.bfloat16)):
        actual = gradients(lambda x, dtype=dtype: ops.softmax(x, 1, dtype), given_x)
        torch.testing.assert_close(
            actual,
            gradients(lambda x, dtype=dtype: x.softmax(1, dtype), given_x),
            rtol=0.02,
            atol=2e-3,
        )


@pytest.mark.quick
def test_logsumexp_over_several_dimensions(device):
    x = torch.randn(3, 4, 5, device=device).permute(2, 0, 1)
    assert_like_float64(
        lambda x: ops.logsumexp(x, (0, 2), True),
        lambda x: x.contiguous().logsumexp((0, 2), True),
        x,
    )


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("is_weighted", [False, True])
@pytest.mark.parametrize("shape", [(5, 7), (3, 8199), (2, 21, 3, 5)])
def test_cross_entropy_with_every_option(device, shape, is_weighted, smoothing, reduction):
    logits = guarded(torch.randn(shape, device=device) * 3)
    target = torch.randint(shape[1], (shape[0], *shape[2:]), device=device)
    target.view(-1)[:3] = torch.tensor([2, 0, shape[1] - 1])
    weight = torch.rand(shape[1], device=device) if is_weighted else None

    def loss(function):
        options = {"ignore_index": 2, "reduction": reduction, "label_smoothing": smoothing}
        return lambda x: function(
            x, target.to(x.device), weight.to(x) if is_weighted else None, **options
        )

    assert_like_float64(loss(ops.cross_entropy), loss(functional.cross_entropy), logits)


@pytest.mark.quick
def test_cross_entropy_of_huge_logits_and_of_no_targets(device):
    logits, target = torch.randn(4, 9, device=device) + 1e5, torch.arange(4, device=device)
    assert_like_float64(
        lambda x: ops.cross_entropy(x, target),
        lambda x: functional.cross_entropy(x, target.to(x.device)),
        logits,
    )
    loss, grad = gradients(lambda x: ops.cross_entropy(x, target * 0 - 100), logits)
    assert loss.isnan()
    assert not grad.any()


def test_cross_entropy_under_autocast_and_in_channels_last(device):
    logits = torch.randn(2, 6, 3, 5, device=device).bfloat16().to(memory_format=torch.channels_last)
    target = torch.randint(6, (2, 3, 5), device=device)
    with torch.autocast(device.type, torch.bfloat16):
        loss, grad = gradients(lambda x: ops.cross_entropy(x, target), logits)
        assert loss.dtype == functional.cross_entropy(logits, target).dtype
    expected = gradients(lambda x: functional.cross_entropy(x, target.cpu()), widened(logits))
    assert_close(loss, expected[0], 16)
    assert_close(grad, expected[1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="there it is fatal")
@pytest.mark.parametrize("bad", [-1, 9, 2**40])
def test_a_bad_target_gives_nan_and_is_raised(device, bad):
    loss = ops.cross_entropy(guarded(torch.zeros(2, 9)), torch.tensor([0, bad]))
    assert loss.isnan()
    with pytest.raises(IndexError, match=f"target {bad}; it must be below 9"):
        raise_pending_fault()


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["cross_entropy(x, ids)", "index_add(x, 0, ids, x)"])
def test_a_bad_index_is_fatal_as_in_torch(call):
    program = (
        "import torch, flatout; from flatout import ops\n"
        "x, ids = torch.ones(2, 9, device='cuda'), torch.tensor([0, 9], device='cuda')\n"
        f"with flatout.backend('triton'): print(ops.{call}.sum().item())"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode
    assert "out of bounds" in done.stderr


@pytest.mark.gpu
def test_cross_entropy_makes_nothing_of_the_logits_size_but_their_gradient(device):
    logits = torch.randn(512, 50257, device=device, dtype=torch.bfloat16, requires_grad=True)
    target = torch.randint(50257, (512,), device=device)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        loss = ops.cross_entropy(logits, target)
    loss.backward()
    assert torch.cuda.max_memory_allocated() - before < 1.1 * logits.nbytes


@pytest.mark.parametrize("name", [*NAMES, "cross_entropy"])
def test_second_derivatives(device, name):
    other = torch.tensor([0, 4, 2], device=device) if name == "cross_entropy" else 1
    in_torch = getattr(torch, name, functional.cross_entropy)
    x = torch.randn(3, 5, device=device)
    assert_second_derivatives(
        lambda x: getattr(ops, name)(x, other), lambda x: in_torch(x, other), x
    )
