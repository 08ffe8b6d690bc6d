"""Products of stacks of matrices, which use symmetry and triangles to skip half the work.

Some work along one axis of a stack of tensors `[count, *shape]`. Axes are numbered within `shape`,
and a factor is a matrix `[count, side, side]`, or the diagonal `[count, side]` of one.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from flatout.runtime.backend import use_kernel
from flatout.runtime.cache import cached
from flatout.runtime.device import DeviceFacts
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.launch import Launch
from flatout.runtime.precision import wide_dtype, working_dtype
from flatout.runtime.tuning import Setting

Triangle = Literal["upper", "lower"] | None

_TRANSPOSED: dict[Triangle, Triangle] = {None: None, "upper": "lower", "lower": "upper"}
_PART_OF_ROW: dict[Triangle, int] = {None: 0, "upper": 1, "lower": 2}
_SPLIT_BLOCK = 64
_NORM_BLOCK = {"BLOCK_ROWS": 32, "BLOCK_COLUMNS": 256}
# A Gram matrix of one tile gets a single program, so a long sum is cut into this many elements.
_SUM_LENGTH = 4096
_ONE_TILE = 128
_SMALL = 1024
_SLIVER = 8


class Tiling(NamedTuple):
    block: int
    depth: int
    warps: int
    stages: int


def _safe_tiling(card: DeviceFacts) -> Tiling:
    """Two programs share a multiprocessor, so that one's epilogue hides behind the other's work.

    Without bulk copies, four warps have too few registers for their addresses.
    """
    return Tiling(128, 64, warps=8, stages=3 if card.shared_memory_bytes > 128 << 10 else 2)


_TILINGS = [Tiling(128, 64, warps, stages) for warps in (4, 8) for stages in (2, 3)]
SMALL_TILING = Setting("matrix.small", [*_TILINGS, Tiling(64, 64, 4, 3)], _safe_tiling)
LARGE_TILING = Setting("matrix.large", _TILINGS, _safe_tiling)


class _Layout(NamedTuple):
    """The kernel's arguments that follow from shapes."""

    out_strides: tuple[int, ...]
    addend_strides: tuple[int, ...]
    rows: int
    columns: int
    depth: int
    left_part: int = 0
    right_part: int = 0
    symmetric: int = 0
    has_weights: int = 0
    keep_finite: int = 0
    SPLIT: bool = True
    SPLITS_RESULT: bool = False
    LEFT_INNER_FIRST: bool = False
    RIGHT_INNER_FIRST: bool = False


def product(
    left: Tensor,
    right: Tensor,
    *,
    out: Tensor | None = None,
    alpha: float = 1.0,
    weights: Tensor | None = None,
    addend: Tensor | None = None,
    beta: float = 1.0,
    diagonal: float = 0.0,
    symmetric: bool = False,
    triangles: tuple[Triangle, Triangle] = (None, None),
    keep_finite: bool = False,
) -> Tensor:
    """`alpha·weights·left·right + beta·addend + diagonal·I` for stacks `[count, rows, columns]`.

    On the kernel path an fp32 product is three bf16 products, good to about 1e-5, whatever
    torch's TF32 switch says. fp16 operands must come from `empty_padded`.

    Args:
        out: May be `addend`, or an operand unless those are fp16. One of its matrix axes must be
            contiguous, and the same one of `addend`.
        weights: An fp32 factor for each matrix. Where it is zero, `out` keeps what it held.
        symmetric: The caller knows the result to be symmetric, so one triangle is mirrored.
        triangles: Read only this triangle of each operand, and take the rest for zeros.
        keep_finite: Entries that overflow take the addend's value.
    """
    _, rows, depth = left.shape
    columns = right.shape[2]
    if not use_kernel(left, "matrix") or _is_sliver(left, columns):
        result = _masked(left, triangles[0]).bmm(_masked(right, triangles[1]))
        if alpha != 1:
            result *= alpha
        if weights is not None:
            result *= weights[:, None, None]
        if diagonal:
            result.diagonal(dim1=1, dim2=2).add_(diagonal)
        if addend is not None:
            result.add_(addend, alpha=beta)
            result = result.where(result.isfinite(), addend) if keep_finite else result
        if out is None:
            if weights is None and left.dtype != torch.float16:  # No rows to keep, or to pad.
                return result
            out = empty_padded(left, rows, columns)
        return out.copy_(result if weights is None else result.where(_nonzero(weights), out))

    if out is None:
        out = empty_padded(left, rows, columns)
    is_plain = not (symmetric or diagonal or any(triangles)) and addend is None and weights is None
    if is_plain and out.dtype == left.dtype == torch.float16 and not (rows | depth | columns) % 8:
        # 737 TFLOP/s against the kernel's 650 (H200, 2048³), but slow on unaligned sizes.
        return out.baddbmm_(left, right, beta=0, alpha=alpha)

    # The kernel multiplies rows of one operand by rows of the other, and writes along rows.
    target, operands = out, [(left, triangles[0]), (right.mT, _TRANSPOSED[triangles[1]])]
    if out.stride(2) != 1 and columns > 1:
        target, operands, rows, columns = out.mT, operands[::-1], columns, rows
        addend = None if addend is None else addend.mT
    (first, first_triangle), (second, second_triangle) = operands
    split = left.dtype == torch.float32
    tiling = _tiling(rows, columns, left.device)
    is_gram = first_triangle == second_triangle and first.is_set_to(second)
    if split:
        first = _split(first, first_triangle, weights, tiling)
    if is_gram:
        second = first
    elif split:
        second = _split(second, second_triangle, weights, tiling)

    layout = _Layout(
        out_strides=target.stride()[:2],
        addend_strides=(target if addend is None else addend).stride()[:2],
        rows=rows,
        columns=columns,
        depth=depth,
        left_part=_PART_OF_ROW[first_triangle],
        right_part=_PART_OF_ROW[second_triangle],
        symmetric=int(symmetric),
        has_weights=int(weights is not None),
        keep_finite=int(keep_finite),
        SPLIT=split,
        LEFT_INNER_FIRST=first.stride(2) != 1,
        RIGHT_INNER_FIRST=second.stride(2) != 1,
    )
    scalars = (float(alpha), 0.0 if addend is None else float(beta), float(diagonal))
    _multiply(target, first, second, tiling, layout, addend, weights, scalars)
    return out


def empty_padded(like: Tensor, rows: int, columns: int) -> Tensor:
    """A stack as long as `like`. In fp16 its rows start on the boundaries that bulk copies need."""
    if like.dtype != torch.float16:
        return like.new_empty((len(like), rows, columns))
    pitch = round_up(columns, 16)
    padded = like.new_empty((like.shape[0], rows, pitch))
    return padded if pitch == columns else padded[:, :, :columns]


def normalized(stack: Tensor, eps: float) -> Tensor:
    """Each matrix over its Frobenius norm or `eps`, whichever is more: fp16 on the kernel path.

    A matrix of zeros stays one, also if `eps` is 0.
    """
    if not use_kernel(stack, "matrix"):
        wide = stack.to(working_dtype(stack.dtype))
        tiny = torch.finfo(wide.dtype).tiny
        largest = wide.abs().amax((1, 2), keepdim=True).clamp_min(tiny)
        wide = wide / largest
        norm = torch.linalg.matrix_norm(wide, keepdim=True)
        return wide / norm.maximum(eps / largest).clamp_min(tiny)

    count, rows, columns = stack.shape
    tiles = ceil_div(rows, _NORM_BLOCK["BLOCK_ROWS"])
    tiles *= ceil_div(columns, _NORM_BLOCK["BLOCK_COLUMNS"])
    layout = (stack.stride(), rows, columns)
    tile_norms = stack.new_empty((count, tiles), dtype=torch.float64)
    _norm_launch("tile_norms_kernel")(stack, tile_norms, *layout, grid=(count * tiles,))
    norms = torch.linalg.vector_norm(tile_norms, dim=1)
    out = empty_padded(stack.new_empty((count, 0), dtype=torch.float16), rows, columns)
    _norm_launch("normalize_kernel")(
        stack, out, norms, float(eps), *layout, out.stride(1), grid=(count * tiles,)
    )
    return out


def multiply_along(stack: Tensor, axis: int, factor: Tensor, triangle: Triangle = None) -> None:
    """Multiply every vector of `stack` that runs along `axis` by `factor`, in place."""
    if factor.ndim == 2:
        stack.movedim(axis + 1, 1).mul_(factor[(..., *[None] * (stack.ndim - 2))])
        return
    vectors = _unfold(stack, axis)
    product(factor, vectors, out=vectors, triangles=(triangle, None))
    if vectors.data_ptr() != stack.data_ptr():
        moved = stack.movedim(axis + 1, 1)
        moved.copy_(vectors.view(moved.shape))


def multiply_axes(stack: Tensor, factors: Mapping[int, Tensor], triangle: Triangle = None) -> None:
    """`multiply_along` for each axis that has a factor."""
    is_two_sided = stack.ndim == 3 and [x.ndim for x in factors.values()] == [3, 3]
    is_split = use_kernel(stack, "matrix") and min(stack.shape[1:]) >= _SLIVER
    if is_two_sided and is_split and stack.stride(2) == 1:
        _multiply_both_sides(stack, factors[0], factors[1], triangle)
        return
    for axis, factor in factors.items():
        multiply_along(stack, axis, factor, triangle)


def _multiply_both_sides(stack: Tensor, left: Tensor, right: Tensor, triangle: Triangle) -> None:
    """`left·stack·right'` in place. The first product writes the second's operand, ready split."""
    count, rows, columns = stack.shape
    tiling, part = _tiling(rows, columns, stack.device), _PART_OF_ROW[triangle]
    middle = stack.new_empty((count, columns, round_up(rows, 16)))
    strides = middle.stride()[:2]
    layout = _Layout(strides, strides, columns, rows, columns, left_part=part, SPLITS_RESULT=True)
    _multiply(
        middle,
        _split(right, triangle, None, tiling),
        _split(stack, None, None, tiling),
        tiling,
        layout,
    )
    halves = middle.view(torch.bfloat16).view(2 * count, columns, -1)[:, :, :rows]
    strides = stack.stride()[:2]
    layout = _Layout(strides, strides, rows, columns, rows, left_part=part)
    _multiply(stack, _split(left, triangle, None, tiling), halves, tiling, layout)


def gram(stack: Tensor, axis: int, **terms: Any) -> Tensor:
    """The contraction of each tensor with itself over all other axes. `terms` go to `product`."""
    vectors = _unfold(stack, axis)
    count, side, length = vectors.shape
    pieces = 1
    while side <= _ONE_TILE and length % (2 * pieces) == 0 and length > pieces * _SUM_LENGTH:
        pieces *= 2
    if pieces == 1:
        return product(vectors, vectors.mT, symmetric=True, **terms)
    vectors = vectors.unflatten(2, (pieces, -1)).transpose(1, 2).flatten(0, 1)
    total = product(vectors, vectors.mT, symmetric=True).unflatten(0, (count, pieces)).sum(1)
    identity = torch.eye(side, dtype=stack.dtype, device=stack.device)
    return product(total, identity.expand_as(total), symmetric=True, **terms)


def gram_diagonal(stack: Tensor, axis: int) -> Tensor:
    others = [dim for dim in range(1, stack.ndim) if dim != axis + 1]
    return (torch.linalg.vector_norm(stack, dim=others) if others else stack).square()


def largest_entry(stack: Tensor) -> Tensor:
    """The largest magnitude in each tensor, raised where need be so that it can divide."""
    largest = torch.linalg.vector_norm(stack.flatten(1), ord=torch.inf, dim=1)
    return largest.clamp_min(torch.finfo(stack.dtype).tiny)


def balance(factors: Iterable[Tensor]) -> None:
    """Give the factors equal largest entries, keeping their Kronecker product."""
    factors = list(factors)
    if len(factors) < 2:
        return
    wide = wide_dtype(factors[0].device)
    logarithms = torch.stack([largest_entry(factor).to(wide) for factor in factors]).log()
    for factor, scale in zip(factors, (logarithms.mean(0) - logarithms).exp(), strict=True):
        factor.flatten(1).mul_(scale.to(working_dtype(factor.dtype))[:, None])


def _unfold(stack: Tensor, axis: int) -> Tensor:
    """`[count, side, the rest]`: a view for the first and the last axis, else a copy."""
    return stack.movedim(axis + 1, 1).reshape(len(stack), stack.shape[axis + 1], -1)


def _is_sliver(left: Tensor, columns: int) -> bool:
    """Whether an fp32 product is so thin that padding would multiply its operands' size."""
    return left.dtype == torch.float32 and max(left.shape[2], min(left.shape[1], columns)) < _SLIVER


def _masked(stack: Tensor, triangle: Triangle) -> Tensor:
    return stack if triangle is None else stack.triu() if triangle == "upper" else stack.tril()


def _nonzero(weights: Tensor) -> Tensor:
    return (weights != 0)[:, None, None]


def _split(stack: Tensor, triangle: Triangle, weights: Tensor | None, tiling: Tiling) -> Tensor:
    count, rows, columns = stack.shape
    pitch = round_up(columns, 16)
    out = stack.new_empty((2 * count, rows, pitch), dtype=torch.bfloat16)
    _split_launch(tiling.block)(
        stack,
        out,
        _no_weights(stack.device) if weights is None else weights,
        stack.stride(),
        *(rows, columns, pitch, _PART_OF_ROW[triangle], int(weights is not None)),
        grid=(count * ceil_div(rows, _SPLIT_BLOCK) * ceil_div(columns, _SPLIT_BLOCK),),
    )
    return out


def _tiling(rows: int, columns: int, device: torch.device) -> Tiling:
    return (SMALL_TILING if max(rows, columns) <= _SMALL else LARGE_TILING).on(device)


def _multiply(
    target: Tensor,
    first: Tensor,
    second: Tensor,
    tiling: Tiling,
    layout: _Layout,
    addend: Tensor | None = None,
    weights: Tensor | None = None,
    scalars: tuple[float, float, float] = (1.0, 0.0, 0.0),
) -> None:
    """Launch the kernel on prepared operands. `scalars` are its alpha, beta and diagonal."""
    descriptor = _descriptor(first, tiling)
    _product_launch(tiling, len(target), layout)(
        target,
        descriptor,
        descriptor if second is first else _descriptor(second, tiling),
        target if addend is None else addend,
        _no_weights(target.device) if weights is None else weights,
        *scalars,
    )


def _descriptor(stack: Tensor, tiling: Tiling) -> Any:
    from triton.tools.tensor_descriptor import TensorDescriptor

    if stack.stride(2) == 1:
        return TensorDescriptor.from_tensor(stack, [1, tiling.block, tiling.depth])
    return TensorDescriptor.from_tensor(stack.mT, [1, tiling.depth, tiling.block])


@cached
def _no_weights(device: torch.device) -> Tensor:
    """Stands in for absent weights, and is never read. `None` would be another compilation."""
    return torch.empty(0, dtype=torch.float32, device=device)


@cached
def _product_launch(tiling: Tiling, count: int, layout: _Layout) -> Launch:
    from flatout.optim.linalg.product_kernels import product_kernel

    down, across = ceil_div(layout.rows, tiling.block), ceil_div(layout.columns, tiling.block)
    tiles = down * (down + 1) // 2 if layout.symmetric else down * across
    return Launch(
        product_kernel,
        (count * tiles,),
        tiles=tiles,
        **layout._asdict(),
        BLOCK=tiling.block,
        BLOCK_DEPTH=tiling.depth,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )


@cached
def _split_launch(product_block: int) -> Launch:
    from flatout.optim.linalg.product_kernels import split_kernel

    return Launch(split_kernel, BLOCK=_SPLIT_BLOCK, PRODUCT_BLOCK=product_block)


@cached
def _norm_launch(kernel: str) -> Launch:
    from flatout.optim.linalg import product_kernels

    return Launch(getattr(product_kernels, kernel), **_NORM_BLOCK, num_warps=8)
