"""Mixed calls with changing shapes, from two threads on two streams, stay right and do not leak."""

import gc
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import flatout
from flatout import ops, optim, padding
from flatout.embedding import TTEmbeddingBag
from flatout.sparse_coding import fista


class Caller:
    """Each method makes one call at a random size, and returns its result and the right one."""

    def __init__(self, seed, device):
        self.device = device
        self.random = random.Random(seed)
        self.generator = torch.Generator(device).manual_seed(seed)
        self.stream = torch.cuda.Stream() if device.type == "cuda" else None
        self.dictionary = F.normalize(self.normal(96, 400), dim=0)
        self.bag = TTEmbeddingBag(4000, 64, rank=16, device=device)
        self.table = self.bag.full_weight().detach().double()
        self.worst = {}

    def normal(self, *shape):
        return torch.randn(shape, device=self.device, generator=self.generator)

    def size(self, most):
        # Odd sizes share one set of compiled kernels, so the time goes on calls, not compiling.
        return 2 * self.random.randrange(most // 4, most // 2) + 1

    def scan(self):
        x = self.normal(self.size(8000), 33)
        return ops.cumsum(x, 0), x.double().cumsum(0)

    def reduce(self):
        x = self.normal(self.size(4000), 129)
        return ops.sum(x, 0), x.double().sum(0)

    def product(self):
        a, b = self.normal(self.size(300), 65), self.normal(65, self.size(300))
        return padding.mm(a, b), a.double() @ b.double()

    def look_up(self):
        ids = torch.randint(4000, (self.size(100), 5), device=self.device, generator=self.generator)
        pooled = self.bag(ids)
        pooled.sum().backward()
        return pooled.detach(), self.table[ids].sum(1)

    def encode(self):
        x, settings = self.normal(self.size(60), 96), {"iterations": 5, "step": 0.05}
        codes = fista(x, self.dictionary, 0.1, precision="highest", **settings).codes
        with flatout.backend("reference"):
            return codes, fista(x.double(), self.dictionary.double(), 0.1, **settings).codes

    def step(self):
        weights = self.normal(self.size(5000))
        weights.grad = self.normal(len(weights))
        expected = weights.double() - 0.1 * weights.grad.sign()
        optim.AdamW([weights], lr=0.1, eps=1e-12, weight_decay=0).step()
        return weights, expected

    def run(self, calls):
        kinds = [self.scan, self.reduce, self.product, self.look_up, self.encode, self.step]
        with torch.cuda.stream(self.stream), flatout.backend("triton"):
            for kind in self.random.sample(kinds, len(kinds)) * (calls // len(kinds)):
                actual, expected = kind()
                # Kept on the device: a sync after each call would hide races between streams.
                error = (actual - expected).norm() / expected.norm()
                self.worst[kind.__name__] = error.maximum(self.worst.get(kind.__name__, error))

    def errors(self):
        return {name: error.item() for name, error in self.worst.items()}


def memory_in_use():
    torch.cuda.synchronize()
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return resident_pages * 4096, torch.cuda.memory_allocated()


def test_one_call_of_each_kind(device):
    caller = Caller(0, device)
    caller.size = lambda most: 17
    if caller.stream:
        torch.cuda.synchronize()
    caller.run(6)
    if caller.stream:
        torch.cuda.synchronize()
    assert all(error < 1e-4 for error in caller.errors().values()), caller.errors()
    assert len(caller.errors()) == 6


@pytest.mark.gpu
def test_ten_thousand_calls(device):
    callers = [Caller(seed, device) for seed in range(2)]
    torch.cuda.synchronize()
    # Each caller keeps its thread, since cuBLAS takes a workspace for each thread and stream.
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:

        def memory_after_half_the_calls():
            for run in first.submit(callers[0].run, 2502), second.submit(callers[1].run, 2502):
                run.result()
            return memory_in_use()

        host, on_device = memory_after_half_the_calls()  # Which fill the bounded caches.
        later_host, later_on_device = memory_after_half_the_calls()
    host_growth, device_growth = later_host - host, later_on_device - on_device
    print(f"growth: host {host_growth / 1e6:+.1f} MB, device {device_growth / 1e6:+.1f} MB")
    for caller in callers:
        assert all(error < 1e-4 for error in caller.errors().values()), caller.errors()
    assert host_growth < 32 << 20
    assert device_growth < 8 << 20
