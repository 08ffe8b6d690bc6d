"""The optimizer as a citizen of a training loop, and its cached plans as the loop changes."""

import copy
import gc
import inspect
import pickle
import weakref
from collections import UserList
from unittest import mock

import numpy
import pytest
import torch

from flatout import optim
from flatout.runtime import faults
from support.accuracy import relative_error
from support.launches import counted_launches
from support.optim_contract import (
    assert_identical,
    give_grads,
    joined,
    make_params,
    pose_lightning,
    state_of,
    through_a_file,
    train,
)

SHAPES = [(6, 6), (5,)]


def replace_state_tensor(optimizer, params):
    optimizer.state[params[1]]["exp_avg"] = torch.ones_like(params[1])


def replace_state_entry(optimizer, params):
    optimizer.state[params[1]] = {k: v * 2 for k, v in optimizer.state[params[1]].items()}


def replace_all_state(optimizer, params):
    optimizer.state = type(torch.optim.SGD(params).state)(dict)


def move_state_data(optimizer, params):
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.data = tensor * 2


def move_param_data(optimizer, params):
    params[1].data = params[1].data * 2


def transpose_param_data(optimizer, params):
    params[0].data = params[0].data.t()


def move_one_moment(optimizer, params):
    optimizer.state[params[1]]["exp_avg"].data = torch.zeros_like(params[1])


def move_one_count(optimizer, params):
    count = optimizer.state[params[1]]["step"]
    count.data = count + 7


def set_one_moment(optimizer, params):
    optimizer.state[params[1]]["exp_avg_sq"].set_(torch.ones_like(params[1]))


def swap_one_moment(optimizer, params):
    torch.utils.swap_tensors(optimizer.state[params[1]]["exp_avg"], torch.ones_like(params[1]))


def transpose_one_moment(optimizer, params):
    optimizer.state[params[0]]["exp_avg"].t_()


def replace_param(optimizer, params):
    params[1] = optimizer.param_groups[0]["params"][1] = torch.nn.Parameter(params[1].data[:3] * 2)


def add_group(optimizer, params):
    params += make_params([(4,)], params[0].device)
    optimizer.add_param_group({"params": params[-1:], "lr": 0.5})


CHANGES = {
    change.__name__: change
    for change in (
        *(replace_state_tensor, replace_state_entry, replace_all_state, move_state_data),
        *(move_param_data, transpose_param_data, replace_param, add_group),
        *(move_one_moment, move_one_count, set_one_moment, swap_one_moment, transpose_one_moment),
    )
} | {
    "clear_state": lambda optimizer, params: optimizer.state.clear(),
    "pop_state": lambda optimizer, params: optimizer.state.pop(params[1]),
    "flip_option": lambda optimizer, params: optimizer.param_groups[0].update(maximize=True),
}


@pytest.mark.quick
@pytest.mark.parametrize("change", CHANGES)
def test_changes_between_steps_are_honoured_as_torch_honours_them(change, device, with_helper):
    results = []
    for library in (optim, torch.optim):
        params = make_params(SHAPES, device)
        optimizer = library.AdamW(params, lr=0.1, foreach=False)
        train(optimizer, params, 2)
        CHANGES[change](optimizer, params)
        results.append(train(optimizer, params, [2]))
    assert relative_error(*results) < 1e-6


@pytest.mark.parametrize("others", [1, 130])
def test_a_transposed_parameter_is_noticed_though_its_gradient_stays(others, device):
    results = []
    for library in (optim, torch.optim):
        params = make_params([(2,)] * others + [(3, 3)], device)
        optimizer = library.AdamW(params, lr=0.1, foreach=False)
        train(optimizer, params, 1)
        params[-1].data = params[-1].data.t()
        optimizer.step()
        results.append(joined(params[-1:]))
    assert relative_error(*results) < 1e-6


@pytest.mark.parametrize("others", [1, 130])
def test_other_strides_at_the_same_address_are_noticed(others, with_helper, device):
    results = []
    for library in (optim, torch.optim):
        params = make_params([(2,)] * others + [(3, 4)], device)
        optimizer = library.AdamW(params, lr=0.1, foreach=False)
        train(optimizer, params, 1)
        optimizer.step()
        params[-1].data = params[-1].data.view(4, 3).t()
        optimizer.step()
        results.append(joined(params[-1:]))
    assert relative_error(*results) < 1e-6


def test_fresh_gradients_of_any_kind_are_followed(device, kernels, with_helper):
    kinds = [torch.clone] * 3 + [lambda x: x.t().contiguous().t(), torch.clone, lambda x: None] * 2
    results = []
    for library in (optim, torch.optim):
        params = make_params([(3, 4)] * 2, device)
        optimizer = library.AdamW(params, lr=0.1, foreach=False)
        for step, kind in enumerate(kinds):
            give_grads(params, step)
            params[1].grad = kind(params[1].grad)
            optimizer.step()
        results.append(joined(params))
    assert relative_error(*results) < 1e-6


def test_a_stages_state_is_watched_too(device):
    results = []
    for in_place in (False, True):
        params = make_params([(3, 3)] * 2, device)
        optimizer = optim.SOAP(params, lr=0.1)
        train(optimizer, params, 2)
        basis, identity = optimizer.state[params[1]]["basis.0.0"], torch.eye(3, device=device)
        basis.data = basis.copy_(identity) if in_place else identity.expand_as(basis).clone()
        results.append(train(optimizer, params, [2]))
    assert relative_error(*results) < 1e-5


def test_state_tensors_are_saved_and_copied_as_plain_ones():
    params = make_params(SHAPES, "cpu")
    optimizer = optim.AdamW(params)
    train(optimizer, params, 1)
    live = dict(optimizer.state[params[0]])
    for state in (through_a_file(live), copy.deepcopy(live), optimizer.state_dict()["state"][0]):
        assert {type(tensor) for tensor in state.values()} == {torch.Tensor}
        assert_identical(state, live)


@pytest.mark.parametrize("sparse", [False, True])
def test_gradients_are_unscaled_after_a_scalers_step(sparse, device, backend, monkeypatch):
    pose_lightning(monkeypatch, imported=False)
    param = torch.zeros(2, device=device)
    optimizer, scaler = optim.SGD([param], lr=1.0), torch.amp.GradScaler(device.type)
    grad = scaler.scale(torch.tensor([1.0, 3.0], device=device))
    param.grad = grad.to_sparse() if sparse else grad
    scaler.step(optimizer)
    assert param.grad.to_dense().tolist() == (-param).tolist() == [1, 3]


@pytest.mark.quick
@pytest.mark.parametrize("with_lightning", [False, True])
def test_who_unscales_depends_on_lightning_and_the_step_does_not(with_lightning, monkeypatch):
    pose_lightning(monkeypatch, imported=with_lightning)
    for dtype in (torch.float32, torch.float16):  # The scaler refuses to unscale fp16.
        param = torch.zeros(2, dtype=dtype)
        optimizer, scaler = optim.SGD([param], lr=1.0), torch.amp.GradScaler("cpu", init_scale=8.0)
        in_kernel = not with_lightning or dtype is torch.float16
        assert optimizer._step_supports_amp_scaling is in_kernel
        for grad in ([1.0, 3.0], [torch.inf, 1.0]):
            param.grad = scaler.scale(torch.tensor(grad)).to(dtype)
            scaler.step(optimizer)
            scaler.update()
        assert param.tolist() == [-1, -3]
    optimizer = optim.SGD([torch.zeros(2)])
    with optimizer.step_in_backward():  # Only a yes lets the step notice the scaler, and refuse.
        assert optimizer._step_supports_amp_scaling


def test_lightning_clips_unscaled_gradients_under_16_mixed():
    amp = pytest.importorskip("lightning.pytorch.plugins.precision.amp")
    plugin = amp.MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu"))
    param = torch.zeros(2, requires_grad=True)
    optimizer = optim.SGD([param], lr=1.0)
    # In place of the trainer's hooks, which run between the unscaling and the step.
    plugin._after_closure = lambda *_: plugin.clip_gradients(optimizer, 1.0)

    def closure():
        loss = param @ torch.tensor([3.0, 4.0])
        plugin.scaler.scale(loss).backward()
        return loss

    plugin.optimizer_step(optimizer, None, closure)
    assert param.tolist() == pytest.approx([-0.6, -0.8])


def test_a_subclass_inherits_a_declaration_and_adds_to_it():
    class Scaled(optim.LaProp, rule=lambda u, step: u * step.hyper("gain"), keywords={"gain": 2}):
        pass

    class Offset(Scaled, keywords={"offset": 0}):
        pass

    assert list(inspect.signature(Offset).parameters)[-3:] == ["gain", "offset", "options"]
    param = torch.zeros(1)
    param.grad = torch.ones(1)
    Offset([param], lr=0.5, gain=3).step()
    assert param.item() == -1.5
    with pytest.raises(TypeError, match="offset"):
        Scaled([param], offset=1)


@pytest.mark.parametrize("betas", [numpy.array([0.5, 0.75]), UserList([0.5, numpy.float32(0.75)])])
def test_hyperparameters_are_stored_as_plain_numbers(betas):
    params = make_params(SHAPES, "cpu")
    groups = [{"params": params[:1]}, {"params": params[1:], "betas": betas}]
    optimizer = optim.AdamW(groups, numpy.array(0.25), betas, warmup_steps=numpy.int64(1))
    for group in optimizer.param_groups:
        assert (
            repr([group["lr"], group["betas"], group["warmup_steps"]]) == "[0.25, (0.5, 0.75), 1]"
        )
        group.update(lr=numpy.float64(0.125), betas=betas)  # As a hand-written schedule might.
    optimizer.param_groups[0]["maximize"] = numpy.True_
    train(optimizer, params, 1)
    assert through_a_file(optimizer.state_dict())["param_groups"][0]["betas"] == (0.5, 0.75)


def test_a_pending_bad_index_is_raised_before_any_write(device):
    params = make_params(SHAPES, "cpu")
    start, site = joined(params), faults.register_sites("a look-up before the step failed")
    faults.fault_log(device)[0] = site
    with pytest.raises(IndexError, match="look-up before"):
        train(optim.SGD(params), params, 1)
    assert_identical(joined(params), start)


@pytest.mark.parametrize("name", ["NAdam", "HyperBallAdamW", "SFAdamW", "SUDSAdamW"])
def test_a_device_without_float64_gets_none(name, request):
    def run():
        params = make_params(SHAPES, "cpu")
        optimizer = getattr(optim, name)(params, lr=0.1, max_grad_norm=1.0, caution=True)
        optimizer.load_state_dict(saved)
        for step in (1, 2):
            give_grads(params, step)
            optimizer.step()
        return params

    params = make_params(SHAPES, "cpu")
    first = getattr(optim, name)(params, lr=0.1, max_grad_norm=1.0, caution=True)
    train(first, params, 1)
    saved = first.state_dict()
    expected = run()
    request.getfixturevalue("without_float64")
    assert all(map(torch.allclose, run(), expected, [1e-4] * 2))


def test_a_parameter_replaced_by_its_equal_is_noticed(device):
    for size in (1, 3):
        optimizer = optim.SGD([torch.zeros(size, device=device)], lr=1.0)
        params = optimizer.param_groups[0]["params"]
        train(optimizer, params, 1)
        params[0] = params[0].detach()
        before = joined(params)
        assert torch.allclose(train(optimizer, params, [1]), before - joined([params[0].grad]))


def test_a_replaced_parameter_is_not_compared_by_value():
    optimizer = optim.SGD([torch.zeros(3, 1)], lr=1.0)
    params = optimizer.param_groups[0]["params"]
    train(optimizer, params, 1)
    params[0] = torch.zeros(3)
    with mock.patch.object(torch.Tensor, "__eq__", side_effect=AssertionError):
        moved = train(optimizer, params, [1])
    assert_identical(moved, -joined([params[0].grad]))


def test_a_lazy_module_may_be_unused_at_first():
    model = torch.nn.LazyLinear(3)
    optimizer = optim.SGD(model.parameters(), lr=1.0)
    optimizer.step()
    model(torch.ones(2, 4)).sum().backward()
    before = model.bias.detach().clone()
    optimizer.step()
    assert_identical(model.bias.detach(), before - 2)


@pytest.mark.parametrize(
    "edit", [{"state_dtype": torch.int32}, {"ecc": "bf16+4"}, {"update_clipping": "l3"}]
)
def test_a_bad_edit_to_a_group_is_refused_before_any_write(edit):
    params = make_params(SHAPES, "cpu")
    optimizer = optim.AdamW(params)
    before = train(optimizer, params, 1), state_of(optimizer)
    optimizer.param_groups[0].update(edit)
    with pytest.raises(ValueError, match=next(iter(edit))):
        optimizer.step()
    assert_identical((joined(params), state_of(optimizer)), before)


def test_gradients_may_move_or_change_layout_in_place(device, backend):
    results = []
    for library in (optim, torch.optim):
        param, memory = torch.zeros(4, 4, device=device), torch.arange(40.0, device=device)
        optimizer = library.SGD([param], lr=1.0)
        first = memory[:16].view(4, 4)
        for grad in (first, first, first.t(), memory[3:19].view(4, 4), memory[:4].expand(4, 4)):
            param.grad = grad
            optimizer.step()
        results.append(param)
    assert_identical(*results)


def test_a_gradient_may_be_wider_than_its_parameter(device, backend):
    param = torch.ones(4, device=device, dtype=torch.bfloat16, requires_grad=True)
    param.grad_dtype = None
    optimizer = optim.SGD([param], lr=1.0)
    for dtype in (torch.bfloat16, torch.float32):
        param.grad = torch.full((4,), 0.25, device=device, dtype=dtype)
        optimizer.step()
    assert param.tolist() == [0.5] * 4


def test_mixed_dtypes_and_devices_in_one_group(device):
    kinds = [(device, torch.float32), (device, torch.bfloat16), (device, torch.float16)]
    kinds += [(device, torch.float64), ("cpu", torch.float32)]
    params = [make_params([(300,)], *kind)[0] for kind in kinds]
    twins = [torch.nn.Parameter(param.detach().cpu().double()) for param in params]
    start = copy.deepcopy(twins)
    train(optim.AdamW(params, lr=0.25, max_grad_norm=1.0), params, 3)
    train(optim.AdamW(twins, lr=0.25, max_grad_norm=1.0), twins, 3)
    for param, twin, first in zip(params, twins, start, strict=True):
        assert (
            relative_error(param.cpu() - first, twin - first)
            < 6 * torch.finfo(param.dtype).eps + 1e-3
        )


def test_launches_do_not_grow_with_the_number_of_tensors(device, kernels):
    def launches(count, **options):
        params = make_params([(size,) for size in range(1, count + 1)], device)
        optimizer = optim.AdamW(params, **options)
        with counted_launches() as launched:
            train(optimizer, params, 1)
        return len(launched)

    assert launches(1) == launches(40) == 2  # The scalars, and the pass.
    assert launches(1, caution=True) == launches(40, caution=True) == 4


def test_sizes_around_a_block_write_nothing_past_their_ends(device, kernels):
    sizes = [1, 1, 0, 1, 0, 2047, 2048, 2049, 0]
    memory = torch.zeros(len(sizes), 2064, device=device)
    params = [row[:size] for row, size in zip(memory, sizes, strict=True)]
    for param in params:
        param.grad = torch.ones_like(param)
    optim.SGD(params, lr=1.0, momentum=0.5).step()
    assert_identical(memory.cpu(), -(torch.arange(2064) < torch.tensor(sizes)[:, None]).float())


def test_a_step_bumps_versions_so_that_autograd_notices(device, backend):
    params = make_params(SHAPES, device)
    optimizer = optim.AdamW(params)
    give_grads(params, 0)
    params[1].grad = None
    moved, unmoved = (param.square().sum() for param in params)
    optimizer.step()
    unmoved.backward()
    with pytest.raises(RuntimeError, match="inplace"):
        moved.backward()


def test_hooks_and_the_profiler_see_each_step():
    params, events = make_params(SHAPES, "cpu"), []
    optimizer = optim.AdamW(params)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        train(optimizer, params, 1)
    assert "Optimizer.step#AdamW.step" in {event.name for event in profile.events()}
    for kind in ("step", "state_dict", "load_state_dict"):
        for when in ("pre", "post"):
            register = getattr(optimizer, f"register_{kind}_{when}_hook")
            register(lambda *_, name=f"{kind} {when}": events.append(name))
    train(optimizer, params, 1)
    optimizer.load_state_dict(optimizer.state_dict())
    assert [event.split()[1] for event in events] == ["pre", "post"] * 3


def test_deleting_an_optimizer_frees_its_state_without_the_collector(device, backend):
    params = make_params(SHAPES, device)
    optimizer = optim.AdamW(params)
    train(optimizer, params, 1)
    gc.disable()
    try:
        memory = weakref.ref(optimizer.state[params[0]]["exp_avg"].untyped_storage())
        grad = weakref.ref(params[0].grad)
        optimizer.zero_grad()
        assert grad() is None
        del optimizer
        assert memory() is None
    finally:
        gc.enable()


def test_pickles_with_its_rule():
    params = make_params(SHAPES, "cpu")
    optimizer = optim.SignLaProp(params, update_clipping=optim.rules.grafted_sign)
    train(optimizer, params, 1)
    through_a_file(optimizer.state_dict())
    twins, twin = pickle.loads(pickle.dumps((params, optimizer)))
    assert_identical(train(twin, twins, [1]), train(optimizer, params, [1]))


DAMAGE = {
    "lacks 'exp_avg_sq'": lambda saved: saved["state"][1].pop("exp_avg_sq"),
    "lacks 'step'": lambda saved: saved["state"][1].pop("step"),
    "must be a tensor": lambda saved: saved["state"][1].update(exp_avg=[1.0]),
    "no format": lambda saved: saved["state"][1].update(exp_avg=torch.ones(5).long()),
    "must be a count": lambda saved: saved["state"][1].update(step=torch.tensor(-1.0)),
    "one number": lambda saved: saved["state"][1].update(step="two"),
    "be one number": lambda saved: saved["state"][1].update(step=torch.tensor(1j)),
    "distinct": lambda saved: saved["param_groups"][0].update(params=[0, 0]),
    "integers or names": lambda saved: saved["param_groups"][0].update(params=[[0], [1]]),
    "state for '1'": lambda saved: saved["state"].update({"1": saved["state"].pop(1)}),
    "has 'alpha'": lambda saved: saved["param_groups"][0].update(alpha=0.99),
    "upgrade": lambda saved: saved["param_groups"][0].update(flatout_format=99),
    "another kind": lambda saved: saved["param_groups"][0].update(debiased=True),
    "lacks 'betas'": lambda saved: saved["param_groups"][0].pop("betas"),
    "param_ecc": lambda saved: saved["param_groups"][0].update(param_ecc="bf16+8"),
    "lr": lambda saved: saved["param_groups"][0].update(lr=-1),
    "'param_groups' list": lambda saved: saved.pop("param_groups"),
}


@pytest.mark.quick
@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_checkpoint_is_refused_whole(message):
    params = make_params(SHAPES, "cpu")
    optimizer = optim.AdamW(params)
    train(optimizer, params, 1)
    saved = through_a_file(optimizer.state_dict())
    train(optimizer, params, [1])
    before = state_of(optimizer)
    DAMAGE[message](saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(state_of(optimizer), before)


def test_a_frozen_integer_parameter_does_not_spoil_a_checkpoint():
    params = make_params(SHAPES, "cpu")
    optimizer = optim.Adagrad([*params, torch.ones(3, dtype=torch.uint8)])
    train(optimizer, params, 1)
    before = state_of(optimizer)
    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_identical(state_of(optimizer), before)


def test_parameters_that_share_memory_with_themselves_are_refused():
    param = torch.zeros(3)
    with pytest.warns(UserWarning, match="duplicate"), pytest.raises(ValueError, match="twice"):
        optim.SGD([param, param])
    expanded = param.expand(2, 3)
    expanded.grad = torch.ones(2, 3)
    with pytest.raises(ValueError, match="share memory"):
        optim.SGD([expanded]).step()


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_steps_inside_a_full_graph_compile(compiler, device):
    params, twins = make_params(SHAPES, device), make_params(SHAPES, device)
    optimizers = optim.AdamW(params, lr=0.1), optim.AdamW(twins, lr=0.1)

    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=compiler)
    def step():
        before = params[0].sum()
        optimizers[0].step()
        return params[0].sum() - before

    with torch._dynamo.config.patch(recompile_limit=1):
        for index in range(3):
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] *= 0.5
            give_grads(params, index)
            before = twins[0].sum()
            train(optimizers[1], twins, [index])
            torch.testing.assert_close(step(), twins[0].sum() - before)
    assert_identical(params, twins)


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_settings_changed_inside_a_compiled_function_count_at_once(compiler, device):
    params = [torch.zeros(1, device=device) for _ in range(3)]
    rates = [1, 1, torch.ones((), device=device)]
    optimizers = [optim.SGD([param], lr=lr) for param, lr in zip(params, rates, strict=True)]

    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend=compiler)
    def step(number, tensor):
        optimizers[0].param_groups[0]["lr"] = number
        optimizers[1].param_groups[0].update(
            lr=tensor, maximize=True, update_clipping="softsign", state_dtype=torch.float32
        )
        rates[2].copy_(tensor)
        for optimizer in optimizers:
            optimizer.step()

    with torch._dynamo.config.patch(recompile_limit=2):  # The second takes `number` as a variable.
        for lr in (0.5, 0.25, 0.125):
            for param in params:
                param.zero_().grad = torch.full_like(param, 3)
            step(lr, torch.tensor(lr, device=device))
            assert joined(params).tolist() == pytest.approx([-3 * lr, 1.5 * lr, -3 * lr])
    assert optimizers[0].param_groups[0]["lr"] == 0.125


def test_a_rule_is_followed_if_set_between_compiled_steps_and_refused_if_set_inside_one():
    def halve(update, step):
        return update / 2

    def double(update, step):
        return update * 2

    param = torch.zeros(1)
    param.grad = torch.ones(1)
    optimizer = optim.SGD([param], lr=1)
    group = optimizer.param_groups[0]
    torch.compiler.reset()

    @torch.compile(fullgraph=True, backend="aot_eager")
    def step(**settings):
        group.update(settings)
        optimizer.step()

    for rule, expected in [(halve, -1), (double, -5)]:
        group["update_clipping"] = rule
        step(lr=2.0)
        assert param.item() == expected
    with pytest.raises(RuntimeError, match="update_clipping was set to an object inside"):
        step(lr=3.0, update_clipping=halve)
    assert (param.item(), group["lr"], group["update_clipping"]) == (-5, 2, double)
