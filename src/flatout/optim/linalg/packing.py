"""Upper triangles in half the room: the top rows, with the last corner folded into their gap."""

import torch
from torch import Tensor

from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.checks import KERNEL_FLOATS
from flatout.runtime.integers import ceil_div
from flatout.runtime.launch import Launch

_BLOCK = 64


def packed_shape(side: int) -> tuple[int, int]:
    return (side + 1) // 2, side + 1


def pack(upper: Tensor, packed: Tensor) -> None:
    if _run_kernel(upper, packed, packs=True):
        return
    half = packed.shape[1]
    rest = upper.shape[1] - half
    packed[:, :, 1:] = upper[:, :half]
    packed[:, :, 0] = 0
    packed[:, :rest, :rest] += upper[:, half:, half:].mT


def unpack(packed: Tensor, dtype: torch.dtype) -> Tensor:
    count, half, side = len(packed), packed.shape[1], packed.shape[2] - 1
    upper = packed.new_empty((count, side, side), dtype=dtype)
    if _run_kernel(upper, packed, packs=False):
        return upper
    upper[:, :half] = packed[:, :, 1:]
    upper[:, half:, half:] = packed[:, : side - half, : side - half].mT
    return upper.triu_()


def _run_kernel(upper: Tensor, packed: Tensor, *, packs: bool) -> bool:
    suit = (each.dtype in KERNEL_FLOATS and each.is_contiguous() for each in (upper, packed))
    if not (all(suit) and use_kernel(upper, "matrix")):
        return False
    count, side, _ = upper.shape
    _launch(packs)(upper, packed, side, grid=(count * ceil_div(side, _BLOCK) ** 2,))
    return True


@cached
def _launch(packs: bool) -> Launch:
    from flatout.optim.linalg.triangular_kernels import fold_kernel

    return Launch(fold_kernel, PACKS=packs, BLOCK=_BLOCK, num_warps=8)
