"""Whether a layer's results are channels-last: by Faltung's own rule, or as stock PyTorch has them."""

from typing import Any

import torch

from faltung.calls.geometry import Geometry
from faltung.problem import Device, Ints, TensorSpec


def looks_channels_last(shape: Ints, strides: Ints) -> bool:
    """Whether the strides grow in channels-last order. Slices count, and so do the strides of unit axes."""
    if len(shape) < 3 or strides[1] == 0:
        return False
    extent = strides[1] * shape[1]
    for axis in range(len(shape) - 1, 1, -1):
        if strides[axis] < extent:
            return False
        extent = strides[axis] * shape[axis]
    if extent == strides[1] or strides[0] < extent:  # noqa: SIM103 (symbolic sizes must come out as a bool)
        return False
    return True


class _StandIn(torch.Tensor):
    """A tensor's description with no memory behind it."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return NotImplemented


def _stand_in(spec: TensorSpec, device: Device) -> torch.Tensor:
    return torch.Tensor._make_wrapper_subclass(
        _StandIn, spec.shape, strides=spec.strides, dtype=spec.dtype, device=device.to_torch()
    )


def stock_is_channels_last(geometry: Geometry, x: TensorSpec, w: TensorSpec, device: Device) -> bool:
    """Ask PyTorch which backend it would take, and how that backend lays out the output and the gradients."""
    stride, padding, dilation = geometry.stride, geometry.padding, geometry.dilation
    axes = zip(x.shape[2:], geometry.y_shape[2:], w.shape[2:], stride, padding, dilation, strict=True)
    output_padding = tuple(
        out - ((size - 1) * s + (k - 1) * d + 1 - 2 * p) if geometry.transposed else 0
        for size, out, k, s, p, d in axes
    )
    if len(stride) == 1:
        # PyTorch runs 1D as 2D, on a contiguous copy of the input.
        x, w = (x if x.is_channels_first else TensorSpec.dense(x.shape, x.dtype)).lifted(2), w.lifted(2)
        stride, dilation = (1, *stride), (1, *dilation)
        padding, output_padding = (0, *padding), (0, *output_padding)
    operands = _stand_in(x, device), _stand_in(w, device)
    backend = torch._C._select_conv_backend(
        *operands, None, stride, padding, dilation, geometry.transposed, output_padding, geometry.groups
    )
    return torch._C._conv_determine_backend_memory_format(*operands, backend) != torch.contiguous_format
