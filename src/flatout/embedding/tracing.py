"""How a table appears to `torch.fx`, as a leaf, and to `torch.export`, as torch's own operators."""

import torch
from torch import nn

from flatout.runtime.private import constant_when_traced


def mark_as_leaf(module: nn.Module) -> None:
    """Have `torch.fx` record each call of `module`, and not trace into it.

    fx has no registry of leaves: it asks whether an instance's `__module__` starts with this. The
    class keeps its own, which pickle reads. Dynamo trusts only names that go on with a dot.
    """
    vars(module)["__module__"] = "torch.nn"


@constant_when_traced
def is_exporting() -> bool:
    """Whether the running trace is an export. Dynamo calls this, so torch's flag itself is read."""
    return torch.compiler.is_exporting()
