"""The optimizer that runs any rule, and on which all the named ones are built."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from inspect import Signature, getmodule
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import checkpoint, options
from flatout.optim.backward import BackwardHooks
from flatout.optim.compiler.graph import Value
from flatout.optim.compiler.program import Program
from flatout.optim.compiler.tracing import Rule, Step
from flatout.optim.compiling import Handle
from flatout.optim.corrections import Corrections
from flatout.optim.executor import formats
from flatout.optim.executor.batch import GradOf, own_grad
from flatout.optim.executor.formats import CORRECTION, ECC_FORMATS, PARAM
from flatout.optim.executor.shards import is_fsdp1_piece, is_sharded, local
from flatout.optim.executor.step import Stepper, check_alone
from flatout.optim.rules import chain, descend, moments
from flatout.optim.rules.compose import parts_of
from flatout.optim.rules.options import average_weights, caution, prepare_gradient, schedules
from flatout.runtime import private
from flatout.runtime.checks import FLOATS, check_tensor
from flatout.runtime.faults import raise_pending_fault

_SET_BY_SCALER: tuple[str, ...] = ("grad_scale", "found_inf")
_LIGHTNING = ("lightning", "lightning_fabric", "pytorch_lightning")


class Optimizer(torch.optim.Optimizer):
    """Steps parameters by a rule: as one fused kernel on a GPU, and in PyTorch elsewhere.

    A step unscales the gradient, and applies `maximize`, `max_grad_norm`, MARS,
    `gradient_clipping`, `rule`, `update_clipping`, caution and `apply`, in that order. Arithmetic
    is fp32 whatever is stored, and fp64 for fp64 parameters. A parameter without a gradient is
    passed over, and its count stands still.

    Args:
        params: Floating-point or complex tensors of any shape and layout, or dicts that define
            groups, as for any `torch.optim.Optimizer`.
        rule: Maps the gradient to the update u. See `flatout.optim.rules`.
        lr: The learning rate: a number, or a tensor with one element.
        weight_decay: λ.
        apply: The rule that moves the parameter. By default, p ← p(1 − lr·λ) − lr·u.
        **settings: The [`Options`][flatout.optim.options.Options], and the rule's own
            hyperparameters. All become defaults for the groups. NumPy's numbers and arrays, and
            Hydra's lists, are stored as Python's.
    """

    _weights_are_swapped: bool
    _backward_hooks: BackwardHooks | None
    _corrections: Corrections
    _recipe: ClassVar[options.Recipe] = options.Recipe()
    # Classes exchange checkpoints only if this is equal. Each of Flatout's defaults to its name.
    _state_kind: ClassVar[str | None] = None
    __signature__: ClassVar[Signature]

    def __init_subclass__(cls, state_kind: str | None = None, **declared: Any) -> None:
        """A named optimizer is declared by the keywords of `options.Recipe`."""
        super().__init_subclass__()
        if cls.__module__.startswith("flatout."):
            cls._state_kind = state_kind or cls.__name__
        if declared:  # A mixin that declares nothing must not hide another base's recipe.
            cls._recipe = cls._recipe.extended(declared)
        if cls._recipe.keywords or cls._recipe.extras:
            cls.__signature__ = cls._recipe.signature(cls.__init__)

    def __init__(
        self,
        params: ParamsT,
        rule: Rule,
        *,
        lr: float | Tensor,
        weight_decay: float = 0,
        apply: Rule = descend,
        **settings: Any,
    ) -> None:
        self._rule, self._apply = chain(rule), chain(apply)
        self._attach_executor()
        defaults = {"lr": lr, "weight_decay": weight_decay, **settings}
        defaults |= {name: x for name, x in options.DEFAULTS.items() if name not in settings}
        defaults = {name: options.plain(setting) for name, setting in defaults.items()}
        self._check_group({**defaults, "params": []})
        self._is_built = False
        super().__init__(params, defaults)
        self._is_built = True
        for group in self.param_groups:  # Only now, so that a bad group leaves the model as it was.
            self._start_group(group)

    def _build(self, params: ParamsT, options: Mapping[str, Any], **named: Any) -> None:
        """A named optimizer's constructor hands over its `**options` and its other arguments."""
        recipe = self._recipe
        settings = recipe.settings(type(self).__name__, options, named)
        Optimizer.__init__(self, params, recipe.rule, apply=recipe.apply, **settings)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. `closure`, if given, first recomputes the loss, which is returned."""
        loss = None if closure is None else self._evaluate(closure)
        if torch.compiler.is_compiling():
            self._handle.step(self)
            return loss
        params_with_ecc = self._params_with_ecc()
        if params_with_ecc or self._corrections.waiting:
            self._catch_up(params_with_ecc)
        self._take_step(own_grad)
        if params_with_ecc:
            self._corrections.stepped(params_with_ecc)
        return loss

    def step_in_backward(self) -> BackwardHooks:
        """Step each parameter as soon as its gradient is complete, and free the gradient.

        This lasts until the result's `remove()`, or the end of a `with` block on it, and includes
        parameters that are unfrozen later. `step()` finds nothing left to do meanwhile. It rules
        out gradient accumulation, `GradScaler`, FSDP and DDP, under which the next forward pass
        raises.

        Raises:
            ValueError: A rule needs all gradients at once, as `max_grad_norm` does.
        """
        if self._backward_hooks is not None:
            raise RuntimeError("this optimizer already steps inside backward")
        for group in self.param_groups:
            check_alone(self._programs(group))
        forget = functools.partial(setattr, self, "_backward_hooks", None)
        hooks = BackwardHooks(self._step_alone, forget)
        for index, group in enumerate(self.param_groups):
            hooks.add(group["params"], index)
        hooks.watch_for_ddp()
        self._backward_hooks = hooks
        return hooks

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """Give the parameters their moving averages inside the block, and put them back exactly.

        It needs the option `ema_decay`. Inside the block, stepping, saving, loading or copying the
        optimizer, and switching its mode, raise `RuntimeError`.
        """
        if not any(group["ema_decay"] for group in self.param_groups):
            raise ValueError("ema_decay is None; it must be set for there to be an average")
        self._catch_up(self._params_with_ecc())
        averaged = [(param, state) for param, state in self.state.items() if "ema" in state]
        live = [param for param, _ in averaged]
        live += (state[PARAM + CORRECTION] for _, state in averaged if PARAM + CORRECTION in state)
        originals = [local(tensor).detach().clone() for tensor in live]
        was_swapped, self._weights_are_swapped = self._weights_are_swapped, True
        try:
            for param, _ in averaged:
                self._write(param, PARAM, self._read(param, "ema"))
            yield
        finally:
            for tensor, original in zip(live, originals, strict=True):
                local(tensor).detach().copy_(original)  # The model may have moved meanwhile.
            self._weights_are_swapped = was_swapped
            self._corrections.accept(self._params_with_ecc())

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """As torch's. A group with a bad setting raises, and is not added."""
        super().add_param_group(param_group)
        group = self.param_groups.pop()
        group.update({name: options.plain(group[name]) for name in self.defaults})
        self._check_group(group)
        if len(set(map(id, group["params"]))) < len(group["params"]):
            raise ValueError("a parameter appears twice in one group; it must appear once")
        if group["param_ecc"]:
            for param in group["params"]:
                # FSDP keeps its own view of a shard, which a change of dtype would cut off.
                fixed = is_sharded(param) or is_fsdp1_piece(param)
                dtypes = ECC_FORMATS[group["param_ecc"]][:1] if fixed else FLOATS
                check_tensor("a parameter with param_ecc", param, dtypes=dtypes)
        # Tracing now brings a rule's mistakes to light at construction.
        settings = {**group, "param_ecc": None} if group["param_ecc"] else group
        programs = self._programs(settings)
        if self._backward_hooks is not None:
            check_alone(programs)
        self.param_groups.append(group)
        if self._is_built:
            self._start_group(group)

    def state_dict(self) -> dict[str, Any]:
        """As torch's, and fit for `weights_only=True`. Rules given as options are left out."""
        self._refuse_inside_ema("the optimizer was saved", "the trained weights are hidden")
        self._catch_up(self._params_with_ecc())
        self._wait_for_offloaded_state()
        saved = super().state_dict()
        for group, own in zip(saved["param_groups"], self.param_groups, strict=False):
            for key, param in zip(group["params"], own["params"], strict=False):
                if key in saved["state"]:
                    tensor = self._present_tensor(param)
                    saved["state"][key] = checkpoint.saved_state(saved["state"][key], tensor)
        saved["param_groups"] = [
            {name: options.plain(value) for name, value in group.items() if not callable(value)}
            | {checkpoint.VERSION_KEY: checkpoint.VERSION}
            for group in saved["param_groups"]
        ]
        for group in saved["param_groups"]:
            entries = [saved["state"].get(key, {}) for key in group["params"]]
            checkpoint.add_label(
                group, entries, self._kind(), torch_has_kind=self._recipe.like_torch
            )
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a copy of a checkpoint, with its options. A `param_ecc` that is on stays on.

        A checkpoint from torch has no options, so its state is converted to this one's formats.

        Raises:
            ValueError: It has other shapes, is damaged, or is from a class whose state means
                something else. Nothing has changed then.
        """
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict is a {type(state_dict).__name__}; it must be a dict")
        self._refuse_inside_ema("a checkpoint was loaded", "the block's end would undo that")
        state_dict = dict(state_dict)
        pre_hooks, post_hooks = private.load_hooks(self)
        for pre_hook in pre_hooks:
            state_dict = pre_hook(self, state_dict) or state_dict
        state_dict = self._recipe.conventions.converted(self, state_dict)

        groups, state, superseded = [], {}, []
        saved_groups = checkpoint.saved_groups(state_dict, self.param_groups)
        for saved, own in zip(saved_groups, self.param_groups, strict=True):
            entries = [state_dict["state"].get(key) for key in saved["params"]]
            checkpoint.check_label(saved[checkpoint.LABEL], self._kind(), entries)
            checkpoint.check_kind(saved, own, self.defaults)
            group = checkpoint.merged_group(saved, own)
            entries = self._upgrade(
                group, checkpoint.with_noted_scalars(saved[checkpoint.LABEL], entries)
            )
            self._check_group(group)
            programs = self._programs(group)
            for key, entry, param, program in zip(
                saved["params"], entries, group["params"], programs, strict=True
            ):
                tensor = self._stepped_tensor(param)
                if entry is not None and tensor is not None:
                    state[param] = checkpoint.restored_state(entry, tensor, program, group, key)
                    if checkpoint.is_version_1(saved):
                        checkpoint.mark_absolute_z(state[param], program)
                    # Without its own, the checkpoint leaves what the constructor cut off.
                    if PARAM + CORRECTION in entry:
                        superseded.append(param)
            groups.append(group)

        self.state, self.param_groups = self._stepper.watch(state), groups
        for param in superseded:
            self._corrections.waiting.pop(param, None)
        self._corrections.forget()
        self._may_have_absolute_z = True
        for post_hook in post_hooks:
            post_hook(self)

    @staticmethod
    def profile_hook_step(func: Callable[..., Any]) -> Callable[..., Any]:
        """torch wraps `step` in this. Its profiler range costs as much as both launches."""
        observed = torch.optim.Optimizer.profile_hook_step(func)

        @functools.wraps(func)
        def step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return (observed if private.is_step_observed(self) else func)(self, *args, **kwargs)

        return step

    def __getstate__(self) -> dict[str, Any]:
        self._refuse_inside_ema("the optimizer was copied", "the trained weights are hidden")
        self._catch_up(self._params_with_ecc())
        self._wait_for_offloaded_state()
        own = {"_rule": self._rule, "_apply": self._apply, "_version": checkpoint.VERSION}
        return {**super().__getstate__(), **own}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_stepper" not in self.__dict__:
            self._attach_executor()
            self._handle.param_lists = [group["params"] for group in self.param_groups]
            self._is_built = True
            for group in self.param_groups if "_version" not in state else ():
                programs = self._programs(group)
                for param, program in zip(group["params"], programs, strict=True):
                    checkpoint.mark_absolute_z(self.state.get(param, {}), program)

    @property
    def _step_supports_amp_scaling(self) -> bool:
        """torch's protocol for fused optimizers, which spares `GradScaler` its sync.

        Told yes, the scaler sets `grad_scale` and `found_inf` on the optimizer, and leaves both to
        the kernel. Told no, it unscales the gradients, reads the flag, and skips a bad step itself.
        """
        if self._stepper.programs.have_stateful_stages:
            return False
        # Lightning reads the same attribute, and on a yes refuses to clip, and shows its hooks
        # scaled gradients. So a program that uses it gets the answer of torch's default optimizers.
        if not any(map(sys.modules.__contains__, _LIGHTNING)):
            return True
        # Unless the scaler cannot do the work: it refuses to unscale fp16, and would not notice
        # steps inside backward.
        params = (param for group in self.param_groups for param in group["params"])
        return self._backward_hooks is not None or any(x.dtype is torch.float16 for x in params)

    def _attach_executor(self) -> None:
        self._stepper = Stepper(takes_sparse=self._recipe.takes_sparse)
        self._handle = Handle(self, self._step_from_graph)
        self._backward_hooks = None
        self._weights_are_swapped = False
        self._corrections = Corrections()
        self._may_have_absolute_z = True

    def _wait_for_offloaded_state(self) -> None:
        """The GPU writes it in its own time, where the host would read it at once."""
        for device in {
            param.device
            for param, state in self.state.items()
            if isinstance(param, Tensor)
            and param.is_cuda
            and any(isinstance(x, Tensor) and x.is_cpu for x in state.values())
        }:
            torch.cuda.synchronize(device)

    def _programs(self, group: dict[str, Any]) -> list[Program]:
        """The traced and scheduled rule, for each of the group's parameters."""
        return self._stepper.programs.find(self._whole_rule, group, group["params"])

    def _kind(self) -> str:
        """What the state means. For a rule of the user's, the built-in averages in it tell."""
        if self._state_kind is not None:
            return self._state_kind
        averages = (x for x in parts_of(self._rule) if getmodule(x) is moments)
        return f"Optimizer({', '.join(rule.__name__ for rule in averages)})"

    def _stepped_tensor(self, param: Tensor) -> Tensor | None:
        """What this rank steps for `param`: itself, a whole stand-in, or nothing."""
        return param

    def _add_over_owners(self, total: Tensor) -> Tensor:
        """The sum over all ranks of what their stand-ins gave to a total."""
        return total

    def _receive(self, stand_ins: Sequence[Tensor]) -> None:
        """Called before the step reads these tensors or their gradients."""

    def _send(self, stand_ins: Sequence[Tensor]) -> None:
        """May be called once these have been stepped, if the step will exchange nothing more."""

    def _evaluate(self, closure: Callable[[], Any]) -> Any:
        with torch.enable_grad():
            return closure()

    def _step_from_graph(self, grad_of: GradOf) -> None:
        self._corrections.forget()  # The graph bumps the versions later, like a foreign write.
        self._release_corrections()
        self._take_step(grad_of)

    def _take_step(self, grad_of: GradOf) -> None:
        """A whole step, eager or from a compiled graph."""
        raise_pending_fault()
        if self._backward_hooks is not None and "found_inf" in self.__dict__:
            raise RuntimeError(
                "step_in_backward() cannot be used with a GradScaler: the parameters have been "
                "stepped by scaled gradients"
            )
        self._step(grad_of)
        if (scale := self.__dict__.get("grad_scale")) is not None:
            unscale_grads((x for group in self.param_groups for x in group["params"]), scale)

    def _step(self, grad_of: GradOf = own_grad, extras: Any = None) -> None:
        """Step every group. Whole-tensor stages find `extras` in their stacks meanwhile."""
        self._check_ready()
        scaling = {name: self.__dict__[name] for name in _SET_BY_SCALER if name in self.__dict__}
        self._stepper.step(self, scaling, grad_of, extras)
        self._recipe.conventions.after_step(self, grad_of)

    def _step_alone(self, param: Tensor, group_index: int) -> None:
        raise_pending_fault()
        group = self.param_groups[group_index]
        params_with_ecc = [param] if group["param_ecc"] else []
        self._catch_up(params_with_ecc)
        self._check_ready()
        self._stepper.step_alone(self, param, group)
        self._corrections.stepped(params_with_ecc)

    def _check_ready(self) -> None:
        if self._weights_are_swapped:  # Asked here too, to spare each step a call.
            self._refuse_inside_ema("step() was called", "the block's end would undo it")
        if self._may_have_absolute_z:
            self._make_z_relative()

    def _refuse_inside_ema(self, event: str, reason: str) -> None:
        if self._weights_are_swapped:
            raise RuntimeError(f"{event} inside ema_weights(), where {reason}; do it outside")

    def _whole_rule(self, update: Value, step: Step) -> Value:
        if step.enabled("offload_state") and step.fact(is_sharded):
            raise ValueError(
                "offload_state is True and a parameter is a DTensor; it must be a plain tensor "
                "(FSDP2 offloads by its CPUOffloadPolicy)"
            )
        return chain(
            self._recipe.conventions.prepare,
            schedules,
            prepare_gradient,
            self._clipping("gradient_clipping", step),
            self._rule,
            self._clipping("update_clipping", step),
            caution,
            self._apply,
            average_weights,
        )(update, step)

    def _clipping(self, name: str, step: Step) -> Rule:
        choice, conventions = step.option(name), self._recipe.conventions
        options.check_clipping(name, choice, conventions.clippings)  # It may have been edited.
        return conventions.clipping(choice)

    def _check_group(self, group: dict[str, Any]) -> None:
        """Raise for bad settings. It sees the defaults, each new group and each loaded one."""
        self._recipe.conventions.check_group(group)
        if "betas" in group:
            options.check_betas(group, self._recipe.betas)

    def _upgrade(self, group: dict[str, Any], entries: list[Any]) -> list[Any]:
        """Adapt a group's settings and its parameters' state, which may have come from torch."""
        return entries

    def _start_group(self, group: dict[str, Any]) -> None:
        self._handle.param_lists.append(group["params"])
        if group["param_ecc"]:
            for param in group["params"]:
                if param.dtype is not ECC_FORMATS[group["param_ecc"]][0]:
                    self._corrections.cut_off(param, *ECC_FORMATS[group["param_ecc"]])
        if self._backward_hooks is not None:
            self._backward_hooks.add(group["params"], len(self.param_groups) - 1)

    def _params_with_ecc(self) -> list[Tensor]:
        return [x for group in self.param_groups if group["param_ecc"] for x in group["params"]]

    def _catch_up(self, params_with_ecc: list[Tensor]) -> None:
        """Bring the state that depends on the weights up to date with them."""
        self._release_corrections()
        if params_with_ecc and not self._weights_are_swapped:
            self._corrections.clear_replaced(params_with_ecc, self.state)

    def _release_corrections(self) -> None:
        while self._corrections.waiting:
            param, correction = self._corrections.release()
            if self._stepped_tensor(param) is not None:
                self.state[param][PARAM + CORRECTION] = correction

    def _make_z_relative(self) -> None:
        """Only a step or a switch can be sure that a checkpoint's weights have been loaded too."""
        self._may_have_absolute_z = False
        for param, state in self.state.items():
            if state.pop(checkpoint.ABSOLUTE_Z, None):
                self._write(param, "z", self._read(param, "z") - self._read(param, PARAM))

    def _read(self, param: Tensor, name: str) -> Tensor:
        self._release_corrections()
        return formats.read(self._present_tensor(param), self.state[param], name)

    def _write(self, param: Tensor, name: str, values: Tensor) -> None:
        self._release_corrections()
        formats.write(self._present_tensor(param), self.state[param], name, values)
        if name == PARAM:
            torch.autograd.graph.increment_version(param)
            self._corrections.accept([param])

    def _present_tensor(self, param: Tensor) -> Tensor:
        tensor = self._stepped_tensor(param)
        return param if tensor is None else tensor


def unscale_grads(params: Iterable[Tensor], scale: Tensor) -> None:
    """Divide in place and without a sync, by the operator that the scaler itself would use."""
    alike = defaultdict(list)
    for grad in (local(param.grad) for param in params if param.grad is not None):
        alike[grad.device, grad.dtype].append(
            private.uncoalesced_values(grad) if grad.is_sparse else grad
        )
    with torch.no_grad():
        for (device, _), grads in alike.items():
            inverse = scale.to(device, torch.float32).reciprocal()
            private.unscale_and_check_(grads, torch.zeros_like(inverse), inverse)
