"""The forward pass and the input gradient as a matrix product whose left operand is gathered on the fly.

Rows are positions of the target, columns are its channels, and the depth is (tap, source channel). Three
things change that mapping:

- Phases. A strided input gradient is one dense convolution for each remainder of the position by the stride,
  over the taps that reach it. Each program takes one phase.
- Bands. BAND neighbours along the last axis share a row and sit side by side in the columns, so a loaded
  tile feeds several taps. The weights become a band matrix.
- Packs. Several small groups share a tile. The weights become block diagonal.

Where nothing is known to be contiguous, Triton lays threads along a tile's last axis. So tiles are built
with the axis that is adjacent in memory last, and transposed afterwards.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.common import along, divide, divide_runs, dot, offset_of, widen
from faltung.kernels.epilogue import finish
from faltung.kernels.ranges import add_index, add_range, in_range, index_word, range_word


class Axis(NamedTuple):
    """Row q and tap j read the source at `origin + q * step + j * dilation`."""

    rows: Any  # a divisor; on the last axis it counts runs of SOURCE_RUN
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
def _locate(row, axes, RANK: tl.constexpr, BAND: tl.constexpr, RUN: tl.constexpr):
    """A row's sample and its position on each axis; with bands, those of its first member."""
    sample, position = divide_runs(row, axes[RANK - 1].rows, RUN)
    if BAND > 1:
        if axes[RANK - 1].spacing is None:
            position *= BAND
        else:
            block, within = divide(position, axes[RANK - 1].spacing)
            position = block * BAND * axes[RANK - 1].dilation + within
    positions = (position,)
    for i in tl.static_range(RANK - 2, -1, -1):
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
    sample_stride,
    target_strides,
    weight_origin,
    pack_stride,
    rows,
    column_tiles,
    packs,
    channel_runs,
    guards,
    plane_runs,
    target_pixels,
    RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    BAND: tl.constexpr,
    CHANNEL_RUN: tl.constexpr,  # this many neighbours in the depth share a tap
    SOURCE_RUN: tl.constexpr,  # this many neighbouring rows are adjacent in the source
    TARGET_RUN: tl.constexpr,  # the same for the target; 0 where its spatial axes don't flatten into one
    SOURCE_ROW_AXIS: tl.constexpr,  # 1 where positions, rather than channels, are adjacent in memory
    TARGET_ROW_AXIS: tl.constexpr,
    WEIGHT_DEPTH_AXIS: tl.constexpr,
    FORWARD: tl.constexpr,
    TF32: tl.constexpr,
    WIDE: tl.constexpr,
):
    tile, column_tile = divide(tl.program_id(0), column_tiles)
    tile, pack = divide(tile, packs)
    pack = widen(pack, WIDE)
    weight += pack * pack_stride + weight_origin
    phase_of, taps_of, origin_of = (), (), ()
    runs = channel_runs[0]
    for i in tl.static_range(RANK):
        if phases[i].number == 1:
            phase_of += (0,)
            taps_of += (axes[i].taps,)
            origin_of += (axes[i].origin,)
            runs *= axes[i].taps[0]
        else:
            phase = tile % phases[i].number
            tile //= phases[i].number
            count, taps, origin, first_weight = _taps_of_phase(phase, axes[i], phases[i], WIDE)
            phase_of += (phase,)
            taps_of += (taps,)
            origin_of += (origin,)
            runs *= count
            weight += first_weight
    tile = widen(tile, WIDE)

    row = tile * ROWS + tl.arange(0, ROWS)
    sample, positions = _locate(row, axes, RANK, BAND, SOURCE_RUN)
    row_offset = sample * sample_stride + pack * source_channels.size * source_channels.stride
    row_ranges = range_word(row < rows, guards)
    for i in tl.static_range(RANK):
        start = positions[i] * axes[i].step
        if not axes[i].pointwise:
            start += origin_of[i]
            first, end = _taps_before(-start, axes[i]), _taps_before(axes[i].source_size - start, axes[i])
            row_ranges = add_range(row_ranges, first, end, axes[i].field)
        row_offset += start * axes[i].source_stride
    source_rows = source + along(row_offset, SOURCE_ROW_AXIS)
    row_ranges = along(row_ranges, SOURCE_ROW_AXIS)

    WIDTH: tl.constexpr = COLUMNS // BAND
    column = tl.arange(0, COLUMNS)
    column_group, column_offset = _weight_channels(
        column_tile * WIDTH, column, target_channels, WIDTH, FORWARD, WIDE
    )
    column_ranges = range_word(column_tile * WIDTH + column % WIDTH < target_channels.size, guards)
    for i in tl.static_range(RANK):
        if BAND > 1 and i == RANK - 1:
            shift = column // WIDTH * axes[i].step
            column_offset -= widen(shift, WIDE) * axes[i].tap_stride
            column_ranges = add_range(column_ranges, shift, shift + axes[i].kernel, axes[i].field)
        elif not axes[i].pointwise:
            column_ranges = add_range(column_ranges, 0, axes[i].kernel, axes[i].field)
    weight_columns = weight + along(column_offset, 1 - WEIGHT_DEPTH_AXIS)
    column_ranges = along(column_ranges, 1 - WEIGHT_DEPTH_AXIS)

    INTEGER: tl.constexpr = source.dtype.element_ty.is_int()
    SOURCE_MOVED: tl.constexpr = source_zero is not None or source.dtype.element_ty == tl.uint8
    WEIGHT_MOVED: tl.constexpr = (
        weight_zero is not None or weight_zeros is not None
    ) or weight.dtype.element_ty == tl.uint8
    total = tl.zeros((ROWS, COLUMNS), tl.int32 if INTEGER else tl.float32)
    row_sums, column_sums = tl.zeros((ROWS,), tl.int32), tl.zeros((COLUMNS,), tl.int32)
    steps = tl.cdiv(runs, DEPTH // CHANNEL_RUN)
    lane = tl.arange(0, DEPTH)
    for step in range(steps):
        if CHANNEL_RUN == DEPTH:
            run = step + tl.zeros((), tl.int32)
        else:
            run = step * (DEPTH // CHANNEL_RUN) + lane // CHANNEL_RUN
        tap_index, run_of_tap = divide(run, channel_runs)
        channel = run_of_tap * CHANNEL_RUN + lane % CHANNEL_RUN
        wanted = channel < source_channels.size
        if CHANNEL_RUN != DEPTH:
            wanted &= run < runs
        indices = index_word(wanted, guards)
        source_offset = widen(channel, WIDE) * source_channels.stride
        group, weight_offset = _weight_channels(
            run_of_tap * CHANNEL_RUN, lane, source_channels, CHANNEL_RUN, not FORWARD, WIDE
        )
        for i in tl.static_range(RANK - 1, -1, -1):
            if not axes[i].pointwise:
                if i == 0:
                    tap = tap_index
                else:
                    tap_index, tap = divide(tap_index, taps_of[i])
                indices = add_index(indices, tap, axes[i].field)
                source_offset += widen(tap, WIDE) * axes[i].dilation * axes[i].source_stride
                weight_offset += widen(tap, WIDE) * axes[i].tap_stride
        source_mask = in_range(row_ranges, along(indices, 1 - SOURCE_ROW_AXIS), guards)
        weight_mask = in_range(column_ranges, along(indices, WEIGHT_DEPTH_AXIS), guards)
        if source_channels.per_group is not None:
            weight_mask &= along(group, WEIGHT_DEPTH_AXIS) == along(column_group, 1 - WEIGHT_DEPTH_AXIS)
        left = tl.load(
            source_rows + along(source_offset, 1 - SOURCE_ROW_AXIS),
            mask=source_mask,
            other=0 if source_zero is None else source_zero,
        )
        right = tl.load(weight_columns + along(weight_offset, WEIGHT_DEPTH_AXIS), mask=weight_mask, other=0)
        left, right = _signed(left), _signed(right)
        if SOURCE_ROW_AXIS == 1:
            left = tl.trans(left)
        if WEIGHT_DEPTH_AXIS == 1:
            right = tl.trans(right)
        total = dot(left, right, total, TF32)
        if WEIGHT_MOVED:
            row_sums += tl.sum(left.to(tl.int32), 1)
        if SOURCE_MOVED:
            column_sums += tl.sum(right.to(tl.int32), 0)

    channel = column_tile * WIDTH + tl.arange(0, WIDTH)
    channel_mask = channel < target_channels.size
    channel += pack * target_channels.size
    if SOURCE_MOVED or WEIGHT_MOVED:
        # Sum of (a - p)(b - q) = sum of ab - p * sum of b - q * sum of (a - p). Padding was loaded as p.
        p = tl.full((), -128 if source.dtype.element_ty == tl.uint8 else 0, tl.int32)
        q = tl.full((COLUMNS,), -128 if weight.dtype.element_ty == tl.uint8 else 0, tl.int32)
        if source_zero is not None:
            p += source_zero
        if weight_zero is not None:
            q += weight_zero
        if weight_zeros is not None:
            q += tl.load(weight_zeros + channel, mask=channel_mask, other=0)
        total -= p * column_sums[None, :] + q[None, :] * (row_sums - p * steps * DEPTH)[:, None]

    total = tl.reshape(total, (ROWS * BAND, WIDTH))
    pixel = tile * (ROWS * BAND) + tl.arange(0, ROWS * BAND)
    if TARGET_RUN > 0:
        sample, position = divide_runs(pixel, plane_runs, TARGET_RUN)
        mask = pixel < target_pixels
        place = (along(position, TARGET_ROW_AXIS),)
    else:
        sample, positions = _locate(pixel // BAND, axes, RANK, BAND, SOURCE_RUN)
        mask = pixel // BAND < rows
        place = ()
        for i in tl.static_range(RANK):
            position = positions[i]
            if BAND > 1 and i == RANK - 1:
                position += pixel % BAND * axes[i].dilation
            if phases[i].number > 1:
                position = position * phases[i].number + phase_of[i]
            mask &= position < axes[i].target_size
            place += (along(position, TARGET_ROW_AXIS),)
    if TARGET_ROW_AXIS == 1:
        total = tl.trans(total)
    coordinates = (along(sample, TARGET_ROW_AXIS), along(channel, 1 - TARGET_ROW_AXIS)) + place
    channel_mask = along(channel_mask, 1 - TARGET_ROW_AXIS)
    mask = along(mask, TARGET_ROW_AXIS) & channel_mask
    result = finish(total, epilogue, coordinates, channel_mask, mask, target.dtype.element_ty)
    tl.store(target + offset_of(coordinates, target_strides), result, mask=mask)
