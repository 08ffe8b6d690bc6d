"""Decides whether and how to pad a product, and remembers the answer.

A call passes `look_up`, which recognises those that are torch's to make, and then `plan_for`,
which has a plan from an earlier call, or asks the model, or times the choices.
"""

import functools
from collections.abc import Hashable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, are_deterministic_algorithms_enabled, float32
from torch.compiler import is_dynamo_compiling

from flatout.padding.estimate import estimate
from flatout.padding.gemm import CHOICES, Choice, Gemm, check_operands, describe, recipe_for
from flatout.padding.measure import time_choices
from flatout.padding.model import Leaf, Model, card_of
from flatout.padding.plan import Plan
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached_up_to
from flatout.runtime.device import DeviceFacts, device_facts, is_capturing
from flatout.runtime.dispatch import PLAIN_TYPES
from flatout.runtime.files import StrPath
from flatout.runtime.private import float32_precision, is_autocasting
from flatout.runtime.tuning import files_for

SHIPPED_MODEL = Path(__file__).parent / "shipped" / "hopper.json"
TUNED_MODEL = "padding.json"  # After the card's name, beside its tuning table.

# Of one kind of call: empty until such a call has been left to torch.
Record = list[bool] | tuple[()]
UNRECOGNISABLE = ()

# In the shipped log, no eager product with fewer than 38 million multiplies gains from padding.
_TINY_MULTIPLIES = 1 << 24

_users_model: Model | None = None
_tiny = _TINY_MULTIPLIES


def use_model(path: StrPath | None) -> None:
    """Decide from another model, in the whole process.

    Every decision made so far is forgotten, but graphs that are already compiled keep theirs.

    Args:
        path: A JSON file that `flatout pad train` wrote, or None for the card's own model.

    Raises:
        ValueError: If the file cannot be read, is damaged, or is from a later version.
    """
    global _users_model, _tiny
    _users_model = None if path is None else Model.load(path)
    _tiny = _TINY_MULTIPLIES if path is None else 0  # A user's model may pad tiny products too.
    _kept_plan.cache_clear()
    _record.cache_clear()


def current_model(device: torch.device) -> Model:
    """That of `use_model`; or else the one that `flatout tune` trained; or the shipped one."""
    return _users_model or _model_for(device_facts(device))


def look_up(operation: str, a: Tensor, b: Tensor) -> Record | None:
    """None for a call that is aligned, tiny or was left to torch before; else its record.

    Most small products are best left alone, and they take only 10 µs. Leaving one to torch is never
    wrong, so this skips every check that protects a padded product, and takes a microsecond or two.
    """
    if is_dynamo_compiling() or type(a) not in PLAIN_TYPES or type(b) not in PLAIN_TYPES:
        return UNRECOGNISABLE
    try:
        shape = b.shape
        rows, columns = shape[-2], shape[-1]
        # No matrix of a linear layer, forward or backward, is contiguous along its rows.
        if not (rows | columns) & 7 and (operation == "linear" or not a.shape[-2] & 7):
            return None
        backend = current_backend()
        if a.numel() * (rows if operation == "linear" else columns) < _tiny and backend != "triton":
            return None
        dtype = a.dtype
        record = _record(
            operation, a.shape, a.stride(), rows, columns, b.stride(), dtype, a.get_device(),
            backend, is_autocasting(), are_deterministic_algorithms_enabled(),
            dtype is float32 and float32_precision(),
        )  # fmt: skip
    except (IndexError, RuntimeError):  # A vector, or a sparse or nested tensor.
        return UNRECOGNISABLE
    return None if record else record


def leave_to_torch(record: Record | None) -> None:
    """Have `look_up` return None for this kind of call."""
    if isinstance(record, list):
        record.append(True)


# A `CallMemo` checks more than matters here, which costs a tenth more host time.
@cached_up_to(16384)
def _record(*key: Hashable) -> list[bool]:
    return []


def plan_for(
    a: Tensor, b: Tensor, bare: bool, choice: Choice | None, compiled: bool = False
) -> Plan | None:
    """How to multiply `a` and `b`, or None to leave it to torch.

    A product is `bare` if it has no bias or scale. `choice` overrides the decision.
    """
    dtype = a.dtype
    kept = _kept_plan(
        a.shape, a.stride(), dtype, a.device,
        b.shape, b.stride(), b.dtype, b.device,
        bare, choice, compiled, current_backend(), are_deterministic_algorithms_enabled(),
        dtype is float32 and float32_precision(),
    )  # fmt: skip
    if kept:
        return kept[0]
    plan, is_final = _make_plan(a, b, bare, choice, compiled)
    if is_final:
        kept.append(plan)
    return plan


@cached_up_to(8192)  # To time a product again costs a sync and some tens of products.
def _kept_plan(*key: Hashable) -> list[Plan | None]:
    """A place for the plan, which only a caller can fill: timing needs the operands themselves."""
    return []


def _make_plan(
    a: Tensor, b: Tensor, bare: bool, choice: Choice | None, compiled: bool
) -> tuple[Plan | None, bool]:
    """A plan, and whether to keep it: not if it is a guess that a later call can improve on."""
    check_operands(a, b)
    kernel = use_kernel(a)
    gemm = describe(a, b, compiled=compiled)
    if gemm is None or gemm.is_aligned:
        return None, True
    can_stagger = bare and a.ndim == 2
    allowed = [option for option in CHOICES if can_stagger or option != "staggered"]
    is_final = True
    if choice is None:
        if current_backend() == "triton":
            allowed = [option for option in allowed if recipe_for(gemm, option)]
        choice, is_final = _choose(gemm, a, b, allowed)
    recipe = recipe_for(gemm, choice if choice in allowed else "layout")
    return Plan(gemm, recipe, a, b, use_kernel=kernel) if recipe else None, is_final


def predict(gemm: Gemm, device: torch.device) -> Leaf:
    """The answer for `device`. It is unsure only where timing the choices is worth its cost."""
    model = current_model(device)
    if model.covers(card_of(device)):
        answer = model.predict(gemm)
    elif device.type == "cuda":
        ranking = sorted(CHOICES, key=functools.partial(estimate, gemm))
        answer = Leaf(tuple(ranking), sure=False, samples=0)
    else:
        return Leaf(CHOICES, sure=True, samples=0)
    return replace(answer, sure=not answer.calls_for_timing(gemm))


def _choose(gemm: Gemm, a: Tensor, b: Tensor, allowed: list[Choice]) -> tuple[Choice, bool]:
    answer = predict(gemm, a.device)
    guess = next(choice for choice in answer.ranking if choice in allowed)
    if answer.sure or are_deterministic_algorithms_enabled():
        return guess, True
    if is_capturing(a.device):
        return guess, False
    try:
        with torch.no_grad():
            seconds = time_choices(gemm, a, b, allowed)
    except torch.OutOfMemoryError:
        return allowed[0], True
    return min(seconds, key=seconds.__getitem__), True


@functools.cache
def _model_for(card: DeviceFacts) -> Model:
    return Model.load([*files_for(card, TUNED_MODEL), SHIPPED_MODEL][0])
