"""What a benchmark declares: inputs, candidates, a reference, bytes and FLOPs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from flatout.runtime.checks import check_number

Work = Callable[[], Any]


class Candidate:
    """One way of computing a case. A plain function is short for `Candidate(function)`.

    Args:
        function: Takes the case's inputs and returns a plain tensor (no subclass), or tuples,
            lists and dicts of them.
        setup: `function` instead takes the inputs once, untimed, and returns the function to time,
            which takes no arguments. It suits optimizers, modules and captured graphs.
        compiled: Time `torch.compile(function, fullgraph=True, dynamic=False)`. The compiler is
            reset for each case, and the candidate fails if nothing was compiled.
        ours: Whether this is under test. Speed-ups are taken against the best of the others, the
            peers. If no candidate of a case says so, the first is ours.
        requires: A module without which the candidate is listed as skipped.
        tolerance: Replaces the case's, for a candidate that works in another precision.
        reference: Replaces the case's, for a candidate whose maths differs by design.
        bytes: Replaces the case's, for a candidate that must move another amount.
        flops: Replaces the case's, for a candidate whose method needs another number.
        capturable: Whether a CUDA graph may record it. If not, calls are queued behind a delay.
        context: Makes a context manager, which is entered, untimed, around the setup and each run
            of calls. It suits what changes the whole process, as `flatout.accelerate` does.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        setup: bool = False,
        compiled: bool = False,
        ours: bool = False,
        requires: str | None = None,
        tolerance: float | None = None,
        reference: Callable[..., Any] | None = None,
        bytes: int | None = None,
        flops: int | None = None,
        capturable: bool = True,
        context: Callable[[], AbstractContextManager[Any]] | None = None,
    ) -> None:
        if not callable(function):
            raise TypeError(f"function is {function!r}; it must be callable")
        if setup and compiled:
            raise ValueError("setup and compiled are both set; call torch.compile in the setup")
        if tolerance is not None:
            check_number("tolerance", tolerance, at_least=0, below=1)
        _check_work(bytes, flops)
        self.function = function
        self.setup = setup
        self.compiled = compiled
        self.ours = ours
        self.requires = requires
        self.tolerance = tolerance
        self.reference = reference
        self.bytes = bytes
        self.flops = flops
        self.capturable = capturable
        self.context = context


@dataclass(frozen=True, kw_only=True)
class Case:
    """One workload, on which candidates are checked and then timed.

    Args:
        name: Unique in a run. The part before the first `/` is its group.
        inputs: Makes the arguments: a tuple of tensors, other values, and lists or dicts of them.
            It is called under the run's seed, and under another to get new values for the check
            after timing. Each candidate gets a deep copy, with the same strides.
        candidates: The functions to compare, by name.
        reference: Computes the right answer, from the inputs with floats widened to float64.
        tolerance: The most that ‖result − reference‖ / ‖reference‖ may be, for each tensor: below
            1. Integers, NaNs and infinities must match exactly. The default is
            2ε + min(ε, ε₃₂) (32 + √n), where ε belongs to the inputs' dtype, or to the result's if
            that is finer, and n is the longest input axis. With the default, no single element may
            be off by more than 8 times that share of the largest.
        bytes: The fewest bytes that a call must move through device memory.
        flops: The floating-point operations that a call must do.
        stateful: A call changes its inputs or other state, as an optimizer step does. The result
            of the first `checked_calls` calls is checked, so the reference must take as many steps.
        checked_calls: See `stateful`.
        observe: Maps a result and the untouched, widened inputs to what is compared. It lets an
            optimizer be judged by its update, which is tiny beside the parameters that it returns.
        same_strides: Results must also have the reference's strides.
        parameters: Where the case lies in a sweep. Reports draw a curve through the cases of a
            group that differ in one number.
        per: A unit and how many of them a call handles, such as `("look-up", 10240)`, to report
            time and memory by.
        whole_steps: A call is a program's whole step, in which the host runs ahead of the device.
            So a sample spans several, and only call time is taken.
    """

    name: str
    inputs: Callable[[], Sequence[Any]]
    candidates: Mapping[str, Candidate | Callable[..., Any]]
    reference: Callable[..., Any]
    tolerance: float | None = None
    bytes: int | None = None
    flops: int | None = None
    stateful: bool = False
    checked_calls: int = 1
    observe: Callable[[Any, Sequence[Any]], Any] | None = None
    same_strides: bool = False
    parameters: Mapping[str, int | float | str] = field(default_factory=dict)
    per: tuple[str, int] | None = None
    whole_steps: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"name is {self.name!r}; it must be a non-empty string")
        if not self.candidates:
            raise ValueError(f"candidates of {self.name!r} is empty; it needs at least one")
        candidates_of(self)  # Refuses what cannot be called.
        for role, function in (("inputs", self.inputs), ("reference", self.reference)):
            if not callable(function):
                raise TypeError(f"{role} is a {type(function).__name__}; it must be callable")
        if self.tolerance is not None:  # At 1, a result of all zeros would pass.
            check_number("tolerance", self.tolerance, at_least=0, below=1)
        _check_work(self.bytes, self.flops)


def _check_work(bytes: int | None, flops: int | None) -> None:
    for role, amount in (("bytes", bytes), ("flops", flops)):
        if amount is not None:
            check_number(role, amount, at_least=0)


def candidates_of(case: Case) -> dict[str, Candidate]:
    """Each as a `Candidate`, of which at least one is ours."""
    candidates = {
        str(name): entry if isinstance(entry, Candidate) else Candidate(entry)
        for name, entry in case.candidates.items()
    }
    if not any(candidate.ours for candidate in candidates.values()):
        first = next(iter(candidates))
        candidates[first] = copy.copy(candidates[first])
        candidates[first].ours = True
    return candidates
