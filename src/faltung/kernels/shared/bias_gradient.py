"""Sum a tensor over all but its channels, in an order that only the tile and the grid decide."""

import triton
import triton.language as tl

from faltung.kernels.shared.common import divide, ordered_sum, program
from faltung.kernels.shared.finish_pass import coordinates_of, tile_pointers


@triton.jit
def sum_rows(
    source,
    sums,
    strides,
    rows,
    channels,
    inner_sizes,
    channel_tiles,
    steps,
    AXES: tl.constexpr,
    RUN: tl.constexpr,
    CHANNELS: tl.constexpr,
    ROWS: tl.constexpr,
    SCATTERED: tl.constexpr,
    UNROLL: tl.constexpr,
    WIDE: tl.constexpr,
):
    """Each part of `steps * UNROLL * ROWS` rows gives one row of `sums`."""
    part, channel_tile = divide(program(WIDE), channel_tiles)
    channel = channel_tile * CHANNELS + tl.arange(0, CHANNELS)
    if source.dtype.element_ty == tl.float64:
        total = tl.zeros((CHANNELS, ROWS), tl.float64)
    else:
        total = tl.zeros((CHANNELS, ROWS), tl.float32)
    for step in range(steps):
        for i in tl.static_range(UNROLL):
            row = ((part * steps + step) * UNROLL + i) * ROWS + tl.arange(0, ROWS)[None, :]
            at = coordinates_of(row, channel[:, None], inner_sizes, AXES, RUN)
            mask = (channel[:, None] < channels) & (row < rows)
            total += tl.load(tile_pointers(source, at, strides, SCATTERED), mask=mask, other=0).to(
                total.dtype
            )
    result = ordered_sum(tl.trans(total)).to(sums.dtype.element_ty)
    tl.store(sums + part * channels + channel, result, mask=channel < channels)
