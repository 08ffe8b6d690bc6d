"""What the replicas of a table exchange. Groups go by name, which an operator can take."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor


def group_named(name: str) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]


def total(tensor: Tensor, group: str) -> Tensor:
    """The sum over the ranks, which overwrites `tensor`."""
    dist.all_reduce(tensor, group=group_named(group))
    return tensor


def largest(tensor: Tensor, group: str) -> Tensor:
    """The maximum over the ranks, which overwrites `tensor`."""
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=group_named(group))
    return tensor


@torch.no_grad()
def copy_from_first_rank(tensors: Iterable[Tensor], group: str) -> None:
    for tensor in tensors:
        if not tensor.is_meta:
            dense = tensor.detach().contiguous()
            dist.broadcast(dense, group=group_named(group), group_src=0)
            tensor.copy_(dense)
