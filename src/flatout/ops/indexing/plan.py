"""Launch settings for `x[indices]`, worked out once for each set of layouts."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from flatout.ops.indexing.kernels import gather_kernel, wrap_kernel
from flatout.ops.indexing.reference import check_extremes, check_values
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
)
from flatout.ops.tiles import axis
from flatout.runtime.faults import fault_log, register_sites
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch
from flatout.runtime.tuning import Setting

_FAULT = "ops.index got the index {index} for dimension {dim}, whose size is {bound}"
_WRAPPED_BLOCK = 512
TILE_BYTES = Setting("index.tile_bytes", [8192, 4096, 16384])


class Tiling(NamedTuple):
    rows: int
    columns: int
    warps: int


def choose_tiling(columns: int, source: Layout) -> Tiling:
    tile = 1024 if columns % 2 else min(TILE_BYTES.on(source.device) // source.dtype.itemsize, 4096)
    width = min(next_power_of_2(columns), tile)
    return Tiling(min(tile // width, 512), width, 4)


class GatherPlan:
    """A gather along `dims` of one layout, with an index tensor for each.

    `asserts` makes a bad index on the GPU fatal, for a result in which NaN cannot show it.
    """

    def __init__(
        self, source: Layout, dims: tuple[int, ...], indices: list[Layout], asserts: bool
    ) -> None:
        self._bounds = [(dim, source.shape[dim]) for dim in dims]
        self._on_host = [is_on_host(index) for index in indices]
        # Host indices that fit in one kernel argument need no copy to the device.
        self._bits = source.shape[dims[0]].bit_length()
        self._is_inline = self._on_host == [True] and indices[0].numel * self._bits < 64
        self._log = fault_log(source.device)
        asserts = asserts and not all(self._on_host)
        for index in indices:
            if index.device not in (source.device, torch.device("cpu")):
                raise RuntimeError(
                    f"indices are on {index.device}; they must be on {source.device} or the CPU"
                )
        try:
            picked = broadcast(index.shape for index in indices)
        except RuntimeError:
            shapes = ", ".join(str(tuple(index.shape)) for index in indices)
            raise IndexError(f"indices have shapes {shapes}; they must broadcast") from None
        # The indices' dimensions replace the indexed ones if those are adjacent, and lead if not.
        others = [dim for dim in range(len(source.shape)) if dim not in dims]
        place = dims[0] if dims[-1] - dims[0] == len(dims) - 1 else 0

        def spliced(kept: list[int], inserted: tuple[int, ...]) -> tuple[int, ...]:
            return (*kept[:place], *inserted, *kept[place:])

        shape = spliced([source.shape[dim] for dim in others], picked)
        source_strides = spliced([source.strides[dim] for dim in others], (0,) * len(picked))
        index_strides = [
            spliced([0] * len(others), each.strides_within(picked)) for each in indices
        ]
        order = memory_order(shape, [source_strides, *index_strides])
        result = dense(shape, source.dtype, source.device, order)
        self._allocate = result.allocator()
        self._launch: Launch | None = None
        if not result.numel:
            return
        if not source.numel:
            raise IndexError(f"input has shape {tuple(source.shape)}; no index is in range")

        for which, index in enumerate(indices):
            if self._on_host[which]:  # It reaches the kernel as a contiguous copy.
                copy = dense(index.shape, index.dtype, index.device)
                index_strides[which] = spliced([0] * len(others), copy.strides_within(picked))
        all_dims = dims_of(shape, source_strides, result.strides, *index_strides)
        rows = merged(all_dims[dim] for dim in order)
        columns: list[Dim] = []
        while rows and not any(rows[-1].strides[2:]):
            columns.insert(0, rows.pop())
        indexed = [Dim(source.shape[dim], (source.strides[dim],)) for dim in dims]
        tiling = choose_tiling(count(columns), source)
        column_blocks = ceil_div(count(columns), tiling.columns)
        self._launch = Launch(
            gather_kernel,
            (ceil_div(count(rows), tiling.rows) * column_blocks,),
            bits=self._bits,
            first_site=register_sites(*(_FAULT.replace("{dim}", str(dim)) for dim in dims)),
            indexed=tuple(axis([dim], 1) for dim in indexed),
            rows=axis(rows, 2 + len(dims)),
            columns=axis(columns, 2),
            column_blocks=column_blocks,
            ROWS=tiling.rows,
            COLUMNS=tiling.columns,
            ASSERTS=asserts,
            WIDE=needs_wide_offsets(all_dims)
            or needs_wide_offsets(dims_of(source.shape, source.strides)),
            num_warps=tiling.warps,
            debug=asserts,  # Without it Triton drops assertions, and with it adds its own.
            sanitize_overflow=False,
        )

    def __call__(self, source: Tensor, *indices: Tensor) -> Tensor:
        result = self._allocate()
        if self._launch is None:
            return result
        if self._is_inline:
            self._launch.run((source, result, None, None), self._packed(indices[0]))
            return result
        if any(self._on_host):
            indices = tuple(self._uploaded(source.device, indices))
        if len(indices) == 1:
            self._launch.run((source, result, self._log, indices[0]), 0)
        else:
            self._launch(source, result, self._log, indices, 0)
        return result

    def _packed(self, index: Tensor) -> int:
        values = (index if index.ndim == 1 else index.reshape(-1)).tolist()
        dim, size = self._bounds[0]
        check_values(values, dim, size)
        packed = 0
        for value in reversed(values):
            packed = packed << self._bits | value % size
        return packed

    def _uploaded(self, device: torch.device, indices: tuple[Tensor, ...]) -> Iterator[Tensor]:
        for index, bound, on_host in zip(indices, self._bounds, self._on_host, strict=True):
            if on_host:
                check_extremes(index, *bound)
                # Pageable memory is staged before the copy returns. Pinned memory could change.
                pageable = index.clone() if index.is_pinned() else index
                index = pageable.contiguous().to(device, non_blocking=True)
            yield index


class WrapPlan:
    """Makes indices into a dimension of `size` safe to scatter by."""

    def __init__(self, indices: Layout, size: int) -> None:
        self._allocate = dense(indices.shape, torch.int64, indices.device).allocator()
        programs = ceil_div(indices.numel, _WRAPPED_BLOCK)
        self._launch = Launch(
            wrap_kernel, (programs,), count=indices.numel, size=size, BLOCK=_WRAPPED_BLOCK
        )

    def __call__(self, indices: Tensor) -> Tensor:
        wrapped = self._allocate()
        self._launch.run((indices.contiguous(), wrapped))
        return wrapped


def is_on_host(index: Layout) -> bool:
    return index.device.type == "cpu"
