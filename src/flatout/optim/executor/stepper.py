"""Takes an optimizer's steps, and keeps its plans between them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Container, Hashable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from flatout.optim.compiler.tracing import Settings, Step
from flatout.optim.compiler.values import Value
from flatout.optim.executor.batch import GradOf, own_grad
from flatout.optim.executor.plan import Entry, Plan, Programs, check_alone, check_steppable
from flatout.optim.executor.sparse import Rows, touches_only_given_rows
from flatout.optim.executor.totals import run_plans
from flatout.optim.executor.watch import States


class Owner(Protocol):
    """The optimizer, as the engine sees it."""

    param_groups: list[dict[str, Any]]
    state: Any

    def _whole_rule(self, update: Value, step: Step) -> Value: ...

    def _stepped_tensor(self, param: Tensor) -> Tensor | None: ...

    def _add_over_owners(self, total: Tensor) -> Tensor: ...


class Stepper:
    """It holds no reference to its optimizer, so that deleting one frees its memory at once."""

    def __init__(self, *, takes_sparse: bool) -> None:
        self.programs = Programs()
        self._takes_sparse = takes_sparse
        self._plans: dict[Hashable, Plan] = {}
        self._captured: set[Plan] = set()
        self._states: States | None = None

    def watch(self, entries: dict[Any, Any]) -> States:
        """Make `entries` the optimizer's state."""
        self._plans.clear()
        self._states = States(entries, functools.partial(_forget_plans, weakref.ref(self)))
        return self._states

    def step(self, owner: Owner, scaling: Settings, grad_of: GradOf, extras: Any) -> None:
        """Step every group. All is checked before the first write."""
        with torch.no_grad():
            plans: list[Plan] = []
            sparse: list[Rows] = []
            for index, group in enumerate(owner.param_groups):
                params, settings = group["params"], {**group, **scaling} if scaling else group
                rows = self._gather_rows(owner, group, settings, grad_of)
                dense_grad_of = functools.partial(_unless_in, rows, grad_of) if rows else grad_of
                plans.append(self._plan(owner, index, params, group, settings, dense_grad_of))
                sparse += rows.values()
            run_plans([*plans, *(each.plan for each in sparse)], owner._add_over_owners, extras)
            for each in sparse:
                each.put_back()

    def step_alone(self, owner: Owner, param: Tensor, group: dict[str, Any]) -> None:
        with torch.no_grad():
            plan = self._plan(owner, ("alone", id(param)), [param], group, group, own_grad)
            check_alone(batch.program for batch in plan.batches)  # The group may have been edited.
            run_plans([plan], owner._add_over_owners)

    def _plan(
        self,
        owner: Owner,
        key: Hashable,
        params: Sequence[Tensor],
        group: dict[str, Any],
        settings: Settings,
        grad_of: GradOf,
    ) -> Plan:
        """A prepared plan for `params`: the last one, if it still holds."""
        states = self._watched_states(owner)
        capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
        plan = self._plans.get(key)
        sparse = self._takes_sparse
        if not (plan and plan.prepare(params, group, settings, grad_of, takes_sparse=sparse)):
            self._plans.pop(key, None)
            del plan  # Its memory is free for the next.
            plan = Plan(self._entries(owner, params, settings, grad_of), group, states, grad_of)
            if not plan.prepare(params, group, settings, grad_of, takes_sparse=sparse):
                raise RuntimeError("parameters or gradients changed while a step was planned")
            if not capturing:  # The tables of a captured plan are written only by its graph.
                self._plans[key] = plan
        if capturing:
            self._captured.add(plan)
        return plan

    def _entries(
        self, owner: Owner, params: Sequence[Tensor], settings: Settings, grad_of: GradOf
    ) -> list[Entry]:
        everyone = (param for group in owner.param_groups for param in group["params"])
        positions = {id(param): position for position, param in enumerate(everyone)}
        programs = self.programs.find(owner._whole_rule, settings, params)
        entries = [
            Entry(param, owner._stepped_tensor(param), program, positions[id(param)])
            for param, program in zip(params, programs, strict=True)
        ]
        for entry in entries:
            check_steppable(entry, grad_of(entry.param), takes_sparse=self._takes_sparse)
        return entries

    def _gather_rows(
        self, owner: Owner, group: dict[str, Any], settings: Settings, grad_of: GradOf
    ) -> dict[int, Rows]:
        """Steps for the parameters whose sparse gradients need not be made dense, by their `id`."""
        if not (self._takes_sparse and touches_only_given_rows(group)):
            return {}
        params = [
            param
            for param, grad in zip(group["params"], map(grad_of, group["params"]), strict=True)
            if grad is not None and grad.is_sparse and param.ndim
        ]
        states = self._watched_states(owner)
        return {
            id(entry.param): Rows(entry, grad_of(entry.param), states, group, settings)
            for entry in (self._entries(owner, params, settings, grad_of) if params else ())
        }

    def _watched_states(self, owner: Owner) -> States:
        if self._states is None or owner.state is not self._states:
            owner.state = self.watch(owner.state)
        assert self._states is not None
        return self._states


def _unless_in(skipped: Container[int], grad_of: GradOf, param: Tensor) -> Tensor | None:
    return None if id(param) in skipped else grad_of(param)


def _forget_plans(reference: weakref.ref[Stepper]) -> None:
    stepper = reference()
    if stepper is not None:
        stepper._plans.clear()
