"""The forward pass and the input gradient.

A program's two teams of four warps each hold the sums of a few planes of one box. One more warp fills a ring
of stages. A stage has a patch for each plane of the source that they reach, and the weights for all taps of
the sliding axis and the last axis. What is gathered from a patch feeds every plane that it reaches.

A strided input gradient is a layer of stride 1 whose filters are the target's channels in each phase.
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
from faltung.kernels.halo.weights import split_phases
from faltung.kernels.shared.common import divide, offset_of, widen
from faltung.kernels.shared.epilogue import finish
from faltung.kernels.shared.hopper import (
    BOX,
    advance,
    barriers,
    channel_runs_layout,
    in_channel_order,
    release,
    sum_layout,
    tile_layout,
    turned_layout,
)
from faltung.kernels.sliding.walk import source_corner

TEAMS = gl.constexpr(2)


class Form(NamedTuple):
    """All compiled in."""

    axes: Any  # with the samples
    slide: Any
    window: Any
    columns: Any
    slice: Any  # the channels of one product, which fill 32 bytes
    slices: Any  # of a patch
    planes: Any  # a team's
    stages: Any
    ahead: Any  # steps by which the gathering leads
    pending: Any  # products that may be under way while the next operand is gathered
    paired: Any  # as in `split_rows`
    run: Any  # a thread gets this many neighbouring channels of the target
    positions_adjacent: Any  # in the target
    part: Any  # the columns that are stored at once
    spread: Any  # the phases of the last axis, which are neighbouring columns
    wide: Any


class Weights(NamedTuple):
    """How they are cut into tiles. A job is one tile on one leg."""

    tiles: Any  # a divisor: the column tiles of all packs and phases
    column_tiles: Any  # a divisor
    phases: Any  # compiled in, by axis: the strides of an input gradient, else ones
    source_channels: Any  # of a pack of groups, like the next
    target_channels: Any


@gluon.constexpr_function
def _weight_units(taps, slices, window, columns):
    return slices * window * taps * columns * 32 // 256


@gluon.jit
def _weights_of(weight_tile, weights, form):
    """Its pack of groups, its first column, and its phase on each axis but the last."""
    rest, phase = split_phases(weight_tile, weights.phases, form.axes)
    pack, column_tile = divide(rest, weights.column_tiles)
    return pack, column_tile * form.columns, phase


@gluon.jit
def _fetch(source, packed, units, ring, weights, legs, axes, patch, form):
    filled, freed = ring
    PLANES: gl.constexpr = TEAMS * form.planes + form.window - 1
    WEIGHT_UNITS: gl.constexpr = _weight_units(patch.taps, form.slices, form.window, form.columns)
    slot, lap = 0, 1
    for job in range(gl.program_id(0), legs.count * weights.tiles[0], gl.num_programs(0)):
        leg, weight_tile = divide(job, weights.tiles)
        corner, first = leg_at(leg, legs, axes, form)
        first_channel = _weights_of(weight_tile, weights, form)[0] * weights.source_channels
        for load in range(legs.loads):
            barrier = filled.index(slot)
            mbarrier.wait(freed.index(slot), lap)
            mbarrier.expect(barrier, WEIGHT_UNITS * UNIT + PLANES * patch.nbytes)
            row = (weight_tile * legs.loads + load) * (WEIGHT_UNITS // 2)
            tma.async_copy_global_to_shared(packed, (row, 0), barrier, units[1].index(slot * WEIGHT_UNITS))
            tap, chunk = divide(load, legs.chunks)
            for plane in gl.static_range(PLANES):
                start = source_corner(corner, first + plane, tap, legs, axes, form)
                start = with_channel(
                    start, first_channel + chunk * patch.depth, patch.channels_first, form.axes
                )
                unit = form.stages * WEIGHT_UNITS + (slot * PLANES + plane) * patch.units
                tma.async_copy_global_to_shared(source, start, barrier, units[0].index(unit))
            slot, lap = advance(slot, lap, form.stages)


@gluon.jit
def _gather(base, STEP: gl.constexpr, dtype: gl.constexpr, patch, form):
    """A stage's steps count through slices, planes and taps."""
    REACHED: gl.constexpr = form.planes + form.window - 1
    channel = split_words(8, dtype)[1] + STEP // patch.taps // REACHED * form.slice
    own = offset_in(patch, split_rows(form.paired)[1], channel) + shift_of(patch, STEP % patch.taps)
    own += STEP // patch.taps % REACHED * patch.units * UNIT
    words = gather(base, own, patch.channel_stride if form.paired else 0)
    if form.paired and STEP % 2 == 1:
        # The same, spelt otherwise. If two taps shared a register, ptxas would copy it for each product.
        words = (words[1], words[0], words[2] ^ 0x4444)
    return words


@gluon.jit
def _multiply_stage(TEAM: gl.constexpr, sums, slot, tiles, patch, form):
    """All its products end with it: ptxas serialises those whose left operands outlive a loop's turn."""
    PLANES: gl.constexpr = TEAMS * form.planes + form.window - 1
    REACHED: gl.constexpr = form.planes + form.window - 1
    STEPS: gl.constexpr = form.slices * REACHED * patch.taps
    WEIGHT_UNITS: gl.constexpr = _weight_units(patch.taps, form.slices, form.window, form.columns)
    first_unit = form.stages * WEIGHT_UNITS + (slot * PLANES + TEAM * form.planes) * patch.units
    base = filled_address(first_unit * UNIT)
    base += offset_in(patch, split_rows(form.paired)[0], split_words(8, tiles.dtype)[0])
    gathered = ()
    for step in gl.static_range(form.ahead):
        gathered += (_gather(base, step, tiles.dtype, patch, form),)
    for step in gl.static_range(STEPS):
        if step + form.ahead < STEPS:
            gathered += (_gather(base, step + form.ahead, tiles.dtype, patch, form),)
        left = as_left(gathered[step], form.columns, tiles.dtype)
        first_tile = (slot * form.slices + step // patch.taps // REACHED) * form.window * patch.taps
        for j in gl.static_range(form.window):
            right = tiles.index(first_tile + (j * patch.taps + step % patch.taps)).permute([1, 0])
            sums = _accumulate(sums, step // patch.taps % REACHED - j, left, right)
        if step < STEPS - 1:
            hopper.warpgroup_mma_wait(form.pending, deps=(left,))
    return hopper.warpgroup_mma_wait(0, deps=sums + (left,))[: form.planes]


@gluon.jit
def _accumulate(sums, PLANE: gl.constexpr, left, right):
    if PLANE >= 0 and len(sums) > PLANE:
        running = hopper.warpgroup_mma(left, right, sums[PLANE], is_async=True)
        sums = sums[:PLANE] + (running,) + sums[PLANE + 1 :]
    return sums


@gluon.jit
def _in_order(sums, form):
    """With a row for each position of the target, and a column for each channel."""
    COLUMNS: gl.constexpr = sums.shape[1] // form.spread
    sums = in_channel_order(sums, form.run)
    if form.paired:
        sums = gl.reshape(gl.permute(gl.reshape(sums, [4, 2, 8, sums.shape[1]]), [0, 2, 1, 3]), sums.shape)
    if form.spread > 1:
        sums = gl.permute(gl.reshape(sums, [BOX, COLUMNS, form.spread]), [0, 2, 1])
        sums = gl.reshape(sums, [BOX * form.spread, COLUMNS])
    return sums


@gluon.jit
def _store_part(sums, first_column, place, target, strides, epilogue, weights, axes, patch, form):
    corner, along, pack, phase = place
    LAST: gl.constexpr = form.axes - 1
    SPREAD: gl.constexpr = form.spread
    COLUMNS: gl.constexpr = sums.shape[1] // SPREAD
    LAYOUT: gl.constexpr = (
        turned_layout(SPREAD)
        if form.positions_adjacent
        else channel_runs_layout(COLUMNS, form.run, form.paired)
    )
    channel = first_column // SPREAD + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    channel_mask = channel < weights.target_channels
    lane = gl.arange(0, BOX * SPREAD, gl.SliceLayout(1, LAYOUT))[:, None]
    position = corner[LAST] + along if form.slide == LAST else corner[LAST]
    position = position * SPREAD + lane % (patch.run * SPREAD)
    mask, positions = channel_mask & (position < axes[LAST].size), (widen(position, form.wide),)
    lane //= patch.run * SPREAD
    for i in gl.static_range(LAST - 1, -1, -1):
        position = corner[i]
        if i == form.slide:
            position += along
        elif patch.run < BOX:
            position += lane & (axes[i].box - 1)
            lane >>= axes[i].box_bits
        position = position * weights.phases[i] + phase[i]
        mask &= position < axes[i].size
        positions = (widen(position, form.wide),) + positions
    coordinates = (positions[0], widen(pack * weights.target_channels + channel, form.wide)) + positions[1:]
    sums = gl.convert_layout(_in_order(sums, form), LAYOUT)
    result = finish(sums, epilogue, coordinates, channel_mask, mask, target.dtype.element_ty)
    gl.store(target + offset_of(coordinates, strides), result, mask=mask)


@gluon.jit
def _store(sums, column, place, target, strides, epilogue, weights, axes, patch, form):
    """In parts, which take fewer registers, and less shared memory to turn."""
    if sums.shape[1] <= form.part:
        _store_part(sums, column, place, target, strides, epilogue, weights, axes, patch, form)
    else:
        HALF: gl.constexpr = sums.shape[1] // 2
        halves = gl.split(gl.permute(gl.reshape(sums, [BOX, 2, HALF]), [0, 2, 1]))
        for i in gl.static_range(2):
            _store(halves[i], column + i * HALF, place, target, strides, epilogue, weights, axes, patch, form)


@gluon.jit
def _multiply(TEAM: gl.constexpr, tiles, ring, target, strides, epilogue, weights, legs, axes, patch, form):
    filled, freed = ring
    zeros = gl.zeros([BOX, form.columns], gl.float32, sum_layout(form.columns, tiles.dtype))
    slot, lap = 0, 0
    for job in range(gl.program_id(0), legs.count * weights.tiles[0], gl.num_programs(0)):
        sums = ()
        for _ in gl.static_range(form.planes):
            sums += (zeros,)
        for _ in range(legs.loads):
            mbarrier.wait(filled.index(slot), lap)
            sums = _multiply_stage(TEAM, sums, slot, tiles, patch, form)
            release(freed.index(slot))
            slot, lap = advance(slot, lap, form.stages)
        leg, weight_tile = divide(job, weights.tiles)
        corner, first = leg_at(leg, legs, axes, form)
        pack, column, phase = _weights_of(weight_tile, weights, form)
        for plane in gl.static_range(form.planes):
            place = (corner, (first + (TEAM * form.planes + plane)) * legs.target_pitch, pack, phase)
            _store(sums[plane], column, place, target, strides, epilogue, weights, axes, patch, form)


@gluon.jit
def convolve(
    source, packed, target, epilogue, strides, weights, legs, axes, patch, form, TILES: gl.constexpr
):
    """All stages together take the room of TILES tiles of weights."""
    tiles = gl.allocate_shared_memory(
        source.dtype, [TILES, form.columns, form.slice], tile_layout(form.slice, source.dtype)
    )
    UNITS: gl.constexpr = TILES * form.columns // 8
    units = (
        tiles._reinterpret(source.dtype, [UNITS] + source.block_type.shape, source.layout),
        tiles._reinterpret(source.dtype, [UNITS] + packed.block_type.shape, packed.layout),
    )
    ring = (barriers(form.stages, 1), barriers(form.stages, TEAMS))
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (0, tiles, ring, target, strides, epilogue, weights, legs, axes, patch, form)),
            (_multiply, (1, tiles, ring, target, strides, epilogue, weights, legs, axes, patch, form)),
            (_fetch, (source, packed, units, ring, weights, legs, axes, patch, form)),
        ],
        [4, 1],
        [232, 40],
    )
