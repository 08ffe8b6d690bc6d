"""The forward and backward passes of one batch, on each of the two paths."""

import functools
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from flatout.embedding import reference
from flatout.embedding.request import Batch, Rows, Spare, Spec
from flatout.runtime.backend import use_kernel
from flatout.runtime.device import stream_id, synchronize
from flatout.runtime.faults import fault_log, raise_pending_fault

if TYPE_CHECKING:
    from flatout.embedding.pending import PendingStep


class ReferencePasses:
    """Either `forward` or `resume` comes first, and checks the batch."""

    def __init__(self, batch: Batch, spec: Spec) -> None:
        self._batch, self._spec = batch, spec

    def forward(self, cores: Sequence[Tensor]) -> Tensor:
        self.resume(cores)
        return reference.forward(cores, self._batch, self._spec, self._prepared)

    def resume(self, cores: Sequence[Tensor]) -> None:
        """Get ready for backward, if forward was run by another object."""
        self._prepared = reference.prepare(self._batch, self._spec)

    def rows(self, output: Tensor) -> Rows:
        """`forward`'s output, if it did not pool, and what it found out about the batch."""
        return Rows(output, self._prepared.bags, self.header())

    def header(self) -> Tensor:
        """Starts as a plan does. A faulty batch would have been refused by now."""
        return self._batch.tables.new_zeros(1, dtype=torch.int32)

    def gradients(
        self, cores: Sequence[Tensor], gradient: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        totals = reference.gradients(cores, self._spec, self._prepared, gradient)
        return [total.to(dtype) for total in totals]

    def accumulate(self, cores: Sequence[Tensor], gradient: Tensor, pending: "PendingStep") -> None:
        """Add the cores' gradients to those of a fused step."""
        pending.runs_kernels = False
        for index, total in enumerate(self.gradients(cores, gradient, gradient.dtype)):
            pending.add(index, total)


class KernelPasses:
    """As `ReferencePasses`, but a fault is raised by a later call unless `validate` is set."""

    def __init__(
        self,
        cores: Sequence[Tensor],
        batch: Batch,
        spec: Spec,
        validate: bool,
        phase: str,
        spare: Spare | None,
    ) -> None:
        deterministic = spec.pooling == "none" and torch.are_deterministic_algorithms_enabled()
        self._launcher = launchers().launcher_for(spec, cores, batch, deterministic, phase)
        self._batch, self._spec, self._validate, self._spare = batch, spec, validate, spare

    def forward(self, cores: Sequence[Tensor]) -> Tensor:
        batch, launcher = self._batch, self._launcher
        output = batch.tables.new_empty(*batch.output_shape(self._spec), dtype=torch.float32)
        self._prepared = launcher.prepare(_dense(cores), batch, fault_log(launcher.device), output)
        if self._validate:
            synchronize(launcher.device)
            raise_pending_fault()
        return output

    def resume(self, cores: Sequence[Tensor]) -> None:
        self._prepared = self._launcher.prepare(_dense(cores), self._batch, None, None)

    def rows(self, output: Tensor) -> Rows:
        assert self._prepared.bags is not None
        return Rows(output, self._prepared.bags, self.header())

    def header(self) -> Tensor:
        return self._prepared.order.plan

    def gradients(
        self, cores: Sequence[Tensor], gradient: Tensor, dtype: torch.dtype
    ) -> list[Tensor]:
        launcher = self._launcher
        sums = launchers().Sums(launcher, stream_id(launcher.device), self._spare)
        launcher.backward(_dense(cores), self._prepared, gradient.contiguous(), sums.values)
        return sums.take(self.header(), cores, dtype)

    def accumulate(self, cores: Sequence[Tensor], gradient: Tensor, pending: "PendingStep") -> None:
        launcher = self._launcher
        use = (pending.stream, launcher.sums_size)
        sums = pending.sums.get(use)
        if sums is None:
            sums = pending.sums[use] = launchers().Sums(launcher, pending.stream, self._spare)
        pending.runs_kernels = True
        launcher.backward(_dense(cores), self._prepared, gradient.contiguous(), sums.values)


Passes = ReferencePasses | KernelPasses


def passes_for(
    cores: Sequence[Tensor],
    batch: Batch,
    spec: Spec,
    validate: bool,
    phase: str,
    spare: Spare | None = None,
) -> Passes:
    """`phase` is `"eager"`; or, in a compiled graph, `"forward"` or `"backward"`."""
    if use_kernel(cores[0], tensor_cores=True):
        return KernelPasses(cores, batch, spec, validate, phase, spare)
    return ReferencePasses(batch, spec)


@functools.cache
def launchers() -> ModuleType:
    """Importing it loads Triton; and an import statement costs microseconds each time it runs."""
    from flatout.embedding import launcher

    return launcher


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]
