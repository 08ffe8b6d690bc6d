"""What ranks exchange."""

from __future__ import annotations

import functools
from collections.abc import Callable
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

    def start_broadcast(self, tensor: Tensor, source: int) -> Callable[[], Tensor]:
        """`broadcast`, beside this rank's further work. Calling the result waits for its end."""
        if self.group is None:
            return lambda: tensor
        message = self._sendable(tensor)
        work = dist.broadcast(message, group=self.group, group_src=source, async_op=True)
        return functools.partial(_finish, work, message, tensor.device)

    def start_all_to_all(
        self, flat: Tensor, sent: list[int], received: list[int]
    ) -> Callable[[], Tensor]:
        """Send `sent[r]` elements of `flat` to each rank r in turn, and get `received[r]` back.

        As with `start_broadcast`, calling the result waits for those.
        """
        if self.group is None:
            return lambda: flat
        outgoing = self._sendable(flat)
        incoming = outgoing.new_empty(sum(received))
        work = dist.all_to_all_single(
            incoming, outgoing, received, sent, group=self.group, async_op=True
        )
        return functools.partial(_finish, work, incoming, flat.device)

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


def _finish(work: Any, result: Tensor, device: torch.device) -> Tensor:
    work.wait()  # With NCCL it is the current stream that waits, not the host.
    return result.to(device)
