"""PSGD's random probes, drawn and added to the gradient in one pass."""

import triton
import triton.language as tl

from flatout.optim.compiler.kernels import FIRST_MIXER, SECOND_MIXER, STEP_STRIDE, mix


@triton.jit
def _hash(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    return mix(mix(key + index.to(tl.uint32) * STEP_STRIDE, FIRST_MIXER), SECOND_MIXER)


@triton.jit(do_not_specialize_on_alignment=["seeds_ptr", "counts_ptr"])
def dampen_kernel(
    source_ptr: tl.tensor,
    probe_ptr: tl.tensor,
    image_ptr: tl.tensor,
    seeds_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    dampening: float,
    relative_dampening: float,
    length: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    blocks = tl.cdiv(length, BLOCK)
    member = tl.program_id(0) // blocks
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    bits = _hash(
        _hash(tl.load(seeds_ptr + member).to(tl.uint32), tl.load(counts_ptr + member)), index
    )
    radius = tl.sqrt(-2.0 * tl.log(((bits >> 16).to(tl.float32) + 0.5) / 65536))
    probe = radius * tl.cos((bits & 65535).to(tl.float32) * (6.283185307179586 / 65536))

    offsets, inside = member * length + index, index < length
    source = tl.load(source_ptr + offsets, inside)
    image = source + (dampening + relative_dampening * tl.abs(source)) * probe
    tl.store(probe_ptr + offsets, probe, inside)
    tl.store(image_ptr + offsets, image, inside)
