"""What lies under `chainable`: a transform as a rule, and optimizers whose chain can be changed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from flatout.optim import Optimizer, rules
from flatout.optim.compiler.tracing import STATE_PREFIX
from flatout.optim.executor.stages import Stack, Stage
from flatout.optim.executor.step import Programs
from flatout.optim.matrix.optimizer import MatrixOptimizer
from flatout.optim.rules import Rule, Step, Value

Merge = Callable[[list[list[Tensor]]], Sequence[Tensor]]

_IN_STACKS = "chain has matrix stages"  # An override, by which a chain tells its `Parallel`s.


@dataclass(frozen=True, eq=False)
class Transform:
    """A rule under HeavyBall's name, with which the keys of its state begin.

    Attributes:
        settings: What a stage of its own reads from the group, with defaults. Others have none.
        check: Raises for a group in which those are bad.
        preconditions: It keeps factors, and refreshes them on the optimizer's schedule.
    """

    name: str
    rule: Callable[..., Value]
    settings: Mapping[str, Any] = field(default_factory=dict)
    check: Callable[[dict[str, Any]], object] | None = None
    preconditions: bool = False

    def __call__(self, update: Value, step: Step, **keywords: Any) -> Value:
        prefix: dict[str, Any] = {STATE_PREFIX: f"{self.name}_"}
        return rules.using(partial(self.rule, **keywords), **prefix)(update, step)

    def __repr__(self) -> str:
        return self.name


class Parallel:
    """Gives the update to each of `branches`, which are chains, and merges what they return.

    `merge_fn` takes a list of tensors for each branch, and returns one list. It runs as it is
    written, between two fused passes. It is given all of a group's tensors of one dtype, but only
    those of one shape where the chain has matrix transforms, and one without `multi_tensor`.
    """

    def __init__(self, branches: Sequence[Sequence[Rule]], merge_fn: Merge) -> None:
        self.branches = [checked(branch) for branch in branches]
        if not self.branches or not callable(merge_fn):
            raise ValueError(
                f"there are {len(self.branches)} branches and merge_fn is {merge_fn!r}; "
                "there must be a branch, and it must be a function"
            )
        self.merge_fn = merge_fn

    def __call__(self, update: Value, step: Step) -> Value:
        is_batched = bool(step.option("multi_tensor"))
        stage = _Merge(self.merge_fn, is_batched, together=not step.enabled(_IN_STACKS))
        branches = (rules.chain(*branch) for branch in self.branches)
        return rules.branch(*branches, merge=partial(step._whole, stage))(update, step)


class _Merge(Stage):
    def __init__(self, function: Merge, is_batched: bool, *, together: bool) -> None:
        self._function, self._is_batched, self.together = function, is_batched, together

    def __call__(self, stack: Stack, *branches: Tensor, **unused: Any) -> Tensor:
        shapes = [param.shape for param in stack.params]
        sizes = [shape.numel() for shape in shapes]
        lists = [list(map(Tensor.view, x.view(-1).split(sizes), shapes)) for x in branches]
        if self._is_batched:
            merged = list(self._function(lists))
        else:
            each = zip(*lists, strict=True)
            merged = [x for tensors in each for x in self._function([[x] for x in tensors])]
        if (found := [getattr(x, "shape", x) for x in merged]) != shapes:
            raise ValueError(f"merge_fn returned the shapes {found}; they must be {shapes}")
        return torch.cat([x.reshape(-1) for x in merged])


def checked(fns: Iterable[Rule]) -> list[Rule]:
    fns = list(fns)
    for fn in fns:
        try:
            inspect.signature(fn).bind("update", "step")
        except TypeError:
            raise TypeError(
                f"a transform is {fn!r}; it must be one of chainable's, or a function "
                "(update, step) as in flatout.optim.rules"
            ) from None
    return fns


def transforms_in(fns: Iterable[Any]) -> Iterator[tuple[Transform, Mapping[str, Any]]]:
    """Each, with the keywords that `functools.partial` has given it."""
    for fn in fns:
        inner, keywords = (fn.func, fn.keywords) if isinstance(fn, partial) else (fn, {})
        if isinstance(inner, Transform):
            yield inner, keywords
        elif isinstance(inner, Parallel):
            yield from transforms_in(x for branch in inner.branches for x in branch)


def settings_of(fns: Iterable[Rule]) -> dict[str, Any]:
    """The defaults that a chain's stages need."""
    return {
        name: keywords.get(name, default)
        for transform, keywords in transforms_in(fns)
        for name, default in transform.settings.items()
    }


def run_chain(fns: Sequence[Rule], has_matrices: bool, update: Value, step: Step) -> Value:
    step.override(_IN_STACKS, has_matrices)
    if step.option("beta") is not None:  # Where a group has both, it wins.
        others = step.hyper("betas")[1:] if step.enabled("betas") else ()
        step.override("betas", (step.hyper("beta"), *others))
    return rules.chain(*fns)(update, step)


class Chained(Optimizer):
    """An optimizer with HeavyBall's `fns`."""

    _fns: tuple[Rule, ...] | None = None

    @property
    def fns(self) -> list[Rule]:
        """The chain, in which the class's own rule is one transform. Assign a list to change it."""
        return [self._recipe.rule] if self._fns is None else list(self._fns)

    @fns.setter
    def fns(self, fns: Iterable[Rule]) -> None:
        fns = tuple(checked(fns))
        self._check_chain(fns)
        before, settings = (self._fns, self._rule), settings_of(fns)
        self._fns, self._rule = fns, self._chained(fns)
        programs, groups = Programs(), [settings | group for group in self.param_groups]
        try:
            for group in groups:
                self._check_group(group)
                for program in programs.find(self._whole_rule, group, group["params"]):
                    if program.together and settings:
                        raise ValueError(
                            "a matrix transform cannot join a chain that takes the whole group at "
                            "once, as PSGDLRA and a clipping function of your own do"
                        )
        except Exception:
            self._fns, self._rule = before
            raise
        self.defaults |= {name: x for name, x in settings.items() if name not in self.defaults}
        for group, changed in zip(self.param_groups, groups, strict=True):
            group.update(changed)
        self._stepper.programs = programs
        self._stepper.plans.clear()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_fns": self._fns}

    def _chained(self, fns: Sequence[Rule]) -> Rule:
        return partial(run_chain, fns, self._count_matrix_transforms(fns) > 0)

    def _count_matrix_transforms(self, fns: Sequence[Rule]) -> int:
        added = sum(bool(each.settings) for each, _ in transforms_in(fns))
        return added + isinstance(self, MatrixOptimizer)

    def _check_chain(self, fns: Sequence[Rule]) -> None:
        if any(each.preconditions for each, _ in transforms_in(fns)):
            raise ValueError(
                "scale_by_soap and scale_by_psgd cannot be added to this class; subclass BaseOpt"
            )

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        self._check_transforms(group)

    def _check_transforms(self, group: dict[str, Any]) -> None:
        for transform, _ in transforms_in(self._fns or ()):
            if transform.check is not None:
                transform.check(group)
        # Graphs keep their buffers at the same few addresses, which two transforms would both use.
        if self._count_matrix_transforms(self._fns or ()) > 1:
            group["cuda_graphs"] = False
