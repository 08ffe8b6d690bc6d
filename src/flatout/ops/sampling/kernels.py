"""The kernels behind 2-D `grid_sample` and its gradients.

Scattered reads of an image stored channel by channel use 4 bytes of each 32-byte sector. So the
image is first repacked with a pixel's channels side by side, unless the grid is smooth enough to
read it well as it is. That is judged on the device, so that the host never waits for the grid.
"""

import triton
import triton.language as tl

from flatout.ops.sampling.geometry import (
    CHANNEL,
    IMAGE,
    PACKED,
    SAMPLES,
    SPATIAL,
    Geometry,
    Method,
    locate,
    plane_offsets,
    read_grid,
    taps_at,
    tile_of,
)
from flatout.ops.tiles import Axis, inside, offsets, widened
from flatout.runtime.coalescing import arranged, load, store
from flatout.runtime.kernel_helpers import narrow

# Up to this many channels, a thread takes a point and reads its planes one after another.
FEW_CHANNELS = tl.constexpr(4)
_PROBES = tl.constexpr(32)


@triton.jit(do_not_specialize=["pixel_blocks", "channel_blocks"])
def repack_kernel(
    source_ptr: tl.tensor,
    target_ptr: tl.tensor,
    grid_ptr: tl.tensor,
    geometry: Geometry,
    pixels: Axis,
    pixel_blocks: tl.tensor,
    channel_blocks: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    PIXELS: tl.constexpr,
    CHANNELS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Copy images to or from channels-last.

    With a `grid_ptr`, an image whose grid is smooth is skipped, and its copy starts with a NaN.
    """
    # Backwards, so that the images sampled first are the ones still in the cache.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    batch, pixel, channel = tile_of(program, pixel_blocks, channel_blocks, PIXELS, CHANNELS, WIDE)
    if grid_ptr is None or not _is_smooth(grid_ptr, geometry, batch, CHANNELS):
        mask = inside(pixels, pixel) & inside(geometry.channels, channel)
        source = plane_offsets(geometry, batch, channel, SOURCE) + offsets(pixels, pixel, SOURCE)
        target = plane_offsets(geometry, batch, channel, TARGET) + offsets(pixels, pixel, TARGET)
        values = load(source_ptr + source, mask, SPATIAL, EVICTION="evict_first")
        if values.dtype != target_ptr.dtype.element_ty:
            values = narrow(values, target_ptr.dtype.element_ty)
        store(target_ptr + target, values, mask, SPATIAL)
    elif program % (pixel_blocks * channel_blocks) == 0:
        mark = narrow(tl.full((), float("nan"), tl.float32), target_ptr.dtype.element_ty)
        tl.store(target_ptr + offsets(geometry.batch, batch, TARGET), mark)


@triton.jit(do_not_specialize=["point_blocks", "channel_blocks"])
def sample_kernel(
    image_ptr: tl.tensor,
    grid_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    packed_ptr: tl.tensor,
    geometry: Geometry,
    method: Method,
    point_blocks: tl.tensor,
    channel_blocks: tl.tensor,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    BY_PLANE: tl.constexpr,
    PAIRS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Read each image from its packed copy, unless there is none or it starts with a NaN.

    A channels-last tile must have fewer points than there are threads, so that each thread works
    out the taps that it needs, or Triton would pass every tap's address through shared memory. A
    packed image is therefore read in `PARTS` turns. So is a planar one with `PAIRS`, where two
    threads share each point of a scattered grid.
    """
    program = widened(tl.program_id(0), WIDE)
    place = tile_of(program, point_blocks, channel_blocks, POINTS, CHANNELS, WIDE)
    batch, point, channel = place
    first_part = program // channel_blocks % point_blocks * POINTS
    first_part += tl.arange(0, POINTS // PARTS)[:, None]
    first_channel = program % channel_blocks * CHANNELS
    channels = (first_channel, tl.minimum(first_channel + CHANNELS, geometry.channels.length))
    tensors = (image_ptr, grid_ptr, samples_ptr)
    if packed_ptr is not None and _is_filled(packed_ptr, geometry, batch):
        for start in tl.static_range(0, POINTS, POINTS // PARTS):
            part = (batch, first_part + start, channel)
            _sample(packed_ptr, grid_ptr, samples_ptr, geometry, method, part, PACKED)
    elif PAIRS and not _is_smooth(grid_ptr, geometry, batch, CHANNELS):
        for start in tl.static_range(0, POINTS, POINTS // PARTS):
            _sample_planes(tensors, geometry, method, (batch, first_part + start, channels), True)
    elif BY_PLANE:
        _sample_planes(tensors, geometry, method, (batch, point, channels), False)
    else:
        _sample(image_ptr, grid_ptr, samples_ptr, geometry, method, place, IMAGE)


@triton.jit
def _is_filled(packed_ptr: tl.tensor, geometry: Geometry, batch: tl.tensor) -> tl.tensor:
    first = tl.load(packed_ptr + offsets(geometry.batch, batch, PACKED)).to(tl.float32)
    return first == first


@triton.jit
def _is_smooth(
    grid_ptr: tl.tensor, geometry: Geometry, batch: tl.tensor, CHANNELS: tl.constexpr
) -> tl.tensor:
    """Whether, in a sample of an image's grid, consecutive points mostly walk along its rows."""
    # A few short runs, since every program asks this and scattered reads would add up.
    probe, spacing = tl.arange(0, _PROBES), tl.cast(geometry.points.length // 7, batch.dtype)
    point = (probe // 8 + 2) * spacing + probe % 8
    x, y = read_grid(grid_ptr, geometry, batch, point)
    next_x, next_y = read_grid(grid_ptr, geometry, batch, point + 4)
    across = tl.abs(next_x - x) * geometry.width.length
    down = tl.abs(next_y - y) * geometry.height.length
    # The grid spans two units, so these are 16 pixels over the four points, and 3 or 2.
    is_near = (across <= 32) & (down <= (6 if CHANNELS <= FEW_CHANNELS else 4))
    return tl.sum(is_near.to(tl.int32)) > _PROBES // 2


@triton.jit
def _sample(
    source_ptr: tl.tensor,
    grid_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    geometry: Geometry,
    method: Method,
    place: tl.tuple,
    SOURCE: tl.constexpr,
) -> None:
    batch, point, channel = place
    # Wide stores would give a thread several points, which scatters the loads from a planar image.
    # Triton gives tiles of one shape the same width, so this tile gets a shape of its own.
    if isinstance(geometry.channels.strides[SOURCE][0], tl.tensor):
        point, channel = point[:, :, None], channel[:, :, None]
    rows, columns = taps_at(grid_ptr, geometry, method, batch, point)
    mask = inside(geometry.points, point) & inside(geometry.channels, channel)
    total = _blend(source_ptr, geometry, (batch, channel), rows, columns, mask, SOURCE)
    _store(samples_ptr, geometry, (batch, point, channel), total, mask)


@triton.jit
def _sample_planes(
    tensors: tl.tuple, geometry: Geometry, method: Method, place: tl.tuple, PAIRS: tl.constexpr
) -> None:
    """Sample a range of channels in turn.

    Neighbouring taps share a sector. With other planes' loads between them, a scattered grid would
    push it out of the L1 cache first.
    """
    image_ptr, grid_ptr, samples_ptr = tensors
    batch, point, channels = place
    point = point[:, :, None]  # As in `_sample`.
    rows, columns = taps_at(grid_ptr, geometry, method, batch, point)
    mask = inside(geometry.points, point)
    for channel in range(channels[0], channels[1]):
        plane = (batch, tl.full((1, 1, 1), channel, batch.dtype))
        if PAIRS:
            total = _blend_in_pairs(image_ptr, geometry, plane, rows, columns, mask)
        else:
            total = _blend(image_ptr, geometry, plane, rows, columns, mask, IMAGE)
        _store(samples_ptr, geometry, (batch, point, plane[1]), total, mask)


@triton.jit
def _blend(
    source_ptr: tl.tensor,
    geometry: Geometry,
    planes: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    mask: tl.tensor,
    SOURCE: tl.constexpr,
) -> tl.tensor:
    batch, channel = planes
    total = tl.zeros(mask.shape, tl.float32)
    for row in tl.static_range(len(rows[0])):
        line = tl.zeros(mask.shape, tl.float32)
        for column in tl.static_range(len(columns[0])):
            y, x = rows[0][row], columns[0][column]
            tap, hit = locate(geometry, batch, channel, y, x, mask, SOURCE)
            line += (
                load(source_ptr + tap, hit, SPATIAL, OTHER=0).to(tl.float32) * columns[1][column]
            )
        total += line * rows[1][row]
    return total


@triton.jit
def _blend_in_pairs(
    image_ptr: tl.tensor,
    geometry: Geometry,
    plane: tl.tuple,
    rows: tl.tuple,
    columns: tl.tuple,
    mask: tl.tensor,
) -> tl.tensor:
    """A bilinear blend whose two columns are one load, which halves the lookups in the cache."""
    batch, channel = plane
    side = tl.arange(0, 2)[None, :, None]
    sides = tl.zeros((mask.shape[0], 2, 1), tl.float32)
    for row in tl.static_range(2):
        y, x = rows[0][row], columns[0][0] + side
        tap, hit = locate(geometry, batch, channel, y, x, mask, IMAGE)
        sides += load(image_ptr + tap, hit, SPATIAL, OTHER=0).to(tl.float32) * rows[1][row]
    return tl.sum(sides * tl.where(side == 0, columns[1][0], columns[1][1]), 1, keep_dims=True)


@triton.jit
def _store(
    samples_ptr: tl.tensor, geometry: Geometry, place: tl.tuple, total: tl.tensor, mask: tl.tensor
) -> None:
    batch, point, channel = place
    at = plane_offsets(geometry, batch, channel, SAMPLES)
    at += offsets(geometry.points, point, SAMPLES)  # A hint on a call's result would be lost.
    if len(at.shape) == 3:  # A planar tile, which must not be widened.
        at = tl.multiple_of(at, [1, 1, 1])
    samples = narrow(total, samples_ptr.dtype.element_ty)
    store(samples_ptr + at, samples, mask, SPATIAL, "evict_first")


@triton.jit(do_not_specialize=["point_blocks"])
def sample_backward_kernel(
    grid_ptr: tl.tensor,
    image_ptr: tl.tensor,
    samples_grad_ptr: tl.tensor,
    packed_grad_ptr: tl.tensor,
    grid_grad_ptr: tl.tensor,
    geometry: Geometry,
    method: Method,
    point_blocks: tl.tensor,
    POINTS: tl.constexpr,
    CHANNELS: tl.constexpr,
    READ_AS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """Add to a channels-last fp32 gradient of the image, and write the contiguous one of the grid.

    Either may be None. The image has the strides of `READ_AS`, which is `IMAGE` or `PACKED`.
    """
    batch, point, lanes = tile_of(tl.program_id(0), point_blocks, 1, POINTS, CHANNELS, WIDE)
    rows, columns = taps_at(grid_ptr, geometry, method, batch, point)
    in_points = inside(geometry.points, point)
    by_x, by_y = tl.zeros((POINTS, CHANNELS), tl.float32), tl.zeros((POINTS, CHANNELS), tl.float32)
    for first in range(0, geometry.channels.length, CHANNELS):
        channel = first + lanes
        mask = in_points & inside(geometry.channels, channel)
        at = plane_offsets(geometry, batch, channel, SAMPLES)
        at += offsets(geometry.points, point, SAMPLES)
        at = tl.max_contiguous(at, [1, 1])  # So that threads lie across channels, as for the taps.
        grad = load(samples_grad_ptr + at, mask, CHANNEL, OTHER=0).to(tl.float32)
        for row in tl.static_range(len(rows[0])):
            for column in tl.static_range(len(columns[0])):
                y, x = rows[0][row], columns[0][column]
                if packed_grad_ptr is not None:
                    tap, hit = locate(geometry, batch, channel, y, x, mask, PACKED)
                    share = grad * (rows[1][row] * columns[1][column])
                    _add(packed_grad_ptr + tap, share, hit)
                if grid_grad_ptr is not None and method.mode != "nearest":
                    tap, hit = locate(geometry, batch, channel, y, x, mask, READ_AS)
                    pull = grad * load(image_ptr + tap, hit, CHANNEL, OTHER=0).to(tl.float32)
                    by_x += pull * (rows[1][row] * columns[2][column])
                    by_y += pull * (rows[2][row] * columns[1][column])
    if grid_grad_ptr is not None:
        dtype: tl.constexpr = grid_grad_ptr.dtype.element_ty
        pair_ptr = grid_grad_ptr + (batch * geometry.points.length + point) * 2
        tl.store(pair_ptr, narrow(tl.sum(by_x, 1, keep_dims=True), dtype), in_points)
        tl.store(pair_ptr + 1, narrow(tl.sum(by_y, 1, keep_dims=True), dtype), in_points)


@triton.jit
def _add(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    pointers, mask = arranged(pointers, CHANNEL), arranged(mask, CHANNEL)
    tl.atomic_add(pointers, arranged(values, CHANNEL), mask, sem="relaxed")
