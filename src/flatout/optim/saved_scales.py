"""The scales of 8-bit state, in a checkpoint.

In memory they are a flat vector for each shard, which could not be cut anew for another number of
ranks. So a checkpoint has them row by row where rows are whole spans, and otherwise repeats them
for each element.
"""

import math

import torch
from torch import Tensor

from flatout.optim.executor.formats import SCALE, SCALE_SPAN, BlockScaled, StateDict
from flatout.optim.executor.shards import has_whole_rows, local, spread_like

CODE_DTYPES = (torch.int8, torch.uint8)


def with_saved_scales(state: StateDict) -> StateDict:
    saved = dict(state)
    for name in block_scaled(state):
        codes, scales = state[name], state[name + SCALE]
        shard, row_length = local(codes), math.prod(codes.shape[1:])
        if row_length % SCALE_SPAN == 0 and has_whole_rows(codes):
            by_row = scales.view(len(shard), row_length // SCALE_SPAN)
            saved[name + SCALE] = spread_like(codes, by_row, (len(codes), by_row.shape[1]))
        else:
            repeated = _repeated(scales, shard.numel()).view(shard.shape)
            saved[name + SCALE] = spread_like(codes, repeated)
    return saved


def load_scales(state: StateDict, shard: Tensor) -> None:
    """Bring the scales of one shard's loaded state back to a flat vector."""
    for name in block_scaled(state):
        codes, scales = state[name], state[name + SCALE]
        if codes.shape == scales.shape == shard.shape:
            codes, repeated = codes.reshape(-1), scales.reshape(-1)
            scales = repeated[::SCALE_SPAN].clone()
            if not torch.equal(_repeated(scales, len(codes)), repeated):
                # The shard now starts within a span, so its values are coded afresh.
                storage = BlockScaled(codes.dtype)
                storage.encode([codes, scales], storage.scaled(codes, repeated.float()), None)
            state[name] = codes.view(shard.shape)
        state[name + SCALE] = scales.reshape(-1)


def block_scaled(state: StateDict) -> list[str]:
    """The names of the state that is held as 8-bit codes."""
    return [
        name
        for name, value in state.items()
        if isinstance(value, Tensor)
        and value.dtype in CODE_DTYPES
        and isinstance(state.get(f"{name}{SCALE}"), Tensor)
    ]


def _repeated(scales: Tensor, length: int) -> Tensor:
    return scales.repeat_interleave(SCALE_SPAN)[:length]
