"""Runs batches side by side, so that one that needs a total can wait for the others' terms."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from flatout.optim.compiler.program import Program
from flatout.optim.executor.batch import Run
from flatout.optim.executor.plan import Plan
from flatout.runtime.precision import wide_dtype


@dataclass(eq=False)
class _Waiter:
    run: Run
    group_index: int
    is_delegated: bool  # Other ranks hold the rest of these terms.
    ahead: set[Hashable]  # The totals to which it has yet to contribute.
    awaited: Hashable = None
    terms: Tensor | None = None

    def advance(self, total: Tensor | None) -> bool:
        """Run up to the next total. Returns False at the end."""
        try:
            name, self.terms = self.run.send(total)  # type: ignore[arg-type]
        except StopIteration:
            return False
        self.awaited = _scoped(name, self.group_index)
        self.ahead.discard(self.awaited)
        return True


def run_plans(
    plans: Sequence[Plan], add_over_owners: Callable[[Tensor], Tensor], extras: object = None
) -> None:
    """Run prepared plans. `add_over_owners` completes a sum of the delegated parameters' terms."""
    waiting = []
    for index, plan in enumerate(plans):
        runs = [(batch.run(extras), batch.program, batch.has_stand_ins) for batch in plan.batches]
        runs += [(_no_terms(each, device), each, True) for each, device in plan.delegated.items()]
        for run, program, is_delegated in runs:
            if not program.totals:
                next(run, None)
                continue
            waiter = _Waiter(run, index, is_delegated, {_scoped(x, index) for x in program.totals})
            if waiter.advance(None):
                waiting.append(waiter)

    while waiting:
        complete = {x.awaited for x in waiting}.difference(*(x.ahead for x in waiting))
        if not complete:
            raise RuntimeError("the rules ask for their totals in different orders")
        name = min(complete, key=repr)  # Every rank must choose the same.
        ready = [waiter for waiter in waiting if waiter.awaited == name]
        terms = [waiter.terms for waiter in ready if not waiter.is_delegated]
        if delegated := [waiter.terms for waiter in ready if waiter.is_delegated]:
            terms.append(add_over_owners(_sum(delegated)).view(1))
        total = _sum(terms)
        waiting = [x for x in waiting if x.awaited != name or x.advance(total)]


def _no_terms(program: Program, device: torch.device) -> Run:
    """Makes a rank take part in the program's totals even if it steps none of its parameters."""
    for current in program.rounds:
        for node in current.totals:
            yield node.payload, torch.zeros(1, dtype=wide_dtype(device), device=device)


def _sum(terms: Sequence[Tensor | None]) -> Tensor:
    first, *others = (vector for vector in terms if vector is not None)
    return (torch.cat([first, *(vector.to(first) for vector in others)]) if others else first).sum()


def _scoped(name: tuple[str, str], group_index: int) -> Hashable:
    return (group_index, name) if name[0] == "group" else name
