"""One pass from a source tensor to a target: another layout, an epilogue, or both.

The two may be the same tensor, and may differ in the sizes of their first two axes. A larger source is
cropped. A larger target is filled with zeros, and takes no epilogue.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from faltung.activations import ACTIVATIONS
from faltung.algorithms.base import NO_EXTRAS, Extras
from faltung.algorithms.shared.epilogue import epilogue_argument, epilogue_values
from faltung.algorithms.shared.finish_tiles import Rows, runs_kernels, slice_elements, slices
from faltung.dtypes import TRITON_TYPES
from faltung.integers import ceil_div, power_of_two_from
from faltung.launch.arguments import Const, Pointer, divisor, hinted, is_short_sequence, needs_wide_offsets
from faltung.launch.kernel import Launch, shared
from faltung.problem import Device, Epilogue, SumStep, TensorSpec

TILE = 4096  # elements of one program


def _only_copies(source: TensorSpec, target: TensorSpec, epilogue: Epilogue) -> bool:
    return epilogue.is_empty and source.dtype == target.dtype


def _suits_flat(specs: list[TensorSpec]) -> bool:
    """Tiles load a channel's bias once for many rows, but only rows of whole vectors suit them."""
    source, target, *_ = specs
    if any((spec.shape, spec.live_strides) != (target.shape, target.live_strides) for spec in specs):
        return False
    if target.is_channels_last:
        return target.shape[1] % source.vector_length != 0
    return target.is_channels_first


@shared
def _launch(
    source: TensorSpec, target: TensorSpec, epilogue: Epilogue, device: Device, to_tf32: bool
) -> Launch:
    from faltung.kernels.shared.finish_pass import copy_tiles, finish_flat

    specs = [source, target, *[step.tensor for step in epilogue.sums]]
    finishes = not _only_copies(source, target, epilogue)
    channels = target.shape[1]
    arguments: dict[str, Any] = {
        "source": Pointer.to(source),
        "target": Pointer.to(target),
        "WIDE": needs_wide_offsets(*specs),
    }
    if finishes and _suits_flat(specs):
        plane = math.prod(target.shape[2:]) if target.is_channels_first else 1
        run = 1 if is_short_sequence(target) else math.gcd(plane, source.vector_length)
        kernel, programs = finish_flat, ceil_div(target.numel, TILE)
        arguments |= {
            "epilogue": epilogue_argument(epilogue, lambda _: (Const(1), Const(0))),
            "count": target.numel,
            "runs_per_plane": divisor(plane // run),
            "channels": divisor(channels),
            "RUN": run,
            "BLOCK": TILE,
        }
    else:
        rows = Rows(target.shape, specs)
        tile_channels = min(64, power_of_two_from(channels))
        channel_tiles, tile_rows = ceil_div(channels, tile_channels), TILE // tile_channels
        source_rows = min(rows.count, source.numel // source.shape[1])
        kernel, programs = copy_tiles, channel_tiles * ceil_div(rows.count, tile_rows)
        arguments |= rows.arguments | {
            "epilogue": epilogue_argument(epilogue, rows.strides),
            "source_strides": rows.strides(source),
            "target_strides": rows.strides(target),
            "source_rows": rows.hinted(source_rows),
            "source_channels": hinted(source.shape[1], source.dtype),
            "rows": rows.hinted(rows.count),
            "channels": hinted(channels, target.dtype),
            "channel_tiles": divisor(channel_tiles),
            "CHANNELS": tile_channels,
            "ROWS": tile_rows,
            "SOURCE_SCATTERED": rows.scattered(source),
            "TARGET_SCATTERED": rows.scattered(target),
            "FINISH": finishes,
            "TO_TF32": to_tf32,
        }
    return Launch(kernel, (programs,), device, arguments, num_warps=8 if finishes else 4)


class KernelPass:
    def __init__(
        self,
        source: TensorSpec,
        target: TensorSpec,
        epilogue: Epilogue,
        device: Device,
        to_tf32: bool = False,
    ) -> None:
        """`to_tf32` is for a plain copy of float32, and rounds it."""
        self._launch = _launch(source, target, epilogue, device, to_tf32)
        self._values = epilogue_values(epilogue)

    def __call__(self, source: Tensor, target: Tensor, extras: Extras = NO_EXTRAS) -> None:
        self._launch(source, target, *self._values(extras))


class TorchPass:
    def __init__(self, source: TensorSpec, target: TensorSpec, epilogue: Epilogue, device: Device) -> None:
        self._target, self._epilogue = target, epilogue
        self._wide = torch.promote_types(source.dtype, torch.float32)
        self._only_copies = _only_copies(source, target, epilogue)
        self._only_adds = source.dtype == target.dtype and epilogue == Epilogue(bias=target.dtype)
        # A slice's values, and beside them a converted operand or the float64 that saturates exactly.
        per_element = self._wide.itemsize + (self._wide.itemsize if target.dtype.is_floating_point else 8)
        self._elements = slice_elements(target, device, per_element)
        self.workspace = 0 if self._only_copies or self._only_adds else self._elements * per_element + 64

    def __call__(self, source: Tensor, target: Tensor, extras: Extras = NO_EXTRAS) -> None:
        if source.shape != target.shape:
            count, channels = map(min, source.shape[:2], target.shape[:2])
            target[count:].zero_()
            target[:, channels:].zero_()
            source, target = source[:count, :channels], target[:count, :channels]
        if self._only_copies:
            target.copy_(source)
        elif self._only_adds:
            torch.add(source, self._per_channel(extras.bias, slice(None)), out=target)
        else:
            for box in slices(self._target, self._elements):
                target[box] = self._finished(source[box], box, extras)

    def _per_channel(self, values: Any, channels: slice) -> Tensor:
        return values[channels].view(-1, *[1] * (len(self._target.shape) - 2))

    def _finished(self, value: Tensor, box: tuple[slice, ...], extras: Extras) -> Tensor:
        epilogue, dtype = self._epilogue, self._target.dtype
        bias = self._per_channel(extras.bias, box[1]) if epilogue.bias else None
        if bias is not None and not (bias.is_floating_point() or value.is_floating_point()):
            value, bias = value + bias.to(torch.int32), None
        if value.is_floating_point() or bias is not None or epilogue.scale or epilogue.steps:
            value = value.to(self._wide, copy=True)
        if bias is not None:
            value += bias.to(self._wide)
        if epilogue.scale:
            value *= self._per_channel(extras.scale, box[1]) if epilogue.scale == "channel" else extras.scale
        sums = zip(extras.sums, extras.sum_scales, strict=True)
        for step in epilogue.steps:
            if isinstance(step, SumStep):
                tensor, scale = next(sums)
                value.add_(tensor[box].to(self._wide), alpha=scale)
            else:
                ACTIVATIONS[step.name].in_place(value, step.alpha)
        if dtype.is_floating_point:
            return value
        limits = torch.iinfo(dtype)
        whole = value.double().nan_to_num_(0.0).round_()
        return whole.add_(extras.output_zero_point).clamp_(limits.min, limits.max)


def _kernel_serves(source: TensorSpec, target: TensorSpec, epilogue: Epilogue, device: Device) -> bool:
    dtypes = {source.dtype, target.dtype, *(step.tensor.dtype for step in epilogue.sums)}
    exact = _only_copies(source, target, epilogue) or torch.float64 not in (source.dtype, target.dtype)
    return runs_kernels(device) and exact and dtypes <= TRITON_TYPES.keys()


def make_pass(
    source: TensorSpec, target: TensorSpec, epilogue: Epilogue, device: Device
) -> KernelPass | TorchPass:
    kind = KernelPass if _kernel_serves(source, target, epilogue, device) else TorchPass
    return kind(source, target, epilogue, device)


def pass_workspace(source: TensorSpec, target: TensorSpec, epilogue: Epilogue, device: Device) -> int:
    if _kernel_serves(source, target, epilogue, device):
        return 0
    return TorchPass(source, target, epilogue, device).workspace
