"""Max and average pooling over regular windows: an element of a tile is one output."""

import triton
import triton.language as tl

from faltung.kernels.pooling.tiles import count_of, counter, flatten, locate, summand, unflatten
from faltung.kernels.shared.common import inside, offset_of


@triton.jit
def pool_forward(
    x,
    y,
    indices,  # laid out as y, or None
    x_strides,
    y_strides,
    tiling,
    axes,
    kernel,  # a divisor for each axis
    taps,
    divisor,
    MAX: tl.constexpr,
    LOWEST: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    plane, window, live = locate(tiling, CHANNELS, PLACES, WIDE)
    result = summand(tl.zeros(live.shape, x.dtype.element_ty)) + (LOWEST if MAX else 0)
    tap = counter(WIDE)
    winner = tl.full(live.shape, -1, tap.dtype)
    while tap < taps:
        within = unflatten(tap, kernel)
        position = ()
        mask = live
        for i in tl.static_range(len(axes)):
            along = window[i] * axes[i].step[0] - axes[i].padding + within[i] * axes[i].dilation[0]
            position += (along,)
            mask &= inside(along, axes[i].size)
        value = summand(tl.load(x + offset_of(plane + position, x_strides), mask, 0))
        if MAX:
            # As in PyTorch, the first of equal values wins, and the last NaN.
            wins = mask & ((value > result) | (value != value) | (winner < 0))
            result = tl.where(wins, value, result)
            winner = tl.where(wins, flatten(position, axes), winner)
        else:
            result += value
        tap += 1
    if not MAX:
        count = tl.zeros(live.shape, result.dtype) + count_of(window, axes, divisor)
        if result.dtype == tl.float32:
            result = tl.div_rn(result, count)
        else:
            result /= count
    offset = offset_of(plane + window, y_strides)
    tl.store(y + offset, result.to(y.dtype.element_ty), live)
    if indices is not None:
        tl.store(indices + offset, winner.to(indices.dtype.element_ty), live)
