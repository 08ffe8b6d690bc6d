import copy
import math

import pytest
import torch

from flatout import optim
from flatout.optim import clipping

THEIRS = torch.nn.utils.clip_grad_norm_
TOLERANCES = {torch.float32: 1e-6, torch.bfloat16: 2e-2, torch.float16: 2e-3}


def with_grads(grads):
    params = [torch.zeros_like(grad).requires_grad_() for grad in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = grad
    return params


def awkward_grads(device, dtypes):
    """Whole blocks and a tail, an odd address, channels-last, one number and none."""
    made = [
        torch.randn(17_000),
        torch.randn(9001),
        torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch.randn(()),
        torch.randn(0, 3),
    ]
    grads = [x.to(device, dtypes[index % len(dtypes)]) for index, x in enumerate(made)]
    grads[1] = grads[1][1:]
    return grads


@pytest.mark.parametrize("order", [2, "inf"])
@pytest.mark.parametrize("max_norm", [0.5, 1e4])
@pytest.mark.parametrize(
    "dtypes",
    [[torch.float32], [torch.bfloat16], [torch.float16], [torch.bfloat16, torch.float32]],
    ids=str,
)
def test_it_clips_as_torch_does(kernels, device, dtypes, max_norm, order):
    grads = awkward_grads(device, dtypes)
    theirs = with_grads([grad.clone() for grad in grads if grad.numel()])
    norm = clipping.clip_with_kernels(grads, max_norm, float(order), False)
    tolerance = {"rtol": TOLERANCES[dtypes[0]], "atol": 1e-7}
    torch.testing.assert_close(norm, THEIRS(theirs, max_norm, order), **tolerance)
    torch.testing.assert_close(grads[:-1], [param.grad for param in theirs], **tolerance)


@pytest.mark.parametrize("order", [2, math.inf])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_what_is_not_finite_spreads_as_in_torch(kernels, device, bad, order):
    grads = [torch.tensor([1.0, bad], device=device), torch.ones(3, device=device)]
    ours, theirs = with_grads(grads), with_grads(copy.deepcopy(grads))
    with pytest.raises(RuntimeError, match="non-finite"):
        optim.clip_grad_norm_(ours, 1.0, order, error_if_nonfinite=True)
    assert grads[1].tolist() == [1, 1, 1]
    torch.testing.assert_close(
        [optim.clip_grad_norm_(ours, 1.0, order), *grads],
        [THEIRS(theirs, 1.0, order), *(param.grad for param in theirs)],
        equal_nan=True,
    )


def test_it_follows_gradients_that_move_and_change_shape(kernels, device, with_helper):
    held = []
    for length in (4, 4, 4, 9):
        held.append(grads := [torch.ones(5, device=device), torch.ones(length, device=device)])
        version = grads[0]._version
        norm = optim.clip_grad_norm_(iter(with_grads(grads)), 1.0)
        assert norm.item() == pytest.approx(math.sqrt(5 + length))
        assert grads[0]._version > version
    for grads in held:
        assert torch.cat(grads).norm().item() == pytest.approx(1)


@pytest.mark.parametrize("case", ["order 3", "gaps", "twice", "float64", "none"])
def test_other_calls_are_torchs(device, case):
    def clipped(clip):
        grad = torch.arange(8.0, device=device, dtype=torch.float64 if case == "float64" else None)
        params = with_grads([grad[::2] if case == "gaps" else grad])
        params = {"twice": params * 2, "none": [torch.ones(2, device=device)]}.get(case, params)
        norm = clip(params, 1.0, 3 if case == "order 3" else 2, foreach=False)
        return norm, grad

    torch.testing.assert_close(clipped(optim.clip_grad_norm_), clipped(THEIRS))


def test_the_kernels_refuse_gaps_and_repeats(kernels, device):
    grad = torch.ones(8, device=device)
    assert "gaps" in clipping.clip_with_kernels([grad[::2]], 1.0, 2.0, False)
    assert "twice" in clipping.clip_with_kernels([grad, grad], 1.0, 2.0, False)
    assert grad.tolist() == [1] * 8


def test_gradients_that_keep_changing_go_to_torch(device, monkeypatch):
    monkeypatch.setattr(clipping, "use_kernel", lambda *_: True)
    monkeypatch.setattr(clipping, "_credit", 2.0)
    outcomes = [
        clipping.clip_with_kernels([torch.ones(size, device=device)], 1.0, 2.0, False)
        for size in (121, 144, 169, 121)
    ]
    assert outcomes == [11, 12, "the set of gradients keeps changing", 11]


def test_a_parameter_must_be_a_tensor():
    with pytest.raises(TypeError, match="a parameter is a dict; it must be a tensor"):
        optim.clip_grad_norm_([{"params": []}], 1.0)


def test_it_can_be_compiled(device):
    params = with_grads([torch.ones(4, device=device)])
    clip = torch.compile(
        lambda: optim.clip_grad_norm_(params, 1.0), backend="eager", fullgraph=True
    )
    assert clip().item() == 2
    assert params[0].grad.tolist() == pytest.approx([0.5] * 4)


@pytest.mark.gpu
def test_more_blocks_than_programs_and_a_cuda_graph(device):
    grads = [torch.randn(size, device=device) for size in (30_000_001, 77, 5_000_000)]
    params = with_grads(grads)
    optim.clip_grad_norm_(params, 1.0)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        norm = optim.clip_grad_norm_(params, 1.0)
    for _ in range(2):
        whole = torch.cat([grad.normal_() for grad in grads]).double()
        graph.replay()
        torch.testing.assert_close(norm, whole.norm().float())
        torch.testing.assert_close(
            torch.cat(grads), (whole / whole.norm()).float(), atol=0, rtol=2e-6
        )


def clip_large_gradients():
    for dtype in (torch.float32, torch.bfloat16):
        optim.clip_grad_norm_(with_grads([torch.empty(2**20, dtype=dtype)]), 1.0)


def test_it_compiles_ahead(compile_ahead):
    for kernel in compile_ahead(clip_large_gradients):
        assert kernel.has_wide_loads
        assert not kernel.spilled_bytes
