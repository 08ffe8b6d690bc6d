"""What a step under `GradScaler` leaves in `.grad`."""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

from flatout.optim.executor.shards import local


def unscale_grads(params: Iterable[Tensor], scale: Tensor) -> None:
    """Divide in place and without a sync, by the operator that the scaler itself would use."""
    alike = defaultdict(list)
    for grad in (local(param.grad) for param in params if param.grad is not None):
        alike[grad.device, grad.dtype].append(grad._values() if grad.is_sparse else grad)
    with torch.no_grad():
        for (device, _), grads in alike.items():
            inverse = scale.to(device, torch.float32).reciprocal()
            torch._amp_foreach_non_finite_check_and_unscale_(
                grads, torch.zeros_like(inverse), inverse
            )
