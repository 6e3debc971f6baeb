"""Which inputs each output of a pooling reads: frozen, hashable, and free of tensors."""

from __future__ import annotations

import math
from typing import Literal, NamedTuple

from faltung.integers import ceil_div
from faltung.problem import Ints

# Reflection padding is here because its gradient is gathered as a pool's is.
Kind = Literal["max", "avg", "reflect"]


class Axis(NamedTuple):
    """Window o holds every `dilation`th position from `o * step // scale - padding` up to, but without,
    `(o * step + extent) // scale - padding`. A scale above 1 gives steps that aren't whole.
    """

    size: int
    windows: int
    step: int
    extent: int
    padding: int = 0
    scale: int = 1
    dilation: int = 1
    counted: tuple[int, int] = (0, 0)  # an average counts this many positions before and after the data

    @property
    def taps(self) -> int:
        """The positions in a window, where the scale is 1."""
        return (self.extent - 1) // self.dilation + 1

    @property
    def overlap(self) -> int:
        """The most windows that span one position."""
        return ceil_div(self.extent, self.step)

    @property
    def is_uniform(self) -> bool:
        """Whether an average counts all of `taps` in every window."""
        end = (self.windows - 1) * self.step + self.extent - self.padding
        return self.scale == 1 and self.padding <= self.counted[0] and end <= self.size + self.counted[1]


class Windows(NamedTuple):
    kind: Kind
    axes: tuple[Axis, ...]
    divisor: int | None = None  # replaces the count of an average

    @property
    def input_size(self) -> Ints:
        return tuple(axis.size for axis in self.axes)

    @property
    def output_size(self) -> Ints:
        return tuple(axis.windows for axis in self.axes)

    @property
    def common_divisor(self) -> int | None:
        """What every window's sum is divided by, if they agree."""
        if self.divisor is None and all(axis.is_uniform for axis in self.axes):
            return math.prod(axis.taps for axis in self.axes)
        return self.divisor


def regular(
    size: int,
    kernel: int,
    stride: int,
    padding: tuple[int, int],
    dilation: int = 1,
    ceil_mode: bool = False,
    count_include_pad: bool = False,
) -> Axis:
    before, after = padding
    extent = (kernel - 1) * dilation + 1
    room = size + before + after - extent
    windows = room // stride + 1
    if ceil_mode and room % stride != 0 and windows * stride < size + before:
        windows += 1  # it overhangs the padding, but doesn't start after the data
    counted = padding if count_include_pad else (0, 0)
    return Axis(size, windows, stride, extent, before, dilation=dilation, counted=counted)


def adaptive(size: int, windows: int) -> Axis:
    common = math.gcd(size, windows)
    step, scale = size // common, windows // common
    return Axis(size, windows, step, step + scale - 1, scale=scale)


def fractional(size: int, windows: int, kernel: int) -> Axis:
    """Bounds on the windows of fractional max pooling, whose random offsets its gradient is not told.

    Window o starts at o * (size - kernel) / (windows - 1), rounded either way, in float32.
    """
    if windows == 1:
        return adaptive(size, 1)
    slack, scale = 1 + (size >> 21), windows - 1
    return Axis(size, windows, size - kernel, (kernel + 1 + 2 * slack) * scale, slack, scale)


def reflected(size: int, before: int, after: int) -> Axis:
    return Axis(size, size + before + after, 1, 1, before)
