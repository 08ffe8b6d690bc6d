import math

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import flatout
from flatout.acceleration import clipping, shadow
from flatout.acceleration.account import Account
from flatout.acceleration.verifying import Verifier


def check(ours, theirs, *args, overload="op"):
    account = Account()
    Verifier(account).check_op(overload, ours, theirs, args, {})
    return account.verified.total()


def spoiled(x, value):
    x = x.clone()
    x.view(-1)[3] = value
    return x


@pytest.mark.parametrize(
    ("ours", "message"),
    [
        (lambda x: x * 1.0001, r"op on float32 \(300, 300\) differs from torch by 1.0e-04"),
        (lambda x: spoiled(x, x.view(-1)[3].item() + 0.001), "differs"),
        (lambda x: spoiled(x, math.nan), "by inf"),
        (lambda x: x.double(), "gives float64"),
        (lambda x: x + (x - x.detach()), "differs"),  # In its gradient.
        (lambda x: (x.clone(), x.detach().zero_())[0], "differs"),  # In what it leaves behind.
    ],
)
def test_a_difference_fails(ours, message):
    x = torch.randn(300, 300, requires_grad=True)
    before = x.detach().clone()
    with pytest.raises(AssertionError, match=message):
        check(ours, torch.clone, x)
    assert torch.equal(x, before)
    assert x.grad is None


def test_torchs_own_rounding_is_no_difference():
    def one_by_one(x):
        return sum(x.unbind())

    x = torch.ones(600, 2, dtype=torch.bfloat16)
    assert one_by_one(x).tolist() == [256, 256]
    assert check(lambda x: x.sum(0), one_by_one, x) == 1


def test_ties_may_be_broken_either_way_but_indices_must_be_right():
    x = torch.tensor([[1.0, 3, 3, 0]])

    def choosing(index):
        return lambda x, k: (x.topk(k).values, torch.tensor([[index]]))

    assert check(choosing(1), choosing(2), x, 1, overload="topk") == 1
    with pytest.raises(AssertionError):
        check(choosing(0), choosing(2), x, 1, overload="topk")


def test_a_call_that_is_declined_is_not_counted():
    assert check(lambda x: None, torch.clone, torch.ones(3)) == 0


def test_a_wrong_step_fails_even_if_the_program_catches_it(kernels, device, monkeypatch):
    step = shadow.Shadow.step

    def too_far(self, optimizer):
        step(self, optimizer)
        param.detach().add_(1e-4)

    monkeypatch.setattr(shadow.Shadow, "step", too_far)
    param = torch.ones(5, device=device, requires_grad=True)
    param.grad, optimizer = torch.ones_like(param), torch.optim.Adam([param])
    optimizer.step()
    with (
        pytest.raises(AssertionError, match=r"^Adam differs from torch"),
        flatout.accelerate(only="optimizer", verify=True, quiet=True) as account,
        pytest.raises(AssertionError, match=r"^flatout: Adam differs"),
    ):
        optimizer.step()
    assert "verification FAILED: Adam" in str(account)


def test_wrong_clipping_fails(kernels, device, monkeypatch):
    clip = clipping._with_kernels()
    monkeypatch.setattr(clipping, "_with_kernels", lambda: lambda x, _, *rest: clip(x, 0.9, *rest))
    param = torch.ones(5, device=device, requires_grad=True)
    param.grad = torch.ones_like(param)
    with (
        pytest.raises(AssertionError, match="clip_grad_norm_ differs"),
        flatout.accelerate(only="clipping", verify=True, quiet=True),
    ):
        torch.nn.utils.clip_grad_norm_(param, 1.0)


def test_ops_are_verified_without_disturbing_the_program(kernels, device):
    def program():
        torch.manual_seed(0)
        x = torch.randn(4, 6, 5, 5, device=device, requires_grad=True)
        norm = torch.nn.BatchNorm2d(6).to(device)
        scores = checkpoint(lambda x: F.softmax(x, 1), norm(x), use_reentrant=False)
        scores.flatten(1).topk(3).values.square().sum().backward()
        return x.grad, norm.state_dict(), torch.rand(2, device=device)

    with flatout.accelerate(
        only="softmax,normalization,selection", verify=True, quiet=True
    ) as account:
        ours = program()
    torch.testing.assert_close(ours, program())
    names = {("ops", name) for name in ("softmax", "batch_norm", "topk")}
    assert account.verified.keys() == account.replaced.keys() == names
