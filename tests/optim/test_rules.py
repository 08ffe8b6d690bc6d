import math

import pytest
import torch

from flatout import optim
from flatout.optim import rules
from flatout.optim.executor.stages import Stage
from support.accuracy import relative_error
from support.optim_contract import give_grads, joined, make_params, train

pytestmark = pytest.mark.quick

# More than one block, a ragged end, and less than one block.
SHAPES = [(70, 61), (5,)]


def update_of(rule, grad, param=None, **settings):
    """What `rule` makes of `grad`, read from a unit step."""
    param = torch.zeros_like(grad) if param is None else param.clone()
    start, param.grad = param.clone(), grad
    optim.Optimizer([param], rule, lr=1.0, **settings).step()
    return start - param


OPERATIONS = {
    "arithmetic": (lambda x, m: (1 - x) / (2 + x * x) - 3 / (abs(x) + 1) + -x,) * 2,
    "powers": (lambda x, m: x**3 + (abs(x) + 1) ** -2 + abs(x) ** 0.7 + 2**x + x**0,) * 2,
    "functions": (
        lambda x, m: m.exp(x) + m.log(abs(x)) + m.log1p(x * x) + m.tanh(x) + m.sqrt(abs(x)),
    )
    * 2,
    "choices": (
        lambda x, m: m.where((x > 0.5) | (x <= -1) & ~(x < -2), m.sign(x), m.clamp(x, -0.1, 0.2)),
    )
    * 2,
    "conditions": (lambda x, m: (x >= 0) * 2.0 + m.signbit(x) * 5.0 + (x != x) + (x == x),) * 2,
    "sums": (
        lambda x, m: (x - m.sum_of(x > 0) * 1e-3) / m.norm(x - m.rms(x)),
        lambda x, m: (x - (x > 0).sum() * 1e-3) / (x - x.square().mean().sqrt()).norm(),
    ),
    "a scalar update": (lambda x, m: m.norm(x), lambda x, m: x.norm().expand_as(x)),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_operations_mean_what_torchs_do(name, device, backend):
    symbolic, plain = OPERATIONS[name]
    grad = torch.randn(SHAPES[0], device=device)
    actual = update_of(lambda update, step: symbolic(update, rules), grad)
    assert relative_error(actual, plain(grad.double(), torch)) < 1e-5


@pytest.mark.parametrize("name", ["trust_region", "mu_law"])
def test_compression_is_accurate_for_tiny_values(name, device, backend):
    grad = torch.randn(9, device=device) * 1e-12
    slope = 1 if name == "trust_region" else 127 / math.log(128)
    assert relative_error(update_of(rules.CLIPPINGS[name], grad), grad * slope) < 1e-5


def test_normalising_gives_unit_size(device):
    grad = torch.randn(100, device=device) * 1e-3
    assert update_of(rules.CLIPPINGS["l2_normalize"], grad).norm().item() == pytest.approx(1)
    assert update_of(rules.CLIPPINGS["rms_normalize"], grad).norm().item() == pytest.approx(10)


def test_a_users_rule_with_state(device, backend):
    def signum(update, step):
        flips = step.state("flips", kind="scalar")
        mean = step.state("mean", init=0.5)
        flips.value += rules.sum_of(mean.value * update < 0)
        mean.value = mean.value * step.hyper("beta") + update
        return rules.sign(mean.value)

    params = make_params(SHAPES[:1], device)
    expected, mean, flips = params[0].detach().clone(), 0.5, 0
    optimizer = optim.Optimizer(params, signum, lr=0.1, weight_decay=0.5, beta=0.75)
    for step in range(3):
        train(optimizer, params, [step])
        flips += (mean * params[0].grad < 0).sum().item()
        mean = mean * 0.75 + params[0].grad
        expected = expected * 0.95 - 0.1 * mean.sign()
    torch.testing.assert_close(params[0].data, expected)
    assert optimizer.state[params[0]]["flips"] == flips
    torch.testing.assert_close(optimizer.state[params[0]]["mean"], mean)


def test_state_may_take_another_states_old_value(device, backend):
    def delayed(update, step):
        older, newer = step.state("older"), step.state("newer")
        result, kept = older.value, newer.value
        newer.value = update * 2
        older.value = kept
        return result

    param = torch.zeros(3, device=device)
    optimizer = optim.Optimizer([param], delayed, lr=1.0)
    for step in range(1, 5):
        param.grad = torch.full_like(param, step)
        optimizer.step()
    assert param.tolist() == [-6] * 3


def test_branches_keep_separate_state_and_hyperparameters(device, backend):
    slow, fast = rules.using(rules.momentum, momentum=0.9), rules.momentum
    rule = rules.branch(slow, fast, merge=lambda first, second: first - 0.5 * second)
    params = make_params(SHAPES[1:], device)
    start = joined(params)
    optimizer = optim.Optimizer(params, rule, lr=0.1, momentum=0.3)
    moves = []
    for beta in (0.9, 0.3):
        twins = make_params(SHAPES[1:], device)
        moves.append(train(torch.optim.SGD(twins, lr=0.1, momentum=beta), twins, 3) - start)
    assert relative_error(train(optimizer, params, 3) - start, moves[0] - 0.5 * moves[1]) < 1e-5
    assert optimizer.state[params[0]].keys() == {"step", "momentum_buffer", "momentum_buffer_2"}


def test_overrides_reach_later_rules_but_not_sibling_branches(device):
    decayed = rules.chain(rules.coupled_weight_decay, rules.momentum)
    rule = rules.branch(rules.using(decayed, momentum=0.5), decayed, merge=lambda x, y: x + y)
    param = torch.ones(1, device=device)
    param.grad = torch.zeros_like(param)
    optimizer = optim.Optimizer([param], rule, lr=0.25, weight_decay=1.0)
    optimizer.step()
    assert param.item() == 1 - 0.25 * (1 + 1)
    optimizer.step()
    assert param.item() == 0.5 - 0.25 * ((0.5 * 1 + 0.5) + 0.5)
    with pytest.raises(ValueError, match="lr"):
        rules.using(rules.adam, lr=0.1)


def test_routes_send_parameters_to_different_chains(device, backend):
    rule = rules.route((lambda param: param.ndim == 2, rules.adam), default=rules.identity)
    params, twins = make_params(SHAPES, device), make_params(SHAPES, device)
    settings = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-8}
    ours = optim.Optimizer(params, rule, gradient_clipping="global_l2", **settings)
    theirs = [torch.optim.Adam(twins[:1], **settings), torch.optim.SGD(twins[1:], lr=0.1)]
    for step in range(2):
        train(ours, params, [step])
        give_grads(twins, step)
        torch.nn.utils.clip_grad_norm_(twins, 1.0)
        for optimizer in theirs:
            optimizer.step()
    torch.testing.assert_close(params, twins)


def test_lion_follows_its_paper(device, backend):
    params = make_params(SHAPES[:1], device)
    expected, mean = params[0].detach().clone(), 0
    optimizer = optim.Lion(params, lr=0.1, weight_decay=0.5)
    for step in range(3):
        train(optimizer, params, [step])
        expected -= 0.1 * ((0.9 * mean + 0.1 * params[0].grad).sign() + 0.5 * expected)
        mean = 0.99 * mean + 0.01 * params[0].grad
    torch.testing.assert_close(params[0].data, expected)


def test_adopt_clips_as_its_paper_does(device, backend):
    param = torch.zeros(2, device=device)
    optimizer, moves = optim.ADOPT([param], lr=1.0, betas=(0.0, 0.99)), []
    for grad in ([0.0, 4.0], [1.0, 2.0], [-100.0, 0.0]):
        param.zero_().grad = torch.tensor(grad, device=device)
        optimizer.step()
        moves += param.tolist()
    assert moves == pytest.approx([0, 0, -1, -0.5, 2**0.25, 0])


@pytest.mark.parametrize(
    ("name", "options", "bad"),
    [
        ("Lion", {}, torch.inf),
        ("ADOPT", {"state_dtype": torch.int8}, -torch.inf),
        ("SUDSAdamW", {"state_dtype": torch.int8}, torch.nan),
        ("Lion", {"caution": True}, torch.nan),
        ("Lion", {"caution": True}, -torch.nan),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, in the interpreter.
def test_a_bounded_or_dropped_update_hides_no_bad_gradient(name, options, bad, device, backend):
    param = torch.ones(2, device=device)
    param.grad = torch.tensor([bad, 1.0], device=device)
    getattr(optim, name)([param], **options).step()
    assert param[0].isnan()


def test_sign_passes_a_nan_on(device, backend):
    grad = torch.tensor([torch.nan, -torch.inf, 0.0, 3.0], device=device)
    actual = update_of(lambda update, step: rules.sign(update), grad)
    torch.testing.assert_close(actual.tolist(), [torch.nan, -1.0, 0.0, 1.0], equal_nan=True)


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda update, step: update if update > 0 else -update, TypeError, "where"),
        (lambda update, step: None, TypeError, "must return a Value"),
        (lambda update, step: update * torch.ones(2), TypeError, "Tensor"),
        (lambda update, step: update * step.hyper("gain"), ValueError, "gain"),
        (lambda u, step: step.average("x", u, 0.5, kind="scalar"), ValueError, "scalar"),
        ("adam", TypeError, "function"),
    ],
)
def test_a_rules_mistakes_are_reported_at_construction(rule, error, message):
    with pytest.raises(error, match=message):
        optim.Optimizer(make_params(SHAPES, "cpu"), rule, lr=0.1)


class Reverse(Stage):
    def capacity(self, param, group):
        return 2

    def __call__(self, stack, rows, norms):
        assert len(rows) <= 2
        return rows.flip(1) / norms.float()[:, None]


def test_a_stage_gets_whole_stacked_tensors_between_passes(device, backend):
    def rule(update, step):
        mean = step.average("mean", update, 0.5)
        return step._whole(Reverse(), mean, rules.norm(mean)) * step.measure(len) + update

    params = make_params([(2101,)] * 3 + [(4,)], device)
    give_grads(params, 0)
    expected = [p - p.grad.flip(0) / p.grad.norm() * len(p) - p.grad for p in params]
    optim.Optimizer(params, rule, lr=1.0).step()
    assert relative_error(joined(params), joined(expected)) < 1e-6


@pytest.mark.parametrize("apart", [1.0, 0.3, 1e-4])
def test_a_nearly_parallel_update_keeps_its_norm_when_made_orthogonal(apart, device, backend):
    params = make_params([(3000,), (3000,)], device, seed=1)
    start = [param.detach().clone() for param in params]
    for param, share in zip(params, (apart, 2.0), strict=True):
        param.grad = param.detach() + torch.randn_like(param) * share
    optim.Optimizer(params, optim.rules.orthogonal_to_param, lr=1.0, eps=1e-8).step()
    for param, before in zip(params, start, strict=True):
        assert (param - before).norm().item() == pytest.approx(param.grad.norm().item(), rel=1e-5)
