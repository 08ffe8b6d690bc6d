"""Pooling and the cache on the Triton path: the steps that work on a row for each look-up."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from flatout.embedding.kernels.cache import divert_kernel, override_kernel, step_rows_kernel
from flatout.embedding.kernels.pooling import pool_kernel, unpool_kernel
from flatout.embedding.pending import PendingStep
from flatout.embedding.request import Batch, Rows, Spec, Step
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch

if TYPE_CHECKING:
    from flatout.embedding.fused import Fused

_BLOCK_ROWS = 32


class Pool(torch.autograd.Function):
    """`pooling.pool`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, found: Rows, batch: Batch, spec: Spec
    ) -> Tensor:
        _, bags, header = found
        tables, ids, offsets, weights = batch
        (lookups, width), mode = rows.shape, spec.pooling
        per_table = batch.bags_per_table(spec)
        output = rows.new_empty(batch.output_shape(spec))
        memo = None
        if mode != "sum":
            size = output.numel() if mode == "max" else per_table * spec.own_tables
            memo = rows.new_empty(size, dtype=torch.int32)
        _run(
            "pool",
            (rows, header, bags, offsets, tables, weights, output, memo),
            (lookups, per_table, ids.shape[-1], 0 if offsets is None else offsets.shape[0]),
            programs=per_table * tables.shape[0],
            own_tables=spec.own_tables,
            TABLE_WORDS=tables.shape[1],
            MODE=mode,
            WIDTH=width,
        )
        ctx.save_for_backward(header, bags, memo, None if weights is None else rows, weights)
        ctx.mode, ctx.shape = mode, rows.shape
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        header, bags, memo, rows, weights = ctx.saved_tensors
        lookups, width = ctx.shape
        gradients = (
            gradient.new_empty(ctx.shape),
            weights if weights is None else torch.empty_like(weights),
        )
        tensors = (gradient.contiguous(), header, bags, memo, rows, weights, *gradients)
        _run("unpool", tensors, (lookups,), MODE=ctx.mode, WIDTH=width)
        return *gradients, None, None, None


class Override(torch.autograd.Function):
    """`RowCache.override`, in place. `index` is the cache's ids and its slots."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        ids: Tensor,
        bags: Tensor,
        header: Tensor,
        index: tuple[Tensor, Tensor],
        fused: "Fused | None",
    ) -> Tensor:
        (lookups, width), size = rows.shape, weight.shape[0]
        hits = bags.new_empty(lookups)
        tensors = (rows, ids, bags, *index, weight, hits)
        _run("override", tensors, (lookups, size), WIDTH=width)
        ctx.mark_dirty(rows)
        ctx.weight, ctx.hits, ctx.header, ctx.fused = weight, hits, header, fused
        ctx.lr = None if fused is None else fused.lr
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, (lookups, width) = ctx.weight, gradient.shape
        totals, remainder = gradient.new_zeros(weight.shape), gradient.new_empty(lookups, width)
        tensors = (gradient.contiguous(), ctx.hits, remainder, totals)
        _run("divert", tensors, (lookups,), WIDTH=width)
        if ctx.fused is None:
            return remainder, totals.to(weight.dtype), None, None, None, None, None
        if ctx.needs_input_grad[1]:
            pending = PendingStep.of(ctx.fused, weight.device)
            pending.note(ctx.lr, ctx.header)
            pending.add(len(pending.cores), totals)
        return remainder, None, None, None, None, None, None


def step_rows(weight: Tensor, gradient: Tensor, state: Sequence[Tensor], step: Step) -> None:
    """A fused step of SGD or Adagrad on the cache's rows."""
    squares, (lr_in_memory, lr) = state[0] if state else None, step.rate()
    _run(
        "step",
        (step.header, weight, gradient, squares, step.seed, lr_in_memory),
        (len(weight), lr, step.eps),
        ROW_WISE=squares is not None and squares.ndim == 1,
        WIDTH=weight.shape[1],
    )


# Hashing a kernel takes a lock and builds its cache key, so launches are looked up by name.
_KERNELS = {
    "pool": pool_kernel,
    "unpool": unpool_kernel,
    "override": override_kernel,
    "divert": divert_kernel,
    "step": step_rows_kernel,
}


def _run(
    kernel: str,
    tensors: Sequence[Any],
    values: tuple[Any, ...],
    programs: int | None = None,
    **fixed: Any,
) -> None:
    """`values` starts with the number of rows, which by default sets that of the programs."""
    dtypes = [None if tensor is None else tensor.dtype for tensor in tensors]
    programs = ceil_div(values[0], _BLOCK_ROWS) if programs is None else programs
    _launch(kernel, tensors[0].device, *dtypes, **fixed).run(tensors, *values, programs=programs)


@functools.lru_cache(maxsize=1024)
def _launch(kernel: str, *_: object, **fixed: Any) -> Launch:
    tile = {"BLOCK_ROWS": _BLOCK_ROWS, "BLOCK_WIDTH": min(next_power_of_2(fixed["WIDTH"]), 64)}
    return Launch(_KERNELS[kernel], **tile, **fixed)
