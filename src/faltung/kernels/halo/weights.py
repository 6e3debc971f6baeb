"""Write each stage's weights as tensor cores read them, swizzle and all, so that TMA moves long rows."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from faltung.kernels.shared.common import add_half_tf32_unit, divide, inside
from faltung.kernels.shared.hopper import channel_of
from faltung.kernels.sliding.walk import locate_weights

COLUMNS = gl.constexpr(16)  # of one program


class Taps(NamedTuple):
    """On one axis, tap t of the walk has the weight `first + phase + t * step`, if there is one."""

    loaded: Any  # a divisor: those that need a load each
    size: Any
    first: Any
    step: Any
    stride: Any


class Packing(NamedTuple):
    """All compiled in, and named as in `kernels.halo.convolve`."""

    axes: Any
    slide: Any
    window: Any
    taps: Any  # of the last axis
    columns: Any
    slice: Any
    run: Any
    columns_are_filters: Any


@gluon.jit
def split_phases(index, phases, AXES: gl.constexpr):
    """The phase on each axis but the last, whose phases share a tile."""
    parts = ()
    for i in gl.static_range(AXES - 1):
        parts += (index % phases[i],)
        index //= phases[i]
    return index, parts


@gluon.jit
def pack_weights(weight, packed, taps, phases, sides, weight_origin, pack_stride, slices, column_tiles, form):
    """`slices` are those of all chunks of the channels."""
    LAST: gl.constexpr = form.axes - 1
    rest, part = gl.program_id(0) // (form.columns // COLUMNS), gl.program_id(0) % (form.columns // COLUMNS)
    packed += rest * (form.window * form.taps * form.columns * form.slice)
    rest, slice = divide(rest, slices)
    loaded = ()
    for i in gl.static_range(LAST, -1, -1):
        rest, index = divide(rest, taps[i].loaded)
        loaded = (index,) + loaded
    rest, phase = split_phases(rest, phases, form.axes)
    pack, column_tile = divide(rest, column_tiles)
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, form.slice // 8], [4, 8], [4, 1], [1, 0])
    column = part * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(1, LAYOUT))[:, None]
    within = gl.arange(0, form.slice, gl.SliceLayout(0, LAYOUT))[None, :]
    packed += column * form.slice + within
    within ^= column // 4 % 2 * (form.slice // 2)  # the swizzle
    row = slice * form.slice + within
    column = column_tile * form.columns + channel_of(column, form.run)
    phase += (column % phases[LAST],)
    if form.columns_are_filters:
        offsets, mask = locate_weights(row, column, sides[0], sides[1])
    else:
        offsets, mask = locate_weights(column // phases[LAST], row, sides[1], sides[0])
    weight += pack * pack_stride + weight_origin + offsets
    tiles = ()
    for j in gl.static_range(form.window):
        for k in gl.static_range(form.taps):
            pointers, exists = weight, mask
            for i in gl.static_range(1, form.axes):
                tap = loaded[i] + (k if i == LAST else j if i == form.slide else 0)
                tap = taps[i].first + phase[i] + tap * taps[i].step
                pointers += tap * taps[i].stride
                exists &= inside(tap, taps[i].size)
            tiles += (gl.load(pointers, mask=exists, other=0),)
    for i in gl.static_range(form.window * form.taps):
        tile = tiles[i]
        if tile.dtype == gl.float32:  # TMA rounds the source
            tile = add_half_tf32_unit(tile)
        gl.store(packed + i * (form.columns * form.slice), tile)
