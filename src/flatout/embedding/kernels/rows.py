"""Kernels that work on a stored row for each look-up, and their launches: pooling and the cache.

`bags` gives each row's place in the output, or -1 for a row that counts for nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from flatout.embedding.inputs import Batch, Spec, Unpooled
from flatout.embedding.kernels.sorting import FAULTY, bounded, last_at_most, nan_if_faulty
from flatout.embedding.kernels.update import (
    adam_direction,
    advance_totals,
    learning_rate,
    over_root,
    store_rounded,
)
from flatout.embedding.rules import Step
from flatout.runtime.cache import cached
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.kernel_helpers import narrow
from flatout.runtime.launch import Launch

MISS = tl.constexpr(-1)  # The slot of a look-up that has none in the cache.
_BLOCK_ROWS = 32


@triton.jit(do_not_specialize=["lookups", "batch", "bag_length", "offset_count"])
def pool_kernel(
    rows_ptr: tl.tensor,
    status_ptr: tl.tensor,
    bags_ptr: tl.tensor,
    offsets_ptr: tl.tensor,
    tables_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    output_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    lookups: tl.tensor,
    batch: tl.tensor,
    bag_length: tl.tensor,
    offset_count: tl.tensor,
    own_tables: tl.tensor,
    TABLE_WORDS: tl.constexpr,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """One bag a program, in a fixed order.

    For backward, `saved` gets its size, or each column's winning row.
    """
    bag = tl.program_id(0)
    place = tl.load(tables_ptr + bag // batch * TABLE_WORDS)
    if place < 0:
        return
    target = bag % batch * own_tables + place
    if offsets_ptr is None:
        start, end = bag * bag_length, (bag + 1) * bag_length
    else:
        start = bounded(tl.load(offsets_ptr + bag), lookups)
        end = bounded(tl.load(offsets_ptr + bag + 1, bag + 1 < offset_count, lookups), lookups)

    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)
        result = tl.full((BLOCK_WIDTH,), -float("inf") if MODE == "max" else 0.0, tl.float32)
        winner = tl.full((BLOCK_WIDTH,), lookups, tl.int32)
        size = 0
        for row_start in range(start, end, BLOCK_ROWS):
            row = row_start + tl.arange(0, BLOCK_ROWS)[:, None]
            live = tl.load(bags_ptr + row, mask=row < end, other=-1) == target
            pointers = rows_ptr + row.to(tl.int64) * WIDTH + column[None, :]
            values = tl.load(pointers, mask=live & (column < WIDTH)[None, :], other=0.0)
            if MODE == "max":
                keys = tl.where(values != values, float("inf"), values)  # NaN wins, as in torch.
                best = tl.max(tl.where(live, keys, -float("inf")), 0)
                first = tl.min(tl.where(live & (keys == best[None, :]), row, lookups), 0)
                winner = tl.where((best > result) | (winner == lookups), first, winner)
                result = tl.maximum(result, best)
            else:
                if weights_ptr is not None:
                    values *= tl.load(weights_ptr + row, mask=live, other=0.0).to(tl.float32)
                result += tl.sum(values, 0)
                size += tl.sum(live.to(tl.int32))

        if MODE == "max":
            tl.store(saved_ptr + target * WIDTH + column, winner, mask=column < WIDTH)
            found = (winner < lookups) & (column < WIDTH)
            result = tl.load(rows_ptr + winner.to(tl.int64) * WIDTH + column, mask=found, other=0.0)
        elif MODE == "mean":
            tl.store(saved_ptr + target, size)
            result /= tl.maximum(size, 1)
        result = nan_if_faulty(status_ptr, result)
        tl.store(output_ptr + target * WIDTH + column, result, mask=column < WIDTH)


@triton.jit(do_not_specialize=["lookups"])
def unpool_kernel(
    gradient_ptr: tl.tensor,
    status_ptr: tl.tensor,
    bags_ptr: tl.tensor,
    saved_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    rows_gradient_ptr: tl.tensor,
    weights_gradient_ptr: tl.tensor,
    lookups: tl.tensor,
    MODE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """The gradients of the rows and, if there are any, of the weights."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    target = tl.load(bags_ptr + row, mask=row < lookups, other=-1)
    products = tl.zeros((BLOCK_ROWS, 1), tl.float32)
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        live = (target >= 0) & (column < WIDTH)
        gradient = tl.load(gradient_ptr + target * WIDTH + column, mask=live, other=0.0)
        if MODE == "max":
            winner = tl.load(saved_ptr + target * WIDTH + column, mask=live, other=-1)
            gradient = tl.where(winner == row, gradient, 0.0)
        elif MODE == "mean":
            gradient /= tl.load(saved_ptr + target, mask=target >= 0, other=1)
        elif weights_ptr is not None:
            values = tl.load(rows_ptr + row * WIDTH + column, mask=live, other=0.0)
            products += tl.sum(gradient * values, 1, keep_dims=True)
            gradient *= tl.load(weights_ptr + row, mask=target >= 0, other=0.0).to(tl.float32)
        inside = (row < lookups) & (column < WIDTH)
        tl.store(rows_gradient_ptr + row * WIDTH + column, gradient, mask=inside)
    if weights_ptr is not None:
        result = narrow(nan_if_faulty(status_ptr, products), weights_gradient_ptr.dtype.element_ty)
        tl.store(weights_gradient_ptr + row, result, mask=row < lookups)


@triton.jit(do_not_specialize=["lookups", "size"])
def override_kernel(
    rows_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    bags_ptr: tl.tensor,
    cached_ids_ptr: tl.tensor,
    cached_slots_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    hits_ptr: tl.tensor,
    lookups: tl.tensor,
    size: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Overwrite the cached ids' rows. `hits` gets each look-up's slot."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    ids = tl.load(ids_ptr + row, mask=row < lookups, other=0).to(tl.int64)
    index = last_at_most(cached_ids_ptr, ids, size)
    slot = tl.load(cached_slots_ptr + index)
    hit = (tl.load(cached_ids_ptr + index) == ids) & (slot >= 0) & (slot < size)
    hit &= tl.load(bags_ptr + row, mask=row < lookups, other=-1) >= 0
    tl.store(hits_ptr + row, tl.where(hit, slot, MISS), mask=row < lookups)
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        inside = hit & (column < WIDTH)
        values = tl.load(weight_ptr + slot * WIDTH + column, mask=inside).to(tl.float32)
        tl.store(rows_ptr + row * WIDTH + column, values, mask=inside)


@triton.jit(do_not_specialize=["lookups"])
def split_gradient_kernel(
    gradient_ptr: tl.tensor,
    hits_ptr: tl.tensor,
    remainder_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    lookups: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Split the rows' gradient into the cache's `totals` and the `remainder`, for the cores."""
    row = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    target = tl.load(hits_ptr + row, mask=row < lookups, other=MISS)
    hit = target >= 0
    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        inside = (row < lookups) & (column < WIDTH)
        gradient = tl.load(gradient_ptr + row * WIDTH + column, mask=inside)
        tl.store(remainder_ptr + row * WIDTH + column, tl.where(hit, 0.0, gradient), mask=inside)
        pointers = totals_ptr + target * WIDTH + column
        tl.atomic_add(pointers, gradient, mask=inside & hit, sem="relaxed")


@triton.jit(do_not_specialize=["size"])
def step_rows_kernel(
    status_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    state_ptr: tl.tensor,
    mean_ptr: tl.tensor,
    totals_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    lr_ptr: tl.tensor,
    size: tl.tensor,
    lr: tl.tensor,
    eps: tl.tensor,
    first_share: tl.tensor,
    second_share: tl.tensor,
    ROW_WISE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
) -> None:
    """Step by Adam, Adagrad or SGD, as the state goes. What has no gradient is not touched."""
    if tl.load(status_ptr + FAULTY) != 0:
        return
    slot = tl.program_id(0).to(tl.int64) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    present = slot < size
    if ROW_WISE or mean_ptr is not None:
        added = tl.zeros((BLOCK_ROWS, 1), tl.float32)
        for column_start in range(0, WIDTH, BLOCK_WIDTH):
            column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
            total = tl.load(gradient_ptr + slot * WIDTH + column, present & (column < WIDTH), 0.0)
            added += tl.sum(total * total if ROW_WISE else tl.abs(total), 1, keep_dims=True)
    if ROW_WISE:
        row_squares = tl.load(state_ptr + slot, mask=present, other=0.0) + added / WIDTH

    for column_start in range(0, WIDTH, BLOCK_WIDTH):
        column = column_start + tl.arange(0, BLOCK_WIDTH)[None, :]
        index = slot * WIDTH + column
        total = tl.load(gradient_ptr + index, mask=present & (column < WIDTH), other=0.0)
        moves = total != 0
        if mean_ptr is not None:
            moves = (added != 0) & (column < WIDTH)
            settings = (eps, first_share, second_share)
            total = adam_direction(
                state_ptr + index, mean_ptr + index, totals_ptr, moves, total, settings
            )
        elif ROW_WISE:
            total = over_root(total, row_squares, eps)
        elif state_ptr is not None:
            squares = tl.load(state_ptr + index, mask=moves, other=0.0) + total * total
            tl.store(state_ptr + index, squares, mask=moves)
            total = over_root(total, squares, eps)
        value = tl.load(weight_ptr + index, mask=moves).to(tl.float32)
        value -= learning_rate(lr_ptr, lr) * total
        store_rounded(weight_ptr, index, value, moves, seed_ptr)
    if ROW_WISE:
        tl.debug_barrier()  # Several threads read each row's old state.
        tl.store(state_ptr + slot, row_squares, mask=present)


class Pool(torch.autograd.Function):
    """`reference.pool`."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, unpooled: Unpooled, batch: Batch, spec: Spec
    ) -> Tensor:
        _, bags, status = unpooled
        tables, ids, offsets, weights = batch
        (lookups, width), mode = rows.shape, spec.pooling
        per_table = batch.bags_per_table(spec)
        output = rows.new_empty(batch.output_shape(spec))
        saved = None
        if mode != "sum":
            size = output.numel() if mode == "max" else per_table * spec.own_tables
            saved = rows.new_empty(size, dtype=torch.int32)
        _run(
            "pool",
            (rows, status, bags, offsets, tables, weights, output, saved),
            (lookups, per_table, ids.shape[-1], 0 if offsets is None else offsets.shape[0]),
            programs=per_table * tables.shape[0],
            own_tables=spec.own_tables,
            TABLE_WORDS=tables.shape[1],
            MODE=mode,
            WIDTH=width,
        )
        ctx.save_for_backward(status, bags, saved, None if weights is None else rows, weights)
        ctx.mode, ctx.shape = mode, rows.shape
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        status, bags, saved, rows, weights = ctx.saved_tensors
        lookups, width = ctx.shape
        gradients = (
            gradient.new_empty(ctx.shape),
            weights if weights is None else torch.empty_like(weights),
        )
        tensors = (gradient.contiguous(), status, bags, saved, rows, weights, *gradients)
        _run("unpool", tensors, (lookups,), MODE=ctx.mode, WIDTH=width)
        return *gradients, None, None, None


class Override(torch.autograd.Function):
    """`RowCache.override`, in place.

    `index` is the cache's ids and its slots. With `receive`, the gradient of `weight` goes there,
    and not to autograd.
    """

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        ids: Tensor,
        bags: Tensor,
        index: tuple[Tensor, Tensor],
        receive: Callable[[Tensor], None] | None,
    ) -> Tensor:
        (lookups, width), size = rows.shape, weight.shape[0]
        hits = bags.new_empty(lookups)
        tensors = (rows, ids, bags, *index, weight, hits)
        _run("override", tensors, (lookups, size), WIDTH=width)
        ctx.mark_dirty(rows)
        ctx.weight, ctx.hits, ctx.receive = weight, hits, receive
        return rows

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weight, (lookups, width) = ctx.weight, gradient.shape
        totals, remainder = gradient.new_zeros(weight.shape), gradient.new_empty(lookups, width)
        tensors = (gradient.contiguous(), ctx.hits, remainder, totals)
        _run("split", tensors, (lookups,), WIDTH=width)
        if ctx.receive is None:
            return remainder, totals.to(weight.dtype), None, None, None, None
        if ctx.needs_input_grad[1]:
            ctx.receive(totals)
        return remainder, None, None, None, None, None


def step_rows(weight: Tensor, gradient: Tensor, state: Sequence[Tensor], step: Step) -> None:
    """A fused step on dense rows."""
    mean, squares, totals = state if step.rule == "adam" else (None, next(iter(state), None), None)
    lr_in_memory, lr = step.rate()
    if totals is not None:
        advance_totals(totals, step)
    _run(
        "step",
        (step.status, weight, gradient, squares, mean, totals, step.seed, lr_in_memory),
        (len(weight), lr, step.eps, *step.shares()),
        ROW_WISE=squares is not None and squares.ndim == 1,
        WIDTH=weight.shape[1],
    )


# Hashing a kernel takes a lock and builds its cache key, so launches are looked up by name.
_KERNELS = {
    "pool": pool_kernel,
    "unpool": unpool_kernel,
    "override": override_kernel,
    "split": split_gradient_kernel,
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


@cached
def _launch(kernel: str, *_: object, **fixed: Any) -> Launch:
    tile = {"BLOCK_ROWS": _BLOCK_ROWS, "BLOCK_WIDTH": min(next_power_of_2(fixed["WIDTH"]), 64)}
    return Launch(_KERNELS[kernel], **tile, **fixed)
