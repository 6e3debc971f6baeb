"""Input gradients of pooling and reflection padding, gathered in a fixed order with no atomics."""

import triton
import triton.language as tl

from faltung.kernels.pooling.tiles import count_of, counter, flatten, locate, quotient, summand, unflatten
from faltung.kernels.shared.common import inside, offset_of


@triton.jit
def _window_over(point, back, axis, CELLS: tl.constexpr):
    """The `back`th window from the last that reaches a cell, and how far into it the cell starts."""
    if CELLS:  # a cell is one step long, so the distance is a constant
        ahead = (axis.padding + axis.step[0] - 1) // axis.step[0] - back
        window = point + ahead
        distance = axis.padding - ahead * axis.step[0]
    else:
        scaled = (point + axis.padding + 1) * axis.scale[0] - 1
        window = quotient(scaled, axis.step) - back
        distance = scaled - window * axis.step[0]
    return window, distance


@triton.jit
def _holds(distance, axis):
    on_tap = quotient(distance, axis.dilation) * axis.dilation[0] == distance
    return (distance >= 0) & (distance < axis.extent) & on_tap


@triton.jit
def _copy_of(point, which, axis):
    """Where reflection put a position: 0 is its own place, 1 and 2 its mirror images. -1 if nowhere."""
    left = tl.where(point > 0, axis.padding - point, -1)
    right = tl.where(point < axis.size - 1, axis.padding + 2 * (axis.size - 1) - point, -1)
    first, second = tl.where(left >= 0, left, right), tl.where(left >= 0, right, -1)
    return tl.where(which == 0, point + axis.padding, tl.where(which == 1, first, second))


@triton.jit
def _member(point, index, cell, WIDE: tl.constexpr):
    """The place of a cell's `index`th input within it, and that input's position."""
    within = unflatten(counter(WIDE) + index, cell)
    position = ()
    for i in tl.static_range(len(cell)):
        position += (point[i] * cell[i][0] + within[i],)
    return within, position


@triton.jit
def _add_window(
    totals, back, dy, dy_strides, indices, index_strides, plane, point, live, axes, cell, divisor,
    KIND: tl.constexpr, CELLS: tl.constexpr, WIDE: tl.constexpr,
):  # fmt: skip
    window = ()
    distances = ()
    mask = live
    for i in tl.static_range(len(axes)):
        if KIND == "reflect":
            along = _copy_of(point[i], back[i], axes[i])
        else:
            along, distance = _window_over(point[i], back[i], axes[i], CELLS)
            distances += (distance,)
            if not CELLS:
                mask &= _holds(distance, axes[i])
        window += (along,)
        mask &= inside(along, axes[i].windows)
    gradient = summand(tl.load(dy + offset_of(plane + window, dy_strides), mask, 0))
    if KIND == "max":
        winner = tl.load(indices + offset_of(plane + window, index_strides), mask, 0).to(point[0].dtype)
    if KIND == "avg":
        count = tl.zeros(point[0].shape, gradient.dtype) + count_of(window, axes, divisor)
        # Beyond the windows the count means nothing, but the share of a gradient of 0 must be finite.
        share = tl.broadcast_to(1 / tl.where(count == 0, 1, count), gradient.shape)
    updated = ()
    for member in tl.static_range(len(totals)):
        if KIND == "avg":
            total = tl.fma(gradient, share, totals[member])
        else:
            total = totals[member] + gradient
        within, position = _member(point, member, cell, WIDE)
        if KIND == "max":
            total = tl.where(winner == flatten(position, axes), total, totals[member])
        if CELLS:  # known when compiling
            for i in tl.static_range(len(axes)):
                total = tl.where(_holds(distances[i] + within[i], axes[i]), total, totals[member])
        updated += (total,)
    return updated


@triton.jit
def pool_gradient(
    dy,
    indices,  # None unless KIND is "max"
    dx,
    dy_strides,
    index_strides,
    dx_strides,
    tiling,
    axes,
    cell,  # for `quotient`: the inputs, along each axis, that an element of the tile stands for
    reach,  # for `quotient`: the windows, along each axis, that may hold one of them
    window_count,  # their product
    divisor,
    KIND: tl.constexpr,
    CELLS: tl.constexpr,  # a cell is a stride long, and loads its windows once for all its MEMBERS
    MEMBERS: tl.constexpr,
    UNROLLED: tl.constexpr,  # `window_count`, or 0 to loop at run time
    PAIRS: tl.constexpr,  # members 2i and 2i + 1 are adjacent in memory
    CHANNELS: tl.constexpr,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    plane, point, live = locate(tiling, CHANNELS, PLACES, WIDE)
    totals = ()
    for _ in tl.static_range(MEMBERS):
        totals += (summand(tl.zeros(live.shape, dy.dtype.element_ty)),)
    turn = counter(WIDE)
    if UNROLLED:
        for i in tl.static_range(UNROLLED):
            totals = _add_window(
                totals, unflatten(turn + i, reach), dy, dy_strides, indices, index_strides,
                plane, point, live, axes, cell, divisor, KIND, CELLS, WIDE,
            )  # fmt: skip
    else:
        while turn < window_count:
            totals = _add_window(
                totals, unflatten(turn, reach), dy, dy_strides, indices, index_strides,
                plane, point, live, axes, cell, divisor, KIND, CELLS, WIDE,
            )  # fmt: skip
            turn += 1
    for member in tl.static_range(0, MEMBERS, 2 if PAIRS else 1):
        position = _member(point, member, cell, WIDE)[1]
        mask = live
        if CELLS:
            for i in tl.static_range(len(axes)):
                mask &= position[i] < axes[i].size
        target = dx + offset_of(plane + position, dx_strides)
        if PAIRS:
            pair = tl.join(totals[member].to(dx.dtype.element_ty), totals[member + 1].to(dx.dtype.element_ty))
            tl.store(target[:, :, None] + tl.arange(0, 2)[None, None, :], pair, mask[:, :, None])
        else:
            tl.store(target, totals[member].to(dx.dtype.element_ty), mask)


@triton.jit
def _add_neighbour(
    total, turn, dy, dy_strides, indices, index_strides, plane, window, live, winner, tiling, reach
):
    back = unflatten(turn, reach)
    other = ()
    mask = live
    for i in tl.static_range(len(reach)):
        other += (window[i] + reach[i][0] // 2 - back[i],)
        mask &= inside(other[i], tiling.grid[i][0])
    others_winner = tl.load(indices + offset_of(plane + other, index_strides), mask, -1).to(winner.dtype)
    gradient = summand(tl.load(dy + offset_of(plane + other, dy_strides), mask, 0))
    return tl.where(others_winner == winner, total + gradient, total)


@triton.jit
def sparse_max_gradient(
    dy,
    indices,
    dx,  # all zeros
    dy_strides,
    index_strides,
    dx_strides,
    tiling,
    sizes,  # a divisor for each of dx's spatial axes
    volume,  # their product
    reach,  # for `quotient`: a window and those on either side that overlap it, along each axis
    window_count,  # their product
    UNROLLED: tl.constexpr,
    CHANNELS: tl.constexpr,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    """For large windows: an element of the tile is a window, which writes its winner's whole gradient.

    Windows with the same winner add the same terms in the same order, so they store the same bits.
    """
    plane, window, live = locate(tiling, CHANNELS, PLACES, WIDE)
    turn = counter(WIDE)
    winner = tl.load(indices + offset_of(plane + window, index_strides), live, -1).to(turn.dtype)
    total = summand(tl.zeros(live.shape, dy.dtype.element_ty))
    if UNROLLED:
        for i in tl.static_range(UNROLLED):
            total = _add_neighbour(
                total, turn + i, dy, dy_strides, indices, index_strides,
                plane, window, live, winner, tiling, reach,
            )  # fmt: skip
    else:
        while turn < window_count:
            total = _add_neighbour(
                total, turn, dy, dy_strides, indices, index_strides,
                plane, window, live, winner, tiling, reach,
            )  # fmt: skip
            turn += 1
    target = dx + offset_of(plane + unflatten(winner, sizes), dx_strides)
    tl.store(target, total.to(dx.dtype.element_ty), inside(winner, volume))
