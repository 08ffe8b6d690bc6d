"""Training a tiny MLP with torch's default Adam, where all the time is the host's."""

import torch
from torch import Tensor, nn

from .training import Program


def build(device: torch.device, small: bool = False) -> Program:
    with device:
        model = nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 10))
        x, labels = torch.randn(32, 20), torch.randint(10, (32,))
    optimizer, criterion = torch.optim.Adam(model.parameters()), nn.CrossEntropyLoss()

    def step() -> Tensor:
        optimizer.zero_grad()
        loss = criterion(model(x), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return model, step
