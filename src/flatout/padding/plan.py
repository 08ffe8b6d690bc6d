"""Carries out a recipe: pad the operands, multiply, and give the result torch's strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from flatout.padding import reference
from flatout.padding.gemm import Gemm, Recipe, stagger_period
from flatout.runtime.integers import ceil_div, round_up
from flatout.runtime.launch import Launch
from flatout.runtime.tuning import Setting

COPY_BYTES = Setting("padding.copy_bytes", [4096, 2048, 8192])
_NARROW = 16


def torch_product(
    a: Tensor, b: Tensor, bias: Tensor | None = None, beta: float = 1, alpha: float = 1
) -> Tensor:
    """`beta * bias + alpha * a @ b` by torch. Only a product of two matrices takes a bias."""
    if bias is not None:
        return torch.addmm(bias, a, b, beta=beta, alpha=alpha)
    return torch.mm(a, b) if a.ndim == 2 else torch.bmm(a, b)


class Plan:
    """A padded product, ready for operands with the shapes and strides of `a` and `b`."""

    def __init__(
        self, gemm: Gemm, recipe: Recipe, a: Tensor, b: Tensor, *, use_kernel: bool
    ) -> None:
        self._gemm = gemm
        self._recipe = recipe
        self._use_kernel = use_kernel
        self._pad_a = self._padder(a, recipe.m, recipe.k, recipe.transposed_a)
        self._pad_b = self._padder(b, recipe.k, recipe.n, recipe.transposed_b)
        self._copies_result = recipe.copies_result(gemm)
        self._trim: Resize | None = None

    def __call__(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        return self.trim(self.multiply(self.pad_a(a), self.pad_b(b), bias, beta, alpha))

    def pad_a(self, a: Tensor) -> Tensor:
        return a if self._pad_a is None else self._pad_a(a)

    def pad_b(self, b: Tensor) -> Tensor:
        return b if self._pad_b is None else self._pad_b(b)

    def multiply(
        self, a: Tensor, b: Tensor, bias: Tensor | None = None, beta: float = 1, alpha: float = 1
    ) -> Tensor:
        """The padded product of padded operands. A staggered one takes no bias, beta or alpha."""
        if self._recipe.staggered:
            return _staggered_product(a, b, self._gemm)
        if bias is not None and any(widths := bias_padding(bias.shape, self._recipe)):
            bias = torch.constant_pad_nd(bias, widths)
        if not self._recipe.transposed_result:
            return torch_product(a, b, bias, beta, alpha)
        bias = None if bias is None else torch.atleast_2d(bias).mT
        return torch_product(b.mT, a.mT, bias, beta, alpha).mT

    def trim(self, result: Tensor) -> Tensor:
        """The padded product as torch would have returned it."""
        gemm, recipe = self._gemm, self._recipe
        if self._copies_result:
            if self._trim is None:
                self._trim = Resize(result, gemm.m, gemm.n, use_kernel=self._use_kernel)
            return self._trim(result)
        if recipe.m != gemm.m:
            # Unlike a slice, this is no view, which autograd would forbid writing to.
            result.resize_(*result.shape[:-2], gemm.m, gemm.n)
        return result

    def _padder(self, operand: Tensor, rows: int, columns: int, transposed: bool) -> Resize | None:
        pitch, step = (operand.mT if transposed else operand).stride()[-2:]
        has_aligned_rows = step == 1 and pitch % self._gemm.alignment == 0
        if operand.shape[-2:] == (rows, columns) and (has_aligned_rows or 1 in (rows, columns)):
            return None
        return Resize(operand, rows, columns, transposed=transposed, use_kernel=self._use_kernel)


def bias_padding(shape: Sequence[int], recipe: Recipe) -> list[int]:
    """The widths for `constant_pad_nd`. A dimension that is broadcast is not padded."""
    widths: list[int] = []
    for length, padded in zip(reversed(shape), (recipe.n, recipe.m), strict=False):
        widths += (0, 0 if length == 1 else padded - length)
    return widths


def _staggered_product(a: Tensor, b: Tensor, gemm: Gemm) -> Tensor:
    """Have cuBLAS's aligned kernels write straight into a result whose rows are not aligned.

    Rows that lie `period` apart are misaligned alike, and row r is aligned from its column
    r · shift on. So the rows fall into `period` interleaved matrices, each of which starts `shift`
    columns further into B: one batched product. A thin second one fills in the ragged edges,
    of at most 56 columns each. Trimming a padded result instead would move all of it through memory
    twice more, which for an output layer costs half as much as the product.
    """
    (m, k), n = a.shape, gemm.n
    period, shift = stagger_period(gemm), gemm.shortfall(n)
    width = (n - (period - 1) * shift) // gemm.alignment * gemm.alignment
    edge = round_up(n - width, gemm.alignment)
    a_pitch, b_pitch = a.stride(0), b.stride(1)

    result = a.new_empty(m, n)
    _bmm_into(
        a.as_strided((period, m // period, k), (a_pitch, period * a_pitch, 1)),
        b.as_strided((period, k, width), (shift * b_pitch, 1, b_pitch)),
        result.as_strided((period, m // period, width), (n + shift, period * n, 1)),
    )
    edges = a.new_empty(2, m, edge)
    b_edges = b.as_strided((2, k, edge), ((n - edge) * b_pitch, 1, b_pitch))
    _bmm_into(a.expand(2, m, k), b_edges, edges)
    result.as_strided((2, m, edge), (n - edge, n, 1)).copy_(edges)
    return result


def _bmm_into(a: Tensor, b: Tensor, out: Tensor) -> None:
    if a.is_cuda:
        torch.bmm(a, b, out=out)
    else:  # oneDNN refuses matrices that overlap.
        for left, right, product in zip(a, b, out, strict=True):
            product.copy_(left @ right)


class Resize:
    """Copies matrices of one shape and strides into new, dense ones of `rows` × `columns`."""

    def __init__(
        self,
        source: Tensor,
        rows: int,
        columns: int,
        *,
        transposed: bool = False,
        use_kernel: bool,
    ) -> None:
        batch = source.shape[:-2]
        self._shape = (*batch, rows, columns)
        self._strides = (rows * columns,) * len(batch) + ((1, rows) if transposed else (columns, 1))
        self._copy: Callable[[Tensor, Tensor], None] = reference.copy_resized
        if use_kernel:
            # The kernels write row-major matrices, as which a column-major one is its transpose.
            target = (columns, rows) if transposed else (rows, columns)
            self._copy = _copy_launch(source.mT if transposed else source, target)

    def __call__(self, source: Tensor) -> Tensor:
        target = source.new_empty_strided(self._shape, self._strides)
        self._copy(source, target)
        return target


def _copy_launch(source: Tensor, target_shape: Sequence[int]) -> Launch:
    from flatout.padding import kernels

    target_rows, target_columns = target_shape
    rows, columns = source.shape[-2:]
    row_stride, column_stride = source.stride()[-2:]
    batch, batch_stride = (len(source), source.stride(0)) if source.ndim == 3 else (1, 0)
    vector = 16 // source.itemsize

    if column_stride == 1 or columns == 1:
        if rows == target_rows and batch_stride == rows * row_stride:  # One tall matrix.
            batch, rows, target_rows = 1, batch * rows, batch * rows
        block = COPY_BYTES.on(source.device) // source.itemsize
        target_size = target_rows * target_columns
        return Launch(
            kernels.repitch_kernel,
            (batch * ceil_div(target_size, block),),
            rows=rows,
            columns=min(columns, target_columns),
            batch_stride=batch_stride,
            row_stride=row_stride,
            target_columns=target_columns,
            target_size=target_size,
            BATCHED=batch > 1,
            LONG_ROWS=target_columns >= block,
            TARGET_MULTIPLE=1 if batch == 1 or target_size % vector else vector,
            BLOCK=block,
            num_warps=4,
        )

    block_rows, block_columns = _tile(target_rows, target_columns)
    return Launch(
        kernels.retile_kernel,
        (batch * ceil_div(target_rows, block_rows) * ceil_div(target_columns, block_columns),),
        rows=rows,
        columns=columns,
        batch_stride=batch_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        target_rows=target_rows,
        target_columns=target_columns,
        TRANSPOSING=row_stride == 1,
        TARGET_MULTIPLE=1 if target_columns % vector else vector,
        BLOCK_ROWS=block_rows,
        BLOCK_COLUMNS=block_columns,
        num_warps=8,
    )


def _tile(rows: int, columns: int) -> tuple[int, int]:
    if columns <= _NARROW:
        return 256, _NARROW
    return (_NARROW, 256) if rows <= _NARROW else (64, 64)
