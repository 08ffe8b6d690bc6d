"""`clip_grad_norm_` as two launches, however many gradients there are."""

import functools
import math
import threading
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from flatout.optim.executor.formats import has_strides, walking_strides
from flatout.runtime.backend import current_backend, use_kernel
from flatout.runtime.cache import cached_up_to
from flatout.runtime.checks import check_tensor
from flatout.runtime.device import device_facts, is_capturing, stream_id
from flatout.runtime.dispatch import is_dense, is_ordinary
from flatout.runtime.faults import raise_pending_fault
from flatout.runtime.integers import ceil_div, next_power_of_2
from flatout.runtime.launch import Launch
from flatout.runtime.layouts import LayoutGuard, increment_versions, packed

_DTYPES = {torch.float32: "float32", torch.bfloat16: "bfloat16", torch.float16: "float16"}
_BLOCK_BYTES = 16384
_WARPS = 8
_PROGRAMS_PER_MULTIPROCESSOR = 8
_VARIANTS = 4  # Of lists that have the same length and start alike.
# A plan costs more than torch's whole call. So where the set of gradients keeps changing, as among
# experts, plans are made only as fast as calls earn them.
_MOST_CREDIT, _EARNED_BY_A_HIT, _EARNED_BY_A_MISS = 16.0, 0.25, 0.005
_credit = _MOST_CREDIT


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale gradients in place by min(1, `max_norm` / (norm + 1e-6)), as torch's function does.

    On a GPU it reads the gradients once, and writes them only if they must shrink, with no sync.
    The kernels take the 2-norm and the ∞-norm of dense float32, bfloat16 and float16 gradients on
    one device. Any other call, and one with `error_if_nonfinite`, is torch's.

    Args:
        parameters: A tensor or several. Those without a gradient are passed over.
        max_norm: The largest norm to leave.
        norm_type: The norm's order, which may be `"inf"`.
        error_if_nonfinite: Raise `RuntimeError`, and change nothing, if the norm is not finite.
        foreach: As in torch, for the calls that are left to it.

    Returns:
        The norm of all gradients as one vector, before they were scaled.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    try:
        grads = [param.grad for param in params if param.grad is not None]
    except AttributeError:
        for param in params:
            check_tensor("a parameter", param)
        raise
    max_norm, norm_type = float(max_norm), float(norm_type)
    if not torch.compiler.is_compiling():
        raise_pending_fault()
        norm = clip_with_kernels(grads, max_norm, norm_type, error_if_nonfinite)
        if isinstance(norm, Tensor):
            return norm
    norm = torch.nn.utils.get_total_norm(grads, norm_type, error_if_nonfinite, foreach)
    torch.nn.utils.clip_grads_with_norm_(params, max_norm, norm, foreach)
    return norm


def clip_with_kernels(
    grads: list[Tensor], max_norm: float, norm_type: float, error_if_nonfinite: bool
) -> Tensor | str:
    """Returns the norm; or, with nothing done, why the kernels cannot take these."""
    global _credit
    if not grads:
        return "there are no gradients"
    if error_if_nonfinite or norm_type not in (2, math.inf):
        return "there are kernels for the 2-norm and the ∞-norm, without error_if_nonfinite"
    first = grads[0]
    if not is_ordinary(first):
        return "the gradients are sharded, sparse or traced"
    if not use_kernel(first, "optim"):
        return "there are no kernels for this device or dtype"

    device = first.device
    # A graph writes the tables again on each replay, so it shares them with no other call.
    plans = (
        []
        if is_capturing(device)
        else _plans(
            (stream_id(device), threading.get_ident(), current_backend()),
            (len(grads), first.shape, norm_type),
        )
    )
    for plan in plans:
        if addresses := plan.guard.addresses(grads):
            _credit = min(_credit + _EARNED_BY_A_HIT, _MOST_CREDIT)
            return plan.run(grads, addresses, max_norm)
    if _credit < 1 and current_backend() == "auto":
        _credit += _EARNED_BY_A_MISS
        return "the set of gradients keeps changing"
    if refusal := _refusal(grads):
        return refusal
    _credit = max(_credit - 1, 0)
    with torch.inference_mode(False):
        plan = _Plan(grads, largest=norm_type == math.inf)
    plans[:] = [plan, *plans][:_VARIANTS]
    return plan.run(grads, packed(map(Tensor.data_ptr, grads)), max_norm)


@cached_up_to(32)
def _plans(*_: Any) -> list["_Plan"]:
    return []


def _refusal(grads: list[Tensor]) -> str | None:
    device = grads[0].device
    for grad in grads:
        if not is_dense(grad) or grad.is_neg():
            return "the gradients are sharded, sparse or traced"
        if grad.device != device or grad.dtype not in _DTYPES:
            return "the gradients are on several devices, or one has a dtype without a kernel"
        if not grad.is_contiguous() and not has_strides(
            grad, walking_strides(grad, row_major=False)
        ):
            return "a gradient has gaps in its memory"
    addresses = [grad.data_ptr() for grad in grads if grad.numel()]
    if not addresses or len(set(addresses)) < len(addresses):
        return "the gradients are empty, or one is listed twice"
    return None


class _Plan:
    """The tables and launches for gradients of given layouts. It keeps none of them alive."""

    def __init__(self, grads: list[Tensor], *, largest: bool) -> None:
        import triton.language as tl

        from flatout.optim import clipping_kernels as kernels

        self.guard = LayoutGuard(grads)
        self._device = device = grads[0].device
        self._addresses, self._address_table = b"", torch.empty(0, device=device)
        dtypes = list(dict.fromkeys(grad.dtype for grad in grads))
        self._dtype = functools.reduce(torch.promote_types, dtypes)

        most = device_facts(device).multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR
        shares = []
        for dtype in dtypes:
            block = _BLOCK_BYTES // dtype.itemsize
            lengths = [grad.numel() * (grad.dtype is dtype) for grad in grads]
            if any(lengths):
                shares.append((dtype, block, _block_table(lengths, block, device)))
        partials = sum(min(len(table), most) for *_, table in shares)
        self._partials = torch.empty(partials, dtype=torch.float32, device=device)
        all_partials = {"partials": partials, "PARTIALS": next_power_of_2(most * len(shares))}

        self._passes, first = [], 0
        for dtype, block, table in shares:
            grid = (min(len(table), most),)
            fixed = {"DTYPE": getattr(tl, _DTYPES[dtype]), "LARGEST": largest, "BLOCK": block}
            fixed |= {"blocks": len(table), "num_warps": _WARPS}
            measure = Launch(kernels.partial_norms_kernel, grid, first_partial=first, **fixed)
            scale = Launch(kernels.scale_kernel, grid, **all_partials, **fixed)
            self._passes.append((table, measure, scale))
            first += grid[0]

    def run(self, grads: list[Tensor], addresses: bytes, max_norm: float) -> Tensor:
        if addresses != self._addresses:
            self._addresses, self._address_table = addresses, _upload(addresses, self._device)
        norm = torch.empty((), dtype=self._dtype, device=self._device)
        for table, measure, _ in self._passes:
            measure.run((self._address_table, table, self._partials))
        for table, _, scale in self._passes:
            scale.run((self._address_table, table, self._partials, norm), max_norm)
        increment_versions(grads)
        return norm


def _block_table(lengths: list[int], block: int, device: torch.device) -> Tensor:
    """For each block: its gradient, its position among that one's blocks, and its length."""
    blocks = torch.arange(sum(ceil_div(length, block) for length in lengths), device=device)
    sizes = _upload(packed(lengths), device)
    counts = (sizes + block - 1) // block
    ends = counts.cumsum(0)
    rows = torch.searchsorted(ends, blocks, right=True)
    positions = blocks - (ends - counts)[rows]
    return torch.stack(
        [rows, positions, (sizes[rows] - positions * block).clamp(max=block)], 1
    ).int()


def _upload(words: bytes, device: torch.device) -> Tensor:
    from flatout.optim.executor.fused import upload  # It loads Triton.

    return upload(torch.frombuffer(bytearray(words), dtype=torch.int64), device)
