"""Parameters that are spread over ranks. Passes run on the local shard, and sums are shared."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from flatout.runtime.collectives import Ranks
from flatout.runtime.private import is_flattened_by_fsdp1, local_shard, shard_corner


def is_sharded(tensor: object) -> bool:
    """Whether `tensor` is a DTensor. None can exist before its slow-loading module is imported."""
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def is_fsdp1_piece(param: Tensor) -> bool:
    """Whether `param` may be a flat piece of a tensor, with nothing to say where the rest is."""
    return is_flattened_by_fsdp1(param) and dist.is_initialized() and dist.get_world_size() > 1


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor. Anything else is returned as it is."""
    return local_shard(tensor) if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Any:
    """All of a DTensor, which is a collective. Anything else is returned as it is."""
    if not is_sharded(tensor):
        return tensor
    return _sendable(tensor).full_tensor().to(tensor.device, tensor.dtype)


def local_like(param: Any, tensor: Any) -> Any:
    """This rank's part of `tensor`, once that is spread as `param` is."""
    if is_sharded(tensor) and is_sharded(param) and tensor.placements != param.placements:
        moved = _sendable(tensor).redistribute(param.device_mesh, param.placements)
        return local(moved).to(tensor.device, tensor.dtype)
    return local(tensor)


def without_int16(tensor: Tensor) -> Tensor:
    """NCCL has no such type."""
    return tensor.int() if tensor.dtype is torch.int16 else tensor


def _sendable(tensor: Any) -> Any:
    """A DTensor in a dtype that NCCL has, and on its mesh's device even if it was offloaded."""
    if tensor.device.type != tensor.device_mesh.device_type:
        tensor = tensor.to(tensor.device_mesh.device_type)
    return without_int16(tensor)


def spread_like(param: Any, part: Tensor, shape: tuple[int, int] | None = None) -> Tensor:
    """The DTensor of which `part` is this rank's shard. It has `param`'s shape by default."""
    if not is_sharded(param):
        return part
    size, strides = (param.shape, param.stride()) if shape is None else (shape, (shape[1], 1))
    return sys.modules["torch.distributed.tensor"].DTensor.from_local(
        part, param.device_mesh, param.placements, shape=torch.Size(size), stride=strides
    )


def cut_like(param: Any, tensor: Tensor) -> Tensor:
    """This rank's shard of a plain tensor that has a DTensor's whole shape."""
    distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
    return local(distribute(tensor, param.device_mesh, param.placements, src_data_rank=None))


def has_whole_rows(param: Any) -> bool:
    """Whether `param` is cut along its first dimension only, if at all."""
    return not is_sharded(param) or all(x.is_replicate() or x.is_shard(0) for x in param.placements)


def sharding_of(param: Any) -> Hashable:
    """Equal for parameters whose sums are shared among the same ranks. None if there are none."""
    if not is_sharded(param):
        return None
    dims = tuple(
        dim for dim, placement in enumerate(param.placements) if not placement.is_replicate()
    )
    return (param.device_mesh, dims) if dims else None


def add_over_shards(sharding: Any, sums: Tensor) -> None:
    """Add the other shards' `sums`, in place."""
    mesh, dims = sharding
    total = sums
    for dim in dims:
        total = Ranks(mesh.get_group(dim)).sum(total)
    if total is not sums:  # Offloaded shards lie on the CPU, and were sent as a copy.
        sums.copy_(total)


def first_element(param: Any) -> int:
    """Where this rank's shard starts among the whole tensor's elements, in row-major order."""
    if not is_sharded(param):
        return 0
    corner = shard_corner(param)
    return sum(at * torch.Size(param.shape[dim + 1 :]).numel() for dim, at in enumerate(corner))
