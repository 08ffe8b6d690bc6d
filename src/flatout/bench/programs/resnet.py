"""Training timm's ResNet-50 on 64 images of 224 × 224."""

import timm
import torch

from .training import Program, classify


def build(device: torch.device, small: bool = False) -> Program:
    model = timm.create_model("resnet18" if small else "resnet50")
    return classify(model, (4, 3, 64, 64) if small else (64, 3, 224, 224), device)
