"""What the matrix optimizers share: their keywords, and the checks on them."""

import inspect
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.optim.executor.shards import is_fsdp1_piece
from flatout.optim.matrix.owners import STEPPED, Owning
from flatout.optim.options import check_hyper, check_options
from flatout.optim.rules import Rule, Step, Value
from flatout.runtime.checks import FLOATS, check_choice, check_tensor

_SHAPE_THE_STATE = frozenset(
    {"merge_dims", "split", "max_precond_dim", "precondition_1d", "max_size_triangular"}
    | {"min_ndim_triangular", "memory_save_mode", "store_triu_as_line", "q_dtype", "cached"}
    | {"rank", "precond_grad_accum"}
)
# Constructors name these. Like `_settings`, and unlike `lr`, they are read in mid-step.
_NAMED_SETTINGS = ("ns_coefficients", "ns_steps", "adjust_lr_fn", "use_muon", "shampoo_beta")
_FLATTENED = (
    "a parameter has been flattened by FSDP1; a matrix optimizer needs its shape, so use FSDP2 "
    "(fully_shard)"
)


class MatrixOptimizer(Owning):
    """Takes the keywords in `_settings`, and shows them with their defaults in its signature."""

    _settings: ClassVar[dict[str, Any]] = {}
    _watched: ClassVar[tuple[str, ...]] = ()
    __signature__: ClassVar[inspect.Signature]
    _accepted: Sequence[list[Any]] = ()  # Each group's values of `_watched`, when last checked.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._watched = (*cls._settings, *_NAMED_SETTINGS)
        _, *named = inspect.signature(cls.__init__).parameters.values()
        if named and named[-1].kind is inspect.Parameter.VAR_KEYWORD:
            named[-1:-1] = (
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)
                for name, default in {**cls._settings, "process_group": None}.items()
                if all(name != parameter.name for parameter in named)
            )
        cls.__signature__ = inspect.Signature(named)

    def __init__(self, params: ParamsT, rule: Rule, options: dict[str, Any], **named: Any) -> None:
        own = {*self._settings, "process_group"}
        check_options({name: value for name, value in options.items() if name not in own})
        super().__init__(params, rule, **named, **{**self._settings, **options})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_accepted": self._accepted}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._accepted = self._watched_values()

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        for param in group["params"]:
            check_tensor("a parameter", param, dtypes=FLOATS)
            if _is_flattened(param):
                raise ValueError(_FLATTENED)
        if "eps" in group:  # At zero, a zero gradient would give NaN.
            check_hyper("eps", group["eps"], above=0)
        self._check_settings(group)

    def _check_settings(self, group: dict[str, Any]) -> None:
        """Raise for bad values of `_watched`. A step calls this again if one has been changed."""
        for name, default in self._settings.items():
            if isinstance(default, bool):
                check_choice(name, group[name], (False, True))

    def _start_group(self, group: dict[str, Any]) -> None:
        super()._start_group(group)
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
                if started and name in _SHAPE_THE_STATE and group[name] != old:
                    raise ValueError(
                        f"{name} is {group[name]!r}; it must stay {old!r}, because it shapes the "
                        "state that earlier steps made"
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
    return is_fsdp1_piece(param) or hasattr(param, "_is_flat_param")
