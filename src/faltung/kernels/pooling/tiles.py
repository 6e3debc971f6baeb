"""What the pooling kernels share: a tile of channels by places, and the arithmetic of windows."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from faltung.kernels.shared.common import divide, program

# Where the compiler sees no contiguous axis, as in a channels-first tile, it lays threads along a default
# one. That must be the places, or neither accesses nor index arithmetic are shared.
_THREADS_ALONG_LAST_AXIS = tl.constexpr(not triton.__version__.startswith("3.6."))


class Tiling(NamedTuple):
    """A place is a sample with a point of `grid`."""

    channels: Any
    channel_blocks: Any  # a divisor
    places: Any
    grid: Any  # a divisor for each spatial axis


class AxisArguments(NamedTuple):
    """A `pooling.windows.Axis`. `step`, `scale` and `dilation` are for `quotient`."""

    size: Any
    windows: Any
    step: Any
    extent: Any
    padding: Any
    scale: Any
    dilation: Any
    low: Any  # an average counts the positions from `low` up to `high`
    high: Any


@triton.jit
def quotient(index, by):
    """Divide a non-negative index by a divisor, or by a tuple of one constant."""
    if len(by) == 1:
        result = index // by[0]
    else:
        result, _ = divide(index, by)
    return result


@triton.jit
def unflatten(index, sizes):
    """The coordinates of a row-major index. The first is not wrapped."""
    coordinates = ()
    for back in tl.static_range(1, len(sizes)):
        outer = quotient(index, sizes[len(sizes) - back])
        coordinates = (index - outer * sizes[len(sizes) - back][0],) + coordinates
        index = outer
    return (index,) + coordinates


@triton.jit
def flatten(position, axes):
    """A position's index in its sample and channel, as max pooling reports it."""
    index = position[0]
    for axis in tl.static_range(1, len(axes)):
        index = index * axes[axis].size + position[axis]
    return index


@triton.jit
def locate(tiling, CHANNELS: tl.constexpr, PLACES: tl.constexpr, WIDE: tl.constexpr):
    """This program's (sample, channel), its points of the grid, and which of its elements exist."""
    block, channel_block = divide(program(WIDE), tiling.channel_blocks)
    channel = channel_block * CHANNELS + tl.arange(0, CHANNELS)
    place = block * PLACES + tl.arange(0, PLACES)
    if _THREADS_ALONG_LAST_AXIS:
        channel, place = channel[:, None], place[None, :]
    else:
        channel, place = channel[None, :], place[:, None]
    live = (channel < tiling.channels) & (place < tiling.places)
    point = ()
    for back in tl.static_range(1, len(tiling.grid) + 1):
        place, coordinate = divide(place, tiling.grid[len(tiling.grid) - back])
        point = (coordinate,) + point
    return (place, channel), point, live


@triton.jit
def counter(WIDE: tl.constexpr):
    return tl.full((), 0, tl.int64 if WIDE else tl.int32)


@triton.jit
def summand(values):
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def _count_along(window, axis):
    start = quotient(window * axis.step[0], axis.scale) - axis.padding
    end = quotient(window * axis.step[0] + axis.extent, axis.scale) - axis.padding
    round_up = axis.dilation[0] - 1
    below_high = quotient(tl.maximum(tl.minimum(end, axis.high) - start, 0) + round_up, axis.dilation)
    below_low = quotient(tl.maximum(axis.low - start, 0) + round_up, axis.dilation)
    return tl.maximum(below_high - below_low, 1)  # a window that counts nothing sums nothing


@triton.jit
def count_of(window, axes, divisor):
    """What an average divides a window's sum by."""
    if divisor is None:
        count = _count_along(window[0], axes[0])
        for axis in tl.static_range(1, len(axes)):
            count *= _count_along(window[axis], axes[axis])
    else:
        count = divisor
    return count
