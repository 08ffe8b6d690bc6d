"""The part that runs as one op those layers of transformers that are written as many.

Each of a layer's steps is a pass over memory and a call for the host. torch has an op for the
whole, so its gradients and transforms work as before.
"""

import functools
import sys
import types
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from flatout.acceleration.account import Account
from flatout.acceleration.dispatcher import awaiting_cuda
from flatout.acceleration.imports import ImportWatcher
from flatout.acceleration.sharing import SharedChange
from flatout.acceleration.verifying import Verifier
from flatout.runtime.backend import current_backend
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.dispatch import is_ordinary
from flatout.runtime.precision import without_autocast
from flatout.runtime.private import is_under_dynamo, saved_tensor_hooks

Forward = Callable[..., Tensor]


class Layer(NamedTuple):
    """A class's name, what stands in for its `forward`, and the devices on which that is faster."""

    name: str
    fused: Forward
    devices: tuple[str, ...]


def _tanh_gelu(_: nn.Module, x: Tensor) -> Tensor:
    is_widened = x.is_cuda and torch.is_autocast_enabled("cuda")  # As the layer's `pow` is.
    return functional.gelu(x.float() if is_widened else x, approximate="tanh")


def _rms_norm(module: Any, x: Tensor) -> Tensor:
    """The layer rounds to the input's dtype before it scales, under autocast too."""
    with without_autocast(x.device):
        normalized = functional.rms_norm(x, x.shape[-1:], eps=module.variance_epsilon)
    return module.weight * normalized


_WITH_LLAMAS_NORM = {
    "deepseek_v3": "DeepseekV3",
    "granite": "Granite",
    "llama": "Llama",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "phi3": "Phi3",
    "qwen2": "Qwen2",
    "qwen2_moe": "Qwen2Moe",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "smollm3": "SmolLM3",
}
# By the Python module that defines each.
LAYERS = {
    "transformers.activations": Layer("NewGELUActivation", _tanh_gelu, ("cuda", "cpu")),
    **{
        f"transformers.models.{key}.modeling_{key}": Layer(f"{model}RMSNorm", _rms_norm, ("cuda",))
        for key, model in _WITH_LLAMAS_NORM.items()
    },
}


def replaced(account: Account, verifier: Verifier | None) -> AbstractContextManager[None]:
    return _replacement.used_by((account, verifier))


@contextmanager
def _replacing() -> Iterator[None]:
    originals: dict[Any, tuple[Forward, Forward]] = {}  # By class: its own method, and ours.
    devices = {"cpu"}  # Those in use. Even to refuse a layer would slow a small model on a CPU.

    def replace_those_loaded() -> None:
        for path, layer in LAYERS.items():
            source = sys.modules.get(path)
            owner = getattr(source, layer.name, None)
            if owner is None or owner in originals or devices.isdisjoint(layer.devices):
                continue
            # Another library, or the program, may have put its own class or method there.
            if getattr(owner.forward, "__globals__", None) is vars(source):
                originals[owner] = (owner.forward, ours := _stand_in(layer, owner.forward))
                owner.forward = ours

    @contextmanager
    def importing() -> Iterator[None]:
        yield
        replace_those_loaded()

    def add_cuda() -> None:
        devices.add("cuda")
        replace_those_loaded()

    watcher = ImportWatcher(LAYERS.__contains__, importing)
    watcher.start()
    try:
        replace_those_loaded()
        with awaiting_cuda(add_cuda):
            yield
    finally:
        watcher.stop()
        devices.clear()  # An import may yet end, on another thread.
        for owner, (theirs, ours) in originals.items():
            if owner.forward is ours:
                owner.forward = theirs


@functools.cache  # The same object each time, or Dynamo would compile its callers again.
def _stand_in(layer: Layer, theirs: Forward) -> Forward:
    def choose(module: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        if is_under_dynamo() or not (users := _replacement.users):
            return theirs(module, *args, **kwargs)
        account, verifier = users[-1]
        if refusal := _why_not(layer, args, kwargs):
            account.left["layers", layer.name, refusal] += 1
            return theirs(module, *args, **kwargs)
        if verifier:
            verifier.check_layer(layer.name, layer.fused, theirs, module, *args)
        account.replaced["layers", layer.name] += 1
        (x,) = args
        return layer.fused(module, _Marked.apply(x) if saved_tensor_hooks(False) else x)

    def forward(*args: Any, **kwargs: Any) -> Tensor:
        return choose(*args, **kwargs)

    # TorchScript reads the source of what a method wraps, but looks its names up in the wrapper.
    rehomed = types.FunctionType(forward.__code__, theirs.__globals__, closure=forward.__closure__)
    return functools.wraps(theirs)(rehomed)


class _Marked(torch.autograd.Function):
    """Saves a tensor of a shape that no layer saves.

    Activation checkpointing matches what is recomputed by shape alone. If only one of its two
    forward passes had the stand-in, it would otherwise give wrong gradients, and not an error.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x.new_empty(0, 0, 0))
        return x.view_as(x)

    @staticmethod
    def backward(_: Any, grad: Tensor) -> Tensor:
        return grad


def _why_not(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    if kwargs or len(args) != 1 or not is_ordinary(x := args[0]):
        return "the argument is not one plain tensor"
    if (backend := current_backend()) == "reference":
        return "the backend is 'reference'"
    if x.device.type not in layer.devices and backend != "triton":
        return "one op is no faster on this device"
    if x.dtype not in KERNEL_FLOATS or not (x.is_contiguous() and x.ndim and x.numel()):
        return "no kernel for that layout or dtype"
    return None


_replacement: SharedChange[tuple[Account, Verifier | None]] = SharedChange(_replacing)
