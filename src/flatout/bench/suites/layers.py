"""The groups of `flatout bench ops` for what models spend their time in, at models' sizes."""

import functools
import importlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from flatout import ops
from flatout.bench.case import Candidate, Case, Work

FP32, BF16 = torch.float32, torch.bfloat16
_NAMES = {FP32: "fp32", BF16: "bf16"}
_LAYOUTS = {"NCHW": torch.contiguous_format, "channels-last": torch.channels_last}
# torch sums some gradients in half precision. The peers are let off, to keep them in the race.
_HALF_PEER_TOLERANCE = 0.9
_SMALL_SIDE = 24

Shape = tuple[int, ...]
# Takes a library, which is `ops` or `_TORCH`, and a case's inputs.
Call = Callable[..., Tensor]


# torch's functions, by the names that `ops` has for them.
_TORCH = SimpleNamespace(
    **{name: getattr(functional, name, None) or getattr(torch, name, None) for name in ops.__all__}
    | {"index": operator.getitem, "contiguous": lambda x: x.contiguous()}
)


@dataclass(frozen=True)
class Layers:
    """Makes the cases of one group. If `small`, no side is longer than a few dozen."""

    device: torch.device
    group: str
    compiled: bool
    small: bool

    def shape(self, *sides: int) -> Shape:
        longest = _SMALL_SIDE if len(sides) < 4 else 8
        return tuple(min(side, longest + side % 2) if self.small else side for side in sides)

    def values(self, shape: Shape, dtype: torch.dtype, layout: str = "NCHW") -> Tensor:
        return torch.randn(shape, device=self.device).to(dtype, memory_format=_LAYOUTS[layout])

    def case(
        self,
        title: str,
        call: Call,
        inputs: Callable[[], Sequence[Any]],
        moved: float,
        *,
        backward: bool = False,
        liger: Callable[..., Tensor] | None = None,
        liger_overwrites: bool = False,
        peer_tolerance: float | None = None,
    ) -> Case:
        """With `backward`, the last input is the result's gradient, and the first gets one."""
        eager = functools.partial(call, _TORCH)

        def bind(function: Callable[..., Any], *arguments: Any) -> Work:
            return functools.partial(_both_passes if backward else _call, function, *arguments)

        def compile_and_bind(*arguments: Any) -> Work:
            torch.compiler.reset()  # Or earlier cases would count towards the recompile limit.
            return bind(
                torch.compile(lambda *x: eager(*x), fullgraph=True, dynamic=False), *arguments
            )

        def bind_liger(*arguments: Any) -> Work:
            assert liger is not None
            library = importlib.import_module("liger_kernel.transformers.functional")
            bind_it = functools.partial(bind, functools.partial(liger, library))
            return _on_a_copy(bind_it, *arguments) if liger_overwrites else bind_it(*arguments)

        peer = functools.partial(Candidate, setup=True, tolerance=peer_tolerance)
        candidates = {}
        if self.device.type == "cuda" or not self.compiled:
            ours = functools.partial(bind, functools.partial(call, ops))
            candidates["flatout"] = Candidate(ours, setup=True, ours=True)
        candidates["eager"] = peer(functools.partial(bind, eager))
        if self.compiled:
            candidates["compiled"] = peer(compile_and_bind)
        if liger is not None and self.device.type == "cuda":
            candidates["Liger"] = peer(bind_liger, requires="liger_kernel")
        return Case(
            name=f"{self.group}/{title}{', with backward' * backward}",
            inputs=inputs,
            candidates=candidates,
            reference=lambda *arguments: bind(eager, *arguments)(),
            bytes=round(moved),
        )

    def loss(self, *sides: int) -> Case:
        shape = self.shape(*sides)

        def inputs() -> list[Tensor]:
            target = torch.randint(shape[1], (shape[0], *shape[2:]), device=self.device)
            return [self.values(shape, BF16), target, torch.ones((), device=self.device)]

        def call(library: Any, logits: Tensor, target: Tensor) -> Tensor:
            with torch.autocast(self.device.type, BF16, enabled=logits.dtype is BF16):
                return library.cross_entropy(logits, target)

        def liger(library: Any, logits: Tensor, target: Tensor) -> Tensor:
            return library.liger_cross_entropy(logits, target).float()

        title, moved = _title("cross_entropy", shape, BF16), 3 * math.prod(shape) * BF16.itemsize
        peer = liger if len(shape) == 2 else None
        return self.case(
            title,
            call,
            inputs,
            moved,
            backward=True,
            liger=peer,
            liger_overwrites=True,
            peer_tolerance=0.1,
        )

    def rows(self, name: str, count: int, width: int, backward: bool = False) -> Case:
        shape = self.shape(count, width)

        def inputs() -> list[Tensor]:
            shapes = [shape, shape[1:], shape[1:], *[shape] * backward]
            return [self.values(each, BF16) for each in shapes]

        def call(library: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            last = bias if name == "layer_norm" else 1e-5
            return getattr(library, name)(x, shape[1:], weight, last)

        def liger(library: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            if name == "layer_norm":
                return library.liger_layer_norm(x, weight, bias, 1e-5)
            return library.liger_rms_norm(x, weight, 1e-5, in_place=False)

        moved = math.prod(shape) * BF16.itemsize * (5 if backward else 2)
        title = _title(name, shape, BF16)
        return self.case(title, call, inputs, moved, backward=backward, liger=liger)

    def images(self, name: str, sides: Shape, layout: str, backward: bool = False) -> Case:
        shape = self.shape(*sides)
        # As under autocast, a batch norm's parameters are fp32.
        dtype = BF16 if name == "group_norm" else FP32

        def inputs() -> list[Tensor]:
            x, grad = (self.values(shape, BF16, layout) for _ in range(2))
            return [x, *(self.values(shape[1:2], dtype) for _ in range(2)), *[grad] * backward]

        def call(library: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            if name == "group_norm":
                return library.group_norm(x, shape[1] // 8, weight, bias)
            return library.batch_norm(x, None, None, weight, bias, True)

        def liger(library: Any, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return library.liger_group_norm(x, weight, bias, shape[1], shape[1] // 8, 1e-5)

        # The moments need a pass of their own, and so do the sums of the gradient.
        moved = math.prod(shape) * BF16.itemsize * (8 if backward else 3)
        title, peer = _title(name, shape, layout, BF16), liger if name == "group_norm" else None
        return self.case(title, call, inputs, moved, backward=backward, liger=peer)


def _call(function: Callable[..., Any], *arguments: Any) -> Any:
    return function(*arguments)


def _both_passes(function: Callable[..., Tensor], first: Tensor, *others: Any) -> Any:
    leaf = first.detach().requires_grad_()
    with torch.enable_grad():
        result = function(leaf, *others[:-1])
    return result.detach(), *torch.autograd.grad(result, leaf, others[-1].to(result.dtype))


def _on_a_copy(bind: Callable[..., Work], first: Tensor, *others: Any) -> Work:
    """For a peer that overwrites `first`, and waits for the card anyway.

    It is copied again only when a check has given it new values, so the copy is not timed.
    """
    own, corner = first.clone(), first[0, :8].tolist()
    work = bind(own, *others)

    def refreshed() -> Any:
        nonlocal corner
        if (latest := first[0, :8].tolist()) != corner:
            corner = latest
            own.copy_(first)
        return work()

    return refreshed


def _title(name: str, shape: Shape, *details: object) -> str:
    words = (_NAMES.get(each, each) if isinstance(each, torch.dtype) else each for each in details)
    return " ".join([name, "x".join(map(str, shape)), *map(str, words)])


def softmax(make: Layers) -> Iterator[Case]:
    def along(name: str, sides: Shape, dim: int, dtype: torch.dtype) -> Case:
        shape = make.shape(*sides)
        has_liger = name == "softmax" and dim == len(shape) - 1
        return make.case(
            _title(name, shape, "dim", dim, dtype),
            lambda library, x: getattr(library, name)(x, dim),
            lambda: [make.values(shape, dtype)],
            math.prod(shape) * dtype.itemsize * (1 if name == "logsumexp" else 2),
            liger=(lambda library, x: library.liger_softmax(x)) if has_liger else None,
        )

    for sides in ((8192, 8192), (8191, 8193)):
        yield along("softmax", sides, 0, FP32)
        yield along("softmax", sides, 0, BF16)
        yield along("softmax", sides, 1, BF16)
        yield along("logsumexp", sides, 1, BF16)
    yield along("softmax", (8, 150, 256, 256), 1, BF16)
    yield along("log_softmax", (64, 151_936), 1, FP32)
    yield make.loss(8192, 50257)
    yield make.loss(8, 150, 256, 256)


def normalization(make: Layers) -> Iterator[Case]:
    for name in ("layer_norm", "rms_norm"):
        yield from (make.rows(name, 2**26 // width, width) for width in (64, 768, 1001, 4096))
    yield from (make.rows("layer_norm", 2**26 // width, width, True) for width in (64, 768, 4096))
    for layout in _LAYOUTS:
        yield make.images("group_norm", (16, 256, 128, 128), layout)
        yield make.images("group_norm", (16, 256, 127, 129), layout, backward=True)
        yield make.images("batch_norm", (64, 256, 56, 56), layout, backward=True)
        yield make.images("batch_norm", (256, 2048, 7, 7), layout, backward=True)


def copies(make: Layers) -> Iterator[Case]:
    def permuted(sides: Shape, order: Shape, dtype: torch.dtype) -> Case:
        shape = make.shape(*sides)
        return make.case(
            _title("contiguous", shape, "in the order", "".join(map(str, order)), dtype),
            lambda library, x: library.contiguous(x.permute(order)),
            lambda: [make.values(shape, dtype)],
            2 * math.prod(shape) * dtype.itemsize,
        )

    for sides in ((8192, 8192), (8191, 8193)):
        yield from (permuted(sides, (1, 0), dtype) for dtype in (FP32, BF16))
    yield permuted((64, 256, 56, 56), (0, 2, 3, 1), BF16)
    yield permuted((16, 2048, 32, 128), (0, 2, 1, 3), BF16)


def interpolate(make: Layers) -> Iterator[Case]:
    def doubled(mode: str, sides: Shape, layout: str, backward: bool) -> Case:
        shape = make.shape(*sides)
        shapes = [shape, *[(*shape[:2], 2 * shape[2], 2 * shape[3])] * backward]
        return make.case(
            _title(mode, shape, "× 2", layout, BF16),
            lambda library, x: library.interpolate(x, scale_factor=2.0, mode=mode),
            lambda: [make.values(each, BF16, layout) for each in shapes],
            5 * math.prod(shape) * BF16.itemsize * (1 + backward),
            backward=backward,
            peer_tolerance=_HALF_PEER_TOLERANCE if backward else None,
        )

    for mode, layout in (
        ("bilinear", "NCHW"),
        ("bilinear", "channels-last"),
        ("nearest", "channels-last"),
    ):
        yield from (doubled(mode, (16, 256, 128, 128), layout, each) for each in (False, True))
    yield doubled("bilinear", (16, 150, 127, 129), "NCHW", True)


def selection(make: Layers) -> Iterator[Case]:
    def chosen(name: str, sides: Shape, *k: int) -> Case:
        shape = make.shape(*sides)
        k = tuple(min(each, shape[-1] // 2) for each in k)
        return make.case(
            _title(name, shape, *k, FP32),
            lambda library, x: getattr(library, name)(x, *k, dim=-1)[0],
            lambda: [make.values(shape, FP32)],
            math.prod(shape) * FP32.itemsize,
        )

    yield chosen("topk", (8192, 32768), 64)
    yield chosen("topk", (8191, 32767), 63)
    yield chosen("topk", (65536, 256), 8)
    yield chosen("topk", (64, 151_936), 50)
    yield chosen("median", (8192, 8192))
    yield chosen("kthvalue", (2**24,), 2**22)


def scatter(make: Layers) -> Iterator[Case]:
    count, size, width = make.shape(2**19, 50_000, 128)

    def ids(kind: str) -> Tensor:
        uniform = torch.rand(count, device=make.device)
        # With a density of 1/x, as Zipf's law has it.
        return (size**uniform - 1 if kind == "Zipf" else size * uniform).long().clamp(0, size - 1)

    def added(kind: str, dtype: torch.dtype) -> Case:
        return make.case(
            _title("index_add", (count, width), "into", size, kind, dtype),
            lambda library, x, ids, rows: library.index_add(x, 0, ids, rows),
            lambda: [
                make.values((size, width), dtype),
                ids(kind),
                make.values((count, width), dtype),
            ],
            (count + 2 * size) * width * dtype.itemsize,
            peer_tolerance=_HALF_PEER_TOLERANCE if dtype is BF16 else 1e-4,
        )

    def gathered(kind: str) -> Case:
        return make.case(
            _title("index", (size, width), "by", count, kind, FP32),
            lambda library, x, ids: library.index(x, ids),
            lambda: [
                make.values((size, width), FP32),
                ids(kind),
                make.values((count, width), FP32),
            ],
            2 * (count + size) * width * FP32.itemsize,
            backward=True,
            peer_tolerance=1e-4,
        )

    for kind in ("uniform", "Zipf"):
        yield from (added(kind, FP32), added(kind, BF16), gathered(kind))


GROUPS = {
    each.__name__: each
    for each in (softmax, normalization, copies, interpolate, selection, scatter)
}
