"""What SOAP's and PSGD's stages share: stacked state for each block, and a refresh schedule."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flatout.optim.executor.stages import Stack
from flatout.optim.matrix.blocks import Region, Shape
from flatout.optim.matrix.schedules import Probability, advanced
from flatout.optim.matrix.workspace import MatrixStage
from flatout.runtime.checks import check_integer, check_number
from flatout.runtime.device import is_capturing
from flatout.runtime.precision import wide_dtype

Group = dict[str, Any]


class Entry(NamedTuple):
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


class Preconditioner(MatrixStage):
    stateful = True

    def regions(self, shape: Shape, group: Group) -> list[Region]:
        raise NotImplementedError

    def entries(self, block: Shape, group: Group) -> list[Entry]:
        raise NotImplementedError

    def probability(self, group: Group) -> Probability:
        raise NotImplementedError

    def blocks(self, stack: Stack) -> tuple[Blocks, ...]:
        if Blocks not in stack.shared:
            found = []
            for index, region in enumerate(self.regions(stack.shape[1:], stack.group)):
                tensors = {
                    (entry.name, entry.axis): stack.state(
                        entry.key(index), (region.count, *entry.shape), entry.dtype_in(stack)
                    ).flatten(0, 1)
                    for entry in self.entries(region.shape, stack.group)
                }
                found.append(Blocks(region, tensors))
            stack.shared[Blocks] = tuple(found)
        return stack.shared[Blocks]

    def largest_state(self, param: Tensor, group: Group) -> int:
        """The most elements that one of a parameter's tensors of state has."""
        return max(map(math.prod, self._shapes(param, group).values()), default=0)

    def check(self, state: Mapping[str, Any], param: Tensor, group: Group) -> None:
        check_state(state, self._shapes(param, group), param.shape)

    def _shapes(self, param: Tensor, group: Group) -> dict[str, Shape]:
        regions = self.regions(param.shape, group) if param.numel() else []
        return {
            entry.key(index): (region.count, *entry.shape)
            for index, region in enumerate(regions)
            for entry in self.entries(region.shape, group)
        }


def advance(
    stack: Stack, probability: Probability, *, capturable: bool = True
) -> tuple[list[int], bool]:
    """Count a step. Returns the members for which it is the first, and whether it refreshes."""
    fresh = [member for member, state in enumerate(stack.states) if "refresh_step" not in state]
    oldest = max(stack.states, key=lambda state: state.get("refresh_step", 0))
    schedule, due = advanced(oldest, probability)
    # HeavyBall's presets also count the steps on which a parameter had no gradient.
    while schedule["refresh_step"] < stack.count:
        schedule, due = advanced(schedule, probability)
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
