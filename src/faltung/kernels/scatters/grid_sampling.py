"""The gradients of `grid_sample`. A thread takes one point of the grid through all channels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.pooling.tiles import counter, summand, unflatten
from faltung.kernels.scatters.cubic import cubic_slopes, cubic_weights
from faltung.kernels.scatters.fixed_point import add_terms, note_exponents
from faltung.kernels.scatters.places import places_of
from faltung.kernels.shared.common import inside, offset_of

_ZEROS, _REFLECTION = tl.constexpr(0), tl.constexpr(2)  # ATen's numbers for padding modes


class Sampling(NamedTuple):
    points: Any  # of all samples
    shape: Any  # a divisor for the batch and for each spatial axis of the grid
    channels: Any
    sizes: Any  # of the input's spatial axes
    dy_strides: Any  # with the channels' last
    grid_strides: Any
    padding: Any
    corners: Any  # 1 where they are aligned, else 0


@triton.jit
def _padded(position, size, sampling):
    """Where the padding mode moves a position, and the derivative of that."""
    slope = tl.full(position.shape, 1, position.dtype)
    if sampling.padding == _REFLECTION:
        mirror = (sampling.corners - 1).to(position.dtype) * 0.5
        span = tl.broadcast_to((size - sampling.corners).to(position.dtype), position.shape)
        distance = tl.abs(position - mirror)
        flips = tl.floor(distance / span)
        rest = tl.fma(-flips, span, distance)
        is_flipped = tl.floor(flips * 0.5) * 2 != flips
        slope = tl.where(is_flipped != (position < mirror), -slope, slope)
        position = tl.where(span == 0, 0, tl.where(is_flipped, span - rest, rest) + mirror)
    if sampling.padding != _ZEROS:
        end = (size - 1).to(position.dtype)
        slope = tl.where((position <= 0) | (position >= end), 0, slope)
        position = tl.where(position <= 0, 0, tl.where(position >= end, end, position))
    # What is far outside, or NaN, reads no pixel and must still convert to an int.
    return tl.where((position > -2) & (position < size + 1), position, -2), slope


@triton.jit
def _taps_along(coordinate, size, sampling, TAPS: tl.constexpr, index_type: tl.constexpr):
    """The pixels that a coordinate reads along one axis, their weights, and the weights' derivatives."""
    zero = tl.zeros(coordinate.shape, coordinate.dtype)
    extent = zero + (size - sampling.corners).to(coordinate.dtype)
    position = tl.fma(coordinate + 1, extent, zero + (sampling.corners - 1).to(coordinate.dtype)) * 0.5
    if TAPS == 4:
        whole = tl.floor(position)
        weights = cubic_weights(position - whole)
        derivatives = cubic_slopes(position - whole)
        pixels = ()
        slopes = ()
        for tap in tl.static_range(4):
            pixels += (tl.floor(_padded(whole + (tap - 1), size, sampling)[0] + 0.5).to(index_type),)
            slopes += (derivatives[tap] * extent * 0.5,)
    else:
        position, slope = _padded(position, size, sampling)
        whole = tl.floor(position)
        pixel, fraction = whole.to(index_type), position - whole
        if TAPS == 2:
            slope *= extent * 0.5
            pixels, weights, slopes = (pixel, pixel + 1), (1 - fraction, fraction), (-slope, slope)
        else:
            goes_up = (fraction > 0.5) | ((fraction == 0.5) & ((pixel & 1) == 1))  # ties go to even
            pixels, weights, slopes = (pixel + goes_up.to(index_type),), (zero + 1,), (zero,)
    return pixels, weights, slopes


@triton.jit
def _axes(grid, point, live, sampling, TAPS: tl.constexpr):
    """`_taps_along` each spatial axis. The grid names the last one first."""
    RANK: tl.constexpr = len(sampling.sizes)
    axes = ()
    for i in tl.static_range(RANK):
        which = tl.full((), RANK - 1 - i, point[0].dtype)
        coordinate = summand(tl.load(grid + offset_of(point + (which,), sampling.grid_strides), live, 0))
        axes += (_taps_along(coordinate, sampling.sizes[i], sampling, TAPS, point[0].dtype),)
    return axes


@triton.jit
def _pixels(axes, sample, live, sizes, strides):
    """Each tap's offset in the first channel, and whether it is in the image."""
    offsets = (sample * strides[0],)
    masks = (live,)
    for i in tl.static_range(len(axes)):
        outer_offsets, outer_masks = offsets, masks
        offsets = ()
        masks = ()
        for tap in tl.static_range(len(axes[i][0])):
            offset, mask = axes[i][0][tap] * strides[2 + i], inside(axes[i][0][tap], sizes[i])
            for outer in tl.static_range(len(outer_offsets)):
                offsets += (outer_offsets[outer] + offset,)
                masks += (outer_masks[outer] & mask,)
    return offsets, masks


@triton.jit
def _weights(axes, DERIVED: tl.constexpr = -1):
    """Each tap's weight, or its derivative along one axis, in the order of `_pixels`."""
    weights = axes[0][2 if DERIVED == 0 else 1]
    for i in tl.static_range(1, len(axes)):
        outer_weights = weights
        weights = ()
        for tap in tl.static_range(len(axes[i][0])):
            for outer in tl.static_range(len(outer_weights)):
                weights += (outer_weights[outer] * axes[i][2 if i == DERIVED else 1][tap],)
    return weights


@triton.jit
def grid_gradient(
    dy,
    x,
    grid,
    dgrid,  # contiguous
    x_strides,
    sampling,
    TAPS: tl.constexpr,  # along each axis
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    RANK: tl.constexpr = len(sampling.sizes)
    place, live = places_of(sampling.points, PLACES, WIDE)
    point = unflatten(place, sampling.shape)
    axes = _axes(grid, point, live, sampling, TAPS)
    offsets, masks = _pixels(axes, point[0], live, sampling.sizes, x_strides)
    dy += offset_of(point, sampling.dy_strides)
    zero = summand(tl.zeros(place.shape, x.dtype.element_ty))
    products = ()  # for each tap: of dy and x, over the channels
    for _ in tl.static_range(len(offsets)):
        products += (zero,)
    channel = counter(WIDE)
    while channel < sampling.channels:
        gradient = tl.load(dy + channel * sampling.dy_strides[RANK + 1], live, 0).to(zero.dtype)
        plane = x + channel * x_strides[1]
        updated = ()
        for tap in tl.static_range(len(offsets)):
            value = tl.load(plane + offsets[tap], masks[tap], 0).to(zero.dtype)
            updated += (tl.fma(value, gradient, products[tap]),)
        products = updated
        channel += 1
    for i in tl.static_range(RANK):
        total, slopes = zero, _weights(axes, i)
        for tap in tl.static_range(len(offsets)):
            total = tl.fma(tl.where(masks[tap], products[tap], 0), slopes[tap], total)
        tl.store(dgrid + place * RANK + (RANK - 1 - i), total.to(dgrid.dtype.element_ty), live)


@triton.jit
def scatter_input_gradient(
    dy,
    grid,
    exponents,
    words,  # None in the pass that finds the exponents
    bits,
    dx_strides,
    sampling,
    TAPS: tl.constexpr,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Both passes must round their terms alike, so compile it with `enable_fp_fusion` off."""
    place, live = places_of(sampling.points, PLACES, WIDE)
    point = unflatten(place, sampling.shape)
    axes = _axes(grid, point, live, sampling, TAPS)
    offsets, masks = _pixels(axes, point[0], live, sampling.sizes, dx_strides)
    weights = _weights(axes)
    dy += offset_of(point, sampling.dy_strides)
    channel = counter(WIDE)
    while channel < sampling.channels:
        gradient = summand(tl.load(dy + channel * sampling.dy_strides[len(point)], live, 0))
        plane = channel * dx_strides[1]
        if words is None:
            for tap in tl.static_range(len(offsets)):
                note_exponents(exponents, plane + offsets[tap], weights[tap] * gradient, masks[tap])
        else:
            largest = ()  # all loads come first, as none would pass an atomic
            for tap in tl.static_range(len(offsets)):
                largest += (tl.load(exponents + plane + offsets[tap], masks[tap], 0),)
            for tap in tl.static_range(len(offsets)):
                add_terms(
                    words, plane + offsets[tap], weights[tap] * gradient, masks[tap], largest[tap], bits
                )
        channel += 1
