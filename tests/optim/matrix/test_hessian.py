import pytest
import torch

from flatout import optim
from flatout.compat import heavyball
from support.accuracy import relative_error
from support.matrix_problems import make_params


class Square(torch.autograd.Function):
    """x², with no second derivative."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * ctx.saved_tensors[0] * grad


def quadratic(optimizer, param, curvature, square=torch.square):
    def closure():
        closure.calls += 1
        optimizer.zero_grad()
        loss = (curvature * square(param)).sum() / 2
        loss.backward()
        return loss

    closure.calls = 0
    return closure


@pytest.mark.parametrize("finite_differences", [False, True])
@pytest.mark.parametrize("name", ["PSGDKron", "PSGDLRA"])
def test_the_preconditioner_becomes_the_inverse_hessian(device, name, finite_differences):
    (param,) = make_params([(4, 3)], device)
    curvature = torch.logspace(1, 1.5, 4, device=device)[:, None] * torch.tensor([1, 1.5, 2]).to(
        device
    )
    settings = {"exp_avg_input": False, "update_clipping": None}
    optimizer = getattr(optim, name)(
        [param], 0, hessian_approx=True, finite_differences=finite_differences, **settings
    )
    closure = quadratic(optimizer, param, curvature)
    for step in range(200):
        optimizer.param_groups[0]["precond_lr"] = 0.5 * min(1, 0.96 ** (step - 100))
        optimizer.step(closure)
    assert closure.calls == 200 * (1 + finite_differences)
    assert not param.grad.requires_grad

    start = param.detach().clone()
    optimizer.param_groups[0]["lr"] = 1
    optimizer.step(closure)  # Newton's step, which lands on the minimum.
    assert relative_error(start - param, start) < 0.15


@pytest.mark.quick
def test_finite_differences_take_over_where_there_is_no_second_derivative():
    (param,) = make_params([(4, 3)], "cpu")
    start = param.detach().clone()
    strict = optim.LATHER([param], hessian_approx=True, fallback_to_finite_differences=False)
    with pytest.raises(RuntimeError):
        strict.step(quadratic(strict, param, 1, Square.apply))
    optimizer = optim.PSGDKron([param], 0, hessian_approx=True)
    with pytest.warns(UserWarning, match="finite differences"):
        optimizer.step(quadratic(optimizer, param, 1, Square.apply))
    assert torch.equal(param, start)
    assert relative_error(param.grad, start) < 1e-6


def test_both_evaluations_of_a_difference_draw_the_same_dropout():
    (param,) = make_params([(6, 6)], "cpu")
    optimizer = optim.PSGDKron([param], hessian_approx=True, finite_differences=True)
    masks = []

    def masked_square(x):
        masks.append(torch.rand(6, 6) < 0.5)
        return masks[-1] * x * x

    for _ in range(2):
        optimizer.step(quadratic(optimizer, param, 1, masked_square))
    assert torch.equal(masks[0], masks[1])
    assert not torch.equal(masks[1], masks[2])


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "interval", "expected"),
    [
        (optim.PSGDKron, 3, [2, 1, 1, 2]),
        (heavyball.PSGDKron, 3, [1, 2, 2, 1]),
        (heavyball.PSGDKron, 1, [1, 1, 1, 1]),
    ],
)
def test_which_steps_take_a_product(make, interval, expected):
    (param,) = make_params([(4, 3)], "cpu")
    optimizer = make([param], hessian_approx=True, finite_differences=True, hvp_interval=interval)
    closures = [quadratic(optimizer, param, 1) for _ in expected]
    for closure in closures:
        optimizer.step(closure)
    assert [closure.calls for closure in closures] == expected


@pytest.mark.quick
def test_a_closure_is_needed():
    (param,) = make_params([(4, 3)], "cpu")
    param.grad = torch.ones_like(param)
    optimizer = optim.PSGDKron([param], hessian_approx=True)
    with pytest.raises(ValueError, match="closure"):
        optimizer.step()
    assert not optimizer.state
