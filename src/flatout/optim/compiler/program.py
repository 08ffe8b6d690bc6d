"""Cuts a traced rule into passes over memory.

A rule runs as a few rounds. Each computes the scalars that have become known, exchanges totals,
calls whole-tensor stages and makes one pass over the elements. Most rules need only one. Between
passes nothing is kept but state, sums and the stages' buffers: a later pass reloads or recomputes
what it needs, so a norm costs no memory.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

from flatout.optim.compiler.graph import ZERO, Node, in_order
from flatout.optim.compiler.tracing import Call, ScalarSlot, Slot, Trace

# A stage's input buffer is known by its call and position, and its output by its node.
Buffer = tuple[Call, int] | Node


@dataclass
class Round:
    """What happens between the start of one pass and the start of the next, in this order."""

    scalars: list[Node] = field(default_factory=list)
    scalar_stores: list[ScalarSlot] = field(default_factory=list)
    totals: list[Node] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    # The pass. `nodes` is in order, and begins each branch with a load, a leaf or a scalar.
    nodes: list[Node] = field(default_factory=list)
    loads: dict[Node, Slot] = field(default_factory=dict)
    stores: list[Slot] = field(default_factory=list)
    sums: list[Node] = field(default_factory=list)
    fills: dict[tuple[Call, int], Node] = field(default_factory=dict)
    spent: list[Node] = field(default_factory=list)  # Stage outputs that nothing later reads.

    @property
    def results(self) -> list[Node]:
        summands = (total.args[0] for total in self.sums)
        return [*(slot.new for slot in self.stores), *summands, *self.fills.values()]

    @property
    def condition(self) -> Node | None:
        """The scalar without which the pass only adds up zeros, and need not read the tensor."""
        terms = [total.args[0] for total in self.sums]
        if (
            self.stores
            or self.fills
            or any(x.op != "where" or x.args[2] is not ZERO for x in terms)
        ):
            return None
        conditions = _scalars(x.args[0] for x in terms)
        is_shared = len(conditions) == 1 and all(x.args[0] is conditions[0] for x in terms)
        return conditions[0] if is_shared and not any(x in self.loads for x in terms) else None

    @functools.cached_property
    def given_scalars(self) -> list[Node]:
        """Those that come from outside the batch."""
        return [node for node in self.scalars if node.op in ("hyper", "total")]

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        """The stage buffers that the pass reads, and then those that it fills."""
        return [*(node for node in self.nodes if node.op == "output"), *self.fills]


class Program:
    """A trace, scheduled."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.slots = list(trace.slots.values())
        self.scalar_slots = list(trace.scalar_slots.values())
        self.together = any(call.stage.together for call in trace.calls)
        self.keys = [key for slot in self.slots for key in slot.keys]
        self.stages = [call.stage for call in trace.calls]

        self._ready: dict[Node, int] = {}
        call_rounds = self._place_calls()
        roots = [slot.new for slot in (*self.scalar_slots, *self.slots) if slot.new is not slot.old]
        roots += (source for call in trace.calls for source in call.inputs)
        if trace.overflow is not None:
            roots.append(trace.overflow)
        everything = self._place(roots)

        last = max([*self._ready.values(), *call_rounds.values()])
        self.rounds = [Round() for _ in range(last + 1)]
        self._deal_out(everything, call_rounds)
        self._place_stores([slot for slot in self.slots if slot.new is not slot.old])
        self._find_spent_outputs(call_rounds)

        self.hypers = [node for node in everything if node.op == "hyper"]
        self.measures = [node for node in everything if node.op == "measure"]
        self.totals = {node.payload for node in everything if node.op == "total"}
        # Scalars that passes read, and those that later rounds, totals or stages read.
        self.coefficients = _scalars(node for each in self.rounds for node in each.nodes)
        self.carried = self._find_carried()

    def _place(self, roots: Iterable[Node]) -> list[Node]:
        """Note the first round in which each node can be computed."""
        nodes = in_order(roots, lambda node: False)
        for node in nodes:
            if node not in self._ready:
                latest = max((self._ready[arg] for arg in node.args), default=0)
                self._ready[node] = latest + (node.op in ("sum", "total"))
        return nodes

    def _place_calls(self) -> dict[Call, int]:
        rounds, current = {}, 0
        for call in self.trace.calls:
            self._place(call.inputs)
            current = max([current, *(self._ready[x] + x.elementwise for x in call.inputs)])
            rounds[call] = current
            self._ready.update(dict.fromkeys(call.outputs, current))
        return rounds

    def _deal_out(self, everything: list[Node], call_rounds: dict[Call, int]) -> None:
        for node in _scalars(everything):
            ready = self._ready[node]
            self.rounds[ready].scalars.append(node)
            if node.op == "sum":
                self.rounds[ready - 1].sums.append(node)
            elif node.op == "total":
                self.rounds[ready - 1].totals.append(node)
        for slot in self.scalar_slots:
            if slot.new is not slot.old:
                self.rounds[self._ready[slot.new]].scalar_stores.append(slot)
        for call, index in call_rounds.items():
            self.rounds[index].calls.append(call)
            for position, source in enumerate(call.inputs):
                if source.elementwise:
                    self.rounds[index - 1].fills[call, position] = source

    def _place_stores(self, slots: list[Slot]) -> None:
        """Store each slot as early as it is known, but not before its old value's last use."""
        due = {slot.name: self._ready[slot.new] for slot in slots}
        settled = False
        while not settled:
            settled = True
            for index, current in enumerate(self.rounds):
                current.stores = [slot for slot in slots if due[slot.name] == index]
                self._fill_pass(current, [slot for slot in slots if due[slot.name] < index])
                for slot in slots:
                    if slot.old in current.loads and due[slot.name] < index:
                        due[slot.name], settled = index, False

    def _fill_pass(self, current: Round, written: list[Slot]) -> None:
        # Rounded state is recomputed, not reloaded, so that a norm does not change the result.
        # Across a stage, which may itself rewrite the state, it is always reloaded.
        loadable = {slot.new: slot for slot in written if self.stages or slot.format.is_exact}
        loadable |= {slot.old: slot for slot in self.slots}
        current.nodes = in_order(current.results, lambda x: x in loadable or not x.elementwise)
        current.loads = {node: loadable[node] for node in current.nodes if node in loadable}

    def _find_spent_outputs(self, call_rounds: dict[Call, int]) -> None:
        for call, first in call_rounds.items():
            for output in call.outputs:
                readers = [each for each in self.rounds if output in each.nodes]
                (readers[-1] if readers else self.rounds[first]).spent.append(output)

    def _find_carried(self) -> list[Node]:
        needed: list[Node] = []
        for index, current in enumerate(self.rounds):
            needed += (
                arg
                for node in current.scalars
                for arg in node.args
                if self._ready[arg] < index and arg.op != "constant"
            )
            needed += (total.args[0] for total in current.totals)
            needed += (source for call in current.calls for source in call.inputs)
        return _scalars(needed)


def _scalars(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in dict.fromkeys(nodes) if not node.elementwise]
