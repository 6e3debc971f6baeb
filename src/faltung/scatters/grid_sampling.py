"""The gradients of `grid_sample`. Any points may read a pixel, so the input's is summed in fixed point."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from faltung.devices import allocator_of
from faltung.dtypes import FLOATS
from faltung.launch.arguments import INT32_MAX, Pointer, needs_wide_offsets
from faltung.problem import Device, TensorSpec
from faltung.scatters.jobs import Job, Run, Tensors
from faltung.scatters.launches import divisors, offset, over_places, strides_of, unaligned, zeros
from faltung.scatters.verification import random_like

# By ATen's number for the mode: the pixels that a point reads along each axis.
_LINEAR, _NEAREST, _CUBIC = 0, 1, 2
_TAPS = {_LINEAR: 2, _NEAREST: 1, _CUBIC: 4}
_PADDING_MODES = range(3)
_SUM_BITS = 62  # of an int64, without the sign and one to spare


def _words(dtype: torch.dtype) -> int:
    """Of a sum in fixed point."""
    return 2 if dtype == torch.float64 else 1


def _most_terms(grid: TensorSpec, mode: int) -> int:
    """In one pixel's sum. Padding can send all of a cubic point's taps to the same pixel."""
    return math.prod(grid.shape[1:-1]) * (_TAPS[mode] ** 2 if mode == _CUBIC else 1)


@dataclass(frozen=True)
class SamplingGradients:
    dy: TensorSpec
    x: TensorSpec
    grid: TensorSpec
    mode: int
    padding: int
    align_corners: bool
    wants_dx: bool
    wide: bool

    @property
    def points(self) -> int:
        return math.prod(self.grid.shape[:-1])

    def _shared_arguments(self) -> dict[str, Any]:
        from faltung.kernels.scatters.grid_sampling import Sampling

        by_sample, by_channel, *by_position = strides_of(self.dy, self.wide)
        sampling = Sampling(
            points=offset(self.points, self.wide),
            shape=divisors(self.grid.shape[:-1]),
            channels=self.x.shape[1],
            sizes=self.x.shape[2:],
            dy_strides=(by_sample, *by_position, by_channel),
            grid_strides=strides_of(self.grid, self.wide),
            padding=self.padding,
            corners=int(self.align_corners),
        )
        pointer = unaligned(self.x.dtype)
        return {"dy": pointer, "grid": pointer, "sampling": sampling, "TAPS": _TAPS[self.mode]}

    def _grid_gradient(self, device: Device) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
        from faltung.kernels.scatters.grid_sampling import grid_gradient

        dgrid = TensorSpec.dense(self.grid.shape, self.grid.dtype)
        if self.mode == _NEAREST:
            new_zeros = zeros(dgrid, self.wide, device)
            return lambda dy, x, grid: new_zeros()
        arguments = self._shared_arguments() | {
            "x": unaligned(self.x.dtype),
            "dgrid": Pointer(dgrid.dtype),
            "x_strides": strides_of(self.x, self.wide),
        }
        launch = over_places(grid_gradient, self.points, 1, self.wide, device, arguments)
        new_dgrid = allocator_of(dgrid, device)

        def run(dy: Tensor, x: Tensor, grid: Tensor) -> Tensor:
            result = new_dgrid()
            launch(dy, x, grid, result)
            return result

        return run

    def _input_gradient(self, device: Device) -> Callable[[Tensor, Tensor], Tensor]:
        from faltung.kernels.scatters.fixed_point import round_sums
        from faltung.kernels.scatters.grid_sampling import scatter_input_gradient

        dx, wide = TensorSpec.dense(self.x.shape, self.x.dtype), self.wide
        sums = {
            "exponents": Pointer(torch.int32),
            "words": Pointer(torch.int64),
            "bits": _SUM_BITS - _most_terms(self.grid, self.mode).bit_length(),
        }
        arguments = self._shared_arguments() | sums | {"dx_strides": strides_of(dx, wide)}
        find_exponents, add_terms = (
            over_places(scatter_input_gradient, self.points, 1, wide, device, each, enable_fp_fusion=False)
            for each in (arguments | {"words": None}, arguments)
        )
        arguments = sums | {"sums": Pointer(dx.dtype), "count": offset(dx.numel, wide)}
        finish = over_places(round_sums, dx.numel, 8, wide, device, arguments)
        new_exponents = zeros(TensorSpec.dense((dx.numel,), torch.int32), wide, device)
        new_words = zeros(TensorSpec.dense((dx.numel * _words(dx.dtype),), torch.int64), wide, device)
        new_dx = allocator_of(dx, device)

        def run(dy: Tensor, grid: Tensor) -> Tensor:
            exponents = new_exponents()
            find_exponents(dy, grid, exponents)
            words = new_words()
            add_terms(dy, grid, exponents, words)
            result = new_dx()
            finish(exponents, words, result)
            return result

        return run

    def build(self, device: Device) -> Run:
        grid_gradient = self._grid_gradient(device)
        input_gradient = self._input_gradient(device) if self.wants_dx else lambda dy, grid: None
        return lambda dy, x, grid: (input_gradient(dy, grid), grid_gradient(dy, x, grid))

    def trial(self) -> SamplingGradients:
        rank = len(self.x.shape) - 2
        size, points = (5, 6, 7)[-rank:], (2, 7, 11)[-rank:]
        shapes = (2, 3, *points), (2, 3, *size), (2, *points, rank)
        dy, x, grid = (TensorSpec.dense(shape, self.x.dtype) for shape in shapes)
        return replace(self, dy=dy, x=x, grid=grid)

    def example(self, generator: torch.Generator) -> tuple[Tensors, Tensors]:
        dy, x = random_like(self.dy, generator), random_like(self.x, generator)
        # Odd 64ths are exact in every dtype, and never on a line where rounding would pick the pixel.
        halves = torch.randint(-42, 42, self.grid.shape, generator=generator, device="cpu")
        grid = (2 * halves + 1).to(x.dtype) / 64
        stock = getattr(torch.ops.aten, f"grid_sampler_{x.dim() - 2}d_backward")
        settings = self.mode, self.padding, self.align_corners, [self.wants_dx, True]
        return [dy, x, grid], stock(dy.double(), x.double(), grid.double(), *settings)


def read(rank: int, a: Any) -> Job | None:
    dy, x, grid = map(TensorSpec.of, (a.dy, a.x, a.grid))
    is_valid = (
        len(x.shape) == len(grid.shape) == rank + 2
        and (grid.shape[0], grid.shape[-1]) == (x.shape[0], rank)
        and dy.shape == x.shape[:2] + grid.shape[1:-1]
        and min(x.shape[2:]) > 0
        and dy.dtype == x.dtype == grid.dtype in FLOATS
        and a.dy.device == a.x.device == a.grid.device
        and a.mode in _TAPS
        and (a.mode != _CUBIC or rank == 2)
        and a.padding in _PADDING_MODES
        and _most_terms(grid, a.mode) <= INT32_MAX
    )
    if not is_valid:
        return None
    wide = needs_wide_offsets(dy, x, grid, TensorSpec.dense((x.numel * _words(x.dtype),), torch.int64))
    gradients = SamplingGradients(dy, x, grid, a.mode, a.padding, a.align_corners, a.wanted[0], wide)
    return Job(("dy", "x", "grid"), [gradients], {})
