"""Training timm's ViT-B/16 on 64 images of 224 × 224."""

import timm
import torch

from .training import Program, classify


def build(device: torch.device, small: bool = False) -> Program:
    sizes = {"img_size": 32, "depth": 2, "embed_dim": 48} if small else {}
    with device:
        model = timm.create_model("vit_base_patch16_224", **sizes)
    return classify(model, (4, 3, 32, 32) if small else (64, 3, 224, 224), device)
