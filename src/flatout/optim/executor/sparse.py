"""Steps that visit only the rows of a sparse gradient, so that they cost what the rows cost."""

from typing import Any

import torch
from torch import Tensor

from flatout.optim.compiler.tracing import Settings
from flatout.optim.executor.formats import PARAM
from flatout.optim.executor.plan import Entry, Plan
from flatout.optim.executor.state import complete_state
from flatout.optim.executor.watch import States

# With any of these, a row without a gradient still moves, or counts towards the others' update.
_REACH_ALL_ROWS = (
    *("weight_decay", "momentum", "mars", "caution", "ema_decay"),
    *("gradient_clipping", "update_clipping"),
)


def touches_only_given_rows(group: dict[str, Any]) -> bool:
    return group["state_dtype"] is not torch.int8 and not any(
        isinstance(setting, Tensor) or setting for setting in map(group.get, _REACH_ALL_ROWS)
    )


class Rows:
    """A gathered copy of some rows of a parameter and its state, with a prepared plan for them."""

    def __init__(
        self, entry: Entry, grad: Any, states: States, group: dict[str, Any], settings: Settings
    ) -> None:
        param, program, state = entry.param, entry.program, states[entry.param]
        complete_state(program, param, state)
        grad = grad.coalesce()
        self._index = tuple(grad.indices())
        self._wholes = {key: param if key == PARAM else state[key] for key in program.keys}
        self._rows = {key: whole[self._index].contiguous() for key, whole in self._wholes.items()}

        rows, values = self._rows[PARAM], grad.values()
        row_states = States({rows: {**state, **self._rows}}, on_change=lambda: None)
        row_entry = entry._replace(param=rows, tensor=rows)
        self.plan = Plan([row_entry], group, row_states, lambda _: values)
        self.plan.prepare([rows], group, settings, lambda _: values, takes_sparse=False)

    def put_back(self) -> None:
        for key, whole in self._wholes.items():
            whole[self._index] = self._rows[key]
