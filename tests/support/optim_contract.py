"""What every optimizer promises. Subclass `OptimizerContract`, with a fixture `make`.

`make(params, **options)` builds the optimizer, with a learning rate that suits the small problems
here. The tests run on `device` with the default backend, so on a GPU they run the kernels,
and on a CPU the loops in C.
"""

import copy
import io

import pytest
import torch

import flatout
from support.accuracy import relative_error

SHAPES = [(12, 8), (8,), (6, 4, 3, 3), ()]


def make_params(shapes, device, dtype=torch.float32, seed=0):
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def give_grads(params, seed, scale=1.0):
    """The same gradients for the same seed, in new tensors, without using the global generator."""
    generator = torch.Generator().manual_seed(1000 + seed)
    for param in params:
        grad = torch.randn(param.shape, generator=generator) * scale
        param.grad = torch.empty_like(param).copy_(grad)  # Laid out as autograd would.


def sparsify_grads(optimizer, *_):
    """A step pre-hook, for an optimizer that takes only sparse gradients."""
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None:
                param.grad = param.grad.relu().to_sparse()


def train(optimizer, params, steps):
    """Take the numbered steps, or the first so many. Returns the parameters as one vector."""
    for step in range(steps) if isinstance(steps, int) else steps:
        give_grads(params, step)
        optimizer.step()
    return joined(params)


def joined(tensors):
    return torch.cat([tensor.detach().cpu().double().reshape(-1) for tensor in tensors])


def through_a_file(checkpoint):
    file = io.BytesIO()
    torch.save(checkpoint, file)
    file.seek(0)
    return torch.load(file, weights_only=True, map_location="cpu")


def state_of(optimizer):
    return copy.deepcopy(optimizer.state_dict()["state"])


def assert_identical(first, second):
    """Equal bits and dtypes, through dicts and lists."""
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_device=False)


def moves(optimizer, params, steps, scale=1.0):
    """The furthest that any weight goes in each of the numbered steps."""
    lengths = []
    for step in steps:
        before = joined(params)
        give_grads(params, step, scale)
        optimizer.step()
        lengths.append((joined(params) - before).abs().max())
    return torch.stack(lengths)


def pose_lightning(monkeypatch, *, imported):
    """Who unscales depends on whether Lightning is imported, as an earlier test may have done."""
    monkeypatch.setattr("flatout.optim.optimizer._LIGHTNING", ["torch"] * imported)


class OptimizerContract:
    shapes = SHAPES
    # How far two computations of one trajectory may differ, relative to the distance moved.
    tolerance = 1e-4
    convergence_steps = 120
    idle_steps = 200  # Enough without a gradient for averages and preconditioners to run away.
    storages = (
        (torch.float32, {}),
        (torch.bfloat16, {}),
        (torch.bfloat16, {"param_ecc": "bf16+8", "state_dtype": torch.int8}),
    )

    def test_converges(self, make, device):
        params = make_params(self.shapes[:2], device)
        # Targets at the parameters' own norms, which some optimizers do not change.
        targets = [
            target.detach() * (param.norm() / target.norm()).item()
            for param, target in zip(
                params, make_params(self.shapes[:2], device, seed=1), strict=True
            )
        ]
        optimizer = make(params)

        def closure():
            optimizer.zero_grad()
            loss = sum(
                (param - target).square().sum()
                for param, target in zip(params, targets, strict=True)
            )
            loss.backward()
            return loss

        losses = [optimizer.step(closure).item() for _ in range(self.convergence_steps)]
        assert losses[-1] < 0.25 * losses[0]

    def test_kernels_agree_with_the_reference(self, make, device):
        results = {}
        for backend in ("reference", "triton", "auto"):
            params = make_params(self.shapes[:2], device)
            start = joined(params)
            with flatout.backend(backend):
                results[backend] = train(make(params), params, 3) - start
        assert relative_error(results["triton"], results["reference"]) < self.tolerance
        assert relative_error(results["auto"], results["reference"]) < self.tolerance

    @pytest.mark.parametrize("storage", range(3))
    def test_resumes_bit_for_bit(self, make, device, storage):
        dtype, options = self.storages[storage]
        params = make_params(self.shapes, device, dtype)
        optimizer = make(params, **options)
        train(optimizer, params, 3)
        checkpoint = through_a_file(optimizer.state_dict())
        copies = [torch.nn.Parameter(param.detach().clone()) for param in params]
        resumed = make(copies)
        resumed.load_state_dict(checkpoint)
        assert_identical(state_of(resumed), state_of(optimizer))

        torch.manual_seed(1)
        assert_identical(train(resumed, copies, [3, 4, 5]), train(optimizer, params, [3, 4, 5]))
        assert_identical(state_of(resumed), state_of(optimizer))

    def test_replicas_agree_and_leave_the_global_generator_alone(self, make, device):
        results = []
        for seed in (1, 2):
            params = make_params(self.shapes, device, torch.bfloat16)
            torch.manual_seed(seed)
            before = torch.get_rng_state()
            results.append(train(make(params), params, 4))
            assert torch.equal(torch.get_rng_state(), before)
        assert_identical(*results)

    def test_any_layout_gives_the_contiguous_result(self, make, device):
        def transposed(x):
            return x.mT.contiguous().mT if x.ndim > 1 else x.clone()

        def sliced(x):
            return torch.stack([x, x], -1)[..., 0]

        def misaligned(x):
            return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)

        def channels_last(x):
            return x.contiguous(memory_format=torch.channels_last) if x.ndim == 4 else x.clone()

        plain = make_params(self.shapes, device)
        start = joined(plain)
        expected = train(make(plain), plain, 3) - start
        layouts = [transposed, sliced, misaligned, channels_last]
        for position, layout in enumerate(layouts):
            params = [torch.nn.Parameter(layout(x.data)) for x in make_params(self.shapes, device)]
            strides = [param.stride() for param in params]
            optimizer = make(params)
            for step in range(3):
                give_grads(params, step)
                for param in params:
                    param.grad = layouts[(position + step) % 4](param.grad)
                optimizer.step()
            assert relative_error(joined(params) - start, expected) < self.tolerance, layout
            assert [param.stride() for param in params] == strides

    def test_empty_tensors_do_not_disturb_their_neighbours(self, make, device):
        params = make_params([self.shapes[0], (0, 3), self.shapes[0], (0, 0)], device)
        before = copy.deepcopy(params)
        assert train(make(params), params, 3).isfinite().all()
        assert (params[0] != before[0]).any()
        assert (params[2] != before[2]).any()
        empties = make_params([(0, 2), (3, 0)], device)
        assert train(make(empties), empties, 2).numel() == 0

    def test_a_parameter_without_a_gradient_is_left_alone(self, make, device):
        params = make_params([self.shapes[0]] * 3, device)
        optimizer = make(params, weight_decay=0.1)
        for step, absent in enumerate([0, 0, 1, 2, None, 1]):
            give_grads(params, step)
            if absent is not None:
                params[absent].grad = None
            before = copy.deepcopy(params)
            optimizer.step()
            if step >= 4:
                moved = [
                    not torch.equal(now, then) for now, then in zip(params, before, strict=True)
                ]
                assert moved == [index != absent for index in range(3)]
            elif absent is not None:
                assert torch.equal(params[absent], before[absent])

    @pytest.mark.parametrize("scale", [0.0, 1e-20, 1e15])
    def test_extreme_first_gradients_stay_finite(self, make, device, scale):
        params = make_params(self.shapes, device)
        optimizer = make(params)
        for step in range(2):
            give_grads(params, step, scale)
            optimizer.step()
        assert train(optimizer, params, [2, 3, 4]).isfinite().all()

    @pytest.mark.parametrize("zeros", ["first", "first in most rows", "in mid-run"])
    def test_steps_keep_their_size_after_zero_gradients(self, make, device, zeros):
        params = make_params(self.shapes[:1], device)
        optimizer = make(params)
        usual = moves(optimizer, params, range(6)).max()
        if zeros != "in mid-run":
            params = make_params(self.shapes[:1], device)
            optimizer = make(params)
        for step in range(self.idle_steps if zeros == "in mid-run" else 2):
            give_grads(params, step)
            params[0].grad[1 if zeros == "first in most rows" else 0 :] = 0
            optimizer.step()
        assert usual / 30 < moves(optimizer, params, range(6, 10)).max() < usual * 30

    def test_weights_that_start_at_zero_train(self, make, device):
        params = [torch.nn.Parameter(x.data * 0) for x in make_params(self.shapes[:2], device)]
        optimizer = make(params)
        for _ in range(6):
            give_grads(params, 0)
            slopes = [param.grad.clone() for param in params]
            optimizer.step()
        for param, slope in zip(params, slopes, strict=True):
            assert (param * slope).sum() < -1e-3

    @pytest.mark.parametrize("step", [0, 2])
    def test_a_nan_gradient_shows_in_the_weights(self, make, device, step):
        params = make_params(self.shapes[:1], device)
        optimizer = make(params)
        train(optimizer, params, step)
        give_grads(params, step)
        params[0].grad[1, 1] = torch.nan
        optimizer.step()
        assert train(optimizer, params, [3]).isnan().any()

    def test_a_parameter_that_is_unfrozen_late_trains(self, make, device):
        params = make_params(self.shapes[:1] * 2, device)
        params[1].requires_grad_(False)
        optimizer, start = make(params), copy.deepcopy(params)
        for step in range(5):
            params[1].requires_grad_(step >= 2)
            optimizer.zero_grad()
            sum((param - 1).pow(4).mean() for param in params).backward()
            optimizer.step()
        early, late = ((now - then).norm() for now, then in zip(params, start, strict=True))
        assert early / 30 < late < early * 30

    def test_follows_a_scheduler_that_moves_the_betas(self, make, device):
        """A load drops all that a step has cached, so the reloaded run has no stale betas."""
        results = []
        for resumes in (False, True):
            params = make_params(self.shapes[:1] * 2, device)
            start, optimizer = joined(params), make(params)
            if not {"betas", "momentum"} & optimizer.defaults.keys():
                pytest.skip("it has no momentum to schedule")
            peak = optimizer.param_groups[0]["lr"]
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, peak, total_steps=7)
            for step in range(5):
                train(optimizer, params, [step])
                scheduler.step()
                if resumes:
                    optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
            results.append(joined(params) - start)
        assert relative_error(*results) < self.tolerance

    def test_follows_a_scheduler_with_a_float_or_a_tensor_lr(self, make, device):
        results = []
        for kind in ("float", "tensor", "constant"):
            params = make_params(self.shapes, device)
            start = joined(params)
            optimizer = make([{"params": params[:1]}, {"params": params[1:]}])
            for group in optimizer.param_groups if kind == "tensor" else ():
                group["lr"] = torch.tensor(group["lr"], device=device)
            factor = 1.0 if kind == "constant" else 0.5
            scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, factor)
            for step in range(4):
                train(optimizer, params, [step])
                scheduler.step()
            results.append(joined(params) - start)
        assert relative_error(results[1], results[0]) < self.tolerance
        assert relative_error(results[2], results[0]) > 0.05

    @pytest.mark.parametrize("unscale_first", [False, True])
    def test_an_overflow_changes_nothing(self, make, device, unscale_first, monkeypatch):
        pose_lightning(monkeypatch, imported=False)
        params, twins = make_params(self.shapes, device), make_params(self.shapes, device)
        start = joined(params)
        optimizer = make(params)
        scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
        scaler.scale(torch.ones((), device=device))
        for step in (0, 1, None, 2):
            give_grads(params, step or 0, scaler.get_scale())
            if step is None:
                params[0].grad[0, 0] = torch.inf
                before = joined(params), state_of(optimizer)
            if unscale_first:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
            if step is None:
                assert_identical((joined(params), state_of(optimizer)), before)
        expected = train(make(twins), twins, 3)
        assert relative_error(joined(params) - start, expected - start) < self.tolerance

    def test_a_checkpoint_that_does_not_fit_changes_nothing(self, make, device):
        params = make_params(self.shapes[:1] * 2, device)
        optimizer = make(params)
        train(optimizer, params, 2)
        before, rates = state_of(optimizer), [group["lr"] for group in optimizer.param_groups]
        for shapes in ([self.shapes[0], (5, 7)], self.shapes[:1] * 3):
            others = make_params(shapes, device, seed=1)
            other = make(others, lr=0.123)
            train(other, others, 3)
            with pytest.raises(ValueError, match="checkpoint"):
                optimizer.load_state_dict(other.state_dict())
            assert_identical(state_of(optimizer), before)
            assert [group["lr"] for group in optimizer.param_groups] == rates

    @pytest.mark.parametrize(
        ("name", "value"),
        [("lr", -1.0), ("lr", float("nan")), ("weight_decay", -0.1), ("ecc", "bf16+4")],
    )
    def test_bad_hyperparameters_are_refused(self, make, device, name, value):
        params = make_params(self.shapes, device)
        with pytest.raises(ValueError, match=name):
            make(params, **{name: value})
        with pytest.raises(ValueError, match=name):
            make([{"params": params, name: value}])

    def test_unknown_keywords_are_refused(self, make, device):
        with pytest.raises(TypeError, match="learning_rate"):
            make(make_params(self.shapes, device), learning_rate=0.1)

    def test_survives_deepcopy(self, make, device):
        params = make_params(self.shapes, device)
        optimizer = make(params)
        train(optimizer, params, 2)
        twins, twin = copy.deepcopy((params, optimizer))
        assert_identical(train(twin, twins, [2, 3]), train(optimizer, params, [2, 3]))
