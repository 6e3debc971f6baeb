"""The forward pass. Moments are a mean and a sum of squared deviations, so a large mean cancels nothing."""

import triton
import triton.language as tl

from faltung.kernels.norms.activations import activated, load_affine
from faltung.kernels.norms.tiles import (
    load_float,
    load_step,
    locate,
    locate_backwards,
    parameter_of,
    partial_of,
    rows_of,
    statistic_of,
    store_float,
    store_tile,
)
from faltung.kernels.shared.common import divide


@triton.jit
def _merge_lanes(counts, means, squares, total):
    """Along the second axis. Correcting the first estimate makes the mean of a constant exact."""
    shares = counts / total
    estimate = tl.sum(shares * means, 1)
    mean = estimate + tl.sum(shares * (means - estimate[:, None]), 1)
    deviations = means - mean[:, None]
    return mean, tl.sum(squares + counts * deviations * deviations, 1)


@triton.jit
def partial_moments(x, partials, walk, X_LAST: tl.constexpr):
    """Each lane of the tile runs Welford's update over the rows that pass through it."""
    sample, channel, part, start, end = locate(tl.program_id(0), walk)
    means = tl.zeros((walk.CHANNELS, walk.ROWS), tl.float32)
    squares = tl.zeros((walk.CHANNELS, walk.ROWS), tl.float32)
    for first in range(start, end, walk.UNROLL * walk.ROWS):
        tiles = load_step(x, sample, channel, first, walk, X_LAST)
        for tile in tl.static_range(walk.UNROLL):
            values = tiles[tile].to(tl.float32)
            share = 1.0 / ((first - start) // walk.ROWS + tile + 1).to(tl.float32)
            deviations = tl.where((rows_of(first, tile, walk) < walk.rows)[None, :], values - means, 0.0)
            means = tl.fma(deviations, share, means)
            squares = tl.fma(deviations, values - means, squares)
    counts = (end - rows_of(start, 0, walk) + walk.ROWS - 1) // walk.ROWS
    mean, square = _merge_lanes(counts.to(tl.float32)[None, :], means, squares, (end - start).to(tl.float32))
    at = partials + partial_of(sample, channel, part, walk)
    tl.store(at, mean, mask=channel < walk.channels)
    tl.store(at + 1, square, mask=channel < walk.channels)


@triton.jit
def merge_moments(
    partials,
    mean,
    variance,
    statistics,
    group_size,
    parts,
    part_rows,
    rows,
    STATISTICS: tl.constexpr,
    LANES: tl.constexpr,
):
    """Each lane merges its share of a group's partial moments by Chan's formula."""
    statistic = tl.program_id(0) * STATISTICS + tl.arange(0, STATISTICS)
    terms = group_size * parts[0]
    counts = tl.zeros((1, LANES), tl.float32)
    means = tl.zeros((STATISTICS, LANES), tl.float32)
    squares = tl.zeros((STATISTICS, LANES), tl.float32)
    for first in range(0, terms, LANES):
        term = first + tl.arange(0, LANES)[None, :]
        at, mask = 2 * (statistic[:, None] * terms + term), (statistic[:, None] < statistics) & (term < terms)
        _, part = divide(term, parts)
        added = tl.where(term < terms, tl.minimum(part_rows, rows - part * part_rows), 0).to(tl.float32)
        share = tl.div_rn(added, tl.maximum(counts + added, 1.0))  # a lane's first must be exactly 1
        deviations = load_float(partials, at, mask) - means
        means += deviations * share
        squares += load_float(partials, at + 1, mask) + counts * share * deviations * deviations
        counts += added
    total = rows.to(tl.float32) * group_size.to(tl.float32)
    merged, square = _merge_lanes(counts, means, squares, total)
    tl.store(mean + statistic, merged, mask=statistic < statistics)
    tl.store(variance + statistic, square / total, mask=statistic < statistics)


@triton.jit
def _blend(running, channel, values, momentum, mask):
    blended = (1 - momentum) * load_float(running, channel, mask) + momentum * values
    store_float(running, channel, blended, mask)


@triton.jit
def normalize(
    x,
    y,
    mean,
    variance,
    weight,
    bias,
    saved_mean,
    saved_rstd,
    running_mean,
    running_var,
    momentum,
    eps,
    walk,
    X_LAST: tl.constexpr,
    Y_LAST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
):
    """The running statistics change in this last launch, so a call that failed earlier can be made again."""
    sample, channel, part, start, end = locate_backwards(walk)
    exists = channel < walk.channels
    statistic, leads = statistic_of(sample, channel, walk)
    center, spread = load_float(mean, statistic, exists), load_float(variance, statistic, exists)
    rstd = tl.rsqrt(spread + eps)
    scale, shift = load_affine(rstd, weight, bias, parameter_of(channel, statistic, walk), exists)
    if part == 0:
        if saved_mean is not None:
            store_float(saved_mean, statistic, center, exists & leads)
            store_float(saved_rstd, statistic, rstd, exists & leads)
        if running_mean is not None:
            count = walk.rows * walk.group_size[0]
            unbiased = spread * (count.to(tl.float32) / (count - 1).to(tl.float32))
            _blend(running_mean, statistic, center, momentum, exists & leads)
            _blend(running_var, statistic, unbiased, momentum, exists & leads)
    for first in range(start, end, walk.UNROLL * walk.ROWS):
        tiles = load_step(x, sample, channel, first, walk, X_LAST)
        for tile in tl.static_range(walk.UNROLL):
            values = tl.fma(tiles[tile].to(tl.float32) - center[:, None], scale[:, None], shift[:, None])
            values = activated(values, ACTIVATION, ALPHA)
            store_tile(y, values, sample, channel, rows_of(first, tile, walk), walk, Y_LAST)
