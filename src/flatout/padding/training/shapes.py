"""Seeded streams of unaligned products to learn from."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from flatout.padding.gemm import DTYPES, Gemm

_LARGEST_EXPONENT = 16
# A low FLOP cap rejects nearly every draw. After this many, the range of sizes is halved.
_DRAWS_PER_RANGE = 200
_MOST_MISSES = 2000

_DTYPE_WEIGHTS = {"float16": 5, "bfloat16": 5, "float32": 4, "tf32": 1}
_ORDER_WEIGHTS = {(True, True): 3, (True, False): 19, (False, True): 19, (False, False): 19}

_COMPILED_SHARE = 0.25  # Of the products that no prepadded operand marks as compiled.

_WIDTHS = (256, 384, 512, 768, 1024, 1280, 1536, 1600, 2048, 2560, 3072, 4096, 5120, 8192)
# The vocabularies of GPT-2, BERT, RoBERTa, Whisper, XLM-R and others, and ImageNet-21k's classes.
_OUTPUTS = (50257, 30522, 28996, 50265, 51865, 250002, 32001, 32003, 49153, 21843, 10450, 1001)
# Vision transformers' patches and a class token, CLIP's text, Whisper's audio.
_SEQUENCES = (50, 77, 197, 257, 577, 785, 1025, 1370, 1500)


@dataclass(frozen=True)
class Limits:
    flops: float
    bytes: float

    def admit(self, gemm: Gemm) -> bool:
        fits = gemm.flops <= self.flops and gemm.bytes < self.bytes
        return fits and not gemm.is_aligned


def generated(seed: int, limits: Limits, dtypes: Sequence[str] = tuple(DTYPES)) -> Iterator[Gemm]:
    """Distinct products, distributed as those of PyTorch's AutoHeuristic training script.

    The three dtypes are equally likely, and a fifth of float32 products use TF32. Sizes up to
    65,536 are uniform for half of the products, and mostly powers of two for the rest. Both
    operands are transposed in 5% of products, and one of them in 63%. An operand is prepadded with
    probability 0.2. About half of the products stand for compiled code, and half of those trim for
    free. Products that are aligned or over the `limits` are drawn again.
    """
    return _stream(_generic_product, seed, limits, dtypes)


def model_like(seed: int, limits: Limits, dtypes: Sequence[str] = tuple(DTYPES)) -> Iterator[Gemm]:
    """Distinct products of the forward and backward passes of linear layers and attention."""
    return _stream(_model_product, seed, limits, dtypes)


def _stream(
    draw: Callable[[random.Random, str, Limits], Gemm],
    seed: int,
    limits: Limits,
    dtypes: Sequence[str],
) -> Iterator[Gemm]:
    """Ends when the limits leave nothing new to draw."""
    rng = random.Random(seed)
    seen: set[Gemm] = set()
    misses = 0
    while misses < _MOST_MISSES:
        (dtype,) = rng.choices(dtypes, [_DTYPE_WEIGHTS[dtype] for dtype in dtypes])
        gemm = draw(rng, dtype, limits)
        if gemm.prepadded_a or gemm.prepadded_b or rng.random() < _COMPILED_SHARE:
            gemm = replace(gemm, compiled=True, fused_trim=rng.random() < 0.5)
        gemm = gemm.normalised()
        misses += 1
        if limits.admit(gemm) and gemm not in seen:
            seen.add(gemm)
            misses = 0
            yield gemm


def _generic_product(rng: random.Random, dtype: str, limits: Limits) -> Gemm:
    length = rng.choice((_uniform_length, _power_length))
    exponents = range(_LARGEST_EXPONENT, 1, -1)
    for exponent, _ in itertools.product(exponents, range(_DRAWS_PER_RANGE)):
        gemm = Gemm(length(rng, exponent), length(rng, exponent), length(rng, exponent), dtype)
        if limits.admit(gemm):
            break
    ((transposed_a, transposed_b),) = rng.choices(
        list(_ORDER_WEIGHTS), list(_ORDER_WEIGHTS.values())
    )
    return replace(
        gemm,
        transposed_a=transposed_a,
        transposed_b=transposed_b,
        prepadded_a=rng.random() < 0.2,
        prepadded_b=rng.random() < 0.2,
    )


def _uniform_length(rng: random.Random, largest_exponent: int) -> int:
    return rng.randint(1, 1 << largest_exponent)


def _power_length(rng: random.Random, largest_exponent: int) -> int:
    if rng.random() < 0.75:
        return 1 << rng.randint(1, largest_exponent)
    power = 1 << rng.randint(1, largest_exponent - 1)
    return rng.randint(power + 1, 2 * power - 1)


def _model_product(rng: random.Random, dtype: str, limits: Limits) -> Gemm:
    kind = rng.random()
    if kind < 0.2:
        return _attention_product(rng, dtype)
    width = rng.choice(_WIDTHS)
    tokens = rng.choice(
        (
            1 << rng.randint(0, 15),
            1 << rng.randint(8, 14),
            rng.choice(_SEQUENCES) << rng.randint(0, 6),
            _log_uniform(rng, 2, 32768),
        )
    )
    if kind < 0.6:  # An output layer.
        inputs, outputs = width, rng.choice((rng.choice(_OUTPUTS), _log_uniform(rng, 2, 262144)))
    elif kind < 0.9:  # Either half of a gated or pruned feed-forward block.
        hidden = rng.choice((8 * width // 3, _log_uniform(rng, width // 2, 4 * width)))
        inputs, outputs = rng.sample((width, hidden), 2)
    else:  # A layer over raw features.
        inputs, outputs = (
            _log_uniform(rng, 3, 8192),
            rng.choice((width, _log_uniform(rng, 8, 4096))),
        )
    forward = Gemm(tokens, inputs, outputs, dtype, transposed_b=True)
    input_gradient = Gemm(tokens, outputs, inputs, dtype)
    weight_gradient = Gemm(outputs, tokens, inputs, dtype, transposed_a=True)
    return rng.choice((forward, forward, input_gradient, weight_gradient))


def _attention_product(rng: random.Random, dtype: str) -> Gemm:
    length = rng.choice((rng.choice(_SEQUENCES), _log_uniform(rng, 16, 4096)))
    head, batch = rng.choice((32, 64, 64, 80, 128)), rng.choice((8, 12, 16)) << rng.randint(0, 6)
    scores = Gemm(length, head, length, dtype, transposed_b=True, batch=batch)
    mixing = Gemm(length, length, head, dtype, transposed_a=rng.random() < 0.4, batch=batch)
    return rng.choice((scores, mixing))


def _log_uniform(rng: random.Random, low: int, high: int) -> int:
    return round(low * (high / low) ** rng.random())
