"""Ways to make one rule out of several. The result is still one fused kernel."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from torch import Tensor

from flatout.optim.compiler.graph import Value
from flatout.optim.compiler.tracing import Rule, Step, overrides_of

Route = tuple[Callable[[Tensor], bool], Rule]


def identity(update: Value, step: Step) -> Value:
    """Pass the update on."""
    return update


def chain(*rules: Rule) -> Rule:
    """Feed each rule the result of the one before."""
    _check_callable(rules)
    return partial(_chained, rules)


def branch(*rules: Rule, merge: Callable[..., Value]) -> Rule:
    """Feed every rule the same update, and return `merge` of their results."""
    _check_callable((*rules, merge))
    return partial(_branched, rules, merge)


def route(*routes: Route, default: Rule = identity) -> Rule:
    """Give each parameter to the first `(predicate, rule)` whose predicate accepts it."""
    _check_callable([default, *(part for pair in routes for part in pair)])
    return partial(_routed, routes, default)


def using(rule: Rule, **hypers: float | tuple[float, ...]) -> Rule:
    """`rule` with fixed hyperparameters of its own, in place of the group's."""
    _check_callable([rule])
    if "lr" in hypers:
        raise ValueError("lr belongs to the whole step; to weigh a rule, multiply its result")
    return partial(_with_hypers, rule, hypers)


def parts_of(rule: object) -> Iterator[Any]:
    """The functions of which a rule was composed, in order."""
    if isinstance(rule, partial | tuple):
        for part in rule.args if isinstance(rule, partial) else rule:
            yield from parts_of(part)
    elif callable(rule):
        yield rule


def _chained(rules: Sequence[Rule], update: Value, step: Step) -> Value:
    for rule in rules:
        update = rule(update, step)
        if not isinstance(update, Value):
            raise TypeError(f"{rule!r} returned {update!r}; a rule must return a Value")
    return update


def _branched(
    rules: Sequence[Rule], merge: Callable[..., Value], update: Value, step: Step
) -> Value:
    # What one branch overrides must reach the rest of the chain, but not its siblings.
    overrides = overrides_of(step)
    before, changes, results = dict(overrides), {}, []
    for rule in rules:
        results.append(rule(update, step))
        changes.update({name: x for name, x in overrides.items() if x is not before.get(name)})
        overrides.clear()
        overrides.update(before)
    overrides.update(changes)
    return merge(*results)


def _routed(routes: Sequence[Route], default: Rule, update: Value, step: Step) -> Value:
    rule = next((rule for predicate, rule in routes if step.fact(predicate)), default)
    return rule(update, step)


def _with_hypers(rule: Rule, hypers: dict[str, Any], update: Value, step: Step) -> Value:
    overrides = overrides_of(step)
    outer = {name: overrides[name] for name in hypers if name in overrides}
    overrides.update(hypers)
    result = rule(update, step)
    for name in hypers:
        del overrides[name]
    overrides.update(outer)
    return result


def _check_callable(functions: Sequence[object]) -> None:
    for function in functions:
        if not callable(function):
            raise TypeError(f"a rule is {function!r}; it must be a function")
