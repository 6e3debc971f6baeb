"""The weight gradient: rows are (patch, tap of the last axis, channel), columns filters, the depth a box.

As in `kernels.sliding.wgrad`, each plane of x meets the last few planes of y. Tensor cores take TF32 only
with the depth innermost, which is how channels-first y lies. Teams of four warps divide the rows among them.
One more warp fetches, and two sum y for the bias gradient.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from faltung.kernels.halo.patches import (
    UNIT,
    as_left,
    filled_address,
    gather,
    leg_at,
    offset_in,
    shift_of,
    split_rows,
    split_words,
    with_channel,
)
from faltung.kernels.shared.common import divide, widen
from faltung.kernels.shared.hopper import BOX, advance, barriers, release, sum_layout, tile_layout
from faltung.kernels.sliding.walk import locate_tap, locate_weights, source_corner


class Form(NamedTuple):
    """All compiled in."""

    axes: Any  # with the samples
    slide: Any
    kernel: Any  # on the sliding axis, if it has a window
    window: Any
    columns: Any
    positions: Any  # of a box, which fill 128 bytes
    patches: Any  # a program's
    tiles: Any  # of 64 rows, in a program
    teams: Any
    stages: Any
    paired: Any  # as in `split_rows`
    gap: Any  # as in `gather`
    y_channels_first: Any
    y_row: Any  # the elements of a row of y in shared memory
    bias: Any
    wide: Any


@gluon.jit
def _planes_of(leg, legs, axes, form):
    corner, first = leg_at(leg, legs, axes, form)
    return corner, first, gl.minimum(legs.length, legs.end_plane - first)


@gluon.jit
def _fetch(x, y, units, firsts, ring, share, legs, axes, patch, form):
    """A leg begins with steps that only bring the planes of y behind it."""
    _, filled, freed = ring
    first_channel, first_filter = firsts
    first_load, split, splits = share
    Y_SLOTS: gl.constexpr = form.stages + form.window - 1
    Y_BYTES: gl.constexpr = form.columns * 128
    Y_PARTS: gl.constexpr = 1 if form.y_channels_first else form.columns // form.y_row
    slot, lap, y_slot = 0, 1, 0
    for leg in range(split, legs.count, splits):
        corner, first, count = _planes_of(leg, legs, axes, form)
        for plane in range(first - (form.window - 1), first + count):
            barrier = filled.index(slot)
            mbarrier.wait(freed.index(slot), lap)
            mbarrier.expect(barrier, Y_BYTES, pred=plane < first)
            mbarrier.expect(barrier, Y_BYTES + form.patches * patch.nbytes, pred=plane >= first)
            along = (corner[form.slide] + plane * legs.target_pitch,)
            y_corner = corner[: form.slide] + along + corner[form.slide + 1 :]
            for i in gl.static_range(Y_PARTS):
                y_start = with_channel(
                    y_corner, first_filter + i * form.y_row, form.y_channels_first, form.axes
                )
                unit = (y_slot * Y_PARTS + i) * (Y_BYTES // Y_PARTS // UNIT)
                tma.async_copy_global_to_shared(y, y_start, barrier, units[1].index(unit))
            for i in gl.static_range(form.patches):
                tap, chunk = divide(first_load + i, legs.chunks)
                start = source_corner(corner, plane, tap, legs, axes, form)
                start = with_channel(
                    start, first_channel + chunk * patch.depth, patch.channels_first, form.axes
                )
                unit = Y_SLOTS * Y_BYTES // UNIT + (slot * form.patches + i) * patch.units
                tma.async_copy_global_to_shared(x, start, barrier, units[0].index(unit), pred=plane >= first)
            slot, lap = advance(slot, lap, form.stages)
            y_slot = advance(y_slot, 0, Y_SLOTS)[0]


@gluon.jit
def _parts_of(row, patch):
    """Its patch, tap and channel."""
    return row // (patch.taps * patch.depth), row // patch.depth % patch.taps, row % patch.depth


@gluon.jit
def _left(base, TILE: gl.constexpr, dtype: gl.constexpr, patch, form):
    row, own_row = split_rows(form.paired)
    position, own_position = split_words(32, dtype)
    index, tap, channel = _parts_of(TILE * BOX + row, patch)
    # Rows past the last patch are never stored.
    base += gl.minimum(index, form.patches - 1) * (patch.units * UNIT) + offset_in(patch, position, channel)
    if form.paired:
        words = gather(base + shift_of(patch, tap), offset_in(patch, own_position, own_row), form.gap)
    else:
        words = gather(base + offset_in(patch, own_position, own_row), shift_of(patch, tap), form.gap)
    return as_left(words, form.columns, dtype)


@gluon.jit
def _multiply_plane(FIRST: gl.constexpr, COUNT: gl.constexpr, sums, slot, y_slot, y_tiles, patch, form):
    Y_SLOTS: gl.constexpr = form.stages + form.window - 1
    base = filled_address(Y_SLOTS * form.columns * 128 + slot * (form.patches * patch.units * UNIT))
    updated = ()
    for tile in gl.static_range(COUNT):
        left = _left(base, FIRST + tile, y_tiles.dtype, patch, form)
        running = ()
        for j in gl.static_range(form.window):
            right = y_tiles.index(gl.where(y_slot < j, y_slot + Y_SLOTS, y_slot) - j)
            if form.y_channels_first:
                running += (
                    hopper.warpgroup_mma(
                        left, right.permute([1, 0]), sums[tile * form.window + j], is_async=True
                    ),
                )
            else:
                running += (hopper.warpgroup_mma(left, right, sums[tile * form.window + j], is_async=True),)
        updated += hopper.warpgroup_mma_wait(0, deps=running + (left,))[: form.window]
    return updated


@gluon.jit
def _store(
    sums, TILE: gl.constexpr, LAYOUT: gl.constexpr, first_load, tensors, sides, legs, axes, patch, form
):
    """One tile's sums, for each tap of the window."""
    partials, first_column = tensors
    row = gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))[:, None]
    if form.paired:
        row = (row & 48) + (row & 7) * 2 + (row >> 3 & 1)
    index, tap, channel = _parts_of(TILE * BOX + row, patch)
    outer_tap, chunk = divide(first_load + index, legs.chunks)
    filter = first_column + gl.arange(0, form.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    offsets, mask = locate_weights(chunk * patch.depth + channel, filter, sides[0], sides[1])
    offsets += tap * axes[form.axes - 1].tap_stride
    mask &= (index < form.patches) & (first_load + index < legs.loads)
    for j in gl.static_range(form.window):
        gl.store(partials + (locate_tap(outer_tap, j, axes, form)[0] + offsets), sums[j], mask=mask)


@gluon.jit
def _multiply(TEAM: gl.constexpr, tensors, ring, share, sides, legs, axes, patch, form):
    y_tiles, filled, freed = ring
    first_load, split, splits = share
    FIRST: gl.constexpr = (TEAM * form.tiles + form.teams - 1) // form.teams
    COUNT: gl.constexpr = ((TEAM + 1) * form.tiles + form.teams - 1) // form.teams - FIRST
    LAYOUT: gl.constexpr = sum_layout(form.columns, y_tiles.dtype)
    sums = ()
    for _ in gl.static_range(COUNT * form.window):
        sums += (gl.zeros([BOX, form.columns], gl.float32, LAYOUT),)
    slot, lap, y_slot = 0, 0, 0
    for leg in range(split, legs.count, splits):
        for plane in range(1 - form.window, _planes_of(leg, legs, axes, form)[2]):
            mbarrier.wait(filled.index(slot), lap)
            if plane >= 0:
                sums = _multiply_plane(FIRST, COUNT, sums, slot, y_slot, y_tiles, patch, form)
            release(freed.index(slot))
            slot, lap = advance(slot, lap, form.stages)
            y_slot = advance(y_slot, 0, form.stages + form.window - 1)[0]
    for tile in gl.static_range(COUNT):
        own = sums[tile * form.window : (tile + 1) * form.window]
        _store(own, FIRST + tile, LAYOUT, first_load, tensors, sides, legs, axes, patch, form)


@gluon.constexpr_function
def _bias_layout(columns, channels_first):
    """A filter's positions are all in one thread."""
    if channels_first:
        return gl.BlockedLayout([1, 8], [32, 1], [2, 1], [1, 0])
    return gl.BlockedLayout([8, max(1, columns // 64)], [1, 32], [1, 2], [1, 0])


@gluon.jit
def _add_plane(totals, tile, LAYOUT: gl.constexpr, form):
    WIDTH: gl.constexpr = totals[0].shape[0]
    added = ()
    for i in gl.static_range(len(totals)):
        total = totals[i]
        if form.y_channels_first:
            total += gl.sum(tile.slice(i * WIDTH, WIDTH).load(LAYOUT).to(gl.float32), 1)
        else:
            for first in gl.static_range(0, form.positions, 8):
                total += gl.sum(tile.slice(first, 8).load(LAYOUT).to(gl.float32), 0)
        added += (total,)
    return added


@gluon.jit
def _sum_y(bias_sums, filters_left, ring, share, legs, axes, form):
    """All programs of a column see the same y, so those of the first rows sum it."""
    y_tiles, filled, freed = ring
    first_load, split, splits = share
    if form.bias:
        LAYOUT: gl.constexpr = _bias_layout(form.columns, form.y_channels_first)
        FILTERS: gl.constexpr = gl.SliceLayout(1 if form.y_channels_first else 0, LAYOUT)
        WIDTH: gl.constexpr = 64 if form.y_channels_first and form.columns > 64 else form.columns
        totals = ()
        for _ in gl.static_range(form.columns // WIDTH):
            totals += (gl.zeros([WIDTH], gl.float32, FILTERS),)
        slot, lap, y_slot = 0, 0, 0
        for leg in range(split, legs.count, splits):
            first, count = _planes_of(leg, legs, axes, form)[1:]
            for plane in range(1 - form.window, count):
                mbarrier.wait(filled.index(slot), lap)
                # The planes behind a leg belong to the leg before it, if there is one.
                if (first_load == 0) & ((plane >= 0) | (first == legs.first_plane)):
                    totals = _add_plane(totals, y_tiles.index(y_slot), LAYOUT, form)
                release(freed.index(slot))
                slot, lap = advance(slot, lap, form.stages)
                y_slot = advance(y_slot, 0, form.stages + form.window - 1)[0]
        for i in gl.static_range(len(totals)):
            column = i * WIDTH + gl.arange(0, WIDTH, FILTERS)
            gl.store(bias_sums + column, totals[i], mask=(column < filters_left) & (first_load == 0))


@gluon.jit
def weight_gradient(
    x,
    y,
    partials,
    axes,
    legs,
    sides,  # the channels of x and of y
    partial_origin,
    bias_origin,
    pack_stride,
    split_stride,
    splits,
    row_tiles,
    column_tiles,
    packs,
    patch,
    form,
    TILES: gl.constexpr,  # all stages, counted in tiles of y
):
    rest, row_tile = divide(gl.program_id(0), row_tiles)
    rest, column_tile = divide(rest, column_tiles)
    split, pack = divide(rest, packs)
    ROWS: gl.constexpr = form.columns if form.y_channels_first else form.positions
    y_tiles = gl.allocate_shared_memory(
        y.dtype, [TILES, ROWS, form.columns * form.positions // ROWS], tile_layout(form.y_row, y.dtype)
    )
    UNITS: gl.constexpr = TILES * form.columns // 2
    units = (
        y_tiles._reinterpret(x.dtype, [UNITS] + x.block_type.shape, x.layout),
        y_tiles._reinterpret(y.dtype, [UNITS] + y.block_type.shape, y.layout),
    )
    ring = (y_tiles, barriers(form.stages, 1), barriers(form.stages, form.teams + form.bias))
    hopper.fence_async_shared()

    partials += widen(split, form.wide) * split_stride
    first_column = column_tile * form.columns
    tensors = (partials + (pack * pack_stride + partial_origin), first_column)
    share = (row_tile * form.patches, split, splits)
    firsts = (pack * sides[0].size, pack * sides[1].size + first_column)
    bias_sums, filters_left = partials + (bias_origin + firsts[1]), sides[1].size - first_column
    if form.teams == 2:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, share, sides, legs, axes, patch, form)),
                (_multiply, (1, tensors, ring, share, sides, legs, axes, patch, form)),
                (_sum_y, (bias_sums, filters_left, ring, share, legs, axes, form)),
                (_fetch, (x, y, units, firsts, ring, share, legs, axes, patch, form)),
            ],
            [4, 2, 1],
            [224, 56, 56],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, share, sides, legs, axes, patch, form)),
                (_multiply, (1, tensors, ring, share, sides, legs, axes, patch, form)),
                (_multiply, (2, tensors, ring, share, sides, legs, axes, patch, form)),
                (_sum_y, (bias_sums, filters_left, ring, share, legs, axes, form)),
                (_fetch, (x, y, units, firsts, ring, share, legs, axes, patch, form)),
            ],
            [4, 4, 2, 1],
            [152, 152, 56, 56],
        )
