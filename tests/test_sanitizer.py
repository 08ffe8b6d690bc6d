"""Each family of kernels, at ragged sizes, under compute-sanitizer's check of memory accesses."""

import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import torch

import flatout
from flatout import ops, optim, padding
from flatout.embedding import EmbeddingBagCollection, EmbeddingBagConfig, TTEmbeddingBag
from flatout.runtime.graphs import Replay
from flatout.sparse_coding import fista, omp


def take_steps(make, shapes, **settings):
    params = [torch.randn(shape, requires_grad=True) for shape in shapes]
    optimizer = make(params, **settings)
    for _ in range(3):
        for param in params:
            param.grad = torch.randn_like(param)
        optimizer.step()


def elementwise_optimizers():
    shapes = [(1,), (33, 7), (4099,)]
    take_steps(optim.AdamW, shapes, max_grad_norm=1.0)
    take_steps(optim.AdamW, shapes, param_ecc="bf16+8", state_dtype=torch.int8)


def matrix_optimizers():
    for make in (optim.Muon, optim.SOAP, optim.PSGDKron):
        take_steps(make, [(67, 141)] * 2, cuda_graphs=False)


def sparse_coding():
    for features, atoms, settings in [
        (130, 700, {}),
        (130, 700, {"tol": 0.1}),
        (200, 130, {"precision": "highest"}),
        (30, 70, {"tol": 0.1}),
        (130, 8300, {"tol": 0.1}),
    ]:
        fista(torch.randn(37, features), torch.randn(features, atoms), 10.0, 30, **settings)
    omp(torch.randn(37, 130), torch.randn(130, 700), 9)


def embeddings():
    ids, offsets = torch.randint(1001, (333,)), torch.tensor([0, 5, 5, 200])
    ids[0], ids[-1] = 0, 1000  # Only the last id reaches the end of the first core.
    bag = TTEmbeddingBag(1001, 24, 5, fused_optimizer="adagrad", cache_size=9)
    bag(ids, offsets).sum().backward()
    bag.populate_cache()
    bag(ids, offsets).sum().backward()
    TTEmbeddingBag(1001, 24, 17)(ids.repeat(200), offsets).sum().backward()  # By prefix.
    configs = [
        EmbeddingBagConfig(1001, 24, "a", rank=2),
        EmbeddingBagConfig(1001, 24, "b", rank="dense"),
    ]
    tables = EmbeddingBagCollection(configs, budget=100_000, fused_optimizer="adam")
    for _ in range(2):
        tables(ids, torch.tensor([5, 0, 195, 133])).values().sum().backward()


def layout_aware_ops():
    x = torch.randn(1031, 517)
    ops.cumsum(x, 0)
    ops.cummin(x.view(-1), 0)
    ops.max(x, 0)
    ops.sum(x, 1)
    ops.add(x, torch.randn(517, 1031).t())
    ops.index(x, torch.tensor([1030, -1031, 7]))
    x.requires_grad_()
    ops.cumprod(x, 1).sum().backward()
    ops.logcumsumexp(x[:37], 0).sum().backward()
    ops.index(x, torch.randint(-1031, 1031, (515,))).sum().backward()
    image = torch.randn(2, 17, 131, 257, requires_grad=True)
    grid = torch.randn(2, 129, 255, 2, requires_grad=True)
    ops.grid_sample(image, grid, "bicubic").sum().backward()
    for each in (grid, grid / 1000):  # Scattered, and smooth.
        ops.grid_sample(image[:, -3:], each)


def layers():
    def differentiate(op, shape, *arguments, **options):
        op(torch.randn(shape, requires_grad=True), *arguments, **options).sum().backward()

    for shape in ((1031, 517), (3, 70_001)):  # Lanes that registers hold, and longer ones.
        differentiate(ops.log_softmax, shape, 1)
        differentiate(ops.cross_entropy, shape, torch.full(shape[:1], shape[1] - 1))
        ops.topk(torch.randn(shape), 37)
    differentiate(ops.layer_norm, (1031, 517), [517], torch.randn(517, requires_grad=True))
    differentiate(ops.group_norm, (3, 18, 31, 33), 3)
    differentiate(ops.interpolate, (3, 18, 31, 33), (65, 71), mode="bilinear")
    ops.median(torch.randn(1031, 517), 0)
    ids = torch.randint(1031, (5003,)).index_fill(0, torch.arange(999), 1030)
    ops.index_add(torch.randn(1031, 67), 0, ids, torch.randn(5003, 67))


def padded_products():
    a, b = torch.randn(131, 67).half(), torch.randn(259, 67).half().t()
    for choice in ("all", "layout", "staggered"):
        padding.mm(a, b, choice=choice)


FAMILIES = [
    elementwise_optimizers,
    matrix_optimizers,
    sparse_coding,
    embeddings,
    layout_aware_ops,
    layers,
    padded_products,
]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("family", FAMILIES)
def test_no_kernel_strays_out_of_its_tensors(family):
    options = ["--error-exitcode=1", "--target-processes=application-only"]
    options += ["--report-api-errors=no"]  # Triton 3.9 tries a setting that older drivers refuse.
    done = subprocess.run(
        ["compute-sanitizer", *options, sys.executable, __file__, family.__name__],
        # The allocator's cache would hide an access past the end of a tensor.
        env=os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
        capture_output=True,
        text=True,
    )
    if "Device not supported" in done.stdout:
        pytest.skip("compute-sanitizer cannot attach to this device")
    assert done.returncode == 0, done.stdout[:2000] + done.stderr[-2000:]
    assert "ERROR SUMMARY: 0 errors" in done.stdout


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.manual_seed(0)
    # Without that cache, nothing can be captured in a graph.
    with (
        flatout.backend("triton"),
        mock.patch.object(Replay, "__call__", lambda replay: replay._work()),
    ):
        globals()[sys.argv[1]]()
    torch.cuda.synchronize()
