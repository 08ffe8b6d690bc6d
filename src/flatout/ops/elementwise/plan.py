"""Launch settings for an elementwise op, worked out once for each set of layouts."""

from typing import NamedTuple

import torch
from torch import Tensor

from flatout.ops.elementwise import functions
from flatout.ops.elementwise.kernels import Axes, map_kernel
from flatout.ops.layout import (
    Dim,
    Layout,
    broadcast,
    count,
    dense,
    dims_of,
    memory_order,
    merged,
    needs_wide_offsets,
    stride_key,
)
from flatout.ops.routing import Plan
from flatout.ops.tiles import VECTOR, axis
from flatout.runtime.device import device_facts
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch
from flatout.runtime.tuning import Setting


class Block(NamedTuple):
    size: int
    warps: int


TRANSPOSING = Setting("elementwise.transposing", [Block(4096, 8), Block(4096, 4), Block(2048, 4)])
ODD_ROWS = Setting("elementwise.odd_rows", [Block(1024, 2), Block(1024, 4), Block(2048, 4)])
TILE_BYTES = Setting("elementwise.tile_bytes", [8192, 4096, 16384])


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def choose_tiling(
    name: str, row: Dim, column: Dim, transposes: bool, itemsize: int, device: torch.device
) -> Tiling:
    if transposes and name == "copy" and column.size % 4:  # Rows end in sectors that they share.
        tile, warps = 8192, 8
    elif transposes:
        tile, warps = TRANSPOSING.on(device)
    elif name in ("sin", "cos"):  # They look over their whole tile, which in one warp is free.
        tile, warps = 1024, 1
    elif column.size % 4:
        tile, warps = ODD_ROWS.on(device)
    else:
        tile, warps = TILE_BYTES.on(device) // max(itemsize, 2), 4
    rows = min(next_power_of_2(row.size), 64 if transposes else 1)
    columns = min(next_power_of_2(column.size), tile // rows)
    return Tiling(min(next_power_of_2(row.size), tile // columns), columns, warps)


class MapPlan(Plan):
    """One function over operands of given layouts. None stands for a Python number.

    The result is laid out as torch would, unless a `target` is given.
    """

    def __init__(
        self,
        name: str,
        operands: list[Layout | None],
        dtype: torch.dtype,
        target: Layout | None = None,
    ) -> None:
        tensors = [operand for operand in operands if operand is not None]
        shape = broadcast(tensor.shape for tensor in tensors) if target is None else target.shape
        strides = [each.strides_within(shape) if each else (0,) * len(shape) for each in operands]
        order = memory_order(shape, strides if target is None else [target.strides])
        super().__init__(target or dense(shape, dtype, tensors[0].device, order))

        all_dims = dims_of(shape, self.results[0].strides, *strides)
        self.dims = merged(all_dims[dim] for dim in order)
        tensor_count = 1 + len(operands)
        lone = Dim(1, (0,) * tensor_count)
        *batch, column = self.dims or [lone]
        transposed = _transposed_dim(batch, column)
        row = batch.pop(-1 if transposed is None else transposed) if batch else lone

        itemsize = max(each.dtype.itemsize for each in (*tensors, *self.results))
        tiling = choose_tiling(
            name, row, column, transposed is not None, itemsize, tensors[0].device
        )
        row_blocks = ceil_div(row.size, tiling.rows)
        aligned = _aligned_tensors([*batch, row], column, tiling)
        # A row that starts early needs no more tiles, which take only the vectors that it fills.
        column_blocks = ceil_div(column.size, tiling.columns)
        programs = count(batch) * row_blocks * column_blocks
        self.elements_per_program = count(self.dims) / programs
        self._launch = Launch(
            map_kernel,
            (programs,),
            axes=Axes(
                batch=axis(batch, tensor_count),
                rows=axis([row], tensor_count, [column]),
                columns=axis([column], tensor_count),
            ),
            row_blocks=row_blocks,
            column_blocks=column_blocks,
            FUNCTION=getattr(functions, name),
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            ALIGNED=aligned,
            WIDE=needs_wide_offsets(self.dims),
            num_warps=tiling.warps,
            # torch keeps subnormal numbers. On AMD's cards so does Triton, and has no such option.
            **({"enable_reflect_ftz": False} if device_facts(tensors[0].device).is_nvidia else {}),
        )

    def run(
        self,
        first: Tensor,
        second: Tensor | None,
        number: float | None,
        alpha: float | None,
        target: Tensor,
    ) -> None:
        self._launch(target, first, second, number, alpha)

    def fresh(
        self, number: float | None, alpha: float | None, first: Tensor, second: Tensor | None = None
    ) -> Tensor:
        target = self.allocators[0]()
        if number is None and alpha is None:
            self._launch.run((target, first, second, None, None))
        else:
            self.run(first, second, number, alpha, target)
        return target


def _aligned_tensors(rows: list[Dim], column: Dim, tiling: Tiling) -> int | None:
    """See `map_kernel`. Bit 0 is the target."""
    if tiling.rows > 1 or column.size % 4 == 0 or column.size < tiling.columns:
        return None
    return sum(
        1 << tensor
        for tensor, stride in enumerate(column.strides)
        if stride == 1
        and all((dim.strides[tensor] - dim.strides[0]) % VECTOR.value == 0 for dim in rows)
    )


def _transposed_dim(batch: list[Dim], column: Dim) -> int | None:
    """The dimension along which an operand runs faster than along the columns, if there is one."""
    for tensor in range(1, len(column.strides)):
        paces = [stride_key(dim, tensor) for dim in batch]
        if paces and min(paces) < column.strides[tensor]:
            return paces.index(min(paces))
    return None
