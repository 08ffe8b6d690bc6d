import inspect

import pytest
import torch
from torch.optim import lr_scheduler, swa_utils

import flatout
from flatout import optim
from support.accuracy import relative_error
from support.optim_contract import SHAPES, give_grads, joined, make_params, through_a_file, train

VARIANTS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.8, "nesterov": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1, "eps": 0.1}),
    ("Adam", {"amsgrad": True, "betas": (0.0, 0.5), "decoupled_weight_decay": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.1, "weight_decay": 0.3, "maximize": True, "amsgrad": True}),
    ("NAdam", {"weight_decay": 0.1, "momentum_decay": 0.5}),
    ("NAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 0.1}),
    ("RAdam", {"weight_decay": 0.1, "betas": (0.9, 0.9), "eps": 0.1}),
    ("RAdam", {"weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("RMSprop", {"eps": 0.1}),
    ("RMSprop", {"centered": True, "momentum": 0.5, "weight_decay": 0.1, "maximize": True}),
    ("Adagrad", {}),
    ("Adagrad", {"lr_decay": 0.2, "weight_decay": 0.1, "initial_accumulator_value": 0.5}),
    ("Adadelta", {"rho": 0.5, "eps": 0.01, "weight_decay": 0.1, "maximize": True}),
    ("Adafactor", {}),
    ("Adafactor", {"lr": 0.6, "eps": (0.9, 1.1), "d": 1.05, "weight_decay": 0.1}),
    ("Adamax", {"lr": 0.1, "betas": (0.8, 0.7), "eps": 0.1, "weight_decay": 0.1}),
    ("ASGD", {"lr": 0.1, "lambd": 0.5, "alpha": 1.5, "t0": 2, "weight_decay": 0.1}),
    ("Rprop", {"lr": 0.1, "etas": (0.3, 1.5), "step_sizes": (0.02, 0.2), "maximize": True}),
]
NAMES = sorted({name for name, _ in VARIANTS})
FP32_SCALARS = ("NAdam", "ASGD")  # torch keeps Π, and η, in fp32.
each_variant = pytest.mark.parametrize(("name", "settings"), VARIANTS)


def trajectory(library, name, settings, device, dtype, steps=8, shapes=SHAPES):
    params = make_params(shapes, device, dtype)
    start = joined(params)
    optimizer = getattr(library, name)(params, **settings)
    for step in range(steps):
        give_grads(params, step)
        if step in (0, 3):  # Each parameter keeps its own count.
            params[step % len(params)].grad = None
        optimizer.step()
    return joined(params) - start


@pytest.mark.quick
@each_variant
def test_the_reference_follows_torch(name, settings, device):
    ours, theirs = (
        trajectory(x, name, settings, device, torch.float64) for x in (optim, torch.optim)
    )
    assert relative_error(ours, theirs) < (1e-6 if name in FP32_SCALARS else 1e-11)


@each_variant
def test_the_kernels_follow_torch(name, settings, device, kernels):
    steps = 7 if name == "RAdam" else 3  # Its second phase starts at step 6.
    expected = trajectory(torch.optim, name, settings, device, torch.float64, steps, SHAPES[:2])
    actual = trajectory(optim, name, settings, device, torch.float32, steps, SHAPES[:2])
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.quick
@each_variant
def test_checkpoints_cross_in_both_directions_mid_run(name, settings, device):
    params, twins = (make_params(SHAPES, device, torch.float64) for _ in range(2))
    start, checkpoint = joined(params), None
    for leg, library in enumerate([optim, torch.optim, optim, torch.optim]):
        optimizer = getattr(library, name)(params, **(settings if leg == 0 else {}))
        if checkpoint is not None:
            optimizer.load_state_dict(checkpoint)
        train(optimizer, params, range(3 * leg, 3 * leg + 3))
        checkpoint = through_a_file(optimizer.state_dict())
    expected = train(getattr(torch.optim, name)(twins, **settings), twins, 12)
    assert relative_error(joined(params) - start, expected - start) < 1e-6


@each_variant
def test_loads_a_checkpoint_that_torch_began(name, settings, device):
    params = make_params(SHAPES, device)
    theirs = getattr(torch.optim, name)(params, **settings)
    train(theirs, params, 2)
    copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
    start, ours = joined(params), getattr(optim, name)(copies)
    ours.load_state_dict(theirs.state_dict())  # Live, so the two must not end up sharing memory.
    actual, expected = train(ours, copies, [2, 3]), train(theirs, params, [2, 3])
    assert relative_error(actual - start, expected - start) < 1e-4


def test_asgd_averages_the_weights_as_torch_does_under_a_scheduler(device, backend):
    means = []
    for library in (optim, torch.optim):
        params = make_params(SHAPES[:2], device)
        optimizer = library.ASGD(params, lr=0.5, lambd=0.1, t0=1)
        scheduler = lr_scheduler.ExponentialLR(optimizer, 0.7)
        for step in range(5):
            train(optimizer, params, [step])
            scheduler.step()
        means.append(joined(optimizer.state[param]["ax"] for param in params))
    assert relative_error(*means) < 1e-6
    assert relative_error(means[0], joined(params)) > 0.01


@pytest.mark.parametrize("name", NAMES)
def test_takes_torchs_arguments_with_torchs_defaults(name):
    ours = inspect.signature(getattr(optim, name)).parameters
    theirs = inspect.signature(getattr(torch.optim, name)).parameters
    positional = [x.name for x in theirs.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    assert list(ours)[: len(positional)] == positional
    params = make_params([(2,)], "cpu")
    defaults = getattr(optim, name)(params).defaults
    assert getattr(torch.optim, name)(params).defaults.items() <= defaults.items()
    ignored = {} if name == "Adafactor" else {"fused": True, "capturable": True}
    accepted = getattr(optim, name)(params, foreach=True, **ignored)
    assert train(accepted, params, 1).isfinite().all()


@pytest.mark.parametrize("name", [x for x in NAMES if x != "Adafactor"])  # As in torch.
def test_complex_parameters_are_pairs_of_reals(name, device):
    results = []
    for library in (optim, torch.optim):
        torch.manual_seed(0)
        param = torch.randn(5, 3, dtype=torch.complex128, device=device)
        settings = {"initial_accumulator_value": 0.5} if name == "Adagrad" else {}
        optimizer = getattr(library, name)([param], lr=0.1, **settings)
        for _ in range(3):
            param.grad = torch.randn_like(param)
            optimizer.step()
        results.append(param)
    torch.testing.assert_close(*results, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "settings"),
    [("SGD", {}), ("SGD", {"momentum": 0.9}), ("Adagrad", {"lr_decay": 0.1})],
)
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_sparse_gradients_work_where_torch_takes_them(name, settings, device, backend):
    results = []
    for library in (optim, torch.optim):
        torch.manual_seed(0)
        table = torch.nn.Embedding(10, 4, sparse=True, device=device)
        bias = torch.nn.Parameter(torch.ones(4, device=device))
        optimizer = getattr(library, name)([table.weight, bias], lr=0.1, **settings)
        for ids in ([1, 1, 7], [7, 2], [], [0]):
            optimizer.zero_grad()
            (table(torch.tensor(ids, device=device).long()) + bias).square().sum().backward()
            optimizer.step()
        results.append(joined([table.weight, bias]))
    assert relative_error(*results) < 1e-6


def test_sparse_gradients_are_refused_elsewhere_before_any_write(device):
    params = make_params([(3,), (4, 2)], device)
    optimizer = optim.AdamW([{"params": [param]} for param in params])
    before = train(optimizer, params, 1)
    params[1].grad = params[1].grad.to_sparse()
    with pytest.raises(TypeError, match="SGD and Adagrad take sparse"):
        optimizer.step()
    assert torch.equal(joined(params), before)


@pytest.mark.parametrize("tensor_lr", [False, True])
def test_one_cycle_moves_lr_and_beta_with_no_new_trace(tensor_lr, device):
    results = []
    for library in (torch.optim, optim):
        params = make_params(SHAPES, device)
        lr = torch.tensor(0.01, device=device) if tensor_lr and library is optim else 0.01
        groups = [{"params": params[:2], "lr": lr}, {"params": params[2:], "lr": lr * 1}]
        optimizer = library.AdamW(groups)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=51)
        for step in range(50):
            train(optimizer, params, [step])
            scheduler.step()
        results.append(joined(params))
    assert relative_error(*results) < 1e-5
    assert len(optimizer._stepper.programs._known) == 1


def two_schedulers(optimizer):
    return [lr_scheduler.LinearLR(optimizer), lr_scheduler.ExponentialLR(optimizer, 0.5)]


SCHEDULERS = {
    "ChainedScheduler": lambda x: lr_scheduler.ChainedScheduler(two_schedulers(x)),
    "ConstantLR": lambda x: lr_scheduler.ConstantLR(x, total_iters=2),
    "CosineAnnealingLR": lambda x: lr_scheduler.CosineAnnealingLR(x, 4),
    "CosineAnnealingWarmRestarts": lambda x: lr_scheduler.CosineAnnealingWarmRestarts(x, 2),
    "CyclicLR": lambda x: lr_scheduler.CyclicLR(x, 0.01, 0.1, step_size_up=2),
    "LambdaLR": lambda x: lr_scheduler.LambdaLR(x, lambda step: step / 4),
    "MultiStepLR": lambda x: lr_scheduler.MultiStepLR(x, [1, 3]),
    "MultiplicativeLR": lambda x: lr_scheduler.MultiplicativeLR(x, lambda _: 0.5),
    "PolynomialLR": lambda x: lr_scheduler.PolynomialLR(x, power=2),
    "ReduceLROnPlateau": lambda x: lr_scheduler.ReduceLROnPlateau(x, patience=0),
    "SequentialLR": lambda x: lr_scheduler.SequentialLR(x, two_schedulers(x), [2]),
    "StepLR": lambda x: lr_scheduler.StepLR(x, 2),
    "SWALR": lambda x: swa_utils.SWALR(x, 0.01, anneal_epochs=3),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_every_scheduler_gives_torchs_trajectory(name):
    results = []
    for library in (optim, torch.optim):
        params = make_params(SHAPES, "cpu", torch.float64)
        optimizer = library.AdamW(params, lr=0.1)
        scheduler = SCHEDULERS[name](optimizer)
        for step in range(6):
            train(optimizer, params, [step])
            scheduler.step(*([1.0] if name == "ReduceLROnPlateau" else []))
        results.append(joined(params))
    assert relative_error(*results) < 1e-12


def test_max_grad_norm_is_torchs_clip_over_all_groups_and_dtypes(device, backend):
    params = make_params([(40, 60), (5,)], device) + make_params([(9,)], device, torch.float16)
    twins = [torch.nn.Parameter(param.detach().double()) for param in params]
    ours = optim.SGD([{"params": params[:1]}, {"params": params[1:]}], lr=1, max_grad_norm=2.0)
    theirs = torch.optim.SGD(twins, lr=1)
    for step, scale in enumerate([1.0, 1e-3, 5.0]):
        give_grads(params, step, scale)
        params[2].grad *= 20
        params[1].grad = None if step == 2 else params[1].grad
        for param, twin in zip(params, twins, strict=True):
            twin.grad = None if param.grad is None else param.grad.double()
        torch.nn.utils.clip_grad_norm_(twins, 2.0)
        ours.step()
        theirs.step()
    assert relative_error(joined(params[:2]), joined(twins[:2])) < 1e-6
    assert relative_error(params[2], twins[2]) < 2e-3


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("AdamW", {"betas": (0.9, 1.0)}),
        ("AdamW", {"betas": (0.9,)}),
        ("AdamW", {"eps": -1}),
        ("AdamW", {"differentiable": True}),
        ("AdamW", {"lr": torch.ones(2)}),
        ("AdamW", {"max_grad_norm": 0}),
        ("AdamW", {"warmup_steps": -1}),
        ("AdamW", {"ema_decay": 1.0}),
        ("AdamW", {"state_dtype": torch.int32}),
        ("AdamW", {"update_clipping": "l3"}),
        ("SGD", {"nesterov": True}),
        ("SGD", {"momentum": -0.1}),
        ("SGD", {"mars": True}),
        ("Adagrad", {"palm": True}),
        ("Adagrad", {"initial_accumulator_value": -1}),
        ("RMSprop", {"alpha": -1}),
        ("RMSprop", {"alpha": 1.5}),
        ("Adadelta", {"rho": 1.1}),
        ("Adafactor", {"eps": 1e-3}),
        ("ASGD", {"lambd": -1}),
        ("ASGD", {"palm": True}),
        ("Rprop", {"etas": (0.5, 1.0)}),
        ("Rprop", {"etas": 0.5}),
        ("Rprop", {"step_sizes": (1.0, 0.5)}),
        ("Lion", {"palm": True}),
        ("AdEMAMix", {"betas": (0.9, 0.99)}),
        ("AdamC", {"max_lr": 0}),
    ],
)
def test_bad_settings_are_named(name, settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        getattr(optim, name)(make_params([(2,)], "cpu"), **settings)


@pytest.mark.parametrize(
    ("shape", "dtype", "options"),
    [
        ((130, 260), torch.float32, {}),  # Several tiles each way.
        ((2, 33, 35), torch.float32, {"maximize": True}),
        ((600, 2), torch.float32, {"max_grad_norm": 1.0}),
        ((40, 48), torch.float32, {"gradient_clipping": "softsign"}),
        ((40, 48), torch.float16, {}),
    ],
)
def test_adafactors_kernels_average_rows_and_columns(shape, dtype, options, device):
    results = []
    for path, each in (("triton", dtype), ("reference", torch.float64)):
        params = make_params([shape] * 2, device, each)
        start = joined(params)
        optimizer = optim.Adafactor(params, lr=0.5, eps=(1e-7, 1e-3), **options)
        for step in range(2):
            give_grads(params, step, torch.rand(shape, generator=torch.manual_seed(0)) ** 4)
            if step:  # One that is not aligned.
                shifted = params[1].new_empty(params[1].numel() + 1)[1:].view(shape)
                params[1].grad = shifted.copy_(params[1].grad)
            with flatout.backend(path):
                optimizer.step()
        averages = (optimizer.state[x][name] for x in params for name in ("row_var", "col_var"))
        results.append((joined(params) - start, joined(averages)))
    for actual, expected in zip(*results, strict=True):
        assert relative_error(actual, expected) < (1e-5 if dtype is torch.float32 else 2e-3)
