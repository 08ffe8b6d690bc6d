"""The collectives of dictionary learning, which do nothing without a process group."""

from __future__ import annotations

import torch
from torch import Tensor

from flatout.runtime.checks import check_process_group


class Ranks:
    def __init__(self, group: torch.distributed.ProcessGroup | None) -> None:
        check_process_group(group)
        self._group = group
        self._rank, self._size = (0, 1) if group is None else (group.rank(), group.size())

    def own_part(self, items: Tensor) -> Tensor:
        return items.tensor_split(self._size)[self._rank]

    def gather(self, numbers: list[int], device: torch.device) -> list[list[int]]:
        """Every rank's `numbers`, of which all have equally many."""
        if self._group is None:
            return [numbers]
        return self.join(torch.tensor([numbers], device=device)).tolist()

    def place(self, count: int, device: torch.device) -> tuple[int, int]:
        """Where this rank's `count` items start among those of all ranks, and their total."""
        counts = [each for (each,) in self.gather([count], device)]
        return sum(counts[: self._rank]), sum(counts)

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, which may overwrite `tensor`."""
        if self._group is None:
            return tensor
        # As in "cpu:gloo,cuda:nccl". NCCL alone takes nothing from host memory.
        backends = torch.distributed.get_backend_config(self._group).split(",")
        served = [backend.partition(":")[0] for backend in backends]
        sent = (tensor if tensor.device.type in served else tensor.to(served[0])).contiguous()
        torch.distributed.all_reduce(sent, group=self._group)
        return sent.to(tensor.device)

    def first(self, tensor: Tensor) -> Tensor:
        """Rank 0's `tensor`."""
        return self.sum(tensor * (self._rank == 0))

    def join(self, rows: Tensor) -> Tensor:
        """Every rank's `rows`, of which all have equally many."""
        joined = rows.new_zeros(self._size, *rows.shape)
        joined[self._rank] = rows
        return self.sum(joined).flatten(0, 1)
