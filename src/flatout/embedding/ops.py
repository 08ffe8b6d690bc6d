"""The look-up as a differentiable operation, in eager mode and under `torch.compile`."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flatout.embedding.fused import Fused
from flatout.embedding.passes import Passes, passes_for
from flatout.embedding.pending import PendingStep
from flatout.embedding.proxies import report
from flatout.embedding.request import Batch, Rows, Spare, Spec
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.precision import working_dtype

_HAS_DDP = dist.is_available()


def look_up(
    cores: Sequence[Tensor],
    batch: Batch,
    spec: Spec,
    fused: Fused | None,
    validate: bool,
    spare: Spare,
) -> Any:
    """The pooled output, or else `Rows`, in the working precision.

    Gradients reach only the cores; or else the step of `fused`. The batch's tensors must be
    contiguous.
    """
    if torch.compiler.is_compiling():
        lr, proxies = (None, []) if fused is None else fused._proxies_of(cores, 0)
        results = _TracedLookUp.apply(batch, spec, validate, lr, *cores, *proxies)
        return Rows(*results) if spec.pooling == "none" else results[0]
    raise_pending_fault()
    passes = passes_for(cores, batch, spec, validate, "eager", spare)
    if torch.is_grad_enabled():
        apply = _LookUp.apply if torch._C._are_functorch_transforms_active() else _apply_look_up
        output = apply(passes, fused, cores, *_graph_inputs(cores, fused))
    else:
        output = passes.forward(cores)
    return passes.rows(output) if spec.pooling == "none" else output


def _graph_inputs(cores: Sequence[Tensor], fused: Fused | None) -> Sequence[Tensor]:
    """A fused table gives autograd no gradients, so one core is enough to have backward called.

    The others would cost a task each. Only DDP needs them: it waits for every parameter.
    """
    if fused is None or not cores[0].requires_grad or (_HAS_DDP and dist.is_initialized()):
        return cores
    return cores[:1]


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, passes: Passes, fused: Fused | None, cores: Sequence[Tensor], *_inputs: Tensor
    ) -> Tensor:
        ctx.passes, ctx.fused = passes, fused
        if fused is None:
            ctx.save_for_backward(*cores)
        else:
            # The step writes these very tensors, and a hook on saved ones would hand back copies.
            ctx.cores, ctx.lr = cores, fused._lr
        return passes.forward(cores)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _backward_once(ctx, gradient)
        return _backward(ctx, gradient)


# `Function.apply` first prepares for functorch, which costs as much as a launch.
_apply_look_up = super(torch.autograd.Function, _LookUp).apply


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    cores, passes = ctx.saved_tensors, ctx.passes  # The first refuses a graph that has been freed.
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        del ctx.passes  # Its plan goes with the saved tensors, not with the loss.
    if ctx.fused is None:
        return None, None, None, *passes.gradients(cores, gradient, cores[0].dtype)
    cores = ctx.cores
    pending = PendingStep.of(ctx.fused, gradient.device, cores)
    pending.note(ctx.lr, passes.header())
    passes.accumulate(cores, gradient, pending)
    return (None,) * len(ctx.needs_input_grad)


_backward_once = torch.autograd.function.once_differentiable(_backward)


class _TracedLookUp(torch.autograd.Function):
    """Backward sorts the batch again, which keeps the plan's sizes out of the traced graph.

    `tensors` are the cores. With an `lr`, their proxies follow, and take the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, batch: Batch, spec: Spec, validate: bool, lr: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        cores = tensors[: len(spec.q_shapes)]
        ctx.batch, ctx.spec, ctx.lr = batch, spec, lr
        ctx.save_for_backward(*cores)
        output, bags, header = _forward_op(list(cores), *batch, *spec, validate)
        ctx.mark_non_differentiable(bags, header)
        return output, bags, header

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _bags: Tensor, _header: Tensor) -> tuple[Any, ...]:
        cores = list(ctx.saved_tensors)
        dtype = cores[0].dtype if ctx.lr is None else gradient.dtype
        *gradients, header = _gradients_op(cores, *ctx.batch, *ctx.spec, gradient, dtype)
        if ctx.lr is None:
            return None, None, None, None, *gradients
        return *(None,) * (4 + len(cores)), *gradients, report(ctx.lr, header)


_REQUEST = (
    "Tensor tables, Tensor ids, Tensor? offsets, Tensor? weights, "
    "int[] q_shapes, int[] ranks, int own_tables, str pooling, str closing"
)


def _split(arguments: Sequence[Any]) -> tuple[Batch, Spec, Sequence[Any]]:
    """Undo the flattening that an operator's schema asks for. Tracing may have changed strides."""
    batch = Batch(*(None if part is None else part.contiguous() for part in arguments[:4]))  # type: ignore[arg-type]
    spec = Spec(tuple(arguments[4]), tuple(arguments[5]), *arguments[6:9])
    return batch, spec, arguments[9:]


@torch.library.custom_op(
    "flatout::tt_look_up",
    mutates_args=(),
    schema=f"(Tensor[] cores, {_REQUEST}, bool validate) -> (Tensor, Tensor, Tensor)",
)
def _forward_op(cores: list[Tensor], *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    raise_pending_fault()
    batch, spec, (validate,) = _split(arguments)
    passes = passes_for(cores, batch, spec, validate, "forward")
    output = passes.forward(cores)
    if spec.pooling != "none":
        return output, batch.tables.new_empty(0), batch.tables.new_empty(0)
    _, bags, header = passes.rows(output)
    return output, bags, header[:1].clone()


@_forward_op.register_fake
def _(cores: list[Tensor], *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, spec, _ = _split(arguments)
    output = cores[0].new_empty(batch.output_shape(spec), dtype=working_dtype(cores[0].dtype))
    if spec.pooling != "none":
        return output, batch.tables.new_empty(0), batch.tables.new_empty(0)
    header = output.new_empty(1, dtype=torch.int32)
    return output, batch.tables.new_empty(batch.ids.numel()), header


@torch.library.custom_op(
    "flatout::tt_gradients",
    mutates_args=(),
    schema=f"(Tensor[] cores, {_REQUEST}, Tensor gradient, ScalarType dtype) -> Tensor[]",
)
def _gradients_op(cores: list[Tensor], *arguments: Any) -> list[Tensor]:
    """The cores' gradients, and then the batch's header."""
    batch, spec, (gradient, dtype) = _split(arguments)
    passes = passes_for(cores, batch, spec, False, "backward")
    passes.resume(cores)
    return [*passes.gradients(cores, gradient, dtype), passes.header()[:1].clone()]


@_gradients_op.register_fake
def _(cores: list[Tensor], *arguments: Any) -> list[Tensor]:
    gradients = [core.new_empty(core.shape, dtype=arguments[-1]) for core in cores]
    return [*gradients, cores[0].new_empty(1, dtype=torch.int32)]
