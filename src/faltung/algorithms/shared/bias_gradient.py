"""Sum an output gradient over all but its channels. Alignment never changes the order of the sums."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from faltung.algorithms.shared.finish_tiles import Rows, runs_kernels, slice_elements, slices
from faltung.devices import allocator
from faltung.integers import ceil_div, power_of_two_from
from faltung.launch.arguments import Pointer, divisor, hinted, needs_wide_offsets
from faltung.launch.kernel import Launch
from faltung.problem import Device, TensorSpec

UNROLL = 4  # vectors that each thread has in flight
SMALL_BYTES = 2**18  # one program reads this much in about the time of a second launch
PROGRAMS_PER_MULTIPROCESSOR = 4


class _Stage(NamedTuple):
    """One launch, which sums each of `parts` runs of rows."""

    source: TensorSpec
    tile_channels: int
    warps: int
    parts: int = 1

    @property
    def channel_tiles(self) -> int:
        return ceil_div(self.source.shape[1], self.tile_channels)

    @property
    def tile_rows(self) -> int:
        return 32 * self.warps * self.source.vector_length // self.tile_channels

    @property
    def total_steps(self) -> int:
        return ceil_div(self.source.numel, self.source.shape[1] * self.tile_rows * UNROLL)

    def launch(self, sums: Pointer, device: Device) -> Launch:
        from faltung.kernels.shared.bias_gradient import sum_rows

        source = self.source
        rows = Rows(source.shape, [source])
        arguments = rows.arguments | {
            "source": Pointer.to(source),
            "sums": sums,
            "strides": rows.strides(source),
            "rows": rows.hinted(rows.count),
            "channels": hinted(source.shape[1], source.dtype),
            "channel_tiles": divisor(self.channel_tiles),
            "steps": ceil_div(self.total_steps, self.parts),
            "CHANNELS": self.tile_channels,
            "ROWS": self.tile_rows,
            "SCATTERED": rows.scattered(source),
            "UNROLL": UNROLL,
            "WIDE": needs_wide_offsets(source),
        }
        return Launch(sum_rows, (self.parts * self.channel_tiles,), device, arguments, num_warps=self.warps)


def _sum_dtype(spec: TensorSpec) -> torch.dtype:
    return torch.promote_types(spec.dtype, torch.float32)


def _single_stage(spec: TensorSpec) -> _Stage:
    """Narrow tiles, because only the channels are shared out among programs."""
    if spec.live_strides[1] == 1:
        return _Stage(spec, 2 * spec.vector_length, warps=16)
    # Where rows load one by one, several channels share the work of finding each.
    whole_vectors = math.prod(spec.shape[2:]) % spec.vector_length == 0
    return _Stage(spec, 1 if whole_vectors or spec.shape[1] < 8 else 8, warps=16)


def _stages(spec: TensorSpec, device: Device, partial_sums: bool) -> list[_Stage]:
    single, channels = _single_stage(spec), spec.shape[1]
    small = spec.nbytes // channels * single.tile_channels <= SMALL_BYTES
    if not partial_sums or small or single.channel_tiles >= device.multiprocessors:
        return [single]
    source, vector = spec, spec.vector_length
    if spec.is_channels_last and channels > 1 and channels % vector:
        # Several rows side by side make whole vectors; the second stage sums them too.
        width = channels * math.gcd(spec.numel // channels, vector)
        source = replace(spec, shape=(spec.numel // width, width), strides=(width, 1))
    widest = 8 * vector if source.live_strides[1] == 1 else 8
    first = _Stage(source, min(widest, power_of_two_from(source.shape[1])), warps=8)
    wanted = ceil_div(PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessors, first.channel_tiles)
    steps = ceil_div(first.total_steps, wanted)
    first = first._replace(parts=ceil_div(first.total_steps, steps))
    partials = TensorSpec.dense((first.parts * source.shape[1] // channels, channels), _sum_dtype(spec))
    return [first, _single_stage(partials)]


class KernelSum:
    def __init__(self, spec: TensorSpec, device: Device, partial_sums: bool) -> None:
        *earlier, last = _stages(spec, device, partial_sums)
        partials = last.source
        self._first = earlier[0].launch(Pointer.to(partials), device) if earlier else None
        self._allocate_partials = allocator(partials.shape, partials.strides, partials.dtype, device)
        self._stage, self._device = last, device
        self._last = {spec.dtype: last.launch(Pointer(spec.dtype, aligned=False), device)}

    def __call__(self, gradient: Tensor, out: Tensor) -> None:
        if self._first:
            partials = self._allocate_partials()
            self._first(gradient, partials)
            gradient = partials
        if out.dtype not in self._last:
            self._last[out.dtype] = self._stage.launch(Pointer(out.dtype, aligned=False), self._device)
        self._last[out.dtype](gradient, out)


class TorchSum:
    MOST_CHANNELS = 2**12  # at a time, since each needs float64 sums

    def __init__(self, spec: TensorSpec, device: Device) -> None:
        self._spec, self._dtype = spec, _sum_dtype(spec)
        self._axes = [0, *range(2, len(spec.shape))]
        # A slice's aligned copy, and as much again for the reduction's own buffers.
        per_element = 2 * self._dtype.itemsize
        self._elements = slice_elements(spec, device, per_element)
        self.workspace = self._elements * per_element + 3 * 8 * min(spec.shape[1], self.MOST_CHANNELS)

    def __call__(self, gradient: Tensor, out: Tensor) -> None:
        for part, sums in zip(
            gradient.split(self.MOST_CHANNELS, 1), out.split(self.MOST_CHANNELS), strict=True
        ):
            total = torch.zeros_like(sums, dtype=torch.float64)
            for box in slices(replace(self._spec, shape=tuple(part.shape)), self._elements):
                total[box[1]].add_(part[box].to(self._dtype, copy=True).sum(self._axes))
            sums.copy_(total)
            del total


def bias_gradient_workspace(spec: TensorSpec, device: Device, partial_sums: bool) -> int:
    if not runs_kernels(device):
        return TorchSum(spec, device).workspace
    return sum(stage.source.nbytes for stage in _stages(spec, device, partial_sums)[1:])


class BiasGradient:
    """Without `partial_sums` the kernel needs no workspace, but large tensors of few channels are slow."""

    def __init__(self, spec: TensorSpec, device: Device, partial_sums: bool) -> None:
        self._sum = KernelSum(spec, device, partial_sums) if runs_kernels(device) else TorchSum(spec, device)

    def __call__(self, gradient: Tensor, out: Tensor) -> None:
        self._sum(gradient, out)
