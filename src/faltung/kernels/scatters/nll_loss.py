"""`nll_loss` of a map, summed in two stages whose order depends on its shape alone."""

import triton
import triton.language as tl

from faltung.kernels.pooling.tiles import counter, summand, unflatten
from faltung.kernels.scatters.places import places_of
from faltung.kernels.shared.common import offset_of, ordered_sum


@triton.jit
def partial_losses(
    x,
    labels,
    weight,  # or None
    partials,  # for each program: its loss and its weight
    x_strides,
    label_strides,
    weight_stride,
    count,
    shape,  # a divisor for each axis of the labels
    classes,
    ignored,
    PLACES: tl.constexpr,
    WIDE: tl.constexpr,
):
    place, live = places_of(count, PLACES, WIDE)
    point = unflatten(place, shape)
    label = tl.load(labels + offset_of(point, label_strides), live, 0)
    counts = live & (label != ignored)
    is_wrong = counts & ((label < 0) | (label >= classes))
    tl.device_assert(~is_wrong, "nll_loss: a label is no class")
    counts &= ~is_wrong
    label = label.to(place.dtype)
    loss = -summand(tl.load(x + offset_of((point[0], label, point[1], point[2]), x_strides), counts, 0))
    if weight is None:
        share = counts.to(loss.dtype)
    else:
        share = summand(tl.load(weight + label * weight_stride, counts, 0))
    sums = ordered_sum(tl.join(tl.where(is_wrong, float("nan"), loss * share), share))
    tl.store(partials + 2 * tl.program_id(0) + tl.arange(0, 2), sums)


@triton.jit
def merge_losses(partials, loss, total_weight, count, is_mean, ROWS: tl.constexpr):
    sums = tl.zeros((ROWS, 2), partials.dtype.element_ty)
    start = counter(False)
    while start < count:
        row = start + tl.arange(0, ROWS)[:, None]
        sums += tl.load(partials + 2 * row + tl.arange(0, 2)[None, :], row < count, 0)
        start += ROWS
    total, weight = tl.split(ordered_sum(sums))
    if is_mean != 0:
        if total.dtype == tl.float32:
            total = tl.div_rn(total, weight)
        else:
            total /= weight
    tl.store(loss, total.to(loss.dtype.element_ty))
    tl.store(total_weight, weight.to(total_weight.dtype.element_ty))
