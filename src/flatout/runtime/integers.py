"""Integer arithmetic for launch settings. Triton's own costs 3 µs a call, and its import."""

from collections.abc import Sequence


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def next_power_of_2(value: int) -> int:
    """The least power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of memory lie from a tensor's first to its last, both included."""
    if 0 in shape:
        return 0
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
