"""What HeavyBall's matrix optimizers share, as presets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from flatout.compat.heavyball.base import Preset
from flatout.optim import rules
from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.matrix.base import MatrixOptimizer
from flatout.optim.matrix.owners import Owning


class _StackwiseListFunction(Stage):
    """A user's clipping, which here is given one stack of same-shape tensors at a time."""

    def __init__(self, function: Callable[[list[Tensor]], Sequence[Tensor] | None]) -> None:
        self._function = function

    def __call__(self, stack: Stack, updates: Tensor) -> Tensor:
        results = self._function(list(updates))
        return updates if results is None else torch.stack(list(results))


class MatrixPreset(MatrixOptimizer, Preset):
    """Takes HeavyBall's common flags where a `MatrixOptimizer` takes Flatout's options."""

    def __init__(
        self, params: ParamsT, rule: rules.Rule, flags: dict[str, Any], **named: Any
    ) -> None:
        own = {name: flags.pop(name, default) for name, default in self._settings.items()}
        ranks = flags.pop("process_group", None)
        Owning.__init__(self, params, rule, flags, process_group=ranks, **named, **own)

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group.get("split") and not group["merge_dims"]:  # HeavyBall splits only as it merges.
            group["split"] = False

    def _clipping(self, choice: Any) -> rules.Rule:
        # HeavyBall's own functions run as Flatout's, so that the global ones see the whole group.
        if getattr(choice, "__module__", None) == "heavyball.utils":
            choice = choice.__name__ if choice.__name__ in self._clippings else choice
        if not callable(choice):
            return super()._clipping(choice)
        return lambda update, step: step._whole(_StackwiseListFunction(choice), update)
