"""What ranks exchange."""

from __future__ import annotations

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from flatout.runtime.checks import check_process_group

T = TypeVar("T")


class Ranks:
    """The ranks of a process group, or with None this process alone.

    Tensors may lie on any device: FSDP offloads shards to the CPU, and NCCL takes none there.
    A result is on its input's device, and may overwrite that input.
    """

    def __init__(self, group: dist.ProcessGroup | None) -> None:
        check_process_group(group)
        self.group = group
        self.rank, self.size = (0, 1) if group is None else (group.rank(), group.size())

    def sum(self, tensor: Tensor) -> Tensor:
        return self._exchange(dist.all_reduce, tensor)

    def max(self, tensor: Tensor) -> Tensor:
        return self._exchange(dist.all_reduce, tensor, op=dist.ReduceOp.MAX)

    def broadcast(self, tensor: Tensor, source: int = 0) -> Tensor:
        """Rank `source`'s tensor."""
        return self._exchange(dist.broadcast, tensor, group_src=source)

    def stack(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, all of one shape, along a new first axis."""
        stacked = tensor.new_zeros(self.size, *tensor.shape)
        stacked[self.rank] = tensor
        return self.sum(stacked)

    def gather_objects(self, value: T) -> list[T]:
        """Every rank's `value`."""
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def all_to_all(self, flat: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """Send `sent[r]` elements of `flat` to each rank r in turn, and get `received[r]` back."""
        if self.group is None:
            return flat
        outgoing = self._sendable(flat)
        incoming = outgoing.new_empty(sum(received))
        dist.all_to_all_single(incoming, outgoing, received, sent, group=self.group)
        return incoming.to(flat.device)

    def _exchange(self, collective: Any, tensor: Tensor, **options: Any) -> Tensor:
        if self.group is None:
            return tensor
        message = self._sendable(tensor)
        collective(message, group=self.group, **options)
        return message.to(tensor.device)

    def _sendable(self, tensor: Tensor) -> Tensor:
        backends = dist.get_backend_config(self.group).split(",")  # As in "cpu:gloo,cuda:nccl".
        served = [backend.partition(":")[0] for backend in backends]
        device = tensor.device if tensor.device.type in served else torch.device(served[0])
        return tensor.to(device).contiguous()
