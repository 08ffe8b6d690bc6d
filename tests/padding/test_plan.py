import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flatout.padding.plan import Resize

LAYOUTS = {
    "row-major": lambda x: x.contiguous(),
    "column-major": lambda x: x.mT.contiguous().mT,
    "sliced": lambda x: torch.cat([x, x], -1)[..., 1 : 1 + x.shape[-1]],
    "stepped": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "expanded": lambda x: x[..., :1, :].expand(x.shape),
}


def resized(source, rows, columns):
    return torch.nn.functional.pad(
        source, (0, columns - source.shape[-1], 0, rows - source.shape[-2])
    )


def check(source, rows, columns, transposed=False, use_kernel=True):
    target = Resize(source, rows, columns, transposed=transposed, use_kernel=use_kernel)(source)
    assert torch.equal(target, resized(source, rows, columns))
    assert (target.mT if transposed else target).is_contiguous()


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("use_kernel", [False, True])
@given(
    batch=st.sampled_from([(), (), (1,), (3,)]),
    shape=st.tuples(st.integers(1, 90), st.integers(1, 90)),
    growth=st.tuples(st.integers(-7, 7), st.integers(-7, 7)),
    transposed=st.booleans(),
)
def test_any_layout_is_padded_or_trimmed(
    device, layout, use_kernel, batch, shape, growth, transposed
):
    source = LAYOUTS[layout](torch.randn(*batch, *shape, device=device).bfloat16())
    rows, columns = (max(length + more, 1) for length, more in zip(shape, growth, strict=True))
    check(source, rows, columns, transposed, use_kernel)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("shape", "target"),
    [
        ((3, 5001), (8, 5056)),
        ((3, 5056), (3, 5001)),
        ((3, 2047), (3, 2048)),
        ((9, 1023), (9, 1024)),
    ],
)
def test_rows_around_and_past_a_block(device, dtype, shape, target):
    source = torch.randn(2, *shape, device=device, dtype=dtype)
    for each in (source, source[1], source[:, :-1]):
        check(each, *target)


@pytest.mark.gpu
def test_every_short_row_length_is_divided_exactly(device):
    values = torch.randn(70 * 2056, device=device).bfloat16()
    for columns in range(1, 2050):
        check(values.view(70, 2056)[:, : columns + 1], 70, columns)


@pytest.mark.gpu
@pytest.mark.parametrize("transposed", [False, True])
def test_past_two_billion_elements(device, transposed):
    source = torch.empty(43_000, 50_001, device=device, dtype=torch.float16)
    source[-9:].normal_()
    target = Resize(source, 43_000, 50_008, transposed=transposed, use_kernel=True)(source)
    assert torch.equal(target[-9:], resized(source[-9:], 9, 50_008))
    del source, target
    torch.cuda.empty_cache()


def pad_in_every_way():
    for columns in (101, 5001):
        source = torch.empty(512, columns, dtype=torch.bfloat16)
        Resize(source, 512, columns + 3, use_kernel=True)(source)
    Resize(source.view(2, 256, -1), 264, columns, use_kernel=True)(source)
    Resize(source, 512, columns, transposed=True, use_kernel=True)(source)


def test_ahead_of_time_copies_store_wide_and_do_not_spill(compile_ahead):
    kernels = compile_ahead(pad_in_every_way)
    assert {kernel.name for kernel in kernels} == {"repitch_kernel", "retile_kernel"}
    for kernel in kernels:
        assert "st.global.v4" in kernel.ptx
        assert not kernel.spilled_bytes
