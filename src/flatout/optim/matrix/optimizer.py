"""The base of the matrix optimizers: it checks their settings, and steps through owners."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim import checkpoint
from flatout.optim.backward import BackwardHooks
from flatout.optim.compiler.tracing import STEP
from flatout.optim.executor.batch import GradOf, own_grad
from flatout.optim.executor.formats import CORRECTION, PARAM
from flatout.optim.executor.shards import is_fsdp1_piece, is_sharded
from flatout.optim.matrix.distributed import Owners
from flatout.optim.optimizer import Optimizer
from flatout.optim.options import check_hyper
from flatout.optim.rules import Step, Value
from flatout.runtime import private
from flatout.runtime.checks import FLOATS, check_choice, check_tensor
from flatout.runtime.faults import raise_pending_fault

# In the checkpoint of every parameter that has state, on every rank. torch's distributed
# checkpoints need an entry there, and an owner that is given nothing more knows state is missing.
STEPPED = "stepped"

_SHAPE_THE_STATE = frozenset(
    {"merge_dims", "split", "max_precond_dim", "precondition_1d", "max_size_triangular"}
    | {"min_ndim_triangular", "memory_save_mode", "store_triu_as_line", "q_dtype", "cached"}
    | {"rank", "precond_grad_accum"}
)
# Constructors name these. Like a recipe's `keywords`, and unlike `lr`, they are read in mid-step.
_NAMED_SETTINGS = (
    *("ns_coefficients", "ns_steps", "adjust_lr_fn", "use_muon", "shampoo_beta"),
    *("row_parts", "column_parts"),
)
_FLATTENED = (
    "a parameter has been flattened by FSDP1; a matrix optimizer needs its shape, so use FSDP2 "
    "(fully_shard)"
)


class MatrixOptimizer(Optimizer, extras={"process_group": None, "overlap_exchange": False}):
    """An optimizer whose rule has stages that need whole matrices."""

    _watched: ClassVar[tuple[str, ...]] = ()
    _shape_the_state: ClassVar[frozenset[str]] = _SHAPE_THE_STATE
    _accepted: Sequence[list[Any]] = ()  # Each group's values of `_watched`, when last checked.

    def __init_subclass__(cls, **declared: Any) -> None:
        super().__init_subclass__(**declared)
        cls._watched = (*cls._recipe.keywords, *_NAMED_SETTINGS)

    def _build(self, params: ParamsT, options: Mapping[str, Any], **named: Any) -> None:
        settings = dict(options)
        self._owners = Owners(
            settings.pop("process_group", None), overlaps=settings.pop("overlap_exchange", False)
        )
        super()._build(params, settings, **named)

    def __getstate__(self) -> dict[str, Any]:
        if self._owners.matrices:
            raise TypeError("an optimizer whose state is spread over ranks cannot be copied")
        return super().__getstate__() | {"_owners": Owners(None), "_accepted": self._accepted}

    def state_dict(self) -> dict[str, Any]:
        """As `Optimizer.state_dict`. Of matrices that have owners, it holds this rank's alone."""
        saved = super().state_dict()
        params = (param for group in self.param_groups for param in group["params"])
        for label, param in enumerate(params):
            entry = saved["state"].get(label, {})
            has_state = entry.keys() - {STEP, PARAM + CORRECTION}
            if self._stepped_tensor(param) is None:
                saved["state"].pop(label, None)
                entry = {}
            if has_state:
                saved["state"][label] = {**entry, STEPPED: True}
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As `Optimizer.load_state_dict`. A rank keeps the state of the matrices that it owns."""
        super().load_state_dict(state_dict)
        self._accepted = self._watched_values()
        if not (owned := self._owners.matrices):
            return
        saved_groups = checkpoint.saved_groups(state_dict, self.param_groups)
        for saved, group in zip(saved_groups, self.param_groups, strict=True):
            for label, param in zip(saved["params"], group["params"], strict=True):
                if param in owned and STEPPED in (state_dict["state"].get(label) or ()):
                    self.state[param][STEPPED] = True

    def step_in_backward(self) -> BackwardHooks:
        """As `Optimizer.step_in_backward`, unless matrices have owners."""
        if self._owners.matrices:
            raise RuntimeError("step_in_backward() cannot be used when matrices have owners")
        return super().step_in_backward()

    @contextmanager
    def ema_weights(self) -> Iterator[None]:
        """As `Optimizer.ema_weights`. With owners, all ranks must enter the block."""
        stepped = [x for x in self._owners.matrices if STEPPED in self.state.get(x, ())]
        with self._owners.swapped(stepped, super().ema_weights()):
            yield

    def _step(self, grad_of: GradOf = own_grad, extras: Any = None) -> None:
        owned = self._owners.matrices
        if not owned:
            super()._step(grad_of, extras)
            return
        raise_pending_fault()
        grads = {param: grad for param in owned if (grad := grad_of(param)) is not None}

        def full_grad(param: Tensor) -> Tensor | None:
            return owned[param].full.grad if param in owned else grad_of(param)

        with self._owners.exchanging(grads):
            super()._step(full_grad, extras)
        for param in grads:
            self.state[param][STEPPED] = True

    def _stepped_tensor(self, param: Tensor) -> Tensor | None:
        return self._owners.full_tensor(param) if param in self._owners.matrices else param

    def _add_over_owners(self, total: Tensor) -> Tensor:
        return self._owners.ranks.sum(total.clone())

    def _receive(self, stand_ins: Sequence[Tensor]) -> None:
        self._owners.exchange.receive(stand_ins)

    def _send(self, stand_ins: Sequence[Tensor]) -> None:
        self._owners.exchange.send(stand_ins)

    def _overwrite(self, makers: Mapping[Tensor, Callable[[], Tensor]]) -> None:
        """Give each parameter the whole weights that its function makes, on its owner alone."""
        raise_pending_fault()
        with self._owners.gathered(makers):
            for param, make in makers.items():
                if self._stepped_tensor(param) is not None and param.numel():
                    self._write(param, PARAM, make().to(param.device))

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        has_owners = self._owners.shares_replicas or any(map(is_sharded, group["params"]))
        if group.get("hessian_approx") and has_owners:
            raise ValueError("hessian_approx is True; it must be False when matrices have owners")
        for param in group["params"]:
            check_tensor("a parameter", param, dtypes=FLOATS)
            if _is_flattened(param):
                raise ValueError(_FLATTENED)
        if "eps" in group:  # At zero, a zero gradient would give NaN.
            check_hyper("eps", group["eps"], above=0)
        self._check_settings(group)

    def _check_settings(self, group: dict[str, Any]) -> None:
        """Raise for bad values of `_watched`. A step calls this again if one has been changed."""
        for name, default in self._recipe.keywords.items():
            if isinstance(default, bool):
                check_choice(name, group[name], (False, True))

    def _start_group(self, group: dict[str, Any]) -> None:
        super()._start_group(group)
        self._owners.add(group, self._programs(group))
        self._accepted = [*self._accepted, list(map(group.get, self._watched))]

    def _whole_rule(self, update: Value, step: Step) -> Value:
        if step.fact(_is_flattened):  # The model may be wrapped after the optimizer is built.
            raise ValueError(_FLATTENED)
        return super()._whole_rule(update, step)

    def _check_ready(self) -> None:
        super()._check_ready()
        if self._watched_values() == self._accepted:
            return
        for group, values in zip(self.param_groups, self._accepted, strict=False):
            self._check_settings(group)
            started = any(map(self._has_preconditioner, group["params"]))
            for name, old in zip(self._watched, values, strict=True):
                if started and name in self._shape_the_state and group.get(name) != old:
                    raise ValueError(
                        f"{name} is {group.get(name)!r}; it must stay {old!r}, because it shapes "
                        "the state that earlier steps made"
                    )
        self._accepted = self._watched_values()

    def _watched_values(self) -> list[list[Any]]:
        return [list(map(group.get, self._watched)) for group in self.param_groups]

    def _has_preconditioner(self, param: Tensor) -> bool:
        """Whether `param` has one, here or on its owner."""
        state = self.state.get(param, ())
        return "refresh_step" in state or STEPPED in state


def _is_flattened(param: Tensor) -> bool:
    """Such a matrix would pass for a vector, and quietly get another rule."""
    return is_fsdp1_piece(param) or private.is_fsdp1_flat_parameter(param)
