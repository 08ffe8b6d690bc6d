"""The look-up as a differentiable operation: on either path, eager or under `torch.compile`."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flatout.embedding import exported, native, reference
from flatout.embedding.fused import Accumulator, FreeList, FusedOptimizer, PendingStep, report
from flatout.embedding.inputs import Batch, Spec, Unpooled
from flatout.embedding.tracing import is_exporting
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import Scratch, cached
from flatout.runtime.checks import check_same_device
from flatout.runtime.compiling import rehearsal
from flatout.runtime.device import is_capturing, synchronize
from flatout.runtime.faults import fault_log, raise_pending_fault
from flatout.runtime.precision import working_dtype
from flatout.runtime.private import apply_without_functorch, backward_keeps_graph, is_in_functorch

_HAS_DDP = dist.is_available()
_dense = Tensor.contiguous

# The rows; the routes to them; the cache's keys and slots; and the sketch's tensors, if it counts.
DenseRows = tuple[Tensor, Tensor, Sequence[Tensor], Sequence[Tensor]]


def look_up(
    cores: Sequence[Tensor],
    batch: Batch,
    spec: Spec,
    fused: FusedOptimizer | None,
    validate: bool,
    scratch: Scratch[FreeList],
) -> Any:
    """The pooled output, or else `Unpooled`, in the working precision.

    Gradients reach only the cores; or else the step of `fused`. The batch's tensors must be
    contiguous.
    """
    if torch.compiler.is_compiling():
        if is_exporting():
            return exported.look_up(cores, batch, spec)
        lr, proxies = (None, []) if fused is None else fused.proxies_of(cores, 0)
        results = _TracedLookUp.apply(batch, spec, validate, lr, *cores, *proxies)
        return Unpooled(*results) if spec.pooling == "none" else results[0]
    raise_pending_fault()
    passes = _passes_for(cores, batch, spec, validate, "eager", scratch)
    if passes.is_new:
        passes.rehearse(cores, fused)
    if torch.is_grad_enabled():
        apply = _LookUp.apply if is_in_functorch() else _apply_look_up
        output = apply(passes, fused, cores, *_graph_inputs(cores, fused))
    else:
        output = passes.forward(cores)
    return passes.unpooled(output) if spec.pooling == "none" else output


def look_up_mixed(
    cores: Sequence[Tensor],
    rows: DenseRows,
    batch: Batch,
    spec: Spec,
    fused: FusedOptimizer | None,
    validate: bool,
    scratch: Scratch[FreeList],
) -> Tensor:
    """The pooled output of trains and dense rows, by kernels and eagerly."""
    raise_pending_fault()
    passes, weight = _MixedPasses(cores, rows, batch, spec, validate, scratch), rows[0]
    if passes.is_new:
        passes.rehearse(cores, fused)
    if torch.is_grad_enabled():
        return _apply_look_up(passes, fused, cores, *_graph_inputs(cores, fused), weight)
    return passes.forward(cores)


def pool(unpooled: Unpooled, weights: Tensor | None, batch: Batch, spec: Spec) -> Tensor:
    """The pooled output. `weights` are those of the batch, still attached to their graph."""
    if runs_row_kernels(unpooled.values):
        from flatout.embedding.kernels.rows import Pool

        return Pool.apply(unpooled.values, weights, unpooled, batch, spec)
    return reference.pool(unpooled, weights, batch, spec)


def runs_row_kernels(rows: Tensor) -> bool:
    """Under `torch.compile` the PyTorch form is traced, for the compiler to fuse."""
    return not torch.compiler.is_compiling() and use_kernel(rows, "embedding")


def _graph_inputs(cores: Sequence[Tensor], fused: FusedOptimizer | None) -> Sequence[Tensor]:
    """A fused table gives autograd no gradients, so one core is enough to have backward called.

    The others would cost a task each. Only DDP needs them: it waits for every parameter.
    """
    if fused is None or not cores[0].requires_grad or (_HAS_DDP and dist.is_initialized()):
        return cores
    return cores[:1]


class _LookUp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        passes: "_Passes",
        fused: FusedOptimizer | None,
        cores: Sequence[Tensor],
        *_inputs: Tensor,
    ) -> Tensor:
        ctx.passes, ctx.fused = passes, fused
        if fused is None:
            ctx.save_for_backward(*cores)
        else:
            # The step writes these very tensors, and a hook on saved ones would hand back copies.
            ctx.cores, ctx.lr = cores, fused.lr
        return passes.forward(cores)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            return _backward_once(ctx, gradient)
        return _backward(ctx, gradient)


_apply_look_up = apply_without_functorch(_LookUp)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    cores, passes = ctx.saved_tensors, ctx.passes  # The first refuses a graph that has been freed.
    if not backward_keeps_graph():
        del ctx.passes  # Its workspace goes with the saved tensors, not with the loss.
        passes.is_last_use = True
    if ctx.fused is None:
        return None, None, None, *passes.gradients(cores, gradient, cores[0].dtype)
    cores = ctx.cores
    pending = ctx.fused.pending_step(gradient.device, cores)
    pending.note(ctx.lr, passes.status())
    passes.accumulate(cores, gradient, pending)
    return (None,) * len(ctx.needs_input_grad)


_backward_once = torch.autograd.function.once_differentiable(_backward)


# The forward and backward passes of one batch, on each path.


class _ReferencePasses:
    """Either `forward` or `resume` comes first, and checks the batch."""

    is_new = False  # Whether there are kernels that have yet to be compiled.
    is_last_use = False  # Whether the backward pass may overwrite what forward has left.

    def __init__(self, batch: Batch, spec: Spec) -> None:
        self._batch, self._spec = batch, spec

    def rehearse(self, cores: Sequence[Tensor], fused: FusedOptimizer | None) -> None:
        """Compile the kernels of both passes side by side."""

    def forward(self, cores: Sequence[Tensor]) -> Tensor:
        self.resume(cores)
        return self._path(cores).forward(cores, self._batch, self._spec, self._indices)

    def resume(self, cores: Sequence[Tensor]) -> None:
        """Get ready for backward, if forward was run by another object."""
        self._indices = reference.find_indices(self._batch, self._spec)

    def unpooled(self, output: Tensor) -> Unpooled:
        """`forward`'s output, if it did not pool, and what it found out about the batch."""
        return Unpooled(output, self._indices.bags, self.status())

    def status(self) -> Tensor:
        """A faulty batch would have been refused by now."""
        return self._batch.tables.new_zeros(1, dtype=torch.int32)

    def gradients(
        self, cores: Sequence[Tensor], gradient: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        totals = self._path(cores, gradient).gradients(cores, self._spec, self._indices, gradient)
        return [total.to(dtype) for total in totals]

    def accumulate(self, cores: Sequence[Tensor], gradient: Tensor, pending: PendingStep) -> None:
        """Add the cores' gradients to those of a fused step."""
        pending.runs_kernels = False
        for index, total in enumerate(self.gradients(cores, gradient, gradient.dtype)):
            pending.add(index, total)

    def _path(self, cores: Sequence[Tensor], *others: Tensor) -> Any:
        return native if native.can_run(cores, self._spec, self._indices, *others) else reference


class _KernelPasses:
    """As `_ReferencePasses`, but a fault is raised by a later call unless `validate` is set."""

    is_last_use = False

    def __init__(
        self,
        cores: Sequence[Tensor],
        batch: Batch,
        spec: Spec,
        validate: bool,
        phase: str,
        scratch: Scratch[FreeList] | None,
    ) -> None:
        deterministic = spec.pooling == "none" and torch.are_deterministic_algorithms_enabled()
        self._plan = _launcher().plan_for(spec, cores, batch, deterministic, phase)
        self._batch, self._spec, self._validate, self._scratch = batch, spec, validate, scratch
        self.is_new = self._plan.is_new

    def rehearse(self, cores: Sequence[Tensor], fused: FusedOptimizer | None) -> None:
        plan, trains = self._plan, torch.is_grad_enabled() and any(x.requires_grad for x in cores)
        plan.is_new = False
        if is_capturing(plan.device) or is_in_functorch():
            return
        with rehearsal(), torch.no_grad():
            output = self.forward(cores)
            if not trains:
                return
            sums = output.new_empty(plan.sums_size)
            plan.backward([*map(_dense, cores)], self._prepared, output, sums)
            if fused is None:
                plan.update.gradients(sums, self.status(), cores, cores[0].dtype)
            else:
                fused.rehearse_step(plan.update, sums, cores, self.status())

    def forward(self, cores: Sequence[Tensor]) -> Tensor:
        batch, plan = self._batch, self._plan
        output = batch.tables.new_empty(*batch.output_shape(self._spec), dtype=torch.float32)
        self._fill([*map(_dense, cores)], output)
        if self._validate:
            synchronize(plan.device)
            raise_pending_fault()
        return output

    def _fill(self, cores: Sequence[Tensor], output: Tensor) -> None:
        self._prepared = self._plan.prepare(
            cores, self._batch, fault_log(self._plan.device), output
        )

    def resume(self, cores: Sequence[Tensor]) -> None:
        self._prepared = self._plan.prepare([*map(_dense, cores)], self._batch, None, None)

    def unpooled(self, output: Tensor) -> Unpooled:
        assert self._prepared.bags is not None
        return Unpooled(output, self._prepared.bags, self.status())

    def status(self) -> Tensor:
        return self._prepared.order.workspace

    def gradients(
        self, cores: Sequence[Tensor], gradient: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        sums = Accumulator(self._plan, self._scratch)
        self._add_to(sums.values, cores, gradient)
        return sums.take(self.status(), cores, dtype)

    def accumulate(self, cores: Sequence[Tensor], gradient: Tensor, pending: PendingStep) -> None:
        plan = self._plan
        use = (pending.stream, plan.sums_size)
        sums = pending.sums.get(use)
        if sums is None:
            sums = pending.sums[use] = Accumulator(plan, self._scratch)
        pending.runs_kernels = True
        self._add_to(sums.values, cores, gradient)

    def _add_to(self, sums: Tensor, cores: Sequence[Tensor], gradient: Tensor) -> None:
        self._plan.backward(
            [*map(_dense, cores)], self._prepared, gradient.contiguous(), sums, self.is_last_use
        )


class _MixedPasses(_KernelPasses):
    """With the dense rows of `routes.py`, whose gradient follows those of the cores."""

    def __init__(
        self,
        cores: Sequence[Tensor],
        rows: DenseRows,
        batch: Batch,
        spec: Spec,
        validate: bool,
        scratch: Scratch[FreeList],
    ) -> None:
        weight, routes, cached, sketch = rows
        tables, ids, offsets, weights = batch
        check_same_device(cores=cores[0], rows=weight, ids=cached[0], slots=cached[1])
        dtypes = [
            x if x is None else x.dtype for x in (weight, *cached, ids, offsets, weights, *sketch)
        ]
        self._routing = _routing().routing_plan(
            spec, weight.shape[1], weight.device, len(sketch), len(cached[0]) > 0, *dtypes
        )
        self._weight, self._routes = weight, routes
        self._routed = routed = self._routing.route(routes, cached, batch, len(weight), sketch)
        batch = Batch(tables, routed.ids, offsets, routed.scales)
        super().__init__(cores, batch, spec, validate, "eager", scratch)

    def _fill(self, cores: Sequence[Tensor], output: Tensor) -> None:
        batch, plan, weight = self._batch, self._plan, self._weight.contiguous()
        self._prepared = plan.prepare(cores, batch, fault_log(plan.device), None)
        self._routing.gather(self.status(), self._routes, batch, self._routed, weight, output)
        plan.forward(cores, self._prepared, output)

    def gradients(self, cores: Sequence[Tensor], gradient: Tensor, dtype: torch.dtype) -> list[Any]:
        gradient, weight = gradient.contiguous(), self._weight
        rows = self._rows_gradient(gradient).to(weight.dtype) if weight.requires_grad else None
        return [*super().gradients(cores, gradient, dtype), rows]

    def accumulate(self, cores: Sequence[Tensor], gradient: Tensor, pending: PendingStep) -> None:
        gradient = gradient.contiguous()
        super().accumulate(cores, gradient, pending)
        if self._weight.requires_grad:
            pending.add(len(cores), self._rows_gradient(gradient))

    def _rows_gradient(self, gradient: Tensor) -> Tensor:
        sums = gradient.new_zeros(self._weight.shape)
        self._routing.scatter(self.status(), self._routed, gradient, sums)
        return sums


_Passes = _ReferencePasses | _KernelPasses


def _passes_for(
    cores: Sequence[Tensor],
    batch: Batch,
    spec: Spec,
    validate: bool,
    phase: str,
    scratch: Scratch[FreeList] | None = None,
) -> _Passes:
    """`phase` is `"eager"`; or, in a compiled graph, `"forward"` or `"backward"`."""
    if use_kernel(cores[0], "embedding"):
        return _KernelPasses(cores, batch, spec, validate, phase, scratch)
    return _ReferencePasses(batch, spec)


@cached
def _launcher() -> ModuleType:
    """Importing it loads Triton; and an import statement costs microseconds each time it runs."""
    from flatout.embedding.kernels import launcher

    return launcher


@cached
def _routing() -> ModuleType:
    from flatout.embedding.kernels import routing

    return routing


# Under torch.compile.


class _TracedLookUp(torch.autograd.Function):
    """Backward sorts the batch again, which keeps the workspace's sizes out of the traced graph.

    `tensors` are the cores. With an `lr`, their proxies follow, and take the gradients.
    """

    @staticmethod
    def forward(
        ctx: Any, batch: Batch, spec: Spec, validate: bool, lr: Tensor | None, *tensors: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        cores = tensors[: len(spec.q_shapes)]
        ctx.batch, ctx.spec, ctx.lr = batch, spec, lr
        ctx.save_for_backward(*cores)
        output, bags, status = _forward_op(list(cores), *batch, *spec, validate)
        ctx.mark_non_differentiable(bags, status)
        return output, bags, status

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _bags: Tensor, _status: Tensor) -> tuple[Any, ...]:
        cores = list(ctx.saved_tensors)
        dtype = cores[0].dtype if ctx.lr is None else gradient.dtype
        *gradients, status = _gradients_op(cores, *ctx.batch, *ctx.spec, gradient, dtype)
        if ctx.lr is None:
            return None, None, None, None, *gradients
        return *(None,) * (4 + len(cores)), *gradients, report(ctx.lr, status)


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
    passes = _passes_for(cores, batch, spec, validate, "forward")
    output = passes.forward(cores)
    if spec.pooling != "none":
        return output, batch.tables.new_empty(0), batch.tables.new_empty(0)
    _, bags, status = passes.unpooled(output)
    return output, bags, status[:1].clone()


@_forward_op.register_fake
def _(cores: list[Tensor], *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, spec, _ = _split(arguments)
    output = cores[0].new_empty(batch.output_shape(spec), dtype=working_dtype(cores[0].dtype))
    if spec.pooling != "none":
        return output, batch.tables.new_empty(0), batch.tables.new_empty(0)
    status = output.new_empty(1, dtype=torch.int32)
    return output, batch.tables.new_empty(batch.ids.numel()), status


@torch.library.custom_op(
    "flatout::tt_gradients",
    mutates_args=(),
    schema=f"(Tensor[] cores, {_REQUEST}, Tensor gradient, ScalarType dtype) -> Tensor[]",
)
def _gradients_op(cores: list[Tensor], *arguments: Any) -> list[Tensor]:
    """The cores' gradients, and then the batch's status."""
    batch, spec, (gradient, dtype) = _split(arguments)
    passes = _passes_for(cores, batch, spec, False, "backward")
    passes.resume(cores)
    passes.is_last_use = True
    return [*passes.gradients(cores, gradient, dtype), passes.status()[:1].clone()]


@_gradients_op.register_fake
def _(cores: list[Tensor], *arguments: Any) -> list[Tensor]:
    gradients = [core.new_empty(core.shape, dtype=arguments[-1]) for core in cores]
    return [*gradients, cores[0].new_empty(1, dtype=torch.int32)]
