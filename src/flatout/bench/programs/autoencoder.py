"""Training a top-32 sparse autoencoder of 768 × 32,768, on 4,096 rows."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .training import Program, train


class TopKAutoencoder(nn.Module):
    """Gao et al., arXiv 2406.04093."""

    def __init__(self, width: int, latents: int, k: int) -> None:
        super().__init__()
        self.encoder = nn.Linear(width, latents)
        self.decoder = nn.Linear(latents, width)
        self.k = k

    def forward(self, x: Tensor) -> Tensor:
        scores = self.encoder(x - self.decoder.bias)
        values, indices = scores.topk(self.k)
        return self.decoder(torch.zeros_like(scores).scatter(-1, indices, values.relu()))


def build(device: torch.device, small: bool = False) -> Program:
    rows, width, latents = (128, 32, 512) if small else (4096, 768, 32_768)
    with device:
        model, x = TopKAutoencoder(width, latents, k=32), torch.randn(rows, width)
    return train(model, lambda: F.mse_loss(model(x), x), device)
