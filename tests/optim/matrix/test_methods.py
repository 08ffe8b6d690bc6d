"""NorMuon, Dion, the Hyperball constraint and SOAP-Muon, against their formulas and peers."""

import functools
import sys

import pytest
import torch

import flatout
from flatout import bench, optim
from flatout.bench.suites import optimizer as suite
from support.accuracy import relative_error
from support.matrix_problems import make_params, moved, take_steps, through_singular_values

LR, DECAY, STEPS = 0.05, 0.1, 5
SHAPES = [(12, 20), (20, 12)]
BF16_ITERATION = 4e-2


def follow(shape, direction, *, sphere=False, steps=STEPS):
    """How far `moved` should find one matrix to go, if `direction` maps gradients to updates."""
    generator = torch.Generator().manual_seed(1)
    start = weights = make_params([shape], "cpu", torch.float64)[0].detach()
    for _ in range(steps):
        update = direction(torch.randn(shape, generator=generator).double())
        if sphere:
            weights = weights - LR * start.norm() * update / update.norm()
            weights = weights * start.norm() / weights.norm()
        else:
            weights = weights * (1 - LR * DECAY) - LR * update
    return (weights - start).flatten()


def ours(make, shape, device, dtype=torch.float64, steps=STEPS, **settings):
    return moved(
        make, [shape], device, steps=steps, dtype=dtype, lr=LR, weight_decay=DECAY, **settings
    )


def momentum(*, nesterov):
    average = 0

    def advance(grad):
        nonlocal average
        average = 0.95 * average + 0.05 * grad
        return 0.05 * grad + 0.95 * average if nesterov else average

    return advance


def normuon(*, keeps_norm=False):
    """Algorithm 1 of arXiv 2510.05491, or the scale of its authors' code."""
    first, second = momentum(nesterov=False), 0

    def direction(grad):
        nonlocal second
        polar = through_singular_values(first(grad))
        second = 0.9 * second + 0.1 * polar.square().mean(1, keepdim=True)
        even = polar / (second.sqrt() + 1e-8)
        if keeps_norm:
            return even * polar.norm() / even.norm() * max(1, len(grad) / grad.shape[1]) ** 0.5
        return even * 0.2 * grad.numel() ** 0.5 / even.norm()

    return direction


NORMUON = functools.partial(optim.NorMuon, nesterov=False, muon_beta2=0.9)


@pytest.mark.quick
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("scaling", ["match_rms_adamw", "original"])
def test_normuon_follows_its_paper(device, shape, scaling):
    expected = follow(shape, normuon(keeps_norm=scaling == "original"))
    assert relative_error(ours(NORMUON, shape, device, adjust_lr_fn=scaling), expected) < 1e-10


def dion_from(right):
    """Algorithm 1 of arXiv 2504.05295, from a given Q."""
    kept = 0

    def direction(grad):
        nonlocal kept, right
        total = kept + grad
        left = torch.linalg.qr(total @ right).Q
        image = total.T @ left
        kept = total - 0.05 * left @ image.T
        right = image / image.norm(dim=0)
        return (len(grad) / grad.shape[1]) ** 0.5 * left @ right.T

    return direction


def dion_errors(shape, fraction, device, dtype):
    (param,) = params = make_params([shape], device, dtype)
    settings = {"rank_fraction": fraction, "adjust_lr_fn": "spectral_unclamped"}
    optimizer = optim.Dion(params, LR, weight_decay=0, **settings)
    param.grad = torch.zeros_like(param)
    optimizer.step()  # Which draws Q, and leaves it as it is.
    right = optimizer.state[param]["directions.0"][0].T.cpu().double().clone()
    assert right.shape == (shape[1], fraction * min(shape))
    direction = dion_from(right)
    for _ in range(3):
        before, param.grad = param.detach().clone(), torch.randn_like(param)
        optimizer.step()
        yield relative_error((before - param) / LR, direction(param.grad.cpu().double()))


@pytest.mark.quick
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("fraction", [0.25, 1])
def test_dion_follows_its_paper(device, shape, fraction):
    assert max(dion_errors(shape, fraction, device, torch.float64)) < 1e-10


def test_dions_kernels_follow_its_paper(kernels, device):
    shape = (520, 264) if device.type == "cuda" else (40, 24)
    assert max(dion_errors(shape, 0.5, device, torch.float32)) < 3e-4


@pytest.mark.parametrize("rank", [0, 2])
def test_dion_adds_no_direction_to_a_gradient_of_low_rank(backend, device, rank):
    param = torch.zeros(24, 16, device=device, requires_grad=True)
    param.grad = (torch.randn(24, rank) @ torch.randn(rank, 16)).to(device)
    optim.Dion([param], 1, rank_fraction=0.5, adjust_lr_fn="spectral_unclamped").step()
    assert (torch.linalg.svdvals(param.detach()) > 1e-3).sum() == rank


@pytest.mark.quick
@pytest.mark.parametrize("shape", SHAPES)
def test_hyperball_muon_follows_its_formula(device, shape):
    average = momentum(nesterov=True)
    expected = follow(shape, lambda grad: through_singular_values(average(grad)), sphere=True)
    assert relative_error(ours(optim.HyperBallMuon, shape, device), expected) < 1e-10


@pytest.mark.quick
def test_hyperball_muon_leaves_adamws_parameters_free(device):
    def make(kind, params):
        return kind([{"params": params[:1], "use_muon": False}, {"params": params[1:]}], LR)

    free, held = (
        moved(functools.partial(make, kind), [(6, 4), (5,)], device)
        for kind in (optim.MuonAdamW, optim.HyperBallMuon)
    )
    assert torch.equal(free, held)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["SOAP", "KLSOAP"])
def test_hyperball_soap_takes_soaps_direction_on_the_sphere(device, name):
    free = torch.zeros(9, 9, dtype=torch.float64, requires_grad=True)
    optimizer = getattr(optim, name)([free], lr=1, weight_decay=0)

    def direction(grad):
        free.detach().zero_()
        free.grad = grad
        optimizer.step()
        return -free.detach() if free.any() else start  # Along the radius, a step moves nothing.

    start = make_params([(9, 9)], "cpu", torch.float64)[0].detach()
    expected = follow((9, 9), direction, sphere=True)
    found = ours(getattr(optim, f"HyperBall{name}"), (9, 9), device)
    assert relative_error(found, expected) < 1e-6


def soap_muon(frequency):
    first, second, grams, bases, count = momentum(nesterov=True), 0, [0, 0], None, 0

    def direction(grad):
        nonlocal second, grams, bases, count
        update, count = first(grad), count + 1
        grams = [0.9 * x + 0.1 * g @ g.T for x, g in zip(grams, (grad, grad.T), strict=True)]
        if bases is None:
            bases = [torch.linalg.eigh(gram).eigenvectors for gram in grams]
        else:
            rotated = bases[0].T @ update @ bases[1]
            second = 0.9 * second + 0.1 * rotated**2
            update = bases[0] @ (rotated / (second.sqrt() + 1e-8)) @ bases[1].T
            for axis, gram in enumerate(grams if count % frequency == 0 else ()):
                order = (bases[axis].T @ gram @ bases[axis]).diag().argsort(descending=True)
                bases[axis] = torch.linalg.qr(gram @ bases[axis][:, order]).Q
                second = second.index_select(axis, order)
        return 0.2 * max(grad.shape) ** 0.5 * through_singular_values(update)

    return direction


@pytest.mark.quick
@pytest.mark.parametrize("frequency", [1, 2])
def test_soap_muon_follows_its_formulas(device, frequency):
    found = ours(optim.SOAPMuon, (9, 9), device, precondition_frequency=frequency)
    # A refresh here is shifted by 1e-8 of the largest eigenvalue.
    assert relative_error(found, follow((9, 9), soap_muon(frequency))) < 1e-5


@pytest.mark.quick
def test_soap_muon_gives_each_expert_its_own_bases(device):
    (stacked,) = make_params([(2, 6, 6)], device, torch.float64)
    experts = [expert.detach().clone().requires_grad_() for expert in stacked]
    optimizers = optim.SOAPMuon([stacked], matrix_view="batch"), optim.SOAPMuon(experts)
    for _ in range(3):
        stacked.grad = torch.randn_like(stacked)
        experts[0].grad, experts[1].grad = stacked.grad
        for optimizer in optimizers:
            optimizer.step()
    assert relative_error(stacked, torch.stack(experts)) < 1e-10


@pytest.mark.parametrize("name", ["NorMuon", "HyperBallMuon", "SOAPMuon"])
def test_kernels_follow_the_float64_run(kernels, device, name):
    # On a GPU, the later steps are replayed from graphs.
    shape, steps = ((136, 136), 6) if device.type == "cuda" else ((16, 16), 2)
    found = ours(getattr(optim, name), shape, device, torch.float32, steps)
    with flatout.backend("reference"):
        expected = ours(getattr(optim, name), shape, device, steps=steps)
    assert relative_error(found, expected) < (0.15 if name == "SOAPMuon" else 2e-2)


@pytest.mark.parametrize(
    ("theirs", "scaling"), [("match_rms", "match_rms_adamw"), ("preserve_norm", "original")]
)
def test_normuon_follows_pytorch_optimizer(device, theirs, scaling):
    peer = pytest.importorskip("pytorch_optimizer")

    def make(params, **settings):
        return peer.NorMuon([{"params": params, "use_muon": True}], update_scale=theirs, **settings)

    expected = ours(make, (24, 40), device, torch.float32)
    found = ours(optim.NorMuon, (24, 40), device, torch.float32, adjust_lr_fn=scaling)
    assert relative_error(found, expected) < BF16_ITERATION


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the peer needs Python 3.12")
def test_hyperball_muon_follows_emerging_optimizers(device):
    peer = pytest.importorskip("emerging_optimizers.orthogonalized_optimizers")
    same = {"momentum": 0.95, "nesterov": True, "lr": LR, "weight_decay": 0}
    exact = {"coefficient_type": "simple", "fp32_matmul_prec": "highest"}
    expected = moved(peer.MuonHyperball, SHAPES, device, **same, **exact)
    found = moved(optim.HyperBallMuon, SHAPES, device, dtype=torch.float64, **same)
    assert relative_error(found, expected) < 1e-4


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (optim.NorMuon, "muon_beta2", 1),
        (optim.Dion, "rank_fraction", 0),
        (optim.Dion, "rank_fraction", 1.5),
        (optim.SOAPMuon, "shampoo_beta", -0.1),
        (optim.SOAPMuon, "precondition_frequency", 0),
    ],
)
def test_bad_settings_are_refused(device, make, name, value):
    with pytest.raises(ValueError, match=name):
        make(make_params(SHAPES, device), **{name: value})


@pytest.mark.quick
@pytest.mark.parametrize(
    ("make", "name", "value"),
    [
        (optim.NorMuon, "row_parts", 2),
        (optim.Dion, "rank_fraction", 0.5),
        (optim.SOAPMuon, "max_precond_dim", 12),
    ],
)
def test_a_setting_that_shapes_the_state_cannot_change(device, make, name, value):
    params = make_params(SHAPES, device)
    optimizer = make(params)
    take_steps(optimizer, params, 1)
    before = params[0].detach().clone()
    optimizer.param_groups[0][name] = value
    with pytest.raises(ValueError, match="shapes the state"):
        optimizer.step()
    assert torch.equal(params[0], before)


@pytest.mark.parametrize("name", ["Dion", "SOAPMuon"])
def test_the_benchmark_checks_and_times_them(device, name):
    cases = suite.cases(device, small=True, quick=False, shape=["24x24"], optimizer=[name])
    assert bench.run(cases, device=device, seconds=0, show=False).ok
