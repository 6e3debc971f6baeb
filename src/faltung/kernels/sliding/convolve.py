"""The forward pass, and the input gradient at stride 1, for layers whose weights fit in shared memory.

Each plane of the source is multiplied with all taps of the sliding axis, into one running sum for each
plane of the target that it reaches. After a step the oldest sum is whole, and the others move up.

A program is several walkers that share the weights. Each is four warps that multiply, and one that keeps
their ring of source tiles filled through the copy engine, which also supplies the padding.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from faltung.kernels.shared.common import add_half_tf32_unit, divide, offset_of, widen
from faltung.kernels.shared.epilogue import finish
from faltung.kernels.shared.hopper import (
    BOX,
    advance,
    barriers,
    channel_of,
    channel_runs_layout,
    in_channel_order,
    left_layout,
    release,
    sum_layout,
    tile_layout,
    turned_layout,
)
from faltung.kernels.sliding.walk import leg_at, locate_tap, locate_weights, share_of, source_corner


class Form(NamedTuple):
    """All compiled in."""

    axes: Any  # with the samples
    slide: Any
    kernel: Any  # on the sliding axis
    window: Any
    loads: Any  # a step's: one for each chunk of the channels, and each tap that needs one
    chunks: Any
    columns: Any
    depth: Any
    walkers: Any
    stages: Any
    burst: Any  # the loads of one stage
    run: Any  # a thread gets this many neighbouring channels of the target
    positions_adjacent: Any  # in the target
    depth_adjacent: Any  # in the weights
    columns_are_filters: Any
    wide: Any


@gluon.constexpr_function
def _weight_layout(columns, depth, depth_adjacent, dtype):
    vector = min(128 // dtype.primitive_bitwidth, max(1, columns * depth // 256))
    if depth_adjacent:
        return gl.BlockedLayout([1, vector], [32 * vector // depth, depth // vector], [4, 1], [1, 0])
    return gl.BlockedLayout([2, vector], [columns // 2, 64 // columns], [1, 4], [0, 1])


@gluon.constexpr_function
def _target_layout(columns, run, positions_adjacent):
    return turned_layout() if positions_adjacent else channel_runs_layout(columns, run)


@gluon.jit
def _load_weights(walker, weight, tiles, first_column, source_channels, target_channels, axes, form):
    LAYOUT: gl.constexpr = _weight_layout(form.columns, form.depth, form.depth_adjacent, tiles.dtype)
    column = (
        first_column + channel_of(gl.arange(0, form.columns, gl.SliceLayout(1, LAYOUT)), form.run)[:, None]
    )
    for load in range(walker, form.loads, form.walkers):
        row = load % form.chunks * form.depth + gl.arange(0, form.depth, gl.SliceLayout(0, LAYOUT))[None, :]
        if form.columns_are_filters:
            offsets, mask = locate_weights(row, column, source_channels, target_channels)
        else:
            offsets, mask = locate_weights(column, row, target_channels, source_channels)
        loaded = ()
        for j in gl.static_range(form.window):
            tap_offset, exists = locate_tap(load, j, axes, form)
            loaded += (gl.load(weight + tap_offset + offsets, mask=mask & exists, other=0),)
        for j in gl.static_range(form.window):
            tile = loaded[j]
            if tiles.dtype == gl.float32:  # the copy engine rounds the source
                tile = add_half_tf32_unit(tile)
            tiles.index(load * form.window + j).store(tile)


@gluon.jit
def _fetch(WALKER: gl.constexpr, source, first_channel, ring, first_walker, walk, axes, form):
    buffers, filled, freed = ring
    step, end = share_of(first_walker + WALKER, walk)
    slot, lap = 0, 1
    while step < end:
        corner, first, count = leg_at(step, end, walk, axes, form.axes)
        end_plane = first + count + form.window - 1
        for plane in range(gl.maximum(first, walk.first_live), gl.minimum(end_plane, walk.end_live)):
            for first_load in gl.static_range(0, form.loads, form.burst):
                at = WALKER * form.stages + slot
                mbarrier.wait(freed.index(at), lap)
                mbarrier.expect(filled.index(at), form.burst * source.block_type.nbytes)
                for i in gl.static_range(form.burst):
                    start = source_corner(corner, plane, first_load + i, walk, axes, form)
                    start += (first_channel + (first_load + i) % form.chunks * form.depth,)
                    buffer = buffers.index(at * form.burst + i)
                    tma.async_copy_global_to_shared(source, start, filled.index(at), buffer)
                slot, lap = advance(slot, lap, form.stages)
        step += count


@gluon.jit
def _multiply_plane(WALKER: gl.constexpr, sums, slot, lap, ring, tiles, form):
    buffers, filled, freed = ring
    LEFT: gl.constexpr = left_layout(sum_layout(form.columns, tiles.dtype), tiles.dtype)
    # Unrolled, this loop would keep the address of every weight tile in registers.
    for first_load in range(0, form.loads, form.burst):
        at = WALKER * form.stages + slot
        mbarrier.wait(filled.index(at), lap)
        running = sums
        for i in gl.static_range(form.burst):
            left = buffers.index(at * form.burst + i).reshape([BOX, form.depth]).load(LEFT)
            before, running = running, ()
            for j in gl.static_range(form.window):
                right = tiles.index((first_load + i + 1) * form.window - 1 - j).permute([1, 0])
                running += (hopper.warpgroup_mma(left, right, before[j], is_async=True),)
        sums = hopper.warpgroup_mma_wait(0, deps=running)
        release(freed.index(at))
        slot, lap = advance(slot, lap, form.stages)
    return sums, slot, lap


@gluon.jit
def _store(sums, corner, along, first_column, pack, target, strides, epilogue, channels, axes, form):
    LAYOUT: gl.constexpr = _target_layout(form.columns, form.run, form.positions_adjacent)
    channel = first_column + gl.arange(0, form.columns, gl.SliceLayout(0, LAYOUT))[None, :]
    channel_mask = channel < channels.size
    mask, place = channel_mask, ()
    lane = gl.arange(0, BOX, gl.SliceLayout(1, LAYOUT))[:, None]
    for i in gl.static_range(form.axes - 1, -1, -1):
        if i == form.slide:
            position = along
        elif form.positions_adjacent:
            position = corner[i] + lane % axes[i].box
            lane //= axes[i].box
        else:
            position = corner[i] + (lane & (axes[i].box - 1))
            lane >>= axes[i].box_bits
        mask &= position < axes[i].size
        place = (widen(position, form.wide),) + place
    coordinates = (place[0], widen(pack * channels.size + channel, form.wide)) + place[1:]
    sums = gl.convert_layout(in_channel_order(sums, form.run), LAYOUT)
    result = finish(sums, epilogue, coordinates, channel_mask, mask, target.dtype.element_ty)
    gl.store(target + offset_of(coordinates, strides), result, mask=mask)


@gluon.jit
def _multiply(WALKER: gl.constexpr, tensors, ring, first_walker, strides, epilogue, sides, walk, axes, form):
    weight, tiles, loaded, target, first_column, pack = tensors
    _load_weights(WALKER, weight, tiles, first_column, sides[0], sides[1], axes, form)
    hopper.fence_async_shared()
    release(loaded)
    mbarrier.wait(loaded, 0)

    zeros = gl.zeros([BOX, form.columns], gl.float32, sum_layout(form.columns, tiles.dtype))
    step, end = share_of(first_walker + WALKER, walk)
    slot, lap = 0, 0
    while step < end:
        corner, first, count = leg_at(step, end, walk, axes, form.axes)
        sums = (zeros,)
        for _ in gl.static_range(form.window - 1):
            sums += (zeros,)
        for plane in range(first, first + count + form.window - 1):
            if (plane >= walk.first_live) & (plane < walk.end_live):
                sums, slot, lap = _multiply_plane(WALKER, sums, slot, lap, ring, tiles, form)
            if plane >= first + form.window - 1:
                along = corner[form.slide] + (plane - (form.window - 1)) * walk.target_pitch
                _store(
                    sums[0],
                    corner,
                    along,
                    first_column,
                    pack,
                    target,
                    strides,
                    epilogue,
                    sides[1],
                    axes,
                    form,
                )
            sums = sums[1:] + (zeros,)
        step += count


@gluon.jit
def convolve(
    source,
    weight,
    target,
    epilogue,
    axes,
    walk,
    sides,  # the channels of the source and of the target
    strides,
    weight_origin,
    pack_stride,
    column_tiles,
    packs,
    form,
):
    rest, column_tile = divide(gl.program_id(0), column_tiles)
    program, pack = divide(rest, packs)
    SLOTS: gl.constexpr = form.walkers * form.stages
    tiles = gl.allocate_shared_memory(
        source.dtype,
        [form.loads * form.window, form.columns, form.depth],
        tile_layout(form.depth, source.dtype),
    )
    buffers = gl.allocate_shared_memory(
        source.dtype, [SLOTS * form.burst] + source.block_type.shape, source.layout
    )
    ring = (buffers, barriers(SLOTS, 1), barriers(SLOTS, 1))
    loaded = barriers(1, form.walkers).index(0)
    hopper.fence_async_shared()

    weight += pack * pack_stride + weight_origin
    tensors = (weight, tiles, loaded, target, column_tile * form.columns, pack)
    first_walker, first_channel = program * form.walkers, pack * sides[0].size
    # Triton turns the constants in a tuple into tensors when it is assigned, so these lists are spelt out.
    if form.walkers == 2:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, first_walker, strides, epilogue, sides, walk, axes, form)),
                (_multiply, (1, tensors, ring, first_walker, strides, epilogue, sides, walk, axes, form)),
                (_fetch, (0, source, first_channel, ring, first_walker, walk, axes, form)),
                (_fetch, (1, source, first_channel, ring, first_walker, walk, axes, form)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (0, tensors, ring, first_walker, strides, epilogue, sides, walk, axes, form)),
                (_multiply, (1, tensors, ring, first_walker, strides, epilogue, sides, walk, axes, form)),
                (_multiply, (2, tensors, ring, first_walker, strides, epilogue, sides, walk, axes, form)),
                (_fetch, (0, source, first_channel, ring, first_walker, walk, axes, form)),
                (_fetch, (1, source, first_channel, ring, first_walker, walk, axes, form)),
                (_fetch, (2, source, first_channel, ring, first_walker, walk, axes, form)),
            ],
            [4, 4, 1, 1, 1],
            [160, 160, 32, 32, 32],
        )
