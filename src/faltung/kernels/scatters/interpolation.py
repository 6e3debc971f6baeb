"""The gradient of `interpolate` along one axis. Each input gathers, in order, the outputs that read it."""

import triton
import triton.language as tl

from faltung.kernels.pooling.tiles import locate, summand
from faltung.kernels.scatters.cubic import cubic_weights, inner_lobe, outer_lobe
from faltung.kernels.scatters.places import places_of

_ROUNDING = tl.constexpr(2.0**-21)  # more than float32 can move a position, as a share of it


@triton.jit
def _source(output, scale, centre):
    """Where an output lies among the inputs, rounded as PyTorch's forward kernels round it."""
    output = output.to(scale.dtype)
    return tl.fma(
        output + centre, tl.broadcast_to(scale, output.shape), tl.broadcast_to(-centre, output.shape)
    )


@triton.jit
def _smoothing(distance, CUBIC: tl.constexpr):
    """The antialiasing filter."""
    distance = tl.abs(distance)
    if CUBIC:
        weight = tl.where(distance < 1, inner_lobe(distance, -0.5), outer_lobe(tl.minimum(distance, 2), -0.5))
    else:
        weight = tl.maximum(1 - distance, 0)
    return weight


@triton.jit
def _weight(position, source, size, CUBIC: tl.constexpr):
    """An input's weight in the output at `source`. The edges also take the taps that fall beyond them."""
    if CUBIC:
        whole = tl.floor(source)
        weights = cubic_weights(source - whole)
        first = whole.to(position.dtype) - 1
    else:
        source = tl.maximum(source, 0)
        whole = tl.floor(source)
        weights = (1 - (source - whole), source - whole)
        first = whole.to(position.dtype)
    weight = tl.zeros(source.shape, source.dtype)
    for tap in tl.static_range(len(weights)):
        weight += tl.where(tl.minimum(tl.maximum(first + tap, 0), size - 1) == position, weights[tap], 0)
    return weight


@triton.jit
def _whole_within(position, size, dtype: tl.constexpr):
    """The float is clamped first, as a huge one has no int."""
    return tl.minimum(tl.minimum(tl.maximum(position, 0), size).to(dtype), size - 1)


@triton.jit
def filter_norms(
    norms,  # for each output: what makes its antialiasing weights add up to 1
    scale,
    shrink,  # of distances, where the filter is widened
    support,  # the furthest input that has a weight
    size,
    outputs,
    CUBIC: tl.constexpr,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    output, live = places_of(outputs, PLACES, WIDE)
    dtype = norms.dtype.element_ty
    shrink, support = tl.full((), shrink, dtype), tl.full((), support, dtype)
    source = _source(output, tl.full((), scale, dtype), tl.full((), 0.5, dtype))
    position = _whole_within(source - support, size, output.dtype)
    last = _whole_within(source + support + 1, size, output.dtype)
    total = tl.zeros(output.shape, dtype)
    steps = tl.max(last - position) + 1
    while steps > 0:
        steps -= 1
        total += tl.where(position <= last, _smoothing((position.to(dtype) - source) * shrink, CUBIC), 0)
        position += 1
    tl.store(norms + output, 1 / tl.where(total == 0, 1, total), live)


@triton.jit
def interpolation_gradient(
    dy,  # dense: (outer, outputs, inner)
    dx,  # dense: (outer, size, inner)
    norms,  # None without antialiasing
    scale,  # inputs for each output
    shrink,
    centre,  # of a pixel: 0.5, or 0 where corners are aligned
    inverse,  # of the scale
    radius,  # the furthest output that reads an input
    tiling,  # its grid is (size, inner / RUN)
    outputs,
    CUBIC: tl.constexpr,
    RUN: tl.constexpr,  # neighbours along `inner`, which share their weights
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    plane, point, live = locate(tiling, RUN, PLACES, WIDE)
    outer, position, size, runs = plane[0], point[0], tiling.grid[0][0], tiling.grid[1][0]
    within = plane[1] % RUN
    total = summand(tl.zeros(live.shape, dy.dtype.element_ty))
    dtype = total.dtype
    scale, shrink, centre = tl.full((), scale, dtype), tl.full((), shrink, dtype), tl.full((), centre, dtype)
    inverse, radius = tl.full((), inverse, dtype), tl.full((), radius, dtype)

    middle = (position.to(dtype) + centre) * inverse - centre
    radius += (tl.abs(middle) + radius + 1) * _ROUNDING
    output = tl.where(position == 0, 0, _whole_within(tl.ceil(middle - radius), outputs, position.dtype))
    last = tl.where(
        position == size - 1, outputs - 1, _whole_within(middle + radius, outputs, position.dtype)
    )
    steps = tl.max(last - output) + 1
    while steps > 0:
        steps -= 1
        source = _source(output, scale, centre)
        if norms is None:
            weight = _weight(position, source, size, CUBIC)
        else:
            weight = _smoothing((position.to(dtype) - source) * shrink, CUBIC)
            weight *= tl.load(norms + output, output <= last, 0)
        offset = ((outer * outputs + output) * runs + point[1]) * RUN + within
        gradient = summand(tl.load(dy + offset, live & (output <= last) & (weight != 0), 0))
        total = tl.fma(gradient, tl.broadcast_to(weight, total.shape), total)
        output += 1
    offset = ((outer * size + position) * runs + point[1]) * RUN + within
    tl.store(dx + offset, total.to(dx.dtype.element_ty), live)
