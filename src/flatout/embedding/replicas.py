"""A table of which every rank holds a replica: which ranks those are, and living inside DDP."""

from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from flatout.embedding.cache import RowCache
from flatout.embedding.collectives import copy_from_first_rank, group_named
from flatout.runtime.checks import check_process_group


class Replicated(nn.Module):
    """DDP keeps equal only what gradients change. Fused steps and the cache need its group."""

    cache: RowCache | None
    _group: str | None = None
    _knows_its_group = False
    _is_fsdp_managed_module = False  # FSDP sets it.

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks that share fused steps and the cache. Inside DDP it becomes DDP's group.

        Set it on all of them together: that copies the first rank's table to the others.
        """
        return None if self._group is None else group_named(self._group)

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        if group is None:
            self._group, self._knows_its_group = None, False
            return
        check_process_group(group)
        copy_from_first_rank([*self.parameters(), *self.buffers()], group.group_name)
        self._group, self._knows_its_group = group.group_name, True

    def __getstate__(self) -> dict[str, Any]:
        """A copy belongs to no group."""
        own = ("_group", "_knows_its_group")
        return {name: value for name, value in super().__getstate__().items() if name not in own}

    def _notice_ddp(self) -> None:
        if DistributedDataParallel._active_ddp_module is None or self._knows_its_group:
            return
        if not (self.training or torch.is_grad_enabled()):
            return  # One rank may evaluate alone.
        if torch.compiler.is_compiling():
            torch._dynamo.graph_break(
                msg="a tensor-train table joins DDP's group at its first call; "
                "set its process_group beforehand to compile it whole"
            )
            torch.compiler.disable(self._take_ddp_group)()
        else:
            self._take_ddp_group()

    def _take_ddp_group(self) -> None:
        ddp: Any = DistributedDataParallel._active_ddp_module
        own = set(self.parameters())
        named = ddp.module.named_parameters()
        # A table that DDP was told to ignore is this rank's own.
        if any(p in own and name not in ddp.parameters_to_ignore for name, p in named):
            self.process_group = ddp.process_group
        self._knows_its_group = True
