"""torch's optimizers and clipping under `accelerate`, against the same program without it."""

import contextlib
import copy
import functools
import gc
import io
import pickle
import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_
from torch.optim.optimizer import register_optimizer_step_pre_hook

import flatout
import flatout.optim
from flatout.acceleration import optimizers, shadow
from flatout.runtime import private

VARIANTS = [
    ("AdamW", {}),
    ("AdamW", {"fused": True, "amsgrad": True}),
    ("Adam", {"weight_decay": 0.1, "maximize": True, "foreach": True}),
    ("SGD", {"momentum": 0.9, "dampening": 0.1}),
    ("SGD", {"weight_decay": 0.1}),
    ("RMSprop", {"momentum": 0.5, "centered": True}),
    ("Adagrad", {"lr_decay": 0.1}),
    *((name, {}) for name in ("NAdam", "RAdam", "Adadelta", "Adamax", "Rprop")),
    ("ASGD", {"t0": 2}),
]
accelerated = functools.partial(flatout.accelerate, only="optimizer,clipping", quiet=True)


def make_params(device, dtype=torch.float32):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape).to(device, dtype)) for shape in ((5, 7), (9,))]


def take_steps(optimizer, steps, skipped=None):
    """`skipped` is a step in which the last parameter has no gradient."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for step in steps:
        torch.manual_seed(step)
        for param in params:
            param.grad = torch.randn(param.shape).to(param)
        if step == skipped:
            params[-1].grad = None
        optimizer.step()


def everything(optimizer):
    params = [param for group in optimizer.param_groups for param in group["params"]]
    return params, optimizer.state_dict()["state"]


def assert_as_without(program, **tolerances):
    """`program(block)` returns an optimizer. Returns the account of its run inside the block."""
    accounts = []

    @contextlib.contextmanager
    def block():
        with accelerated(verify=True) as account:
            accounts.append(account)
            yield

    ours, theirs = program(block), program(contextlib.nullcontext)
    torch.testing.assert_close(everything(ours), everything(theirs), **tolerances)
    assert vars(ours).keys() == vars(theirs).keys()
    return accounts[-1]


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=str)
def test_steps_and_state_are_torchs(kernels, device, name, settings):
    def program(block):
        first, second = make_params(device)
        groups = [
            {"params": [first], "lr": 0.02, "seed": "the program's own"},
            {"params": [second]},
        ]
        optimizer = getattr(torch.optim, name)(groups, lr=0.01, **settings)
        with block():
            take_steps(optimizer, range(4), skipped=2)
        take_steps(optimizer, [4])  # torch goes on from there.
        with block():
            take_steps(optimizer, [5, 6])
        return optimizer

    account = assert_as_without(program)
    assert (account.replaced, account.left) == ({("optimizer", name): 2}, {})


@pytest.mark.parametrize("name", ["AdamW", "NAdam"])
def test_counts_that_torch_keeps_on_the_host(kernels, device, monkeypatch, name):
    mirror_class, elsewhere = shadow._mirror_class, torch.device("cuda")
    monkeypatch.setattr(
        shadow, "_mirror_class", lambda x, home, _: mirror_class(x, home, elsewhere)
    )

    def program(block):
        optimizer = getattr(torch.optim, name)(params := make_params(device), lr=0.1)
        with block():
            take_steps(optimizer, range(4), skipped=2)
            optimizer.state[params[0]]["step"].fill_(50)
            take_steps(optimizer, [4, 5])
        return optimizer

    assert assert_as_without(program).replaced["optimizer", name] == 5


def test_bfloat16_is_rounded_to_nearest(kernels, device):
    def program(block):
        optimizer = torch.optim.AdamW(make_params(device, torch.bfloat16), lr=1e-6, fused=True)
        with block():
            take_steps(optimizer, range(3))
        assert all(map(torch.equal, everything(optimizer)[0], make_params(device, torch.bfloat16)))
        return optimizer

    assert assert_as_without(program, atol=1e-3, rtol=2e-2).replaced["optimizer", "AdamW"] == 2


def test_a_scheduler_hooks_and_a_closure_from_before_the_block(kernels, device):
    def program(block):
        optimizer = torch.optim.AdamW(params := make_params(device))
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)
        events = []
        optimizer.register_step_pre_hook(lambda *_: events.append("before"))
        optimizer.register_step_post_hook(lambda *_: events.append("after"))

        def closure():
            events.append("closure")
            optimizer.zero_grad()
            (loss := sum(param.square().sum() for param in params)).backward()
            return loss

        with block():
            for _ in range(4):
                version = params[0]._version
                assert optimizer.step(closure).requires_grad
                assert params[0]._version > version
                scheduler.step()
        assert events == ["before", "closure", "after"] * 4
        return optimizer

    assert assert_as_without(program).replaced["optimizer", "AdamW"] == 3


def test_deterministic_mode_and_a_group_that_is_unfrozen(kernels, device):
    def program(block):
        first, second = make_params(device)
        optimizer = torch.optim.NAdam([{"params": [first]}, {"params": [second]}])
        torch.use_deterministic_algorithms(True)
        try:
            with block():
                for step in range(4):
                    take_steps(optimizer, [step], skipped=step if step < 2 else None)
        finally:
            torch.use_deterministic_algorithms(False)
        return optimizer

    assert assert_as_without(program).replaced["optimizer", "NAdam"] == 2


def _reload(optimizer, params):
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))


EDITS = {
    "load": _reload,
    "clear": lambda optimizer, params: optimizer.state.clear(),
    "replace": lambda optimizer, params: optimizer.state[params[1]].update(
        momentum_buffer=torch.ones_like(params[1])
    ),
    "move state": lambda optimizer, params: setattr(
        optimizer.state[params[1]]["momentum_buffer"], "data", torch.ones_like(params[1])
    ),
    "move weights": lambda optimizer, params: setattr(params[0], "data", params[0].data * 2),
    "add": lambda optimizer, params: optimizer.add_param_group(
        {"params": [nn.Parameter(torch.ones_like(params[1]))]}
    ),
    "no momentum": lambda optimizer, params: optimizer.param_groups[0].update(momentum=0),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_follows_what_the_program_does_to_the_optimizer(kernels, device, edit):
    def program(block):
        optimizer = torch.optim.SGD(params := make_params(device), lr=0.1, momentum=0.9)
        with block():
            take_steps(optimizer, range(2))
            EDITS[edit](optimizer, params)
            take_steps(optimizer, range(2, 4))
        return optimizer

    assert assert_as_without(program).replaced["optimizer", "SGD"] >= 2


def test_tensors_that_keep_moving_are_left_to_torch(kernels, device):
    optimizer = torch.optim.SGD(params := make_params(device)[1:], momentum=0.9)
    with accelerated() as account:
        for step in range(40):
            take_steps(optimizer, [step])
            kept, params[0].data = params[0].data, params[0].data.clone()
    del kept
    assert account.left["optimizer", "SGD", "its tensors keep being moved or replaced"] > 10


def test_nothing_is_kept_alive_or_pickled(kernels, device):
    optimizer = torch.optim.Adam(params := make_params(device))
    with accelerated() as account:
        take_steps(optimizer, range(2))
        torch.save(optimizer.state_dict(), saved := io.BytesIO())
        assert b"flatout" not in pickle.dumps(optimizer) + saved.getvalue()
        assert type(copy.deepcopy(optimizer)) is type(optimizer) is torch.optim.Adam

        tensors = [params[0], optimizer.state[params[0]]["exp_avg"]]
        storages = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
        for tensor in tensors:  # As when they are offloaded.
            tensor.data = tensor.data.clone()
        assert [storage() for storage in storages] == [None, None]

        gc.disable()
        reference = weakref.ref(optimizer)
        takeover = weakref.ref(optimizers._takeovers[id(optimizer)])
        del optimizer
        gc.enable()
        assert reference() is takeover() is None
    assert account.replaced["optimizer", "Adam"] == 1


@pytest.mark.parametrize("fused", [False, True])
def test_a_grad_scaler_skips_and_unscales(kernels, device, fused):
    def program(block):
        optimizer = torch.optim.AdamW(params := make_params(device), lr=0.1, fused=fused)
        scaler = torch.amp.GradScaler(device.type, init_scale=64.0)
        with block():
            for factor in (1, 1, float("inf"), 1):
                optimizer.zero_grad()
                scaler.scale(sum(param.sum() for param in params) * factor).backward()
                scaler.step(optimizer)
                scaler.update()
        assert (scaler.get_scale(), params[1].grad.tolist()) == (32, [1] * 9)
        return optimizer

    assert assert_as_without(program).replaced["optimizer", "AdamW"] == 2 + fused


class CallsSuper(torch.optim.AdamW):
    def step(self):
        return super().step()


class OwnStep(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        self._init_group(self.param_groups[0], params := [], grads := [], [])
        torch._foreach_sub_(params, [grad.sign() for grad in grads])


@pytest.mark.parametrize(
    ("make", "dtype", "replaced", "reason"),
    [
        (CallsSuper, torch.float32, 2, "first step"),
        (OwnStep, torch.float32, 0, "its own step"),
        (torch.optim.Adafactor, torch.float32, 0, "not covered"),
        (torch.optim.Adam, torch.complex64, 0, "complex64"),
        (functools.partial(torch.optim.Adam, eps=1e-3), torch.float16, 0, "another dtype"),
    ],
)
def test_what_is_left_has_its_reason(kernels, device, make, dtype, replaced, reason):
    def program(block):
        optimizer = make(make_params(device, dtype))
        with block():
            take_steps(optimizer, range(3))
        return optimizer

    account = assert_as_without(program)
    assert account.replaced.total() == replaced
    assert account.left.total() == 3 - replaced
    assert reason in list(account.left)[-1][2]


def test_on_a_cpu_only_large_optimizers_are_replaced(monkeypatch):
    def program(block):
        optimizer = torch.optim.AdamW(make_params("cpu"))
        with block():
            take_steps(optimizer, range(3))
        return optimizer

    assert assert_as_without(program).left == {
        ("optimizer", "AdamW", "too small to gain on a CPU"): 3
    }
    monkeypatch.setattr(optimizers, "_FEWEST_ON_A_CPU", 10)
    assert assert_as_without(program).replaced["optimizer", "AdamW"] == 2


def test_an_optimizer_that_is_left_steps_untouched_and_is_tried_again(monkeypatch):
    def program(block):
        optimizer = torch.optim.AdamW(make_params("cpu"))
        with block():
            take_steps(optimizer, range(20))
            assert private.GROUP_LISTER not in vars(optimizer)
            with monkeypatch.context() as patch:
                patch.setattr(optimizers, "_FEWEST_ON_A_CPU", 10)
                take_steps(optimizer, range(20, 40))
        return optimizer

    account = assert_as_without(program)
    assert account.left == {("optimizer", "AdamW", "too small to gain on a CPU"): 31}
    assert account.replaced == {("optimizer", "AdamW"): 9}


def test_flatouts_own_optimizers_keep_their_short_step():
    optimizer = flatout.optim.SGD(make_params("cpu"))
    with accelerated() as account:
        assert not private.is_step_observed(optimizer)
        with register_optimizer_step_pre_hook(hook := mock.Mock(return_value=None)):
            take_steps(optimizer, [0])
    assert (hook.call_count, account.replaced, account.left) == (1, {}, {})


@pytest.mark.parametrize(
    ("fused", "tensors", "length", "is_left"),
    [(True, 4, 9, True), (True, 16, 9, False), (True, 4, 2**22, False), (False, 1, 9, False)],
)
def test_on_a_card_a_few_small_tensors_stay_with_a_fused_step(fused, tensors, length, is_left):
    params = [torch.empty(length, device="meta") for _ in range(tensors)]
    for param in params:
        param.grad = torch.empty_like(param)
    optimizer = torch.optim.AdamW(params, fused=fused)
    assert bool(optimizers._why_torch_is_better(optimizer, "Adam")) == is_left


def test_a_compiled_step_is_torchs(kernels, device):
    def program(block):
        torch.compiler.reset()
        optimizer = torch.optim.SGD(params := make_params(device), lr=0.1, momentum=0.9)

        @torch.compile(backend="eager")
        def step():
            clip_grad_norm_(params, 1.0)
            optimizer.step()

        with block():
            take_steps(optimizer, range(2))
            step()
            step()
            take_steps(optimizer, [2])
        return optimizer

    assert assert_as_without(program).replaced == {("optimizer", "SGD"): 2}


def test_clipping_is_replaced_under_a_name_imported_earlier(kernels, device):
    def clipped():
        params = make_params(device)
        for param in params:
            param.grad = param.detach().clone()
        norms = clip_grad_norm_(iter(params), 1), clip_grad_norm_(params[0], 0.1, norm_type=3)
        return norms, [param.grad for param in params]

    with accelerated(verify=True) as account:
        ours = clipped()
        with pytest.warns(UserWarning, match="empty generator"):
            clip_grad_norm_((x for x in ()), 1)
    torch.testing.assert_close(ours, clipped())
    assert account.replaced == account.verified == {("clipping", "clip_grad_norm_"): 1}
    assert account.left.total() == 1


def test_blocks_may_nest_and_end_in_any_order(kernels, device):
    optimizer = torch.optim.SGD(make_params(device), momentum=0.9)
    take_steps(optimizer, [0])
    first, second = accelerated(), accelerated()
    accounts = [first.__enter__(), second.__enter__()]
    for block in (first, second):
        take_steps(optimizer, [1])
        block.__exit__(None, None, None)
    take_steps(optimizer, [2])
    assert [account.replaced.total() for account in accounts] == [0, 2]
    assert not torch.optim.Optimizer.step.__globals__["_global_optimizer_pre_hooks"]


def test_muon(kernels, device):
    def program(block):
        torch.manual_seed(0)
        params = [nn.Parameter(torch.zeros(x, device=device)) for x in [(16, 24)] * 2]
        optimizer = torch.optim.Muon(params, lr=0.1)
        with block():
            take_steps(optimizer, range(4))
        return optimizer

    assert assert_as_without(program, atol=1e-2, rtol=0).replaced["optimizer", "Muon"] == 3


@pytest.mark.gpu
@pytest.mark.parametrize("steps_before", [1, 3])
def test_a_captured_step_outlives_the_block(device, steps_before):
    def program(block):
        rate = torch.tensor(0.1, device=device)
        optimizer = torch.optim.AdamW(params := make_params(device), lr=rate, capturable=True)
        with block():
            take_steps(optimizer, range(steps_before))
            clip_grad_norm_(params, 1.0)
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                clip_grad_norm_(params, 0.5)
                optimizer.step()
        gc.collect()
        for _ in range(3):
            rate.mul_(0.5)
            graph.replay()
        return optimizer

    account = assert_as_without(program, atol=1e-5, rtol=1e-4)
    assert account.replaced["optimizer", "AdamW"] == (3 if steps_before == 3 else 0)
