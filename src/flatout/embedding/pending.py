"""One fused step: summing a table's gradients over a backward pass, and stepping at its end.

The step waits because backward may still read the table: through another look-up in the graph, or
to recompute a checkpointed one.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from flatout.embedding import collectives, plan
from flatout.embedding.passes import launchers
from flatout.embedding.request import Step
from flatout.embedding.rules import SEEDS, Rule, apply_rule, state_of
from flatout.runtime.backend import use_kernel
from flatout.runtime.device import stream_id
from flatout.runtime.precision import working_dtype

if TYPE_CHECKING:
    from flatout.embedding.fused import Fused
    from flatout.embedding.launcher import Sums

_KERNEL_RULES = ("sgd", "adagrad")
_after_backward = torch.autograd.Variable._execution_engine.queue_callback


class PendingStep:
    """A table's gradients so far. Only autograd keeps it, so a pass that fails takes it along.

    Attributes:
        cores: The cores to update.
        sums: What the kernels have added up, by stream and layout.
        stream: The one that the latest caller of `of` runs on.
        runs_kernels: Whether the look-ups did, since autograd's threads do not know the backend.
    """

    def __init__(self, table: "Fused", device: torch.device, cores: Sequence[Tensor]) -> None:
        self._table, self._device = table, device
        self.cores = cores or table._own_cores()
        self.sums: dict[Hashable, Sums] = {}
        self.stream = 0
        self.runs_kernels: bool | None = None
        self._gradients: dict[int, Tensor] = {}
        self._headers: dict[int, Tensor] = {}
        self._streams: dict[int, Any] = {}
        self._lr = table._lr

    @staticmethod
    def of(table: "Fused", device: torch.device, cores: Sequence[Tensor] = ()) -> "PendingStep":
        """The step of the backward pass that is running, which the first call here begins."""
        callback = table._pending[0] and table._pending[0]()
        if callback is None:
            pending = PendingStep(table, device, cores)
            _after_backward(pending._awaited(pending._end_of_pass))
        else:
            pending = callback.__self__
        pending.stream = stream = stream_id(device)
        pending._streams[stream] = _current_stream(device, stream)
        return pending

    def note(self, lr: float | Tensor, header: Tensor) -> None:
        """Record a forward pass's learning rate, and where it is written if that was faulty."""
        self._lr = lr
        self._headers[id(header)] = header

    def add(self, index: int, gradient: Tensor) -> None:
        """Add to the gradient of a parameter, in the working precision."""
        before = self._gradients.get(index)
        if before is not None and len(self._streams) > 1:
            self._wait_for_streams()
        self._gradients[index] = gradient if before is None else before + gradient

    def _awaited(self, callback: Any) -> Any:
        """Let `of` find this step for as long as autograd holds `callback`, a method of it."""
        self._table._pending[0] = weakref.ref(callback)
        return callback

    def _end_of_pass(self) -> None:
        node = torch._C._current_autograd_node()
        if node is not None:
            # This pass ran inside a node of another, as those of reentrant checkpoints do.
            self._handle = node.register_hook(self._awaited(self._end_of_node))
        elif self._table._group is not None:
            # DDP fills `.grad` in a callback of its own. One that is queued now comes after it.
            _after_backward(self._awaited(self._finish))
        else:
            self._finish()

    def _end_of_node(self, *_: object) -> None:
        _after_backward(self._awaited(self._end_of_pass))
        self._handle.remove()

    def _finish(self) -> None:
        self._table._pending[0] = None
        rule = self._table._rule
        if rule is None:
            return
        if len(self._streams) == 1 and self.stream == stream_id(self._device):
            self._step(rule)
            return
        current = self._wait_for_streams()
        self._step(rule)
        for stream in self._streams.values():
            stream.wait_stream(current)

    def _wait_for_streams(self) -> torch.cuda.Stream:
        current = torch.cuda.current_stream(self._device)
        for stream in self._streams.values():
            current.wait_stream(stream)
        return current

    def _step(self, rule: Rule) -> None:
        table, cores, cache = self._table, self.cores, self._table.cache
        parameters = cores if cache is None else [*cores, cache.weight]
        for index, parameter in enumerate(parameters):
            if parameter.grad is not None:  # From a direct use, as in a penalty on the cores.
                self.add(index, parameter.grad.detach().to(working_dtype(parameter.dtype)))
                parameter.grad = None
        if self.runs_kernels is None:
            self.runs_kernels = use_kernel(cores[0], tensor_cores=True)

        lr = self._lr if isinstance(self._lr, float) else self._lr.detach().to(self._device)
        seed = None
        if cores[0].itemsize == 2:
            seed = torch.randint(SEEDS, (), dtype=torch.int32, device=self._device)
        step = Step(rule.name, lr, table._eps, self._header(), seed)
        if table._group is not None or table._grad_scaler is not None:
            step = self._unscale_and_average(parameters, step)

        trained = [core if core.requires_grad else None for core in cores]
        self._step_cores(rule, trained, state_of(table, rule), step)
        if cache is not None and cache.weight.requires_grad and len(cores) in self._gradients:
            self._step_cache(rule, cache.weight, state_of(cache, rule), step)

    def _header(self) -> Tensor:
        """One that is faulty if any look-up was, or a kernel's bad index is yet to be raised."""
        headers = list(self._headers.values())
        if self.runs_kernels and not self.sums:
            headers.append(launchers().pending_fault(self._device))
        if len(headers) == 1:
            return headers[0]
        return torch.cat([header[:1] for header in headers]).amax(0, keepdim=True)

    def _all_gradients(self, parameters: Sequence[Tensor], header: Tensor) -> list[Tensor]:
        dtype = working_dtype(parameters[0].dtype)
        while self.sums:
            for index, gradient in enumerate(
                self.sums.popitem()[1].take(header, self.cores, dtype)
            ):
                self.add(index, gradient)
        return [
            self._gradients[index]
            if index in self._gradients
            else p.new_zeros(p.shape, dtype=dtype)
            for index, p in enumerate(parameters)
        ]

    def _unscale_and_average(self, parameters: Sequence[Tensor], step: Step) -> Step:
        """The ranks share their faults and their seeds too, and so all take the same step."""
        group, scaler = self._table._group, self._table._grad_scaler
        gradients = self._all_gradients(parameters, step.header)
        extras = [step.header[:1], *([] if step.seed is None else [step.seed])]
        flat = torch.cat([part.flatten().to(gradients[0].dtype) for part in (*gradients, *extras)])
        total, shared = flat[: -len(extras)], flat[-len(extras) :]
        is_scaled = scaler is not None and scaler.is_enabled()
        if scaler is not None and is_scaled:
            total /= scaler.scale(total.new_ones(()))
        if group is not None:
            collectives.total(flat, group)
            total /= collectives.group_named(group).size()

        sizes = [parameter.numel() for parameter in parameters]
        for index, part in enumerate(total.split(sizes)):
            self._gradients[index] = part.view(parameters[index].shape)
        skips = plan.is_faulty(shared)
        if scaler is not None and is_scaled:
            overflows = ~total.isfinite().all()
            _report_overflow(scaler, self._table, overflows)
            skips |= overflows
        seed = None if step.seed is None else (shared[1] % SEEDS).int()
        return step._replace(header=skips.int().view(1), seed=seed)

    def _step_cores(
        self, rule: Rule, trained: Sequence[Tensor | None], state: Sequence[Tensor], step: Step
    ) -> None:
        cores = self.cores
        targets = [*cores, *state]
        if not self._has_kernel(rule, targets):
            gradients, count = self._all_gradients(cores, step.header), len(rule.state)
            for k, core in enumerate(trained):
                if core is not None:
                    apply_rule(rule, core.detach(), gradients[k], state[k * count :][:count], step)
            return
        if len(self.sums) == 1 and self._gradients.keys() <= {len(cores)}:
            _, sums = self.sums.popitem()
            sums.update.step(sums.values, trained, state, step)
            sums.release()
        else:
            flat = torch.cat([part.flatten() for part in self._all_gradients(cores, step.header)])
            sizes = tuple(core.numel() for core in cores)
            launchers().update_from_gradients(sizes, self._device).step(flat, trained, state, step)
        torch.autograd.graph.increment_version(targets)

    def _step_cache(self, rule: Rule, weight: Tensor, state: Sequence[Tensor], step: Step) -> None:
        gradient = self._gradients[len(self.cores)]
        if self._has_kernel(rule, [weight, gradient, *state]):
            from flatout.embedding.row_launcher import step_rows

            step_rows(weight, gradient, state, step)
            torch.autograd.graph.increment_version([weight, *state])
        else:
            apply_rule(rule, weight.detach(), gradient, state, step)

    def _has_kernel(self, rule: Rule, tensors: Sequence[Tensor]) -> bool:
        is_possible = self.runs_kernels is True and rule.name in _KERNEL_RULES
        return is_possible and all(map(Tensor.is_contiguous, tensors))


def _report_overflow(scaler: torch.amp.GradScaler, table: object, overflows: Tensor) -> None:
    """Have `scaler.update()` count the table as one of its optimizers.

    The table's gradient may be the only one to overflow, and the scale would then never fall.
    """
    found = scaler._per_optimizer_states[id(table)]["found_inf_per_device"]
    found[overflows.device] = overflows.float() + found.get(overflows.device, 0)


@functools.lru_cache(maxsize=256)
def _current_stream(device: torch.device, _stream: int) -> torch.cuda.Stream | None:
    """Building the object costs as much as a launch."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None
