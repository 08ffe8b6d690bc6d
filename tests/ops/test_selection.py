import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from flatout import ops
from support.ops_tensors import FLOATS, INF, NAN, dims_of, shapes, tensors

pytestmark = pytest.mark.usefixtures("kernels")
DTYPES = (*FLOATS, torch.int32, torch.int8, torch.uint8)


def assert_selects_like_torch(name, x, *arguments, dim, **options):
    values, indices = getattr(ops, name)(x, *arguments, dim, **options)
    expected = getattr(torch, name)(x.cpu().contiguous(), *arguments, dim, **options).values
    same = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(values.cpu(), expected, **same)
    torch.testing.assert_close(x.gather(dim, indices), values, **same)
    assert indices.sort(dim).values.diff(dim=dim).all(), "an element was taken twice"


@pytest.mark.parametrize("name", ["topk", "kthvalue", "median"])
@given(data=st.data())
def test_any_layout_with_ties_and_wild_values(device, name, data):
    x = data.draw(tensors(device, data.draw(shapes(1)), DTYPES))
    dim = data.draw(dims_of(x))
    k = [] if name == "median" else [data.draw(st.integers(1, x.shape[dim]))]
    options = {"largest": data.draw(st.booleans())} if name == "topk" else {"keepdim": True}
    assert_selects_like_torch(name, x, *k, dim=dim, **options)


@pytest.mark.parametrize("largest", [True, False])
@pytest.mark.parametrize(
    ("length", "k"), [(256, 8), (2048, 128), (4000, 100), (9001, 50), (32768, 1)]
)
def test_the_top_of_long_rows(device, length, k, largest):
    x = torch.randn(5, length, device=device)
    x[1], x[2] = x[1].round(), x[2].sort().values
    x[3], x[4, :-3] = NAN if not largest else -INF, NAN
    assert_selects_like_torch("topk", x, k, dim=1, largest=largest)


def test_the_top_of_long_columns(device):
    assert_selects_like_torch("topk", torch.randn(3001, 3, device=device).bfloat16(), 5, dim=0)


@pytest.mark.parametrize("length", [8192, 16385])
def test_the_middle_of_long_rows(device, length):
    x = torch.randn(3, length, device=device)
    x[1], x[2, 77] = x[1].round(), NAN
    assert_selects_like_torch("median", x, dim=1, keepdim=True)
    assert_selects_like_torch("kthvalue", x, length - 9, dim=1, keepdim=True)


@pytest.mark.quick
def test_the_extremes_of_int32(device):
    x = torch.tensor(
        [2**31 - 1, -(2**31), 0, -(2**31), 2**31 - 1], dtype=torch.int32, device=device
    )
    for k in range(1, 6):
        assert_selects_like_torch("kthvalue", x, k, dim=0, keepdim=True)
        assert_selects_like_torch("topk", x, k, dim=0, largest=k % 2 == 0)
