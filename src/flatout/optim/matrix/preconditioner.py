"""What SOAP's and PSGD's stages share: blocks, their stacked state, and a refresh schedule.

A parameter's axes are merged, and the long ones split, into blocks that each have a preconditioner.
Refreshes are not random: each step earns a part of one.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack
from flatout.optim.matrix.workspace import MatrixStage
from flatout.runtime.cache import cached
from flatout.runtime.checks import check_integer, check_number
from flatout.runtime.device import is_capturing
from flatout.runtime.precision import wide_dtype

Shape = tuple[int, ...]
Group = dict[str, Any]
Probability = float | Callable[[int], float]


class Cut(NamedTuple):
    """Equal pieces of one axis."""

    start: int
    pieces: int
    size: int


@dataclass(frozen=True)
class Region:
    """The part of a parameter that is made of blocks of one shape."""

    merged: Shape
    cuts: tuple[Cut, ...]
    shape: Shape

    @property
    def count(self) -> int:
        return math.prod(cut.pieces for cut in self.cuts)

    def read(self, stack: Tensor) -> Tensor:
        """The blocks of all parameters as one contiguous stack: a view, unless axes are split."""
        return self._view(stack).reshape(-1, *self.shape).contiguous()

    @contextmanager
    def edit(self, stack: Tensor) -> Iterator[Tensor]:
        """Like `read`, but changes reach `stack`."""
        blocks, view = self.read(stack), self._view(stack)
        yield blocks
        if blocks.data_ptr() != view.data_ptr():
            view.copy_(blocks.view(view.shape))

    def _view(self, stack: Tensor) -> Tensor:
        view = stack.view(len(stack), *self.merged)
        for axis, (start, pieces, size) in enumerate(self.cuts):
            dim = 2 * axis + 1
            view = view.narrow(dim, start, pieces * size).unflatten(dim, (pieces, size))
        return view.permute(0, *range(1, view.ndim, 2), *range(2, view.ndim, 2))


@cached
def regions(shape: Shape, limit: int, *, merge: bool, split: bool, squeeze: bool) -> list[Region]:
    """Cover a parameter with blocks. `squeeze` drops their axes of size 1."""
    merged = _merged(shape, limit) if merge else shape
    found = []
    for cuts in itertools.product(*(_cuts(size, limit if split else size) for size in merged)):
        block = tuple(cut.size for cut in cuts)
        block = _merged(block, limit) if merge else block
        block = tuple(size for size in block if size > 1 or not squeeze)
        found.append(Region(merged, cuts, block or (1,)))
    return found


def _merged(shape: Shape, limit: int) -> Shape:
    """Keeps the first axis, and joins the others from the back while they stay within `limit`."""
    joined: list[int] = []
    for size in reversed(shape[1:]):
        if joined and joined[-1] * size <= limit:
            joined[-1] *= size
        elif size > 1:
            joined.append(size)
    return (*shape[:1], *reversed(joined))


def _cuts(size: int, limit: int) -> list[Cut]:
    pieces, remainder = divmod(size, limit)
    cuts = (Cut(0, pieces, limit), Cut(pieces * limit, 1, remainder))
    return [cut for cut in cuts if cut.pieces and cut.size]


class StateSpec(NamedTuple):
    """One tensor of a block's state.

    Without a dtype it has that of the arithmetic, or if it is `wide`, the device's widest.
    """

    name: str
    axis: int | None
    shape: Shape
    dtype: torch.dtype | None = None
    wide: bool = False

    def key(self, region: int) -> str:
        return f"{self.name}.{region}" + ("" if self.axis is None else f".{self.axis}")

    def dtype_in(self, stack: Stack) -> torch.dtype:
        return self.dtype or (wide_dtype(stack.device) if self.wide else stack.dtype)


@dataclass(eq=False)
class Blocks:
    """The state of one region's blocks, for all parameters of a stack."""

    region: Region
    tensors: dict[tuple[str, int | None], Tensor]

    def __getitem__(self, name: str) -> Tensor:
        return self.tensors[name, None]

    def of(self, member: int) -> "Blocks":
        rows = slice(member * self.region.count, (member + 1) * self.region.count)
        return Blocks(self.region, {key: tensor[rows] for key, tensor in self.tensors.items()})

    def cleared(self) -> "Blocks":
        for tensor in self.tensors.values():
            tensor.zero_()
        return self

    def by_axis(self, name: str) -> dict[int, Tensor]:
        return {
            axis: tensor
            for (kind, axis), tensor in self.tensors.items()
            if kind == name and axis is not None
        }


@dataclass(eq=False)
class StackedState:
    """The preconditioners of a stack.

    Attributes:
        has_bases: Some block has an eigenbasis to be rotated into.
        refresh_due: This step ends by refreshing those bases.
    """

    regions: tuple[Blocks, ...]
    has_bases: bool
    refresh_due: bool = False


class Preconditioner(MatrixStage):
    """A stage with state for each block. Subclasses say which blocks, and what state."""

    stateful = True

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        raise NotImplementedError

    def specs(self, block: Shape, group: Group) -> list[StateSpec]:
        raise NotImplementedError

    def stacked_state(self, stack: Stack) -> StackedState:
        """Views of the state, made where it is new. Call this through `stack.derived`."""
        found = []
        for index, region in enumerate(self.regions(stack.shape[1:], stack.group)):
            tensors = {
                (spec.name, spec.axis): stack.state(
                    spec.key(index), (region.count, *spec.shape), spec.dtype_in(stack)
                ).flatten(0, 1)
                for spec in self.specs(region.shape, stack.group)
            }
            found.append(Blocks(region, tensors))
        return StackedState(tuple(found), any(blocks.by_axis("basis") for blocks in found))

    def largest_state(self, param: Tensor, group: Group) -> int:
        """The most elements that one of a parameter's tensors of state has."""
        return max(map(math.prod, self._shapes(param, group).values()), default=0)

    def check(self, state: Mapping[str, Any], param: Tensor, group: Group) -> None:
        check_state(state, self._shapes(param, group), param.shape)

    def _shapes(self, param: Tensor, group: Group) -> dict[str, Shape]:
        regions = self.regions(param.shape, group) if param.numel() else []
        return {
            spec.key(index): (region.count, *spec.shape)
            for index, region in enumerate(regions)
            for spec in self.specs(region.shape, group)
        }


def next_schedule(
    state: Mapping[str, Any], probability: Probability
) -> tuple[dict[str, Any], bool]:
    """A parameter's schedule after one more step, and whether that step refreshes."""
    step, credit = state.get("refresh_step", 0) + 1, state.get("refresh_credit", 0.0)
    earned = probability(step) if callable(probability) else probability
    check_number(f"the refresh probability at step {step}", earned, at_least=0, at_most=1)
    after = credit + float(earned)
    return {"refresh_step": step, "refresh_credit": after}, int(after) > int(credit)


def advance(
    stack: Stack, probability: Probability, *, capturable: bool = True
) -> tuple[list[int], bool]:
    """Count a step. Returns the members for which it is the first, and whether it refreshes."""
    fresh = [member for member, state in enumerate(stack.states) if "refresh_step" not in state]
    oldest = max(stack.states, key=lambda state: state.get("refresh_step", 0))
    schedule, due = next_schedule(oldest, probability)
    # HeavyBall's presets also count the steps on which a parameter had no gradient.
    while schedule["refresh_step"] < stack.count:
        schedule, due = next_schedule(schedule, probability)
    if is_capturing(stack.device) and (fresh or probability != 1 or not capturable):
        raise RuntimeError(
            "this step cannot be captured in a CUDA graph, because the host schedules the "
            "preconditioner's refreshes"
            + ("; take a step first, and refresh on every step" if capturable else "")
        )
    for state in stack.states:
        state.update(schedule)
    return fresh, due


def check_state(state: Mapping[str, Any], shapes: Mapping[str, Shape], total: Shape) -> None:
    """Refuse a parameter's saved state unless it has a schedule and tensors of these shapes.

    `total` is the shape of the sum of gradients, which only some settings keep.
    """
    if not math.prod(total):
        return
    optional = {key: x for key, x in (("probes", ()), ("fit_total", total)) if key in state}
    for key, shape in {**shapes, **optional}.items():
        saved = state.get(key)
        if not isinstance(saved, Tensor) or saved.shape != shape:
            found = f"has shape {tuple(saved.shape)}" if isinstance(saved, Tensor) else "is missing"
            raise ValueError(f"{key!r} {found}; it must have shape {tuple(shape)}")
    try:
        check_integer("refresh_step", state.get("refresh_step"), at_least=1)
        check_number("refresh_credit", state.get("refresh_credit"), at_least=0)
        for key in ("fits", "fit_terms"):
            check_integer(key, state.get(key, 0), at_least=0)
    except TypeError as error:
        raise ValueError(str(error)) from None
