"""A matrix product described without its values, the ways of padding it, and its checks."""

import math
from dataclasses import dataclass, replace
from typing import Literal, get_args

import torch
from torch import Tensor

from flatout.runtime.checks import check_same_device, check_tensor
from flatout.runtime.integers import round_up
from flatout.runtime.private import float32_precision

Choice = Literal["none", "all", "layout", "staggered"]
CHOICES: tuple[Choice, ...] = get_args(Choice)

# "tf32" is float32 storage, multiplied on tensor cores.
DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "float32": torch.float32,
    "tf32": torch.float32,
}

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items() if name != "tf32"}

_ALIGNMENT_BYTES = 16
_CACHE_LINE_BYTES = 128
# From this length on, rounding up to a cache line adds at most 6% to a copy.
_LONG_DIMENSION = 1024
# Below these, the edges and the spare rows of a staggered product are most of its work.
_STAGGER_ROWS, _STAGGER_COLUMNS = 64, 256


@dataclass(frozen=True, order=True)
class Gemm:
    """`batch` products of an m × k matrix A and a k × n matrix B.

    A transposed operand is column-major. A compiled product is judged by its time on the device
    alone, and may get copies for free: a prepadded operand is made by a kernel that can write it
    padded, and with a fused trim the result is read by one that can skip its padding.
    """

    m: int
    k: int
    n: int
    dtype: str
    transposed_a: bool = False
    transposed_b: bool = False
    batch: int = 1
    compiled: bool = False
    prepadded_a: bool = False
    prepadded_b: bool = False
    fused_trim: bool = False

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def alignment(self) -> int:
        """The multiple of elements that cuBLAS needs for its fastest kernels."""
        return _ALIGNMENT_BYTES // self.itemsize

    @property
    def flops(self) -> int:
        return 2 * self.batch * self.m * self.k * self.n

    @property
    def bytes(self) -> int:
        return self.itemsize * self.batch * (self.m * self.k + self.k * self.n + self.m * self.n)

    @property
    def is_aligned(self) -> bool:
        return not any(map(self.shortfall, (self.m, self.k, self.n)))

    @property
    def row_alignments(self) -> list[int]:
        """Of A, B and the result, along their contiguous dimensions: in bytes, up to 16."""
        lengths = self.m if self.transposed_a else self.k, self.k if self.transposed_b else self.n
        return [math.gcd(length, self.alignment) * self.itemsize for length in (*lengths, self.n)]

    @property
    def has_free_copy(self) -> bool:
        return self.prepadded_a or self.prepadded_b or self.fused_trim

    def shortfall(self, length: int) -> int:
        """What `length` lacks of being aligned. Vectors have kernels of their own."""
        return 0 if length == 1 else -length % self.alignment

    def normalised(self) -> "Gemm":
        """Vectors have no order, and only a row-major operand can be prepadded."""
        transposed_a = self.transposed_a and min(self.m, self.k) > 1
        transposed_b = self.transposed_b and min(self.k, self.n) > 1
        return replace(
            self,
            compiled=self.compiled or self.has_free_copy,
            transposed_a=transposed_a,
            transposed_b=transposed_b,
            prepadded_a=self.prepadded_a and not transposed_a,
            prepadded_b=self.prepadded_b and not transposed_b,
        )

    def __str__(self) -> str:
        sizes = (self.batch,) * (self.batch > 1) + (self.m, self.k, self.n)
        order = "NT"[self.transposed_a] + "NT"[self.transposed_b]
        return f"{'x'.join(map(str, sizes))} {self.dtype} {order}"


@dataclass(frozen=True)
class Recipe:
    """The sizes and orders in which a product is really multiplied."""

    m: int
    k: int
    n: int
    transposed_a: bool
    transposed_b: bool
    transposed_result: bool = False
    staggered: bool = False

    def copies_a(self, gemm: Gemm) -> bool:
        return (self.m, self.k, self.transposed_a) != (gemm.m, gemm.k, gemm.transposed_a)

    def copies_b(self, gemm: Gemm) -> bool:
        return (self.k, self.n, self.transposed_b) != (gemm.k, gemm.n, gemm.transposed_b)

    def copies_result(self, gemm: Gemm) -> bool:
        """Spare rows at the end of a single row-major result are dropped without a copy."""
        has_gaps = self.n != gemm.n or (self.m != gemm.m and gemm.batch > 1)
        return has_gaps or self.transposed_result

    def trims_for_free(self, gemm: Gemm) -> bool:
        """A reader can skip padding for nothing, but would pay for reading across the grain."""
        return gemm.fused_trim and not self.transposed_result

    def copied_sizes(self, gemm: Gemm) -> list[int]:
        """The bytes that each copy writes, but for those that come free."""
        copies = (
            (self.m * self.k, self.copies_a(gemm) and not gemm.prepadded_a),
            (self.k * self.n, self.copies_b(gemm) and not gemm.prepadded_b),
            (self.m * self.n, self.copies_result(gemm) and not self.trims_for_free(gemm)),
        )
        return [gemm.batch * size * gemm.itemsize for size, is_paid in copies if is_paid]

    def copied_bytes(self, gemm: Gemm) -> int:
        return sum(self.copied_sizes(gemm))


def describe(a: Tensor, b: Tensor, *, compiled: bool = False) -> Gemm | None:
    """The description of `a @ b`, or None if it is of a kind that is never padded."""
    *batch, m, k, n = sizes = [_example(size) for size in (*a.shape, b.shape[-1])]
    dtype = _DTYPE_NAMES.get(a.dtype)
    if dtype is None or 0 in sizes:
        return None
    if dtype == "float32" and a.is_cuda and float32_precision() == "tf32":
        dtype = "tf32"
    transposed_a, transposed_b = is_transposed(a), is_transposed(b)
    gemm = Gemm(m, k, n, dtype, transposed_a, transposed_b, math.prod(batch), compiled)
    return gemm.normalised()


def is_transposed(matrix: Tensor) -> bool:
    return _example(matrix.stride(-2)) == 1 and _example(matrix.stride(-1)) != 1


def _example(size: int | torch.SymInt) -> int:
    """What a symbolic size was when it was traced, or 0 if it depends on data. Adds no guard."""
    return size if isinstance(size, int) else size.node.hint or 0


def recipe_for(gemm: Gemm, choice: Choice) -> Recipe | None:
    """What `choice` does to `gemm`, or None where that is nothing."""
    if choice == "none":
        return None
    if choice == "staggered" and _can_stagger(gemm):
        return _stagger(gemm)
    recipe = _pad_all(gemm) if choice == "all" else _pad_for_layout(gemm)
    as_given = Recipe(gemm.m, gemm.k, gemm.n, gemm.transposed_a, gemm.transposed_b)
    return None if recipe == as_given else recipe


def stagger_period(gemm: Gemm) -> int:
    """After how many rows of a contiguous result their misalignment repeats."""
    return gemm.alignment // math.gcd(gemm.n, gemm.alignment)


def _pad_all(gemm: Gemm) -> Recipe:
    """As Inductor pads: every dimension, and an operand that is copied becomes row-major."""
    m, k, n = (length + gemm.shortfall(length) for length in (gemm.m, gemm.k, gemm.n))
    keeps_a, keeps_b = (m, k) == (gemm.m, gemm.k), (k, n) == (gemm.k, gemm.n)
    return Recipe(m, k, n, gemm.transposed_a and keeps_a, gemm.transposed_b and keeps_b)


def _pad_for_layout(gemm: Gemm) -> Recipe:
    """Pad only the dimensions along which a matrix is contiguous.

    The result may be computed in either order, so it needs m or n: whichever copies less.
    """
    m, k, n = (_padded(gemm, length) for length in (gemm.m, gemm.k, gemm.n))
    transposed_a, transposed_b = gemm.transposed_a, gemm.transposed_b
    if transposed_a and not transposed_b:
        k = gemm.k
    by_rows = Recipe(m if transposed_a else gemm.m, k, n, transposed_a, transposed_b)
    by_columns = Recipe(m, k, gemm.n if transposed_b else n, transposed_a, transposed_b, True)
    # A copy that transposes is slower, so it has to save a good part of the bytes.
    saves = 4 * by_columns.copied_bytes(gemm) < 3 * by_rows.copied_bytes(gemm)
    return by_columns if saves else by_rows


def _can_stagger(gemm: Gemm) -> bool:
    is_large = gemm.m >= _STAGGER_ROWS and gemm.n >= _STAGGER_COLUMNS and gemm.k > 1
    return is_large and gemm.batch == 1 and gemm.shortfall(gemm.n) > 0


def _stagger(gemm: Gemm) -> Recipe:
    m = round_up(gemm.m, stagger_period(gemm))
    return Recipe(m, _padded(gemm, gemm.k), gemm.n, False, True, staggered=True)


def _padded(gemm: Gemm, length: int) -> int:
    if not gemm.shortfall(length):
        return length
    unit = _CACHE_LINE_BYTES if length >= _LONG_DIMENSION else _ALIGNMENT_BYTES
    return round_up(length, unit // gemm.itemsize)


def check_operands(a: Tensor, b: Tensor, ndim: int | None = None) -> None:
    check_tensor("a", a, ndim=ndim)
    check_tensor("b", b, ndim=a.ndim, dtypes=[a.dtype])
    check_same_device(a=a, b=b)
    leading = (*a.shape[:-2], a.shape[-1])
    if b.shape[:-1] != leading:
        expected = ", ".join(map(str, leading))
        raise ValueError(
            f"b has shape {tuple(b.shape)}; it must be ({expected}, n), "
            f"as a has shape {tuple(a.shape)}"
        )


def check_bias(bias: Tensor, a: Tensor, b: Tensor) -> None:
    check_tensor("bias", bias, dtypes=[a.dtype])
    check_same_device(a=a, bias=bias)
    shape = (a.shape[0], b.shape[1])
    pairs = zip(reversed(bias.shape), reversed(shape), strict=False)
    if bias.ndim > 2 or any(length not in (1, full) for length, full in pairs):
        raise ValueError(f"bias has shape {tuple(bias.shape)}; it must broadcast to {shape}")
