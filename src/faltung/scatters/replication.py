"""The gradient of replicate padding."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from faltung.devices import allocator_of
from faltung.dtypes import FLOATS
from faltung.integers import ceil_div
from faltung.launch.arguments import Pointer, needs_wide_offsets
from faltung.launch.kernel import Launch
from faltung.pooling.launches import THREADS
from faltung.problem import Device, Ints, TensorSpec
from faltung.scatters.jobs import Job, Run, Tensors
from faltung.scatters.launches import divisors, offset, programs_for, strides_of, unaligned
from faltung.scatters.verification import random_like

_CHANNELS, _PLACES_PER_THREAD = 4, 2


def _as_volumes(spec: TensorSpec, rank: int) -> TensorSpec:
    """With a batch and three spatial axes."""
    if len(spec.shape) == rank + 1:
        spec = TensorSpec((1, *spec.shape), (0, *spec.strides), spec.dtype)
    return spec.lifted(3)


@dataclass(frozen=True)
class ReplicationGradient:
    dy: TensorSpec
    dx: TensorSpec
    padding: Ints  # before the data, along each spatial axis
    wide: bool

    def build(self, device: Device) -> Run:
        from faltung.kernels.pooling.tiles import Tiling
        from faltung.kernels.scatters.replication import replication_gradient

        rank, wide = len(self.padding), self.wide
        dy, dx = _as_volumes(self.dy, rank), _as_volumes(self.dx, rank)
        batch, channels, *size = dx.shape
        places, blocks = batch * math.prod(size), max(ceil_div(channels, _CHANNELS), 1)
        arguments = {
            "dy": unaligned(dy.dtype),
            "dx": Pointer(dx.dtype),
            "dy_strides": strides_of(dy, wide),
            "dx_strides": strides_of(dx, wide),
            "tiling": Tiling(channels, divisors((blocks,))[0], offset(places, wide), divisors(tuple(size))),
            "padding": (0,) * (3 - rank) + self.padding,
            "outputs": dy.shape[2:],
            "CHANNELS": _CHANNELS,
            "PLACES": THREADS * _PLACES_PER_THREAD,
            "WIDE": wide,
        }
        grid = (blocks * programs_for(places, _PLACES_PER_THREAD),)
        launch = Launch(replication_gradient, grid, device, arguments, num_warps=THREADS // 32)
        new_dx = allocator_of(self.dx, device)

        def run(dy: Tensor) -> tuple[Tensor]:
            dx = new_dx()
            launch(dy, dx)
            return (dx,)

        return run

    def trial(self) -> ReplicationGradient:
        dy, dx = (TensorSpec.dense((2, 5, *size), self.dx.dtype) for size in ((6, 7, 10), (4, 6, 7)))
        return replace(self, dy=dy, dx=dx, padding=(1, -1, 2))

    def example(self, generator: torch.Generator) -> tuple[Tensors, Tensors]:
        dy, x = random_like(self.dy, generator), random_like(self.dx, generator)
        axes = list(zip(self.padding, dy.shape[2:], x.shape[2:], strict=True))
        padding = [side for before, out, size in axes[::-1] for side in (before, out - size - before)]
        return [dy], [torch.ops.aten.replication_pad3d_backward(dy.double(), x.double(), padding)]


def read(rank: int, a: Any) -> Job | None:
    dy, x = TensorSpec.of(a.dy), TensorSpec.of(a.x)
    if len(a.padding) != 2 * rank or len(x.shape) - rank not in (1, 2):
        return None
    before, after = a.padding[-2::-2], a.padding[::-2]  # ATen lists the last axis first
    outputs = tuple(map(sum, zip(x.shape[-rank:], before, after, strict=True)))
    is_valid = (
        dy.shape == x.shape[:-rank] + outputs
        and min(x.shape[-rank:] + outputs) > 0
        and (dy.dtype, a.dy.device) == (x.dtype, a.x.device)
        and x.dtype in FLOATS
    )
    if not is_valid:
        return None
    dx = TensorSpec.dense(x.shape, x.dtype)
    return Job(("dy",), [ReplicationGradient(dy, dx, tuple(before), needs_wide_offsets(dy, dx))], {})
