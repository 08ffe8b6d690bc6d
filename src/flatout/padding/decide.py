"""Chooses how to pad a product, and remembers the plan."""

import functools
from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from flatout.padding import shortcut
from flatout.padding.card import card_of
from flatout.padding.checks import check_operands
from flatout.padding.estimate import estimate
from flatout.padding.measure import time_choices
from flatout.padding.model import Leaf, Model
from flatout.padding.plan import Plan
from flatout.padding.problem import (
    CHOICES,
    Choice,
    Problem,
    describe,
    float32_precision,
    recipe_for,
)
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.device import is_capturing
from flatout.runtime.files import StrPath

SHIPPED_MODEL = Path(__file__).parent / "shipped" / "hopper.json"

_MOST_PLANS = 4096

_plans: OrderedDict[Hashable, Plan | None] = OrderedDict()
_users_model: Model | None = None
_is_deterministic = torch._C._get_deterministic_algorithms


def use_model(path: StrPath | None) -> None:
    """Decide from a model that `flatout pad train` wrote, or with None from the shipped one.

    This holds for the whole process, and forgets every decision made so far.
    """
    global _users_model
    _users_model = None if path is None else Model.load(path)
    _plans.clear()
    shortcut.reset(skip_tiny=path is None)


def current_model() -> Model:
    return _users_model or _shipped_model()


def predict(problem: Problem, device: torch.device) -> Leaf:
    """The answer for `device`. It is unsure only where timing the choices is worth its cost."""
    model = current_model()
    if model.covers(card_of(device)):
        answer = model.predict(problem)
    elif device.type == "cuda":
        ranking = sorted(CHOICES, key=functools.partial(estimate, problem))
        answer = Leaf(tuple(ranking), sure=False, samples=0)
    else:
        return Leaf(CHOICES, sure=True, samples=0)
    return replace(answer, sure=not answer.calls_for_timing(problem))


def plan_for(
    a: Tensor, b: Tensor, bare: bool, choice: Choice | None, compiled: bool = False
) -> Plan | None:
    """How to multiply `a` and `b`, or None to leave it to torch.

    A product is `bare` if it has no bias or scale. `choice` overrides the decision.
    """
    dtype = a.dtype
    key = (
        a.shape, a.stride(), dtype, a.device,
        b.shape, b.stride(), b.dtype, b.device,
        bare, choice, compiled, current_backend(), _is_deterministic(),
        dtype is torch.float32 and float32_precision(),
    )  # fmt: skip
    try:
        return _plans[key]
    except KeyError:
        pass
    plan, is_final = _make_plan(a, b, bare, choice, compiled)
    if is_final:
        _plans[key] = plan
        if len(_plans) > _MOST_PLANS:
            _plans.popitem(last=False)
    return plan


def _make_plan(
    a: Tensor, b: Tensor, bare: bool, choice: Choice | None, compiled: bool
) -> tuple[Plan | None, bool]:
    """A plan, and whether to keep it: not if it is a guess that a later call can improve on."""
    check_operands(a, b)
    kernel = use_kernel(a)
    problem = describe(a, b, compiled=compiled)
    if problem is None or problem.is_aligned:
        return None, True
    can_stagger = bare and a.ndim == 2
    allowed = [option for option in CHOICES if can_stagger or option != "staggered"]
    is_final = True
    if choice is None:
        if current_backend() == "triton":
            allowed = [option for option in allowed if recipe_for(problem, option)]
        choice, is_final = _choose(problem, a, b, allowed)
    recipe = recipe_for(problem, choice if choice in allowed else "layout")
    return Plan(problem, recipe, a, b, use_kernel=kernel) if recipe else None, is_final


def _choose(problem: Problem, a: Tensor, b: Tensor, allowed: list[Choice]) -> tuple[Choice, bool]:
    answer = predict(problem, a.device)
    guess = next(choice for choice in answer.ranking if choice in allowed)
    if answer.sure or _is_deterministic():
        return guess, True
    if is_capturing(a.device):
        return guess, False
    try:
        with torch.no_grad():
            seconds = time_choices(problem, a, b, allowed)
    except torch.OutOfMemoryError:
        return allowed[0], True
    return min(seconds, key=seconds.__getitem__), True


@functools.cache
def _shipped_model() -> Model:
    return Model.load(SHIPPED_MODEL)
