"""The depthwise weight gradient.

A thread keeps the sums of one kernel plane, or of one kernel row, and slides down bands of rows as in
`convolve`, with a window of the output gradient's rows. A program's threads are `LANES` along the
channels by `THREADS // LANES` along strips and samples; the latter are summed once, at the end.
"""

import triton
import triton.language as tl

from faltung.kernels.depthwise.convolve import tap_offset
from faltung.kernels.depthwise.rows import (
    column_masks,
    filled_rows,
    load_rows,
    multiply,
    shifted,
    source_of,
    unpack,
)
from faltung.kernels.shared.clusters import cluster_sum
from faltung.kernels.shared.common import divide, inside, ordered_sum, program


@triton.jit
def _unpack_rows(words, dtype: tl.constexpr, ACCESS: tl.constexpr):
    rows = ()
    for i in tl.static_range(len(words)):
        rows += (unpack(words[i], dtype, ACCESS),)
    return rows


@triton.jit
def _accumulate(totals, rows, window, guards, first_row, height, top, band, WALK: tl.constexpr):
    sums = ()
    for tap in tl.static_range(WALK.slide.taps):
        row_totals = totals[tap]
        for i in tl.static_range(WALK.row_terms.counts[tap]):
            row_totals = multiply(
                row_totals,
                rows[WALK.row_terms.left[tap][i]],
                window[WALK.row_terms.right[tap][i]],
                inside(top + WALK.row_terms.right[tap][i], band)
                & inside(first_row + WALK.row_terms.left[tap][i], height),
                guards,
                WALK.column_terms,
            )
        sums += (row_totals,)
    return sums


@triton.jit
def _add_columns(totals, row):
    sums = ()
    for channel in tl.static_range(len(totals)):
        total = row[channel]
        for i in tl.static_range(channel + len(totals), len(row), len(totals)):
            total += row[i]
        sums += (totals[channel] + total,)
    return sums


@triton.jit
def _stacked(values, FIRST: tl.constexpr, STEP: tl.constexpr, COUNT: tl.constexpr):
    """Every `STEP`th value from `FIRST`, along new trailing axes of size 2."""
    if STEP == COUNT:
        stack = values[FIRST % len(values)]
    else:
        stack = tl.join(
            _stacked(values, FIRST, 2 * STEP, COUNT), _stacked(values, FIRST + STEP, 2 * STEP, COUNT)
        )
    return stack


@triton.constexpr_function
def _power_of_two(count):
    return 1 << (count - 1).bit_length()


@triton.jit
def _write_sums(
    pointer,
    totals,
    block,
    filters,
    filter_stride,
    tap_stride,
    CHANNELS: tl.constexpr,
    LANES: tl.constexpr,
    CLUSTER: tl.constexpr,
):
    """Sum a row of (tap, channel) totals over the threads that share channels, and store it."""
    COUNT: tl.constexpr = _power_of_two(len(totals))
    stack = _stacked(totals, 0, 1, COUNT)
    sums = ordered_sum(tl.reshape(stack, (totals[0].shape[0] // LANES, LANES * COUNT)))
    index = tl.arange(0, LANES * COUNT).to(block.dtype)
    element = index % COUNT
    filter_index = (block * LANES + index // COUNT) * CHANNELS + element % CHANNELS
    mask = (element < len(totals)) & (filter_index < filters)
    if CLUSTER:
        sums, is_own = cluster_sum(sums, tl.arange(0, LANES * COUNT), CLUSTER)
        mask &= is_own
    offsets = filter_index * filter_stride + element // CHANNELS * tap_stride
    tl.store(pointer + offsets, sums.to(pointer.dtype.element_ty), mask=mask)


@triton.jit
def depthwise_wgrad(
    source,
    gradient,
    result,
    bias_result,
    source_strides,
    gradient_strides,
    result_strides,  # filter, plane, row, column
    result_origin,  # the offset of the first tap
    bias_origin,
    split_stride,
    source_size,
    gradient_size,
    filters,
    strip_count,  # of all samples
    strip_divisor,  # strips of a row
    block_divisor,  # blocks of channels
    band_divisors,  # bands of a plane, planes
    band_rows,
    jobs,  # bands of all planes and blocks of strips
    splits,
    kernel_rows,  # of a thread; compiled in, it would unroll the final sums, which takes seconds
    WALK: tl.constexpr,
    SHARING: tl.constexpr,  # filters that read one source channel
    GUARDED: tl.constexpr,  # strips overhang the gradient's rows
    CLUSTER: tl.constexpr,  # programs that join their splits themselves; 0 for none
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
    WIDE: tl.constexpr,
):
    SLIDE: tl.constexpr = WALK.slide
    SOURCE: tl.constexpr = WALK.source
    OUTPUT: tl.constexpr = WALK.output
    DEPTH: tl.constexpr = WALK.depth
    HEIGHT: tl.constexpr = WALK.height
    ROW_PASSES: tl.constexpr = HEIGHT.taps // SLIDE.taps
    PASSES: tl.constexpr = ROW_PASSES * DEPTH.taps
    dtype: tl.constexpr = source.dtype.element_ty

    kernel_part = program(WIDE) % PASSES
    tap_plane, tap_row = kernel_part // ROW_PASSES, kernel_part % ROW_PASSES
    split, block = divide(program(WIDE) // PASSES, block_divisor)
    thread = tl.arange(0, THREADS)
    channel = tl.minimum((block * LANES + thread % LANES) * WALK.channels, filters - WALK.channels)

    zero = tl.zeros((THREADS,), tl.float32)
    totals = filled_rows(zero, SLIDE.taps, len(WALK.column_terms.counts))
    bias_totals = filled_rows(zero, 1, WALK.channels)[0]
    job = split + tl.program_id(1) if CLUSTER else split
    while job < jobs:
        rest, band_index = divide(job, band_divisors[0])
        rest, plane = divide(rest, band_divisors[1])
        item = rest * (THREADS // LANES) + thread // LANES
        alive = item < strip_count  # where some aren't, every access is checked
        sample, strip = divide(item, strip_divisor)
        source_masks = column_masks(strip * WALK.advance, tl.where(alive, source_size[2], 0), SOURCE)
        masks = column_masks(strip * WALK.strip, tl.where(alive, gradient_size[2], 0), OUTPUT)
        guards = ()
        for i in tl.static_range(WALK.strip * WALK.channels):
            guards += (masks[i // OUTPUT.width],)

        source_plane, found = source_of(plane, tap_plane, source_size[0], DEPTH)
        inputs = source + (sample * source_strides[0] + channel // SHARING * source_strides[1])
        inputs += (
            tl.where(found, source_plane, 0) * source_strides[2] + strip * WALK.advance * source_strides[4]
        )
        band_start = band_index * band_rows
        band = tl.minimum(band_rows, gradient_size[1] - band_start)
        outputs = gradient + (sample * gradient_strides[0] + channel * gradient_strides[1])
        outputs += plane * gradient_strides[2] + band_start * gradient_strides[3]
        outputs += strip * WALK.strip * gradient_strides[4]

        ADVANCE: tl.constexpr = HEIGHT.stride * SLIDE.outputs
        NEWEST: tl.constexpr = SLIDE.window - SLIDE.outputs
        first_row = band_start * HEIGHT.stride + tap_row * HEIGHT.dilation - HEIGHT.padding
        height = tl.where(found, source_size[1], 0)
        top = band * 0 + SLIDE.first_output
        window = filled_rows(zero, SLIDE.window, WALK.strip * WALK.channels)
        ahead = load_rows(inputs, first_row, height, source_strides, source_masks, SLIDE.inputs, SOURCE)
        gradient_ahead = load_rows(
            outputs, top + NEWEST, band, gradient_strides, masks, SLIDE.outputs, OUTPUT
        )
        while top < band:
            rows = _unpack_rows(ahead, dtype, SOURCE)
            window = shifted(window, _unpack_rows(gradient_ahead, dtype, OUTPUT), SLIDE.outputs, SLIDE.window)
            if top + SLIDE.outputs < band:
                ahead = load_rows(
                    inputs, first_row + ADVANCE, height, source_strides, source_masks, SLIDE.inputs, SOURCE
                )
                gradient_ahead = load_rows(
                    outputs, top + SLIDE.window, band, gradient_strides, masks, SLIDE.outputs, OUTPUT
                )
            totals = _accumulate(
                totals, rows, window, guards if GUARDED else None, first_row, height, top, band, WALK
            )
            if bias_result is not None:
                for slot in tl.static_range(NEWEST, SLIDE.window):
                    if (kernel_part == 0) & inside(top + slot, band):
                        bias_totals = _add_columns(bias_totals, window[slot])
            first_row += ADVANCE
            top += SLIDE.outputs
        job += splits

    result += split * split_stride + result_origin + tap_plane * result_strides[1]
    last_row = tap_row + kernel_rows
    while tap_row < last_row:
        line = result + tap_row * result_strides[2]
        _write_sums(
            line,
            totals[0],
            block,
            filters,
            result_strides[0],
            result_strides[3],
            WALK.channels,
            LANES,
            CLUSTER,
        )
        totals = shifted(totals, (totals[0],), 1, SLIDE.taps)
        tap_row += 1
    if bias_result is not None:
        if kernel_part == 0:
            bias_result += split * split_stride + bias_origin
            _write_sums(bias_result, bias_totals, block, filters, 1, 0, WALK.channels, LANES, CLUSTER)


@triton.jit
def depthwise_sum_partials(
    partials,
    result,
    bias_result,
    strides,
    kernel_divisors,
    weights,  # each split has this many sums for `result`, and the rest of `count` for `bias_result`
    count,
    splits,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):
    index = program(WIDE) * BLOCK + tl.arange(0, BLOCK)
    totals = tl.zeros((ROWS, BLOCK), tl.float32)
    first = program(WIDE) * 0
    while first < splits:
        split = first + tl.arange(0, ROWS)[:, None]
        mask = (split < splits) & (index[None, :] < count)
        totals += tl.load(partials + (split * count + index[None, :]), mask=mask, other=0.0)
        first += ROWS
    sums = ordered_sum(totals).to(result.dtype.element_ty)
    tl.store(result + tap_offset(index, kernel_divisors, strides), sums, mask=index < weights)
    if bias_result is not None:
        tl.store(bias_result + (index - weights), sums, mask=(index >= weights) & (index < count))
