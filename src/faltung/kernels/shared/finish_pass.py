"""Copy a tensor into another layout, or onto itself, and apply an epilogue on the way."""

import triton
import triton.language as tl

from faltung.kernels.shared.common import (
    add_half_tf32_unit,
    cut_to_tf32,
    divide,
    offset_of,
    program,
    tile_at,
)
from faltung.kernels.shared.epilogue import finish


@triton.jit
def coordinates_of(row, channel, inner_sizes, AXES: tl.constexpr, RUN: tl.constexpr):
    """(outermost, channel, *others) for rows that count through `AXES` axes.

    `inner_sizes` are divisors, the last axis first and in units of `RUN`. Dividing whole runs lets the
    compiler see that the rows of one run are adjacent.
    """
    inner = ()
    if AXES > 1:
        within = row % RUN
        row, run = divide(row // RUN, inner_sizes[0])
        inner = (run * RUN + within,)
        for axis in tl.static_range(1, AXES - 1):
            row, position = divide(row, inner_sizes[axis])
            inner = (position,) + inner
    return (row, channel) + inner


@triton.jit
def tile_pointers(base, coordinates, strides, SCATTERED: tl.constexpr):
    """Pointers to a (channels, rows) tile."""
    return tile_at(base, offset_of(coordinates, strides), SCATTERED)


@triton.jit
def copy_tiles(
    source,
    target,
    epilogue,
    source_strides,
    target_strides,
    source_rows,
    source_channels,
    rows,
    channels,
    inner_sizes,
    channel_tiles,
    AXES: tl.constexpr,
    RUN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    SOURCE_SCATTERED: tl.constexpr,
    TARGET_SCATTERED: tl.constexpr,
    FINISH: tl.constexpr,
    TO_TF32: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Any strides. What the target has beyond the source's rows and channels becomes zero."""
    row_tile, channel_tile = divide(program(WIDE), channel_tiles)
    channel = channel_tile * CHANNELS + tl.arange(0, CHANNELS)[:, None]
    row = row_tile * ROWS + tl.arange(0, ROWS)[None, :]
    at = coordinates_of(row, channel, inner_sizes, AXES, RUN)
    in_source = (channel < source_channels) & (row < source_rows)
    value = tl.load(tile_pointers(source, at, source_strides, SOURCE_SCATTERED), mask=in_source, other=0)
    mask = (channel < channels) & (row < rows)
    if TO_TF32:
        value = cut_to_tf32(add_half_tf32_unit(value))
    if FINISH:
        if value.dtype.is_floating():
            value = value.to(tl.float32)
        value = finish(value, epilogue, at, channel < channels, mask, target.dtype.element_ty)
    tl.store(tile_pointers(target, at, target_strides, TARGET_SCATTERED), value, mask=mask)


@triton.jit
def _finish_block(source, target, epilogue, index, mask, runs_per_plane, channels, RUN: tl.constexpr):
    plane, _ = divide(index // RUN, runs_per_plane)
    _, channel = divide(plane, channels)
    value = tl.load(source + index, mask=mask)
    if value.dtype.is_floating():
        value = value.to(tl.float32)
    value = finish(value, epilogue, (index, channel), mask, mask, target.dtype.element_ty)
    tl.store(target + index, value, mask=mask)


@triton.jit
def finish_flat(
    source,
    target,
    epilogue,
    count,
    runs_per_plane,
    channels,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Dense tensors in one layout, in whole vectors whatever their sizes.

    A plane is the adjacent elements that share a channel: one in channels-last.
    """
    start = program(WIDE) * BLOCK
    if start + BLOCK <= count:  # a mask that may end inside a vector would split every access
        index, everywhere = start + tl.arange(0, BLOCK), tl.full((BLOCK,), True, tl.int1)
        _finish_block(source, target, epilogue, index, everywhere, runs_per_plane, channels, RUN)
    else:
        for first in range(start, count, 256):
            rest = first + tl.arange(0, 256)
            _finish_block(source, target, epilogue, rest, rest < count, runs_per_plane, channels, RUN)
