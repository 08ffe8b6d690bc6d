"""Training SegFormer-B0 with 150 classes, on 8 images of 512 × 512."""

import torch
from transformers import SegformerConfig, SegformerForSemanticSegmentation

from .training import Program, train


def build(device: torch.device, small: bool = False) -> Program:
    batch, side = (2, 64) if small else (8, 512)
    config = SegformerConfig()
    config.num_labels = 150
    with device:
        images = torch.randn(batch, 3, side, side)
        labels = torch.randint(config.num_labels, (batch, side, side))
    model: torch.nn.Module = SegformerForSemanticSegmentation(config)
    model.to(device)
    return train(model, lambda: model(pixel_values=images, labels=labels).loss, device)
