"""Every pass in terms of one operation, which gathers and so never adds into its result:

    output[n, g, k, o] = sum over c, t of source[n, g, c, origin + o * stride + t * dilation] * w[g, k, c, t]

`wgrad` is its gradient. `dgrad` is one such correlation for each phase of the stride, so it multiplies no
inserted zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from faltung.problem import Ints, Problem

_MOST_BLANK_PHASES = 16  # that no tap reaches, along one axis


class Tile(NamedTuple):
    """The extents of a part of a correlation."""

    groups: int
    filters: int
    channels: int
    batch: int
    outputs: Ints
    taps: Ints

    @property
    def output_count(self) -> int:
        return self.groups * self.filters * self.batch * math.prod(self.outputs)

    @property
    def weight_count(self) -> int:
        return self.groups * self.filters * self.channels * math.prod(self.taps)


class Phase(NamedTuple):
    """One correlation along one axis."""

    origin: int
    outputs: range  # its positions in the layer's tensor
    taps: range  # its positions in the layer's weight, ascending even where they are read backwards


class Correlations:
    """A problem's correlations: one for each way to pick a phase on every axis."""

    def __init__(self, problem: Problem) -> None:
        filters, channels = problem.group_filters, problem.group_channels
        self.stride, self.dilation, self.backwards = problem.stride, problem.dilation, problem.flip
        if problem.kind == "dgrad":
            filters, channels = channels, filters
            self.stride, self.backwards = (1,) * problem.rank, not problem.flip
            self.dilation = tuple(
                d // math.gcd(s, d) for s, d in zip(problem.stride, problem.dilation, strict=True)
            )
            self.phases = [_dgrad_phases(problem, axis) for axis in range(problem.rank)]
        else:
            axes = zip(problem.padding, problem.y.shape[2:], problem.kernel, strict=True)
            self.phases = [[Phase(-padding, range(size), range(taps))] for padding, size, taps in axes]
        outputs = tuple(max(len(phase.outputs) for phase in axis) for axis in self.phases)
        taps = tuple(max(1, *(len(phase.taps) for phase in axis)) for axis in self.phases)
        self.largest = Tile(problem.groups, filters, channels, problem.batch, outputs, taps)

    def reach(self, outputs: Ints, taps: Ints) -> Ints:
        """How much of the source these many outputs and taps span."""
        axes = zip(outputs, taps, self.stride, self.dilation, strict=True)
        return tuple((o - 1) * s + (t - 1) * d + 1 for o, t, s, d in axes)


def _dgrad_phases(problem: Problem, axis: int) -> list[Phase]:
    size, kernel = problem.x.shape[2 + axis], problem.kernel[axis]
    stride, padding, dilation = problem.stride[axis], problem.padding[axis], problem.dilation[axis]
    period = stride // math.gcd(stride, dilation)
    first_taps = {(tap * dilation - padding) % stride: tap for tap in range(min(period, kernel))}
    starts: Sequence[int] = range(min(stride, size))
    phases = []
    if len(starts) > kernel + _MOST_BLANK_PHASES:
        # One phase without taps covers the whole axis, and those with taps then overwrite their parts.
        phases.append(Phase(0, range(size), range(0)))
        starts = sorted(start for start in first_taps if start < size)
    for start in starts:
        taps = range(first_taps.get(start, kernel), kernel, period)
        origin = (start + padding - taps[-1] * dilation) // stride if taps else 0
        if problem.flip and taps:
            taps = range(kernel - 1 - taps[-1], kernel, period)
        phases.append(Phase(origin, range(start, size, stride), taps))
    return phases
