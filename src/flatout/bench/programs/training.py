"""The training step that the programs share."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

Program = tuple[nn.Module, Callable[[], Tensor]]


def mixed_precision(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def train(model: nn.Module, compute_loss: Callable[[], Tensor], device: torch.device) -> Program:
    """bfloat16 autocast on a GPU, gradient clipping, and torch's fused AdamW."""
    params = [param for param in model.train().parameters() if param.requires_grad]
    optimizer = torch.optim.AdamW(params, lr=1e-4, fused=True)

    def step() -> Tensor:
        with mixed_precision(device):
            loss = compute_loss()
        loss.backward()
        nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return model, step


def classify(model: nn.Module, batch_shape: tuple[int, ...], device: torch.device) -> Program:
    """Train on images in ImageNet's 1,000 classes."""
    model.to(device)
    with device:
        images, labels = torch.randn(batch_shape), torch.randint(1000, batch_shape[:1])
    return train(model, lambda: nn.functional.cross_entropy(model(images), labels), device)
