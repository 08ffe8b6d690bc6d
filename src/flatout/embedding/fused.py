"""The fused optimizer: it sums a table's gradients over a backward pass, and steps at its end.

The step waits because backward may still read the table: through another look-up in the graph, or
to recompute a checkpointed one. Parameters are numbered: the cores, and then the cache's rows.

An eager look-up hands its gradients straight to the `PendingStep`. Those that come through
PyTorch's own ops, or a compiled graph, go to proxies: zeros in the working precision, shaped as the
parameters, whose hooks hand them on. So a compiled graph has no side effect, and may be split,
recomputed or replayed. One more proxy is given `report`s, with what else the step must know.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from flatout.embedding.inputs import is_faulty
from flatout.embedding.rules import BETAS, SEEDS, Rule, Step, apply_rule, apply_rule_to_rows
from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import Scratch, cached
from flatout.runtime.collectives import Ranks
from flatout.runtime.device import stream_id
from flatout.runtime.layouts import increment_versions
from flatout.runtime.precision import working_dtype
from flatout.runtime.private import (
    call_after_backward,
    group_named,
    overflow_flags,
    own_modules,
    own_parameters,
    running_backward_node,
)

if TYPE_CHECKING:
    from flatout.embedding.kernels.launcher import LookUpPlan
    from flatout.embedding.kernels.update import UpdatePlan


@dataclass(eq=False)
class FusedOptimizer:
    """The settings of a table's fused step, and the ways by which gradients reach it.

    Attributes:
        children: The table's own dict of child modules: its cores, its cache and its rules' state.
            Holding the table itself would make a cycle, and its memory would wait for `gc`.
        cores_name: The key of the cores there.
        core_count: How many cores there are.
        rule: `None` while the table gives ordinary gradients.
        group: The name of the process group whose ranks share the steps, and the cache too.
        pending: A weak reference to a method of the running backward pass's `PendingStep`.
        after_pass: A weak reference to what the table does last in a backward pass, if anything.
    """

    children: dict[str, Any]
    cores_name: str
    core_count: int
    rule: Rule | None = None
    lr: float | Tensor = 0.0
    eps: float = 0.0
    betas: tuple[float, float] = BETAS
    scaler: torch.amp.GradScaler | None = None
    group: str | None = None
    proxies: Sequence[Tensor] = ()
    pending: Any = None
    after_pass: Any = None

    def pending_step(self, device: torch.device, cores: Sequence[Tensor] = ()) -> "PendingStep":
        """The step of the backward pass that is running, which the first call here begins."""
        callback = self.pending and self.pending()
        if callback is None:
            step = PendingStep(self, device, cores or stored_cores(self.children[self.cores_name]))
        else:
            step = callback.__self__
        step.stream = stream = stream_id(device)
        step.streams[stream] = _current_stream(device, stream)
        return step

    def rehearse_step(
        self, update: "UpdatePlan", sums: Tensor, cores: Sequence[Tensor], status: Tensor
    ) -> None:
        """In a rehearsal, make the launch that a step would."""
        if self.rule is not None and self.rule.kernel:
            state = self.children[self.rule.name].tensors() if self.rule.state else []
            lr = self.lr if isinstance(self.lr, float) else self.lr.to(sums.device)
            step = Step(
                self.rule.kernel, lr, self.eps, status, None if cores[0].itemsize > 2 else status
            )
            update.step(sums, [x if x.requires_grad else None for x in cores], state, step)

    def receive_cache_gradient(self, lr: float | Tensor, status: Tensor, gradient: Tensor) -> None:
        step = self.pending_step(gradient.device)
        step.note(lr, status)
        step.add(self.core_count, gradient)

    def make_proxies(self, parameters: Sequence[Tensor]) -> None:
        shapes = [*enumerate(parameter.shape for parameter in parameters), (None, _REPORT_SHAPE)]
        self.proxies = [_proxy(weakref.ref(self), *each, parameters[0]) for each in shapes]

    def proxies_of(self, parameters: Sequence[Tensor], first: int) -> tuple[Any, list[Tensor]]:
        """`lr` as a tensor; and the proxies from `first` on, followed by that for reports."""
        if not any(parameter.requires_grad for parameter in parameters):
            return None, []
        chosen = [*self.proxies[first : first + len(parameters)], self.proxies[-1]]
        chosen = [proxy.to(parameters[0].device) for proxy in chosen]
        # As a tensor it can change without a recompile.
        lr = self.lr.to(chosen[0].device) if isinstance(self.lr, Tensor) else self.lr
        return (chosen[0].new_ones(()) * lr).to(chosen[0].dtype), chosen

    def redirect(self, parameters: Sequence[Tensor], first: int) -> list[Tensor]:
        """The parameters from `first` on, such that their gradients reach the step."""
        lr, chosen = self.proxies_of(parameters, first)
        if lr is None:
            return list(parameters)
        sound = lr.new_zeros(1, dtype=torch.int32)
        return [
            redirect_gradient(parameter, proxy, chosen[-1], lr, sound)
            for parameter, proxy in zip(parameters, chosen[:-1], strict=True)
        ]


def stored_cores(cores: nn.Module) -> list[Tensor]:
    """Those that are not parametrised. Iterating a ParameterList costs as much as a launch."""
    stored = own_parameters(cores)
    return [stored[key] for key in "0123" if key in stored]


class PendingStep:
    """A table's gradients so far. Only autograd keeps it, so a pass that fails takes it along.

    Attributes:
        cores: The cores to update.
        sums: What the kernels have added up, by stream and layout.
        streams: Those on which gradients have arrived, by id.
        stream: The id of the latest.
        runs_kernels: Whether the look-ups did, since autograd's threads do not know the backend.
    """

    def __init__(
        self, optimizer: FusedOptimizer, device: torch.device, cores: Sequence[Tensor]
    ) -> None:
        self._optimizer, self._device, self._lr = optimizer, device, optimizer.lr
        self.cores = cores
        self.sums: dict[Hashable, Accumulator] = {}
        self.streams: dict[int, Any] = {}
        self.stream = 0
        self.runs_kernels: bool | None = None
        self._gradients: dict[int, Tensor] = {}
        self._statuses: dict[int, Tensor] = {}
        call_after_backward(self._awaited(self._end_of_pass))

    def note(self, lr: float | Tensor, status: Tensor) -> None:
        """Record a forward pass's learning rate and status."""
        self._lr = lr
        self._statuses[id(status)] = status

    def add(self, index: int, gradient: Tensor) -> None:
        """Add to the gradient of a parameter, in the working precision."""
        before = self._gradients.get(index)
        if before is not None and len(self.streams) > 1:
            self._wait_for_streams()
        if before is not None and before.is_sparse:  # torch adds sparse to dense, and not back.
            before, gradient = gradient, before
        self._gradients[index] = gradient if before is None else before + gradient

    def _awaited(self, callback: Any) -> Any:
        """Let the optimizer find this step while autograd holds `callback`, a method of it."""
        self._optimizer.pending = weakref.ref(callback)
        return callback

    def _end_of_pass(self) -> None:
        node = running_backward_node()
        if node is not None:
            # This pass ran inside a node of another, as those of reentrant checkpoints do.
            self._handle = node.register_hook(self._awaited(self._end_of_node))
        elif self._optimizer.group is not None:
            # DDP fills `.grad` in a callback of its own. One that is queued now comes after it.
            call_after_backward(self._awaited(self._finish))
        else:
            self._finish()

    def _end_of_node(self, *_: object) -> None:
        call_after_backward(self._awaited(self._end_of_pass))
        self._handle.remove()

    def _finish(self) -> None:
        self._optimizer.pending = None
        if len(self.streams) == 1 and self.stream == stream_id(self._device):
            self._update()
            return
        current = self._wait_for_streams()
        self._update()
        for stream in self.streams.values():
            stream.wait_stream(current)

    def _update(self) -> None:
        optimizer = self._optimizer
        if optimizer.rule is not None:
            self._step(optimizer.rule)
        if after_pass := optimizer.after_pass and optimizer.after_pass():
            after_pass()

    def _wait_for_streams(self) -> torch.cuda.Stream:
        current = torch.cuda.current_stream(self._device)
        for stream in self.streams.values():
            current.wait_stream(stream)
        return current

    def _step(self, rule: Rule) -> None:
        optimizer, cores = self._optimizer, self.cores
        cache = optimizer.children.get("cache")
        parameters = cores if cache is None else [*cores, cache.weight]
        for index, parameter in enumerate(parameters):
            if parameter.grad is not None:  # From a direct use, as in a penalty on the cores.
                self.add(index, parameter.grad.detach().to(working_dtype(parameter.dtype)))
                parameter.grad = None
        if self.runs_kernels is None:
            self.runs_kernels = use_kernel(cores[0], "embedding")

        lr = self._lr if isinstance(self._lr, float) else self._lr.detach().to(self._device)
        seed = None
        if cores[0].itemsize == 2:
            seed = torch.randint(SEEDS, (), dtype=torch.int32, device=self._device)
        step = Step(rule.kernel, lr, optimizer.eps, self._status(), seed, optimizer.betas)
        if optimizer.group is not None or optimizer.scaler is not None:
            step = self._unscale_and_average(parameters, step)

        trained = [core if core.requires_grad else None for core in cores]
        state = optimizer.children[rule.name].tensors() if rule.state else []
        self._step_cores(rule, trained, state, step)
        if cache is not None and cache.weight.requires_grad and len(cores) in self._gradients:
            state = own_modules(cache)[rule.name].tensors() if rule.state else []
            self._step_cache(rule, cache.weight, state, step)

    def _status(self) -> Tensor:
        """One that is faulty if any look-up was, or a kernel's bad index is yet to be raised."""
        statuses = list(self._statuses.values())
        if self.runs_kernels and not self.sums:
            from flatout.embedding.kernels.update import pending_fault

            statuses.append(pending_fault(self._device))
        if len(statuses) == 1:
            return statuses[0]
        return torch.cat([status[:1] for status in statuses]).amax(0, keepdim=True)

    def _all_gradients(self, parameters: Sequence[Tensor], status: Tensor) -> list[Tensor]:
        dtype = working_dtype(parameters[0].dtype)
        while self.sums:
            _, sums = self.sums.popitem()
            for index, gradient in enumerate(sums.take(status, self.cores, dtype)):
                self.add(index, gradient)
        return [
            self._gradients[index].to_dense()
            if index in self._gradients
            else p.new_zeros(p.shape, dtype=dtype)
            for index, p in enumerate(parameters)
        ]

    def _unscale_and_average(self, parameters: Sequence[Tensor], step: Step) -> Step:
        """The ranks share their faults and their seeds too, and so all take the same step."""
        group, scaler = self._optimizer.group, self._optimizer.scaler
        gradients = self._all_gradients(parameters, step.status)
        extras = [step.status[:1], *([] if step.seed is None else [step.seed])]
        flat = torch.cat([part.flatten().to(gradients[0].dtype) for part in (*gradients, *extras)])
        total, shared = flat[: -len(extras)], flat[-len(extras) :]
        is_scaled = scaler is not None and scaler.is_enabled()
        if scaler is not None and is_scaled:
            total /= scaler.scale(total.new_ones(()))
        if group is not None:
            ranks = Ranks(group_named(group))
            flat = ranks.sum(flat)
            total, shared = flat[: -len(extras)], flat[-len(extras) :]
            total /= ranks.size

        sizes = [parameter.numel() for parameter in parameters]
        for index, part in enumerate(total.split(sizes)):
            self._gradients[index] = part.view(parameters[index].shape)
        skips = is_faulty(shared)
        if scaler is not None and is_scaled:
            overflows = ~total.isfinite().all()
            # `scaler.update()` must count the table as one of its optimizers. Its gradient may be
            # the only one to overflow, and the scale would then never fall.
            found = overflow_flags(scaler, self._optimizer)
            found[overflows.device] = overflows.float() + found.get(overflows.device, 0)
            skips |= overflows
        seed = None if step.seed is None else (shared[1] % SEEDS).int()
        return step._replace(status=skips.int().view(1), seed=seed)

    def _step_cores(
        self, rule: Rule, trained: Sequence[Tensor | None], state: Sequence[Tensor], step: Step
    ) -> None:
        cores = self.cores
        targets = [*cores, *state]
        if not self._has_kernel(rule, targets):
            gradients, count = self._all_gradients(cores, step.status), len(rule.state)
            for k, core in enumerate(trained):
                if core is not None:
                    apply_rule(rule, core.detach(), gradients[k], state[k * count :][:count], step)
            return
        if len(self.sums) == 1 and self._gradients.keys() <= {len(cores)}:
            _, sums = self.sums.popitem()
            sums.update.step(sums.values, trained, state, step)
            sums.release()
        else:
            from flatout.embedding.kernels.update import plan_for_gradients

            flat = torch.cat([part.flatten() for part in self._all_gradients(cores, step.status)])
            sizes = tuple(core.numel() for core in cores)
            plan_for_gradients(sizes, self._device).step(flat, trained, state, step)
        increment_versions(targets)

    def _step_cache(self, rule: Rule, weight: Tensor, state: Sequence[Tensor], step: Step) -> None:
        gradient = self._gradients[len(self.cores)]
        if gradient.is_sparse:
            apply_rule_to_rows(rule, weight.detach(), gradient, state, step)
        elif self._has_kernel(rule, [weight, gradient, *state]):
            from flatout.embedding.kernels.rows import step_rows

            step_rows(weight, gradient, state, step)
            increment_versions([weight, *state])
        else:
            apply_rule(rule, weight.detach(), gradient, state, step)

    def _has_kernel(self, rule: Rule, tensors: Sequence[Tensor]) -> bool:
        is_possible = self.runs_kernels is True and rule.kernel != ""
        return is_possible and all(map(Tensor.is_contiguous, tensors))


@cached
def _current_stream(device: torch.device, _stream: int) -> torch.cuda.Stream | None:
    """Building the object costs as much as a launch."""
    return torch.cuda.current_stream(device) if device.type == "cuda" else None


# The kernels' sums.


class FreeList(list[Tensor]):
    """The zeros that a table's last backward pass left behind, unless another has taken them.

    Allocating and clearing them anew is a third of that pass's host time.
    """

    @classmethod
    def allocate(cls, _device: torch.device, _size: int) -> "FreeList":
        return cls()


class Accumulator:
    """The cores' gradients, as the kernels of one stream add them up.

    It takes its memory off the free list, and returns it only once `update` has left zeros there.
    So neither a second pass, nor the one after a pass that failed, can be given its sums.
    """

    __slots__ = ("_free", "update", "values")

    def __init__(self, plan: "LookUpPlan", scratch: Scratch[FreeList] | None) -> None:
        device, size, self.update = plan.device, plan.sums_size, plan.update
        self._free = free = FreeList() if scratch is None else scratch(device, size)
        self.values = free.pop() if free else torch.zeros(size, dtype=torch.float32, device=device)

    def take(self, status: Tensor, cores: Sequence[Tensor], dtype: torch.dtype) -> list[Tensor]:
        """The gradients, shaped as the cores."""
        gradients = self.update.gradients(self.values, status, cores, dtype)
        self.release()
        return gradients

    def release(self) -> None:
        self._free[:] = [self.values]


# Proxies.

_REPORT_SHAPE = (3,)


def report(lr: Tensor, status: Tensor) -> Tensor:
    """Whether a forward pass was faulty, and its learning rate, in a form that may be summed."""
    return torch.stack([is_faulty(status).to(lr.dtype), lr, torch.ones_like(lr)])


def _proxy(
    owner: "weakref.ref[FusedOptimizer]", index: int | None, shape: Sequence[int], like: Tensor
) -> Tensor:
    """A leaf that takes no memory, for parameter `index`; or with no `index`, for the reports."""

    def hand_on(proxy: Tensor) -> None:
        gradient, proxy.grad = proxy.grad, None
        if gradient is None or (optimizer := owner()) is None:
            return
        cores = stored_cores(optimizer.children[optimizer.cores_name])
        step = optimizer.pending_step(cores[0].device, cores)
        gradient = gradient.detach().to(cores[0].device)
        if index is None:
            step.note(gradient[1] / gradient[2], gradient[:1].int())
        else:
            step.add(index, gradient)

    with torch.inference_mode(False):  # A table may be loaded or moved under it, and then trained.
        zero = torch.zeros((), dtype=working_dtype(like.dtype), device=like.device)
        proxy = nn.Parameter(zero.expand(shape))  # The compiler takes its shape as fixed.
    proxy.register_post_accumulate_grad_hook(hand_on)
    return proxy


def redirect_gradient(
    values: Tensor,
    proxy: Tensor,
    reports: Tensor,
    lr: Tensor,
    status: Tensor,
    source: Tensor | None = None,
) -> Tensor:
    """`values` in the working precision, with their gradient going to `proxy` instead.

    If they were detached from a parameter, that is the `source`.
    """
    return _Redirect.apply(values, proxy, reports, lr, status, source)


class _Redirect(torch.autograd.Function):
    """`values` or their source stay in the graph, since DDP waits for every parameter."""

    @staticmethod
    def forward(
        ctx: Any,
        values: Tensor,
        proxy: Tensor,
        reports: Tensor,
        lr: Tensor,
        status: Tensor,
        _source: Tensor | None,
    ) -> Tensor:
        ctx.lr, ctx.status = lr, status
        return values + proxy

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return None, gradient, report(ctx.lr, ctx.status), None, None, None
