"""The 197 cases of PyTorch's op benchmark, and larger ones that exceed the L2 cache."""

import functools
import importlib
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flatout import ops
from flatout.bench.case import Candidate, Case
from flatout.bench.suites import layers
from flatout.runtime.checks import check_choice

FP32, FP16, BF16 = torch.float32, torch.float16, torch.bfloat16
_FLOATS = (FP16, FP32, BF16)
_DTYPE_NAMES = {FP32: "fp32", FP16: "fp16", BF16: "bf16", torch.int8: "int8"}
_MODES = ("bilinear", "nearest", "bicubic")
# torch's scans accumulate in half precision. The peers are let off, to keep them in the race.
_HALF_PEER_TOLERANCE = 0.5
# The ops that FlagGems 5.0 has, and its names for them.
_GEMS_NAMES = {op: op for op in ("cumsum", "cummin", "sqrt", "sin", "add", "index")}
_GEMS_NAMES |= {"sum": "sum_dim", "max": "max_dim"}

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Builder:
    """Makes the cases of one group."""

    device: torch.device
    group: str
    compiled: bool

    def scan(self, op: str, shape: Shape, dim: int, dtype: torch.dtype) -> Case:
        moved = 2 * dtype.itemsize + (8 if op in ("cummin", "cummax") else 0)
        drifts = op in ("cumsum", "logcumsumexp") and dtype != FP32
        return self._case(
            op,
            f"{_size(shape)} dim {dim} {_DTYPE_NAMES[dtype]}",
            lambda: (self._values(shape, dtype), dim),
            math.prod(shape) * moved,
            peer_tolerance=_HALF_PEER_TOLERANCE if drifts else None,
        )

    def reduction(self, op: str, shape: Shape, dim: int, dtype: torch.dtype) -> Case:
        results = math.prod(shape) // shape[dim]
        return self._case(
            op,
            f"{_size(shape)} dim {dim} {_DTYPE_NAMES[dtype]}",
            lambda: (self._values(shape, dtype), dim),
            (math.prod(shape) + results) * dtype.itemsize + (8 * results if op == "max" else 0),
        )

    def elementwise(
        self, op: str, shape: Shape, layouts: Sequence[str], dtypes: Sequence[torch.dtype]
    ) -> Case:
        operands = list(zip(layouts, dtypes, strict=True))
        elements = math.prod(shape)
        # Every second element of a strided operand is fetched with its neighbour, and dropped.
        fetched = {"scalar": 1, "row": shape[1], "strided": 2 * elements}
        fetched["strided-transposed"] = fetched["strided"]
        read = sum(fetched.get(layout, elements) * dtype.itemsize for layout, dtype in operands)
        names = "+".join(dict.fromkeys(_DTYPE_NAMES[dtype] for dtype in dtypes))
        return self._case(
            op,
            f"{_size(shape)} {'+'.join(layouts)} {names}",
            lambda: [self._laid_out(shape, layout, dtype) for layout, dtype in operands],
            read + elements * max(dtype.itemsize for dtype in dtypes),
        )

    def index(self, shape: Shape, count: int, dtype: torch.dtype, on_host: bool) -> Case:
        def inputs() -> tuple[Tensor, Tensor]:
            if on_host:
                return self._values(shape, dtype), torch.randint(shape[0], (count,))
            # Without repeats, so that no row comes from the cache.
            return self._values(shape, dtype), torch.randperm(shape[0], device=self.device)[:count]

        return self._case(
            "index",
            f"{_size(shape)} by {count} on the {'host' if on_host else 'device'} "
            + _DTYPE_NAMES[dtype],
            inputs,
            2 * count * math.prod(shape[1:]) * dtype.itemsize,
            eager=operator.getitem,
            peers_capturable=not on_host,
        )

    def grid_sample(self, mode: str, shape: Shape, dtype: torch.dtype, grid: str) -> Case:
        batch, channels, height, width = shape

        def inputs() -> tuple[Any, ...]:
            if grid == "random":
                points = torch.rand(batch, height, width, 2, device=self.device) * 2 - 1
            else:
                warps = torch.eye(2, 3) + 0.1 * (torch.rand(batch, 2, 3) * 2 - 1)
                points = functional.affine_grid(warps.to(self.device), list(shape), False)
            image = torch.randn(shape, device=self.device).to(dtype)
            return image, points.to(dtype), mode, "zeros", False

        # A position in fp32 is off by up to eps·size pixels, and neighbouring pixels are unrelated.
        tolerance = 2 * torch.finfo(dtype).eps + torch.finfo(FP32).eps * max(height, width)
        # torch's 16-bit sampling crashes on the CPU. On CUDA, its bicubic mode rounds the pixels'
        # numbers to the dtype, and so reads the wrong ones of a wide image.
        misreads = mode == "bicubic" and max(height, width) > 2 / torch.finfo(dtype).eps
        is_sound = self.device.type != "cpu" and not misreads
        return self._case(
            "grid_sample",
            f"{mode} {_size(shape)} {grid} {_DTYPE_NAMES[dtype]}",
            inputs,
            batch * height * width * (2 * channels + 2) * dtype.itemsize,
            eager=functional.grid_sample if is_sound else _sample_in_fp32,
            tolerance=tolerance,
        )

    def _case(
        self,
        op: str,
        details: str,
        inputs: Callable[[], Sequence[Any]],
        moved: int,
        *,
        eager: Callable[..., Any] | None = None,
        tolerance: float | None = None,
        peer_tolerance: float | None = None,
        peers_capturable: bool = True,
    ) -> Case:
        eager = eager or getattr(torch, op)
        peer = functools.partial(Candidate, tolerance=peer_tolerance, capturable=peers_capturable)
        is_cuda = self.device.type == "cuda"
        candidates = {}
        if is_cuda or not self.compiled:
            candidates["flatout"] = Candidate(getattr(ops, op), ours=True)
        candidates["eager"] = peer(eager)
        if self.compiled:
            candidates["compiled"] = peer(lambda *arguments: eager(*arguments), compiled=True)
        if is_cuda and op in _GEMS_NAMES:
            candidates["FlagGems"] = peer(
                functools.partial(_bind_gems, op), setup=True, requires="flag_gems"
            )
        return Case(
            name=f"{self.group}/{op} {details}",
            inputs=inputs,
            candidates=candidates,
            reference=eager,
            tolerance=tolerance,
            bytes=moved,
        )

    def _values(self, shape: Shape, dtype: torch.dtype) -> Tensor:
        """From −9 to 9, as in the original: half of the roots are NaN, and halves often tie."""
        return torch.empty(shape, device=self.device).uniform_(-9, 9).to(dtype)

    def _laid_out(self, shape: Shape, layout: str, dtype: torch.dtype) -> Tensor:
        rows, columns = shape
        if layout.endswith("transposed"):
            inner = "strided" if layout.startswith("strided") else "dense"
            return self._laid_out((columns, rows), inner, dtype).t()
        if layout == "strided":
            return self._values((rows, 2 * columns), dtype)[:, ::2]
        return self._values({"dense": shape, "row": (columns,), "scalar": ()}[layout], dtype)


def _sample_in_fp32(image: Tensor, grid: Tensor, *options: Any) -> Tensor:
    wide = torch.promote_types(image.dtype, FP32)
    return functional.grid_sample(image.to(wide), grid.to(wide), *options).to(image.dtype)


def _bind_gems(op: str, *arguments: Any) -> Callable[[], Any]:
    function = getattr(importlib.import_module("flag_gems"), _GEMS_NAMES[op])
    if op in ("index", "sum"):  # These take a list, as ATen does.
        arguments = (arguments[0], [arguments[1]])
    return functools.partial(function, *arguments)


def _size(shape: Shape) -> str:
    return "x".join(map(str, shape))


def _index(make: Builder) -> Iterator[Case]:
    for dtype, side in itertools.product((torch.int8, FP16, FP32), (50, 100, 500, 1000, 2000)):
        yield make.index((11, side, side), 3, dtype, on_host=True)


def _unary(make: Builder) -> Iterator[Case]:
    layouts = ("dense", "transposed", "strided", "strided-transposed")
    for op, dtype, layout in itertools.product(("sqrt", "sin"), _FLOATS, layouts):
        yield make.elementwise(op, (1024, 1024), [layout], [dtype])


def _binary(make: Builder) -> Iterator[Case]:
    pairs = [*((dtype, dtype) for dtype in _FLOATS), (FP32, FP16)]
    layouts = list(itertools.product(("dense", "transposed"), repeat=2))
    layouts += [("dense", "scalar"), ("dense", "row")]
    for op, dtypes, layout in itertools.product(("fmax", "add"), pairs, layouts):
        yield make.elementwise(op, (1024, 1024), layout, dtypes)


def _reduction(make: Builder) -> Iterator[Case]:
    for op, side in itertools.product(("sum", "max"), (512, 1024, 2048, 4096)):
        yield make.reduction(op, (side, side), 0, FP32)


def _scans(op: str, make: Builder) -> Iterator[Case]:
    for dtype in _FLOATS:
        for side, dim in itertools.product((32, 128, 512, 1024), (0, 1)):
            yield make.scan(op, (side, side), dim, dtype)
        for length in (100, 10_000, 1_000_000):
            yield make.scan(op, (length,), 0, dtype)


def _grid_sampler(make: Builder) -> Iterator[Case]:
    for mode, dtype, side in itertools.product(_MODES, _FLOATS, (64, 128, 256, 512)):
        yield make.grid_sample(mode, (4, 16, side, side), dtype, "random")


def _large(make: Builder, side: int) -> Iterator[Case]:
    square, odd = (side, side), (side - 1, side + 1)
    for shape, dtype in ((square, FP32), (square, BF16), (odd, FP32)):
        for dim in (0, 1):
            yield make.scan("cumsum", shape, dim, dtype)
            yield make.scan("cummin", shape, dim, dtype)
            yield make.reduction("sum", shape, dim, dtype)
            yield make.reduction("max", shape, dim, dtype)
        yield make.elementwise("add", shape, ["dense", "transposed"], [dtype, dtype])
        yield make.elementwise("add", shape, ["dense", "row"], [dtype, dtype])
        yield make.elementwise("sqrt", shape, ["strided"], [dtype])
        yield make.elementwise("sin", shape, ["transposed"], [dtype])
        yield make.index(shape, shape[0], dtype, on_host=False)
    for length, dtype in ((side**2, FP32), (side**2, BF16), (side**2 + 1, FP32)):
        yield make.scan("cumsum", (length,), 0, dtype)
    yield make.scan("cumsum", (32 * side, side // 32), 0, FP32)
    yield make.scan("cumsum", (16, side**2 // 16), 1, FP32)
    yield make.scan("logcumsumexp", square, 0, FP32)
    yield make.scan("cumsum", odd, 0, BF16)
    yield make.reduction("sum", (side**2,), 0, FP32)
    yield make.elementwise("add", odd, ["dense", "row"], [BF16, BF16])
    yield make.elementwise("fmax", square, ["transposed", "dense"], [FP32, FP16])
    yield make.index((11, side // 2, side // 2), 3, FP32, on_host=False)


def _grid_large(make: Builder, side: int) -> Iterator[Case]:
    for mode in ("bilinear", "bicubic"):
        yield make.grid_sample(mode, (4, 16, side, side), FP32, "smooth")
        yield make.grid_sample(mode, (4, 3, side, side), FP32, "random")
        yield make.grid_sample(mode, (4, 3, side, side), FP32, "smooth")
        yield make.grid_sample(mode, (3, 20, side - 1, side + 1), FP32, "random")


def headline(device: torch.device, *, small: bool, quick: bool) -> Iterator[Case]:
    side = 256 if small else 8192
    make = Builder(device, "scan", compiled=not (small or quick))
    yield make.scan("cumsum", (side, side), 0, FP32)


def cases(
    device: torch.device,
    *,
    small: bool,
    quick: bool,
    groups: Sequence[str] | None = None,
    compiled: bool = True,
) -> Iterator[Case]:
    """`small` leaves the 197 cases as they are, since they are defined by their sizes."""
    makers: dict[str, Callable[[Builder], Iterator[Case]]] = {
        "index": _index,
        "unary": _unary,
        "binary": _binary,
        "reduction": _reduction,
        "scan": functools.partial(_scans, "cumsum"),
        "scan_with_indices": functools.partial(_scans, "cummin"),
        "grid_sampler_2d": _grid_sampler,
        "large": functools.partial(_large, side=256 if small else 8192),
        "grid_large": functools.partial(_grid_large, side=32 if small else 512),
    }
    for group in groups or ():
        check_choice("group", group, [*makers, *layers.GROUPS])
    for group in dict.fromkeys(groups or [*makers, *layers.GROUPS]):
        settings = (device, group, compiled and not quick)
        if group in makers:
            made = makers[group](Builder(*settings))
        else:
            layer_cases = layers.GROUPS[group](layers.Layers(*settings, small))
            made = iter({case.name: case for case in layer_cases}.values())  # Small ones may agree.
        yield from itertools.islice(made, 1 if quick else None)
