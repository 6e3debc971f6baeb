"""The depthwise forward pass and input gradient.

A thread owns one or two channels of a strip of columns, and slides down a band of rows. A program's threads
share their plane and rows, so rows in the padding are skipped by branches. Every tile sums an output's
products in one order: by kernel row, kernel plane, filter of the group, and kernel column.
"""

import triton
import triton.language as tl

from faltung.kernels.depthwise.rows import (
    column_masks,
    filled_rows,
    load_rows,
    load_words,
    multiply,
    shifted,
    source_of,
    store_row,
    unpack,
)
from faltung.kernels.shared.common import divide, inside, offset_of, program
from faltung.kernels.shared.epilogue import finish


@triton.jit
def _source_rows(words, masks, zero_point, dtype: tl.constexpr, ACCESS: tl.constexpr):
    rows = ()
    for r in tl.static_range(len(words)):
        row = unpack(words[r], dtype, ACCESS)
        if zero_point is not None:
            centred = ()
            for i in tl.static_range(len(row)):
                centred += (tl.where(masks[i // ACCESS.width], row[i] - zero_point, 0),)
            row = centred
        rows += (row,)
    return rows


@triton.jit
def _weight_rows(pointer, row_stride, zero_points, WALK: tl.constexpr, ACCESS: tl.constexpr):
    rows = ()
    for t in tl.static_range(WALK.slide.taps):
        row = unpack(
            load_words(pointer + t * row_stride, None, None, ACCESS), pointer.dtype.element_ty, ACCESS
        )
        if pointer.dtype.element_ty.is_int():
            centred = ()
            for i in tl.static_range(len(row)):
                centred += (row[i] - zero_points[i % WALK.channels],)
            row = centred
        rows += (row,)
    return rows


@triton.jit
def _accumulate(window, rows, weights, first_row, height, top, band, WALK: tl.constexpr):
    """`top` is the window's first row within the band."""
    sums = ()
    for slot in tl.static_range(WALK.slide.window):
        totals = window[slot]
        for i in tl.static_range(WALK.row_terms.counts[slot]):
            totals = multiply(
                totals,
                rows[WALK.row_terms.left[slot][i]],
                weights[WALK.row_terms.right[slot][i]],
                inside(top + slot, band) & inside(first_row + WALK.row_terms.left[slot][i], height),
                None,
                WALK.column_terms,
            )
        sums += (totals,)
    return sums


@triton.jit
def _write_row(pointer, strides, totals, epilogue, origin, width, masks, WALK: tl.constexpr):
    dtype: tl.constexpr = tl.float32 if pointer.dtype.element_ty.is_floating() else pointer.dtype.element_ty
    values = ()
    for i in tl.static_range(len(totals)):
        column = origin[4] + i // WALK.channels
        at = (origin[0], origin[1] + i % WALK.channels, origin[2], origin[3], column)
        values += (finish(totals[i], epilogue, at, None, column < width, dtype),)
    store_row(pointer, strides, values, masks, WALK.output)


@triton.jit
def depthwise_convolve(
    source,
    weight,
    output,
    input_zero_point,
    weight_zero_point,
    weight_zero_points,
    epilogue,
    source_strides,
    weight_strides,
    output_strides,
    source_size,
    output_size,
    lane_count,
    lane_divisors,  # the inner two of (sample, strip, channel), or of (sample, channel, strip)
    band_divisors,  # bands of a plane, planes
    band_rows,
    WALK: tl.constexpr,
    WEIGHTS: tl.constexpr,  # the access to one kernel row
    WEIGHT_ORIGIN: tl.constexpr,  # the offset of the first tap; strides are negative where taps are reversed
    SHARING: tl.constexpr,  # output channels that read one source channel
    SUMMED: tl.constexpr,  # source channels that one output channel sums
    CHANNELS_INNER: tl.constexpr,
    THREADS: tl.constexpr,
    WIDE: tl.constexpr,
):
    SLIDE: tl.constexpr = WALK.slide
    SOURCE: tl.constexpr = WALK.source
    OUTPUT: tl.constexpr = WALK.output
    DEPTH: tl.constexpr = WALK.depth
    HEIGHT: tl.constexpr = WALK.height
    PASSES: tl.constexpr = (HEIGHT.taps // SLIDE.taps) * DEPTH.taps * SUMMED
    RESIDENT: tl.constexpr = PASSES == 1 and not SLIDE.looped  # weights stay in registers

    block, band_index = divide(program(WIDE), band_divisors[0])
    block, plane = divide(block, band_divisors[1])
    lane = block * THREADS + tl.arange(0, THREADS)
    # Spare threads repeat the last one's work, so that no access needs a mask for them.
    outer, inner = divide(tl.minimum(lane, lane_count - 1), lane_divisors[0])
    sample, middle = divide(outer, lane_divisors[1])
    channel = (inner if CHANNELS_INNER else middle) * WALK.channels
    strip = middle if CHANNELS_INNER else inner
    column = strip * WALK.strip

    source += sample * source_strides[0] + channel // SHARING * SUMMED * source_strides[1]
    source += strip * WALK.advance * source_strides[4]
    weight += channel * SUMMED * weight_strides[0] + WEIGHT_ORIGIN
    output += sample * output_strides[0] + channel * output_strides[1] + column * output_strides[4]
    output += plane * output_strides[2]
    source_masks = column_masks(strip * WALK.advance, source_size[2], SOURCE)
    output_masks = column_masks(column, output_size[2], OUTPUT)

    zero = tl.zeros((THREADS,), tl.float32 if source.dtype.element_ty.is_floating() else tl.int32)
    zero_points = ()
    for i in tl.static_range(WALK.channels):
        if weight_zero_point is not None:
            zero_points += (zero + weight_zero_point,)
        elif weight_zero_points is not None:
            zero_points += (tl.load(weight_zero_points + channel + i),)
        else:
            zero_points += (zero,)

    band_start = band_index * band_rows
    band = tl.minimum(band_rows, output_size[1] - band_start)
    first_row = band_start // SLIDE.outputs * SLIDE.inputs + SLIDE.first_input
    height = source_size[1]
    blank = filled_rows(zero, SLIDE.outputs, WALK.strip * WALK.channels)
    window = filled_rows(zero, SLIDE.window, WALK.strip * WALK.channels)
    if RESIDENT:
        weights = _weight_rows(weight, weight_strides[2], zero_points, WALK, WEIGHTS)
        source_plane, found = source_of(plane, 0, source_size[0], DEPTH)
        source += tl.where(found, source_plane, 0) * source_strides[2]
        height = tl.where(found, height, 0)
        ahead = load_rows(source, first_row, height, source_strides, source_masks, SLIDE.inputs, SOURCE)

    top = band * 0 + SLIDE.first_output
    while top < band:
        if RESIDENT:
            rows = _source_rows(ahead, source_masks, input_zero_point, source.dtype.element_ty, SOURCE)
            if top + SLIDE.outputs < band:
                ahead = load_rows(
                    source,
                    first_row + SLIDE.inputs,
                    height,
                    source_strides,
                    source_masks,
                    SLIDE.inputs,
                    SOURCE,
                )
            window = _accumulate(window, rows, weights, first_row, height, top, band, WALK)
        else:
            for tap_row in range(HEIGHT.taps // SLIDE.taps):
                if SLIDE.looped:
                    row, row_found = source_of(band_start + top, tap_row, height, HEIGHT)
                else:
                    row, row_found = first_row, (first_row + SLIDE.inputs > 0) & (first_row < height)
                counter = top * 0
                while row_found & (counter < DEPTH.taps * SUMMED):
                    tap_plane, member = counter // SUMMED, counter % SUMMED
                    source_plane, found = source_of(plane, tap_plane, source_size[0], DEPTH)
                    if found:
                        start = source + (source_plane * source_strides[2] + member * source_strides[1])
                        words = load_rows(
                            start, row, height, source_strides, source_masks, SLIDE.inputs, SOURCE
                        )
                        taps = weight + offset_of((member, tap_plane, tap_row), weight_strides)
                        window = _accumulate(
                            window,
                            _source_rows(
                                words, source_masks, input_zero_point, source.dtype.element_ty, SOURCE
                            ),
                            _weight_rows(taps, weight_strides[2], zero_points, WALK, WEIGHTS),
                            row,
                            height,
                            top,
                            band,
                            WALK,
                        )
                    counter += 1
        for slot in tl.static_range(SLIDE.outputs):
            if inside(top + slot, band):
                origin = (sample, channel, plane, band_start + top + slot, column)
                line = output + origin[3] * output_strides[3]
                _write_row(
                    line, output_strides, window[slot], epilogue, origin, output_size[2], output_masks, WALK
                )
        window = shifted(window, blank, SLIDE.outputs, SLIDE.window)
        first_row += SLIDE.inputs
        top += SLIDE.outputs


@triton.jit
def tap_offset(index, kernel_divisors, strides):
    """Where element `index` of dense (filter, plane, row, column) weights lies, given their strides."""
    rest, column = divide(index, kernel_divisors[2])
    rest, row = divide(rest, kernel_divisors[1])
    filter_index, plane = divide(rest, kernel_divisors[0])
    return offset_of((filter_index, plane, row, column), strides)


@triton.jit
def depthwise_pack(
    weight, packed, strides, packed_strides, kernel_divisors, count, BLOCK: tl.constexpr, WIDE: tl.constexpr
):
    """Copy weights to the sums' type, with filters adjacent: a warp then loads a tap in one access."""
    index = program(WIDE) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(weight + tap_offset(index, kernel_divisors, strides), mask=index < count)
    target = packed + tap_offset(index, kernel_divisors, packed_strides)
    tl.store(target, values.to(packed.dtype.element_ty), mask=index < count)
