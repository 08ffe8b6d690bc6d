import torch

from flatout import optim
from flatout.optim.linalg.factorizations import invert_upper, shifted_power_step
from flatout.optim.linalg.products import multiply_axes
from flatout.optim.matrix import probes


def every_kernel():
    optim.orthogonalize(torch.zeros(2, 256, 64, dtype=torch.float16))
    stack = torch.zeros(2, 256, 256)
    shifted_power_step(stack, stack, 1e-8)
    invert_upper(stack)
    multiply_axes(stack.clone(), {0: stack, 1: stack})
    probes.dampen(stack, probes.Draws(*torch.zeros(2, 2, dtype=torch.int32)), 1e-9)


def test_kernels_compile_ahead_of_time(compile_ahead):
    kernels = compile_ahead(every_kernel)
    products = [kernel for kernel in kernels if kernel.name == "product_kernel"]
    assert len({kernel.name for kernel in kernels}) == 10
    assert all(kernel.has_wide_loads for kernel in kernels)
    for kernel in products:
        assert "wgmma" in kernel.ptx
        assert not kernel.spilled_bytes
        assert 2 * kernel.shared_memory_bytes < 227 << 10, (
            "two programs must share a multiprocessor"
        )
