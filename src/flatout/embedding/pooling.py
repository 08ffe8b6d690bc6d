"""What `nn.EmbeddingBag` can do to rows that the fused product does not: it needs them in memory.

`bags` gives each row's place in the output, or -1 for a row that counts for nothing.
"""

import math

import torch
from torch import Tensor

from flatout.embedding import plan
from flatout.embedding.request import Batch, Rows, Spec
from flatout.runtime.backend import use_kernel


def pool(found: Rows, weights: Tensor | None, batch: Batch, spec: Spec) -> Tensor:
    """The pooled output. `weights` are those of the batch, still attached to their graph."""
    rows, bags, header = found
    if runs_row_kernels(rows):
        from flatout.embedding.row_launcher import Pool

        return Pool.apply(rows, weights, found, batch, spec)
    shape = batch.output_shape(spec)
    targets, count = bags + 1, shape[0] * spec.own_tables + 1  # Row 0 takes what is discarded.
    is_faulty = plan.is_faulty(header)
    if spec.pooling == "max":
        return _maximum(rows, targets, count)[1:].view(shape).masked_fill(is_faulty, math.nan)
    if weights is not None:
        rows = rows * weights.reshape(-1, 1).to(rows.dtype)
    totals = rows.new_zeros(count, rows.shape[1]).index_add_(0, targets, rows)
    if spec.pooling == "mean":
        sizes = targets.new_zeros(count).index_add_(0, targets, torch.ones_like(targets))
        totals = totals / sizes[:, None].clamp_min(1)
    return totals[1:].view(shape).masked_fill(is_faulty, math.nan)


def runs_row_kernels(rows: Tensor) -> bool:
    """Under `torch.compile` the PyTorch form is traced, for the compiler to fuse."""
    return not torch.compiler.is_compiling() and use_kernel(rows, tensor_cores=True)


def limit_norms(rows: Tensor, max_norm: float, norm_type: float) -> Tensor:
    """Shrink rows as `max_norm` does. There, too, the gradient passes through unchanged."""
    values = rows.detach()
    norms = torch.linalg.vector_norm(values, norm_type, dim=1, keepdim=True)
    return values * torch.where(norms > max_norm, max_norm / (norms + 1e-7), 1) + (rows - values)


def divide_gradient_by_frequency(rows: Tensor, ids: Tensor, bags: Tensor) -> Tensor:
    ids = torch.where(bags < 0, -1, ids)
    ordered = ids.sort().values
    repeats = torch.searchsorted(ordered, ids, right=True) - torch.searchsorted(ordered, ids)
    return rows.detach() + (rows - rows.detach()) / repeats[:, None]


def _maximum(rows: Tensor, targets: Tensor, bag_count: int) -> Tensor:
    """Each column's largest entry in each bag. Of equal ones, the first gets the gradient."""
    count, width = rows.shape
    values, spread = rows.detach(), targets[:, None].expand(count, width)
    best = values.new_full((bag_count, width), -math.inf).scatter_reduce_(0, spread, values, "amax")
    positions = torch.arange(count, dtype=torch.int32, device=rows.device)[:, None]
    entrants = torch.where((values == best[targets]) | values.isnan(), positions, count)
    winners = entrants.new_full(best.shape, count).scatter_reduce_(0, spread, entrants, "amin")
    return torch.nn.functional.pad(rows, (0, 0, 0, 1)).gather(0, winners.long())
