import contextlib
import functools
import importlib
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointError, checkpoint

import flatout
from flatout.acceleration import layers
from flatout.runtime import private

pytest.importorskip("transformers")
fusing = functools.partial(flatout.accelerate, only="layers", quiet=True)
GELU, NORM = "transformers.activations", "transformers.models.llama.modeling_llama"
EACH_KIND = pytest.mark.parametrize("path", [GELU, NORM], ids=["gelu", "norm"])
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def build(path, device, dtype=torch.float32):
    owner = getattr(importlib.import_module(path), layers.LAYERS[path].name)
    module = owner() if path == GELU else owner(40, eps=0.01)
    for param in module.parameters():
        nn.init.normal_(param)
    return module.to(device, dtype)


def both_passes(module, x):
    x = x.detach().requires_grad_()
    result = module(x)
    grad = torch.arange(result.numel()).remainder(3).view(result.shape).to(result)
    return [result, *torch.autograd.grad(result, [x, *module.parameters()], grad)]


def assert_alike(ours, theirs, dtype):
    for mine, other in zip(ours, theirs, strict=True):
        assert (mine.dtype, mine.shape, mine.stride()) == (other.dtype, other.shape, other.stride())
        # The GELU's slope magnifies the rounding of 1 − tanh² about tenfold.
        slack = max(4 * torch.finfo(dtype).eps, 2e-6) * other.abs().max().item()
        torch.testing.assert_close(mine, other, rtol=0, atol=slack)


@pytest.mark.parametrize("path", layers.LAYERS, ids=lambda path: layers.LAYERS[path].name)
def test_each_layer_is_replaced_and_computes_the_same(kernels, device, path):
    module, x = build(path, device), 3 * torch.randn(2, 5, 40, device=device)
    expected = both_passes(module, x)
    with fusing() as account:
        assert_alike(both_passes(module, x), expected, x.dtype)
    assert account.replaced == {("layers", type(module).__name__): 1}


@EACH_KIND
@pytest.mark.parametrize("autocasts", [False, True])
@pytest.mark.parametrize("weights", DTYPES[:2])
@pytest.mark.parametrize("dtype", DTYPES)
def test_dtypes_are_the_layers_own(kernels, device, path, dtype, weights, autocasts):
    module, x = build(path, device, weights), 3 * torch.randn(7, 40, device=device).to(dtype)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocasts):
        expected = both_passes(module, x)
        with fusing(verify=True) as account:
            actual = both_passes(module, x)
    assert_alike(actual, expected, max(dtype, weights, key=lambda each: torch.finfo(each).eps))
    assert account.verified == account.replaced == {("layers", type(module).__name__): 1}


@pytest.mark.gpu
def test_autocast_keeps_the_activation_in_float32(device):
    module, x = build(GELU, device), 3 * torch.randn(7, 40, device=device).bfloat16()
    with torch.autocast("cuda", torch.bfloat16), fusing():
        result = module(x)
    torch.testing.assert_close(result, module(x.double()).float())


@EACH_KIND
@pytest.mark.parametrize(
    "change", [torch.Tensor.double, lambda x: x.T, lambda x: x[:0]], ids=["wide", "turned", "empty"]
)
def test_other_inputs_are_left_to_the_layer(device, path, change):
    module, x = build(path, device), change(torch.randn(40, 40, device=device))
    expected = module(x)
    with fusing() as account:
        torch.testing.assert_close(module(x), expected, rtol=0, atol=0, check_stride=True)
    assert (account.replaced.total(), account.left.total()) == (0, 1)


@EACH_KIND
def test_transforms_and_compilers_go_on_working(kernels, device, path):
    module, x = build(path, device), torch.randn(3, 40, device=device, requires_grad=True)

    def outcomes():
        (slope,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
        return [
            torch.autograd.grad(slope.square().sum(), x),
            torch.autograd.grad(checkpoint(module, x, use_reentrant=False).sum(), x),
            torch.func.vmap(module)(x),
            torch.fx.symbolic_trace(module)(x),
            torch.export.export(module, (x,)).module()(x),
            torch.compile(module, backend="aot_eager", fullgraph=True)(x),
        ]

    expected = outcomes()
    torch.compiler.reset()
    with fusing():
        torch.testing.assert_close(outcomes(), expected, rtol=1e-4, atol=1e-4)


@EACH_KIND
@pytest.mark.parametrize("inside", ["forward", "backward"])
@pytest.mark.parametrize("shape", [(40,), (40, 40)])
def test_a_checkpoint_across_the_blocks_edge_is_an_error(kernels, device, path, inside, shape):
    """torch would take one way's saved tensors for the other's, as their shapes are alike."""
    model = nn.Sequential(build(path, device), nn.Tanh(), nn.Tanh(), nn.Tanh())
    x = torch.randn(shape, device=device, requires_grad=True)
    blocks = [fusing(), contextlib.nullcontext()]
    first, second = blocks if inside == "forward" else reversed(blocks)
    with first:
        loss = checkpoint(model, x, use_reentrant=False).sum()
    with second, torch.autograd.set_multithreading_enabled(False), pytest.raises(CheckpointError):
        loss.backward()


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.*")
@EACH_KIND
def test_what_is_saved_does_not_need_flatout(kernels, device, path):
    module, x = build(path, device), torch.randn(3, 40, device=device)
    pickled, scripted = io.BytesIO(), io.BytesIO()
    with fusing():
        module(x)
        torch.save(module, pickled)
        torch.jit.save(torch.jit.script(module), scripted)
    assert b"flatout" not in pickled.getvalue()
    scripted.seek(0)
    torch.testing.assert_close(torch.jit.load(scripted)(x), module(x))


def test_a_method_that_someone_else_has_replaced_stays_theirs(device, monkeypatch):
    module, x = build(GELU, device), torch.randn(40, device=device)
    owner, finders = type(module), list(sys.meta_path)
    original = owner.forward
    with fusing():
        assert owner.forward is not original
    assert (owner.forward, sys.meta_path) == (original, finders)

    @functools.wraps(original)
    def negated(module, x):
        return -x

    monkeypatch.setattr(owner, "forward", original)
    with fusing():
        owner.forward = negated
    with fusing() as account:
        assert torch.equal(module(x), -x)
    assert not account.replaced


def test_the_norm_is_replaced_only_once_cuda_is_used(monkeypatch):
    owner, waiting = type(build(NORM, "cpu")), []
    original = owner.forward
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(private, "when_cuda_starts", waiting.append)
    with fusing():
        assert owner.forward is original
    waiting.pop()()
    assert owner.forward is original
    with fusing():
        waiting.pop()()
        assert owner.forward is not original
    assert owner.forward is original


def test_verifying_finds_a_layer_that_has_changed(device, monkeypatch):
    module = build(GELU, device)
    erf = layers.LAYERS[GELU]._replace(fused=lambda _, x: nn.functional.gelu(x))
    monkeypatch.setitem(layers.LAYERS, GELU, erf)
    with pytest.raises(AssertionError, match="NewGELUActivation on float32"), fusing(verify=True):
        module(torch.randn(400, device=device))


def test_a_layer_that_is_imported_after_the_start(tmp_path):
    (program := tmp_path / "program.py").write_text(
        "import torch\n"
        "from transformers.activations import ACT2FN\n"
        "ACT2FN['gelu_new'](torch.ones(3))\n"
    )
    command = [sys.executable, "-m", "flatout", "run", "--only", "layers", program]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stderr.endswith("flatout: replaced\n  layers     NewGELUActivation ×1\n")
