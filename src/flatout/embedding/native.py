"""`reference.forward` and `reference.gradients` for the CPU, as loops in C that gather nothing."""

import itertools
import math
import operator
import struct
from collections.abc import Sequence
from importlib import resources
from typing import Any

import torch
from torch import Tensor

from flatout.embedding.inputs import Batch, Spec
from flatout.embedding.reference import Indices, scales_of
from flatout.runtime import native
from flatout.runtime.cache import cached
from flatout.runtime.dispatch import is_ordinary

_ELEMENTS_PER_THREAD = 2**16  # Of slices. With fewer, waking a thread costs more than it saves.


def can_run(cores: Sequence[Tensor], spec: Spec, indices: Indices, *others: Tensor) -> bool:
    """What does not fit is left to the reference, which has the errors for it."""
    dtype, shapes = cores[0].dtype, spec.row_shapes()
    if not (
        dtype in native.C_TYPES
        and all(x.is_cpu and x.dtype is dtype and is_ordinary(x) for x in (*cores, *others))
        and len(indices.targets)
        and native.is_chosen()
    ):
        return False
    last_rows = indices.core_rows.amax(0).tolist()
    return all(
        (row + 1) * math.prod(shape) <= core.numel()
        for row, shape, core in zip(last_rows, shapes, cores, strict=True)
    )


def forward(cores: Sequence[Tensor], batch: Batch, spec: Spec, indices: Indices) -> Tensor:
    output = cores[0].new_zeros(batch.output_shape(spec))
    shares = _shares(spec, indices, _ELEMENTS_PER_THREAD)
    _run("forward", cores, spec, indices, output, [], shares)
    return output


def gradients(
    cores: Sequence[Tensor], spec: Spec, indices: Indices, gradient: Tensor
) -> list[Tensor]:
    # Each share sums into cores of its own, and so must have more to do than to clear them.
    shares = _shares(spec, indices, max(_ELEMENTS_PER_THREAD, 4 * sum(map(torch.numel, cores))))
    totals = [core.new_zeros((shares, *core.shape)) for core in cores]
    _run("backward", cores, spec, indices, gradient.contiguous(), totals, shares)
    return [total.sum(0) if shares > 1 else total[0] for total in totals]


def _shares(spec: Spec, indices: Indices, least_elements: int) -> int:
    elements = len(indices.targets) * sum(map(math.prod, spec.row_shapes()))
    return max(min(torch.get_num_threads(), elements // least_elements), 1)


def _run(
    name: str,
    cores: Sequence[Tensor],
    spec: Spec,
    indices: Indices,
    rows: Tensor,
    totals: list[Tensor],
    shares: int,
) -> None:
    library, largest = _library(tuple(spec.row_shapes()), rows.dtype)
    scratch = rows.new_empty((shares, len(cores) + 1, largest))
    scales = scales_of(indices, spec, rows.dtype)
    tensors = [
        x.contiguous() for x in (indices.core_rows, indices.targets, scales, rows, scratch, *cores)
    ]
    words = [
        len(scales),
        *map(Tensor.data_ptr, tensors),
        *map(torch.numel, cores),
        *map(Tensor.data_ptr, totals),
    ]
    job = struct.pack(f"{len(words)}q", *words)  # `struct job` in `loops.c`.
    getattr(library, name)(job, shares)


@cached
def _library(row_shapes: tuple[tuple[int, int, int], ...], dtype: torch.dtype) -> tuple[Any, int]:
    left_ranks, q_shapes, _ = zip(*row_shapes, strict=True)
    columns = [q * right for _, q, right in row_shapes]
    *rows, width = itertools.accumulate(q_shapes, operator.mul, initial=1)
    largest = max(map(operator.mul, rows, columns))
    lists = {"LEFT": left_ranks, "COLUMNS": columns, "ROWS": rows}
    lines = [
        f"typedef {native.C_TYPES[dtype]} real;",
        f"enum {{ CORES = {len(q_shapes)}, WIDTH = {width}, LARGEST = {largest} }};",
        *(f"static const int {x}[] = {{{', '.join(map(str, y))}}};" for x, y in lists.items()),
        "#define EACH_CORE " + " ".join(f"STEP({k})" for k in range(len(q_shapes))),
        resources.files(__package__).joinpath("loops.c").read_text("utf-8"),
    ]
    return native.build("\n".join(lines)), largest
