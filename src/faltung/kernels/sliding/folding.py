"""Copy an image of few channels into rows of pixels, with zeros for padding and spare channels."""

import triton
import triton.language as tl

from faltung.kernels.shared.common import divide, inside, program


@triton.jit
def pad_rows(
    source,
    target,
    sizes,  # divisors for the axes that count rows, innermost first
    strides,
    rows,
    row_length,
    blocks,
    origin,
    width,
    pixel_stride,
    channel_stride,
    CHANNELS: tl.constexpr,
    PITCH: tl.constexpr,  # the elements of a pixel in the target
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDE: tl.constexpr,
):
    group, block = divide(program(WIDE), blocks)
    row = group * ROWS + tl.arange(0, ROWS)[:, None]
    index = block * BLOCK + tl.arange(0, BLOCK)[None, :]
    pixel, channel = origin + index // PITCH, index % PITCH
    rest, start = row, row * 0
    for i in tl.static_range(len(sizes)):
        rest, position = divide(rest, sizes[i])
        start += position * strides[i]
    wanted = (row < rows) & inside(pixel, width) & (channel < CHANNELS)
    values = tl.load(
        source + (start + (pixel * pixel_stride + channel * channel_stride)), mask=wanted, other=0
    )
    tl.store(target + (row * row_length + index), values, mask=(row < rows) & (index < row_length))
