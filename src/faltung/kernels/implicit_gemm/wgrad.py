"""The weight gradient as a matrix product: rows are (tap, channel), columns filters, the depth positions.

The depth advances in boxes of samples and positions, so only scalars are divided in the loop. With SHIFTS,
tap `a * SHIFTS + b` of the last axis splits in two: `a` moves x and belongs to the row, `b` moves y the other
way and belongs to the column. That widens the product of a narrow layer, and each load feeds several taps.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.implicit_gemm.fields import add_index, add_range, in_range, index_word, range_word
from faltung.kernels.shared.clusters import cluster_sum
from faltung.kernels.shared.common import (
    add_half_tf32_unit,
    along,
    divide,
    divide_runs,
    dot,
    inside,
    ordered_sum,
    tile_at,
    widen,
)


class Axis(NamedTuple):
    """The samples, or a spatial axis. Position p and tap t read x at `origin + p * step + t * dilation`."""

    boxes: Any  # a divisor
    taps: Any  # a divisor: the taps that belong to rows
    box_bits: Any  # a box spans 2**box_bits positions; on the last axis, runs of PIXEL_RUN
    field: Any  # for a box's positions, times the step
    kernel: Any
    origin: Any
    step: Any
    dilation: Any
    positions: Any
    x_size: Any
    x_stride: Any
    y_size: Any
    y_stride: Any
    tap_stride: Any  # in the result
    pointwise: Any  # one tap at origin 0, always inside x


class Channels(NamedTuple):
    """The channels of x or y, within a pack of groups."""

    size: Any
    stride: Any
    result_stride: Any
    per_group: Any  # compiled in where groups are packed, else None


@triton.jit
def _multiply_boxes(
    first_box,
    end_box,
    x_side,
    y_side,
    axes,
    guards,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SHIFTS: tl.constexpr,
    PIXEL_RUN: tl.constexpr,
    X_IN_RUNS: tl.constexpr,
    X_DEPTH_AXIS: tl.constexpr,
    Y_DEPTH_AXIS: tl.constexpr,
    BIAS: tl.constexpr,
    TF32: tl.constexpr,
    ROUNDS_X: tl.constexpr,
    ROUNDS_Y: tl.constexpr,
    WIDE: tl.constexpr,
):
    x_tile, x_indices, row_mask, reaches = x_side
    y_tile, y_indices, column_mask, shift = y_side
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    y_total = tl.zeros(y_tile.shape, tl.float32)
    for box in range(first_box, end_box):
        rest = box + tl.zeros((), tl.int32)
        x_offset, y_offset = widen(rest * 0, WIDE), widen(rest * 0, WIDE)
        x_ranges, y_ranges = range_word(row_mask, guards), range_word(column_mask, guards)
        for i in tl.static_range(AXES - 1, -1, -1):
            if i == 0:
                index = rest
            else:
                rest, index = divide(rest, axes[i].boxes)
            corner = (widen(index, WIDE) << axes[i].box_bits) * (PIXEL_RUN if i == AXES - 1 else 1)
            x_offset += corner * axes[i].step * axes[i].x_stride
            y_offset += corner * axes[i].y_stride
            end = (axes[i].positions - corner) * axes[i].step
            if axes[i].pointwise:
                x_ranges = add_range(x_ranges, 0, end, axes[i].field)
            else:
                start = corner * axes[i].step + reaches[i]
                x_ranges = add_range(x_ranges, -start, tl.minimum(axes[i].x_size - start, end), axes[i].field)
            if SHIFTS > 1 and i == AXES - 1:
                y_ranges = add_range(y_ranges, shift - corner, axes[i].y_size + shift - corner, axes[i].field)
            else:
                y_ranges = add_range(y_ranges, 0, end, axes[i].field)
        x_mask = in_range(along(x_ranges, 1 - X_DEPTH_AXIS), x_indices, guards)
        y_mask = in_range(along(y_ranges, 1 - Y_DEPTH_AXIS), y_indices, guards)
        left = tl.load(tile_at(x_tile, x_offset, X_DEPTH_AXIS == 1 and not X_IN_RUNS), mask=x_mask, other=0)
        right = tl.load(tile_at(y_tile, y_offset, Y_DEPTH_AXIS == 1 and PIXEL_RUN == 1), mask=y_mask, other=0)
        if BIAS:
            y_total += right.to(tl.float32)
        if X_DEPTH_AXIS == 0:
            left = tl.trans(left)
        if ROUNDS_X:
            left = add_half_tf32_unit(left)
        if ROUNDS_Y:
            right = add_half_tf32_unit(right)
        if Y_DEPTH_AXIS == 1:
            right = tl.trans(right)
        total = dot(left, right, total, TF32)
    return total, y_total


@triton.jit
def weight_gradient(
    x,
    y,
    result,
    bias_result,
    axes,
    guards,
    channels,
    filters,
    channel_runs,
    row_runs,
    row_tiles,
    column_tiles,
    packs,
    boxes,
    boxes_per_split,
    result_origin,
    bias_origin,
    split_stride,
    AXES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SHIFTS: tl.constexpr,
    WIDTH: tl.constexpr,  # columns for each shift
    CHANNEL_RUN: tl.constexpr,  # this many neighbouring rows share a tap
    PIXEL_RUN: tl.constexpr,  # this many neighbours in the depth are neighbours on the last axis
    X_IN_RUNS: tl.constexpr,  # and in x
    X_DEPTH_AXIS: tl.constexpr,  # 1 where positions, rather than channels, are adjacent in memory
    Y_DEPTH_AXIS: tl.constexpr,
    CHAIN: tl.constexpr,  # boxes after which the sum restarts; 0 for never
    CLUSTER: tl.constexpr,  # programs that join their splits themselves; 0 for none
    TF32: tl.constexpr,
    ROUNDS_X: tl.constexpr,
    ROUNDS_Y: tl.constexpr,
    WIDE: tl.constexpr,
):
    rest, row_tile = divide(tl.program_id(0), row_tiles)
    rest, column_tile = divide(rest, column_tiles)
    split, pack = divide(rest, packs)
    pack = widen(pack, WIDE)

    row = row_tile * ROWS + tl.arange(0, ROWS)
    tap_index, channel = divide_runs(row, channel_runs, CHANNEL_RUN)
    channel = widen(channel, WIDE)
    row_mask = (row // CHANNEL_RUN < row_runs) & (channel < channels.size)
    column = tl.arange(0, COLUMNS)
    column_tap = column // WIDTH
    filter = widen(column_tile * WIDTH + column % WIDTH, WIDE)
    column_mask = (column_tap < SHIFTS) & (filter < filters.size)
    shift = widen(column_tap, WIDE) * axes[AXES - 1].dilation

    x_rows = (pack * channels.size + channel) * channels.stride
    y_columns = (pack * filters.size + filter) * filters.stride
    if SHIFTS > 1:
        y_columns -= shift * axes[AXES - 1].y_stride
    lane = tl.arange(0, DEPTH)
    lanes_left = lane // PIXEL_RUN
    x_depth, y_depth = widen(lane * 0, WIDE), widen(lane * 0, WIDE)
    everywhere = tl.full((DEPTH,), 1, tl.int1)
    x_indices, y_indices = index_word(everywhere, guards), index_word(everywhere, guards)
    reaches, taps = (), ()
    for i in tl.static_range(AXES - 1, -1, -1):
        higher = lanes_left >> axes[i].box_bits
        run_start = lanes_left - (higher << axes[i].box_bits)
        lanes_left = higher
        within = run_start
        if i == AXES - 1:
            run_start *= PIXEL_RUN
            within = run_start + lane % PIXEL_RUN
        x_depth += widen(within, WIDE) * axes[i].step * axes[i].x_stride
        y_depth += widen(within, WIDE) * axes[i].y_stride
        y_indices = add_index(y_indices, run_start * axes[i].step, axes[i].field)
        if axes[i].pointwise:
            x_indices = add_index(x_indices, run_start * axes[i].step, axes[i].field)
            tap, reach = row * 0, row * 0
        else:
            x_indices = add_index(x_indices, within * axes[i].step, axes[i].field)
            tap_index, tap = divide(tap_index, axes[i].taps)
            tap = widen(tap, WIDE) * (SHIFTS if i == AXES - 1 else 1)
            reach = axes[i].origin + tap * axes[i].dilation
            x_rows += reach * axes[i].x_stride
        reaches = (reach,) + reaches
        taps = (tap,) + taps
    x_tile = x + (along(x_depth, X_DEPTH_AXIS) + along(x_rows, 1 - X_DEPTH_AXIS))
    y_tile = y + (along(y_depth, Y_DEPTH_AXIS) + along(y_columns, 1 - Y_DEPTH_AXIS))
    x_side = (x_tile, along(x_indices, X_DEPTH_AXIS), row_mask, reaches)
    y_side = (y_tile, along(y_indices, Y_DEPTH_AXIS), column_mask, shift)

    first_box = (tl.program_id(1) if CLUSTER else split) * boxes_per_split
    end_box = tl.minimum(first_box + boxes_per_split, boxes)
    BIAS: tl.constexpr = bias_result is not None
    if CHAIN == 0:
        total, y_total = _multiply_boxes(
            first_box, end_box, x_side, y_side, axes, guards,
            AXES, ROWS, COLUMNS, SHIFTS, PIXEL_RUN, X_IN_RUNS, X_DEPTH_AXIS, Y_DEPTH_AXIS, BIAS,
            TF32, ROUNDS_X, ROUNDS_Y, WIDE,
        )  # fmt: skip
    else:
        # Tensor cores truncate their running sum, so a long one shrinks. Ordinary additions join short ones.
        total, y_total = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros(y_tile.shape, tl.float32)
        for link in range(first_box, end_box, CHAIN):
            part, y_part = _multiply_boxes(
                link, tl.minimum(link + CHAIN, end_box), x_side, y_side, axes, guards,
                AXES, ROWS, COLUMNS, SHIFTS, PIXEL_RUN, X_IN_RUNS, X_DEPTH_AXIS, Y_DEPTH_AXIS, BIAS,
                TF32, ROUNDS_X, ROUNDS_Y, WIDE,
            )  # fmt: skip
            total += part
            y_total += y_part

    split_offset = widen(split, WIDE) * split_stride
    mask = column_mask[:, None] & row_mask[None, :]
    if channels.per_group is not None:
        mask &= (filter // filters.per_group)[:, None] == (channel // channels.per_group)[None, :]
        channel %= channels.per_group
    result_rows = channel * channels.result_stride + (result_origin + split_offset)
    for i in tl.static_range(AXES):
        if not axes[i].pointwise:
            result_rows += taps[i] * axes[i].tap_stride
    filter += pack * filters.size
    result_columns = filter * filters.result_stride
    if SHIFTS > 1:
        result_columns += widen(column_tap, WIDE) * axes[AXES - 1].tap_stride
        mask &= column_tap[:, None] + taps[AXES - 1][None, :] < axes[AXES - 1].kernel
    if CLUSTER:
        total, is_own = cluster_sum(total, column[None, :] * ROWS + tl.arange(0, ROWS)[:, None], CLUSTER)
        mask &= tl.trans(is_own)
    tl.store(result + (result_columns[:, None] + result_rows[None, :]), tl.trans(total), mask=mask)
    if BIAS:
        if row_tile == 0:
            if Y_DEPTH_AXIS == 1:
                sums = ordered_sum(tl.trans(y_total))
            else:
                sums = ordered_sum(y_total)
            if CLUSTER:
                sums, has_sum = cluster_sum(sums, column, CLUSTER)
                column_mask &= has_sum
            tl.store(
                bias_result + bias_origin + split_offset + filter, sums, mask=column_mask & (column_tap == 0)
            )


@triton.jit
def sum_splits(
    partials,
    result,
    bias_result,
    splits,
    split_stride,
    weights,
    filters,
    sizes,
    strides,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Add up the splits in a fixed order. Each holds dense weights, then the bias gradient.

    `sizes` are divisors for the weights' axes, innermost first and without the outermost.
    """
    index = widen(tl.program_id(0), WIDE) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((SPLITS, BLOCK), tl.float32)
    for first in tl.range(0, splits, SPLITS, loop_unroll_factor=4):
        split = widen(first + tl.arange(0, SPLITS), WIDE)[:, None]
        mask = (split < splits) & (index < split_stride)[None, :]
        total += tl.load(partials + split * split_stride + index[None, :], mask=mask, other=0)
    sums = ordered_sum(total)
    rest, offset = index, index * 0
    for i in tl.static_range(len(sizes)):
        rest, position = divide(rest, sizes[i])
        offset += position * strides[i]
    tl.store(result + offset + rest * strides[len(sizes)], sums, mask=index < weights)
    if bias_result is not None:
        tl.store(bias_result + (index - weights), sums, mask=inside(index - weights, filters))
