"""What the sliding kernels share: their walk.

A box is 64 positions, spread over the samples and all axes but one. It slides along that axis, one plane a
step. The steps of all boxes form one line, which is cut into equal shares. A share's part on a box is a leg.

Plane q of the target meets planes q to q + window - 1 of the source. With a stride, a plane of the source is
that many positions thick, and takes a load for each. With a dilation, each remainder is a box of its own.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from faltung.kernels.shared.common import divide


class Axis(NamedTuple):
    """The samples, or a spatial axis. Position p and tap t read at `origin + p * step + t * dilation`."""

    boxes: Any  # a divisor
    box: Any  # 1 on the sliding axis; compiled in there, and where the target's positions are adjacent
    box_bits: Any  # its logarithm, where it is not compiled in
    taps: Any  # those that need a load each; compiled in, like the next
    period: Any  # the loads from one tap to the next
    origin: Any
    step: Any
    dilation: Any
    size: Any
    tap_stride: Any  # in the weights


class Walk(NamedTuple):
    planes: Any  # a divisor
    steps: Any
    share: Any
    first_live: Any  # planes of the source before this one, and from the next on, are all padding
    end_live: Any
    source_pitch: Any  # positions from one plane to the next
    target_pitch: Any


class Channels(NamedTuple):
    """The channels of one operand, within a pack of groups."""

    size: Any
    weight_stride: Any
    per_group: Any  # compiled in where groups are packed, else None
    fold_pitch: Any  # compiled in where taps are folded into the channels, else None
    fold_channels: Any  # of a pitch, the real ones
    fold_stride: Any


@gluon.jit
def share_of(walker, walk):
    first = walker * walk.share
    return first, gl.minimum(first + walk.share, walk.steps)


@gluon.jit
def leg_at(step, end, walk, axes, AXES: gl.constexpr):
    """The box's corner, and the first plane and the number of planes that are left of it before `end`."""
    rest, plane = divide(step, walk.planes)
    corner = ()
    for i in gl.static_range(AXES - 1, -1, -1):
        rest, index = divide(rest, axes[i].boxes)
        corner = (index * axes[i].box,) + corner
    return corner, plane, gl.minimum(walk.planes[0] - plane, end - step)


@gluon.jit
def tap_of(load, axis):
    return load // axis.period % axis.taps


@gluon.jit
def source_corner(corner, plane, load, walk, axes, form):
    """Where the box of one load starts."""
    start = ()
    for i in gl.static_range(form.axes):
        position = corner[i] * axes[i].step + axes[i].origin + tap_of(load, axes[i]) * axes[i].dilation
        if i == form.slide:
            position += plane * walk.source_pitch
        start += (position,)
    return start


@gluon.jit
def locate_tap(load, PLANE: gl.constexpr, axes, form):
    """Where in the weights the tap lies that joins a load and a plane of the window, and if there is one."""
    offset = PLANE * axes[form.slide].taps * axes[form.slide].tap_stride
    for i in gl.static_range(1, form.axes):
        offset += tap_of(load, axes[i]) * axes[i].tap_stride
    return offset, PLANE * axes[form.slide].taps + tap_of(load, axes[form.slide]) < form.kernel


@gluon.jit
def locate_weights(channel, filter, channels, filters):
    """The offset of each pair within a pack's weights, and whether it has a weight."""
    exists = (channel < channels.size) & (filter < filters.size)
    offset = filter * filters.weight_stride
    if channels.per_group is not None:
        exists &= channel // channels.per_group == filter // filters.per_group
        channel %= channels.per_group
    if channels.fold_pitch is not None:
        offset += channel // channels.fold_pitch * channels.fold_stride
        channel %= channels.fold_pitch
        exists &= channel < channels.fold_channels
    return offset + channel * channels.weight_stride, exists
