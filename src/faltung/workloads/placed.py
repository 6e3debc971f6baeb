"""Layers of a model that ran on a device, with the strides that their tensors had there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch

from faltung.problem import Ints, TensorSpec
from faltung.workloads.layer import Layer, sizes_text
from faltung.workloads.layouts import resized_strides


class Placement(NamedTuple):
    """How the user will run a model."""

    device: torch.device
    dtype: torch.dtype
    channels_last: bool | None  # as after `model.to(memory_format=...)`; None leaves it as it was built
    backward: bool
    either_input: bool = False  # the user may not convert the input along with the model


@dataclass(frozen=True)
class PlacedLayer(Layer):
    """The specs have the sizes at which the model ran. The layer's own may have been changed since."""

    channels_last: bool  # the layout that was asked for
    x: TensorSpec
    w: TensorSpec
    dy: TensorSpec | None = None  # None if no gradient came

    def describe(self) -> str:
        """Results are filed under this text, so it names each tensor that isn't in the layout asked for."""
        specs = {"x": self.x, "w": self.w, "dy": self.dy}
        odd = [f"{name} {_layout(spec)}" for name, spec in specs.items() if spec and not self._is_plain(spec)]
        return ", ".join([super().describe(), *odd])

    def _is_plain(self, spec: TensorSpec) -> bool:
        return spec.aligned and (spec.is_channels_last if self.channels_last else spec.is_channels_first)


def _layout(spec: TensorSpec) -> str:
    dense = "channels-first" if spec.is_channels_first else "channels-last" if spec.is_channels_last else None
    return "unaligned " * (not spec.aligned) + (dense or f"with strides {sizes_text(spec.strides)}")


def refitted(spec: TensorSpec, shape: Ints, dtype: torch.dtype) -> TensorSpec:
    return TensorSpec(shape, resized_strides(spec.shape, spec.strides, shape), dtype, spec.aligned)
