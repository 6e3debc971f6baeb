"""The weight gradient at stride 1: rows are (tap, channel), columns filters, the depth a box of positions.

The box slides through the planes of x. Each meets the last few planes of y, which stay in shared memory, and
so feeds all taps of the sliding axis. A program's teams of four warps divide the rows among them. Each has
one more warp that fetches for it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from faltung.kernels.common import divide, widen
from faltung.kernels.sliding_parts import (
    BOX,
    advance,
    barriers,
    left_layout,
    leg_at,
    release,
    share_of,
    sum_layout,
    tap_corner,
    tap_offset,
    tile_layout,
)


class Form(NamedTuple):
    """All compiled in."""

    axes: Any  # with the samples
    slide: Any
    window: Any  # the taps of the sliding axis
    loads: Any  # of x, over all programs: one for each chunk of the channels, and each tap of the other axes
    chunks: Any
    columns: Any
    width: Any  # a load's channels
    stack: Any  # the loads that make a tile of 64 rows
    tiles: Any  # a team's
    teams: Any
    stages: Any
    wide: Any


@gluon.constexpr_function
def _stacked_layout(width):
    """Reads a stack of (position, channel) matrices so that its transpose is a left operand."""

    def row(bit):
        return [0, bit] if bit < width else [64 * bit // width, 0]

    registers = [[1, 0], row(8), [8, 0], [16, 0], [32, 0]]
    lanes = [[2, 0], [4, 0], row(1), row(2), row(4)]
    return gl.DistributedLinearLayout(registers, lanes, [row(16), row(32)], [], [64 * 64 // width, width])


@gluon.jit
def _fetch(TEAM: gl.constexpr, x, y, firsts, ring, share, walk, axes, form):
    """The first team's warp also fetches y. A leg begins with steps that only bring the planes behind it."""
    x_buffers, y_buffers, filled, freed = ring
    first_channel, first_filter = firsts
    first_load, split = share
    LOADS: gl.constexpr = form.tiles * form.stack
    Y_BYTES: gl.constexpr = y.block_type.nbytes if TEAM == 0 else 0
    step, end = share_of(split, walk)
    slot, lap, y_slot = 0, 1, 0
    while step < end:
        corner, first, count = leg_at(step, end, walk, axes, form.axes)
        for plane in range(first - (form.window - 1), first + count):
            mbarrier.wait(freed.index(slot), lap)
            if plane < first:
                mbarrier.expect(filled.index(slot), Y_BYTES)
            else:
                mbarrier.expect(filled.index(slot), Y_BYTES + LOADS * x.block_type.nbytes)
                for i in gl.static_range(TEAM * LOADS, (TEAM + 1) * LOADS):
                    load = first_load + i
                    # Past the last load, a plane outside x fills the buffer without reading memory.
                    start = tap_corner(corner, gl.where(load < form.loads, plane, -1), load, axes, form)
                    start += (first_channel + load % form.chunks * form.width,)
                    buffer = x_buffers.index(slot * (form.teams * LOADS) + i)
                    tma.async_copy_global_to_shared(x, start, filled.index(slot), buffer)
            if TEAM == 0:
                y_plane = (plane - axes[form.slide].origin,)
                y_start = corner[: form.slide] + y_plane + corner[form.slide + 1 :] + (first_filter,)
                tma.async_copy_global_to_shared(y, y_start, filled.index(slot), y_buffers.index(y_slot))
            slot, lap = advance(slot, lap, form.stages)
            y_slot = advance(y_slot, 0, form.stages + form.window - 1)[0]
        step += count


@gluon.jit
def _multiply_plane(TEAM: gl.constexpr, sums, slot, y_slot, stacks, y_buffers, form):
    LEFT: gl.constexpr = left_layout(sum_layout(form.columns, stacks.dtype), stacks.dtype)
    running = ()
    for tile in gl.static_range(form.tiles):
        left = stacks.index((slot * form.teams + TEAM) * form.tiles + tile).load(_stacked_layout(form.width))
        left = gl.permute(gl.reshape(left, [form.stack, BOX, form.width]), [0, 2, 1])
        left = gl.convert_layout(gl.reshape(left, [64, BOX]), LEFT, assert_trivial=True)
        for j in gl.static_range(form.window):
            behind = gl.where(y_slot < j, y_slot + (form.stages + form.window - 1), y_slot) - j
            right = y_buffers.index(behind).reshape([BOX, form.columns])
            running += (hopper.warpgroup_mma(left, right, sums[tile * form.window + j], is_async=True),)
    return hopper.warpgroup_mma_wait(0, deps=running)


@gluon.jit
def _store(sums, first_load, first_column, partials, channels, filters, axes, form):
    """One tile's sums, for each tap of the window."""
    LAYOUT: gl.constexpr = sum_layout(form.columns, gl.float16)
    row = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    filter = first_column + gl.arange(0, form.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    load = first_load + row // form.width
    channel = load % form.chunks * form.width + row % form.width
    mask = (load < form.loads) & (channel < channels.size) & (filter < filters.size)
    if channels.per_group is not None:
        mask &= channel // channels.per_group == filter // filters.per_group
        channel %= channels.per_group
    rows = tap_offset(load, axes, form) + channel * channels.weight_stride
    pointers = partials + (rows + filter * filters.weight_stride)
    for j in gl.static_range(form.window):
        gl.store(pointers + j * axes[form.slide].tap_stride, sums[j], mask=mask)


@gluon.jit
def _multiply(TEAM: gl.constexpr, tensors, ring, share, channels, filters, walk, axes, form):
    stacks, partials, first_column = tensors
    first_load, split = share
    _, y_buffers, filled, freed = ring
    zeros = gl.zeros([64, form.columns], gl.float32, sum_layout(form.columns, stacks.dtype))
    sums = ()
    for _ in gl.static_range(form.tiles * form.window):
        sums += (zeros,)
    step, end = share_of(split, walk)
    slot, lap, y_slot = 0, 0, 0
    while step < end:
        count = leg_at(step, end, walk, axes, form.axes)[2]
        for plane in range(1 - form.window, count):
            mbarrier.wait(filled.index(slot), lap)
            if plane >= 0:
                sums = _multiply_plane(TEAM, sums, slot, y_slot, stacks, y_buffers, form)
            release(freed.index(slot))
            slot, lap = advance(slot, lap, form.stages)
            y_slot = advance(y_slot, 0, form.stages + form.window - 1)[0]
        step += count
    for tile in gl.static_range(form.tiles):
        tile_load = first_load + (TEAM * form.tiles + tile) * form.stack
        _store(
            sums[tile * form.window : (tile + 1) * form.window],
            tile_load,
            first_column,
            partials,
            channels,
            filters,
            axes,
            form,
        )


@gluon.jit
def weight_gradient(
    x,
    y,
    partials,
    axes,
    walk,
    channels,
    filters,
    partial_origin,
    pack_stride,
    split_stride,
    row_tiles,
    column_tiles,
    packs,
    form,
):
    rest, row_tile = divide(gl.program_id(0), row_tiles)
    rest, column_tile = divide(rest, column_tiles)
    split, pack = divide(rest, packs)
    TILES: gl.constexpr = form.stages * form.teams * form.tiles
    x_buffers = gl.allocate_shared_memory(x.dtype, [TILES * form.stack] + x.block_type.shape, x.layout)
    y_buffers = gl.allocate_shared_memory(
        y.dtype, [form.stages + form.window - 1] + y.block_type.shape, y.layout
    )
    stacks = x_buffers._reinterpret(
        x.dtype, [TILES, form.stack * BOX, form.width], tile_layout(form.width, x.dtype)
    )
    ring = (x_buffers, y_buffers, barriers(form.stages, form.teams), barriers(form.stages, form.teams))
    hopper.fence_async_shared()

    partials += widen(split, form.wide) * split_stride + (pack * pack_stride + partial_origin)
    first_column = column_tile * form.columns
    tensors = (stacks, partials, first_column)
    share = (row_tile * (form.teams * form.tiles * form.stack), split)
    firsts = (pack * channels.size, pack * filters.size + first_column)
    if form.teams == 2:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, share, channels, filters, walk, axes, form)),
                (_multiply, (1, tensors, ring, share, channels, filters, walk, axes, form)),
                (_fetch, (0, x, y, firsts, ring, share, walk, axes, form)),
                (_fetch, (1, x, y, firsts, ring, share, walk, axes, form)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, share, channels, filters, walk, axes, form)),
                (_multiply, (1, tensors, ring, share, channels, filters, walk, axes, form)),
                (_multiply, (2, tensors, ring, share, channels, filters, walk, axes, form)),
                (_fetch, (0, x, y, firsts, ring, share, walk, axes, form)),
                (_fetch, (1, x, y, firsts, ring, share, walk, axes, form)),
                (_fetch, (2, x, y, firsts, ring, share, walk, axes, form)),
            ],
            [4, 4, 1, 1, 1],
            [160, 160, 32, 32, 32],
        )
