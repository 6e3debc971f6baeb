"""The forward pass and the input gradient as a matrix product whose left operand is gathered on the fly.

Rows are positions of the target, columns are its channels, and the depth is (tap, source channel). Three
things change that mapping:

- Phases. A strided input gradient is one dense convolution for each remainder of the position by the stride,
  over the taps that reach it. Each program takes one phase.
- Bands. Neighbours along the last axis share a row and sit side by side in the columns, so a loaded
  tile feeds several taps. The weights become a band matrix.
- Packs. Several small groups share a tile. The weights become block diagonal.

Where a column tile's weights fit in shared memory they can be resident: a program loads them once, and then
streams many row tiles past them.

Where nothing is known to be contiguous, Triton lays threads along a tile's last axis. So tiles are built
with the axis that is adjacent in memory last, and transposed afterwards.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.implicit_gemm.fields import add_index, add_range, in_range, index_word, range_word
from faltung.kernels.shared.common import (
    add_half_tf32_unit,
    along,
    divide,
    divide_runs,
    dot,
    offset_of,
    tile_at,
    widen,
)
from faltung.kernels.shared.epilogue import finish


class Axis(NamedTuple):
    """Row q and tap j read the source at `origin + q * step + j * dilation`."""

    rows: Any  # a divisor; on the last axis it counts runs of `source_run`
    taps: Any  # a divisor: the taps of the fullest phase, with those that a band adds
    fewer_taps: Any  # a divisor: the taps of the other phases
    kernel: Any
    origin: Any
    step: Any
    dilation: Any
    spacing: Any  # the dilation as a divisor; None where it is 1
    field: Any  # for the taps
    source_size: Any
    source_stride: Any
    target_size: Any
    tap_stride: Any  # from one tap of a phase to the next, in the weights
    pointwise: Any  # one tap at origin 0, always inside the source


class Phases(NamedTuple):
    """With `common = gcd(stride, dilation)`, every `number // common`-th tap belongs to the same phase."""

    number: Any
    common: Any
    inverse: Any  # of dilation // common, modulo number // common
    skew: Any  # the padding, modulo number
    tap_stride: Any


class Channels(NamedTuple):
    """The channels of the source or the target, within a pack of groups."""

    size: Any
    stride: Any
    weight_stride: Any
    per_group: Any  # compiled in where groups are packed, else None
    group_run: Any  # this many neighbours in a tile share a group


class Form(NamedTuple):
    """All compiled in."""

    rank: Any
    rows: Any
    columns: Any
    depth: Any
    band: Any
    resident_steps: Any  # the whole depth in tiles, where the weights are resident; else 0
    channel_run: Any  # this many neighbours in the depth share a tap
    source_run: Any  # this many neighbouring rows are adjacent in the source
    target_run: Any  # the same for the target; 0 where its spatial axes don't flatten into one
    source_row_axis: Any  # 1 where positions, rather than channels, are adjacent in memory
    target_row_axis: Any
    weight_depth_axis: Any
    columns_are_filters: Any
    tf32: Any
    rounds_source: Any  # to TF32; not where a copy has done so
    rounds_weights: Any
    wide: Any


class Layout(NamedTuple):
    rows: Any
    sample_stride: Any
    guards: Any
    channel_runs: Any  # a divisor: the runs that one tap takes in the depth
    plane_runs: Any  # a divisor, and the number of positions, for a target whose axes flatten
    target_pixels: Any


@triton.jit
def _taps_of_phase(phase, axis, phases, WIDE: tl.constexpr):
    """How many taps reach this phase, their divisor, where the first reads, and where its weight is."""
    period = phases.number // phases.common
    shifted = phase + phases.skew
    lowest = (shifted // phases.common * phases.inverse) % period
    count = tl.where(shifted % phases.common == 0, (axis.kernel - lowest + period - 1) // period, 0)
    highest = lowest + (count - 1) * period
    origin = axis.origin + (shifted - highest * axis.dilation * phases.common) // phases.number
    taps = ()
    for i in tl.static_range(3):
        taps += (tl.where(count == axis.taps[0], axis.taps[i], axis.fewer_taps[i]),)
    return count, taps, origin, widen(highest, WIDE) * phases.tap_stride


@triton.jit
def _locate(row, axes, form):
    """A row's sample and its position on each axis; with bands, those of its first member."""
    sample, position = divide_runs(row, axes[form.rank - 1].rows, form.source_run)
    if form.band > 1:
        if axes[form.rank - 1].spacing is None:
            position *= form.band
        else:
            block, within = divide(position, axes[form.rank - 1].spacing)
            position = block * form.band * axes[form.rank - 1].dilation + within
    positions = (position,)
    for i in tl.static_range(form.rank - 2, -1, -1):
        sample, position = divide(sample, axes[i].rows)
        positions = (position,) + positions
    return sample, positions


@triton.jit
def _signed(values):
    """Tensor cores take int8, so uint8 moves down by 128, as its zero point does."""
    if values.dtype == tl.uint8:
        values = (values ^ 0x80).to(tl.int8, bitcast=True)
    return values


@triton.jit
def _taps_before(distance, axis):
    """How many taps read less than `distance` past the first."""
    if axis.spacing is not None:
        distance, _ = divide(tl.maximum(distance + (axis.dilation - 1), 0), axis.spacing)
    return distance


@triton.jit
def _weight_channels(start, lane, side, SPAN: tl.constexpr, ARE_FILTERS: tl.constexpr, WIDE: tl.constexpr):
    """The group of channels `start + lane % SPAN` within their pack, and their offset in the weights."""
    channel = start + lane % SPAN
    group = lane
    if side.per_group is not None:
        first_of_run = start + lane // side.group_run * side.group_run % SPAN
        group = first_of_run // side.per_group
        if not ARE_FILTERS:
            channel = first_of_run - group * side.per_group + lane % side.group_run
    return group, widen(channel, WIDE) * side.weight_stride


@triton.jit
def _source_rows(source, tile, origins, axes, layout, form):
    """Where each row starts in the source, and which of its taps lie inside."""
    row = tile * form.rows + tl.arange(0, form.rows)
    sample, positions = _locate(row, axes, form)
    offset = sample * layout.sample_stride
    ranges = range_word(row < layout.rows, layout.guards)
    for i in tl.static_range(form.rank):
        start = positions[i] * axes[i].step
        if not axes[i].pointwise:
            start += origins[i]
            first, end = _taps_before(-start, axes[i]), _taps_before(axes[i].source_size - start, axes[i])
            ranges = add_range(ranges, first, end, axes[i].field)
        offset += start * axes[i].source_stride
    return source + along(offset, form.source_row_axis), along(ranges, form.source_row_axis)


@triton.jit
def _weight_columns(weight, first_channel, channels, axes, layout, form):
    """Where each column starts in the weights, which taps it has, and its group."""
    WIDTH: tl.constexpr = form.columns // form.band
    AXIS: tl.constexpr = 1 - form.weight_depth_axis
    column = tl.arange(0, form.columns)
    group, offset = _weight_channels(
        first_channel, column, channels, WIDTH, form.columns_are_filters, form.wide
    )
    ranges = range_word(first_channel + column % WIDTH < channels.size, layout.guards)
    for i in tl.static_range(form.rank):
        if form.band > 1 and i == form.rank - 1:
            shift = column // WIDTH * axes[i].step
            offset -= widen(shift, form.wide) * axes[i].tap_stride
            ranges = add_range(ranges, shift, shift + axes[i].kernel, axes[i].field)
        elif not axes[i].pointwise:
            ranges = add_range(ranges, 0, axes[i].kernel, axes[i].field)
    return weight + along(offset, AXIS), along(ranges, AXIS), along(group, AXIS)


@triton.jit
def _depth_tile(step, runs, taps_of, channels, axes, layout, form):
    """One tile of the depth: its taps as an index word, its offsets in the source and weights, its group."""
    RUN: tl.constexpr = form.channel_run
    lane = tl.arange(0, form.depth)
    if form.depth == RUN:
        run = step + tl.zeros((), tl.int32)
    else:
        run = step * (form.depth // RUN) + lane // RUN
    tap_index, run_of_tap = divide(run, layout.channel_runs)
    channel = run_of_tap * RUN + lane % RUN
    wanted = channel < channels.size
    if form.depth != RUN or form.resident_steps > 0:
        wanted &= run < runs
    indices = index_word(wanted, layout.guards)
    source_offset = widen(channel, form.wide) * channels.stride
    group, weight_offset = _weight_channels(
        run_of_tap * RUN, lane, channels, RUN, not form.columns_are_filters, form.wide
    )
    for i in tl.static_range(form.rank - 1, -1, -1):
        if not axes[i].pointwise:
            if i == 0:
                tap = tap_index
            else:
                tap_index, tap = divide(tap_index, taps_of[i])
            indices = add_index(indices, tap, axes[i].field)
            source_offset += widen(tap, form.wide) * axes[i].dilation * axes[i].source_stride
            weight_offset += widen(tap, form.wide) * axes[i].tap_stride
    return indices, source_offset, weight_offset, group


@triton.jit
def _load_source(rows, depth, zero_point, layout, form):
    AXIS: tl.constexpr = 1 - form.source_row_axis
    mask = in_range(rows[1], along(depth[0], AXIS), layout.guards)
    pointers = tile_at(rows[0], along(depth[1], AXIS), form.source_row_axis == 1 and form.source_run == 1)
    tile = tl.load(pointers, mask=mask, other=0 if zero_point is None else zero_point)
    tile = _signed(tl.trans(tile) if AXIS == 0 else tile)
    return add_half_tf32_unit(tile) if form.rounds_source else tile


@triton.jit
def _load_weights(columns, depth, channels, layout, form):
    AXIS: tl.constexpr = form.weight_depth_axis
    mask = in_range(columns[1], along(depth[0], AXIS), layout.guards)
    if channels.per_group is not None:
        mask &= along(depth[3], AXIS) == columns[2]
    tile = tl.load(columns[0] + along(depth[2], AXIS), mask=mask, other=0)
    if form.rounds_weights:
        tile = add_half_tf32_unit(tile)
    return _signed(tl.trans(tile) if AXIS == 1 else tile)


@triton.jit
def _multiply(left, right, total, source_shift, weight_shift, form):
    """Add (left - p)(right - q) = left right - p right - (left - p) q. Padding was loaded as p."""
    total = dot(left, right, total, form.tf32)
    if source_shift is not None:
        total -= source_shift * tl.sum(right.to(tl.int32), 0)[None, :]
    if weight_shift is not None:
        row_sums = tl.sum(left.to(tl.int32), 1)
        if source_shift is not None:
            row_sums -= source_shift * form.depth
        total -= row_sums[:, None] * weight_shift[None, :]
    return total


@triton.jit
def _store(
    total, target, tile, channel, channel_mask, phase_of, epilogue, strides, axes, phases, layout, form
):
    AXIS: tl.constexpr = form.target_row_axis
    PIXELS: tl.constexpr = form.rows * form.band
    total = tl.reshape(total, (PIXELS, form.columns // form.band))
    pixel = tile * PIXELS + tl.arange(0, PIXELS)
    if form.target_run > 0:
        sample, position = divide_runs(pixel, layout.plane_runs, form.target_run)
        mask = pixel < layout.target_pixels
        if form.band > 1 and AXIS == 0:  # it counts lines, not samples, and a band may overhang them
            mask &= position < axes[form.rank - 1].target_size
        place = (along(position, AXIS),)
    else:
        sample, positions = _locate(pixel // form.band, axes, form)
        mask = pixel // form.band < layout.rows
        place = ()
        for i in tl.static_range(form.rank):
            position = positions[i]
            if form.band > 1 and i == form.rank - 1:
                position += pixel % form.band * axes[i].dilation
            if phases[i].number > 1:
                position = position * phases[i].number + phase_of[i]
            mask &= position < axes[i].target_size
            place += (along(position, AXIS),)
    if AXIS == 1:
        total = tl.trans(total)
    coordinates = (along(sample, AXIS), along(channel, 1 - AXIS)) + place
    channel_mask = along(channel_mask, 1 - AXIS)
    mask = along(mask, AXIS) & channel_mask
    result = finish(total, epilogue, coordinates, channel_mask, mask, target.dtype.element_ty)
    pointers = tile_at(target, offset_of(coordinates, strides), AXIS == 1 and form.target_run <= 1)
    tl.store(pointers, result, mask=mask)


@triton.jit
def convolve(
    source,
    weight,
    target,
    source_zero,
    weight_zero,
    weight_zeros,
    epilogue,
    axes,
    phases,
    source_channels,
    target_channels,
    target_strides,
    weight_origin,
    pack_stride,
    column_tiles,
    packs,
    row_tiles,
    row_programs,
    layout,
    form,
):
    tile, column_tile = divide(tl.program_id(0), column_tiles)
    tile, pack = divide(tile, packs)
    pack = widen(pack, form.wide)
    source += pack * source_channels.size * source_channels.stride
    weight += pack * pack_stride + weight_origin
    phase_of, taps_of, origins = (), (), ()
    runs = layout.channel_runs[0]
    for i in tl.static_range(form.rank):
        if phases[i].number == 1:
            phase_of += (0,)
            taps_of += (axes[i].taps,)
            origins += (axes[i].origin,)
            runs *= axes[i].taps[0]
        else:
            phase = tile % phases[i].number
            tile //= phases[i].number
            count, taps, origin, first_weight = _taps_of_phase(phase, axes[i], phases[i], form.wide)
            phase_of += (phase,)
            taps_of += (taps,)
            origins += (origin,)
            runs *= count
            weight += first_weight

    WIDTH: tl.constexpr = form.columns // form.band
    columns = _weight_columns(weight, column_tile * WIDTH, target_channels, axes, layout, form)
    channel = column_tile * WIDTH + tl.arange(0, WIDTH)
    channel_mask = channel < target_channels.size
    channel += pack * target_channels.size

    # Zero points, as they stand after `_signed`.
    source_shift, weight_shift = None, None
    if source_zero is not None or source.dtype.element_ty == tl.uint8:
        source_shift = tl.full((), -128 if source.dtype.element_ty == tl.uint8 else 0, tl.int32)
        if source_zero is not None:
            source_shift += source_zero
    if (weight_zero is not None or weight_zeros is not None) or weight.dtype.element_ty == tl.uint8:
        weight_shift = tl.full((form.columns,), -128 if weight.dtype.element_ty == tl.uint8 else 0, tl.int32)
        if weight_zero is not None:
            weight_shift += weight_zero
        if weight_zeros is not None:
            weight_shift += tl.load(weight_zeros + channel, mask=channel_mask, other=0)

    SUM: tl.constexpr = tl.int32 if source.dtype.element_ty.is_int() else tl.float32
    if form.resident_steps == 0:
        tile = widen(tile, form.wide)
        rows = _source_rows(source, tile, origins, axes, layout, form)
        total = tl.zeros((form.rows, form.columns), SUM)
        for step in range(tl.cdiv(runs, form.depth // form.channel_run)):
            depth = _depth_tile(step, runs, taps_of, source_channels, axes, layout, form)
            left = _load_source(rows, depth, source_zero, layout, form)
            right = _load_weights(columns, depth, source_channels, layout, form)
            total = _multiply(left, right, total, source_shift, weight_shift, form)
        _store(
            total, target, tile, channel, channel_mask, phase_of, epilogue, target_strides,
            axes, phases, layout, form,
        )  # fmt: skip
    else:
        depths, weights = (), ()
        for j in tl.static_range(form.resident_steps):
            depths += (_depth_tile(j, runs, taps_of, source_channels, axes, layout, form),)
            weights += (_load_weights(columns, depths[j], source_channels, layout, form),)
        for turn in range(tile, row_tiles, row_programs):
            row_tile = widen(turn + tl.zeros((), tl.int32), form.wide)
            rows = _source_rows(source, row_tile, origins, axes, layout, form)
            total = tl.zeros((form.rows, form.columns), SUM)
            for k in tl.static_range(form.resident_steps):
                left = _load_source(rows, depths[k], source_zero, layout, form)
                total = _multiply(left, weights[k], total, source_shift, weight_shift, form)
            _store(
                total, target, row_tile, channel, channel_mask, phase_of, epilogue, target_strides,
                axes, phases, layout, form,
            )  # fmt: skip
