from unittest import mock

import pytest
import torch
import triton

from flatout import ops
from flatout.ops.indexing import api as indexing


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def scan_columns():
    ops.cumsum(torch.empty(8192, 8192), 0)


def scan_one_odd_row_with_indices():
    ops.cummin(half(1_000_001), 0)


def scan_long_rows_and_tall_columns():
    ops.cumsum(torch.empty(2**26), 0)
    ops.logcumsumexp(torch.empty(16, 2**22), 1)
    ops.cumsum(torch.empty(2**18, 256), 0)
    ops.cummin(torch.empty(8191, 8193), 1)


def scan_a_middle_dimension_with_indices():
    ops.cummax(torch.empty(2, 257, 5000), 1)
    if not triton.__version__.startswith("3.6."):  # Which spills 32 bytes, and is faster for it.
        ops.cummin(half(2, 257, 5000), 1)


def differentiate_short_scans():
    for scan, dim in ((ops.cumprod, 0), (ops.logcumsumexp, 1)):
        totals = scan(half(100, 2048).requires_grad_(), dim)
        totals.backward(torch.empty_like(totals))


def reduce_odd_rows():
    ops.max(half(1023, 8193), 1)


def add_transposed():
    ops.add(half(5000, 5000), half(5000, 5000).t())


def gather_rows():
    ops.index(half(11, 500, 500), [1, 2, 3])


def sample_and_differentiate():
    image = torch.empty(4, 16, 256, 256, requires_grad=True)
    grid = torch.empty(4, 256, 256, 2, requires_grad=True)
    samples = ops.grid_sample(image, grid, padding_mode="reflection")
    samples.backward(torch.empty_like(samples))


def differentiate(op, x, *arguments, **options):
    result = op(x.requires_grad_(), *arguments, **options)
    result.backward(torch.empty_like(result))


def take_softmaxes():
    differentiate(ops.softmax, half(2048, 4096), 1)
    differentiate(ops.log_softmax, half(8192, 1024), 0)
    differentiate(ops.cross_entropy, half(256, 50257), torch.zeros(256, dtype=torch.int64))


def normalize():
    differentiate(ops.layer_norm, half(8192, 768), [768], half(768).requires_grad_(), half(768))
    images = half(16, 256, 56, 56).to(memory_format=torch.channels_last)
    differentiate(ops.batch_norm, images, None, None, training=True)


def resize():
    images = half(4, 64, 64, 64).to(memory_format=torch.channels_last)
    differentiate(ops.interpolate, images, scale_factor=2, mode="bilinear")


def select():
    ops.topk(torch.empty(256, 32768), 64)
    ops.median(torch.empty(256, 8192), 1)


def add_rows():
    ops.index_add(half(5000, 128), 0, torch.zeros(2**16, dtype=torch.int64), half(2**16, 128))


@pytest.mark.parametrize("program", [take_softmaxes, normalize, resize, select, add_rows])
def test_the_kernels_of_layers_do_not_spill(compile_ahead, program):
    kernels = compile_ahead(program)
    assert any(kernel.has_wide_loads for kernel in kernels)
    assert not [kernel for kernel in kernels if kernel.spilled_bytes]


def scale_by_many_numbers():
    for number in (1, 16, 0, -3):
        ops.mul(torch.empty(4096, dtype=torch.int32), number)
        ops.add(torch.empty(4096), number / 2, alpha=number + 0.5)


def scan_and_reduce_many_lengths():
    for length in (4097, 4999, 6001, 8191):  # Of one alignment, and longer than two tiles.
        ops.cumsum(torch.empty(length), 0)
        ops.sum(torch.empty(length + 5000), 0)


def take_one_strided_step():
    x = torch.empty(6, dtype=torch.uint8).as_strided((1, 5, 3, 8), (3, 0, 1, 0))
    ops.cummax(x, 0)
    ops.max(x, 0)


def gather_by_device_indices(dtype, accelerated):
    x, indices = torch.empty(50, 64, dtype=dtype), torch.zeros(20, dtype=torch.int64)
    with mock.patch("flatout.ops.indexing.plan.is_on_host", return_value=False):
        if accelerated:
            indexing.REPLACEMENTS["index.Tensor"](x, [indices])
        else:
            ops.index(x, indices)


@pytest.mark.parametrize(
    ("dtype", "accelerated", "asserts"),
    [(torch.float32, False, False), (torch.float32, True, True), (torch.int32, False, True)],
)
def test_a_gather_asserts_where_nan_cannot_stand_in(compile_ahead, dtype, accelerated, asserts):
    (kernel,) = compile_ahead(gather_by_device_indices, dtype, accelerated)
    assert ("__assertfail" in kernel.ptx) == asserts


def walk_strided_columns():
    x = torch.empty(4096, 8192)[:, ::2]
    ops.sin(x)
    ops.index(x, [1, 2, 3])


def test_threads_lie_along_strided_columns(compile_ahead):
    """Otherwise each tile would cross between threads, through shared memory."""
    assert [kernel.shared_memory_bytes for kernel in compile_ahead(walk_strided_columns)] == [0, 0]


def test_short_scans_have_a_kernel_for_their_gradients(compile_ahead):
    kernels = [x for x in compile_ahead(differentiate_short_scans) if x.name == "gradient_kernel"]
    assert [kernel.spilled_bytes for kernel in kernels] == [0, 0]


def test_a_tile_that_is_one_element_long_compiles(compile_ahead):
    assert len(compile_ahead(take_one_strided_step)) == 2


@pytest.mark.parametrize("program", [scale_by_many_numbers, scan_and_reduce_many_lengths])
def test_another_number_or_a_like_length_needs_no_other_kernel(compile_ahead, program):
    assert len(compile_ahead(program)) == 2


@pytest.mark.parametrize(
    "program",
    [
        scan_columns,
        scan_one_odd_row_with_indices,
        scan_long_rows_and_tall_columns,
        scan_a_middle_dimension_with_indices,
        reduce_odd_rows,
        add_transposed,
        gather_rows,
        sample_and_differentiate,
    ],
)
def test_ahead_of_time_kernels_load_wide_and_do_not_spill(compile_ahead, program):
    for kernel in compile_ahead(program):
        assert kernel.has_wide_loads, kernel
        assert not kernel.spilled_bytes, kernel
