import pytest
import torch

import flatout
from flatout.optim.linalg.packing import pack, packed_shape, unpack


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("side", [2, 3, 8, 63, 129])
def test_both_paths_pack_a_triangle_alike_and_lose_nothing(backend, device, side, dtype):
    upper = torch.randn(2, side, side, device=device).triu()
    packed, expected = torch.full((2, 2, *packed_shape(side)), torch.nan).to(device, dtype)
    pack(upper, packed)
    with flatout.backend("reference"):
        pack(upper, expected)
    assert torch.equal(packed, expected)
    assert torch.equal(unpack(packed, torch.float32), upper.to(dtype).float())
