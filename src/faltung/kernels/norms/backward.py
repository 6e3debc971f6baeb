"""The backward pass. All three gradients come from the sums of dy and of dy * (x - mean).

`spread` is the reciprocal standard deviation, or the variance where `eps` is given.
"""

import triton
import triton.language as tl

from faltung.kernels.norms.activations import before_activation, load_affine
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
def _load_rstd(spread, statistic, mask, eps):
    rstd = load_float(spread, statistic, mask)
    if eps is not None:
        rstd = tl.rsqrt(rstd + eps)
    return rstd


@triton.jit
def partial_sums(
    dy,
    x,
    mean,
    spread,
    weight,
    bias,
    partials,
    eps,
    walk,
    DY_LAST: tl.constexpr,
    X_LAST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
):
    """A part's sums of dy, and of dy times the normalised x."""
    sample, channel, part, start, end = locate(tl.program_id(0), walk)
    exists = channel < walk.channels
    statistic, _ = statistic_of(sample, channel, walk)
    center = load_float(mean, statistic, exists)
    rstd = _load_rstd(spread, statistic, exists, eps)
    scale, shift = load_affine(rstd, weight, bias, parameter_of(channel, statistic, walk), exists)
    sums = tl.zeros((walk.CHANNELS, walk.ROWS), tl.float32)
    products = tl.zeros((walk.CHANNELS, walk.ROWS), tl.float32)
    for first in range(start, end, walk.UNROLL * walk.ROWS):
        dy_tiles = load_step(dy, sample, channel, first, walk, DY_LAST)
        x_tiles = load_step(x, sample, channel, first, walk, X_LAST)
        for tile in tl.static_range(walk.UNROLL):
            deviations = x_tiles[tile].to(tl.float32) - center[:, None]
            affine = tl.fma(deviations, scale[:, None], shift[:, None])
            gradients = before_activation(dy_tiles[tile].to(tl.float32), affine, ACTIVATION, ALPHA)
            sums += gradients
            products = tl.fma(gradients, deviations, products)
    at = partials + partial_of(sample, channel, part, walk)
    tl.store(at, tl.sum(sums, 1), mask=exists)
    tl.store(at + 1, tl.sum(products, 1) * rstd, mask=exists)


@triton.jit
def _merge_groups(program, partials, weight, averages, statistics, groups, group_size, parts, rows, TILE):
    statistic = program * TILE[0] + tl.arange(0, TILE[0])
    _, group = divide(statistic, groups)
    terms = group_size * parts[0]
    sums = tl.zeros((TILE[0], TILE[1]), tl.float32)
    products = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for first in range(0, terms, TILE[1]):
        term = first + tl.arange(0, TILE[1])[None, :]
        at, mask = 2 * (statistic[:, None] * terms + term), (statistic[:, None] < statistics) & (term < terms)
        scale = 1.0
        if weight is not None:
            member, _part = divide(term, parts)
            scale = load_float(weight, group[:, None] * group_size + member, mask)
        sums += scale * load_float(partials, at, mask)
        products += scale * load_float(partials, at + 1, mask)
    total = rows.to(tl.float32) * group_size.to(tl.float32)
    tl.store(averages + 2 * statistic, tl.sum(sums, 1) / total, mask=statistic < statistics)
    tl.store(averages + 2 * statistic + 1, tl.sum(products, 1) / total, mask=statistic < statistics)


@triton.jit
def _merge_channels(program, partials, dweight, dbias, samples, channels, parts, TILE):
    channel = program * TILE[0] + tl.arange(0, TILE[0])
    terms = samples * parts[0]
    sums = tl.zeros((TILE[0], TILE[1]), tl.float32)
    products = tl.zeros((TILE[0], TILE[1]), tl.float32)
    for first in range(0, terms, TILE[1]):
        term = first + tl.arange(0, TILE[1])[None, :]
        sample, part = divide(term, parts)
        at = 2 * ((sample * channels + channel[:, None]) * parts[0] + part)
        mask = (channel[:, None] < channels) & (term < terms)
        sums += load_float(partials, at, mask)
        products += load_float(partials, at + 1, mask)
    if dweight is not None:
        store_float(dweight, channel, tl.sum(products, 1), channel < channels)
    if dbias is not None:
        store_float(dbias, channel, tl.sum(sums, 1), channel < channels)


@triton.jit
def merge_sums(
    partials,
    weight,
    averages,
    dweight,
    dbias,
    samples,
    groups,
    group_size,
    parts,
    rows,
    group_programs,
    GROUP_TILE,
    CHANNEL_TILE,
):
    """The first programs average over groups, for dx. The others sum over samples, for the parameters."""
    program = tl.program_id(0)
    if program < group_programs:
        if averages is not None:
            statistics = samples * groups[0]
            _merge_groups(
                program, partials, weight, averages, statistics, groups, group_size, parts, rows, GROUP_TILE
            )
    else:
        channels = groups[0] * group_size
        _merge_channels(
            program - group_programs, partials, dweight, dbias, samples, channels, parts, CHANNEL_TILE
        )


@triton.jit
def input_gradient(
    dy,
    x,
    dx,
    mean,
    spread,
    weight,
    bias,
    averages,
    eps,
    walk,
    DY_LAST: tl.constexpr,
    X_LAST: tl.constexpr,
    DX_LAST: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
):
    """Without `averages` the statistics are constants, x is not read, and no activation is fused."""
    sample, channel, _part, start, end = locate_backwards(walk)
    exists = channel < walk.channels
    statistic, _ = statistic_of(sample, channel, walk)
    rstd = _load_rstd(spread, statistic, exists, eps)
    scale, shift = load_affine(rstd, weight, bias, parameter_of(channel, statistic, walk), exists)
    if averages is not None:
        center = load_float(mean, statistic, exists)
        offset = load_float(averages, 2 * statistic, exists) * rstd
        slope = load_float(averages, 2 * statistic + 1, exists) * rstd * rstd
    for first in range(start, end, walk.UNROLL * walk.ROWS):
        dy_tiles = load_step(dy, sample, channel, first, walk, DY_LAST)
        if averages is not None:
            x_tiles = load_step(x, sample, channel, first, walk, X_LAST)
        for tile in tl.static_range(walk.UNROLL):
            gradients = dy_tiles[tile].to(tl.float32)
            if averages is None:
                values = gradients * scale[:, None]
            else:
                deviations = x_tiles[tile].to(tl.float32) - center[:, None]
                affine = tl.fma(deviations, scale[:, None], shift[:, None])
                gradients = before_activation(gradients, affine, ACTIVATION, ALPHA)
                through_statistics = tl.fma(deviations, slope[:, None], offset[:, None])
                values = tl.fma(gradients, scale[:, None], -through_statistics)
            store_tile(dx, values, sample, channel, rows_of(first, tile, walk), walk, DX_LAST)
