"""A small call of each family of ops, and torch's function for it."""

import operator

import torch
from torch.nn import functional

IN_TORCH = {"index": operator.getitem, "softmax": torch.softmax} | {
    name: getattr(functional, name)
    for name in ("grid_sample", "layer_norm", "rms_norm", "interpolate")
}


def in_torch(name):
    return IN_TORCH.get(name) or getattr(torch, name)


def calls(device):
    """One call of each family, by name."""
    x = torch.rand(5, 6, device=device) + 1
    image, grid = torch.randn(1, 2, 4, 4, device=device), torch.rand(1, 3, 3, 2, device=device)
    return {
        "cumsum": (x, 0),
        "cumprod": (x, 0),
        "cummin": (x, 1),
        "sum": (x, 0),
        "max": (x, 1),
        "sqrt": (x.t(),),
        "add": (x, x[0].clone()),
        "index": (x, torch.tensor([1, -1], device=device)),
        "grid_sample": (image, grid, "bilinear", "zeros", False),
        "softmax": (x, 0),
        "layer_norm": (x, [6], x[0].clone()),
        "interpolate": (image, [5, 7], None, "bilinear"),
        "topk": (x, 2),
    }


NAMES = list(calls("cpu"))
