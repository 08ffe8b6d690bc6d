"""`sparse=True` for a tensor train: its gradients in the layout that `SparseAdam` demands."""

import torch
from torch import Tensor, nn

from flatout.embedding.tracing import is_exporting
from flatout.runtime.private import break_graph, call_after_backward


def make_gradients_sparse(table: nn.Module, output: Tensor) -> None:
    """At the end of a backward pass through `output`, leave the `.grad`s of `table` sparse."""
    if not torch.compiler.is_compiling():
        _watch(table, output)
    elif not is_exporting():
        break_graph("a compiled graph gives no sparse gradients; set sparse=False")
        torch.compiler.disable(_watch)(table, output)


def _watch(table: nn.Module, output: Tensor) -> None:
    # DDP averages dense gradients in a callback of its own. Queueing twice comes after that.
    def queue() -> None:
        call_after_backward(lambda: _convert(table))

    output.register_hook(lambda _: call_after_backward(queue))


def _convert(table: nn.Module) -> None:
    """Dense rows are listed if they have a gradient. Of a core's slices, few have none."""
    for parameter in table.parameters():
        gradient = parameter.grad
        if gradient is None or gradient.is_sparse:
            continue
        if gradient.ndim == 2:
            parameter.grad = gradient.to_sparse(1)
        else:
            slices = torch.arange(len(gradient), device=gradient.device)[None]
            parameter.grad = torch.sparse_coo_tensor(
                slices, gradient, gradient.shape, is_coalesced=True, check_invariants=False
            )
