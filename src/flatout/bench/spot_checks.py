"""A result of each family of kernels, for `flatout doctor` to compare with the reference path's.

A new compiler breaks the rare paths first, so sizes are odd, and tensors are strided, transposed
and unaligned.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from flatout import ops, optim, padding
from flatout.embedding import TTEmbeddingBag
from flatout.runtime.backend import Backend, backend
from flatout.sparse_coding import fista

Results = Iterator[Tensor]


@dataclass(frozen=True)
class SpotCheck:
    family: str
    run: Callable[[torch.device], Results]
    tolerance: float = 1e-5
    tensor_cores: bool = False

    def error(self, device: torch.device) -> float:
        """The largest relative error of the kernels' results. It is NaN if any of them is."""
        pairs = zip(self._on("triton", device), self._on("reference", device), strict=True)
        return torch.stack([(got - want).norm() / want.norm() for got, want in pairs]).max().item()

    def _on(self, path: Backend, device: torch.device) -> list[Tensor]:
        with torch.random.fork_rng(devices=[]), backend(path):
            torch.default_generator.manual_seed(0)
            return [result.detach().cpu().double() for result in self.run(device)]


def _random(device: torch.device, *shape: int) -> Tensor:
    """Drawn on the host, where the seed is."""
    return torch.randn(shape, device="cpu").to(device)


def _strided(device: torch.device) -> Tensor:
    return _random(device, 64, 192)[:, ::2]


def _gapped(device: torch.device) -> Tensor:
    """Unaligned, with no two dimensions that merge."""
    return _random(device, 9, 8, 19)[:, 1:, 2:]


def _scans(device: torch.device) -> Results:
    yield ops.cumsum(_strided(device), 0)
    yield ops.cumsum(_random(device, 30_001), 0)  # Several programs share the row.
    yield from ops.cummax(_gapped(device), 0)


def _reductions(device: torch.device) -> Results:
    yield ops.sum(_strided(device), 0)
    yield ops.mean(_gapped(device), (1, 2))
    yield from ops.max(_strided(device).t(), 0)


def _elementwise(device: torch.device) -> Results:
    yield ops.sin(_strided(device))
    yield ops.add(_random(device, 96, 64).half(), _strided(device).t())


def _index(device: torch.device) -> Results:
    picks = torch.tensor([8, -1, 0, 3], device=device)
    yield ops.index(_strided(device), picks)
    yield ops.index(_gapped(device), picks)


def _grid_sample(device: torch.device) -> Results:
    for channels, layout in ((3, torch.contiguous_format), (8, torch.channels_last)):
        image = _random(device, 1, channels, 9, 13).contiguous(memory_format=layout)
        grid = _random(device, 1, 6, 8, 2) / 2
        samples = ops.grid_sample(image.requires_grad_(), grid.requires_grad_())
        yield samples
        yield from torch.autograd.grad(samples, (image, grid), _random(device, *samples.shape))


def _moves(make: Any, params: list[Tensor], **settings: Any) -> Results:
    """How far two steps of an optimizer move its parameters."""
    starts = [param.clone() for param in params]
    optimizer = make([param.requires_grad_() for param in params], lr=0.1, **settings)
    for _ in range(2):
        for param in params:
            param.grad = _random(param.device, *param.shape)
        optimizer.step()
    return (param - start for param, start in zip(params, starts, strict=True))


def _fused_optimizers(device: torch.device) -> Results:
    params = [_random(device, 4100)[1:], _random(device, 7, 33).t(), _random(device, 64, 32)]
    return _moves(optim.AdamW, params, max_grad_norm=1.0)


def _matrix_optimizers(device: torch.device) -> Results:
    yield from _moves(optim.Muon, [_random(device, 67, 41).t(), _random(device, 41, 67)])
    yield from _moves(optim.PSGDKron, [_random(device, 35, 19)])


def _sparse_coding(device: torch.device) -> Results:
    for features, atoms in ((30, 70), (130, 260)):  # On chip, and in tiles.
        x, dictionary = _random(device, features, 5).t(), _random(device, atoms, features).t()
        yield fista(x, dictionary, lam=5.0, iterations=3).codes


def _embeddings(device: torch.device) -> Results:
    table = TTEmbeddingBag(1001, 24, rank=5, device="cpu").to(device)
    ids = torch.randint(1001, (66,), device="cpu").to(device)[::2]
    pooled = table(ids, torch.tensor([0, 5, 5, 20], device=device))
    yield pooled
    yield from torch.autograd.grad(pooled, list(table.parameters()), _random(device, 24, 4).t())


def _padded_products(device: torch.device) -> Results:
    left, right = _random(device, 131, 67).half(), _random(device, 259, 67).half().t()
    for choice in ("all", "staggered"):
        yield padding.mm(left, right, choice=choice)


# Tolerances are wider where operands are rounded to 16 bits.
SPOT_CHECKS = (
    SpotCheck("scans", _scans),
    SpotCheck("reductions", _reductions),
    SpotCheck("elementwise ops", _elementwise),
    SpotCheck("index", _index, tolerance=0),
    SpotCheck("grid_sample", _grid_sample),
    SpotCheck("fused optimizers", _fused_optimizers),
    SpotCheck("matrix optimizers", _matrix_optimizers, 2e-2, tensor_cores=True),
    SpotCheck("sparse coding", _sparse_coding, 5e-3, tensor_cores=True),
    SpotCheck("embeddings", _embeddings, 1e-4, tensor_cores=True),
    SpotCheck("padded products", _padded_products, 2e-3),
)
