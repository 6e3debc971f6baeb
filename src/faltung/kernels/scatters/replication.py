"""The gradient of replicate padding. Each input adds up the box of outputs that copy it, in order."""

import triton
import triton.language as tl

from faltung.kernels.pooling.tiles import counter, locate, summand
from faltung.kernels.shared.common import offset_of


@triton.jit
def _copies(position, size, padding, outputs):
    """The first output that copies an input along one axis, and how many do."""
    own = position + padding
    start = tl.where(position == 0, 0, tl.maximum(own, 0))
    return start, tl.where(position == size - 1, outputs, tl.minimum(own + 1, outputs)) - start


@triton.jit
def replication_gradient(
    dy,
    dx,
    dy_strides,
    dx_strides,
    tiling,  # of three spatial axes
    padding,  # before the data along each; negative where it crops
    outputs,  # along each
    CHANNELS: tl.constexpr,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    plane, point, live = locate(tiling, CHANNELS, PLACES, WIDE)
    front, depth = _copies(point[0], tiling.grid[0][0], padding[0], outputs[0])
    top, height = _copies(point[1], tiling.grid[1][0], padding[1], outputs[1])
    left, width = _copies(point[2], tiling.grid[2][0], padding[2], outputs[2])
    corner = dy + offset_of(plane + (front, top, left), dy_strides)
    deepest, highest, widest = tl.max(depth), tl.max(height), tl.max(width)
    total = summand(tl.zeros(live.shape, dy.dtype.element_ty))
    d = counter(WIDE)
    while d < deepest:
        h = counter(WIDE)
        while h < highest:
            in_box, w = live & (d < depth) & (h < height), counter(WIDE)
            while w < widest:
                offset = d * dy_strides[2] + h * dy_strides[3] + w * dy_strides[4]
                total += summand(tl.load(corner + offset, in_box & (w < width), 0))
                w += 1
            h += 1
        d += 1
    tl.store(dx + offset_of(plane + point, dx_strides), total.to(dx.dtype.element_ty), live)
