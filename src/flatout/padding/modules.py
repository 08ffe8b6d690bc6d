"""Padding for a whole model: its linear layers in eager mode, or every product when compiled."""

from collections.abc import Mapping
from typing import Any, TypeVar

from torch import Tensor, nn

from flatout.padding.ops import linear

M = TypeVar("M", bound=nn.Module)


class PaddedLinear(nn.Linear):
    """`nn.Linear`, with the same arguments and parameters, computed by `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        """`input @ weight.T + bias`: from [..., in_features] to [..., out_features]."""
        return linear(input, self.weight, self.bias)


def convert(model: M) -> M:
    """Make each `nn.Linear` in `model` with a size that is no multiple of 8 a `PaddedLinear`.

    The layers remain the same objects, so `state_dict`, tied weights, hooks and optimizers are
    untouched. Subclasses of `nn.Linear` are left alone, as they may compute something else.

    Args:
        model: Any module. It is changed in place.

    Returns:
        `model`.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    for module in model.modules():
        # Half precision's multiple, even for float32 layers: they may run under autocast.
        if type(module) is nn.Linear and (module.in_features % 8 or module.out_features % 8):
            module.__class__ = PaddedLinear
    return model


def compile_options(options: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Options for `torch.compile` that pad as the model decides, with no timing at compile time.

    Args:
        options: Your other options, which are kept. A `post_grad_custom_post_pass` among them, or
            else in Inductor's configuration at the time of this call, runs before the padding.

    Returns:
        A copy of `options`, with the padding pass added and Inductor's `shape_padding` off.
    """
    from flatout.padding.graph_pass import PASS_OPTION, PaddingPass  # Inductor is slow to import.

    if options is not None and not isinstance(options, Mapping):
        raise TypeError(f"options is a {type(options).__name__}; it must be a dict or None")
    merged = {key.replace("-", "_"): value for key, value in (options or {}).items()}
    return {**merged, "shape_padding": False, PASS_OPTION: PaddingPass.after(merged)}
