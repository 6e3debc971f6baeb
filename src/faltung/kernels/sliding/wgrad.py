"""The weight gradient: rows are (tap, channel), columns filters, the depth a box of positions.

The box slides through the planes of x. Each meets the last few planes of y, which stay in shared memory, and
so feeds all taps of the sliding axis. A program's teams of four warps divide the rows among them. Each has
one more warp that fetches for it, and a last warp sums y for the bias gradient.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from faltung.kernels.shared.common import divide, widen
from faltung.kernels.shared.hopper import (
    BOX,
    advance,
    barriers,
    left_layout,
    release,
    sum_layout,
    tile_layout,
)
from faltung.kernels.sliding.walk import leg_at, locate_tap, locate_weights, share_of, source_corner


class Form(NamedTuple):
    """All compiled in."""

    axes: Any  # with the samples
    slide: Any
    kernel: Any  # on the sliding axis
    window: Any
    loads: Any  # of x, over all programs: one for each chunk of the channels, and each tap that needs one
    chunks: Any
    columns: Any
    width: Any  # a load's channels
    stack: Any  # the loads that make a tile of 64 rows
    tiles: Any  # a team's
    teams: Any
    stages: Any
    bias: Any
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
    # Rows past the last load are never stored, so their buffers may hold anything.
    wanted = gl.minimum(gl.maximum(form.loads - first_load - TEAM * LOADS, 0), LOADS)
    step, end = share_of(split, walk)
    slot, lap, y_slot = 0, 1, 0
    while step < end:
        corner, first, count = leg_at(step, end, walk, axes, form.axes)
        first += walk.first_live
        for plane in range(first - (form.window - 1), first + count):
            loads = gl.where(plane < first, 0, wanted)
            mbarrier.wait(freed.index(slot), lap)
            for n in gl.static_range(LOADS + 1):
                mbarrier.expect(filled.index(slot), Y_BYTES + n * x.block_type.nbytes, pred=loads == n)
            for i in gl.static_range(LOADS):
                load = first_load + TEAM * LOADS + i
                start = source_corner(corner, plane, load, walk, axes, form)
                start += (first_channel + load % form.chunks * form.width,)
                buffer = x_buffers.index((slot * form.teams + TEAM) * LOADS + i)
                tma.async_copy_global_to_shared(x, start, filled.index(slot), buffer, pred=i < loads)
            if TEAM == 0:
                along = (corner[form.slide] + plane * walk.target_pitch,)
                y_start = corner[: form.slide] + along + corner[form.slide + 1 :] + (first_filter,)
                tma.async_copy_global_to_shared(y, y_start, filled.index(slot), y_buffers.index(y_slot))
            slot, lap = advance(slot, lap, form.stages)
            y_slot = advance(y_slot, 0, form.stages + form.window - 1)[0]
        step += count


@gluon.jit
def _multiply_plane(TEAM: gl.constexpr, sums, slot, y_slot, stacks, y_buffers, form):
    LEFT: gl.constexpr = left_layout(sum_layout(form.columns, stacks.dtype), stacks.dtype)
    updated = ()
    for tile in gl.static_range(form.tiles):
        left = stacks.index((slot * form.teams + TEAM) * form.tiles + tile).load(_stacked_layout(form.width))
        left = gl.permute(gl.reshape(left, [form.stack, BOX, form.width]), [0, 2, 1])
        left = gl.convert_layout(gl.reshape(left, [64, BOX]), LEFT, assert_trivial=True)
        running = ()
        for j in gl.static_range(form.window):
            behind = gl.where(y_slot < j, y_slot + (form.stages + form.window - 1), y_slot) - j
            right = y_buffers.index(behind).reshape([BOX, form.columns])
            running += (hopper.warpgroup_mma(left, right, sums[tile * form.window + j], is_async=True),)
        updated += hopper.warpgroup_mma_wait(0, deps=running)
    return updated


@gluon.jit
def _store(sums, first_load, first_column, partials, sides, axes, form):
    """One tile's sums, for each tap of the window."""
    LAYOUT: gl.constexpr = sum_layout(form.columns, gl.float16)
    row = gl.arange(0, 64, gl.SliceLayout(1, LAYOUT))[:, None]
    filter = first_column + gl.arange(0, form.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    load = first_load + row // form.width
    channel = load % form.chunks * form.width + row % form.width
    offsets, mask = locate_weights(channel, filter, sides[0], sides[1])
    for j in gl.static_range(form.window):
        tap_offset, exists = locate_tap(load, j, axes, form)
        gl.store(partials + (tap_offset + offsets), sums[j], mask=mask & (exists & (load < form.loads)))


@gluon.jit
def _sum_y(bias_sums, filters_left, ring, share, walk, axes, form):
    """All programs of a column see the same y, so those of the first rows sum it."""
    _, y_buffers, filled, freed = ring
    first_load, split = share
    ROWS: gl.constexpr = 16 if form.columns == 16 else 8
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [256 // form.columns, form.columns // 8], [1, 1], [1, 0])
    if form.bias:
        total = gl.zeros([ROWS, form.columns], gl.float32, LAYOUT)
        step, end = share_of(split, walk)
        slot, lap, y_slot = 0, 0, 0
        while step < end:
            first, count = leg_at(step, end, walk, axes, form.axes)[1:]
            for plane in range(1 - form.window, count):
                mbarrier.wait(filled.index(slot), lap)
                # The planes behind a leg belong to the leg before it, if there is one.
                if (first_load == 0) & ((plane >= 0) | (first == 0)):
                    tile = y_buffers.index(y_slot).reshape([BOX, form.columns])
                    for row in gl.static_range(0, BOX, ROWS):
                        total += tile.slice(row, ROWS).load(LAYOUT).to(gl.float32)
                release(freed.index(slot))
                slot, lap = advance(slot, lap, form.stages)
                y_slot = advance(y_slot, 0, form.stages + form.window - 1)[0]
            step += count
        column = gl.arange(0, form.columns, gl.SliceLayout(0, LAYOUT))
        gl.store(bias_sums + column, gl.sum(total, 0), mask=(column < filters_left) & (first_load == 0))


@gluon.jit
def _multiply(TEAM: gl.constexpr, tensors, ring, share, sides, walk, axes, form):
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
            if (plane >= 0) & (first_load + TEAM * form.tiles * form.stack < form.loads):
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
            sides,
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
    sides,  # the channels of x and of y
    partial_origin,
    bias_origin,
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
    ring = (
        x_buffers,
        y_buffers,
        barriers(form.stages, form.teams),
        barriers(form.stages, form.teams + form.bias),
    )
    hopper.fence_async_shared()

    partials += widen(split, form.wide) * split_stride
    first_column = column_tile * form.columns
    tensors = (stacks, partials + (pack * pack_stride + partial_origin), first_column)
    share = (row_tile * (form.teams * form.tiles * form.stack), split)
    firsts = (pack * sides[0].size, pack * sides[1].size + first_column)
    bias_sums, filters_left = partials + (bias_origin + firsts[1]), sides[1].size - first_column
    if form.teams == 2:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, share, sides, walk, axes, form)),
                (_multiply, (1, tensors, ring, share, sides, walk, axes, form)),
                (_fetch, (0, x, y, firsts, ring, share, walk, axes, form)),
                (_fetch, (1, x, y, firsts, ring, share, walk, axes, form)),
                (_sum_y, (bias_sums, filters_left, ring, share, walk, axes, form)),
            ],
            [4, 1, 1, 1],
            [224, 56, 56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, share, sides, walk, axes, form)),
                (_multiply, (1, tensors, ring, share, sides, walk, axes, form)),
                (_multiply, (2, tensors, ring, share, sides, walk, axes, form)),
                (_fetch, (0, x, y, firsts, ring, share, walk, axes, form)),
                (_fetch, (1, x, y, firsts, ring, share, walk, axes, form)),
                (_fetch, (2, x, y, firsts, ring, share, walk, axes, form)),
                (_sum_y, (bias_sums, filters_left, ring, share, walk, axes, form)),
            ],
            [4, 4, 1, 1, 1, 1],
            [152, 152, 56, 56, 56, 56],
        )
