"""Inputs on which matrix optimizers are tested."""

import math

import torch

from flatout.optim.linalg.newton_schulz import schedule

MUONS = ["Muon", "MuonAdamW", "MuonLaProp", "Scion"]
SOAPS = ["SOAP", "SOLP", "SOAPNAdam", "SOAPAdEMAMix", "KLSOAP", "KLShampoo"]
SOAPS += [f"Heavy{name}" for name in SOAPS]
PSGDS = ["PSGDKron", "PSGDPRO", "QSGD", "LATHER", "PSGDLRA"]
# HeavyBall has none of these.
NEWER_MUONS = ["NorMuon", "Dion", "HyperBallMuon", "SOAPMuon"]
NEWER_SOAPS = ["HyperBallSOAP", "HyperBallKLSOAP"]


def with_spectrum(rows, columns, condition):
    """A random matrix whose singular values fall geometrically from 1 to 1 / `condition`."""
    left, _, right = torch.linalg.svd(torch.randn(rows, columns).double(), full_matrices=False)
    return (left * torch.logspace(0, -math.log10(condition), min(rows, columns)) @ right).float()


def through_singular_values(x, coefficients="jordan", steps=5):
    """The iteration's exact result, found without iterating on matrices."""
    left, values, right = torch.linalg.svd(x.cpu().double(), full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True)
    for a, b, c in schedule(coefficients, steps):
        values = a * values + b * values**3 + c * values**5
    return left * values[..., None, :] @ right


def make_params(shapes, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    values = (0.1 * torch.randn(shape, generator=generator) for shape in shapes)
    return [torch.nn.Parameter(value.to(device, dtype)) for value in values]


def take_steps(optimizer, params, steps, seed=1):
    """Steps on random gradients, which are the same for every device and dtype."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator).to(param)
        optimizer.step()


def flattened(params):
    return torch.cat([param.detach().flatten() for param in params])


def moved(make, shapes, device, *, steps=4, dtype=torch.float32, **settings):
    """How far `make(params, **settings)` takes the parameters, as one vector."""
    params = make_params(shapes, device, dtype)
    start = flattened(params)
    take_steps(make(params, **settings), params, steps)
    return flattened(params).double() - start.double()
