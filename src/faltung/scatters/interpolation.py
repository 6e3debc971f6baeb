"""The gradients of `interpolate`. Its filters are separable, so each axis that changes gets a pass."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from faltung.calls.layouts import looks_channels_last
from faltung.devices import allocator_of
from faltung.dtypes import FLOATS
from faltung.launch.arguments import Const, Pointer, Scalar, needs_wide_offsets
from faltung.problem import Device, TensorSpec
from faltung.scatters.jobs import Job, Run, Tensors, copies_of
from faltung.scatters.launches import divisors, offset, over_places, sum_type
from faltung.scatters.verification import random_like

_RUN = 4  # elements that share their weights and move as one vector


class Filter(NamedTuple):
    cubic: bool = False
    antialiased: bool = False


OPERATORS = {  # with their ranks
    "upsample_linear1d_backward": (1, Filter()),
    "upsample_bilinear2d_backward": (2, Filter()),
    "upsample_trilinear3d_backward": (3, Filter()),
    "upsample_bicubic2d_backward": (2, Filter(cubic=True)),
    "_upsample_bilinear2d_aa_backward": (2, Filter(antialiased=True)),
    "_upsample_bicubic2d_aa_backward": (2, Filter(cubic=True, antialiased=True)),
}


class Axis(NamedTuple):
    size: int
    outputs: int
    scale: float  # inputs for each output
    align_corners: bool = False


def _axis(size: int, outputs: int, factor: float | None, align_corners: bool) -> Axis:
    if align_corners:
        return Axis(size, outputs, (size - 1) / (outputs - 1) if outputs > 1 else 0.0, True)
    return Axis(size, outputs, 1 / factor if factor and factor > 0 else size / outputs)


@dataclass(frozen=True)
class AxisGradient:
    """From a dense dy of (outer, outputs, inner) to a dense dx of (outer, size, inner)."""

    filter: Filter
    axis: Axis
    outer: int
    inner: int
    dy_dtype: torch.dtype
    dx: TensorSpec  # as the caller sees that memory
    wide: bool

    @property
    def run_length(self) -> int:
        return _RUN if self.inner % _RUN == 0 else 1

    def build(self, device: Device) -> Run:
        from faltung.kernels.pooling.tiles import Tiling
        from faltung.kernels.scatters.interpolation import filter_norms, interpolation_gradient

        (size, outputs, scale, align_corners), (cubic, antialiased) = self.axis, self.filter
        dtype, run_length, wide = sum_type(self.dy_dtype), self.run_length, self.wide
        widening = max(scale, 1.0) if antialiased else 1.0
        support, inverse = (2 if cubic else 1) * widening, 1 / scale if scale else 0.0
        # PyTorch's antialiasing aligns corners only in its scale.
        centre = 0.0 if align_corners and not antialiased else 0.5
        places, grid = self.dx.numel // run_length, divisors((size, self.inner // run_length))
        arguments = {
            "dy": Pointer(self.dy_dtype),
            "dx": Pointer(self.dx.dtype),
            "norms": Pointer(dtype) if antialiased else None,
            **dict.fromkeys(("scale", "shrink", "centre", "inverse", "radius"), Scalar(dtype)),
            "tiling": Tiling(Const(run_length), divisors((1,))[0], offset(places, wide), grid),
            "outputs": outputs,
            "CUBIC": cubic,
            "RUN": run_length,
        }
        per_thread = 2 if run_length > 1 else 4
        gather = over_places(interpolation_gradient, places, per_thread, wide, device, arguments)
        if antialiased:
            arguments = {
                "norms": Pointer(dtype),
                **dict.fromkeys(("scale", "shrink", "support"), Scalar(dtype)),
                "size": size,
                "outputs": outputs,
                "CUBIC": cubic,
            }
            find_norms = over_places(filter_norms, outputs, 1, wide, device, arguments)
        new_norms = allocator_of(TensorSpec.dense((outputs,), dtype), device)
        new_dx = allocator_of(self.dx, device)

        def run(dy: Tensor) -> tuple[Tensor]:
            dx, norms = new_dx(), [new_norms()] if antialiased else []
            if antialiased:
                find_norms(*norms, scale, 1 / widening, support)
            gather(dy, dx, *norms, scale, 1 / widening, centre, inverse, support * inverse)
            return (dx,)

        return run

    def trial(self) -> AxisGradient:
        size, outputs = (23, 10) if self.filter.antialiased else (10, 23)
        outer, inner = 19, 3 * self.run_length
        dx = TensorSpec.dense((1, outer, size, inner), self.dx.dtype)
        return replace(self, axis=_axis(size, outputs, None, False), outer=outer, inner=inner, dx=dx)

    def example(self, generator: torch.Generator) -> tuple[Tensors, Tensors]:
        dy = random_like(
            TensorSpec.dense((1, self.outer, self.axis.outputs, self.inner), self.dy_dtype), generator
        )
        name = next(name for name, kind in OPERATORS.items() if kind == (2, self.filter))
        return [dy], [getattr(torch.ops.aten, name)(dy.double(), dy.shape[2:], self.dx.shape, False)]


def _passes(filter: Filter, axes: list[Axis], dy: TensorSpec, channels_last: bool) -> list[AxisGradient]:
    # The axis that shrinks the gradient most goes first, which keeps the tensors between the passes small.
    changing = [i for i, axis in enumerate(axes) if axis.size != axis.outputs or axis.scale != 1]
    changing.sort(key=lambda i: axes[i].size / axes[i].outputs)
    shape, source, passes = list(dy.shape), dy, []
    for i in changing:
        shape[2 + i] = axes[i].size
        dx = TensorSpec.dense(
            tuple(shape), dy.dtype if i == changing[-1] else sum_type(dy.dtype), channels_last
        )
        inner = dx.strides[2 + i]
        outer, wide = dx.numel // (axes[i].size * inner), needs_wide_offsets(source, dx)
        passes.append(AxisGradient(filter, axes[i], outer, inner, source.dtype, dx, wide))
        source = dx
    return passes


def read(name: str, a: Any) -> Job | None:
    rank, filter = OPERATORS[name]
    dy, shape, outputs = TensorSpec.of(a.dy), tuple(a.input_size), tuple(a.output_size)
    is_valid = (
        len(shape) == len(outputs) + 2 == rank + 2
        and dy.shape == (*shape[:2], *outputs)
        and min(shape[2:] + outputs) > 0
        and dy.dtype in FLOATS
    )
    if not is_valid:
        return None
    channels_last = rank > 1 and not filter.cubic and looks_channels_last(dy.shape, dy.strides)
    copies = copies_of(a, channels_last, "dy")
    if (
        dy.shape == shape
    ):  # PyTorch then copies, whatever the scale factors say, and so does one axis of size 1
        dx = TensorSpec.dense(shape, dy.dtype, channels_last)
        copy = AxisGradient(
            Filter(), Axis(1, 1, 1.0), math.prod(shape), 1, dy.dtype, dx, needs_wide_offsets(dx)
        )
        return Job(("dy",), [copy], copies)
    axes = [_axis(*each, a.align_corners) for each in zip(shape[2:], outputs, a[-rank:], strict=True)]
    return Job(("dy",), _passes(filter, axes, dy, channels_last), copies)
