"""A rough cost model, in microseconds, and the features of a product that a tree may split on.

The constants are a least-squares fit to 5,400 products on an H200, with a typical error of 14%.
They only have to put products in order: a tree learns where its own card's thresholds lie. Stored
trees split on these estimates, so the constants must not change.
"""

import math
from typing import NamedTuple

from flatout.padding.gemm import CHOICES, Choice, Gemm, Recipe, recipe_for, stagger_period
from flatout.runtime.integers import round_up


class _Kernels(NamedTuple):
    """The family that cuBLAS picks for a dtype and an alignment. Rates are per microsecond."""

    flops: float
    bytes_read: float
    bytes_written: float
    latency: float
    ramp: float  # More latency, as k grows to 1024.


_HALF = {
    2: _Kernels(119e6, 1.7e6, 1.3e6, 4.0, 5.9),
    4: _Kernels(212e6, 3.9e6, 1.6e6, 3.4, 5.5),
    16: _Kernels(790e6, 4.6e6, 2.8e6, 3.3, 2.1),
}
_KERNELS = {
    "float16": _HALF,
    "bfloat16": _HALF,
    "tf32": {
        4: _Kernels(103e6, 3.8e6, 2.2e6, 4.4, 5.3),
        16: _Kernels(302e6, 4.5e6, 3.1e6, 4.7, 2.4),
    },
    "float32": {
        4: _Kernels(47e6, 4.8e6, 2e6, 3.6, 6.0),
        16: _Kernels(48e6, 4.8e6, 2.4e6, 3.3, 6.6),
    },
}
_COPY_RATE, _COPY_LATENCY, _TRANSPOSE_RATE = 1.8e6, 2.4, 4.2e6
_EDGE_LATENCY, _EDGE_RATE, _REREAD_RATE = 8.9, 2.3e6, 6.4e6
_HOST_CALL, _HOST_STEP, _HOST_STAGGER = 15.0, 9.0, 57.0

# An eager product this short is bound by the host, which padding only burdens. A compiled one would
# lose more to the call of an operator that decides at run time than a right choice could gain.
_LEAST_WORTH_TIMING = 20.0


def estimate(gemm: Gemm, choice: Choice) -> float:
    recipe = recipe_for(gemm, choice)
    on_device, on_host = _product(gemm, recipe), _HOST_CALL
    if recipe is not None:
        copies = recipe.copied_sizes(gemm)
        on_device += sum(copies) / _COPY_RATE + len(copies) * _COPY_LATENCY
        on_device += _rearranging(gemm, recipe)
        on_host += (1 + len(copies)) * _HOST_STEP + recipe.staggered * _HOST_STAGGER
    return on_device if gemm.compiled else max(on_device, on_host)


def is_worth_timing(gemm: Gemm) -> bool:
    return _product(gemm, None) >= _LEAST_WORTH_TIMING


def _product(gemm: Gemm, recipe: Recipe | None) -> float:
    alignment = 16 if recipe else min(gemm.row_alignments)
    kernels = _KERNELS[gemm.dtype][4 if alignment == 8 else alignment]
    sizes = recipe or gemm
    m, k, n = sizes.m, sizes.k, sizes.n
    tiled_flops = 2 * round_up(m, 64) * round_up(k, 32) * round_up(n, 64)
    moving = gemm.itemsize * ((m + n) * k / kernels.bytes_read + m * n / kernels.bytes_written)
    latency = kernels.latency + kernels.ramp * min(k / 1024, 1)
    return gemm.batch * math.hypot(tiled_flops / kernels.flops, moving) + latency


def _rearranging(gemm: Gemm, recipe: Recipe) -> float:
    m, k, n = gemm.m, gemm.k, gemm.n
    if recipe.staggered:  # Each interleaved matrix reads all of B, and the edges all of A.
        rereading = (stagger_period(gemm) - 1) * k * n / _REREAD_RATE + m * k / _EDGE_RATE
        return _EDGE_LATENCY + gemm.itemsize * rereading
    return recipe.transposed_result * gemm.batch * m * n * gemm.itemsize / _TRANSPOSE_RATE


def features_of(gemm: Gemm) -> dict[str, float]:
    """What a model may ask about a product. Stored models refer to these by name: only add to them.

    Alignments are in bytes. A gain is a ratio of estimated times.
    """
    m, k, n = gemm.m, gemm.k, gemm.n
    a_alignment, b_alignment, result_alignment = gemm.row_alignments
    none, pad_all, layout, staggered = (estimate(gemm, choice) for choice in CHOICES)
    recipe = recipe_for(gemm, "layout")
    return {
        "m": m,
        "k": k,
        "n": n,
        "batch": gemm.batch,
        "shortest_side": min(m, k, n),
        "shortest_result_side": min(m, n),
        "result_elements": gemm.batch * m * n,
        "flops": gemm.flops,
        "bytes": gemm.bytes,
        "flops_per_byte": gemm.flops / gemm.bytes,
        "itemsize": gemm.itemsize,
        "tensor_cores": gemm.dtype != "float32",
        "transposed_a": gemm.transposed_a,
        "transposed_b": gemm.transposed_b,
        "compiled": gemm.compiled,
        "operand_alignment": min(a_alignment, b_alignment),
        "result_alignment": result_alignment,
        "alignment": min(gemm.row_alignments),
        "layout_copied_share": recipe.copied_bytes(gemm) / gemm.bytes if recipe else 0,
        "estimated_microseconds": none,
        "padding_gain": none / min(pad_all, layout, staggered),
        "layout_gain": none / layout,
        "layout_gain_over_all": pad_all / layout,
        "staggered_gain_over_layout": layout / staggered,
    }


FEATURES = tuple(features_of(Gemm(1, 1, 1, "float16")))
